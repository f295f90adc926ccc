"""`tfdpsc study` on small data."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.support import blobs, tfdpsc
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.settings import MethodChoice
from tfdpsc.study.settings import EXPERIMENTS, Training
from tfdpsc.study.workspace import Cell, Workspace
from tfdpsc.training import batches, loop
from tfdpsc.training.settings import TrainingSettings

pytestmark = pytest.mark.unchecked

STUDIES = Path(__file__).parents[2] / "studies"


def results(folder):
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture
def trainings(monkeypatch):
    """The plans that reach the real loop."""
    plans, train = [], loop.take_steps

    def counted(model, units, objective, settings, charge, *others, **options):
        plans.append(charge.mechanism)
        return train(model, units, objective, settings, charge, *others, **options)

    monkeypatch.setattr(loop, "take_steps", counted)
    return plans


@pytest.mark.slow
def test_methods_share_training_and_an_interrupted_study_carries_on(
    quick, trainings, monkeypatch, capsys
):
    flags = {"datasets": f"-blobs={quick['data']}", "epsilons": "inf,1"}
    flags |= {"methods": "sr,sctd,de,de_sctd", "seeds": 2, "costly_seeds": 1, "ensemble_size": 2}
    flags |= {"output_dir": quick["output_dir"], "steps": 30, "num_checkpoints": 4}
    train = loop.take_steps

    def interrupted(*arguments, **options):
        if len(trainings) == 2:
            raise KeyboardInterrupt
        return train(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(loop, "take_steps", interrupted)
        assert tfdpsc("study", **flags) == 130
    assert tfdpsc("study", **flags) == 0
    assert len(trainings) == 2 * (2 + 2)
    assert [plan.noise_multiplier > 0 for plan in trainings] == [False] * 4 + [True] * 4
    assert trainings[-1].noise_multiplier > 1.3 * trainings[-3].noise_multiplier

    rows = results(quick["output_dir"])
    assert len(rows) == 2 * (2 * 2 + 2) and rows[0]["section"] == "'-blobs"
    assert all(float(row["auc"]) > float(row["accuracy"]) > 0.6 for row in rows)
    assert rows[0]["command"].startswith("tfdpsc study --")
    page = (quick["output_dir"] / "study.html").read_text()
    assert "PUBLIC data only" in page and "PUBLIC data only" in capsys.readouterr().err
    assert " ± 0." in page and "Coverage at the same method" in page


@pytest.mark.parametrize(
    ("cell", "name"),
    [
        (Cell(3.0), "75ebfe63d2340719fff2"),
        (Cell(1.0, MethodChoice(ensemble_size=2), 1), "9449d810ac2280a0a37f"),
    ],
)
def test_results_that_the_first_release_cached_are_read(cell, name, tmp_path):
    """The names are those that its code gave these settings."""
    settings = ModelChoice("mlp"), PrivacySettings(steps=30), TrainingSettings(num_checkpoints=4)
    np.savez(tmp_path / f"{name}.npz", format_version=1, sr=[[0.25, 0.5], [1, 0]])
    workspace = Workspace("", "data", None, None, None, Training(*settings), tmp_path)
    score, is_right = workspace.results(cell)["sr"]
    assert (score.tolist(), is_right.tolist()) == ([0.25, 0.5], [True, False])


def test_each_member_gets_its_own_rows_and_all_share_the_features(tmp_path, monkeypatch):
    x, y = blobs(900)
    workspace, given = Workspace.of("", "", read(InMemory(x, y)), Training(), tmp_path), []

    done = loop.Outcome(1, "layerwise", None, True, {})
    monkeypatch.setattr(
        loop, "take_steps", lambda model, units, *others, **options: given.append(units) or done
    )
    monkeypatch.setattr(batches, "Units", lambda features, *rest: (features, set(rest[-1])))
    monkeypatch.setattr("tfdpsc.study.workspace.Member", lambda *parts: None)
    for mode in ("composed", "partitioned"):
        workspace.members(Cell(3.0, MethodChoice(ensemble_size=2, ensemble_mode=mode)))
    workspace.members(Cell(3.0, first_class_kept=0.25))

    features, (first, second, left, right, thinned) = zip(*given, strict=True)
    labels = workspace.labels(workspace.train)
    assert first == second == left | right == set(range(len(labels)))
    assert not left & right and len(left) == pytest.approx(len(right), rel=0.2)
    dropped = labels[sorted(first - thinned)]
    assert not dropped.any() and len(dropped) / np.sum(labels == 0) == pytest.approx(0.75, abs=0.1)
    assert all(own is features[0] for own in features)


@pytest.mark.slow
def test_every_side_experiment(tmp_path):
    np.savez(tmp_path / "far.npz", x=np.zeros((30, 8, 8, 1), np.float32))
    flags = {"epsilons": "3", "methods": "sr", "seeds": 1, "steps": 20, "num_checkpoints": 5}
    flags |= {"ensemble_size": 2, "ood_data": tmp_path / "far.npz"}
    assert tfdpsc("study", **flags, experiments="all", output_dir=tmp_path) == 0
    rows = results(tmp_path)
    assert len({row["section"] for row in rows}) == 1 + len(EXPERIMENTS)
    assert (tmp_path / "study.html").read_text().count("<img") >= len(EXPERIMENTS)
    reached = [float(r["normalized_score"]) for r in rows if r["section"] == "The bound is reached"]
    assert reached == pytest.approx([0, 0, 0], abs=1e-9)
    aurocs = {(r["variant"], r["method"]): float(r["auroc"]) for r in rows if r["auroc"]}
    assert len(aurocs) == 9 and aurocs["foreign", "sr"] > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper", "non_private", "non_private_large", "cpu", "long_cnn"])
def test_the_shipped_flag_files_run_for_a_few_steps(name, tmp_path, trainings):
    (x, y), side = blobs(24), 16 if name == "cpu" else 4
    pictures = np.broadcast_to((x[:, :1, None, None] * 20 + 100), (24, side, side, 1)).astype(
        np.uint8
    )
    np.savez(tmp_path / "d.npz", x_train=pictures, y_train=y, x_test=pictures[:4], y_test=y[:4])
    lines = (STUDIES / f"{name}.flags").read_text().splitlines()
    shorter = [line for line in lines if not line.startswith(("--epochs", "--steps", "--im"))]
    (tmp_path / "study.flags").write_text("\n".join(shorter))
    flags = {"flagfile": tmp_path / "study.flags", "datasets": tmp_path / "d.npz", "steps": 2}
    flags |= {"reference_accuracies": 0.9, "batch_size": 2, "seeds": 1, "experiments": "bound"}
    flags |= {"methods": "sr,sctd", "epsilons": "inf" if "non_private" in name else 3}
    assert tfdpsc("study", **flags, output_dir=tmp_path) == 0
    assert [row["method"] for row in results(tmp_path)[:2]] == ["sr", "sctd"]
    assert [plan.l2_norm_clip for plan in trainings] == [
        {"paper": 10, "cpu": 0.1, "long_cnn": 1}.get(name)
    ]


@pytest.mark.parametrize(
    "flags",
    [{"epsilons": "nan"}, {"methods": "auto"}, {"datasets": "digits,missing.npz"}, {"seeds": 0}],
)
def test_bad_flags_are_refused_before_any_training(flags, tmp_path, trainings):
    assert (tfdpsc("study", **flags, output_dir=tmp_path), trainings) == (2, [])


def test_every_data_set_is_read_and_fitted_before_any_training(quick, tmp_path, trainings, capsys):
    (tmp_path / "cut.npz").write_bytes(quick["data"].read_bytes()[:500])
    flags = {"datasets": f"digits,vectors={quick['data']},{tmp_path / 'cut.npz'}", "model": "cnn"}
    assert (tfdpsc("study", **flags, output_dir=tmp_path), trainings) == (2, [])
    message = capsys.readouterr().err
    assert "vectors: " in message and "cut.npz: " in message and "digits: " not in message

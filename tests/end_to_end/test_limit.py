"""The ε that the user named is a limit, and a folder keeps what it has spent."""

import json
import math
import shutil
from pathlib import Path

import pytest

import tfdpsc as package
from tests.support import blobs, executions, named_total, read, spends, tfdpsc
from tfdpsc import files
from tfdpsc.components import rehearsal, trainer
from tfdpsc.training.optimizer import PrivateOptimizer

pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("limit")]
SHORT = {"steps": 4, "num_checkpoints": 1, "method": "sr", "model": "linear"}


def interrupt(*_):
    raise KeyboardInterrupt


def budget(capsys, **which):
    capsys.readouterr()
    assert tfdpsc("budget", **which, json=True) == 0
    return json.loads(capsys.readouterr().out)


def as_released(folder):
    """Leaves a folder as earlier releases did: with no first ε, and no spare ledger."""
    stored = read(folder / "ledger.json")
    del stored["first_epsilon"], stored["format_version"]
    files.write_json(folder / "ledger.json", stored)
    (folder / "pipeline/ledger.json").unlink()
    flags = {"ledger": stored["shared"]} if stored["shared"] else {}
    files.write_json(folder / "pipeline/flags.json", {"flags": flags, "examples": None})


@pytest.fixture(scope="module")
def original(blobs_file, tmp_path_factory):
    flags = {**SHORT, "data": blobs_file, "output_dir": tmp_path_factory.mktemp("limit") / "out"}
    assert tfdpsc("run", **flags, epsilon=2) == 0
    return flags


@pytest.fixture
def pushed(original, tmp_path):
    """The flags, but for its ε of 2, of a copy of a run that was pushed."""
    return {**original, "output_dir": shutil.copytree(original["output_dir"], tmp_path / "out")}


@pytest.fixture
def new(blobs_file, tmp_path):
    return {**SHORT, "data": blobs_file, "output_dir": tmp_path / "new"}


def test_a_second_training_is_refused_unrehearsed_and_its_cure_is_exact(
    pushed, with_safety_nets, capsys, monkeypatch
):
    out, again = pushed["output_dir"], {**pushed, "epsilon": 2, "learning_rate": 0.5}
    monkeypatch.setattr(rehearsal, "rehearse", interrupt)
    assert tfdpsc("train", **again) == 3
    said = capsys.readouterr().err
    assert all(part in said for part in ("another --learning_rate", "0.00 is left", "stays free"))
    assert tfdpsc("train", **again, total_epsilon=named_total(said) - 0.01) == 3
    assert (budget(capsys, output_dir=out)["total"], executions(out, "Trainer")) == (2, 1)

    monkeypatch.setattr(rehearsal, "rehearse", lambda *_: ())
    assert tfdpsc("train", **again, total_epsilon=named_total(said)) == 0
    assert tfdpsc("evaluate", output_dir=out, push_anyway=True) == 0
    shown = budget(capsys, output_dir=out)
    assert 2.5 < shown["spent"] <= shown["total"] == named_total(said)


@pytest.mark.slow
def test_a_dry_run_shows_the_limit_and_raises_none(pushed, capsys):
    assert tfdpsc("run", **pushed, epsilon=9, dry_run=True) == 3
    shown = capsys.readouterr()
    assert "Limit: ε = 2 in all" in shown.out and named_total(shown.err) > 9
    assert tfdpsc("run", **pushed, epsilon=9, total_epsilon=20, dry_run=True) == 0
    assert "Limit: ε = 20 in all" in capsys.readouterr().out
    assert budget(capsys, output_dir=pushed["output_dir"])["total"] == 2


@pytest.mark.slow
def test_a_cancelled_run_sets_no_limit_and_given_noise_sets_its_own(new, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PrivateOptimizer, "step", interrupt)
        assert tfdpsc("train", **new, epsilon=50) == 130
    assert budget(capsys, output_dir=new["output_dir"])["total"] is None
    assert tfdpsc("train", **new, noise_multiplier=4) == 0
    assert tfdpsc("evaluate", output_dir=new["output_dir"]) == 0
    own = read(new["output_dir"] / "privacy.json")["privacy"]["epsilon"]
    assert budget(capsys, output_dir=new["output_dir"])["total"] == own
    assert tfdpsc("train", **new, noise_multiplier=5) == 3


def test_a_shared_ledger_with_no_total_is_no_way_round(pushed, new, tmp_path, capsys):
    ledger = tmp_path / "grant.json"
    assert tfdpsc("train", **pushed, epsilon=9, ledger=ledger) == 3
    assert tfdpsc("train", **pushed, epsilon=2, ledger=ledger) == 0
    assert budget(capsys, ledger=ledger)["total"] == 2
    assert tfdpsc("train", **new, epsilon=1, ledger=ledger) == 3
    total = named_total(capsys.readouterr().err)
    assert tfdpsc("train", **new, epsilon=1, ledger=ledger, total_epsilon=total) == 0


@pytest.mark.slow
def test_python_has_the_same_limit(tmp_path):
    options = {**SHORT, "x": blobs()[0], "y": blobs()[1], "classes": [0, 1, 2]}
    classifier = package.fit(**options, output_dir=tmp_path).calibrate(*blobs(seed=1))
    with pytest.raises(package.UnmetError, match="trains again with another `epsilon`"):
        package.fit(**options, epsilon=1, output_dir=tmp_path)
    with pytest.raises(package.UnmetError, match="reads calibration data again") as refusal:
        package.load(tmp_path).calibrate(*blobs(seed=2))
    assert spends(tmp_path) == ["training", "calibration"]
    classifier.calibrate(*blobs(seed=2), total_epsilon=named_total(refusal.value))
    assert 4 < classifier.privacy.ledger_epsilon <= named_total(refusal.value)


@pytest.mark.slow
def test_an_old_folder_finishes_what_it_planned_and_no_more(pushed, capsys, monkeypatch):
    out, pair = pushed["output_dir"], {**pushed, "method": "auto", "ensemble_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_finished", interrupt)
        assert tfdpsc("train", **pair, total_epsilon=9) == 130
    assert tfdpsc("evaluate", output_dir=out) == 0 and executions(out, "Trainer") == 2
    files.write_json(out / "ledger.json", {**read(out / "ledger.json"), "total_epsilon": None})
    as_released(out)
    assert tfdpsc("train", **pair) == tfdpsc("evaluate", output_dir=out) == 0
    assert spends(out) == ["training", "calibration", "training", "training", "calibration"]
    assert tfdpsc("evaluate", output_dir=out, sctd_k=1) == 3
    assert tfdpsc("train", **pushed, epsilon=1) == 3
    assert budget(capsys, output_dir=out)["left"] == 0


@pytest.mark.parametrize("gone", ["ledger", "an old ledger", "the pipeline too"])
def test_a_deleted_ledger_forgets_no_earlier_training(pushed, capsys, gone):
    out = pushed["output_dir"]
    assert tfdpsc("train", **pushed, epsilon=1, total_epsilon=2.5) == 0
    spent = budget(capsys, output_dir=out)["spent"]
    if gone == "an old ledger":
        as_released(out)
    if gone == "the pipeline too":
        shutil.rmtree(out / "pipeline")
    (out / "ledger.json").unlink()
    assert budget(capsys, output_dir=out)["spent"] == spent > 2
    assert tfdpsc("train", **pushed, epsilon=1.5) == 3
    if gone != "the pipeline too":
        assert package.load(out).privacy.ledger_epsilon == spent


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.slow
def test_a_deleted_ledger_forgets_no_unfinished_training_and_no_grant(
    new, tmp_path, monkeypatch, is_old
):
    out, grant = new["output_dir"], tmp_path / "grant.json"
    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_finished", interrupt)
        assert tfdpsc("train", **new, ledger=grant) == 130
    if is_old:
        as_released(out)
    (out / "ledger.json").unlink()
    assert tfdpsc("evaluate", output_dir=out) == 2  # It does not carry a training on.
    assert tfdpsc("train", **new, learning_rate=0.5) == (2 if is_old else 3)
    assert tfdpsc("train", **new) == tfdpsc("evaluate", output_dir=out) == 0
    assert (len(read(grant)["entries"]), executions(out, "Trainer")) == (3, 1)


@pytest.mark.parametrize("flag", [{"epsilon": "inf"}, {"insecure_seed": 1}], ids=str)
def test_a_baseline_changes_nothing_in_a_private_folder(pushed, capsys, flag):
    out = pushed["output_dir"]
    before = (out / "model.keras").read_bytes(), files.hash_tree(out / "serving")
    assert tfdpsc("run", **pushed, **flag, total_epsilon=99) == 3
    assert "another --output_dir" in capsys.readouterr().err
    assert ((out / "model.keras").read_bytes(), files.hash_tree(out / "serving")) == before


@pytest.mark.slow
def test_a_baseline_from_before_never_follows_a_private_model(pushed, tmp_path):
    options = {**SHORT, "x": blobs()[0], "y": blobs()[1], "output_dir": tmp_path / "both"}
    baseline = package.fit(**options, epsilon=math.inf).calibrate(*blobs(seed=1))
    with pytest.raises(package.UnmetError, match="in place of the private"):
        baseline.export(pushed["output_dir"] / "serving")
    assert not Path(pushed["output_dir"], "serving/2").exists()
    package.fit(**options)
    for replace in (baseline.calibrate, lambda: package.fit(**options, epsilon=math.inf)):
        with pytest.raises(package.UnmetError, match="would replace the private one"):
            replace()
    assert package.load(tmp_path / "both").privacy.private

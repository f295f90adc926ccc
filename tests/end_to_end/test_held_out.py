"""Calibration data from a file of its own, public splits, and rows that come back."""

import numpy as np
import pandas as pd
import pytest

import tfdpsc as library
from tests.support import blobs, executions, read, save_blobs, spends, tfdpsc, train_and_evaluate
from tfdpsc.components import checks, example_gen
from tfdpsc.components.run import Run
from tfdpsc.privacy.ledger import Terms

pytestmark = pytest.mark.unchecked

QUICK = {"steps": 3, "num_checkpoints": 1, "method": "sr", "model": "linear"}
OWN_FILE = "split, from a file of its own: its records have NO protection"


def save(path, x, y):
    np.savez(path, x=x, y=y)
    return path


@pytest.fixture
def run(tmp_path):
    return {**QUICK, "data": save_blobs(tmp_path / "private.npz"), "output_dir": tmp_path / "out"}


def public_facts(out):
    return " ".join(read(out / "privacy.json")["public"])


@pytest.mark.slow
def test_a_random_part_stays_protected_and_a_later_file_trains_nothing(run, tmp_path, caplog):
    out = run["output_dir"]
    assert train_and_evaluate(**run, public="calibration,test") == 0
    assert spends(out) == ["training", "calibration"]
    assert "NO protection" not in public_facts(out)
    assert caplog.text.count("split stays protected") == 2

    own = save(tmp_path / "own.npz", *blobs(200, seed=1))
    assert tfdpsc("evaluate", output_dir=out, calibration_data=own, public="calibration") == 0
    assert (executions(out, "Trainer"), spends(out)) == (1, ["training", "calibration"])
    assert f"calibration {OWN_FILE}" in public_facts(out)

    # The run's own calibration split, back in a file: never public, and not held out either.
    split = Run.load(out).examples.split("calibration")
    again = save(tmp_path / "again.npz", split.x, split.labels.astype(str))
    assert tfdpsc("evaluate", output_dir=out, calibration_data=again) == 2
    assert tfdpsc("evaluate", **run, calibration_data=again, public="test", total_epsilon=9) == 2
    assert spends(out) == ["training", "calibration"]


@pytest.mark.slow
def test_calibration_data_takes_the_place_of_the_fraction(run, tmp_path, monkeypatch):
    out = run["output_dir"]
    monkeypatch.chdir(tmp_path)
    first, second = (save(f"{seed}.npz", *blobs(200, seed)) for seed in (1, 2))
    assert tfdpsc("train", **run, calibration_data=first) == 0
    assert read(out / "ledger.json")["entries"][0]["spend"]["part"]["high"] == 0.85
    monkeypatch.chdir(out)
    assert tfdpsc("evaluate", output_dir=out) == 0
    assert read(out / "privacy.json")["privacy"]["ledger_epsilon"] <= 3
    later = {"output_dir": out, "calibration_data": tmp_path / second}
    assert (tfdpsc("evaluate", **later), tfdpsc("evaluate", **later, total_epsilon=5)) == (3, 0)
    assert spends(out) == ["training", "calibration", "calibration"]
    # Nothing says that two files hold different people.
    assert read(out / "privacy.json")["privacy"]["ledger_epsilon"] > 4


@pytest.mark.slow
def test_a_public_test_file_must_be_apart_from_the_private_data(run, tmp_path, capsys):
    x, y = blobs()
    copied = save(tmp_path / "copied.npz", x[:100], y[:100])
    assert tfdpsc("run", **run, test_data=copied, public="test") == 2
    assert "repeats protected records" in capsys.readouterr().err
    own = {"test_data": save(tmp_path / "own.npz", *blobs(200, seed=1)), "public": "test"}
    assert tfdpsc("run", **run, **own, calibration_data=own["test_data"]) == 2
    assert spends(run["output_dir"]) == []
    assert tfdpsc("run", **run, **own, min_accuracy=0.999) == 3
    assert "public test split" in capsys.readouterr().err


@pytest.mark.slow
def test_python_keeps_its_own_split_protected(tmp_path, caplog):
    options = {"calibration_fraction": 0.3, "classes": [0, 1, 2], "output_dir": tmp_path}
    library.fit(x=blobs()[0], y=blobs()[1], **QUICK, **options).calibrate(public=True)
    assert spends(tmp_path) == ["training", "calibration"]
    assert "stays protected" in caplog.text


@pytest.mark.slow
def test_copies_among_many_equal_rows_are_refused():
    generator = np.random.default_rng(0)
    x = generator.integers(0, 14, (3500, 3)).astype(float)
    y = (x[:, 0] > 6).astype(int)
    classifier = library.fit(x=x[:3000], y=y[:3000], classes=[0, 1], **QUICK)
    assert classifier.calibrate(x[3000:], y[3000:]).privacy.epsilon <= 3
    with pytest.raises(library.InputError, match="repeats protected records"):
        classifier.calibrate(x[:500], y[:500], public=True)
    with pytest.raises(library.InputError, match="repeats the training data"):
        classifier.calibrate(x[:500], y[:500], total_epsilon=9)


@pytest.mark.slow
def test_a_stored_run_that_was_charged_in_sequence_still_reruns(run, tmp_path, monkeypatch):
    out = run["output_dir"]
    run["calibration_data"] = save(tmp_path / "copied.npz", *(part[:200] for part in blobs()))

    with monkeypatch.context() as patch:  # As an earlier version charged it.
        patch.setattr(example_gen, "HELD_OUT", (0.0, 2.0))
        patch.setattr(checks, "overlaps", lambda *_: False)
        patch.setattr(checks, "Terms", lambda delta, *_: Terms(delta))
        assert train_and_evaluate(**run, total_epsilon=5) == 0
    stated = read(out / "privacy.json")["privacy"]["epsilon"]
    assert tfdpsc("evaluate", **run, target_coverage=0.5) == 0
    assert library.load(out).privacy.ledger_epsilon == stated > 3.5
    assert tfdpsc("evaluate", **run, sctd_k=1) == 2


@pytest.mark.parametrize("questions", [9, 13])
@pytest.mark.slow
def test_a_file_that_copies_a_stretch_of_a_survey_is_refused(tmp_path, capsys, questions):
    rows = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (24_000, questions)))
    rows = rows.add_prefix("q").assign(y=np.where(rows[0] + rows[1] > 1, "ill", "well"))
    for name, part in {
        "survey": rows[:20_000],
        "copied": rows[:4000],
        "new": rows[20_000:],
    }.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    flags = {**QUICK, "data": tmp_path / "survey.csv", "label": "y", "output_dir": tmp_path / "out"}
    assert tfdpsc("run", **flags, calibration_data=tmp_path / "copied.csv") == 2
    assert "repeats the training data" in capsys.readouterr().err
    assert spends(tmp_path / "out") == []
    assert tfdpsc("train", **flags, calibration_data=tmp_path / "new.csv") == 0


@pytest.mark.parametrize("repeated", ["private", "calibration"])
def test_pate_refuses_protected_rows_in_another_type(run, tmp_path, capsys, repeated):
    x = np.random.default_rng(0).integers(0, 256, (800, 6), np.uint8)
    run["data"] = save(tmp_path / "private.npz", x[:600] / 255, np.arange(600) % 2)
    run["calibration_data"] = save(tmp_path / "own.npz", x[600:] / 255, np.arange(200) % 2)
    np.savez(tmp_path / "public.npz", x=x[:100] if repeated == "private" else x[700:])
    assert tfdpsc("pate", **run, public_data=tmp_path / "public.npz", teachers=40, epsilon=9) == 2
    assert "repeats protected records" in capsys.readouterr().err


def test_that_one_file_was_public_says_nothing_of_the_next(run, tmp_path):
    out, files = run["output_dir"], [save(tmp_path / f"{n}.npz", *blobs(seed=n)) for n in (1, 2)]
    assert train_and_evaluate(**run, calibration_data=files[0], public="calibration") == 0
    assert "calibration" not in spends(out)
    assert tfdpsc("evaluate", output_dir=out, calibration_data=files[1]) == 0
    assert "calibration" in spends(out) and "NO protection" not in public_facts(out)

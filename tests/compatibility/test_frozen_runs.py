"""What a release stored opens whole, and never spends again."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest

import tfdpsc
from tests.compatibility import runs
from tests.support import executions, read
from tfdpsc.launch.main import main

FINISHED = [name for name, run in runs.RUNS.items() if run.new_inputs]
FROM_COMMANDS = [name for name in FINISHED if runs.RUNS[name].command]
FROM_PYTHON = [name for name in FINISHED if runs.RUNS[name].calls]
INTERRUPTED = [name for name in runs.RUNS if name not in FINISHED]


def each(names, quick=()):
    cases = [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("name", cases)


def charges(name):
    ledgers = (f"{name}/ledger.json", "grant.json")
    return [[(e["id"], e["spend"]) for e in read(path)["entries"]] for path in ledgers]


def columns(path):
    with Path(path).open() as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.array(rows).T, strict=True))


def assert_predicts_as_released(name):
    runs.write_predictions(name, "now.csv")
    now, then = columns("now.csv"), columns(f"{name}.predictions.csv")
    assert list(now) == list(then)
    assert now.pop("score").astype(float) == pytest.approx(then["score"].astype(float), rel=1e-2)
    assert {key: list(now[key]) for key in now} == {key: list(then[key]) for key in now}


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if isinstance(value, dict) and path != "/files":
        return {found for key, item in value.items() for found in keys(item, f"{path}/{key}")}
    return {path}


def assert_keeps_keys(then, now):
    """A key whose value was null may now hold an object, and so open a longer path."""
    offered = {key[:end] for key in keys(now) for end in range(len(key) + 1)}
    assert keys(then) - offered == set()


@each(FINISHED, quick=["table", "people", "pate", "tuned", "class_risks"])
def test_a_shipped_model_verifies(frozen_run, name):
    assert main(["verify", f"--model_dir={name}/serving/1"]) == 0


@each(FINISHED, quick=["table"])
def test_a_run_loads_and_predicts_the_same(frozen_run, name):
    assert_predicts_as_released(name)
    assert keras.saving.load_model(f"{name}/model.keras").trainable_weights
    if name == "python":
        return  # The release did not store what `calibrate` chose.
    answers = tfdpsc.load(name).predict(runs.in_memory(frozen_run.new_inputs))
    then = columns(f"{name}.predictions.csv")
    assert answers.prediction.tolist() == then["prediction"].astype(int).tolist()
    assert answers.score == pytest.approx(then["score"].astype(float), rel=1e-2)


@each(FROM_COMMANDS, quick=["class_risks"])
def test_a_rerun_and_a_new_threshold_spend_nothing(frozen_run, name):
    before = charges(name)
    stored = {f: read(f"{name}/{f}.json") for f in ("summary", "privacy", "ledger")}
    assert main(runs.arguments(name)) == 0
    assert_predicts_as_released(name)

    same = [flag for flag in runs.arguments(name) if not flag.startswith("--target_")]
    assert main([*same, "--target_coverage=0.5"]) == 0
    summary = read(f"{name}/summary.json")
    assert summary["threshold"] < stored["summary"]["threshold"]
    assert summary["privacy"]["epsilon"] == pytest.approx(stored["summary"]["privacy"]["epsilon"])
    assert main(["verify", f"--model_dir={name}/serving/{summary['pushed_version']}"]) == 0

    assert main(runs.arguments(name)) == 0  # The first target again, in files written today.
    assert charges(name) == before
    for file, then in stored.items():
        assert_keeps_keys(then, read(f"{name}/{file}.json"))


@each(["class_risks"])
def test_an_earlier_training_in_the_folder_stays_finished_too(frozen_run, name):
    before = charges(name)
    assert read(f"{name}/privacy.json")["privacy"]["ledger_epsilon"] > 3
    assert main(runs.arguments(name, frozen_run.earlier)) == 0
    assert charges(name) == before


@each(FROM_PYTHON)
def test_the_same_python_calls_spend_nothing(frozen_run, name):
    before = charges(name)
    frozen_run.calls().export(f"{name}/serving")
    assert_predicts_as_released(name)
    assert charges(name) == before


@each(INTERRUPTED, quick=["interrupted_table"])
@pytest.mark.slow
def test_an_interrupted_run_carries_on_within_its_reservation(frozen_run, name):
    before = charges(name)[0]
    checkpoint = Path(name, "pipeline/Trainer/model/1/checkpoints/weights-00000004.npz")
    saved = checkpoint.read_bytes()
    assert main(runs.arguments(name)) == 0
    *kept, (_, added), (_, tested) = charges(name)[0]
    assert (kept, added["purpose"], tested["purpose"]) == (before, "calibration", "testing")
    assert (executions(name, "Trainer"), checkpoint.read_bytes()) == (1, saved)
    report = read(f"{name}/privacy.json")
    assert report["training"]["updates"] == [12]
    assert report["privacy"]["ledger_epsilon"] <= 3


@pytest.mark.parametrize("name", runs.JSON_COMMANDS)
@pytest.mark.slow
def test_printed_json_keeps_its_keys(each_release, name, capsys):
    assert main(runs.JSON_COMMANDS[name].split()) == 0
    Path("now.json").write_text(capsys.readouterr().out)
    assert_keeps_keys(read(f"{name}.printed.json"), read("now.json"))


@each(["tuned", "pate", "arrays", "class_risks", "several"])
def test_export_needs_no_data_and_replaces_the_dated_model_file(frozen_run, name):
    before = charges(name)
    for path in [*Path().glob("*.npz"), *Path().glob("*.csv"), *Path().glob("examples/*/*")]:
        path.unlink()
    if name in ("arrays", "several"):
        tfdpsc.load(name).export(f"{name}/serving")
    else:
        assert main(["export", f"--output_dir={name}", "--target_coverage=0.6"]) == 0
    assert b'"date_saved": "1980' in Path(name, "model.keras").read_bytes()
    assert main(["verify", f"--model_dir={name}"]) == 0
    assert charges(name) == before


@pytest.mark.slow
def test_a_new_training_in_an_old_folder_gets_todays_checks(first_release):
    flags = [flag for flag in runs.arguments("table")[1:] if not flag.startswith("--epsilon")]
    assert read("table/privacy.json")["num_examples"] == 1492
    assert main(["train", *flags, "--epsilon=1"]) == 2  # Each patient has two rows.
    assert main(["train", *flags, "--epsilon=1", "--group_column=none"]) == 0
    assert read("table/privacy.json")["num_examples"] == 1500

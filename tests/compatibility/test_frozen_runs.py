"""What a release stored opens whole, and never spends again."""

import csv
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

import tfdpsc
from tests.compatibility import runs
from tests.support import executions, read
from tfdpsc.launch.main import main

FINISHED = [name for name in runs.COMMANDS if name != "interrupted"]
QUICK = ("table",)


def each(names):
    return [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in names]


def charges(name):
    ledgers = (f"{name}/ledger.json", "grant.json")
    return [[(e["id"], e["spend"]) for e in read(path)["entries"]] for path in ledgers]


def columns(path):
    with Path(path).open() as file:
        header, *rows = csv.reader(file)
    return dict(zip(header, np.array(rows).T, strict=True))


def assert_predicts_as_released(name):
    flags = [f"--output_dir={name}", f"--data={runs.new_inputs(name)}", "--predictions=now.csv"]
    assert main(["predict", *flags]) == 0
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


@pytest.mark.parametrize("name", [*FINISHED, "python"])
def test_a_shipped_model_verifies(release, name):
    assert main(["verify", f"--model_dir={name}/serving/1"]) == 0


@pytest.mark.parametrize("name", each([*FINISHED, "python"]))
def test_a_run_loads_and_predicts_the_same(release, name):
    assert_predicts_as_released(name)
    assert keras.saving.load_model(f"{name}/model.keras").trainable_weights
    if name == "python":
        return  # The release did not store what `calibrate` chose.
    path = runs.new_inputs(name)
    x = pd.read_csv(path) if path.endswith(".csv") else np.load(path)
    if path.endswith(".npz"):
        x = x["x"] if "x" in x else x["x_test"]
    answers, then = tfdpsc.load(name).predict(x), columns(f"{name}.predictions.csv")
    assert answers.prediction.tolist() == then["prediction"].astype(int).tolist()
    assert answers.score == pytest.approx(then["score"].astype(float), rel=1e-2)


@pytest.mark.parametrize("name", each(FINISHED))
def test_a_rerun_and_a_new_threshold_spend_nothing(release, name):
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
    assert charges(name) == before
    for file, then in stored.items():
        assert_keeps_keys(then, read(f"{name}/{file}.json"))


@pytest.mark.slow
def test_the_same_python_calls_spend_nothing(release):
    before = charges("python")
    runs.from_python().export("python/serving")
    assert_predicts_as_released("python")
    assert charges("python") == before


def test_an_interrupted_run_carries_on_within_its_reservation(release):
    (training,) = read("interrupted/ledger.json")["entries"]
    checkpoint = Path("interrupted/pipeline/Trainer/model/1/checkpoints/weights-00000004.npz")
    saved = checkpoint.read_bytes()
    assert main(runs.arguments("interrupted")) == 0
    entries = read("interrupted/ledger.json")["entries"]
    assert [e["spend"]["purpose"] for e in entries] == ["training", "calibration"]
    assert (entries[0]["id"], entries[0]["spend"]) == (training["id"], training["spend"])
    assert (executions("interrupted", "Trainer"), checkpoint.read_bytes()) == (1, saved)
    report = read("interrupted/privacy.json")
    assert report["training"]["updates"] == [12]
    assert report["privacy"]["ledger_epsilon"] <= 3


@pytest.mark.parametrize("name", runs.JSON_COMMANDS)
@pytest.mark.slow
def test_printed_json_keeps_its_keys(release, name, capsys):
    assert main(runs.JSON_COMMANDS[name].split()) == 0
    Path("now.json").write_text(capsys.readouterr().out)
    assert_keeps_keys(read(f"{name}.printed.json"), read("now.json"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tuned", "pate", "arrays"])
def test_export_needs_no_data_and_replaces_the_dated_model_file(release, name):
    before = charges(name)
    Path("blobs.npz").unlink()
    if name == "arrays":
        tfdpsc.load(name).export("arrays/serving")
    else:
        assert main(["export", f"--output_dir={name}", "--target_coverage=0.6"]) == 0
    assert b'"date_saved": "1980' in Path(name, "model.keras").read_bytes()
    assert main(["verify", f"--model_dir={name}"]) == 0
    assert charges(name) == before


@pytest.mark.slow
def test_a_new_training_in_an_old_folder_gets_todays_checks(release):
    flags = [flag for flag in runs.arguments("table")[1:] if not flag.startswith("--epsilon")]
    assert read("table/privacy.json")["num_examples"] == 1492
    assert main(["train", *flags, "--epsilon=1"]) == 0
    assert read("table/privacy.json")["num_examples"] == 1500

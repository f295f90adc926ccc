"""Whatever can fail does so on made-up rows, before the first spend, and leaves no trace."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfdpsc as package
from tests.support import blobs, executions, read, spends, tfdpsc
from tfdpsc.components import feasibility, rehearsal
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.trainer import Trainer
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.serving import validation
from tfdpsc.training import batches, loop, trials


def fail(*arguments, **options):
    raise RuntimeError("out of order")


def wards(rows=3000):
    generator = np.random.default_rng(0)
    ward = generator.choice(["intensive care", "surgery"], rows)
    outcome = np.where((ward == "surgery") ^ (generator.random(rows) < 0.1), "home", "secret")
    return pd.DataFrame({"ward": ward, "age": generator.normal(60, 9, rows), "outcome": outcome})


def test_a_step_that_fails_costs_nothing_and_is_named(quick, monkeypatch, capsys):
    monkeypatch.setattr(batches, "compute_features", fail)
    assert tfdpsc("run", **quick) == 2
    assert "rehearsal on made-up rows failed at the step 'Preparing" in capsys.readouterr().err
    assert not spends(quick["output_dir"]) and not executions(quick["output_dir"], "Trainer")


@pytest.mark.slow
def test_a_model_that_no_server_can_run_is_refused_before_it_trains(tmp_path):
    @keras.saving.register_keras_serializable(package="tests")
    class InPython(layers.Layer):
        def call(self, x):
            return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)

    model = keras.Sequential([keras.Input((6,)), InPython(), layers.Dense(3)])
    with pytest.raises(UnmetError, match=r"rehearsal.*PyFunc"):
        package.fit(model, *blobs(), output_dir=tmp_path)
    assert not spends(tmp_path)


@pytest.mark.slow
def test_it_changes_no_shipped_byte_and_runs_once(tmp_path, monkeypatch):
    wards().to_csv(tmp_path / "wards.csv", index=False)
    flags = {"data": tmp_path / "wards.csv", "label": "outcome", "steps": 9}
    flags |= {"seed": 1, "insecure_seed": 1}
    on, off, seen = tmp_path / "on", tmp_path / "off", []
    validate = validation.find_problems

    def watched(folder, *arguments):
        seen.append(b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()))
        return validate(folder, *arguments)

    monkeypatch.setattr(validation, "find_problems", watched)
    assert tfdpsc("run", **flags, output_dir=on) == 0
    assert [b"secret" in export or b"surgery" in export for export in seen] == [False, True]
    assert [p.name for p in (on / "pipeline/Rehearsal").rglob("*") if p.is_file()] == ["1.json"]

    monkeypatch.setattr(feasibility, "schemas", fail)
    monkeypatch.setattr(rehearsal, "rehearse", fail)
    assert tfdpsc("run", **flags, output_dir=on) == 0
    assert tfdpsc("export", output_dir=on, target_coverage=0.5) == 0

    monkeypatch.setattr("tfdpsc.components.checks.is_about_to_spend", lambda run: False)
    assert tfdpsc("run", **flags, output_dir=off) == 0
    one, other = (read(folder / "serving/1/assets.extra/privacy.json") for folder in (on, off))
    for report in (one, other):  # It names the split, which is new each time.
        del report["files"]["assets.extra/privacy.txt"]
    assert all(one[key] == other[key] for key in ("files", "model_keras_sha256"))
    assert spends(on) == spends(off)


@pytest.mark.slow
def test_a_success_is_kept_and_a_resume_is_never_held_up(quick, monkeypatch):
    folder, finish = quick["output_dir"], Trainer._finished

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tfdpsc.components.checks.reserve", interrupt)
        assert tfdpsc("run", **quick) == 130
    monkeypatch.setattr(rehearsal, "_plan_training", fail)
    assert tfdpsc("run", **quick, engine="vectorized") == 2
    monkeypatch.setattr(Trainer, "_finished", interrupt)
    assert tfdpsc("run", **quick) == 130 and "training" in spends(folder)

    monkeypatch.setattr(Trainer, "_finished", finish)
    monkeypatch.setattr(feasibility, "schemas", fail)
    assert tfdpsc("run", **quick, engine="vectorized") == 0


@pytest.mark.slow
def test_a_trained_model_is_tried_before_its_calibration_is_paid(quick, monkeypatch, capsys):
    folder = quick["output_dir"]
    assert tfdpsc("train", **quick) == 0
    monkeypatch.setattr(loop, "train", fail)
    monkeypatch.setattr(validation, "find_problems", lambda *arguments: ["It cannot be served."])
    assert tfdpsc("export", output_dir=folder, dry_run=True) == 3
    assert tfdpsc("evaluate", output_dir=folder, strict=True) == 3
    assert spends(folder) == ["training"]
    capsys.readouterr()
    assert tfdpsc("evaluate", output_dir=folder) == 0  # It asks for no export.
    assert "warning: A rehearsal" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags", "broken"),
    [
        ("run", {"method": "de", "sampling": "fixed"}, (Scorer, "_score")),
        ("tune", {}, (trials, "count_right")),
        ("pate", {"epsilon": 8, "teachers": 150}, (loop, "train")),  # The student comes last.
    ],
)
def test_every_kind_of_training_is_rehearsed(command, flags, broken, tmp_path, monkeypatch, capsys):
    wards().to_csv(tmp_path / "wards.csv", index=False)
    flags = {**flags, "data": tmp_path / "wards.csv", "label": "outcome", "output_dir": tmp_path}
    if command == "pate":
        public = wards(100).drop(columns="outcome")
        public.assign(age=public.age + 1).to_csv(tmp_path / "public.csv", index=False)
        flags["public_data"] = tmp_path / "public.csv"

    def passed(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("tfdpsc.components.checks.reserve", passed)
    with monkeypatch.context() as patch:
        patch.setattr(*broken, fail)
        assert tfdpsc(command, **flags) == 2
    assert "out of order" in capsys.readouterr().err
    assert tfdpsc(command, **flags) == 130
    assert read(tmp_path / "pipeline/Rehearsal/executions/1.json")["outputs"]


def reading_text(shape):
    ward = keras.Input(shape, dtype="string", name="ward")
    words = layers.TextVectorization(vocabulary=["care", "surgery"], output_mode="multi_hot")
    return keras.Model(ward, layers.Dense(2)(words(ward)))


def test_a_string_model_that_cannot_train_is_refused_with_its_cure():
    with pytest.raises(InputError, match="takes strings, but the data holds numbers"):
        package.fit(reading_text((1,)), np.arange(200.0)[:, None], np.arange(200) % 2)


@pytest.mark.slow
def test_a_string_model_learns_from_texts_of_any_length():
    table = wards().drop(columns="age")
    classifier = package.fit(
        reading_text((1,)), table, "outcome", weights="public", calibration_fraction=0.2, steps=20
    )
    answers = classifier.calibrate(target_coverage=1).predict(table.drop(columns="outcome"))
    assert np.mean(answers.label == table.outcome) > 0.85

import gc

import keras
import numpy as np
import pandas as pd
import pytest

import tfdpsc
from tests import support
from tests.support import blobs, executions, flat_weights, read, spends
from tfdpsc.privacy.verification import verify


def mlp():
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input((6,)), *layers])


def test_fit_calibrate_predict_export(tmp_path):
    model, (x_new, y_new) = mlp(), blobs(3000, seed=2)
    before = flat_weights(model)
    classifier = tfdpsc.fit(model, *blobs(3000), epsilon=3)
    assert np.array_equal(flat_weights(model), before)
    with pytest.raises(tfdpsc.InputError, match="calibrate"):
        classifier.predict(x_new)
    with pytest.raises(tfdpsc.InputError, match="repeats the training data"):
        classifier.calibrate(*blobs(3000))

    held_out = blobs(4000, seed=1)
    answers = classifier.calibrate(*held_out, target_risk=0.08).predict(x_new)
    assert answers.accepted.mean() > 0.4
    assert np.mean((answers.prediction != y_new)[answers.accepted]) < 0.1
    assert np.array_equal(answers.accepted, answers.score <= classifier.threshold)
    with pytest.raises(tfdpsc.UnmetError):
        classifier.calibrate(target_risk=0.0001)
    assert np.array_equal(classifier.predict(x_new).accepted, answers.accepted)

    classifier.calibrate(*held_out, target_coverage=0.5, method="sctd")
    assert classifier.privacy.ledger_epsilon == classifier.privacy.epsilon <= 3
    assert classifier.export(tmp_path) == tmp_path / "1"
    assert verify(tmp_path / "1")["selection"]["method"] == "sctd"
    classifier.calibrate(held_out[0][1:], held_out[1][1:], total_epsilon=5)
    assert classifier.privacy.epsilon <= 3 < classifier.privacy.ledger_epsilon

    folder = classifier._run.folder
    del classifier
    gc.collect()
    assert not folder.exists()


@pytest.mark.slow
def test_a_kept_run_is_cached_and_loads(tmp_path):
    options = {"steps": 10, "calibration_fraction": 0.3, "weights": "reset", "output_dir": tmp_path}
    for _ in range(2):
        tfdpsc.fit(mlp(), *blobs(), **options)
    assert executions(tmp_path, "Trainer") == 1
    classifier = tfdpsc.load(tmp_path).calibrate(target_coverage=1.0)
    assert classifier.predict(blobs(5)[0]).accepted.all()
    assert spends(tmp_path) == ["training", "calibration"]


@pytest.mark.slow
def test_a_dataframe_with_a_built_in_model(tmp_path):
    x, y = blobs(4000)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": np.array(["p", "q", "r"])[y]})
    options = {"class_weights": {"p": 2}, "output_dir": tmp_path}
    classifier = tfdpsc.fit(None, table[:3000], "kind", **options).calibrate(table[3000:], "kind")
    answers = classifier.predict(table[["b", "a"]])
    assert classifier.classes == ("p", "q", "r")
    assert np.mean((answers.label == table["kind"])[answers.accepted]) > 0.75
    assert read(tmp_path / "summary.json")["training"]["class_weights"] == ["p:2"]


@pytest.mark.slow
def test_the_seed_fixes_initial_weights_and_not_the_noise():
    def weights(rate):
        fitted = tfdpsc.fit("mlp", *blobs(), seed=1, steps=1, learning_rate=rate, classes=[0, 1, 2])
        return flat_weights(fitted.model)

    assert weights(1e-12) == pytest.approx(weights(1e-12), abs=1e-9)
    assert weights(1.0) != pytest.approx(weights(1.0), abs=1e-3)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(tfdpsc.InputError, match="Did you mean epsilon"):
        tfdpsc.fit(mlp(), *blobs(), epsilom=1)
    with pytest.raises(tfdpsc.InputError, match="no finished run"):
        tfdpsc.load(tmp_path)


def test_a_model_that_a_limit_blocked_is_not_pushed_from_python(quick):
    assert support.tfdpsc("run", **quick, min_accuracy=0.999) == 3
    with pytest.raises(tfdpsc.UnmetError, match="min_accuracy"):
        tfdpsc.load(quick["output_dir"]).export(quick["output_dir"] / "serving")
    assert not (quick["output_dir"] / "serving").exists()


@pytest.mark.slow
def test_teachers_get_the_checks_before_a_spend(tmp_path):
    x, y = blobs(3000)
    options = {"teachers": 150, "epsilon": 8, "ledger": tmp_path / "ledger.json"}
    with pytest.raises(tfdpsc.InputError, match="all the inputs are equal"):
        tfdpsc.fit_teachers(mlp(), np.ones_like(x), y, **options)
    assert support.spends(tmp_path) == []
    assert tfdpsc.fit_teachers(mlp(), x, y, teacher_steps=2, **options).privacy.epsilon <= 8

"""The fixed features of signals, and the runs that get them by default."""

import keras
import numpy as np
import pytest
from sklearn.linear_model import RidgeClassifier

from tests.models.checks import assert_usable
from tests.support import read, tfdpsc
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import row_wise
from tfdpsc.models.build import build_network
from tfdpsc.models.layers.signal_features import SignalFeatures
from tfdpsc.models.settings import ModelChoice
from tfdpsc.serving.predictions import LocalSession

CLASSES = ("plain", "fast", "high", "opposed", "falling", "rising")


def recordings(rows, steps=48):
    """Two noisy waves of any phase. Each class differs from the first in one way."""
    generator, y = np.random.default_rng(0), np.arange(rows) % len(CLASSES)
    kind = np.array(CLASSES)[y, None]
    turns = np.where(kind == "fast", 0.2, 0.1) * np.arange(steps) + generator.random((rows, 1))
    wave = np.where(kind == "falling", 1.5 - 3 * (turns % 1), np.sin(2 * np.pi * turns))
    wave = np.where(kind == "rising", 3 * (turns % 1) - 1.5, wave)
    x = np.stack([wave + 2 * (kind == "high"), np.where(kind == "opposed", -wave, wave)], axis=2)
    return x + generator.normal(0, 0.1, x.shape), y


def features(x):
    return SignalFeatures()(np.asarray(x, np.float32)).numpy()


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (3e-20, 0), ([7e20, 0.01], [-1e24, 37])])
def test_rhythm_level_shape_and_correlation_are_told_apart_in_any_units(scale, offset):
    x, y = recordings(600)
    described = features(x * scale + offset)
    np.testing.assert_allclose(np.mean(described**2, axis=1), 1, atol=1e-4)
    head = RidgeClassifier(100).fit(described[:300], y[:300])
    assert head.score(described[300:], y[300:]) > 0.97


def test_the_features_tell_which_channel_leads():
    turns = 0.1 * np.arange(48) + np.random.default_rng(0).random((200, 1))
    y = np.arange(200) % 2
    x = np.sin(2 * np.pi * np.stack([turns, turns + np.where(y, 0.2, -0.2)[:, None]], axis=2))
    assert (
        RidgeClassifier(1e3).fit(features(x[:100]), y[:100]).score(features(x[100:]), y[100:]) == 1
    )


@pytest.mark.parametrize("shape", [(2, 1), (17, 40), (1009, 1)])
def test_any_finite_record_gets_the_finite_features_that_it_would_get_alone(shape):
    noise = np.random.default_rng(0).uniform(-1, 1, shape)
    x = [noise, 0 * noise, 0 * noise + 2, 0 * noise + 3, 3.4e38 * np.sign(noise), 1e-38 * noise]
    together = features(x)
    assert np.isfinite(together).all() and np.abs(together[2] - together[3]).max() > 0.5
    np.testing.assert_allclose(together[:1], features(x[:1]), atol=1e-4)


def test_the_features_are_those_that_stored_weights_belong_to():
    described = features(recordings(1)[0] + 5)[0]
    assert len(described) == 115
    expected = [-0.701, -0.031, 2.038, -0.14, 0.063, -1.705, -0.022, 0.185, 0.201, 1.9]
    np.testing.assert_allclose(described[::12], expected, atol=2e-3)


def test_a_vector_is_one_channel(tmp_path):
    schema = Schema("array", CLASSES, (10,))
    network = build_network(ModelChoice("signal"), schema)
    assert row_wise.is_row_wise(network.frozen_features)
    assert_usable(network, schema, tmp_path)


@pytest.mark.parametrize("shape", [(1,), (6, 64), (32, 32, 3)])
def test_what_is_no_signal_is_refused(shape):
    with pytest.raises(InputError, match=r"\(steps, channels\).*moveaxis"):
        build_network(ModelChoice("signal"), Schema("array", CLASSES, shape))


@pytest.fixture
def flags(tmp_path):
    x, y = recordings(2400)
    np.savez(tmp_path / "x.npz", x_train=1000 + 50 * x, y_train=y, class_names=CLASSES)
    return {"data": tmp_path / "x.npz", "output_dir": tmp_path / "out", "epsilon": 3}


@pytest.mark.slow
def test_a_default_run_learns_signals_and_serves_them_raw(flags):
    assert tfdpsc("run", **flags) == 0
    out, (x, y) = flags["output_dir"], recordings(12)
    assert read(out / "summary.json")["test"]["accuracy"] > 0.95
    raw = np.float32(1000 + 50 * x)
    served = LocalSession(out / "serving/1").run("serving_default", {"inputs": raw})
    assert served["probabilities"].argmax(1).tolist() == y.tolist()
    stock = keras.saving.load_model(out / "model.keras")
    assert not any(isinstance(layer, SignalFeatures) for layer in stock.layers)
    np.testing.assert_allclose(keras.ops.softmax(stock(raw)), served["probabilities"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.unchecked
def test_a_folder_that_was_planned_with_another_default_keeps_it(flags, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(ModelChoice, "family", lambda choice, *_: choice.model or "linear")
        assert tfdpsc("train", **flags, steps=2) == 0
    assert tfdpsc("train", **flags, steps=3, total_epsilon=6) == 0
    assert keras.saving.load_model(flags["output_dir"] / "model.keras").name.startswith("linear")

"""Two logical devices, and mixed precision, through the real loop."""

import keras
import numpy as np
import pytest

from tests.support import (
    blobs,
    dense,
    flat_weights,
    read,
    tfdpsc,
    train_and_evaluate,
    trajectory,
    units_of,
)
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.devices import Distribution

pytestmark = pytest.mark.unchecked


def mlp():
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(16, "tanh"), keras.layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((6,)), *hidden, keras.layers.Dense(3)])


@pytest.fixture
def group():
    group = Distribution("mirrored").group()
    assert group.replicas == 2
    return group


@pytest.mark.slow
def test_the_same_draws_give_the_single_device_update(group):
    # Batches of about two, so that one device or both often draw nothing.
    model, units, plan = mlp(), units_of(*blobs(40)), Plan(0.05, 25, 0.5, 0.0, 2.0)
    alone = trajectory(model, units, plan, randomness=Randomness("same"))
    together = trajectory(model, units, plan, randomness=Randomness("same"), group=group)
    assert 0 < np.sum(~alone.any(axis=1)) < 12
    np.testing.assert_allclose(together, alone, atol=1e-4)


def test_the_noise_is_added_once_and_replicas_stay_equal(group):
    model, plan = dense(4000, 2, use_bias=False), Plan(0.5, 4, 0.3, 2.0, 7.0)
    steps = trajectory(model, units_of(np.zeros((2, 4000)), np.zeros(2)), plan, group=group)
    assert steps.std(axis=1) == pytest.approx([2.0 * 0.3 / 7.0] * 4, rel=0.05)
    replica = group.models[1]
    assert replica.trainable_variables[0].value.device.endswith(":1")
    # It takes the weights as a step begins.
    np.testing.assert_allclose(flat_weights(replica), steps[:-1].sum(axis=0), atol=1e-6)


@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.slow
def test_mixed_precision_keeps_the_bound_and_the_weights_type(precision):
    model, plan = mlp(), Plan(1.0, 1, 0.01, 0.0, 1.0)
    units = units_of(3 * blobs(1)[0], [0])
    full, mixed = (
        trajectory(model, units, plan, randomness=Randomness("same"), precision=name)[0]
        for name in ("float32", precision)
    )
    assert np.linalg.norm(mixed) == pytest.approx(0.01, rel=1e-4)
    assert 1e-5 < np.linalg.norm(mixed - full) / 0.01 < 0.1
    assert {layer.compute_dtype for layer in model.layers} == {"float32"}


@pytest.mark.slow
def test_a_run_on_two_devices_in_mixed_precision(quick):
    flags = {"distribute": "mirrored", "precision": "mixed_bfloat16", "model": "mlp"}
    assert train_and_evaluate(**quick, **flags) == 0
    assert read(quick["output_dir"] / "summary.json")["test"]["accuracy"] > 0.75


@pytest.mark.parametrize("config", [None, "{", '{"cluster": {"worker": ["a"]}, "task": {}}'])
def test_a_wrong_cluster_is_refused(quick, monkeypatch, capsys, config):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    if config:
        monkeypatch.setenv("TF_CONFIG", config)
    assert tfdpsc("train", **quick, distribute="multi_worker") == 2
    assert "TF_CONFIG" in capsys.readouterr().err

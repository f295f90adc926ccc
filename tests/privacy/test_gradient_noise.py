"""The bits that the host draws ahead, and the Gaussians that the device makes of them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tests.support import dense, made_up, trajectory, units_of
from tfdpsc.privacy import randomness
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training import optimizer
from tfdpsc.training.optimizer import GradientNoise, standard_normal

pytestmark = pytest.mark.unchecked

PLAN = Plan(0.5, 3, 0.3, 2.0, 7.0)
both_ways = pytest.mark.parametrize("xla", [False, True])


def test_the_bits_are_aes_256_in_counter_mode(monkeypatch):
    """Test cases 13 and 14 of GCM's specification hold counters 0 to 2 under the zero key."""
    monkeypatch.setattr(Randomness, "key", lambda self: bytes(32))
    monkeypatch.setattr(randomness, "_ZEROS", memoryview(bytes(20)))
    memory = np.empty(48, np.uint8)
    Randomness().filling(memory)()
    assert memory.tobytes().hex(" ", 16).split() == [
        "dc95c078a2408989ad48a21492842087",
        "530f8afbc74536b9a963b4f1c4cb738b",
        "cea7403d4d606b6e074ec5d3baf39d18",
    ]


def test_bits_never_repeat_and_a_seed_fixes_them():
    def steps():
        noise = StepNoise(made_up(PLAN, Randomness("0")))
        source = GradientNoise(noise, [tf.Variable(np.zeros(4000, "f4"))])
        held = [source.take_bits() for _ in range(6)]  # As a slow device would hold them.
        return np.stack(held).reshape(-1).view(np.int64)

    words = steps()
    assert len(np.unique(words)) == len(words) == 6 * 4000
    assert np.array_equal(words, steps())


@both_ways
def test_the_transform_is_box_mullers_out_to_the_last_bit(xla):
    bits = Randomness("0").words(200_000).view(np.int32).reshape(4, -1)
    bits[:, :3] = [[0, 0, 0], [0, 0, -1], [0, -(2**31), 2**31 - 1], [0, -1, 1]]
    values = tf.function(standard_normal, jit_compile=xla)(bits).numpy().reshape(2, -1)
    high, low, turns, shared = bits.view(np.uint32).astype(np.longdouble)
    uniform = (high + (low + (shared // 2**20 + 0.5) / 2**12) / 2**32) / 2**32
    radius = np.sqrt(-2 * np.log(uniform))
    angle = 8 * np.arctan(np.longdouble(1)) * (turns + shared % 2**20 / 2**20) / 2**32
    assert np.abs(values - radius * [np.cos(angle), np.sin(angle)]).max() < 2.0**-46
    assert values[0, 0] > 10.3
    assert stats.kstest(values[:, 3:].ravel(), "norm").pvalue > 0.01


@both_ways
def test_a_noisy_sum_is_the_exact_one_rounded_to_the_grid(xla):
    sums = np.float32([0, -0.0, 1e-30, -1e-30, 0.123, -77.7, 3e4, 1e12]).repeat(2000)
    source = GradientNoise(StepNoise(made_up(PLAN, Randomness("0"))), [tf.Variable(sums)])
    bits = source.take_bits()
    (found,) = tf.function(source.added, jit_compile=xla)([sums], bits)
    exact = sums + standard_normal(bits).numpy().astype(np.longdouble) * 0.6
    expected = (np.rint(exact * 512) / 512 + 0.0).astype(np.float32)  # No zero is negative.
    assert found.numpy().tobytes() == expected.tobytes() and (expected == 0).any()


def noise_of(model):
    units = units_of(np.zeros((2, *model.input_shape[1:])), [-1, -1])
    return trajectory(model, units, PLAN, randomness=Randomness("0")) * 7.0 / (2.0 * 0.3)


@pytest.mark.slow
def test_compiled_or_not_every_weight_gets_the_same_independent_noise(monkeypatch):
    model = keras.Sequential([keras.Input((91,)), keras.layers.Dense(91), keras.layers.Dense(91)])
    compiled = noise_of(model)
    monkeypatch.setattr(optimizer, "_LEAST_WEIGHTS_FOR_XLA", 10**9)
    np.testing.assert_allclose(noise_of(model), compiled, atol=1e-5)
    assert compiled.std(axis=1) == pytest.approx([1] * 3, rel=0.03)
    assert np.abs(np.corrcoef(compiled.reshape(6, -1)) - np.eye(6)).max() < 0.05


def test_a_constraint_that_xla_cannot_compile_still_trains_with_noise():
    class InPython(keras.constraints.Constraint):
        def __call__(self, weights):
            return tf.reshape(tf.numpy_function(np.copy, [weights], tf.float32), weights.shape)

    steps = noise_of(dense(9000, 2, kernel_constraint=InPython()))
    assert steps.std(axis=1) == pytest.approx([1] * 3, rel=0.03)

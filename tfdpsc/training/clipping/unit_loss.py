"""The loss of one unit, computed with no other unit in sight.

Guarantee: the model and the loss are given one unit's rows and seed, and what the model assigns
is discarded. So no layer, even one that mixes rows, can carry one unit's data into another's
gradient, which the analysis of DP-SGD assumes.

A unit's random draws, for dropout and the like, depend on the step's secret seed and its own row
index, and on nothing else. A draw that followed its place in the batch would change when another
unit is added, and so one unit could move the sum by more than the clip norm.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.keras_internals import global_seed_state, layers_in, seed_states
from tfdpsc.models.layers import augmentation
from tfdpsc.runtime import replaced
from tfdpsc.training.clipping.gradients import sum_of_squares

# (outputs [rows, width], targets [rows, target width]) -> loss [rows]. No row may read another.
Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_BITS = 24  # as many as float32 holds exactly
_stock_uniform = tf.random.stateless_uniform


class Unit(NamedTuple):
    """One unit's tensors. A chunk is the same with one more axis in front."""

    features: tf.Tensor  # [rows, *feature shape]
    targets: tf.Tensor  # [rows, target width]
    row_weights: tf.Tensor  # [rows]
    seed: tf.Tensor  # [2]


class UnitLoss:
    """A model and a loss, applied to one unit.

    Attributes:
        model: With trainable weights, one input of a fixed shape, and one output [rows, width].
        variables: The `tf.Variable` behind each of its trainable variables.
        spec: The shapes and types of a unit.
    """

    def __init__(self, model: keras.Model, loss: Loss, rows: int, target_width: int) -> None:
        (inputs,) = model.inputs
        self.model = model
        self.variables = [variable.value for variable in model.trainable_variables]
        self.spec = Unit(
            tf.TensorSpec([rows, *inputs.shape[1:]]),
            tf.TensorSpec([rows, target_width]),
            tf.TensorSpec([rows]),
            tf.TensorSpec([2], tf.int32),
        )
        self._loss, self._input_dtype = loss, inputs.dtype
        embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers_in(model))
        self._takes_ids = embeds or tf.as_dtype(inputs.dtype).is_integer
        self._seed_states = [*seed_states(model), global_seed_state()]

    def __call__(self, unit: Unit) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives Σ row_weight·loss, and the model's outputs in float32."""
        features = unit.features
        if self._takes_ids:
            # NaN would become a wild index. Such a unit is dropped anyway: see `is_usable`.
            features = tf.where(tf.math.is_finite(features), features, 0.0)
        with seeded(self.model, self._seed_states, unit.seed):
            outputs = self.model(tf.cast(features, self._input_dtype), training=True)
        outputs = tf.cast(tf.nest.flatten(outputs)[0], tf.float32)
        losses = tf.ensure_shape(self._loss(outputs, unit.targets), unit.row_weights.shape)
        return tf.reduce_sum(losses * unit.row_weights), outputs


def is_usable(chunk: Unit) -> tf.Tensor:
    """Whether the squares of each unit's features have a finite sum, [units].

    The gradient alone would not tell: a saturating layer can hide an infinite feature.
    """
    features = tf.reshape(chunk.features, [*chunk.row_weights.shape, -1])
    return tf.reduce_all(tf.math.is_finite(sum_of_squares(features)), axis=1)


def unit_seeds(step_seed: int, rows: np.ndarray) -> np.ndarray:
    """Hashes one row index a unit with SplitMix64: int32, [units, 2]."""
    state = np.uint64(step_seed) + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state ^ (state >> np.uint64(31))).view(np.int32).reshape(-1, 2)


@contextlib.contextmanager
def seeded(model: keras.Model, states: list[keras.Variable], seed: tf.Tensor) -> Iterator[None]:
    """Inside, the model draws from `seed` (int32, [2]), and what it assigns is thrown away.

    TensorFlow's stateless generators take one seed a call, which would put a loop over the units.
    So those that Keras calls give way to a hash of the same seed, which is plain arithmetic.
    """
    values = [(v, tf.cast(seed + [index, 0], v.dtype)) for index, v in enumerate(states)]  # noqa: RUF005
    with (
        keras.StatelessScope(values),
        replaced(tf.random, stateless_uniform=_uniform, stateless_normal=_normal),
        replaced(tf.nn.experimental, stateless_dropout=_dropout),
        augmentation.vectorizable(model),
    ):
        yield


def _uniform(
    shape: Any, seed: Any, minval: Any = 0, maxval: Any = None, dtype: Any = "float32", **rest: Any
) -> tf.Tensor:
    dtype = tf.as_dtype(dtype)
    if dtype.is_floating:
        low, high = tf.cast(minval, dtype), tf.cast(1 if maxval is None else maxval, dtype)
        # With more bits than the type holds, a draw could round up to `maxval`.
        bits = _BITS if dtype.size > 2 else 8
        # `% 1` changes no value. XLA takes it for costly, and so stops hashing anew for each pixel.
        fractions = tf.cast(_random_bits(shape, seed, bits), tf.float32) / 2**bits % 1
        return low + (high - low) * tf.cast(fractions, dtype)
    if maxval is None:  # The type's whole range.
        return _stock_uniform(shape, seed, minval, maxval, dtype, **rest)
    low, high = tf.cast(minval, tf.int64), tf.cast(maxval, tf.int64)
    keys = seed, tf.bitwise.invert(seed)
    upper, lower = (tf.cast(_random_bits(shape, key, 31), tf.int64) for key in keys)
    return tf.cast(low + (upper * 2**31 + lower) % (high - low), dtype)


def _normal(
    shape: Any, seed: Any, mean: Any = 0, stddev: Any = 1, dtype: Any = "float32", **_: Any
) -> tf.Tensor:
    midpoints = tf.cast(_random_bits(shape, seed, _BITS - 1), tf.float32) + 0.5
    standard = tf.cast(2**0.5 * tf.math.erfinv(midpoints / 2 ** (_BITS - 2) - 1), dtype)
    return tf.cast(mean, dtype) + tf.cast(stddev, dtype) * standard


def _dropout(x: tf.Tensor, rate: Any, seed: Any, noise_shape: Any = None, **_: Any) -> tf.Tensor:
    bits = _random_bits(tf.shape(x) if noise_shape is None else noise_shape, seed, _BITS)
    keep = bits >= tf.cast(rate * 2**_BITS, tf.int32)
    return tf.where(keep, x / tf.cast(1 - rate, x.dtype), tf.zeros_like(x))


def _random_bits(shape: Any, seed: Any, bits: int) -> tf.Tensor:
    """Integers in [0, 2**bits): a hash of the seed and of each entry's index."""
    shape, key = tf.cast(tf.convert_to_tensor(shape), tf.int32), tf.cast(seed, tf.uint32)
    counters = tf.cast(tf.reshape(tf.range(tf.reduce_prod(shape)), shape), tf.uint32)
    # Keras's seeds count upwards in both halves, so neither is used as it is.
    first = _scramble(key[0] + _scramble(key[1]))
    hashed = _scramble(tf.bitwise.bitwise_xor(_scramble(counters + first), _scramble(key[1])))
    return tf.cast(tf.bitwise.right_shift(hashed, 32 - bits), tf.int32)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's final mix."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift)) * factor
    return bits

"""Gives every unit its own random draws, for dropout and the like.

Guarantee: a unit's draws depend on the step's secret seed and its own row index, and on nothing
else. A draw that followed its place in the batch would change when another unit is added, and so
one unit could move the sum by more than the clip norm.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.keras_internals.patching import patched, stock_layers
from tfdpsc.models.keras_internals.seeding import global_seed_state


def unit_seeds(step_seed: int, rows: np.ndarray) -> np.ndarray:
    """Hashes one row index a unit with SplitMix64: int32, [units, 2]."""
    state = np.uint64(step_seed) + rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return (state ^ (state >> np.uint64(31))).view(np.int32).reshape(-1, 2)


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The variables that Keras's random operations draw their seeds from."""
    own = [v for v in model.non_trainable_variables if v.name == "seed_generator_state"]
    return [*own, global_seed_state()]


@contextlib.contextmanager
def seeded(model: keras.Model, states: list[keras.Variable], seed: tf.Tensor) -> Iterator[None]:
    """Inside, the model draws from `seed` (int32, [2]), and what it assigns is thrown away."""
    streams = itertools.count()
    graph = tf.compat.v1.get_default_graph()

    def dropout(layer: Any, call: Any, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        # TensorFlow's generators take one seed a call, which would put a loop over the units.
        plain = layer.noise_shape is None and inputs.shape.is_fully_defined()
        in_a_loop = tf.compat.v1.get_default_graph() is not graph
        if not (training and 0 < layer.rate < 1 and plain) or in_a_loop:
            return call(inputs, training=training)
        bits = _random_bits(seed, next(streams), inputs.shape)
        keep = bits >= int(layer.rate * 2**24)
        return tf.where(keep, inputs / (1 - layer.rate), tf.zeros_like(inputs))

    values = [(v, tf.cast(seed + [index, 0], v.dtype)) for index, v in enumerate(states)]  # noqa: RUF005
    with (
        keras.StatelessScope(values),
        patched(stock_layers(model, [keras.layers.Dropout]), dropout),
    ):
        yield


def _random_bits(seed: tf.Tensor, stream: int, shape: tf.TensorShape) -> tf.Tensor:
    """Integers in [0, 2**24): a keyed hash of the stream and of each entry's index."""
    key = tf.bitcast(seed, tf.uint32)
    counters = tf.cast(tf.reshape(tf.range(math.prod(shape)), shape), tf.uint32)
    bits = _scramble(
        tf.bitwise.bitwise_xor(_scramble(counters + key[0]), _scramble(key[1] + stream))
    )
    return tf.cast(tf.bitwise.right_shift(bits, 8), tf.int32)


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's final mix."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, shift)) * factor
    return bits

"""Many copies of one small network, trained side by side in one graph. They share nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.training.clipping.types import RowSource

BATCH_SIZE = 32
_WEIGHTS_AT_ONCE = 1 << 19  # With Adam's moments, about what a CPU's cache holds.
_DENSE_PARTS = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Dense)
_generator = np.random.default_rng  # Seeded by the system. No guarantee rests on its secrecy.


class StackedTeachers:
    """PATE's teachers as copies of one Keras head, trained and queried a group at a time.

    Every variable of `head`, running statistics too, gets a first axis over the teachers, so a
    record changes no teacher but the one whose shard holds it.
    """

    def __init__(self, head: keras.Model, count: int) -> None:
        self._head = head
        self._size = min(count, max(1, _WEIGHTS_AT_ONCE // head.count_params()))
        self._groups: list[tuple[int, list[tf.Tensor], list[tf.Tensor]]] = []
        # Dense layers become one batched product. Others would gain nothing over a loop.
        is_dense = all(type(layer) in _DENSE_PARTS for layer in head.layers)
        self._map = tf_internals.vectorized_map if is_dense else _one_by_one
        self._step = tf.function(self._adam_step, jit_compile=is_dense, autograph=False)
        self._labels = tf.function(self._top_classes, reduce_retracing=True, autograph=False)

    def fit(
        self,
        features: RowSource,
        labels: np.ndarray,
        shards: Sequence[np.ndarray],
        steps: int,
        rate: float,
    ) -> None:
        """Trains one teacher on each list of rows, by Adam with a cosine schedule."""
        generator = _generator()
        for start in range(0, len(shards), self._size):
            group = list(shards[start : start + self._size])
            real = len(group)
            group += [group[0]] * (self._size - real)  # Padding, which never votes.
            weights, state = (
                [tf.stack([variable.value] * self._size) for variable in variables]
                for variables in (
                    self._head.trainable_variables,
                    self._head.non_trainable_variables,
                )
            )
            moments = [[tf.zeros_like(w) for w in weights]] * 2
            draws = np.stack([generator.choice(rows, (steps, BATCH_SIZE)) for rows in group], 1)
            for step, rows in enumerate(draws, 1):
                size = rate * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
                size *= math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                batch = tf.constant(features[rows]), tf.constant(labels[rows])
                weights, state, moments = self._step(
                    weights, state, moments, batch, tf.constant(size, tf.float32)
                )
            self._groups.append((real, weights, state))

    def predict(self, features: np.ndarray) -> list[np.ndarray]:
        """Returns each teacher's class for every row."""
        inputs = tf.constant(features)
        return [
            ballot
            for real, weights, state in self._groups
            for ballot in self._labels(weights, state, inputs).numpy()[:real]
        ]

    def _adam_step(self, weights: Any, state: Any, moments: Any, batch: Any, size: Any) -> Any:
        gradients, state = self._map(self._gradient, (weights, state, *batch))
        means = [0.9 * m + 0.1 * g for m, g in zip(moments[0], gradients, strict=True)]
        squares = [0.999 * v + 0.001 * g * g for v, g in zip(moments[1], gradients, strict=True)]
        weights = [
            w - size * m / (tf.sqrt(v) + 1e-7)
            for w, m, v in zip(weights, means, squares, strict=True)
        ]
        return weights, state, [means, squares]

    def _gradient(self, teacher: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        weights, state, features, labels = teacher
        features = tf.where(tf.math.is_finite(features), features, 0.0)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            logits, state, penalties = self._head.stateless_call(
                weights, state, features, training=True, return_losses=True
            )
            truths = tf.one_hot(labels, logits.shape[-1])
            loss = -tf.reduce_sum(truths * tf.nn.log_softmax(logits)) / BATCH_SIZE + sum(penalties)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return list(map(tf.convert_to_tensor, gradients)), list(state)

    def _top_classes(self, weights: Any, state: Any, features: tf.Tensor) -> tf.Tensor:
        def one(teacher: Any) -> tf.Tensor:
            logits, _ = self._head.stateless_call(*teacher, features, training=False)
            return tf.argmax(tf.where(tf.math.is_finite(logits), logits, 0.0), axis=1)

        return self._map(one, (weights, state))


def _one_by_one(function: Callable[[Any], Any], stacked: Any) -> Any:
    first = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), stacked)
    traced = tf.function(function, autograph=False).get_concrete_function(first)
    signature = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
    return tf.map_fn(traced, stacked, fn_output_signature=signature)

"""PATE's teachers: models trained without privacy, each on one shard, and kept in memory only.

Guarantee: a unit lies in one shard, so adding it changes at most one teacher's vote on any input.
The noisy vote's analysis assumes this (Papernot et al., 2017 and 2018).
"""

import contextlib
import copy
import dataclasses
import math
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, cause_of
from tfdpsc.models import tf_internals
from tfdpsc.models.keras_internals import seeded
from tfdpsc.models.network import Network
from tfdpsc.training.clipping.chunks import RowSource
from tfdpsc.training.features import compute_features
from tfdpsc.training.settings import plain_rate
from tfdpsc.training.task import family_of, squared_norm

_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 20, 150, 3000
_MOST_WEIGHTS = 1 << 30
BATCH_SIZE = 32
_WEIGHTS_AT_ONCE = 1 << 19  # With Adam's moments, about what a CPU's cache holds.
_DENSE_PARTS = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Dense)


@dataclasses.dataclass(frozen=True)
class Prototype:
    """The untrained model or estimator of which every teacher is a copy.

    Attributes:
        network: Gives the frozen features. Its head is the teacher, if there is no estimator.
        family: The kind of model, which picks the default rate.
        estimator: An object with `fit(features, class indices)` and `predict(features)`.
    """

    network: Network
    family: str
    estimator: Any = None
    steps: int | None = None
    learning_rate: float | None = None

    def require_usable(self, schema: Schema, count: int) -> None:
        """Tries one teacher on made-up rows. On real ones, a failure must stay unseen."""
        classes = len(schema.classes)
        features = self.network.frozen_features(schema.synthetic_inputs(10 * classes)).numpy()
        labels = np.arange(len(features)) % classes
        if self.estimator is None and count * self.network.head.count_params() > _MOST_WEIGHTS:
            raise InputError(
                f"{count} such teachers hold over {_MOST_WEIGHTS:,} weights. Use a smaller "
                "--teacher, or fewer --teachers."
            )
        try:
            if self.estimator is None:
                StackedTeachers(self.network.head, 1).fit(features, labels, [labels], 1, 0.0)
            else:
                _predicted(_fitted(self.estimator, features, labels), features, classes)
        except Exception as error:  # The user's code can raise anything.
            raise InputError(
                f"The teacher fails on made-up rows. {cause_of(error)} It must be a Keras model, "
                "or have fit(features, class indices) and predict(features) that gives indices."
            ) from error


class Teachers:
    """An ensemble of `count` teachers, which is trained when it is made.

    A teacher with an empty shard, or one that fails, casts no vote.

    Args:
        nominal_rows: The public, expected size of a shard. It fixes the steps.
    """

    def __init__(
        self,
        prototype: Prototype,
        schema: Schema,
        records: Records,
        shards: np.ndarray,
        count: int,
        nominal_rows: float,
        scratch: Path,
    ) -> None:
        assert records.labels is not None
        self._frozen_features: keras.Model = prototype.network.frozen_features
        self._schema, self._scratch = schema, scratch
        features, labels = self._features(records), schema.label_indices(records.labels)
        shard_rows = [np.flatnonzero((shards == shard) & (labels >= 0)) for shard in range(count)]
        shard_rows = [rows for rows in shard_rows if len(rows)]
        self._stacked: StackedTeachers | None = None
        self._estimators: list[Any] = []
        if prototype.estimator is not None:
            for rows in shard_rows:
                teacher = _or_none(_fitted, prototype.estimator, features[rows], labels[rows])
                self._estimators += [] if teacher is None else [teacher]
            return
        steps = min(max(round(_EPOCHS * nominal_rows / BATCH_SIZE), _LEAST_STEPS), _MOST_STEPS)
        family = family_of(prototype.network, prototype.family, is_noisy=False)
        rate = plain_rate("adam", family, squared_norm(prototype.network, family))
        self._stacked = StackedTeachers(prototype.network.head, count)
        self._stacked.fit(
            features, labels, shard_rows, prototype.steps or steps, prototype.learning_rate or rate
        )

    def votes(self, records: Records) -> np.ndarray:
        """Returns exact, and so private, counts: [rows, classes]."""
        features, classes = self._features(records), len(self._schema.classes)
        counts = np.zeros((len(records), classes), np.int64)
        for start in range(0, len(records), 256):
            rows = np.arange(start, min(start + 256, len(records)))
            block = np.nan_to_num(features[rows], posinf=0, neginf=0)
            ballots: Sequence[np.ndarray | None] = (
                self._stacked.predict(block)
                if self._stacked
                else [_or_none(_predicted, one, block, classes) for one in self._estimators]
            )
            for ballot in ballots:
                if ballot is not None:
                    counts[rows, ballot] += 1
        return counts

    def _features(self, records: Records) -> RowSource:
        return compute_features(self._frozen_features, records, self._schema, self._scratch)


def _flat(features: np.ndarray) -> np.ndarray:
    """Always a copy, so that no teacher can change what the next one sees."""
    return np.nan_to_num(features.reshape(len(features), -1), posinf=0, neginf=0)


@contextlib.contextmanager
def _fresh_generators() -> Iterator[None]:
    """Gives a teacher new global generators.

    After a user's seed, what one teacher draws would depend on how much the others had drawn, and
    so on their shards.
    """
    state = np.random.get_state()  # noqa: NPY002
    np.random.seed(secrets.randbits(32))  # noqa: NPY002
    try:
        with seeded(None), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def _fitted(estimator: Any, features: np.ndarray, labels: np.ndarray) -> Any:
    teacher = copy.deepcopy(estimator)
    with _fresh_generators():
        teacher.fit(_flat(features), labels)
    return teacher


def _predicted(teacher: Any, features: np.ndarray, classes: int) -> np.ndarray:
    with _fresh_generators():
        answers = np.asarray(teacher.predict(_flat(features)))
    if answers.shape == (len(features), classes):
        answers = answers.argmax(axis=1)
    answers = answers.reshape(len(features))
    if not np.isin(answers, np.arange(classes)).all():
        raise ValueError("predict gave something other than class indices")
    return answers.astype(np.int64)


def _or_none(function: Any, *arguments: Any) -> Any:
    """An error would tell of the shard, as when it holds a single class."""
    try:
        return function(*arguments)
    except Exception:
        return None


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

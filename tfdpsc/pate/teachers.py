"""PATE's teachers: models trained without privacy, each on one shard, and kept in memory only.

Guarantee: a unit lies in one shard, so adding it changes at most one teacher's vote on any input.
The noisy vote's analysis assumes this (Papernot et al., 2017 and 2018).
"""

import contextlib
import copy
import dataclasses
import functools
import secrets
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, refusing, tolerating_errors
from tfdpsc.models.keras_internals import seeded
from tfdpsc.models.network import Network
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.training.features import compute_features
from tfdpsc.training.settings import plain_rate
from tfdpsc.training.task import family_of, squared_norm

_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 20, 150, 3000
_MOST_WEIGHTS = 1 << 30
_BATCH_SIZE, _BLOCK = 32, 256
_DENSE_PARTS = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Dense)
_generator = np.random.default_rng  # Seeded by the system. No guarantee rests on its secrecy.

# A trained teacher takes features, and gives a class index or a score for each class, for each row.
Teacher = Callable[[np.ndarray], Any]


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

    def trainer(self, nominal_rows: float) -> Callable[[np.ndarray, np.ndarray], Teacher]:
        """Returns what trains a teacher on a shard, whose public, expected size fixes the steps."""
        if self.estimator is not None:
            return self._fitted
        steps = min(max(round(_EPOCHS * nominal_rows / _BATCH_SIZE), _LEAST_STEPS), _MOST_STEPS)
        family = family_of(self.network, self.family, is_noisy=False)
        rate = self.learning_rate or plain_rate("adam", family, squared_norm(self.network, family))
        return _HeadTrainer(self.network.head, self.steps or steps, rate).fit

    def _fitted(self, features: np.ndarray, labels: np.ndarray) -> Teacher:
        teacher = copy.deepcopy(self.estimator)
        teacher.fit(features.reshape(len(features), -1), labels)
        return lambda rows: teacher.predict(rows.reshape(len(rows), -1))

    def require_usable(self, schema: Schema, count: int) -> None:
        """Tries one teacher on made-up rows. On real ones, a failure must stay unseen."""
        classes = len(schema.classes)
        features = self.network.frozen_features(schema.synthetic_inputs(10 * classes)).numpy()
        if self.estimator is None and count * self.network.head.count_params() > _MOST_WEIGHTS:
            raise InputError(
                f"{count} such teachers hold over {_MOST_WEIGHTS:,} weights. Use a smaller "
                "--teacher, or fewer --teachers."
            )
        cure = "It must be a Keras model, or have `fit` and a `predict` that gives class indices."
        with refusing("The teacher fails on made-up rows.", cure), _fresh_generators():
            train = dataclasses.replace(self, steps=1).trainer(len(features))
            _ballot(train(_finite(features), np.arange(len(features)) % classes), features, classes)


class Teachers:
    """An ensemble of `count` teachers, which is trained when it is made.

    A teacher with an empty shard casts no vote. Nor does one that fails, since the error would
    tell of its shard, as when that holds a single class.

    Args:
        nominal_rows: The public, expected size of a shard.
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
        self._features = functools.partial(
            compute_features, prototype.network.frozen_features, schema=schema, scratch=scratch
        )
        self._classes, train = len(schema.classes), prototype.trainer(nominal_rows)
        features, labels = self._features(records), schema.label_indices(records.labels)
        self._teachers: list[Teacher] = []
        for shard in range(count):
            if len(rows := np.flatnonzero((shards == shard) & (labels >= 0))):
                with tolerating_errors(), _fresh_generators():
                    self._teachers.append(train(_finite(features[rows]), labels[rows]))

    def votes(self, records: Records) -> np.ndarray:
        """Returns exact, and so private, counts: [rows, classes]."""
        features, counts = self._features(records), np.zeros((len(records), self._classes), int)
        for start in range(0, len(records), _BLOCK):
            rows = np.arange(start, min(start + _BLOCK, len(records)))
            block = features[rows]
            for teacher in self._teachers:
                with tolerating_errors(), _fresh_generators():
                    counts[rows, _ballot(teacher, block, self._classes)] += 1
        return counts


def _finite(features: np.ndarray) -> np.ndarray:
    """Always a copy, so that no teacher can change what the next one sees."""
    return np.nan_to_num(features, posinf=0, neginf=0)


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


def _ballot(teacher: Teacher, features: np.ndarray, classes: int) -> np.ndarray:
    answers = np.asarray(teacher(_finite(features)))
    if answers.shape == (len(features), classes):
        answers = answers.argmax(axis=1)
    if not np.isin(answers, np.arange(classes)).all():
        raise ValueError("predict gave something other than class indices")
    return answers.reshape(len(features)).astype(np.int64)


def _require_no_fixed_seed(*functions: Any) -> None:
    """All teachers would read one stream, so one shard could shift what the others draw."""
    graphs = (function.get_concrete_function().graph.as_graph_def() for function in functions)
    for node in (node for graph in graphs for node in nodes_of(graph)):
        if "seed" in node.attr and node.attr["seed"].i:
            raise InputError(
                "The teacher draws from tf.random under a fixed seed, its own or a global one, so "
                "one record could sway several votes. Draw from keras.random instead."
            )


class _HeadTrainer:
    """Trains copies of one Keras head, by Adam with a cosine schedule.

    A copy is its own list of values for every variable, running statistics too. The head is never
    changed, so no teacher leaves anything for the next.
    """

    def __init__(self, head: keras.Model, steps: int, rate: float) -> None:
        self._head, counts = head, np.arange(1, steps + 1)
        rates = rate * (1 + np.cos(np.pi * (counts - 1) / steps)) / 2
        self._rates = (rates * np.sqrt(1 - 0.999**counts) / (1 - 0.9**counts)).astype(np.float32)
        is_dense = all(type(layer) in _DENSE_PARTS for layer in head.layers)  # Else XLA is slower.
        rows = tf.TensorSpec((None, *head.inputs[0].shape[1:]))
        shapes = [
            rows,
            tf.TensorSpec([None], tf.int64),
            tf.TensorSpec([steps, _BATCH_SIZE], tf.int64),
        ]
        self._train = tf.function(self._trained, shapes, autograph=False, jit_compile=is_dense)
        self._logits = tf.function(head.stateless_call, reduce_retracing=True, autograph=False)
        answer = tf.function(lambda inputs: head(inputs, training=False), [rows], autograph=False)
        _require_no_fixed_seed(self._train, answer)

    def fit(self, features: np.ndarray, labels: np.ndarray) -> Teacher:
        batches = _generator().choice(len(labels), (len(self._rates), _BATCH_SIZE))
        # Shards are padded to a power of two, so that few shapes are compiled.
        rows = np.resize(np.arange(len(labels)), 1 << len(labels).bit_length())
        values = self._train(features[rows], labels[rows].astype(np.int64), batches)
        return lambda inputs: _finite(self._logits(*values, inputs, training=False)[0].numpy())

    def _trained(self, features: tf.Tensor, labels: tf.Tensor, batches: tf.Tensor) -> Any:
        def step(before: Any, batch: Any) -> Any:
            (weights, state, means, squares), (rows, rate) = before, batch
            with tf.GradientTape() as tape:
                tape.watch(weights)
                logits, state, penalties = self._head.stateless_call(
                    weights, state, tf.gather(features, rows), training=True, return_losses=True
                )
                truths = tf.one_hot(tf.gather(labels, rows), logits.shape[-1])
                loss = -tf.reduce_sum(truths * tf.nn.log_softmax(logits)) / _BATCH_SIZE
                loss += sum(penalties)
            gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
            for index, gradient in enumerate(map(tf.convert_to_tensor, gradients)):
                means[index] = 0.9 * means[index] + 0.1 * gradient
                squares[index] = 0.999 * squares[index] + 0.001 * gradient**2
                weights[index] -= rate * means[index] / (tf.sqrt(squares[index]) + 1e-7)
            return weights, list(state), means, squares

        weights = list(map(tf.convert_to_tensor, self._head.trainable_variables))
        state = list(map(tf.convert_to_tensor, self._head.non_trainable_variables))
        zeros = list(map(tf.zeros_like, weights))
        return tf.foldl(step, (batches, self._rates), (weights, state, zeros, zeros))[:2]

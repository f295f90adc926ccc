"""The protocol of a selection method, and the scores that several of them share."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tfdpsc.selection.methods.trained_model import ModelOutputs

_STEEP_MARGIN = 60.0


class ScoredLogits(NamedTuple):
    """A method's result for a batch.

    Attributes:
        logits: They give the prediction, [rows, classes].
        score: Lower is more confident, [rows].
    """

    logits: tf.Tensor
    score: tf.Tensor


class Method(Protocol):
    """A selection method: it scores each row on its own, from what training released.

    Attributes:
        bound: Scores lie in [0, bound].
    """

    @property
    def bound(self) -> float: ...

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits: ...


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns log(p / (1 − p)) for the label's probability p. Works on any leading axes."""
    is_label = tf.one_hot(labels, logits.shape[-1], True, False, dtype=tf.bool)
    own = tf.reduce_sum(tf.where(is_label, logits, 0.0), axis=-1)
    return own - tf.reduce_logsumexp(tf.where(is_label, -1e30, logits), axis=-1)


def top_margin(logits: tf.Tensor) -> tf.Tensor:
    """Returns the margin of the likeliest class."""
    return margin(logits, tf.argmax(logits, axis=-1))


def doubt(margins: tf.Tensor) -> tf.Tensor:
    """Returns 1 − p from the margin. Past 60 it falls slower, so as never to reach 0."""
    excess = tf.maximum(margins - _STEEP_MARGIN, 0.0)
    eased = tf.minimum(margins, _STEEP_MARGIN) + 10 * (excess / (excess + 100))
    return tf.exp(-tf.math.softplus(eased))


def log_mean_probabilities(logits: tf.Tensor) -> tf.Tensor:
    """Averages the softmax over axis 1 of [rows, votes, classes], without leaving log space."""
    return tf.reduce_logsumexp(tf.nn.log_softmax(logits), axis=1) - tf.math.log(
        float(logits.shape[1])
    )

"""Decision rules: from a method's logits and score to an answer or a rejection.

The exported graph, its validator, `Classifier.predict` and the reports all call `decide`. Under
every rule, an input is accepted exactly if its final score is at most the rule's threshold.
"""

import abc
import dataclasses

import numpy as np
import tensorflow as tf

from tfdpsc.selection.decision import Decision

_LEAST_SLOPE = 0.01


def accepts(score: tf.Tensor, threshold: float) -> tf.Tensor:
    """Whether each score is at most the threshold, compared in float32 as when served."""
    return score <= tf.constant(threshold, tf.float32)


@dataclasses.dataclass(frozen=True)
class DecisionRule(abc.ABC):
    """Decides on each row alone. A subclass says which class to answer, and how doubtful that is.

    Attributes:
        threshold: The largest score that is accepted.
        recalibration: For two classes, the slope and the intercept that correct the log-odds of
            the second. It changes the probabilities, and no decision.
    """

    threshold: float
    recalibration: tuple[float, float] | None = None

    def decide(self, logits: tf.Tensor, score: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `prediction`, `accepted`, `score` and `probabilities`.

        Args:
            logits: [rows, classes]. A row of NaN marks a broken input, which gets even odds.
            score: The method's own, [rows]. That of a broken input is past the method's bound.
        """
        is_valid = tf.reduce_all(tf.math.is_finite(logits), axis=1)
        logits = tf.where(is_valid[:, None], logits, 0.0)
        answer, score = self._answer(logits, score, is_valid)
        if self.recalibration:
            corrected = self._corrected(logits[:, 1] - logits[:, 0], *self.recalibration)
            corrected = tf.where(is_valid, tf.clip_by_value(corrected, -1e30, 1e30), 0.0)
            logits = tf.stack([tf.zeros_like(corrected), corrected], axis=1)
        accepted = accepts(score, self.threshold)
        return {
            "prediction": tf.where(accepted, answer, tf.constant(-1, tf.int64)),
            "accepted": accepted,
            "score": score,
            "probabilities": tf.nn.softmax(logits),
        }

    def apply(self, logits: np.ndarray, score: np.ndarray) -> dict[str, np.ndarray]:
        """Runs `decide` on arrays."""
        with tf.device("CPU"):
            outputs = self.decide(tf.constant(logits, tf.float32), tf.constant(score, tf.float32))
        return {name: values.numpy() for name, values in outputs.items()}

    @abc.abstractmethod
    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the class that each row gets if it is accepted, and its final score."""

    def _corrected(self, log_odds: tf.Tensor, slope: float, intercept: float) -> tf.Tensor:
        return slope * log_odds + intercept


class SingleThreshold(DecisionRule):
    """Answers the likeliest class where the method's own score is at most the threshold."""

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.argmax(tf.nn.softmax(logits), axis=1), score

    def _corrected(self, log_odds: tf.Tensor, slope: float, intercept: float) -> tf.Tensor:
        """Stops short of even odds, so that the answer stays the likeliest class."""
        wanted, limit = super()._corrected(log_odds, slope, intercept), _LEAST_SLOPE * log_odds
        return tf.where(log_odds > 0, tf.maximum(wanted, limit), tf.minimum(wanted, limit))


def rule_of(decision: Decision) -> DecisionRule:
    """Returns the rule that a stored decision describes."""
    return SingleThreshold(decision.threshold)

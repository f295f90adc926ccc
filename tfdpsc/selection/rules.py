"""Decision rules: from a method's logits and score to an answer or a rejection.

The exported graph, its validator, `Classifier.predict` and the reports all call `decide`. Under
every rule, an input is accepted exactly if its final score is at most the rule's threshold.
"""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdpsc.selection.decision import LEAD_THRESHOLD, Decision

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
    recalibration: Sequence[float] | None = None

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


@dataclasses.dataclass(frozen=True)
class RuleIn(DecisionRule):
    """Answers a class where its lead, its logit less the largest other, is above its threshold.

    With two classes these are a clinic's rule-in and rule-out thresholds.

    Attributes:
        class_thresholds: No two have a negative sum, so at most one class passes.
    """

    class_thresholds: Sequence[float] = ()

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        excess = _excess(logits, self.class_thresholds)
        return tf.argmax(excess, axis=1), _score(-tf.reduce_max(excess, axis=1), is_valid)


@dataclasses.dataclass(frozen=True)
class RuleOut(DecisionRule):
    """Rules a class out where its lead is below its threshold, and rejects if several are left.

    It answers the class that is left or, where none is, the likeliest.
    """

    class_thresholds: Sequence[float] = ()

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        excess = _excess(logits, self.class_thresholds)
        largest = tf.math.top_k(excess, 2).values
        answer = tf.where(largest[:, 0] > 0, tf.argmax(excess, axis=1), tf.argmax(logits, axis=1))
        return answer, _score(largest[:, 1], is_valid)


def rule_of(decision: Decision) -> DecisionRule:
    """Returns the rule that a stored decision describes."""
    if decision.class_thresholds is None:
        return SingleThreshold(decision.threshold, decision.recalibration)
    kind = {"rule_in": RuleIn, "rule_out": RuleOut}[decision.rule]
    return kind(decision.threshold, decision.recalibration, decision.class_thresholds)


def _excess(logits: tf.Tensor, thresholds: Sequence[float]) -> tf.Tensor:
    """Returns each lead less its threshold. In float64 its sign is the one calibration counted."""
    first, second = tf.split(tf.math.top_k(logits, 2).values, 2, axis=1)
    leads = logits - tf.where(logits == first, second, first)
    return tf.cast(leads, tf.float64) - tf.constant(thresholds, tf.float64)


def _score(miss: tf.Tensor, is_valid: tf.Tensor) -> tf.Tensor:
    """Returns a score from 0 to 1 that is accepted exactly where `miss` is negative."""
    score, half = tf.cast(tf.sigmoid(miss), tf.float32), np.float32(LEAD_THRESHOLD)
    score = tf.where(miss < 0, score, tf.maximum(score, np.nextafter(half, np.float32(1))))
    return tf.where(is_valid, score, 2.0)

"""Selective classification by training dynamics: late disagreement with the last checkpoint."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdpsc.selection.methods.base import ScoredLogits, doubt, top_margin
from tfdpsc.selection.methods.trained_model import ModelOutputs

_LEAST_WEIGHT = 1e-7  # Keeps the tie-break within float32.


def thinned(count: int, keep: int | None) -> np.ndarray:
    """Returns `keep` evenly spaced indices out of `count`, ending with the last."""
    keep = min(keep or count, count)
    return -(-count * np.arange(1, keep + 1) // keep) - 1


def power_weights(positions: np.ndarray, k: float, reverse: bool) -> np.ndarray:
    """Returns the paper's (t/T)^k, or 1 − (t/T)^k."""
    return 1 - positions**k if reverse else positions**k


def empirical_weights(disagreement_rate: np.ndarray) -> np.ndarray:
    """Returns the weights that rank as Σ (a − e)² / var does, for a of mean e on public data.

    As a is 0 or 1, that sum is a constant plus Σ a·(1 − 2e) / var.
    """
    rate = np.clip(disagreement_rate, 1e-3, 0.5)
    return (1 - 2 * rate) / (rate * (1 - rate))


def disagreements(member_outputs: ModelOutputs, chosen: np.ndarray) -> tf.Tensor:
    """Returns a_t, [rows, checkpoints]: 1 where checkpoint t's label is not the last one's."""
    labels = tf.argmax(member_outputs.history(chosen), axis=-1)
    return tf.cast(tf.not_equal(labels, labels[:, -1:]), tf.float32)


def with_ties_broken(score: tf.Tensor, logits: tf.Tensor, step: float) -> tf.Tensor:
    """Adds less than `step`, in the order of the softmax response."""
    margins = top_margin(logits)
    # Beside a score above zero, float32 would round a tiny 1 − p away.
    flatter = 1 / (1 + tf.math.softplus(margins))
    return score + step * tf.where(score > 0, flatter, doubt(margins))


@dataclasses.dataclass(frozen=True, eq=False)
class Sctd:
    """Scores by how often, and how late, checkpoints disagree with the final prediction.

    The terms are v_t·a_t, where a_t is 1 if checkpoint t disagrees (Rabanser et al., 2022).

    Attributes:
        chosen: The checkpoints to read.
        weights: v_t for each of them.
        form: `sum`; `avg`, the sum over Σ v_t; or `max`, the heaviest disagreement.
        tie_break: Whether the softmax response orders equal scores.
    """

    chosen: np.ndarray
    weights: np.ndarray
    form: str = "sum"
    tie_break: bool = True
    member: int = 0

    @property
    def scaled_weights(self) -> np.ndarray:
        return self.weights / (self.weights.sum() or 1) if self.form == "avg" else self.weights

    @property
    def tie_step(self) -> float:
        """Half the least weight: under the paper's weights, less than any two sums differ by."""
        weights = self.scaled_weights
        least = weights[weights > 0].min() if weights.any() else 1.0
        return max(float(least), _LEAST_WEIGHT) / 2

    @property
    def bound(self) -> float:
        weights = self.scaled_weights
        return float(weights.max() if self.form == "max" else weights.sum()) + self.tie_step

    def untied(self, member_outputs: ModelOutputs) -> tf.Tensor:
        terms = disagreements(member_outputs, self.chosen) * self.scaled_weights.astype(np.float32)
        return tf.reduce_max(terms, 1) if self.form == "max" else tf.reduce_sum(terms, 1)

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        member_outputs = members[self.member]
        logits, score = member_outputs.history(self.chosen)[:, -1], self.untied(member_outputs)
        if self.tie_break:
            score = with_ties_broken(score, logits, self.tie_step)
        return ScoredLogits(logits, score)

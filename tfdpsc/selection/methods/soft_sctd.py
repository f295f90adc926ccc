"""Soft SCTD: each checkpoint's doubt of the final label, in place of a disagreement of 0 or 1."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdpsc.selection.methods.base import ScoredLogits, doubt, margin
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True, eq=False)
class SoftSctd:
    """Scores by Σ v_t·(1 − p_t), where p_t is checkpoint t's probability of the final label.

    Attributes:
        chosen: The indices of the checkpoints that are read.
        weights: Their weights v_t.
    """

    chosen: np.ndarray
    weights: np.ndarray

    @property
    def bound(self) -> float:
        return float(self.weights.sum()) or 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        history = members[0].history(self.chosen)
        final_label = tf.argmax(history[:, -1:], axis=-1)
        doubts = doubt(margin(history, final_label))
        return ScoredLogits(
            history[:, -1], tf.reduce_sum(doubts * self.weights.astype(np.float32), 1)
        )

"""Self-Adaptive Training: rows that stay hard are taught to the extra output ⊥."""

import numpy as np
import tensorflow as tf
from scipy import special

from tfdpsc.selection.methods.cross_entropy import CrossEntropy, label_log_probability

_MOMENTUM = 0.9


class SelfAdaptiveTraining(CrossEntropy):
    """The loss of Self-Adaptive Training, with a moving target for each row (Huang et al., 2020).

    It is −t·log p_y − (1 − t)·log p_⊥, where a row's t follows its own p_y after the warm-up.
    The table of t is private. It shapes only that row's gradient, which is clipped like any other.
    """

    target_width = 2

    def __init__(
        self, num_classes: int, entropy_weight: float, num_rows: int, warmup: float
    ) -> None:
        super().__init__(num_classes, entropy_weight)
        self._warmup = warmup
        self.state["by_row_sat_targets"] = np.ones(num_rows, np.float32)

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        return np.stack([labels, self.state["by_row_sat_targets"][rows]], axis=-1)

    def observe(
        self, rows: np.ndarray, labels: np.ndarray, outputs: np.ndarray, progress: float
    ) -> None:
        if progress < self._warmup:
            return
        logits = np.nan_to_num(outputs[:, :-1]).astype(np.float64)
        p_y = special.softmax(logits, axis=1)[np.arange(len(rows)), labels] if len(rows) else 0
        table = self.state["by_row_sat_targets"]
        table[rows] = _MOMENTUM * table[rows] + (1 - _MOMENTUM) * p_y

    def _own_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        t, log_abstain = targets[:, 1], tf.nn.log_softmax(outputs)[:, -1]
        return -t * label_log_probability(outputs, targets) - (1 - t) * log_abstain

"""SelectiveNet, in a per-example form.

The published loss holds the batch's coverage, so one record would move every clipped gradient.
Here the coverage is a constant, taken from the noisy releases of earlier steps.

The selector g gets the sign of its gradient from that loss, and the size from a logistic loss. With
its own g·(1 − g), one overshoot of the lagging coverage would leave it stuck at 1 for good.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from scipy import special

from tfdpsc.selection.methods.base import ScoredLogits, doubt
from tfdpsc.selection.methods.cross_entropy import CrossEntropy, label_log_probability
from tfdpsc.selection.methods.trained_model import ModelOutputs

_PENALTY = 32.0
_SMOOTHING = 0.5
_SELECTOR_SCALE = 0.3  # Leaves most of the clip norm to the classifier.


class SelectiveNet(CrossEntropy):
    """SelectiveNet's loss, which trains a selector for one coverage (Geifman and El-Yaniv, 2019).

    ½[g·CE − 2λ·max(0, c − φ)·g] + ½·CE_aux. Outputs: classes, selector g, auxiliary classes."""

    target_width = 2

    def __init__(self, num_classes: int, entropy_weight: float, coverage: float) -> None:
        super().__init__(num_classes, entropy_weight)
        self._coverage = coverage
        self.state["sn_coverage"] = np.array(coverage)  # No shortfall until one is released.

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        shortfall = max(0.0, self._coverage - float(self.state["sn_coverage"]))
        return np.stack([labels, np.full(labels.shape, shortfall)], axis=-1)

    def statistic(self, outputs: np.ndarray) -> np.ndarray:
        return special.expit(_SELECTOR_SCALE * outputs[..., self.num_classes])

    def receive(self, noisy_mean: float) -> None:
        smoothed = _SMOOTHING * self.state["sn_coverage"] + (1 - _SMOOTHING) * noisy_mean
        self.state["sn_coverage"] = np.array(smoothed)

    def _own_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        classes = self.num_classes
        selector = _SELECTOR_SCALE * outputs[:, classes]
        main = -label_log_probability(outputs[:, :classes], targets)
        auxiliary = -label_log_probability(outputs[:, classes + 1 :], targets)
        cost = tf.stop_gradient(main - 2 * _PENALTY * targets[:, 1])
        steering = tf.abs(cost) * tf.math.softplus(tf.sign(cost) * selector)
        return (tf.stop_gradient(tf.sigmoid(selector)) * main + steering + auxiliary) / 2


@dataclasses.dataclass(frozen=True)
class SelectorOutput:
    """Scores by 1 − g, where g is the output of SelectiveNet's selector."""

    member: int
    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        member = members[self.member]
        selector = _SELECTOR_SCALE * member.outputs[:, member.logits.shape[1]]
        return ScoredLogits(member.logits, doubt(selector))

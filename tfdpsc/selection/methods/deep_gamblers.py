"""Deep Gamblers: the network may hedge its bet on an extra output ⊥."""

import math

import numpy as np
import tensorflow as tf

from tfdpsc.selection.methods.cross_entropy import CrossEntropy, label_log_probability


class DeepGamblers(CrossEntropy):
    """The gambler's loss, which trains an extra output ⊥ for abstaining (Liu et al., 2019).

    It is −log(p_y + p_⊥/reward), after a cross-entropy warm-up over the classes alone.
    """

    target_width = 2

    def __init__(
        self, num_classes: int, entropy_weight: float, reward: float, warmup: float
    ) -> None:
        super().__init__(num_classes, entropy_weight)
        self._reward, self._warmup = reward, warmup

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        return np.stack([labels, np.full(labels.shape, progress >= self._warmup)], axis=-1)

    def _own_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        hedge = tf.nn.log_softmax(outputs)[:, -1] - math.log(self._reward)
        bet = label_log_probability(outputs, targets)
        gamble = tf.reduce_logsumexp(tf.stack([bet, hedge], axis=1), axis=1)
        plain = label_log_probability(outputs[:, :-1], targets)
        return -tf.where(targets[:, 1] > 0, gamble, plain)

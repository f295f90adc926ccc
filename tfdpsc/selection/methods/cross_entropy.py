"""The ordinary loss, which the methods with losses of their own build on."""

import tensorflow as tf

from tfdpsc.training.objective import Objective


class CrossEntropy(Objective):
    """Cross-entropy, plus `entropy_weight` times the entropy of the class probabilities."""

    def __init__(self, num_classes: int, entropy_weight: float = 0.0) -> None:
        super().__init__()
        self.num_classes, self._entropy_weight = num_classes, entropy_weight

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        loss = self._own_loss(outputs, targets)
        if self._entropy_weight:
            log_p = tf.nn.log_softmax(outputs[:, : self.num_classes])
            loss -= self._entropy_weight * tf.reduce_sum(tf.exp(log_p) * log_p, axis=1)
        return loss

    def _own_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return -label_log_probability(outputs, targets)


def label_log_probability(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns log p_y, for the softmax over all of `logits`."""
    is_label = tf.one_hot(tf.cast(targets[:, 0], tf.int32), logits.shape[-1])
    return tf.reduce_sum(is_label * tf.nn.log_softmax(logits), axis=1)

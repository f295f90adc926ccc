"""Clips each unit's gradient, and sums the results.

Guarantee: each unit's term has an L2 norm of at most the clip norm, over all variables together
and up to float32 rounding, and reads no other unit. So the clip norm is the sum's sensitivity to
adding or removing a unit (Abadi et al., 2016, Algorithm 1).
"""

from collections.abc import Sequence

import tensorflow as tf

from tfdpsc.training.clipping.per_example_gradients import PerExampleGradient


def clip_and_sum(
    gradients: Sequence[PerExampleGradient], weights: tf.Tensor, clip_norm: float | None
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Gives Σ weight·gradient·min(1, clip_norm / ‖gradient‖) over the units, for each variable.

    Also gives each unit's norm before clipping.
    A unit adds exactly zero if its weight is zero, or if its squared norm is not a finite float32.

    Args:
        gradients: For each variable, the gradients of all units.
        weights: In [0, 1], [units].
        clip_norm: None leaves out the factor that clips.
    """
    squared_norms = tf.add_n([gradient.squared_norms() for gradient in gradients])
    norms = tf.sqrt(squared_norms)
    if clip_norm is not None:
        weights *= clip_norm / tf.maximum(norms, clip_norm)
    weights = tf.where(tf.math.is_finite(squared_norms), weights, 0.0)
    return [gradient.weighted_sum(weights) for gradient in gradients], norms

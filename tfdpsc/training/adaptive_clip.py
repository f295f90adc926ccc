"""Adaptive clipping (Andrew et al., 2021), by tensorflow-privacy's quantile estimator.

The engine keeps the plan's clip norm C. To clip at an estimate Cₜ, each gradient is first scaled by
C/Cₜ. The sum's sensitivity and noise therefore never change, and neither does the size of a step.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.noise import StepNoise
from tfdpsc.training.clipping.types import Batch, ClippedSum
from tfdpsc.training.optimizer import SecureGaussianSumQuery

_RATE = 0.2
_WIDEST_RATIO = 1e6


class AdaptiveClip:
    """The estimate of the clip norm. It does nothing unless the plan has a `clip_quantile`."""

    def __init__(self, noise: StepNoise) -> None:
        self._plan = plan = noise.plan
        self.state: dict[str, np.ndarray] = {}
        if plan.clip_quantile is not None:
            self._query = _quantile_query(noise)
            self._initial = self._query.initial_global_state()
            self.state["clip_ratio"] = np.array(1.0, np.float32)  # Cₜ / C

    def rescaled(self, batch: Batch) -> Batch:
        if not self.state:
            return batch
        return dataclasses.replace(batch, row_weights=batch.row_weights / self.state["clip_ratio"])

    def update(self, clipped: ClippedSum, pool: Callable[[float], float] = float) -> None:
        """Moves the estimate by a noisy count of unclipped units. `pool` sums over workers."""
        if not self.state:
            return
        centred = pool(np.where(clipped.norms <= self._plan.l2_norm_clip, 0.5, -0.5).sum())
        current = self._initial._replace(current_estimate=tf.constant(self.state["clip_ratio"]))
        ratio, _, _ = self._query.get_noised_result(tf.constant(centred, tf.float32), current)
        self.state["clip_ratio"] = np.array(np.clip(ratio, 1 / _WIDEST_RATIO, _WIDEST_RATIO), "f4")


def _quantile_query(noise: StepNoise) -> Any:
    base: Any = tf_privacy.load("dp_query.quantile_estimator_query").QuantileEstimatorQuery
    normalized = tf_privacy.load("dp_query.normalized_query").NormalizedQuery

    class SecureQuantileQuery(base):
        def _construct_below_estimate_query(self, stddev: float, expected_units: float) -> Any:
            return normalized(SecureGaussianSumQuery(0.5, noise.for_clip_count), expected_units)

    return SecureQuantileQuery(
        initial_estimate=1.0,
        target_quantile=noise.plan.clip_quantile,
        learning_rate=_RATE,
        below_estimate_stddev=0.0,  # The query above brings its own noise.
        expected_num_records=noise.plan.expected_batch_size,
        geometric_update=True,
    )

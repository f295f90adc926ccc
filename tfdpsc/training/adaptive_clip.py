"""Adaptive clipping (Andrew et al., 2021): the clip norm follows a quantile of the norms.

The engine keeps the plan's clip norm C. To clip at an estimate Cₜ, each gradient is first scaled by
C/Cₜ. The sum's sensitivity and noise therefore never change, and neither does the size of a step.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from tfdpsc.privacy.charge import StepNoise
from tfdpsc.training.clipping.chunks import Batch, ClippedSum

_RATE = 0.2
_WIDEST_RATIO = 1e6


class AdaptiveClip:
    """The estimate of the clip norm. It does nothing unless the plan has a `clip_quantile`."""

    def __init__(self, noise: StepNoise) -> None:
        self._plan, self._noise = noise.plan, noise
        self.state: dict[str, np.ndarray] = {}
        if self._plan.clip_quantile is not None:
            self.state["clip_ratio"] = np.array(1.0, np.float32)  # Cₜ / C

    def rescaled(self, batch: Batch) -> Batch:
        if not self.state:
            return batch
        return dataclasses.replace(batch, row_weights=batch.row_weights / self.state["clip_ratio"])

    def update(self, clipped: ClippedSum, pool: Callable[[float], float] = float) -> None:
        """Moves the estimate by a noisy count of unclipped units. `pool` sums over workers."""
        if self._plan.clip_quantile is None:
            return
        centred = pool(np.where(clipped.norms <= self._plan.l2_norm_clip, 0.5, -0.5).sum())
        unclipped = 0.5 + self._noise.noisy_clip_count(centred) / self._plan.expected_batch_size
        ratio = self.state["clip_ratio"] * np.exp(_RATE * (self._plan.clip_quantile - unclipped))
        self.state["clip_ratio"] = np.array(np.clip(ratio, 1 / _WIDEST_RATIO, _WIDEST_RATIO), "f4")

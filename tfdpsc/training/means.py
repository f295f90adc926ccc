"""Noisy means over the training data, paid for with a few steps of the training's own plan.

Such a step samples a batch, sums one vector of at most the clip norm for each unit, and adds the
plan's noise. That is the very mechanism of a gradient step, so the plan's ε covers it.
"""

import math
from collections.abc import Callable

import numpy as np

from tfdpsc.privacy import sampling
from tfdpsc.privacy.charge import Charge, StepNoise
from tfdpsc.privacy.plan import Plan
from tfdpsc.training.batches import Units
from tfdpsc.training.replicas import ReplicaGroup

_SHARE_OF_STEPS = 0.04
_BLOCK_VALUES = 1 << 20


class NoisyMeans:
    """Uses up the plan's next steps. The loop must begin `taken` steps later.

    Args:
        units: This worker's share of the training data.
        charge: Gives the sampling, the clip norm and the noise.
        released: The steps that are spent already.
        epoch_key: As the loop gets it.
        group: The other workers.

    Attributes:
        steps: What one mean takes.
        stddev: The noise on each coordinate of a mean.
    """

    def __init__(
        self, units: Units, charge: Charge[Plan], released: int, epoch_key: str, group: ReplicaGroup
    ) -> None:
        self._units, self._charge, self._epoch_key, self._group = units, charge, epoch_key, group
        self.released, self.taken = released, 0
        plan = charge.mechanism
        self._clip = plan.l2_norm_clip or 1.0
        self.steps = max(1, round(_SHARE_OF_STEPS * plan.steps))
        self.stddev = (
            plan.gradient_stddev / self._clip / plan.expected_batch_size / math.sqrt(self.steps)
        )

    @property
    def has_steps_left(self) -> bool:
        """Whether a further mean leaves any step to train with."""
        return self.released + self.taken + self.steps < self._charge.mechanism.steps

    def release(self, vectors_of: Callable[[np.ndarray], np.ndarray], width: int) -> np.ndarray:
        """Returns the mean of the units' vectors, each clipped to a norm of 1.

        Args:
            vectors_of: From row indices to [*rows.shape, width], each row by itself.
            width: The length of a vector.
        """
        assert self.has_steps_left
        plan, randomness, units = self._charge.mechanism, self._charge.randomness, self._units
        noise = StepNoise(self._charge, self._group.noise_source(randomness))
        block, total = max(1, _BLOCK_VALUES // (width * units.rows_per_unit)), np.zeros(width)
        for _ in range(self.steps):
            self.taken += 1
            step, own = self.released + self.taken, np.zeros(width)
            drawn = sampling.draw_batch(plan, len(units), step, randomness, self._epoch_key)
            for start in range(0, len(drawn), block):
                rows, row_weights, _ = units.rows_of(drawn[start : start + block], randomness)
                own += _clipped_sum(vectors_of(rows), row_weights)
            parts = [np.frombuffer(part) for part in self._group.exchange(own.tobytes())]
            total += noise.noisy_sum(self._clip * np.sum(parts, axis=0))
        return total / (self._clip * self.steps * plan.expected_batch_size)


def _clipped_sum(by_row: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Each unit adds a vector of norm at most 1, or nothing if its vector is not finite."""
    vectors = np.einsum("urf,ur->uf", by_row, row_weights, dtype=np.float64)
    norms = np.linalg.norm(vectors, axis=1)
    is_finite = np.isfinite(norms)
    return (1 / np.maximum(norms[is_finite], 1)) @ vectors[is_finite]

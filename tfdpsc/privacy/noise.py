"""The noise of one step of DP-SGD.

A step releases the sum of clipped gradients and, under some plans, one or two sums of numbers from
the same batch. Gaussian releases compose by adding 1/σ², so with shares that sum to 1 they are
together one Gaussian mechanism with the plan's σ (Andrew et al., 2021, Theorem 1).
"""

import math
from collections.abc import Callable

import numpy as np

from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness


class StepNoise:
    """Adds a charged plan's noise to sums on the host. Call each method once a step.

    Args:
        charge: Gives σ, the clip norm and the shares.
        shared: In place of the charge's own, the source that all workers draw from alike.
    """

    def __init__(self, charge: Charge[Plan], shared: Randomness | None = None) -> None:
        self.plan, self._randomness = charge.mechanism, shared or charge.randomness

    def noisy_sum(self, total: np.ndarray) -> np.ndarray:
        """Releases a sum that one unit moves by at most the clip norm."""
        return self._randomness.noised(total, self.plan.gradient_stddev)

    def bits_for_gradients(self, memory: np.ndarray) -> list[Callable[[], None]]:
        """In place of `noisy_sum`: jobs that write the bits from which a device makes the noise."""
        return self._randomness.filling(memory)

    def noisy_clip_count(self, count: float) -> float:
        """Releases the adaptive clip's count, to which a unit adds ½ or −½."""
        stddev = self.plan.noise_multiplier / math.sqrt(self.plan.clip_share) / 2
        return float(self._randomness.noised(count, stddev))

    def noisy_statistic(self, total: float) -> float:
        """Releases a sum to which a unit adds from 0 to 1. The plan must have a share for it."""
        stddev = self.plan.noise_multiplier / math.sqrt(self.plan.statistic_share)
        return float(self._randomness.noised(total, stddev))

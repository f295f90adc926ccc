"""Reads the low bits of the real trainer's noisy sums, where a unit adds to them and where not.

The weights start at zero and take one step of size 1, so they hold the sums to the last bit.
"""

import dataclasses

import numpy as np
from scipy import stats

from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness, grid_step
from tfdpsc.training.audit.canaries import trained_kernel
from tfdpsc.training.audit.measurement import FALSE_ALARM

_PAIRS = 1 << 15  # With the unit, and again without. A leak then shows in about 200 of them.
_NUDGE = 0.01  # Of the noise. The unit is lost in it, except to a reading of the low bits.
_RAYS_A_RADIAN = 2**32 / (2 * np.pi)


@dataclasses.dataclass(frozen=True)
class Reading:
    """What the low bits show. Each pair of counts is without the unit, then with it.

    Attributes:
        off_grid: Values that are not on the noise's public grid.
        off_rays: Pairs of values that Box–Muller noise with a 32-bit angle could not have made.
    """

    off_grid: tuple[int, int]
    off_rays: tuple[int, int]

    @property
    def problems(self) -> list[str]:
        found = []
        if any(self.off_grid):
            found.append(f"{sum(self.off_grid):,} noisy values are off their grid")
        if 2 * stats.binom.cdf(min(self.off_rays), sum(self.off_rays), 0.5) < FALSE_ALARM:
            found.append("the noise's low bits tell whether a unit took part")
        return found


def read(plan: Plan, engine: str, randomness: Randomness) -> Reading:
    """Takes one step with the plan's noise, on one unit that adds to half of the weights."""
    step = dataclasses.replace(
        plan, sampling="poisson", sampling_prob=1.0, steps=1, expected_batch_size=1.0
    )
    features = np.zeros((2, 2, _PAIRS), np.float32)  # [place in a pair, with the unit, pair]
    features[:, 1] = _NUDGE * plan.gradient_stddev * randomness.uniform(2 * _PAIRS).reshape(2, -1)
    kernel = trained_kernel(features.reshape(1, -1), np.zeros(1, int), 1, step, engine, randomness)
    sums = -kernel.reshape(features.shape)
    off_grid = (sums % grid_step(plan.gradient_stddev) != 0).sum(axis=(0, 2))
    return Reading(tuple(off_grid.tolist()), tuple(_is_off_rays(sums).sum(axis=1).tolist()))


def _is_off_rays(pairs: np.ndarray) -> np.ndarray:
    """Near an axis, float32 is finer than the gap between two rays, and a pair can miss both."""
    x, y = pairs.astype(np.float64)
    x_error, y_error = np.spacing(np.abs(pairs)).astype(np.float64) / 2
    ray = np.arctan2(y, x) * _RAYS_A_RADIAN
    miss = np.abs(ray - np.rint(ray)) - 0.02  # Leaves room for the sampler's own sine.
    return miss * (x**2 + y**2) > (np.abs(y) * x_error + np.abs(x) * y_error) * _RAYS_A_RADIAN

"""The one look at the calibration split. Every threshold, blessing and message reads only this.

For each score, it holds noisy counts of right and wrong answers at or below each of a fixed grid
of thresholds. A few rows, picked by coin, go to a pilot count that steers the risk test instead.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize, special

from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums
from tfdpsc.privacy.randomness import Randomness

GRID_SIZE = 1024
PILOT_FRACTION = 0.06
_FAVOURED_SHARE = 0.6


def threshold_grid(bound: float) -> np.ndarray:
    """Returns rising float32 thresholds from 0 to `bound`, spread evenly in asinh of the logit."""
    margins = 2 * np.sinh(np.linspace(np.arcsinh(88 / 2), np.arcsinh(-12 / 2), GRID_SIZE - 2))
    grid = (bound * np.concatenate([[0], special.expit(-margins), [1]])).astype(np.float32)
    # TensorFlow reads denormal numbers as zero.
    return np.where(grid < np.finfo(np.float32).tiny, np.float32(0), grid)


@dataclasses.dataclass(frozen=True, eq=False)
class NoisyCounts:
    """One score's noisy counts at each threshold.

    Attributes:
        stddev: Of the Gaussian noise on each count. The three counts' noises are independent.
    """

    thresholds: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    pilot: np.ndarray
    stddev: np.ndarray

    @property
    def accepted(self) -> np.ndarray:
        """The estimated number of accepted rows."""
        return rising(self.right + self.wrong)

    @property
    def errors(self) -> np.ndarray:
        """The estimated number of accepted wrong answers."""
        return np.minimum(rising(self.wrong), self.accepted)

    @property
    def coverage(self) -> np.ndarray:
        accepted = self.accepted
        return (
            accepted / accepted[-1] if accepted[-1] > 0 else np.arange(GRID_SIZE) // (GRID_SIZE - 1)
        )

    def to_json(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "NoisyCounts":
        return cls(**{name: np.array(values) for name, values in stored.items()})


def rising(noisy_totals: np.ndarray) -> np.ndarray:
    """Returns the nearest sequence that never falls and is never negative."""
    return np.maximum(optimize.isotonic_regression(noisy_totals).x, 0)


def shares(names: list[str], favoured: str) -> dict[str, float]:
    """Divides a budget among scores, with the most for the one that is likeliest to be used."""
    if len(names) == 1:
        return {names[0]: 1.0}
    rest = (1 - _FAVOURED_SHARE) / (len(names) - 1)
    return {name: _FAVOURED_SHARE if name == favoured else rest for name in names}


def release_counts(
    score: np.ndarray,
    is_right: np.ndarray,
    bound: float,
    budget: GaussianBudget,
    share: float,
    randomness: Randomness,
) -> NoisyCounts:
    """Releases one score's counts, from one row for each unit.

    Equal scores share a bin, so they are accepted together. A score above `bound` is in none.
    """
    thresholds = threshold_grid(bound)
    bins = np.searchsorted(thresholds, score, side="left")
    is_pilot = randomness.coins(len(score), PILOT_FRACTION)
    groups = (is_right & ~is_pilot, ~is_right & ~is_pilot, is_pilot)
    exact = [np.bincount(bins[group], minlength=GRID_SIZE + 1)[:GRID_SIZE] for group in groups]
    (right, wrong, pilot), stddev = noisy_prefix_sums(np.array(exact, float), budget, share)
    return NoisyCounts(thresholds.astype(np.float64), right, wrong, pilot, stddev)

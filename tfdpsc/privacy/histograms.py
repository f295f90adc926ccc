"""Noisy counts: histograms, the common keys of an open domain, and running totals."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import linalg, special

from tfdpsc.privacy.randomness import Randomness, grid_step


class GaussianBudget:
    """Hands out shares of one Gaussian mechanism, and refuses to hand out more than all of it.

    Gaussian releases compose exactly: with shares s₁ + … + sₖ ≤ 1 and noise σ·Δᵢ/√sᵢ they are
    together one Gaussian mechanism with multiplier σ. A release and its share may depend on the
    releases before it (Dong, Roth and Su, 2022). Get one from `Charge.histograms`.

    Args:
        noise_multiplier: σ of the event. Zero adds no noise, for data that needs no protection.
        delta: The event's own δ, which `frequent` uses up in proportion to its shares.
    """

    def __init__(self, noise_multiplier: float, delta: float, randomness: Randomness) -> None:
        self._noise_multiplier = noise_multiplier
        self._delta = delta
        self._randomness = randomness
        self.share_left = 1.0

    def stddev(self, share: float, sensitivity: float = 1.0) -> float:
        """Returns the noise that a release with this share gets."""
        return self._noise_multiplier * sensitivity / math.sqrt(share)

    def noisy(self, values: np.ndarray, share: float, sensitivity: float = 1.0) -> np.ndarray:
        """Releases `values`, which one record moves by at most `sensitivity` in L2 norm."""
        self._take(share)
        return self._randomness.noised(values, self.stddev(share, sensitivity))

    def part(self, share: float) -> "GaussianBudget":
        """Takes a share out, as a whole budget of its own."""
        self._take(share)
        return GaussianBudget(self.stddev(share), self._delta * share, self._randomness)

    def for_other_units(self) -> "GaussianBudget":
        """Returns a whole budget again, for units that this one never reads.

        Each unit's own coin must decide which of the two reads it. They then compose in parallel.
        """
        return GaussianBudget(self._noise_multiplier, self._delta, self._randomness)

    def _take(self, share: float) -> None:
        if not 0 < share <= self.share_left + 1e-12:
            raise ValueError(f"A share of {share} was asked for, and {self.share_left} is left.")
        self.share_left -= share

    def frequent_threshold(self, share: float) -> float:
        """Returns the noisy count that a key needs to pass `frequent`."""
        return frequent_threshold(self.stddev(share), self._delta * share)

    def frequent(self, counts: Mapping[str, float], share: float) -> dict[str, float]:
        """Releases the common keys of an open domain, sorted by key, with their noisy counts.

        One record must move the counts by at most 1 in L2 norm, and bring at most one new key. A
        key that only this record holds then passes with probability at most δ·share.
        """
        keys = sorted(key for key, count in counts.items() if count > 0)
        noisy = self.noisy(np.array([counts[key] for key in keys], dtype=np.float64), share)
        threshold = self.frequent_threshold(share)
        return {key: float(n) for key, n in zip(keys, noisy, strict=True) if n > threshold}


def frequent_threshold(stddev: float, delta: float) -> float:
    """Returns the count that a key of one record passes, under this noise, with probability δ."""
    # Rounding to the grid can lift a count by half a step.
    return 1 - stddev * float(special.ndtri(delta)) + grid_step(stddev) / 2 if stddev else 0.0


def noisy_prefix_sums(
    counts: np.ndarray, budget: GaussianBudget, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Releases running totals along the last axis, by the square-root factorisation.

    Noise on each bin would grow with the square root of the number of bins summed. Here the matrix
    of running totals is written as L·L, noise is added to L·counts, and L is applied again, so it
    grows with the logarithm (Fichtenberger, Henzinger and Upadhyay, "Constant Matters", 2023).

    Args:
        counts: [histograms, bins]. One unit adds at most 1 to one cell of the whole array.
        budget: Pays for the release.
        share: The part of the budget to use.

    Returns:
        The noisy totals, and each bin's standard deviation. The noise is Gaussian but for its
        grid, and independent between histograms.
    """
    column = _first_column(counts.shape[-1])

    def times_l(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.convolve(row, column)[: len(column)] for row in rows])

    totals = times_l(budget.noisy(times_l(counts), share, float(np.linalg.norm(column))))
    return totals, prefix_sum_stddev(len(column), budget.stddev(share))


def prefix_sum_stddev(bins: int, noise_multiplier: float) -> np.ndarray:
    """Returns the noise on each running total, for a release with this σ."""
    row_norms = np.sqrt(np.cumsum(_first_column(bins) ** 2))
    return noise_multiplier * row_norms[-1] * row_norms


def prefix_sum_covariance(bins: int) -> np.ndarray:
    """Returns the covariance of the noise on one histogram's running totals, for σ = 1."""
    column = _first_column(bins)
    factor = linalg.toeplitz(column, np.zeros(bins))
    return column @ column * (factor @ factor.T)


def _first_column(bins: int) -> np.ndarray:
    """L's first column is its longest, so its norm is the sensitivity."""
    k = np.arange(1, bins)
    return np.concatenate([[1.0], np.cumprod((2 * k - 1) / (2 * k))])

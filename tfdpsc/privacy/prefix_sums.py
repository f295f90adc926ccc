"""Noisy running totals of a histogram, by the square-root factorisation.

Noise on each bin would grow with the square root of the number of bins summed. Here the matrix of
running totals is written as L·L, noise is added to L·counts, and L is applied again, so it grows
with the logarithm (Fichtenberger, Henzinger and Upadhyay, "Constant Matters", 2023).
"""

import numpy as np

from tfdpsc.privacy.histograms import GaussianBudget


def noisy_prefix_sums(
    counts: np.ndarray, budget: GaussianBudget, share: float
) -> tuple[np.ndarray, np.ndarray]:
    """Releases running totals along the last axis.

    Args:
        counts: [histograms, bins]. One unit adds at most 1 to one cell of the whole array.
        budget: Pays for the release.
        share: The part of the budget to use.

    Returns:
        The noisy totals, and each bin's standard deviation. The noise is exactly Gaussian, and
        independent between histograms.
    """
    k = np.arange(1, counts.shape[-1])
    column = np.concatenate([[1.0], np.cumprod((2 * k - 1) / (2 * k))])  # L's first and longest
    row_norms = np.sqrt(np.cumsum(column**2))
    sensitivity = float(row_norms[-1])

    def times_l(rows: np.ndarray) -> np.ndarray:
        return np.stack([np.convolve(row, column)[: len(column)] for row in rows])

    totals = times_l(budget.noisy(times_l(counts), share, sensitivity))
    return totals, budget.stddev(share, sensitivity) * row_norms

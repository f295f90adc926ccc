"""Noisy means and variances of numbers whose range is unknown.

A histogram of magnitudes finds each feature's range and, where the noise allows, finer histograms
narrow it. Then the first two moments of the values, clipped to that range, are released. Every
range is a function of earlier noisy releases, and all of them together are one Gaussian mechanism.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from tfdpsc.privacy.histograms import GaussianBudget

_POWERS = np.ldexp(1.0, 2 * np.arange(-12, 25))
_EDGES = np.concatenate([-_POWERS[::-1], _POWERS])
_AT_ZERO = len(_POWERS) + np.arange(-2, 1)  # The bin around zero, and those beside it.
_RANGE_SHARE = 0.6
_FULL, _FULL_BESIDE = 4.4, 2.0  # Standard deviations of the noise.
_WANTED_ERROR = 0.005  # Of a mean, as a share of half its range.
_ZOOM_BELOW, _ZOOMS, _PARTS = 0.02, 2, 32

# Yields [units, features] in blocks, the same each time it is called.
Blocks = Callable[[], Iterable[np.ndarray]]


def wanted_noise_multiplier(features: int, nominal_units: float) -> float:
    """Returns the largest σ at which `noisy_moments` is about as good as the exact ones."""
    return _WANTED_ERROR * nominal_units * math.sqrt((1 - _RANGE_SHARE) / (2 * features + 1))


def noisy_moments(
    blocks: Blocks, features: int, nominal_units: float, budget: GaussianBudget
) -> tuple[np.ndarray, np.ndarray]:
    """Spends all of `budget` on each feature's mean and variance. A NaN counts for nothing.

    Where the noise hides a feature, the variance errs on the large side: a feature that is scaled
    down is lost, but one that is scaled up would drown all the others.
    """
    low, high, is_found = _ranges(blocks, features, nominal_units, budget)
    centre, radius = (low + high) / 2, (high - low) / 2
    sums = np.zeros(2 * features + 1)
    for block in blocks():
        scaled = np.clip((block - centre) / radius, -1, 1)
        sums += [*np.nansum(scaled, 0), *np.nansum(2 * scaled**2 - 1, 0), len(block)]
    paid = (1 - _RANGE_SHARE, math.sqrt(len(sums)))  # Each of a unit's terms lies in [−1, 1].
    sums = budget.noisy(sums, *paid)
    count = max(sums[-1], nominal_units / 2, 1.0)
    first, second = np.clip(sums[:-1] / count, -1, 1).reshape(2, -1)
    spread = np.maximum((second + 1) / 2 - first**2, 0) + budget.stddev(*paid) / count + 1e-4
    mean, variance = centre + radius * first, radius**2 * spread
    return np.where(is_found, mean, 0.0), np.where(is_found, variance, radius**2)


def _ranges(
    blocks: Blocks, features: int, nominal_units: float, budget: GaussianBudget
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each feature's ends, and whether they were found. Any other gets the widest."""
    sensitivity = math.sqrt(features)  # A unit is in at most one bin of each feature.
    zooms = _ZOOMS if budget.stddev(1.0, sensitivity) < _ZOOM_BELOW * nominal_units else 0
    share = _RANGE_SHARE / (1 + zooms)

    def full_bins(indices: Iterable[np.ndarray], bins: int) -> np.ndarray:
        """Releases each feature's histogram, with zeros where no count stands out of the noise."""
        counts = np.zeros(features * bins)
        for index in indices:
            cells = (index + bins * np.arange(features))[(index >= 0) & (index < bins)]
            counts += np.bincount(cells.astype(np.int64), minlength=len(counts))
        noisy = budget.noisy(counts, share, sensitivity).reshape(features, bins)
        stddev = budget.stddev(share, sensitivity)
        is_full = np.pad(noisy > _FULL * stddev, [(0, 0), (1, 1)])
        is_beside = (is_full[:, :-2] | is_full[:, 2:]) & (noisy > _FULL_BESIDE * stddev)
        return np.where(is_full[:, 1:-1] | is_beside, noisy, 0.0)

    full = full_bins((np.searchsorted(_EDGES, x) - 1 for x in blocks()), len(_EDGES) - 1)
    is_found = np.delete(full, _AT_ZERO, axis=1).any(axis=1)
    low, high = (_EDGES[end] for end in _ends(full))
    widest = np.maximum(-low, high)[is_found].max() if is_found.any() else 1.0
    low, high = np.where(is_found, low, -widest), np.where(is_found, high, widest)
    for _ in range(zooms):
        # Shrinks each range to its full parts and a margin, if those hold most of the units.
        width = (high - low) / _PARTS
        full = full_bins((np.clip((x - low) // width, 0, _PARTS - 1) for x in blocks()), _PARTS)
        first, last = _ends(full)
        # Around zero, the bulk may be a sparse feature's zeros, whose other values matter most.
        holds_most = (full.sum(axis=1) > 0.8 * nominal_units) & (low * high > 0)
        narrower = low + np.clip([first - 1, last + 1], 0, _PARTS) * width
        low, high = np.where(holds_most, narrower, [low, high])
    return low, high, is_found


def _ends(full: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each row's first full bin, and one past its last."""
    return (full > 0).argmax(axis=1), full.shape[1] - (full[:, ::-1] > 0).argmax(axis=1)

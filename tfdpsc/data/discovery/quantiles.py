"""Noisy quantiles of numbers of any scale, from histograms that zoom in where the mass is.

The first histogram has fixed bins, one per sign and power of four. Each later one divides the bins
that the releases before it found full. A record falls in at most one bin of each histogram, and
every edge and every knot is a function of the noisy counts alone.
"""

from typing import NamedTuple

import numpy as np

from tfdpsc.data.discovery.sketch import Sketch, rounded
from tfdpsc.privacy.histograms import GaussianBudget

_POWERS = np.ldexp(1.0, 2 * np.arange(-20, 31))  # Of four. `**` is inexact on some processors.
EDGES = {
    "number": np.concatenate([-_POWERS[::-1], _POWERS]),
    "date": np.linspace(-25567, 47482, 21),  # From 1900 to 2100 by decades, in days since 1970.
}
# For a column in which no bin stands out.
FIXED_KNOTS = {
    "number": (-100.0, -1.0, 0.0, 1.0, 10.0, 100.0, 1e3, 1e4, 1e6),
    "date": tuple(EDGES["date"][4:16:2].tolist()),
}
# An empty bin passes with probability 1e-4, so about one column in a hundred gains a stray bin.
_ALONE = 3.7
_ZOOM_SHARES = (0.4, 0.3, 0.3)
_MOST_PARTS = 16
_TAIL = 2.0  # Times the span of the other pieces.
_SPIKE = 0.25  # A last knot that holds this share is a limit, with no tail beyond it.


class Bin(NamedTuple):
    """The values from `low` up to but excluding `high`, and their noisy count."""

    low: float
    high: float
    mass: float


def bin_counts(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Counts sorted values between consecutive edges."""
    return np.diff(np.searchsorted(values, edges)).astype(np.float64)


def full_bins(edges: np.ndarray, noisy_counts: np.ndarray, stddev: float) -> list[Bin]:
    """Returns the bins whose counts stand out from the noise."""
    is_full = _stand_out(noisy_counts, _ALONE * stddev, 2 * stddev)
    return [Bin(edges[i], edges[i + 1], noisy_counts[i]) for i in np.flatnonzero(is_full)]


def noisy_knots(
    values: np.ndarray, bins: list[Bin], pieces: int, budget: GaussianBudget, share: float
) -> tuple[tuple[float, ...], Sketch]:
    """Returns knots that cut `values` into about `pieces` equally full pieces, and a sketch.

    Args:
        values: Sorted private values, at most one per unit.
        bins: The full bins of a noisy histogram of `values`; at least one.
        pieces: How many pieces are wanted.
        budget: Pays for the finer histograms.
        share: Their share of it.
    """
    for part in _ZOOM_SHARES:
        bins = _zoom(values, bins, budget, share * part)
    knots = _quantiles(bins, np.linspace(0.01, 0.99, pieces + 1))
    # A value that many records share, like 0 in a column of gains, takes up several quantiles.
    # The bins beside such spikes get pieces of their own.
    total = sum(b.mass for b in bins)
    rest = [b for b in bins if b.mass < 2 * total / pieces]
    if rest and len(rest) < len(bins):
        knots = np.concatenate([knots, _quantiles(rest, np.linspace(0.02, 0.98, pieces // 2 + 1))])
    low, high, mass = np.array(bins).T
    points = np.linspace(low, high, 9, axis=1)[:, 1::2]
    return _distinct(np.sort(knots), bins), Sketch.of(points, mass)


def with_tail(knots: tuple[float, ...], sketch: Sketch) -> tuple[float, ...]:
    """Adds a piece for the large values that are too few to stand out, and often matter most."""
    last = knots[-1] - knots[-2]
    if sketch.weights[sketch.points > knots[-1] - last / 10].sum() > _SPIKE:
        return knots
    return (*knots, rounded(np.array([knots[-1], knots[-1] + _TAIL * (knots[-1] - knots[0])]))[1])


def _stand_out(counts: np.ndarray, alone: float, beside: float) -> np.ndarray:
    """Marks large counts. Next to one of those, a smaller count is unlikely to be noise alone."""
    is_large = np.pad(counts > alone, [(0, 0)] * (counts.ndim - 1) + [(1, 1)])
    return is_large[..., 1:-1] | ((is_large[..., :-2] | is_large[..., 2:]) & (counts > beside))


def _zoom(values: np.ndarray, bins: list[Bin], budget: GaussianBudget, share: float) -> list[Bin]:
    """Divides each bin into as many parts as the noise allows. The bin around zero stays whole."""
    stddev = budget.stddev(share)
    low, high, mass = np.array(bins).T[..., None]
    parts = np.clip(mass // max(3 * stddev, mass.sum() / 400), 1, _MOST_PARTS)
    parts[low == -high] = 1
    steps = np.arange(_MOST_PARTS + 1)
    edges = np.where(steps < parts, np.minimum(low + (high - low) * steps / parts, high), high)
    is_part = steps[:-1] < parts
    counts = np.zeros(is_part.shape)
    counts[is_part] = budget.noisy(bin_counts(values, edges)[is_part], share)
    counts[~_stand_out(counts, 2.7 * stddev, stddev)] = 0
    stays_whole = ~counts.any(axis=1)
    counts[stays_whole, 0], edges[stays_whole, 1:] = 1, high[stays_whole]
    counts *= mass / counts.sum(axis=1, keepdims=True)
    finer = np.stack([edges[:, :-1], edges[:, 1:], counts], axis=-1)[counts > 0]
    return list(map(Bin._make, finer.tolist()))


def _quantiles(bins: list[Bin], levels: np.ndarray) -> np.ndarray:
    lows, highs, counts = np.array(bins).T
    ends = np.cumsum(counts)
    index = np.searchsorted(ends, levels * ends[-1])
    low, high = lows[index], highs[index]
    return high - (high - low) * (ends[index] - levels * ends[-1]) / counts[index]


def _distinct(knots: np.ndarray, bins: list[Bin]) -> tuple[float, ...]:
    """Keeps one of the sorted knots that share a bin or nearly coincide, and rounds them."""
    homes, firsts = np.unique(np.searchsorted([b.high for b in bins], knots), return_index=True)
    if len(homes) == 1:
        # Let the one piece span the bin, and whatever rare values lie near it.
        low, high = bins[homes[0]].low, bins[homes[0]].high
        if low == -high:
            return (-1.0, 0.0, 1.0)
        margin = max(high - low, 1e-2 * abs(high)) / 2
        knots = np.array([low - margin, high + margin])
    else:
        knots = np.append(knots[firsts[:-1]], knots[-1])
        gaps = np.diff(knots)
        # Gaps must also survive float32.
        is_apart = gaps >= np.maximum(np.median(gaps) / 50, 1e-6 * np.abs(knots[1:]))
        knots = (
            knots[np.append(True, is_apart)]
            if is_apart.any()
            else knots[0] + np.array([-1e-3, 1e-3]) * abs(knots[0])
        )
    return rounded(knots)

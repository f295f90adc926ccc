"""Noisy quantiles of numbers of any scale. Every result is a function of noisy counts alone.

A first histogram has fixed bins, one per sign and power of four. From there one of two ways leads:

- Zooming. Each later histogram divides the bins that the releases before it found full. A record
  falls in at most one bin of each.
- Probabilistic bisection (Horstein, 1963), where the noise is too large for that. A fixed list of
  candidate distributions is weighed by how well each explains the releases so far. Each question
  asks how many more values lie above a cut than below it, at the cut where the likely candidates
  disagree most. A record moves each answer by at most 1, and later ones outweigh a misleading one.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse, special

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
_ZOOM_SHARES, _MOST_PARTS = (0.4, 0.3, 0.3), 16
_TAIL = 2.0  # Times the span of the other pieces.
_SPIKE = 0.25  # A last knot that holds this share is a limit, with no tail beyond it.
_POINTS, _MOST_KEPT, _DRAWN = 20, 2000, 100
_MOST_QUESTIONS, _MOST_PIECES = 6, 4
_CUT_LEVELS, _BULK = np.linspace(0.06, 0.94, 15), (0.08, 0.92)

# What the noisy releases say of a column: the ends of about equally full pieces, values that stand
# for the column's, and the share of each of those.
Sketch = tuple[tuple[float, ...], np.ndarray, np.ndarray]


def ramps(kind: str, sketch: Sketch) -> tuple[tuple[float, ...], np.ndarray, np.ndarray]:
    """Returns the knots, and the mean and variance of the ramp from 0 to 1 between each two."""
    knots, points, weights = sketch
    before, last = knots[-2:]
    if kind == "number" and weights[points > last - (last - before) / 10].sum() <= _SPIKE:
        # One more piece is for large values that are too few to stand out, and often matter most.
        knots += _rounded(np.array([last, last + _TAIL * (last - knots[0])]))[1:]
    heights = ((points[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
    means = weights @ heights
    return knots, means, weights @ (heights - means) ** 2


def first_counts(kind: str, values: np.ndarray) -> np.ndarray:
    """Counts the values in each bin of the first histogram. NaN is in none."""
    bins = np.searchsorted(EDGES[kind], values, "right")
    return np.bincount(bins, minlength=len(EDGES[kind]) + 1)[1:-1]


def full_bins(kind: str, noisy_counts: np.ndarray, stddev: float) -> np.ndarray:
    """Returns [3, bins]: the low ends, the high ends and the counts that stand out from noise."""
    bins = np.array([EDGES[kind][:-1], EDGES[kind][1:], noisy_counts])
    return bins[:, _stand_out(noisy_counts, _ALONE * stddev, 2 * stddev)]


def zoomed(
    values: np.ndarray, bins: np.ndarray, pieces: int, budget: GaussianBudget, share: float
) -> Sketch:
    """Sketches private values, at most one per unit, from their `full_bins` onwards."""
    values = np.sort(values)
    for part in _ZOOM_SHARES:
        bins = _zoom(values, bins, budget, share * part)
    low, high, mass = bins
    knots = _quantiles(bins, np.linspace(0.01, 0.99, pieces + 1))
    # A value that many records share, like 0 in a column of gains, takes up several quantiles.
    # The bins beside such spikes get pieces of their own.
    if 0 < (is_rest := mass < 2 * mass.sum() / pieces).sum() < len(mass):
        more = _quantiles(bins[:, is_rest], np.linspace(0.02, 0.98, pieces // 2 + 1))
        knots = np.sort(np.concatenate([knots, more]))
    points = low[:, None] + (high - low)[:, None] * np.arange(1, 8, 2) / 8
    return _distinct(knots, low, high), points.ravel(), (mass / mass.sum() / 4).repeat(4)


def _stand_out(counts: np.ndarray, alone: float, beside: float) -> np.ndarray:
    """Marks large counts. Next to one of those, a smaller count is unlikely to be noise alone."""
    is_large, is_beside = counts > alone, np.zeros(counts.shape, bool)
    is_beside[..., 1:] |= is_large[..., :-1]
    is_beside[..., :-1] |= is_large[..., 1:]
    return is_large | (is_beside & (counts > beside))


def _zoom(values: np.ndarray, bins: np.ndarray, budget: GaussianBudget, share: float) -> np.ndarray:
    """Divides each bin into as many parts as the noise allows. The bin around zero stays whole."""
    stddev, (low, high, mass) = budget.stddev(share), bins[..., None]
    parts = (mass // max(3 * stddev, mass.sum() / 400)).clip(1, _MOST_PARTS)
    parts[low == -high] = 1
    steps = np.arange(parts.max() + 1)
    edges = np.where(steps < parts, np.minimum(low + (high - low) * steps / parts, high), high)
    is_part = steps[:-1] < parts
    counts = np.zeros(is_part.shape)
    counts[is_part] = budget.noisy(np.diff(np.searchsorted(values, edges))[is_part], share)
    counts[~_stand_out(counts, 2.7 * stddev, stddev)] = 0
    stays_whole = ~counts.any(axis=1)
    counts[stays_whole, 0], edges[stays_whole, 1:] = 1, high[stays_whole]
    counts *= mass / counts.sum(axis=1, keepdims=True)
    return np.array([edges[:, :-1], edges[:, 1:], counts])[:, counts > 0]


def _quantiles(bins: np.ndarray, levels: np.ndarray) -> np.ndarray:
    ends = np.cumsum(bins[2])
    index = np.searchsorted(ends, levels * ends[-1])
    low, high, mass = bins[:, index]
    return high - (high - low) * (ends[index] - levels * ends[-1]) / mass


def _distinct(knots: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> tuple[float, ...]:
    """Keeps one of the sorted knots that share a bin or nearly coincide, and rounds them."""
    homes, firsts = np.unique(np.searchsorted(highs, knots), return_index=True)
    if len(homes) == 1:  # Let the one piece span the bin, and whatever rare values lie near it.
        low, high = lows[homes[0]], highs[homes[0]]
        margin = max(high - low, 1e-2 * abs(high)) / 2
        return (-1.0, 0.0, 1.0) if low == -high else _rounded(np.r_[low - margin, high + margin])
    knots = np.append(knots[firsts[:-1]], knots[-1])
    # Gaps must also survive float32.
    is_apart = np.diff(knots) >= np.maximum(np.median(np.diff(knots)) / 50, 1e-6 * abs(knots[1:]))
    if not is_apart.any():
        return _rounded(knots[0] + np.array([-1e-3, 1e-3]) * abs(knots[0]))
    return _rounded(knots[np.append(True, is_apart)])


def _rounded(knots: np.ndarray) -> tuple[float, ...]:
    """Writes rising knots with as few digits as their distances allow."""

    def shortest(knot: float, below: float, above: float) -> float:
        roundings = (float(f"{knot:.{digits}g}") if digits else 0.0 for digits in range(18))
        return next(value for value in roundings if abs(value - knot) <= min(below, above) / 10)

    gaps = [np.inf, *np.diff(knots).tolist(), np.inf]
    return tuple(map(shortest, knots.tolist(), gaps, gaps[1:]))


class Candidates:
    """The distributions that bisection weighs, each as its evenly spaced quantiles.

    Args:
        kind: `number` or `date`.
        pooled: The share of the whole table's cells in each bin of the first histogram. Candidates
            that lie in those bins are favoured.
    """

    def __init__(self, kind: str, pooled: np.ndarray) -> None:
        families = _number_families() if kind == "number" else _date_families()
        points, prior = map(np.concatenate, zip(*families, strict=True))
        self._points = points.T.copy()  # A column for each, along which sums are quick.
        owners = np.arange(len(prior)).repeat(_POINTS)
        bins = np.searchsorted(EDGES[kind][1:-1], points.ravel(), "right")
        shape = len(prior), len(pooled)
        self._shares = sparse.csr_array((np.full(len(bins), 1 / _POINTS), (owners, bins)), shape)
        self._norms = self._shares.power(2).sum(axis=1)
        usual = prior @ self._shares / prior.sum()
        prior = prior * (0.1 + self._shares @ (pooled / (usual + 1e-4)))
        self._log_prior = np.log(prior / prior.sum())

    def log_weights(self, noisy: np.ndarray, count: float, stddev: float) -> np.ndarray:
        """Returns each one's log odds against an empty column, if the column has `count` values."""
        fit = count * (self._shares @ noisy) - count**2 * self._norms / 2
        return self._log_prior + fit / stddev**2

    def bisected(
        self,
        values: np.ndarray,
        count: float,
        log_weights: np.ndarray,
        pieces: int,
        budget: GaussianBudget,
        share: float,
    ) -> Sketch:
        """Sketches private values, at most one per unit, from their `log_weights` onwards.

        `count` is about how many there are, from public values and noisy releases.
        """
        kept = np.argpartition(-log_weights, min(_MOST_KEPT, len(log_weights) - 1))[:_MOST_KEPT]
        points, log_weights = self._points.take(kept, axis=1), log_weights[kept]
        # More questions than this would each be answered by noise alone.
        questions = int(min(max(count**2 / budget.stddev(share) ** 2, 2), _MOST_QUESTIONS))
        for _ in range(questions):
            likely = _likely(points, log_weights)
            cuts = np.sort(likely, axis=None)[(_CUT_LEVELS * likely.size).astype(int)]
            cut = cuts[_above(likely, cuts[:, None, None]).var(axis=1).argmax()]
            lead = np.where(values > cut, 1.0, -1.0).sum(keepdims=True)
            expected = count * (2 / _POINTS * _above(points, cut) - 1)
            error = budget.noisy(lead, share / questions) - expected
            # No candidate is exactly right, however little noise there is.
            variance = budget.stddev(share / questions) ** 2 + (0.1 * count) ** 2
            log_weights = log_weights - error**2 / (2 * variance)
        mixture = np.sort(_likely(points, log_weights), axis=None)
        weights = np.full(len(mixture), 1 / len(mixture))
        levels = np.linspace(*_BULK, min(pieces, _MOST_PIECES) + 1)
        knots = np.unique(mixture[np.searchsorted(np.cumsum(weights), levels)])
        # Gaps must also survive float32.
        is_apart = np.diff(knots) > np.maximum(np.ptp(knots) / 50, 1e-3 * abs(knots[1:]))
        ends = knots[1:][is_apart] if is_apart.any() else knots[0] + (abs(knots[0]) or 1)
        return _rounded(np.append(knots[0], ends)), mixture, weights


def _above(points: np.ndarray, cut: np.ndarray) -> np.ndarray:
    """Counts the points above a cut in each column."""
    return (points > cut).view(np.uint8).sum(axis=-2, dtype=np.uint8)


def _likely(points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Returns a few columns of `points`, each about as often as its weight says."""
    ends = np.cumsum(np.exp(log_weights - log_weights.max()))
    return points.take(np.searchsorted(ends, (np.arange(_DRAWN) + 0.5) / _DRAWN * ends[-1]), axis=1)


def _normal(size: int = _POINTS) -> np.ndarray:
    return special.ndtri((np.arange(size) + 0.5) / size)


def _number_families() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Log-normal of either sign, or positive with some zeros; normal around zero; and flags."""

    def scaled(shape: np.ndarray, step: float, total: float) -> tuple[np.ndarray, np.ndarray]:
        logs = np.arange(-14, 24, step)
        weights = (1 + ((logs - 2) / 4) ** 2) ** -2.0
        return np.outer(np.exp(logs), shape), total * weights / weights.sum()

    for spread, weight in {0.02: 0.3, 0.06: 0.4, 0.15: 1, 0.3: 1.5, 0.6: 1.5, 1.2: 0.7}.items():
        yield scaled(np.exp(spread * _normal()), min(spread / 2, 0.2), weight)
    for spread in (0.1, 0.5):
        yield scaled(-np.exp(spread * _normal()), spread, 0.1)
    for others in (1, 3, 6, 10, 14, 17):
        yield scaled(np.pad(np.exp(0.7 * _normal(others)), (_POINTS - others, 0)), 0.4, 0.15)
    for shift in (-0.8, 0.0, 0.8):
        yield scaled(shift + _normal(), 0.3, 0.2 if shift else 0.6)
    yield np.tri(_POINTS, k=-1)[:, ::-1], np.full(_POINTS, 0.08)


def _date_families() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Normal, from a few months wide to decades."""
    for spread in (100, 300, 1000, 3000, 7000):
        middles = np.arange(-15000, 26000, spread / 2)[:, None]
        yield middles + spread * _normal(), np.full(len(middles), spread)

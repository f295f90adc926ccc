"""Noisy quantiles of numbers of any scale."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import special

from tfdpsc.privacy.histograms import GaussianBudget


@dataclasses.dataclass(frozen=True)
class Sketch:
    """A distribution, as weighted points. It is made from noisy releases alone.

    Attributes:
        points: Rising values.
        weights: Their shares, which add up to 1.
    """

    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray) -> "Sketch":
        """Takes points of shape [groups, size], and the weight of each group."""
        order = np.argsort(points, axis=None)
        shares = np.repeat(weights / weights.sum() / points.shape[1], points.shape[1])
        return cls(points.ravel()[order], shares[order])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Returns the point at each level, from 0 to 1."""
        return self.points[np.searchsorted(np.cumsum(self.weights)[:-1], levels)]

    def ramp_means(self, knots: tuple[float, ...]) -> np.ndarray:
        """Returns the mean of each ramp, which rises from 0 at one knot to 1 at the next."""
        return self.weights @ np.clip((self.points[:, None] - knots[:-1]) / np.diff(knots), 0, 1)


def rounded(knots: np.ndarray) -> tuple[float, ...]:
    """Writes rising knots with as few digits as their distances allow."""
    room = np.minimum(np.diff(knots, prepend=-np.inf), np.diff(knots, append=np.inf))
    return tuple(map(_shortest, knots.tolist(), (room / 10).tolist()))


def _shortest(value: float, tolerance: float) -> float:
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 18)))
    return next(candidate for candidate in candidates if abs(candidate - value) <= tolerance)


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


_POINTS = 20
_MOST_QUESTIONS = 6
_MOST_KEPT, _DRAWN = 2000, 100
_CUT_LEVELS = np.linspace(0.06, 0.94, 15)
_BULK = (0.08, 0.92)
_MOST_PIECES = 4


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Distributions that a column may have.

    Attributes:
        points: [candidates, points], each candidate's evenly spaced quantiles.
        shares: [candidates, bins], each one's share in every bin of the first histogram.
        log_prior: How likely each is before any release.
    """

    points: np.ndarray
    shares: np.ndarray
    log_prior: np.ndarray

    def like(self, pooled: np.ndarray) -> "Candidates":
        """Favours those in the bins that hold these shares of the whole table's cells."""
        usual = np.exp(self.log_prior) @ self.shares
        log_prior = self.log_prior + np.log(0.1 + self.shares @ (pooled / (usual + 1e-4)))
        return dataclasses.replace(self, log_prior=log_prior - special.logsumexp(log_prior))

    def log_weights(self, noisy: np.ndarray, count: float, stddev: float) -> np.ndarray:
        """Returns each one's log odds against an empty column, if the column has `count` values."""
        fit = count * (self.shares @ noisy.astype(np.float32)) - count**2 * self._norms / 2
        return self.log_prior + fit / stddev**2

    @functools.cached_property
    def _norms(self) -> np.ndarray:
        return np.square(self.shares).sum(axis=1)


@functools.cache
def candidates(kind: str) -> Candidates:
    """Returns the candidates for a `number` or a `date`."""
    families = _number_families() if kind == "number" else _date_families()
    points = np.concatenate([points for points, _ in families])
    prior = np.concatenate([weights for _, weights in families])
    edges = EDGES[kind]
    shares = np.zeros((len(points), len(edges) - 1), np.float32)
    bins = np.clip(np.searchsorted(edges, points, "right") - 1, 0, len(edges) - 2)
    np.add.at(shares, (np.arange(len(points))[:, None], bins), 1 / _POINTS)
    return Candidates(points, shares, np.log(prior / prior.sum()))


def noisy_sketch(
    values: np.ndarray,
    count: float,
    points: np.ndarray,
    log_weights: np.ndarray,
    budget: GaussianBudget,
    share: float,
) -> Sketch:
    """Returns the mixture of the candidates that fit `values`.

    Args:
        values: Private values, at most one per unit.
        count: About how many there are, from public values and noisy releases.
        points: Those of the candidates.
        log_weights: The candidates' weights after the first histogram.
        budget: Pays for the questions.
        share: Their share of it.
    """
    kept = np.argpartition(-log_weights, min(_MOST_KEPT, len(points) - 1))[:_MOST_KEPT]
    points, log_weights = points[kept], log_weights[kept]
    # More questions than this would each be answered by noise alone.
    questions = int(np.clip(count**2 / budget.stddev(share) ** 2, 2, _MOST_QUESTIONS))
    for _ in range(questions):
        likely = _likely(points, log_weights)
        cuts = np.sort(likely, axis=None)[(_CUT_LEVELS * likely.size).astype(int)]
        cut = cuts[(cuts[:, None, None] < likely.T).sum(axis=1).var(axis=1).argmax()]
        lead = np.where(values > cut, 1.0, -1.0).sum(keepdims=True)
        error = budget.noisy(lead, share / questions) - count * (2 * (points > cut).mean(1) - 1)
        # No candidate is exactly right, however little noise there is.
        variance = budget.stddev(share / questions) ** 2 + (0.1 * count) ** 2
        log_weights = log_weights - error**2 / (2 * variance)
    likely = _likely(points, log_weights)
    return Sketch.of(likely, np.ones(len(likely)))


def knots_of(sketch: Sketch, pieces: int) -> tuple[float, ...]:
    """Returns the ends of about `pieces` equally full pieces, over the bulk of a sketch."""
    knots = np.unique(sketch.quantiles(np.linspace(*_BULK, min(pieces, _MOST_PIECES) + 1)))
    # Gaps must also survive float32.
    knots = knots[
        np.diff(knots, prepend=-np.inf) > np.maximum(np.ptp(knots) / 50, 1e-3 * abs(knots))
    ]
    return rounded(knots if len(knots) > 1 else knots[0] + np.array([0, abs(knots[0]) or 1]))


def _likely(points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Returns a few candidates, each about as often as its weight says."""
    ends = np.cumsum(special.softmax(log_weights))[:-1]
    return points[np.searchsorted(ends, (np.arange(_DRAWN) + 0.5) / _DRAWN)]


def _normal(size: int) -> np.ndarray:
    return special.ndtri((np.arange(size) + 0.5) / size)


def _number_families() -> list[tuple[np.ndarray, np.ndarray]]:
    """Log-normal of either sign, or positive with some zeros; normal around zero; and flags."""

    def scales(step: float, total: float) -> tuple[np.ndarray, np.ndarray]:
        logs = np.arange(-14, 24, step)
        weights = (1 + ((logs - 2) / 4) ** 2) ** -2.0
        return np.exp(logs)[:, None], total * weights / weights.sum()

    def with_zeros(points: np.ndarray) -> np.ndarray:
        return np.pad(points, [(0, 0), (_POINTS - points.shape[1], 0)])

    families = []
    for spread, weight in {0.02: 0.3, 0.06: 0.4, 0.15: 1, 0.3: 1.5, 0.6: 1.5, 1.2: 0.7}.items():
        medians, weights = scales(min(spread / 2, 0.2), weight)
        families.append((medians * np.exp(spread * _normal(_POINTS)), weights))
    for spread in (0.1, 0.5):
        medians, weights = scales(spread, 0.1)
        families.append((-medians * np.exp(spread * _normal(_POINTS)), weights))
    for others in (1, 3, 6, 10, 14, 17):
        medians, weights = scales(0.4, 0.15)
        families.append((with_zeros(medians * np.exp(0.7 * _normal(others))), weights))
    for shift in (-0.8, 0.0, 0.8):
        spreads, weights = scales(0.3, 0.2 if shift else 0.6)
        families.append((spreads * (shift + _normal(_POINTS)), weights))
    for ones in range(_POINTS):
        families.append((with_zeros(np.ones((1, ones))), np.array([0.08])))
    return families


def _date_families() -> list[tuple[np.ndarray, np.ndarray]]:
    """Normal, from a few months wide to decades."""
    families = []
    for spread in (100, 300, 1000, 3000, 7000):
        middles = np.arange(-15000, 26000, spread / 2)[:, None]
        families.append((middles + spread * _normal(_POINTS), np.full(len(middles), spread)))
    return families

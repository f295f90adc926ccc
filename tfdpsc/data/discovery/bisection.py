"""The rough place and spread of a column, where the noise is too large for histograms to zoom.

This is probabilistic bisection (Horstein, 1963). A fixed list of candidate distributions is
weighed by how well each explains the noisy releases so far. Each question asks how many more
values lie above a cut than below it, at the cut where the likely candidates disagree most. A
record moves each answer by at most 1, and a misleading answer is outweighed by later ones.
"""

import dataclasses
import functools

import numpy as np
from scipy import special

from tfdpsc.data.discovery import quantiles
from tfdpsc.data.discovery.sketch import Sketch, rounded
from tfdpsc.privacy.histograms import GaussianBudget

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
    edges = quantiles.EDGES[kind]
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

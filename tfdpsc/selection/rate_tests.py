"""Tests that an error rate is at most a bound, from noisy counts of wrong and right units.

The statistic is wrong − bound · (wrong + right). Its noise is Gaussian and known, and the unknown
number of units matters only to its variance. This is Learn then Test (Angelopoulos et al., 2021):
a rule is certified where the hypothesis that it errs more often is rejected.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.errors import UnmetError
from tfdpsc.selection.noisy_counts import STEPS, TOTAL, LeadCounts, Term

_COUNT_REACH = 6  # Standard deviations. The chance of more units is added to each p-value.
_NEWTON_STEPS = 12
_CEILINGS = special.expit(np.linspace(-7, 3, 51))


class Uncertified(UnmetError):
    """A target that fails its test. The search for advice is slow, so it waits until it is read."""

    def __init__(self, explain: Callable[[], str]) -> None:
        super().__init__()
        self._explain = functools.cache(explain)

    def __str__(self) -> str:
        return self._explain()


@dataclasses.dataclass(frozen=True)
class Rate:
    """wrong / (wrong + right), for each of many rules, as sums of one layout's running totals."""

    wrong: Sequence[Term]
    right: Sequence[Term]

    @property
    def units(self) -> list[Term]:
        return [*self.wrong, *self.right]

    def excess(self, bound: float) -> list[Term]:
        """Returns wrong − bound · (wrong + right)."""
        sides = ((1 - bound, self.wrong), (-bound, self.right))
        return [(scale * w, row, index) for scale, terms in sides for w, row, index in terms]

    def p_values(self, counts: LeadCounts, bound: float) -> np.ndarray:
        """Returns each rule's p-value for the hypothesis that its rate is above the bound."""
        units = counts.value(self.units)
        if counts.noise == 0:
            wrong, units = np.rint(counts.value(self.wrong)), np.rint(units).astype(np.int64)
            return special.bdtr(np.clip(wrong, 0, units), units, bound)
        most = np.maximum(units + _COUNT_REACH * counts.stddev(self.units), 0)
        excess = self.excess(bound)
        tail = lower_tail(counts.value(excess), most, bound, counts.stddev(excess))
        return tail + special.ndtr(-_COUNT_REACH)


def above(row: int, steps: Any) -> list[Term]:
    """The units of a row that are above these edges."""
    return [(1, row, TOTAL), (-1, row, steps)]


def share_below(row: int, steps: Any) -> Rate:
    """The share of a row's units that are below these edges."""
    return Rate([(1, row, steps)], above(row, steps))


@functools.lru_cache(maxsize=8)
def ceilings(counts: LeadCounts, row: int, beta: float) -> np.ndarray:
    """Bounds the share of a row below each edge. Any is too low with a chance of `beta` at most.

    That share only rises, so each of a fixed set of bounds is tested in order until it fails.
    """
    rate, least = share_below(row, np.arange(STEPS)), np.ones(STEPS + 1)
    for bound in _CEILINGS[::-1]:
        passes = rate.p_values(counts, bound) <= beta / len(_CEILINGS)
        least[: np.argmin([*passes, False])] = bound
    return least


def lower_tail(excess: Any, units: Any, rate: float, stddev: Any) -> np.ndarray:
    """Bounds P(Binomial(n, rate) − n · rate + N(0, stddev²) ≤ excess), for every n up to `units`.

    log Φ is concave, so its tangent at any point bounds it by an exponential, whose mean under the
    binomial is known and rises with n. Newton's method only looks for the tightest such point.
    """
    excess, variance = np.minimum(excess, 0), units * rate * (1 - rate)

    def slope_at(point: np.ndarray) -> np.ndarray:
        return math.sqrt(2 / math.pi) / special.erfcx(-point / math.sqrt(2))

    point = excess * stddev / (variance + stddev**2)
    for _ in range(_NEWTON_STEPS):
        slope = slope_at(point)
        gradient = stddev**2 * point - stddev * excess - variance * slope
        point = point - gradient / (stddev**2 + variance * slope * (point + slope))
    tilt = slope_at(point) / stddev
    log_mean = tilt * rate + np.log1p(rate * np.expm1(-tilt))
    log_tail = special.log_ndtr(point) + tilt * (excess - stddev * point) + units * log_mean
    return np.where(excess < 0, np.exp(np.minimum(log_tail, 0)), 1.0)


def with_fallback(levels: np.ndarray, passes: Callable[[int, float], bool]) -> np.ndarray:
    """Marks the rules that pass in order. One that passes hands its level on (Wiens, 2003).

    The chance of any false certificate is at most the sum of the levels, whatever the true rates.

    Args:
        levels: Each rule's own share of that chance.
        passes: Whether the p-value of the rule with this index is at most this level.
    """
    passed, level = np.zeros(len(levels), bool), 0.0
    for index, start in enumerate(levels.tolist()):
        level += start
        passed[index] = level > 0 and passes(index, level)
        if not passed[index]:
            level = 0.0
    return passed


def units_needed(bound: float, beta: float, stddev: float) -> int:
    """Returns how many units mostly certify the bound when none of them is wrong."""
    if stddev == 0:
        return math.ceil(math.log(beta) / math.log1p(-bound))
    units = np.geomspace(1, 1e10, 2000)
    tail = lower_tail(stddev - bound * units, units + _COUNT_REACH * stddev, bound, stddev)
    return math.ceil(units[np.argmax(np.append(tail[:-1] <= beta, True))])

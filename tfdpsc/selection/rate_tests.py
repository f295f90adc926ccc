"""Tests that an error rate is at most a bound, from noisy counts of wrong and right units.

This is Learn then Test (Angelopoulos et al., 2021): a rule is certified where the hypothesis that
it errs more often is rejected, and Wiens's fallback procedure corrects for the search.

On leads, the statistic is wrong − bound · (wrong + right). Its noise is Gaussian and known, and the
unknown number of units matters only to its variance.

On a score, each threshold gets an exact p-value. They are tested in rising order, and a few hold a
share of β. Where those lie depends only on the pilot rows, which no test reads. So a certificate is
false with a chance of β at most, whether or not the risk rises with the threshold.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.histograms import prefix_sum_stddev
from tfdpsc.selection.noisy_counts import (
    GRID_SIZE,
    PILOT_FRACTION,
    STEPS,
    TOTAL,
    LeadCounts,
    NoisyCounts,
    Term,
    favouring,
    rising,
)
from tfdpsc.selection.settings import Target

_COUNT_REACH = 6  # Standard deviations. The chance of more units is added to each p-value.
_NOISE_REACH = 8  # Standard deviations. The Gaussian's mass beyond is counted against the test.
_COUNT_BETA_SHARE = 0.01
_FAVOURED_BETA_SHARE = 0.85
_NEWTON_STEPS = 12
_CEILINGS = special.expit(np.linspace(-7, 3, 51))
# Whatever was asked for, the best risk is sought among these, which a user can type exactly.
_ROUND_RISKS = [float(f"{digits}e{power}") for power in range(-5, -1) for digits in range(10, 100)]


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

    layout: str
    wrong: Sequence[Term]
    right: Sequence[Term]

    def __add__(self, other: "Rate") -> "Rate":
        return Rate(self.layout, [*self.wrong, *other.wrong], [*self.right, *other.right])

    @property
    def units(self) -> list[Term]:
        return [*self.wrong, *self.right]

    def excess(self, bound: Any) -> list[Term]:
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


def share_below(row: int, steps: Any, layout: str = "true") -> Rate:
    """The share of a row's units that are below these edges."""
    return Rate(layout, [(1, row, steps)], above(row, steps))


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


@functools.lru_cache  # Many classes and subgroups ask the same.
def units_needed(bound: float, beta: float, stddev: float) -> int:
    """Returns how many units mostly certify the bound when none of them is wrong."""
    if stddev == 0:
        return math.ceil(math.log(beta) / math.log1p(-bound))
    units = np.geomspace(1, 1e10, 2000)
    tail = lower_tail(stddev - bound * units, units + _COUNT_REACH * stddev, bound, stddev)
    return math.ceil(units[np.argmax(np.append(tail[:-1] <= beta, True))])


def widest_certified(
    scores: Mapping[str, NoisyCounts], risk: float, beta: float, rows: float
) -> tuple[str, np.ndarray] | None:
    """Returns the score that can accept most at this risk, and its certified thresholds' indices.

    Args:
        scores: The favourite first. They share β, so the certificate holds whichever is picked.
        beta: The chance of a false certificate.
        rows: The public, expected number of calibration units.
    """
    shares = favouring(list(scores), next(iter(scores)), _FAVOURED_BETA_SHARE)
    passed = {name: _certified(scores[name], risk, beta * shares[name], rows) for name in scores}
    usable = [(name, indices) for name, indices in passed.items() if len(indices)]
    return max(usable, key=lambda pair: scores[pair[0]].coverage[pair[1][-1]], default=None)


def why_not(scores: Mapping[str, NoisyCounts], risk: float, beta: float, rows: float) -> str:
    """Says which risk could be certified in place of this one, and what this one would need."""
    message = f"A risk of {risk:g} cannot be certified at confidence {1 - beta:g}. "
    for best in _ROUND_RISKS:
        if widest := widest_certified(scores, best, beta, rows):
            coverage = scores[widest[0]].coverage[widest[1][-1]]
            message += f"The best that can is {best:g}, at a coverage of about {coverage:.2f}. "
            break
    counts = next(iter(scores.values()))
    risks = counts.errors / np.maximum(counts.accepted, 1)
    sizes = [
        rows_needed(risks[index], risk, beta / 4, counts.stddev[-1]) / counts.coverage[index]
        for index in np.flatnonzero((counts.coverage >= 0.1) & (risks < 0.9 * risk))
    ]
    cure = "a better model, as this one seems to err more often even on its surest tenth"
    if sizes:
        size = max(min(sizes) / (1 - PILOT_FRACTION), 1.5 * rows)
        cure = f"about {size:,.0f} calibration records, and there are about {rows:,.0f}"
    return f"{message}Raise --target_risk: this target needs {cure}."


def _certified(counts: NoisyCounts, risk: float, beta: float, rows: float) -> np.ndarray:
    """Returns the indices of one score's certified thresholds."""
    count_beta = beta * _COUNT_BETA_SHARE if counts.stddev.any() else 0.0
    # A bound from below on every threshold's accepted rows. Fewer only raise a p-value.
    fewest = np.rint(counts.right + counts.wrong).astype(np.int64)
    if count_beta:
        slack = -special.ndtri(count_beta / GRID_SIZE) * math.sqrt(2) * counts.stddev
        fewest = np.ceil(counts.right + counts.wrong - slack).astype(np.int64)
    levels = (beta - count_beta) * _start_weights(counts, risk, beta, rows)
    # The binomial's lower tail is sub-Gaussian, so most p-values need not be computed.
    room = np.maximum(risk * fewest - counts.wrong, 0) * (fewest > 0)
    variance = np.maximum(fewest, 1) * min(risk, 0.5) * (1 - min(risk, 0.5)) + counts.stddev**2
    at_most = np.exp(-(room**2) / (2 * variance)).tolist()

    def passes(index: int, level: float) -> bool:
        return (
            at_most[index] <= level
            or p_value(counts.wrong[index], fewest[index], risk, counts.stddev[index]) <= level
        )

    return np.flatnonzero(with_fallback(levels, passes))


def p_value(noisy_errors: float, accepted: int, risk: float, stddev: float) -> float:
    """Returns P(Binomial(accepted, risk) + N(0, stddev²) ≤ noisy_errors)."""
    if accepted <= 0:
        return 1.0
    if stddev == 0:
        return float(special.bdtr(min(round(noisy_errors), accepted), accepted, risk))
    low = min(max(0, math.floor(noisy_errors - _NOISE_REACH * stddev)), accepted)
    high = min(max(low, math.ceil(noisy_errors + _NOISE_REACH * stddev)), accepted)
    errors = np.arange(low, high + 1)
    # The first term takes in the counts below the window, and the last those above it.
    chances = np.diff(special.bdtr(errors, accepted, risk), prepend=0.0)
    is_low_enough = special.ndtr((noisy_errors - errors) / stddev)
    is_low_enough[0] = 1.0 if low > 0 else is_low_enough[0]
    return float(chances @ is_low_enough + special.ndtr(-_NOISE_REACH))


def rows_needed(true_risk: float, risk: float, beta: float, stddev: float) -> float:
    """Estimates how many accepted rows certify `risk` when they err at `true_risk`."""
    if stddev == 0 and true_risk == 0:
        return math.log(beta) / math.log1p(-risk)
    z, gap = -special.ndtri(beta), risk - true_risk
    linear = z**2 * risk * (1 - risk)
    # Solves gap·n = z·√(n·risk·(1 − risk) + stddev²).
    return (linear + math.sqrt(linear**2 + (2 * gap * z * stddev) ** 2)) / (2 * gap**2)


def _start_weights(counts: NoisyCounts, risk: float, beta: float, rows: float) -> np.ndarray:
    """Divides 1 among a few thresholds. Reads the pilot count and public values only."""
    rows, stddev = rows * (1 - PILOT_FRACTION), float(counts.stddev[-1])
    earliest = 1.3 * rows_needed(0, risk, beta / 10, stddev) / rows
    # The main start is where a model with a third of the target's risk passes nearly always.
    main = min(rows_needed(risk / 3, risk, beta / 40, stddev) / rows, 0.6)
    starts = [(min(earliest, main), 0.1), (main, 0.7), (math.sqrt(main), 0.12), (1.0, 0.08)]
    pilot = rising(counts.pilot)
    weights = np.zeros(GRID_SIZE)
    for coverage, weight in starts:
        is_inside = coverage < 1 and pilot[-1] > 0
        weights[np.searchsorted(pilot, coverage * pilot[-1]) if is_inside else -1] += weight
    return weights


def require_enough_rows(target: Target, rows: float, noise_multiplier: float) -> None:
    """Refuses a target risk that even a model without errors would mostly fail to certify."""
    if (risk := target.target_risk) is None:
        return
    stddev = prefix_sum_stddev(GRID_SIZE, noise_multiplier)[-1]
    needed = math.ceil(rows_needed(0, risk, 1 - target.confidence, stddev) / (1 - PILOT_FRACTION))
    if rows < needed:
        raise UnmetError(
            f"Certifying a risk of {risk:g} at confidence {target.confidence:g} needs at least "
            f"{needed:,} calibration records even for a model that makes no errors, and there are "
            f"about {rows:,.0f}. Raise --target_risk or --calibration_fraction, or use "
            "--target_coverage."
        )

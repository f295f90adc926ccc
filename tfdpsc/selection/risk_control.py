"""Which thresholds have an error rate that is certified to be at most the target.

Each threshold gets an exact p-value, and Wiens's fallback procedure corrects for the search. It
tests thresholds in rising order: a few of them hold a share of β, and one that passes hands its
level on to the next. Where those few lie depends only on the pilot rows, which no test reads. So
the chance that any certified threshold has a risk above the target is at most β, whether or not
the risk rises with the threshold.
"""

import math

import numpy as np
from scipy import special, stats

from tfdpsc.selection.noisy_counts import GRID_SIZE, PILOT_FRACTION, NoisyCounts, rising

_COUNT_BETA_SHARE = 0.01
_NOISE_REACH = 8  # Standard deviations. The Gaussian's mass beyond is counted against the test.


def widest_certified(
    counts: NoisyCounts, risk: float, beta: float, nominal_rows: float
) -> int | None:
    """Returns the index of the largest certified threshold, if there is one.

    Args:
        counts: The release.
        risk: The error rate on accepted rows to certify.
        beta: The chance of a false certificate.
        nominal_rows: The public, expected number of calibration units.
    """
    count_beta = beta * _COUNT_BETA_SHARE if counts.stddev.any() else 0.0
    fewest = _fewest_accepted(counts, count_beta)
    levels = (beta - count_beta) * _start_weights(counts, risk, beta, nominal_rows)
    # The binomial's lower tail is sub-Gaussian, so most p-values need not be computed.
    room = np.maximum(risk * fewest - counts.wrong, 0) * (fewest > 0)
    variance = np.maximum(fewest, 1) * min(risk, 0.5) * (1 - min(risk, 0.5)) + counts.stddev**2
    at_most = np.exp(-(room**2) / (2 * variance)).tolist()
    widest, level = None, 0.0
    for index, start in enumerate(levels.tolist()):
        level += start
        if level and (
            at_most[index] <= level
            or p_value(counts.wrong[index], fewest[index], risk, counts.stddev[index]) <= level
        ):
            widest = index
        else:
            level = 0.0
    return widest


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
    z, gap = stats.norm.isf(beta), risk - true_risk
    linear = z**2 * risk * (1 - risk)
    # Solves gap·n = z·√(n·risk·(1 − risk) + stddev²).
    return (linear + math.sqrt(linear**2 + (2 * gap * z * stddev) ** 2)) / (2 * gap**2)


def _fewest_accepted(counts: NoisyCounts, beta: float) -> np.ndarray:
    """Bounds every threshold's accepted count from below. Fewer rows only raise a p-value."""
    noisy = counts.right + counts.wrong
    if beta == 0:
        return np.rint(noisy).astype(np.int64)
    slack = stats.norm.isf(beta / GRID_SIZE) * math.sqrt(2) * counts.stddev
    return np.ceil(noisy - slack).astype(np.int64)


def _start_weights(
    counts: NoisyCounts, risk: float, beta: float, nominal_rows: float
) -> np.ndarray:
    """Divides 1 among a few thresholds. Reads the pilot count and public values only."""
    rows, stddev = nominal_rows * (1 - PILOT_FRACTION), float(counts.stddev[-1])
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

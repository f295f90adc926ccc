"""The search for one threshold on a score, in the calibration release. It costs no privacy.

For a risk, each threshold gets an exact p-value, and Wiens's fallback procedure corrects for the
search. It tests thresholds in rising order, and a few of them hold a share of β. Where those few
lie depends only on the pilot rows, which no test reads. So the chance that any certified threshold
has a risk above the target is at most β, whether or not the risk rises with the threshold.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special, stats

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.histograms import prefix_sum_stddev
from tfdpsc.selection.noisy_counts import GRID_SIZE, PILOT_FRACTION, NoisyCounts, rising
from tfdpsc.selection.rate_tests import Uncertified, with_fallback
from tfdpsc.selection.settings import Target

_FAVOURED_BETA_SHARE = 0.85
_COUNT_BETA_SHARE = 0.01
_NOISE_REACH = 8  # Standard deviations. The Gaussian's mass beyond is counted against the test.
_CLEAR_WIN = 2.0  # Standard deviations.
# Whatever was asked for, the best risk is sought among these, which a user can type exactly.
_ROUND_RISKS = [float(f"{digits}e{power}") for power in range(-5, -1) for digits in range(10, 100)]


def for_coverage(
    releases: Mapping[str, NoisyCounts], names: Sequence[str], coverage: float
) -> tuple[str, int]:
    """Returns the best of `names`, and the index of its first threshold with this coverage."""
    name, last = _clearly_best(releases, names), GRID_SIZE - 1
    if coverage == 1:  # Full coverage must not depend on noise.
        return name, last
    return name, min(int(np.searchsorted(releases[name].coverage, coverage)), last)


def for_risk(
    releases: Mapping[str, NoisyCounts],
    names: Sequence[str],
    target: Target,
    nominal_rows: float,
    rivals: int = 1,
) -> tuple[str, np.ndarray]:
    """Returns the score that can accept most, and the indices of its certified thresholds.

    Raises:
        UnmetError: The target risk cannot be certified.
    """
    assert target.target_risk is not None
    beta = (1 - target.confidence) / rivals
    widest = _widest(releases, names, target.target_risk, beta, nominal_rows)
    if widest is None:
        raise Uncertified(lambda: _why_not(releases, names, target, nominal_rows))
    return widest


def require_enough_rows(target: Target, nominal_rows: float, noise_multiplier: float) -> None:
    """Refuses a target risk that even a model without errors would mostly fail to certify."""
    if target.target_risk is None:
        return
    stddev = prefix_sum_stddev(GRID_SIZE, noise_multiplier)[-1]
    needed = _split_size(0.0, 1.0, target.target_risk, 1 - target.confidence, stddev)
    if nominal_rows < needed:
        raise UnmetError(
            f"Certifying a risk of {target.target_risk:g} at confidence {target.confidence:g} "
            f"needs at least {needed:,} calibration records even for a model that makes no "
            f"errors, and there are about {nominal_rows:,.0f}. Raise --target_risk or "
            "--calibration_fraction, or use --target_coverage."
        )


def _clearly_best(releases: Mapping[str, NoisyCounts], names: Sequence[str]) -> str:
    """Keeps the favourite unless another has clearly fewer errors, averaged over coverage."""

    def errors_and_variance(name: str) -> tuple[float, float]:
        counts = releases[name]
        coverages = np.linspace(0, 1, 101)
        errors = np.interp(coverages, np.r_[0, counts.coverage], np.r_[0, counts.errors]).mean()
        # Methods are scored on the same rows, so little of the sampling error is left between them.
        return errors, (0.8 * counts.stddev[-1]) ** 2 + 0.05 * errors

    favourite, favourite_variance = errors_and_variance(names[0])
    leads = {names[0]: 0.0}
    for name in names[1:]:
        errors, variance = errors_and_variance(name)
        leads[name] = favourite - errors - _CLEAR_WIN * math.sqrt(variance + favourite_variance)
    return max(leads, key=leads.__getitem__)


def _widest(
    releases: Mapping[str, NoisyCounts], names: Sequence[str], risk: float, beta: float, rows: float
) -> tuple[str, np.ndarray] | None:
    """Divides β among the scores, so that the certificate holds whichever is picked."""
    best, best_coverage = None, -1.0
    for name in names:
        share = 1.0 if len(names) == 1 else _FAVOURED_BETA_SHARE
        if name != names[0]:
            share = (1 - share) / (len(names) - 1)
        indices = _certified(releases[name], risk, beta * share, rows)
        if len(indices) and releases[name].coverage[indices[-1]] > best_coverage:
            best, best_coverage = (name, indices), releases[name].coverage[indices[-1]]
    return best


def _split_size(true_risk: float, coverage: float, risk: float, beta: float, noise: float) -> int:
    accepted = rows_needed(true_risk, risk, beta, float(noise))
    return math.ceil(accepted / coverage / (1 - PILOT_FRACTION))


def _why_not(
    releases: Mapping[str, NoisyCounts], names: Sequence[str], target: Target, rows: float
) -> str:
    risk, beta = target.target_risk or 0.0, 1 - target.confidence
    message = f"A risk of {risk:g} cannot be certified at confidence {target.confidence:g}. "
    for best in _ROUND_RISKS:
        if widest := _widest(releases, names, best, beta, rows):
            coverage = releases[widest[0]].coverage[widest[1][-1]]
            message += f"The best that can is {best:g}, at a coverage of about {coverage:.2f}. "
            break
    else:
        message += "Nor can any other, with so little calibration data. "

    counts = releases[names[0]]
    stddev, risks = float(counts.stddev[-1]), counts.errors / np.maximum(counts.accepted, 1)
    promising = np.flatnonzero((counts.coverage >= 0.1) & (risks < 0.9 * risk))
    sizes = [_split_size(risks[i], counts.coverage[i], risk, beta / 4, stddev) for i in promising]
    if sizes:
        return message + (
            f"The target needs about {max(min(sizes), math.ceil(1.5 * rows)):,} calibration "
            f"records, and there are about {rows:,.0f}. Raise --target_risk, or calibrate on more."
        )
    needed = _split_size(0.0, 1.0, risk, beta, stddev)
    more = f" It also needs {needed:,} calibration records, and has about {rows:,.0f}."
    return message + (
        "The target needs a better model: this one seems to err more often even on its surest "
        f"tenth.{more if needed > rows else ''} Raise --target_risk."
    )


def _certified(counts: NoisyCounts, risk: float, beta: float, nominal_rows: float) -> np.ndarray:
    """Returns the indices of the certified thresholds.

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

"""Chooses a score and a threshold from the calibration release. This costs no privacy."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.histograms import prefix_sum_stddev
from tfdpsc.selection import noisy_counts, risk_control
from tfdpsc.selection.candidates import method_of
from tfdpsc.selection.decision import Decision
from tfdpsc.selection.noisy_counts import NoisyCounts
from tfdpsc.selection.settings import Target

_FAVOURED_BETA_SHARE = 0.85
_CLEAR_WIN = 2.0  # Standard deviations.
# Whatever was asked for, the best risk is sought among these, which a user can type exactly.
_ROUND_RISKS = [float(f"{digits}e{power}") for power in range(-5, -1) for digits in range(10, 100)]


def choose(
    releases: Mapping[str, NoisyCounts], names: Sequence[str], target: Target, nominal_rows: float
) -> Decision:
    """Picks among `names`, of which the first is favoured.

    Raises:
        UnmetError: The target risk cannot be certified.
    """
    if target.target_risk is None:
        name = _clearly_best(releases, names)
        index = _reaching(releases[name], target.coverage or 1.0)
    else:
        found = _widest(releases, names, target.target_risk, 1 - target.confidence, nominal_rows)
        if found is None:
            raise UnmetError(_why_not(releases, names, target, nominal_rows))
        name, index = found
    counts = releases[name]
    accepted = max(float(counts.accepted[index]), 1.0)
    return Decision(
        method=method_of(name),
        score=name,
        threshold=float(counts.thresholds[index]),
        target_coverage=target.coverage,
        target_risk=target.target_risk,
        confidence=None if target.target_risk is None else target.confidence,
        estimated_coverage=float(counts.coverage[index]),
        estimated_accuracy=1 - float(counts.errors[index]) / accepted,
        accuracy_stddev=float(counts.stddev[index]) / accepted,
    )


def require_enough_rows(target: Target, nominal_rows: float, noise_multiplier: float) -> None:
    """Refuses a target risk that even a model without errors would mostly fail to certify."""
    if target.target_risk is None:
        return
    stddev = prefix_sum_stddev(noisy_counts.GRID_SIZE, noise_multiplier)[-1]
    needed = _split_size(0.0, 1.0, target.target_risk, 1 - target.confidence, stddev)
    if nominal_rows < needed:
        raise UnmetError(
            f"Certifying a risk of {target.target_risk:g} at confidence {target.confidence:g} "
            f"needs at least {needed:,} calibration records even for a model that makes no "
            f"errors, and there are about {nominal_rows:,.0f}. Raise --target_risk or "
            "--calibration_fraction, or use --target_coverage."
        )


def _reaching(counts: NoisyCounts, coverage: float) -> int:
    """Returns the first threshold with this coverage. Full coverage must not depend on noise."""
    last = len(counts.thresholds) - 1
    return last if coverage == 1 else min(int(np.searchsorted(counts.coverage, coverage)), last)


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
) -> tuple[str, int] | None:
    """Divides β among the scores, so that the certificate holds whichever is picked."""
    best, best_coverage = None, -1.0
    for name in names:
        share = 1.0 if len(names) == 1 else _FAVOURED_BETA_SHARE
        if name != names[0]:
            share = (1 - share) / (len(names) - 1)
        index = risk_control.widest_certified(releases[name], risk, beta * share, rows)
        if index is not None and releases[name].coverage[index] > best_coverage:
            best, best_coverage = (name, index), releases[name].coverage[index]
    return best


def _split_size(true_risk: float, coverage: float, risk: float, beta: float, noise: float) -> int:
    accepted = risk_control.rows_needed(true_risk, risk, beta, float(noise))
    return math.ceil(accepted / coverage / (1 - noisy_counts.PILOT_FRACTION))


def _why_not(
    releases: Mapping[str, NoisyCounts], names: Sequence[str], target: Target, rows: float
) -> str:
    risk, beta = target.target_risk or 0.0, 1 - target.confidence
    message = f"A risk of {risk:g} cannot be certified at confidence {target.confidence:g}. "
    for best in _ROUND_RISKS:
        if found := _widest(releases, names, best, beta, rows):
            coverage = releases[found[0]].coverage[found[1]]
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
    return message + (
        f"The target needs at least {_split_size(0.0, 1.0, risk, beta, stddev):,} calibration "
        f"records (there are about {rows:,.0f}) and a better model: this one seems to err more "
        "often even on its surest tenth. Raise --target_risk."
    )

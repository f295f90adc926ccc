"""Corrections of the served probabilities: Platt scaling for two classes, a temperature for more.

Cutting noisy counts off at zero would invent records of a rare class. So the fit for two classes
never does: it solves the logistic regression's two score equations, which are linear in the counts
and therefore unbiased, and weighs them by their known noise.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import optimize, special

from tfdpsc.selection.noisy_counts import LEADS, LeadCounts, rising

LEAST_SLOPE = 0.01
_PRIOR_STDDEV = np.array([0.5, 1.0])  # Of the changes to the slope, and to the median log-odds.
_LEAST_EVIDENCE = 0.5  # The log Bayes factor at which the probabilities count as off.
_TELLING = 0.35  # The slope's standard deviation, below which the counts say more than the prior.
_TAIL = 0.1
_FAR_OFF = 1.0  # Past this intercept, to stop at even odds could itself lose to a constant.
_CLEARLY = 2.0  # Standard deviations.


@functools.lru_cache(maxsize=2)
def fit(counts: LeadCounts) -> tuple[float, float] | None:
    """Returns the slope and the intercept that correct the second class's log-odds.

    Returns None unless the release shows, beyond its noise, that the probabilities are off, or
    that they may lose to a constant. They do at about twice the best slope.
    """
    first, second, sizes = _bins(counts)
    if sizes.sum() < 1:
        return None
    running = np.cumsum(sizes) / sizes.sum()
    low, middle, high = LEADS[np.searchsorted(running, [_TAIL, 0.5, 1 - _TAIL])]
    features = np.stack([np.ones_like(LEADS), np.clip(LEADS, low, high) - middle])

    def chances(change: np.ndarray) -> np.ndarray:
        return special.expit((1 + change[0]) * (LEADS - middle) + middle + change[1])

    def misfit(change: np.ndarray, whitening: np.ndarray) -> np.ndarray:
        p = chances(change)
        residuals = whitening @ features @ ((1 - p) * second - p * first)
        return np.concatenate([residuals, change / _PRIOR_STDDEV])

    def whitening_at(change: np.ndarray) -> np.ndarray:
        p = chances(change)
        variance = (features * sizes * p * (1 - p)) @ features.T + np.eye(2)
        variance += counts.covariance(features * (1 - p))
        variance += counts.covariance((features * p)[:, ::-1])
        return np.linalg.inv(np.linalg.cholesky(variance))

    change = none = np.zeros(2)
    for _ in range(2):
        bounds = ([LEAST_SLOPE - 1, -np.inf], np.inf)
        best = optimize.least_squares(misfit, change, bounds=bounds, args=(whitening_at(change),))
        change = best.x
    posterior = np.linalg.inv(best.jac.T @ best.jac)
    evidence = np.sum(misfit(none, whitening_at(none)) ** 2) / 2 - best.cost
    evidence += np.log(np.sqrt(np.linalg.det(posterior)) / _PRIOR_STDDEV.prod())
    stddev = np.sqrt(posterior[0, 0])
    steepest = 2 * (1 + change[0] - 1.5 * stddev) if stddev < _TELLING else np.inf
    if evidence < _LEAST_EVIDENCE and steepest >= 1:
        return None
    slope = max(min(1 + change[0], steepest), LEAST_SLOPE)
    shift = change[1] + (slope - 1 - change[0]) * posterior[0, 1] / posterior[0, 0]
    return float(slope), float(middle * (1 - slope) + shift)


def expected_counts(counts: LeadCounts, slope: float, intercept: float) -> LeadCounts:
    """Returns the counts with each bin's units divided between the classes as the fit says."""
    sizes = _bins(counts)[2] + 1e-3  # An empty bin must not leave its answer to chance.
    second = sizes * special.expit(slope * LEADS + intercept)
    rows = [(sizes - second)[::-1], second, np.zeros_like(sizes)]
    return LeadCounts(np.cumsum(rows, axis=1), counts.noise)


def of_two(counts: LeadCounts, shift: float) -> dict[str, Any]:
    """Returns a decision's `recalibration`, with `shift` added, and its `crosses_even_odds`."""
    if not (correction := fit(counts)) and not shift:
        return {}
    slope, intercept = correction or (1.0, 0.0)
    intercept += shift
    return {"recalibration": [slope, intercept], "crosses_even_odds": abs(intercept) > _FAR_OFF}


def temperature(gaps: Mapping[str, Any], nominal_units: float) -> float | None:
    """Returns the temperature at which the mean top probability equals the accuracy.

    Returns None unless the release's `gaps` show, beyond chance, that the model's own is off.
    """
    powers, values = gaps["powers"], optimize.isotonic_regression(gaps["values"]).x
    gap = values[powers.index(0)]
    if abs(gap) < _CLEARLY * np.hypot(gaps["noise"], 0.4 * nominal_units**0.5):
        return None
    # Where the gaps are flat, the noise decides. So it stops short, at a gap of half the noise.
    return float(2.0 ** -np.interp(np.sign(gap) * gaps["noise"] / 2, values, powers))


def _bins(counts: LeadCounts) -> tuple[np.ndarray, ...]:
    """Returns, by the second class's log-odds, each class's noisy units and an estimate of both."""
    first, second = np.diff(counts.totals[:2], prepend=0)
    return first[::-1], second, np.diff(rising(np.cumsum(first[::-1] + second)), prepend=0)

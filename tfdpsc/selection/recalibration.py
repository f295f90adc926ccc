"""Platt scaling for two classes, from the released leads. This costs no privacy.

Cutting noisy counts off at zero would invent records of a rare class. So the fit never does: it
solves the logistic regression's two score equations, which are linear in the counts and therefore
unbiased, and weighs them by their known noise.
"""

import numpy as np
from scipy import optimize, special

from tfdpsc.selection.lead_counts import EDGES, LeadCounts, covariance
from tfdpsc.selection.noisy_counts import rising

_LOG_ODDS = np.concatenate([EDGES[:1], (EDGES[1:] + EDGES[:-1]) / 2, EDGES[-1:]])
_CLEARLY_OFF = 9.2  # The 99th percentile of χ² with two degrees of freedom.
_PRIOR_STDDEV = np.array([0.5, 1.0])  # Of the slope's logarithm, and of the shift at the median.
_TAIL = 0.05


def fit(counts: LeadCounts) -> list[float] | None:
    """Returns the slope and the intercept that correct the second class's log-odds.

    Returns None unless the release shows, beyond its noise, that the probabilities are off.
    """
    first, second = np.diff(counts.totals[:2], prepend=0)
    first = first[::-1]
    running = rising(np.cumsum(first + second))
    if running[-1] < 1:
        return None
    sizes = np.diff(running, prepend=0)
    shares = np.array([_TAIL, 0.5, 1 - _TAIL])
    low, middle, high = _LOG_ODDS[np.searchsorted(running, shares * running[-1])]
    features = np.stack([np.ones_like(_LOG_ODDS), np.clip(_LOG_ODDS, low, high) - middle])

    def chances(change: np.ndarray) -> np.ndarray:
        return special.expit(np.exp(change[0]) * (_LOG_ODDS - middle) + middle + change[1])

    def misfit(change: np.ndarray, whitening: np.ndarray) -> np.ndarray:
        p = chances(change)
        residuals = whitening @ features @ ((1 - p) * second - p * first)
        return np.concatenate([residuals, change / _PRIOR_STDDEV])

    def whitening_at(change: np.ndarray) -> np.ndarray:
        p = chances(change)
        variance = (features * sizes * p * (1 - p)) @ features.T + np.eye(2)
        for weights in (features * (1 - p), (features * p)[:, ::-1]):
            of_totals = -np.diff(weights, append=0)
            variance += counts.noise**2 * of_totals @ covariance() @ of_totals.T
        return np.linalg.inv(np.linalg.cholesky(variance))

    change = none = np.zeros(2)
    for _ in range(2):
        change = optimize.least_squares(misfit, change, args=(whitening_at(change),)).x
    if np.sum(misfit(none, whitening_at(none)) ** 2) < _CLEARLY_OFF:
        return None
    slope = float(np.exp(change[0]))
    return [slope, float(middle * (1 - slope) + change[1])]

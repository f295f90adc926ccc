"""PATE's data-dependent ε, which holds for these very votes (Papernot et al., 2018, section 4).

It is computed from the private votes without noise. So it is private itself, and is no guarantee
that can be published.
"""

import math

import numpy as np
from scipy import special

from tfdpsc.privacy.pate import ABSTAINS, Aggregation

_ORDERS = np.array([*np.arange(1.5, 20, 0.5), *range(20, 257, 4)])


def epsilon(
    plan: Aggregation, votes: np.ndarray, answers: np.ndarray, delta: float
) -> float | None:
    """Returns the labelling's ε for the queries that were asked, where the analysis applies."""
    if plan.noise == 0 or plan.mechanism == "sparse_vector":
        return None
    curve = np.zeros(len(_ORDERS))
    for counts, answer in zip(votes[: len(answers)], answers, strict=True):
        if plan.mechanism == "confident":
            log_q = special.log_ndtr(-abs(counts.max() - plan.threshold) / plan.check_noise)
            curve += _gaussian_rdp(float(log_q), math.sqrt(2) * plan.check_noise, _ORDERS)
        if answer != ABSTAINS:
            bound = _lnmax_rdp if plan.mechanism == "lnmax" else gnmax_rdp
            curve += bound(counts, plan.noise, _ORDERS)
    converted = curve + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    return max(float(converted.min()), 0.0)


def gnmax_rdp(votes: np.ndarray, noise: float, orders: np.ndarray) -> np.ndarray:
    """Returns one answer's Rényi divergences."""
    log_q = special.logsumexp(special.log_ndtr(-_gaps(votes) / (math.sqrt(2) * noise)))
    return _gaussian_rdp(min(float(log_q), math.log1p(-1 / len(votes))), noise, orders)


def _gaps(votes: np.ndarray) -> np.ndarray:
    return votes.max() - np.delete(votes, votes.argmax()).astype(np.float64)


def _gaussian_rdp(log_q: float, noise: float, orders: np.ndarray) -> np.ndarray:
    """Their Theorem 6, for a mechanism of RDP α/noise² whose likeliest outcome fails with q."""
    worst = orders / noise**2
    low = noise * math.sqrt(-log_q)
    high = low + 1
    if low <= 1 or -log_q <= low / noise**2:
        return worst
    if log_q > (low - 1) * low / noise**2 - low * math.log(high / (low - 1)):
        return worst
    log_usual = math.log1p(-math.exp(log_q))
    log_a = log_usual - math.log1p(-math.exp((log_q + low / noise**2) * (1 - 1 / low)))
    log_b = high / noise**2 - log_q / low
    moment = np.logaddexp(log_usual + (orders - 1) * log_a, log_q + (orders - 1) * log_b)
    return np.where(orders < high, np.minimum(worst, moment / (orders - 1)), worst)


def _lnmax_rdp(votes: np.ndarray, scale: float, orders: np.ndarray) -> np.ndarray:
    """Theorem 3 and Lemma 4 of Papernot et al. (2017)."""
    each, leads = 2 / scale, _gaps(votes) / scale
    worst = np.minimum(each, orders * each**2 / 2)
    log_q = float(special.logsumexp(np.log((2 + leads) / 4) - leads))
    if log_q >= -np.logaddexp(each, 0):
        return worst
    log_usual = math.log1p(-math.exp(log_q))
    log_a = log_usual - math.log1p(-math.exp(each + log_q))
    moment = np.logaddexp(log_usual + (orders - 1) * log_a, log_q + (orders - 1) * each)
    return np.minimum(worst, moment / (orders - 1))

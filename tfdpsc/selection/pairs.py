"""The search for the two thresholds of two classes: a clinic's rule-in and rule-out."""

import numpy as np

from tfdpsc.selection import claims, recalibration
from tfdpsc.selection.lead_counts import EDGES, STEPS, TOTAL, LeadCounts
from tfdpsc.selection.noisy_counts import rising
from tfdpsc.selection.settings import Target
from tfdpsc.selection.stakes import Stakes

_STEPS = np.arange(STEPS)


def best_pair(
    certified: claims.Certified, counts: LeadCounts, target: Target, stakes: Stakes
) -> tuple[list[int], float]:
    """Returns the steps of the best pair that is certified, and its coverage.

    With costs that is the cheapest, and with a target coverage the one with the fewest errors.
    Otherwise it answers most and, among those that answer everything, has the best mean recall.
    """
    by_cost = target.has_costs or target.coverage is not None
    even_odds = 0.0
    if target.has_stakes:  # A search for the least cost would find the noise, so it is smoothed.
        slope, intercept = recalibration.fit(counts) or (1.0, 0.0)
        counts = recalibration.expected_counts(counts, slope, intercept).weighted(stakes.weights)
    if target.class_shares:
        even_odds = (np.log(stakes.weights[0] / stakes.weights[1]) - intercept) / slope
    likeliest = np.searchsorted(EDGES, [even_odds, -even_odds])
    allowed = claims.allowed_steps(certified, np.full(2, STEPS) if by_cost else likeliest, STEPS)
    is_pair = np.outer(*allowed) & (_STEPS[:, None] + _STEPS < STEPS)
    for claim, passed in certified.items():
        if claim.pairs:
            has_low_risk = np.zeros_like(is_pair)
            has_low_risk[claim.pairs] = passed
            is_pair &= has_low_risk
    claims.require_any(is_pair.any())
    pairs = np.nonzero(is_pair)
    coverage, recall, error_cost = np.zeros((3, len(pairs[0])))
    size = max(counts.value(claims.everybody(counts)), 1)
    for k, steps in enumerate(pairs):
        answers, cases = claims.binary_answers(k, _STEPS), max(counts.totals[k, TOTAL], 1)
        coverage += rising(counts.value(answers.units))[steps] / size
        recall += rising(counts.value(answers.right))[steps] / cases
        error_cost += stakes.error_costs[1 - k] * counts.value(answers.wrong)[steps] / size
    gaps = STEPS - 1 - pairs[0] - pairs[1]
    coverage = np.where(gaps, np.minimum(coverage, 1 - 1e-9), 1.0)
    if target.has_costs:
        merit = -error_cost - stakes.reject_cost * (1 - coverage) - 1e-12 * gaps
    elif target.coverage is not None:
        merit = np.where(coverage >= target.coverage, -error_cost, -np.inf)
    else:
        merit = coverage - 1e-9 * gaps if gaps.all() else np.where(gaps, -1, recall)
    best = int(np.argmax(merit))
    return [pairs[0][best], pairs[1][best]], float(coverage[best])

"""Warnings about a model's use that read only the noisy release, and so may stop a push."""

import math

import numpy as np

from tfdpsc.components.artifacts.selection import CalibrationRelease
from tfdpsc.evaluation import usefulness
from tfdpsc.evaluation.outcomes import Share
from tfdpsc.selection.calibration import lead_counts
from tfdpsc.selection.calibration.lead_counts import EDGES, LeadCounts
from tfdpsc.selection.calibration.noisy_counts import rising
from tfdpsc.selection.decision import Decision

_WHERE = "By the noisy calibration counts"
# One lead inside each bin of the release.
_LEADS = np.concatenate([EDGES[:1] - 1, (EDGES[:-1] + EDGES[1:]) / 2, EDGES[-1:] + 1])


def warnings_of(
    release: CalibrationRelease, decision: Decision, classes: tuple[str, ...]
) -> list[str]:
    """Returns what the release shows. Only with two classes does it tell the classes apart."""
    coverage = Share(decision.estimated_coverage, release["nominal_rows"])
    found = usefulness.of_coverage(coverage, decision.target_coverage, _WHERE)
    if len(classes) == 2 and (leads := release.leads):
        return _of_two(lead_counts.merged(leads.layouts["true"]), decision, classes) + found
    answers = max(coverage.trials * decision.estimated_coverage, 1)
    stddev = math.hypot(decision.accuracy_stddev, 0.5 / math.sqrt(answers))
    return usefulness.of_accuracy(decision.estimated_accuracy, stddev, len(classes), _WHERE) + found


def _of_two(counts: LeadCounts, decision: Decision, classes: tuple[str, ...]) -> list[str]:
    """Runs the shipped rule on one made-up input for each bin, and weighs it by the bin's count."""
    from tfdpsc.selection import rules

    # By true class and the second class's log-odds. The first class's own lead is minus that.
    units = np.diff([rising(totals) for totals in counts.totals[:2]], prepend=0)
    units[0] = units[0, ::-1]
    if not units.any():
        return usefulness.of_accuracy(0.5, 0.0, 2, _WHERE)
    # The release does not join leads with scores, so the surest leads stand for the accepted ones.
    surer = np.abs(_LEADS) >= np.abs(_LEADS)[:, None]
    is_sure = surer @ units.sum(axis=0) <= decision.estimated_coverage * units.sum() + 1e-6
    decided = rules.rule_of(decision).apply(
        np.column_stack([np.zeros_like(_LEADS), _LEADS]), np.where(is_sure, 0.0, np.inf)
    )
    confusion = np.zeros((3, 3))
    for answer in (0, 1, -1):
        confusion[:2, answer] = units[:, decided["prediction"] == answer].sum(axis=1)
    # A count above an edge is the difference of two running totals.
    noise = float(counts.stddev([(1, 0, lead_counts.TOTAL), (-1, 0, len(EDGES) // 2)]))
    return [
        *usefulness.of_answers(usefulness.Counts(classes, confusion, _WHERE, noise)),
        *_of_probabilities(counts, units, decided["probabilities"][:, 1]),
    ]


def _of_probabilities(counts: LeadCounts, units: np.ndarray, stated: np.ndarray) -> list[str]:
    size, truth = units.sum(), np.array([[0.0], [1.0]])
    own, constant = (np.square(p - truth) for p in (stated, units[1].sum() / size))
    excess = own - constant
    # Each bin's weight in the sum, as weights on the running totals, whose noise is known.
    weights = -np.diff([excess[0, ::-1], excess[1]], append=0)
    variance = counts.noise**2 * np.sum(weights @ lead_counts.covariance() * weights)
    error = math.sqrt(variance + np.sum(units * excess**2)) / size
    brier, baseline = (float(np.sum(units * terms) / size) for terms in (own, constant))
    return usefulness.of_brier(brier, baseline, error, _WHERE)

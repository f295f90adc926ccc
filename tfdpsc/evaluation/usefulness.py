"""Warnings that a model is of little use. Each says what went badly, and what to try.

The checks read outcomes, which are a test split's or stand for the noisy calibration counts.
Each allows for chance, so that a small sample of a good model raises no alarm.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from tfdpsc.evaluation.performance import Outcomes, Share
from tfdpsc.selection.noisy_counts import LEADS, STEPS, rising
from tfdpsc.selection.rate_tests import above
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, rule_of

_CLEARLY = 2.0  # Standard deviations.
_LEAST_GAIN = 0.05  # Of the way from a constant answer to a perfect model.
_ALMOST_NEVER = 0.02  # Answers that name a class, for each input of that class.
_COVERAGE_TOLERANCE = 0.1
_LEAST_COVERAGE = 0.05
_MOST_NAMED = 5
_RARE_CURE = "For a rare outcome, use --target_class_risk"


def of_outcomes(outcomes: Outcomes, target_coverage: float | None, where: str) -> list[str]:
    """Returns all the warnings that labelled rows give. Each person counts once."""
    if not len(outcomes):
        return []
    outcomes = outcomes.by_person()
    _, error = outcomes.mean(np.subtract(*outcomes.brier_terms()))
    faults = [
        *of_answers(outcomes),
        *_of_coverage(outcomes.share(outcomes.accepted), target_coverage),
        *_of_probabilities(outcomes, error),
    ]
    return [f"{where}, {fault}" for fault in faults]


def of_release(release: Release, decision: Decision) -> list[str]:
    """Returns what the release shows. Only with two classes does it tell the classes apart."""
    coverage = Share(decision.estimated_coverage, release.nominal_rows)
    faults = list(_of_coverage(coverage, decision.target_coverage))
    if len(release.classes) == 2:
        bins = _one_row_for_each_bin(release, decision)
        counts, excess = release.pooled["true"], np.subtract(*bins.brier_terms())
        variance = np.trace(counts.covariance(excess.reshape(2, -1))) + bins.weights @ excess**2
        faults += of_answers(bins, float(counts.stddev(above(0, STEPS // 2))))
        faults += _of_probabilities(bins, math.sqrt(variance) / bins.weights.sum())
    return [f"By the noisy calibration counts, {fault}" for fault in faults]


def _one_row_for_each_bin(release: Release, decision: Decision) -> Outcomes:
    """Runs the shipped rule on made-up inputs of two classes, which weigh as their bins do."""
    weights = np.diff([rising(row) for row in release.pooled["true"].totals[:2]], prepend=0).ravel()
    labels, log_odds = np.repeat([0, 1], len(LEADS)), np.concatenate([-LEADS, LEADS])
    # The release does not join leads with scores, so the surest leads stand for the accepted ones.
    surer = np.abs(log_odds) >= np.abs(log_odds)[:, None]
    is_sure = surer @ weights <= decision.estimated_coverage * weights.sum() + 1e-6
    decided = rule_of(decision).apply(np.outer(log_odds, [0, 1]), np.where(is_sure, 0.0, np.inf))
    bins = Outcomes.of(release.classes, labels, decided["probabilities"], decided["prediction"])
    return dataclasses.replace(bins, weights=weights + 1e-9)  # The noise may leave no unit at all.


def of_answers(outcomes: Outcomes, noise: float = 0.0) -> Iterator[str]:
    """Warns of answers that are no better than a constant, and of classes that none names.

    `noise` is the standard deviation of the noise on each count.
    """
    confusion, classes = outcomes.confusion(), outcomes.classes
    answered = confusion[:, :-1]
    if not (total := answered.sum()):
        return  # `_of_coverage` says so.
    cases, right = answered.sum(axis=1)[:-1], np.diag(answered)
    if not _has_skill(cases, right, total, noise):
        yield (
            f"the model is not clearly better than always naming the largest class: "
            f"{right.sum() / total:.1%} of its answers are right, and {classes[cases.argmax()]!r} "
            f"is right for {cases.max() / total:.1%} of the same inputs. Check the label and the "
            f"inputs, or train with more records or a larger --epsilon. {_RARE_CURE}."
        )
    sizes, answers = confusion.sum(axis=1)[:-1], answered.sum(axis=0)
    # A class with so few rows could go unanswered by chance, in one run of twenty.
    is_telling = sizes * total / confusion.sum() >= math.log(20 * len(sizes))
    if len(silent := np.flatnonzero(is_telling & (answers <= _ALMOST_NEVER * sizes + noise))):
        names = ", ".join(repr(classes[index]) for index in silent[:_MOST_NAMED])
        yield (
            f"the model almost never answers {names}{' and more' * (len(silent) > _MOST_NAMED)}: "
            f"{answers[silent].sum():,.0f} answers for {sizes[silent].sum():,.0f} true cases. "
            f"{_RARE_CURE}; or loosen the target."
        )


def _has_skill(cases: np.ndarray, right: np.ndarray, total: float, noise: float) -> bool:
    """A rule for a rare outcome gives up accuracy on purpose, so balanced accuracy counts too."""
    largest = cases.argmax()
    lost, won = cases[largest] - right[largest], right.sum() - right[largest]
    stddev = math.sqrt(won + lost + 2 * noise**2)
    if won - lost - _CLEARLY * stddev > _LEAST_GAIN * (total - cases[largest]):
        return True
    right, cases = right[cases > 0], cases[cases > 0]
    if len(cases) < 2:
        return False
    smoothed, chance = (right + 1) / (cases + 2), 1 / len(cases)
    variances = smoothed * (1 - smoothed) / cases + (noise / cases) ** 2
    balanced = np.mean(right / cases) - _CLEARLY * math.sqrt(variances.sum()) * chance
    return bool(balanced > chance + _LEAST_GAIN * (1 - chance))


def _of_coverage(coverage: Share, target: float | None) -> Iterator[str]:
    """Warns of a coverage far from its target or, without a target, of next to none."""
    (low, high), share = coverage.interval(), coverage.value or 0.0
    opening = f"the model answers {share:.1%} of inputs"
    if target is None:
        if share < _LEAST_COVERAGE:
            yield f"{opening}. Loosen the target, or calibrate on more records."
    elif not share or max(low - target, target - high) > min(_COVERAGE_TOLERANCE, target / 2):
        yield (
            f"{opening}, far from the target coverage of {target:.0%}. Calibrate on more records, "
            "drawn like those that the model will meet."
        )


def _of_probabilities(outcomes: Outcomes, error: float) -> Iterator[str]:
    """Warns of a Brier score above a constant's. `error` is that of their difference."""
    brier, constant = np.average(outcomes.brier_terms(), axis=1, weights=outcomes.weights)
    has_two_labels = len(np.unique(outcomes.labels)) > 1  # Otherwise a constant is perfect.
    if has_two_labels and brier - constant > _CLEARLY * error + 1e-12:
        yield (
            f"the probabilities are worse than a constant: their Brier score is {brier:.4f}, and "
            f"each class's share alone scores {constant:.4f}. Do not read them as risks. Class "
            "weights and a small clip norm both skew them."
        )

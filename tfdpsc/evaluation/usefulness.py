"""Warnings that a model is of little use. Each says what went badly, and what to try.

The checks read counts, which may be exact ones from a test split or noisy ones from calibration.
Each allows for chance, so that a small sample of a good model raises no alarm.
"""

import dataclasses
import math

import numpy as np

from tfdpsc.evaluation import performance
from tfdpsc.evaluation.performance import Outcomes, Share
from tfdpsc.selection import noisy_counts
from tfdpsc.selection.noisy_counts import EDGES, LeadCounts, rising
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, rule_of

_CLEARLY = 2.0  # Standard deviations.
_LEAST_GAIN = 0.05  # Of the way from a constant answer to a perfect model.
_ALMOST_NEVER = 0.02  # Answers that name a class, for each input of that class.
_COVERAGE_TOLERANCE = 0.1
_LEAST_COVERAGE = 0.05
_MOST_NAMED = 5
_RARE_CURE = "For a rare outcome, use --target_class_risk"
_TRAINING_CURE = "check the label and the inputs, or train with more records or a larger --epsilon"


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """Units by true class and answer.

    Attributes:
        confusion: As `Outcomes.confusion` gives it.
        where: Their source, as the opening of a sentence.
        noise: The standard deviation of the noise on each count.
    """

    classes: tuple[str, ...]
    confusion: np.ndarray
    where: str
    noise: float = 0.0


def of_outcomes(outcomes: Outcomes, target_coverage: float | None, where: str) -> list[str]:
    """Returns all the warnings that labelled rows give. Each person counts once."""
    if not len(outcomes):
        return []
    outcomes = outcomes.by_person()
    return [
        *of_answers(Counts(outcomes.classes, outcomes.confusion(), where)),
        *of_coverage(outcomes.share(outcomes.accepted), target_coverage, where),
        *_of_probabilities(outcomes, where),
    ]


def of_answers(counts: Counts) -> list[str]:
    """Warns of answers that are no better than a constant, and of classes that none names."""
    if not counts.confusion[:, :-1].any():
        return []  # `of_coverage` says so.
    return [*_of_skill(counts), *_of_classes(counts)]


def of_coverage(coverage: Share, target: float | None, where: str) -> list[str]:
    """Warns of a coverage far from its target or, without a target, of next to none."""
    low, high = coverage.interval()
    opening = f"{where}, the model answers {coverage.value or 0:.1%} of inputs"
    if target is None:
        is_idle = (coverage.value or 0.0) < _LEAST_COVERAGE
        return [f"{opening}. Loosen the target, or calibrate on more records."] * is_idle
    is_far = max(low - target, target - high) > min(_COVERAGE_TOLERANCE, target / 2)
    if not is_far and coverage.value:
        return []
    return [
        f"{opening}, far from the target coverage of {target:.0%}. Calibrate on more records, "
        "drawn like those that the model will meet."
    ]


def of_accuracy(accuracy: float, stddev: float, classes: int, where: str) -> list[str]:
    """Warns from an accuracy alone. The largest class has at least an even share."""
    if accuracy - _CLEARLY * stddev > 1 / classes + _LEAST_GAIN * (1 - 1 / classes):
        return []
    return [
        f"{where}, the model is not clearly better than always naming the largest class: about "
        f"{accuracy:.0%} of its answers are right, among {classes} classes. "
        f"{_TRAINING_CURE.capitalize()}."
    ]


def of_brier(brier: float, constant: float, error: float, where: str) -> list[str]:
    """Warns of a Brier score above a constant's. `error` is that of their difference."""
    if brier - constant <= _CLEARLY * error + 1e-12:
        return []
    return [
        f"{where}, the probabilities are worse than a constant: their Brier score is {brier:.4f}, "
        f"and each class's share alone scores {constant:.4f}. Do not read them as risks. Class "
        "weights and a small clip norm both skew them."
    ]


def _of_skill(counts: Counts) -> list[str]:
    """A rule for a rare outcome gives up accuracy on purpose, so balanced accuracy counts too."""
    answered = counts.confusion[:, :-1]
    sizes, right = answered.sum(axis=1)[:-1], np.diag(answered)
    largest, total = int(sizes.argmax()), answered.sum()

    lost, won = sizes[largest] - right[largest], right.sum() - right[largest]
    stddev = math.sqrt(won + lost + 2 * counts.noise**2)
    if won - lost - _CLEARLY * stddev > _LEAST_GAIN * (total - sizes[largest]):
        return []
    right, cases = right[sizes > 0], sizes[sizes > 0]
    if len(cases) > 1:
        smoothed, chance = (right + 1) / (cases + 2), 1 / len(cases)
        variances = smoothed * (1 - smoothed) / cases + (counts.noise / cases) ** 2
        balanced = np.mean(right / cases) - _CLEARLY * math.sqrt(variances.sum()) * chance
        if balanced > chance + _LEAST_GAIN * (1 - chance):
            return []
    is_lopsided = sizes[largest] > 0.7 * total
    cure = f"{_RARE_CURE}. Otherwise {_TRAINING_CURE}" if is_lopsided else _TRAINING_CURE
    return [
        f"{counts.where}, the model is not clearly better than always naming the largest class: "
        f"{right.sum() / total:.1%} of its answers are right, and {counts.classes[largest]!r} is "
        f"right for {sizes[largest] / total:.1%} of the same inputs. {cure[0].upper()}{cure[1:]}."
    ]


def _of_classes(counts: Counts) -> list[str]:
    confusion = counts.confusion
    sizes, answers = confusion.sum(axis=1)[:-1], confusion.sum(axis=0)[:-1]
    # A class with so few rows could go unanswered by chance, in one run of twenty.
    is_telling = sizes * answers.sum() / confusion.sum() >= math.log(20 * len(sizes))
    silent = np.flatnonzero(is_telling & (answers <= _ALMOST_NEVER * sizes + counts.noise))
    if not len(silent):
        return []
    names = ", ".join(repr(counts.classes[index]) for index in silent[:_MOST_NAMED])
    if len(silent) > _MOST_NAMED:
        names += f" or {len(silent) - _MOST_NAMED} more classes"
    named, about = answers[silent].sum(), "about " if counts.noise else ""
    never = "almost never" if named or counts.noise else "never"
    return [
        f"{counts.where}, the model {never} answers {names}: {about}{named:,.0f} answers for "
        f"{about}{sizes[silent].sum():,.0f} true cases. {_RARE_CURE}; or loosen the target."
    ]


def _of_probabilities(outcomes: Outcomes, where: str) -> list[str]:
    model = performance.brier_terms(outcomes, outcomes.probabilities)
    constant = performance.brier_terms(outcomes, performance.prevalence(outcomes))
    if len(np.unique(outcomes.labels)) < 2:
        return []  # A constant is perfect.
    _, error = outcomes.mean(model - constant)
    return of_brier(outcomes.mean(model)[0], outcomes.mean(constant)[0], error, where)


_BY_RELEASE = "By the noisy calibration counts"
# One lead inside each bin of the release.
_LEADS = np.concatenate([EDGES[:1] - 1, (EDGES[:-1] + EDGES[1:]) / 2, EDGES[-1:] + 1])


def of_release(release: Release, decision: Decision, classes: tuple[str, ...]) -> list[str]:
    """Returns what the release shows. Only with two classes does it tell the classes apart."""
    coverage = Share(decision.estimated_coverage, release.nominal_rows)
    of_share = of_coverage(coverage, decision.target_coverage, _BY_RELEASE)
    if len(classes) == 2 and (leads := release.leads):
        return _of_two(noisy_counts.merged(leads.layouts["true"]), decision, classes) + of_share
    answers = max(coverage.trials * decision.estimated_coverage, 1)
    stddev = math.hypot(decision.accuracy_stddev, 0.5 / math.sqrt(answers))
    return of_accuracy(decision.estimated_accuracy, stddev, len(classes), _BY_RELEASE) + of_share


def _of_two(counts: LeadCounts, decision: Decision, classes: tuple[str, ...]) -> list[str]:
    """Runs the shipped rule on one made-up input for each bin, and weighs it by the bin's count."""
    # By true class and the second class's log-odds. The first class's own lead is minus that.
    units = np.diff([rising(totals) for totals in counts.totals[:2]], prepend=0)
    units[0] = units[0, ::-1]
    if not units.any():
        return of_accuracy(0.5, 0.0, 2, _BY_RELEASE)
    # The release does not join leads with scores, so the surest leads stand for the accepted ones.
    surer = np.abs(_LEADS) >= np.abs(_LEADS)[:, None]
    is_sure = surer @ units.sum(axis=0) <= decision.estimated_coverage * units.sum() + 1e-6
    decided = rule_of(decision).apply(
        np.column_stack([np.zeros_like(_LEADS), _LEADS]), np.where(is_sure, 0.0, np.inf)
    )
    confusion = np.zeros((3, 3))
    for answer in (0, 1, -1):
        confusion[:2, answer] = units[:, decided["prediction"] == answer].sum(axis=1)
    # A count above an edge is the difference of two running totals.
    noise = float(counts.stddev([(1, 0, noisy_counts.TOTAL), (-1, 0, len(EDGES) // 2)]))
    return [
        *of_answers(Counts(classes, confusion, _BY_RELEASE, noise)),
        *_of_noisy_probabilities(counts, units, decided["probabilities"][:, 1]),
    ]


def _of_noisy_probabilities(counts: LeadCounts, units: np.ndarray, stated: np.ndarray) -> list[str]:
    size, truth = units.sum(), np.array([[0.0], [1.0]])
    model, constant = (np.square(p - truth) for p in (stated, units[1].sum() / size))
    excess = model - constant
    # Each bin's weight in the sum, as weights on the running totals, whose noise is known.
    weights = -np.diff([excess[0, ::-1], excess[1]], append=0)
    variance = counts.noise**2 * np.sum(weights @ noisy_counts.covariance() * weights)
    error = math.sqrt(variance + np.sum(units * excess**2)) / size
    brier, baseline = (float(np.sum(units * terms) / size) for terms in (model, constant))
    return of_brier(brier, baseline, error, _BY_RELEASE)

"""The measurement of a model's decisions, and the warnings that it is of little use.

The Evaluator, `evaluate` and `assess` all measure here. The warnings read a test split's outcomes,
or ones that stand for the noisy calibration counts. Each allows for chance, so that a small sample
of a good model raises no alarm.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells, splits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation import performance
from tfdpsc.evaluation.performance import Figures, Outcomes, Share
from tfdpsc.evaluation.tables import finding_of
from tfdpsc.privacy.report_text import FLOORS, sentence
from tfdpsc.selection.noisy_counts import LEADS, STEPS, rising
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.rate_tests import above
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, rule_of

# The chance, in one measurement, of contradicting true certificates. Drift gets as much again.
FALSE_ALARM = 0.005
Masks = dict[str, np.ndarray]  # Marks each subgroup's rows, by its name.
MISSING, OTHER = "(missing)", "(other)"
_MOST_VALUES = 30
_MOST_UNCUT = 12  # A column with so few different numbers or dates is not cut into ranges.
_MOST_RANGES = 8
_MOSTLY = 0.9
_CROWDED = 0.6
_CLEARLY = 2.0  # Standard deviations.
_LEAST_GAIN = 0.05  # Of the way from a constant answer to a perfect model.
_ALMOST_NEVER = 0.02  # Answers that name a class, for each input of that class.
_COVERAGE_TOLERANCE = 0.1
_LEAST_COVERAGE = 0.05
_MOST_NAMED = 5
_RARE_CURE = "For a rare outcome, use --target_class_risk"
_NO_SKILL = (
    "the model is not clearly better than always naming the largest class: {:.1%} of its answers "
    "are right, {}. Check the label and the inputs, or train with more records or a larger "
    f"--epsilon. {_RARE_CURE}."
)


def outcomes_of(
    records: Records,
    schema: Schema,
    probabilities: np.ndarray,
    prediction: np.ndarray,
    candidates: np.ndarray | None = None,
    decision: Decision | None = None,
) -> Outcomes:
    """Joins a model's outputs with the records' labels and people, where they have those.

    The `decision` says how its promises weigh the rows.
    """
    labels = np.full(len(records), -1)
    if records.labels is not None:
        labels = schema.label_indices(records.labels)
    more: dict[str, Any] = {"candidates": candidates}
    if decision:
        shares = decision.class_shares and [decision.class_shares[k] for k in schema.classes]
        more |= {"rows_per_person": decision.rows_per_person or 1, "class_shares": shares}
    people = splits.unit_index(records)
    return Outcomes.of(schema.classes, labels, probabilities, prediction, people, **more)


def measure(
    outcomes: Outcomes,
    records: Records,
    schema: Schema,
    decision: Decision | None,
    unit: str,
    report_by: Sequence[str],
    where: str,
) -> dict[str, Any]:
    """Returns `test`, `per_class`, `subgroups` and `warnings`, as summary.json has them.

    Args:
        outcomes: The decisions on `records`.
        records: Those with a label are measured. If none has one, only the coverage is. If they do
            not name the people that `unit` needs, no certificate is.
        schema: The model's.
        decision: What was promised. None for a model that is not calibrated.
        unit: The privacy report's.
        report_by: The columns that mark subgroups.
        where: Names the records, at the opening of a warning.
    """
    if not (has_label := records.has_label).any() and len(records):
        return _without_labels(outcomes, divided(records, schema, report_by))
    if not has_label.all():
        outcomes, records = outcomes.take(has_label), records.take(has_label)
    checks, untested = [], []
    promises = decision.certificates if decision else []
    rows = np.full(len(records), unit == "record" or records.groups is not None)
    names = np.full(len(records), "")  # Of each row's certified subgroup.
    if decision and decision.subgroups and rows.any():
        try:
            division = Subgroups(**decision.subgroups)
            names = np.array(division.names)[division.indices(records, schema)]
        except InputError as error:
            untested = [f"{where}, no certificate could be tested. {error}"]
    for promise in promises:
        inside = rows & (names == promise["subgroup"]["value"]) if promise["subgroup"] else rows
        words = {
            "confidence": decision and decision.confidence,
            "sentence": sentence(promise, unit),
        }
        measured = check_certificate(promise, outcomes, inside, FALSE_ALARM / len(promises))
        checks.append(promise | words | measured)
    warnings = contradictions(checks, unit, where)
    test = {**performance.overall(outcomes), "certificates": checks, "costs": None}
    if decision and decision.costs and len(outcomes):  # Such a rule may rightly give up accuracy.
        test["costs"] = costs = performance.costs(outcomes, **decision.costs)
        if costs["rule"] >= (plain := min(costs["refer_all"], costs["one_answer"])):
            warnings.append(
                f"{where}, the model saves nothing: an input costs {costs['rule']:.4g}, and "
                f"{plain:.4g} with no model at all. Check the costs and any certified targets, or "
                "train a better model."
            )
    else:
        coverage = decision.target_coverage if decision else None
        warnings += warnings_of(outcomes, coverage, where)
    warnings += untested
    figures = functools.partial(performance.of_rows, outcomes, case=outcomes.positive_class)
    subgroups = by_subgroup(figures, divided(records, schema, report_by))
    per_class = performance.per_class(outcomes)
    return {"test": test, "per_class": per_class, "subgroups": subgroups, "warnings": warnings}


def _without_labels(outcomes: Outcomes, columns: Mapping[str, Masks]) -> dict[str, Any]:
    def figures(rows: np.ndarray) -> dict[str, Any]:
        coverage = outcomes.share(outcomes.accepted, rows)
        return {"count": int(rows.sum())} | performance.with_intervals(coverage=coverage)

    everybody = np.ones(len(outcomes), bool)
    test = dict.fromkeys(performance.overall(outcomes.take(~everybody)))
    test |= {**figures(everybody), "certificates": [], "costs": None}
    subgroups = by_subgroup(figures, columns)
    return {"test": test, "per_class": {}, "subgroups": subgroups, "warnings": []}


def by_subgroup(figures: Callable[[np.ndarray], Any], columns: Mapping[str, Masks]) -> Figures:
    """Returns the figures of each subgroup's rows, by column and by name."""
    return {
        column: {name: figures(rows) for name, rows in masks.items() if rows.any()}
        for column, masks in columns.items()
    }


def contradictions(checks: Sequence[Mapping[str, Any]], unit: str, where: str) -> list[str]:
    """Returns a warning for each certificate that its measurement contradicts."""
    return [
        f"{where}, a certificate is contradicted. It says: {check['sentence']} Measured: "
        f"{finding_of(check, unit)}. Calibrate again, on records like these."
        for check in checks
        if check["contradicted"]
    ]


def divided(records: Records, schema: Schema, report_by: Sequence[str]) -> dict[str, Masks]:
    """Returns, by column and by subgroup, a mask of the records.

    Raises:
        InputError: The records lack one of the columns.
    """
    categories = {column.name for column in schema.columns if column.type == "category"}
    return {name: divide(records.column(name), name in categories) for name in report_by}


def check_certificate(
    promise: Mapping[str, Any], outcomes: Outcomes, rows: np.ndarray, false_alarm: float
) -> dict[str, Any]:
    """Returns a certificate's `measured` figure, 95% `interval` and `contradicted` on these rows.

    A promise by row is measured on all rows, and one by person counts each once. It is tested as it
    is worded, so a true one is contradicted with a chance of at most `false_alarm`.
    """
    accepted, right, labels = outcomes.accepted, outcomes.is_right, outcomes.labels
    kind, index = promise["kind"], promise.get("class") and outcomes.classes.index(promise["class"])
    if kind == "risk":
        events, rows = ~right, rows & accepted
    elif kind == "set_coverage":
        assert outcomes.candidates is not None
        events = outcomes.candidates[np.arange(len(labels)), labels] & (labels >= 0)
    elif kind == "class_risk":
        events, rows = accepted & ~right, rows & (labels == index)
        outcomes = dataclasses.replace(outcomes, class_shares=None)  # It holds at any shares.
    else:
        events, rows = right, rows & accepted & (outcomes.answers == index)
    share = outcomes.by_person().share(events, rows)
    low, high = share.interval(2 * false_alarm)  # Only one end is tested.
    is_false = high < promise["bound"] if kind in FLOORS else low > promise["bound"]
    if "rows_per_person" in promise:
        share = outcomes.in_use().share(events, rows)
    return {"measured": share.value, "interval": list(share.interval()), "contradicted": is_false}


def divide(texts: np.ndarray, is_category: bool = False) -> Masks:
    """Returns a mask of rows for each subgroup, by name. Every row is in exactly one.

    Args:
        texts: Each row's cell.
        is_category: Whether numbers are codes, which are never cut into ranges.
    """
    column = CellArray.of(texts)
    keys = column.keys()
    present = keys != ""
    masks = None
    if not is_category and len(set(keys[present])) > _MOST_UNCUT:
        for values, cut in ((column.numbers(), _ranges), (column.days(), _periods)):
            if np.isfinite(values).sum() >= _MOSTLY * present.sum():
                masks = cut(np.where(np.isfinite(values), values, np.nan))
                break
    masks = masks or _values(np.asarray(column), keys)
    other = present & ~np.any([np.zeros_like(present), *masks.values()], axis=0)
    masks[OTHER] = other | masks.get(OTHER, False)
    masks[MISSING] = ~present | masks.get(MISSING, False)
    return {name: rows for name, rows in masks.items() if rows.any()}


def _values(texts: np.ndarray, keys: np.ndarray) -> Masks:
    """Keeps the commonest values, each under the first spelling that it has."""
    distinct, first, counts = np.unique(keys, return_index=True, return_counts=True)
    kept = [i for i in np.argsort(-counts, kind="stable") if distinct[i]][:_MOST_VALUES]
    kept.sort(key=lambda i: (np.nan_to_num(cells.number_of(distinct[i]), nan=np.inf), distinct[i]))
    return {str(texts[first[i]]): keys == distinct[i] for i in kept}


def _ranges(values: np.ndarray) -> Masks:
    known = values[~np.isnan(values)]
    cuts = _round_cuts(known)
    if not cuts or np.bincount(np.searchsorted(cuts, known, "right")).max() > _CROWDED * len(known):
        cuts = _quantile_cuts(known)
    is_whole = not (known % 1).any()
    cuts = sorted({float(np.ceil(cut)) for cut in cuts}) if is_whole else cuts
    masks = {f"under {cuts[0]:.12g}": values < cuts[0]}
    for low, high in itertools.pairwise(cuts):
        end = f"{high - 1:.12g}" if is_whole else f"under {high:.12g}"
        name = end if end == f"{low:.12g}" else f"{low:.12g} to {end}"
        masks[name] = (low <= values) & (values < high)
    return {**masks, f"{cuts[-1]:.12g} and over": values >= cuts[-1]}


def _round_cuts(known: np.ndarray) -> list[float]:
    """Cuts at even, round steps, such as decades of age. They keep the thin ends apart."""
    low, high = np.quantile(known, [0.01, 0.99])
    if low == high:
        return []
    least = (high - low) / _MOST_RANGES
    step = next(s for s in 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10]) if s >= least)
    multiples = np.arange(np.floor(low / step) + 1, np.floor(high / step) + 1)
    return sorted({float(f"{m * step:.12g}") for m in multiples})


def _quantile_cuts(known: np.ndarray) -> list[float]:
    """Cuts a skewed column near its quintiles, apart from the commonest value if that crowds it."""
    distinct, counts = np.unique(known, return_counts=True)
    is_crowded = counts.max() > len(known) / 5 and len(distinct) > 1
    rest = known[known != distinct[counts.argmax()]] if is_crowded else known
    cuts = {float(f"{cut:.2g}") for cut in np.quantile(rest, [0.2, 0.4, 0.6, 0.8])}
    return sorted(cuts | set(distinct[counts.argmax() :][:2].tolist() if is_crowded else ()))


def _periods(days: np.ndarray) -> Masks:
    """Divides by month or, where the months are many, by ranges of years."""
    is_known = ~np.isnan(days)
    dates = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]")
    for unit in ("M", "Y"):
        periods = dates.astype(f"datetime64[{unit}]")
        if len(distinct := np.unique(periods[is_known])) <= _MOST_UNCUT:
            return {str(period): is_known & (periods == period) for period in distinct}
    return _ranges(np.where(is_known, periods.astype(np.int64) + 1970, np.nan))


def warnings_of(outcomes: Outcomes, target_coverage: float | None, where: str) -> list[str]:
    """Returns all the warnings that labelled rows give. Each person counts once."""
    if not len(outcomes):
        return []
    outcomes = outcomes.by_person()
    _, error = outcomes.mean(np.subtract(*outcomes.brier_terms()))
    faults = [
        *faults_of_answers(outcomes),
        *_of_coverage(outcomes.share(outcomes.accepted), target_coverage),
        *_of_probabilities(outcomes, error),
    ]
    return [f"{where}, {fault}" for fault in faults]


def noisy_warnings(release: Release, decision: Decision, num_classes: int) -> list[str]:
    """Returns what the release shows. Only with two classes does it tell the classes apart."""
    coverage = Share(decision.estimated_coverage, release.nominal_rows)
    faults = list(_of_coverage(coverage, decision.target_coverage))
    if len(release.classes) == 2:
        bins = _one_row_for_each_bin(release, decision)
        counts, excess = release.pooled["true"], np.subtract(*bins.brier_terms())
        variance = np.trace(counts.covariance(excess.reshape(2, -1))) + bins.weights @ excess**2
        faults += faults_of_answers(bins, float(counts.stddev(above(0, STEPS // 2))))
        faults += _of_probabilities(bins, math.sqrt(variance) / bins.weights.sum())
    else:  # The largest class has at least an even share.
        answers, accuracy = (
            coverage.trials * decision.estimated_coverage,
            decision.estimated_accuracy,
        )
        stddev = math.hypot(decision.accuracy_stddev, 0.5 / math.sqrt(max(answers, 1)))
        if not _beats(accuracy, stddev, 1 / num_classes):
            faults.append(_NO_SKILL.format(accuracy, f"among {num_classes} classes"))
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


def faults_of_answers(outcomes: Outcomes, noise: float = 0.0) -> Iterator[str]:
    """Warns of answers that are no better than a constant, and of classes that none names.

    `noise` is the standard deviation of the noise on each count.
    """
    confusion, classes = outcomes.confusion(), outcomes.classes
    answered = confusion[:, :-1]
    if not (total := answered.sum()):
        return  # `_of_coverage` says so.
    cases, right = answered.sum(axis=1)[:-1], np.diag(answered)
    if not _has_skill(cases, right, total, noise):
        largest = f"and {classes[cases.argmax()]!r} is right for {cases.max() / total:.1%} of those"
        yield _NO_SKILL.format(right.sum() / total, largest)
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
    return _beats(np.mean(right / cases), math.sqrt(variances.sum()) * chance, chance)


def _beats(accuracy: float, stddev: float, chance: float) -> bool:
    return bool(accuracy - _CLEARLY * stddev > chance + _LEAST_GAIN * (1 - chance))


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

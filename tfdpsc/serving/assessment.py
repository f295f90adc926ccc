"""Measures a pushed version on new data: its certificates, drift, and inputs of no class.

It opens no ledger, takes no lock and writes nothing.
"""

import dataclasses
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells, spelling
from tfdpsc.data.cells import CellArray
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation import measurement, performance
from tfdpsc.evaluation.performance import Outcomes, Share
from tfdpsc.privacy.events import COHORT_STRIDE, Spend
from tfdpsc.selection.rules import Decision, rule_of
from tfdpsc.selection.settings import FREE_METHODS
from tfdpsc.serving.predictions import PushedVersion

_WHERE = "On this data"
_ASSUMED_HELD_OUT_UNITS = 100  # A report does not give the size of a held-out calibration set.
# A share must have moved by more than this, or enough rows would make an alarm of any trifle.
TOLERANCE = 0.02
_CLEAR_GAIN = 0.05  # In the share of unknown labels that is rejected.
FIGURES = {
    "accuracy": "Right, if all were answered",
    "coverage": "Answered",
    "error": "Wrong answers",
}
# What is watched: ("rejected", None), or ("missing" or "unknown", a column's name).
Shares = Mapping[tuple[str, str | None], Share]


@dataclasses.dataclass(frozen=True)
class Assessment:
    """The measurement of a pushed version on new data.

    Attributes:
        figures: `test`, `per_class`, `subgroups` and `warnings`, as in summary.json.
        alarms: The warnings that are of a contradicted certificate or of drift.
        notes: What was checked, and what could not be.
    """

    version: int
    unit: str
    figures: dict[str, Any]
    alarms: list[str]
    notes: list[str]


def assess(
    model: PushedVersion, data: Source, report_by: Sequence[str], calibration: Records | None
) -> Assessment:
    """Tests a version's certificates on the labelled rows of `data`, and all rows for drift.

    Rows whose labels the model does not know should be rejected. An answer to one counts as wrong,
    and its rejection is no drift. `test["unknown_labels"]` holds their figures, or None.

    Args:
        calibration: The split that this version was calibrated on, if it is at hand.
    """
    unit, schema = model.report["unit"], model.schema
    decision = Decision.from_json(model.report["selection"])
    records, score, outcomes = _answered(model, data)
    if has_unknown := (records.has_label & (outcomes.labels < 0)).any():
        decision = dataclasses.replace(decision, target_coverage=None)  # They should be rejected.
    figures = measurement.measure(outcomes, records, schema, decision, unit, report_by, _WHERE)
    test, warnings = figures["test"], figures["warnings"]
    notes = [f"{len(records):,} rows, of which {records.has_label.sum():,} have a label."]

    test["unknown_labels"] = None
    if has_unknown:
        labelled, others = outcomes.take(records.has_label), {}
        # The rest serve a mean of several passes, or have a rule that no method's score replaces.
        if decision.method in {*FREE_METHODS} - {"mcdo"} and rule_of(decision).READS_SCORE:
            others = scores_from(labelled.probabilities)
            others.pop(decision.method, None)
        test["unknown_labels"] = unknown_figures(labelled, score[records.has_label], others)
        warnings += _unknown_warnings(test["unknown_labels"])
        label = np.asarray(records.labels)[records.has_label & (outcomes.labels < 0)][0]
        notes.append(
            f"The model does not know some of the labels, such as {str(label)!r}. An answer to "
            "such a row counts as wrong, and its rejection is no drift."
        )

    if calibration:
        expected = watched_shares(_answered(model, calibration)[2], calibration, schema)
    else:
        expected = _reported_rejections(model.report, decision)
        tested = "only the rejections were tested" if expected else "drift was not tested"
        notes.append(f"This version's calibration split is not at hand, so {tested}.")
    unweighted = dataclasses.replace(outcomes, class_shares=None)
    shares = watched_shares(unweighted, records, schema)
    test["drift"] = drift_checks(shares, expected, measurement.FALSE_ALARM)
    drifted = [_drift_warning(check) for check in test["drift"] if check["drifted"]]
    warnings[:0] = drifted

    if unit == "person" and records.groups is None:
        warnings.append(
            "The model was calibrated by person, and this data names no people. So no certificate "
            "was tested, and drift counts each row as a person. Give --group_column."
        )
    elif unit == "person":
        cap = decision.rows_per_person
        counted = f"at most {cap} rows of a person" if cap else "each person once"
        notes.append(f"The shares above count {counted}.")
    chance = 2 * measurement.FALSE_ALARM
    notes.append(f"If nothing has changed, about {chance:.0%} of runs at most give a false alarm.")
    alarms = drifted + measurement.contradictions(test["certificates"], unit, _WHERE)
    return Assessment(int(model.folder.name), unit, figures, alarms, notes)


def compare(
    model: PushedVersion, other: PushedVersion, data: Source, report_by: Sequence[str]
) -> dict[str, Any]:
    """Returns the differences, `model` less `other`: `overall`, `per_class` and by `subgroups`.

    Each holds its `count`, the share of decisions that `changed`, and each of `FIGURES` as a
    difference and its 95% interval. Each version reads `data` in its own way, and their classes are
    matched by name.
    """
    (records, _, new), (_, _, old) = _answered(model, data), _answered(other, data)
    decisions = [np.where(o.accepted, np.array(o.classes)[o.answers], "") for o in (new, old)]
    events = [(one.is_right, one.accepted, one.accepted & ~one.is_right) for one in (new, old)]
    changes, has_label = np.array(events[0], float) - events[1], records.has_label

    def differences(rows: np.ndarray) -> dict[str, Any]:
        figures = {"count": int(rows.sum()), "changed": np.not_equal(*decisions)[rows].mean()}
        for name, change in zip(FIGURES, changes, strict=True):
            counted = rows if name == "coverage" else rows & has_label
            figures[name] = None
            if counted.any():
                mean, error = new.take(counted).mean(change[counted])
                # As if one more pair had gone each way, so that few changes give no certainty.
                reach = 1.96 * np.hypot(error, 2**0.5 / counted.sum())
                figures[name] = np.clip([mean, mean - reach, mean + reach], -1, 1).tolist()
        return figures

    classes = {name: new.labels == index for index, name in enumerate(new.classes)}
    columns = measurement.divided(records, model.schema, report_by)
    return {
        "against": int(other.folder.name),
        "overall": differences(np.ones(len(new), bool)),
        "per_class": {name: differences(rows) for name, rows in classes.items() if rows.any()},
        "subgroups": measurement.by_subgroup(differences, columns),
    }


def _answered(model: PushedVersion, data: Source | Records) -> tuple[Records, np.ndarray, Outcomes]:
    """Returns the records, the version's score for each, and what it did with them."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(data, Source):
            data = _read(data, model.schema, model.report["unit"], Path(scratch))
        answers = model.predict(data)
    served = answers.probabilities, answers.prediction, answers.candidates
    decision = Decision.from_json(model.report["selection"])
    return data, answers.score, measurement.outcomes_of(data, model.schema, *served, decision)


def _read(data: Source, schema: Schema, unit: str, scratch: Path) -> Records:
    """Reads one record for each row, with its label and its person wherever they are to be had."""
    person = data.group_column if unit == "person" else None
    schema = dataclasses.replace(schema, label=data.label or schema.label)
    anonymous = dataclasses.replace(data, group_column=None)
    try:
        records = read(data if person else anonymous, schema, scratch=scratch).records
    except InputError:  # Much can be measured without the people.
        records = read(anonymous, schema, scratch=scratch).records
    if not len(records):
        raise InputError(f"{data.data} has no rows. Give the inputs to assess the model on.")
    if data.label and records.labels is None:
        raise InputError(f"{data.data} has no labels named {data.label!r}. Correct --label.")
    labels = records.labels[records.has_label] if records.labels is not None else []
    if len(labels) and (schema.label_indices(labels) < 0).all():
        raise InputError(
            f"No label in {data.data}, such as {labels[0]!r}, is one of the model's classes, such "
            f"as {schema.classes[0]!r}. Spell them as in the training data. Inputs of no class "
            "need some of the model's classes beside them, to be compared with."
        )
    names = [n for n in records.dropped if person and cells.name_key(n) == cells.name_key(person)]
    if not names:
        return records
    people = records.dropped[names[0]].keys()
    if (people == "").any():
        raise InputError(f"{data.data} has empty cells in {names[0]!r}. Name every row's person.")
    return dataclasses.replace(records, groups=people)


def _drift_warning(check: Mapping[str, Any]) -> str:
    cure = "Label some new records" if check["column"] is None else "Check that column's source"
    return (
        f"Drift: the share of {name_of(check)} is {check['share']:.1%}, and was "
        f"{check['expected']:.1%} in calibration. {cure}, and calibrate again if the change lasts."
    )


def _unknown_warnings(figures: Mapping[str, Any]) -> Iterator[str]:
    """Warns if the model clearly answers most of the `unknown_figures`' rows."""
    if figures["intervals"]["rejected"][1] < 0.5:
        name, best = max(figures["scores"].items(), key=lambda item: item[1]["rejected"])
        cure = "Lower --target_coverage, or train on such inputs as a class of their own."
        if best["rejected"] > figures["rejected"] + _CLEAR_GAIN:
            cure = f"With --method={name} it would answer about {1 - best['rejected']:.0%}."
        yield (
            f"{_WHERE}, the model answers {1 - figures['rejected']:.1%} of the "
            f"{figures['count']:,} inputs whose labels it does not know. {cure}"
        )


def was_calibrated_by(model: PushedVersion, spends: Iterable[Spend]) -> bool:
    """Whether the release that rests on these spends read the same records as this version's."""
    mine = {frozenset(spend.to_json()["part"].items()) for spend in spends}
    return mine == {frozenset(spend["part"].items()) for spend in model.report["spends"]}


def _reported_rejections(shipped: Mapping[str, Any], decision: Decision) -> Shares:
    """Takes the report's noisy coverage as a sample, of a size that allows for the noise."""
    if not rule_of(decision).KNOWS_COVERAGE:
        return {}
    units = float(_ASSUMED_HELD_OUT_UNITS)
    for part in (one["part"] for one in shipped["spends"] if one["purpose"] == "calibration"):
        if part["high"] % COHORT_STRIDE <= 1:
            units = shipped["num_examples"] * (part["high"] - part["low"])
    coverage = decision.estimated_coverage
    spread = max(coverage * (1 - coverage), 0.05)
    # The coverage is a ratio of sums of four noisy counts, each with the accuracy's noise.
    noise = 2 * decision.accuracy_stddev * coverage
    return {("rejected", None): Share(1 - coverage, spread / (spread / units + noise**2))}


def watched_shares(outcomes: Outcomes, records: Records, schema: Schema) -> Shares:
    """Measures the rejected inputs and, in each column, the missing and the unknown values.

    An unknown value is a category that the model lacks, or no number or date where one belongs.
    Each person counts once. To reject a row whose label the model does not know is no drift.
    """
    outcomes = outcomes.by_person()
    rejected = outcomes.share(~outcomes.accepted, ~records.has_label | (outcomes.labels >= 0))
    shares: dict[tuple[str, str | None], Share] = {("rejected", None): rejected}
    for column in schema.columns:
        assert isinstance(records.x, dict)
        values = records.x[column.name]
        missing = values.is_empty() if column.type == "text" else values.is_missing()
        shares["missing", column.name] = outcomes.share(missing)
        if (is_known := _is_known(values, column, schema)) is not None:
            shares["unknown", column.name] = outcomes.share(~missing & ~is_known)
    return shares


def drift_checks(shares: Shares, expected: Shares, false_alarm: float) -> list[dict[str, Any]]:
    """Returns each watched share beside what was expected, if anything, and whether it `drifted`.

    Both are samples, so the interval of their difference joins their own (Newcombe, 1998). If no
    true share has moved by over `TOLERANCE`, any of them drifts with a chance below `false_alarm`.
    """
    miss = false_alarm / max(1, len(expected))
    checks = []
    for (kind, column), share in shares.items():
        before = expected.get((kind, column), Share(None, 0.0))
        moved = max(_least_excess(share, before, miss), _least_excess(before, share, miss))
        figures = {"share": share.value, "expected": before.value, "drifted": moved > TOLERANCE}
        checks.append({"kind": kind, "column": column, **figures})
    return checks


def name_of(check: Mapping[str, Any]) -> str:
    """Says what one of `drift_checks` counts."""
    if check["column"] is None:
        return "rejected inputs"
    return f"{check['kind']} values in {check['column']!r}"


def _is_known(values: CellArray, column: Column, schema: Schema) -> np.ndarray | None:
    """Marks the cells that the model can read. None for a kind of column that takes any."""
    if column.type == "category":
        known = set(map(cells.key_of, column.categories or ()))
        if schema.spelling and spelling.truth_words(column.categories):
            known = known.union(*spelling.TRUTH_WORDS)
        return values.each(lambda cell: cells.key_of(cell) in known, bool)
    if column.type == "number":
        return ~np.isnan(schema.spelling.numbers(values) if schema.spelling else values.numbers())
    return ~np.isnan(values.days()) if column.type == "date" else None


def _least_excess(one: Share, other: Share, miss: float) -> float:
    if one.value is None or other.value is None:
        return 0.0
    down, up = one.value - one.interval(miss)[0], other.interval(miss)[1] - other.value
    return one.value - other.value - math.hypot(down, up)


def scores_from(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Ranks rows as `sr` and `top_logit` do, from the served probabilities. Lower is surer."""
    ordered = np.sort(probabilities.astype(np.float64), axis=1)
    logs = np.log(np.maximum(ordered, np.finfo(np.float32).tiny))
    return {"sr": ordered[:, :-1].sum(axis=1), "top_logit": logs.mean(axis=1) - logs[:, -1]}


def unknown_figures(
    outcomes: Outcomes, served: np.ndarray, others: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Compares the rows whose labels the model does not know with the rest. There must be both.

    Args:
        outcomes: The decisions on labelled rows.
        served: The score that made those decisions.
        others: Scores that were not chosen, by name.

    Returns:
        The `count` of unknown rows, the share of them that is `rejected`, the share of the rest
        that is (`known_rejected`), and the `auroc` with which the score tells the two apart.
        `scores` holds the `auroc`, `rejected` and `selective_accuracy` of each score, at the
        threshold that rejects as many known rows.
    """
    is_unknown, accepted = outcomes.labels < 0, outcomes.accepted

    def figures(score: np.ndarray, accepts: np.ndarray) -> dict[str, float | None]:
        return {
            "auroc": performance.auroc(score, is_unknown),
            "rejected": outcomes.share(~accepts, is_unknown).value,
            "selective_accuracy": outcomes.share(outcomes.is_right, accepts).value,
        }

    scores = {"served": figures(served, accepted)}
    for name, score in others.items():
        thresholds = np.r_[-np.inf, np.sort(score[~is_unknown])]
        scores[name] = figures(score, score <= thresholds[accepted[~is_unknown].sum()])
    shares = performance.with_intervals(
        rejected=outcomes.share(~accepted, is_unknown),
        known_rejected=outcomes.share(~accepted, ~is_unknown),
    )
    auroc = scores["served"]["auroc"]
    return {"count": int(is_unknown.sum()), **shares, "auroc": auroc, "scores": scores}

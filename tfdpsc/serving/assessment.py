"""Measures a pushed version on new data. It opens no ledger, takes no lock and writes nothing."""

import dataclasses
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation import measurement, monitoring
from tfdpsc.evaluation.performance import Outcomes, Share
from tfdpsc.privacy.events import COHORT_STRIDE, Spend
from tfdpsc.selection.rules import Decision, rule_of
from tfdpsc.selection.settings import FREE_METHODS
from tfdpsc.serving.predictions import Predictions, PushedVersion

_WHERE = "On this data"
_ASSUMED_HELD_OUT_UNITS = 100  # A report does not give the size of a held-out calibration set.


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
    records, answers = _answered(model, data)
    outcomes = _outcomes(model, records, answers)
    if has_unknown := (records.has_label & (outcomes.labels < 0)).any():
        decision = dataclasses.replace(decision, target_coverage=None)  # They should be rejected.
    figures = measurement.measure(outcomes, records, schema, decision, unit, report_by, _WHERE)
    test, warnings = figures["test"], figures["warnings"]
    notes = [f"{len(records):,} rows, of which {records.has_label.sum():,} have a label."]

    test["unknown_labels"] = None
    if has_unknown:
        test["unknown_labels"] = _of_unknown_labels(outcomes, answers, records.has_label, decision)
        warnings += monitoring.unknown_warnings(test["unknown_labels"], _WHERE)
        label = np.asarray(records.labels)[records.has_label & (outcomes.labels < 0)][0]
        notes.append(
            f"The model does not know some of the labels, such as {str(label)!r}. An answer to "
            "such a row counts as wrong, and its rejection is no drift."
        )

    if calibration:
        before = _outcomes(model, calibration, model.predict(calibration))
        expected = monitoring.watched_shares(before, calibration, schema)
    else:
        expected = _reported_rejections(model.report, decision)
        tested = "only the rejections were tested" if expected else "drift was not tested"
        notes.append(f"This version's calibration split is not at hand, so {tested}.")
    unweighted = dataclasses.replace(outcomes, class_shares=None)
    shares = monitoring.watched_shares(unweighted, records, schema)
    test["drift"] = monitoring.drift_checks(shares, expected, measurement.FALSE_ALARM)
    drifted = [monitoring.drift_warning(check) for check in test["drift"] if check["drifted"]]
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
    """Returns `monitoring.compare` for two versions, each of which reads `data` in its own way."""
    records, answers = _answered(model, data)
    new, old = _outcomes(model, records, answers), _outcomes(other, *_answered(other, data))
    subgroups = measurement.divided(records, model.schema, report_by)
    figures = monitoring.compare(new, old, records.has_label, subgroups)
    return {"against": int(other.folder.name), **figures}


def _outcomes(model: PushedVersion, records: Records, answers: Predictions) -> Outcomes:
    served = answers.probabilities, answers.prediction, answers.candidates
    decision = Decision.from_json(model.report["selection"])
    return measurement.outcomes_of(records, model.schema, *served, decision)


def _answered(model: PushedVersion, data: Source) -> tuple[Records, Predictions]:
    with tempfile.TemporaryDirectory() as scratch:
        records = _read(data, model.schema, model.report["unit"], Path(scratch))
        return records, model.predict(records)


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


def _of_unknown_labels(
    outcomes: Outcomes, answers: Predictions, rows: np.ndarray, decision: Decision
) -> dict[str, Any]:
    """Measures the labelled `rows`, with the other scores that the served probabilities give."""
    others = {}
    # The others serve a mean of several passes, or have a rule that no method's score can replace.
    if decision.method in {*FREE_METHODS} - {"mcdo"} and rule_of(decision).READS_SCORE:
        others = monitoring.scores_from(answers.probabilities[rows])
        others.pop(decision.method, None)
    return monitoring.unknown_figures(outcomes.take(rows), answers.score[rows], others)


def was_calibrated_by(model: PushedVersion, spends: Iterable[Spend]) -> bool:
    """Whether the release that rests on these spends read the same records as this version's."""
    mine = {frozenset(spend.to_json()["part"].items()) for spend in spends}
    return mine == {frozenset(spend["part"].items()) for spend in model.report["spends"]}


def _reported_rejections(shipped: Mapping[str, Any], decision: Decision) -> monitoring.Shares:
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

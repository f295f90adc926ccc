"""The measurement of a model's decisions, for the Evaluator, `evaluate` and `assess` alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation import performance, subgroups, usefulness
from tfdpsc.evaluation.outcomes import Outcomes, Share
from tfdpsc.evaluation.tables import finding_of
from tfdpsc.privacy.report_text import FLOORS, sentence
from tfdpsc.selection.rules import Decision
from tfdpsc.selection.subgroups import Subgroups

# The chance, in one measurement, of contradicting true certificates. Drift gets as much again.
FALSE_ALARM = 0.005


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
    people = splits.unit_index(records)
    outcomes = Outcomes.of(schema.classes, labels, probabilities, prediction, people)
    shares = decision and decision.class_shares
    return dataclasses.replace(
        outcomes,
        candidates=candidates,
        rows_per_person=(decision and decision.rows_per_person) or 1,
        class_shares=[shares[name] for name in schema.classes] if shares else None,
    )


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
    if not (has_label := records.has_label).all():
        if not has_label.any():
            return _without_labels(outcomes, divided(records, schema, report_by))
        outcomes, records = outcomes.take(has_label), records.take(has_label)
    promises = _promises(decision, unit) if decision else []
    masks, untested = [np.zeros(len(records), bool)] * len(promises), []
    if decision and (unit == "record" or records.groups is not None):
        try:
            masks = _certified_rows(decision, records, schema)
        except InputError as error:
            untested = [f"{where}, no certificate could be tested. {error}"]
    checks = check_certificates(promises, masks, outcomes, FALSE_ALARM)
    test: dict[str, Any] = {**performance.overall(outcomes), "certificates": checks, "costs": None}
    if decision and decision.costs and len(outcomes):  # Such a rule may rightly give up accuracy.
        test["costs"] = costs = performance.costs(outcomes, **decision.costs)
        doubts = _of_costs(costs, where)
    else:
        coverage = decision.target_coverage if decision else None
        doubts = usefulness.of_outcomes(outcomes, coverage, where)
    return {
        "test": test,
        "per_class": performance.per_class(outcomes),
        "subgroups": {
            column: performance.per_subgroup(outcomes, rows)
            for column, rows in divided(records, schema, report_by).items()
        },
        "warnings": [*contradictions(checks, unit, where), *doubts, *untested],
    }


def _of_costs(costs: Mapping[str, float], where: str) -> list[str]:
    plain = min(costs["refer_all"], costs["one_answer"])
    return [
        f"{where}, the model saves nothing: an input costs {costs['rule']:.4g}, and {plain:.4g} "
        "with no model at all. Check the costs and any certified targets, or train a better model."
    ] * (costs["rule"] >= plain)


def _without_labels(
    outcomes: Outcomes, columns: Mapping[str, Mapping[str, np.ndarray]]
) -> dict[str, Any]:
    def figures(rows: np.ndarray) -> dict[str, Any]:
        coverage = outcomes.share(outcomes.accepted, rows)
        return {"count": int(rows.sum())} | performance.with_intervals(coverage=coverage)

    everybody = np.ones(len(outcomes), bool)
    empty = dict.fromkeys(performance.overall(outcomes.take(~everybody)))
    return {
        "test": {**empty, **figures(everybody), "certificates": [], "costs": None},
        "per_class": {},
        "subgroups": {
            column: {name: figures(rows) for name, rows in masks.items()}
            for column, masks in columns.items()
        },
        "warnings": [],
    }


def _promises(decision: Decision, unit: str) -> list[dict[str, Any]]:
    return [
        {**promise, "confidence": decision.confidence, "sentence": sentence(promise, unit)}
        for promise in decision.certificates
    ]


def contradictions(checks: Sequence[Mapping[str, Any]], unit: str, where: str) -> list[str]:
    """Returns a warning for each certificate that its measurement contradicts."""
    return [
        f"{where}, a certificate is contradicted. It says: {check['sentence']} Measured: "
        f"{finding_of(check, unit)}. Calibrate again, on records like these."
        for check in checks
        if check["contradicted"]
    ]


def divided(
    records: Records, schema: Schema, report_by: Sequence[str]
) -> dict[str, dict[str, np.ndarray]]:
    """Returns, by column and by subgroup, a mask of the records.

    Raises:
        InputError: The records lack one of the columns.
    """
    categories = {column.name for column in schema.columns if column.type == "category"}
    return {name: subgroups.divide(records.column(name), name in categories) for name in report_by}


def _certified_rows(decision: Decision, records: Records, schema: Schema) -> list[np.ndarray]:
    """Returns, for each certificate, a mask of the records in its subgroup.

    Raises:
        InputError: The records lack the subgroups' column.
    """
    if not decision.subgroups or not len(records):
        return [np.ones(len(records), bool)] * len(decision.certificates)
    division = Subgroups(**decision.subgroups)
    indices = division.indices(records, schema)
    return [indices == division.names.index(c["subgroup"]["value"]) for c in decision.certificates]


def check_certificates(
    certificates: Sequence[Mapping[str, Any]],
    subgroups: Sequence[np.ndarray],
    outcomes: Outcomes,
    false_alarm: float,
) -> list[dict[str, Any]]:
    """Returns each certificate with its `measured` figure, 95% `interval` and `contradicted`.

    A promise by row is measured on all rows, and one by person counts each once. Each is tested as
    it is worded, so if all are true, any is contradicted with a chance of at most `false_alarm`.

    Args:
        certificates: As the privacy report lists them.
        subgroups: For each, a mask of the rows that it speaks of.
        outcomes: Labelled rows that calibration has not seen.
        false_alarm: Shared evenly among the certificates.
    """
    checks = []
    for certificate, rows in zip(certificates, subgroups, strict=True):
        if certificate["kind"] == "class_risk":  # It holds at any shares.
            sample = dataclasses.replace(outcomes, class_shares=None)
        else:
            sample = outcomes
        share, bound = _measured(certificate, sample.by_person(), rows), certificate["bound"]
        low, high = share.interval(2 * false_alarm / len(certificates))  # Only one end is tested.
        if "rows_per_person" in certificate:
            share = _measured(certificate, sample.in_use(), rows)
        checks.append(
            {
                **certificate,
                "measured": share.value,
                "interval": list(share.interval()),
                "contradicted": high < bound if certificate["kind"] in FLOORS else low > bound,
            }
        )
    return checks


def _measured(certificate: Mapping[str, Any], outcomes: Outcomes, rows: np.ndarray) -> Share:
    accepted, right = outcomes.accepted, outcomes.is_right
    if certificate["kind"] == "risk":
        return outcomes.share(~right, rows & accepted)
    if certificate["kind"] == "set_coverage":
        return outcomes.share(outcomes.is_listed, rows)
    index = outcomes.classes.index(certificate["class"])
    if certificate["kind"] == "class_risk":
        return outcomes.share(accepted & ~right, rows & (outcomes.labels == index))
    return outcomes.share(right, rows & accepted & (outcomes.answers == index))

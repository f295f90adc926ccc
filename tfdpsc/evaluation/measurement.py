"""Measures decisions on labelled records, for the Evaluator and for `assess` alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation import performance, subgroups, usefulness
from tfdpsc.evaluation.outcomes import Outcomes, Share
from tfdpsc.evaluation.tables import finding_of
from tfdpsc.privacy.certificates import certificates_of, sentence
from tfdpsc.selection.subgroups import OTHER, Subgroups

# The chance, in one measurement, of contradicting true certificates. Drift gets as much again.
FALSE_ALARM = 0.005


def measure(
    outcomes: Outcomes,
    records: Records,
    schema: Schema,
    selection: Mapping[str, Any],
    unit: str,
    report_by: Sequence[str],
    where: str,
) -> dict[str, Any]:
    """Returns `test`, `per_class`, `subgroups` and `warnings`, as summary.json has them.

    Args:
        outcomes: The decisions on `records`.
        records: Labelled rows. If they do not name the people that `unit` needs, no certificate
            is measured.
        schema: The model's.
        selection: The privacy report's.
        unit: The privacy report's.
        report_by: The columns that mark subgroups.
        where: Names the records, at the opening of a warning.
    """
    promises = [
        {**own, "confidence": selection["confidence"], "sentence": sentence(own, unit)}
        for own in certificates_of(selection)
    ]
    masks, untested = [np.zeros(len(records), bool)] * len(promises), []
    if unit == "record" or records.groups is not None:
        try:
            masks = _certified_rows(promises, records, schema)
        except InputError as error:
            untested = [f"{where}, no certificate could be tested. {error}"]
    checks = check_certificates(promises, masks, outcomes, FALSE_ALARM)
    return {
        "test": {**performance.overall(outcomes), "certificates": checks},
        "per_class": performance.per_class(outcomes),
        "subgroups": {
            column: performance.per_subgroup(outcomes, rows)
            for column, rows in divided(records, schema, report_by).items()
        },
        "warnings": [
            *contradictions(checks, unit, where),
            *usefulness.of_outcomes(outcomes, selection["target_coverage"], where),
            *untested,
        ],
    }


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


def _certified_rows(
    promises: Sequence[Mapping[str, Any]], records: Records, schema: Schema
) -> list[np.ndarray]:
    """Returns, for each certificate, a mask of the records in its subgroup.

    Raises:
        InputError: The records lack the subgroups' column.
    """
    named = [own["subgroup"] for own in promises if own["subgroup"]]
    if not named or not len(records):
        return [np.ones(len(records), bool)] * len(promises)
    # A report holds only the subgroups' names. Those of ranges open with their lower ends.
    column, names = named[0]["column"], [*dict.fromkeys(own["value"] for own in named)]
    names = [name for name in names if name != OTHER]
    division = Subgroups(column, cuts=tuple(cells.number_of(n.split(" ")[0]) for n in names[1:]))
    if division.names[:-1] != names:
        division = Subgroups(column, tuple(names))
    indices = division.indices(records, schema)
    return [indices == division.names.index(own["subgroup"]["value"]) for own in promises]


def check_certificates(
    certificates: Sequence[Mapping[str, Any]],
    subgroups: Sequence[np.ndarray],
    outcomes: Outcomes,
    false_alarm: float,
) -> list[dict[str, Any]]:
    """Returns each certificate with its `measured` figure, 95% `interval` and `contradicted`.

    Each person counts once, as in the certificate. If all of them are true, any is contradicted
    with a chance of at most `false_alarm`.

    Args:
        certificates: As the privacy report lists them.
        subgroups: For each, a mask of the rows that it speaks of.
        outcomes: Labelled rows that calibration has not seen.
        false_alarm: Shared evenly among the certificates.
    """
    outcomes, checks = outcomes.by_person(), []
    for certificate, rows in zip(certificates, subgroups, strict=True):
        share, bound = _measured(certificate, outcomes, rows), certificate["bound"]
        low, high = share.interval(2 * false_alarm / len(certificates))  # Only one end is tested.
        is_floor = certificate["kind"] == "precision"
        checks.append(
            {
                **certificate,
                "measured": share.value,
                "interval": list(share.interval()),
                "contradicted": high < bound if is_floor else low > bound,
            }
        )
    return checks


def _measured(certificate: Mapping[str, Any], outcomes: Outcomes, rows: np.ndarray) -> Share:
    accepted, right = outcomes.accepted, outcomes.is_right
    if certificate["kind"] == "risk":
        return outcomes.share(~right, rows & accepted)
    index = outcomes.classes.index(certificate["class"])
    if certificate["kind"] == "class_risk":
        return outcomes.share(accepted & ~right, rows & (outcomes.labels == index))
    return outcomes.share(right, rows & accepted & (outcomes.answers == index))

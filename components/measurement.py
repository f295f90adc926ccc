"""Measures decisions on labelled records, for the Evaluator and for `assess` alike."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.evaluation import certificates, performance, subgroups, usefulness
from tfdpsc.evaluation.outcomes import Outcomes
from tfdpsc.privacy.reporting.certificates import certificates_of, sentence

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
    promises = [{**own, "sentence": sentence(own, unit)} for own in certificates_of(selection)]
    is_countable = unit == "record" or records.groups is not None
    masks = [_rows_of(own["subgroup"], records) & is_countable for own in promises]
    checks = certificates.check(promises, masks, outcomes, FALSE_ALARM)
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
        ],
    }


def contradictions(checks: Sequence[Mapping[str, Any]], unit: str, where: str) -> list[str]:
    """Returns a warning for each certificate that its measurement contradicts."""
    return [
        f"{where}, a certificate is contradicted. It says: {check['sentence']} Measured: "
        f"{certificates.finding_of(check, unit)}. Calibrate again, on records like these."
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


def _rows_of(subgroup: Mapping[str, str] | None, records: Records) -> np.ndarray:
    if subgroup is None:
        return np.ones(len(records), bool)
    keys = cells.each(cells.key_of, records.column(subgroup["column"]))
    return keys == cells.key_of(subgroup["value"])

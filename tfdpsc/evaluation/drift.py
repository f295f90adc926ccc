"""Compares new inputs with those that a model was calibrated on. It needs no labels."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdpsc.data import cells, spelling
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.evaluation.outcomes import Outcomes, Share

# A share must have moved by more than this, or enough rows would make an alarm of any trifle.
TOLERANCE = 0.02
# What is watched: ("rejected", None), or ("missing" or "unknown", a column's name).
Shares = Mapping[tuple[str, str | None], Share]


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


def compare(shares: Shares, expected: Shares, false_alarm: float) -> list[dict[str, Any]]:
    """Returns each watched share beside what was expected, if anything, and whether it `drifted`.

    Both are samples, so the interval of their difference joins their own (Newcombe, 1998). If no
    true share has moved by over `TOLERANCE`, any of them drifts with a chance below `false_alarm`.
    """
    miss = false_alarm / max(1, len(expected))
    checks = []
    for (kind, column), share in shares.items():
        before = expected.get((kind, column), Share(None, 0.0))
        moved = max(_least_excess(share, before, miss), _least_excess(before, share, miss))
        checks.append(
            {
                "kind": kind,
                "column": column,
                "share": share.value,
                "expected": before.value,
                "drifted": moved > TOLERANCE,
            }
        )
    return checks


def name_of(check: Mapping[str, Any]) -> str:
    """Says what one of `compare`'s checks counts."""
    if check["column"] is None:
        return "rejected inputs"
    return f"{check['kind']} values in {check['column']!r}"


def warning_of(check: Mapping[str, Any]) -> str:
    """Returns the sentence for a check that drifted."""
    cure = "Label some new records" if check["column"] is None else "Check that column's source"
    return (
        f"Drift: the share of {name_of(check)} is {check['share']:.1%}, and was "
        f"{check['expected']:.1%} in calibration. {cure}, and calibrate again if the change lasts."
    )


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

"""The measurement of a model's decisions, for the Evaluator, `evaluate` and `assess` alike."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells, splits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation import performance, usefulness
from tfdpsc.evaluation.performance import Outcomes
from tfdpsc.evaluation.tables import finding_of
from tfdpsc.privacy.report_text import FLOORS, sentence
from tfdpsc.selection.rules import Decision
from tfdpsc.selection.subgroups import Subgroups

# The chance, in one measurement, of contradicting true certificates. Drift gets as much again.
FALSE_ALARM = 0.005
Masks = dict[str, np.ndarray]  # Marks each subgroup's rows, by its name.
MISSING, OTHER = "(missing)", "(other)"
_MOST_VALUES = 30
_MOST_UNCUT = 12  # A column with so few different numbers or dates is not cut into ranges.
_MOST_RANGES = 8
_MOSTLY = 0.9
_CROWDED = 0.6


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
    if decision:
        try:
            masks = _certified_rows(decision, records, schema, unit)
        except InputError as error:
            masks = [np.zeros(len(records), bool)] * len(decision.certificates)
            untested = [f"{where}, no certificate could be tested. {error}"]
        for promise, rows in zip(decision.certificates, masks, strict=True):
            words = {"confidence": decision.confidence, "sentence": sentence(promise, unit)}
            measured = check_certificate(promise, outcomes, rows, FALSE_ALARM / len(masks))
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
        warnings += usefulness.of_outcomes(outcomes, coverage, where)
    warnings += untested
    subgroups = {
        column: {name: performance.of_subgroup(outcomes, rows) for name, rows in masks.items()}
        for column, masks in divided(records, schema, report_by).items()
    }
    per_class = performance.per_class(outcomes)
    return {"test": test, "per_class": per_class, "subgroups": subgroups, "warnings": warnings}


def _without_labels(outcomes: Outcomes, columns: Mapping[str, Masks]) -> dict[str, Any]:
    def figures(rows: np.ndarray) -> dict[str, Any]:
        coverage = outcomes.share(outcomes.accepted, rows)
        return {"count": int(rows.sum())} | performance.with_intervals(coverage=coverage)

    everybody = np.ones(len(outcomes), bool)
    test = dict.fromkeys(performance.overall(outcomes.take(~everybody)))
    test |= {**figures(everybody), "certificates": [], "costs": None}
    subgroups = {
        column: {name: figures(rows) for name, rows in masks.items()}
        for column, masks in columns.items()
    }
    return {"test": test, "per_class": {}, "subgroups": subgroups, "warnings": []}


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


def _certified_rows(
    decision: Decision, records: Records, schema: Schema, unit: str
) -> list[np.ndarray]:
    """Returns, for each certificate, a mask of the records that can test it.

    Raises:
        InputError: The records lack the subgroups' column.
    """
    has_units = unit == "record" or records.groups is not None
    if not (has_units and decision.subgroups and len(records)):
        return [np.full(len(records), has_units)] * len(decision.certificates)
    division = Subgroups(**decision.subgroups)
    indices = division.indices(records, schema)
    return [indices == division.names.index(c["subgroup"]["value"]) for c in decision.certificates]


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

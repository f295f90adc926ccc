"""What only `assess` measures: drift, inputs of no class, and the change between two versions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdpsc.data import cells, spelling
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.evaluation import performance
from tfdpsc.evaluation.performance import Outcomes, Share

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


def drift_warning(check: Mapping[str, Any]) -> str:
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


def unknown_warnings(figures: Mapping[str, Any], where: str) -> list[str]:
    """Warns if the model clearly answers most of the `unknown_figures`' rows."""
    if figures["intervals"]["rejected"][1] >= 0.5:
        return []
    name, best = max(figures["scores"].items(), key=lambda item: item[1]["rejected"])
    cure = "Lower --target_coverage, or train on such inputs as a class of their own."
    if best["rejected"] > figures["rejected"] + _CLEAR_GAIN:
        cure = f"With --method={name} it would answer about {1 - best['rejected']:.0%}."
    return [
        f"{where}, the model answers {1 - figures['rejected']:.1%} of the {figures['count']:,} "
        f"inputs whose labels it does not know. {cure}"
    ]


def compare(
    new: Outcomes,
    old: Outcomes,
    has_label: np.ndarray,
    subgroups: Mapping[str, Mapping[str, np.ndarray]],
) -> dict[str, Any]:
    """Returns the differences, new less old: `overall`, `per_class` and by `subgroups`.

    Each holds its `count`, the share of decisions that `changed`, and each of `FIGURES` as a
    difference and its 95% interval. A version's classes are matched with the other's by name.
    """
    decisions = [np.where(o.accepted, np.array(o.classes)[o.answers], "") for o in (new, old)]
    events = [(one.is_right, one.accepted, one.accepted & ~one.is_right) for one in (new, old)]
    changes = dict(zip(FIGURES, np.array(events[0], float) - events[1], strict=True))

    def differences(rows: np.ndarray) -> dict[str, Any]:
        figures = {"count": int(rows.sum()), "changed": np.not_equal(*decisions)[rows].mean()}
        for name, change in changes.items():
            counted = rows if name == "coverage" else rows & has_label
            figures[name] = _interval(new.take(counted), change[counted])
        return figures

    def of_each(masks: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {name: differences(rows) for name, rows in masks.items() if rows.any()}

    return {
        "overall": differences(np.ones(len(new), bool)),
        "per_class": of_each({name: new.labels == k for k, name in enumerate(new.classes)}),
        "subgroups": {column: of_each(masks) for column, masks in subgroups.items()},
    }


def _interval(outcomes: Outcomes, differences: np.ndarray) -> list[float] | None:
    if not len(outcomes):
        return None
    mean, error = outcomes.mean(differences)
    # As if one more pair had gone each way, so that few disagreements give no false certainty.
    reach = 1.96 * np.hypot(error, 2**0.5 / len(outcomes))
    return np.clip([mean, mean - reach, mean + reach], -1, 1).tolist()

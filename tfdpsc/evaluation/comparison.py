"""The paired comparison of two versions on the same rows. Its figures are exact."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdpsc.evaluation.outcomes import Outcomes

FIGURES = {
    "accuracy": "Right, if all were answered",
    "coverage": "Answered",
    "error": "Wrong answers",
}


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
    events = {
        "accuracy": [one.is_right for one in (new, old)],
        "coverage": [one.accepted for one in (new, old)],
        "error": [one.accepted & ~one.is_right for one in (new, old)],
    }

    def differences(rows: np.ndarray) -> dict[str, Any]:
        figures = {"count": int(rows.sum()), "changed": np.not_equal(*decisions)[rows].mean()}
        for name, (now, before) in events.items():
            counted = rows if name == "coverage" else rows & has_label
            figures[name] = _interval(new.take(counted), (now * 1.0 - before)[counted])
        return figures

    classes = {name: new.labels == index for index, name in enumerate(new.classes)}
    return {
        "overall": differences(np.ones(len(new), bool)),
        "per_class": {name: differences(rows) for name, rows in classes.items() if rows.any()},
        "subgroups": {
            column: {name: differences(rows) for name, rows in masks.items() if rows.any()}
            for column, masks in subgroups.items()
        },
    }


def _interval(outcomes: Outcomes, differences: np.ndarray) -> list[float] | None:
    if not len(outcomes):
        return None
    mean, error = outcomes.mean(differences)
    # As if one more pair had gone each way, so that few disagreements give no false certainty.
    reach = 1.96 * np.hypot(error, 2**0.5 / len(outcomes))
    return np.clip([mean, mean - reach, mean + reach], -1, 1).tolist()

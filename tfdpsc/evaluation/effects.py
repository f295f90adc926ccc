"""What each column of a table does to an additive model's logits. It reads no records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.columns import Column
from tfdpsc.data.schema import Schema

_MIXED_ROWS = 16
_UNKNOWN = "(any other)"


def column_effects(
    schema: Schema, logits_of: Callable[[dict[str, np.ndarray]], np.ndarray]
) -> list[dict[str, Any]]:
    """Changes one column of a made-up row at a time, and reads how the logits move.

    Returns:
        For each column its `name`, `type`, `values` and `effects` [values, classes]: the change
        from the column's reference value, which is the first category or the middle knot. Nothing
        if the columns' effects do not simply add up, as they do in a linear model. A text is
        left out: its words are hashed, so the model holds no list of them.
    """
    columns = schema.columns
    probes = [_probes(column) for column in columns]
    sizes = [len(names) for names, _, _ in probes]
    starts = np.cumsum([0, *sizes])
    picks = np.tile([reference for _, _, reference in probes], (starts[-1] + _MIXED_ROWS, 1))
    for index, size in enumerate(sizes):
        picks[starts[index] : starts[index + 1], index] = np.arange(size)
    picks[starts[-1] :] = np.random.default_rng(0).integers(sizes, size=(_MIXED_ROWS, len(sizes)))

    inputs = {c.tensor_name: probes[i][1][picks[:, i]] for i, c in enumerate(columns)}
    logits = np.asarray(logits_of(inputs), np.float64)
    moves = logits - logits[probes[0][2]]
    moves -= moves.mean(axis=1, keepdims=True)  # A softmax ignores what all logits share.
    summed = moves[starts[:-1] + picks[starts[-1] :]].sum(axis=1)
    if not np.allclose(summed, moves[starts[-1] :], atol=1e-3 * np.abs(moves).max() + 1e-6):
        return []
    return [
        {"name": c.name, "type": c.type, "values": names, "effects": move.round(4).tolist()}
        for c, (names, _, _), move in zip(
            columns, probes, np.split(moves, starts[1:]), strict=False
        )
        if len(names) > 1
    ]


def _probes(column: Column) -> tuple[list[str], np.ndarray, int]:
    """Returns the names of the values to try, those values, and the index of the reference."""
    if column.type == "category":
        known = list(column.categories or ())
        other = [_UNKNOWN] * (column.buckets == 1)  # Hashed slots have no one effect.
        return [*known, *other, "(missing)"], np.array([*known, *other, ""], object), 0
    if column.knots is None:
        return ["(missing)"], np.array([""], object), 0
    middle = (len(column.knots) - 1) // 2
    if column.type == "date":
        dates = [cells.date_of(day) for day in column.knots]
        return [*dates, "(missing)"], np.array([*dates, ""], object), middle
    names = [f"{knot:.6g}" for knot in column.knots]
    return [*names, "(missing)"], np.array([*column.knots, np.nan], np.float32), middle

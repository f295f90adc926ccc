"""What each column of a table does to a model's logits. It reads no training record.

A column's effect is its Shapley value against a background of made-up rows. Their columns are
independent, and follow the schema's noisy means or, where it has none, are even over its knots or
categories. So the baseline is paid for or public. Where the columns' effects simply add up, as
under a linear head, the values are exact. Otherwise they are sampled, and still add up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from tfdpsc.data import cells
from tfdpsc.data.schema import OTHER, Column, Schema
from tfdpsc.evaluation.tables import Figures

Inputs = dict[str, np.ndarray]
_PATHS = 16
_UNKNOWN, _MISSING = "(any other)", "(missing)"


class _Probes(NamedTuple):
    """The values that stand for one column: their names, as served, and their background shares."""

    names: list[str]
    values: np.ndarray
    shares: np.ndarray


class Effects:
    """The split of a table model's logits among its columns.

    Args:
        schema: The model's.
        logits_of: From raw columns to [rows, classes].

    Attributes:
        baseline: The background's mean logits, [classes].
    """

    def __init__(self, schema: Schema, logits_of: Callable[[Inputs], Any]) -> None:
        self._columns, self._logits_of = schema.columns, logits_of
        self._probes = [_probes(column) for column in schema.columns]
        self._curves = self._additive_curves()
        count = len(self._columns)
        if self._curves is not None:  # Any one path then gives the same steps.
            self._starts, self._orders = np.zeros((1, count), int), [np.arange(count)]
            self._offsets = np.array([curve[0] for curve in self._curves])
        else:
            generator = np.random.default_rng(0)
            orders = [generator.permutation(count) for _ in range(_PATHS // 2)]
            self._starts = self._background(_PATHS)
            self._orders = orders + [order[::-1] for order in orders]
            self._offsets = np.zeros((count, 1))
        self.baseline = self.logits(self._rows(self._starts)).mean(0) - self._offsets.sum(0)

    def logits(self, inputs: Inputs) -> np.ndarray:
        """Returns the logits less their mean, which a softmax ignores."""
        logits = np.asarray(self._logits_of(inputs), np.float64)
        return logits - logits.mean(axis=1, keepdims=True)

    def of_rows(self, inputs: Inputs) -> np.ndarray:
        """Returns [rows, columns, classes]. With the baseline, they add up to each row's logits.

        Each path starts at a background row, and takes the row's own cells one after another.
        """
        rows = len(next(iter(inputs.values())))
        steps = np.zeros((rows, len(self._columns), len(self.baseline)))
        for start, order in zip(self._starts, self._orders, strict=True):
            mixed, before = self._rows(np.tile(start, (rows, 1))), self.logits(self._rows([start]))
            for index in order:
                name = self._columns[index].tensor_name
                mixed[name] = inputs[name]
                after = self.logits(mixed)
                steps[:, index], before = steps[:, index] + after - before, after
        return steps / len(self._starts) + self._offsets

    def curves(self) -> list[dict[str, Any]]:
        """Returns each column's curve as JSON, or nothing unless the columns' effects add up.

        A curve has a `name`, a `type`, `values` and their `effects` [values, classes]. Its
        `strength` and `freedom` are for `is_noise`. A text is left out: its words are hashed.
        """
        if self._curves is None:
            return []
        picks = self._background(512).T
        logits = self.baseline + sum(c[pick] for c, pick in zip(self._curves, picks, strict=True))
        others = len(self.baseline) - 1
        curvature = (1 - np.sum(special.softmax(logits, axis=1) ** 2, axis=1)).mean() / others
        return [
            {
                "name": column.name,
                "type": column.type,
                "values": probes.names,
                "effects": curve.round(4).tolist(),
                "strength": float(curvature * probes.shares @ np.sum(curve**2, axis=1)),
                "freedom": int(others * max(1, np.count_nonzero(probes.shares) - 1)),
            }
            for column, probes, curve in zip(self._columns, self._probes, self._curves, strict=True)
            if column.type != "text"
        ]

    def _additive_curves(self) -> list[np.ndarray] | None:
        """Changes one cell of a made-up row at a time, and checks that mixed rows are the sums."""
        sizes = [len(probes.names) for probes in self._probes]
        starts = np.cumsum([0, *sizes])
        picks = np.zeros((starts[-1] + _PATHS, len(sizes)), int)
        for index, size in enumerate(sizes):
            picks[starts[index] : starts[index + 1], index] = np.arange(size)
        picks[starts[-1] :] = np.random.default_rng(0).integers(sizes, size=(_PATHS, len(sizes)))
        logits = self.logits(self._rows(picks))
        moves = logits - logits[0]
        summed = moves[starts[:-1] + picks[starts[-1] :]].sum(axis=1)
        if not np.allclose(summed, moves[starts[-1] :], atol=1e-3 * np.abs(moves).max() + 1e-6):
            return None
        pairs = zip(self._probes, np.split(moves, starts[1:]), strict=False)
        return [move - probes.shares @ move for probes, move in pairs]

    def _background(self, rows: int) -> np.ndarray:
        """Returns [rows, columns] indices of probes, with each in about its share of the rows."""
        levels, generator = (np.arange(rows) + 0.5) / rows, np.random.default_rng(0)
        picks = [np.searchsorted(np.cumsum(probes.shares), levels) for probes in self._probes]
        return generator.permuted(np.transpose(picks), axis=0)

    def _rows(self, picks: Any) -> Inputs:
        parts = zip(self._columns, self._probes, np.transpose(picks), strict=True)
        return {column.tensor_name: probes.values[pick] for column, probes, pick in parts}


def is_noise(curve: Figures, training: Figures, privacy: Figures) -> bool:
    """Whether a column that says nothing of the label would often get as strong a curve.

    It is a rough χ² test at 1%. Each free direction of a curve varies by the sampling of the
    training rows, and by what noisy SGD leaves at its equilibrium: mean rate × noise² / 2.

    Args:
        curve: One of `Effects.curves`.
        training: summary.json's.
        privacy: summary.json's.
    """
    if not (batch := privacy["expected_batch_size"]):  # PATE has no such plan.
        return False
    noise = privacy["noise_multiplier"] * (privacy["l2_norm_clip"] or 0) / batch
    rate = (training["learning_rate"] or 0) / (1 if training["schedule"] == "constant" else 2)
    # Adam scales its steps to the noise.
    step = rate * noise / (1 - training["momentum"]) if training["optimizer"] == "sgd" else rate
    variance = privacy["sampling_prob"] / batch + step * noise / 2
    return bool(curve["strength"] < variance * special.chdtri(curve["freedom"], 0.01))


def _probes(column: Column) -> _Probes:
    if column.type == "text":
        return _Probes(["", ""], np.array(["", "a few words"], object), np.array([1.0, 0.0]))
    if column.knots is None:
        names = list(column.categories or ())
        *shares, missing = column.means or (*[1.0] * len(names), 0.0)
        rest = 0.0 if column.ignores(OTHER) else max(0.0, 1 - sum(shares) - missing)
        if column.buckets == 1:
            names, shares = [*names, _UNKNOWN], [*shares, rest]
        else:  # Hashed slots have no one effect.
            missing += rest
        values = np.array([*names, ""], object)
    else:
        *ramps, missing = column.means or (*np.linspace(1, 0, len(column.knots) + 1)[1:-1], 0.0)
        # Shares on the knots that give each ramp its mean.
        shares = list(-np.diff([1, *ramps, 0]) * (1 - missing))
        if column.type == "date":
            names = [cells.date_of(day) for day in column.knots]
            values = np.array([*names, ""], object)
        else:
            names = [f"{knot:.6g}" for knot in column.knots]
            values = np.array([*column.knots, np.nan], np.float32)
    weights = np.array([*shares, missing])
    return _Probes([*names, _MISSING], values, weights / weights.sum())

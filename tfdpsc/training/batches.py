"""The training rows, grouped into the units that privacy protects."""

import numpy as np

from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.clipping.chunks import Batch, RowSource
from tfdpsc.training.task import Objective


class Units:
    """Turns a draw of units into a batch. A unit's entry depends on its own rows alone.

    Args:
        features: Of every training row.
        labels: Each row's class index. A row with −1, for an unknown class, adds nothing.
        class_weights: Public. They apply after clipping, which would otherwise undo them, and
            are scaled so that the largest is 1.
        unit_of_row: Each row's person. By default each row is a unit.
        rows_per_unit: The most rows of one person in a step.
        member_rows: Which rows to train on, if not all. A person's rows go together.
    """

    def __init__(
        self,
        features: RowSource,
        labels: np.ndarray,
        class_weights: np.ndarray,
        unit_of_row: np.ndarray | None = None,
        rows_per_unit: int = 1,
        member_rows: np.ndarray | None = None,
    ) -> None:
        self.features, self.rows_per_unit = features, rows_per_unit
        self.labels = np.maximum(labels, 0)
        scaled = (class_weights / class_weights.max()).astype(np.float32)
        self._row_weights = np.where(labels >= 0, scaled[self.labels], np.float32(0))
        rows = np.arange(len(labels)) if member_rows is None else member_rows
        owners = rows if unit_of_row is None else unit_of_row[rows]
        order = np.argsort(owners, kind="stable")
        self._rows = rows[order]
        _, self._starts, self._sizes = np.unique(
            owners[order], return_index=True, return_counts=True
        )

    def __len__(self) -> int:
        return len(self._starts)

    def batch(
        self, units: np.ndarray, objective: Objective, progress: float, randomness: Randomness
    ) -> Batch:
        """Returns the batch in which each unit's gradient is the weighted mean over its rows."""
        rows, row_weights, unit_weights = self.rows_of(units, randomness)
        targets = objective.targets(rows, self.labels[rows], progress).astype(np.float32)
        return Batch(rows, targets, row_weights, unit_weights, int(randomness.words(1)[0]))

    def rows_of(self, units: np.ndarray, randomness: Randomness) -> tuple[np.ndarray, ...]:
        """Returns each unit's rows, their weights, which sum to 1 or 0, and the unit's weight."""
        sizes, slots = self._sizes[units, None], np.arange(self.rows_per_unit)
        offsets = np.minimum(slots, sizes - 1)
        is_large = sizes > self.rows_per_unit
        if is_large.any():
            # One random row from each of `rows_per_unit` stretches of the person's rows.
            draws = randomness.uniform(offsets.size).reshape(offsets.shape)
            spread = ((slots + draws) * sizes / self.rows_per_unit).astype(np.int64)
            offsets = np.where(is_large, np.minimum(spread, sizes - 1), offsets)
        rows = self._rows[self._starts[units, None] + offsets]
        weights = self._row_weights[rows] * (slots < sizes)
        totals = weights.sum(axis=1, keepdims=True)
        unit_weights = (totals / np.minimum(sizes, self.rows_per_unit))[:, 0].astype(np.float32)
        return rows, weights / np.maximum(totals, np.finfo(np.float32).tiny), unit_weights

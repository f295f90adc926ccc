"""The training rows, grouped into the units that privacy protects."""

import functools
from pathlib import Path

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.models.input_spec import frozen_fingerprint
from tfdpsc.models.network import Network
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training import released_means
from tfdpsc.training.clipping.chunks import Batch, RowSource
from tfdpsc.training.features import compute_features
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Objective


class Units:
    """Turns a draw of units into a batch. A unit's entry depends on its own rows alone.

    Args:
        features: Of every training row.
        labels: Each row's class index. A row with −1, for an unknown class, adds nothing.
        class_weights: They apply after clipping, which would otherwise undo them, and are
            scaled so that the largest is 1.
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
        self.labels, self.num_classes = np.maximum(labels, 0), len(class_weights)
        self._has_class = labels >= 0
        self.weigh(class_weights)
        rows = np.arange(len(labels)) if member_rows is None else member_rows
        owners = rows if unit_of_row is None else unit_of_row[rows]
        order = np.argsort(owners, kind="stable")
        self._rows, self._sizes = rows[order], np.unique(owners, return_counts=True)[1]
        self._starts = np.cumsum(self._sizes) - self._sizes

    def __len__(self) -> int:
        return len(self._starts)

    def weigh(self, class_weights: np.ndarray) -> None:
        """Sets the class weights, which must be public or released."""
        scaled = (class_weights / class_weights.max()).astype(np.float32)
        self._row_weights = np.where(self._has_class, scaled[self.labels], np.float32(0))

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


class TrainingData:
    """Labelled records, with the frozen features of the last network that asked for them.

    Args:
        records: The rows.
        schema: How they become a network's inputs.
        scratch: A private folder, for features that do not fit in memory.
        positions: Where in [0, 1) each row's unit lies. By default all are at 0.
    """

    def __init__(
        self, records: Records, schema: Schema, scratch: Path, positions: np.ndarray | None = None
    ) -> None:
        self.records, self.schema, self._scratch = records, schema, scratch
        self.positions = np.zeros(len(records)) if positions is None else positions
        self._features: dict[object, RowSource] = {}

    def features(self, network: Network) -> RowSource:
        """Returns every row's frozen features. Members of one ensemble often share them."""
        frozen = network.frozen_features
        if (key := (frozen.output_shape, frozen_fingerprint(frozen))) not in self._features:
            self._features.clear()
            self._features[key] = compute_features(frozen, self.records, self.schema, self._scratch)
        return self._features[key]

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Each row's class index, or −1."""
        assert self.records.labels is not None
        return self.schema.label_indices(self.records.labels)

    def units(
        self,
        network: Network,
        settings: TrainingSettings,
        part: Part,
        shares: np.ndarray | None = None,
    ) -> Units:
        """Returns the units that lie in `part`, and no others. Released `shares` are evened out."""
        records, schema = self.records, self.schema
        shares = np.ones(len(schema.classes)) if shares is None else shares
        class_weights, by_name = released_means.class_weights(shares), settings.weight_by_class()
        for index, weight in zip(schema.label_indices([*by_name]), by_name.values(), strict=True):
            if index >= 0:
                class_weights[index] = weight
        return Units(
            self.features(network),
            self.labels,
            class_weights,
            splits.unit_index(records),
            1 if records.groups is None else settings.max_rows_per_group,
            np.flatnonzero(part.holds(self.positions)),
        )

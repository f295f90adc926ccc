"""The one way to train: from records and a charge to a trained network.

The trainer, both searches, PATE's student, a cluster's workers and the study all come through
here, so every setting means the same in each.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.models.input_spec import frozen_fingerprint
from tfdpsc.models.network import Network
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.plan import Plan
from tfdpsc.training import loop, released_means
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import (
    CLASS_SHARES,
    FEATURE_MEAN,
    Checkpoint,
    CheckpointManager,
    means_in,
)
from tfdpsc.training.clipping.chunks import RowSource
from tfdpsc.training.features import compute_features
from tfdpsc.training.means import NoisyMeans
from tfdpsc.training.replicas import ReplicaGroup
from tfdpsc.training.settings import FROZEN_FEATURE_FAMILIES, TrainingSettings
from tfdpsc.training.task import Task, family_of, squared_norm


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
        self.records, self._schema, self._scratch = records, schema, scratch
        self._positions = np.zeros(len(records)) if positions is None else positions
        self._features: dict[object, RowSource] = {}

    def features(self, network: Network) -> RowSource:
        """Returns every row's frozen features. Members of one ensemble often share them."""
        frozen = network.frozen_features
        if (key := (frozen.output_shape, frozen_fingerprint(frozen))) not in self._features:
            self._features.clear()
            self._features[key] = compute_features(
                frozen, self.records, self._schema, self._scratch
            )
        return self._features[key]

    @functools.cached_property
    def labels(self) -> np.ndarray:
        """Each row's class index, or −1."""
        assert self.records.labels is not None
        return self._schema.label_indices(self.records.labels)

    def units(
        self,
        network: Network,
        settings: TrainingSettings,
        part: Part,
        shares: np.ndarray | None = None,
    ) -> Units:
        """Returns the units that lie in `part`, and no others. Released `shares` are evened out."""
        records, schema = self.records, self._schema
        class_weights = released_means.class_weights(
            np.ones(len(schema.classes)) if shares is None else shares
        )
        given = settings.weight_by_class()
        for index, weight in zip(schema.label_indices(list(given)), given.values(), strict=True):
            if index >= 0:
                class_weights[index] = weight
        return Units(
            self.features(network),
            self.labels,
            class_weights,
            splits.unit_index(records),
            1 if records.groups is None else settings.max_rows_per_group,
            np.flatnonzero(part.holds(self._positions)),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome(loop.Outcome):
    """Also says which means were released, and how many of the `updates` each took."""

    means: dict[str, int]


def train(
    network: Network,
    data: TrainingData,
    task: Task,
    charge: Charge[Plan],
    checkpoints: CheckpointManager,
    *,
    epoch_key: str | None = None,
    group: ReplicaGroup | None = None,
    copy: Callable[[], keras.Model] | None = None,
    stops_at: Callable[[Checkpoint], bool] = lambda checkpoint: False,
) -> Outcome:
    """Trains the network's head in place, by the charged plan, on the charged part of the data.

    See `loop.train` for the other arguments.
    """
    settings, group = task.completed(charge.mechanism, network), group or ReplicaGroup()
    epoch_key = epoch_key or charge.randomness.key().hex()
    released = max([charge.meter.released(), *checkpoints.steps()])
    source = NoisyMeans(
        data.units(network, settings, charge.part), charge, released, epoch_key, group
    )
    means = _means(network, data, task, source, checkpoints)
    mean = means.get(FEATURE_MEAN)
    outcome = loop.train(
        released_means.centred(network.head, mean),
        data.units(network, settings, charge.part, means.get(CLASS_SHARES)),
        task.objective(network.num_classes, len(data.records)),
        settings,
        charge,
        released_means.CheckpointsWithMeans(checkpoints, means),
        epoch_key=epoch_key,
        group=group,
        copy=copy and (lambda: released_means.centred(copy(), mean)),
        stops_at=lambda checkpoint: stops_at(released_means.uncentred(checkpoint, mean)),
        steps_taken=source.taken,
    )
    if mean is not None:
        network.head.set_weights(released_means.shifted(network.head.get_weights(), mean))
    return Outcome(**vars(outcome), means=dict.fromkeys(sorted(means), source.steps))


def class_shares(checkpoints: CheckpointManager) -> np.ndarray | None:
    """Returns the noisy shares that a run with balanced class weights has released."""
    return _stored_means(checkpoints).get(CLASS_SHARES)


def _stored_means(checkpoints: CheckpointManager) -> dict[str, np.ndarray]:
    if (latest := checkpoints.latest()) is None:
        return {}
    checkpoint, state = latest
    return means_in({**(state or {}), **checkpoint.means})  # Older runs have them in the state.


def _means(
    network: Network,
    data: TrainingData,
    task: Task,
    source: NoisyMeans,
    checkpoints: CheckpointManager,
) -> dict[str, np.ndarray]:
    """Returns the means that the run trains with, and releases those that it does not have yet."""
    means = _stored_means(checkpoints)
    if task.settings.is_balanced and CLASS_SHARES not in means and source.has_steps_left:
        classes, labels = np.arange(network.num_classes), data.labels
        shares = source.release(lambda rows: labels[rows][..., None] == classes, len(classes))
        means[CLASS_SHARES] = released_means.credible(shares, source.stddev)
    width, family = network.head.input_shape[-1], family_of(network, task.family)
    if (
        not source.released
        and family in FROZEN_FEATURE_FAMILIES
        # A rare outcome needs a large intercept. Beside long features only their mean can give it.
        and (network.num_classes > 2 or family == "text")
        and released_means.is_linear(network.head)
        and source.has_steps_left
        and 0 < source.stddev * math.sqrt(width) < 1  # Or the noise is longer than a row.
    ):
        features, norm = data.features(network), np.float32(squared_norm(network, family) ** 0.5)
        mean = source.release(lambda rows: features[rows] / norm, width)
        means[FEATURE_MEAN] = norm * released_means.shrunk(mean, source.stddev).astype("float32")
    return means

"""Validation data: labelled records that the user declares public, to watch a training by."""

import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.api.data import labelled_records
from tfdpsc.components import public_data
from tfdpsc.components.run import Run
from tfdpsc.data.overlap import Rows
from tfdpsc.data.records import Records, load_records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.network import Network
from tfdpsc.training.features import compute_features
from tfdpsc.training.isolation import isolated_call
from tfdpsc.training.task import Objective

METRICS = ("val_accuracy", "val_loss")
FOLDER = "Split-validation"  # In the model's own.
_BLOCK = 256
_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Validation:
    """The data as it was given. `groups` names the column of people, if training had one."""

    x: Any
    y: Any
    groups: str | None = None
    name: str = "validation_data"

    @classmethod
    def declared(cls, data: Any, is_public: bool, label: Any, groups: Any) -> "Validation | None":
        """Takes `fit`'s `validation_data`, if there is any."""
        if data is None:
            if is_public:
                raise InputError('public="validation" needs validation_data. Give it.')
            return None
        if not is_public:
            raise InputError(
                "validation_data is read with no noise, and can steer the training, so its records "
                'have NO protection. If they need none, say so with public="validation".'
            )
        return cls.of(data, label, groups, cls.name)

    @classmethod
    def of(cls, data: Any, label: Any, groups: Any, name: str) -> "Validation":
        """Takes the argument `name`. A table alone has the training data's `label` column."""
        if not isinstance(data, tuple | list):
            data = (data, label if isinstance(label, str) else None)
        if len(data) != 2:
            raise InputError(f"{name} must be a pair (x, y), but has {len(data)} parts.")
        x, y = data
        if isinstance(x, Iterator):
            raise InputError(f"{name} is read more than once. Give arrays or a tf.data.Dataset.")
        has_people = isinstance(groups, str) and hasattr(x, "keys") and groups in x
        return cls(x, y, groups if has_people else None, name)

    def records(self, schema: Schema) -> Records:
        """Returns the labelled rows."""
        try:
            records = labelled_records(self.x, self.y, schema, self.groups)
        except InputError as error:
            raise InputError(f"{self.name} cannot be read. {error}") from error
        if not records.has_label.any():
            raise InputError(f"{self.name} has no labels. Give it as a pair (x, y).")
        return records.take(records.has_label)

    def require_public(self, run: Run) -> None:
        """Refuses data that repeats protected records, or that the model cannot be measured on."""
        schema = run.examples.exact_schema()
        records = self.records(schema)
        public_data.require_unprotected(self.name, records, run)
        if (class_indices(records, schema) < 0).all():
            raise InputError(
                f"No label of {self.name} is one of the classes. Spell them as in training."
            )


def class_indices(records: Records, schema: Schema) -> np.ndarray:
    """Returns each labelled row's class, or −1 for a label that is none of them."""
    assert records.labels is not None
    return schema.label_indices(records.labels)


def check_calibration_data(run: Run) -> None:
    """Refuses to protect records that the model's report already names as public."""
    model, is_public = run.models[0], "calibration" in run.settings.public.public
    if all(end.is_done for end in run.ends) or not (model.path / FOLDER).exists():
        return
    validation = Rows.of(load_records(model.path / FOLDER))
    if not Rows.of(run.holder("calibration").split("calibration")).overlap_with(validation):
        return
    if not is_public:
        raise InputError(
            "The calibration data repeats the validation data, which is public. Give other "
            "records, or say public=True."
        )
    if model.properties.get("steered"):
        _LOG.warning(
            "The calibration data repeats the validation data, by which a callback chose this "
            "model. A certificate from it may be optimistic."
        )


class Measurer:
    """Measures a network's present weights on records. The frozen layers run only once."""

    def __init__(self, network: Network, records: Records, schema: Schema, scratch: Path) -> None:
        self._features = compute_features(network.frozen_features, records, schema, scratch)
        self._labels = class_indices(records, schema)
        self._forward = tf.function(
            lambda features: isolated_call(network.head, features)[:, : network.num_classes],
            input_signature=[tf.TensorSpec([None, *self._features.shape[1:]])],
            autograph=False,
        )

    def logits(self) -> np.ndarray:
        rows = np.arange(len(self._labels))
        blocks = (self._features[rows[start : start + _BLOCK]] for start in rows[::_BLOCK])
        return np.concatenate([self._forward(np.nan_to_num(block)) for block in blocks])

    def metrics(self, objective: Objective) -> dict[str, float]:
        """A label that is none of the classes counts as a wrong answer, and has no loss."""
        logits, known = self.logits(), self._labels >= 0
        targets = tf.constant(self._labels[known, None], tf.float32)
        losses = objective.loss(tf.constant(logits[known]), targets)
        accuracy = np.mean(logits.argmax(axis=1) == self._labels)
        return {"val_accuracy": float(accuracy), "val_loss": float(tf.reduce_mean(losses))}

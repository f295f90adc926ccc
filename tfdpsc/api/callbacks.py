"""Validation data: labelled records that the user declares public, to watch a training by."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import files
from tfdpsc.api.data import labelled_records
from tfdpsc.components import public_data
from tfdpsc.components.example_gen import save_all
from tfdpsc.components.progress import Progress
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.data.overlap import overlaps
from tfdpsc.data.records import Records, load_records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.network import Network
from tfdpsc.privacy.events import Plan
from tfdpsc.selection import losses
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, Watch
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
    validation = load_records(model.path / FOLDER)
    if not overlaps(run.holder("calibration").split("calibration"), [validation]):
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


_USE_A_SCHEDULE = "cannot reach the optimizer. Give that a Keras schedule, or use --schedule."
_REFUSED = {
    keras.callbacks.LearningRateScheduler: _USE_A_SCHEDULE,
    keras.callbacks.ReduceLROnPlateau: _USE_A_SCHEDULE,
    keras.callbacks.SwapEMAWeights: "needs averaged weights, which are not kept. Remove it.",
    keras.callbacks.BackupAndRestore: "would not restore the ledger. Give --output_dir: the same "
    "call then carries on where it stopped.",
}


def checked(callbacks: Any, has_validation: bool) -> list[keras.callbacks.Callback]:
    """Returns `fit`'s callbacks as a list, or refuses those that cannot do their job."""
    found = [] if callbacks is None else keras.tree.flatten(callbacks)
    for callback in found:
        name = type(callback).__name__
        if not isinstance(callback, keras.callbacks.Callback):
            raise InputError(f"callbacks takes Keras callbacks, but has {callback!r}.")
        for kind, reason in _REFUSED.items():
            if isinstance(callback, kind):
                raise InputError(f"{name} {reason}")
        monitor = getattr(callback, "monitor", None)
        if not (isinstance(monitor, str) and getattr(callback, "save_best_only", True)):
            continue
        if not has_validation:
            raise InputError(
                f'{name} monitors {monitor!r}. Give it validation_data, with public="validation".'
            )
        if not monitor.startswith("val_") or (monitor not in METRICS and _are_stock(found)):
            raise InputError(
                f"{name} monitors {monitor!r}, but callbacks get only {' and '.join(METRICS)}. "
                "Figures of the training data are private."
            )
        if monitor == "val_accuracy" and getattr(callback, "mode", None) == "auto":
            callback.mode = "max"  # Keras would look for it among the model's compiled metrics.
    return found


def _are_stock(callbacks: Sequence[Any]) -> bool:
    """One of the user's own may add a metric to the logs."""
    return all(type(callback).__module__.startswith("keras.") for callback in callbacks)


class KerasWatch(Watch):
    """Shows one training to callbacks, and keeps its history.

    An epoch ends at the first checkpoint that completes it. Where there are fewer checkpoints
    than epochs, each checkpoint ends one.

    Args:
        initial: The untrained network's folder. The history is kept beside it, for a resume.
        loss: For `val_loss`.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        validation: Validation | None,
        initial: Path,
        schema: Schema,
        plan: Plan,
        num_checkpoints: int,
        loss: LossSettings,
    ) -> None:
        self._network, self._path = Network.load(initial), initial.with_name("history.json")
        self._model, self._variables = self._network.model, self._network.model.trainable_variables
        self._measurer = None
        if validation is not None:
            records = validation.records(schema)
            save_all(records, initial.with_name(FOLDER))
            self._measurer = Measurer(self._network, records, schema, initial.parent)
        self._objective = losses.make_objective(
            "plain", LossSettings(loss=loss.loss), 0, self._network.num_classes, 0
        )
        self.rows: list[dict[str, Any]] = (
            files.read_json(self._path)["rows"] if self._path.exists() else []
        )
        self._passes_a_step = plan.sampling_prob
        epochs = max(1, min(round(plan.steps * plan.sampling_prob), num_checkpoints))
        self._ends = sorted(CheckpointManager.schedule(plan.steps, epochs))
        self._shown: dict[bytes, int] = {self._digest(): 0}
        self._has_callbacks = bool(callbacks)

        self._model.optimizer = self._model.train_function = None  # TensorBoard looks at both.
        self._model.stop_training = False
        steps = math.ceil(plan.steps / epochs)
        self._callbacks = keras.callbacks.CallbackList(
            list(callbacks), model=self._model, epochs=len(self._ends), steps=steps, verbose=0
        )
        self._callbacks.on_train_begin()
        self._replay(callbacks, CheckpointManager(initial.with_name("checkpoints")))
        self._begin_epoch()

    def _replay(self, callbacks: Sequence[Any], checkpoints: CheckpointManager) -> None:
        """Reminds EarlyStopping of the epochs before a resume, which are released already."""
        stoppers = [each for each in callbacks if isinstance(each, keras.callbacks.EarlyStopping)]
        for epoch, row in enumerate(self.rows if stoppers else ()):
            if checkpoint := checkpoints.load(row["step"]):
                _assign(self._network, checkpoint)
                self._shown[self._digest()] = checkpoint.step
                logs = {k: math.nan if v is None else v for k, v in row.items() if k in METRICS}
                for stopper in stoppers:
                    stopper.on_epoch_end(epoch, logs)

    @property
    def _last_end(self) -> int:
        return self.rows[-1]["step"] if self.rows else 0

    def _begin_epoch(self) -> None:
        if self._last_end < self._ends[-1] and not self._model.stop_training:
            self._callbacks.on_epoch_begin(len(self.rows))

    def stops_at(self, checkpoint: Checkpoint) -> bool:
        last = self._last_end
        if not (self._model.stop_training or any(last < e <= checkpoint.step for e in self._ends)):
            return False
        # All at once, since a step's own time would hint at the secret size of its batch.
        for batch in range(checkpoint.step - last):
            self._callbacks.on_train_batch_begin(batch)
            self._callbacks.on_train_batch_end(batch, {})
        _assign(self._network, checkpoint)
        self._shown[self._digest()] = checkpoint.step
        logs = self._measurer.metrics(self._objective) if self._measurer else {}
        row = {"step": checkpoint.step, "epoch": checkpoint.step * self._passes_a_step}
        self.rows.append(row | {k: v if math.isfinite(v) else None for k, v in logs.items()})
        files.write_json(self._path, {"rows": self.rows})
        self._callbacks.on_epoch_end(len(self.rows) - 1, logs)
        self._begin_epoch()
        return bool(self._model.stop_training)

    def conclude(self, network: Network, checkpoints: CheckpointManager) -> dict[str, Any]:
        """If a callback has put earlier weights back, that checkpoint becomes the last."""
        before = self._digest()
        last_row = self.rows[-1] if self.rows else {}
        self._callbacks.on_train_end({k: v for k, v in last_row.items() if k in METRICS})
        found: dict[str, Any] = {}
        step = self._shown.get(self._digest())
        if step and step < checkpoints.steps()[-1] and (kept := checkpoints.load(step)):
            checkpoints.discard_after(step)
            _assign(network, kept)
            found["updates"] = kept.updates
        elif step is None or self._digest() != before:
            _LOG.warning("A callback set weights that are no checkpoint's. They are not kept.")
        found["steered"] = checkpoints.steps()[-1] < self._ends[-1]
        facts = ["whatever the callbacks used to decide when to stop"] * self._has_callbacks
        if self._measurer is not None:
            facts.insert(0, "the validation data: its records have NO protection")
            found["history"] = {name: [row.get(name) for row in self.rows] for name in last_row}
        return {**found, "public_facts": facts}

    def _digest(self) -> bytes:
        digest = hashlib.sha256()
        for variable in self._variables:
            digest.update(variable.numpy().tobytes())
        return digest.digest()


def _assign(network: Network, checkpoint: Checkpoint) -> None:
    for variable, value in zip(network.head.trainable_variables, checkpoint.weights, strict=True):
        variable.assign(value)


class Session(Progress):
    """The observer of one call of `fit`, which shows it to the user and to their callbacks.

    Neither callbacks nor validation data are in a cache key, so a finished run stays finished.
    """

    def __init__(
        self, verbose: int, callbacks: Sequence[Any] = (), validation: Validation | None = None
    ) -> None:
        super().__init__(quiet=not verbose)
        self._callbacks, self._validation = callbacks, validation
        self._settings = Settings()
        self._watch: KerasWatch | None = None
        self._is_watched = bool(callbacks) or validation is not None

    def check(self, run: Run) -> None:
        """Refuses validation data that is not public, and learns what the run will train with."""
        self._settings = run.training
        if self._validation is not None:
            self._validation.require_public(run)

    def watch(self, member: int, initial: Path, schema: Schema) -> Watch:
        if not self._is_watched:
            return Watch()
        self._watch = KerasWatch(
            self._callbacks,
            self._validation,
            initial,
            schema,
            self.budget.plan,
            self._settings.recipe.num_checkpoints,
            self._settings.loss,
        )
        return self._watch

    def figures(self) -> str:
        last = self._watch.rows[-1] if self._watch and self._watch.rows else {}
        return "".join(f", {n} {last[n]:.4f}" for n in METRICS if last.get(n) is not None)

    def warn_if_unwatched(self) -> None:
        if self._is_watched and self._watch is None:
            _LOG.warning(
                "This run was finished already, so nothing was trained, called back or validated. "
                "Its history is that of the first call."
            )

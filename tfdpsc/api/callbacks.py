"""Keras callbacks and public validation data, beside a private training.

Callbacks get the step, public metrics, and a model of their own that holds a released checkpoint.
So whatever they write or decide is post-processing of what is already paid for.
"""

import hashlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import callbacks as stock

from tfdpsc import files
from tfdpsc.api.arguments import labelled_records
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
from tfdpsc.selection import losses
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, Watch
from tfdpsc.training.features import compute_features
from tfdpsc.training.isolation import isolated_call

METRICS = ("val_accuracy", "val_loss")
_FOLDER = "Split-validation"  # In the model's own.
_BLOCK = 256
_LOG = logging.getLogger(__name__)
_USE_A_SCHEDULE = "cannot reach the optimizer. Give that a Keras schedule, or use --schedule."
_REFUSED = {
    stock.LearningRateScheduler: _USE_A_SCHEDULE,
    stock.ReduceLROnPlateau: _USE_A_SCHEDULE,
    stock.SwapEMAWeights: "needs averaged weights, which are not kept. Remove it.",
    stock.BackupAndRestore: "would not restore the ledger. Give --output_dir: the same "
    "call then carries on where it stopped.",
}


class Validation:
    """Labelled records that the user declares public, as the argument `name` gave them.

    A table that comes alone has the training data's `label` column, and perhaps its `groups`.
    """

    def __init__(self, data: Any, label: Any, groups: Any, name: str = "validation_data") -> None:
        if not isinstance(data, tuple | list):
            data = (data, label if isinstance(label, str) else None)
        if len(data) != 2 or isinstance(data[0], Iterator):
            raise InputError(f"{name} must be a pair (x, y), or a dataset that can be read again.")
        (self.x, self.y), self.name = data, name
        has_people = isinstance(groups, str) and hasattr(self.x, "keys") and groups in self.x
        self.groups = groups if has_people else None

    def records(self, schema: Schema) -> Records:
        """Returns the labelled rows."""
        try:
            return labelled_records(self.x, self.y, schema, self.groups)
        except InputError as error:
            raise InputError(f"{self.name} cannot be read. {error}") from error

    def require_public(self, run: Run) -> None:
        """Refuses data that repeats protected records, or that the model cannot be measured on."""
        schema = run.examples.exact_schema()
        records = self.records(schema)
        if (_class_indices(records, schema) < 0).all():
            raise InputError(f"{self.name} has no labels that are classes of the training data.")
        public_data.require_unprotected(self.name, records, run)


def _class_indices(records: Records, schema: Schema) -> np.ndarray:
    """Returns each labelled row's class, or −1 for a label that is none of them."""
    assert records.labels is not None
    return schema.label_indices(records.labels)


def check_calibration_data(run: Run) -> None:
    """Refuses to protect records that the model's report already names as public."""
    model, is_public = run.models[0], "calibration" in run.settings.public.public
    if all(end.is_done for end in run.ends) or not (model.path / _FOLDER).exists():
        return
    validation = load_records(model.path / _FOLDER)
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
        self._labels = _class_indices(records, schema)
        self._forward = tf.function(
            lambda features: isolated_call(network.head, features)[:, : network.num_classes],
            input_signature=[tf.TensorSpec([None, *self._features.shape[1:]])],
            autograph=False,
        )

    def logits(self) -> np.ndarray:
        rows = np.arange(len(self._labels))
        blocks = (self._features[rows[start : start + _BLOCK]] for start in rows[::_BLOCK])
        return np.concatenate([self._forward(np.nan_to_num(block)) for block in blocks])

    def metrics(self, loss: str | None) -> dict[str, float]:
        """A label that is none of the classes counts as a wrong answer, and has no loss."""
        logits, known = self.logits(), self._labels >= 0
        targets = tf.constant(self._labels[known, None], tf.float32)
        objective = losses.make_objective("plain", LossSettings(loss=loss), 0, logits.shape[1], 0)
        each = objective.loss(tf.constant(logits[known]), targets)
        accuracy = np.mean(logits.argmax(axis=1) == self._labels)
        return {"val_accuracy": float(accuracy), "val_loss": float(tf.reduce_mean(each))}


class Session(Progress):
    """The observer of one call of `fit`, which shows it to the user and to their callbacks.

    Neither callbacks nor validation data are in a cache key, so a finished run stays finished.
    """

    settings: Settings  # What the run trains with.

    def __init__(
        self, verbose: int, callbacks: Any = None, validation: Validation | None = None
    ) -> None:
        super().__init__(quiet=not verbose)
        self.callbacks = [] if callbacks is None else keras.tree.flatten(callbacks)
        self.validation, self._has_watched = validation, False
        for callback in self.callbacks:
            self._require_fit(callback)

    def _require_fit(self, callback: Any) -> None:
        """Refuses a callback that cannot do its job."""
        name, monitor = type(callback).__name__, getattr(callback, "monitor", None)
        if not isinstance(callback, stock.Callback):
            raise InputError(f"callbacks takes Keras callbacks, but has {callback!r}.")
        for kind, reason in _REFUSED.items():
            if isinstance(callback, kind):
                raise InputError(f"{name} {reason}")
        if not (isinstance(monitor, str) and getattr(callback, "save_best_only", True)):
            return
        # One of the user's own may add a metric to the logs.
        are_stock = all(type(each).__module__.startswith("keras.") for each in self.callbacks)
        is_logged = monitor in METRICS if are_stock else monitor.startswith("val_")
        if not (self.validation and is_logged):
            raise InputError(
                f"{name} monitors {monitor!r}, but figures of the training data are private, and "
                f"callbacks get only {' and '.join(METRICS)}. Give it validation_data, with "
                'public="validation", and one of those to monitor.'
            )
        if monitor == "val_accuracy" and getattr(callback, "mode", None) == "auto":
            callback.mode = "max"  # Keras would look for it among the model's compiled metrics.

    def check(self, run: Run) -> None:
        """Refuses validation data that is not public, and learns what the run will train with."""
        self.settings = run.training
        if self.validation:
            self.validation.require_public(run)

    def watch(self, member: int, initial: Path, schema: Schema) -> Watch:
        self._has_watched = True
        return KerasWatch(self, initial, schema) if self.callbacks or self.validation else Watch()

    def warn_if_unwatched(self) -> None:
        if (self.callbacks or self.validation) and not self._has_watched:
            _LOG.warning(
                "This run was finished already, so nothing was trained, called back or validated. "
                "Its history is that of the first call."
            )


class KerasWatch(Watch):
    """Shows one training to a session's callbacks, and keeps its history.

    An epoch ends at the first checkpoint that completes it. Where there are fewer checkpoints
    than epochs, each checkpoint ends one. `initial` is the untrained network's folder, and the
    history is kept beside it, for a resume.
    """

    def __init__(self, session: Session, initial: Path, schema: Schema) -> None:
        self._session, self._path = session, initial.with_name("history.json")
        self._network, self._measurer = Network.load(initial), None
        self._model, self._variables = self._network.model, self._network.model.trainable_variables
        if session.validation:
            save_all(records := session.validation.records(schema), initial.with_name(_FOLDER))
            self._measurer = Measurer(self._network, records, schema, initial.parent)
        self._rows = files.read_json(self._path)["rows"] if self._path.exists() else []
        plan, most = session.budget.plan, session.settings.recipe.num_checkpoints
        epochs = max(1, min(round(plan.steps * plan.sampling_prob), most))
        self._ends = sorted(CheckpointManager.schedule(plan.steps, epochs))
        self._shown = {self._digest(): 0}  # The step of each set of weights that callbacks saw.

        self._model.optimizer = self._model.train_function = None  # TensorBoard looks at both.
        self._model.stop_training = False
        sizes = {"epochs": len(self._ends), "steps": math.ceil(plan.steps / epochs), "verbose": 0}
        self._callbacks = stock.CallbackList(session.callbacks, model=self._model, **sizes)
        self._callbacks.on_train_begin()
        self._replay(CheckpointManager(initial.with_name("checkpoints")))
        self._begin_epoch()

    def _replay(self, checkpoints: CheckpointManager) -> None:
        """Reminds EarlyStopping of the epochs before a resume, which are released already."""
        stoppers = [c for c in self._session.callbacks if isinstance(c, stock.EarlyStopping)]
        for epoch, row in enumerate(self._rows if stoppers else ()):
            if checkpoint := checkpoints.load(row["step"]):
                self._show(checkpoint)
                logs = {k: math.nan if v is None else v for k, v in row.items() if k in METRICS}
                for stopper in stoppers:
                    stopper.on_epoch_end(epoch, logs)

    def _show(self, checkpoint: Checkpoint) -> None:
        _assign(self._network, checkpoint)
        self._shown[self._digest()] = checkpoint.step

    def _begin_epoch(self) -> None:
        self._start = self._rows[-1]["step"] if self._rows else 0
        if self._start < self._ends[-1] and not self._model.stop_training:
            self._callbacks.on_epoch_begin(len(self._rows))

    def stops_at(self, checkpoint: Checkpoint) -> bool:
        step, session = checkpoint.step, self._session
        if not (self._model.stop_training or any(self._start < end <= step for end in self._ends)):
            return False
        # All at once, since a step's own time would hint at the secret size of its batch.
        for batch in range(step - self._start):
            self._callbacks.on_train_batch_begin(batch)
            self._callbacks.on_train_batch_end(batch, {})
        self._show(checkpoint)
        logs = self._measurer.metrics(session.settings.loss.loss) if self._measurer else {}
        session.figures = "".join(f", {name} {value:.4f}" for name, value in logs.items())
        row = {"step": step, "epoch": step * session.budget.plan.sampling_prob}
        self._rows.append(row | {k: v if math.isfinite(v) else None for k, v in logs.items()})
        files.write_json(self._path, {"rows": self._rows})
        self._callbacks.on_epoch_end(len(self._rows) - 1, logs)
        self._begin_epoch()
        return bool(self._model.stop_training)

    def conclude(self, network: Network, checkpoints: CheckpointManager) -> dict[str, Any]:
        """If a callback has put earlier weights back, that checkpoint becomes the last."""
        before = self._digest()
        last_row = self._rows[-1] if self._rows else {}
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
        steering = "whatever the callbacks used to decide when to stop"
        facts = [steering] if self._session.callbacks else []
        if self._measurer is not None:
            facts.insert(0, "the validation data: its records have NO protection")
            found["history"] = {name: [row.get(name) for row in self._rows] for name in last_row}
        return {**found, "public_facts": facts}

    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(v.numpy().tobytes() for v in self._variables)).digest()


def _assign(network: Network, checkpoint: Checkpoint) -> None:
    for variable, value in zip(network.head.trainable_variables, checkpoint.weights, strict=True):
        variable.assign(value)

"""`fit` and `tune`. They run the same components, ledger and checks as the commands."""

import contextlib
import dataclasses
import functools
import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import keras

from tfdpsc.api import callbacks as keras_callbacks
from tfdpsc.api import display
from tfdpsc.api.arguments import prepared, reading_apart
from tfdpsc.api.session import Session
from tfdpsc.api.validation import Validation
from tfdpsc.classifier import Classifier, Location
from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.for_python import ARGUMENTS, for_python
from tfdpsc.components.given_data import data_to_train_on
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import public_search, standard
from tfdpsc.components.pipelines.dry_run import Forecast, forecast_of
from tfdpsc.components.pipelines.run import Request, run_pipeline
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, naming_arguments
from tfdpsc.privacy.settings import SearchSpace
from tfdpsc.training.settings import is_given

Model: TypeAlias = keras.Model | Location | None

_LOG = logging.getLogger(__name__)


@overload
def fit(
    model: Model, x: Any, y: Any = None, *, dry_run: Literal[True], **options: Any
) -> Forecast: ...


@overload
def fit(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    l2_norm_clip: float | None = None,
    learning_rate: float | None = None,
    optimizer: keras.Optimizer | str | None = None,
    loss: keras.Loss | Callable[[Any, Any], Any] | str | None = None,
    class_weights: Mapping[Any, float] | Sequence[str] | None = None,
    validation_data: Any = None,
    public: Sequence[str] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: int = 1,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    dry_run: Literal[False] = False,
    **options: Any,
) -> Classifier: ...


@for_python
def fit(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | None = None,
    delta: float | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    l2_norm_clip: float | None = None,
    learning_rate: float | None = None,
    optimizer: keras.Optimizer | str | None = None,
    loss: keras.Loss | Callable[[Any, Any], Any] | str | None = None,
    class_weights: Mapping[Any, float] | Sequence[str] | None = None,
    validation_data: Any = None,
    public: Sequence[str] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    verbose: int = 1,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Classifier | Forecast:
    """Trains a copy of `model` with DP-SGD.

        classifier = tfdpsc.fit(model, x, y, epsilon=3)
        classifier.calibrate(x_held_out, y_held_out, target_risk=0.05).export("serving")

    A setting that is left as None follows the model, the number of records and ε.

    Args:
        model: A Keras model; anything that `--model` takes; or None for the data's default. One
            that was fitted, adapted or loaded needs `weights="reset"` or `weights="public"`.
        x: An array; a dict or a list of arrays, for a model with several inputs; a DataFrame; a
            finite `tf.data.Dataset` or `PyDataset` of (x, y); or a path that `--data` takes.
        y: The labels or, for a table, the label column's name.
        epsilon: The budget for training and calibration together, 3 by default. `math.inf` trains
            without privacy.
        delta: By default 1e-5, or the largest power of ten below 1/N if that is smaller.
        epochs: Expected passes over the data. `steps` may be given in its place.
        batch_size: The expected size of a batch. DP-SGD does best with large ones.
        l2_norm_clip: The largest gradient norm that one record, or one person, may contribute.
        learning_rate: For an optimizer that is given by name.
        optimizer: A Keras optimizer, with or without a schedule, or the name of one. A fresh copy
            steps on the noised gradients.
        loss: A Keras loss, its name, or a function of (y_true, y_pred) that gives one value for
            each example. y_pred is what the model outputs. By default cross-entropy.
        class_weights: A public weight by class, or "balanced", which pays for noisy counts.
        validation_data: Labelled records, as (x, y), to measure each epoch on. They get no
            protection, so they need `public="validation"`.
        public: What needs no protection.
        callbacks: Keras callbacks. They see the step, noised weights, `val_loss` and
            `val_accuracy`. A run that one stops early is still charged for its whole plan.
        verbose: 0 shows no progress.
        classes: Class names, taken as public.
        schema: For a DataFrame, what `--schema` takes.
        groups: Each row's person, which makes the person the unit of privacy. "none" declares that
            each row is a different person's, whatever the data suggests.
        output_dir: Keeps the run, so that it can be resumed and loaded. By default it lives in a
            private temporary folder that goes with the classifier.
        dry_run: Spend nothing, and return the `Forecast` of the noise, the steps and the time.
        **options: Any other flag of `tfdpsc train` by its name. All of `x` is trained on unless
            `calibration_fraction` holds some out.

    Raises:
        InputError: An argument is wrong, or the model cannot be trained privately.
        UnmetError: The budget does not fit in the ledger, or the training diverged.
    """
    declared = [public] if isinstance(public, str) else list(public or ())
    validation = Validation.declared(validation_data, "validation" in declared, y, groups)
    callbacks = keras_callbacks.checked(callbacks, validation is not None)
    named = {
        "epsilon": epsilon,
        "delta": delta,
        "epochs": epochs,
        "batch_size": batch_size,
        "l2_norm_clip": l2_norm_clip,
        "learning_rate": learning_rate,
        "optimizer": optimizer,
        "loss": loss,
        "class_weights": class_weights,
        "public": [name for name in declared if name != "validation"],
    }
    reading, options = reading_apart(options)
    source, settings = prepared(model, options | {k: v for k, v in named.items() if v is not None})
    data = data_to_train_on(model, x, y, classes, schema, groups, reading)
    session = Session(standard.wire_training, verbose, callbacks, validation)
    if not dry_run:
        return trained(session, data, source, settings, output_dir)
    folder = None if output_dir is None else Path(output_dir).expanduser()
    with tempfile.TemporaryDirectory(prefix="tfdpsc-") as scratch, session:
        request = Request(folder or Path(scratch), data, source, settings, "train", session.wire)
        found = forecast_of(request, session)
    problems = [naming_arguments(problem, ARGUMENTS) for problem in found.problems]
    found = dataclasses.replace(found, problems=problems)
    if verbose:
        print(display.forecast_text(found))
    return found


@for_python
def tune(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    epsilon: float | None = None,
    trials: int = SearchSpace.trials,
    learning_rates: Sequence[float] = (),
    l2_norm_clips: Sequence[float] = (),
    batch_sizes: Sequence[int] = (),
    step_counts: Sequence[int] = (),
    public_data: Any = None,
    verbose: int = 1,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    **options: Any,
) -> Classifier:
    """Searches learning rate, clip norm, batch size and steps, and returns the best classifier.

    A list that is left out is a few values around the default. The other arguments are those of
    `fit`, without validation data, callbacks and the dry run.

    Args:
        epsilon: The budget for the whole search, the model and its calibration.
        trials: The mean of the secret number of trials or, on public data, their number.
        public_data: Labelled records like the private ones that need no protection, as (x, y).
            The search then runs on them for free, and only its winner is trained on `x`.
    """
    lists = (learning_rates, l2_norm_clips, batch_sizes, step_counts)
    space = SearchSpace(trials, *map(tuple, lists))  # type: ignore[arg-type]
    if unusable := sorted(options.keys() & {"validation_data", "callbacks", "dry_run"}):
        raise InputError(f"A search takes no {unusable[0]}, as its trials are secret. Use `fit`.")
    reading, options = reading_apart(options)
    source, settings = prepared(model, {**options, "epsilon": epsilon})
    if settings.method.training != "plain":
        raise InputError("A search trains one plain model. Use a method that needs no other.")
    if is_given(settings.recipe.optimizer) and settings.recipe.learning_rate is None:
        raise InputError(
            "A search sets the rate and the steps, so the optimizer can have no schedule of its "
            "own. Give it a constant rate, and use --schedule."
        )
    wire: standard.Wire = functools.partial(standard.wire_training, space=space)
    if public_data is not None:
        public = Validation.of(public_data, y, groups, "public_data")
        records = data_to_train_on(
            model, public.x, public.y, classes, schema, public.groups, reading
        )
        wire = functools.partial(_wire_best, space, public, records)
    data = data_to_train_on(model, x, y, classes, schema, groups, reading)
    return trained(Session(wire, verbose), data, source, settings, output_dir)


def _wire_best(
    space: SearchSpace,
    public: Validation,
    records: GivenData | Source,
    runner: Runner,
    data: standard.Data,
    model: ModelSource,
    settings: Settings,
) -> RunState:
    """Searches on public data, and wires a training with the best trial's settings."""
    trials = public_search.search(
        runner, records, data, model, settings, space, public.require_public
    )
    best = {**settings.options(), "epochs": None, **public_search.options_of(trials[0])}
    state = standard.wire_training(runner, data, model, Settings.of(best))
    return dataclasses.replace(state, has_public_data=True)


def trained(
    session: Session,
    data: GivenData | Source,
    source: ModelSource,
    settings: Settings,
    output_dir: Location | None,
) -> Classifier:
    """Runs a training stage. Not part of the public interface."""
    folder = Path(output_dir or tempfile.mkdtemp(prefix="tfdpsc-")).expanduser()
    with contextlib.ExitStack() as cleanup:
        if output_dir is None:
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        request = Request(folder, data, source, settings, "train", session.wire)
        try:
            with session:
                run_pipeline(request, Chief(settings.distribution.group()), session)
        except BaseException:
            if output_dir is None and any(folder.glob("pipeline/**/weights-*.npz")):
                cleanup.pop_all()
                _LOG.warning(
                    "This run's budget is spent, so its folder is kept. To carry on for free, call "
                    "again with output_dir=%r. It holds your records: delete it when you are done.",
                    str(folder),
                )
            raise
        session.warn_if_unwatched()
        classifier = Classifier(folder)
        weakref.finalize(classifier, cleanup.pop_all().close)
    return classifier

"""The functions that train. They run the same pipeline as the commands."""

import logging
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

import keras
import numpy as np

from tfdpsc.api.arguments import options_in, pipeline_of, prediction_rows, warn_of_low_rate
from tfdpsc.api.callbacks import Session, Validation
from tfdpsc.api.classifier import Classifier, Location
from tfdpsc.components import tuner
from tfdpsc.components.for_python import ARGUMENTS, for_python
from tfdpsc.components.pate import Voters
from tfdpsc.components.progress import forecast_text
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings, peel
from tfdpsc.components.workers import Chief
from tfdpsc.components.workflow import Forecast, Training
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, UnmetError, naming_arguments
from tfdpsc.pate.teachers import Teachers
from tfdpsc.privacy.pate import ABSTAINS, Aggregator
from tfdpsc.privacy.report import Privacy
from tfdpsc.privacy.settings import SearchSpace, Voting
from tfdpsc.training.settings import is_object

Model: TypeAlias = keras.Model | Location | None

_LOG = logging.getLogger(__name__)


@overload
def fit(
    model: Model, x: Any, y: Any = None, *, dry_run: Literal[True], **options: Any
) -> Forecast: ...


@overload
def fit(
    model: Model, x: Any, y: Any = None, *, dry_run: Literal[False] = False, **options: Any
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
    options = options_in(locals())
    declared = [public] if isinstance(public, str) else list(public or ())
    if (validation_data is not None) != ("validation" in declared):
        raise InputError(
            "validation_data is read with no noise, and can steer the training, so its records "
            'have NO protection. Say so with public="validation", which needs validation_data.'
        )
    validation = None if validation_data is None else Validation(validation_data, y, groups)
    session = Session(verbose, callbacks, validation)
    options["public"] = [name for name in declared if name != "validation"]
    pipeline = pipeline_of(model, x, y, options)
    pipeline.extra_checks += [session.check, warn_of_low_rate]
    if not dry_run:
        return _trained(pipeline, session, output_dir)
    with session, tempfile.TemporaryDirectory() as scratch:
        pipeline.folder = Path(output_dir or scratch).expanduser()
        forecast = pipeline.forecast(session)
    forecast.problems[:] = [naming_arguments(problem, ARGUMENTS) for problem in forecast.problems]
    if verbose:
        print(forecast_text(forecast))
    return forecast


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
    options, lists = options_in(locals()), (learning_rates, l2_norm_clips, batch_sizes, step_counts)
    space = SearchSpace(trials, *map(tuple, lists))  # type: ignore[arg-type]
    if unusable := sorted(options.keys() & {"validation_data", "callbacks", "dry_run"}):
        raise InputError(f"A search takes no {unusable[0]}, as its trials are secret. Use `fit`.")
    pipeline = pipeline_of(model, x, y, options, space if public_data is None else None)
    tuner.require_plain(pipeline.settings)
    recipe = pipeline.settings.recipe
    if is_object(recipe.optimizer) and recipe.learning_rate is None:
        raise InputError(
            "A search sets the rate and the steps, so the optimizer can have no schedule of its "
            "own. Give it a constant rate, and use --schedule."
        )
    if public_data is not None:
        public = Validation(public_data, y, groups, "public_data")
        alike = pipeline_of(model, public.x, public.y, options | {"groups": public.groups})

        def search(run: Run) -> None:
            best, *_ = tuner.search_in_public(run, alike.reader.data, space, public.require_public)
            chosen = {**run.training.options(), "epochs": None, **tuner.options_of(best)}
            run.training, run.has_public_data = Settings.of(chosen), True

        pipeline.preparations.append(search)
    return _trained(pipeline, Session(verbose), output_dir)


class Committee:
    """Teachers behind a noisy vote. Make one with `fit_teachers`.

    Only its answers are private. The object holds the teachers, so guard it like the data.

    Attributes:
        privacy: The guarantee for all the answers that it will ever give.
        classes: The class names, by index.
    """

    def __init__(
        self, teachers: Teachers, aggregator: Aggregator, schema: Schema, privacy: Privacy
    ) -> None:
        self.privacy, self.classes = privacy, schema.classes
        self._teachers, self._aggregator, self._schema = teachers, aggregator, schema
        self._lock = threading.Lock()

    @property
    def is_exhausted(self) -> bool:
        """Whether a cap is reached."""
        return self._aggregator.is_exhausted

    @for_python
    def predict(self, x: Any) -> np.ndarray:
        """Returns a class index for each row, or −1 where it abstains or the budget has run out.

        Raises:
            UnmetError: The budget had run out before this call.
        """
        rows = prediction_rows(x, self._schema)
        with self._lock:
            if self.is_exhausted:
                raise UnmetError("This committee's budget is spent. A new one is a new spend.")
            answers = np.full(len(rows.is_blank), ABSTAINS)
            asked = np.flatnonzero(~rows.is_blank)
            for row, votes in zip(asked, self._teachers.votes(rows.records), strict=True):
                if not self.is_exhausted:
                    answers[row] = self._aggregator.answer(votes)
        return answers


@for_python
def fit_pate(
    model: Any,
    x: Any,
    y: Any,
    public_x: Any,
    *,
    teacher: Any = None,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    verbose: int = 1,
    **options: Any,
) -> Classifier:
    """Trains a copy of `model` as PATE's student. The other arguments are those of `fit`.

    Args:
        public_x: Unlabelled inputs that need no protection, in any form that `x` may have.
        teacher: What `model` may be, or an unfitted object with `fit` and `predict`. By default
            the same as `model`.
        **options: Any flag of `tfdpsc pate` by its name, such as `teachers=250`.
    """
    voting, options = peel(Voting, options_in(locals()))
    pipeline = pipeline_of(model, x, y, options, None, (teacher, voting), public_x)
    return _trained(pipeline, Session(verbose), output_dir)


@for_python
def fit_teachers(
    teacher: Any,
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    **options: Any,
) -> Committee:
    """Trains teachers that answer queries privately, until the caps that `epsilon` fixes.

    The caps are charged now, to `ledger` if one is given. The arguments are those of `fit_pate`.
    """
    voting, options = peel(Voting, options_in(locals()))
    pipeline = pipeline_of(teacher, x, y, options, None, (teacher, voting))
    with tempfile.TemporaryDirectory(prefix="tfdpsc-") as folder:
        pipeline.folder = Path(folder)
        paid = pipeline.perform()
    (voters,) = pipeline.trainers
    assert isinstance(voters, Voters) and voters.made is not None
    return Committee(*voters.made, paid["schema"], paid["privacy"])


def _trained(pipeline: Training, session: Session, output_dir: Location | None) -> Classifier:
    """Trains in `output_dir`, or else in a temporary folder that goes with the classifier."""
    folder = pipeline.folder = Path(output_dir or tempfile.mkdtemp(prefix="tfdpsc-")).expanduser()
    try:
        with session:
            pipeline.perform(session, Chief(pipeline.settings.distribution.group()))
    except BaseException:
        if not output_dir and any(folder.glob("pipeline/**/weights-*.npz")):
            _LOG.warning(
                "This run's budget is spent, so its folder is kept. To carry on for free, call "
                "again with output_dir=%r. It holds your records: delete it when you are done.",
                str(folder),
            )
        elif not output_dir:
            shutil.rmtree(folder, ignore_errors=True)
        raise
    session.warn_if_unwatched()
    classifier = Classifier(folder)
    if not output_dir:
        weakref.finalize(classifier, shutil.rmtree, folder, ignore_errors=True)
    return classifier

"""A rehearsal on made-up rows, so that whatever can fail does so before the first spend.

The pipeline's own components plan and run again, in a temporary folder with a ledger of its own. So
the model, the loss, the engine, the precision and the methods are the real ones, and nothing
reaches the real ledger or a shareable file.
"""

import contextlib
import copy
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import runtime
from tfdpsc.components import example_gen, feasibility, keys
from tfdpsc.components.cache import Properties
from tfdpsc.components.inputs import MemoryData
from tfdpsc.components.run import Job, Observer, Run
from tfdpsc.components.settings import PublicData, Settings
from tfdpsc.data.reading import read
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.source import Fractions, InMemory
from tfdpsc.errors import InputError, UnmetError, cause_of, reraise_shortage
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.charge import Reason, StepNoise, free
from tfdpsc.privacy.events import BestOf, Gaussian
from tfdpsc.privacy.ledger import Terms
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings

if TYPE_CHECKING:
    from tfdpsc.components.pipeline import Pipeline

STEPS, _TEACHERS = 2, 2
_ROWS, _PROBE_ROWS = 32, 256


class NotServable(UnmetError):
    """The model trains and scores, but its export cannot be written or is not valid."""


def rehearse(pipeline: "Pipeline", run: Run) -> Iterator[str]:
    """Tries a training, the scores, the export and its validation. Trained models are used as is.

    One that cannot be exported may still be calibrated, with a warning.

    Raises:
        InputError: The model cannot be trained or scored.
        NotServable: It cannot be exported.
    """
    settings = Settings(
        method=run.settings.method,
        loss=run.settings.loss,
        scoring=run.settings.scoring,
        public=PublicData(public_data=run.settings.public.public_data),
    )

    def make(job: Job) -> Properties:
        with (
            runtime.logger_silenced("tfdpsc"),  # What is worth saying will be said by the real run.
            tempfile.TemporaryDirectory(dir=job.folders["passed"]) as folder,
            Run(Path(folder), settings, stage := _Stage()).locked() as scratch,
        ):
            _perform(pipeline, run, scratch, stage)
        return {}

    models = [model.execution.description() for model in run.models]
    subject = (settings, run.settings.recipe.engine, *models)
    try:
        run.cached(keys.REHEARSAL, make, examples=run.examples, subject=subject).execution.finish()
    except NotServable as error:
        reraise_shortage(error)
        if pipeline.stage == "export" or not run.is_trained:
            raise
        yield str(error)


def _perform(pipeline: "Pipeline", real: Run, run: Run, stage: "_Stage") -> None:
    with stage.explaining(InputError):
        _plan_training(pipeline, real, run)
        if run.names:  # Teachers with no student have nothing to calibrate or export.
            pipeline.calibrator.plan(run)
        run.reserve(Terms(run.budget.budget.delta, run.budget.budget.accountant))
        (run.decision or run.models[0]).execution.finish()
    if run.names:
        with stage.explaining(NotServable):
            pusher = copy.copy(pipeline.pusher)
            pusher.destination = None
            pusher.push(run)


def _plan_training(pipeline: "Pipeline", real: Run, run: Run) -> None:
    """Plans the real run's training in `run`, with stand-ins for the records and the budget."""
    declared, schema = feasibility.schemas(real)
    schema = schema if real.schema.is_done else _schema_like(schema, declared)
    data = MemoryData(_dataset(schema, real.examples["unit"] == "person"))
    seeded = PrivacySettings(insecure_seed=0)
    run.examples = example_gen.split(run, data, Fractions(0.25, 0.0), 1, privacy=seeded)
    run.budget = real.budget.unpaid(budget=_budget_like(real.budget.budget).to_json())
    for name in {"source", "training", "description", "names"} & vars(real).keys():
        setattr(run, name, getattr(real, name))
    if real.schema.is_done:
        run.schema = real.schema.unpaid()
    else:
        pipeline.splitter.plan_schema(run)
    first = real.models[0]
    model = first.unpaid() if first.is_done else pipeline.trainers[0].rehearsed(schema).plan(run)
    # Members differ only in their seeds, or in SelectiveNet's coverage, so one stands for all.
    is_selective_net = run.settings.method.training == "sn"
    run.models = (model,) * (len(real.models) if is_selective_net else min(len(real.models), 2))


def _schema_like(exact: Schema, declared: Schema) -> Schema:
    """Returns a schema of the same shape that can be stored: all that is undeclared is made up."""

    def column_like(column: Column, public: Column) -> Column:
        if public.is_complete:
            return public
        knots = column.knots and tuple(map(float, range(len(column.knots))))
        names = column.categories and tuple(f"value {n}" for n in range(len(column.categories)))
        return dataclasses.replace(
            public, type=column.type, knots=knots, categories=names, buckets=column.buckets
        )

    invented = {
        "classes": declared.classes or tuple(f"class {n}" for n in range(len(exact.classes))),
        "columns": tuple(map(column_like, exact.columns, declared.columns)),
    }
    return Schema(**{**vars(exact), **invented})


def inputs(schema: Schema) -> Any:
    """Returns a few random rows, as a user would pass them in Python."""
    rows = schema.synthetic_inputs(_ROWS)
    if isinstance(rows, dict) and schema.arrays:
        return {array.name: rows[array.tensor_name] for array in schema.arrays}
    if isinstance(rows, dict):
        return {column.name: rows[column.tensor_name] for column in schema.columns}
    return rows.astype(schema.dtype)


def _dataset(schema: Schema, has_people: bool) -> Dataset:
    """Returns those rows with labels, and with the whole schema declared."""
    labels = np.resize(np.array(schema.classes, object), _ROWS)
    people = (np.arange(_ROWS) // 2).astype(str).astype(object) if has_people else None
    records = Records(read(InMemory(inputs(schema)), schema).records.x, labels, people)
    return Dataset(records, None, schema, ())


def _budget_like(real: Budget) -> Budget:
    """Returns a budget of a few steps, with the real batch size, clip norm and noise.

    It is seeded, so a rehearsal repeats, and all that it writes is marked as not private.
    """
    plan = dataclasses.replace(real.plan, steps=STEPS, sampling="poisson", sampling_prob=1.0)
    release = Gaussian(real.calibration.noise_multiplier)
    short = dataclasses.replace(
        real,
        plan=plan,
        partitioned=False,
        discovery=real.discovery and release,
        calibration=release,
        insecure_seed=0,
    )
    if short.search:
        return dataclasses.replace(short, search=BestOf((plan.event,), 1.01), candidates=(plan,))
    if short.aggregation:  # Teachers of random labels would never be confident.
        vote = Aggregation("gnmax", _TEACHERS, _ROWS, _ROWS, noise=1.0)
        return dataclasses.replace(short, aggregation=vote)
    return short


class _Stage(Observer):
    """Knows how far a rehearsal has come, to say where it failed."""

    activity = "Starting"

    def began(self, activity: str) -> None:
        self.activity = activity

    @contextlib.contextmanager
    def explaining(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's layers can raise anything.
            is_ours = isinstance(error, InputError | UnmetError)
            cause = error if is_ours else f"{cause_of(error)} Change the model, or report this bug."
            raise kind(
                f"A rehearsal on made-up rows failed at the step {self.activity!r}. {cause}"
            ) from error


def timings(run: Run) -> tuple[str, float, float]:
    """Returns the engine, and the seconds for the frozen features and for one member's steps."""
    import tensorflow as tf

    from tfdpsc.selection.losses import CrossEntropy
    from tfdpsc.training import loop
    from tfdpsc.training.batches import Units
    from tfdpsc.training.optimizer import PrivateOptimizer

    examples, plan = run.examples, run.budget.budget.plan
    schema = examples.exact_schema()
    network, inputs = run.source.build(schema), schema.synthetic_inputs(_PROBE_ROWS)
    front = tf.function(network.frozen_features, autograph=False)
    features = front(inputs).numpy()
    started = time.perf_counter()
    front(inputs)
    front_seconds = (time.perf_counter() - started) * examples.nominal_size("train") / _PROBE_ROWS

    rows_per_unit = 1 if examples["unit"] == "record" else run.training.recipe.max_rows_per_group
    objective, randomness = CrossEntropy(network.num_classes), Randomness()
    recipe = run.training.recipe.completed(plan, run.budget["family"])
    engine = loop.engine_for(network.head, objective, plan, recipe, rows_per_unit)
    optimizer = PrivateOptimizer(network.head, recipe, StepNoise(free(plan, Reason.SYNTHETIC_ROWS)))
    units = Units(features, np.zeros(_PROBE_ROWS, int), np.ones(1), None, rows_per_unit)
    size = max(1, round(min(plan.expected_batch_size, 16 * engine.chunking.size)))
    batch = units.batch(np.arange(size) % _PROBE_ROWS, objective, 0.0, randomness)
    for _ in range(2):  # The first round warms up.
        started = time.perf_counter()
        clipped = engine.clipped_sum(features, batch)
        clipped.fetch()  # A GPU is still at work until something is read back.
        middle = time.perf_counter()
        optimizer.step(clipped.gradients, 0.0)
        step = (middle - started) * plan.expected_batch_size / size + time.perf_counter() - middle
    return engine.name, front_seconds, step * plan.steps

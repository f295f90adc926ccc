"""A rehearsal on made-up rows, so that whatever can fail does so before the first spend.

The pipeline's own components plan and run again, in a temporary folder with a ledger of its own. So
the model, the loss, the engine, the precision and the methods are the real ones, and nothing
reaches the real ledger or a shareable file.
"""

import dataclasses
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import runtime
from tfdpsc.components import budget_splitter, example_gen, feasibility, keys
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.inputs import MemoryData
from tfdpsc.components.publishing import Pusher
from tfdpsc.components.run import Job, Observer, Properties, Run
from tfdpsc.components.settings import PublicData, Settings
from tfdpsc.components.trainer import Trainer
from tfdpsc.data.reading import read
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.source import Fractions, InMemory
from tfdpsc.errors import InputError, UnmetError, cause_of, shortage_behind
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.charge import Reason, StepNoise, free
from tfdpsc.privacy.events import BestOf, Gaussian
from tfdpsc.privacy.ledger import Terms
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings

STEPS, _TEACHERS = 2, 2
_ROWS, _PROBE_ROWS = 32, 256


def rehearse(run: Run, exports: bool, trainers: Sequence[Trainer]) -> Iterator[str]:
    """Tries a training, the scores, the export and its validation. Trained models are used as is.

    Unless the run `exports`, a trained model that cannot be exported gets only a warning.

    Raises:
        InputError: The model cannot be trained or scored.
        UnmetError: It cannot be exported.
    """
    asked = run.settings
    public = PublicData(public_data=asked.public.public_data)
    settings = Settings(method=asked.method, loss=asked.loss, scoring=asked.scoring, public=public)
    stage = _Stage()

    def make(job: Job) -> Properties:
        with (
            runtime.logger_silenced("tfdpsc"),  # What is worth saying will be said by the real run.
            tempfile.TemporaryDirectory(dir=job.folders["passed"]) as folder,
            Run(Path(folder), settings, stage).locked() as scratch,
        ):
            _plan_training(run, scratch, trainers)
            if run.names:  # Teachers with no student have nothing to calibrate or export.
                Calibrator.plan(scratch)
            scratch.reserve(Terms(run.budget.budget.delta, run.budget.budget.accountant))
            (scratch.decision or scratch.models[0]).execution.finish()
            if run.names:
                Pusher.push(scratch)
        return {}

    subject = (settings, asked.recipe.engine, *(one.execution.description() for one in run.models))
    try:
        run.cached(keys.REHEARSAL, make, examples=run.examples, subject=subject).execution.finish()
    except Exception as error:  # The user's layers can raise anything.
        is_ours = isinstance(error, InputError | UnmetError)
        cause = error if is_ours else f"{cause_of(error)} Change the model, or report this bug."
        message = f"A rehearsal on made-up rows failed at the step {stage.activity!r}. {cause}"
        if stage.activity not in (keys.EXPORT.activity, keys.VALIDATION.activity):
            raise InputError(message) from error
        if exports or not run.is_trained or shortage_behind(error):
            raise UnmetError(message) from error
        yield message


def _plan_training(real: Run, run: Run, trainers: Sequence[Trainer]) -> None:
    """Plans the real run's training in `run`, with stand-ins for the records and the budget."""
    declared, schema = feasibility.schemas(real)
    schema = schema if real.schema.is_done else _schema_like(schema, declared)
    labels = np.resize(np.array(schema.classes, object), _ROWS)
    people = (np.arange(_ROWS) // 2).astype(str).astype(object)
    x = read(InMemory(inputs(schema)), schema).records.x
    records = Records(x, labels, people if real.examples["unit"] == "person" else None)
    data = MemoryData(Dataset(records, None, schema))
    seeded = PrivacySettings(insecure_seed=0)
    run.examples = example_gen.split(run, data, Fractions(0.25, 0.0), 1, privacy=seeded)
    run.budget = real.budget.unpaid(budget=_budget_like(real.budget.budget).to_json())
    for name in {"source", "training", "description", "names", "fixed_classes"} & vars(real).keys():
        setattr(run, name, getattr(real, name))
    run.schema = real.schema.unpaid() if real.schema.is_done else budget_splitter.discovery(run)
    first = real.models[0]
    model = first.unpaid() if first.is_done else trainers[0].rehearsed(schema).plan(run)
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


def training_time(run: Run) -> tuple[str, float]:
    """Returns the engine, and about how many seconds the members that are left will take."""
    if not (untrained := sum(not model.is_done for model in run.models)):
        return run.models[0]["engine"], 0.0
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
    return engine.name, front_seconds + step * plan.steps * untrained

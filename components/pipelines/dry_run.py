"""Says what a run would do, and spends nothing."""

import dataclasses
import tempfile
import time
from pathlib import Path

import numpy as np

from tfdpsc.components.orchestration.component import Observer
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import calibration, preflight, spending
from tfdpsc.components.pipelines.run import Request
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.charge import Reason, StepNoise, free
from tfdpsc.privacy.ledger import FolderLedger
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.report import Privacy

_PROBE_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Forecast:
    """What a dry run found.

    Attributes:
        privacy: The guarantee, the noise and the steps that the run would have.
        family: A built-in model's name, `backbone` or `imported`.
        engine: The clipping engine.
        seconds: For training alone. 0 where the model is already trained.
        calibration_rows: The expected size of the calibration split.
        problems: What would stop the run.
        limit: The most that the folder, or its shared ledger, may spend in all.
    """

    privacy: Privacy
    family: str
    engine: str
    seconds: float
    calibration_rows: float
    problems: list[str]
    limit: float


def forecast_of(request: Request, observer: Observer) -> Forecast:
    """Spends nothing, and leaves no new folder."""
    with tempfile.TemporaryDirectory() as scratch:
        has_past = FolderLedger(request.output_dir).read().entries
        if not (has_past or (request.output_dir / "pipeline").exists()):
            request = dataclasses.replace(request, output_dir=Path(scratch))
        with request.wired(observer) as (runner, state):
            return forecast(runner, state, request.model, request.settings, request.stage)


def forecast(
    runner: Runner, state: RunState, model: ModelSource | None, settings: Settings, stage: str
) -> Forecast:
    budget, problems = runner.get(state.budget).budget, []
    total, limit = budget.epsilon, runner.account.widest().limit
    if stage != "train":
        state = calibration.wire_calibration(runner, state, settings)
        try:
            calibration.require_certifiable(runner, state, settings)
        except UnmetError as error:
            problems.append(str(error))
    try:
        after = spending.require_allowed(runner, state, settings)
        total, limit = after.epsilon, after.limit
        preflight.look_ahead(runner, state, model, settings, stage == "export")
    except UnmetError as error:
        problems.append(str(error))

    engine, front_seconds, run_seconds = (
        _probe(runner, state, model, settings, budget)
        if model
        else (runner.get(state.models[0])["engine"], 0.0, 0.0)
    )
    untrained = sum(not runner.is_cached(member) for member in state.models)
    return Forecast(
        Privacy.of(budget, budget.epsilon, total),
        runner.get(state.budget)["family"],
        engine,
        front_seconds * bool(untrained) + run_seconds * untrained,
        runner.get(state.calibration_examples).nominal_size("calibration"),
        problems,
        limit,
    )


def _probe(
    runner: Runner, state: RunState, model: ModelSource, settings: Settings, budget: Budget
) -> tuple[str, float, float]:
    """Times the front and the real step on synthetic rows."""
    import tensorflow as tf

    from tfdpsc.selection.losses import CrossEntropy
    from tfdpsc.training import loop
    from tfdpsc.training.batches import Units
    from tfdpsc.training.optimizer import PrivateOptimizer

    examples, plan = runner.get(state.examples), budget.plan
    schema = examples.exact_schema()
    network, inputs = model.build(schema), schema.synthetic_inputs(_PROBE_ROWS)
    front = tf.function(network.frozen_features, autograph=False)
    features = front(inputs).numpy()
    started = time.perf_counter()
    front(inputs)
    front_seconds = (time.perf_counter() - started) * examples.nominal_size("train") / _PROBE_ROWS

    rows_per_unit = 1 if examples["unit"] == "record" else settings.recipe.max_rows_per_group
    objective, randomness = CrossEntropy(network.num_classes), Randomness()
    recipe = settings.recipe.completed(plan, runner.get(state.budget)["family"])
    engine = loop.engine_for(network.head, objective, plan, recipe, rows_per_unit)
    optimizer = PrivateOptimizer(network.head, recipe, StepNoise(free(plan, Reason.MADE_UP_ROWS)))
    units = Units(features, np.zeros(_PROBE_ROWS, int), np.ones(1), None, rows_per_unit)
    size = max(1, round(min(plan.expected_batch_size, 16 * engine.chunk_size)))
    batch = units.batch(np.arange(size) % _PROBE_ROWS, objective, 0.0, randomness)
    for _ in range(2):  # The first round warms up.
        started = time.perf_counter()
        clipped = engine.clipped_sum(features, batch)
        clipped.fetch()  # A GPU is still at work until something is read back.
        middle = time.perf_counter()
        optimizer.step(clipped.gradients, 0.0)
        step = (middle - started) * plan.expected_batch_size / size + time.perf_counter() - middle
    return engine.name, front_seconds, step * plan.steps

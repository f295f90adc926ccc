"""The one DP-SGD loop."""

import dataclasses
import time
from collections.abc import Callable
from typing import Protocol

import keras
import numpy as np

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.adaptive_clip import AdaptiveClip
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, numbered, unnumbered
from tfdpsc.training.clipping.engines import Engine, make_engine
from tfdpsc.training.objective import Objective
from tfdpsc.training.optimizer import PrivateOptimizer
from tfdpsc.training.precision import computing_in
from tfdpsc.training.replicas import ReplicaGroup
from tfdpsc.training.settings import TrainingSettings


class Meter(Protocol):
    """The durable count of a run's steps whose results may have been seen."""

    def released(self) -> int: ...

    def advance(self, before: int, after: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Unmetered:
    """The meter of a run that needs no protection, or whose steps are recorded elsewhere."""

    start: int = 0

    def released(self) -> int:
        return self.start

    def advance(self, before: int, after: int) -> None:
        """Records nothing."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a run did. `updates` is below the plan's steps if saved steps were lost."""

    updates: int
    engine: str
    examples_per_second: float | None


def engine_for(
    model: keras.Model,
    objective: Objective,
    plan: Plan,
    recipe: TrainingSettings,
    rows_per_unit: int,
    replicas: int = 1,
) -> Engine:
    """Compiles the clipping step on synthetic data."""
    with computing_in(model, recipe.precision):
        return make_engine(
            recipe.engine,
            model,
            objective.loss,
            plan.l2_norm_clip,
            rows_per_unit=rows_per_unit,
            target_width=objective.target_width,
            expected_batch_size=plan.expected_batch_size / replicas,
        )


def train(
    model: keras.Model,
    units: Units,
    objective: Objective,
    plan: Plan,
    recipe: TrainingSettings,
    checkpoints: CheckpointManager,
    meter: Meter,
    randomness: Randomness,
    on_step: Callable[[int], None] = lambda step: None,
    epoch_key: str | None = None,
    team: ReplicaGroup | None = None,
    copy: Callable[[], keras.Model] | None = None,
) -> Outcome:
    """Trains `model` in place, or carries on from its checkpoints.

    Steps are counted as released before the checkpoint that holds them is written, and no count is
    ever used twice. Steps that died in memory were seen by nobody, so they are drawn anew for free.

    Args:
        model: Features to outputs.
        units: The training data.
        objective: The per-example loss.
        plan: Fixes sampling, clipping, noise and the number of steps.
        recipe: A completed recipe.
        checkpoints: Where weights are kept.
        meter: This run's entry in the ledger.
        randomness: For sampling and noise.
        on_step: Gets each step's number, and nothing that depends on the data.
        epoch_key: For shuffled epochs, a secret that is the same after a resume.
        team: The other devices and workers. `units` is then this worker's share.
        copy: Makes a model like `model`, for each further device.
    """
    team = team or ReplicaGroup()
    engine = team.engine(
        model,
        copy,
        lambda own: engine_for(own, objective, plan, recipe, units.rows_per_unit, team.replicas),
    )
    noise = team.noise_source(randomness)
    optimizer = PrivateOptimizer(model, plan, recipe, noise)
    released = max([meter.released(), *checkpoints.steps()])
    meter.advance(released, released)
    clip = AdaptiveClip(plan, noise)
    updates = _restore(model, optimizer, [objective.state, clip.state], checkpoints)
    team.synchronize()
    epoch_key = epoch_key or randomness.key().hex()
    saves = checkpoints.schedule(plan.steps, recipe.num_checkpoints)
    first_step, started = released + 1, 0.0

    for step in range(first_step, plan.steps + 1):
        progress = (step - 1) / plan.steps
        drawn = plan.draw_batch(len(units), step, randomness, epoch_key)
        batch = units.batch(drawn, objective, progress, randomness)
        clipped = engine.clipped_sum(units.features, clip.rescaled(batch))
        optimizer.step(clipped.gradients, recipe.rate_at(progress))
        team.synchronize()
        updates += 1

        clip.update(clipped, team.total)
        is_real = batch.row_weights > 0
        rows = batch.rows[is_real]
        objective.observe(rows, units.labels[rows], clipped.outputs[is_real], progress)
        if plan.statistic_share:
            by_row = np.nan_to_num(objective.statistic(clipped.outputs)) * batch.row_weights
            objective.receive(plan.release_statistic(by_row.sum(axis=1), noise, team.total))

        if step in saves:
            meter.advance(released, step)
            released = step
            state = {
                **numbered("optimizer", optimizer.get_state()),
                **objective.state,
                **clip.state,
            }
            checkpoints.save(Checkpoint(step, updates, _finite_weights(model)), state)
        if step == first_step:
            started = time.perf_counter()
        on_step(step)

    if updates == 0:
        raise UnmetError(
            f"All {plan.steps} steps of this run are spent, and none of their checkpoints is "
            f"intact. Restore {checkpoints.folder}, or delete its parent to train and pay again."
        )
    timed = (plan.steps - first_step) * plan.expected_batch_size
    speed = timed / (time.perf_counter() - started) if timed > 0 else None
    return Outcome(updates, engine.name, speed)


def _restore(
    model: keras.Model,
    optimizer: PrivateOptimizer,
    states: list[dict[str, np.ndarray]],
    checkpoints: CheckpointManager,
) -> int:
    """Loads the newest intact checkpoint, and returns the updates that it holds."""
    latest = checkpoints.latest()
    if latest is None:
        return 0
    checkpoint, state = latest
    checkpoints.discard_after(checkpoint.step)
    for variable, value in zip(model.trainable_variables, checkpoint.weights, strict=True):
        variable.assign(value)
    if state is not None:
        optimizer.set_state(unnumbered("optimizer", state))
        for own in states:
            own.update({name: state[name] for name in own.keys() & state.keys()})
    return checkpoint.updates


def _finite_weights(model: keras.Model) -> list[np.ndarray]:
    weights = [variable.numpy() for variable in model.trainable_variables]
    if not all(np.isfinite(weight).all() for weight in weights):
        raise UnmetError("Training diverged: the weights are not finite. Lower --learning_rate.")
    return weights

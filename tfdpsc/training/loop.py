"""The DP-SGD loop (Abadi et al., 2016): sample, clip, add noise, step.

Each step is one Gaussian mechanism on one sample of the units, as the charged plan has it. The
weights, and so every checkpoint, follow from those noisy sums alone.
"""

import dataclasses
import time
from collections.abc import Callable

import keras
import numpy as np

from tfdpsc.errors import UnmetError
from tfdpsc.privacy import sampling
from tfdpsc.privacy.charge import Charge, StepNoise
from tfdpsc.privacy.plan import Plan
from tfdpsc.training.adaptive_clip import AdaptiveClip
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, numbered, unnumbered
from tfdpsc.training.clipping.chunks import Engine
from tfdpsc.training.clipping.engines import make_engine
from tfdpsc.training.devices import computing_in
from tfdpsc.training.optimizer import PrivateOptimizer
from tfdpsc.training.replicas import ReplicaGroup
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Objective


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a run did. `updates` is below the plan's steps if it was stopped or lost steps."""

    updates: int
    engine: str
    examples_per_second: float | None
    uses_xla: bool = False


def engine_for(
    model: keras.Model,
    objective: Objective,
    plan: Plan,
    settings: TrainingSettings,
    rows_per_unit: int,
    replicas: int = 1,
) -> Engine:
    """Compiles the clipping step on synthetic data."""
    with computing_in(model, settings.precision):
        return make_engine(
            settings.engine,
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
    settings: TrainingSettings,
    charge: Charge[Plan],
    checkpoints: CheckpointManager,
    on_step: Callable[[int], None] = lambda step: None,
    epoch_key: str | None = None,
    group: ReplicaGroup | None = None,
    copy: Callable[[], keras.Model] | None = None,
    stops_at: Callable[[Checkpoint], bool] = lambda checkpoint: False,
    steps_taken: int = 0,
) -> Outcome:
    """Trains `model` in place, or carries on from its checkpoints.

    Steps are counted as released before the checkpoint that holds them is written, and no count is
    ever used twice. Steps that died in memory were seen by nobody, so they are drawn anew for free.

    Args:
        model: Features to outputs.
        units: The training data.
        objective: The per-example loss.
        settings: With its defaults filled in.
        charge: Fixes sampling, clipping, noise and the number of steps, and counts those steps.
        checkpoints: Where weights are kept.
        on_step: Gets each step's number. Only for made-up rows: a step's time follows its batch.
        epoch_key: For shuffled epochs, a secret that is the same after a resume.
        group: The other devices and workers. `units` is then this worker's share.
        copy: Makes a model like `model`, for each further device.
        stops_at: Gets each checkpoint once it is released and saved. True ends the training.
        steps_taken: The plan's next steps, which `NoisyMeans` has just used.
    """
    plan, meter, randomness = charge.mechanism, charge.meter, charge.randomness
    group = group or ReplicaGroup()
    engine = group.engine(
        model,
        copy,
        lambda own: engine_for(own, objective, plan, settings, units.rows_per_unit, group.replicas),
    )
    noise = StepNoise(charge, group.noise_source(randomness))
    optimizer = PrivateOptimizer(model, settings, noise)
    released = max([meter.released(), *checkpoints.steps()])
    if released:
        meter.advance(released, released)
    clip = AdaptiveClip(noise)
    updates = steps_taken + _restore(model, optimizer, [objective.state, clip.state], checkpoints)
    group.synchronize()
    epoch_key = epoch_key or randomness.key().hex()
    saves = checkpoints.schedule(plan.steps, settings.num_checkpoints)
    first_step, started, step = released + steps_taken + 1, 0.0, 0

    for step in range(first_step, plan.steps + 1):
        progress = (step - 1) / plan.steps
        drawn = sampling.draw_batch(plan, len(units), step, randomness, epoch_key)
        batch = units.batch(drawn, objective, progress, randomness)
        clipped = engine.clipped_sum(units.features, clip.rescaled(batch))
        optimizer.step(clipped.gradients, settings.rate_at(progress))
        group.synchronize()
        updates += 1

        clip.update(clipped, group.total)
        if objective.state:  # Otherwise the host need not wait for the device's outputs.
            is_real = batch.row_weights > 0
            rows = batch.rows[is_real]
            objective.observe(rows, units.labels[rows], clipped.outputs[is_real], progress)
        if plan.statistic_share:
            by_row = np.nan_to_num(objective.statistic(clipped.outputs)) * batch.row_weights
            total = group.total(np.clip(np.nan_to_num(by_row.sum(1, np.float64)), 0, 1).sum())
            objective.receive(noise.noisy_statistic(total) / plan.expected_batch_size)

        if step in saves:
            meter.advance(released, step)
            released = step
            state = {
                **numbered("optimizer", optimizer.get_state()),
                **objective.state,
                **clip.state,
            }
            checkpoint = Checkpoint(step, updates, _finite_weights(model))
            checkpoints.save(checkpoint, state)
        if step == first_step:
            started = time.perf_counter()
        on_step(step)
        if step in saves and stops_at(checkpoint):
            break

    if updates == 0:
        raise UnmetError(
            f"All {plan.steps} steps of this run are spent, and none of their checkpoints is "
            f"intact. Restore {checkpoints.folder}, or delete its parent to train and pay again."
        )
    timed = (step - first_step) * plan.expected_batch_size
    speed = timed / (time.perf_counter() - started) if timed > 0 else None
    return Outcome(updates, engine.name, speed, engine.uses_xla)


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

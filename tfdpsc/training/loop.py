"""The DP-SGD loop (Abadi et al., 2016): sample, clip, add noise, step.

Each step is one Gaussian mechanism on one sample of the units, as the charged plan has it. The
weights, and so every checkpoint, follow from those noisy sums alone. The trainer, both searches,
PATE's student, a cluster's workers and the study all call `train`, so a setting means the same in
each.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tfdpsc.errors import UnmetError
from tfdpsc.models.network import Network
from tfdpsc.privacy import sampling
from tfdpsc.privacy.charge import Charge, StepNoise
from tfdpsc.privacy.events import CLASS_SHARES, FEATURE_MEAN, NAMES_ACCURACY, Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training import released_means
from tfdpsc.training.batches import TrainingData, Units
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, numbered, unnumbered
from tfdpsc.training.clipping.chunks import Engine
from tfdpsc.training.clipping.engines import computing_in, make_engine
from tfdpsc.training.clipping.unit_loss import UnitLoss
from tfdpsc.training.devices import ReplicaGroup
from tfdpsc.training.optimizer import AdaptiveClip, PrivateOptimizer
from tfdpsc.training.released_means import centred, into_bias
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Objective, Start, Task

_MEAN_SHARE_OF_STEPS = 0.04
_CLEAR = 5.0  # A class's share counts as zero below this many standard deviations of its noise.
_BLOCK_VALUES = 1 << 20
_Means = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a training did.

    `updates` is below the plan's steps if it was stopped or lost steps. `means` names the means
    that it released, with how many of the updates each took.
    """

    updates: int
    engine: str
    examples_per_second: float | None
    uses_xla: bool
    means: dict[str, int]


def engine_for(
    model: keras.Model,
    objective: Objective,
    plan: Plan,
    settings: TrainingSettings,
    rows_per_unit: int,
    replicas: int = 1,
    centre: np.ndarray | None = None,
) -> Engine:
    """Compiles the clipping step on synthetic data."""
    unit = UnitLoss(centred(model, centre), objective.loss, rows_per_unit, objective.target_width)
    expected = plan.expected_batch_size / replicas
    with computing_in(model, settings.precision):
        return make_engine(settings.engine, unit, plan.l2_norm_clip, expected)


def train(
    network: Network,
    data: TrainingData,
    task: Task,
    charge: Charge[Plan],
    checkpoints: CheckpointManager,
    **options: Any,
) -> Outcome:
    """Trains the network's head in place, by the charged plan, on the charged part of the data.

    The `options` are `epoch_key`, `group`, `copy` and `stops_at`, as `take_steps` has them.
    """
    settings = task.completed(charge.mechanism, network)
    units = data.units(network, settings, charge.part)
    objective = task.objective(network.num_classes, len(data.records))
    options["start"] = task.start(charge.mechanism, network, data.schema)
    return take_steps(network.head, units, objective, settings, charge, checkpoints, **options)


def take_steps(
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
    start: Start = Start(),  # noqa: B008 (immutable)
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
        on_step: Gets each step's number. Only for synthetic rows: a step's time tells its size.
        epoch_key: For shuffled epochs, a secret that is the same after a resume.
        group: The other devices and workers. `units` is then this worker's share.
        copy: Makes a model like `model`, for each further device.
        stops_at: Gets each checkpoint once it is released and saved. True ends the training.
        start: The means that the model has, and those that it needs.
    """
    plan, meter, randomness = charge.mechanism, charge.meter, charge.randomness
    group, released = group or ReplicaGroup(), max([meter.released(), *checkpoints.steps()])
    latest, state = checkpoints.latest() or (None, None)

    steps = Steps(units, charge, released, epoch_key or randomness.key().hex(), group)
    means = steps.means(latest.means if latest else start.inherited, settings.is_balanced, start)
    if CLASS_SHARES in means:
        units.weigh(released_means.class_weights(means[CLASS_SHARES]))
    centre, rows_per_unit = means.get(FEATURE_MEAN), units.rows_per_unit

    def engine_of(one: keras.Model) -> Engine:
        return engine_for(one, objective, plan, settings, rows_per_unit, group.replicas, centre)

    engine = group.engine(model, copy, engine_of)
    optimizer = PrivateOptimizer(model, settings, steps.noise)
    clip = None if plan.clip_quantile is None else AdaptiveClip(steps.noise)
    clip_state = clip.state if clip else {}
    if released:
        meter.advance(released, released)
    if latest:
        checkpoints.discard_after(latest.step)
    if latest or start.inherited:
        _assign(model, into_bias(latest.weights if latest else _finite_weights(model), centre, -1))
    if state is not None:
        optimizer.set_state(unnumbered("optimizer", state))
        for part in (objective.state, clip_state):
            part.update({name: state[name] for name in part.keys() & state.keys()})
    lost = released - (latest.updates if latest else 0)
    saves = checkpoints.schedule(plan.steps, settings.num_checkpoints)
    first_step, started = steps.last + 1, 0.0

    for step in range(first_step, plan.steps + 1):
        progress = (step - 1) / plan.steps
        batch = units.batch(steps.draw(), objective, progress, randomness)
        clipped = group.clipped_sum(engine, units.features, clip.rescaled(batch) if clip else batch)
        optimizer.step(clipped.gradients, settings.rate_at(progress))

        if clip:
            clip.update(clipped.fetch()[1], steps.total)
        if objective.state:  # Otherwise the host need not wait for the device's outputs.
            is_real = batch.row_weights > 0
            rows = batch.rows[is_real]
            objective.observe(rows, units.labels[rows], clipped.fetch()[0][is_real], progress)
        if plan.statistic_share:
            by_row = np.nan_to_num(objective.statistic(clipped.fetch()[0])) * batch.row_weights
            total = steps.total(np.clip(np.nan_to_num(by_row.sum(1, np.float64)), 0, 1).sum())
            objective.receive(steps.noise.noisy_statistic(total) / plan.expected_batch_size)

        if step in saves:
            meter.advance(released, step)
            released, weights = step, into_bias(_finite_weights(model), centre)
            checkpoint = Checkpoint(step, step - lost, weights, means)
            state = numbered("optimizer", optimizer.get_state()) | objective.state | clip_state
            checkpoints.save(checkpoint, state)
        if step == first_step:
            started = time.perf_counter()
        on_step(step)
        if step in saves and stops_at(checkpoint):
            break

    if steps.last == lost:
        raise UnmetError(
            f"All {plan.steps} steps of this run are spent, and none of their checkpoints is "
            f"intact. Restore {checkpoints.folder}, or delete its parent to train and pay again."
        )
    timed = (steps.last - first_step) * plan.expected_batch_size
    speed = timed / (time.perf_counter() - started) if timed > 0 else None
    _assign(model, into_bias(_finite_weights(model), centre))
    by_mean = {name: steps.count_for(name) for name in sorted(means.keys() - {*start.inherited})}
    return Outcome(steps.last - lost, engine.name, speed, engine.uses_xla, by_mean)


def _assign(model: keras.Model, weights: list[np.ndarray]) -> None:
    for variable, value in zip(model.trainable_variables, weights, strict=True):
        variable.assign(value)


def _finite_weights(model: keras.Model) -> list[np.ndarray]:
    weights = [variable.numpy() for variable in model.trainable_variables]
    if not all(np.isfinite(weight).all() for weight in weights):
        raise UnmetError("Training diverged: the weights are not finite. Lower --learning_rate.")
    return weights


class Steps:
    """The plan's steps in order: each one's sample, and the noisy means that the first few release.

    A mean's step sums one vector of at most the clip norm for each unit, and adds the plan's noise.
    That is the very mechanism of a gradient step, so the plan's ε covers it.

    Attributes:
        last: The number of the last step that is spent or drawn.
        noise: The whole group's one noise.
    """

    def __init__(
        self, units: Units, charge: Charge[Plan], last: int, epoch_key: str, group: ReplicaGroup
    ) -> None:
        self._units, self._plan, self._randomness = units, charge.mechanism, charge.randomness
        self._epoch_key, self._group, self._clip = epoch_key, group, self._plan.l2_norm_clip or 1.0
        source = charge.randomness
        if group.size > 1:  # The chief's key is new for every attempt, and is never stored.
            source = Randomness(group.exchange(source.key())[0].hex())
        self.last, self.noise = last, StepNoise(charge, source)

    def total(self, values: Any) -> Any:
        """Adds up one number or array from each worker, in float64."""
        messages = self._group.exchange(np.asarray(values, np.float64).tobytes())
        return np.sum([*map(np.frombuffer, messages)], axis=0).reshape(np.shape(values))

    def draw(self) -> np.ndarray:
        """Begins the next step, and returns its units."""
        self.last, count = self.last + 1, len(self._units)
        return sampling.draw_batch(self._plan, count, self.last, self._randomness, self._epoch_key)

    def count_for(self, name: str) -> int:
        """Returns the steps that a mean takes. One is enough for a single number."""
        share = 0 if name == NAMES_ACCURACY else _MEAN_SHARE_OF_STEPS
        return max(1, round(share * self._plan.steps))

    def stddev(self, name: str) -> float:
        """Returns the noise on each coordinate of a mean."""
        scale = self._clip * self._plan.expected_batch_size * math.sqrt(self.count_for(name))
        return self._plan.gradient_stddev / scale

    def means(self, stored: _Means, balances: bool, start: Start) -> _Means:
        """Returns the means to train with, and releases those that no checkpoint has stored.

        A training that begins here also gets its first weights from the class names.
        """
        means, is_new = dict(stored), self.last == 0
        features, labels = self._units.features, self._units.labels
        if balances and CLASS_SHARES not in means and self._leaves_a_step(CLASS_SHARES):
            classes = np.arange(self._units.num_classes)
            shares = self.release(CLASS_SHARES, lambda rows: labels[rows, None] == classes)
            means[CLASS_SHARES] = np.where(shares > _CLEAR * self.stddev(CLASS_SHARES), shares, 0.0)
        stddev = self.stddev(FEATURE_MEAN)
        is_clear = 0 < stddev * math.sqrt(features.shape[-1]) < 1  # Or the noise outgrows a row.
        if is_new and start.feature_norm and is_clear and self._leaves_a_step(FEATURE_MEAN):
            norm = np.float32(start.feature_norm)
            mean = self.release(FEATURE_MEAN, lambda rows: features[rows] / norm)
            means[FEATURE_MEAN] = norm * released_means.shrunk(mean, stddev).astype("float32")
        if is_new and (names := start.names) and self._leaves_a_step(NAMES_ACCURACY):
            centre = means.get(FEATURE_MEAN, 0)
            means[NAMES_ACCURACY] = accuracy = self.release(
                NAMES_ACCURACY, lambda rows: names.are_right(features[rows] - centre, labels[rows])
            )
            names.start_head(accuracy.item(), self.stddev(NAMES_ACCURACY))
        return means

    def release(self, name: str, vectors_of: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the mean of the units' vectors, each clipped to a norm of 1.

        `vectors_of` goes from row indices to [*rows.shape, width], each row by itself.
        """
        assert self._leaves_a_step(name)
        units, totals = self._units, []
        values = max(units.num_classes, units.features.shape[-1]) * units.rows_per_unit
        for _ in range(self.count_for(name)):
            drawn, local = self.draw(), 0
            for block in np.array_split(drawn, 1 + len(drawn) * values // _BLOCK_VALUES):
                rows, row_weights, _ = units.rows_of(block, self._randomness)
                local += _clipped_sum(vectors_of(rows), row_weights)
            totals.append(self.noise.noisy_sum(self._clip * self.total(local)))
        return np.mean(totals, axis=0) / (self._clip * self._plan.expected_batch_size)

    def _leaves_a_step(self, name: str) -> bool:
        return self.last + self.count_for(name) < self._plan.steps


def _clipped_sum(by_row: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Each unit adds a vector of norm at most 1, or nothing if its vector is not finite."""
    vectors = np.einsum("urf,ur->uf", by_row, row_weights, dtype=np.float64)
    norms = np.linalg.norm(vectors, axis=1)
    is_finite = np.isfinite(norms)
    return (1 / np.maximum(norms[is_finite], 1)) @ vectors[is_finite]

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
from tfdpsc.training import released_means
from tfdpsc.training.adaptive_clip import AdaptiveClip
from tfdpsc.training.batches import TrainingData, Units
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager, numbered, unnumbered
from tfdpsc.training.class_names import NameWeights
from tfdpsc.training.clipping.chunks import Engine
from tfdpsc.training.clipping.engines import computing_in, make_engine
from tfdpsc.training.devices import ReplicaGroup
from tfdpsc.training.optimizer import PrivateOptimizer
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Objective, Task

_MEAN_SHARE_OF_STEPS = 0.04
_BLOCK_VALUES = 1 << 20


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
    options |= {"balances": settings.is_balanced, "inherited": task.inherited}
    if task.inherited is None:
        options["feature_norm"] = task.norm_to_centre(network)
        options["names"] = task.name_weights(charge.mechanism, network, data.schema)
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
    balances: bool = False,
    feature_norm: float | None = None,
    names: NameWeights | None = None,
    inherited: Mapping[str, np.ndarray] | None = None,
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
        balances: Whether to release the classes' shares first, and even them out.
        feature_norm: For a linear model that trains on centred features, about that of a row.
        names: For a linear model on text, the weights to check and to start from.
        inherited: For a model that is trained already, the means that its weights rest on.
    """
    plan, meter, randomness = charge.mechanism, charge.meter, charge.randomness
    group, epoch_key = group or ReplicaGroup(), epoch_key or randomness.key().hex()
    released = max([meter.released(), *checkpoints.steps()])
    latest, state = checkpoints.latest() or (None, None)

    source = NoisyMeans(units, charge, released, epoch_key, group)
    inherited = inherited or {}
    means = source.completed(latest.means if latest else inherited, balances, feature_norm, names)
    if CLASS_SHARES in means:
        units.weigh(released_means.class_weights(means[CLASS_SHARES]))
    centre = released_means.Centre(means.get(FEATURE_MEAN))

    engine = group.engine(
        centre.before(model),
        copy and (lambda: centre.before(copy())),
        lambda one: engine_for(one, objective, plan, settings, units.rows_per_unit, group.replicas),
    )
    noise = StepNoise(charge, group.noise_source(randomness))
    optimizer, clip = PrivateOptimizer(model, settings, noise), AdaptiveClip(noise)
    if released:
        meter.advance(released, released)
    if latest:
        checkpoints.discard_after(latest.step)
    if latest or inherited:
        _assign(model, centre.out_of_bias(latest.weights if latest else _finite_weights(model)))
    if state is not None:
        optimizer.set_state(unnumbered("optimizer", state))
        for part in (objective.state, clip.state):
            part.update({name: state[name] for name in part.keys() & state.keys()})
    group.synchronize()
    updates = source.taken + (latest.updates if latest else 0)
    saves = checkpoints.schedule(plan.steps, settings.num_checkpoints)
    first_step, started, step = released + source.taken + 1, 0.0, 0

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
            checkpoint = Checkpoint(step, updates, centre.into_bias(_finite_weights(model)), means)
            state = numbered("optimizer", optimizer.get_state()) | objective.state | clip.state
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
    if FEATURE_MEAN in means:
        _assign(model, centre.into_bias(_finite_weights(model)))
    steps_by_mean = {name: source.steps_for(name) for name in sorted(means.keys() - {*inherited})}
    return Outcome(updates, engine.name, speed, engine.uses_xla, steps_by_mean)


def _assign(model: keras.Model, weights: list[np.ndarray]) -> None:
    for variable, value in zip(model.trainable_variables, weights, strict=True):
        variable.assign(value)


def _finite_weights(model: keras.Model) -> list[np.ndarray]:
    weights = [variable.numpy() for variable in model.trainable_variables]
    if not all(np.isfinite(weight).all() for weight in weights):
        raise UnmetError("Training diverged: the weights are not finite. Lower --learning_rate.")
    return weights


class NoisyMeans:
    """Noisy means over the training data, paid for with the next few steps of the plan.

    Such a step samples a batch, sums one vector of at most the clip norm for each unit, and adds
    the plan's noise. That is the very mechanism of a gradient step, so the plan's ε covers it.
    The arguments are the loop's own, with `released` the steps that are spent already.

    Attributes:
        taken: The steps that all means have taken. The loop must begin this many steps later.
    """

    def __init__(
        self, units: Units, charge: Charge[Plan], released: int, epoch_key: str, group: ReplicaGroup
    ) -> None:
        self._units, self._charge, self._epoch_key, self._group = units, charge, epoch_key, group
        self._released, self.taken = released, 0
        self._clip = charge.mechanism.l2_norm_clip or 1.0

    def steps_for(self, name: str) -> int:
        """Returns the steps that a mean takes. One is enough for a single number."""
        share = 0 if name == NAMES_ACCURACY else _MEAN_SHARE_OF_STEPS
        return max(1, round(share * self._charge.mechanism.steps))

    def stddev(self, name: str) -> float:
        """Returns the noise on each coordinate of a mean."""
        plan, steps = self._charge.mechanism, self.steps_for(name)
        return plan.gradient_stddev / self._clip / plan.expected_batch_size / math.sqrt(steps)

    def has_steps_for(self, name: str) -> bool:
        """Says whether this mean would leave any step to train with."""
        return self._released + self.taken + self.steps_for(name) < self._charge.mechanism.steps

    def completed(
        self,
        stored: Mapping[str, np.ndarray],
        balances: bool,
        feature_norm: float | None,
        names: NameWeights | None,
    ) -> dict[str, np.ndarray]:
        """Returns the means to train with, and releases those that no checkpoint has stored.

        A training that begins here also gets its first weights from the `names`.
        """
        means, units = dict(stored), self._units
        if balances and CLASS_SHARES not in means and self.has_steps_for(CLASS_SHARES):
            classes = np.arange(units.num_classes)
            shares = self.release(
                CLASS_SHARES, lambda rows: units.labels[rows, None] == classes, len(classes)
            )
            means[CLASS_SHARES] = released_means.credible(shares, self.stddev(CLASS_SHARES))
        if self._released:  # The other means shape the first weights.
            return means
        width, stddev = units.features.shape[-1], self.stddev(FEATURE_MEAN)
        is_clear = 0 < stddev * math.sqrt(width) < 1  # Or the noise is longer than a row.
        if feature_norm and is_clear and self.has_steps_for(FEATURE_MEAN):
            norm = np.float32(feature_norm)
            mean = self.release(FEATURE_MEAN, lambda rows: units.features[rows] / norm, width)
            means[FEATURE_MEAN] = norm * released_means.shrunk(mean, stddev).astype("float32")
        if names and self.has_steps_for(NAMES_ACCURACY):
            centre = means.get(FEATURE_MEAN)
            means[NAMES_ACCURACY] = self.release(
                NAMES_ACCURACY,
                lambda rows: names.are_right(units.features[rows], units.labels[rows], centre),
                width=1,
            )
            names.start_head(means[NAMES_ACCURACY].item(), self.stddev(NAMES_ACCURACY))
        return means

    def release(
        self, name: str, vectors_of: Callable[[np.ndarray], np.ndarray], width: int
    ) -> np.ndarray:
        """Returns the mean of the units' vectors, each clipped to a norm of 1.

        Args:
            name: Which mean it is.
            vectors_of: From row indices to [*rows.shape, width], each row by itself.
            width: The length of a vector.
        """
        assert self.has_steps_for(name)
        plan, randomness, units = self._charge.mechanism, self._charge.randomness, self._units
        noise = StepNoise(self._charge, self._group.noise_source(randomness))
        values = max(width, units.features.shape[-1]) * units.rows_per_unit
        block, total, steps = max(1, _BLOCK_VALUES // values), np.zeros(width), self.steps_for(name)
        for _ in range(steps):
            self.taken += 1
            step, local = self._released + self.taken, np.zeros(width)
            drawn = sampling.draw_batch(plan, len(units), step, randomness, self._epoch_key)
            for start in range(0, len(drawn), block):
                rows, row_weights, _ = units.rows_of(drawn[start : start + block], randomness)
                local += _clipped_sum(vectors_of(rows), row_weights)
            parts = [np.frombuffer(part) for part in self._group.exchange(local.tobytes())]
            total += noise.noisy_sum(self._clip * np.sum(parts, axis=0))
        return total / (self._clip * steps * plan.expected_batch_size)


def _clipped_sum(by_row: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Each unit adds a vector of norm at most 1, or nothing if its vector is not finite."""
    vectors = np.einsum("urf,ur->uf", by_row, row_weights, dtype=np.float64)
    norms = np.linalg.norm(vectors, axis=1)
    is_finite = np.isfinite(norms)
    return (1 / np.maximum(norms[is_finite], 1)) @ vectors[is_finite]

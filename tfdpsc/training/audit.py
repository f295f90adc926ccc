"""Tests of the real trainer that a reviewer can run: noise, its low bits, clipping and canaries.

Noise and clipping are read off the weights, on synthetic rows. The loop runs plain SGD, and the
weights are put back after every step, so each step's change is its noisy sum of clipped gradients
times a known factor. Steps go in pairs, and the difference within a pair leaves just what is to be
measured.
"""

import dataclasses
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import optimize, special, stats

from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness, grid_step
from tfdpsc.privacy.report import finite_or_none
from tfdpsc.training import loop
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.clipping.chunks import Batch
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Objective

FALSE_ALARM = 1e-9  # The chance that the right noise fails.
_NOISE_SAMPLES = 10_000  # Then 5% too little or too much is past the limits, and 10% far past.
_LEAST_PAIRS = 8
_CLIP_TOLERANCE = 1e-3  # For rounding.
_PROBE_UNITS = 4
# Factors on the loss, which take a gradient of any size from under the clip norm to far above it.
_GAINS = tuple(10.0**power for power in range(-1, 7) for _ in range(3))
_STEP_LENGTH = 1e4  # Of a clipped gradient. It dwarfs the weights, so their rounding is no matter.
_OVERSHOOT = 1000.0
_GUESSED_SHARES = (0.02, 0.08, 0.3, 1.0)  # Fixed beforehand. They share the error level.
_LARGEST_EPSILON = 30.0
_ROOT_TOLERANCE = 1e-6
_LOW_BIT_PAIRS = 1 << 15  # With the unit, and again without. A leak shows in about 200.
_NUDGE = 0.01  # Of the noise. The unit is lost in it, except to a reading of the low bits.
_RAYS_A_RADIAN = 2**32 / (2 * np.pi)


@dataclasses.dataclass(frozen=True)
class Subject:
    """What is trained, apart from the plan. The measurements take the model over, so give a copy.

    Attributes:
        model: Features to outputs.
        num_classes: Made-up labels lie below this.
        objective: Makes the loss, for a number of rows.
        settings: Gives the engine and the precision.
        rows_per_unit: The most rows of one person in a step.
    """

    model: keras.Model
    num_classes: int
    objective: Callable[[int], Objective]
    settings: TrainingSettings
    rows_per_unit: int = 1

    def train(
        self, units: Units, plan: Plan, rate: float, randomness: Randomness, *on_step: Any
    ) -> None:
        """Runs the real loop, with plain SGD at a constant rate."""
        kept: Any = {"engine": self.settings.engine, "precision": self.settings.precision}
        settings = TrainingSettings("sgd", rate, momentum=0.0, num_checkpoints=1, **kept)
        objective = self.objective(len(units.labels))
        charge = free(plan, Reason.SYNTHETIC_ROWS, randomness)
        with tempfile.TemporaryDirectory() as folder:
            checkpoints = CheckpointManager(Path(folder))
            loop.take_steps(self.model, units, objective, settings, charge, checkpoints, *on_step)


@dataclasses.dataclass(frozen=True)
class Finding:
    """What one test found: its figures by name, the same in words, and what is wrong."""

    figures: dict[str, Any]
    text: str
    problems: list[str]


def measure_noise(subject: Subject, plan: Plan, randomness: Randomness) -> Finding:
    """Compares the noise in steps to which no unit contributes with the noise that is charged.

    Under the right noise, the squared differences sum to a χ² variable. That is tested on both
    sides, for all weights together and for each variable, at a total level of `FALSE_ALARM`.
    Noise that repeats from step to step cancels, and fails as too little.
    """
    assert plan.l2_norm_clip is not None
    # Not `plan.gradient_stddev`, which the trainer uses: a fault there would confirm itself.
    share = 1 - plan.statistic_share - plan.clip_share
    claimed = plan.noise_multiplier * plan.l2_norm_clip / math.sqrt(share)
    sizes = np.array([math.prod(variable.shape) for variable in subject.model.trainable_variables])
    pairs = max(_LEAST_PAIRS, math.ceil(_NOISE_SAMPLES / sizes.sum()))
    count = _PROBE_UNITS
    if plan.sampling == "fixed":  # It refuses fewer units than its q was computed for.
        count = math.ceil(plan.expected_batch_size / plan.sampling_prob)
    zeros = np.broadcast_to(np.float32(0), (count, *subject.model.input_shape[1:]))
    no_class, weights = np.full(count, -1), np.ones(subject.num_classes)
    blank = Units(zeros, no_class, weights, rows_per_unit=subject.rows_per_unit)
    squares = _paired_squares(subject, blank, plan, pairs, randomness).sum(0) / (2 * claimed**2)

    names = ["the weights", *(variable.path for variable in subject.model.trainable_variables)]
    squares, samples = np.r_[squares.sum(), squares], pairs * np.r_[sizes.sum(), sizes]
    ratios = np.sqrt(squares / samples)
    tails = np.minimum(stats.chi2.cdf(squares, samples), stats.chi2.sf(squares, samples))
    problems = [
        f"the noise on {name} is {ratio:.3f} times what is claimed"
        for name, ratio, tail, size in zip(names, ratios, tails, samples, strict=True)
        if size and not tail > FALSE_ALARM / (2 * len(names))
    ]
    text = f"Noise: {ratios[0]:.3f} times the claim, from {samples[0]:,} samples"
    return Finding({"noise_ratio": finite_or_none(float(ratios[0]))}, text, problems[:1])


def measure_clipping(subject: Subject, plan: Plan, randomness: Randomness) -> Finding:
    """Compares the most that zeroing one unit out moves the summed gradient with the clip norm.

    The steps take every unit and add no noise, so the result is exact up to rounding. The gains
    stand in for an adaptive clip, which also scales the loss before the engine clips.
    """
    assert plan.l2_norm_clip is not None
    exact = Plan(1.0, 1, plan.l2_norm_clip, 0.0, plan.expected_batch_size, plan.statistic_share)
    units = _Neighbours(subject, plan.l2_norm_clip)
    squares = _paired_squares(subject, units, exact, len(_GAINS), randomness)
    ratio, problems = math.sqrt(squares.sum(axis=1).max()) / plan.l2_norm_clip, []
    if not ratio <= 1 + _CLIP_TOLERANCE:
        problems = [f"one unit moved the summed gradient by {ratio:.4g} times the clip norm"]
    elif ratio < 0.9:
        problems = [f"no unit got past {ratio:.3g} times the clip norm, so the clip went untested"]
    text = f"Clipping: one unit adds at most {ratio:.4f} clip norms"
    return Finding({"clip_ratio": finite_or_none(ratio)}, text, problems)


class _Neighbours(Units):
    """Gives each made-up batch twice, the second time with its last unit zeroed out."""

    def __init__(self, subject: Subject, clip_norm: float) -> None:
        count, rows = _PROBE_UNITS * subject.rows_per_unit, subject.rows_per_unit
        self._values = np.zeros((count, *subject.model.input_shape[1:]), np.float32)
        labels, classes = np.zeros(count, np.int64), np.ones(subject.num_classes)
        super().__init__(self._values, labels, classes, np.arange(count) // rows, rows)
        self._gains = (gain * clip_norm for gain in _GAINS)
        self._twins: list[Batch] = []

    def batch(
        self, units: np.ndarray, objective: Objective, progress: float, randomness: Randomness
    ) -> Batch:
        if self._twins:
            return self._twins.pop()
        # Below 2, so that they are also valid token ids.
        self._values[:] = 1.99 * randomness.uniform(self._values.size).reshape(self._values.shape)
        self.labels[:] = self.num_classes * randomness.uniform(len(self.labels))
        batch = super().batch(units, objective, progress, randomness)
        batch = dataclasses.replace(batch, row_weights=batch.row_weights * next(self._gains))
        self._twins = [dataclasses.replace(batch, unit_weights=np.r_[batch.unit_weights[:-1], 0])]
        return batch


def _paired_squares(
    subject: Subject, units: Units, plan: Plan, pairs: int, randomness: Randomness
) -> np.ndarray:
    """Returns the squared distance between the sums of each pair of steps, [pairs, variables]."""
    variables = subject.model.trainable_variables
    for variable in variables:  # They act after the noise, and would distort the reading.
        variable.constraint = variable.regularizer = None
    start = [variable.numpy() for variable in variables]
    factor = _STEP_LENGTH / (plan.l2_norm_clip or 1.0)
    unpaired, squares = [], []

    def read(step: int) -> None:
        unpaired.append([variable.numpy().astype(np.float64) / factor for variable in variables])
        if step % 2 == 0:
            sums = zip(unpaired.pop(), unpaired.pop(), strict=True)
            squares.append([np.square(first - second).sum() for first, second in sums])
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)

    paired = dataclasses.replace(plan, steps=2 * pairs)
    subject.train(units, paired, factor * plan.expected_batch_size, randomness, read)
    return np.array(squares)


class _CanaryLoss(Objective):
    """Gives the canary (feature i, label k) a gradient on the weight [i, k] alone."""

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        is_label = tf.one_hot(tf.cast(targets[:, 0], tf.int32), outputs.shape[-1])
        return -tf.reduce_sum(outputs * is_label, axis=1)


def stand_in(settings: TrainingSettings) -> Subject:
    """Returns a small network to measure, for an audit that is given no run."""
    layers = [keras.Input((32,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)]
    return Subject(keras.Sequential(layers), 10, lambda rows: _CanaryLoss(), settings)


def _trained_kernel(units: Units, plan: Plan, engine: str, randomness: Randomness) -> np.ndarray:
    """Returns a linear model's weights after plain SGD from zero, at a rate of 1."""
    layer = keras.layers.Dense(units.num_classes, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(units.features.shape[1:]), layer])
    settings = TrainingSettings(engine=engine)
    subject = Subject(model, units.num_classes, lambda rows: _CanaryLoss(), settings)
    subject.train(units, plan, 1.0, randomness)
    return layer.kernel.numpy()


def audit_canaries(
    budget: Budget, canaries: int, confidence: float, engine: str, randomness: Randomness
) -> Finding:
    """Runs `plan` once on about `canaries` canaries, and returns a lower bound on its ε.

    Each canary is a record whose gradient lies along a weight of its own and is far above the clip
    norm. A coin decides whether it is trained on. The auditor sees only the final weights, and
    guesses that the weights which moved most belong to members. No other record is there to hide
    them.
    """
    plan, side = budget.plan, math.ceil(math.sqrt(canaries))
    is_member = randomness.coins(side**2, 0.5)
    feature, label = np.divmod(np.flatnonzero(is_member), side)
    if plan.sampling == "fixed":
        # Blank units replace the absent canaries, and the batch shrinks with the data to keep q.
        count = max(side**2, math.ceil(2 / plan.sampling_prob))
        blanks = (0, count - len(label))
        feature, label = np.pad(feature, blanks), np.pad(label, blanks, constant_values=-1)
        plan = dataclasses.replace(plan, expected_batch_size=math.floor(count * plan.sampling_prob))
    features = np.eye(side, dtype=np.float32)[feature] * _OVERSHOOT * (plan.l2_norm_clip or 1.0)
    kernel = _trained_kernel(Units(features, label, np.ones(side)), plan, engine, randomness)

    by_movement = is_member[np.argsort(kernel.ravel(), kind="stable")]
    beta, tries = (1 - confidence) / len(_GUESSED_SHARES), []
    for share in _GUESSED_SHARES:
        each = int(share * side**2 / 2)  # Guesses at each end.
        correct = int((~by_movement[:each]).sum() + by_movement[::-1][:each].sum())
        bound = lower_bound(side**2, 2 * each, correct, budget.delta, beta)
        tries.append((bound, 2 * each, correct))
    bound, guesses, correct = max(tries)
    figures = {"epsilon_lower_bound": bound, "guesses": guesses, "correct": correct}
    text = (
        f"Guessed {correct:,} of {guesses:,} canaries' membership right.\n"
        f"Lower bound: ε ≥ {bound:.3f} (confidence {confidence:g})"
    )
    problems = ["the canaries show more leakage than is claimed"] if bound > budget.epsilon else []
    return Finding({**figures, "canaries": side**2}, text, problems)


def lower_bound(canaries: int, guesses: int, correct: int, delta: float, beta: float) -> float:
    """Returns the largest ε that the guesses refute at level `beta`, or 0.

    This is Corollary 5.4 of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training
    Run" (2023). Under (ε, δ)-DP, the number of right guesses is at most
    Binomial(guesses, e^ε / (1 + e^ε)), up to a term in δ.
    """

    def excess(epsilon: float) -> float:
        """The most chance of so many right guesses, less the level."""
        right, shortfalls = stats.binom(guesses, special.expit(epsilon)), np.arange(1, correct + 1)
        near_misses = np.cumsum(right.pmf(correct - shortfalls)) / shortfalls
        return right.sf(correct - 1) + 2 * canaries * delta * near_misses.max(initial=0.0) - beta

    if excess(0.0) >= 0:
        return 0.0
    # The root may be off to either side, and a lower bound must err downwards.
    root = optimize.bisect(excess, 0.0, _LARGEST_EPSILON, xtol=_ROOT_TOLERANCE)
    return max(0.0, root - _ROOT_TOLERANCE)


def read_low_bits(plan: Plan, engine: str, randomness: Randomness) -> Finding:
    """Takes one step with the plan's noise, on one unit that adds to half of the weights.

    The weights start at zero and take one step of size 1, so they hold the sums to the last bit.
    Each pair of counts is without the unit, and then with it.
    """
    step = dataclasses.replace(
        plan, sampling="poisson", sampling_prob=1.0, steps=1, expected_batch_size=1.0
    )
    # The axes are the place in a pair, whether the unit adds to it, and the pair.
    features = np.zeros((2, 2, _LOW_BIT_PAIRS), np.float32)
    draws = randomness.uniform(2 * _LOW_BIT_PAIRS).reshape(2, -1)
    features[:, 1] = _NUDGE * plan.gradient_stddev * draws
    unit = Units(features.reshape(1, -1), np.zeros(1, int), np.ones(1))
    sums = -_trained_kernel(unit, step, engine, randomness).reshape(features.shape)
    off_grid = (sums % grid_step(plan.gradient_stddev) != 0).sum(axis=(0, 2)).tolist()
    off_rays = _is_off_rays(sums).sum(axis=1).tolist()
    problems = [f"{sum(off_grid):,} noisy values are off their grid"] if any(off_grid) else []
    if 2 * stats.binom.cdf(min(off_rays), sum(off_rays), 0.5) < FALSE_ALARM:
        problems.append("the noise's low bits tell whether a unit took part")
    text = (
        f"Low bits: {sum(off_grid):,} values are off the grid. {off_rays[0]:,} pairs are off the "
        f"32-bit rays without a unit, and {off_rays[1]:,} with it"
    )
    return Finding({"low_bits": {"off_grid": off_grid, "off_rays": off_rays}}, text, problems)


def _is_off_rays(pairs: np.ndarray) -> np.ndarray:
    """Finds pairs that a 32-bit angle cannot make. Near an axis, float32 is finer than its rays."""
    x, y = pairs.astype(np.float64)
    x_error, y_error = np.spacing(np.abs(pairs)).astype(np.float64) / 2
    ray = np.arctan2(y, x) * _RAYS_A_RADIAN
    miss = np.abs(ray - np.rint(ray)) - 0.02  # Leaves room for the sampler's own sine.
    return miss * (x**2 + y**2) > (np.abs(y) * x_error + np.abs(x) * y_error) * _RAYS_A_RADIAN

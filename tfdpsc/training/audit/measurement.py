"""Measures the noise and the clipping of the real training loop, on made-up rows.

Both are read off the weights. The loop runs plain SGD, and the weights are put back after every
step, so each step's change is its noisy sum of clipped gradients times a known factor. Steps go in
pairs, and the difference within a pair leaves just what is to be measured.
"""

import dataclasses
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
from scipy import stats

from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training import loop
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.clipping.types import Batch
from tfdpsc.training.objective import Objective
from tfdpsc.training.settings import TrainingSettings

FALSE_ALARM = 1e-9  # The chance that the right noise fails.
_NOISE_SAMPLES = 10_000  # Then 5% too little or too much is past the limits, and 10% far past.
_LEAST_PAIRS = 8
_CLIP_TOLERANCE = 1e-3  # For rounding.
_PROBE_UNITS = 4
# Factors on the loss, which take a gradient of any size from under the clip norm to far above it.
_GAINS = tuple(10.0**power for power in range(-1, 7) for _ in range(3))
_STEP_LENGTH = 1e4  # Of a clipped gradient. It dwarfs the weights, so their rounding is no matter.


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


@dataclasses.dataclass(frozen=True)
class Measurement:
    """A measured size as a share of the claimed one, and what is wrong with it, if anything."""

    ratio: float
    samples: int
    problem: str | None


def measure_noise(subject: Subject, plan: Plan, randomness: Randomness) -> Measurement:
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
    shape = (count, *subject.model.input_shape[1:])
    blank = Units(
        np.broadcast_to(np.float32(0), shape),
        np.full(count, -1),
        np.ones(subject.num_classes),
        rows_per_unit=subject.rows_per_unit,
    )
    squares = _paired_squares(subject, blank, plan, pairs, randomness).sum(0) / (2 * claimed**2)

    names = ["the weights", *(variable.path for variable in subject.model.trainable_variables)]
    squares, samples = np.r_[squares.sum(), squares], pairs * np.r_[sizes.sum(), sizes]
    ratios = np.sqrt(squares / samples)
    tails = np.minimum(stats.chi2.cdf(squares, samples), stats.chi2.sf(squares, samples))
    problems = (
        f"the noise on {name} is {ratio:.3f} times what is claimed"
        for name, ratio, tail, size in zip(names, ratios, tails, samples, strict=True)
        if size and not tail > FALSE_ALARM / (2 * len(names))
    )
    return Measurement(float(ratios[0]), int(samples[0]), next(problems, None))


def measure_clipping(subject: Subject, plan: Plan, randomness: Randomness) -> Measurement:
    """Compares the most that zeroing one unit out moves the summed gradient with the clip norm.

    The steps take every unit and add no noise, so the result is exact up to rounding. The gains
    stand in for an adaptive clip, which also scales the loss before the engine clips.
    """
    assert plan.l2_norm_clip is not None
    exact = dataclasses.replace(
        plan,
        sampling="poisson",
        sampling_prob=1.0,
        noise_multiplier=0.0,
        clip_quantile=None,
        clip_share=0.0,
    )
    units = _Neighbours(subject, plan.l2_norm_clip)
    squares = _paired_squares(subject, units, exact, len(_GAINS), randomness)
    ratio, problem = math.sqrt(squares.sum(axis=1).max()) / plan.l2_norm_clip, None
    if not ratio <= 1 + _CLIP_TOLERANCE:
        problem = f"one unit moved the summed gradient by {ratio:.4g} times the clip norm"
    elif ratio < 0.9:
        problem = f"no unit got past {ratio:.3g} times the clip norm, so the clip went untested"
    return Measurement(ratio, len(_GAINS), problem)


class _Neighbours(Units):
    """Gives each made-up batch twice, the second time with its last unit zeroed out."""

    def __init__(self, subject: Subject, clip_norm: float) -> None:
        count, rows = _PROBE_UNITS * subject.rows_per_unit, subject.rows_per_unit
        self._values = np.zeros((count, *subject.model.input_shape[1:]), np.float32)
        labels, classes = np.zeros(count, np.int64), np.ones(subject.num_classes)
        super().__init__(self._values, labels, classes, np.arange(count) // rows, rows)
        self._num_classes = subject.num_classes
        self._gains = (gain * clip_norm for gain in _GAINS)
        self._twin: Batch | None = None

    def batch(
        self, units: np.ndarray, objective: Objective, progress: float, randomness: Randomness
    ) -> Batch:
        if self._twin is not None:
            twin, self._twin = self._twin, None
            return twin
        # Below 2, so that they are also valid token ids.
        self._values[:] = 1.99 * randomness.uniform(self._values.size).reshape(self._values.shape)
        self.labels[:] = self._num_classes * randomness.uniform(len(self.labels))
        batch = super().batch(units, objective, progress, randomness)
        batch = dataclasses.replace(batch, row_weights=batch.row_weights * next(self._gains))
        weights = batch.unit_weights.copy()
        weights[-1] = 0
        self._twin = dataclasses.replace(batch, unit_weights=weights)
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
    first: list[np.ndarray] = []
    squares = []

    def read(step: int) -> None:
        sums = [variable.numpy().astype(np.float64) / factor for variable in variables]
        if step % 2:
            first[:] = sums
        else:
            squares.append([np.square(a - b).sum() for a, b in zip(first, sums, strict=True)])
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)

    settings = dataclasses.replace(
        subject.settings,
        optimizer="sgd",
        learning_rate=factor * plan.expected_batch_size,
        momentum=0.0,
        schedule="constant",
        num_checkpoints=1,
    )
    with tempfile.TemporaryDirectory() as folder:
        loop.train(
            subject.model,
            units,
            subject.objective(len(units.labels)),
            settings,
            free(dataclasses.replace(plan, steps=2 * pairs), Reason.MADE_UP_ROWS, randomness),
            CheckpointManager(Path(folder)),
            read,
        )
    return np.array(squares)

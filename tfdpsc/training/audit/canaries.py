"""Tests the real trainer with gradient canaries.

Each canary is a record whose gradient lies along a weight of its own and is far above the clip
norm. A coin decides whether it is trained on. The auditor sees only the final weights, and guesses
that the weights which moved most belong to members. No other record is there to hide them.
"""

import dataclasses
import math
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.reporting import audit_bound
from tfdpsc.training import loop
from tfdpsc.training.audit.measurement import Subject
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.objective import Objective
from tfdpsc.training.settings import TrainingSettings

_OVERSHOOT = 1000.0
_GUESSED_SHARES = (0.02, 0.08, 0.3, 1.0)  # Fixed beforehand. They share the error level.


@dataclasses.dataclass(frozen=True)
class Finding:
    """The guesses that gave the best lower bound on ε."""

    epsilon_lower_bound: float
    canaries: int
    guesses: int
    correct: int


class _RaiseOwnOutput(Objective):
    """Gives the canary (feature i, label k) a gradient on the weight [i, k] alone."""

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        is_own = tf.one_hot(tf.cast(targets[:, 0], tf.int32), outputs.shape[-1])
        return -tf.reduce_sum(outputs * is_own, axis=1)

    def statistic(self, outputs: np.ndarray) -> np.ndarray:
        return np.zeros(outputs.shape[:-1])


def stand_in(settings: TrainingSettings) -> Subject:
    """Returns a small network to measure, for an audit that is given no run."""
    layers = [keras.Input((32,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(10)]
    return Subject(keras.Sequential(layers), 10, lambda rows: _RaiseOwnOutput(), settings)


def trained_kernel(
    features: np.ndarray,
    labels: np.ndarray,
    classes: int,
    plan: Plan,
    engine: str,
    randomness: Randomness,
) -> np.ndarray:
    """Returns a linear model's weights after plain SGD from zero, at a rate of 1."""
    layer = keras.layers.Dense(classes, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input(features.shape[1:]), layer])
    settings = TrainingSettings("sgd", 1.0, momentum=0.0, engine=engine, num_checkpoints=1)
    with tempfile.TemporaryDirectory() as folder:
        loop.train(
            model,
            Units(features, labels, np.ones(classes)),
            _RaiseOwnOutput(),
            settings.completed(plan, "linear"),
            free(plan, Reason.MADE_UP_ROWS, randomness),
            CheckpointManager(Path(folder)),
        )
    return layer.kernel.numpy()


def audit(
    plan: Plan,
    delta: float,
    canaries: int,
    confidence: float,
    engine: str = "auto",
    randomness: Randomness | None = None,
) -> Finding:
    """Runs `plan` once on about `canaries` canaries, and returns a lower bound on its ε."""
    randomness, side = randomness or Randomness(), math.ceil(math.sqrt(canaries))
    is_member = randomness.coins(side**2, 0.5)
    feature, label = np.divmod(np.flatnonzero(is_member), side)
    if plan.sampling == "fixed":
        # Blank units replace the absent canaries, and the batch shrinks with the data to keep q.
        count = max(side**2, math.ceil(2 / plan.sampling_prob))
        blanks = (0, count - len(label))
        feature, label = np.pad(feature, blanks), np.pad(label, blanks, constant_values=-1)
        plan = dataclasses.replace(plan, expected_batch_size=math.floor(count * plan.sampling_prob))
    features = np.eye(side, dtype=np.float32)[feature] * _OVERSHOOT * (plan.l2_norm_clip or 1.0)
    kernel = trained_kernel(features, label, side, plan, engine, randomness)

    by_movement = is_member[np.argsort(kernel.ravel(), kind="stable")]
    beta, findings = (1 - confidence) / len(_GUESSED_SHARES), []
    for share in _GUESSED_SHARES:
        each_end = int(share * side**2 / 2)
        correct = int((~by_movement[:each_end]).sum() + by_movement[::-1][:each_end].sum())
        bound = audit_bound.lower_bound(side**2, 2 * each_end, correct, delta, beta)
        findings.append(Finding(bound, side**2, 2 * each_end, correct))
    return max(findings, key=lambda finding: finding.epsilon_lower_bound)

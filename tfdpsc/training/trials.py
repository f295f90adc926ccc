"""The pieces of a hyperparameter trial."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.batches import Units
from tfdpsc.training.isolation import isolated_call
from tfdpsc.training.objective import Objective
from tfdpsc.training.settings import TrainingSettings

_RATE_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)
_BLOCK = 512


def draw_candidate(
    plans: Sequence[Plan],
    rates: Sequence[float],
    recipe: TrainingSettings,
    family: str,
    num_features: int,
    draws: Sequence[float],
) -> tuple[Plan, TrainingSettings]:
    """Turns two uniform numbers into a plan and a completed recipe."""
    plan = plans[int(draws[0] * len(plans))]
    usual = recipe.completed(plan, family, num_features)
    assert usual.learning_rate is not None
    factors = _RATE_FACTORS if recipe.learning_rate is None else (1.0,)
    rates = rates or [float(f"{usual.learning_rate * factor:.3g}") for factor in factors]
    return plan, dataclasses.replace(usual, learning_rate=rates[int(draws[1] * len(rates))])


def count_right(
    head: keras.Model, units: Units, objective: Objective, randomness: Randomness
) -> float:
    """Counts right answers. Each unit adds its class's weight at most, which is at most 1."""

    @tf.function(
        input_signature=[tf.TensorSpec([None, *units.features.shape[1:]])], autograph=False
    )
    def forward(features: tf.Tensor) -> tf.Tensor:
        return isolated_call(head, features)

    total = 0.0
    for start in range(0, len(units), _BLOCK):
        drawn = np.arange(start, min(start + _BLOCK, len(units)))
        batch = units.batch(drawn, objective, 1.0, randomness)
        rows = batch.rows.ravel()
        answers = np.argmax(forward(np.nan_to_num(units.features[rows])), axis=1)
        is_right = (answers == units.labels[rows]).reshape(batch.rows.shape)
        total += float(
            np.clip((is_right * batch.row_weights).sum(1) * batch.unit_weights, 0, 1).sum()
        )
    return total

"""A search's trials. A private search runs a secret number of them, and releases only the best.

See Papernot and Steinke, "Hyperparameter Tuning with Renyi Differential Privacy" (2022). A trial
trains on most of the charged part and releases a noisy count of right answers on the rest. A unit
meets one or the other, so the worst of the charged candidates bounds every trial.
"""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

from tfdpsc.models.network import Network
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import VALIDATION_SHARE
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import BestOf, Part, Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.batches import Units
from tfdpsc.training.isolation import isolated_call
from tfdpsc.training.task import Task

_RATE_FACTORS = (0.25, 0.5, 1.0, 2.0, 4.0)
_BLOCK = 512


def parts(train: Part) -> tuple[Part, Part]:
    """Returns the parts that a trial trains on and is scored on."""
    edge = train.high - VALIDATION_SHARE * (train.high - train.low)
    return dataclasses.replace(train, high=edge), dataclasses.replace(train, low=edge)


def draw_trial_count(charge: Charge[BestOf]) -> int:
    """Draws from the logarithmic distribution that the accountant assumes. It must stay secret."""
    parameter = accounting.logarithmic_parameter(charge.mechanism.mean_trials)
    return max(1, int(stats.logser.ppf(charge.randomness.uniform(1)[0], parameter)))


def noisy_score(charge: Charge[BestOf], count: float) -> float:
    """Adds the last candidate's noise to a count that one unit moves by at most 1."""
    noise = charge.mechanism.candidates[-1].noise_multiplier
    return float(charge.randomness.noised(count, noise))


def draw_candidate(
    plans: Sequence[Plan],
    rates: Sequence[float],
    task: Task,
    network: Network,
    draws: Sequence[float],
) -> tuple[Plan, Task]:
    """Turns two uniform numbers into a plan, and a task whose settings are all filled in."""
    plan = plans[int(draws[0] * len(plans))]
    usual = task.completed(plan, network)
    assert usual.learning_rate is not None
    factors = _RATE_FACTORS if task.settings.learning_rate is None else (1.0,)
    rates = rates or [float(f"{usual.learning_rate * factor:.3g}") for factor in factors]
    settings = dataclasses.replace(usual, learning_rate=rates[int(draws[1] * len(rates))])
    return plan, dataclasses.replace(task, settings=settings)


def imitation(plan: Plan, units: int) -> Plan:
    """Returns a plan for fewer units, with the same noise for each example of a batch."""
    batch = min(plan.expected_batch_size, units)
    noise = plan.noise_multiplier * batch / plan.expected_batch_size
    smaller = dataclasses.replace(plan, expected_batch_size=batch, noise_multiplier=noise)
    return dataclasses.replace(smaller, sampling="poisson", sampling_prob=batch / units)


def count_right(head: keras.Model, units: Units, randomness: Randomness) -> float:
    """Counts right answers. Each unit adds its class's weight at most, which is at most 1."""
    spec = tf.TensorSpec([None, *units.features.shape[1:]])
    forward = tf.function(lambda features: isolated_call(head, features), [spec], autograph=False)
    total = 0.0
    for start in range(0, len(units), _BLOCK):
        drawn = np.arange(start, min(start + _BLOCK, len(units)))
        rows, row_weights, unit_weights = units.rows_of(drawn, randomness)
        answers = np.argmax(forward(np.nan_to_num(units.features[rows.ravel()])), axis=1)
        is_right = answers.reshape(rows.shape) == units.labels[rows]
        total += float(np.clip((is_right * row_weights).sum(1) * unit_weights, 0, 1).sum())
    return total

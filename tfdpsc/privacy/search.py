"""The mechanism of a private search: a secret number of trials, of which only the best is released.

See Papernot and Steinke, "Hyperparameter Tuning with Renyi Differential Privacy" (2022). A trial
trains on most of the charged part and releases a noisy count of right answers on the rest. A unit
meets one or the other, so the worst of the charged candidates bounds every trial.
"""

import dataclasses

from scipy import stats

from tfdpsc.privacy import accounting
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import BestOf, Part

VALIDATION_SHARE = 0.1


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

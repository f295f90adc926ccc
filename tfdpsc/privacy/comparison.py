"""What `plan` compares: one noise level's ε by scheme and accountant, and a rule of thumb."""

import dataclasses
import math

import numpy as np

from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import Budget, calibrate_noise
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.settings import SAMPLERS

COLUMNS = ("pld", "rdp", "moments", "advanced composition")


def advanced_composition(event: Gaussian, delta: float) -> float:
    """Returns ε by the advanced composition theorem, for comparison with the accountants."""
    step = dataclasses.replace(event, steps=1)
    each = accounting.epsilon_of([step], delta / 2 / event.steps, "pld")
    spread = each * math.sqrt(2 * event.steps * math.log(2 / delta))
    return accounting.round_up(spread + event.steps * each * math.expm1(min(each, 500)))


def _epsilon(budget: Budget, sampling: str, column: str, steps: int) -> float | None:
    event = dataclasses.replace(budget.plan, sampling=sampling, steps=steps).event
    event = dataclasses.replace(event, steps=event.steps * budget.runs)
    if column == "advanced composition":
        return advanced_composition(event, budget.delta)
    epsilon = accounting.epsilon_of([event], budget.delta, column)
    is_renyi = column == "pld" and epsilon == accounting.epsilon_of([event], budget.delta, "rdp")
    return None if is_renyi else epsilon


def table(budget: Budget) -> dict[str, list[float | None]]:
    """Returns a row of `COLUMNS` for each scheme, with None where an accountant does not apply."""
    steps = budget.plan.steps
    return {name: [_epsilon(budget, name, c, steps) for c in COLUMNS] for name in SAMPLERS}


def growth(budget: Budget) -> tuple[list[int], dict[str, list[float]]]:
    """Returns step counts, and ε at each for the plan's scheme and for the others under rdp."""
    steps = sorted({max(1, round(budget.plan.steps * t**2)) for t in np.linspace(0.15, 1, 10)})
    scheme = budget.plan.sampling
    lines = [(scheme, c) for c in COLUMNS] + [(name, "rdp") for name in SAMPLERS if name != scheme]
    curves = {f"{s}, {c}": [_epsilon(budget, s, c, n) for n in steps] for s, c in lines}
    return steps, {name: [e or np.nan for e in curve] for name, curve in curves.items() if curve[0]}


def rule_of_thumb(composed: Budget) -> tuple[float, float]:
    """Returns the σ of the (ε/√M, δ/M) rule, and the ε that M such runs really spend at δ."""
    members, event = composed.members, composed.plan.event

    def one_member(noise: float) -> list[Gaussian]:
        return [dataclasses.replace(event, noise_multiplier=noise)]

    epsilon = (composed.target_epsilon or composed.epsilon) / math.sqrt(members)
    noise = calibrate_noise(one_member, epsilon, composed.delta / members, composed.accountant)
    events = one_member(noise) * members
    return noise, accounting.epsilon_of(events, composed.delta, composed.accountant)

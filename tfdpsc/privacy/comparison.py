"""What `plan` compares: one noise level's ε by scheme and accountant, and a rule of thumb."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from tfdpsc.privacy.accounting import epsilon_of, round_up
from tfdpsc.privacy.budget import Budget, calibrate_noise, split_budget
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.settings import SAMPLERS, PrivacySettings

COLUMNS = ("pld", "rdp", "moments", "advanced composition")


def _epsilon(budget: Budget, sampling: str, column: str, steps: int) -> float | None:
    event = dataclasses.replace(budget.plan, sampling=sampling, steps=steps).event
    count, delta = event.steps * budget.runs, budget.delta
    if column == "advanced composition":
        each = epsilon_of([dataclasses.replace(event, steps=1)], delta / 2 / count, "pld")
        spread = each * math.sqrt(2 * count * math.log(2 / delta))
        return round_up(spread + count * each * math.expm1(min(each, 500)))
    events = [event] * budget.runs
    epsilon = epsilon_of(events, delta, column)
    return None if column == "pld" and epsilon == epsilon_of(events, delta, "rdp") else epsilon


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


def ensembles(settings: PrivacySettings, rows: int, family: str, members: int) -> list[list[Any]]:
    """Returns the name, σ, q, steps and real ε of each way to share a budget among M members."""
    split = functools.partial(split_budget, num_units=rows, family=family, members=members)
    batch = settings.batch_size and max(1, min(settings.batch_size, rows // members))
    composed = split(settings)
    partitioned = split(dataclasses.replace(settings, batch_size=batch), mode="partitioned")

    def by_rule(noise: float) -> Plan:
        return dataclasses.replace(composed.plan, noise_multiplier=noise)

    epsilon, delta = composed.target_epsilon or composed.epsilon, composed.delta
    each = (epsilon / math.sqrt(members), delta / members)
    noise = calibrate_noise(lambda s: [by_rule(s).event], *each, composed.accountant)
    rule = dataclasses.replace(composed, plan=by_rule(noise))
    ways = {"composed": composed, "partitioned": partitioned, "(ε/√M, δ/M) rule": rule}
    return [
        [name, way.plan.noise_multiplier, way.plan.sampling_prob, way.plan.steps, way.epsilon]
        for name, way in ways.items()
    ]

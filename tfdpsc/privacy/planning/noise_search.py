"""From a target ε back to the noise that meets it."""

import math
from collections.abc import Callable, Sequence

from tfdpsc.errors import InputError, require_positive
from tfdpsc.privacy.accounting import MOST_NOISE, epsilon_of
from tfdpsc.privacy.events import Event

_LEAST_NOISE = 0.05


def calibrate_noise(
    events_for: Callable[[float], Sequence[Event]], epsilon: float, delta: float, accountant: str
) -> float:
    """Returns the least σ at which the reported ε of `events_for(σ)` is in target."""
    require_positive("epsilon", epsilon)
    noise = least_noise(lambda s: epsilon_of(events_for(s), delta, accountant) <= epsilon)
    if noise is None:
        raise InputError(
            f"No amount of noise reaches epsilon = {epsilon:g} under the {accountant} accountant. "
            "Raise --epsilon, or try --accountant=pld."
        )
    return noise


def least_noise(suffices: Callable[[float], bool]) -> float | None:
    """Returns a σ that was seen to suffice and is within 0.02% of the least, if there is one."""
    high = 4.0
    while not suffices(high):
        high *= 4
        if high > MOST_NOISE:
            return None
    while high / 2 >= _LEAST_NOISE and suffices(high / 2):
        high /= 2
    low = high / 2
    while high / low > 1.0002:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high

"""Default batch size, length and clip norm, from the kind of model, N and ε alone."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class _Habits:
    """Steps grow with the square root of the signal: N over the noise of one Gaussian release."""

    batch_size: int
    steps_per_root_signal: float
    l2_norm_clip: float


_LINEAR_ON_FEATURES = _Habits(4096, 1.5, 0.1)
_DEEP = _Habits(1024, 5.0, 1.0)
_HABITS = {
    "scatter": _LINEAR_ON_FEATURES,
    "backbone": _LINEAR_ON_FEATURES,
    "cnn": _Habits(2048, 3.6, 1.0),
    "linear": _Habits(2048, 4.0, 1.0),
}
_LEAST_STEPS, _MOST_STEPS = 60, 3000
_PLAIN_BATCH_SIZE, _PLAIN_EPOCHS, _PLAIN_LEAST_STEPS = 256, 12, 600


def batch_size(family: str, num_units: float, noisy: bool) -> int:
    """Returns the expected batch size. Past a fifth of the data, more buys almost nothing."""
    wanted = _HABITS.get(family, _DEEP).batch_size if noisy else _PLAIN_BATCH_SIZE
    return max(1, min(wanted, round(num_units / 5)))


def steps(family: str, num_units: float, batch: float, release_noise: float) -> int:
    """Returns the steps, given the σ of one Gaussian release that costs a run's whole budget."""
    if release_noise == 0:
        return max(_PLAIN_LEAST_STEPS, math.ceil(_PLAIN_EPOCHS * num_units / batch))
    habits = _HABITS.get(family, _DEEP)
    wanted = habits.steps_per_root_signal * math.sqrt(num_units / release_noise)
    return max(round(min(max(wanted, _LEAST_STEPS), _MOST_STEPS)), math.ceil(num_units / batch))


def shuffled_epochs(family: str, num_units: float, batch: float, release_noise: float) -> int:
    """Returns whole epochs, since a part of one is charged as all of it."""
    return max(1, round(steps(family, num_units, batch, release_noise) * batch / num_units))


def l2_norm_clip(family: str) -> float:
    return _HABITS.get(family, _DEEP).l2_norm_clip

"""Default batch size, length and clip norm, from the kind of model, N and ε alone."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class _Habits:
    """Steps grow with the square root of the signal: N over the noise of one Gaussian release."""

    batch_size: int
    steps_per_root_signal: float
    l2_norm_clip: float
    least_steps: int = 60


_DEEP = _Habits(1024, 5.0, 1.0)
_HABITS = {
    "scatter": _Habits(4096, 1.5, 0.1),
    "backbone": _Habits(4096, 1.5, 0.1, least_steps=120),
    "text": _Habits(4096, 1.5, 0.5),
    "cnn": _Habits(2048, 3.6, 1.0),
    "linear": _Habits(2048, 4.0, 1.0),
    "table": _Habits(2048, 4.0, 1.15, least_steps=150),
}
_MOST_STEPS = 3000
_AMPLE_SIGNAL = 600  # Over the root of a table's columns.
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
    return max(
        round(min(max(wanted, habits.least_steps), _MOST_STEPS)), math.ceil(num_units / batch)
    )


def shuffled_epochs(family: str, num_units: float, batch: float, release_noise: float) -> int:
    """Returns whole epochs, since a part of one is charged as all of it."""
    return max(1, round(steps(family, num_units, batch, release_noise) * batch / num_units))


def l2_norm_clip(family: str, num_units: float, release_noise: float, columns: float) -> float:
    """Returns the clip norm. For `table` and `text` it follows the number of columns.

    An encoded row's norm grows with the root of that number. Clipping below it shrinks the large
    gradients of a rare class most, and so its probabilities. Only a table that the noise would
    otherwise drown is clipped harder, by up to a half.
    """
    clip = _HABITS.get(family, _DEEP).l2_norm_clip
    if family == "text":
        return round(clip * math.sqrt(max(columns, 1)), 2)
    if family != "table":
        return clip
    root = math.sqrt(columns + 1)
    signal = num_units / release_noise / root if release_noise else math.inf
    return round(clip * root * min(max((signal / _AMPLE_SIGNAL) ** 0.2, 0.5), 1.0), 2)


def family_of(model: str, columns: float, has_text: bool = False) -> str:
    """Returns the name that picks the defaults: `table` or `text` for a table's linear model."""
    return ("text" if has_text else "table") if model == "linear" and columns else model

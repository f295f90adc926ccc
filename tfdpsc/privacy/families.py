"""The defaults of each family of models. They follow from the family, N and ε alone."""

import dataclasses
import math

_MOST_STEPS = 3000
_AMPLE_SIGNAL = 600  # Over the root of a table's columns.
_PLAIN_BATCH_SIZE, _PLAIN_EPOCHS, _PLAIN_LEAST_STEPS = 256, 12, 600


@dataclasses.dataclass(frozen=True)
class FamilyDefaults:
    """One family's row of the table. The values given here are those of a deep network.

    Attributes:
        batch_size: The most that an expected batch holds.
        batch_share: The most of the units that it holds. Past a fifth, more buys a few percent
            less noise, which is worth its time only for a small head.
        steps_per_root_signal: Steps grow with the square root of the signal, which is N over the
            noise of one Gaussian release.
        l2_norm_clip: For `table` and `text`, before the number of columns scales it.
        least_steps: The fewest steps under noise.
        drift: The default rate lets the noise move each weight this far over the whole run.
        drift_per_root_signal: The cap on `drift`, over the root of one class's signal. Where that
            is faint, the noise would wipe out what the class names gave.
        largest_step: The cap on rate × clip norm / (1 − momentum).
        schedule: Of the default rate under noise.
        has_frozen_features: Whether it is one Dense layer on features of a known norm. `drift`
            is then that of the logits, as each feature carries noise into them.
        centres_two_classes: Whether such features are centred for two classes as well as for
            more. A rare outcome needs a large intercept, which beside long features only their
            mean can give.
        linear_adam_rate: For one layer without noise, Adam's rate on features of norm 1.
        plain_rate_factor: On the optimizer's usual rate, without noise.
    """

    batch_size: int = 1024
    steps_per_root_signal: float = 5.0
    l2_norm_clip: float = 1.0
    batch_share: float = 0.2
    least_steps: int = 60
    drift: float = 0.15
    drift_per_root_signal: float = math.inf
    largest_step: float = 4.0
    schedule: str = "constant"
    has_frozen_features: bool = False
    centres_two_classes: bool = False
    linear_adam_rate: float | None = None
    plain_rate_factor: float = 1.0


_LINEAR = FamilyDefaults(2048, 4.0, drift=0.28, largest_step=6.0, linear_adam_rate=0.1)
_FROZEN = FamilyDefaults(
    4096, 1.5, 0.1, drift=3.16, largest_step=25.0, has_frozen_features=True, linear_adam_rate=0.1
)
_TEXT = dataclasses.replace(_FROZEN, batch_share=1.0, drift=1.5, drift_per_root_signal=0.3)
_FAMILIES = {
    "cnn": FamilyDefaults(2048, 3.6, drift=0.1, largest_step=6.0),
    "pooled_embedding": FamilyDefaults(drift=0.5, largest_step=25.0, plain_rate_factor=20.0),
    "linear": _LINEAR,
    # On a table, a falling rate averages the late steps' noise as well as averaging weights.
    "table": dataclasses.replace(
        _LINEAR, l2_norm_clip=1.15, least_steps=150, drift=0.3, largest_step=20.0, schedule="linear"
    ),
    "scatter": dataclasses.replace(_FROZEN, linear_adam_rate=0.03),
    "backbone": dataclasses.replace(_FROZEN, least_steps=120),
    "signal": dataclasses.replace(_FROZEN, least_steps=120),
    "text": dataclasses.replace(_TEXT, l2_norm_clip=0.5, centres_two_classes=True),
    "text_encoder": dataclasses.replace(_TEXT, batch_size=8192, l2_norm_clip=4.0),
}


def defaults_of(family: str) -> FamilyDefaults:
    """Returns a family's defaults. One that is not listed counts as a deep network."""
    return _FAMILIES.get(family, FamilyDefaults())


def batch_size(family: str, num_units: float, noisy: bool) -> int:
    """Returns the expected batch size."""
    defaults = defaults_of(family) if noisy else FamilyDefaults(_PLAIN_BATCH_SIZE)
    return max(1, min(defaults.batch_size, round(num_units * defaults.batch_share), int(num_units)))


def steps(family: str, num_units: float, batch: float, release_noise: float) -> int:
    """Returns the steps, given the σ of one Gaussian release that costs a run's whole budget."""
    if release_noise == 0:
        return max(_PLAIN_LEAST_STEPS, math.ceil(_PLAIN_EPOCHS * num_units / batch))
    defaults = defaults_of(family)
    wanted = defaults.steps_per_root_signal * math.sqrt(num_units / release_noise)
    return max(
        round(min(max(wanted, defaults.least_steps), _MOST_STEPS)), math.ceil(num_units / batch)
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
    clip = defaults_of(family).l2_norm_clip
    if family == "text":
        return round(clip * math.sqrt(max(columns, 1)), 2)
    if family != "table":
        return clip
    root = math.sqrt(columns + 1)
    signal = num_units / release_noise / root if release_noise else math.inf
    return round(clip * root * min(max((signal / _AMPLE_SIGNAL) ** 0.2, 0.5), 1.0), 2)


def family_of(model: str, columns: float, has_text: bool = False) -> str:
    """Returns the name that picks the defaults, which on a table is not always the model's own."""
    if model == "backbone" and columns:
        return "text_encoder"
    return ("text" if has_text else "table") if model == "linear" and columns else model

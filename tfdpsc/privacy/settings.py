"""What the user asks of privacy, and the defaults. Light to import, so that `--help` is quick."""

import dataclasses
import math
from collections.abc import Callable

from tfdpsc.errors import (
    InputError,
    require_choice,
    require_count,
    require_fraction,
    require_positive,
)

ACCOUNTANTS = ("rdp", "pld", "moments")
SAMPLERS = ("poisson", "fixed", "shuffle")
AGGREGATORS = ("confident", "gnmax", "lnmax", "sparse_vector")
ENSEMBLE_MODES = ("composed", "partitioned")
DEFAULT_EPSILON = 3.0
MOST_STEPS = 10_000_000
_MOST_TEACHERS = 5000
_MOST_USUAL_STEPS = 3000
_AMPLE_SIGNAL = 600  # Over the root of a table's columns.
_PLAIN_BATCH_SIZE, _PLAIN_EPOCHS, _PLAIN_LEAST_STEPS = 256, 12, 600


def _check(settings: object, require: Callable[..., None], *names: str, **bounds: int) -> None:
    """Checks those of these fields that are set."""
    for name in names:
        if (value := getattr(settings, name)) is not None:
            require(name, value, **bounds)


@dataclasses.dataclass(frozen=True)
class PrivacySettings:
    """The budget and the shape of DP-SGD. What is left as None follows the model, N and ε.

    Attributes:
        epsilon: The privacy budget, 3 by default. `inf` trains without privacy.
        noise_multiplier: Fix the noise, and let ε follow from it.
        delta: By default 1e-5, or the largest power of ten below 1/N if that is smaller.
        accountant: rdp (tensorflow-privacy's compute_dp_sgd_privacy), pld or moments.
        sampling: poisson; fixed, for batches of one size under replace-one adjacency; or shuffle,
            for epochs that use each record once and get no amplification.
        batch_size: The expected size of a batch.
        epochs: Expected passes over the training split.
        steps: Training steps, in place of epochs.
        l2_norm_clip: The largest gradient norm that one unit may contribute.
        clip_quantile: Adapt the clip norm, privately, to this quantile of the gradient norms.
        insecure_seed: Seed noise, sampling and splits, for debugging. The result is NOT private.
    """

    epsilon: float | None = None
    noise_multiplier: float | None = None
    delta: float | None = None
    accountant: str = "rdp"
    sampling: str = "poisson"
    batch_size: int | None = None
    epochs: float | None = None
    steps: int | None = None
    l2_norm_clip: float | None = None
    clip_quantile: float | None = None
    insecure_seed: int | None = None

    def __post_init__(self) -> None:
        for first, second in (("epsilon", "noise_multiplier"), ("epochs", "steps")):
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise InputError(f"{first} and {second} each fix the other. Give only one.")
        if self.epsilon is not None and not self.epsilon > 0:
            raise InputError(
                f"epsilon must be above 0, or inf for no privacy, but is {self.epsilon!r}."
            )
        _check(self, require_positive, "noise_multiplier", "epochs", "l2_norm_clip")
        _check(self, require_fraction, "delta", "clip_quantile")
        _check(self, require_count, "batch_size")
        _check(self, require_count, "steps", most=MOST_STEPS)
        # Outside this range float32 cannot hold the squared norms or the noise.
        if self.l2_norm_clip is not None and not 1e-6 <= self.l2_norm_clip <= 1e6:
            raise InputError(f"l2_norm_clip must be from 1e-6 to 1e6, but is {self.l2_norm_clip}.")
        require_choice("accountant", self.accountant, ACCOUNTANTS)
        if self.sampling == "replacement":
            raise InputError(
                "Sampling with replacement can put one record in a batch many times, so a step has "
                "no fixed sensitivity, and the accountants here cannot bound it. Use "
                "--sampling=poisson or fixed."
            )
        require_choice("sampling", self.sampling, SAMPLERS)
        if (self.sampling, self.accountant) == ("fixed", "pld"):
            raise InputError("The pld accountant cannot count fixed-size batches. Use rdp.")

    @property
    def target_epsilon(self) -> float | None:
        """The ε to calibrate the noise to, or None where the noise is given."""
        if self.noise_multiplier is not None:
            return None
        return DEFAULT_EPSILON if self.epsilon is None else self.epsilon

    @property
    def replace_one(self) -> bool:
        return self.sampling == "fixed"

    def delta_for(self, num_units: int) -> float:
        """Returns δ for a data set of this size, and refuses one that protects nobody."""
        if self.delta is None:
            return min(1e-5, float(f"1e-{len(str(num_units))}"))
        if self.delta * num_units >= 1:
            raise InputError(
                f"delta = {self.delta:g} is not below 1/N = {1 / num_units:.3g}, which would allow "
                f"publishing whole records. Use --delta=1e-{max(5, len(str(num_units)))} or less."
            )
        return self.delta


@dataclasses.dataclass(frozen=True)
class SearchSpace:
    """The search. A list that is left out is a few values around the default.

    Attributes:
        trials: The number of trials on public data, or their mean number on private data.
        learning_rates: The learning rates to try.
        l2_norm_clips: The clip norms to try.
        batch_sizes: The batch sizes to try.
        step_counts: The numbers of steps to try.
    """

    trials: int = 10
    learning_rates: tuple[float, ...] = ()
    l2_norm_clips: tuple[float, ...] = ()
    batch_sizes: tuple[int, ...] = ()
    step_counts: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not 2 <= self.trials <= 1000:
            raise InputError(f"trials must be from 2 to 1,000, but is {self.trials}.")
        for name in ("learning_rates", "l2_norm_clips", "batch_sizes", "step_counts"):
            if len(getattr(self, name)) > 10:
                raise InputError(f"{name} takes at most 10 values.")
            for value in getattr(self, name):
                require_positive(f"Each of {name}", value)


@dataclasses.dataclass(frozen=True)
class Voting:
    """The teachers and their vote.

    Attributes:
        teacher: What --model takes, or a module:function that returns an object with `fit` and
            `predict`. By default the same as the student.
        teachers: How many. By default one for every 100 records, and at most 250.
        aggregator: confident (Confident-GNMax), gnmax, lnmax or sparse_vector.
        max_answers: The cap on noisy answers or, for sparse_vector, on unstable queries. The noise
            then follows. By default the noise follows the number of teachers, and the cap from it.
        teacher_steps: A Keras teacher's training steps. By default 20 passes over its shard.
        teacher_learning_rate: A Keras teacher's first rate, for Adam.
    """

    teacher: str | None = None
    teachers: int | None = None
    aggregator: str = "confident"
    max_answers: int | None = None
    teacher_steps: int | None = None
    teacher_learning_rate: float | None = None

    def __post_init__(self) -> None:
        require_choice("aggregator", self.aggregator, AGGREGATORS)
        _check(self, require_count, "teachers", most=_MOST_TEACHERS)
        _check(self, require_count, "max_answers", "teacher_steps", most=MOST_STEPS)
        _check(self, require_positive, "teacher_learning_rate")
        if self.teachers == 1:
            raise InputError("One teacher cannot hide in a vote. Use many more --teachers.")

    def count_for(self, nominal_units: float) -> int:
        """Returns how many teachers to train on about this many records or people."""
        most = 1000 if self.aggregator == "sparse_vector" else 250  # It needs wide leads.
        if self.teachers is not None and self.teachers > nominal_units:
            raise InputError(
                f"There are more teachers than the {nominal_units:,.0f} records to train them on. "
                "Lower --teachers."
            )
        return self.teachers or min(max(round(nominal_units / 100), 2), most)


@dataclasses.dataclass(frozen=True)
class FamilyDefaults:
    """The defaults of a family of models. The values given here are those of a deep network.

    Its methods take the σ of one Gaussian release that costs a run's whole budget, as `noise`.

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

    def batch_for(self, units: float, noise: float) -> float:
        usual = self if noise else FamilyDefaults(_PLAIN_BATCH_SIZE)
        most = min(usual.batch_size, round(units * usual.batch_share), int(units))
        return min(units, max(1, most))

    def steps_for(self, units: float, batch: float, noise: float) -> int:
        if not noise:
            return max(_PLAIN_LEAST_STEPS, math.ceil(_PLAIN_EPOCHS * units / batch))
        wanted = max(self.steps_per_root_signal * math.sqrt(units / noise), self.least_steps)
        return max(round(min(wanted, _MOST_USUAL_STEPS)), math.ceil(units / batch))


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


def usual_clip_norm(family: str, units: float, noise: float, columns: float) -> float:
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
    signal = units / noise / root if noise else math.inf
    return round(clip * root * min(max((signal / _AMPLE_SIGNAL) ** 0.2, 0.5), 1.0), 2)


def family_of(model: str, columns: float, has_text: bool = False) -> str:
    """Returns the name that picks the defaults, which on a table is not always the model's own."""
    if model == "backbone" and columns:
        return "text_encoder"
    return ("text" if has_text else "table") if model == "linear" and columns else model

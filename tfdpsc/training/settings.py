"""The settings of a training: how its noisy gradients are used. Nothing here changes ε."""

import dataclasses
import math
import re
from typing import Any

from tfdpsc import errors
from tfdpsc.errors import InputError, require_choice, require_count, require_positive
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.settings import defaults_of

OPTIMIZERS = ("sgd", "adam")
SCHEDULES = ("constant", "cosine", "linear")
PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
ENGINE_NAMES = ("auto", "layerwise", "vectorized", "tfp")
_PLAIN_RATES = {"sgd": 0.02, "adam": 0.001}
_FORM = re.compile(r"\S+#[0-9a-f]{16}")


class ObjectSetting(str):
    """A Python object, such as a loss or an optimizer, as a setting: the text `NAME#HASH`.

    Cache keys and stored settings hold the text alone, so a finished run opens without the object.
    """

    value: Any

    @classmethod
    def of(cls, name: str, digest: str, value: Any) -> "ObjectSetting":
        setting = cls(f"{'_'.join(name.split())}#{digest[:16]}")
        setting.value = value
        return setting

    def holding(self, value: Any) -> "ObjectSetting":
        """Returns the same text, for an object that has been completed."""
        name, _, digest = self.rpartition("#")
        return self.of(name, digest, value)

    def __deepcopy__(self, memo: object) -> "ObjectSetting":
        return self


def is_object(setting: object) -> bool:
    """Whether a setting stands for an object, be that at hand or not."""
    return isinstance(setting, str) and _FORM.fullmatch(setting) is not None


def object_of(setting: str) -> Any:
    """Returns the object behind a setting."""
    if not isinstance(setting, ObjectSetting):
        raise InputError(
            f"This needs {setting.rpartition('#')[0]!r}, a Python object that was given to `fit` "
            "and is not stored with the run. Only `fit` can train with it."
        )
    return setting.value


def plain_rate(optimizer: str, family: str, squared_norm: float) -> float:
    """Returns the default rate without noise. Adam moves every weight of one layer alike."""
    defaults = defaults_of(family)
    if optimizer == "adam" and defaults.linear_adam_rate:
        return min(defaults.linear_adam_rate / math.sqrt(squared_norm), 0.03)
    return _PLAIN_RATES[optimizer] * defaults.plain_rate_factor


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """The optimizer and the checkpoints.

    Attributes:
        optimizer: sgd or adam. By default sgd, and adam without privacy.
        learning_rate: By default it follows the model and the noise.
        momentum: SGD's momentum, or Adam's beta 1.
        schedule: constant, cosine or linear. By default a given learning rate is constant, and
            the linear model's on a table falls linearly.
        engine: The clipping engine: auto, layerwise, vectorized or tfp.
        precision: Of hidden layers in training: float32, mixed_float16 or mixed_bfloat16.
        num_checkpoints: How many evenly spaced checkpoints to keep.
        class_weights: A public weight for each class, as NAME:WEIGHT. Others weigh 1. `balanced`
            evens the classes out by noisy counts, which take 4% of the steps.
        max_rows_per_group: The most rows of one person in a step, drawn anew each time.
        embedding_rate_factor: How many times faster than other weights SGD moves embeddings. By
            default it follows the model, and is 1 beside a given learning rate.
    """

    optimizer: str | None = None
    learning_rate: float | None = None
    momentum: float = 0.9
    schedule: str | None = None
    engine: str = "auto"
    precision: str = "float32"
    num_checkpoints: int = 50
    class_weights: tuple[str, ...] = ()
    max_rows_per_group: int = 4
    embedding_rate_factor: float | None = None

    def __post_init__(self) -> None:
        if not is_object(self.optimizer):
            require_choice("optimizer", self.optimizer or "sgd", OPTIMIZERS)
        require_choice("schedule", self.schedule or "constant", SCHEDULES)
        require_choice("engine", self.engine, ENGINE_NAMES)
        require_choice("precision", self.precision, PRECISIONS)
        for name in ("learning_rate", "embedding_rate_factor"):
            if (value := getattr(self, name)) is not None:
                require_positive(name, value)
        errors.require_fraction("momentum", self.momentum, zero=True)
        require_count("num_checkpoints", self.num_checkpoints, 10_000)
        require_count("max_rows_per_group", self.max_rows_per_group, 1024)
        self.weight_by_class()

    @property
    def is_balanced(self) -> bool:
        return self.class_weights in ("balanced", ("balanced",))

    def weight_by_class(self) -> dict[str, float]:
        weights = {}
        for item in () if self.is_balanced else self.class_weights:
            name, colon, text = item.rpartition(":")
            try:
                weights[name.strip()] = float(text if colon else "")
            except ValueError:
                raise InputError(
                    f"class_weights takes NAME:WEIGHT pairs, as in yes:5, or `balanced` alone, "
                    f"but has {item!r}."
                ) from None
            require_positive(f"The weight of class {name!r}", weights[name.strip()])
        return weights

    def completed(
        self, plan: Plan, family: str, squared_norm: float = 1, classes: int = 2
    ) -> "TrainingSettings":
        """Fills in the defaults, from public values alone. `squared_norm` is a row's features'."""
        if is_object(self.optimizer) and self.learning_rate is None:
            return self  # The Keras optimizer has a schedule of its own.
        noisy = plan.noise_multiplier > 0
        optimizer = self.optimizer or ("sgd" if noisy else "adam")
        if self.learning_rate is not None:
            schedule = self.schedule or "constant"
            return dataclasses.replace(self, optimizer=optimizer, schedule=schedule)
        defaults = defaults_of(family)
        schedule = self.schedule or (defaults.schedule if noisy else "cosine")
        rate = plain_rate(optimizer, family, squared_norm)
        if noisy and plan.l2_norm_clip is not None:
            signal = plan.expected_batch_size * math.sqrt(plan.steps) / plan.noise_multiplier
            drift = min(defaults.drift, defaults.drift_per_root_signal * (signal / classes) ** 0.5)
            drift /= math.sqrt(squared_norm if defaults.has_frozen_features else 1)
            rate = drift / math.sqrt(plan.steps)  # Adam's steps have unit noise.
            if optimizer == "sgd":
                noise = plan.gradient_stddev / plan.expected_batch_size
                rate = min(rate / noise, defaults.largest_step / plan.l2_norm_clip)
                rate *= 1 - self.momentum
        return dataclasses.replace(self, optimizer=optimizer, learning_rate=rate, schedule=schedule)

    def rate_at(self, progress: float) -> float:
        """Returns a completed settings's learning rate, for progress from 0 to 1."""
        if self.learning_rate is None:
            return 0.0  # Unused beside a Keras schedule.
        if self.schedule == "cosine":
            return self.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        return self.learning_rate * (1 - progress if self.schedule == "linear" else 1)

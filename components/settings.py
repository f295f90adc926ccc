"""All the settings of a run, by group. Flags and `fit`'s keywords are their fields."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from tfdpsc.data.source import Fractions, Source
from tfdpsc.errors import InputError, require_choice, require_positive
from tfdpsc.fingerprints import non_defaults
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.settings import (
    COST_FLAGS,
    RULE_FLAGS,
    Limits,
    LossSettings,
    MethodChoice,
    ScoreSettings,
    Target,
)
from tfdpsc.training.devices import Distribution
from tfdpsc.training.settings import TrainingSettings

_RIVALS = (("epsilon", "noise_multiplier"), ("epochs", "steps"), RULE_FLAGS)
_FOR_ONE_COMMAND = (
    *("ledger", "total_epsilon", "distribute", "device", "calibration_data", "push_anyway"),
)


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """Records that are kept apart from the training data.

    Attributes:
        calibration_data: Labelled records to choose the threshold on, in the form of --data. They
            are protected like the rest, unless --public says otherwise.
    """

    calibration_data: str | None = None


@dataclasses.dataclass(frozen=True)
class PublicData:
    """What needs no protection.

    Attributes:
        public: Any of calibration, test and scaling. A split can be public only if it is from a
            file of its own: --calibration_data, --test_data or the data's own test split. scaling
            declares that inputs which look standardised were scaled with public figures.
        public_data: Public inputs, which need no labels.
    """

    public: tuple[str, ...] = ()
    public_data: str | None = None

    def __post_init__(self) -> None:
        for split in self.public:
            require_choice("Each of --public", split, ("calibration", "test", "scaling"))


@dataclasses.dataclass(frozen=True)
class Allowance:
    """The limit on what runs spend together.

    Attributes:
        ledger: A ledger file that several output folders share.
        total_epsilon: The most that all the runs of the folder, or of the --ledger, may spend
            together. Until it is given, that is the first run's --epsilon.
    """

    ledger: str | None = None
    total_epsilon: float | None = None

    def __post_init__(self) -> None:
        if self.total_epsilon is not None:
            require_positive("total_epsilon", self.total_epsilon)


@dataclasses.dataclass(frozen=True)
class Reporting:
    """What is measured for the data's owner.

    Attributes:
        report_by: Columns, also dropped ones, whose subgroups each get their own figures. Numbers
            and dates are cut into ranges. It spends nothing.
    """

    report_by: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Settings:
    """All the groups. `of` sorts flat options into them, and `options` gives those back."""

    model: ModelChoice = dataclasses.field(default_factory=ModelChoice)
    privacy: PrivacySettings = dataclasses.field(default_factory=PrivacySettings)
    allowance: Allowance = dataclasses.field(default_factory=Allowance)
    fractions: Fractions = dataclasses.field(default_factory=Fractions)
    held_out: HeldOut = dataclasses.field(default_factory=HeldOut)
    public: PublicData = dataclasses.field(default_factory=PublicData)
    recipe: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    method: MethodChoice = dataclasses.field(default_factory=MethodChoice)
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    scoring: ScoreSettings = dataclasses.field(default_factory=ScoreSettings)
    target: Target = dataclasses.field(default_factory=Target)
    limits: Limits = dataclasses.field(default_factory=Limits)
    reporting: Reporting = dataclasses.field(default_factory=Reporting)
    distribution: Distribution = dataclasses.field(default_factory=Distribution)

    def __post_init__(self) -> None:
        if self.scoring.sctd_weighting == "empirical" and self.public.public_data is None:
            raise InputError("Empirical SCTD weights come from public inputs. Give --public_data.")
        if self.method.method == "sat" and self.privacy.sampling == "fixed":
            raise InputError(
                "sat remembers when each record was drawn, and in a batch of fixed size one record "
                "displaces another. The accountant does not cover that. Leave --sampling out."
            )

    @classmethod
    def groups(cls) -> dict[str, Any]:
        return {field.name: field.type for field in dataclasses.fields(cls)}

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        """Sorts flat options into their groups."""
        known = [f.name for group in cls.groups().values() for f in dataclasses.fields(group)]
        for name in options.keys() - set(known):
            hint = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
            raise InputError(f"There is no setting named {name}.{hint}")
        return cls(**{name: fill(group, options) for name, group in cls.groups().items()})

    def amended(self, changes: Mapping[str, Any]) -> "Settings":
        """Returns the settings of a later command, which keeps those that it does not replace."""
        dropped = {name for names in _RIVALS if changes.keys() & names for name in names}
        if changes.keys() & COST_FLAGS:  # One cost is changed, and the other stays.
            dropped -= {*COST_FLAGS}
        kept = {k: v for k, v in self.options().items() if k not in {*dropped, *_FOR_ONE_COMMAND}}
        # That an earlier file was public says nothing of a new one.
        kept["public"] = [name for name in self.public.public if f"{name}_data" not in changes]
        return Settings.of(kept | peel(Source, {"data": "", **changes})[1])

    def options(self) -> dict[str, Any]:
        """Returns what differs from the defaults, in the form that `of` takes."""
        return {k: v for group in vars(self).values() for k, v in non_defaults(group).items()}


def fill(group: Any, options: Mapping[str, Any]) -> Any:
    """Makes a settings dataclass from those of the options that are its fields."""
    given = {f.name: options[f.name] for f in dataclasses.fields(group) if f.name in options}
    return group(**{k: tuple(v) if isinstance(v, list) else v for k, v in given.items()})


def peel(group: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns what `fill` makes, and the options that are left over."""
    own = {field.name for field in dataclasses.fields(group)}
    return fill(group, options), {k: v for k, v in options.items() if k not in own}


def changed_training_flags(before: Settings, after: Settings) -> list[str]:
    """Names the settings that differ, of those that a trained model depends on."""
    old, new = _training_flags(before), _training_flags(after)
    return [f"--{name}" for name in new if new[name] != old[name]]


def _training_flags(settings: Settings) -> dict[str, Any]:
    groups = (settings.model, settings.privacy, settings.fractions, settings.recipe, settings.loss)
    flags = {name: value for group in groups for name, value in vars(group).items()}
    method = settings.method
    return flags | {
        "engine": None,
        "epsilon": settings.privacy.target_epsilon,
        "method": method.training,
        "ensemble_size": method.members(settings.loss),
        "ensemble_mode": method.ensemble_mode,
    }

"""Groups of flags, which are the fields of settings classes, and the topics of `--help`."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Collection
from typing import Any

from docstring_parser import google

from tfdpsc.components.settings import Allowance, HeldOut, PublicData, Reporting, Settings
from tfdpsc.data.source import Fractions, Source
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace, Voting
from tfdpsc.selection.settings import Limits, LossSettings, MethodChoice, ScoreSettings, Target
from tfdpsc.study.settings import Study
from tfdpsc.training.devices import Distribution
from tfdpsc.training.settings import TrainingSettings

# What `--help=TOPIC` shows: a line about it, and its settings classes.
TOPICS: dict[str, tuple[str, tuple[type, ...]]] = {
    "search": ("The values to try", (SearchSpace,)),
    "teachers": ("The teachers and their vote", (Voting,)),
    "study": ("The grid, and the side experiments", (Study,)),
    "data": ("How the data is read and split", (Source, Fractions, HeldOut, PublicData)),
    "model": ("Built-in, imported and pretrained models", (ModelChoice,)),
    "privacy": ("The budget, the noise and the steps", (PrivacySettings, Allowance)),
    "training": ("The optimizer, class weights and the loss", (TrainingSettings, LossSettings)),
    "selection": ("The score by which inputs are rejected", (MethodChoice, ScoreSettings)),
    "target": ("What to certify, to require and to report", (Target, Limits, Reporting)),
    "devices": ("Where to train", (Distribution,)),
}


@dataclasses.dataclass(frozen=True)
class Group:
    """Flags made from a dataclass's fields, with help from its docstring's `Attributes`."""

    settings: Any
    only: Collection[str] | None = None
    without: Collection[str] = ()

    @property
    def title(self) -> str:
        return (inspect.getdoc(self.settings) or "").splitlines()[0]

    def fields(self) -> list[dataclasses.Field]:
        return [
            field
            for field in dataclasses.fields(self.settings)
            if (self.only is None or field.name in self.only) and field.name not in self.without
        ]

    def kind_of(self, name: str) -> Any:
        hint = typing.get_type_hints(self.settings)[name]
        is_optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return typing.get_args(hint)[0] if is_optional else hint

    def meanings(self) -> dict[str, str]:
        """Returns each flag's help on one line, with its default."""
        entries = google.parse(inspect.getdoc(self.settings)).params
        texts = {entry.arg_name: " ".join((entry.description or "").split()) for entry in entries}
        return {field.name: texts[field.name] + _default_note(field) for field in self.fields()}


def _default_note(field: dataclasses.Field) -> str:
    if field.default is True:
        return f" On by default; --no{field.name} turns it off."
    has_none = field.default in (dataclasses.MISSING, None, False, ())
    shown = ",".join(map(str, field.default)) if type(field.default) is tuple else field.default
    return "" if has_none else f" Default: {shown}."


@dataclasses.dataclass(frozen=True)
class Output:
    """The run.

    Attributes:
        output_dir: The folder for the model, its reports and its ledger.
        dry_run: Show the noise, the steps, the time and any problem, and spend nothing.
    """

    output_dir: str
    dry_run: bool = False


FOLDER = Group(Output, only=("output_dir",))
DEVICE = Group(Distribution, only=("device",))  # For the commands that train on a single one.
ON_ONE_DEVICE = (Source, *(kind for kind in Settings.groups().values() if kind is not Distribution))
PIPELINE = tuple(map(Group, (Output, *ON_ONE_DEVICE, Distribution)))

# The flags of a first run.
DATA_FLAGS = ("output_dir", "data", "label", "drop_columns", "group_column", "model", "epsilon")
TARGET_FLAGS = ("target_coverage", "target_risk", "target_class_risk")

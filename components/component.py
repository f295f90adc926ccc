"""What a pipeline is wired from: components, and the channels between them."""

import abc
import dataclasses
import difflib
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NoReturn, TypeVar

from tfdpsc.components.cache import Artifact
from tfdpsc.components.run import Job, Properties
from tfdpsc.errors import InputError
from tfdpsc.selection.settings import class_entries

_A = TypeVar("_A", bound=Artifact)


@dataclasses.dataclass(frozen=True)
class Channel(Generic[_A]):
    """A component's output, which may not exist yet."""

    producer: "Component"
    key: str


class Component(abc.ABC):
    """A part of a pipeline, whose inputs are wired by keyword and whose `run` makes its outputs.

        @dataclasses.dataclass(frozen=True, kw_only=True)
        class SizeCheck(Component):
            OUTPUTS = {"blessing": ModelBlessing}

            model: Channel
            most_weights: int

            def run(self, job):
                size = job.get(self.model).network().model.count_params()
                problems = ["The model is too large."] if size > self.most_weights else []
                return {"blessing": {"problems": problems}}

        SizeCheck(model=trainer.outputs["model"], most_weights=10**6)

    Attributes:
        OUTPUTS: The kind of each output, by key.
    """

    OUTPUTS: ClassVar[Mapping[str, type[Artifact]]]

    @property
    def outputs(self) -> dict[str, Channel[Any]]:
        """The outputs by key, to wire into later components."""
        return {key: Channel(self, key) for key in self.OUTPUTS}

    @abc.abstractmethod
    def run(self, job: Job) -> Properties:
        """Fills the output folders, and returns each output's properties."""


class StandardComponent(Component):
    """One of the seven components that make a model. Only they can spend, or shape what ships.

    A `Pipeline` merges their keywords into the run's settings, from which each can `plan`.

    Attributes:
        SETTINGS: The groups of settings whose fields it takes as keywords.
        options: Those that were given, in the form that flags have.
    """

    SETTINGS: ClassVar[tuple[Any, ...]] = ()

    def __init__(self, **options: Any) -> None:
        fields = _fields_of(type(self))
        for name in options.keys() - fields.keys():
            owners = (kind.__name__ for kind in standard_kinds() if name in _fields_of(kind))
            hints = [f" Give it to the {owner}." for owner in owners]
            hints += [f" Did you mean {n}?" for n in difflib.get_close_matches(name, fields, 1)]
            raise InputError("".join([f"{type(self).__name__} takes no {name}.", *hints[:1]]))
        self.options = {k: _as_flag(v, fields[k]) for k, v in options.items() if v is not None}

    def run(self, job: Job) -> NoReturn:
        raise InputError(f"{type(self).__name__} runs only as part of a Pipeline.")

    def _wired(self, name: str, source: Any, kind: type[Artifact]) -> Channel[Any]:
        """Returns `source` if it is an output of this kind. A stored artifact will not do."""
        if isinstance(source, Channel) and source.producer.OUTPUTS.get(source.key) is kind:
            return source
        key = next(k for one in standard_kinds() for k in one.OUTPUTS if one.OUTPUTS[k] is kind)
        raise InputError(
            f'{type(self).__name__}({name}=...) takes outputs["{key}"] of a component in the same '
            "pipeline, and got something else."
        )

    def _all_wired(self, name: str, sources: Any, kind: type[Artifact]) -> tuple[Channel[Any], ...]:
        each = sources if isinstance(sources, list | tuple) else [sources]
        return tuple(self._wired(name, source, kind) for source in each)


def standard_kinds() -> list[type[StandardComponent]]:
    """Returns the seven classes, once `tfdpsc.components.pipeline` has loaded them."""
    kinds = StandardComponent.__subclasses__()
    return [kind for kind in kinds if kind.__module__.startswith("tfdpsc.components.")]


def _fields_of(kind: type[StandardComponent]) -> dict[str, dataclasses.Field]:
    return {field.name: field for group in kind.SETTINGS for field in dataclasses.fields(group)}


def _as_flag(value: Any, field: dataclasses.Field) -> Any:
    """Takes a path for a text and, for a list, a text with commas, a number or a mapping."""
    if "tuple" not in str(field.type):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str):
        return tuple(value.split(","))
    return class_entries(value) if isinstance(value, Mapping | float) else tuple(value)

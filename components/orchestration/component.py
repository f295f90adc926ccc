"""A step of the pipeline: declared inputs, outputs and parameters, and one method."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from tfdpsc import files
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.ledger import Account

if TYPE_CHECKING:
    from tfdpsc.components.distributed.chief import Chief

Properties = dict[str, dict[str, Any]]  # By output key.
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Channel:
    """An output that may not exist yet."""

    producer: "Component"
    key: str

    @property
    def kind(self) -> str:
        return self.producer.OUTPUTS[self.key]


Input = Channel | Artifact


@dataclasses.dataclass(frozen=True)
class Takes:
    """Marks a field as an input, or a tuple of inputs, of this kind."""

    kind: str


UNCACHED = object()  # Marks a parameter whose change is no reason to run the step again.


def _mark_of(field: dataclasses.Field) -> Any:
    return getattr(field.type, "__metadata__", [None])[0]


class Observer:
    """Hears how a pipeline gets on. It is told nothing that depends on the data."""

    def began(self, activity: str) -> None:
        """A step that was not cached has begun."""

    def trained(self, member: int, step: int) -> None:
        """A member has finished a training step."""


@dataclasses.dataclass
class Job:
    """What a running step may use. It is also the step's meter in the ledger.

    Attributes:
        folders: Each output's folder.
        scratch: For temporary files, as private as the rest of the pipeline.
        artifact: Looks up a finished input.
        chief: Leads the devices and workers that train.
    """

    token: str
    folders: Mapping[str, Path]
    scratch: Path
    artifact: Callable[[Input], Artifact]
    account: Account
    observer: Observer
    memo: dict[str, tuple[object, Any]]
    chief: "Chief"

    def released(self) -> int:
        return self.account.steps_released(self.token)

    def advance(self, before: int, after: int) -> None:
        self.account.advance(self.token, before, after)

    def shared(self, name: str, key: object, make: Callable[[], _T]) -> _T:
        """Keeps one costly value under each name, for the next step that has the same key."""
        if name not in self.memo or self.memo[name][0] != key:
            self.memo.pop(name, None)
            self.memo[name] = (key, make())
        return self.memo[name][1]

    def release_once(self, path: Path, release: Callable[[], Mapping[str, Any]]) -> None:
        """Makes a paid-for release, unless an interrupted attempt has already written it."""
        if path.exists():
            self.advance(1, 1)
            return
        if self.released():
            raise InputError(
                f"{path} was paid for and is gone. Restore it, or delete {path.parent} to make "
                "the release, and pay for it, again."
            )
        self.advance(0, 0)
        files.write_json(path, release(), files.OWNER_ONLY)
        try:
            self.advance(0, 1)
        except UnmetError:  # A copy of this folder has used the same charge meanwhile.
            path.unlink()
            raise


@dataclasses.dataclass(frozen=True, eq=False)
class Component(abc.ABC):
    """Subclasses are dataclasses. Fields marked `Takes` are inputs, and the rest parameters.

    Attributes:
        OUTPUTS: The kind of each output, by key.
        ACTIVITY: What to tell the user while it runs.
        VERSION: Part of the cache key. Raise it when a fix makes old outputs wrong.
    """

    OUTPUTS: ClassVar[Mapping[str, str]]
    ACTIVITY: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for field, source in self.inputs():
            if source.kind != _mark_of(field).kind:
                raise TypeError(
                    f"{type(self).__name__}.{field.name} takes {_mark_of(field).kind}, but got "
                    f"{source.kind}."
                )

    @property
    def outputs(self) -> dict[str, Channel]:
        return {key: Channel(self, key) for key in self.OUTPUTS}

    def inputs(self) -> Iterator[tuple[dataclasses.Field, Input]]:
        for field in dataclasses.fields(self):
            if isinstance(_mark_of(field), Takes):
                value = getattr(self, field.name)
                yield from ((field, one) for one in (value if type(value) is tuple else [value]))

    def parameters(self) -> dict[str, Any]:
        """Returns the parameters that belong in the cache key, as JSON."""
        return {
            field.name: _identity(getattr(self, field.name))
            for field in dataclasses.fields(self)
            if _mark_of(field) is None and getattr(self, field.name) != field.default
        }

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend | None:
        """Says what the step will cost. It may read only inputs that cost nothing."""
        return None

    @abc.abstractmethod
    def run(self, job: Job) -> Properties:
        """Fills the output folders. A step that spends finds there what its last attempt left."""


def _identity(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    if dataclasses.is_dataclass(value):
        # Leaving defaults out keeps old runs cached when a later release adds a setting.
        fields = (f for f in dataclasses.fields(value) if getattr(value, f.name) != f.default)
        return {field.name: _identity(getattr(value, field.name)) for field in fields}
    if isinstance(value, tuple | list):
        return [_identity(item) for item in value]
    return float(value) if type(value) is int else value  # epsilon=3 is epsilon=3.0.

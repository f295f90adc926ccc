"""A step of the pipeline: declared inputs, outputs and parameters, and one method."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, Union, get_args

from tfdpsc import fingerprints
from tfdpsc.components.orchestration.artifact import KINDS, Artifact
from tfdpsc.privacy.charge import Charge, Mechanism
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.ledger import Account
from tfdpsc.privacy.randomness import seed_for
from tfdpsc.training.checkpoints import Watch

if TYPE_CHECKING:
    from tfdpsc.components.distributed.chief import Chief
    from tfdpsc.data.schema import Schema
    from tfdpsc.privacy.budget import Budget

Properties = dict[str, dict[str, Any]]  # By output key.
_T = TypeVar("_T")


_A = TypeVar("_A", bound=Artifact)


@dataclasses.dataclass(frozen=True)
class Channel(Generic[_A]):
    """An output that may not exist yet."""

    producer: "Component"
    key: str


Input = Union[Channel[_A], _A]  # noqa: UP007 (`|` cannot be subscripted on Python 3.10)
UNCACHED = object()  # Marks a parameter whose change is no reason to run the step again.


class Get(Protocol):
    """Returns an input's artifact, after running whatever it still needs."""

    def __call__(self, source: Input[_A], /) -> _A: ...


def _kind_taken(hint: Any) -> type[Artifact] | None:
    """Returns the kind of artifact in a field's type, if the field is an input."""
    if hint in KINDS.values():
        return hint
    return next(filter(None, map(_kind_taken, get_args(hint))), None)


class Observer:
    """Hears how a pipeline gets on. It is told nothing that depends on the data."""

    def began(self, activity: str) -> None:
        """A step that was not cached has begun."""

    def committed(self, budget: "Budget") -> None:
        """All that the run will spend is reserved."""

    def encoded(self, percent: int) -> None:
        """A pass of the model over some records has come this far. Each begins with 0."""

    def trained(self, member: int, step: int) -> None:
        """A member has released the checkpoint of this step."""

    def watch(self, member: int, initial: Path, schema: "Schema") -> Watch:
        """Returns what may see a member's noised weights. `initial` holds its untrained network."""
        return Watch()


@dataclasses.dataclass
class Job:
    """What a running step may use. Of these, `get` and `folders` are public.

    Attributes:
        folders: Each output's folder.
        scratch: For temporary files, as private as the rest of the pipeline.
        get: Looks up a finished input.
        chief: Leads the devices and workers that train.
    """

    token: str
    folders: Mapping[str, Path]
    scratch: Path
    get: Get
    account: Account
    observer: Observer
    memo: dict[str, tuple[object, Any]]
    chief: "Chief"

    def begin(self, mechanism: Mechanism, seed: int | None, purpose: str) -> Charge[Mechanism]:
        """Returns the charge for what this step's `spend` declared. `seed` is --insecure_seed."""
        return self.account.begin(self.token, mechanism, seed_for(seed, purpose))

    def shared(self, name: str, key: object, make: Callable[[], _T]) -> _T:
        """Keeps one costly value under each name, for the next step that has the same key."""
        if name not in self.memo or self.memo[name][0] != key:
            self.memo.pop(name, None)
            self.memo[name] = (key, make())
        return self.memo[name][1]


@dataclasses.dataclass(frozen=True, eq=False)
class Component(abc.ABC):
    """One step: a dataclass whose inputs are wired by keyword, and whose `run` makes its outputs.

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

    Fields that are no inputs are parameters. Class and field names are stored, in folders and cache
    keys. A launch script's component is run by `dsl/own.py`, and may not `spend`.

    Attributes:
        OUTPUTS: The kind of each output, by key.
        ACTIVITY: What to tell the user while it runs.
        VERSION: Part of the cache key. Raise it when a fix makes old outputs wrong.
    """

    OUTPUTS: ClassVar[Mapping[str, type[Artifact]]]
    ACTIVITY: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for field, source in self.inputs():
            given = (
                source.producer.OUTPUTS[source.key] if isinstance(source, Channel) else type(source)
            )
            if (wanted := _kind_taken(field.type)) not in (given, Artifact):
                raise TypeError(f"{type(self).__name__}.{field.name} takes {wanted}, not {given}.")

    @property
    def outputs(self) -> dict[str, Channel[Any]]:
        """The outputs by key, to wire into later steps."""
        return {key: Channel(self, key) for key in self.OUTPUTS}

    def inputs(self) -> Iterator[tuple[dataclasses.Field, Input[Any]]]:
        """Yields each input with its field. A tuple yields all its items."""
        for field in dataclasses.fields(self):
            if _kind_taken(field.type):
                value = getattr(self, field.name)
                yield from ((field, one) for one in (value if type(value) is tuple else [value]))

    def parameters(self) -> dict[str, Any]:
        """Returns the parameters that belong in the cache key, as JSON."""
        fields = (f for f in dataclasses.fields(self) if not _kind_taken(f.type))
        cached = {field.name for field in fields if UNCACHED not in get_args(field.type)}
        return {k: _identity(v) for k, v in fingerprints.non_defaults(self).items() if k in cached}

    def spend(self, get: Get) -> Spend | None:
        """Says what the step will cost. It may read only inputs that cost nothing."""
        return None

    @abc.abstractmethod
    def run(self, job: Job) -> Properties:
        """Fills the output folders. A step that spends finds there what its last attempt left."""


def _identity(value: Any) -> Any:
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    if dataclasses.is_dataclass(value):
        return {name: _identity(item) for name, item in fingerprints.non_defaults(value).items()}
    if isinstance(value, tuple | list):
        return [_identity(item) for item in value]
    return float(value) if type(value) is int else value  # epsilon=3 is epsilon=3.0.

"""The `pipeline/` folder: each step is run at most once, and its outputs are kept.

A step is planned first, which gives it a token and its outputs' handles. It runs when one of those
is read. So all that a run will spend can be listed, and reserved, before any of it starts.
"""

import dataclasses
import json
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from tfdpsc import files, upgrade
from tfdpsc.components.keys import Step
from tfdpsc.privacy.events import Spend

_START_AGAIN = "start again in a new output folder"


@dataclasses.dataclass(eq=False)
class Execution:
    """One run of a step, whether planned, interrupted or finished.

    It is stored as `<step>/executions/<id>.json`. The outputs are written last, and mark it
    finished.

    Attributes:
        home: The step's folder.
        key: What it is found again by.
        token: Unique to it, as equal inputs do not give equal noise. A spend's id in the ledger.
        outputs: Each output's kind, properties and files' hashes, once it is finished.
        spends: Its own spend and all those behind it, by token, so that a report misses none.
        kinds: The kind of each output of one that is still to run, and `inputs` its inputs.
        make: Fills the output folders. One that spends finds there what its last attempt left.
    """

    home: Path
    key: str
    token: str
    id: int | None = None
    outputs: dict[str, dict[str, Any]] | None = None
    spends: dict[str, Spend] = dataclasses.field(default_factory=dict)
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    kinds: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inputs: Sequence["Artifact"] = ()
    make: Callable[["Execution"], Mapping[str, Any]] | None = None
    _artifacts: dict[str, "Artifact"] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def read(cls, path: Path) -> "Execution":
        home = path.parents[1]
        stored = upgrade.execution(home.name, files.read_json(path))
        spends = {token: Spend.from_json(spend) for token, spend in stored["spends"].items()}
        return cls(home, stored["key"], stored["token"], stored["id"], stored["outputs"], spends)

    def folder(self, output: str) -> Path:
        return self.home / output / str(self.id)

    def output(self, key: str) -> Any:
        """Returns an artifact. It is always the same one, so that its files are read once."""
        kind = self.outputs[key]["kind"] if self.outputs else self.kinds[key]
        return self._artifacts.setdefault(key, _KINDS.get(kind, Artifact)(self, key))

    def finish(self) -> dict[str, dict[str, Any]]:
        """Returns the outputs, after running whatever they still need."""
        if self.outputs is not None:
            return self.outputs
        assert self.make is not None
        for artifact in self.inputs:
            artifact.execution.finish()
        # Only a step that spends keeps what an earlier attempt left.
        if self.id is None or self.token not in self.spends:
            self.id = self.id or max(_records_in(self.home), default=0) + 1
            for key in self.kinds:
                shutil.rmtree(self.folder(key), ignore_errors=True)
                self.folder(key).mkdir(parents=True)
            self._write(None)
        properties, outputs = self.make(self), {}
        for key, kind in self.kinds.items():
            for path in [*self.folder(key).rglob("*"), self.folder(key)]:
                files.sync(path)
            hashes = files.hash_tree(self.folder(key))
            outputs[key] = {"kind": kind, "properties": properties.get(key, {}), "files": hashes}
        self.outputs = Execution.read(self._write(outputs)).outputs
        self.make = None  # It may hold records.
        return self.finish()

    def description(self) -> Any:
        """Names it by how it is made, as the token of one that is still to run is random."""
        if self.outputs is not None:
            return self.token
        inputs = [artifact.execution.description() for artifact in self.inputs]
        return json.dumps([self.home.name, self.parameters, inputs], sort_keys=True, default=float)

    def _write(self, outputs: Mapping[str, Any] | None) -> Path:
        path = self.home / "executions" / f"{self.id}.json"
        path.parent.mkdir(exist_ok=True)
        spends = {token: spend.to_json() for token, spend in self.spends.items() if outputs}
        # The key is only a hash. With these, a later version can work it out anew.
        parameters = json.dumps(self.parameters, sort_keys=True, default=float)
        content = {"key": self.key, "token": self.token, "id": self.id, "parameters": parameters}
        record = {**content, "outputs": outputs, "spends": spends}
        files.write_json(path, record, files.OWNER_ONLY, crc=True)
        return path


@dataclasses.dataclass(frozen=True, eq=False)
class Artifact:
    """One output of a step: a folder, and a few JSON properties. To read either runs the step.

    Attributes:
        KIND: The stored name of its kind. By default the class's.
    """

    KIND: ClassVar[str] = "Artifact"

    execution: Execution
    key: str

    def __init_subclass__(cls) -> None:
        cls.KIND = vars(cls).get("KIND", cls.__name__)
        _KINDS[cls.KIND] = cls

    def __getitem__(self, name: str) -> Any:
        return self.properties[name]

    @property
    def properties(self) -> dict[str, Any]:
        return self.execution.finish()[self.key]["properties"]

    @property
    def path(self) -> Path:
        """Its folder, whose files are checked the first time."""
        output, folder = self.execution.finish()[self.key], self.execution.folder(self.key)
        # A step that is made again gets a new token, and so do all the spends after it.
        cure = f"delete {folder} and export, for free" if self.key == "export" else _START_AGAIN
        files.require_intact(folder, output.get("files", {}), cure)
        output.pop("files", None)
        return folder

    @property
    def address(self) -> str:
        """Its place under `pipeline/`, as `<step>/<output key>/<execution id>`."""
        self.execution.finish()
        return "/".join(self.execution.folder(self.key).parts[-3:])

    @property
    def token(self) -> str:
        return self.execution.token

    @property
    def is_done(self) -> bool:
        return self.execution.outputs is not None

    @property
    def spends(self) -> Mapping[str, Spend]:
        """Every spend that it depends on, whether made already or still to come."""
        return self.execution.spends

    def paid(self) -> set[str]:
        """Returns the tokens of those spends whose steps have finished."""
        if self.is_done:
            return set(self.spends)
        return {token for artifact in self.execution.inputs for token in artifact.paid()}

    def unpaid(self, **changes: Any) -> Any:
        """Returns it, for a rehearsal, with no spends behind it and perhaps other properties."""
        outputs = {self.key: {"kind": self.KIND, "properties": self.properties | changes}}
        return dataclasses.replace(self.execution, outputs=outputs, spends={}).output(self.key)

    def sibling(self, key: str) -> Any:
        """Runs its step, and returns another output of it."""
        self.execution.finish()
        return self.execution.output(key)


_KINDS: dict[str, type[Artifact]] = {}  # Any other kind is a plain Artifact.


class Cache:
    """The executions of one output folder. The record of a finished one is read once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._stored: dict[Path, Execution] = {}
        self._planned: dict[tuple[str, str], Execution] = {}

    def plan(
        self,
        step: Step,
        make: Callable[[Execution], Mapping[str, Any]],
        spend: Spend | None,
        arguments: Mapping[str, Any],
    ) -> Any:
        """Returns the first output of the execution with these arguments, be it old or new."""
        inputs = []
        for name in step.inputs.split():
            value = arguments[name]
            inputs += [(name, one) for one in (value if isinstance(value, tuple) else [value])]
        parameters = step.parameters(arguments)
        key = step.key(parameters, [(name, one.token, one.key) for name, one in inputs])
        execution = self._planned.get((step.name, key)) or self._stored_or_new(step, key)
        self._planned[step.name, key] = execution
        if execution.outputs is None:
            execution.kinds, execution.parameters, execution.make = step.outputs, parameters, make
            execution.inputs = [artifact for _, artifact in inputs]
            execution.spends = {t: s for one in execution.inputs for t, s in one.spends.items()}
            execution.spends |= {execution.token: spend} if spend else {}
        return execution.output(next(iter(step.outputs)))

    def open(self, address: str) -> Any:
        """Returns the finished artifact at an `Artifact.address`."""
        name, key, number = address.split("/")
        return self._read(self._root / name / "executions" / f"{number}.json").output(key)

    def history(self, *steps: Step) -> list[Execution]:
        """Lists the stored executions of each step, oldest first, whether finished or not."""
        records = (_records_in(self._root / step.name) for step in steps)
        return [self._read(paths[number]) for paths in records for number in sorted(paths)]

    def _read(self, path: Path) -> Execution:
        if path not in self._stored or self._stored[path].outputs is None:
            self._stored[path] = Execution.read(path)
        return self._stored[path]

    def _stored_or_new(self, step: Step, key: str) -> Execution:
        for execution in reversed(self.history(step)):
            if execution.key == key and all(execution.folder(k).is_dir() for k in step.outputs):
                return execution
        return Execution(self._root / step.name, key, secrets.token_hex(16))


def _records_in(home: Path) -> dict[int, Path]:
    paths = home.glob("executions/*.json")
    return {int(path.stem): path for path in paths if path.stem.isdecimal()}

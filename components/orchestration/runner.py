"""Runs components in one output folder, each at most once, and none before it is paid for."""

import dataclasses
import datetime
import hashlib
import json
import math
import secrets
import shutil
from pathlib import Path
from typing import Any, TypeVar

from tfdpsc import files
from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.orchestration.artifact import KINDS, Artifact
from tfdpsc.components.orchestration.component import Channel, Component, Input, Job, Observer
from tfdpsc.errors import UnmetError
from tfdpsc.privacy import accounting
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.ledger import Account, Entry, Terms
from tfdpsc.privacy.settings import MOST_STEPS
from tfdpsc.training import extraction

_A = TypeVar("_A", bound=Artifact)


@dataclasses.dataclass
class Execution:
    """`<component>/executions/<id>.json`. Its `outputs` are written last, and mark it finished."""

    key: str
    token: str
    id: int | None = None
    outputs: dict[str, dict[str, Any]] | None = None
    spends: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)


class Runner:
    """Runs the steps of one output folder.

    A step is cached by its class, version and parameters, and by the executions that made its
    inputs. Each artifact carries the spends of all the steps behind it, so a report misses none.
    """

    def __init__(
        self, output_dir: Path, account: Account, observer: Observer, chief: Chief
    ) -> None:
        self.output_dir, self.root = output_dir, output_dir / "pipeline"
        self.account, self.observer, self._chief = account, observer, chief
        self._executions: dict[Component, Execution] = {}
        self._memo: dict[str, tuple[object, Any]] = {}

    def get(self, source: Input[_A]) -> _A:
        """Returns an artifact, after running whatever it still needs."""
        if not isinstance(source, Channel):
            return source
        component, execution = source.producer, self._execution(source.producer)
        if execution.outputs is None:
            self._execute(component, execution)
        return stored_artifact(self.root, f"{type(component).__name__}/{source.key}/{execution.id}")

    def is_cached(self, source: Input) -> bool:
        return isinstance(source, Artifact) or self._execution(source.producer).outputs is not None

    def entries(self, *sources: Input) -> list[Entry]:
        """Lists every spend that these outputs depend on, whether made already or still to come."""
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        folder, found = str(self.output_dir.resolve()), {}
        for source in sources:
            if self.is_cached(source):
                for token, spend in self.get(source).spends.items():
                    found[token] = Entry(token, spend, folder, now, True, MOST_STEPS)
                continue
            assert isinstance(source, Channel)
            component = source.producer
            found.update({e.id: e for e in self.entries(*(s for _, s in component.inputs()))})
            if cost := component.spend(self.get):
                token = self._execution(component).token
                found[token] = Entry(token, cost, folder, now)
        return list(found.values())

    def reserve(self, *sources: Input, terms: Terms) -> None:
        """Charges, in one go, all that these outputs will cost.

        Their ε is computed here from the entries themselves, so no planner is trusted to meet the
        one that was asked for.
        """
        entries, held = self.entries(*sources), self.account.own().entries
        if terms.epsilon and not all(entry.id in held for entry in entries):
            cost = accounting.total_epsilon(
                [e.spend for e in entries], terms.delta, terms.accountant
            )
            if terms.epsilon * (1 + 1e-4) < cost < math.inf:
                raise UnmetError(f"The plan costs ε = {cost:g}, above its target. Report this bug.")
        self.account.reserve(entries, terms)

    def history(self, kind: type[Component]) -> list[Execution]:
        """Lists the executions of one kind of step, oldest first, whether finished or not."""
        paths = (self.root / kind.__name__).glob("executions/[0-9]*.json")
        return sorted(map(_read_execution, paths), key=lambda execution: execution.id or 0)

    def _execution(self, component: Component) -> Execution:
        if component not in self._executions:
            inputs = [
                [field.name, self._token(source), _output_key(source)]
                for field, source in component.inputs()
            ]
            identity = json.dumps(
                [component.VERSION, component.parameters(), inputs], sort_keys=True, default=float
            )
            key = hashlib.sha256(identity.encode()).hexdigest()
            usable = [
                execution
                for execution in self.history(type(component))
                if execution.key == key
                and all(folder.is_dir() for folder in self._folders(component, execution).values())
            ]
            self._executions[component] = (
                usable[-1] if usable else Execution(key, secrets.token_hex(16))
            )
        return self._executions[component]

    def _token(self, source: Input) -> str:
        if isinstance(source, Artifact):
            return source.token
        return self._execution(source.producer).token

    def _execute(self, component: Component, execution: Execution) -> None:
        spends = {t: s for _, i in component.inputs() for t, s in self.get(i).spends.items()}
        cost = component.spend(self.get)
        if execution.id is None:
            execution.id = max((e.id or 0 for e in self.history(type(component))), default=0) + 1
            self._prepare(component, execution)
        elif cost is None:
            self._prepare(component, execution)
        if cost is not None:
            spends[execution.token] = cost

        self.observer.began(component.ACTIVITY)
        folders = self._folders(component, execution)
        job = Job(
            execution.token,
            folders,
            self.root,
            self.get,
            self.account,
            self.observer,
            self._memo,
            self._chief,
        )
        with extraction.tracked(self.root / "features", self.observer.encoded):
            properties = component.run(job)
        for folder in folders.values():
            for path in [*folder.rglob("*"), folder]:
                files.sync(path)
        outputs = {
            key: {"kind": kind.KIND, "properties": properties.get(key, {})}
            for key, kind in component.OUTPUTS.items()
        }
        execution.spends = {token: spend.to_json() for token, spend in spends.items()}
        self._record(component, dataclasses.replace(execution, outputs=outputs))
        execution.outputs = outputs

    def _prepare(self, component: Component, execution: Execution) -> None:
        for folder in self._folders(component, execution).values():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
        self._record(component, execution)

    def _folders(self, component: Component, execution: Execution) -> dict[str, Path]:
        home = self.root / type(component).__name__
        return {key: home / key / str(execution.id) for key in component.OUTPUTS}

    def _record(self, component: Component, execution: Execution) -> None:
        folder = self.root / type(component).__name__ / "executions"
        folder.mkdir(exist_ok=True)
        files.write_json(folder / f"{execution.id}.json", vars(execution), files.OWNER_ONLY)


def _output_key(source: Input) -> str:
    return source.path.parent.name if isinstance(source, Artifact) else source.key


def _read_execution(path: Path) -> Execution:
    stored = files.read_json(path)
    return Execution(*(stored[field.name] for field in dataclasses.fields(Execution)))


def stored_artifact(root: Path, address: str) -> Any:
    """Opens the finished artifact at `<component>/<output key>/<execution id>`."""
    name, key, number = address.split("/")
    execution = _read_execution(root / name / "executions" / f"{number}.json")
    assert execution.outputs is not None
    output = execution.outputs[key]
    spends = {token: Spend.from_json(spend) for token, spend in execution.spends.items()}
    return KINDS[output["kind"]](root / address, execution.token, output["properties"], spends)


def address_of(artifact: Artifact) -> str:
    return "/".join(artifact.path.parts[-3:])

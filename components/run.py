"""An output folder: its lock, its ledger, its cache, and the artifacts that make up its model."""

import contextlib
import dataclasses
import datetime
import errno
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import filelock

from tfdpsc import files, upgrade
from tfdpsc.components import artifacts, keys
from tfdpsc.components.cache import Artifact, Cache, Execution
from tfdpsc.components.inputs import ModelSource
from tfdpsc.components.settings import Settings
from tfdpsc.components.workers import Chief
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.charge import Charge, Mechanism
from tfdpsc.privacy.events import Part, Spend
from tfdpsc.privacy.ledger import Account, Entry, Ledger, Terms
from tfdpsc.privacy.randomness import seed_for
from tfdpsc.privacy.settings import MOST_STEPS
from tfdpsc.selection.rules import Decision
from tfdpsc.training import extraction
from tfdpsc.training.checkpoints import Watch
from tfdpsc.training.devices import ReplicaGroup

if TYPE_CHECKING:
    from tfdpsc.selection.selector import Selector

_LOG = logging.getLogger(__name__)
_T = TypeVar("_T")
_MANIFEST, _PREVIOUS, _MANIFEST_VERSION = "latest.json", "previous.json", 2
_ARTIFACTS = (
    *("examples", "budget", "schema", "methods", "release", "decision"),
    *("test_scores", "test_release", "evaluation", "held_out", "own_test"),
)
Properties = dict[str, dict[str, Any]]  # What a step returns, by output key.
Payer = tuple[artifacts.Examples, str]  # Records that have paid, by the name of their split.


class Observer:
    """What hears how a run gets on. It is told nothing that depends on the data."""

    def began(self, activity: str) -> None:
        """A step that was not cached has begun."""

    def committed(self, budget: Budget) -> None:
        """All that the run will spend is reserved."""

    def encoded(self, percent: int) -> None:
        """A pass of the model over some records has come this far. Each begins with 0."""

    def trained(self, member: int, step: int) -> None:
        """A member has released the checkpoint of this step."""

    def watch(self, member: int, initial: Path, schema: Schema) -> Watch:
        """Returns what may see a member's noised weights. `initial` holds its untrained network."""
        return Watch()


@dataclasses.dataclass(frozen=True)
class Job:
    """What a running step may use.

    Attributes:
        token: The execution's.
        folders: Each output's folder.
        get: In a launch script's component, returns what an input stands for.
    """

    token: str
    folders: Mapping[str, Path]
    get: Callable[[Any], Any] = lambda artifact: artifact


class Run:
    """An output folder, and the model that is being made in it or was made last.

    The components fill in the artifacts as they plan their steps. `Run.load` reads them back.

    Attributes:
        settings: What the user asked for.
        training: The same, with what a public search or the model's outputs have settled.
        source: The model to train.
        flags: How the data was read, with absolute paths.
        names: The scores that the models offer.
        fixed_classes: The classes, if the model to train fixes them.
        held_out: Calibration records that are no part of `examples`.
        own_test: Test records in place of those of `examples`.
        has_public_data: Whether --public_data was given, which the report then names.
        gates: The blessings of a launch script's own components.
        parent: In an update, the model that it starts from.
        version: The number that it is served under, if it was opened as `served`.
    """

    source: ModelSource
    examples: artifacts.Examples
    description: artifacts.ModelDescription
    budget: artifacts.PlannedBudget
    schema: artifacts.ReleasedSchema
    models: tuple[artifacts.Model, ...] = ()
    names: tuple[str, ...] = ()
    fixed_classes: tuple[str, ...] | None = None
    methods: artifacts.Methods | None = None
    release: artifacts.CalibrationRelease | None = None
    decision: artifacts.ChosenRule | None = None
    test_scores: artifacts.Scores | None = None
    test_release: artifacts.CalibrationRelease | None = None
    evaluation: artifacts.Evaluation | None = None
    held_out: artifacts.Examples | None = None
    own_test: artifacts.Examples | None = None
    gates: tuple[artifacts.ModelBlessing, ...] = ()
    parent: "Run | None" = None
    version: int | None = None
    test_is_public = False
    has_public_data = False
    _account: Account | None = None

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        observer: Observer | None = None,
        chief: Chief | None = None,
    ) -> None:
        self.folder, self.root = folder, folder / "pipeline"
        self.settings = self.training = settings
        self.observer, self.chief = observer or Observer(), chief or Chief(ReplicaGroup())
        self.flags: dict[str, Any] = {}
        self.cache = Cache(self.root)
        self._large: tuple[object, Any] | None = None

    @classmethod
    def find(cls, folder: Path) -> "Run | None":
        """Opens the model that the folder's top-level files describe. It takes no lock."""
        return cls(folder, Settings()).last

    @classmethod
    def load(cls, folder: Path) -> "Run":
        """Like `find`, but refuses a folder in which no training has finished."""
        if (run := cls.find(folder)) is None:
            raise InputError(
                f"{folder} holds no finished run, or its pipeline folder is gone. Check the path. "
                "Repeat the command that made it if that broke off, or train with `tfdpsc run`."
            )
        return run

    @functools.cached_property
    def last(self) -> "Run | None":
        """The model that the folder's top-level files describe."""
        return self.opened(manifest) if (manifest := self.manifest()) else None

    @functools.cached_property
    def served(self) -> "Run | None":
        """The newest version that this folder has pushed, of those that are still there."""
        for push in reversed((self.manifest() or {}).get("pushes", [])):
            if (path := self.folder / push["path"]).is_dir():
                return self.opened({**push, "version": int(path.name)})
        return None

    def opened(self, record: Mapping[str, Any]) -> "Run":
        """Returns another model of this folder, from its `record`."""
        options = record["options"]
        options = {**options, "epsilon": math.inf} if options.get("epsilon") == "inf" else options
        run = Run(self.folder, Settings.of(options))
        run.flags = {k: tuple(v) if isinstance(v, list) else v for k, v in record["flags"].items()}
        run.cache, run.version = self.cache, record.get("version")
        run.restore(record["graph"])
        return run

    @contextlib.contextmanager
    def locked(self) -> Iterator["Run"]:
        """Opens the folder for writing. Reservations that go unused are taken back."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self.root.mkdir(mode=0o700, exist_ok=True)
            self.root.chmod(0o700)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise InputError(
                f"Cannot use {self.folder} as the output folder: {error.strerror}. Give another "
                "--output_dir."
            ) from error
        try:
            lock = filelock.FileLock(self.root / ".lock", timeout=0).acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another process is using {self.folder}. Wait for it, or give another "
                "--output_dir."
            ) from None
        with lock:
            ledger, total = self.settings.allowance.ledger, self.settings.allowance.total_epsilon
            shared = Path(ledger).expanduser() if ledger else None
            self._account = Account(self.folder, shared, total)
            if shared and not shared.exists():
                _announce_ledger(shared, self.folder, total)
            self.account.cancel_unstarted()
            try:
                yield self
            finally:
                with contextlib.suppress(OSError):  # On a full disk, the next run takes them back.
                    self.account.cancel_unstarted()

    def cached(
        self,
        step: keys.Step,
        make: Callable[[Job], Properties],
        spend: Spend | None = None,
        /,
        **key: Any,
    ) -> Any:
        """Plans a step, and returns its first output. It runs when an output is first read.

        Args:
            step: One of `keys.py`.
            make: Fills the output folders, and returns their properties.
            spend: What it costs. It can then get a charge from `begin`, once that is reserved.
            **key: The inputs and the parameters that its outputs depend on.
        """

        def perform(execution: Execution) -> Properties:
            self.observer.began(step.activity)
            job = Job(execution.token, {name: execution.folder(name) for name in step.outputs})
            with extraction.tracked(self.root / "features", self.observer.encoded):
                return make(job)

        return self.cache.plan(step, perform, spend, key)

    def shared(self, key: object, make: Callable[[], _T]) -> _T:
        """Keeps one large value, such as the features, for the next step that has the same key."""
        if self._large is None or self._large[0] != key:
            self._large = None
            self._large = (key, make())
        return self._large[1]

    def selector(self) -> "Selector":
        """Returns what scores raw inputs with the trained models."""
        from tfdpsc.selection.selector import Selector

        return self.shared(
            [model.token for model in self.models],
            lambda: Selector(self.schema.schema, [model.member() for model in self.models]),
        )

    @property
    def account(self) -> Account:
        """The folder's ledger, and any shared one that it also charges."""
        return self._account or Account(self.folder)

    @property
    def charged(self) -> dict[str, Entry]:
        """The entries of the folder's ledger as it stands, by token."""
        return self.account.of_folder().entries

    @property
    def ends(self) -> tuple[Artifact, ...]:
        """The outputs that all of the model's spends lie behind."""
        return (*self.models, *filter(None, [self.release, self.test_release]))

    def entries(self, *outputs: Artifact) -> list[Entry]:
        """Lists every spend behind these outputs, whether made already or still to come."""
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        folder, paid = str(self.folder.resolve()), {t for one in outputs for t in one.paid()}
        spends = {token: spend for one in outputs for token, spend in one.spends.items()}
        return [
            Entry(token, spend, folder, now, token in paid, MOST_STEPS * (token in paid))
            for token, spend in spends.items()
        ]

    def reserve(self, terms: Terms) -> None:
        """Charges, in one go, all that the model will cost.

        Its ε is computed here from the entries themselves, so no planner is trusted to meet the one
        that was asked for.
        """
        entries = self.entries(*self.ends)
        if terms.epsilon and self.spends.keys() - self.charged.keys():
            spends = [entry.spend for entry in entries if entry.spend.part.cohort == self.cohort]
            cost = accounting.total_epsilon(spends, terms.delta, terms.accountant)
            if terms.epsilon * (1 + 1e-4) < cost < math.inf:
                raise UnmetError(f"The plan costs ε = {cost:g}, above its target. Report this bug.")
        self.account.reserve(entries, terms)

    def begin(
        self, job: Job, mechanism: Mechanism, purpose: str, split: str = "train"
    ) -> Charge[Mechanism]:
        """Returns the charge for the spend that a step was planned with, on this split."""
        (self.holder(split).path / f"charged.{job.token}").touch()
        files.sync(self.holder(split).path)
        seed = seed_for(self.budget.budget.insecure_seed, purpose)
        return self.account.begin(job.token, mechanism, seed)

    @property
    def is_paid_for(self) -> bool:
        """Whether the ledger holds a spend of these very models, finished or interrupted.

        A run that stopped right after its schema discovery counts too.
        """
        train = self.examples.part("train")
        parts = self._parts_under(train.partition)
        on_these = {token for token, part in parts.items() if part.cohort == train.cohort}
        discovery = set(self.schema.spends)
        learning = {token for model in self.models for token in model.spends} - discovery
        return bool(learning & on_these or (discovery and discovery == on_these))

    def payers(self, partition: str) -> list[Payer]:
        """Lists the splits of each charged file. Its units keep to them, read or not."""
        parts, listed = self._parts_under(partition), []
        stored = self.cache.history(keys.READING, keys.HELD_OUT, keys.TEST_FILE, keys.COHORT)
        # Not the shared artifacts, which would keep every earlier file in memory once it is read.
        for examples in (artifacts.Examples(one, "examples") for one in stored if one.outputs):
            if examples["partition"] == partition and (tokens := _readers(examples, parts)):
                has_file = any(parts[token].low == artifacts.TEST_FILE[0] for token in tokens)
                names = examples.hashed_splits + ["test"] * has_file
                listed += [(examples, name) for name in names]
        return listed

    def require_known(self, payers: Sequence[Payer], part: Part) -> None:
        """Refuses a spend on `part` if it is unknown who was behind one that is beside it."""
        parts = self._parts_under(part.partition)
        known = {token for examples, _ in payers for token in _readers(examples, parts)}
        for token, entry in self.account.widest().entries.items():
            other = entry.spend.part
            is_beside = other.partition == part.partition and other.high > 1 and other != part
            if is_beside and entry.started and token not in known:
                raise InputError(
                    f"The ledger has a spend on records that {self.root} does not hold, so tfdpsc "
                    f"cannot tell who has paid. Restore that folder or, if {entry.folder} is a "
                    "copy of it that has gone further, go on there."
                )

    def _parts_under(self, partition: str) -> dict[str, Part]:
        """Returns what each of the folder's spends under one split key is charged on."""
        parts = {token: entry.spend.part for token, entry in self.charged.items()}
        return {token: part for token, part in parts.items() if part.partition == partition}

    @property
    def spends(self) -> dict[str, Spend]:
        """Every spend behind the model, its rule and its gate, by token."""
        return {token: spend for end in self.ends for token, spend in end.spends.items()}

    @property
    def cohort(self) -> int:
        """The last update that the model or its rule has had, or 0."""
        holders = (self.examples, self.holder("calibration"))
        return max(one.part(one.hashed_splits[0]).cohort for one in holders)

    @property
    def is_trained(self) -> bool:
        return all(model.is_done for model in self.models)

    @property
    def has_spent_all(self) -> bool:
        return all(end.is_done for end in self.ends)

    @property
    def rule(self) -> Decision | None:
        """The decision rule, if one was sought and found."""
        return self.decision.decision if self.decision else None

    def holder(self, split: str) -> artifacts.Examples:
        """Returns the examples that hold a split, which may have come from a file of its own."""
        return {"calibration": self.held_out, "test": self.own_test}.get(split) or self.examples

    def graph(self) -> dict[str, Any]:
        """Runs what is still to run, and returns where everything is."""
        return {
            "models": [model.address for model in self.models],
            **{name: (one := getattr(self, name)) and one.address for name in _ARTIFACTS},
            "gates": [gate.address for gate in self.gates],
            "names": list(self.names),
            "test_is_public": self.test_is_public,
            "has_public_data": self.has_public_data,
        }

    def record(self) -> dict[str, Any]:
        """Returns what `opened` takes."""
        options = {k: "inf" if v == math.inf else v for k, v in self.settings.options().items()}
        options.pop("push_anyway", None)  # It holds for one command.
        version = {"version": self.version} if self.version else {}
        return {"graph": self.graph(), "options": options, "flags": self.flags, **version}

    def restore(self, graph: Mapping[str, Any]) -> None:
        """Takes up the stored model that `graph` describes."""
        for name in _ARTIFACTS:
            setattr(self, name, graph[name] and self.cache.open(graph[name]))
        self.models = tuple(map(self.cache.open, graph["models"]))
        self.gates = tuple(map(self.cache.open, graph["gates"]))
        self.names, self.has_public_data = tuple(graph["names"]), graph["has_public_data"]
        self.test_is_public = graph["test_is_public"] and self.holder("test").has_own_test

    def manifest(self) -> dict[str, Any] | None:
        """Returns the record of what was last published. After a crash it vouches for no file."""
        for path in (self.root / _MANIFEST, self.root / _PREVIOUS):
            if path.exists():
                content = upgrade.manifest(files.read_json(path, _MANIFEST_VERSION), self.root)
                return content if path.name == _MANIFEST else content | {"files": {}}
        return None

    def write_manifest(self, content: Mapping[str, Any]) -> None:
        content = {**content, "format_version": _MANIFEST_VERSION}
        files.write_json(self.root / _MANIFEST, content, files.OWNER_ONLY, crc=True)

    def retire_manifest(self) -> None:
        """Marks the top-level files as being rewritten. A crash then hides no finished model."""
        with contextlib.suppress(FileNotFoundError):
            (self.root / _MANIFEST).replace(self.root / _PREVIOUS)


def _readers(examples: artifacts.Examples, parts: Mapping[str, Part]) -> set[str]:
    """Returns the tokens that have read these records or, where none was noted, may have."""
    tokens = examples.charges & parts.keys()
    if examples["notes_charges"]:
        return tokens
    mine = [examples.part(name) for name in examples.hashed_splits]
    return tokens | {t for t, p in parts.items() if any(m.low < p.high <= m.high for m in mine)}


def _announce_ledger(path: Path, folder: Path, total_epsilon: float | None) -> None:
    """Says that a shared ledger is new. Refuses a relative path that seems to mean an older one."""
    if not path.is_absolute():
        near = [above / path for above in (*Path.cwd().parents, *folder.absolute().parents)]
        for neighbour in folder.absolute().parent.glob("*/ledger.json"):
            with contextlib.suppress(InputError):  # A neighbour's damage is no concern of this run.
                near.append(Path(Ledger(neighbour).read().shared or ""))
        if older := next((p for p in near if p.name == path.name and p.is_file()), None):
            raise InputError(
                f"There is no ledger {path} in {Path.cwd()}, but there is {older}. Give the full "
                "path of the one that you mean, be it that one or a new one."
            )
    limit = f"ε = {total_epsilon:g}" if total_epsilon else "its first run's ε"
    _LOG.warning("%s is a new ledger, with nothing spent. Its limit is %s.", path.absolute(), limit)

"""The record of every spend, in a file that several processes may share.

An entry is reserved in full before its step starts. It is marked as started, and its
`steps_released` rises, before any result of those steps reaches the disk. Until then it can be
taken back: nothing has been seen, and a step whose entry is gone cannot save anything.
"""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import filelock

from tfdpsc import files, upgrade
from tfdpsc.errors import InputError, UnmetError, refusing
from tfdpsc.privacy import accounting
from tfdpsc.privacy.charge import Charge, Mechanism, Meter, event_of
from tfdpsc.privacy.events import Spend, is_same
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import MOST_STEPS

_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Entry:
    """One spend and how far it has come. `folder` and `time` make a ledger unfit to share."""

    id: str
    spend: Spend
    folder: str = ""
    time: str = ""
    started: bool = False
    steps_released: int = 0


@dataclasses.dataclass(frozen=True)
class Terms:
    """How a run's spends are counted, and what the user asked for.

    Attributes:
        epsilon: The run's --epsilon, unless its noise was given.
        is_under_way: Whether the spends only complete a run that has begun: the rest of its
            training, or its first calibration.
    """

    delta: float
    accountant: str = "rdp"
    epsilon: float | None = None
    is_under_way: bool = False


@dataclasses.dataclass
class LedgerState:
    """A ledger's content. `entries` is replaced and never changed, so a shallow copy stays as is.

    Attributes:
        delta: Fixed by the first spend.
        accountant: That of the newest spend, if the total then fits. Each gives a valid bound.
        total_epsilon: The limit, if the user has named one.
        shared: In an output folder's ledger, the shared ledger that it also charges.
        first_epsilon: The ε of the first run. A ledger of format 1 has none.
    """

    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    delta: float | None = None
    accountant: str = "rdp"
    total_epsilon: float | None = None
    shared: str | None = None
    first_epsilon: float | None = None

    @property
    def spends(self) -> list[Spend]:
        return [entry.spend for entry in self.entries.values()]

    @property
    def epsilon(self) -> float:
        if not self.entries or self.delta is None:
            return 0.0
        return accounting.total_epsilon(self.spends, self.delta, self.accountant)

    @property
    def limit(self) -> float:
        """The named total or else the first run's ε. Infinite until there is either."""
        if self.total_epsilon is not None:
            return self.total_epsilon
        return max(self.first_epsilon or 0, self.epsilon) if self.entries else math.inf

    def take_back(self, ids: Collection[str]) -> None:
        """Removes those of these entries that never started."""
        self.entries = {key: e for key, e in self.entries.items() if e.started or key not in ids}

    def drop_orphans(self) -> None:
        """Takes back the reservations that never started and whose folder is gone."""
        self.take_back([e.id for e in self.entries.values() if not Path(e.folder).exists()])


class Ledger:
    """A `LedgerState` on disk. Every change is made under a lock and written atomically.

    Deleting the file forgets nothing. A shared ledger keeps a hidden copy beside it, by which that
    is noticed. An output folder's has a spare, and failing that the folder's results still count.
    """

    def __init__(self, path: Path, folder: Path | None = None) -> None:
        self.path = path.resolve()  # A link must lead to the same lock, and survive a rewrite.
        self._folder, self._copy = folder, self.path.with_name(f".{self.path.name}.copy")

    @classmethod
    def of(cls, folder: Path) -> "Ledger":
        """Returns an output folder's own ledger."""
        return cls(folder / "ledger.json", folder)

    def _files(self) -> list[Path]:
        """Lists where the state is written. A folder's ledger may serve as a shared one too."""
        paths = [self.path, self._copy] if not self._folder or self._copy.exists() else [self.path]
        if self._folder and (self._folder / "pipeline").is_dir():
            paths.append(self._folder / "pipeline" / "ledger.json")
        return paths

    def read(self) -> LedgerState:
        path = next(filter(Path.exists, self._files()), None)
        if path == self._copy:
            raise InputError(
                f"The ledger {self.path} is gone, and a new one would forget what was spent. "
                f"If it has moved, give its place with --ledger. Otherwise restore it from "
                f"{self._copy}, or delete that too to start from nothing."
            )
        if path:
            stored = files.read_json(path, _VERSION)
        elif self._folder:
            stored = upgrade.ledger_from_results(self._folder, MOST_STEPS)
        else:
            return LedgerState()
        stored.pop("format_version", None)
        with refusing(f"{path} is no ledger.", "Check the path, or restore it from a backup."):
            entries = [e | {"spend": Spend.from_json(e["spend"])} for e in stored.pop("entries")]
            return LedgerState({entry["id"]: Entry(**entry) for entry in entries}, **stored)

    @contextlib.contextmanager
    def editing(self) -> Iterator[LedgerState]:
        """Yields the state under the lock, and saves it if the block changed it and ends well."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock")):
            state = self.read()
            before = dataclasses.replace(state)
            yield state
            if state != before or (state.entries and not all(map(Path.exists, self._files()))):
                entries = [{**vars(e), "spend": e.spend.to_json()} for e in state.entries.values()]
                for path in self._files():
                    content = {**vars(state), "entries": entries}
                    files.write_json(path, content, version=_VERSION, crc=True)

    def entry_in(self, state: LedgerState, key: str, most: float = math.inf) -> Entry:
        """Returns an entry, unless somebody else has removed it or released over `most` steps."""
        if key not in state.entries or state.entries[key].steps_released > most:
            raise UnmetError(
                f"Another process has changed this run's entry in {self.path}. Stop any copy of "
                "this output folder, and run the command again."
            )
        return state.entries[key]

    def admit(self, state: LedgerState, new: Sequence[Entry], terms: Terms, limit: float) -> None:
        """Adds to `state` the entries that it lacks, or raises if they take it past `limit`."""
        if state.entries and state.delta not in (None, terms.delta):
            raise InputError(
                f"The ledger {self.path} counts at delta = {state.delta:g}, not {terms.delta:g}. "
                "Leave --delta out, or use another output folder and ledger."
            )
        before = dataclasses.replace(state)
        state.entries = before.entries | {e.id: e for e in new if e.id not in before.entries}
        if state.entries == before.entries:
            return
        state.delta, state.accountant = terms.delta, terms.accountant
        if not before.entries:
            first = limit if limit < math.inf else terms.epsilon or state.epsilon
            state.first_epsilon = first if first < math.inf else None
        elif state.epsilon > limit:
            # The earlier accountant may be the tighter one.
            earlier = dataclasses.replace(state, accountant=before.accountant)
            state.accountant = min(state, earlier, key=lambda one: one.epsilon).accountant
        if state.epsilon > limit:
            raise UnmetError(
                f"It would take {self.path} from ε = {before.epsilon:g} to {state.epsilon:g}, past "
                f"its total of {limit:g}, of which {max(0, limit - before.epsilon):.2f} is left. "
                f"Nothing was spent. {self._cure(state)}"
            )

    def _cure(self, state: LedgerState) -> str:
        if state.epsilon == math.inf:
            return "No total covers a run without privacy. Give it a folder and ledger of its own."
        needed = math.ceil(state.epsilon * 100) / 100
        if not self._folder and state.total_epsilon is not None:
            command = f"tfdpsc budget --ledger={self.path} --set_total_epsilon={needed}"
            return f"Lower --epsilon or, if the grant has changed, run `{command}`."
        return f"To allow it, give --total_epsilon={needed}."


class Account:
    """An output folder's ledger, and the shared one that it also charges. Needs the folder's lock.

    The limit that holds is the shared ledger's, where there is one.

    Args:
        folder: The output folder.
        shared: A ledger for several folders. The folder remembers it for later runs.
        total_epsilon: A new limit. That of a shared ledger can be named here only once.
    """

    def __init__(
        self, folder: Path, shared: Path | None = None, total_epsilon: float | None = None
    ) -> None:
        self._ledgers = [Ledger.of(folder)]
        self._total_epsilon, local = total_epsilon, self.of_folder()
        earlier = Path(local.shared) if local.shared else None
        path = shared or earlier
        if path is None or path.resolve() == self._ledgers[0].path:
            return
        self._ledgers.insert(0, named := Ledger(path))
        # A folder keeps to its shared ledger, unless that has moved or been copied.
        if not local.entries.keys() <= named.read().entries.keys() and earlier:
            is_same_grant = earlier == named.path if earlier.exists() else named.path.exists()
            if not is_same_grant:
                raise InputError(
                    f"{folder} charges the ledger {earlier}, and {path} lacks its entries. Leave "
                    "--ledger out or, if that ledger is gone, restore it or give its new place."
                )

    def of_folder(self) -> LedgerState:
        """Returns the folder's spends."""
        return self._ledgers[-1].read()

    def widest(self) -> LedgerState:
        """Returns the shared ledger where there is one, or else the folder's."""
        state = self._ledgers[0].read()
        return dataclasses.replace(state, total_epsilon=self._total_epsilon or state.total_epsilon)

    @property
    def delta(self) -> float | None:
        """The δ that earlier spends have fixed."""
        states = (ledger.read() for ledger in self._ledgers)
        return next((state.delta for state in states if state.entries), None)

    def reserve(self, entries: Sequence[Entry], terms: Terms) -> None:
        """Records all the entries in every ledger, or none. Those already there cost nothing."""
        with contextlib.ExitStack() as stack:
            states = [stack.enter_context(ledger.editing()) for ledger in self._ledgers]
            self._admit(states, entries, terms)

    def preview(self, entries: Sequence[Entry], terms: Terms) -> LedgerState:
        """Returns the widest state as `reserve` would leave it, and writes nothing."""
        states = [ledger.read() for ledger in self._ledgers]
        self._admit(states, entries, terms)
        return states[0]

    def _admit(self, states: Sequence[LedgerState], entries: Sequence[Entry], terms: Terms) -> None:
        widest, local, named = states[0], states[-1], self._total_epsilon
        if named and widest is not local and widest.total_epsilon not in (None, named):
            raise InputError(
                f"The ledger {self._ledgers[0].path} has total_epsilon = {widest.total_epsilon:g}, "
                f"not {named:g}. Leave the flag out or, if the grant has changed, run "
                f"`tfdpsc budget --set_total_epsilon={named:g}` on this ledger."
            )
        widest.total_epsilon = named or widest.total_epsilon
        widest.drop_orphans()
        # A shared ledger that is still empty takes over the folder's limit, with the folder's past.
        limiting = widest if widest.entries or widest.total_epsilon else local
        # Where no limit is recorded, what was planned may be finished.
        was_planned = terms.is_under_way and not (limiting.first_epsilon or limiting.total_epsilon)
        entries = [*entries, *local.entries.values()]
        self._ledgers[0].admit(widest, entries, terms, math.inf if was_planned else limiting.limit)
        if widest is not local:
            self._ledgers[-1].admit(local, entries, terms, math.inf)
            local.shared = str(self._ledgers[0].path)

    def cancel_unstarted(self) -> None:
        """Takes back this folder's reservations whose steps never touched the data."""
        if unstarted := [e.id for e in self.of_folder().entries.values() if not e.started]:
            for ledger in self._ledgers:
                with ledger.editing() as state:
                    state.take_back(unstarted)

    def begin(self, entry: str, mechanism: Mechanism, seed: str | None = None) -> Charge[Mechanism]:
        """Returns the charge for a reserved entry, if `mechanism` is just what it records.

        A `seed` makes the randomness repeatable. The entry must then record no privacy.
        """
        allowed = [event_of(mechanism, False), event_of(mechanism, seed is None)]
        for ledger in self._ledgers:
            spend = ledger.entry_in(ledger.read(), entry).spend
            if not any(is_same(spend.event, event) for event in allowed):
                raise ValueError(f"{allowed[1]} is to run, but {spend.event} was charged.")
        return Charge(mechanism, spend.part, Meter(self._ledgers, entry), Randomness(seed))

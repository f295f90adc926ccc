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

from tfdpsc import files
from tfdpsc.errors import InputError, UnmetError, require_positive
from tfdpsc.privacy import accounting
from tfdpsc.privacy.charge import Charge, Mechanism, event_of
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.randomness import Randomness


@dataclasses.dataclass(frozen=True)
class Entry:
    """One spend and how far it has come. `folder` and `time` make a ledger unfit to share."""

    id: str
    spend: Spend
    folder: str = ""
    time: str = ""
    started: bool = False
    steps_released: int = 0


@dataclasses.dataclass
class LedgerState:
    """A ledger's content.

    Attributes:
        delta: Fixed by the first spend.
        accountant: That of the newest spend, if the total then fits. Each gives a valid bound.
        total_epsilon: The limit, if there is one.
        shared: In an output folder's ledger, the shared ledger that it also charges.
    """

    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    delta: float | None = None
    accountant: str = "rdp"
    total_epsilon: float | None = None
    shared: str | None = None

    @property
    def epsilon(self) -> float:
        if not self.entries or self.delta is None:
            return 0.0
        spends = [entry.spend for entry in self.entries.values()]
        return accounting.total_epsilon(spends, self.delta, self.accountant)

    def drop_orphans(self) -> None:
        """Takes back the reservations that never started and whose folder is gone."""
        entries = self.entries.values()
        _drop_unstarted(self, [e.id for e in entries if not Path(e.folder).exists()])


class Ledger:
    """A `LedgerState` on disk. Every change is made under a lock and written atomically.

    A shared ledger keeps a hidden copy beside it, by which its deletion is noticed.
    """

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self.path = path.resolve()  # A link must lead to the same lock, and survive a rewrite.
        self._copy, self._is_shared = self.path.with_name(f".{self.path.name}.copy"), is_shared

    def read(self) -> LedgerState:
        if not self.path.exists():
            if self._copy.exists():
                raise InputError(
                    f"The ledger {self.path} is gone, and a new one would forget what was spent. "
                    f"If it has moved, give its place with --ledger. Otherwise restore it from "
                    f"{self._copy}, or delete that too to start from nothing."
                )
            return LedgerState()
        stored = files.read_json(self.path)
        del stored["format_version"]
        try:
            entries = [
                Entry(**{**entry, "spend": Spend.from_json(entry["spend"])})
                for entry in stored.pop("entries")
            ]
            return LedgerState({entry.id: entry for entry in entries}, **stored)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.path} is not a ledger, or is damaged. Check the path, or restore the "
                "file from a backup."
            ) from error

    @contextlib.contextmanager
    def editing(self) -> Iterator[LedgerState]:
        """Yields the state under the lock, and saves it if the block changed it and ends well."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock")):
            state = self.read()
            before = dataclasses.replace(state, entries=dict(state.entries))
            yield state
            if state != before:
                entries = [
                    {**vars(entry), "spend": entry.spend.to_json()}
                    for entry in state.entries.values()
                ]
                has_copy = self._is_shared or self._copy.exists()
                for path in (self.path, self._copy)[: 1 + has_copy]:
                    files.write_json(path, {**vars(state), "entries": entries})

    def admit(
        self,
        state: LedgerState,
        entries: Sequence[Entry],
        delta: float,
        accountant: str,
        total_epsilon: float | None,
    ) -> None:
        """Adds to `state` the entries that it lacks, or raises if they do not all fit."""
        if total_epsilon is not None:
            require_positive("total_epsilon", total_epsilon)
            if state.total_epsilon not in (None, total_epsilon):
                raise InputError(
                    f"The ledger {self.path} has total_epsilon = {state.total_epsilon:g}, not "
                    f"{total_epsilon:g}. Leave the flag out or, if the grant has changed, run "
                    f"`tfdpsc budget --set_total_epsilon={total_epsilon:g}` on this ledger."
                )
            state.total_epsilon = total_epsilon
        if state.entries and state.delta != delta:
            raise InputError(
                f"The ledger {self.path} counts at delta = {state.delta:g}, not {delta:g}. Leave "
                "--delta out, or use another output folder and ledger."
            )
        state.drop_orphans()
        new = {entry.id: entry for entry in entries if entry.id not in state.entries}
        if not new:
            return
        before = dataclasses.replace(state, entries=dict(state.entries))
        state.entries.update(new)
        accounting.require_common_total([entry.spend for entry in state.entries.values()])
        state.delta, state.accountant = delta, accountant
        if before.entries and state.epsilon > (state.total_epsilon or math.inf):
            state.accountant = before.accountant  # It may be the tighter one.
        if state.total_epsilon is not None and state.epsilon > state.total_epsilon:
            raise UnmetError(
                f"This run would take the ledger {self.path} from epsilon = {before.epsilon:g} to "
                f"{state.epsilon:g}, past its total of {state.total_epsilon:g}. Nothing was spent. "
                "Lower --epsilon: `tfdpsc budget` shows what still fits."
            )


class Account:
    """An output folder's ledger, and the shared one that it also charges. Needs the folder's lock.

    Args:
        folder: The output folder.
        shared: A ledger for several folders. The folder remembers it for later runs.
        total_epsilon: The limit of the shared ledger or, without one, of the folder's.
    """

    def __init__(
        self, folder: Path, shared: Path | None = None, total_epsilon: float | None = None
    ) -> None:
        self._own = Ledger(folder / "ledger.json")
        self._total_epsilon = total_epsilon
        self._ledgers = [self._own]
        if shared is None and (remembered := self._own.read().shared):
            shared = Path(remembered)
        if shared is not None and Ledger(shared).path != self._own.path:
            self._ledgers.insert(0, Ledger(shared, is_shared=True))
            self._require_same_grant(folder)

    def _require_same_grant(self, folder: Path) -> None:
        """A folder keeps to its shared ledger, unless that has moved or been copied."""
        own, given = self._own.read(), self._ledgers[0]
        held = given.read().entries.keys()
        if own.shared is None or not own.entries:
            return
        if not Path(own.shared).exists():
            if not given.path.exists():
                raise InputError(
                    f"{folder} charges the ledger {own.shared}, which is gone. Give its new place "
                    "with --ledger, or restore it from a backup."
                )
        elif Path(own.shared) != given.path and not own.entries.keys() <= held:
            raise InputError(
                f"{folder} charges the ledger {own.shared}, and --ledger names another one, "
                f"{given.path}. Leave --ledger out, or use another output folder."
            )

    def own(self) -> LedgerState:
        """Returns the folder's spends."""
        return self._own.read()

    def widest(self) -> LedgerState:
        """Returns the shared ledger where there is one, or else the folder's."""
        return self._ledgers[0].read()

    @property
    def delta(self) -> float | None:
        """The δ that earlier spends have fixed."""
        states = (ledger.read() for ledger in self._ledgers)
        return next((state.delta for state in states if state.entries), None)

    def reserve(self, entries: Sequence[Entry], delta: float, accountant: str) -> None:
        """Records all the entries in every ledger, or none. Those already there cost nothing."""
        with contextlib.ExitStack() as stack:
            states = [stack.enter_context(ledger.editing()) for ledger in self._ledgers]
            self._admit(states, entries, delta, accountant)

    def preview(self, entries: Sequence[Entry], delta: float, accountant: str) -> LedgerState:
        """Returns the widest state as `reserve` would leave it, and writes nothing."""
        states = [ledger.read() for ledger in self._ledgers]
        self._admit(states, entries, delta, accountant)
        return states[0]

    def _admit(
        self, states: Sequence[LedgerState], entries: Sequence[Entry], delta: float, accountant: str
    ) -> None:
        entries = [*entries, *states[-1].entries.values()]  # The folder's past counts too.
        for ledger, state in zip(self._ledgers, states, strict=True):
            limit = self._total_epsilon if state is states[0] else None
            ledger.admit(state, entries, delta, accountant, limit)
        if len(states) > 1:
            states[-1].shared = str(self._ledgers[0].path)

    def cancel_unstarted(self) -> None:
        """Takes back this folder's reservations whose steps never touched the data."""
        unstarted = [entry.id for entry in self.own().entries.values() if not entry.started]
        if unstarted:
            for ledger in self._ledgers:
                with ledger.editing() as state:
                    _drop_unstarted(state, unstarted)

    def begin(
        self, entry_id: str, mechanism: Mechanism, seed: str | None = None
    ) -> Charge[Mechanism]:
        """Returns the charge for a reserved entry, if `mechanism` is just what it records.

        Args:
            entry_id: The entry.
            mechanism: What is about to run.
            seed: Makes the randomness repeatable. The entry must then record no privacy.
        """
        for ledger in self._ledgers:
            if (entry := ledger.read().entries.get(entry_id)) is None:
                raise _changed(ledger)
            allowed = [event_of(mechanism, False), event_of(mechanism, seed is None)]
            if entry.spend.event not in allowed:
                raise ValueError(f"{allowed[1]} is to run, but {entry.spend.event} was charged.")
            part = entry.spend.part
        return Charge(mechanism, part, _EntryMeter(self, entry_id), Randomness(seed))

    def steps_released(self, entry_id: str) -> int:
        found = (ledger.read().entries.get(entry_id) for ledger in self._ledgers)
        return max((entry.steps_released for entry in found if entry), default=0)

    def advance(self, entry_id: str, before: int, after: int) -> None:
        """Marks an entry as started, and its steps up to `after` as released.

        Raises:
            UnmetError: Somebody else has gone past `before`, as a copy of the folder would.
        """
        for ledger in self._ledgers:
            with ledger.editing() as state:
                entry = state.entries.get(entry_id)
                if entry is None or entry.steps_released > before:
                    raise _changed(ledger)
                state.entries[entry_id] = dataclasses.replace(
                    entry, started=True, steps_released=after
                )


@dataclasses.dataclass(frozen=True)
class _EntryMeter:
    account: Account
    entry_id: str

    def released(self) -> int:
        return self.account.steps_released(self.entry_id)

    def advance(self, before: int, after: int) -> None:
        self.account.advance(self.entry_id, before, after)


def _changed(ledger: Ledger) -> UnmetError:
    return UnmetError(
        f"Another process has changed this run's entry in {ledger.path}. Stop any copy of this "
        "output folder, and run the command again."
    )


def _drop_unstarted(state: LedgerState, entry_ids: Collection[str]) -> None:
    for entry_id in entry_ids:
        if entry_id in state.entries and not state.entries[entry_id].started:
            del state.entries[entry_id]

"""The record of every spend, in a file that several processes may share.

An entry is reserved in full before its step starts. It can be taken back only while it has not
started, and its `steps_released` rises before any result of those steps reaches the disk.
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
from tfdpsc.privacy.events import Gaussian, Part, Spend


@dataclasses.dataclass(frozen=True)
class Entry:
    """One spend and how far it has come. `folder` and `time` are for the reader only."""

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
        accountant: That of the newest spend. Each one gives a valid bound on the total.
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


class Ledger:
    """A `LedgerState` on disk. Every change is made under a lock and written atomically."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()  # A link must lead to the same lock, and survive a rewrite.

    def read(self) -> LedgerState:
        if not self.path.exists():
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
        """Yields the book under the lock, and saves it if the block changed it and ends well."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path.with_name(f".{self.path.name}.lock")):
            book = self.read()
            before = dataclasses.replace(book, entries=dict(book.entries))
            yield book
            if book != before:
                entries = [
                    {**vars(entry), "spend": entry.spend.to_json()}
                    for entry in book.entries.values()
                ]
                files.write_json(self.path, {**vars(book), "entries": entries})

    def admit(
        self,
        book: LedgerState,
        entries: Sequence[Entry],
        delta: float,
        accountant: str,
        total_epsilon: float | None,
    ) -> None:
        """Adds to `book` the entries that it lacks, or raises if they do not all fit."""
        if total_epsilon is not None:
            require_positive("total_epsilon", total_epsilon)
            if book.total_epsilon not in (None, total_epsilon):
                raise InputError(
                    f"The ledger {self.path} has total_epsilon = {book.total_epsilon:g}, not "
                    f"{total_epsilon:g}. Leave the flag out or, if the grant has changed, run "
                    f"`tfdpsc budget --set_total_epsilon={total_epsilon:g}` on this ledger."
                )
            book.total_epsilon = total_epsilon
        if book.entries and book.delta != delta:
            raise InputError(
                f"The ledger {self.path} counts at delta = {book.delta:g}, not {delta:g}. Leave "
                "--delta out, or use another output folder and ledger."
            )
        new = {entry.id: entry for entry in entries if entry.id not in book.entries}
        if not new:
            return
        before = dataclasses.replace(book, entries=dict(book.entries))
        book.entries.update(new)
        accounting.require_common_total([entry.spend for entry in book.entries.values()])
        book.delta, book.accountant = delta, accountant
        if book.total_epsilon is not None and book.epsilon > book.total_epsilon:
            raise UnmetError(
                f"This run would take the ledger {self.path} from epsilon = {before.epsilon:g} to "
                f"{book.epsilon:g}, past its total of {book.total_epsilon:g}. Nothing was spent. "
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
        if shared is None and (remembered := self._own.read().shared):
            shared = Path(remembered)
            if not shared.exists():
                raise InputError(
                    f"{folder} charges the ledger {shared}, which is gone. Give its new place "
                    "with --ledger."
                )
        self._ledgers = [self._own]
        if shared is not None and Ledger(shared).path != self._own.path:
            self._ledgers.insert(0, Ledger(shared))

    def own(self) -> LedgerState:
        """Returns the folder's spends."""
        return self._own.read()

    def widest(self) -> LedgerState:
        """Returns the shared ledger where there is one, or else the folder's."""
        return self._ledgers[0].read()

    @property
    def delta(self) -> float | None:
        """The δ that earlier spends have fixed."""
        books = (ledger.read() for ledger in self._ledgers)
        return next((book.delta for book in books if book.entries), None)

    def reserve(self, entries: Sequence[Entry], delta: float, accountant: str) -> None:
        """Records all the entries in every ledger, or none. Those already there cost nothing."""
        with contextlib.ExitStack() as stack:
            books = [stack.enter_context(ledger.editing()) for ledger in self._ledgers]
            self._admit(books, entries, delta, accountant)

    def preview(self, entries: Sequence[Entry], delta: float, accountant: str) -> LedgerState:
        """Returns the widest book as `reserve` would leave it, and writes nothing."""
        books = [ledger.read() for ledger in self._ledgers]
        self._admit(books, entries, delta, accountant)
        return books[0]

    def _admit(
        self, books: Sequence[LedgerState], entries: Sequence[Entry], delta: float, accountant: str
    ) -> None:
        entries = [*entries, *books[-1].entries.values()]  # The folder's past counts too.
        for ledger, book in zip(self._ledgers, books, strict=True):
            limit = self._total_epsilon if book is books[0] else None
            ledger.admit(book, entries, delta, accountant, limit)
        if len(books) > 1:
            books[-1].shared = str(self._ledgers[0].path)

    def cancel_unstarted(self) -> None:
        """Takes back this folder's reservations whose steps never touched the data."""
        unstarted = [entry.id for entry in self.own().entries.values() if not entry.started]
        if unstarted:
            for ledger in self._ledgers:
                with ledger.editing() as book:
                    _drop_unstarted(book, unstarted)

    def steps_released(self, entry_id: str) -> int:
        found = (ledger.read().entries.get(entry_id) for ledger in self._ledgers)
        return max((entry.steps_released for entry in found if entry), default=0)

    def advance(self, entry_id: str, before: int, after: int) -> None:
        """Marks an entry as started, and its steps up to `after` as released.

        Raises:
            UnmetError: Somebody else has gone past `before`, as a copy of the folder would.
        """
        for ledger in self._ledgers:
            with ledger.editing() as book:
                entry = book.entries.get(entry_id)
                if entry is None or entry.steps_released > before:
                    raise UnmetError(
                        f"Another process has changed this run's entry in {ledger.path}. Stop "
                        "any copy of this output folder, and run the command again."
                    )
                book.entries[entry_id] = dataclasses.replace(
                    entry, started=True, steps_released=after
                )


def _drop_unstarted(book: LedgerState, entry_ids: Collection[str]) -> None:
    for entry_id in entry_ids:
        if entry_id in book.entries and not book.entries[entry_id].started:
            del book.entries[entry_id]


def largest_next_epsilon(book: LedgerState) -> float:
    """Estimates the largest --epsilon that one more run on new splits can have."""
    if book.total_epsilon is None:
        return math.inf
    if not book.entries or book.delta is None:
        return book.total_epsilon
    if book.epsilon >= book.total_epsilon:
        return 0.0
    spends, delta = [entry.spend for entry in book.entries.values()], book.delta

    def release(noise: float) -> Gaussian:
        return Gaussian(noise, replace_one=spends[0].event.replace_one)

    def fits(noise: float) -> bool:
        extra = Spend("next", release(noise), Part("next", unit=spends[0].part.unit))
        total = accounting.total_epsilon([*spends, extra], delta, book.accountant)
        return total <= (book.total_epsilon or 0)

    noise = accounting.least_noise(fits)
    if noise is None:
        return 0.0
    # A run's events are not one Gaussian, so leave a little room.
    return 0.97 * accounting.epsilon_of([release(noise)], delta, book.accountant)

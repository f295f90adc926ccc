"""Tells whether held-out rows are copies of other rows, or merely equal to some by chance.

Different people can have equal rows, and in a table of a few categories all of them do. The
yardstick is Good and Turing's (Good, 1953): a new row equals one that occurs r times among n about
as often as one of those n rows occurs r + 1 times. Where every row is common, copies look like new
rows, and only a copy of the whole is found.

All of this reads exact data.
"""

import dataclasses
import enum
import math
from collections.abc import Iterator

import numpy as np

from tfdpsc.data import cells, memmap
from tfdpsc.data.cell_array import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.tables import notation

# Wide margins, since the verdict can change a charge: honest data stays far from them.
_DEVIATIONS = 6.0
_LEAST_COPIED_SHARE = 0.1
_MOST_OCCURRENCES = 10
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}


class Overlap(enum.IntEnum):
    """A verdict. Only `NONE` is false.

    Attributes:
        NONE: No more equal rows than chance explains.
        BEYOND_CHANCE: Far more than that, among so many equal rows that none is surely a copy.
        PLAIN: A person is in both, or most of the equal rows must be copies.
    """

    NONE = 0
    BEYOND_CHANCE = 1
    PLAIN = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Records as they are compared: by their people and their inputs' values, however written."""

    hashes: np.ndarray
    people: frozenset[str]

    @classmethod
    def of(cls, records: Records) -> "Rows":
        """The hashes hold within this process only."""
        x = records.x
        people = frozenset(() if records.groups is None else records.groups)
        if isinstance(x, dict):
            return cls(_table_hashes(x), people)
        return cls(np.fromiter(map(hash, _array_rows(x)), np.int64), people)

    def overlap_with(self, *others: "Rows") -> Overlap:
        """Returns the worst verdict on these rows against each of `others`, and against all."""
        if any(self.people & other.people for other in others):
            return Overlap.PLAIN
        pools = [other.hashes for other in others]
        pools += [np.concatenate(pools)] if len(pools) > 1 else []
        return max((_verdict(self.hashes, pool) for pool in pools), default=Overlap.NONE)


def _verdict(new: np.ndarray, old: np.ndarray) -> Overlap:
    if not (len(new) and len(old)):
        return Overlap.NONE
    if np.array_equal(np.sort(new), np.sort(old)):
        return Overlap.PLAIN
    values, counts = np.unique(old, return_counts=True)
    at = np.minimum(np.searchsorted(values, new), len(values) - 1)
    # By r: the new rows that equal r old ones, and the old rows that equal r other old ones.
    size = _MOST_OCCURRENCES + 2
    found = np.bincount(np.where(values[at] == new, counts[at], 0), minlength=size)
    usual = np.bincount(counts - 1, weights=counts, minlength=size)
    scale = len(new) / len(old)
    if len(new) - found[0] > 2 + 3 * scale * (len(old) - usual[0] + 4):
        return Overlap.PLAIN

    def margin(r: int) -> float:
        # The new rows' sampling error, and that of the yardstick itself.
        rows = usual[max(r - 1, 0) : r + 2].sum() + 2 * (r + 1)
        return _DEVIATIONS * math.sqrt(scale * rows + scale**2 * (r + 1) * rows)

    expected = scale * usual
    too_few_new = expected[0] - found[0] > max(margin(0), _LEAST_COPIED_SHARE * expected[0])
    too_many_rare = any(
        found[r] - expected[r] > max(margin(r), expected[r]) for r in range(1, size - 1)
    )
    return Overlap.BEYOND_CHANCE if too_few_new or too_many_rare else Overlap.NONE


def _array_rows(x: np.ndarray) -> Iterator[bytes]:
    for block in memmap.blocks_of(x) if len(x) else ():
        rows = np.nan_to_num(block.reshape(len(block), -1).astype(np.float32), copy=False)
        # Undoes a division by 255. Twice, since a row of 0 and 1 may be either side of one.
        for _ in range(2):
            small = np.flatnonzero((rows.min(axis=1) >= 0) & (rows.max(axis=1) <= 1))
            scaled = rows[small] * 255
            is_whole = np.abs(scaled - scaled.round()).max(axis=1) < 1e-3
            rows[small[is_whole]] = scaled[is_whole].round()
        yield from (row.tobytes() for row in rows + np.float32(0))  # −0 becomes 0.


def _table_hashes(x: dict[str, CellArray]) -> np.ndarray:
    hashes = np.zeros(len(next(iter(x.values()))), np.uint64)
    for name in sorted(x):
        hashes = (hashes ^ _value_hashes(x[name])) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes.view(np.int64)


def _value_hashes(column: CellArray) -> np.ndarray:
    """Hashes each cell as a number at the model's precision, as a day, or else as a category."""
    column = notation.plain_where_clear(column)
    numbers = column.numbers()
    is_text = np.isnan(numbers)
    numbers[is_text] = column[is_text].each(lambda c: _TRUTH_VALUES.get(c.lower(), np.nan), float)
    with np.errstate(over="ignore"):
        hashes = (numbers.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.int64)
    is_text = np.isnan(numbers)
    hashes[is_text] = column[is_text].each(_text_hash, np.int64)
    return hashes.view(np.uint64)


def _text_hash(cell: str) -> int:
    return hash(cells.key_of(cell) if math.isnan(day := cells.day_of(cell)) else f"day {day}")

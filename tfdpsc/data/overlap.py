"""Tells whether held-out rows are copies of other rows, or merely equal to some by chance.

Different people can have equal rows, and in a table of a few categories all of them do. The
yardstick is Good and Turing's (Good, 1953): a new row equals one that occurs r times among n about
as often as one of those n rows occurs r + 1 times. Where every row is common, those counts show
nothing, but a copied stretch still shows in its order.

All of this reads exact data.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from tfdpsc.data import cells, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.tables import notation

# Wide margins, since the verdict refuses a file: honest data stays far from them.
_DEVIATIONS = 6.0
_LEAST_COPIED_SHARE = 0.1
_MOST_OCCURRENCES = 10
_SPARE_BITS = 12  # About one honest file in 2^12 shares a stretch that is so unlikely.
_LONGEST_STRETCH, _NEIGHBOURHOOD = 64, 200
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}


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

    def overlap_with(self, *others: "Rows") -> bool:
        """Says whether these share a person with `others`, or copy rows of one or all of them."""
        pools = [other.hashes for other in others if len(other.hashes) and len(self.hashes)]
        pools += [np.concatenate(pools)] if len(pools) > 1 else []
        return any(self.people & other.people for other in others) or any(
            _has_too_many_equal(self.hashes, pool) or _shares_a_stretch(self.hashes, pool)
            for pool in pools
        )


def _has_too_many_equal(new: np.ndarray, old: np.ndarray) -> bool:
    if np.array_equal(np.sort(new), np.sort(old)):
        return True
    values, counts = np.unique(old, return_counts=True)
    new_values, new_counts = np.unique(new, return_counts=True)
    at = np.minimum(np.searchsorted(values, new_values), len(values) - 1)
    equal = np.where(values[at] == new_values, counts[at], 0)
    # Of r old rows there can be r copies. More show only that such rows have become common.
    new_counts = np.where(equal > 0, np.minimum(new_counts, equal), new_counts)
    # By r: the new rows that equal r old ones, and the old rows that equal r other old ones.
    size = _MOST_OCCURRENCES + 2
    seen = np.bincount(equal, weights=new_counts, minlength=size)
    usual = np.bincount(counts - 1, weights=counts, minlength=size)
    scale = len(new) / len(old)
    if seen[1:].sum() > 2 + 3 * scale * (len(old) - usual[0] + 4):
        return True

    def margin(r: int) -> float:
        # The new rows' sampling error, and that of the yardstick itself.
        rows = usual[max(r - 1, 0) : r + 2].sum() + 2 * (r + 1)
        return _DEVIATIONS * math.sqrt(scale * rows + scale**2 * (r + 1) * rows)

    expected = scale * usual
    too_few_new = expected[0] - seen[0] > max(margin(0), _LEAST_COPIED_SHARE * expected[0])
    too_many_rare = any(
        seen[r] - expected[r] > max(margin(r), expected[r]) for r in range(1, size - 1)
    )
    return bool(too_few_new or too_many_rare)


def _shares_a_stretch(new: np.ndarray, old: np.ndarray) -> bool:
    """Says whether both hold the same rows in the same order, for longer than chance explains.

    A split lacks some of its file's rows, so a long copy shows as many short stretches.
    """
    bits = np.cumsum(np.r_[0, _surprise(old)])
    needed = math.log2(len(new) * len(old)) + _SPARE_BITS
    ours, theirs = new_rows, old_rows = new.view(np.uint64), old.view(np.uint64)
    for length in range(2, _LONGEST_STRETCH + 1):
        # The hash of the stretch of this length that starts at each row.
        ours = _joined(ours[:-1], new_rows[length - 1 :])
        theirs = _joined(theirs[:-1], old_rows[length - 1 :])
        if length % 4:
            continue
        if not np.isin(theirs, ours).any():
            break
        unlikely = theirs[bits[length:] - bits[:-length] >= needed]
        # A stretch that recurs within one file is a pattern of the table, and no sign of a copy.
        shared = np.isin(unlikely, ours[_occurrences(ours) == 1]).sum()
        if shared > 3 * max(1, len(new) / len(old)) * (_occurrences(unlikely) > 1).sum():
            return True
    return False


def _surprise(rows: np.ndarray) -> np.ndarray:
    """Returns −log₂ of each row's chance to follow the one before, by the likeliest explanation."""
    counts, hashes = _occurrences(rows), rows.view(np.uint64)
    share = counts[1:] / len(rows)
    elsewhere = _occurrences(_joined(hashes[:-1], hashes[1:])) - 1
    # A pair may be commoner than its count shows, above all in a table where most pairs recur.
    by_pairs = (elsewhere + np.sqrt(elsewhere) + np.sum(elsewhere > 0) / len(rows)) / counts[:-1]
    # In a sorted table, the next row is about twice as easy to guess as it is often the same row.
    same = ndimage.uniform_filter1d((rows[1:] == rows[:-1]) - share, _NEIGHBOURHOOD)
    by_sorting = 2 * same + 8 / _NEIGHBOURHOOD
    chance = np.max([share, by_pairs, by_sorting], axis=0).clip(max=1)
    return -np.log2(np.r_[counts[0] / len(rows), chance])


def _occurrences(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Hashes pairs of hashes, in their order."""
    mixed = first * _MIXER
    return (mixed ^ (mixed >> np.uint64(32))) * _MIXER + second


def _array_rows(x: np.ndarray) -> Iterator[bytes]:
    for block in storage.blocks_of(x) if len(x) else ():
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
        hashes = _joined(hashes, _value_hashes(x[name]))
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

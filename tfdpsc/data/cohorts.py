"""The filter that leaves out of a later file every unit that an earlier one held.

A person is known by their identifier. A record is known by its inputs' values, however they are
written, and by its number among equal records. So whether a unit is left out rests on that unit's
own rows alone, as in an individual privacy filter (Feldman and Zrnic, 2021).
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tfdpsc.data import cells, spelling, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records

_MOST_TWINS, _TWINS_MARGIN = 0.2, 2  # The share of records that equal another, and ± records.
_MOST_MISSING = 0.01  # Of an earlier file, in one that holds it whole.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_TRUTH_VALUES = {"false": 0.0, "true": 1.0}


def unit_hashes(records: Records, key: bytes) -> np.ndarray:
    """Returns [rows, 2]: keyed hashes of who each row is, without its label and with it."""
    if records.groups is not None:
        # A spreadsheet drops leading zeros, and its user may change the case.
        people = _keyed((cells.key_of(name).lstrip("0").encode() for name in records.groups), key)
        return np.stack([people, people], axis=1)
    assert records.labels is not None
    inputs = [row.tobytes() for row in row_hashes(records.x)]
    labels = (cells.label_key(label).encode() for label in records.labels)
    whole = map(b"".join, zip(inputs, labels, strict=True))
    return np.stack([_keyed(inputs, key), _keyed(whole, key)], axis=1)


def is_new(records: Records, key: bytes, earlier: np.ndarray) -> np.ndarray:
    """Marks the rows whose units are not among the `earlier` ones, given as `unit_hashes`.

    Each earlier record stands for one later record with its inputs: one with its label if there is
    any, and otherwise one whose label has been corrected.
    """
    inputs, whole = unit_hashes(records, key).T
    if records.groups is not None:
        return ~np.isin(inputs, earlier[:, 0])
    is_surplus = _ranks(whole) >= _counts(whole, earlier[:, 1])
    return _ranks(inputs, whole, is_surplus) >= _counts(inputs, earlier[:, 0])


def files_to_filter(
    records: Records, key: bytes, earlier: Sequence[np.ndarray]
) -> list[int] | None:
    """Returns which earlier files' units to leave out, given the `unit_hashes` of each.

    That is all of them, unless equal inputs are common and so identify no record. A later file
    must then hold an earlier one whole or not at all. None stands for the cases in between, which
    must be refused, so that no one unit changes the answer.
    """
    _, counts = np.unique(np.concatenate(earlier)[:, 0], return_counts=True)
    excess = counts[counts > 1].sum() - _MOST_TWINS * counts.sum()
    if records.groups is not None or excess < -_TWINS_MARGIN:
        return list(range(len(earlier)))
    if excess <= _TWINS_MARGIN:
        return None
    inputs, held = unit_hashes(records, key)[:, 0], []
    for index, hashes in enumerate(one[:, 0] for one in earlier):
        missing = np.sum(_ranks(hashes) >= _counts(hashes, inputs))
        if missing <= _MOST_MISSING * len(hashes):
            held.append(index)
            inputs = inputs[_ranks(inputs) >= _counts(inputs, hashes)]
        elif missing <= 3 * _MOST_MISSING * len(hashes) + 2:
            return None
    return held


def _keyed(identities: Iterable[bytes], key: bytes) -> np.ndarray:
    digests = (hashlib.blake2b(one, key=key, digest_size=8, person=b"paid") for one in identities)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), "<u8")


def _ranks(values: np.ndarray, *order: np.ndarray) -> np.ndarray:
    """Numbers each value from 0 among those that equal it. The last of `order` counts most."""
    rows, ranks = np.lexsort((*order, values)), np.empty(len(values), int)
    ranks[rows] = np.arange(len(values)) - np.searchsorted(values[rows], values[rows])
    return ranks


def _counts(values: np.ndarray, pool: np.ndarray) -> np.ndarray:
    pool = np.sort(pool)
    return np.searchsorted(pool, values, "right") - np.searchsorted(pool, values)


def row_hashes(x: np.ndarray | dict[str, CellArray]) -> np.ndarray:
    """Hashes the values of each row by itself."""
    if not isinstance(x, dict):
        return np.fromiter(map(_hash, _array_rows(x)), np.int64)
    return functools.reduce(joined, (_value_hashes(x[name]) for name in sorted(x))).view(np.int64)


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def joined(first: np.ndarray, second: np.ndarray | np.uint64) -> np.ndarray:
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


def _value_hashes(column: CellArray) -> np.ndarray:
    """Hashes each cell as a number at the model's precision, as a day, or else as a category."""
    column = spelling.plain_where_clear(column)
    numbers = column.numbers()
    is_text = np.isnan(numbers)
    numbers[is_text] = column[is_text].each(lambda c: _TRUTH_VALUES.get(c.lower(), np.nan), float)
    with np.errstate(over="ignore"):
        hashes = (numbers.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.int64)
    is_text = np.isnan(numbers)
    hashes[is_text] = column[is_text].each(_text_hash, np.int64)
    return hashes.view(np.uint64)


def _text_hash(cell: str) -> int:
    day = cells.day_of(cell)
    return _hash((cells.key_of(cell) if math.isnan(day) else f"day {day}").encode())

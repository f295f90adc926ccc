"""Units of privacy, and splits in which no unit affects where another one goes."""

import dataclasses
import hashlib
import json
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfdpsc.data import cells, storage
from tfdpsc.data.records import Records
from tfdpsc.privacy import sampling
from tfdpsc.privacy.randomness import Randomness

# They are slow to make, and the cache key, the check for copies and the split all need them.
_DIGESTS: weakref.WeakKeyDictionary[Records, np.ndarray] = weakref.WeakKeyDictionary()


def count_units(records: Records) -> int:
    """Counts people if the records are grouped, else rows."""
    return len(records) if records.groups is None else len(set(records.groups))


def with_blank_units(records: Records, count: int) -> Records:
    """Appends `count` units, each one row with no label and no content."""
    if count == 0:
        return records

    def padded(values: Any) -> Any:
        if isinstance(values, dict):
            return {name: column.padded(count) for name, column in values.items()}
        blank = "" if values.dtype == object else 0
        return np.concatenate([values, np.full((count, *values.shape[1:]), blank, values.dtype)])

    fields = {n: padded(v) for n, v in vars(records).items() if isinstance(v, dict | np.ndarray)}
    if records.groups is not None:  # No person's name starts with a space.
        fields["groups"][-count:] = [f" {n}" for n in range(count)]
    return dataclasses.replace(records, **fields)


def unit_index(records: Records) -> np.ndarray:
    """Returns each row's unit number, from 0 to `count_units` − 1."""
    if records.groups is None:
        return np.arange(len(records), dtype=np.int64)
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(g, len(numbers)) for g in records.groups], dtype=np.int64)


def one_row_per_unit(records: Records, randomness: Randomness) -> np.ndarray:
    """Returns the sorted indices of one uniformly drawn row of each unit."""
    if records.groups is None:
        return np.arange(len(records), dtype=np.int64)
    shuffled = np.argsort(randomness.words(len(records)))
    _, first = np.unique(unit_index(records)[shuffled], return_index=True)
    return np.sort(shuffled[first])


def unit_positions(records: Records, key: bytes) -> np.ndarray:
    """Returns a float64 in [0, 1) for each row: a keyed hash of its unit.

    A unit is a person, or else a row's content, label and occurrence number among equal rows.
    Adding or removing a unit therefore leaves all the others where they were.
    """
    return sampling.hashed_positions(_identities(records), key)


def row_digests(records: Records) -> np.ndarray:
    """Returns a hash of each row's content and label."""
    if records not in _DIGESTS:
        labels = [""] * len(records) if records.labels is None else records.labels
        prefixes = {label: json.dumps(label).encode() for label in set(labels)}
        rows = zip(_contents(records), labels, strict=True)
        digests = (hashlib.sha256(prefixes[label] + content).digest() for content, label in rows)
        _DIGESTS[records] = np.fromiter(digests, "V32", len(records))
    return _DIGESTS[records]


def _identities(records: Records) -> Iterator[bytes]:
    if records.groups is not None:
        yield from (b"person" + json.dumps(person).encode() for person in records.groups)
        return
    digests = row_digests(records)
    identities = np.empty(len(digests), [("kind", "S3"), ("digest", "V32"), ("occurrence", "<u8")])
    identities["kind"], identities["digest"] = b"row", digests
    identities["occurrence"] = _occurrences(digests)
    for block in storage.blocks_of(identities.view(f"V{identities.itemsize}")):
        yield from block.tolist()


def _occurrences(digests: np.ndarray) -> np.ndarray:
    """Numbers each digest from 1 among those that equal it."""
    order = np.argsort(digests.view("S32"), kind="stable")
    ordered, places = digests[order], np.arange(len(digests))
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])[: len(digests)]
    numbers = np.empty_like(places)
    numbers[order] = places + 1 - np.maximum.accumulate(np.where(is_first, places, 0))
    return numbers


def _contents(records: Records) -> Iterator[bytes]:
    if isinstance(records.x, dict):
        yield from cells.json_rows([records.x[name] for name in sorted(records.x)])
    else:
        for block in storage.blocks_of(records.x):
            yield from (row.tobytes() for row in block)

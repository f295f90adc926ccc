"""Checks of what ε assumes about the data: one row a person, raw values, names that are no secret.

Each is a function that yields findings, with their cause and their cure. They read the exact data,
so they may only refuse, and they speak to the data's owner alone.
"""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.cells import CellArray
from tfdpsc.data.checks import repeats, scaling
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError

# What a user can declare in place of a check, as the privacy report then words it.
DECLARATIONS = {
    "separate": "that each record is a different person's, and none is a copy of another",
    "scaling": "the figures that the inputs were scaled or filled in with",
}


def of_dataset(dataset: Dataset, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on data that is to be trained on."""
    yield from of_records(dataset.records, dataset.declared, declarations)
    yield from unread_draft(dataset)
    yield from rare_classes(dataset)
    yield from rare_indicators(dataset)


def of_records(records: Records, declared: Schema, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on any protected records, such as those to calibrate on."""
    if records.groups is None and "separate" not in declarations:
        # A person's rows are often equal too, and then the first cure is the right one.
        yield from (
            list(repeats.repeated_people(records, declared))
            or list(repeats.equal_rows(records))
            or [*repeats.interpolated_rows(records, declared), *repeats.near_copies(records)]
        )
    if "scaling" not in declarations:
        yield from scaling.fitted_inputs(records, declared)


def require_none(findings: Iterable[str]) -> None:
    """Refuses with all the findings at once, so that one more try can mend them all."""
    if found := list(findings):
        listed = "".join(f"\n  - {finding}" for finding in found)
        raise InputError(f"The stated ε would be false, so nothing was spent:{listed}")


# A name that fewer units hold, records or people, may give them away.
FEWEST_HOLDERS = 10
_MOST_RARE_FLAGS = 20


def holders(records: Records, values: np.ndarray) -> collections.Counter[Any]:
    """Counts the units that hold each value, given one value for each row."""
    if records.groups is None:
        return collections.Counter(values.tolist())
    return collections.Counter(value for value, _ in set(zip(values, records.groups, strict=True)))


def unread_draft(dataset: Dataset) -> Iterator[str]:
    """Finds a schema that still says of itself that it came from the data."""
    if dataset.schema_file.is_draft:
        yield (
            "The schema is a draft: its classes, categories and knots came from the data with no "
            "noise, and would ship. Keep only what you would know without the data, and then "
            'delete its "note" to declare the rest public. Or leave --schema out, and all of it is '
            "found privately."
        )


def rare_classes(dataset: Dataset) -> Iterator[str]:
    """Finds a class that a folder or a file has named, and that only a few units are in."""
    records, classes = dataset.records, dataset.declared.classes
    if not classes or dataset.schema_file.classes is not None:
        return
    assert records.labels is not None
    counts = holders(records, cells.each(cells.label_key, records.labels))
    if rare := [name for name in classes if 0 < counts[cells.label_key(name)] < FEWEST_HOLDERS]:
        yield (
            f"The names of the classes come from the data and would ship, but fewer than "
            f"{FEWEST_HOLDERS} people are in {', '.join(map(repr, rare[:5]))}. Merge or remove "
            "such a class. If you would have listed it without the data, name all the classes in "
            "--classes."
        )


def rare_indicators(dataset: Dataset) -> Iterator[str]:
    """Finds a column that is named after a rare value, as `get_dummies` and word counts make."""
    records = dataset.records
    if not isinstance(records.x, dict):
        return
    columns = {**records.x, **records.dropped}  # A dropped column's name ships too.
    marks = {name: rows for name in columns if (rows := _marked(columns[name])) is not None}
    declared = {cells.name_key(column.name) for column in dataset.schema_file.columns}
    rare = [name for name, rows in marks.items() if holders(records, rows)[True] < FEWEST_HOLDERS]
    rare = [name for name in rare if cells.name_key(name) not in declared]
    if len(rare) < _MOST_RARE_FLAGS:
        rare = [name for name in rare if _is_a_dummy(name, marks)]
    if rare:
        yield (
            f"Columns such as {', '.join(map(repr, rare[:5]))} seem to be named after a value "
            f"that fewer than {FEWEST_HOLDERS} people have, and column names ship. Give the "
            "original column, whose values are then found privately. If you would have made these "
            "columns without the data, describe them in --schema."
        )


def _marked(column: CellArray) -> np.ndarray | None:
    """Marks the rows that are not zero, in a column of 0 and 1, of truth values or of counts."""
    if (
        np.mean([cell.lower() in ("0", "0.0", "1", "1.0", "true", "false") for cell in column[:50]])
        < 0.8
    ):
        return None
    return column.each(lambda cell: cell.lower() not in ("0", "0.0", "false", ""), bool)


def _is_a_dummy(name: str, marks: dict[str, np.ndarray]) -> bool:
    """Whether it is one of several columns that exclude each other, and so were one column."""
    for separator in re.finditer(r"[_=:.\[]", name):
        family = [
            rows for other, rows in marks.items() if other.startswith(name[: separator.end()])
        ]
        if len(family) > 2 and np.sum(family, axis=0).max() == 1:
            return True
    # With no prefix, only columns that mark each row exactly once are surely one.
    totals = np.cumsum([np.zeros_like(marks[name]), *marks.values()], axis=0, dtype=np.int16)
    place = list(marks).index(name)
    spans = itertools.product(totals[: place + 1], totals[place + 1 :])
    return any(
        np.all(last[:99] - first[:99] == 1) and np.all(last - first == 1) for first, last in spans
    )

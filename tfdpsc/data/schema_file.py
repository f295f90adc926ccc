"""The file that `--schema` reads: what the user declares public about a table."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, TYPES, Column
from tfdpsc.errors import InputError, require_choice

FORMAT_VERSION = 1
IGNORE = "ignore"
DRAFT_MARK = "This draft comes from the private data"
_PIECES_OF_A_RANGE = 10
_KEYS = ("format_version", "note", "label", "classes", "columns")
_ALLOWANCES = {MISSING: "allow_missing", OTHER: "allow_other"}
_COLUMN_KEYS = {
    "number": ("type", "range", "knots", "allow_missing"),
    "date": ("type", "range", "knots", "allow_missing"),
    "category": ("type", "categories", "buckets", *_ALLOWANCES.values()),
    "text": ("type",),
    IGNORE: ("type", "range", "knots", "categories", "buckets", *_ALLOWANCES.values()),
}


@dataclasses.dataclass(frozen=True)
class SchemaFile:
    """What the user declares, with any --classes. Whatever it leaves out is learned with noise.

    Attributes:
        label: The label column.
        classes: The class names.
        columns: The described inputs.
        ignored: The columns that are not inputs.
        is_draft: Whether the file still has the note that `tfdpsc schema` gave it.
    """

    label: str | None = None
    classes: tuple[str, ...] | None = None
    columns: tuple[Column, ...] = ()
    ignored: tuple[str, ...] = ()
    is_draft: bool = False


def read_schema_file(schema: str | os.PathLike[str] | Mapping[str, Any] | None) -> SchemaFile:
    """Reads declarations from a JSON file, or from the object that it would hold."""
    if schema is None:
        return SchemaFile()
    where = "The schema" if isinstance(schema, Mapping) else f"The schema {schema}"
    try:
        if isinstance(schema, Mapping):
            return _parse(schema)
        return _parse(json.loads(Path(schema).expanduser().read_bytes()))
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror}. Check the path.") from error
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except ValueError as error:
        raise InputError(
            f"{where} is not valid JSON: {error}. Correct it, or draft one with `tfdpsc schema`."
        ) from error


def column_entry(column: Column) -> dict[str, Any]:
    """Writes a complete column as the file holds it."""
    entry: dict[str, Any] = column.to_json()
    if column.type == "date" and column.knots:
        days = sorted({math.floor(day) for day in column.knots} | {math.ceil(column.knots[-1])})
        entry["knots"] = [cells.date_of(day) for day in days]
    if column.buckets == 1:
        del entry["buckets"]
    entry |= {_ALLOWANCES[kind]: False for kind in column.unfilled}
    return {key: entry[key] for key in _COLUMN_KEYS[entry["type"]] if key in entry}


def _parse(content: Any) -> SchemaFile:
    _check_keys(content, _KEYS, "The top level")
    if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"Only format_version {FORMAT_VERSION} is known. Upgrade tfdpsc.")
    entries = content.get("columns", {})
    if not isinstance(entries, Mapping):
        raise InputError('"columns" must be an object, like {"age": {"type": "number"}}.')
    columns = {cells.text_of(name): _column(cells.text_of(name), e) for name, e in entries.items()}
    label, classes = content.get("label"), content.get("classes")
    return SchemaFile(
        label=None if label is None else cells.text_of(label),
        classes=None if classes is None else _texts(classes, '"classes"'),
        columns=tuple(column for column in columns.values() if column is not None),
        ignored=tuple(name for name, column in columns.items() if column is None),
        is_draft=str(content.get("note")).startswith(DRAFT_MARK),
    )


def _column(name: str, entry: Any) -> Column | None:
    what = f"column {name!r}"
    _check_keys(entry, _COLUMN_KEYS[IGNORE], f"The entry of {what}")
    kind = entry.get("type")
    require_choice(f"The type of {what}", kind, (*TYPES, IGNORE))
    _check_keys(entry, _COLUMN_KEYS[kind], f"The entry of {what}")
    if kind == IGNORE:
        return None
    categories = knots = None
    if "categories" in entry:
        texts = _texts(entry["categories"], f"The categories of {what}")
        categories = tuple({key: text for text in texts if (key := cells.key_of(text))}.values())
    if "range" in entry and "knots" in entry:
        raise InputError(f"The entry of {what} has both a range and knots. Keep one.")
    if "range" in entry or "knots" in entry:
        parse = cells.number_of if kind == "number" else cells.day_of
        texts = _texts(entry.get("range", entry.get("knots")), f"The range or knots of {what}")
        knots = tuple(map(parse, texts))
        if not all(map(math.isfinite, knots)) or ("range" in entry and len(knots) != 2):
            example = "[0, 100]" if kind == "number" else '["2020-01-01", "2024-12-31"]'
            raise InputError(f"The range or knots of {what} are {list(texts)}. Write {example}.")
    if not all(isinstance(entry.get(key, True), bool) for key in _ALLOWANCES.values()):
        raise InputError(f"allow_missing and allow_other of {what} must be true or false.")
    unfilled = tuple(cell for cell, key in _ALLOWANCES.items() if not entry.get(key, True))
    column = Column(name, name, kind, knots, categories, entry.get("buckets", 1), None, unfilled)
    if knots is None or "range" not in entry:
        return column
    even = np.unique(np.linspace(knots[0], knots[1], _PIECES_OF_A_RANGE + 1, dtype=np.float32))
    return dataclasses.replace(column, knots=tuple(float(str(knot)) for knot in even))


def _check_keys(content: Any, known: tuple[str, ...], what: str) -> None:
    if not isinstance(content, Mapping) or not set(content) <= set(known):
        odd = sorted(set(content) - set(known)) if isinstance(content, Mapping) else content
        raise InputError(
            f"{what} must be an object with keys among {', '.join(known)}, but has {odd!r:.80}."
        )


def _texts(values: Any, what: str) -> tuple[str, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{what} must be a list, but is {values!r}.")
    return tuple(cells.texts_of(values))

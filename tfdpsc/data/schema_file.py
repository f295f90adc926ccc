"""The file that `--schema` reads: what the user declares public about a table."""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, Column
from tfdpsc.errors import InputError, require_choice

FORMAT_VERSION = 1
DRAFT_MARK = "This draft comes from the private data"
ALLOWANCES = {MISSING: "allow_missing", OTHER: "allow_other"}
_PIECES_OF_A_RANGE = 10
# What a column's entry may hold, by its type.
COLUMN_KEYS = {
    "number": ("type", "range", "knots", "allow_missing"),
    "date": ("type", "range", "knots", "allow_missing"),
    "category": ("type", "categories", "buckets", *ALLOWANCES.values()),
    "text": ("type",),
    "ignore": ("type", "range", "knots", "categories", "buckets", *ALLOWANCES.values()),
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
    if schema is None or isinstance(schema, Mapping):
        return _parse(schema or {})
    try:
        content = json.loads(Path(schema).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"The schema {schema} cannot be read, or is not valid JSON: {error}. Correct it, or "
            "draft one with `tfdpsc schema`."
        ) from error
    return _parse(content)


def _parse(content: Any) -> SchemaFile:
    _check_object(content, "The schema", ("format_version", "note", "label", "classes", "columns"))
    if content.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"Only a schema's format {FORMAT_VERSION} is known. Upgrade tfdpsc.")
    entries = content.get("columns", {})
    _check_object(entries, 'The schema\'s "columns"')
    columns = {cells.text_of(name): _column(cells.text_of(name), e) for name, e in entries.items()}
    label, classes = content.get("label"), content.get("classes")
    return SchemaFile(
        label=None if label is None else cells.text_of(label),
        classes=None if classes is None else _texts(classes, "The schema's classes"),
        columns=tuple(column for column in columns.values() if column is not None),
        ignored=tuple(name for name, column in columns.items() if column is None),
        is_draft=str(content.get("note")).startswith(DRAFT_MARK),
    )


def _column(name: str, entry: Any) -> Column | None:
    what = f"the schema's column {name!r}"
    _check_object(entry, f"The entry of {what}")
    require_choice(f"The type of {what}", entry.get("type"), tuple(COLUMN_KEYS))
    _check_object(entry, f"The entry of {what}", COLUMN_KEYS[entry["type"]])
    if entry["type"] == "ignore":
        return None
    if not all(isinstance(entry.get(key, True), bool) for key in ALLOWANCES.values()):
        raise InputError(f"allow_missing and allow_other of {what} must be true or false.")
    unfilled = tuple(cell for cell, key in ALLOWANCES.items() if not entry.get(key, True))
    column = Column(name, name, entry["type"], buckets=entry.get("buckets", 1), unfilled=unfilled)
    if "categories" in entry:
        texts = _texts(entry["categories"], f"The categories of {what}")
        by_key = {cells.key_of(text): text for text in texts if cells.key_of(text)}
        return dataclasses.replace(column, categories=tuple(by_key.values()))
    if "range" in entry or "knots" in entry:
        texts = _texts(entry.get("range", entry.get("knots")), f"The range or knots of {what}")
        knots = tuple(map(cells.number_of if column.type == "number" else cells.day_of, texts))
        column = dataclasses.replace(column, knots=knots)
    if "range" not in entry:
        return column
    if "knots" in entry or len(knots) != 2:
        raise InputError(f"The entry of {what} takes a range of two values, or else knots.")
    even = np.unique(np.linspace(knots[0], knots[1], _PIECES_OF_A_RANGE + 1, dtype=np.float32))
    return dataclasses.replace(column, knots=tuple(float(str(knot)) for knot in even))


def _check_object(content: Any, what: str, keys: Collection[str] = ()) -> None:
    if not isinstance(content, Mapping):
        raise InputError(f"{what} must be a JSON object, but is {content!r:.80}.")
    if keys and (odd := [key for key in content if key not in keys]):
        raise InputError(f"{what} has {odd[0]!r}, but its keys must be among {', '.join(keys)}.")


def _texts(values: Any, what: str) -> tuple[str, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{what} must be a list, but is {values!r}.")
    return tuple(cells.texts_of(values))

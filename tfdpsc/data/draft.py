"""Drafts a schema file from a table. The draft is not private: it comes straight from the data."""

import math
from typing import Any

from tfdpsc.data import cells, findings, noisy_schema
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column
from tfdpsc.data.source import ALLOWANCES, COLUMN_KEYS, DRAFT_MARK, SCHEMA_FILE_VERSION, Source
from tfdpsc.errors import InputError

_NOTE = (
    f"{DRAFT_MARK}, with no noise. Whatever stays in it is taken as public and is "
    "shipped. Keep only what you would know without the data. Delete a list of knots or categories "
    'to have it learned with noise, or set "type" to "ignore". Then delete this note.'
)


def draft_schema(source: Source) -> dict[str, Any]:
    """Returns what `--schema` reads. Rare values are left out, and identifiers ignored."""
    dataset = read(source)
    train, declared = dataset.records, dataset.declared
    if not isinstance(train.x, dict) or train.labels is None:
        raise InputError(f"Only a table has a schema, and {source.data} is not one. Use --classes.")
    schema = noisy_schema.exact_schema(Records(train.x, train.labels), declared, len(train))
    entries = {name: {"type": "ignore"} for name in schema.file_columns if name}
    entries |= {column.name: _entry(column, train) for column in schema.columns}
    rare = findings.rare_names(train, train.labels, schema.classes, cells.label_key)
    return {
        "format_version": SCHEMA_FILE_VERSION,
        "note": _NOTE,
        "label": schema.label,
        "classes": list(dataset.request.classes or (c for c in schema.classes if c not in rare)),
        "columns": {name: entry for name, entry in entries.items() if name != schema.label},
    }


def _entry(column: Column, train: Records) -> dict[str, Any]:
    """Writes a complete column as the file holds it."""
    entry: dict[str, Any] = {ALLOWANCES[kind]: False for kind in column.unfilled}
    entry |= {"type": column.type, "knots": list(column.knots or ())}
    if column.type == "date" and column.knots:
        days = sorted({math.floor(day) for day in column.knots} | {math.ceil(column.knots[-1])})
        entry["knots"] = [cells.date_of(day) for day in days]
    if (names := column.categories) is not None:
        rare = findings.rare_names(train, train.column(column.name), names, cells.key_of)
        if len(rare) == len(names):
            return {"type": "ignore"}
        entry["categories"] = [name for name in names if name not in rare]
        entry |= {"buckets": column.buckets} if column.buckets > 1 else {}
        if rare:
            entry.pop("allow_other", None)
    return {key: entry[key] for key in COLUMN_KEYS[entry["type"]] if key in entry}

"""Drafts a schema file from a table. The draft is not private: it comes straight from the data."""

import collections
import tempfile
from pathlib import Path
from typing import Any

from tfdpsc.data import cells, schema_file
from tfdpsc.data.discovery import noisy_schema
from tfdpsc.data.records import Records
from tfdpsc.data.source import Source, read_dataset
from tfdpsc.errors import InputError

NOTE = (
    "This draft comes from the private data, with no noise. Whatever stays in it is taken as "
    "public and is shipped. Keep only what you would know without the data. Delete a list of "
    'knots or categories to have it learned with noise, or set "type" to "ignore".'
)
_FEWEST_ROWS_OF_A_CATEGORY = 5


def draft_schema(source: Source) -> dict[str, Any]:
    """Returns what `--schema` reads. Rare categories are left out, and identifiers ignored."""
    with tempfile.TemporaryDirectory() as scratch:
        dataset = read_dataset(source, Path(scratch))
    train, declared = dataset.train, dataset.declared
    if not isinstance(train.x, dict):
        raise InputError(f"Only a table has a schema, and {source.data} is not one. Use --classes.")
    schema = noisy_schema.exact_schema(Records(train.x, train.labels), declared, len(train))
    entries = {name: {"type": schema_file.IGNORE} for name in schema.file_columns if name}
    for column in schema.columns:
        entry = schema_file.column_entry(column)
        if column.type == "category":
            counts = collections.Counter(train.x[column.name].keys())
            entry["categories"] = [
                category
                for category in entry["categories"]
                if counts[cells.key_of(category)] >= _FEWEST_ROWS_OF_A_CATEGORY
            ]
        if entry.get("categories") != []:
            entries[column.name] = entry
    return {
        "format_version": schema_file.FORMAT_VERSION,
        "note": NOTE,
        "label": schema.label,
        "classes": list(schema.classes),
        "columns": {name: entry for name, entry in entries.items() if name != schema.label},
    }

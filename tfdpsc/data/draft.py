"""Drafts a schema file from a table. The draft is not private: it comes straight from the data."""

from typing import Any

from tfdpsc.data import cells, findings, noisy_schema, schema_file
from tfdpsc.data.findings import FEWEST_HOLDERS
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError

NOTE = (
    f"{schema_file.DRAFT_MARK}, with no noise. Whatever stays in it is taken as public and is "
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
    entries = {name: {"type": schema_file.IGNORE} for name in schema.file_columns if name}
    for column in schema.columns:
        entry = schema_file.column_entry(column)
        if column.type == "category":
            counts = findings.holders(train, train.x[column.name].keys())
            names = entry["categories"]
            entry["categories"] = [n for n in names if counts[cells.key_of(n)] >= FEWEST_HOLDERS]
            if entry["categories"] != names:
                entry.pop("allow_other", None)
        if entry.get("categories") != []:
            entries[column.name] = entry
    counts = findings.holders(train, cells.each(cells.label_key, train.labels))
    common = [name for name in schema.classes if counts[cells.label_key(name)] >= FEWEST_HOLDERS]
    return {
        "format_version": schema_file.FORMAT_VERSION,
        "note": NOTE,
        "label": schema.label,
        "classes": list(dataset.schema_file.classes or common),
        "columns": {name: entry for name, entry in entries.items() if name != schema.label},
    }

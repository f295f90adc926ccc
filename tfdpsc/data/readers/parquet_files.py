"""Reads a Parquet file, or a folder of parts as Spark, Dask and pyarrow write one."""

import dataclasses
import logging
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tfdpsc.data import cells, limits
from tfdpsc.data.cells import TEXT
from tfdpsc.data.readers.request import Request, chosen_splits
from tfdpsc.data.tables import raw_table, typed_tables
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
SUFFIXES = (".parquet", ".pq")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# What stands at the top of a table whose log alone says which of its files are current.
_LOGS = {
    "Delta": "_delta_log",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-[0-9]*",
    "Spark streaming": "_spark_metadata",
}


def read_folder(folder: Path, paths: Sequence[str], request: Request) -> dict[str, RawTable]:
    """Reads the parts, by split if their paths have the words "train" and "test"."""
    inside = [Path(path).relative_to(folder) for path in paths]
    # Spark keeps unfinished work in folders like _temporary.
    inside = [path for path in inside if not any(part[0] == "_" for part in path.parts)] or inside
    words = {path: re.findall("[a-z]+", re.sub("=[^/]*", "", str(path)).lower()) for path in inside}
    named = chosen_splits({word for found in words.values() for word in found}, request.test_only)
    parts = {split: [p for p in inside if word in words[p]] for split, word in named.items()}
    if (
        named
        and (unused := sorted(set(inside).difference(*parts.values())))
        and not request.test_only
    ):
        _LOG.warning(
            "%s: files like %s belong to neither split and are not read.", folder, unused[0]
        )
    return {
        split: read_parts(folder, [folder / path for path in found], request.scratch)
        for split, found in (parts or {"all": inside}).items()
    }


def read_parts(root: Path, paths: Sequence[Path], scratch: Path) -> RawTable:
    """Joins files of equal columns. A folder named like `ward=A` under `root` gives one more."""
    from pyarrow import parquet

    _refuse_logged_tables(paths)
    layouts: list[dict[str, Any]] = []

    def blocks() -> Iterator[list[pa.Array]]:
        for path in paths:
            try:
                with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
                    limits.check_table_size(file.metadata.num_rows, len(file.schema), str(path))
                    stored, ranges = _columns_of(file.schema_arrow)
                    keys = {n: v for n, v in _partition(root, path).items() if n not in stored}
                    layouts.append(
                        dict.fromkeys(ranges, pa.int64()) | stored | dict.fromkeys(keys, TEXT)
                    )
                    if list(layouts[-1].items()) != list(layouts[0].items()):
                        raise InputError(
                            f"{path} and {paths[0]} differ in their columns or types. Give one "
                            "file, or a folder that holds the parts of one table."
                        )
                    yield from _blocks(
                        file, list(stored), list(ranges.values()), list(keys.values())
                    )
            except (pa.ArrowException, OSError, KeyError) as error:
                raise InputError(
                    f"{path} is cut off or damaged ({error}). Copy it again."
                ) from error

    table = raw_table.from_blocks(blocks(), (), str(root), scratch)
    names = tuple(cells.texts_of(layouts[0]))
    types = tuple(map(_declared_type, layouts[0].values()))
    return dataclasses.replace(table, names=names, types=types)


def _refuse_logged_tables(paths: Sequence[Path]) -> None:
    for folder in sorted({above for path in paths for above in path.resolve().parents}):
        for kind, log in _LOGS.items():
            if any(folder.glob(log)):
                raise InputError(
                    f"{folder} holds a table in the {kind} format. Its files include outdated "
                    "ones, in which people repeat and deleted records return. Export the table's "
                    "current rows to a Parquet file outside it."
                )


def _columns_of(fields: pa.Schema) -> tuple[dict[str, pa.DataType], dict[str, range]]:
    """Returns the stored columns, and an index that pandas stored as a range, if it has a name."""
    index = (fields.pandas_metadata or {}).get("index_columns", [])
    ranges = {
        level["name"]: range(level["start"], level["stop"], level["step"])
        for level in index
        if isinstance(level, dict) and level["name"] not in (None, *fields.names)
    }
    ordered = sorted(fields, key=lambda field: field.name not in index)
    return {f.name: f.type for f in ordered if not f.name.startswith("__index_level_")}, ranges


def _partition(root: Path, path: Path) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in path.relative_to(root).parts[:-1] if "=" in part)
    return {k: "" if v == _NO_VALUE else cells.tidy(urllib.parse.unquote(v)) for k, v in pairs}


def _blocks(
    file: Any, stored: list[str], ranges: list[range], constants: list[str]
) -> Iterator[list[pa.Array]]:
    start, size = 0, max(4096, raw_table.BLOCK_CELLS // max(1, len(stored)))
    for batch in file.iter_batches(size, use_threads=False):
        rows = slice(start, start := start + len(batch))
        yield [
            *(pa.array(values[rows], pa.int64()) for values in ranges),
            *(typed_tables.from_arrow(batch[name]) for name in stored),
            *(pa.repeat(pa.scalar(value, TEXT), len(batch)) for value in constants),
        ]


def _declared_type(kind: pa.DataType) -> str | None:
    """A string declares nothing, since numbers and dates are often stored as strings."""
    if pa.types.is_dictionary(kind) or pa.types.is_boolean(kind):
        return "category"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    return "date" if pa.types.is_date(kind) or pa.types.is_timestamp(kind) else None

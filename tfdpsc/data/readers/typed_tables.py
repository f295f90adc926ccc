"""Readers of the tables whose columns have types: DataFrames, Stata, SAS and Parquet.

A column of numbers stays one. Any other column becomes text.
"""

import base64
import dataclasses
import functools
import json
import logging
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import parquet

from tfdpsc.data import cells, evidence, limits, storage
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.data.readers import images
from tfdpsc.data.readers.paths import Splits, files_under, parts_by_split, refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import BLOCK_CELLS, Table, joined, named_table, typed_cell
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_TYPES = {"i": "number", "f": "number", "M": "date"}  # By the kind of a NumPy type.
PARQUET_SUFFIXES = (".parquet", ".pq")
_PARQUET_FAULTS = (pa.ArrowException, OSError, KeyError, ValueError)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# What stands at the top of a table whose log alone says which of its files are current.
_LOGS = {
    "Delta": "_delta_log",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-[0-9]*",
    "Spark streaming": "_spark_metadata",
}


def from_pandas(column: Any) -> pa.Array:
    """Returns a pandas column of any type as `CellArray` takes it."""
    import pandas

    if column.dtype == object or isinstance(column.dtype, pandas.ArrowDtype):
        # Equal objects, like 1 and True, can have different texts.
        return pa.array(map(typed_cell, column.array), TEXT)
    kind = getattr(column.dtype, "numpy_dtype", column.dtype)
    if isinstance(kind, np.dtype) and kind.isnative and kind.char in "bBhHiIlLqQfd":
        # Arrow would share the caller's memory, which may change later.
        return pa.array(column.copy())
    places, distinct = column.array.factorize()
    return pa.array(map(typed_cell, distinct), TEXT).take(pa.array(places, mask=places < 0))


def read_stata(path: Path, request: ReadRequest) -> Table:
    """Reads a .dta file. A value that has a label is that label, and . to .z are missing."""
    import pandas

    # pandas would refuse labels that repeat, and tells in public of no column's set of labels.
    with (
        refusing_damage(path, Exception, kind="a Stata file"),
        pandas.read_stata(path, convert_categoricals=False, iterator=True) as reader,
    ):
        sets = reader.value_labels()
        labels = {i: sets[name] for i, name in enumerate(reader._lbllist) if name in sets}
        return _read_chunks(reader, reader._nobs, labels, path, request)


def read_sas(path: Path, request: ReadRequest) -> Table:
    """Reads a .sas7bdat file. The codes . to .Z are missing."""
    import pandas

    with (
        refusing_damage(path, Exception, kind="a SAS file"),
        pandas.read_sas(path, encoding=request.encoding or "infer", iterator=True) as reader,
    ):
        return _read_chunks(reader, reader.row_count, {}, path, request)


def _read_chunks(
    reader: Any, count: int, labels: Mapping[int, Any], path: Path, request: ReadRequest
) -> Table:
    """Reads `count` rows. `labels` has the names of some codes, by the column's position."""
    limits.check_array_size((count,), str(path))
    first = reader.read(1)
    limits.check_table_size(count, first.shape[1], str(path))
    size = BLOCK_CELLS // first.shape[1]

    def as_cells(column: Any, names: Mapping[Any, str] | None) -> pa.Array:
        if names:
            return pa.array((typed_cell(names.get(c, c)) for c in column.astype(object)), TEXT)
        # pandas turns integers into floats in just the chunks that lack a value.
        return from_pandas(column.astype(float) if column.dtype.kind == "i" else column)

    chunks = (reader.read(size) if start else first for start in (0, *range(1, count, size)))
    blocks = ([as_cells(c[name], labels.get(i)) for i, name in enumerate(c)] for c in chunks)
    columns = joined(blocks, str(path), request.scratch)
    if len(columns[0]) < count:
        raise EOFError
    types = tuple(None if i in labels else _TYPES.get(t.kind) for i, t in enumerate(first.dtypes))
    return named_table(columns, first.columns, str(path), types)


def parquet_splits(folder: Path, request: ReadRequest) -> Splits:
    """Finds the parts that Spark, Dask and pyarrow write. A folder with pictures has none."""
    paths = files_under(folder)
    if any(map(images.is_image, paths)):
        return {}
    inside = [Path(p).relative_to(folder) for p in paths if p.lower().endswith(PARQUET_SUFFIXES)]
    # Spark keeps unfinished work in folders like _temporary.
    inside = [path for path in inside if not any(part[0] == "_" for part in path.parts)] or inside
    names = {folder / path: re.sub("=[^/]*", "", str(path)) for path in inside}
    # The labels of a published test split are often withheld. Its validation split then serves.
    while request.is_labelled and (test := parts_by_split(names, is_quiet=True).get("test")):
        if not _is_withheld(folder, test, request):
            break
        _LOG.warning("%s has no labels and is not used.", test[0])
        names = {path: name for path, name in names.items() if path not in test}
    splits = parts_by_split(names, request.test_only)
    return {s: functools.partial(read_parquet, folder, parts=splits[s]) for s in splits}


def _is_withheld(folder: Path, parts: Sequence[Path], request: ReadRequest) -> bool:
    """Whether there is no label but blanks or −1. A handful of others must not decide that."""
    if not any(_footer(path).num_rows for path in parts):
        return True
    table = read_parquet(folder, request, parts)
    if (name := table.find(request.label or "")) is None:
        return bool(request.label)
    shown = np.sum(~table.column(name).is_missing() & ~table.column(name).equals("-1"))
    if 0 < shown < min(evidence.MANY, len(table) / 20):
        raise InputError(f"Only {shown} rows of {parts[0]} have a label. Move that split away.")
    return not shown


def _footer(path: Path) -> parquet.FileMetaData:
    with refusing_damage(path, *_PARQUET_FAULTS):
        return parquet.read_metadata(path)


def read_parquet(root: Path, request: ReadRequest, parts: Sequence[Path] = ()) -> Table:
    """Reads a file, or joins the `parts` in a folder, which must have equal columns."""
    parts, layout = parts or [root], dict[str, pa.DataType]()
    for folder in sorted({above for path in parts for above in path.resolve().parents}):
        if kind := next((kind for kind, log in _LOGS.items() if any(folder.glob(log))), None):
            raise InputError(
                f"{folder} holds a table in the {kind} format. Its files include outdated ones, in "
                "which people repeat and deleted records return. Export the table's current rows "
                "to a Parquet file outside it."
            )
    footers = list(map(_footer, parts))
    limits.check_table_size(sum(f.num_rows for f in footers), footers[0].num_columns, str(root))

    def blocks() -> Iterator[list[pa.Array]]:
        nonlocal layout
        for path in parts:
            with (
                refusing_damage(path, *_PARQUET_FAULTS),
                parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file,
            ):
                for block in _parquet_blocks(file, path, root):
                    types = {name: column.type for name, column in block.items()}
                    layout = layout or types
                    if list(types.items()) != list(layout.items()):
                        raise InputError(
                            f"{path} and {parts[0]} differ in their columns or types. Give one "
                            "file, or a folder that holds the parts of one table."
                        )
                    yield list(map(_from_arrow, block.values()))

    columns = joined(blocks(), str(root), request.scratch)
    table = named_table(columns, layout, str(root), tuple(map(_type_of, layout.values())))
    return table if request.version == 1 else _with_class_names(table, footers[0], request)


def _parquet_blocks(file: Any, path: Path, root: Path) -> Iterator[dict[str, pa.Array]]:
    """Yields pandas's named index, the other columns, and one for each folder like `ward=A`."""
    index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    stored = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    ranges = [r for r in index if isinstance(r, dict) and r["name"] not in (None, *stored)]
    keys = dict(part.split("=", 1) for part in path.relative_to(root).parts[:-1] if "=" in part)
    start, size = 0, max(4096, BLOCK_CELLS // max(1, len(stored)))
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        size = min(size, storage.IN_MEMORY_BYTES * group.num_rows // (1 + group.total_byte_size))
    for batch in file.iter_batches(max(size, 100), use_threads=False):
        for texts in (column for column in batch.columns if column.type in (pa.string(), TEXT)):
            lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
            limits.check_row_length(lengths.max(), path, start + 1 + lengths.argmax())
        rows = np.arange(start, start := start + len(batch))
        block = {r["name"]: pa.array(r["start"] + r["step"] * rows) for r in ranges}
        block |= {name: batch[name] for name in sorted(stored, key=lambda name: name not in index)}
        for name, value in keys.items():
            text = "" if value == _NO_VALUE else urllib.parse.unquote(value)
            block.setdefault(name, pa.repeat(text, len(batch)))
        yield block


def _with_class_names(table: Table, footer: Any, request: ReadRequest) -> Table:
    """Names the classes that Hugging Face numbers, among which −1 is no label."""
    label = table.find(request.label or "")
    try:
        names = json.loads(footer.metadata[b"huggingface"])["info"]["features"][label]["names"]
    except (KeyError, TypeError, ValueError):
        return table
    names = tuple(cells.texts_of(names))
    numbered = {"-1": ""} | {str(index): name for index, name in enumerate(names)}
    columns, at = list(table.columns), table.names.index(str(label))
    columns[at] = CellArray.of(columns[at].each(lambda cell: numbered.get(cell, cell)))
    return dataclasses.replace(table, columns=columns, class_names=names)


def _type_of(kind: pa.DataType) -> str | None:
    """A string declares nothing, since numbers and dates are often stored as strings."""
    if pa.types.is_dictionary(kind) or pa.types.is_boolean(kind):
        return "category"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    return "date" if pa.types.is_date(kind) or pa.types.is_timestamp(kind) else None


def _from_arrow(array: pa.Array) -> pa.Array:
    """Returns an Arrow array of any type as `CellArray` takes it."""
    if pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64()):
        return array
    if array.type in (pa.string(), TEXT):
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # Parquet's readers do not check that strings are UTF-8.
            return from_pandas(array.cast(pa.large_binary()).to_pandas())
        return cells.tidied(array)
    values = array.to_pandas(integer_object_nulls=True)
    if pa.types.is_struct(array.type) or array.type in (pa.binary(), pa.large_binary()):
        return pa.array((typed_cell(_unpacked(value)) for value in values), TEXT)
    return from_pandas(values)


def _unpacked(value: Any) -> Any:
    """Writes a picture as a data URI. Hugging Face keeps one as its `bytes`, or else its `path`."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes) and images.MARKS.match(value):
        return images.EMBEDDED + base64.b64encode(value).decode()
    return value

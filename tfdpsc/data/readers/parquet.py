"""The reader of Parquet: one file, the parts of a table, or a Hugging Face data set."""

import base64
import dataclasses
import json
import logging
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfdpsc.data import cells, evidence, limits, storage
from tfdpsc.data.arrays import Splits
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.data.readers import images
from tfdpsc.data.readers.paths import files_under, parts_by_split, refusing_damage
from tfdpsc.data.readers.typed_tables import texts_of
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import BLOCK_CELLS, Table, joined, named_table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
SUFFIXES = (".parquet", ".pq")
_FAULTS = (pa.ArrowException, OSError, KeyError, ValueError)
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# What stands at the top of a table whose log alone says which of its files are current.
_LOGS = {
    "Delta": "_delta_log",
    "Iceberg": "metadata/[v0-9]*.metadata.json*",
    "Hudi": ".hoodie",
    "Paimon": "snapshot/snapshot-[0-9]*",
    "Spark streaming": "_spark_metadata",
}


def read_parquet(path: Path, request: ReadRequest) -> Splits:
    """Reads one Parquet file."""
    return {"all": _read_parts(path, [path], request)}


def read_parquet_folder(folder: Path, request: ReadRequest) -> Splits:
    """Reads the parts that Spark, Dask and pyarrow write. A folder with pictures has none."""
    paths = files_under(folder)
    if any(map(images.is_image, paths)):
        return {}
    inside = [Path(p).relative_to(folder) for p in paths if p.lower().endswith(SUFFIXES)]
    # Spark keeps unfinished work in folders like _temporary.
    inside = [path for path in inside if not any(part[0] == "_" for part in path.parts)] or inside
    names = {folder / path: re.sub("=[^/]*", "", str(path)) for path in inside}
    # The labels of a published test split are often withheld. Its validation split then serves.
    testing = dataclasses.replace(request, test_only=True, split="test")
    while test := request.is_labelled and parts_by_split(names, testing).get("test"):
        if not _is_withheld(folder, test, request):
            break
        _LOG.warning("%s has no labels and is not used.", test[0])
        names = {path: name for path, name in names.items() if path not in test}
    splits = parts_by_split(names, request)
    return {split: _read_parts(folder, parts, request) for split, parts in splits.items()}


def _is_withheld(folder: Path, paths: Sequence[Path], request: ReadRequest) -> bool:
    """Whether all the labels are blank or −1. A handful of others must not decide that."""
    table = _read_parts(folder, paths, request)
    if (name := table.find(request.label or "")) is None:
        return bool(request.label)
    shown = np.sum(~table.column(name).is_missing() & ~table.column(name).equals("-1"))
    if 0 < shown < min(evidence.MANY, len(table) / 20):
        raise InputError(f"Only {shown} rows of {paths[0]} have a label. Move that split away.")
    return not shown


def _read_parts(root: Path, paths: Sequence[Path], request: ReadRequest) -> Table:
    """Joins files of equal columns. A folder named like `ward=A` under `root` gives one more."""
    from pyarrow import parquet

    _refuse_logged_tables(paths)
    layouts: list[dict[str, Any]] = []
    with refusing_damage(root, *_FAULTS):
        footers = [parquet.read_metadata(path) for path in paths]
    count = sum(footer.num_rows for footer in footers)

    def blocks() -> Iterator[list[pa.Array]]:
        for path in paths:
            with (
                refusing_damage(path, *_FAULTS),
                parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file,
            ):
                limits.check_table_size(count, len(file.schema), str(root))
                stored, ranges = _columns_of(file.schema_arrow)
                keys = {n: v for n, v in _partition(root, path).items() if n not in stored}
                layout = dict.fromkeys(ranges, pa.int64()) | stored | dict.fromkeys(keys, TEXT)
                layouts.append(layout)
                if list(layout.items()) != list(layouts[0].items()):
                    raise InputError(
                        f"{path} and {paths[0]} differ in their columns or types. Give one "
                        "file, or a folder that holds the parts of one table."
                    )
                yield from _blocks(file, path, list(stored), [*ranges.values()], [*keys.values()])

    columns = joined(blocks(), str(root), request.scratch)
    types = tuple(map(_declared_type, layouts[0].values()))
    table = named_table(columns, layouts[0], str(root), types=types)
    return _with_class_names(table, footers[0].metadata or {}, request)


def _with_class_names(table: Table, metadata: dict[bytes, bytes], request: ReadRequest) -> Table:
    """Names the classes that Hugging Face numbers, among which −1 is no label."""
    label = table.find(request.label or "")
    try:
        names = json.loads(metadata[b"huggingface"])["info"]["features"][label]["names"]
    except (KeyError, TypeError, ValueError):
        return table
    if request.version == 1:
        return table
    names = tuple(cells.texts_of(names))
    numbered = {"-1": ""} | {str(index): name for index, name in enumerate(names)}
    columns, at = list(table.columns), table.names.index(str(label))
    columns[at] = CellArray.of(columns[at].each(lambda cell: numbered.get(cell, cell)))
    return dataclasses.replace(table, columns=columns, class_names=names)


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
    file: Any, path: Path, stored: list[str], ranges: list[range], constants: list[str]
) -> Iterator[list[pa.Array]]:
    start, size = 0, max(4096, BLOCK_CELLS // max(1, len(stored)))
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        size = min(
            size, 1 + storage.IN_MEMORY_BYTES * group.num_rows // (1 + group.total_byte_size)
        )
    for batch in file.iter_batches(max(size, 100), use_threads=False):
        for texts in (column for column in batch.columns if column.type in (pa.string(), TEXT)):
            lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
            limits.check_row_length(lengths.max(), str(path), start + 1 + lengths.argmax())
        rows = slice(start, start := start + len(batch))
        yield [
            *(pa.array(values[rows], pa.int64()) for values in ranges),
            *(_from_arrow(batch[name]) for name in stored),
            *(pa.repeat(pa.scalar(value, TEXT), len(batch)) for value in constants),
        ]


def _declared_type(kind: pa.DataType) -> str | None:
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
            return texts_of(array.cast(pa.large_binary()).to_pandas())
        return cells.tidied(array)
    values = array.to_pandas(integer_object_nulls=True)
    is_packed = pa.types.is_struct(array.type) or array.type in (pa.binary(), pa.large_binary())
    return texts_of(values.map(_unpacked) if is_packed else values)


def _unpacked(value: Any) -> Any:
    """Writes a picture as a data URI. Hugging Face keeps one as its `bytes`, or else its `path`."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes) and images.MARKS.match(value):
        return images.EMBEDDED + base64.b64encode(value).decode()
    return value

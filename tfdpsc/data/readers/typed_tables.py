"""Readers of tables whose values have types: DataFrames, Parquet and Excel.

A column of numbers stays one. Any other column becomes text.
"""

import dataclasses
import re
import urllib.parse
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, limits
from tfdpsc.data.arrays import Splits
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.data.readers.images import is_image
from tfdpsc.data.readers.paths import files_under, parts_by_split, refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import (
    BLOCK_CELLS,
    HEAD_ROWS,
    Table,
    from_rows,
    joined,
    named_table,
    typed_cell,
)
from tfdpsc.errors import InputError


def from_frame(frame: Any, **fields: Any) -> Table:
    """Reads a pandas DataFrame, whose index is not a column. `fields` are those of `Table`."""
    limits.check_table_size(len(frame), len(frame.columns), "x")
    columns = [CellArray(_from_pandas(column)) for _, column in frame.items()]
    # pandas infers its other types from the values, so those are no more public than the values.
    types = tuple("category" if dtype.name == "category" else None for dtype in frame.dtypes)
    return named_table(columns, frame.columns, "x", types=types, **fields)


def _from_arrow(array: pa.Array) -> pa.Array:
    """Returns an Arrow array of any type as `CellArray` takes it."""
    if pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64()):
        return array
    if array.type in (pa.string(), TEXT):
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:  # Parquet's readers do not check that strings are UTF-8.
            return _texts(array.cast(pa.large_binary()).to_pandas())
        return cells.tidied(array)
    return _texts(array.to_pandas(integer_object_nulls=True))


def _from_pandas(column: Any) -> pa.Array:
    import pandas

    kind = getattr(column.dtype, "numpy_dtype", column.dtype)
    is_number = isinstance(kind, np.dtype) and kind.isnative and kind.char in "bBhHiIlLqQfd"
    if is_number and not isinstance(column.dtype, pandas.ArrowDtype):
        # Arrow would share the caller's memory, which may change later.
        return pa.array(column.copy())
    return _texts(column)


def _texts(column: Any) -> pa.Array:
    import pandas

    if column.dtype == object or isinstance(column.dtype, pandas.ArrowDtype):
        # Equal objects, like 1 and True, can have different texts.
        return pa.array(map(typed_cell, column.array), TEXT)
    places, distinct = column.array.factorize()
    texts = pa.array([*map(typed_cell, distinct), ""], TEXT)
    return texts.take(np.where(places < 0, len(distinct), places))


PARQUET_SUFFIXES = (".parquet", ".pq")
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
    return {"all": _read_parts(path, [path], request.scratch)}


def read_parquet_folder(folder: Path, request: ReadRequest) -> Splits:
    """Reads the parts that Spark, Dask and pyarrow write. A folder with pictures has none."""
    paths = files_under(folder)
    if any(map(is_image, paths)):
        return {}
    inside = [Path(p).relative_to(folder) for p in paths if p.lower().endswith(PARQUET_SUFFIXES)]
    # Spark keeps unfinished work in folders like _temporary.
    inside = [path for path in inside if not any(part[0] == "_" for part in path.parts)] or inside
    names = {folder / path: re.sub("=[^/]*", "", str(path)) for path in inside}
    splits = parts_by_split(names, request.test_only)
    return {split: _read_parts(folder, parts, request.scratch) for split, parts in splits.items()}


def _read_parts(root: Path, paths: Sequence[Path], scratch: Path) -> Table:
    """Joins files of equal columns. A folder named like `ward=A` under `root` gives one more."""
    from pyarrow import parquet

    _refuse_logged_tables(paths)
    layouts: list[dict[str, Any]] = []

    def blocks() -> Iterator[list[pa.Array]]:
        for path in paths:
            with (
                refusing_damage(path, pa.ArrowException, OSError, KeyError),
                parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file,
            ):
                limits.check_table_size(file.metadata.num_rows, len(file.schema), str(path))
                stored, ranges = _columns_of(file.schema_arrow)
                keys = {n: v for n, v in _partition(root, path).items() if n not in stored}
                layout = dict.fromkeys(ranges, pa.int64()) | stored | dict.fromkeys(keys, TEXT)
                layouts.append(layout)
                if list(layout.items()) != list(layouts[0].items()):
                    raise InputError(
                        f"{path} and {paths[0]} differ in their columns or types. Give one "
                        "file, or a folder that holds the parts of one table."
                    )
                yield from _blocks(file, list(stored), list(ranges.values()), list(keys.values()))

    columns = joined(blocks(), str(root), scratch)
    types = tuple(map(_declared_type, layouts[0].values()))
    return named_table(columns, layouts[0], str(root), types=types)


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
    start, size = 0, max(4096, BLOCK_CELLS // max(1, len(stored)))
    for batch in file.iter_batches(size, use_threads=False):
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


def read_excel(path: Path, request: ReadRequest) -> Splits:
    """Reads the named sheet, the only sheet, or the only one that has a wanted column."""
    import openpyxl

    wanted = request.columns if request.test_only else [request.label or ""]
    # openpyxl passes on whatever its XML and zip readers raise.
    with (
        refusing_damage(path, Exception, kind="an Excel workbook"),
        path.open("rb") as file,
        warnings.catch_warnings(record=True),
    ):
        values = openpyxl.load_workbook(file, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(file, read_only=True)
        title = _sheet_title(values, request.sheet, wanted, path)
        where = f"{path} (sheet {title})"
        rows = _sheet_rows(values[title], formulas[title], where)
        table = from_rows(rows, where, request.scratch)
    lengths = np.full_like(table.lengths, len(table.columns))  # A sheet has no short rows.
    facts = ("which row is the sheet's header",)
    return {"all": dataclasses.replace(table, lengths=lengths, facts=facts)}


def _sheet_title(book: Any, sheet: str | None, wanted: Sequence[str], path: Path) -> str:
    heads = {}
    for candidate in book.worksheets:
        candidate.reset_dimensions()  # Some programs record a wrong size.
        if sheet is not None and cells.name_key(candidate.title) == cells.name_key(sheet):
            return str(candidate.title)
        head = candidate.iter_rows(max_row=HEAD_ROWS, values_only=True)
        filled = [[cells.name_key(str(v)) for v in row if v is not None] for row in head]
        if candidate.sheet_state == "visible" and any(filled):
            heads[candidate.title] = {key for row in filled if len(row) > 1 for key in row}
    keys = set(map(cells.name_key, wanted))
    fitting = [title for title, head in heads.items() if keys & head] or list(heads)
    if sheet is None and len(fitting) <= 1:
        return str((fitting or book.sheetnames)[0])
    raise InputError(f"{path} has the sheets {book.sheetnames}. Choose one with --sheet.")


def _sheet_rows(values: Any, formulas: Any, where: str) -> Iterator[tuple[int, list[str]]]:
    formulas.reset_dimensions()
    pairs = zip(values.iter_rows(), formulas.iter_rows(), strict=True)
    for number, (row, written) in enumerate(pairs, start=1):
        for cell, source in zip(row, written, strict=True):
            if cell.value is None and source.data_type == "f" and cell.data_type == "n":
                raise InputError(
                    f"{where}, cell {source.coordinate}: the formula has no saved result. Open "
                    "the workbook in a spreadsheet program and save it."
                )
        texts = [typed_cell(cell.value) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        yield number, texts or [""]

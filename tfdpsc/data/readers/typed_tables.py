"""Readers of the tables that come through pandas: DataFrames, and the files of Stata and SAS.

A column of numbers stays one. Any other column becomes text.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import limits
from tfdpsc.data.arrays import Splits
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.data.readers.paths import refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import BLOCK_CELLS, Table, joined, named_table, typed_cell

_TYPES = {"i": "number", "f": "number", "M": "date"}  # By the kind of a NumPy type.


def from_frame(frame: Any, **fields: Any) -> Table:
    """Reads a pandas DataFrame, whose index is not a column. `fields` are those of `Table`."""
    limits.check_table_size(len(frame), len(frame.columns), "x")
    columns = [CellArray(_from_pandas(column)) for _, column in frame.items()]
    # pandas infers its other types from the values, so those are no more public than the values.
    types = tuple("category" if dtype.name == "category" else None for dtype in frame.dtypes)
    return named_table(columns, frame.columns, "x", types=types, **fields)


def _from_pandas(column: Any) -> pa.Array:
    import pandas

    kind = getattr(column.dtype, "numpy_dtype", column.dtype)
    is_number = isinstance(kind, np.dtype) and kind.isnative and kind.char in "bBhHiIlLqQfd"
    if is_number and not isinstance(column.dtype, pandas.ArrowDtype):
        # Arrow would share the caller's memory, which may change later.
        return pa.array(column.copy())
    return texts_of(column)


def texts_of(column: Any) -> pa.Array:
    """Writes a pandas column of any type as cells."""
    import pandas

    if column.dtype == object or isinstance(column.dtype, pandas.ArrowDtype):
        # Equal objects, like 1 and True, can have different texts.
        return pa.array(map(typed_cell, column.array), TEXT)
    places, distinct = column.array.factorize()
    texts = pa.array([*map(typed_cell, distinct), ""], TEXT)
    return texts.take(np.where(places < 0, len(distinct), places))


def read_stata(path: Path, request: ReadRequest) -> Splits:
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


def read_sas(path: Path, request: ReadRequest) -> Splits:
    """Reads a .sas7bdat file. The codes . to .Z are missing."""
    import pandas

    with (
        refusing_damage(path, Exception, kind="a SAS file"),
        pandas.read_sas(path, encoding=request.encoding or "infer", iterator=True) as reader,
    ):
        return _read_chunks(reader, reader.row_count, {}, path, request)


def _read_chunks(
    reader: Any, count: int, labels: Mapping[int, Any], path: Path, request: ReadRequest
) -> Splits:
    """Reads `count` rows. `labels` has the names of some codes, by the column's position."""
    limits.check_array_size((count,), str(path))
    first = reader.read(1)
    limits.check_table_size(count, first.shape[1], str(path))
    size = BLOCK_CELLS // first.shape[1]

    def as_cells(position: int, column: Any) -> pa.Array:
        if names := labels.get(position):
            return texts_of(column.astype(object).map(lambda code: names.get(code, code)))
        # pandas turns integers into floats in just the chunks that lack a value.
        return _from_pandas(column.astype(float) if column.dtype.kind == "i" else column)

    def blocks() -> Iterator[list[pa.Array]]:
        for start in (0, *range(1, count, size)):
            chunk = reader.read(size) if start else first
            yield [as_cells(i, column) for i, (_, column) in enumerate(chunk.items())]

    columns = joined(blocks(), str(path), request.scratch)
    if len(columns[0]) < count:
        raise EOFError
    types = tuple(None if i in labels else _TYPES.get(t.kind) for i, t in enumerate(first.dtypes))
    return {"all": named_table(columns, first.columns, str(path), types=types)}

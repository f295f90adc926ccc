"""Turns values that have types, from pandas, Arrow and the like, into cells.

A column of numbers stays one. Any other column becomes text.
"""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, limits
from tfdpsc.data.cells import TEXT
from tfdpsc.data.tables import raw_table
from tfdpsc.data.tables.raw_table import RawTable


def from_frame(frame: Any, where: str) -> RawTable:
    """Reads a pandas DataFrame. Its index is not a column."""
    limits.check_table_size(len(frame), len(frame.columns), where)
    columns = [_from_pandas(column) for _, column in frame.items()]
    table = raw_table.from_blocks([columns], list(cells.texts_of(frame.columns)), where, None)
    # pandas infers its other types from the values, so those are no more public than the values.
    types = tuple("category" if dtype.name == "category" else None for dtype in frame.dtypes)
    return dataclasses.replace(table, types=types)


def typed_cell(value: Any) -> str:
    """Writes a typed value, in a column that is text, so that it has only one reading."""
    text = cells.text_of(value)
    # As text, 1.234 could mean 1234.
    return text + "e0" if text[-4:-3] == "." and not isinstance(value, str | bytes) else text


def from_arrow(array: pa.Array) -> pa.Array:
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

"""The reader of data in memory: an array, named arrays, a DataFrame or strings."""

import dataclasses
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells, limits
from tfdpsc.data.arrays import ArraySplit, by_name, described, packed, stored_dtype
from tfdpsc.data.cells import CellArray
from tfdpsc.data.readers import typed_tables
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory
from tfdpsc.data.tables.table import Table, named_table
from tfdpsc.errors import InputError

# The column that strings become.
TEXT_COLUMN = "text"


def read_split(source: InMemory, schema: Schema | None, scratch: Path) -> ArraySplit | Table:
    """Returns the data as a table or as arrays, in the form of `schema` if there is one."""
    x = source.x
    if source.is_named_arrays or (schema and schema.arrays):
        x = by_name(x, schema.arrays if schema else ())
        arrays = schema.arrays if schema else described(x, source.lookups)
        rows = packed(x, arrays, scratch)
        return ArraySplit("x", rows, source.y, groups=source.groups, arrays=arrays)
    if is_table(x):
        return _table(x, source)
    if schema is None or len(schema.columns) == 1:
        strings = _strings_in([x] if schema and isinstance(x, str | bytes) else x)
        if strings is not None:
            name = schema.columns[0].name if schema else TEXT_COLUMN
            return _table({name: strings}, source, dtype=object)
    return ArraySplit("x", _numeric_array(x), source.y, groups=source.groups)


def is_table(x: Any) -> bool:
    """Tells whether this is a DataFrame, or a dict that may become one."""
    return isinstance(x, Mapping) or (hasattr(x, "columns") and hasattr(x, "iloc"))


def doubts(*lists: Any) -> tuple[str, ...]:
    """Returns `Records.doubts` of a list in which one record's type makes NumPy convert all."""
    for values in (values for values in lists if isinstance(values, list | tuple)):
        present = (v for v in values if not (isinstance(v, float) and np.isnan(v)))
        types = {np.asarray(value).dtype for value in present}
        if len({(dtype == np.uint8, dtype.kind in "iuf") for dtype in types}) > 1:
            return (
                "A list mixes types, so one record could change how the others are read. Give x "
                "and y as arrays of one type each, with NaN for a missing number.",
            )
    return ()


def _table(x: Any, source: InMemory, dtype: Any = None) -> Table:
    """Reads a DataFrame. The named levels of its index are no inputs, but may name people."""
    import pandas

    try:
        frame = pandas.DataFrame(dict(x), dtype=dtype) if isinstance(x, Mapping) else x
    except ValueError as error:
        raise InputError(f"x is not a table ({error}). Give equally long columns.") from error
    limits.check_table_size(len(frame), len(frame.columns), "x")
    names = [n for n in x.index.names if isinstance(n, str) and n not in x] if frame is x else []
    levels, groups = {name: x.index.get_level_values(name) for name in names}, source.groups
    person, groups = _role(levels.get(groups, groups) if isinstance(groups, str) else groups)
    label, y = _role(source.y)
    others = {name: CellArray.of(cells.texts_of(values)) for name, values in levels.items()}
    columns = [CellArray(typed_tables.from_pandas(column)) for _, column in frame.items()]
    # pandas infers its other types from the values, so those are no more public than the values.
    types = tuple("category" if dtype.name == "category" else None for dtype in frame.dtypes)
    table = named_table(columns, frame.columns, "x", types)
    return dataclasses.replace(table, label=label, y=y, person=person, groups=groups, others=others)


def _role(role: Any) -> tuple[str | None, Any]:
    """Returns a column's name or else the values. A DataFrame's names may be numbers."""
    return (str(role), None) if isinstance(role, str | numbers.Integral) else (None, role)


def _numeric_array(x: Any) -> np.ndarray:
    """Returns anything array-like as uint8 or float32 records."""
    try:
        x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    except ValueError as error:
        raise InputError("The records of x differ in shape. Make them equal.") from error
    if x.dtype == object and all(isinstance(value, numbers.Real) for value in x.flat):
        x = x.astype(np.float64)
    dtype = stored_dtype(x.dtype, "x")
    limits.check_array_size(x.shape, "x")
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)


def _strings_in(x: Any) -> np.ndarray | None:
    """Returns a list, array, Series or tensor of strings as an object array [rows].

    The shape may also be [rows, 1], and None or NaN is an empty text. Returns None for anything
    that holds no strings.
    """
    if isinstance(x, list | tuple):
        # NumPy's own strings would make every row as long as the longest.
        rows = (row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in x)
        values = np.fromiter(rows, object, len(x))
    else:
        values = np.asarray(x) if hasattr(x, "__array__") else np.zeros(0)
    if values.dtype.kind not in "OSUT" or values.shape[1:] not in ((), (1,)) or not values.ndim:
        return None
    values = values.astype(object).ravel()
    return values if any(isinstance(value, str | bytes) for value in values) else None

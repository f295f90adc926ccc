"""Reads tables whose values have types: Parquet files and pandas DataFrames.

A column of numbers stays one. Any other column becomes text.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import cell_array, cells, limits
from tfdpsc.data.cell_array import TEXT
from tfdpsc.data.tables import raw_table
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError


def read_parquet(path: Path, scratch: Path) -> RawTable:
    """Reads a Parquet file. An index that pandas stored is a column only if it has a name."""
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            count, fields = file.metadata.num_rows, file.schema_arrow
            limits.check_table_size(count, len(fields), str(path))
            index = (fields.pandas_metadata or {}).get("index_columns", [])
            # pandas stores an index that counts as a description of its range.
            ranges = {
                i["name"]: range(i["start"], i["stop"], i["step"])
                for i in index
                if isinstance(i, dict) and i["name"] not in (None, *fields.names)
            }
            stored = sorted(fields.names, key=lambda name: name not in index)
            stored = [name for name in stored if not name.startswith("__index_level_")]

            def blocks() -> Iterator[list[pa.Array]]:
                start, size = 0, max(4096, raw_table.BLOCK_CELLS // max(1, len(stored)))
                for batch in file.iter_batches(size, use_threads=False):
                    rows = slice(start, start := start + len(batch))
                    counted = [pa.array(values[rows], pa.int64()) for values in ranges.values()]
                    yield counted + [_from_arrow(batch[name]) for name in stored]

            names = list(cells.texts_of([*ranges, *stored]))
            return raw_table.from_blocks(blocks(), names, str(path), scratch)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Copy it again.") from error


def from_frame(frame: Any, where: str) -> RawTable:
    """Reads a pandas DataFrame. Its index is not a column."""
    limits.check_table_size(len(frame), len(frame.columns), where)
    columns = [_from_pandas(column) for _, column in frame.items()]
    return raw_table.from_blocks([columns], list(cells.texts_of(frame.columns)), where, None)


def typed_cell(value: Any) -> str:
    """Writes a typed value, in a column that is text, so that it has only one reading."""
    text = cells.text_of(value)
    # As text, 1.234 could mean 1234.
    return text + "e0" if text[-4:-3] == "." and not isinstance(value, str | bytes) else text


def _from_arrow(array: pa.Array) -> pa.Array:
    if pa.types.is_integer(array.type) or array.type in (pa.float32(), pa.float64()):
        return array
    if array.type in (pa.string(), TEXT):
        return cell_array.tidied(array)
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

"""Any kind of records seen as columns, so that one check serves tables and arrays alike."""

import numpy as np
import pyarrow as pa

from tfdpsc.data import memmap, named_arrays
from tfdpsc.data.cell_array import CellArray
from tfdpsc.data.records import Declared, Records

_MOST_CELLS = 5_000_000


def sampled(records: Records, most_rows: int) -> Records:
    """Returns random rows, in random order. The seed is fixed so that a verdict repeats."""
    width = len(records.x) if isinstance(records.x, dict) else records.x[0].size
    count = min(len(records), most_rows, max(_MOST_CELLS // width, 1000))
    return records.take(np.random.default_rng(0).choice(len(records), count, replace=False))


def arrays_of(x: np.ndarray, declared: Declared) -> dict[str, np.ndarray]:
    """Returns the numeric arrays in rows of `Records.x`, by name."""
    arrays = named_arrays.unpacked(x, declared.arrays) if declared.arrays else {"x": x}
    return {name: array for name, array in arrays.items() if array.dtype != object}


def columns_of(records: Records, declared: Declared) -> dict[str, CellArray]:
    """Returns a table's columns, the dropped ones too, or those of arrays of vectors."""
    if isinstance(records.x, dict):
        return {**records.x, **records.dropped}
    columns = dict(records.dropped)
    if records.x.ndim == 2:
        for name, array in arrays_of(records.x, declared).items():
            vectors = list(array.reshape(len(array), -1).T) if array.ndim <= 2 else []
            for index, values in enumerate(vectors):
                key = name if len(vectors) == 1 else f"{name}[:, {index}]"
                columns[key] = CellArray(pa.array(values))
    return columns


def codes_of(column: CellArray) -> np.ndarray:
    """Numbers a column's distinct cells from 0."""
    return column.arrow().dictionary_encode(null_encoding="encode").indices.to_numpy()


def values_of(records: Records, rows: np.ndarray) -> np.ndarray:
    """Returns a matrix whose entries are equal where the inputs of these rows are."""
    if isinstance(records.x, dict):
        return np.column_stack([codes_of(column[rows]) for column in records.x.values()])
    return np.nan_to_num(memmap.gather(records.x, rows).reshape(len(rows), -1))

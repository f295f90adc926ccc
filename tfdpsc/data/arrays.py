"""Numeric arrays as every reader of them hands them over, and how they become a dataset.

A record with several named arrays is stored as one row of bytes, each array in its own type. So
splitting, hashing and saving see a single array, and a 64-bit id stays exact.
"""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import labels, limits, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import NamedArray, Schema, columns_named
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
LABEL_TYPE_FACT = "whether the labels are given as an array of numbers"
_LARGEST_STANDARDISED = 4.0
# A string's room is fixed in advance, so that no record's stored form depends on another record.
_KEY_BYTES, _TEXT_BYTES = 128, 4096


@dataclasses.dataclass(frozen=True, eq=False)
class ArraySplit:
    """One split of numeric records, with their labels as the data gives them.

    Attributes:
        where: How messages name it.
        x: uint8 or float32 records.
        y: Labels, as a vector, a column or one-hot rows.
        class_names: Public names that the data gives its classes.
        groups: The person behind each record.
        names: The file of each record.
        facts: What the reader took as public beyond the shape and the classes.
        left_out: How many more records there are, which have no label.
        label: The name of the label column, for pictures that a table lists.
        table: That table.
        arrays: The named arrays that each row of `x` holds as bytes.
        others: Any other values that the data has for each record, by name.
    """

    where: str
    x: np.ndarray
    y: Any = None
    class_names: tuple[str, ...] | None = None
    groups: Any = None
    names: np.ndarray | None = None
    facts: tuple[str, ...] = ()
    left_out: int = 0
    label: str | None = None
    table: Table | None = None
    arrays: tuple[NamedArray, ...] = ()
    others: dict[str, CellArray] = dataclasses.field(default_factory=dict)

    def label_names(self, classes: Sequence[str] | None) -> Sequence[str] | None:
        """Returns the names that numeric labels are indices into, if they are."""
        if one_hot := labels.one_hot_classes(self.y):
            return self.class_names or classes or one_hot
        return self.class_names or labels.names_for_indices(classes)


def stored_dtype(dtype: np.dtype, where: str) -> str:
    """Returns the type in which records are kept. It never depends on their values."""
    if dtype.kind not in "biuf":
        raise InputError(f"{where} holds {dtype}. Give numbers of one shape, or a table for text.")
    return "uint8" if dtype == np.uint8 else "float32"


def training_dataset(split: ArraySplit, request: ReadRequest) -> Dataset:
    """Reads arrays to train on, and works out what is public about them."""
    shape, classes = split.x.shape[1:] or (1,), request.classes
    if len(shape) == 3 and shape[0] in (1, 3, 4) and min(shape[1:]) >= 8:
        _LOG.warning(
            "The records of %s have shape %s, and are not read as images. If they are images with "
            "their channels first, put those last: np.moveaxis(x, 1, -1).",
            *(split.where, shape),
        )
    y, names = labels.label_vector(split.y, split.where), split.label_names(classes)
    if (one_hot := labels.one_hot_classes(split.y)) and names and len(names) != len(one_hot):
        raise InputError(
            f"{split.where} has one-hot labels of width {len(one_hot)}, but {len(names)} "
            "classes are named. Name one class per position."
        )
    kind, dtype = "image" if len(shape) == 3 and shape[2] <= 4 else "array", split.x.dtype.name
    if split.arrays:
        kind, dtype = "named_arrays", "float32"
        shape = (sum(math.prod(array.shape) for array in split.arrays),)
    declared = Schema(
        kind=kind,
        classes=tuple(classes or names or ()),
        input_shape=shape,
        dtype=dtype,
        label=split.label,
        indexed_labels=y.dtype.kind in "iuf",
        arrays=split.arrays,
        pixel_window=request.pixel_window,
    )
    records = _records(split, declared, names, least_classes=2)
    facts = [f"the {'names, ' * bool(split.arrays)}shape and type of the inputs", *split.facts]
    facts.append("the class names" if declared.classes else LABEL_TYPE_FACT)
    return Dataset(records, None, declared, tuple(facts), split.left_out)


def dataset_like(split: ArraySplit, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads arrays that must be like the training data's."""
    if split.arrays != schema.arrays:
        raise InputError(
            f"The model takes {', '.join(array.name for array in schema.arrays)}, but "
            f"{split.where} is one array. Give a dict in Python, or send them to the server."
        )
    if split.x.dtype.name != schema.dtype and not split.arrays:
        # Only for a prediction from arrays may the type differ, if the scale seems the same.
        block = np.nan_to_num(next(storage.blocks_of(split.x)), posinf=0, neginf=0)
        if request.is_labelled or split.names is not None or is_rescaled(block.reshape(1, -1))[0]:
            raise InputError(
                f"{split.where} holds {split.x.dtype}, but the model was trained on "
                f"{schema.dtype}. Give arrays of one type and scale with the training data. Do not "
                "divide by 255 what was uint8, and do not give picture files for float arrays."
            )
    names = split.label_names(schema.classes)
    records = _records(split, schema, names, least_classes=int(request.is_labelled))
    return Dataset(records, None, schema, left_out=split.left_out, table=split.table)


def is_rescaled(rows: Any, ops: Any = np) -> Any:
    """Marks the rows of a matrix whose bytes were divided by 255, or standardised.

    `ops` is NumPy for a file, which is then refused, and `keras.ops` for the export.
    """
    top = ops.where(ops.min(rows, axis=1) < 0, _LARGEST_STANDARDISED, 1.0)
    return (ops.max(rows, axis=1) <= top) & ops.any(ops.floor(rows) != rows, axis=1)


def _records(
    split: ArraySplit, schema: Schema, names: Sequence[str] | None, least_classes: int
) -> Records:
    """Returns records of the schema's shape. With `least_classes` of 0, labels are optional."""
    shape, where, texts = split.x.shape[1:], split.where, None
    wanted = shape if split.arrays else schema.input_shape
    is_flat = min(len(_sides(shape)), len(_sides(wanted))) <= 1
    if _sides(shape) != _sides(wanted) and not (is_flat and math.prod(shape) == math.prod(wanted)):
        raise InputError(
            f"The records of {where} have shape {shape}, but the training records have "
            f"shape {wanted}. Give records of that shape, stacked along the first axis."
        )
    if least_classes or split.y is not None:
        y = labels.label_vector(split.y, where)
        if y.dtype.kind == "f" and (fractions := y[np.nan_to_num(y) % 1 != 0]).size:
            raise InputError(f"{where} has the label {fractions[0]}. Give whole numbers or names.")
        texts = labels.label_texts(y, names, where)
    groups = None if split.groups is None else labels.people_of(split.groups, where)
    x = split.x.reshape(len(split.x), *wanted)
    records = Records(x, texts, groups, split.names, split.others)
    if least_classes and texts is not None:
        labels.check_labels(texts, schema.classes, where, least_classes)
    return records


def _sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]


def positional_names(count: int) -> list[str]:
    """Names the members of a list, where the model has no names of its own for them."""
    return [f"input_{n + 1}" for n in range(count)]


def by_name(x: Any, known: tuple[NamedArray, ...]) -> dict[str, np.ndarray]:
    """Returns equally long arrays: any `known` ones of a dict or a list, or else all of a dict."""
    names = [array.name for array in known] or list(x)
    if isinstance(x, list | tuple) and len(x) == len(known):
        x = dict(zip(names, x, strict=True))
    if not hasattr(x, "keys") or not all(name in x for name in names):
        raise InputError(f"The model takes {', '.join(names)}. Give them all, as a dict or a list.")
    arrays = {str(name): as_array(x[name], f"x[{name!r}]") for name in names}
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values):,}" for name, values in arrays.items())
        raise InputError(f"The inputs differ in length: {lengths}. Give one row for each record.")
    return arrays


def described(x: Mapping[str, np.ndarray], keys: Collection[str] = ()) -> tuple[NamedArray, ...]:
    """Returns the names, shapes and types, none of which depends on the values.

    `keys` names the strings that are only looked up, which need less room than texts.
    """
    arrays = []
    for column, values in zip(columns_named(list(x)), x.values(), strict=True):
        dtype, room = _type_of(values), _KEY_BYTES if column.name in keys else _TEXT_BYTES
        room = room if dtype == "string" else 0
        arrays.append(NamedArray(column.name, column.tensor_name, values.shape[1:], dtype, room))
    return tuple(arrays)


def packed(x: Mapping[str, np.ndarray], arrays: Sequence[NamedArray], scratch: Path) -> np.ndarray:
    """Returns uint8 [rows, bytes], which is memory-mapped if it is large."""
    layout, rows = np.dtype([array.field for array in arrays]), len(x[arrays[0].name])
    step = storage.rows_per_block((), layout.itemsize)

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, rows, step):
            block = np.empty(min(step, rows - start), layout)
            for array in arrays:
                block[array.tensor_name] = _stored(x[array.name][start : start + step], array)
                storage.release(x[array.name])
            yield block.view(np.uint8).reshape(len(block), -1)

    return storage.collect(blocks(), (rows, layout.itemsize), "uint8", scratch)


def as_array(values: Any, where: str) -> np.ndarray:
    """Returns anything array-like as records of numbers or of strings."""
    problem = f"{where} is not an array of one shape, of numbers or strings. Pad or resize it."
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "SU" and isinstance(values, list | tuple):
            array = np.array(values, object)  # NumPy would spell a missing value out as "nan".
        if array.dtype == object and not any(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(f"{problem} Nest no dict or list of inputs inside another.") from error
    if array.dtype.kind not in "biufOSUT":
        raise InputError(problem)
    limits.check_array_size(array.shape, where)
    return array


def _type_of(values: np.ndarray) -> str:
    kinds = {"i": "int64", "u": "int64", "b": "float32", "f": "float32"}
    return "uint8" if values.dtype == np.uint8 else kinds.get(values.dtype.kind, "string")


def _stored(values: np.ndarray, array: NamedArray) -> np.ndarray:
    """Brings some rows to the array's shape and type, where that keeps their meaning."""
    shape, dtype = values.shape[1:], _type_of(values)
    if _sides(shape) == _sides(array.shape) and (dtype == "string") == (array.dtype == "string"):
        values = values.reshape(len(values), *array.shape)
        if dtype == "string":
            return np.reshape([_encoded(value, array) for value in values.flat], values.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            stored = values.astype(array.dtype, copy=False)
        if array.dtype == "float32" or np.array_equal(stored, values):
            return stored
    raise InputError(
        f"The model takes {array}, but got {dtype} of shape {shape}, which does not fit. Stack the "
        "records on the first axis. Give integers for int64 and raw values from 0 to 255 for uint8."
    )


def _encoded(value: Any, array: NamedArray) -> bytes:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return b""
    encoded = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    if len(encoded) > array.most_bytes:
        raise InputError(
            f"The input {array.name} has a string of {len(encoded):,} bytes, and its limit beside "
            f"other arrays is {array.most_bytes:,}. Shorten it, or give ids or a DataFrame."
        )
    return encoded

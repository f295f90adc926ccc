"""Numeric arrays as every reader of them hands them over, and how they become a dataset."""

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
from tfdpsc.data.schema import NamedArray, Schema, columns_named, packed_layout
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)

LABEL_TYPE_FACT = "whether the labels are given as an array of numbers"
_LARGEST_STANDARDISED = 4.0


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


# What a reader returns, by split: "train" and "test", or "all" for data that has no splits.
Splits = Mapping[str, ArraySplit | Table]


def stored_dtype(dtype: np.dtype, where: str) -> str:
    """Returns the type in which records are kept. It never depends on their values."""
    if dtype.kind not in "biuf":
        raise InputError(
            f"{where} holds values of type {dtype}, not numbers of one shape. Give a numeric "
            "array, or a table for text."
        )
    return "uint8" if dtype == np.uint8 else "float32"


def training_dataset(split: ArraySplit, request: ReadRequest) -> Dataset:
    """Reads arrays to train on, and works out what is public about them."""
    shape = split.x.shape[1:] or (1,)
    if len(shape) == 3 and shape[0] in (1, 3, 4) and min(shape[1:]) >= 8:
        _LOG.warning(
            "The records of %s have shape %s, and are not read as images. If they are images with "
            "their channels first, put those last: np.moveaxis(x, 1, -1).",
            *(split.where, shape),
        )
    y, classes = _labels_of(split), request.schema_file.classes
    names = split.label_names(classes)
    if (one_hot := labels.one_hot_classes(split.y)) and names and len(names) != len(one_hot):
        raise InputError(
            f"{split.where} has one-hot labels of width {len(one_hot)}, but {len(names)} "
            "classes are named. Name one class per position."
        )
    declared = Schema(
        kind="image" if len(shape) == 3 and shape[2] <= 4 else "array",
        classes=tuple(classes or names or ()),
        input_shape=shape,
        dtype=split.x.dtype.name,
        label=split.label,
        indexed_labels=y.dtype.kind in "iuf",
    )
    if split.arrays:
        size = sum(math.prod(array.shape) for array in split.arrays)
        declared = dataclasses.replace(
            declared, kind="named_arrays", input_shape=(size,), dtype="float32", arrays=split.arrays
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
            f"{split.where} is one array. Give them as a dict in Python, or send them to the "
            "server."
        )
    if split.x.dtype.name != schema.dtype and not split.arrays:
        _check_scale(split, schema, request.is_labelled)
    names = split.label_names(schema.classes)
    records = _records(split, schema, names, least_classes=int(request.is_labelled))
    return Dataset(records, None, schema, left_out=split.left_out, table=split.table)


def _check_scale(split: ArraySplit, schema: Schema, is_labelled: bool) -> None:
    """Refuses values whose type is not the training data's, if their scale may differ too."""
    if is_labelled:
        raise InputError(
            f"{split.where} holds {split.x.dtype} but the training data holds {schema.dtype}, "
            "and only uint8 is divided by 255. Save both with one type."
        )
    if split.names is not None:
        raise InputError(
            f"The model was trained on float arrays, whose scale pictures like those in "
            f"{split.where} do not have. Give an .npz file, scaled like the training data."
        )
    block = np.nan_to_num(next(storage.blocks_of(split.x)), posinf=0, neginf=0)
    if is_rescaled(block.reshape(1, -1))[0]:
        raise InputError(
            f"The model takes raw values from 0 to 255, but {split.where} holds fractions from "
            f"{np.floor(block.min()):g} to {np.ceil(block.max()):g}. Do not divide by 255 or "
            "otherwise scale them."
        )


def is_rescaled(rows: Any, ops: Any = np) -> Any:
    """Marks the rows of a matrix whose bytes were divided by 255, or standardised.

    `ops` is NumPy for a file, which is then refused, and `keras.ops` for the export.
    """
    top = ops.where(ops.min(rows, axis=1) < 0, _LARGEST_STANDARDISED, 1.0)
    return (ops.max(rows, axis=1) <= top) & ops.any(ops.floor(rows) != rows, axis=1)


def _labels_of(split: ArraySplit) -> np.ndarray:
    if split.y is None:
        raise InputError(f"{split.where} has no labels. Add one for each record.")
    y = labels.label_vector(split.y, split.where)
    if len(y) != len(split.x):
        raise InputError(
            f"{split.where} has {len(split.x):,} records but {len(y):,} labels. Give one label "
            "for each record."
        )
    if y.dtype.kind == "f" and (fractional := np.nan_to_num(y) % 1 != 0).any():
        raise InputError(
            f"Record {fractional.argmax()} of {split.where} has label {y[fractional.argmax()]}. "
            "Labels must be classes: whole numbers or names."
        )
    return y


def _records(
    split: ArraySplit, schema: Schema, names: Sequence[str] | None, least_classes: int
) -> Records:
    """Returns records of the schema's shape. With `least_classes` of 0, labels are optional."""
    y = _labels_of(split) if least_classes or split.y is not None else None
    shape = split.x.shape[1:]
    wanted = shape if split.arrays else schema.input_shape
    axes, wanted_axes = ([n for n in s if n != 1] for s in (shape, wanted))
    is_flattened = math.prod(shape) == math.prod(wanted) and min(len(axes), len(wanted_axes)) <= 1
    if axes != wanted_axes and not is_flattened:
        raise InputError(
            f"The records of {split.where} have shape {shape}, but the training records have "
            f"shape {wanted}. Give records of that shape, stacked along the first axis."
        )
    texts = None if y is None else labels.label_texts(y, names, split.where)
    groups = None if split.groups is None else labels.people_of(split.groups, split.where)
    if least_classes and texts is not None:
        labels.check_labels(texts, schema.classes, split.where, least_classes)
    return Records(split.x.reshape(len(split.x), *wanted), texts, groups, split.names, split.others)


# A string's room is fixed in advance, so that no record's stored form depends on another record.
_KEY_BYTES, _TEXT_BYTES = 128, 4096


def positional_names(count: int) -> list[str]:
    """Names the members of a list, where the model has no names of its own for them."""
    return [f"input_{n + 1}" for n in range(count)]


def as_arrays(x: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns equally long arrays, of numbers or else of objects."""
    arrays = {str(name): _as_array(values, f"x[{name!r}]") for name, values in x.items()}
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values):,}" for name, values in arrays.items())
        raise InputError(f"The inputs differ in length: {lengths}. Give one row for each record.")
    return arrays


def by_name(x: Any, known: tuple[NamedArray, ...]) -> dict[str, np.ndarray]:
    """Picks a model's arrays from a dict, or from a list in their order."""
    names = [array.name for array in known]
    if isinstance(x, list | tuple) and len(x) == len(known):
        x = dict(zip(names, x, strict=True))
    if not hasattr(x, "keys") or not all(name in x for name in names):
        has = f"has {', '.join(map(str, x))}" if hasattr(x, "keys") else "is neither"
        raise InputError(
            f"The model takes {', '.join(names)}, as a dict or as a list in that order, but x "
            f"{has}. Give them all."
        )
    return as_arrays({name: x[name] for name in names})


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
    layout, rows = packed_layout(arrays), len(x[arrays[0].name])
    step = storage.rows_per_block((), layout.itemsize)

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, rows, step):
            block = np.empty(min(step, rows - start), layout)
            for array in arrays:
                block[array.tensor_name] = _stored(x[array.name][start : start + step], array)
                storage.release(x[array.name])
            yield block.view(np.uint8).reshape(len(block), -1)

    return storage.collect(blocks(), (rows, layout.itemsize), "uint8", scratch)


def _as_array(values: Any, where: str) -> np.ndarray:
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "SU" and isinstance(values, list | tuple):
            array = np.array(values, object)  # NumPy would spell a missing value out as "nan".
        if array.dtype == object and not any(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{where} is not an array of one shape. Pad or resize its records, and nest no dict "
            "or list of inputs inside another."
        ) from error
    if array.dtype.kind not in "biufOSUT":
        raise InputError(f"{where} holds values of type {array.dtype}. Give numbers or strings.")
    limits.check_array_size(array.shape, where)
    return array


def _type_of(values: np.ndarray) -> str:
    if values.dtype == np.uint8:
        return "uint8"
    kind = values.dtype.kind
    return "int64" if kind in "iu" else "float32" if kind in "bf" else "string"


def _stored(values: np.ndarray, array: NamedArray) -> np.ndarray:
    """Brings some rows to the array's shape and type, where that keeps their meaning."""
    sides, wanted = ([n for n in shape if n != 1] for shape in (values.shape[1:], array.shape))
    if sides != wanted or (_type_of(values) == "string") != (array.dtype == "string"):
        raise InputError(
            f"The model takes {array}, but got {_type_of(values)} of shape {values.shape[1:]}. "
            "Give it as it was in training, stacked along the first axis."
        )
    values = values.reshape(len(values), *array.shape)
    if array.dtype == "string":
        return np.reshape([_encoded(value, array) for value in values.flat], values.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(array.dtype, copy=False)
    if array.dtype != "float32" and (is_changed := stored != values).any():
        cure = "Give raw values from 0 to 255" if array.dtype == "uint8" else "Give integers"
        raise InputError(
            f"The model takes {array}, but got the value {values[is_changed][0]}. {cure}, as in "
            "training."
        )
    return stored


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

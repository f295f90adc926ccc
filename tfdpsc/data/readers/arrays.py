"""Turns numeric arrays, from any reader, into checked records."""

import dataclasses
import logging
import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import labels, limits, named_arrays, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.named_arrays import NamedArray
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)

LABEL_TYPE_FACT = "whether the labels are given as an array of numbers"


@dataclasses.dataclass(frozen=True, eq=False)
class ArraySplit:
    """One split as a reader found it.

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


def stored_dtype(dtype: np.dtype, where: str) -> str:
    """Returns the type in which records are kept. It never depends on their values."""
    if dtype.kind not in "biuf":
        raise InputError(
            f"{where} holds values of type {dtype}, not numbers of one shape. Give a numeric "
            "array, or a table for text."
        )
    return "uint8" if dtype == np.uint8 else "float32"


def numeric_array(x: Any, where: str) -> np.ndarray:
    """Returns anything array-like as uint8 or float32 records."""
    try:
        x = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    except ValueError as error:
        raise InputError(f"The records of {where} differ in shape. Make them equal.") from error
    if x.dtype == object and all(isinstance(value, numbers.Real) for value in x.flat):
        x = x.astype(np.float64)
    dtype = stored_dtype(x.dtype, where)
    limits.check_array_size(x.shape, where)
    with np.errstate(over="ignore"):
        return x.astype(dtype, copy=False)


def named_split(
    x: Any, y: Any, groups: Any, known: tuple[NamedArray, ...] = (), keys: Collection[str] = ()
) -> ArraySplit:
    """Packs arrays, as the `known` ones if those are given. For `keys`, see `described`."""
    x = by_name(x, known) if known else named_arrays.as_arrays(x)
    known = known or named_arrays.described(x, keys)
    return ArraySplit("x", named_arrays.packed(x, known), y, groups=groups, arrays=known)


def by_name(x: Any, known: tuple[NamedArray, ...]) -> dict[str, np.ndarray]:
    """Picks a model's arrays from a dict, or from a list in their order."""
    names = [array.name for array in known]
    if isinstance(x, list | tuple) and len(x) == len(known):
        x = dict(zip(names, x, strict=True))
    if not hasattr(x, "keys") or not all(name in x for name in names):
        found = f"has {', '.join(map(str, x))}" if hasattr(x, "keys") else "is neither"
        raise InputError(
            f"The model takes {', '.join(names)}, as a dict or as a list in that order, but x "
            f"{found}. Give them all."
        )
    return named_arrays.as_arrays({name: x[name] for name in names})


def with_channels(x: np.ndarray) -> np.ndarray:
    """Gives grey images their channel axis: records of two axes that are uint8 or square."""
    is_grey = x.ndim == 3 and min(x.shape[1:]) >= 8
    return x[..., None] if is_grey and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]) else x


def array_dataset(
    train: ArraySplit, test: ArraySplit | None, classes: Sequence[str] | None
) -> Dataset:
    """Checks the splits against each other and works out what is public."""
    shape = train.x.shape[1:] or (1,)
    if len(shape) == 3 and shape[0] in (1, 3, 4) and min(shape[1:]) >= 8:
        _LOG.warning(
            "The records of %s have shape %s, and are not read as images. If they are images with "
            "their channels first, put those last: np.moveaxis(x, 1, -1).",
            *(train.where, shape),
        )
    y = _labels_of(train)
    names = train.class_names or labels.names_for_indices(classes)
    if one_hot := labels.one_hot_classes(train.y):
        names = train.class_names or classes or one_hot
        if len(names) != len(one_hot):
            raise InputError(
                f"{train.where} has one-hot labels of width {len(one_hot)}, but {len(names)} "
                "classes are named. Name one class per position."
            )
    known = classes or names
    declared = Declared(
        kind="image" if len(shape) == 3 and shape[2] <= 4 else "array",
        classes=None if known is None else tuple(known),
        input_shape=shape,
        dtype=train.x.dtype.name,
        label=train.label,
        indexed_labels=y.dtype.kind in "iuf",
    )
    if train.arrays:
        size = sum(math.prod(array.shape) for array in train.arrays)
        declared = dataclasses.replace(
            declared, kind="named_arrays", input_shape=(size,), dtype="float32", arrays=train.arrays
        )
    train_records = _records(train, shape, names)
    assert train_records.labels is not None
    labels.check_labels(train_records.labels, declared.classes, train.where)
    test_records = None if test is None else more_records(test, declared, names)
    facts = [f"the {'names, ' * bool(train.arrays)}shape and type of the inputs", *train.facts]
    facts.append(LABEL_TYPE_FACT if known is None else "the class names")
    return Dataset(train_records, test_records, declared, tuple(facts), train.left_out)


def more_records(
    split: ArraySplit, declared: Declared, names: Sequence[str] | None = None
) -> Records:
    """Checks labelled records against the training data's. Numeric labels index `names`."""
    _require_same_arrays(split, declared.arrays)
    _labels_of(split)
    if split.x.dtype.name != declared.dtype:
        raise InputError(
            f"{split.where} holds {split.x.dtype} but the training data holds {declared.dtype}, "
            "and only uint8 is divided by 255. Save both with one type."
        )
    own = (
        declared.classes
        if labels.one_hot_classes(split.y)
        else labels.names_for_indices(declared.classes)
    )
    records = _records(split, declared.input_shape, split.class_names or names or own)
    assert records.labels is not None
    labels.check_labels(records.labels, declared.classes, split.where, least=1)
    return records


def array_records(split: ArraySplit, schema: Schema) -> Records:
    """Checks one split against a trained model's schema."""
    if schema.kind == "table":
        raise InputError(f"The model takes a table, but {split.where} is an array. Give a table.")
    _require_same_arrays(split, schema.arrays)
    if schema.dtype == "uint8" and split.x.dtype != np.uint8 and _looks_rescaled(split.x):
        raise InputError(
            f"The model takes raw values from 0 to 255, but {split.where} holds fractions from 0 "
            "to 1. Do not divide by 255."
        )
    names = split.class_names or labels.names_for_indices(schema.classes)
    if split.y is not None:
        _labels_of(split)
        if labels.one_hot_classes(split.y):
            names = names or schema.classes
    return _records(split, split.x.shape[1:] if split.arrays else schema.input_shape, names)


def _require_same_arrays(split: ArraySplit, arrays: tuple[NamedArray, ...]) -> None:
    if split.arrays != arrays:
        raise InputError(
            f"The model takes {', '.join(array.name for array in arrays)}, but {split.where} is "
            "one array. Give them as a dict in Python, or send them to the server."
        )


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


def _records(split: ArraySplit, shape: tuple[int, ...], names: Sequence[str] | None) -> Records:
    found = split.x.shape[1:]
    axes, wanted_axes = ([n for n in s if n != 1] for s in (found, shape))
    is_flattened = math.prod(found) == math.prod(shape) and min(len(axes), len(wanted_axes)) <= 1
    if axes != wanted_axes and not is_flattened:
        raise InputError(
            f"The records of {split.where} have shape {found}, but the training records have "
            f"shape {shape}. Give records of that shape, stacked along the first axis."
        )
    y = None if split.y is None else labels.label_vector(split.y, split.where)
    return Records(
        x=split.x.reshape(len(split.x), *shape),
        labels=None if y is None else labels.label_texts(y, names, split.where),
        groups=None if split.groups is None else labels.people_of(split.groups, split.where),
        names=split.names,
        dropped=split.others,
    )


def _looks_rescaled(x: np.ndarray) -> bool:
    block = np.nan_to_num(next(storage.blocks_of(x)), posinf=0, neginf=0)
    return bool(block.min() >= 0 and block.max() <= 1 and (block % 1 != 0).any())

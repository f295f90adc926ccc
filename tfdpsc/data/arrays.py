"""Numeric arrays as every reader of them hands them over, and how they become a dataset."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import labels, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.named_arrays import NamedArray
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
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

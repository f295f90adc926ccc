"""The schema: what a model takes and predicts. It is shipped, so it is public or paid for."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tfdpsc.data import cells, named_arrays, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.columns import Column, with_tuples
from tfdpsc.data.named_arrays import NamedArray
from tfdpsc.data.spelling import UNREADABLE, Spelling
from tfdpsc.errors import InputError, require_choice

if TYPE_CHECKING:
    from tfdpsc.data.records import Records

KINDS = ("array", "image", "table", "named_arrays")
# Version 2 added `spelling` and `Column.means`. Version 3 added columns of text, and version 4
# `arrays`. A schema is written as the first version that has all it needs.
FORMAT_VERSION = 4

ModelInputs = np.ndarray | dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The inputs and the classes of a model.

    Attributes:
        kind: "array", "image" (height, width, channels), "table" or "named_arrays".
        classes: Class names, in the order of the model's outputs.
        input_shape: The shape of one record; () for a table; for named arrays, (all their values,).
        dtype: "uint8" for raw values from 0 to 255, else "float32".
        columns: A table's input columns.
        label: The name of the label column or feature, where the data has names.
        file_columns: All columns of the training file in order, to read files with no header.
        spelling: How the training file wrote its cells. None for data that is no table.
        arrays: The inputs of a model that takes several arrays.
    """

    kind: str
    classes: tuple[str, ...]
    input_shape: tuple[int, ...] = ()
    dtype: str = "float32"
    columns: tuple[Column, ...] = ()
    label: str | None = None
    file_columns: tuple[str, ...] = ()
    spelling: Spelling | None = None
    arrays: tuple[NamedArray, ...] = ()

    def __post_init__(self) -> None:
        require_choice("The kind of data", self.kind, KINDS)
        require_choice("The input type", self.dtype, ("uint8", "float32"))
        check_classes(self.classes)
        if (self.kind == "table") != bool(self.columns):
            raise InputError("A table needs input columns, and other kinds of data have none.")
        if not all(column.is_complete for column in self.columns):
            raise InputError("Every column of a schema needs a type, and knots or categories.")

    @property
    def has_text(self) -> bool:
        """Whether any column is free text."""
        return any(column.type == "text" for column in self.columns)

    def to_json(self) -> dict[str, Any]:
        """Returns a JSON object that carries its format version."""
        return fields_to_json(self)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        """Reads what `to_json` returned."""
        return cls(**fields_from_json(content))

    def label_indices(self, labels: Sequence[str] | np.ndarray) -> np.ndarray:
        """Returns int64 class indices, −1 for a label outside the classes."""
        return class_indices(self.classes, labels)

    def model_inputs(self, records: "Records", to_decide: bool = False) -> ModelInputs:
        """Returns raw inputs: one float32 array, or an array per column by tensor name.

        uint8 values are not divided by 255. String columns are object arrays of `str`. A cell that
        is no number is missing for training; `to_decide`, it is marked so that its row is rejected.
        """
        x = records.x
        if isinstance(x, dict):
            return {c.tensor_name: self._served(c, x[c.name], to_decide) for c in self.columns}
        values: ModelInputs
        if self.arrays:
            values = named_arrays.unpacked(x, self.arrays)
        else:
            values = np.array(x, dtype=np.float32).reshape(len(x), *self.input_shape)
        storage.release(x)
        return values

    def _served(self, column: Column, found: CellArray, to_decide: bool) -> np.ndarray:
        if column.type != "number":
            return np.asarray(found)
        numbers = found.numbers() if self.spelling is None else self.spelling.numbers(found)
        if to_decide and self.spelling is not None:
            numbers[np.isnan(numbers) & ~found.is_missing()] = UNREADABLE
        with np.errstate(over="ignore"):
            return numbers.astype(np.float32)

    def synthetic_inputs(self, rows: int, seed: int = 0) -> ModelInputs:
        """Returns random inputs in the form of `model_inputs`, made from the schema alone."""
        generator = np.random.default_rng(seed)
        if self.kind == "table":
            return {c.tensor_name: _synthetic_column(c, rows, generator) for c in self.columns}
        if self.arrays:
            return {a.tensor_name: a.synthetic(rows, generator) for a in self.arrays}
        shape = (rows, *self.input_shape)
        if self.dtype == "uint8":
            return generator.integers(0, 256, shape).astype(np.float32)
        return generator.random(shape, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class ExactSchema(Schema):
    """A schema that was read from private records without noise, to warn or to refuse.

    It has no stored form. So neither it nor a model that encodes by it can be saved or exported.
    """

    def to_json(self) -> NoReturn:
        raise TypeError("An exact schema is as private as the records, and must never be stored.")


def check_classes(classes: Sequence[str]) -> None:
    """Refuses fewer than two classes, an empty name and a repeated one."""
    if len(classes) < 2 or len(set(classes)) < len(classes) or not all(classes):
        raise InputError(
            f"The classes must be two or more different names, but are {list(classes)}. "
            "List them all, as in --classes=no,yes."
        )


def class_indices(classes: Sequence[str], labels: Sequence[str] | np.ndarray) -> np.ndarray:
    """Matches labels to classes: by exact spelling, or else whatever their case and spaces."""
    exact = {name: index for index, name in enumerate(classes)}
    loose = {cells.label_key(name): exact[name] for name in reversed(classes)}
    loose.pop("", None)

    def index_of(label: str) -> int:
        return exact.get(label, loose.get(cells.label_key(label), -1))

    return cells.each(index_of, map(str, labels), np.int64)


def fields_to_json(description: Any) -> dict[str, Any]:
    """Writes a `Schema` or a `Declared` as a JSON object."""
    fields = dataclasses.asdict(description)
    if spelling := fields.pop("spelling"):
        fields["spelling"] = {**spelling, "as_written": list(spelling["as_written"])}
    if arrays := fields.pop("arrays"):
        fields["arrays"] = [{**array, "shape": list(array["shape"])} for array in arrays]
    is_centred = any(column.means for column in description.columns)
    has_text = any(column.type == "text" for column in description.columns)
    return {
        "format_version": 4 if arrays else 3 if has_text else 2 if spelling or is_centred else 1,
        **{name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()},
        "columns": [column.to_json() for column in description.columns],
    }


def fields_from_json(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the constructor's arguments from what `fields_to_json` returned."""
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError("This schema was written by a newer tfdpsc. Upgrade tfdpsc.")
    columns = tuple(Column.from_json(column) for column in content.get("columns", ()))
    spelling = Spelling(**with_tuples(content["spelling"])) if content.get("spelling") else None
    arrays = tuple(NamedArray(**with_tuples(array)) for array in content.get("arrays", ()))
    return {**with_tuples(content), "columns": columns, "spelling": spelling, "arrays": arrays}


def _synthetic_column(column: Column, rows: int, generator: np.random.Generator) -> np.ndarray:
    if column.type == "text":
        return cells.synthetic_texts(rows, generator)
    if column.knots is None:
        return generator.choice(np.array([*(column.categories or ()), "other"], object), rows)
    values = np.interp(generator.random(rows), np.linspace(0, 1, len(column.knots)), column.knots)
    if column.type == "number":
        return values.astype(np.float32)
    return np.array([cells.date_of(day) for day in values], dtype=object)

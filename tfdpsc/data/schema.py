"""The schema: what a model takes and predicts. It is shipped, so it is public or paid for."""

import dataclasses
import json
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
# A schema is written as the lowest version that has all it needs, since cache keys hash that.
FORMAT_VERSION = 5

ModelInputs = np.ndarray | dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The inputs and the classes of a model.

    Reading the data gives a declared schema, which holds what is public before any budget is spent.
    It may lack its classes and parts of its columns, until discovery has `completed` it.

    Attributes:
        kind: "array", "image" (height, width, channels), "table" or "named_arrays".
        classes: Class names, in the order of the model's outputs.
        input_shape: The shape of one record; () for a table; for named arrays, (all their values,).
        dtype: "uint8" for raw values from 0 to 255, else "float32".
        columns: A table's input columns.
        label: The name of the label column or feature, where the data has names.
        file_columns: All columns of the training file in order, to read files with no header.
        indexed_labels: In a declared schema, whether labels are integers that mean 0 … K−1. None
            in a completed one.
        spelling: How the training file wrote its cells. None for data that is no table.
        arrays: The inputs of a model that takes several arrays.
        pixel_window: The values of 16-bit pictures that become black and white, if they were given.
        rejects_empty_rows: Whether a table's row in which every input is empty is rejected.
    """

    kind: str
    classes: tuple[str, ...]
    input_shape: tuple[int, ...] = ()
    dtype: str = "float32"
    columns: tuple[Column, ...] = ()
    label: str | None = None
    file_columns: tuple[str, ...] = ()
    indexed_labels: bool | None = dataclasses.field(default=None, kw_only=True)
    spelling: Spelling | None = None
    arrays: tuple[NamedArray, ...] = ()
    pixel_window: tuple[int, ...] | None = None
    rejects_empty_rows: bool = False

    def __post_init__(self) -> None:
        require_choice("The kind of data", self.kind, KINDS)
        require_choice("The input type", self.dtype, ("uint8", "float32"))
        if self.classes or self.indexed_labels is None:
            check_classes(self.classes)
        if (self.kind == "table") != bool(self.columns):
            raise InputError("A table needs input columns, and other kinds of data have none.")
        if self.indexed_labels is None and self.needs_discovery:
            raise InputError("Every column of a schema needs a type, and knots or categories.")

    @property
    def has_text(self) -> bool:
        """Whether any column is free text."""
        return any(column.type == "text" for column in self.columns)

    @property
    def needs_discovery(self) -> bool:
        """Whether it lacks anything, which must then be paid for."""
        return not (self.classes and all(column.is_complete for column in self.columns))

    def completed(self, **discovered: Any) -> "Schema":
        """Returns a model's schema, from a declared one and the fields that it lacked."""
        return dataclasses.replace(
            self, indexed_labels=None, rejects_empty_rows=self.kind == "table", **discovered
        )

    def to_json(self) -> dict[str, Any]:
        """Returns a JSON object that carries its format version."""
        content = json.loads(json.dumps(dataclasses.asdict(self)))
        for name in ("indexed_labels", "spelling", "arrays", "pixel_window", "rejects_empty_rows"):
            if getattr(self, name) == getattr(Schema, name):  # At its default.
                del content[name]
        is_newly_spelled = self.spelling and self.spelling.version > 1
        if self.spelling and not is_newly_spelled:
            del content["spelling"]["version"]
        needs = {
            2: self.spelling or any(column.means for column in self.columns),
            3: self.has_text,
            4: self.arrays,
            5: is_newly_spelled or self.pixel_window or self.rejects_empty_rows,
        }
        return {
            "format_version": max((version for version in needs if needs[version]), default=1),
            **content,
            "classes": content["classes"] or None,
            "columns": [column.to_json() for column in self.columns],
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        """Reads what `to_json` returned."""
        if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError("This schema was written by a newer tfdpsc. Upgrade tfdpsc.")
        fields = with_tuples(content)
        fields["classes"] = fields["classes"] or ()
        fields["columns"] = tuple(map(Column.from_json, fields.get("columns", ())))
        fields["arrays"] = tuple(NamedArray(**with_tuples(a)) for a in fields.get("arrays", ()))
        if fields.get("spelling"):
            fields["spelling"] = Spelling(**with_tuples(fields["spelling"]))
        return cls(**fields)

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
        inputs: ModelInputs
        if self.arrays:
            inputs = named_arrays.unpacked(x, self.arrays)
        else:
            inputs = np.array(x, dtype=np.float32).reshape(len(x), *self.input_shape)
        storage.release(x)
        return inputs

    def _served(self, column: Column, values: CellArray, to_decide: bool) -> np.ndarray:
        if column.type != "number":
            return np.asarray(values)
        numbers = values.numbers() if self.spelling is None else self.spelling.numbers(values)
        if to_decide and self.spelling is not None:
            numbers[np.isnan(numbers) & ~values.is_missing()] = UNREADABLE
        with np.errstate(over="ignore"):
            return numbers.astype(np.float32)

    def synthetic_inputs(self, rows: int, seed: int = 0) -> ModelInputs:
        """Returns random inputs in the form of `model_inputs`, made from the schema alone."""
        generator = np.random.default_rng(seed)
        if parts := self.columns or self.arrays:
            return {part.tensor_name: part.synthetic(rows, generator) for part in parts}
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

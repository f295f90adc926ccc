"""The schema: what a model takes and predicts. It is shipped, so it is public or paid for."""

import dataclasses
import itertools
import json
import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tfdpsc.data import cells, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.spelling import UNREADABLE, Spelling
from tfdpsc.errors import InputError, require_count

if TYPE_CHECKING:
    from tfdpsc.data.records import Records

# A schema is written as the lowest version that has all it needs, since cache keys hash that.
FORMAT_VERSION = 5
# The kinds of cell that training may lack: an empty one, and a value outside the known ones.
MISSING, OTHER = "missing", "other"
# Knots stay below this, so that their differences are finite in float32.
_LARGEST_KNOT = 1e37
_RESERVED = ("self", "shared_object_id", "table_encoder")  # By Python, Keras and our own layer.
_WORDS = (
    *("the", "a", "to", "and", "my", "your", "is", "not", "can", "please", "thanks", "when", "why"),
    *("help", "call", "send", "card", "money", "order", "today", "late", "free", "wrong", "good"),
    *("Hello", "OK", "12", "2024", "£5", "café", "Straße", "привет", "你好", "?"),
)

ModelInputs = np.ndarray | dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a table. Until discovery, the parts that are not public are None.

    Attributes:
        name: The name in the file.
        tensor_name: The name of the served tensor; `name` wherever that is legal.
        type: "number" (served as float32), "category", "date" or "text" (served as strings).
        knots: Rising ends of the linear pieces of a number, or of a date in days since 1970.
        categories: The known values of a category.
        buckets: How many hashed slots the other values of a category share.
        means: Noisy means, which centre the features: one for each piece or known value, and
            last the share that is missing. Only discovery gives them.
        unfilled: Those of `MISSING` and `OTHER` that no training row is known to have, so that
            their weights would be noise. Such a cell stands at the column's means and moves
            nothing. Where there are no means, it rejects its row.
    """

    name: str
    tensor_name: str
    type: str | None = None
    knots: tuple[float, ...] | None = None
    categories: tuple[str, ...] | None = None
    buckets: int = 1
    means: tuple[float, ...] | None = None
    unfilled: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_count(f"The buckets of column {self.name!r}", self.buckets, 1000)
        if self.knots is not None and not (
            len(self.knots) >= 2
            and all(abs(knot) <= _LARGEST_KNOT for knot in self.knots)
            and all(np.float32(a) < np.float32(b) for a, b in itertools.pairwise(self.knots))
        ):
            raise InputError(
                f"The range or knots of column {self.name!r} must be two or more rising values, "
                f"below {_LARGEST_KNOT:g}, that differ in their first 7 digits. Write [0, 100], or "
                'for dates ["2020-01-01", "2024-12-31"].'
            )

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to discover."""
        return self.type == "text" or self.knots is not None or self.categories is not None

    @property
    def dtype(self) -> str:
        """The served tensor's type: "float32" or "string"."""
        return "float32" if self.type == "number" else "string"

    def ignores(self, kind: str) -> bool:
        """Whether a cell of this kind, `MISSING` or `OTHER`, moves nothing."""
        return kind in self.unfilled and self.means is not None

    def rejects(self, kind: str) -> bool:
        """Whether a cell of this kind rejects its row."""
        return kind in self.unfilled and self.means is None

    def synthetic(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        """Returns random values as they are served. A text has 1 to 12 words."""
        if self.type == "text":
            lengths = generator.integers(1, 13, rows)
            return np.array([" ".join(generator.choice(_WORDS, n)) for n in lengths], object)
        if self.knots is None:
            other = [] if self.categories and self.rejects(OTHER) else ["other"]
            return generator.choice(np.array([*(self.categories or ()), *other], object), rows)
        values = np.interp(generator.random(rows), np.linspace(0, 1, len(self.knots)), self.knots)
        if self.type == "number":
            return values.astype(np.float32)
        return np.array([cells.date_of(day) for day in values], dtype=object)


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """One of several arrays that a model takes, such as a picture and its metadata.

    Attributes:
        name: Its key in a dict of inputs.
        tensor_name: The name of the served tensor; `name` wherever that is legal.
        shape: Its shape in one record.
        dtype: "uint8", "float32", "int64" or "string".
        most_bytes: The room for each string, or 0.
    """

    name: str
    tensor_name: str
    shape: tuple[int, ...]
    dtype: str
    most_bytes: int = 0

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} of shape {self.shape})"

    @property
    def served_dtype(self) -> str:
        """Pixels are served as float32 from 0 to 255, as they are for a model with one input."""
        return "float32" if self.dtype == "uint8" else self.dtype

    @property
    def field(self) -> tuple[str, str, tuple[int, ...]]:
        """Its field in the structured NumPy type that holds all of a record's arrays."""
        stored = f"S{self.most_bytes}" if self.dtype == "string" else self.dtype
        return self.tensor_name, stored, self.shape

    def synthetic(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        """Returns random values as they are served. Integers are 0 or 1: valid ids."""
        shape = (rows, *self.shape)
        if self.dtype == "string":
            return generator.choice(np.array(["", "a", "other", "a few words"], object), shape)
        if self.dtype == "float32":
            return generator.random(shape, dtype=np.float32)
        is_picture = self.dtype == "uint8" and len(self.shape) > 1
        return generator.integers(0, 256 if is_picture else 2, shape).astype(self.served_dtype)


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
        if self.classes:
            check_classes(self.classes)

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
        content = json.loads(json.dumps(self, default=vars))
        for name in ("indexed_labels", "spelling", "arrays", "pixel_window", "rejects_empty_rows"):
            if getattr(self, name) == getattr(Schema, name):  # At its default.
                del content[name]
        content["classes"] = content["classes"] or None
        content["columns"] = [
            {k: v for k, v in column.items() if v is not None and (k, v) != ("unfilled", [])}
            for column in content["columns"]
        ]
        is_newly_spelled = self.spelling and self.spelling.version > 1
        if self.spelling and not is_newly_spelled:
            del content["spelling"]["version"]
        needs = {
            2: self.spelling or any(column.means for column in self.columns),
            3: self.has_text,
            4: self.arrays,
            5: is_newly_spelled or self.pixel_window or self.rejects_empty_rows,
        }
        return {"format_version": max(filter(needs.get, needs), default=1), **content}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Schema":
        """Reads what `to_json` returned."""
        fields = _with_tuples(content)
        if fields.pop("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError("This schema was written by a newer tfdpsc. Upgrade tfdpsc.")
        fields["classes"] = fields["classes"] or ()
        for name, kind in (("columns", Column), ("arrays", NamedArray)):
            fields[name] = tuple(kind(**_with_tuples(one)) for one in fields.get(name, ()))
        if fields.get("spelling"):
            fields["spelling"] = Spelling(**_with_tuples(fields["spelling"]))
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
        inputs = self.unpacked(x) or np.array(x, np.float32).reshape(len(x), *self.input_shape)
        storage.release(x)
        return inputs

    def unpacked(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns any named arrays in rows of `Records.x`, as they are served, by tensor name."""
        if not self.arrays:
            return {}
        fields = np.ascontiguousarray(rows).view([array.field for array in self.arrays])[:, 0]
        types = {a.tensor_name: "O" if a.most_bytes else a.served_dtype for a in self.arrays}
        return {name: fields[name].astype(dtype) for name, dtype in types.items()}

    def _served(self, column: Column, values: CellArray, to_decide: bool) -> np.ndarray:
        if column.type != "number":
            return np.asarray(values)
        numbers = values.numbers() if self.spelling is None else self.spelling.numbers(values)
        if to_decide and self.spelling is not None and np.isnan(numbers).any():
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
    loose = {cells.label_key(name): exact[name] for name in reversed(classes)} | {"": -1}

    def index_of(label: str) -> int:
        return exact.get(label, loose.get(cells.label_key(label), -1))

    return cells.each(index_of, map(str, labels), np.int64)


def columns_named(names: Sequence[str]) -> tuple[Column, ...]:
    """Returns columns of unknown type, each with a legal tensor name of its own.

    Legal means an ASCII Python identifier that starts with a letter: signatures are Python
    functions, and TensorFlow's operation names, which ignore case, take nothing else unchanged.
    """
    # Keras takes a dict with both of these keys for a saved object.
    taken = {"config"} if {"class_name", "config"} <= {*map(_identifier, names)} else set()
    served = {}
    for name in sorted(names, key=lambda name: _identifier(name) != name):
        stem = _identifier(name)
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        served[name] = next(option for option in options if option.lower() not in taken)
        taken.add(served[name].lower())
    return tuple(Column(name, served[name]) for name in names)


def _identifier(name: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", plain)
    if stem != name or not stem[:1].isalpha():
        stem = stem.strip("_")
    if not stem[:1].isalpha() or keyword.iskeyword(stem) or stem in _RESERVED:
        return f"column_{stem}".rstrip("_")
    return stem


def _with_tuples(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object's fields as a frozen dataclass takes them."""
    return {k: tuple(v) if isinstance(v, list) else v for k, v in content.items()}

"""The settings of the data: where it is, what its user declares, and how to read and split it."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import fingerprints
from tfdpsc.data import cells, limits
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema, check_classes
from tfdpsc.data.spelling import VERSION, Spelling
from tfdpsc.errors import InputError, require_choice, require_count, require_fraction

# The fields of `Source` that say how to read a file for a trained model.
READING_OPTIONS = ("header", "decimal", "date_order", "sheet", "encoding", "image_column")
# Those that a DataFrame takes too.
FRAME_OPTIONS = {"drop_columns", "category_columns", "text_columns", "decimal", "date_order"}
NO_GROUPS = "none"
_FIRST_FIELDS = (
    *("data", "test_data", "label", "classes", "schema", "drop_columns", "group_column"),
    *("image_size", "header", "decimal", "date_order", "sheet"),
)
_WANTED_CALIBRATION_UNITS = 8000
# A table of fewer units trains on more of them. Its calibration split stays as it is: any less
# could certify no target, and a later target must find the same split.
_SMALL_TABLE = 2000

SCHEMA_FILE_VERSION = 1
DRAFT_MARK = "This draft comes from the private data"
ALLOWANCES = {MISSING: "allow_missing", OTHER: "allow_other"}
_PIECES_OF_A_RANGE = 10
# What a column's entry may hold, by its type.
COLUMN_KEYS = {
    "number": ("type", "range", "knots", "allow_missing"),
    "date": ("type", "range", "knots", "allow_missing"),
    "category": ("type", "categories", "buckets", *ALLOWANCES.values()),
    "text": ("type",),
    "ignore": ("type", "range", "knots", "categories", "buckets", *ALLOWANCES.values()),
}


@dataclasses.dataclass(frozen=True)
class Source:
    """Where labelled data is, and how to read it.

    Attributes:
        data: A table such as a CSV file, an .npz file, a folder of pictures, `tfds:NAME`, or
            `digits` (float32 images of shape (8, 8, 1), from 0 to 1).
        test_data: Data to test on, in place of any test split that `data` has.
        label: The column, array or feature with the classes. With no header, its position.
        classes: Class names, taken as public.
        schema: A JSON file of public column types, ranges, categories and classes.
        drop_columns: Columns that are not inputs.
        group_column: The column that names each row's person. `none` declares that each row is a
            different person's, whatever the data suggests.
        image_size: The side of the square that pictures are resized to.
        header: "yes" or "no", for a table in which that is unclear.
        decimal: "point" or "comma", for a table in which 1,234 is ambiguous.
        date_order: "dmy" or "mdy", for a table in which 01/02/2024 is ambiguous.
        sheet: The sheet to read, for a workbook with several that fit.
        encoding: A text file's encoding, such as gbk, if it is not Unicode or Windows-1252.
        category_columns: Columns of codes, such as postcodes, to read as categories.
        image_column: The column of a table that names each row's picture, to train on those.
        text_columns: Columns of free text, such as messages or notes.
        pixel_window: The values of 16-bit grey pictures that become black and white, such as
            1000,1200. It is public. By default 0,65535.
    """

    data: str
    test_data: str | None = None
    label: str | None = None
    classes: tuple[str, ...] | None = None
    schema: str | None = None
    drop_columns: tuple[str, ...] = ()
    group_column: str | None = None
    image_size: int | None = None
    header: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    category_columns: tuple[str, ...] = ()
    image_column: str | None = None
    text_columns: tuple[str, ...] = ()
    pixel_window: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.classes is not None:
            check_classes(tuple(cells.texts_of(self.classes)))
        if self.image_size is not None:
            require_count("--image_size", self.image_size, limits.LARGEST_IMAGE_SIDE)
        window = self.pixel_window
        if window is not None and not (len(window) == 2 and window[0] < window[1]):
            raise InputError("--pixel_window takes two rising values, such as 1000,1200.")
        if self.header is not None:
            require_choice("--header", self.header, ("yes", "no"))
        Spelling(self.decimal, self.date_order)  # It checks them.
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            cure = "Give one such as utf-8, cp1250, gbk or shift_jis."
            raise InputError(f"--encoding={self.encoding} is not known. {cure}") from error

    @property
    def is_separate(self) -> bool:
        """Whether the user has declared that each row is a different person's."""
        return self.group_column == NO_GROUPS

    @property
    def person(self) -> str | None:
        """The column that names each row's person."""
        return None if self.is_separate else self.group_column

    def fingerprint(self) -> str:
        """Hashes the options and the content of the files, but not their paths."""
        from tfdpsc.data import reading  # It imports this module.

        paths = {"data": self.data, "test_data": self.test_data, "schema": self.schema}
        contents = {name: reading.content_hash(p) for name, p in paths.items() if p is not None}
        if self.image_column is not None:
            contents["image_column"] = self.image_column + reading.pictures_hash(self)
        return fingerprints.of_settings(self, _FIRST_FIELDS, **contents)


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """Data in memory.

    Attributes:
        x: An array [rows, ...], which keeps its shape; a DataFrame, or a dict of columns; or
            strings, which become a table of one text column named "text".
        y: Class names, class indices or one-hot rows; for a table, also a column's name.
        groups: Each row's person; for a table, also a column's name.
        classes: Class names, taken as public. Numeric labels are indices into them, unless the
            names are numbers too.
        schema: A schema file, or the object that it would hold.
        is_named_arrays: Whether a dict holds a model's several inputs, and is no table.
        lookups: Which of those are strings that are only looked up, and need less room than texts.
        options: For a DataFrame, any of `FRAME_OPTIONS`.
    """

    x: Any
    y: Any = None
    groups: Any = None
    classes: Sequence[Any] | None = None
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None
    is_named_arrays: bool = False
    lookups: Collection[str] = ()
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class ReadRequest(Source):
    """A source as its reader gets it: with what the schema file declares, and what it is read for.

    Attributes:
        scratch: A folder for memory-mapped files.
        described: The inputs that the schema file describes.
        is_draft: Whether that file still has the note that `tfdpsc schema` gave it.
        test_only: Whether the data is for a known schema, and not to train on.
        is_labelled: Whether the labels are needed. Otherwise every row is kept, for prediction.
        is_private: With `test_only`, whether those records are protected, as in calibration.
        shape: The shape that images must be given, once it is fixed.
        columns: The input columns that are known already.
        is_one_text: Whether a text is the only input, so that a file may have no other column.
        version: The `spelling.VERSION` by which to read a table.
    """

    scratch: Path = dataclasses.field(default_factory=lambda: Path(tempfile.gettempdir()))
    described: tuple[Column, ...] = ()
    is_draft: bool = False
    test_only: bool = False
    is_labelled: bool = True
    is_private: bool = False
    shape: tuple[int, ...] | None = None
    columns: tuple[str, ...] = ()
    is_one_text: bool = False
    version: int = VERSION

    @property
    def is_protected(self) -> bool:
        """Whether no unit may change how the others are read."""
        return self.is_private or not self.test_only

    def declaring(self, schema: str | os.PathLike[str] | Mapping[str, Any] | None) -> "ReadRequest":
        """Returns the request for training, given a schema file or the object that it would hold.

        An option overrules the file. Whatever both leave out is learned with noise.
        """
        content = _schema_content(schema)
        entries = {cells.text_of(name): entry for name, entry in content.get("columns", {}).items()}
        described = tuple(filter(None, map(_column, entries, entries.values())))
        ignored = (name for name, entry in entries.items() if entry["type"] == "ignore")
        classes = self.classes or content.get("classes")
        return dataclasses.replace(
            self,
            label=self.label or cells.text_of(content.get("label")) or None,
            classes=_texts(classes, "The classes") if classes else None,
            described=described,
            columns=(*(c.name for c in described), *self.category_columns, *self.text_columns),
            drop_columns=(*ignored, *self.drop_columns),
            is_draft=str(content.get("note")).startswith(DRAFT_MARK),
        )

    def like(self, schema: Schema) -> "ReadRequest":
        """Returns the request for more data of a known schema."""
        return dataclasses.replace(
            self,
            test_only=True,
            label=schema.label or self.label,
            shape=schema.input_shape,
            columns=tuple(column.name for column in schema.columns),
            is_one_text=not self.is_labelled and schema.has_text and len(schema.columns) == 1,
            pixel_window=schema.pixel_window,
            version=(schema.spelling or Spelling()).version if schema.columns else VERSION,
        )


def _schema_content(schema: str | os.PathLike[str] | Mapping[str, Any] | None) -> Mapping[str, Any]:
    content: Any = schema or {}
    try:
        if isinstance(schema, str | os.PathLike):
            content = json.loads(Path(schema).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"The schema {schema} cannot be read, or is not valid JSON: {error}. Correct it, or "
            "draft one with `tfdpsc schema`."
        ) from error
    _check_object(content, "The schema", ("format_version", "note", "label", "classes", "columns"))
    if content.get("format_version", SCHEMA_FILE_VERSION) != SCHEMA_FILE_VERSION:
        raise InputError(f"Only a schema's format {SCHEMA_FILE_VERSION} is known. Upgrade tfdpsc.")
    _check_object(content.get("columns", {}), 'The schema\'s "columns"')
    return content


def _column(name: str, entry: Any) -> Column | None:
    what = f"the schema's column {name!r}"
    _check_object(entry, f"The entry of {what}")
    require_choice(f"The type of {what}", entry.get("type"), tuple(COLUMN_KEYS))
    _check_object(entry, f"The entry of {what}", COLUMN_KEYS[entry["type"]])
    if entry["type"] == "ignore":
        return None
    if not all(isinstance(entry.get(key, True), bool) for key in ALLOWANCES.values()):
        raise InputError(f"allow_missing and allow_other of {what} must be true or false.")
    unfilled = tuple(cell for cell, key in ALLOWANCES.items() if not entry.get(key, True))
    column = Column(name, name, entry["type"], buckets=entry.get("buckets", 1), unfilled=unfilled)
    if "categories" in entry:
        texts = _texts(entry["categories"], f"The categories of {what}")
        by_key = {cells.key_of(text): text for text in texts if cells.key_of(text)}
        return dataclasses.replace(column, categories=tuple(by_key.values()))
    if "range" in entry or "knots" in entry:
        texts = _texts(entry.get("range", entry.get("knots")), f"The range or knots of {what}")
        knots = tuple(map(cells.number_of if column.type == "number" else cells.day_of, texts))
        column = dataclasses.replace(column, knots=knots)
    if "range" not in entry:
        return column
    if "knots" in entry or len(knots) != 2:
        raise InputError(f"The entry of {what} takes a range of two values, or else knots.")
    even = np.unique(np.linspace(knots[0], knots[1], _PIECES_OF_A_RANGE + 1, dtype=np.float32))
    return dataclasses.replace(column, knots=tuple(float(str(knot)) for knot in even))


def _check_object(content: Any, what: str, keys: Collection[str] = ()) -> None:
    if not isinstance(content, Mapping):
        raise InputError(f"{what} must be a JSON object, but is {content!r:.80}.")
    if keys and (odd := [key for key in content if key not in keys]):
        raise InputError(f"{what} has {odd[0]!r}, but its keys must be among {', '.join(keys)}.")


def _texts(values: Any, what: str) -> tuple[str, ...]:
    if not isinstance(values, list | tuple):
        raise InputError(f"{what} must be a list, but is {values!r}.")
    return tuple(cells.texts_of(values))


@dataclasses.dataclass(frozen=True)
class Fractions:
    """The nominal sizes of the splits.

    Attributes:
        calibration_fraction: The share held out to choose the threshold. By default enough for
            8,000 records, from 0.05 to 0.2, and none with --calibration_data.
        test_fraction: The share held out for testing where the data has no test split, by default
            0.15, and 0.1 of a table under 2,000 records.
    """

    calibration_fraction: float | None = None
    test_fraction: float | None = None

    def __post_init__(self) -> None:
        for name, fraction in vars(self).items():
            if fraction is not None:
                require_fraction(name, fraction, zero=True)

    def edges(
        self, num_units: int, has_test: bool, is_table: bool = False
    ) -> dict[str, tuple[float, float]]:
        """Returns each split's stretch of [0, 1), from public values alone."""
        if has_test and self.test_fraction:
            raise InputError("The data has a test split of its own. Leave --test_fraction out.")
        usual_test = 0.1 if is_table and num_units < _SMALL_TABLE else 0.15
        test = 0.0 if has_test else usual_test if self.test_fraction is None else self.test_fraction
        calibration = self.calibration_fraction
        if calibration is None:
            calibration = round(min(max(_WANTED_CALIBRATION_UNITS / num_units, 0.05), 0.2), 2)
        train = round(1 - calibration - test, 12)
        if not train > 0:
            raise InputError("calibration_fraction and test_fraction leave nothing to train on.")
        return {"train": (0.0, train), "calibration": (train, 1 - test), "test": (1 - test, 1.0)}

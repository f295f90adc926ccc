"""The ways in: data named on the command line, and data in memory."""

import dataclasses
import logging
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import fingerprints
from tfdpsc.data import cells, labels, limits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.readers import (
    arrays,
    content_hashes,
    dispatch,
    feature_streams,
    listed_images,
    tfds_sets,
)
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.data.schema import Schema, check_classes
from tfdpsc.data.schema_file import SchemaFile, read_schema_file
from tfdpsc.data.spelling import Spelling
from tfdpsc.data.tables import table_records, typed_tables
from tfdpsc.data.tables.notation import Notation
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.data.tables.table_records import PredictionRows
from tfdpsc.errors import InputError, require_count, require_fraction

_LOG = logging.getLogger(__name__)
# The fields of `Source` that say how to read a file for a trained model.
READING_OPTIONS = ("header", "decimal", "date_order", "sheet", "encoding", "image_column")
NO_GROUPS = "none"
_FIRST_FIELDS = (
    *("data", "test_data", "label", "classes", "schema", "drop_columns", "group_column"),
    *("image_size", "header", "decimal", "date_order", "sheet"),
)


@dataclasses.dataclass(frozen=True)
class Source:
    """Where labelled data is, and how to read it.

    Attributes:
        data: `digits` (float32 images of shape (8, 8, 1), from 0 to 1), `tfds:NAME`, or a path.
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

    def __post_init__(self) -> None:
        if self.classes is not None:
            check_classes(tuple(cells.texts_of(self.classes)))
        if self.image_size is not None:
            require_count("--image_size", self.image_size, limits.LARGEST_IMAGE_SIDE)
        Notation(self.header, self.decimal, self.date_order)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError) as error:
            raise InputError(
                f"--encoding={self.encoding} is not known. Give one such as utf-8, cp1250, gbk or "
                "shift_jis."
            ) from error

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
        paths = {"data": self.data, "test_data": self.test_data, "schema": self.schema}
        contents = {
            name: content_hashes.of_data(path) for name, path in paths.items() if path is not None
        }
        if self.image_column is not None:
            tables = filter(None, (self.data, self.test_data))
            pictures = content_hashes.of_pictures(tables, _request(self, Path()))
            contents["image_column"] = self.image_column + pictures
        return fingerprints.of_settings(self, _FIRST_FIELDS, **contents)


def read_dataset(
    source: Source, scratch: Path, picture_shape: tuple[int, ...] | None = None
) -> Dataset:
    """Reads labelled data. Large arrays are memory-mapped in the folder `scratch`.

    A `picture_shape` of (height, width, colours) takes the place of what most pictures have.
    """
    given = _declarations(source.schema, source.classes, source.drop_columns)
    given = dataclasses.replace(
        given, categorical=source.category_columns, textual=source.text_columns
    )
    request = dataclasses.replace(
        _request(source, scratch),
        label=source.label or given.label,
        columns=(*(column.name for column in given.columns), *given.categorical, *given.textual),
        dropped=given.ignored,
        shape=picture_shape,
    )
    splits = dispatch.read_splits(source.data, request)
    train, test = splits.get("train") or splits.get("all"), splits.get("test")
    if train is None:
        raise InputError(f"{source.data} has only a test split. Add the training split.")
    if isinstance(train, RawTable) and test is None:
        train = _pictures_or_table(train, source.data, request)
    if isinstance(test, ArraySplit) and test.y is None and source.test_data is None:
        _LOG.warning("%s has no labels and is not used.", test.where)
        test = None
    if source.test_data is not None:
        known = (
            dataclasses.replace(request, test_only=True, shape=train.x.shape[1:])
            if isinstance(train, ArraySplit)
            else dataclasses.replace(request, test_only=True, columns=train.names or ())
        )
        test = _test_split(source.test_data, known)
    if isinstance(train, RawTable) and not isinstance(test, ArraySplit):
        dataset = _read_table(source, train, test, given, request)
    elif isinstance(train, ArraySplit) and not isinstance(test, RawTable):
        _check_array_options(source, train, given)
        dataset = arrays.array_dataset(train, test, given.classes)
    else:
        raise InputError(
            f"Only one of {source.data} and {source.test_data} is a table. Give both in one form."
        )
    if dataset.test is not None:
        _check_people(dataset.train, dataset.test)
    return dataclasses.replace(dataset, given=given)


def read_like(
    path: str, declared: Declared, flags: Source, scratch: Path, is_private: bool
) -> tuple[Records, int]:
    """Reads more labelled records of a kind that is known already, with no need of its files.

    Also returns the number of units that are left out for want of a label. For `is_private`, see
    `Notation`.
    """
    request = dataclasses.replace(
        _request(flags, scratch),
        test_only=True,
        is_private=is_private,
        label=declared.label or flags.label,
        shape=declared.input_shape,
        columns=tuple(column.name for column in declared.columns),
        dropped=flags.drop_columns,
    )
    split = _test_split(path, request)
    if isinstance(split, RawTable) != (declared.kind == "table"):
        raise InputError(
            f"Only one of {path} and the training data is a table. Give both in one form."
        )
    if isinstance(split, ArraySplit):
        return arrays.more_records(split, declared), split.left_out
    roles = table_records.Roles(declared.label, flags.person)
    notation = Notation(flags.header, flags.decimal, flags.date_order, is_private)
    return table_records.more_records(split, declared, roles, notation)


def read_for_prediction(path: str, schema: Schema, scratch: Path, **options: Any) -> Records:
    """Reads records for a trained model, in order; the test split where the data has splits.

    Labels are optional. `options` are the `READING_OPTIONS` of `Source`.
    """
    return read_prediction_rows(Source(path, **options), schema, scratch).records


def read_prediction_rows(source: Source, schema: Schema, scratch: Path) -> PredictionRows:
    """Like `read_for_prediction`, but also tells of blank rows, and of all a table's columns."""
    request = dataclasses.replace(
        _request(source, scratch),
        test_only=True,
        label=schema.label,
        shape=schema.input_shape,
        columns=tuple(column.name for column in schema.columns),
        is_one_text=schema.has_text and len(schema.columns) == 1,
    )
    split = _test_split(source.data, request)
    if isinstance(split, RawTable):
        notation = Notation(source.header, source.decimal, source.date_order)
        return table_records.prediction_rows(split, schema, table_records.Roles(), notation)
    if split.names is not None and schema.dtype != "uint8":
        raise InputError(
            f"The model was trained on float arrays, whose scale pictures like those in "
            f"{source.data} do not have. Give an .npz file, scaled like the training data."
        )
    records = arrays.array_records(split, schema)
    return PredictionRows(records, np.zeros(len(records), bool), split.table)


def dataset_from_memory(
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    schema: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    groups: Any = None,
) -> Dataset:
    """Takes labelled data from memory.

    Args:
        x: An array [rows, ...], which keeps its shape; a DataFrame, or a dict of columns; or
            strings, which become a table of one text column named "text".
        y: Class names, class indices or one-hot rows; for a table, also a column's name.
        classes: Class names, taken as public. Numeric labels are indices into them, unless the
            names are numbers too.
        schema: A schema file, or the object that it would hold.
        groups: Each row's person; for a table, also a column's name.
    """
    given = _declarations(schema, classes, ())
    return dataclasses.replace(_dataset_of(x, y, groups, given), given=given)


def _dataset_of(x: Any, y: Any, groups: Any, given: SchemaFile) -> Dataset:
    if not _is_table(x) and (strings := cells.strings_in(x)) is not None:
        return _doubting_lists(_text_dataset(strings, y, groups, given), y)
    if _is_table(x):
        roles = _roles(given.label if y is None else y, _index_of(x, groups))
        dataset = table_records.table_dataset(_table_of(x), None, roles, given, Notation())
        return dataclasses.replace(dataset, train=_with_index(dataset.train, x))
    if given.columns or given.ignored:
        raise InputError("The schema describes columns, but x is an array. Give a DataFrame.")
    split = ArraySplit("x", arrays.numeric_array(x, "x"), y, groups=groups)
    return _doubting_lists(arrays.array_dataset(split, None, given.classes), x, y)


def records_from_memory(x: Any, y: Any, schema: Schema, groups: Any = None) -> Records:
    """Takes data for a trained model, in the forms of `dataset_from_memory`. `y` may be None."""
    if schema.arrays:
        return arrays.array_records(arrays.named_split(x, y, groups, schema.arrays), schema)
    if len(schema.columns) == 1 and not _is_table(x):
        strings = cells.strings_in([x] if isinstance(x, str | bytes) else x)
        x = x if strings is None else _frame_of(strings, schema.columns[0].name)
    if _is_table(x):
        roles, notation = _roles(y, _index_of(x, groups)), Notation(is_private=y is not None)
        rows = table_records.prediction_rows(_table_of(x), schema, roles, notation)
        return _with_index(rows.records, x)
    split = ArraySplit("x", arrays.numeric_array(x, "x"), y, groups=groups)
    return arrays.array_records(split, schema)


def _doubting_lists(dataset: Dataset, *given: Any) -> Dataset:
    """Notes a list in which one record's type makes NumPy convert all the others."""
    for values in (values for values in given if isinstance(values, list | tuple)):
        present = (v for v in values if not (isinstance(v, float) and np.isnan(v)))
        types = {np.asarray(value).dtype for value in present}
        if len({(own == np.uint8, own.kind in "iuf") for own in types}) > 1:
            doubt = (
                "A list mixes types, so one record could change how the others are read. Give x "
                "and y as arrays of one type each, with NaN for a missing number."
            )
            train = dataclasses.replace(dataset.train, doubts=(doubt,))
            return dataclasses.replace(dataset, train=train)
    return dataset


def _declarations(schema: Any, classes: Sequence[Any] | None, dropped: Sequence[str]) -> SchemaFile:
    given = read_schema_file(schema)
    return dataclasses.replace(
        given,
        classes=given.classes if classes is None else tuple(cells.texts_of(classes)),
        ignored=(*given.ignored, *dropped),
    )


def _test_split(name: str, request: Request) -> ArraySplit | RawTable:
    splits = dispatch.read_splits(name, request)
    split = splits.get("test") or next(iter(splits.values()))
    if isinstance(split, RawTable) and request.shape:
        return _pictures_or_table(split, name, request)
    return split


def _request(source: Source, scratch: Path) -> Request:
    return Request(
        scratch,
        label=source.label,
        group=source.person,
        image_size=source.image_size,
        sheet=source.sheet,
        encoding=source.encoding,
        header=source.header,
        image_column=source.image_column,
    )


def _pictures_or_table(raw: RawTable, name: str, request: Request) -> ArraySplit | RawTable:
    if name.startswith(tfds_sets.PREFIX):
        return raw
    return listed_images.pictures_or_table(raw, dispatch.existing(name), request)


def _read_table(
    source: Source, train: RawTable, test: RawTable | None, given: SchemaFile, request: Request
) -> Dataset:
    if source.image_size is not None:
        raise InputError(f"--image_size is for pictures, but {train.where} is a table. Remove it.")
    label = request.label or train.label
    given = dataclasses.replace(given, classes=given.classes or train.class_names)
    notation = Notation(source.header, source.decimal, source.date_order)
    return table_records.table_dataset(
        train, test, table_records.Roles(label, request.group), given, notation
    )


def _check_array_options(source: Source, train: ArraySplit, given: SchemaFile) -> None:
    """Refuses options that would do nothing, above all one that promises to protect people."""
    unused = {
        "--group_column": source.person is not None and train.groups is None,
        "--drop_columns": given.ignored
        and feature_streams.FACT not in train.facts
        and not train.table,
        "--image_size": source.image_size and train.x.shape[1:3] != (source.image_size,) * 2,
        "--schema": given.columns,
        "--category_columns": given.categorical,
        "--text_columns": given.textual,
        "--image_column": source.image_column is not None and train.table is None,
    }
    for flag, is_unused in unused.items():
        if is_unused:
            raise InputError(f"{flag} does not apply to data like {source.data}. Remove it.")


def _check_people(train: Records, test: Records) -> None:
    if train.groups is not None and test.groups is not None:
        shared = len(set(train.groups) & set(test.groups))
        if shared:
            _LOG.warning(
                "%d people are in both the training and the held-out data, so what is measured "
                "on the latter will be optimistic.",
                shared,
            )


def _is_table(x: Any) -> bool:
    return isinstance(x, Mapping) or (hasattr(x, "columns") and hasattr(x, "iloc"))


def _text_dataset(strings: np.ndarray, y: Any, groups: Any, given: SchemaFile) -> Dataset:
    """Makes a table of one column. Integer and one-hot labels mean what they do beside an array."""
    if y is None or np.ndim(y) == 0:
        raise InputError("x holds only texts. Give y, with one label for each.")
    one_hot = labels.one_hot_classes(y)
    if one_hot and given.classes:
        y = labels.label_texts(labels.label_vector(y, "x"), given.classes, "x")
    given = dataclasses.replace(given, classes=given.classes or one_hot, textual=(cells.COLUMN,))
    table = _table_of(_frame_of(strings, cells.COLUMN))
    dataset = table_records.table_dataset(table, None, _roles(y, groups), given, Notation())
    are_indices = labels.label_vector(y, "x").dtype.kind in "iuf"
    # The spelling is in the cache key here, and a text has no decimal mark.
    declared = dataclasses.replace(
        dataset.declared, indexed_labels=are_indices, spelling=Spelling()
    )
    facts = (*dataset.public_facts, *[arrays.LABEL_TYPE_FACT] * (not declared.classes))
    return dataclasses.replace(dataset, declared=declared, stated=None, public_facts=facts)


def _frame_of(strings: np.ndarray, name: str) -> Any:
    import pandas

    return pandas.DataFrame({name: strings}, dtype=object)


def _table_of(x: Any) -> RawTable:
    import pandas

    try:
        frame = pandas.DataFrame(dict(x)) if isinstance(x, Mapping) else x
    except ValueError as error:
        raise InputError(f"x is not a table ({error}). Give equally long columns.") from error
    return typed_tables.from_frame(frame, "x")


def _levels(x: Any) -> dict[str, Any]:
    """Returns the named levels of a DataFrame's index, which are no inputs but may name people."""
    names = getattr(getattr(x, "index", None), "names", ())
    return {n: x.index.get_level_values(n) for n in names if isinstance(n, str) and n not in x}


def _index_of(x: Any, groups: Any) -> Any:
    return _levels(x).get(groups, groups) if isinstance(groups, str) else groups


def _with_index(records: Records, x: Any) -> Records:
    levels = {
        n: CellArray.of(cells.texts_of(v)) for n, v in _levels(x).items() if len(v) == len(records)
    }
    return dataclasses.replace(records, dropped=records.dropped | levels)


def _roles(y: Any, groups: Any) -> table_records.Roles:
    # A DataFrame made from an array has numbers for names.
    return table_records.Roles(
        *(str(v) if isinstance(v, numbers.Integral) else v for v in (y, groups))
    )


_WANTED_CALIBRATION_UNITS = 8000
# A table of fewer units trains on more of them. Its calibration split stays as it is: any less
# could certify no target, and a later target must find the same split.
_SMALL_TABLE = 2000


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

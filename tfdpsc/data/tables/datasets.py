"""Turns a table into a dataset: chooses its inputs, makes their cells plain, and checks them.

The checks tell the data's owner of cells that will not be read as they were meant. They see the
exact data, so they only warn or refuse. They change no cell and no type.
"""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, labels, spelling, storage
from tfdpsc.data.cells import CellArray, matches
from tfdpsc.data.columns import Column, columns_named
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.spelling import FIRST_SHORT_YEAR, Spelling
from tfdpsc.data.tables import headers
from tfdpsc.data.tables.notation import Conventions, evidence_of
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_WITH_UNIT = r"^[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)$"
_LIST = r"^\[+ ?-?\d|^\W?(?:-?\d[\d.eE+-]*[ ,;|]+){8}"
# Discovery makes a category of a column with a third of words, give or take its noise.
_MOST_WORDS_AMONG_NUMBERS = 0.45
# Fewer unreadable cells than this are odd rows, and not a sign of the wrong column.
_FEWEST_OF_A_WRONG_COLUMN = 10
# For a schema that has no `Spelling`.
_FIRST_SHORT_YEAR_OF_STRPTIME = 1969


def training_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table to train on, and works out what is public about it."""
    if request.image_size is not None:
        raise InputError(f"--image_size is for pictures, but {table.where} is a table. Remove it.")
    table, declared = headers.training_table(table, request), request.schema_file
    stated = Schema(
        "table",
        declared.classes or table.class_names or (),
        columns=_described_inputs(table, request),
        label=table.label,
        file_columns=table.names,
        indexed_labels=False,
    )
    unknown = Spelling(as_written=tuple(c.name for c in stated.columns if c.type == "category"))
    dataset = _labelled(table, dataclasses.replace(stated, spelling=unknown), request)
    typed = tuple(
        dataclasses.replace(c, type=c.type or table.declared_type(c.name)) for c in stated.columns
    )
    further = {
        "the column types that the Parquet file or the DataFrame declares": typed != stated.columns,
        "the types, ranges and categories in the schema": declared.columns,
        "which columns are categories": request.category_columns,
        "which columns are text": request.text_columns,
        "the class names": stated.classes,
    }
    facts = ("the column names", *table.facts, "the file's decimal mark and date order")
    return dataclasses.replace(
        dataset,
        declared=dataclasses.replace(dataset.declared, columns=typed),
        stated=stated,
        public_facts=(*facts, *filter(further.get, further)),
    )


def dataset_like(table: Table, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads a table that has the training table's columns."""
    table = headers.known_table(table, schema, request.header)
    if request.is_labelled:
        return _labelled(headers.with_roles(table, request), schema, request)
    if table.ends_with_totals():
        _LOG.warning(
            "%s, row %d may hold totals. It is read as a record.", table.where, table.number(-1)
        )
    if table.label is None and table.y is None:
        table = dataclasses.replace(table, label=table.find(schema.label or ""))
    records, _ = _records(table, _labels(table, schema.classes), schema, request)
    whole = table.with_blank_rows()
    blank_rows = np.flatnonzero(~np.isin(whole.rows, table.rows)).tolist()
    return Dataset(records, None, schema, table=whole, blank_rows=blank_rows)


def _described_inputs(table: Table, request: ReadRequest) -> tuple[Column, ...]:
    cure = "Correct --drop_columns or the schema."
    left_out = {table.require(name, cure) for name in request.drop_columns}
    left_out |= {"", table.label or "", table.person or ""}
    described = {
        table.require(c.name, "Correct the schema."): c for c in request.schema_file.columns
    }
    names = [name for name in table.names if name not in left_out]
    if not names:
        raise InputError(
            f"{table.where} has no input columns besides the label. Check its separator, and "
            "--drop_columns."
        )
    for position, name in enumerate(table.names):
        if not name and not table.column_at(position).is_empty().all():
            _LOG.warning("%s: column %d has no name and is left out.", table.where, position)
    flagged = [
        (table.require(name, f"Correct --{kind}_columns."), kind)
        for kind, flag in (("category", request.category_columns), ("text", request.text_columns))
        for name in flag
    ]
    if described and (others := [n for n in names if n not in {**described, **dict(flagged)}]):
        _LOG.warning(
            "The schema omits %s: their encoding is learned with noise. Give them the type "
            '"ignore" to leave them out.',
            listed(others),
        )
    for name, kind in sorted(flagged):
        column = described.setdefault(name, Column(name, name, kind))
        if name not in names or column.type != kind:
            raise InputError(
                f"{name!r} is in --{kind}_columns, but is no input or has another type in the "
                "schema or in another flag. Remove it from one."
            )
    return tuple(
        dataclasses.replace(described.get(c.name, c), name=c.name, tensor_name=c.tensor_name)
        for c in columns_named(names)
    )


def _labelled(whole: Table, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads the rows that have a label, and counts the units that have none."""
    table, texts = whole, _labels(whole, schema.classes)
    if texts is None:
        raise InputError(f"Name the column of {table.where} that holds the classes with --label.")
    if table.label and table.is_grid and 0 < (texts == "").sum() < len(texts):
        # Rows of units, notes and subtotals have no label either.
        _LOG.warning(
            "%s has no label. Such rows teach the model nothing: %d in all.",
            *(table.place(int((texts == "").argmax()), table.label), (texts == "").sum()),
        )
        table, texts = dataclasses.replace(table, rows=table.rows[texts != ""]), texts[texts != ""]
    if table.ends_with_totals():
        # Leaving it out would make the reading of one row depend on the others.
        raise InputError(
            f"{table.where}, row {table.number(-1)} looks like a row of totals. Remove it, "
            "or move it up if it is a record."
        )
    labels.check_labels(texts, schema.classes, table.where, least=1 if request.test_only else 2)
    records, spelling = _records(table, texts, schema, request)
    left_out = len(whole) - len(table)
    if left_out and table.person and records.groups is not None:
        people = whole.column(whole.require(table.person, "Add it.")).keys()
        left_out = len(set(people) - {"", *records.groups})
    return Dataset(records, None, dataclasses.replace(schema, spelling=spelling), (), left_out)


def _labels(table: Table, classes: Sequence[str]) -> np.ndarray | None:
    if table.label is not None:
        name = table.require(table.label, "Add the labels.")
        return labels.spelled_labels(table.as_written(name), classes, table.where)
    if table.y is None:
        return None
    y = labels.label_vector(table.y, table.where)
    return labels.label_texts(y, labels.names_for_indices(classes), table.where)


def _records(
    table: Table, texts: np.ndarray | None, schema: Schema, request: ReadRequest
) -> tuple[Records, Spelling]:
    """Returns the table's records, and the notation that a model trained on them remembers."""
    people = table.people()
    parsed = (c for c in schema.columns if c.type not in ("category", "text"))
    conventions = Conventions(
        stated=Spelling(request.decimal, request.date_order),
        seen=evidence_of((table.column(_name_in(table, c)) for c in parsed), people),
        separator=table.separator,
        remembered=schema.spelling or Spelling(),
        first_short_year=FIRST_SHORT_YEAR if schema.spelling else _FIRST_SHORT_YEAR_OF_STRPTIME,
        is_private=request.is_private,
    )
    x = _input_cells(table, schema, conventions, request)
    taken = {"", *x, schema.label if request.is_labelled else ""}
    dropped = {name: table.column(name) for name in table.names if name not in taken}
    doubts = _doubts(table, schema.columns, conventions, is_shipped=not request.test_only)
    kept = tuple(doubts) if request.is_protected else ()
    return Records(x, texts, people, None, dropped | table.others, kept), conventions.shipped()


def _input_cells(
    table: Table, schema: Schema, conventions: Conventions, request: ReadRequest
) -> dict[str, CellArray]:
    """Returns the cells by the schema's names. Large ones that were rewritten go to disk."""
    names = {column.name: _name_in(table, column) for column in schema.columns}
    x: dict[str, CellArray] = {}

    def new_arrays() -> Iterator[pa.Array]:
        for column in schema.columns:
            name = names[column.name]
            if column.type in ("category", "text"):
                written = table.as_written(name)
                plain = _categories(written, column, conventions)
            else:
                written = table.column(name)
                plain = conventions.plain(written, functools.partial(table.place, name=name))
            if request.is_labelled:
                _check_for_training(table, conventions.shipped(), column, name, plain)
            else:
                _check_for_prediction(table, schema.spelling, column, name, plain)
            if plain is written and table.is_unbroken:
                x[column.name] = plain
            else:
                yield plain.arrow()

    file = storage.spooled(new_arrays(), request.scratch)
    arrays = iter(file.arrays)
    return {name: x[name] if name in x else CellArray(next(arrays), file) for name in names}


def _doubts(
    table: Table, columns: Sequence[Column], conventions: Conventions, is_shipped: bool
) -> Iterator[str]:
    """Yields `Records.doubts`: the notation's, and any about the categories that are declared."""
    yield from conventions.doubts(is_shipped)
    settled = dataclasses.replace(conventions, seen={}, remembered=conventions.shipped())
    for column in (column for column in columns if column.categories):
        written = table.as_written(_name_in(table, column))
        one, other = (_categories(written, column, c).arrow() for c in (conventions, settled))
        if not one.equals(other):
            yield (
                f"Column {column.name!r} has numbers or dates whose category is in doubt. Write "
                "them as the schema does, or give --decimal or --date_order."
            )


def _name_in(table: Table, column: Column) -> str:
    return table.require(column.name, "Add it; its cells may be empty.")


def _categories(written: CellArray, column: Column, conventions: Conventions) -> CellArray:
    """Keeps cells as written, unless their rewritten form is a known category."""
    known = set(map(cells.key_of, column.categories or ()))
    if not known or (plain := conventions.rewritten(written)[0]) is written:
        return written
    is_known, was_known = (
        values.each(lambda cell: cells.key_of(cell) in known, bool) for values in (plain, written)
    )
    rows = is_known & ~was_known
    return CellArray(cells.replaced(written.arrow(), rows, plain[rows].arrow()))


def _check_for_training(
    table: Table, notation: Spelling, column: Column, name: str, values: CellArray
) -> None:
    """Refuses a cell that misfits its declared type, and warns of what discovery may misread."""
    if column.type in ("category", "text") or table.declared_type(name) == "category":
        return
    is_present = ~values.is_missing()
    has_codes = column.type is None and _warn_of_codes(table, name, values)
    for kind in [column.type] if column.type else ["number", "date"]:
        is_odd = is_present & np.isnan(
            notation.numbers(values) if kind == "number" else values.days()
        )
        if not is_odd.any():
            return
        if column.type is not None:
            raise InputError(_misfit(table, name, values, is_odd, kind) + _example(kind))
        # "yes" and "no" can be read as numbers, but they do not make a column one of numbers.
        has_values = kind == "date" or not np.isnan(values.numbers()).all()
        if has_values and is_odd.sum() <= _MOST_WORDS_AMONG_NUMBERS * is_present.sum():
            if not has_codes:
                _LOG.warning(
                    "%sIn a column of %ss, such cells count as missing in training, and the model "
                    "rejects their rows: %d in all. Empty them if they mean no value.",
                    *(_misfit(table, name, values, is_odd, kind), kind, is_odd.sum()),
                )
            return
    _refuse_hidden_numbers(table, name, values)


def _check_for_prediction(
    table: Table, notation: Spelling | None, column: Column, name: str, values: CellArray
) -> None:
    """Warns of cells that the model cannot read or does not know. `notation` is its schema's."""
    if column.type == "text":
        return
    is_present = ~values.is_missing()
    if column.type == "category":
        known = set(map(cells.key_of, column.categories or ()))
        if notation is not None and spelling.truth_words(column.categories):
            known = known.union(*spelling.TRUTH_WORDS)
        is_odd = is_present & values.each(lambda cell: cells.key_of(cell) not in known, bool)
        if known and is_odd.sum() > is_present.sum() / 2:
            row = int(is_odd.argmax())
            _LOG.warning(
                "%s: the model does not know %r, nor most of this column (%d of %d cells). It "
                "knows values such as %s. Check the spelling.",
                *(table.place(row, name), values[row][:60], is_odd.sum(), is_present.sum()),
                list(column.categories or ())[:5],
            )
        return
    assert column.type is not None
    numbers = CellArray.numbers if notation is None else notation.numbers
    is_odd = is_present & np.isnan(numbers(values) if column.type == "number" else values.days())
    if not is_odd.any():
        return
    problem = _misfit(table, name, values, is_odd, column.type)
    if is_odd.sum() > is_present.sum() / 2 and is_odd.sum() >= _FEWEST_OF_A_WRONG_COLUMN:
        raise InputError(problem + _example(column.type))
    effect = "Such cells count as missing" if notation is None else "Such rows are rejected"
    _LOG.warning("%s%s: %d in all.", problem, effect, is_odd.sum())


def _misfit(table: Table, name: str, values: CellArray, is_odd: np.ndarray, kind: str) -> str:
    row = int(is_odd.argmax())
    return f"{table.place(row, name)}: {values[row][:60]!r} is not a {kind}. "


def _example(kind: str) -> str:
    example = "12.5" if kind == "number" else "2024-01-31"
    return f"Write it like {example}, or leave the cell empty."


def _warn_of_codes(table: Table, name: str, values: CellArray) -> bool:
    """Warns where codes stand among numbers: only noisy counts may decide that column's type."""
    is_code = values.is_code()
    if is_code.mean() <= cells.LEAST_SHARE_OF_CODES or np.isnan(values.numbers()).all():
        return False
    row = int(is_code.argmax())
    _LOG.warning(
        "%s: %r looks like a code. The column becomes a category only if such cells are common "
        "enough to show through the noise. To be sure, name it in --category_columns, or declare "
        "its type in a schema.",
        *(table.place(row, name), values[row][:60]),
    )
    return True


def _refuse_hidden_numbers(table: Table, name: str, values: CellArray) -> None:
    """Refuses cells like "70.5 kg" and "0.1 0.7 …", which would be read as categories."""
    texts = values.texts()
    distinct = texts.unique()
    most = max(15, 0.9 * len(distinct))
    if matches(distinct, _LIST).sum() > most:
        raise InputError(
            f"{table.place(int(matches(texts, _LIST).argmax()), name)} holds a list of numbers. "
            "Save pictures and other arrays as .npz, give each number its own column, or name the "
            "column in --drop_columns."
        )
    with_unit = distinct.filter(matches(distinct, _WITH_UNIT)).to_pylist()
    units = collections.Counter(re.sub(_WITH_UNIT, r"\1", cell) for cell in with_unit)
    if max(units.values(), default=0) > most:
        row = int(matches(texts, _WITH_UNIT).argmax())
        raise InputError(
            f"{table.place(row, name)}: {values[row]!r} is a number with a unit. Keep only the "
            "numbers in this column, or name it in --category_columns."
        )

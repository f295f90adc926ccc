"""Turns a table into a dataset: chooses its inputs, makes their cells plain, and checks them.

The checks tell the owner of cells that will not be read as they were meant. They see the exact
data, so they only warn or refuse, and change no cell and no type.
"""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np

from tfdpsc.data import cells, evidence, labels, spelling, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Column, Schema, columns_named
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.spelling import FIRST_SHORT_YEAR, NUMBERS, Conventions, Spelling
from tfdpsc.data.tables import headers
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# For a schema that has no `Spelling`.
_FIRST_SHORT_YEAR_OF_STRPTIME = 1969
# The answer to a question with several boxes to tick.
_TICKS = r"^\d\d?(?:(?: |[,;|] ?)\d\d?){1,7}$"
_LEAST_SHARE_OF_TICKS = 0.02
_WITH_UNIT = r"^[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)$"
# An amount of money, with whatever stands around it: USD 12.50, R$12,50, 12.50 CR.
_AMOUNT = r"^(?:\W?[A-Za-z]{1,3}\.?[ $]+)?\W{0,2}\d[\d.,' ]*[.,]\d\d\W{0,2}(?:[A-Za-z]{2,3}\W?)?$"
_LIST = r"^\[+ ?-?\d|^\W?(?:-?\d[\d.eE+-]*[ ,;|]+){8}"
# Discovery makes a category of a column with a third of words, give or take its noise.
_MOST_WORDS_AMONG_NUMBERS = 0.45
# Fewer unreadable cells than this are odd rows, and not a sign of the wrong column.
_FEWEST_OF_A_WRONG_COLUMN = 10
_MISFITS = {
    "number": "is not a number. Write it like 12.5, or leave the cell empty.",
    "date": "is not a date. Write it like 2024-01-31, or leave the cell empty.",
}
_Place = Callable[[int], str]  # Names a row's cell in a message.


def training_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table to train on, and works out what is public about it."""
    table = headers.training_table(table, request)
    columns, people = _described_inputs(table, request), table.people()
    ticked = [c for c in columns if not c.type and _is_ticked(table, c.name, people, request)]
    columns = tuple(dataclasses.replace(c, type="category") if c in ticked else c for c in columns)
    stated = Schema(
        "table",
        request.classes or table.class_names or (),
        columns=columns,
        label=table.label,
        file_columns=table.names,
        indexed_labels=False,
    )
    as_written = tuple(c.name for c in columns if c.type == "category")
    unknown = Spelling(as_written=as_written, version=request.version)
    dataset = _labelled(table, dataclasses.replace(stated, spelling=unknown), request)
    typed = [dataclasses.replace(c, type=c.type or table.declared_type(c.name)) for c in columns]
    further = {
        "the column types that the file or the DataFrame declares": tuple(typed) != columns,
        "the types, ranges and categories in the schema": request.described,
        "which columns are categories": request.category_columns or ticked,
        "which columns are text": request.text_columns,
        "the class names": stated.classes,
    }
    facts = ("the column names", *table.facts, "the file's decimal mark and date order")
    facts += tuple(filter(further.get, further))
    schema = dataclasses.replace(dataset.declared, columns=tuple(typed))
    return dataclasses.replace(dataset, declared=schema, stated=stated, public_facts=facts)


def dataset_like(table: Table, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads a table that has the training table's columns."""
    table = headers.known_table(table, schema, request)
    if request.is_labelled:
        return _labelled(headers.with_roles(table, request), schema, request)
    if table.ends_with_totals():
        message = "%s, row %d may hold totals. It is read as a record."
        _LOG.warning(message, table.where, table.number(-1))
    if table.label is None and table.y is None:
        table = dataclasses.replace(table, label=table.find(schema.label or ""))
    records, _ = _records(table, _labels(table, schema.classes, request), schema, request)
    return Dataset(records, None, schema, table=table.with_blank_rows())


def _described_inputs(table: Table, request: ReadRequest) -> tuple[Column, ...]:
    cure = "Correct the schema, or the flag that names it."
    left_out = {"", table.label, table.person}
    left_out |= {table.require(name, cure) for name in request.drop_columns}
    names = [name for name in table.names if name not in left_out]
    if not names:
        raise InputError(
            f"{table.where} has no input columns besides the label. Check its separator, and "
            "--drop_columns."
        )
    for position, name in enumerate(table.names):
        if not name and not table.column(position).is_empty().all():
            _LOG.warning("%s: column %d has no name and is left out.", table.where, position)
    described = {table.require(c.name, cure): c for c in request.described}
    for kind, flagged in (("category", request.category_columns), ("text", request.text_columns)):
        for name in (table.require(name, f"Correct --{kind}_columns.") for name in flagged):
            column = described.setdefault(name, Column(name, name, kind))
            if name not in names or column.type != kind:
                raise InputError(
                    f"{name!r} is in --{kind}_columns, but is no input or has another type in the "
                    "schema or in another flag. Remove it from one."
                )
    if request.described and (others := [n for n in names if n not in described]):
        _LOG.warning(
            f"The schema omits {listed(others)}: their encoding is learned with noise. Give them "
            'the type "ignore" to leave them out.'
        )
    return tuple(
        dataclasses.replace(described.get(c.name, c), name=c.name, tensor_name=c.tensor_name)
        for c in columns_named(names)
    )


def _is_ticked(table: Table, name: str, people: np.ndarray | None, request: ReadRequest) -> bool:
    """Whether many units have a list of codes, like 1,3,4, in a column of no declared type."""
    values = table.column(name)
    is_list = values.matches(_TICKS)
    if request.version == 1 or table.declared_type(name) or not is_list.any():
        return False
    is_clear = is_list & ~(values.matches(NUMBERS["comma"]) & (request.decimal != "point"))
    least = _LEAST_SHARE_OF_TICKS * evidence.votes(np.ones(len(table), bool), people)
    is_shown = evidence.is_shown(evidence.votes(is_clear, people) - least)
    if is_shown is None or not (is_shown or request.decimal == "comma" or _fits_decimals(values)):
        raise InputError(
            f"{_cell(functools.partial(table.place, name=name), values, is_list)} could be ticked "
            "codes, but too few cells show it. Name the column in --category_columns, or give "
            "--decimal=comma for decimals and correct the other cells."
        )
    return is_shown


def _fits_decimals(values: CellArray) -> bool:
    """False for a column like 2, 1,4 and 3,4, whose second digits are too orderly for that."""
    is_pair = values.matches(r"^\d\d?,\d\d?$")
    pairs = [tuple(map(int, cell.split(","))) for cell in values[is_pair].distinct()]
    if is_pair.sum() < headers.FEWEST_TO_JUDGE or len(pairs) < 3:
        return True
    highest = np.nanmax(np.append(values.numbers(), [first + 1 for first, _ in pairs]))
    return not all(first < second <= highest for first, second in pairs)


def _labelled(whole: Table, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads the rows that have a label, and counts the units that have none."""
    table, texts = whole, _labels(whole, schema.classes, request)
    if texts is None:
        raise InputError(f"Name the column of {table.where} that holds the classes with --label.")
    has_label = texts != ""
    if not request.test_only and request.version > 1 and has_label.any():
        labels.check_task(texts, schema.classes, table.where)
        _check_labelled_inputs(whole, has_label, schema.columns)
        for column in (column for column in schema.columns if column.type in (None, "category")):
            _check_identifiers(whole, column.name)
    if table.label and table.is_grid and has_label.any() and not has_label.all():
        # Rows of units, notes and subtotals have no label either.
        _LOG.warning(
            f"{table.place(int(has_label.argmin()), table.label)} has no label. Such rows teach "
            f"the model nothing: {np.sum(~has_label)} in all."
        )
        table, texts = dataclasses.replace(table, rows=table.rows[has_label]), texts[has_label]
    if table.ends_with_totals():
        # Leaving it out would make the reading of one row depend on the others.
        raise InputError(
            f"{table.where}, row {table.number(-1)} looks like a row of totals. Remove it, "
            "or move it up if it is a record."
        )
    labels.check_labels(texts, schema.classes, table.where, least=1 if request.test_only else 2)
    records, notation = _records(table, texts, schema, request)
    left_out = len(whole) - len(table)
    if left_out and table.person and records.groups is not None:
        people = whole.column(whole.require(table.person, "Add it.")).keys()
        left_out = len(set(people) - {"", *records.groups})
    return Dataset(records, None, dataclasses.replace(schema, spelling=notation), (), left_out)


def _labels(table: Table, classes: Sequence[str], request: ReadRequest) -> np.ndarray | None:
    if table.label is not None:
        name = table.require(table.label, "Add the labels.")
        texts = labels.spelled_labels(table.as_written(name), classes, table.where)
    elif table.y is not None:
        y = labels.label_vector(table.y, table.where)
        texts = labels.label_texts(y, labels.names_for_indices(classes), table.where)
    else:
        return None
    return labels.unlisted(texts, classes) if request.test_only or request.version > 1 else texts


def _records(
    table: Table, texts: np.ndarray | None, schema: Schema, request: ReadRequest
) -> tuple[Records, Spelling]:
    """Returns the table's records, and the notation that a model trained on them remembers."""
    people = table.people()
    names = {c: table.require(c.name, "Add it; its cells may be empty.") for c in schema.columns}
    parsed = {c: name for c, name in names.items() if c.type not in ("category", "text")}
    conventions = Conventions(
        stated=Spelling(request.decimal, request.date_order),
        separator=table.separator,
        remembered=schema.spelling or Spelling(),
        first_short_year=FIRST_SHORT_YEAR if schema.spelling else _FIRST_SHORT_YEAR_OF_STRPTIME,
        is_private=request.is_private,
    ).having_seen(map(table.column, parsed.values()), people)
    notation, doubts = conventions.shipped(), list(conventions.doubts(not request.test_only))
    settled = dataclasses.replace(conventions, seen={}, remembered=notation)
    views, spool = {}, storage.Spool(request.scratch)
    for column, name in names.items():
        place = functools.partial(table.place, name=name)
        if column in parsed:
            written = table.column(name)
            plain = conventions.plain(written, place)
        else:
            written = table.as_written(name)
            plain = _categories(written, column, conventions)
        if column.categories and plain.texts() != _categories(written, column, settled).texts():
            doubts.append(
                f"Column {column.name!r} has numbers or dates whose category is in doubt. Write "
                "them as the schema does, or give --decimal or --date_order."
            )
        # The first version's cache keys hold large numbers as the installed NumPy writes them.
        if request.version == 1 and request.is_protected and written.is_typed:
            hashed = written.texts(legacy=False)
            plain = written if hashed == written.texts() else CellArray(hashed)
        if not request.is_labelled:
            _check_for_prediction(plain, place, column, schema.spelling)
        elif column in parsed and table.declared_type(name) != "category":
            _check_for_training(plain, place, column.type, notation)
        if plain is written and table.is_unbroken:
            views[column.name] = written
        else:  # Copies go to disk if they are large.
            spool.write(storage.serialized({"cells": plain.arrow()}))
    copies = iter(cells.columns_in(spool.content()))
    x = {column.name: views.get(column.name) or next(copies) for column in names}
    taken = {"", *x, schema.label if request.is_labelled else ""}
    dropped = {name: table.column(name) for name in table.names if name not in taken}
    kept = tuple(doubts) if request.is_protected else ()
    return Records(x, texts, people, None, dropped | table.others, kept), notation


def _categories(written: CellArray, column: Column, conventions: Conventions) -> CellArray:
    """Keeps cells as written, unless their rewritten form is a known category."""
    known = set(map(cells.key_of, column.categories or ()))
    if not known or (plain := conventions.rewritten(written)[0]) is written:
        return written
    rows = _is_among(plain, known) & ~_is_among(written, known)
    return written.replaced(rows, plain[rows].arrow())


def _is_among(values: CellArray, keys: set[str]) -> np.ndarray:
    return values.each(lambda cell: cells.key_of(cell) in keys, bool)


def _cell(place: _Place, values: CellArray, marks: np.ndarray) -> str:
    """Names and quotes the first marked cell."""
    row = int(marks.argmax())
    return f"{place(row)}: {values[row][:60]!r}"


def _check_labelled_inputs(whole: Table, has_label: np.ndarray, columns: Sequence[Column]) -> None:
    """Refuses a table whose inputs stand in other rows than its labels, as REDCap's events do."""
    if has_label.all():
        return
    inputs = {column.name: whole.column(column.name) for column in columns}
    blanks = {name: values.is_missing() for name, values in inputs.items()}
    apart = [name for name, rows in blanks.items() if rows[has_label].all() and not rows.all()]
    if apart and len(apart) >= sum(len(v[has_label].distinct()) > 1 for v in inputs.values()):
        raise InputError(
            f"{whole.where}: these columns are blank in every labelled row, and filled only in "
            f"others: {listed(apart)}. Join each record's rows into one, or name the columns in "
            "--drop_columns."
        )


def _check_identifiers(table: Table, name: str) -> None:
    """Refuses identifiers like aBcD and aBcd, which would merge as North and NORTH do."""
    values, seen = table.column(name), dict[str, str]()
    counts = collections.Counter(values[values.matches(r"^[\w-]+[A-Z][\w-]*$")])
    for cell in sorted(cell for cell, count in counts.items() if count >= evidence.MANY):
        if cell not in (cell.upper(), cell.title()) and seen.setdefault(cell.lower(), cell) != cell:
            raise InputError(
                f"{table.where}, column {name!r}: {seen[cell.lower()]!r} and {cell!r} differ only "
                "in case, and would be one category. Write them alike or, if they are two, give "
                "them another difference, as Salesforce's 18-character IDs have."
            )


def _check_for_training(
    values: CellArray, place: _Place, declared: str | None, notation: Spelling
) -> None:
    """Refuses a cell that misfits its declared type, and warns of what discovery may misread."""
    is_present, is_number, is_code = ~values.is_missing(), values.is_number(), values.is_code()
    has_codes = not declared and is_number.any() and is_code.mean() > cells.LEAST_SHARE_OF_CODES
    if has_codes:
        _LOG.warning(
            f"{_cell(place, values, is_code)} looks like a code. The column becomes a category "
            "only if such cells are common enough to show through the noise. To be sure, name it "
            "in --category_columns, or declare its type in a schema."
        )
    for kind in [declared] if declared else ["number", "date"]:
        if not (is_odd := _misfits(values, kind, notation)).any():
            return
        if declared:
            raise InputError(f"{_cell(place, values, is_odd)} {_MISFITS[kind]}")
        # "yes" and "no" can be read as numbers, but they do not make a column one of numbers.
        has_values = kind == "date" or is_number.any()
        if has_values and is_odd.sum() <= _MOST_WORDS_AMONG_NUMBERS * is_present.sum():
            if not has_codes:
                _LOG.warning(
                    f"{_cell(place, values, is_odd)} is not a {kind}. In a column of {kind}s, such "
                    "cells count as missing in training, and the model rejects their rows: "
                    f"{is_odd.sum()} in all. Empty them if they mean no value. If they are "
                    "answers, name the column in --category_columns."
                )
            return
    # The column will be a category, which it must not be if it holds numbers in disguise.
    distinct = values.distinct()
    most, is_amount = max(15, 0.9 * len(distinct)), values.matches(_AMOUNT) & ~is_number
    units = (re.sub(_WITH_UNIT, r"\1", cell) for cell in distinct[distinct.matches(_WITH_UNIT)])
    if distinct.matches(_LIST).sum() > most:
        marks = values.matches(_LIST)
        problem = "holds a list of numbers. Give each its own column, or save arrays as .npz."
    elif max(collections.Counter(units).values(), default=0) > most:
        marks, problem = values.matches(_WITH_UNIT), "is a number with a unit. Keep the number."
    elif notation.version > 1 and len(values[is_amount].distinct()) > max(15, len(values) / 4):
        marks, problem = is_amount, _MISFITS["number"]
    else:
        return
    cure = "Or name the column in --category_columns or --drop_columns."
    raise InputError(f"{_cell(place, values, marks)} {problem} {cure}")


def _check_for_prediction(
    values: CellArray, place: _Place, column: Column, notation: Spelling | None
) -> None:
    """Warns of cells that the model cannot read or does not know. `notation` is its schema's."""
    is_present = ~values.is_missing()
    if column.categories:
        known = set(map(cells.key_of, column.categories))
        if notation is not None and spelling.truth_words(column.categories):
            known = known.union(*spelling.TRUTH_WORDS)
        if (is_odd := is_present & ~_is_among(values, known)).sum() > is_present.sum() / 2:
            row = int(is_odd.argmax())
            _LOG.warning(
                f"{place(row)}: the model does not know {values[row][:60]!r}, nor most of this "
                f"column ({is_odd.sum()} of {is_present.sum()} cells). It knows values such as "
                f"{list(column.categories[:5])}. Check the spelling."
            )
    elif column.type in _MISFITS and (is_odd := _misfits(values, column.type, notation)).any():
        cell, count = _cell(place, values, is_odd), is_odd.sum()
        if count > is_present.sum() / 2 and count >= _FEWEST_OF_A_WRONG_COLUMN:
            raise InputError(f"{cell} {_MISFITS[column.type]}")
        effect = "Such cells count as missing" if notation is None else "Such rows are rejected"
        _LOG.warning("%s is not a %s. %s: %d in all.", cell, column.type, effect, count)


def _misfits(values: CellArray, kind: str, notation: Spelling | None) -> np.ndarray:
    """Marks the cells that are present, but are no "number" or no "date"."""
    is_odd = ~values.is_missing()
    if kind == "date":
        return is_odd & np.isnan(values.days())
    is_odd &= ~values.is_number()
    return is_odd & np.isnan(notation.numbers(values)) if notation and is_odd.any() else is_odd

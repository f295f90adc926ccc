"""Turns a table into a dataset: chooses its inputs, and makes their cells plain."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, evidence, labels, storage
from tfdpsc.data.cells import CellArray, matches
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Column, Schema, columns_named
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.spelling import FIRST_SHORT_YEAR, NUMBERS, Spelling
from tfdpsc.data.tables import checks, headers
from tfdpsc.data.tables.notation import Conventions
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# For a schema that has no `Spelling`.
_FIRST_SHORT_YEAR_OF_STRPTIME = 1969
# The answer to a question with several boxes to tick.
_TICKS = r"^\d\d?(?:(?: |[,;|] ?)\d\d?){1,7}$"
_LEAST_SHARE_OF_TICKS = 0.02


def training_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table to train on, and works out what is public about it."""
    for flag in ("image_size", "pixel_window"):
        if getattr(request, flag) is not None:
            raise InputError(f"--{flag} is for pictures, but {table.where} is a table. Remove it.")
    table, declared = headers.training_table(table, request), request.schema_file
    columns = _described_inputs(table, request)
    ticked = _ticked(table, columns, request) if request.version > 1 else []
    stated = Schema(
        "table",
        declared.classes or table.class_names or (),
        columns=tuple(
            dataclasses.replace(c, type="category") if c in ticked else c for c in columns
        ),
        label=table.label,
        file_columns=table.names,
        indexed_labels=False,
    )
    as_written = tuple(c.name for c in stated.columns if c.type == "category")
    unknown = Spelling(as_written=as_written, version=request.version)
    dataset = _labelled(table, dataclasses.replace(stated, spelling=unknown), request)
    typed = tuple(
        dataclasses.replace(c, type=c.type or table.declared_type(c.name)) for c in stated.columns
    )
    further = {
        "the column types that the file or the DataFrame declares": typed != stated.columns,
        "the types, ranges and categories in the schema": declared.columns,
        "which columns are categories": request.category_columns or ticked,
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
    table = headers.known_table(table, schema, request)
    if request.is_labelled:
        return _labelled(headers.with_roles(table, request), schema, request)
    if table.ends_with_totals():
        _LOG.warning(
            "%s, row %d may hold totals. It is read as a record.", table.where, table.number(-1)
        )
    if table.label is None and table.y is None:
        table = dataclasses.replace(table, label=table.find(schema.label or ""))
    records, _ = _records(table, _labels(table, schema.classes, request), schema, request)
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


def _ticked(table: Table, columns: Sequence[Column], request: ReadRequest) -> list[Column]:
    """Returns the undeclared columns in which many units have a list of codes, like 1,3,4."""
    ticked, people = [], table.people()
    least = _LEAST_SHARE_OF_TICKS * evidence.votes(np.ones(len(table), bool), people)
    for column in columns:
        name, values = column.name, table.column(column.name)
        if column.type or table.declared_type(name) or values.is_typed:
            continue
        is_list = matches(values.arrow(), _TICKS)
        if not is_list.any():
            continue
        if request.decimal != "point":  # 1,4 shows nothing.
            is_list &= ~matches(values.arrow(), NUMBERS["comma"])
        if (is_shown := evidence.is_shown(evidence.votes(is_list, people) - least)) is None:
            raise InputError(
                f"{table.place(int(is_list.argmax()), name)} holds a list of codes, but too few do "
                "to decide how the others are read. Name the column in --category_columns, or "
                "correct those cells."
            )
        if is_shown:
            ticked.append(column)
        elif request.decimal != "comma":
            checks.check_pairs(table, name)
    return ticked


def _labelled(whole: Table, schema: Schema, request: ReadRequest) -> Dataset:
    """Reads the rows that have a label, and counts the units that have none."""
    table, texts = whole, _labels(whole, schema.classes, request)
    if texts is None:
        raise InputError(f"Name the column of {table.where} that holds the classes with --label.")
    if not request.test_only and request.version > 1 and (texts != "").any():
        labels.check_task(texts, schema.classes, table.where)
        checks.check_inputs(whole, texts != "", schema.columns)
        for column in (column for column in schema.columns if column.type in (None, "category")):
            checks.check_identifiers(whole, column.name)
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
    parsed = (c for c in schema.columns if c.type not in ("category", "text"))
    conventions = Conventions(
        stated=Spelling(request.decimal, request.date_order),
        separator=table.separator,
        remembered=schema.spelling or Spelling(),
        first_short_year=FIRST_SHORT_YEAR if schema.spelling else _FIRST_SHORT_YEAR_OF_STRPTIME,
        is_private=request.is_private,
    ).having_seen((table.column(_name_in(table, c)) for c in parsed), people)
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
            if request.version == 1 and request.is_protected and written.is_typed:
                plain = _as_first_hashed(written)
            if request.is_labelled:
                checks.check_for_training(table, conventions.shipped(), column, name, plain)
            else:
                checks.check_for_prediction(table, schema.spelling, column, name, plain)
            if plain is written and table.is_unbroken:
                x[column.name] = plain
            else:
                yield plain.arrow()

    file = storage.spooled(new_arrays(), request.scratch)
    arrays = iter(file.arrays)
    return {name: x[name] if name in x else CellArray(next(arrays), file) for name in names}


def _as_first_hashed(numbers: CellArray) -> CellArray:
    """The first version's cache keys hold large numbers as the installed NumPy writes them."""
    texts = numbers.texts(legacy=False)
    return numbers if texts.equals(numbers.texts()) else CellArray(texts)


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

"""Turns a table into a dataset: chooses its input columns, and checks its labels."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import labels
from tfdpsc.data.columns import Column, columns_named
from tfdpsc.data.records import Dataset
from tfdpsc.data.schema import Schema
from tfdpsc.data.schema_file import SchemaFile
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.spelling import Spelling
from tfdpsc.data.tables import headers, inputs
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


def training_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table to train on, and works out what is public about it."""
    if request.image_size is not None:
        raise InputError(f"--image_size is for pictures, but {table.where} is a table. Remove it.")
    table, declared = headers.training_table(table, request), request.schema_file
    stated = Schema(
        "table",
        declared.classes or table.class_names or (),
        columns=_described_inputs(table, declared),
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
        "which columns are categories": declared.categorical,
        "which columns are text": declared.textual,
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
    records, _ = inputs.records_of(table, _labels(table, schema.classes), schema, request)
    whole = table.with_blank_rows()
    blank_rows = np.flatnonzero(~np.isin(whole.rows, table.rows)).tolist()
    return Dataset(records, None, schema, table=whole, blank_rows=blank_rows)


def _described_inputs(table: Table, declared: SchemaFile) -> tuple[Column, ...]:
    cure = "Correct --drop_columns or the schema."
    left_out = {table.require(name, cure) for name in declared.ignored}
    left_out |= {"", table.label or "", table.person or ""}
    described = {table.require(c.name, "Correct the schema."): c for c in declared.columns}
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
        for kind, flag in (("category", declared.categorical), ("text", declared.textual))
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
    records, spelling = inputs.records_of(table, texts, schema, request)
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

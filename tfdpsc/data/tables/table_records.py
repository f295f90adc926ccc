"""Turns a table into checked records: picks the label, the person and the input columns."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.data import labels
from tfdpsc.data.columns import Column, columns_named
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.schema_file import SchemaFile
from tfdpsc.data.spelling import Spelling
from tfdpsc.data.tables import headers, input_columns, value_checks
from tfdpsc.data.tables.notation import Notation
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """Where a table's labels and people are: each a column's name, or one value per row."""

    label: Any = None
    group: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class PredictionRows:
    """An input file's rows, so that answers can be written in step with them.

    Attributes:
        records: The rows that are not blank.
        is_blank: Marks, among all rows, those whose cells are all empty.
        table: All rows with all their columns, if the file is a table.
    """

    records: Records
    is_blank: np.ndarray
    table: Table | None = None


def labelled_table(raw: RawTable, roles: Roles, header: str | None) -> tuple[Table, Roles]:
    """Finds the header, and gives the label and the person the table's own names for them."""
    label = roles.label if _is_name(roles.label) else None
    table = headers.training_table(raw, label, header)
    if roles.label is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {raw.where} has: "
            f"{listed(table.names)}."
        )
    if label is not None:
        if table.find(label) is None and label.isdecimal() and int(label) < len(table.names):
            label = table.names[int(label)]
        label = table.require(label, "Correct --label.")
        roles = dataclasses.replace(roles, label=label)
    if _is_name(roles.group):
        group = table.require(roles.group, "Correct --group_column.")
        if group == label:
            raise InputError(f"{label!r} cannot be both the label and the person. Change one.")
        roles = dataclasses.replace(roles, group=group)
    return table, roles


def table_dataset(
    train: RawTable, test: RawTable | None, roles: Roles, given: SchemaFile, notation: Notation
) -> Dataset:
    """Reads a training table, and a test table with the same columns."""
    table, roles = labelled_table(train, roles, notation.header)
    label = roles.label if _is_name(roles.label) else None
    columns = _described_inputs(table, roles, given)
    stated = Declared(
        "table", given.classes, columns=columns, label=label, file_columns=table.names
    )
    unknown = Spelling(as_written=tuple(c.name for c in columns if c.type == "category"))
    train_records, left_out, spelling = _labelled(table, stated, roles, notation, unknown, True)
    test_records, test_left_out = None, 0
    if test is not None:
        known = dataclasses.replace(stated, spelling=spelling)
        test_records, test_left_out = more_records(test, known, roles, notation)
    typed = tuple(
        dataclasses.replace(c, type=c.type or table.declared_type(c.name)) for c in columns
    )
    facts = ["the column names", *train.facts, "the file's decimal mark and date order"]
    if typed != columns:
        facts.append("the column types that the Parquet file or the DataFrame declares")
    if given.columns:
        facts.append("the types, ranges and categories in the schema")
    if given.categorical:
        facts.append("which columns are categories")
    if given.textual:
        facts.append("which columns are text")
    if given.classes:
        facts.append("the class names")
    declared = dataclasses.replace(stated, columns=typed, spelling=spelling)
    return Dataset(
        train_records, test_records, declared, tuple(facts), left_out, test_left_out, stated
    )


def more_records(
    raw: RawTable, declared: Declared, roles: Roles, notation: Notation
) -> tuple[Records, int]:
    """Reads a labelled table with the training table's columns. Also counts unlabelled units."""
    table = _known_table(raw, declared, notation)
    return _labelled(table, declared, roles, notation, declared.spelling, is_training=False)[:2]


def prediction_rows(
    raw: RawTable, schema: Schema, roles: Roles, notation: Notation
) -> PredictionRows:
    """Reads every row for a trained model. The label column is optional."""
    if schema.kind != "table":
        raise InputError(
            f"The model takes {schema.kind}s of shape {schema.input_shape}, but {raw.where} is a "
            "table. Give data of the kind that it was trained on."
        )
    table = _known_table(raw, schema, notation)
    if table.ends_with_totals():
        _LOG.warning(
            "%s, row %d may hold totals. It is read as a record.", raw.where, table.number(-1)
        )
    if roles.label is None and schema.label is not None:
        roles = dataclasses.replace(roles, label=table.find(schema.label))
    people = people_in(table, roles)
    conventions = input_columns.conventions_of(
        table, schema.columns, notation, schema.spelling, people
    )
    check = functools.partial(value_checks.check_for_prediction, table, schema.spelling)
    x = input_columns.read_inputs(table, schema.columns, conventions, check)
    others = {name: table.column(name) for name in table.names if name and name not in x}
    doubts = input_columns.doubts(table, schema.columns, conventions, is_shipped=False)
    kept = tuple(doubts) if notation.is_private else ()
    records = Records(x, _labels(table, roles, schema.classes), people, None, others, kept)
    whole = table.with_blank_rows()
    return PredictionRows(records, ~np.isin(whole.rows, table.rows), whole)


def _is_name(role: Any) -> bool:
    return isinstance(role, str)


def _known_table(raw: RawTable, known: Declared | Schema, notation: Notation) -> Table:
    inputs = [column.name for column in known.columns]
    unlabelled = [name for name in known.file_columns if name != known.label]
    return headers.known_table(
        raw, inputs, [known.file_columns, unlabelled, inputs], notation.header
    )


def _described_inputs(table: Table, roles: Roles, given: SchemaFile) -> tuple[Column, ...]:
    cure = "Correct --drop_columns or the schema."
    left_out = {table.require(name, cure) for name in given.ignored}
    left_out |= {"", *filter(_is_name, (roles.label, roles.group))}
    described = {table.require(c.name, "Correct the schema."): c for c in given.columns}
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
        for kind, own in (("category", given.categorical), ("text", given.textual))
        for name in own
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


def _labelled(
    table: Table,
    declared: Declared,
    roles: Roles,
    notation: Notation,
    remembered: Spelling | None,
    is_training: bool,
) -> tuple[Records, int, Spelling]:
    """Returns the records, the number of units left out for want of a label, and the spelling."""
    found = _labels(table, roles, declared.classes)
    assert found is not None
    whole = table
    if _is_name(roles.label) and table.raw.names is None and 0 < (found == "").sum() < len(found):
        # Rows of units, notes and subtotals have no label either.
        _LOG.warning(
            "%s has no label. Such rows teach the model nothing: %d in all.",
            *(table.place(int((found == "").argmax()), roles.label), (found == "").sum()),
        )
        table, found = table.keep(found != ""), found[found != ""]
    if table.ends_with_totals():
        # Leaving it out would make one row's fate depend on the others.
        raise InputError(
            f"{table.where}, row {table.number(-1)} looks like a row of totals. Remove it, "
            "or move it up if it is a record."
        )
    labels.check_labels(found, declared.classes, table.where, least=2 if is_training else 1)
    people = people_in(table, roles)
    conventions = input_columns.conventions_of(
        table, declared.columns, notation, remembered, people
    )
    spelling = conventions.shipped()
    check = functools.partial(value_checks.check_for_training, table, spelling)
    x = input_columns.read_inputs(table, declared.columns, conventions, check)
    others = {n: table.column(n) for n in table.names if n and n not in (*x, declared.label)}
    doubts = input_columns.doubts(table, declared.columns, conventions, is_shipped=is_training)
    kept = tuple(doubts) if is_training or notation.is_private else ()
    records = Records(x, found, people, dropped=others, doubts=kept)
    if records.groups is None or table is whole:
        return records, len(whole) - len(table), spelling
    named = whole.column(whole.require(roles.group, "Add it.")).keys()
    return records, len(set(named) - {"", *records.groups}), spelling


def _labels(table: Table, roles: Roles, classes: Sequence[str] | None) -> np.ndarray | None:
    if roles.label is None:
        return None
    if _is_name(roles.label):
        name = table.require(roles.label, "Add the labels.")
        return labels.spelled_labels(table.as_written(table.column(name)), classes, table.where)
    y = labels.label_vector(roles.label, table.where)
    return labels.label_texts(y, labels.names_for_indices(classes), table.where)


def people_in(table: Table, roles: Roles) -> np.ndarray | None:
    """Returns each record's person, if `roles` has any."""
    if not _is_name(roles.group):
        return None if roles.group is None else labels.people_of(roles.group, table.where)
    name = table.require(roles.group, "Add it, to say which rows belong to one person.")
    people = table.column(name).keys()
    if (people == "").any():
        place = table.place(int((people == "").argmax()), name)
        raise InputError(f"{place} is empty. Name every row's person, or remove the row.")
    return people

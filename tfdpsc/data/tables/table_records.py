"""Turns grids into checked records: picks the label, the person and the input columns."""

import collections
import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells, labels
from tfdpsc.data.columns import Column, columns_named
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.schema_file import SchemaFile
from tfdpsc.data.tables import headers, numbers_and_dates
from tfdpsc.data.tables.headers import Table
from tfdpsc.data.tables.numbers_and_dates import Notation
from tfdpsc.data.tables.table_files import RawTable
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_WITH_UNIT = re.compile(r"[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)")
_LIST = re.compile(r"\[ ?-?\d")
_PARSERS = {"number": cells.number_of, "date": cells.day_of}


@dataclasses.dataclass(frozen=True, eq=False)
class Roles:
    """Where a table's labels and people are: each a column's name, or one value per row."""

    label: Any = None
    group: Any = None


def table_dataset(
    train: RawTable, test: RawTable | None, roles: Roles, given: SchemaFile, style: Notation
) -> Dataset:
    """Reads a training table, and a test table with the same columns."""
    label = roles.label if _is_name(roles.label) else None
    table = headers.training_table(train, label, style.header)
    if roles.label is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {train.where} has: "
            f"{headers.listed(table.names)}."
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
    columns = _input_columns(table, roles, given)
    declared = Declared(
        "table", given.classes, columns=columns, label=label, file_columns=table.names
    )
    train_records, left_out = _labelled(table, declared, roles, style, least_classes=2)
    test_records, test_left_out = None, 0
    if test is not None:
        test_table = _known_table(test, declared, style)
        test_records, test_left_out = _labelled(test_table, declared, roles, style, least_classes=1)
    facts = ["the column names", *train.facts]
    if train.names is None:
        facts.append("the file's decimal mark and date order")
    if given.columns:
        facts.append("the types, ranges and categories in the schema")
    if given.classes:
        facts.append("the class names")
    return Dataset(train_records, test_records, declared, tuple(facts), left_out, test_left_out)


def table_records(grid: RawTable, schema: Schema, roles: Roles, style: Notation) -> Records:
    """Reads one record per row for a trained model. The label column is optional."""
    if schema.kind != "table":
        raise InputError(
            f"The model takes {schema.kind}s of shape {schema.input_shape}, but {grid.where} is a "
            "table. Give data of the kind that it was trained on."
        )
    table = _without_units_row(_known_table(grid, schema, style), schema.columns)
    if table.ends_with_totals():
        _LOG.warning("%s, row %d holds totals and is left out.", grid.where, table.numbers[-1])
        table = table.keep(slice(-1))
    if roles.label is None and schema.label is not None:
        roles = dataclasses.replace(roles, label=table.find(schema.label))
    x = _inputs(table, schema.columns, style, is_declared=False)
    return Records(x, _labels(table, roles, schema.classes), _people(table, roles))


def _is_name(role: Any) -> bool:
    return isinstance(role, str)


def _known_table(grid: RawTable, known: Declared | Schema, style: Notation) -> Table:
    inputs = [column.name for column in known.columns]
    unlabelled = [name for name in known.file_columns if name != known.label]
    return headers.known_table(grid, inputs, [known.file_columns, unlabelled, inputs], style.header)


def _input_columns(table: Table, roles: Roles, given: SchemaFile) -> tuple[Column, ...]:
    cure = "Correct --drop_columns or the schema."
    left_out = {table.require(name, cure) for name in given.ignored}
    left_out |= {"", *filter(_is_name, (roles.label, roles.group))}
    described = {table.require(c.name, "Correct the schema."): c for c in given.columns}
    names = [name for name in table.names if name not in left_out]
    if not names:
        raise InputError(
            f"{table.grid.where} has no input columns besides the label. Check its separator, and "
            "--drop_columns."
        )
    for position, name in enumerate(table.names):
        if not name and table.body[:, position].any():
            _LOG.warning("%s: column %d has no name and is left out.", table.grid.where, position)
    if described and (others := [name for name in names if name not in described]):
        _LOG.warning(
            "The schema omits %s: their encoding is learned with noise. Give them the type "
            '"ignore" to leave them out.',
            headers.listed(others),
        )
    return tuple(
        dataclasses.replace(described.get(c.name, c), name=c.name, tensor_name=c.tensor_name)
        for c in columns_named(names)
    )


def _labelled(
    table: Table, declared: Declared, roles: Roles, style: Notation, least_classes: int
) -> tuple[Records, int]:
    """Returns the records, and the number of units that are left out for want of a label."""
    found = _labels(table, roles, declared.classes)
    assert found is not None
    whole = table
    if _is_name(roles.label) and table.grid.names is None and 0 < (found == "").sum() < len(found):
        # Rows of units, notes and subtotals have no label either.
        _LOG.warning(
            "%s has no label. Such rows teach the model nothing: %d in all.",
            *(table.place(int((found == "").argmax()), roles.label), (found == "").sum()),
        )
        table, found = table.keep(found != ""), found[found != ""]
    if table.ends_with_totals():
        # Leaving it out would make one row's fate depend on the others.
        raise InputError(
            f"{table.grid.where}, row {table.numbers[-1]} looks like a row of totals. Remove it, "
            "or move it up if it is a record."
        )
    labels.check_labels(found, declared.classes, table.grid.where, least_classes)
    x = _inputs(table, declared.columns, style, is_declared=True)
    records = Records(x, found, _people(table, roles))
    if records.groups is None or table is whole:
        return records, len(whole.body) - len(table.body)
    named = cells.each(cells.key_of, whole.column(whole.require(roles.group, "Add it.")))
    return records, len(set(named) - {"", *records.groups})


def _labels(table: Table, roles: Roles, classes: Sequence[str] | None) -> np.ndarray | None:
    if roles.label is None:
        return None
    if _is_name(roles.label):
        name = table.require(roles.label, "Add the labels.")
        return labels.spelled_labels(table.column(name), classes)
    y = labels.label_vector(roles.label, table.grid.where)
    return labels.label_texts(y, labels.names_for_indices(classes), table.grid.where)


def _people(table: Table, roles: Roles) -> np.ndarray | None:
    if not _is_name(roles.group):
        return None if roles.group is None else labels.people_of(roles.group, table.grid.where)
    name = table.require(roles.group, "Add it, to say which rows belong to one person.")
    people = cells.each(cells.key_of, table.column(name))
    if (people == "").any():
        place = table.place(int((people == "").argmax()), name)
        raise InputError(f"{place} is empty. Name every row's person, or remove the row.")
    return people


def _inputs(
    table: Table, columns: Sequence[Column], style: Notation, is_declared: bool
) -> dict[str, np.ndarray]:
    own = {c.name: table.require(c.name, "Add it; its cells may be empty.") for c in columns}
    parsed = [own[column.name] for column in columns if column.type != "category"]
    plain = numbers_and_dates.plain_columns(table, parsed, style)
    x = {}
    for column in columns:
        name = own[column.name]
        if column.type == "category":
            x[column.name] = _categories(table.column(name), column)
        else:
            x[column.name] = plain[name]
            _check_values(table, name, plain[name], column.type, is_declared)
    return x


def _categories(texts: np.ndarray, column: Column) -> np.ndarray:
    """Keeps cells as written, unless their rewritten form is what discovery saw."""
    known = set(map(cells.key_of, column.categories or ()))

    def spelled(cell: str) -> str:
        plain = cell if cells.key_of(cell) in known else numbers_and_dates.plain_cell(cell)
        return plain if cells.key_of(plain) in known else cell

    return cells.each(spelled, texts)


def _check_values(
    table: Table, name: str, texts: np.ndarray, kind: str | None, is_declared: bool
) -> None:
    """Tells the data's owner of cells that will be read as missing. It changes no cell."""
    is_present = ~cells.each(cells.is_missing, texts, bool)
    for candidate in _PARSERS if kind is None else [kind]:
        is_odd = is_present & np.isnan(cells.each(_PARSERS[candidate], texts, np.float64))
        if not is_odd.any():
            return
        is_mostly_odd = is_odd.sum() > is_present.sum() / 2
        if kind is None and is_mostly_odd:
            continue
        row = int(is_odd.argmax())
        problem = f"{table.place(row, name)}: {texts[row][:60]!r} is not a {candidate}"
        if kind is not None and (is_declared or is_mostly_odd):
            example = "12.5" if kind == "number" else "2024-01-31"
            raise InputError(f"{problem}. Write it like {example}, or leave the cell empty.")
        _LOG.warning(
            "%s. In a column of %ss, such cells count as missing: %d in all.",
            *(problem, candidate, is_odd.sum()),
        )
        return
    _refuse_hidden_numbers(table, name, texts)


def _refuse_hidden_numbers(table: Table, name: str, texts: np.ndarray) -> None:
    """Refuses cells like "70.5 kg" and "[0.1, 0.7]", which would be read as categories."""
    distinct = set(texts)
    if sum(bool(_LIST.match(cell)) for cell in distinct) > max(15, 0.9 * len(distinct)):
        row = next(i for i, cell in enumerate(texts) if _LIST.match(cell))
        raise InputError(
            f"{table.place(row, name)} holds a list of numbers. Give each its own column, save "
            "them as .npz, or name the column in --drop_columns."
        )
    units = collections.Counter(m[1] for cell in distinct if (m := _WITH_UNIT.fullmatch(cell)))
    if max(units.values(), default=0) > max(15, 0.9 * len(distinct)):
        row = next(i for i, cell in enumerate(texts) if _WITH_UNIT.fullmatch(cell))
        raise InputError(
            f"{table.place(row, name)}: {texts[row]!r} is a number with a unit. Keep only the "
            "numbers in this column, or declare it a category with --schema."
        )


def _without_units_row(table: Table, columns: Sequence[Column]) -> Table:
    """Leaves out a first row that has words under numeric columns and nothing else."""
    first = [(c, table.column(name)[0]) for c in columns if (name := table.find(c.name))]
    filled = [(c, cell) for c, cell in first if not cells.is_missing(cell)]
    is_units = all(c.type != "category" and not re.match(r"\W*(\d|inf)", v) for c, v in filled)
    if table.grid.names is not None or len(table.body) < 2 or not (filled and is_units):
        return table
    _LOG.warning("%s, row %d holds units and is left out.", table.grid.where, table.numbers[0])
    return table.keep(slice(1, None))

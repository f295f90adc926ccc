"""Finds a table's header, its data rows, and the columns of its labels and its people.

Column names are shipped, so a row becomes the header only if it holds a name that the user or the
model gave, and nothing about it suggests a record.
"""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells, evidence
from tfdpsc.data.labels import ONE_LABEL
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import HEAD_ROWS, Table, listed
from tfdpsc.errors import InputError

_REMARK = r"^(#.*|```.*|\(\d+ rows?( affected)?\)|\x1a)$"
# Among fewer records, any row may be unlike all the others.
_FEWEST_TO_JUDGE = 20


def training_table(table: Table, request: ReadRequest) -> Table:
    """Finds the header, and the table's own names for the label and the person."""
    table = with_roles(table, request)
    label, person = table.label, table.person
    names = {*table.names, *itertools.chain(*table.head)} if table.is_grid else set(table.names)
    if label and label not in names and set(label.split(",")) <= names and "," in label:
        raise InputError(f"--label names several columns. {ONE_LABEL} Train a model for each.")
    table = headed_by(table, label, request.header)
    if label is None and table.y is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {table.where} has: "
            f"{listed(table.names)}."
        )
    if label is not None:
        if table.find(label) is None and label.isdecimal() and int(label) < len(table.names):
            label = table.names[int(label)]
        label = table.require(label, "Correct --label.")
    if person is not None:
        person = table.require(person, "Correct --group_column.")
        if person == label:
            raise InputError(f"{label!r} cannot be both the label and the person. Change one.")
    return _below_questions(dataclasses.replace(table, label=label, person=person), request)


def _below_questions(table: Table, request: ReadRequest) -> Table:
    """Leaves out the questions and the ImportIds that Qualtrics writes under the header.

    Questions with no such mark are refused, as one record could pass for them.
    """
    if not table.is_grid or request.version == 1 or len(table) < 3:
        return table
    first, second = ([column[int(row)] for column in table.columns] for row in table.rows[:2])
    has_ids = all(cell.startswith('{"ImportId":') for cell in second if cell)
    is_wording = not any(map(_is_value, first)) and not any(
        cell and table.column_at(position)[1:].equals(cell).any()
        for position, cell in enumerate(first)
    )
    if has_ids and is_wording:
        return dataclasses.replace(table, rows=table.rows[2:])
    has_label = table.label and not cells.is_missing(first[table.names.index(table.label)])
    if has_ids or (is_wording and has_label and len(table) >= _FEWEST_TO_JUDGE):
        rows = (
            f"rows {table.number(0)} and {table.number(1)}" if has_ids else f"row {table.number(0)}"
        )
        raise InputError(
            f"{table.where} seems to have more than one row of headings. Give each column its name "
            f"in the first, and delete {rows}. If that is a record, move it down."
        )
    return table


def with_roles(table: Table, request: ReadRequest) -> Table:
    """Gives a table the label and the person of the request, unless it has its own."""
    label = table.label or (request.label if table.y is None else None)
    return dataclasses.replace(table, label=label, person=table.person or request.person)


def headed_by(table: Table, label: str | None, header: str | None) -> Table:
    """Finds the header by the label's name. A label that is a position means there is none."""
    _require_rows(table)
    if not table.is_grid:
        return _with_header(table, table.names, None)
    first = _first_full_row(table)
    positions = tuple(map(str, range(_width(table))))
    if label is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {table.where} begins with: "
            f"{listed(table.head[first])}. With no header, the columns are 0 to {positions[-1]}."
        )
    if header == "no" or (header is None and label.isdecimal()):
        if header is None and tuple(table.head[first]) == positions and len(positions) > 2:
            return _with_header(table, positions, first)
        # One more record above it must not turn such a header into a record.
        is_second = list(positions) in table.head[first + 1 : first + 2] and len(positions) > 2
        if header is None and (is_second or _looks_like_names(table, first)):
            raise InputError(
                f"--label={label} means that {table.where} has no header, but row "
                f"{_number(table, first + is_second)} looks like one. Give --label the column's "
                "name, or say --header=yes or --header=no."
            )
        return _with_header(table, positions, None)
    at = _row_naming(table, None if label.isdecimal() else [label])
    if at is None:
        raise InputError(
            f"{table.where} has no column {label!r}. It begins with: {listed(table.head[first])}. "
            f"Give --label a name from the header or, with no header, a position from 0 to "
            f"{positions[-1]}."
        )
    if _follows_records(table, at):
        raise InputError(
            f"{table.where}, row {_number(table, at)} holds {label!r}, but the rows above it look "
            "like records. Give --label a name from the header or, with no header, a position "
            f"from 0 to {positions[-1]}. If that row is the header, remove the rows above it."
        )
    if header is None and _looks_like_a_record(table, at, label):
        raise InputError(
            f"{table.where}, row {_number(table, at)} holds {label!r} but looks like a record, not "
            "a header, and column names are made public. With no header, give --label a position "
            f"from 0 to {positions[-1]}. If it is the header, say --header=yes."
        )
    return _with_header(table, table.head[at], at)


def known_table(table: Table, schema: Schema, request: ReadRequest) -> Table:
    """Finds the header by the inputs' names; else takes the layout that has the file's width."""
    inputs, header = [column.name for column in schema.columns], request.header
    layouts = [schema.file_columns, [n for n in schema.file_columns if n != schema.label], inputs]
    _require_rows(table)
    if not table.is_grid:
        return _with_header(table, table.names, None)
    first = _first_full_row(table)
    words = [name for name in inputs if math.isnan(cells.number_of(name))]
    at = _row_naming(table, words)
    if at is None and (header == "yes" or _lists_positions(table.head[first], layouts[0], inputs)):
        at = first
    if at is not None and header != "no":
        return _below_questions(_with_header(table, table.head[at], at), request)
    if header is None and not words and _looks_like_names(table, first):
        raise InputError(
            f"The model was trained on a table with no header, but {table.where}, row "
            f"{_number(table, first)} looks like one. Remove that row."
        )
    # Positions are trusted for named columns only on request: the order could be another.
    layout = next((names for names in layouts if len(names) == _width(table)), None)
    if layout is None or (words and header != "no"):
        raise InputError(
            f"{table.where} has {_width(table)} columns and no header with the model's columns: "
            f"{listed(inputs)}. Add that header, or give the training file's "
            f"{len(layouts[0])} columns in their order and say --header=no."
        )
    return _with_header(table, layout, None)


def _require_rows(table: Table) -> None:
    if not (table.head if table.is_grid else len(table)):
        raise InputError(f"{table.where} has no rows. Check that it was saved whole.")


def _number(table: Table, at: int) -> int:
    return int(table.numbers[table.head_rows[at]])


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _width(table: Table) -> int:
    widths = collections.Counter(len(row) for row in table.head[:HEAD_ROWS])
    return max(widths, key=lambda width: (widths[width] * width, width))


def _first_full_row(table: Table) -> int:
    """Skips comments and titles: rows of one cell, or of a few in a wide table."""
    width = _width(table)
    return next(
        i for i, row in enumerate(table.head) if len(row) > min(width - 1, max(1, width / 4))
    )


def _row_naming(table: Table, names: Sequence[str] | None) -> int | None:
    """Returns the first row that is not just a title and holds the most of `names`, if given."""
    head = table.head[:HEAD_ROWS]
    widths, keys = sorted(map(_filled, head)), set(map(cells.name_key, names or ()))
    hits = [len(keys & set(map(cells.name_key, row))) if names is not None else 1 for row in head]

    def first_beyond(width: float) -> int | None:
        kept = [count * (_filled(row) > width) for count, row in zip(hits, head, strict=True)]
        return kept.index(max(kept)) if max(kept) else None

    # A title fills at most half of the cells that the median row does. A few records can move the
    # median, so the widths on either side of it must give the same answer.
    middle, reach = len(head) // 2, min(evidence.MANY, len(head) // 4)
    at = first_beyond(widths[middle] / 2)
    if any(first_beyond(widths[middle + step] / 2) != at for step in (-reach, reach)):
        raise InputError(f"{table.where} has no clear header. Remove the title rows above it.")
    return at


def _is_value(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d+[-/.]\d+[-/.]\d+.*", cell) is not None


def _looks_like_names(table: Table, at: int) -> bool:
    """Whether a row has words above all the columns that are numeric below it."""
    below = itertools.zip_longest(*table.head[at + 1 : at + HEAD_ROWS], fillvalue="")
    tops = [
        top
        for top, column in zip(table.head[at], below, strict=False)
        if not cells.is_missing(top) and sum(map(_is_value, column)) > len(column) / 2
    ]
    return bool(tops) and not any(map(_is_value, tops))


def _lists_positions(row: Sequence[str], positions: Sequence[str], inputs: Sequence[str]) -> bool:
    """Whether a row is a header of numbers. Only a long one may be in another order."""
    names = [cell for cell in row if cell]
    is_complete = set(inputs) <= set(names) and len(set(names)) == len(names) > 2
    return is_complete and (len(inputs) > 5 or names == [p for p in positions if p in names])


def _follows_records(table: Table, at: int) -> bool:
    """Whether the rows above one are more than titles, export details and groups of columns."""
    width = _filled(table.head[at])
    full = [row for row in table.head[:at] if _filled(row) >= width]
    if width <= 2:  # Details like "Exported,2024-01-31" are as wide as this table.
        return len(full) > 6
    return len(full) > 2 or any(_is_value(cell) for row in full for cell in row)


def _looks_like_a_record(table: Table, at: int, label: str) -> bool:
    row = table.head[at]
    # Numbers are names only as a rising series, like years or pixel positions.
    series = [cells.number_of(cell) for cell in row if _is_value(cell)]
    steps = np.diff(series)
    is_count = (steps == 1).all() and (len(series) > 2 or series[:1] in ([], [0]))
    is_years = len(series) > 1 and all(number in range(1900, 2100) for number in series)
    if not (is_count or ((steps > 0).all() and (is_years or len(series) > 8))):
        return True
    is_other = ~_copies_of(table, at)
    is_other[: table.head_rows[at]] = False
    recurring = [
        cells.name_key(name)
        for i, name in enumerate(row)
        if name and not _is_value(name) and (table.columns[i].equals(name) & is_other).any()
    ]
    return len(recurring) > 1 or cells.name_key(label) in recurring


def _with_header(table: Table, header: Sequence[str], at: int | None) -> Table:
    names = tuple("" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header)
    repeated = [name for name, n in collections.Counter(names).items() if name and n > 1]
    if repeated:
        raise InputError(f"{table.where} has two columns named {repeated[0]!r}. Rename one.")
    if not table.is_grid:
        return dataclasses.replace(table, names=names)
    is_record = table.ends > 0
    is_record[: table.head_rows[_first_full_row(table) if at is None else at]] = False
    if at is not None:
        is_record[table.head_rows[at]] = False
        if not _is_value(header[-1]):
            is_record &= ~_copies_of(table, at)
    if at is not None and _has_row_names(table, is_record, len(names)):
        names = ("", *names)
    least = max((i + 1 for i, name in enumerate(names) if name), default=0)
    is_short = is_record & (table.lengths < least)
    is_record[is_short] = ~cells.matches(table.columns[0][is_short].texts(), _REMARK)
    if (is_odd := is_record & (is_short | (table.ends > len(names)))).any():
        row = is_odd.argmax()
        raise InputError(
            f"{table.where}, row {table.numbers[row]} has {table.lengths[row]} cells, but the "
            f"table has {least} columns. Check that the file is not cut off, remove any notes, and "
            "quote cells that hold the separator."
        )
    if not is_record.any():
        raise InputError(f"{table.where} has a header but no rows. Check that it was saved whole.")
    return dataclasses.replace(table, names=names, rows=np.flatnonzero(is_record))


def _has_row_names(table: Table, is_record: np.ndarray, width: int) -> bool:
    """Whether each record opens with a name of its own that the header lacks, as R writes them."""
    if table.separator not in (" ", "\t") or not (table.ends[is_record] == width + 1).all():
        return False
    return len(table.columns[0][is_record].arrow().unique()) == is_record.sum() > 1


def _copies_of(table: Table, at: int) -> np.ndarray:
    """Marks the rows that equal one of the head, as the header does in files that were joined."""
    is_copy = table.lengths == len(table.head[at])
    for column, cell in zip(table.columns, table.head[at], strict=False):
        if is_copy.sum() > 1:
            is_copy &= column.equals(cell)
    return is_copy

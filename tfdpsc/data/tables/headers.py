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
_is_value = re.compile(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d+[-/.]\d+[-/.]\d+.*").fullmatch
# Among fewer records, any row may be unlike all the others.
FEWEST_TO_JUDGE = 20


def training_table(table: Table, request: ReadRequest) -> Table:
    """Finds the header, and the table's own names for the label and the person."""
    table = with_roles(table, request)
    label, person = table.label, table.person
    names = set(itertools.chain(*table.head) if table.is_grid else table.names)
    if label is None and table.y is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {table.where} begins with: "
            f"{listed(table.head[_first_full_row(table)] if table.is_grid else table.names)}."
        )
    if label and label not in names and set(label.split(",")) <= names:
        raise InputError(f"--label names several columns. {ONE_LABEL} Train a model for each.")
    table = headed_by(table, label or "", request.header)
    if label is not None:
        if table.find(label) is None and label.isdecimal() and int(label) < len(table.names):
            label = table.names[int(label)]
        label = table.require(label, "Correct --label.")
    if person is not None and (person := table.require(person, "Correct --group_column.")) == label:
        raise InputError(f"{label!r} cannot be both the label and the person. Change one.")
    return _below_questions(dataclasses.replace(table, label=label, person=person), request)


def with_roles(table: Table, request: ReadRequest) -> Table:
    """Gives a table the label and the person of the request, unless it has its own."""
    label = table.label or (request.label if table.y is None else None)
    return dataclasses.replace(table, label=label, person=table.person or request.person)


def headed_by(table: Table, label: str, header: str | None) -> Table:
    """Finds the header by the label's name. A label that is a position means there is none."""
    if not table.is_grid:
        return _with_header(table, table.names, None)
    head, first = table.head, _first_full_row(table)
    positions = list(map(str, range(_width(table))))
    if header == "no":
        return _with_header(table, positions, None)
    if header is None and label.isdecimal():
        # One more record above a header of positions must not turn it into a record.
        is_numbered = [row == positions and len(row) > 2 for row in head[first : first + 2]]
        if is_numbered[0] or not (is_numbered[-1] or _looks_like_names(table, first)):
            return _with_header(table, positions, first if is_numbered[0] else None)
        problem = f"is taken to have no header, but row {table.number(first + is_numbered[-1])} "
        problem += "looks like one"
    elif (at := _row_naming(table, None if label.isdecimal() else [label])) is None:
        problem = f"has no column {label!r}. It begins with: {listed(head[first])}"
    elif _follows_records(table, at):
        problem = f"has {label!r} in row {table.number(at)}, but the rows above look like records"
    elif header is None and _looks_like_a_record(table, at, label):
        problem = f"has {label!r} in row {table.number(at)}, but that looks like a record"
    else:
        return _with_header(table, head[at], at)
    raise InputError(
        f"{table.where} {problem}. Give --label a name from the header or, with no header, a "
        f"position from 0 to {positions[-1]}. Column names are made public, so where that is "
        "unclear, remove the rows above the header and say --header=yes, or say --header=no."
    )


def known_table(table: Table, schema: Schema, request: ReadRequest) -> Table:
    """Finds the header by the inputs' names; else takes the layout that has the file's width."""
    if not table.is_grid:
        return _with_header(table, table.names, None)
    inputs, header = [column.name for column in schema.columns], request.header
    layouts = [schema.file_columns, [n for n in schema.file_columns if n != schema.label], inputs]
    words = [name for name in inputs if math.isnan(cells.number_of(name))]
    first, at = _first_full_row(table), _row_naming(table, words)
    if at is None and (header == "yes" or _lists_positions(table.head[first], layouts[0], inputs)):
        at = first
    if at is not None and header != "no":
        return _below_questions(_with_header(table, table.head[at], at), request)
    layout = next((names for names in layouts if len(names) == _width(table)), None)
    # Positions are trusted for named columns only on request: the order could be another.
    if layout is None or (header != "no" and (words or _looks_like_names(table, first))):
        raise InputError(
            f"{table.where} has {_width(table)} columns and no header with the model's columns: "
            f"{listed(inputs)}. Give it that header, or else none, the training file's "
            f"{len(layouts[0])} columns in their order, and --header=no."
        )
    return _with_header(table, layout, None)


def _below_questions(table: Table, request: ReadRequest) -> Table:
    """Leaves out the questions and the ImportIds that Qualtrics writes under the header.

    Questions with no such mark are refused, as one record could pass for them.
    """
    if not table.is_grid or request.version == 1 or len(table) < 3:
        return table
    first = table.row(0)
    has_ids = all(cell.startswith('{"ImportId":') for cell in table.row(1) if cell)
    is_wording = not any(map(_is_value, first)) and not any(
        cell and table.column(position)[1:].equals(cell).any()
        for position, cell in enumerate(first)
    )
    if has_ids and is_wording:
        return dataclasses.replace(table, rows=table.rows[2:])
    has_label = table.label and not cells.is_missing(first[table.names.index(table.label)])
    if has_ids or (is_wording and has_label and len(table) >= FEWEST_TO_JUDGE):
        rows = " and ".join(str(table.number(row)) for row in range(1 + has_ids))
        raise InputError(
            f"{table.where} seems to have more than one row of headings. Give each column its name "
            f"in the first, and delete row{'s' * has_ids} {rows}. If it is a record, move it down."
        )
    return table


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _width(table: Table) -> int:
    widths = collections.Counter(len(row) for row in table.head[:HEAD_ROWS])
    return max(widths, key=lambda width: (widths[width] * width, width))


def _first_full_row(table: Table) -> int:
    """Skips comments and titles: rows of one cell, or of a few in a wide table."""
    longest_title = min(_width(table) - 1, max(1, _width(table) / 4))
    return next(i for i, row in enumerate(table.head) if len(row) > longest_title)


def _row_naming(table: Table, names: Sequence[str] | None) -> int | None:
    """Returns the first row that is not just a title and holds the most of `names`, if given."""
    head, keys = table.head[:HEAD_ROWS], set(map(cells.name_key, names or ()))
    hits = [len(keys & set(map(cells.name_key, row))) if names is not None else 1 for row in head]
    widths = np.array(list(map(_filled, head)))
    # A title fills at most half of the cells that the median row does. A few records can move the
    # median, so the widths on either side of it must give the same answer.
    middle, reach = len(head) // 2, min(evidence.MANY, len(head) // 4)
    medians = np.sort(widths)[[middle - reach, middle, middle + reach]]
    kept = [(widths > median / 2) * hits for median in medians]
    answers = {int(counts.argmax()) if counts.any() else None for counts in kept}
    if len(answers) > 1:
        raise InputError(f"{table.where} has no clear header. Remove the title rows above it.")
    return answers.pop()


def _looks_like_names(table: Table, at: int) -> bool:
    """Whether a row has words above all the columns that are numeric below it."""
    below = itertools.zip_longest(*table.head[at + 1 : at + HEAD_ROWS], fillvalue="")
    tops = [
        top
        for top, column in zip(table.head[at], below, strict=False)
        if not cells.is_missing(top) and len(list(filter(_is_value, column))) > len(column) / 2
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
    is_other[: table.rows[at]] = False
    recurring = [
        cells.name_key(name)
        for i, name in enumerate(row)
        if name and not _is_value(name) and (table.columns[i].equals(name) & is_other).any()
    ]
    return len(recurring) > 1 or cells.name_key(label) in recurring


def _with_header(table: Table, header: Sequence[str], at: int | None) -> Table:
    """Names the columns, and keeps the records below row `at`, which holds the names, if any."""
    names = tuple("" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header)
    if repeated := [name for name, n in collections.Counter(names).items() if name and n > 1]:
        raise InputError(f"{table.where} has two columns named {repeated[0]!r}. Rename one.")
    if not table.is_grid:
        return dataclasses.replace(table, names=names)
    rows = table.rows[_first_full_row(table) if at is None else at + 1 :]
    if at is not None and not _is_value(header[-1]):
        rows = rows[~_copies_of(table, at)[rows]]
    # R opens each record with a name of its own, for which the header has no cell.
    is_longer = table.separator in (" ", "\t") and (table.ends[rows] == len(names) + 1).all()
    if at is not None and is_longer and len(table.columns[0][rows].distinct()) == len(rows) > 1:
        names = ("", *names)
    least = max((i + 1 for i, name in enumerate(names) if name), default=0)
    rows = rows[~((table.lengths < least) & table.columns[0].matches(_REMARK))[rows]]
    if len(odd := rows[(table.lengths[rows] < least) | (table.ends[rows] > len(names))]):
        raise InputError(
            f"{table.where}, row {table.numbers[odd[0]]} has {table.lengths[odd[0]]} cells, but "
            f"the table has {least} columns. Check that the file is not cut off, remove any notes, "
            "and quote cells that hold the separator."
        )
    return dataclasses.replace(table, names=names, rows=rows)


def _copies_of(table: Table, at: int) -> np.ndarray:
    """Marks the rows that equal one of the head, as the header does in files that were joined."""
    is_copy = table.lengths == len(table.head[at])
    for column, cell in zip(table.columns, table.head[at], strict=False):
        if is_copy.sum() > 1:
            is_copy &= column.equals(cell)
    return is_copy

"""Finds a table's header and its data rows.

Column names are shipped, so a row becomes the header only if it holds a name that the user or the
model gave, and nothing about it suggests a record.
"""

import collections
import itertools
import math
import re
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells, evidence
from tfdpsc.data.tables.raw_table import HEAD_ROWS, RawTable
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_REMARK = r"^(#.*|```.*|\(\d+ rows?( affected)?\)|\x1a)$"


def training_table(raw: RawTable, label: str | None, header: str | None) -> Table:
    """Finds the header by the label's name. A label that is a position means there is none."""
    _require_rows(raw)
    if raw.names is not None:
        return _table(raw, raw.names, None)
    first = _first_full_row(raw)
    positions = tuple(map(str, range(_width(raw))))
    if label is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {raw.where} begins with: "
            f"{listed(raw.head[first])}. With no header, the columns are 0 to {positions[-1]}."
        )
    if header == "no" or (header is None and label.isdecimal()):
        if header is None and tuple(raw.head[first]) == positions and len(positions) > 2:
            return _table(raw, positions, first)
        # One more record above it must not turn such a header into a record.
        is_second = list(positions) in raw.head[first + 1 : first + 2] and len(positions) > 2
        if header is None and (is_second or _looks_like_names(raw, first)):
            raise InputError(
                f"--label={label} means that {raw.where} has no header, but row "
                f"{_number(raw, first + is_second)} looks like one. Give --label the column's "
                "name, or say --header=yes or --header=no."
            )
        return _table(raw, positions, None)
    at = _row_naming(raw, None if label.isdecimal() else [label])
    if at is None:
        raise InputError(
            f"{raw.where} has no column {label!r}. It begins with: {listed(raw.head[first])}. "
            f"Give --label a name from the header or, with no header, a position from 0 to "
            f"{positions[-1]}."
        )
    if _follows_records(raw, at):
        raise InputError(
            f"{raw.where}, row {_number(raw, at)} holds {label!r}, but the rows above it look "
            "like records. Give --label a name from the header or, with no header, a position "
            f"from 0 to {positions[-1]}. If that row is the header, remove the rows above it."
        )
    if header is None and _looks_like_a_record(raw, at, label):
        raise InputError(
            f"{raw.where}, row {_number(raw, at)} holds {label!r} but looks like a record, not a "
            "header, and column names are made public. With no header, give --label a position "
            f"from 0 to {positions[-1]}. If it is the header, say --header=yes."
        )
    return _table(raw, raw.head[at], at)


def known_table(
    raw: RawTable, inputs: Sequence[str], layouts: Sequence[Sequence[str]], header: str | None
) -> Table:
    """Finds the header by the `inputs`' names; else takes the layout that has the file's width."""
    _require_rows(raw)
    if raw.names is not None:
        return _table(raw, raw.names, None)
    first = _first_full_row(raw)
    words = [name for name in inputs if math.isnan(cells.number_of(name))]
    at = _row_naming(raw, words)
    if at is None and (header == "yes" or _lists_positions(raw.head[first], layouts[0], inputs)):
        at = first
    if at is not None and header != "no":
        return _table(raw, raw.head[at], at)
    if header is None and not words and _looks_like_names(raw, first):
        raise InputError(
            f"The model was trained on a table with no header, but {raw.where}, row "
            f"{_number(raw, first)} looks like one. Remove that row."
        )
    # Positions are trusted for named columns only on request: the order could be another.
    layout = next((names for names in layouts if len(names) == _width(raw)), None)
    if layout is None or (words and header != "no"):
        raise InputError(
            f"{raw.where} has {_width(raw)} columns and no header with the model's columns: "
            f"{listed(inputs)}. Add that header, or give the training file's "
            f"{len(layouts[0])} columns in their order and say --header=no."
        )
    return _table(raw, layout, None)


def _require_rows(raw: RawTable) -> None:
    if not (len(raw.numbers) if raw.names is not None else raw.head):
        raise InputError(f"{raw.where} has no rows. Check that it was saved whole.")


def _number(raw: RawTable, at: int) -> int:
    return int(raw.numbers[raw.head_rows[at]])


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _width(raw: RawTable) -> int:
    widths = collections.Counter(len(row) for row in raw.head[:HEAD_ROWS])
    return max(widths, key=lambda width: (widths[width] * width, width))


def _first_full_row(raw: RawTable) -> int:
    """Skips comments and titles: rows of one cell, or of a few in a wide table."""
    width = _width(raw)
    return next(i for i, row in enumerate(raw.head) if len(row) > min(width - 1, max(1, width / 4)))


def _row_naming(raw: RawTable, names: Sequence[str] | None) -> int | None:
    """Returns the first row that is not just a title and holds the most of `names`, if given."""
    head = raw.head[:HEAD_ROWS]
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
        raise InputError(f"{raw.where} has no clear header. Remove the title rows above it.")
    return at


def _is_value(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d+[-/.]\d+[-/.]\d+.*", cell) is not None


def _looks_like_names(raw: RawTable, at: int) -> bool:
    """Whether a row has words above all the columns that are numeric below it."""
    below = itertools.zip_longest(*raw.head[at + 1 : at + HEAD_ROWS], fillvalue="")
    tops = [
        top
        for top, column in zip(raw.head[at], below, strict=False)
        if not cells.is_missing(top) and sum(map(_is_value, column)) > len(column) / 2
    ]
    return bool(tops) and not any(map(_is_value, tops))


def _lists_positions(row: Sequence[str], positions: Sequence[str], inputs: Sequence[str]) -> bool:
    """Whether a row is a header of numbers. Only a long one may be in another order."""
    names = [cell for cell in row if cell]
    is_complete = set(inputs) <= set(names) and len(set(names)) == len(names) > 2
    return is_complete and (len(inputs) > 5 or names == [p for p in positions if p in names])


def _follows_records(raw: RawTable, at: int) -> bool:
    """Whether the rows above one are more than titles, export details and groups of columns."""
    width = _filled(raw.head[at])
    full = [row for row in raw.head[:at] if _filled(row) >= width]
    if width <= 2:  # Details like "Exported,2024-01-31" are as wide as this table.
        return len(full) > 6
    return len(full) > 2 or any(_is_value(cell) for row in full for cell in row)


def _looks_like_a_record(raw: RawTable, at: int, label: str) -> bool:
    row = raw.head[at]
    # Numbers are names only as a rising series, like years or pixel positions.
    series = [cells.number_of(cell) for cell in row if _is_value(cell)]
    steps = np.diff(series)
    is_count = (steps == 1).all() and (len(series) > 2 or series[:1] in ([], [0]))
    is_years = len(series) > 1 and all(number in range(1900, 2100) for number in series)
    if not (is_count or ((steps > 0).all() and (is_years or len(series) > 8))):
        return True
    is_other = ~_copies_of(raw, at)
    is_other[: raw.head_rows[at]] = False
    recurring = [
        cells.name_key(name)
        for i, name in enumerate(row)
        if name and not _is_value(name) and (raw.columns[i].equals(name) & is_other).any()
    ]
    return len(recurring) > 1 or cells.name_key(label) in recurring


def _table(raw: RawTable, header: Sequence[str], at: int | None) -> Table:
    names = tuple("" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header)
    repeated = [name for name, n in collections.Counter(names).items() if name and n > 1]
    if repeated:
        raise InputError(f"{raw.where} has two columns named {repeated[0]!r}. Rename one.")
    if raw.names is not None:
        return Table(raw, names, np.arange(len(raw.numbers)))
    is_record = raw.ends > 0
    is_record[: raw.head_rows[_first_full_row(raw) if at is None else at]] = False
    if at is not None:
        is_record[raw.head_rows[at]] = False
        if not _is_value(header[-1]):
            is_record &= ~_copies_of(raw, at)
    if at is not None and _has_row_names(raw, is_record, len(names)):
        names = ("", *names)
    least = max((i + 1 for i, name in enumerate(names) if name), default=0)
    is_short = is_record & (raw.lengths < least)
    is_record[is_short] = ~cells.matches(raw.columns[0][is_short].texts(), _REMARK)
    if (is_odd := is_record & (is_short | (raw.ends > len(names)))).any():
        row = is_odd.argmax()
        raise InputError(
            f"{raw.where}, row {raw.numbers[row]} has {raw.lengths[row]} cells, but the table has "
            f"{least} columns. Check that the file is not cut off, remove any notes, and quote "
            "cells that hold the separator."
        )
    if not is_record.any():
        raise InputError(f"{raw.where} has a header but no rows. Check that it was saved whole.")
    return Table(raw, names, np.flatnonzero(is_record))


def _has_row_names(raw: RawTable, is_record: np.ndarray, width: int) -> bool:
    """Whether each record opens with a name of its own that the header lacks, as R writes them."""
    if raw.separator not in (" ", "\t") or not (raw.ends[is_record] == width + 1).all():
        return False
    return len(raw.columns[0][is_record].arrow().unique()) == is_record.sum() > 1


def _copies_of(raw: RawTable, at: int) -> np.ndarray:
    """Marks the rows that equal one of the head, as the header does in files that were joined."""
    is_copy = raw.lengths == len(raw.head[at])
    for column, cell in zip(raw.columns, raw.head[at], strict=False):
        if is_copy.sum() > 1:
            is_copy &= column.equals(cell)
    return is_copy

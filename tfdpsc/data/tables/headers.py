"""Finds a grid's header and its data rows.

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

from tfdpsc.data import cells
from tfdpsc.data.tables.table_files import HEAD_ROWS, RawTable
from tfdpsc.errors import InputError

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.I)
_REMARK = re.compile(r"#.*|```.*|\(\d+ rows?( affected)?\)|\x1a")


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named columns of cells. A column without a name has the name ""."""

    grid: RawTable
    names: tuple[str, ...]
    body: np.ndarray
    numbers: np.ndarray

    def find(self, name: str) -> str | None:
        """Returns the table's spelling of a name, whatever its case, spaces or underscores."""
        if name and name in self.names:
            return name
        matches = [own for own in self.names if own and cells.name_key(own) == cells.name_key(name)]
        return matches[0] if len(matches) == 1 else None

    def require(self, name: str, cure: str) -> str:
        """Like `find`, but refuses a name that is not there."""
        found = self.find(name)
        if found is None:
            raise InputError(
                f"{self.grid.where} has no column {name!r}. Its columns are "
                f"{listed(self.names)}. {cure}"
            )
        return found

    def column(self, name: str) -> np.ndarray:
        """Returns the cells under one of `names`."""
        return self.body[:, self.names.index(name)]

    def place(self, row: int, name: str) -> str:
        """Names a cell in a message."""
        return f"{self.grid.where}, row {self.numbers[row]}, column {name!r}"

    def ends_with_totals(self) -> bool:
        """Whether the last row is a word like "Total", which no other row has, and numbers."""
        filled = np.flatnonzero(self.body[-1] != "")
        if self.grid.names is not None or len(self.body) < 3 or not filled.size:
            return False
        word, *rest = self.body[-1, filled]
        is_total = _TOTAL.fullmatch(word) and not any(cell[0].isalpha() for cell in rest)
        return bool(is_total) and word not in self.body[:-1, filled[0]]

    def keep(self, rows: np.ndarray | slice) -> "Table":
        """Returns the table with only these rows."""
        return dataclasses.replace(self, body=self.body[rows], numbers=self.numbers[rows])


def listed(names: Sequence[str]) -> str:
    """Lists names in a message."""
    return ", ".join(name[:40] for name in names[:25]) + (", …" if len(names) > 25 else "")


def training_table(grid: RawTable, label: str | None, header: str | None) -> Table:
    """Finds the header by the label's name. A label that is a position means there is none."""
    _require_rows(grid)
    if grid.names is not None:
        return _table(grid, grid.names, None)
    first = _first_full_row(grid)
    positions = tuple(map(str, range(_width(grid))))
    if label is None:
        raise InputError(
            f"Name the column that holds the classes with --label. {grid.where} begins with: "
            f"{listed(grid.rows[first])}. With no header, the columns are 0 to {positions[-1]}."
        )
    if header == "no" or (header is None and label.isdecimal()):
        if header is None and tuple(grid.rows[first]) == positions and len(positions) > 2:
            return _table(grid, positions, first)
        if header is None and _looks_like_names(grid, first):
            raise InputError(
                f"--label={label} means that {grid.where} has no header, but row "
                f"{grid.numbers[first]} looks like one. Give --label the column's name, or say "
                "--header=yes or --header=no."
            )
        return _table(grid, positions, None)
    at = _row_naming(grid, None if label.isdecimal() else [label])
    if at is None:
        raise InputError(
            f"{grid.where} has no column {label!r}. It begins with: {listed(grid.rows[first])}. "
            f"Give --label a name from the header or, with no header, a position from 0 to "
            f"{positions[-1]}."
        )
    if _follows_records(grid, at):
        raise InputError(
            f"{grid.where}, row {grid.numbers[at]} holds {label!r}, but the rows above it look "
            "like records. Give --label a name from the header or, with no header, a position "
            f"from 0 to {positions[-1]}. If that row is the header, remove the rows above it."
        )
    if header is None and _looks_like_a_record(grid, at, label):
        raise InputError(
            f"{grid.where}, row {grid.numbers[at]} holds {label!r} but looks like a record, not a "
            "header, and column names are made public. With no header, give --label a position "
            f"from 0 to {positions[-1]}. If it is the header, say --header=yes."
        )
    return _table(grid, grid.rows[at], at)


def known_table(
    grid: RawTable, inputs: Sequence[str], layouts: Sequence[Sequence[str]], header: str | None
) -> Table:
    """Finds the header by the `inputs`' names; else takes the layout that has the file's width."""
    _require_rows(grid)
    if grid.names is not None:
        return _table(grid, grid.names, None)
    first = _first_full_row(grid)
    words = [name for name in inputs if math.isnan(cells.number_of(name))]
    at = _row_naming(grid, words)
    if at is None and (header == "yes" or _lists_positions(grid.rows[first], layouts[0], inputs)):
        at = first
    if at is not None and header != "no":
        return _table(grid, grid.rows[at], at)
    if header is None and not words and _looks_like_names(grid, first):
        raise InputError(
            f"The model was trained on a table with no header, but {grid.where}, row "
            f"{grid.numbers[first]} looks like one. Remove that row."
        )
    # Positions are trusted for named columns only on request: the order could be another.
    layout = next((names for names in layouts if len(names) == _width(grid)), None)
    if layout is None or (words and header != "no"):
        raise InputError(
            f"{grid.where} has {_width(grid)} columns and no header with the model's columns: "
            f"{listed(inputs)}. Add that header, or give the training file's "
            f"{len(layouts[0])} columns in their order and say --header=no."
        )
    return _table(grid, layout, None)


def _require_rows(grid: RawTable) -> None:
    if not grid.rows:
        raise InputError(f"{grid.where} has no rows. Check that it was saved whole.")


def _filled(row: Sequence[str]) -> int:
    return sum(map(bool, row))


def _width(grid: RawTable) -> int:
    widths = collections.Counter(len(row) for row in grid.rows[:HEAD_ROWS])
    return max(widths, key=lambda width: (widths[width] * width, width))


def _first_full_row(grid: RawTable) -> int:
    """Skips comments and titles: rows of one cell, or of a few in a wide table."""
    width = _width(grid)
    return next(
        i for i, row in enumerate(grid.rows) if len(row) > min(width - 1, max(1, width / 4))
    )


def _row_naming(grid: RawTable, names: Sequence[str] | None) -> int | None:
    """Returns the first row that is not just a title and holds the most of `names`, if given."""
    head = grid.rows[:HEAD_ROWS]
    least = sorted(map(_filled, head))[len(head) // 2] / 2
    if names is None:
        return next(i for i, row in enumerate(head) if _filled(row) > least)
    keys = set(map(cells.name_key, names))
    hits = [len(keys & set(map(cells.name_key, row))) * (_filled(row) > least) for row in head]
    return hits.index(max(hits)) if max(hits) else None


def _is_value(cell: str) -> bool:
    return re.fullmatch(r"[+-]?[\d.,]*\d([eE][+-]?\d+)?|\d+[-/.]\d+[-/.]\d+.*", cell) is not None


def _looks_like_names(grid: RawTable, at: int) -> bool:
    """Whether a row has words above all the columns that are numeric below it."""
    below = itertools.zip_longest(*grid.rows[at + 1 : at + HEAD_ROWS], fillvalue="")
    tops = [
        top
        for top, column in zip(grid.rows[at], below, strict=False)
        if not cells.is_missing(top) and sum(map(_is_value, column)) > len(column) / 2
    ]
    return bool(tops) and not any(map(_is_value, tops))


def _lists_positions(row: Sequence[str], positions: Sequence[str], inputs: Sequence[str]) -> bool:
    """Whether a row is a header of numbers. Only a long one may be in another order."""
    names = [cell for cell in row if cell]
    is_complete = set(inputs) <= set(names) and len(set(names)) == len(names) > 2
    return is_complete and (len(inputs) > 5 or names == [p for p in positions if p in names])


def _follows_records(grid: RawTable, at: int) -> bool:
    """Whether the rows above one are more than titles, export details and groups of columns."""
    width = _filled(grid.rows[at])
    full = [row for row in grid.rows[:at] if _filled(row) >= width]
    if width <= 2:  # Details like "Exported,2024-01-31" are as wide as this table.
        return len(full) > 6
    return len(full) > 2 or any(_is_value(cell) for row in full for cell in row)


def _looks_like_a_record(grid: RawTable, at: int, label: str) -> bool:
    row = grid.rows[at]
    # Numbers are names only as a rising series, like years or pixel positions.
    series = [cells.number_of(cell) for cell in row if _is_value(cell)]
    steps = np.diff(series)
    is_count = (steps == 1).all() and (len(series) > 2 or series[:1] in ([], [0]))
    is_years = len(series) > 1 and all(number in range(1900, 2100) for number in series)
    if not (is_count or ((steps > 0).all() and (is_years or len(series) > 8))):
        return True
    others = [other for other in grid.rows if other != row]
    recurring = [
        cells.name_key(name)
        for i, name in enumerate(row)
        if name and not _is_value(name) and any(o[i : i + 1] == [name] for o in others[at:])
    ]
    return len(recurring) > 1 or cells.name_key(label) in recurring


def _table(grid: RawTable, header: Sequence[str], at: int | None) -> Table:
    names = tuple("" if re.fullmatch(r"Unnamed: \d+", name) else name for name in header)
    repeated = [name for name, n in collections.Counter(names).items() if name and n > 1]
    if repeated:
        raise InputError(f"{grid.where} has two columns named {repeated[0]!r}. Rename one.")
    start = _first_full_row(grid) if at is None and grid.names is None else 0
    start = start if at is None else at + 1
    width = len(names)
    least = max((i + 1 for i, name in enumerate(names) if name), default=0)
    rows, numbers = [], []
    for row, number in zip(grid.rows[start:], grid.numbers[start:], strict=True):
        is_remark = len(row) < least and _REMARK.fullmatch(row[0])
        if is_remark or (at is not None and row == grid.rows[at] and not _is_value(row[-1])):
            continue
        if len(row) < least or any(row[width:]):
            raise InputError(
                f"{grid.where}, row {number} has {len(row)} cells, but the table has {least} "
                "columns. Check that the file is not cut off, remove any notes, and quote cells "
                "that hold the separator."
            )
        rows.append(row if len(row) == width else (row + [""] * width)[:width])
        numbers.append(number)
    if not rows:
        raise InputError(f"{grid.where} has a header but no rows. Check that it was saved whole.")
    return Table(grid, names, np.array(rows, dtype=object), np.array(numbers))

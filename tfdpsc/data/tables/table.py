"""A table's cells, as every reader of tables hands them over.

A table is read in a straight line: cells (here), header and roles (`headers`), the conventions for
numbers and dates (`notation`), records (`datasets`). Readers give blocks of rows, and every later
step takes one column at a time.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, labels, limits, storage
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.errors import InputError

# How far down a header, and the evidence for a separator, are looked for.
HEAD_ROWS = 100
BLOCK_CELLS = 1 << 20
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.I)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns of cells, their names, and the rows that are records.

    Attributes:
        where: How messages name the table.
        columns: Equally long columns. A short row is filled up with empty cells.
        numbers: Each row's number in messages: its line, or its row in the sheet.
        rows: The indices of the rows that are records, rising.
        names: The header, in which a column may have the name "".
        is_grid: Whether titles and the header are among the rows, as in a text file or a sheet.
            `headers` then finds `names` and `rows`.
        lengths: In a grid, how many cells each row came with.
        ends: In a grid, each row's length up to its last cell that is not empty.
        separator: The separator of a text file.
        types: Each column's type, where the format declares it whatever the values are.
        facts: What the reader took as public.
        class_names: Public names that the data gives its classes.
        label: The label column.
        person: The column that names each row's person.
        y: The labels, if they come beside the table.
        groups: The people, likewise.
        others: Other values for each record that are no inputs, by name.
    """

    where: str
    columns: Sequence[CellArray]
    numbers: np.ndarray
    rows: np.ndarray
    names: tuple[str, ...] = ()
    is_grid: bool = False
    lengths: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    ends: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    separator: str | None = None
    types: tuple[str | None, ...] = ()
    facts: tuple[str, ...] = ()
    class_names: tuple[str, ...] | None = None
    label: str | None = None
    person: str | None = None
    y: Any = None
    groups: Any = None
    others: dict[str, CellArray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def head_rows(self) -> np.ndarray:
        """The indices of the first rows that are not empty: enough to find and judge a header."""
        return np.flatnonzero(self.ends)[: 2 * HEAD_ROWS]

    @functools.cached_property
    def head(self) -> list[list[str]]:
        """The cells of `head_rows`, row by row."""
        rows = self.head_rows
        columns = [column[: rows.max(initial=0) + 1][rows].tolist() for column in self.columns]
        return [
            [column[i] for column in columns[: self.lengths[row]]] for i, row in enumerate(rows)
        ]

    @property
    def is_unbroken(self) -> bool:
        """Whether no row between the first record and the last is left out."""
        return len(self) > 0 and self.rows[-1] - self.rows[0] + 1 == len(self)

    def number(self, row: int) -> int:
        """Returns a record's row number in the file."""
        return int(self.numbers[self.rows[row]])

    def find(self, name: str) -> str | None:
        """Returns the table's spelling of a name, whatever its case, spaces or underscores."""
        if name and name in self.names:
            return name
        matches = [n for n in self.names if n and cells.name_key(n) == cells.name_key(name)]
        return matches[0] if len(matches) == 1 else None

    def require(self, name: str, cure: str) -> str:
        """Like `find`, but refuses a name that is not there."""
        match = self.find(name)
        if match is None:
            raise InputError(
                f"{self.where} has no column {name!r}. Its columns are {listed(self.names)}. {cure}"
            )
        return match

    def column(self, name: str) -> CellArray:
        """Returns the cells under one of `names`."""
        return self.column_at(self.names.index(name))

    def column_at(self, position: int) -> CellArray:
        """Returns the cells of a column, with no copy if the table `is_unbroken`."""
        column = self.columns[position]
        return column[self.rows[0] : self.rows[-1] + 1] if self.is_unbroken else column[self.rows]

    def as_written(self, name: str) -> CellArray:
        """Like `column`, without `typed_cell`'s exponent, for cells that are not to be numbers."""
        column = self.column(name)
        if self.separator is not None or column.is_typed:
            return column
        is_marked = cells.matches(column.arrow(), r"^-?\d+\.\d{3}e0$")
        if not is_marked.any():
            return column
        return CellArray(cells.rewritten(column.arrow(), is_marked, lambda cell: cell[:-2]))

    def declared_type(self, name: str) -> str | None:
        """Returns the type that the file's format gives a column."""
        return self.types[self.names.index(name)] if self.types else None

    def with_blank_rows(self) -> "Table":
        """Adds the rows of empty cells between the header and the last record."""
        if not self.is_grid:
            return self
        above = np.flatnonzero(self.ends[: self.rows[0]]).max(initial=-1)
        is_blank = (self.ends == 0) & (self.lengths >= min(2, len(self.names)))
        blanks = above + 1 + np.flatnonzero(is_blank[above + 1 : self.rows[-1]])
        return dataclasses.replace(self, rows=np.union1d(self.rows, blanks))

    def place(self, row: int, name: str) -> str:
        """Names a cell in a message."""
        return f"{self.where}, row {self.number(row)}, column {name!r}"

    def ends_with_totals(self) -> bool:
        """Whether the last row is a word like "Total", which no other row has, and numbers."""
        if not self.is_grid or len(self) < 3:
            return False
        last = [column[int(self.rows[-1])] for column in self.columns]
        word, *rest = [cell for cell in last if cell] or [""]
        is_total = _TOTAL.fullmatch(word) and not any(cell[0].isalpha() for cell in rest)
        return bool(is_total) and not self.column_at(last.index(word))[:-1].equals(word).any()

    def people(self) -> np.ndarray | None:
        """Returns each record's person, if the table names any."""
        if self.person is None:
            return None if self.groups is None else labels.people_of(self.groups, self.where)
        name = self.require(self.person, "Add it, to say which rows belong to one person.")
        people = self.column(name).keys()
        if (people == "").any():
            place = self.place(int((people == "").argmax()), name)
            raise InputError(f"{place} is empty. Name every row's person, or remove the row.")
        return people


def listed(names: Sequence[str]) -> str:
    """Lists names in a message."""
    return ", ".join(name[:40] for name in names[:25]) + (", …" if len(names) > 25 else "")


def typed_cell(value: Any) -> str:
    """Writes a typed value, in a column that is text, so that it has only one reading."""
    text = cells.text_of(value)
    # As text, 1.234 could mean 1234.
    return text + "e0" if text[-4:-3] == "." and not isinstance(value, str | bytes) else text


def named_table(
    columns: Sequence[CellArray], names: Iterable[Any], where: str, **fields: Any
) -> Table:
    """Returns a table in which every row is a record. `fields` are any others of `Table`."""
    rows = np.arange(len(columns[0]) if columns else 0)
    return Table(where, columns, rows + 1, rows, tuple(cells.texts_of(names)), **fields)


def from_rows(
    rows: Iterable[tuple[int, Sequence[str]]],
    where: str,
    scratch: Path,
    names: Iterable[str] | None = None,
    expected: int = 0,
) -> Table:
    """Tidies numbered rows of any lengths, but for those of no cells. No `names` makes a grid.

    With a count of `expected` rows, a table that is too large is refused before it is read.
    """
    numbers, lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

    def blocks() -> Iterator[list[pa.Array]]:
        remaining, size = (row for row in rows if row[1]), HEAD_ROWS
        while block := list(itertools.islice(remaining, size)):
            numbers.append(np.array([number for number, _ in block]))
            lengths.append(np.array([len(row) for _, row in block]))
            width = int(lengths[-1].max())
            limits.check_table_size(expected, width, where)
            # The last cell stands in for those that a short row lacks.
            flat = [*itertools.chain.from_iterable(row for _, row in block), ""]
            texts = cells.tidied(pa.array(flat, TEXT))
            starts = np.cumsum(lengths[-1]) - lengths[-1]
            yield [
                texts.take(np.where(i < lengths[-1], starts + i, len(texts) - 1))
                for i in range(width)
            ]
            size = max(
                1, min(BLOCK_CELLS // width, storage.BLOCK_BYTES * len(block) // texts.nbytes)
            )

    columns, all_numbers = joined(blocks(), where, scratch), np.concatenate(numbers)
    table = Table(where, columns, all_numbers, np.arange(len(all_numbers)))
    if names is not None:
        return dataclasses.replace(table, names=tuple(cells.texts_of(names)))
    ends = np.zeros(len(table), np.int32)
    for end, column in enumerate(columns, 1):
        ends[~column.is_empty()] = end
    return dataclasses.replace(table, is_grid=True, lengths=np.concatenate(lengths), ends=ends)


def joined(blocks: Iterable[list[pa.Array]], where: str, scratch: Path) -> list[CellArray]:
    """Joins blocks of rows, each a list of columns as `CellArray` takes them."""
    shapes: list[tuple[int, int]] = []

    def arrays() -> Iterator[pa.Array]:
        count = width = 0
        for block in filter(None, blocks):
            shapes.append((len(block[0]), len(block)))
            count, width = count + len(block[0]), max(width, len(block))
            limits.check_table_size(count, width, where)
            yield from block

    file = storage.spooled(arrays(), scratch)
    parts = iter(file.arrays)
    columns: list[list[pa.Array]] = [[] for _ in range(max((w for _, w in shapes), default=0))]
    for count, width in shapes:
        empty = [pa.repeat(pa.scalar("", TEXT), count)] if width < len(columns) else []
        for position, chunks in enumerate(columns):
            chunks += next(parts).chunks if position < width else empty
    return [CellArray(pa.chunked_array(chunks), file) for chunks in columns if chunks]

"""A table's cells, as every reader of tables hands them over.

A table is read in a straight line: cells (here), header and roles (`headers`), the conventions for
numbers and dates (`spelling`), records (`datasets`). Readers give blocks of rows, and every later
step takes one column at a time.
"""

import array
import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfdpsc.data import cells, labels, limits, storage
from tfdpsc.data.cells import TEXT, CellArray
from tfdpsc.errors import InputError

# How far down a header, and the evidence for a separator, are looked for.
HEAD_ROWS = 100
BLOCK_CELLS = 1 << 20
# What parts the cells of a row on its way to `from_rows`. No cell holds it.
CELL_BREAK = "\n"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.I)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Columns of cells, their names, and the rows that are records.

    Attributes:
        where: How messages name the table.
        columns: Equally long columns. A short row is filled up with empty cells.
        numbers: Each row's number in messages: its line, or its row in the sheet.
        rows: The indices of the rows that are records, rising. A grid starts with all that are
            not empty.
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

    def __post_init__(self) -> None:
        if not len(self):
            raise InputError(f"{self.where} has no rows of data. Check that it was saved whole.")

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def head(self) -> list[list[str]]:
        """The cells of a grid's first rows: enough to find and judge a header."""
        rows = self.rows[: 2 * HEAD_ROWS]
        whole = zip(*(column[rows].tolist() for column in self.columns), strict=True)
        return [list(row[:length]) for row, length in zip(whole, self.lengths[rows], strict=True)]

    @property
    def is_unbroken(self) -> bool:
        """Whether no row between the first record and the last is left out."""
        return self.rows[-1] - self.rows[0] + 1 == len(self)

    def number(self, row: int) -> int:
        """Returns a record's row number in the file."""
        return int(self.numbers[self.rows[row]])

    def row(self, row: int) -> list[str]:
        """Returns a record's cells."""
        return [column[int(self.rows[row])] for column in self.columns]

    def find(self, name: str) -> str | None:
        """Returns the table's spelling of a name, whatever its case, spaces or underscores."""
        if name and name in self.names:
            return name
        matches = [n for n in self.names if n and cells.name_key(n) == cells.name_key(name)]
        return matches[0] if len(matches) == 1 else None

    def require(self, name: str, cure: str) -> str:
        """Like `find`, but refuses a name that is not there."""
        if (match := self.find(name)) is None:
            raise InputError(
                f"{self.where} has no column {name!r}. Its columns are {listed(self.names)}. {cure}"
            )
        return match

    def column(self, key: str | int) -> CellArray:
        """Returns the cells under one of `names` or at a position. Only a broken table copies."""
        column = self.columns[self.names.index(key) if isinstance(key, str) else key]
        return column[self.rows[0] : self.rows[-1] + 1] if self.is_unbroken else column[self.rows]

    def as_written(self, name: str) -> CellArray:
        """Like `column`, without `typed_cell`'s exponent, for cells that are not to be numbers."""
        if self.separator is not None:
            return self.column(name)
        return self.column(name).rewritten(r"^-?\d+\.\d{3}e0$", lambda cell: cell[:-2])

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
        last = self.row(-1)
        word, *rest = [cell for cell in last if cell] or [""]
        is_total = _TOTAL.fullmatch(word) and not any(cell[0].isalpha() for cell in rest)
        return bool(is_total) and not self.column(last.index(word))[:-1].equals(word).any()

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


def listed(names: Iterable[str]) -> str:
    """Lists the first few names in a message."""
    shown = [name[:100] for name in names]
    return ", ".join(shown[:20]) + (f" and {len(shown) - 20:,} more" if len(shown) > 20 else "")


def typed_cell(value: Any) -> str:
    """Writes a typed value, in a column that is text, so that it has only one reading."""
    text = cells.text_of(value)
    # As text, 1.234 could mean 1234.
    return text + "e0" if text[-4:-3] == "." and not isinstance(value, str | bytes) else text


def named_table(
    columns: Sequence[CellArray], names: Iterable[Any], where: str, types: tuple[str | None, ...]
) -> Table:
    """Returns a table in which every row is a record."""
    rows = np.arange(len(columns[0]) if columns else 0)
    return Table(where, columns, rows + 1, rows, tuple(cells.texts_of(names)), types=types)


def from_rows(
    rows: Iterable[tuple[int, str]], where: str, scratch: Path, names: Iterable[str] | None = None
) -> Table:
    """Tidies numbered rows, each of cells that `CELL_BREAK` joins. No `names` makes a grid."""
    numbers, lengths = array.array("q"), array.array("q")

    def columns_of(block: list[str]) -> list[pa.Array]:
        split = pc.split_pattern(pa.array(block, TEXT), CELL_BREAK)
        counts, starts = np.diff(split.offsets), np.asarray(split.offsets[:-1])
        lengths.extend(counts.tolist())
        limits.check_table_size(len(lengths), counts.max(), where)
        texts = cells.tidied(split.values)
        return [texts.take(pa.array(starts + i, mask=counts <= i)) for i in range(counts.max())]

    def blocks() -> Iterator[list[pa.Array]]:
        block, size = [], 0
        for number, row in rows:
            limits.check_row_length(len(row), where, number)
            numbers.append(number)
            block.append(row)
            size += max(len(row), 100)  # Short rows may have to be filled up.
            if size > 4 * BLOCK_CELLS:
                yield columns_of(block)
                block, size = [], 0
        if block:
            yield columns_of(block)

    columns = joined(blocks(), where, scratch)
    if names is not None:
        header = tuple(cells.texts_of(names))
        return Table(where, columns, np.array(numbers), np.arange(len(numbers)), header)
    ends = np.zeros(len(numbers), np.int32)
    for end, column in enumerate(columns, 1):
        ends[~column.is_empty()] = end
    grid = Table(where, columns, np.array(numbers), np.flatnonzero(ends), is_grid=True)
    return dataclasses.replace(grid, lengths=np.array(lengths), ends=ends)


def joined(blocks: Iterable[Sequence[pa.Array]], where: str, scratch: Path) -> list[CellArray]:
    """Joins blocks of rows, each of columns as `CellArray` takes them. Some may have fewer."""
    spool, count, width = storage.Spool(scratch), 0, 0
    for block in filter(None, blocks):
        count, width = count + len(block[0]), max(width, len(block))
        limits.check_table_size(count, width, where)
        spool.write(storage.serialized({str(i): column for i, column in enumerate(block)}))
    content = spool.content()
    tables = list(storage.tables_in(content)) or [pa.table({})]
    whole = pa.concat_tables(tables, promote_options="default")
    return [CellArray(column, content) for column in whole.columns]

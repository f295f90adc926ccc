"""A table once its header is found: named columns, and the rows that are records."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.cells import CellArray
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.I)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The records of a `RawTable`, under their column names.

    Attributes:
        raw: The cells.
        names: The header. A column without a name has the name "".
        rows: The indices of the rows of `raw` that are records, rising.
    """

    raw: RawTable
    names: tuple[str, ...]
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def where(self) -> str:
        """How messages name the table."""
        return self.raw.where

    @property
    def is_unbroken(self) -> bool:
        """Whether no row between the first record and the last is left out."""
        return len(self) > 0 and self.rows[-1] - self.rows[0] + 1 == len(self)

    def number(self, row: int) -> int:
        """Returns a record's row number in the file."""
        return int(self.raw.numbers[self.rows[row]])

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
                f"{self.where} has no column {name!r}. Its columns are {listed(self.names)}. {cure}"
            )
        return found

    def column(self, name: str) -> CellArray:
        """Returns the cells under one of `names`."""
        return self.column_at(self.names.index(name))

    def column_at(self, position: int) -> CellArray:
        """Returns the cells of a column, with no copy if the table `is_unbroken`."""
        column = self.raw.columns[position]
        return column[self.rows[0] : self.rows[-1] + 1] if self.is_unbroken else column[self.rows]

    def as_written(self, column: CellArray) -> CellArray:
        """Undoes `typed_cell`'s exponent, for a column that is not read as numbers."""
        if self.raw.separator is not None or column.is_typed:
            return column
        is_marked = cells.matches(column.arrow(), r"^-?\d+\.\d{3}e0$")
        if not is_marked.any():
            return column
        return CellArray(cells.rewritten(column.arrow(), is_marked, lambda cell: cell[:-2]))

    def declared_type(self, name: str) -> str | None:
        """Returns the type that the file's format gives a column."""
        return self.raw.types[self.names.index(name)] if self.raw.types else None

    def with_blank_rows(self) -> "Table":
        """Adds the rows of empty cells between the header and the last record."""
        if self.raw.names is not None:
            return self
        above = np.flatnonzero(self.raw.ends[: self.rows[0]]).max(initial=-1)
        is_blank = (self.raw.ends == 0) & (self.raw.lengths >= min(2, len(self.names)))
        blanks = above + 1 + np.flatnonzero(is_blank[above + 1 : self.rows[-1]])
        return dataclasses.replace(self, rows=np.union1d(self.rows, blanks))

    def place(self, row: int, name: str) -> str:
        """Names a cell in a message."""
        return f"{self.where}, row {self.number(row)}, column {name!r}"

    def ends_with_totals(self) -> bool:
        """Whether the last row is a word like "Total", which no other row has, and numbers."""
        if self.raw.names is not None or len(self) < 3:
            return False
        last = [column[int(self.rows[-1])] for column in self.raw.columns]
        word, *rest = [cell for cell in last if cell] or [""]
        is_total = _TOTAL.fullmatch(word) and not any(cell[0].isalpha() for cell in rest)
        return bool(is_total) and not self.column_at(last.index(word))[:-1].equals(word).any()

    def keep(self, rows: np.ndarray | slice) -> "Table":
        """Returns the table with only these records."""
        return dataclasses.replace(self, rows=self.rows[rows])


def listed(names: Sequence[str]) -> str:
    """Lists names in a message."""
    return ", ".join(name[:40] for name in names[:25]) + (", …" if len(names) > 25 else "")

"""The cells of a table as its file has them, before the header is found.

A table is read in a straight line: file (`text_files`, `workbooks` and others), cells (here),
header (`headers`), column roles (`table_records`), typed columns (`input_columns`), records.
Readers hand over blocks of rows, and every later step takes one column at a time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, limits, storage
from tfdpsc.data.cells import TEXT, CellArray

# How far down a header, and the evidence for a separator, are looked for.
HEAD_ROWS = 100
BLOCK_CELLS = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class RawTable:
    """Columns of cells by position. From a text file or a sheet, they hold titles and the header.

    Attributes:
        where: How messages name the table.
        columns: Equally long columns. A short row is filled up with empty cells.
        numbers: Each row's number in messages: its line, or its row in the sheet.
        lengths: How many cells each row came with.
        names: Column names, where the format keeps them apart from the rows.
        types: Each column's type, where the format declares it whatever the values are.
        separator: The separator of a text file.
        facts: What the reader took as public.
        label: The label column, where the format has a usual one.
        class_names: Public names that the data gives its classes.
        scratch: A folder for columns that are too large for memory.
    """

    where: str
    columns: Sequence[CellArray]
    numbers: np.ndarray
    lengths: np.ndarray
    names: tuple[str, ...] | None = None
    types: tuple[str | None, ...] = ()
    separator: str | None = None
    facts: tuple[str, ...] = ()
    label: str | None = None
    class_names: tuple[str, ...] | None = None
    scratch: Path | None = None

    @functools.cached_property
    def ends(self) -> np.ndarray:
        """Each row's length up to its last cell that is not empty."""
        ends = np.zeros(len(self.numbers), np.int32)
        for end, column in enumerate(self.columns, 1):
            ends[~column.is_empty()] = end
        return ends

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


def from_rows(
    rows: Iterable[tuple[int, Sequence[str]]], where: str, scratch: Path | None
) -> RawTable:
    """Tidies numbered rows of any lengths. A row of no cells at all is left out."""
    numbers, lengths = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]

    def blocks() -> Iterator[list[pa.Array]]:
        remaining, size = (row for row in rows if row[1]), HEAD_ROWS
        while block := list(itertools.islice(remaining, size)):
            numbers.append(np.array([number for number, _ in block]))
            lengths.append(np.array([len(row) for _, row in block]))
            width = int(lengths[-1].max())
            limits.check_table_size(sum(map(len, numbers)), width, where)
            # The last cell stands in for those that a short row lacks.
            flat = [*itertools.chain.from_iterable(row for _, row in block), ""]
            texts = cells.tidied(pa.array(flat, TEXT))
            starts = np.cumsum(lengths[-1]) - lengths[-1]
            yield [
                texts.take(np.where(i < lengths[-1], starts + i, len(texts) - 1))
                for i in range(width)
            ]
            size = BLOCK_CELLS // width

    columns = _joined(blocks(), where, scratch)
    return RawTable(
        where, columns, np.concatenate(numbers), np.concatenate(lengths), scratch=scratch
    )


def from_blocks(
    blocks: Iterable[list[pa.Array]], names: Sequence[str], where: str, scratch: Path | None
) -> RawTable:
    """Joins blocks of named columns, each as `CellArray` takes it."""
    columns = _joined(blocks, where, scratch)
    count = len(columns[0]) if columns else 0
    numbers, lengths = np.arange(1, count + 1), np.full(count, len(names))
    return RawTable(where, columns, numbers, lengths, tuple(names), scratch=scratch)


def _joined(blocks: Iterable[list[pa.Array]], where: str, scratch: Path | None) -> list[CellArray]:
    shapes: list[tuple[int, int]] = []

    def arrays() -> Iterator[pa.Array]:
        count = width = 0
        for block in filter(None, blocks):
            shapes.append((len(block[0]), len(block)))
            count, width = count + len(block[0]), max(width, len(block))
            limits.check_table_size(count, width, where)
            yield from block

    spooled, mapped = storage.spool(arrays(), scratch)
    parts = iter(spooled)
    columns: list[list[pa.Array]] = [[] for _ in range(max((w for _, w in shapes), default=0))]
    for count, width in shapes:
        empty = [pa.repeat(pa.scalar("", TEXT), count)] if width < len(columns) else []
        for position, chunks in enumerate(columns):
            chunks += next(parts).chunks if position < width else empty
    return [CellArray(pa.chunked_array(chunks), mapped) for chunks in columns if chunks]

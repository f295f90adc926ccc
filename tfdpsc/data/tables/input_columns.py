"""Reads a table's input columns one at a time, with plain numbers and dates."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.columns import Column
from tfdpsc.data.spelling import FIRST_SHORT_YEAR, Spelling
from tfdpsc.data.tables.notation import Conventions, Notation, evidence_of
from tfdpsc.data.tables.table import Table

_FIRST_SHORT_YEAR_OF_VERSION_1 = 1969
# Sees a column, its name in the table and its plain cells. It may warn or refuse.
Check = Callable[[Column, str, CellArray], None]


def conventions_of(
    table: Table,
    columns: Sequence[Column],
    notation: Notation,
    remembered: Spelling | None,
    people: np.ndarray | None,
) -> Conventions:
    """Gathers the evidence of the columns that are not known to be categories or text.

    `remembered` is None for a model whose schema is of format version 1.
    """
    parsed = (
        table.column(_name_in(table, c)) for c in columns if c.type not in ("category", "text")
    )
    first_year = FIRST_SHORT_YEAR if remembered else _FIRST_SHORT_YEAR_OF_VERSION_1
    return Conventions(
        notation,
        evidence_of(parsed, people),
        table.raw.separator,
        remembered or Spelling(),
        first_year,
    )


def read_inputs(
    table: Table, columns: Sequence[Column], conventions: Conventions, check: Check
) -> dict[str, CellArray]:
    """Returns the cells by the names of `columns`. Large ones that were rewritten go to disk."""
    own = {column.name: _name_in(table, column) for column in columns}
    x: dict[str, CellArray] = {}

    def new_arrays() -> Iterator[pa.Array]:
        for column in columns:
            name = own[column.name]
            found = table.column(name)
            if column.type == "category":
                plain = _categories(table.as_written(found), column, conventions)
            elif column.type == "text":
                plain = table.as_written(found)
            else:
                plain = conventions.plain(found, functools.partial(table.place, name=name))
            check(column, name, plain)
            if plain is found and table.is_unbroken:
                x[column.name] = plain
            else:
                yield plain.arrow()

    spooled, mapped = storage.spool(new_arrays(), table.raw.scratch)
    arrays = iter(spooled)
    return {name: x[name] if name in x else CellArray(next(arrays), mapped) for name in own}


def doubts(
    table: Table, columns: Sequence[Column], conventions: Conventions, is_shipped: bool
) -> Iterator[str]:
    """Yields `Records.doubts`: the notation's, and any about the categories that are declared."""
    yield from conventions.doubts(is_shipped)
    settled = dataclasses.replace(conventions, seen={}, remembered=conventions.shipped())
    for column in (column for column in columns if column.categories):
        written = table.as_written(table.column(_name_in(table, column)))
        one, other = (_categories(written, column, own).arrow() for own in (conventions, settled))
        if not one.equals(other):
            yield (
                f"Column {column.name!r} has numbers or dates whose category is in doubt. Write "
                "them as the schema does, or give --decimal or --date_order."
            )


def _name_in(table: Table, column: Column) -> str:
    return table.require(column.name, "Add it; its cells may be empty.")


def _categories(written: CellArray, column: Column, conventions: Conventions) -> CellArray:
    """Keeps cells as written, unless their rewritten form is a known category."""
    known = set(map(cells.key_of, column.categories or ()))
    if not known or (plain := conventions.rewritten(written)[0]) is written:
        return written
    is_known, was_known = (
        found.each(lambda cell: cells.key_of(cell) in known, bool) for found in (plain, written)
    )
    rows = is_known & ~was_known
    return CellArray(cells.replaced(written.arrow(), rows, plain[rows].arrow()))

"""Reads a table's input columns one at a time, and tells the data's owner of odd cells.

The checks here see the exact data, so they only warn or refuse. They change no cell.
"""

import collections
import functools
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfdpsc.data import arrow_streams, cell_array, cells
from tfdpsc.data.cell_array import CellArray, matches
from tfdpsc.data.columns import Column
from tfdpsc.data.tables.headers import Table
from tfdpsc.data.tables.notation import Conventions, Notation, evidence_of, plain_where_clear
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_WITH_UNIT = r"^[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)$"
_LIST = r"^\[ ?-?\d"
_PARSERS = {"number": CellArray.numbers, "date": CellArray.days}


def read_inputs(
    table: Table, columns: Sequence[Column], notation: Notation, is_declared: bool
) -> dict[str, CellArray]:
    """Returns the cells by the names of `columns`, with plain numbers and dates.

    Args:
        table: The records.
        columns: The inputs, with their types where those are known.
        notation: The user's options.
        is_declared: Whether the types come from the user, so that any misfit is an error.
    """
    own = {c.name: table.require(c.name, "Add it; its cells may be empty.") for c in columns}
    parsed = (table.column(own[c.name]) for c in columns if c.type != "category")
    conventions = Conventions(notation, evidence_of(parsed), table.raw.separator)
    x: dict[str, CellArray] = {}

    def new_arrays() -> Iterator[pa.Array]:
        for column in columns:
            name = own[column.name]
            written = table.column(name)
            if column.type == "category":
                plain = _categories(written, column)
            else:
                plain = conventions.plain(written, functools.partial(table.place, name=name))
                _check_values(table, name, plain, column.type, is_declared)
            if plain is written and table.is_unbroken:
                x[column.name] = plain
            else:
                yield plain.arrow()

    spooled, mapped = arrow_streams.spool(new_arrays(), table.raw.scratch)
    arrays = iter(spooled)
    return {name: x[name] if name in x else CellArray(next(arrays), mapped) for name in own}


def _categories(written: CellArray, column: Column) -> CellArray:
    """Keeps cells as written, unless their rewritten form is what discovery saw."""
    known = set(map(cells.key_of, column.categories or ()))
    if not known or (plain := plain_where_clear(written)) is written:
        return written
    is_known, was_known = (
        c.each(lambda c: cells.key_of(c) in known, bool) for c in (plain, written)
    )
    rows = is_known & ~was_known
    return CellArray(cell_array.replaced(written.arrow(), rows, plain[rows].arrow()))


def _check_values(
    table: Table, name: str, column: CellArray, kind: str | None, is_declared: bool
) -> None:
    """Tells the data's owner of cells that will be read as missing."""
    is_present = ~column.is_missing()
    for candidate in _PARSERS if kind is None else [kind]:
        is_odd = is_present & np.isnan(_PARSERS[candidate](column))
        if not is_odd.any():
            return
        is_mostly_odd = is_odd.sum() > is_present.sum() / 2
        if kind is None and is_mostly_odd:
            continue
        row = int(is_odd.argmax())
        problem = f"{table.place(row, name)}: {column[row][:60]!r} is not a {candidate}"
        if kind is not None and (is_declared or is_mostly_odd):
            example = "12.5" if kind == "number" else "2024-01-31"
            raise InputError(f"{problem}. Write it like {example}, or leave the cell empty.")
        _LOG.warning(
            "%s. In a column of %ss, such cells count as missing: %d in all.",
            *(problem, candidate, is_odd.sum()),
        )
        return
    _refuse_hidden_numbers(table, name, column)


def _refuse_hidden_numbers(table: Table, name: str, column: CellArray) -> None:
    """Refuses cells like "70.5 kg" and "[0.1, 0.7]", which would be read as categories."""
    texts = column.texts()
    distinct = texts.unique()
    most = max(15, 0.9 * len(distinct))
    if matches(distinct, _LIST).sum() > most:
        raise InputError(
            f"{table.place(int(matches(texts, _LIST).argmax()), name)} holds a list of numbers. "
            "Give each its own column, save them as .npz, or name the column in --drop_columns."
        )
    with_unit = distinct.filter(matches(distinct, _WITH_UNIT)).to_pylist()
    units = collections.Counter(re.sub(_WITH_UNIT, r"\1", cell) for cell in with_unit)
    if max(units.values(), default=0) > most:
        row = int(matches(texts, _WITH_UNIT).argmax())
        raise InputError(
            f"{table.place(row, name)}: {column[row]!r} is a number with a unit. Keep only the "
            "numbers in this column, or declare it a category with --schema."
        )

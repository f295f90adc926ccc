"""Tells the data's owner of cells that will not be read as they were meant.

These checks see the exact data, so they only warn or refuse. They change no cell and no type.
"""

import collections
import logging
import re

import numpy as np

from tfdpsc.data import cells, spelling
from tfdpsc.data.cells import CellArray, matches
from tfdpsc.data.columns import Column
from tfdpsc.data.spelling import Spelling
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_WITH_UNIT = r"^[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)$"
_LIST = r"^\[+ ?-?\d|^\W?(?:-?\d[\d.eE+-]*[ ,;|]+){8}"
# Discovery makes a category of a column with a third of words, give or take its noise.
_MOST_WORDS_AMONG_NUMBERS = 0.45
# Fewer unreadable cells than this are odd rows, and not a sign of the wrong column.
_FEWEST_OF_A_WRONG_COLUMN = 10


def check_for_training(
    table: Table, own: Spelling, column: Column, name: str, found: CellArray
) -> None:
    """Refuses a cell that misfits its declared type, and warns of what discovery may misread."""
    if column.type in ("category", "text") or table.declared_type(name) == "category":
        return
    is_present = ~found.is_missing()
    has_codes = column.type is None and _warn_of_codes(table, name, found)
    for kind in [column.type] if column.type else ["number", "date"]:
        is_odd = is_present & np.isnan(own.numbers(found) if kind == "number" else found.days())
        if not is_odd.any():
            return
        if column.type is not None:
            raise InputError(_misfit(table, name, found, is_odd, kind) + _example(kind))
        # "yes" and "no" can be read as numbers, but they do not make a column one of numbers.
        has_own = kind == "date" or not np.isnan(found.numbers()).all()
        if has_own and is_odd.sum() <= _MOST_WORDS_AMONG_NUMBERS * is_present.sum():
            if not has_codes:
                _LOG.warning(
                    "%sIn a column of %ss, such cells count as missing in training, and the model "
                    "rejects their rows: %d in all. Empty them if they mean no value.",
                    *(_misfit(table, name, found, is_odd, kind), kind, is_odd.sum()),
                )
            return
    _refuse_hidden_numbers(table, name, found)


def check_for_prediction(
    table: Table, own: Spelling | None, column: Column, name: str, found: CellArray
) -> None:
    """Warns of cells that the model cannot read or does not know. `own` is its schema's."""
    if column.type == "text":
        return
    is_present = ~found.is_missing()
    if column.type == "category":
        known = set(map(cells.key_of, column.categories or ()))
        if own is not None and spelling.truth_words(column.categories):
            known = known.union(*spelling.TRUTH_WORDS)
        is_odd = is_present & found.each(lambda cell: cells.key_of(cell) not in known, bool)
        if known and is_odd.sum() > is_present.sum() / 2:
            row = int(is_odd.argmax())
            _LOG.warning(
                "%s: the model does not know %r, nor most of this column (%d of %d cells). It "
                "knows values such as %s. Check the spelling.",
                *(table.place(row, name), found[row][:60], is_odd.sum(), is_present.sum()),
                list(column.categories or ())[:5],
            )
        return
    assert column.type is not None
    numbers = CellArray.numbers if own is None else own.numbers
    is_odd = is_present & np.isnan(numbers(found) if column.type == "number" else found.days())
    if not is_odd.any():
        return
    problem = _misfit(table, name, found, is_odd, column.type)
    if is_odd.sum() > is_present.sum() / 2 and is_odd.sum() >= _FEWEST_OF_A_WRONG_COLUMN:
        raise InputError(problem + _example(column.type))
    fate = "Such cells count as missing" if own is None else "Such rows are rejected"
    _LOG.warning("%s%s: %d in all.", problem, fate, is_odd.sum())


def _misfit(table: Table, name: str, found: CellArray, is_odd: np.ndarray, kind: str) -> str:
    row = int(is_odd.argmax())
    return f"{table.place(row, name)}: {found[row][:60]!r} is not a {kind}. "


def _example(kind: str) -> str:
    example = "12.5" if kind == "number" else "2024-01-31"
    return f"Write it like {example}, or leave the cell empty."


def _warn_of_codes(table: Table, name: str, found: CellArray) -> bool:
    """Warns where codes stand among numbers: only noisy counts may decide that column's type."""
    is_code = found.is_code()
    if is_code.mean() <= cells.LEAST_SHARE_OF_CODES or np.isnan(found.numbers()).all():
        return False
    row = int(is_code.argmax())
    _LOG.warning(
        "%s: %r looks like a code. The column becomes a category only if such cells are common "
        "enough to show through the noise. To be sure, name it in --category_columns, or declare "
        "its type in a schema.",
        *(table.place(row, name), found[row][:60]),
    )
    return True


def _refuse_hidden_numbers(table: Table, name: str, found: CellArray) -> None:
    """Refuses cells like "70.5 kg" and "0.1 0.7 …", which would be read as categories."""
    texts = found.texts()
    distinct = texts.unique()
    most = max(15, 0.9 * len(distinct))
    if matches(distinct, _LIST).sum() > most:
        raise InputError(
            f"{table.place(int(matches(texts, _LIST).argmax()), name)} holds a list of numbers. "
            "Save pictures and other arrays as .npz, give each number its own column, or name the "
            "column in --drop_columns."
        )
    with_unit = distinct.filter(matches(distinct, _WITH_UNIT)).to_pylist()
    units = collections.Counter(re.sub(_WITH_UNIT, r"\1", cell) for cell in with_unit)
    if max(units.values(), default=0) > most:
        row = int(matches(texts, _WITH_UNIT).argmax())
        raise InputError(
            f"{table.place(row, name)}: {found[row]!r} is a number with a unit. Keep only the "
            "numbers in this column, or name it in --category_columns."
        )

"""Checks that tell a table's owner of cells that will not be read as they were meant.

They see the exact data, so they only warn or refuse. They change no cell and no type.
"""

import collections
import logging
import re
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells, evidence, spelling
from tfdpsc.data.cells import CellArray, matches
from tfdpsc.data.schema import Column
from tfdpsc.data.spelling import Spelling
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_WITH_UNIT = r"^[+-]?[\d.,]*\d( \D{1,10}|[kmc]?[gml]|°[CF]?)$"
# An amount of money, with whatever stands around it: USD 12.50, R$12,50, 12.50 CR.
_AMOUNT = r"^(?:\W?[A-Za-z]{1,3}\.?[ $]+)?\W{0,2}\d[\d.,' ]*[.,]\d\d\W{0,2}(?:[A-Za-z]{2,3}\W?)?$"
_LIST = r"^\[+ ?-?\d|^\W?(?:-?\d[\d.eE+-]*[ ,;|]+){8}"
# Discovery makes a category of a column with a third of words, give or take its noise.
_MOST_WORDS_AMONG_NUMBERS = 0.45
# Fewer unreadable cells than this are odd rows, and not a sign of the wrong column.
_FEWEST_OF_A_WRONG_COLUMN = 10
_FEWEST_TO_JUDGE = 20


def check_inputs(whole: Table, is_labelled: np.ndarray, columns: Sequence[Column]) -> None:
    """Refuses a table whose inputs stand in other rows than its labels, as REDCap's events do."""
    if is_labelled.all():
        return
    inputs = {column.name: whole.column(column.name) for column in columns}
    blanks = {name: values.is_missing() for name, values in inputs.items()}
    apart = [name for name, rows in blanks.items() if rows[is_labelled].all() and not rows.all()]
    varying = sum(len(values[is_labelled].texts().unique()) > 1 for values in inputs.values())
    if apart and len(apart) >= varying:
        raise InputError(
            f"{whole.where}: these columns are blank in every labelled row, and filled only in "
            f"others: {listed(apart)}. Join each record's rows into one, or name the columns in "
            "--drop_columns."
        )


def check_identifiers(table: Table, name: str) -> None:
    """Refuses identifiers like aBcD and aBcd, which would merge as North and NORTH do."""
    texts = table.column(name).texts()
    counts = texts.filter(matches(texts, r"^[\w-]+$")).value_counts()
    common = counts.field("values").filter(counts.field("counts").to_numpy() >= evidence.MANY)
    spellings = collections.defaultdict(list)
    for cell in sorted(common.to_pylist()):
        if cell not in (cell.lower(), cell.upper(), cell.title(), cell.capitalize()):
            spellings[cell.lower()].append(cell)
    if alike := next((alike for alike in spellings.values() if len(alike) > 1), None):
        raise InputError(
            f"{table.where}, column {name!r}: {alike[0]!r} and {alike[1]!r} differ only in case, "
            "and would be one category. If they are two, give such values a difference besides "
            "case, as Salesforce's 18-character IDs have. If they are one, write them alike."
        )


def check_pairs(table: Table, name: str) -> None:
    """Refuses a column like 2, 1,4 and 3,4, whose second digits are too orderly for decimals."""
    column = table.column(name)
    is_pair = matches(column.texts(), r"^\d\d?,\d\d?$")
    pairs = [tuple(map(int, cell.split(","))) for cell in column[is_pair].texts().unique().tolist()]
    if is_pair.sum() < _FEWEST_TO_JUDGE or len(pairs) < 3:
        return
    highest = np.nanmax([*column.numbers(), *(first + 1 for first, _ in pairs)])
    if all(first < second <= highest for first, second in pairs):
        row = int(is_pair.argmax())
        raise InputError(
            f"{table.place(row, name)}: {column[row]!r} could be ticked codes or a decimal. Name "
            "the column in --category_columns, or give --decimal=comma."
        )


def check_for_training(
    table: Table, notation: Spelling, column: Column, name: str, values: CellArray
) -> None:
    """Refuses a cell that misfits its declared type, and warns of what discovery may misread."""
    if column.type in ("category", "text") or table.declared_type(name) == "category":
        return
    is_present = ~values.is_missing()
    has_codes = column.type is None and _warn_of_codes(table, name, values)
    for kind in [column.type] if column.type else ["number", "date"]:
        is_odd = is_present & np.isnan(
            notation.numbers(values) if kind == "number" else values.days()
        )
        if not is_odd.any():
            return
        if column.type is not None:
            raise InputError(_misfit(table, name, values, is_odd, kind) + _example(kind))
        # "yes" and "no" can be read as numbers, but they do not make a column one of numbers.
        has_values = kind == "date" or not np.isnan(values.numbers()).all()
        if has_values and is_odd.sum() <= _MOST_WORDS_AMONG_NUMBERS * is_present.sum():
            if not has_codes:
                _LOG.warning(
                    "%sIn a column of %ss, such cells count as missing in training, and the model "
                    "rejects their rows: %d in all. Empty them if they mean no value. If they are "
                    "answers, name the column in --category_columns.",
                    *(_misfit(table, name, values, is_odd, kind), kind, is_odd.sum()),
                )
            return
    _refuse_hidden_numbers(table, name, values)
    is_odd = matches(values.texts(), _AMOUNT) & np.isnan(values.numbers())
    if notation.version > 1 and len(values[is_odd].texts().unique()) > max(15, len(values) / 4):
        raise InputError(_misfit(table, name, values, is_odd, "number") + _example("number"))


def check_for_prediction(
    table: Table, notation: Spelling | None, column: Column, name: str, values: CellArray
) -> None:
    """Warns of cells that the model cannot read or does not know. `notation` is its schema's."""
    if column.type == "text":
        return
    is_present = ~values.is_missing()
    if column.type == "category":
        known = set(map(cells.key_of, column.categories or ()))
        if notation is not None and spelling.truth_words(column.categories):
            known = known.union(*spelling.TRUTH_WORDS)
        is_odd = is_present & values.each(lambda cell: cells.key_of(cell) not in known, bool)
        if known and is_odd.sum() > is_present.sum() / 2:
            row = int(is_odd.argmax())
            _LOG.warning(
                "%s: the model does not know %r, nor most of this column (%d of %d cells). It "
                "knows values such as %s. Check the spelling.",
                *(table.place(row, name), values[row][:60], is_odd.sum(), is_present.sum()),
                list(column.categories or ())[:5],
            )
        return
    assert column.type is not None
    numbers = CellArray.numbers if notation is None else notation.numbers
    is_odd = is_present & np.isnan(numbers(values) if column.type == "number" else values.days())
    if not is_odd.any():
        return
    problem = _misfit(table, name, values, is_odd, column.type)
    if is_odd.sum() > is_present.sum() / 2 and is_odd.sum() >= _FEWEST_OF_A_WRONG_COLUMN:
        raise InputError(problem + _example(column.type))
    effect = "Such cells count as missing" if notation is None else "Such rows are rejected"
    _LOG.warning("%s%s: %d in all.", problem, effect, is_odd.sum())


def _misfit(table: Table, name: str, values: CellArray, is_odd: np.ndarray, kind: str) -> str:
    row = int(is_odd.argmax())
    return f"{table.place(row, name)}: {values[row][:60]!r} is not a {kind}. "


def _example(kind: str) -> str:
    example = "12.5" if kind == "number" else "2024-01-31"
    return f"Write it like {example}, or leave the cell empty."


def _warn_of_codes(table: Table, name: str, values: CellArray) -> bool:
    """Warns where codes stand among numbers: only noisy counts may decide that column's type."""
    is_code = values.is_code()
    if is_code.mean() <= cells.LEAST_SHARE_OF_CODES or np.isnan(values.numbers()).all():
        return False
    row = int(is_code.argmax())
    _LOG.warning(
        "%s: %r looks like a code. The column becomes a category only if such cells are common "
        "enough to show through the noise. To be sure, name it in --category_columns, or declare "
        "its type in a schema.",
        *(table.place(row, name), values[row][:60]),
    )
    return True


def _refuse_hidden_numbers(table: Table, name: str, values: CellArray) -> None:
    """Refuses cells like "70.5 kg" and "0.1 0.7 …", which would be read as categories."""
    texts = values.texts()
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
            f"{table.place(row, name)}: {values[row]!r} is a number with a unit. Keep only the "
            "numbers in this column, or name it in --category_columns."
        )

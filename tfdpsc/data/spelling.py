"""How a model reads a table's cells as the training file spelled them.

A schema that has a `Spelling` follows the rules here, in Python and in its serving graph. One of
format version 1 has none, and reads only plain numbers, ISO dates and its own categories.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from pyarrow import compute as pc

from tfdpsc.data import cells
from tfdpsc.data.cell_array import CellArray, matches
from tfdpsc.data.tables import numbers_and_dates
from tfdpsc.data.tables.numbers_and_dates import DATE_ORDERS, DECIMALS, NUMBERS
from tfdpsc.errors import require_choice

# Stands, in a tensor of numbers, for a value that is present and is no number. It rejects its row.
UNREADABLE = np.finfo(np.float32).min
# What makes a censored value of a number: <5, >= 200, 90+.
BOUND = r"^(?:[<>]=?|[≤≥]) ?|\+$"
# Words for false and true. The first three are what a number may be spelled as.
TRUTH_WORDS = (("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("f", "t"))
TRUTH_NUMBERS = {word: float(i) for pair in TRUTH_WORDS[:3] for i, word in enumerate(pair)}


@dataclasses.dataclass(frozen=True)
class Spelling:
    """What is remembered of the training file's notation. The privacy report names it as public.

    Attributes:
        decimal: "point" or "comma". With None, 1,234 has no reading.
        date_order: "dmy" or "mdy", likewise.
        as_written: The columns that the user declared categories, whose numbers and dates were
            therefore never made plain.
    """

    decimal: str | None = None
    date_order: str | None = None
    as_written: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal is not None:
            require_choice("The decimal mark", self.decimal, DECIMALS)
        if self.date_order is not None:
            require_choice("The date order", self.date_order, DATE_ORDERS)

    def number_patterns(self) -> list[tuple[str, str]]:
        """Returns (decimal mark, pattern) pairs. The first pattern that a cell matches reads it."""
        if self.decimal is None:  # Then 1,234 has no reading.
            return [("", r"^\D*[1-9]\d{0,2},\d{3}\D*$"), *NUMBERS.items()]
        return sorted(NUMBERS.items(), key=lambda pair: pair[0] != self.decimal)

    def numbers(self, column: CellArray) -> np.ndarray:
        """Like `CellArray.numbers`, but a censored value is its bound, and true is 1."""
        numbers = column.numbers()
        rows = np.isnan(numbers)
        if column.is_typed or not (rows := rows & ~column.is_missing()).any():
            return numbers
        odd = column[rows]
        found = odd.each(lambda cell: TRUTH_NUMBERS.get(cell.lower(), np.nan), np.float64)
        bounds = pc.replace_substring_regex(odd.arrow(), BOUND, "")
        is_open = matches(odd.arrow(), BOUND)
        for decimal, pattern in self.number_patterns():
            fits = is_open & matches(bounds, pattern)
            is_open &= ~fits
            if decimal:
                plain = numbers_and_dates.plain_numbers(bounds, fits, decimal)
                found[fits] = CellArray(plain)[fits].numbers()
        numbers[rows] = found
        return numbers


def truth_words(categories: Sequence[str] | None) -> tuple[str, str] | None:
    """Returns a boolean column's own words for false and true; None for any other column."""
    keys = set(map(cells.key_of, categories or ()))
    # One of the two may have been too rare to be found, but a lone "f" or "1" could be anything.
    is_enough = len(keys) == 2 or bool(keys & {"false", "true", "no", "yes"})
    return next((pair for pair in TRUTH_WORDS if is_enough and keys <= set(pair)), None)

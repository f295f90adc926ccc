"""The ways in which people write numbers and dates, and how each becomes a plain cell.

A plain number has a decimal point and no other mark. A plain date is an ISO date, to the minute.
Each rule reads one cell under one convention, and `tables/notation.py` chooses a file's. The
patterns keep to the syntax that Python and RE2 (in Arrow and in TensorFlow) have in common.

A schema that has a `Spelling` follows these rules, in Python and in its serving graph. One that has
none reads only plain numbers, ISO dates and its own categories.
"""

import dataclasses
import datetime
import functools
import re
from collections.abc import Iterable, Sequence

import numpy as np
from pyarrow import compute as pc

from tfdpsc.data import cells
from tfdpsc.data.cells import CellArray
from tfdpsc.errors import require_choice

DECIMALS = ("point", "comma")
DATE_ORDERS = ("dmy", "mdy")
CHOICES = {"decimal": DECIMALS, "date_order": DATE_ORDERS}
# It rises when a cell is read differently. A model keeps the version that it was trained with.
VERSION = 2
Rewrites = Iterable[tuple[str, str]]  # Patterns and their replacements, applied in order.


def _amount(ungrouped: str, grouped: str) -> str:
    """An exponent rules out thousands, and a typed value may carry one only to say so."""
    digits = rf"(?:{ungrouped})(?:[eE][+-]?\d+)?|{grouped}"
    return rf"^(?:[+-]?[$€£¥₹]? ?|[$€£¥₹] ?[+-])(?:{digits}) ?[$€£¥₹%]?$"


# What reads as a number, by decimal mark.
NUMBERS = {
    "point": _amount(
        r"\d*\.?\d+", r"[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[ '’]\d{3})+)(?:\.\d+)?"
    ),
    "comma": _amount(r"\d+(?:,\d+)?", r"[1-9]\d{0,2}(?:[. '’]\d{3})+(?:,\d+)?"),
}
_PERCENT = (
    (r"([eE][+-]?\d+)%$", r"\1"),
    (r"e0$", ""),
    (r"^\+?(-?)(\d*)\.?(\d*)%$", r"\1 000\2.\3%"),
    (r"^(-?) 0*(\d+)(\d\d)\.(\d*)%$", r"\1\2.\3\4"),
)
# The replacements, in order, that make such a number plain.
NUMBER_REWRITES = {
    "point": (("[$€£¥₹ '’,]", ""), *_PERCENT),
    "comma": (("[$€£¥₹ '’.]", ""), (",", "."), *_PERCENT),
}
# Accountants' signs: ($12), $(12) and 12- are negative, and $ - is nothing.
SIGN_REWRITES = (
    (r"^([$€£¥₹]?) ?\( ?(.*?) ?\)( ?[$€£¥₹%]?)$", r"-\1\2\3"),
    (r"^(.*\d) ?-( ?[$€£¥₹%]?)$", r"-\1\2"),
    (r"^(?:[$€£¥₹] ?-|- ?[$€£¥₹])$", "0"),
)
# A time of day is the number that its digits make: 2:05:30 PM is 14.0530. No cell has a newline,
# so one marks a time that is still to be moved by its half of the day.
CLOCK_REWRITES = (
    (r"(?i)^0?(\d\d?):([0-5]\d)(?::([0-5]\d)(?:\.\d+)?)?(?: ?([ap])\.?m\.?)?$", "\\1.\\2\\3\n\\4"),
    (r"^12(\.\d+)\n[Aa]", r"0\1"),
    *((rf"^{hour}(\.\d+)\n[Pp]", rf"{hour + 12}\1") for hour in range(1, 12)),
    (r"\n.?", ""),
)

# Formats for `strptime`, by the order that they show. "any" fits both orders.
DATE_FORMATS = {
    "any": ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %b %y", "%b %d %Y"),
    "dmy": ("%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y", "%d/%m/%y", "%d.%m.%y"),
    "mdy": ("%m/%d/%Y", "%m-%d-%Y", "%m.%d.%Y", "%m/%d/%y", "%m.%d.%y"),
}
# A year of two digits is one of the hundred from this, as in Excel. That keeps births in the past.
FIRST_SHORT_YEAR = 1930
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# The replacements that bring a day in lower case, with a named month, to one of those formats.
MONTH_REWRITES = (
    (r"\b(jan|feb|mar|apr|jun|jul|aug)(?:uary|ruary|ch|il|e|y|ust)\b", r"\1"),
    (r"\b(sep|oct|nov|dec)(?:t|tember|ober|ember)\b", r"\1"),
    (r"^(\d\d?)\.?[ -]([a-z]{3})\.?,?[ -](\d+)$", r"\1 \2 \3"),
    (r"^([a-z]{3})\.? (\d\d?),? (\d+)$", r"\1 \2 \3"),
)
# The replacements that take a weekday and a time zone from a date in lower case, and part the
# fields that Stata and SAS join: 07mar2023:14:05:00.
DATE_REWRITES = (
    (r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
    (r"^(\d\d?)([a-z]{3})(\d\d\d\d|\d\d)(?:$|:|\b )", r"\1 \2 \3 "),
    (r"(\d)(?:st|nd|rd|th)\b", r"\1"),
    (r"\b([ap])\.m\.", r"\1m"),
    (r"(:\d\d(?:[.,]\d+)?(?: ?[ap]m)?) (?:[a-z]{3,5}|(?:gmt|utc)?[+-][\d:]+)(?: \(.*\))?$", r"\1"),
    (" $", ""),
)
# A text in lower case as its day, hour, minute and half of the day.
TIMED = r"^(.*?)(?:,?[ t](\d\d?):(\d\d)(?::\d\d(?:[.,]\d+)?)? ?([ap]m)?)?$"
# Quickly rules out most of what is no date.
MAYBE_DATE = (
    r"^(?:[A-Za-z]{3,9}\.?,? )?"
    r"(?:\d+[-/.]\d+[-/.]\d|\d\d?(?:\.|\w\w)?[ -]?[A-Za-z]{3}|[A-Za-z]{3,9}\.? \d\w*,? \d)"
)
_FIELDS = {"Y": r"\d{4}", "y": r"\d\d", "m": r"\d\d?", "d": r"\d\d?", "b": "|".join(MONTHS)}


def pattern_of(date_format: str) -> str:
    """Returns a pattern with one group for each field of a date format."""
    # With dots and a short year, 1.2.24 is more likely a version or a code than 01.02.24 is.
    padded = {"m": r"\d\d", "d": r"\d\d"} if date_format.endswith(".%y") else {}
    escaped = date_format.replace(".", r"\.")
    return re.sub("%(.)", lambda field: f"({(_FIELDS | padded)[field[1]]})", escaped)


def rewritten(column: CellArray, rows: np.ndarray, rewrites: Rewrites) -> CellArray:
    """Applies replacements to the marked texts."""
    texts = column[rows].arrow()
    for pattern, replacement in rewrites if len(texts) else ():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return column.replaced(rows, texts)


def _substituted(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text, flags=re.A)
    return text


def date_readings(cell: str, rewrites: Rewrites, first_short_year: int) -> dict[str, str]:
    """Returns a cell's plain date under each order that can read it; nothing for other text."""
    timed = re.match(TIMED, _substituted(cell.lower(), rewrites), re.A)
    assert timed is not None
    day, hour, minute = timed[1], int(timed[2] or 0), int(timed[3] or 0)
    hour = hour % 12 + 12 * (timed[4] == "pm") if timed[4] else hour
    if hour > 23 or minute > 59:
        return {}
    clock = f" {hour:02}:{minute:02}" if hour or minute else ""
    return {order: date + clock for order, date in _days(day, first_short_year).items()}


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str, first_short_year: int) -> dict[str, str]:
    text, dates = _substituted(text, MONTH_REWRITES), {}
    for order, date_format, shape in _SHAPES:
        if shape.fullmatch(text):
            try:
                date = datetime.datetime.strptime(text, date_format).date()
            except ValueError:
                continue
            if "%y" in date_format:
                date = date.replace(first_short_year + (date.year - first_short_year) % 100)
            dates[order] = date.isoformat()
    return dates


_SHAPES = [
    (order, date_format, re.compile(pattern_of(date_format), re.A))
    for order, formats in DATE_FORMATS.items()
    for date_format in formats
]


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
        version: The `VERSION` by which the training data was read.
    """

    decimal: str | None = None
    date_order: str | None = None
    as_written: tuple[str, ...] = ()
    version: int = 1

    def __post_init__(self) -> None:
        if self.decimal is not None:
            require_choice("The decimal mark", self.decimal, DECIMALS)
        if self.date_order is not None:
            require_choice("The date order", self.date_order, DATE_ORDERS)

    def known(self, rewrites: Rewrites) -> Rewrites:
        """Returns the rewrites of signs, clocks or dates, of which the first version had none."""
        return rewrites if self.version > 1 else ()

    def number_patterns(self) -> list[tuple[str, str]]:
        """Returns (decimal mark, pattern) pairs. The first pattern that a cell matches reads it."""
        if self.decimal is None:  # Then 1,234 has no reading.
            return [("", r"^\D*[1-9]\d{0,2},\d{3}\D*$"), *NUMBERS.items()]
        return sorted(NUMBERS.items(), key=lambda pair: pair[0] != self.decimal)

    def numbers(self, column: CellArray) -> np.ndarray:
        """Like `CellArray.numbers`, but a censored value is its bound, and true is 1."""
        numbers = column.numbers()
        if not (is_odd := np.isnan(numbers) & ~column.is_missing()).any():
            return numbers
        numbers[is_odd] = column[is_odd].each(lambda cell: TRUTH_NUMBERS.get(cell.lower(), np.nan))
        is_open = column.matches(BOUND)
        rewrites = [(BOUND, ""), *self.known((*SIGN_REWRITES, *CLOCK_REWRITES))]
        bounds = rewritten(column, is_open, rewrites)
        for decimal, pattern in self.number_patterns():
            fits = is_open & bounds.matches(pattern)
            is_open &= ~fits
            if decimal:
                numbers[fits] = rewritten(bounds, fits, NUMBER_REWRITES[decimal])[fits].numbers()
        return numbers


def truth_words(categories: Sequence[str] | None) -> tuple[str, str] | None:
    """Returns a boolean column's own words for false and true; None for any other column."""
    keys = set(map(cells.key_of, categories or ()))
    # One of the two may have been too rare to be found, but a lone "f" or "1" could be anything.
    is_enough = len(keys) == 2 or bool(keys & {"false", "true", "no", "yes"})
    return next((pair for pair in TRUTH_WORDS if is_enough and keys <= set(pair)), None)

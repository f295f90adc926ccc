"""The ways in which people write numbers and dates, and how each becomes a plain cell.

A plain number has a decimal point and no other mark. A plain date is an ISO date, to the minute.
Each rule reads one cell under one convention, and `Conventions` chooses a file's. The patterns
keep to the syntax that Python and RE2 (in Arrow and in TensorFlow) have in common.

A schema that has a `Spelling` follows these rules, in Python and in its serving graph. One that has
none reads only plain numbers, ISO dates and its own categories.
"""

import collections
import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pyarrow import compute as pc

from tfdpsc.data import cells, evidence
from tfdpsc.data.cells import CellArray
from tfdpsc.errors import InputError, require_choice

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


@functools.cache
def pattern_of(date_format: str) -> str:
    """Returns a pattern with one group for each field of a date format."""
    # With dots and a short year, 1.2.24 is more likely a version or a code than 01.02.24 is.
    padded = {"m": r"\d\d", "d": r"\d\d"} if date_format.endswith(".%y") else {}
    escaped = date_format.replace(".", r"\.")
    return re.sub("%(.)", lambda field: f"({(_FIELDS | padded)[field[1]]})", escaped)


def _replaced(column: CellArray, rows: np.ndarray, rewrites: Rewrites) -> CellArray:
    """Applies replacements to the marked texts."""
    texts = column[rows].arrow()
    for pattern, replacement in rewrites if len(texts) else ():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return column.replaced(rows, texts)


def _substituted(text: str, rewrites: Rewrites) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text, flags=re.A)
    return text


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str, first_short_year: int) -> dict[str, str]:
    text, dates = _substituted(text, MONTH_REWRITES), {}
    for order, formats in DATE_FORMATS.items():
        for date_format in (f for f in formats if re.fullmatch(pattern_of(f), text, re.A)):
            with contextlib.suppress(ValueError):
                date = datetime.datetime.strptime(text, date_format).date()
                if "%y" in date_format:
                    date = date.replace(first_short_year + (date.year - first_short_year) % 100)
                dates[order] = date.isoformat()
    return dates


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
        for name, choices in CHOICES.items():
            if getattr(self, name) is not None:
                require_choice(f"--{name}", getattr(self, name), choices)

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
        bounds = _replaced(column, is_open, rewrites)
        for decimal, pattern in self.number_patterns():
            fits = is_open & bounds.matches(pattern)
            is_open &= ~fits
            if decimal:
                numbers[fits] = _replaced(bounds, fits, NUMBER_REWRITES[decimal])[fits].numbers()
        return numbers


def truth_words(categories: Sequence[str] | None) -> tuple[str, str] | None:
    """Returns a boolean column's own words for false and true; None for any other column."""
    keys = set(map(cells.key_of, categories or ()))
    # One of the two may have been too rare to be found, but a lone "f" or "1" could be anything.
    is_enough = len(keys) == 2 or bool(keys & {"false", "true", "no", "yes"})
    return next((pair for pair in TRUTH_WORDS if is_enough and keys <= set(pair)), None)


# The usual cells, which need no rewriting: simple numbers, and ASCII with no digit and no dollar.
_PLAIN = r"^(?:-?\d+(?:\.\d+)?(?:e[+-]\d+)?|[ -#%-/:-~]*)$"
# But for these, whose point may part thousands.
_GROUPED = r"^-?[1-9]\d{0,2}\.\d{3}$"
_TYPED_FRACTION = "a typed number has a fraction"
_REPEATED_MDY = "a column has two dates that can only be month first"
# By choice, the sign of a cell like 1,234 that it reads otherwise than its alternative does.
_SWAYS = {choice: f"{choice} sways a cell" for choice in (*DECIMALS, *DATE_ORDERS)}


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What the user says and what a file shows about its notation, by which it is rewritten.

    Most cells have one reading. The others (1,234 and 01/02/2024) follow the user's option or the
    unanimous evidence of the file, and are refused otherwise. A later file that has no evidence
    follows the training file. Where records are protected, `doubts` asks for more: any notation but
    the default must be shown by many units.

    Attributes:
        stated: The user's options.
        seen: How many units have a cell that only one decimal mark or date order can read, by its
            name; or one of the other signs above. A sign that none has is left out.
        separator: The separator, if the file is text.
        remembered: What the training file showed, if this is a later one, and the version.
        first_short_year: The earliest year that two digits can mean.
        is_private: Whether a later file is protected, as calibration data is. Its cells may then
            cast doubt on the training file's notation, but never overturn it.
    """

    stated: Spelling = dataclasses.field(default_factory=Spelling)
    seen: Mapping[str, int] = dataclasses.field(default_factory=dict)
    separator: str | None = None
    remembered: Spelling = dataclasses.field(default_factory=Spelling)
    first_short_year: int = FIRST_SHORT_YEAR
    is_private: bool = False

    def _chosen(self, name: str, mark: str) -> str | None:
        """Returns the "decimal" or "date_order" by which to read a cell that has this `mark`."""
        remembered, seen = getattr(self.remembered, name), self.seen.keys() & CHOICES[name]
        if remembered and (self.is_private or not seen):
            seen.add(remembered)
        if name == "decimal":
            # Outside semicolon files a point is decimal by default, so evidence only casts doubt.
            is_usual = self.separator == "," if remembered else self.separator != ";"
            if (mark == "." and is_usual) or (not seen and _TYPED_FRACTION in self.seen):
                seen.add("point")
        elif mark == "." and not remembered and _REPEATED_MDY not in self.seen:
            seen.add("dmy")  # Among dots the day comes first. One date only casts doubt on that.
        return getattr(self.stated, name) or (seen.pop() if len(seen) == 1 else None)

    def shipped(self) -> Spelling:
        """Returns the notation to ship: what is given or remembered, many show, or the default."""
        stated, known = self.stated, self.remembered
        # Semicolons go with either mark, so they have no default.
        usual = None if self.separator == ";" else "point"
        return dataclasses.replace(
            known,
            decimal=stated.decimal or known.decimal or self._shown(DECIMALS) or usual,
            date_order=stated.date_order or known.date_order or self._shown(DATE_ORDERS),
        )

    def doubts(self, is_shipped: bool) -> Iterator[str]:
        """Yields a refusal for each choice that only a few units show, and that matters.

        It matters if it sways a cell, or if the spelling `is_shipped` and is close to changing.
        """
        for name, choices in CHOICES.items():
            for choice in (self.seen.keys() & choices) - {getattr(self.shipped(), name)}:
                is_close = is_shipped and evidence.is_shown(self._lead(choice, choices)) is None
                if (is_close or _SWAYS[choice] in self.seen) and not getattr(self.stated, name):
                    yield (
                        f"Too few records show --{name}={choice} to decide how the others are "
                        f"read. Give --{name} as {' or '.join(choices)}. In a DataFrame, convert "
                        "the numbers and dates that are text."
                    )

    def _lead(self, choice: str, choices: tuple[str, str]) -> int:
        return sum(self.seen.get(c, 0) * (1 if c == choice else -1) for c in choices)

    def _shown(self, choices: tuple[str, str]) -> str | None:
        return next((c for c in choices if evidence.is_shown(self._lead(c, choices))), None)

    def plain(self, column: CellArray, place: Callable[[int], str]) -> CellArray:
        """Returns the column with plain numbers and dates; the same object if it has no others.

        Raises:
            InputError: A cell is ambiguous. The message names it by `place(row)`.
        """
        plain, is_unread = self.rewritten(column)
        if not is_unread.any():
            return plain
        row = int(is_unread.argmax())
        is_date = self._normalized(column).matches(MAYBE_DATE)[row]
        name, example = ("date_order", "2024-01-31") if is_date else ("decimal", "1234.5")
        hint = " For free text, give --text_columns." if column.is_prose().any() else ""
        raise InputError(
            f"{place(row)}: what {column[row]!r} could mean depends on --{name}. Give the right "
            f"one, {' or '.join(CHOICES[name])}, or write the column like {example}.{hint}"
        )

    def rewritten(self, column: CellArray) -> tuple[CellArray, np.ndarray]:
        """Like `plain`, but leaves the ambiguous cells as they are, and marks them."""
        is_plain = column.matches(_PLAIN)
        if self._chosen("decimal", ".") != "point":
            is_plain &= ~column.matches(_GROUPED)
        if column.is_typed or is_plain.all():
            return column, np.zeros(len(column), bool)
        texts, clocks = self._normalized(column), self.remembered.known(CLOCK_REWRITES)
        texts = _replaced(texts, texts.matches(r"^\d+:"), clocks)
        point, comma = (texts.matches(NUMBERS[decimal]) & ~is_plain for decimal in DECIMALS)
        is_either = point & comma & texts.matches("[.,]")
        takes_comma = self.stated.decimal != "point"
        fits = {"point": point & ~is_either, "comma": comma & ~point & takes_comma}
        for mark in ".,":
            if decimal := self._chosen("decimal", mark):
                fits[decimal] |= is_either & texts.matches(f"[{mark}]")
        is_read = fits["point"] | fits["comma"]
        is_unread, maybe = is_either & ~is_read, texts.matches(MAYBE_DATE) & ~is_read
        dates = texts[maybe].each(self._date)
        is_read[maybe], is_unread[maybe] = dates.astype(bool), [date is None for date in dates]
        texts = texts.replaced(maybe & is_read, dates[is_read[maybe]])
        for decimal, rows in fits.items():
            texts = _replaced(texts, rows, NUMBER_REWRITES[decimal])
        return column.replaced(is_read, texts[is_read].arrow()), is_unread

    def _date(self, cell: str) -> str | None:
        """Returns a plain date, "" for other text, and None for a date that cannot be read."""
        readings = self._date_readings(cell)
        dates = set(readings.values())
        if len(dates) > 1 or (self.stated.date_order and readings.keys() & DATE_ORDERS):
            mark = "." if re.match(r"\D*\d\d?\.", cell) else "/"
            return readings.get(self._chosen("date_order", mark) or "")
        return dates.pop() if dates else ""

    def _date_readings(self, cell: str) -> dict[str, str]:
        """Returns a cell's plain date under each order that can read it; nothing for other text."""
        text = _substituted(cell.lower(), self.remembered.known(DATE_REWRITES))
        timed = re.match(TIMED, text, re.A)
        assert timed is not None
        day, hour, minute = timed[1], int(timed[2] or 0), int(timed[3] or 0)
        hour = hour % 12 + 12 * (timed[4] == "pm") if timed[4] else hour
        if hour > 23 or minute > 59:
            return {}
        clock = f" {hour:02}:{minute:02}" if hour or minute else ""
        return {order: date + clock for order, date in _days(day, self.first_short_year).items()}

    def _normalized(self, column: CellArray) -> CellArray:
        """Returns the cells `narrowed`, and with plain signs in place of accountants'."""
        texts = column.rewritten("[^ -~]", cells.narrowed)
        signs = self.remembered.known(SIGN_REWRITES)
        return _replaced(texts, texts.matches(r"[-)] ?\W?$"), signs)

    def having_seen(self, columns: Iterable[CellArray], people: np.ndarray | None) -> "Conventions":
        """Fills in `seen`, from all the columns that may hold numbers or dates."""
        rows: dict[str, Any] = collections.defaultdict(bool)
        for column in columns:
            for sign, marks in self._signs(column):
                rows[sign] = rows[sign] | marks
        seen = {sign: evidence.votes(marks, people) for sign, marks in rows.items() if marks.any()}
        return dataclasses.replace(self, seen=seen)

    def _signs(self, column: CellArray) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the signs of `seen`, each with a mask of the rows that have it."""
        if column.is_typed:
            numbers = column.numbers()
            yield _TYPED_FRACTION, np.floor(numbers) < numbers
            return
        if column.matches(_PLAIN).all():
            is_grouped = column.matches(_GROUPED)
            yield from ((_SWAYS[mark], is_grouped) for mark in DECIMALS)
            yield "point", column.matches(r"\d\.") & ~is_grouped
            return
        texts = self._normalized(column)
        point, comma = (texts.matches(NUMBERS[decimal]) for decimal in DECIMALS)
        yield from (("point", point & ~comma), ("comma", comma & ~point))
        yield from ((_SWAYS[mark], point & comma & texts.matches("[.,]")) for mark in DECIMALS)
        maybe, signs = texts.matches(MAYBE_DATE), np.zeros(len(texts), "S6")
        signs[maybe] = texts[maybe].each(self._date_sign, signs.dtype)
        dmy, mdy, either = (signs == sign for sign in (b"dmy", b"mdy", b"either"))
        yield from (("dmy", dmy), ("mdy", mdy), (_REPEATED_MDY, mdy & (mdy.sum() > 1)))
        yield _SWAYS["mdy"], either
        yield _SWAYS["dmy"], either & ~texts.matches(r"^\D*\d+\.")  # With dots it is the default.

    def _date_sign(self, cell: str) -> str:
        readings = self._date_readings(cell)
        return "either" if len(set(readings.values())) > 1 else " ".join(readings)


def plain_where_clear(column: CellArray) -> CellArray:
    """Rewrites the cells that have exactly one reading, and leaves the others."""
    return Conventions(separator=";").rewritten(column)[0]

"""Chooses a file's decimal mark and date order, and rewrites its numbers and dates by them.

Most cells have one reading. The others (1,234 and 01/02/2024) follow the user's option or the
unanimous evidence of the file, and are refused otherwise. A later file that has no evidence follows
the training file. Where records are protected, `Conventions.doubts` asks for more: any notation but
the default must be shown by many units.
"""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tfdpsc.data import cells, evidence, spelling
from tfdpsc.data.cells import CellArray, matches
from tfdpsc.data.spelling import DATE_ORDERS, DECIMALS, NUMBERS, Spelling
from tfdpsc.errors import InputError

# The usual cells, which are plain under any convention: whole numbers, and decimals that cannot be
# groups of thousands.
_PLAIN = r"^-?(?:\d*|\d+\.(?:\d\d?|\d{4,})|(?:0|\d{4,})\.\d{3})$"
_TYPED_FRACTION = "a typed number has a fraction"
_REPEATED_MDY = "a column has two dates that can only be month first"
# By choice, the sign of a cell like 1,234 that it reads otherwise than its alternative does.
_SWAYS = {choice: f"{choice} sways a cell" for choice in (*DECIMALS, *DATE_ORDERS)}


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What the user says and what a file shows about its notation.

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
    first_short_year: int = spelling.FIRST_SHORT_YEAR
    is_private: bool = False

    def decimal(self, mark: str = ",") -> str | None:
        """Returns the decimal mark by which to read 1.234 or 1,234, given its `mark`."""
        remembered = self.remembered.decimal
        fallback = remembered or ("point" if _TYPED_FRACTION in self.seen else None)
        seen = self.seen.keys() & DECIMALS or set(filter(None, [fallback]))
        if remembered and self.is_private:
            seen |= {remembered}
        # Outside semicolon files a point is decimal by default, so evidence may only cast doubt.
        if mark == "." and (self.separator == "," if remembered else self.separator != ";"):
            seen |= {"point"}
        return self.stated.decimal or _only(seen)

    def date_order(self, mark: str = "/") -> str | None:
        """Returns the order in which to read 01/02/2024 or 01.02.2024, given its `mark`."""
        remembered = self.remembered.date_order
        seen = self.seen.keys() & DATE_ORDERS or set(filter(None, [remembered]))
        if remembered and self.is_private:
            seen |= {remembered}
        # Among dots the day comes first by default. One date only casts doubt on that.
        if mark == "." and not remembered and _REPEATED_MDY not in self.seen:
            seen |= {"dmy"}
        return self.stated.date_order or _only(seen)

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
        for name, choices in spelling.CHOICES.items():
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
        if is_unread.any():
            row = int(is_unread.argmax())
            hint = " For free text, give --text_columns." * bool(column.is_prose().any())
            raise InputError(f"{place(row)}: {self._cure(column[row : row + 1])}{hint}")
        return plain

    def rewritten(self, column: CellArray) -> tuple[CellArray, np.ndarray]:
        """Like `plain`, but leaves the ambiguous cells as they are, and marks them."""
        is_unread = np.zeros(len(column), bool)
        if column.is_typed or not (rows := ~matches(column.arrow(), _PLAIN)).any():
            return column, is_unread
        written = column[rows].arrow()
        texts = self._normalized(written)
        clocks = self.remembered.known(spelling.CLOCK_REWRITES)
        texts = spelling.rewritten(texts, matches(texts, r"^\d+:"), clocks)
        fits = {decimal: matches(texts, NUMBERS[decimal]) for decimal in DECIMALS}
        is_either = fits["point"] & fits["comma"]
        has_mark = {mark: is_either & matches(texts, f"[{mark}]") for mark in ".,"}
        if self.stated.decimal == "point":
            fits["comma"][:] = False
        is_ambiguous = has_mark["."] | has_mark[","]
        fits["comma"] &= ~is_either
        fits["point"] &= ~is_ambiguous
        for mark, is_marked in has_mark.items():
            if decimal := self.decimal(mark):
                fits[decimal] |= is_marked
                is_ambiguous &= ~is_marked
        is_read = fits["point"] | fits["comma"]
        for decimal in DECIMALS:
            texts = spelling.rewritten(texts, fits[decimal], spelling.NUMBER_REWRITES[decimal])
        if (maybe := ~is_read & matches(texts, spelling.MAYBE_DATE)).any():
            dates = CellArray(texts)[maybe].each(self._date)
            is_ambiguous[maybe] = [date is None for date in dates]
            is_read[maybe] = dates.astype(bool)
            texts = cells.replaced(texts, maybe & is_read, dates[dates.astype(bool)])
        is_unread[rows] = is_ambiguous
        new = texts.filter(is_read)
        if new.equals(written.filter(is_read)):
            return column, is_unread
        rows[rows] = is_read
        return CellArray(cells.replaced(column.arrow(), rows, new)), is_unread

    def _date(self, cell: str) -> str | None:
        """Returns a plain date, "" for other text, and None for a date that cannot be read."""
        readings = self._date_readings(cell)
        dates = set(readings.values())
        if len(dates) > 1 or (self.stated.date_order and readings.keys() & set(DATE_ORDERS)):
            mark = "." if re.match(r"\D*\d\d?\.", cell) else "/"
            return readings.get(self.date_order(mark) or "")
        return dates.pop() if dates else ""

    def _date_readings(self, cell: str) -> dict[str, str]:
        rewrites = self.remembered.known(spelling.DATE_REWRITES)
        return spelling.date_readings(cell, rewrites, self.first_short_year)

    def _normalized(self, texts: pa.Array) -> pa.Array:
        """Turns full-width digits, typographic and accountants' minus signs and the like plain."""

        def normalized(cell: str) -> str:
            return unicodedata.normalize("NFKC", cell).replace("−", "-")

        texts = cells.rewritten(texts, matches(texts, "[^ -~]"), normalized)
        signs = self.remembered.known(spelling.SIGN_REWRITES)
        return spelling.rewritten(texts, matches(texts, r"[-)] ?\W?$"), signs)

    def _cure(self, cell: CellArray) -> str:
        """Says what is wrong with an ambiguous cell, and which option settles it."""
        dates = self._date_readings(self._normalized(cell.arrow())[0].as_py())
        if len(dates) == 1:
            return f"{cell[0]!r} is not a date in the order given. Correct it, or --date_order."
        readings = dates or {
            decimal: dataclasses.replace(self, stated=Spelling(decimal)).plain(cell, str)[0]
            for decimal in DECIMALS
        }
        flag = "--date_order" if dates else "--decimal"
        options = " or ".join(f"{value} ({flag}={name})" for name, value in readings.items())
        plain = "2024-01-31" if dates else "1234.5"
        return f"{cell[0]!r} could mean {options}. Say which, or write the column like {plain}."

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
        is_plain = matches(column.arrow(), _PLAIN)
        yield "point", is_plain & matches(column.arrow(), r"\.")
        if not is_plain.all():
            for sign, marks in self._signs_in(self._normalized(column[~is_plain].arrow())):
                rows = ~is_plain
                rows[rows] = marks
                yield sign, rows

    def _signs_in(self, texts: pa.Array) -> Iterator[tuple[str, np.ndarray]]:
        """Like `_signs`, for the cells that are not plain."""
        point, comma = (matches(texts, NUMBERS[decimal]) for decimal in DECIMALS)
        yield from (("point", point & ~comma), ("comma", comma & ~point))
        yield from ((_SWAYS[mark], point & comma & matches(texts, "[.,]")) for mark in DECIMALS)
        maybe, signs = matches(texts, spelling.MAYBE_DATE), np.full(len(texts), "", object)
        signs[maybe] = CellArray(texts)[maybe].each(self._date_sign)
        yield from ((order, signs == order) for order in DATE_ORDERS)
        yield _REPEATED_MDY, (signs == "mdy") & ((signs == "mdy").sum() > 1)
        yield _SWAYS["mdy"], signs == "either"
        # With dots, the day comes first by default.
        yield _SWAYS["dmy"], (signs == "either") & ~matches(texts, r"^\D*\d+\.")

    def _date_sign(self, cell: str) -> str:
        readings = self._date_readings(cell)
        return "either" if len(set(readings.values())) > 1 else " ".join(readings)


def plain_where_clear(column: CellArray) -> CellArray:
    """Rewrites the cells that have exactly one reading, and leaves the others."""
    return Conventions(separator=";").rewritten(column)[0]


def _only(choices: set[str]) -> str | None:
    return next(iter(choices)) if len(choices) == 1 else None

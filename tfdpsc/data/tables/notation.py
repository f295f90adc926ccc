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

from tfdpsc.data import evidence, spelling
from tfdpsc.data.cells import CellArray
from tfdpsc.data.spelling import CHOICES, DATE_ORDERS, DECIMALS, NUMBERS, Spelling
from tfdpsc.errors import InputError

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
        is_date = self._normalized(column).matches(spelling.MAYBE_DATE)[row]
        name, example = ("date_order", "2024-01-31") if is_date else ("decimal", "1234.5")
        raise InputError(
            f"{place(row)}: what {column[row]!r} could mean depends on --{name}. Give the right "
            f"one, {' or '.join(CHOICES[name])}, or write the column like {example}."
            + " For free text, give --text_columns."
            * bool(column.is_prose().any())
        )

    def rewritten(self, column: CellArray) -> tuple[CellArray, np.ndarray]:
        """Like `plain`, but leaves the ambiguous cells as they are, and marks them."""
        is_plain = column.matches(_PLAIN)
        if self._chosen("decimal", ".") != "point":
            is_plain &= ~column.matches(_GROUPED)
        if column.is_typed or is_plain.all():
            return column, np.zeros(len(column), bool)
        texts, clocks = self._normalized(column), self.remembered.known(spelling.CLOCK_REWRITES)
        texts = spelling.rewritten(texts, texts.matches(r"^\d+:"), clocks)
        point, comma = (texts.matches(NUMBERS[decimal]) & ~is_plain for decimal in DECIMALS)
        is_either = point & comma & texts.matches("[.,]")
        takes_comma = self.stated.decimal != "point"
        fits = {"point": point & ~is_either, "comma": comma & ~point & takes_comma}
        for mark in ".,":
            if decimal := self._chosen("decimal", mark):
                fits[decimal] |= is_either & texts.matches(f"[{mark}]")
        is_read = fits["point"] | fits["comma"]
        is_unread, maybe = is_either & ~is_read, texts.matches(spelling.MAYBE_DATE) & ~is_read
        dates = texts[maybe].each(self._date)
        is_read[maybe], is_unread[maybe] = dates.astype(bool), [date is None for date in dates]
        texts = texts.replaced(maybe & is_read, dates[is_read[maybe]])
        for decimal, rows in fits.items():
            texts = spelling.rewritten(texts, rows, spelling.NUMBER_REWRITES[decimal])
        return column.replaced(is_read, texts[is_read].arrow()), is_unread

    def _date(self, cell: str) -> str | None:
        """Returns a plain date, "" for other text, and None for a date that cannot be read."""
        readings = self._date_readings(cell)
        dates = set(readings.values())
        if len(dates) > 1 or (self.stated.date_order and readings.keys() & set(DATE_ORDERS)):
            mark = "." if re.match(r"\D*\d\d?\.", cell) else "/"
            return readings.get(self._chosen("date_order", mark) or "")
        return dates.pop() if dates else ""

    def _date_readings(self, cell: str) -> dict[str, str]:
        rewrites = self.remembered.known(spelling.DATE_REWRITES)
        return spelling.date_readings(cell, rewrites, self.first_short_year)

    def _normalized(self, column: CellArray) -> CellArray:
        """Turns full-width digits, typographic and accountants' minus signs and the like plain."""
        texts = column.rewritten(
            "[^ -~]", lambda cell: unicodedata.normalize("NFKC", cell).replace("−", "-")
        )
        signs = self.remembered.known(spelling.SIGN_REWRITES)
        return spelling.rewritten(texts, texts.matches(r"[-)] ?\W?$"), signs)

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
        maybe, signs = texts.matches(spelling.MAYBE_DATE), np.zeros(len(texts), "S6")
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

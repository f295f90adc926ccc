"""Rewrites numbers and dates, as people type them, with a decimal point and as ISO dates.

Most cells have one reading. The others (1,234 and 01/02/2024) follow the user's option or the
unanimous evidence of the file, and are refused otherwise. So one more record can make a file
ambiguous, but cannot change how an accepted file's other records are read.
"""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.tables.headers import Table
from tfdpsc.errors import InputError, require_choice

DECIMALS = ("point", "comma")
DATE_ORDERS = ("dmy", "mdy")

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august", "september"),
    *("october", "november", "december"),
)
_AMOUNT = re.compile(r"([+-]?)[$€£¥₹]? ?([+-]?)([\d.,' ’]*\d)([eE][+-]?\d+)? ?([$€£¥₹%]?)", re.A)
_DIGITS = {
    "point": re.compile(r"(\d*|[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?:[ '’]\d{3})+))(?:\.(\d+))?"),
    "comma": re.compile(r"(\d+|[1-9]\d{0,2}(?:[. '’]\d{3})+)(?:,(\d+))?"),
}
_TIME = re.compile(r"(.*?),?[ T](\d\d?):(\d\d)(?::\d\d(?:[.,]\d+)?)? ?([AP]M)?", re.I | re.A)
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)", re.A)
_YEAR_LAST = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)", re.A)
_NAMED_MONTH = (
    re.compile(r"(?P<d>\d\d?)\.?[ -](?P<m>[a-z]{3,9})\.?,?[ -](?P<y>\d{4}|\d\d)", re.I | re.A),
    re.compile(r"(?P<m>[a-z]{3,9})\.? (?P<d>\d\d?),? (?P<y>\d{4})", re.I | re.A),
)


@dataclasses.dataclass(frozen=True)
class Notation:
    """The user's answers for files that can be read in more than one way.

    Attributes:
        header: "yes" or "no": whether the file has a row of column names.
        decimal: "point" or "comma".
        date_order: "dmy" or "mdy".
    """

    header: str | None = None
    decimal: str | None = None
    date_order: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (
            ("header", ("yes", "no")),
            ("decimal", DECIMALS),
            ("date_order", DATE_ORDERS),
        ):
            if getattr(self, name) is not None:
                require_choice(f"--{name}", getattr(self, name), choices)


def readings(cell: str) -> dict[str, str]:
    """Returns a cell's value under each convention that can read it; nothing for other text."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    return _number_readings(cell) or _date_readings(cell)


def plain_cell(cell: str) -> str:
    """Rewrites a cell if it has exactly one reading."""
    values = set(readings(cell).values())
    return values.pop() if len(values) == 1 else cell


def plain_columns(table: Table, names: Sequence[str], given: Notation) -> dict[str, np.ndarray]:
    """Returns the named columns with every number and date rewritten."""
    rewritten: dict[str, str] = {}
    ambiguous: dict[str, dict[str, str]] = {}
    evidence: set[str] = set()
    for cell in set().union(*(table.column(name).tolist() for name in names)):
        if cell.isascii() and cell.isdecimal():
            continue
        found = readings(cell)
        if len(found) == 1:
            evidence.update(found)
        if len(set(found.values())) > 1 or _contradicts(found, given):
            ambiguous[cell] = found
        elif found and not (given.decimal == "point" and list(found) == ["comma"]):
            rewritten[cell] = next(iter(found.values()))
    for cell, found in ambiguous.items():
        convention = _convention(cell, found, evidence, given, table.grid.separator)
        if convention in found:
            rewritten[cell] = found[convention]
    unread = ambiguous.keys() - rewritten.keys()
    columns = {}
    for name in names:
        column = table.column(name).tolist()
        if not unread.isdisjoint(column):
            row = next(i for i, cell in enumerate(column) if cell in unread)
            raise InputError(
                f"{table.place(row, name)}: {_cure(column[row], ambiguous[column[row]])}"
            )
        columns[name] = np.array([rewritten.get(cell, cell) for cell in column], dtype=object)
    return columns


def _contradicts(found: dict[str, str], given: Notation) -> bool:
    is_date = not found.keys().isdisjoint(DATE_ORDERS)
    return is_date and given.date_order is not None and given.date_order not in found


def _convention(
    cell: str, found: dict[str, str], evidence: set[str], given: Notation, separator: str | None
) -> str | None:
    is_number = "point" in found
    if chosen := given.decimal if is_number else given.date_order:
        return chosen
    seen = evidence & set(DECIMALS if is_number else DATE_ORDERS)
    # Outside semicolon files a point is decimal by default, so evidence may only cast doubt on it.
    if is_number and "." in cell and separator != ";":
        seen.add("point")
    return seen.pop() if len(seen) == 1 else None


def _cure(cell: str, found: dict[str, str]) -> str:
    if len(found) == 1:
        return f"{cell!r} is not a date in the order given. Correct it, or --date_order."
    flag = "--decimal" if "point" in found else "--date_order"
    options = " or ".join(f"{value} ({flag}={name})" for name, value in found.items())
    return f"{cell!r} could mean {options}. Say which."


def _number_readings(cell: str) -> dict[str, str]:
    amount = _AMOUNT.fullmatch(cell)
    if amount is None or (amount[1] and amount[2]):
        return {}
    found = {}
    for name, pattern in _DIGITS.items():
        if digits := pattern.fullmatch(amount[3]):
            number = amount[1] + amount[2] + re.sub(r"\D", "", digits[1])
            number += (f".{digits[2]}" if digits[2] else "") + (amount[4] or "").removesuffix("e0")
            is_percent = amount[5] == "%" and not amount[4]
            found[name] = f"{Decimal(number).scaleb(-2):f}" if is_percent else number
    # An exponent rules out thousands, and typed values carry one only to say so.
    if amount[4] and len(set(found.values())) > 1:
        return {"any": found["point" if "." in cell else "comma"]}
    return found


def _date_readings(cell: str) -> dict[str, str]:
    clock = ""
    if timed := _TIME.fullmatch(cell):
        cell, hour, half = timed[1], int(timed[2]), (timed[4] or "").upper()
        hour = hour % 12 + 12 * (half == "PM") if half else hour
        clock = f" {hour:02}:{timed[3]}".removesuffix(" 00:00")
    found = {}
    for name, (year, month, day) in _date_parts(cell).items():
        century = "" if len(year) == 4 else "19" if year >= "69" else "20"
        date = f"{century}{year}-{int(month):02}-{int(day):02}{clock}"
        if not math.isnan(cells.day_of(date)):
            found[name] = date
    return found


def _date_parts(cell: str) -> dict[str, tuple[str, str, str]]:
    """Returns (year, month, day) by convention."""
    if match := _YEAR_FIRST.fullmatch(cell):
        return {"any": (match[1], match[3], match[4])}
    if match := _YEAR_LAST.fullmatch(cell):
        first, mark, second, year = match.groups()
        if len(year) == 2 and mark != "/" and not (mark == "." and len(cell) == 8):
            return {}  # More likely a version or a code.
        if mark == ".":
            return {"any": (year, second, first)}
        return {"dmy": (year, second, first), "mdy": (year, first, second)}
    for pattern in _NAMED_MONTH:
        if match := pattern.fullmatch(cell):
            months = [i for i, name in enumerate(_MONTHS, 1) if name.startswith(match["m"].lower())]
            return {"any": (match["y"], str(months[0]), match["d"])} if months else {}
    return {}

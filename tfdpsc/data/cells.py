"""The rules for one cell of a table: its text, its number, its date, and whether it is missing.

Each rule sees a single cell, so no record affects another. `CellArray` applies them to a column.
Cells are text in one notation: a decimal point, ISO dates, and "" when missing. The patterns are
shared with Arrow and the serving graph, so they keep to what Python and RE2 have in common.
"""

import datetime
import json
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfdpsc.data import storage

SPACES = "[\\x00\t-\r \u00a0\u2000-\u200b\u202f\u3000\ufeff]+"
WHOLE_NUMBER = r"^([+-]?[0-9]+)\.0*$"
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|[+-]?inf(inity)?"  # In either case.
ISO_DATE = r"([0-9]{4})-([0-9]{2})-([0-9]{2})(?:[Tt ]([0-9]{2}):([0-9]{2}).*)?"
# Like the postcode 02134 or the diagnosis V57: a sign that the numbers beside it are codes too.
CODE = r"0[0-9]+|[A-Za-z]{1,3}-?[0-9][0-9A-Za-z.]*"
LEAST_SHARE_OF_CODES = 0.01
# "None" is absent on purpose: it is often a real answer.
MISSING = (
    *("", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "\\n", ".", "-", "--", "–", "—"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)

# Python's strings may hold these, but UTF-8 cannot.
SURROGATES = re.compile("[\ud800-\udfff]")

_SPACES = re.compile(SPACES)
_WHOLE_NUMBER = re.compile(WHOLE_NUMBER)
_WHOLE_LABEL = re.compile(r"^([+-]?[0-9]+)(?:\.0*|,00?)$")  # 1,000 is not 1.
_SIGNED_LABEL = re.compile(r"^(?:\+|(-))?([0-9]+\.[0-9]*?[1-9](?=0*$)|[0-9]+$)0*$")
_ISO_DATE = re.compile(ISO_DATE)
_NUMBER = re.compile(NUMBER, re.I)
_EXPONENT_FORM = re.compile(r"-?[0-9]\.[0-9]+e[+-]?[0-9]+")
_MISSING = frozenset(MISSING)
_EPOCH = datetime.datetime(1970, 1, 1)

# The hashed n-grams read no further into a text.
MOST_CHARACTERS = 10_000

_WORD = r"[\pL\pM'’]+\pP*"
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー]{8}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{16}"
_PROSE = f"(?:^| ){_WORD}(?: (?:.* )?{_WORD}){{3}}(?: |$)|{_UNSPACED}"

TEXT = pa.large_string()
_ROWS_AT_A_TIME = 1 << 14
_ANY_MISSING = f"^(?i:{'|'.join(map(re.escape, MISSING))})$"
_UNTIDY = "[^ -~]|  "
_TO_ONES = bytes.maketrans(b"23456789", b"1" * 8)
_LARGEST_KEPT_SHAPES = 1 << 20  # In bytes. Those of free text are as large as the column.


def tidy(text: str) -> str:
    """Trims a text, and makes its inner spaces and its accents uniform."""
    return unicodedata.normalize("NFC", _SPACES.sub(" ", text).strip(" "))


def narrowed(text: str) -> str:
    """Turns full-width characters, typographic minus signs and the like plain."""
    return unicodedata.normalize("NFKC", text).replace("−", "-")


def text_of(value: Any) -> str:
    """Writes a Python, NumPy or pandas value as a cell."""
    if isinstance(value, str):
        return tidy(value if value.isascii() else SURROGATES.sub("\ufffd", value))
    if value is None:
        return ""
    if isinstance(value, bytes):
        return tidy(value.decode(errors="replace"))
    if isinstance(value, bool | np.bool_):
        return str(bool(value))
    if isinstance(value, numbers.Integral):
        return str(value)
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    text = str(value)
    if text in ("NaT", "<NA>"):
        return ""
    if isinstance(value, datetime.timedelta):
        return text_of(value.total_seconds())
    if isinstance(value, datetime.date | np.datetime64):
        return re.sub(r" 00:00(:00(\.0+)?)?$", "", text.replace("T", " "))
    return tidy(text)


def is_missing(cell: str) -> bool:
    """Tells whether a tidy cell stands for no value."""
    return cell.lower() in _MISSING


def key_of(cell: str) -> str:
    """Returns the form in which categories are compared; "" when missing."""
    key = _WHOLE_NUMBER.sub(r"\1", tidy(cell).lower())
    return "" if key in _MISSING else key


def name_key(name: str) -> str:
    """Returns the form in which column names are compared."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold()).strip()


def label_of(cell: str) -> str:
    """Returns a label as it is spelled, less a closing full stop; "" when missing."""
    label = _WHOLE_LABEL.sub(r"\1", tidy(cell))
    if _EXPONENT_FORM.fullmatch(label):  # NumPy's savetxt writes whole numbers like this.
        label = text_of(float(label))
    # "-" is a class where the other one is "+".
    return "" if is_missing(label) and label != "-" else label.removesuffix(".")


def label_key(label: str) -> str:
    """Returns the form in which labels are compared, in which +1 is 1 and 0.50 is 0.5."""
    key = label_of(narrowed(label)).casefold()
    return _SIGNED_LABEL.sub(r"\1\2", key)


def number_of(cell: str) -> float:
    """Returns a cell's number, or NaN."""
    return float(cell) if _NUMBER.fullmatch(cell) else math.nan


def day_of(cell: str) -> float:
    """Returns an ISO date as days since 1970, or NaN. Seconds and time zones are ignored."""
    match = _ISO_DATE.fullmatch(cell)
    if match is None:
        return math.nan
    year, month, day, hour, minute = (int(part or 0) for part in match.groups())
    try:
        moment = datetime.datetime(year, month, day, hour, minute)
    except ValueError:
        return math.nan
    return (moment - _EPOCH) / datetime.timedelta(days=1)


def date_of(day: float) -> str:
    """Writes days since 1970 as an ISO date."""
    return (_EPOCH + datetime.timedelta(days=day)).date().isoformat()


def each(function: Callable[[str], Any], texts: Iterable[str], dtype: Any = object) -> np.ndarray:
    """Applies `function` to every cell, computing it once for each distinct one."""
    texts = list(texts)
    results = {cell: function(cell) for cell in set(texts)}
    return np.array([results[cell] for cell in texts], dtype=dtype)


def texts_of(values: Iterable[Any]) -> np.ndarray:
    """Writes values as an array of cells."""
    return np.array([text_of(value) for value in values], dtype=object)


class CellArray:
    """A column of tidy texts, or of the numbers that a typed source gave, in an Arrow array.

    It is indexed and iterated like a NumPy array of `str`, in which a missing number is "".
    Its methods are far quicker than a loop over those texts.

    Args:
        values: Texts of the type `TEXT`, or integers or floats. A null is an empty cell.
        content: The file that holds them, if any.
    """

    def __init__(
        self, values: pa.Array | pa.ChunkedArray, content: storage.Content | None = None
    ) -> None:
        self._values = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        self._content = content
        self._shapes: tuple[pa.Array, np.ndarray] | None = None
        self._matching: dict[str, np.ndarray] = {}  # By pattern, the shapes that have it.

    @classmethod
    def of(cls, texts: "Iterable[str] | CellArray") -> "CellArray":
        """Takes texts that are tidy already."""
        return texts if isinstance(texts, CellArray) else cls(pa.array(list(texts), TEXT))

    @property
    def is_typed(self) -> bool:
        """Whether the cells are numbers that never were text."""
        return self._values.type != TEXT

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, rows: int) -> str: ...
    @overload
    def __getitem__(self, rows: slice | np.ndarray) -> "CellArray": ...
    def __getitem__(self, rows: int | slice | np.ndarray) -> "str | CellArray":
        if isinstance(rows, slice):
            part = CellArray(self._values[rows], self._content)
        elif np.ndim(rows) == 0:
            return self[rows : rows + 1 or None].tolist()[0]
        else:
            rows = as_indices(rows)
            part = CellArray(self[: rows.max(initial=0) + 1].arrow().take(rows))
        if self._shapes is not None:
            part._shapes, part._matching = (self._shapes[0], self._shapes[1][rows]), self._matching
        return part

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from self[start : start + _ROWS_AT_A_TIME].tolist()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.each(str, dtype or object)

    def tolist(self) -> list[str]:
        """Returns the texts."""
        return self.texts().to_pylist()

    def arrow(self) -> pa.Array:
        """Returns the texts or the numbers."""
        storage.release(self._content)
        values = self._values
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
        return values.fill_null("") if values.null_count and not self.is_typed else values

    def texts(self, legacy: Any = "1.21") -> pa.Array:
        """Returns the cells as `text_of` writes them, under NumPy's print option `legacy`.

        Cache keys hash these, and NumPy 2.3 began to write large float32 values with an exponent.
        """
        values = self.arrow()
        texts = CellArray(values.cast(TEXT))
        if not pa.types.is_floating(values.type):
            return texts.arrow()
        # Arrow writes the same digits as Python, but turns to an exponent at other sizes.
        floats = np.asarray(values)
        differs = ~(((np.abs(floats) > 1.001e-4) & (np.abs(floats) < 1e9)) | (floats == 0))
        distinct, places = np.unique(floats[differs], return_inverse=True)
        with np.printoptions(legacy=legacy):
            return texts.replaced(differs, texts_of(distinct)[places]).arrow()

    def distinct(self) -> "CellArray":
        """Returns each cell once."""
        return CellArray(self.arrow().unique())

    def each(self, rule: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """Applies a rule in Python, once for each distinct cell."""
        encoded = self.texts().dictionary_encode()
        results = np.array([rule(cell) for cell in encoded.dictionary.to_pylist()], dtype)
        return results[encoded.indices.to_numpy()]

    def matches(self, pattern: str) -> np.ndarray:
        """Marks the texts in which an RE2 pattern is found. Typed numbers match nothing.

        The pattern sees each *shape* once: a text in which the digits from 1 to 9 are all 1. A
        million numbers or dates have only a few hundred shapes.
        """
        if self.is_typed:
            return np.zeros(len(self), bool)
        shapes, places = self._shapes or _shapes_of(self.arrow())
        if (marks := self._matching.get(pattern)) is None:
            marks = np.asarray(pc.match_substring_regex(shapes, pattern))
        if shapes.nbytes <= _LARGEST_KEPT_SHAPES:
            self._shapes, self._matching[pattern] = (shapes, places), marks
        return marks.take(places)

    def replaced(self, rows: np.ndarray, new: pa.Array | np.ndarray) -> "CellArray":
        """Returns the column with the marked cells replaced by `new`; itself if none is marked."""
        if not rows.any():
            return self
        return CellArray(pc.replace_with_mask(self.arrow(), pa.array(rows), pa.array(new, TEXT)))

    def rewritten(self, pattern: str, rule: Callable[[str], str]) -> "CellArray":
        """Applies a rule in Python to the texts that `matches` marks."""
        rows = self.matches(pattern)
        return self.replaced(rows, self[rows].each(rule)) if rows.any() else self

    def is_missing(self) -> np.ndarray:
        """Marks the cells that stand for no value."""
        return np.isnan(self.numbers()) if self.is_typed else self.matches(_ANY_MISSING)

    def is_empty(self) -> np.ndarray:
        """Marks the cells that hold nothing at all."""
        return self.is_missing() if self.is_typed else self.matches("^$")

    def equals(self, text: str) -> np.ndarray:
        """Marks the cells that are this text."""
        return np.asarray(pc.equal(self.texts(), pa.scalar(text, TEXT)))

    def is_number(self) -> np.ndarray:
        """Marks the cells that have a `number_of`."""
        return ~self.is_missing() if self.is_typed else self.matches(f"^(?i:{NUMBER})$")

    def is_code(self) -> np.ndarray:
        """Marks the cells that match `CODE`."""
        return self.matches(f"^(?:{CODE})$")

    def is_prose(self) -> np.ndarray:
        """Marks the cells with four or more words, or as much of a script with no spaces."""
        return self.matches(_PROSE)

    def padded(self, count: int) -> "CellArray":
        """Returns the column with `count` empty cells after it."""
        chunks = [*self._values.chunks, pa.nulls(count, self._values.type)]
        return CellArray(pa.chunked_array(chunks), self._content)

    def keys(self) -> np.ndarray:
        """Returns each cell's `key_of`, in an object array."""
        keys = self.each(str.lower)
        is_odd = self.matches(rf"{_UNTIDY}|^ | $|\.0*$|{_ANY_MISSING}")
        keys[is_odd] = self[is_odd].each(key_of)
        return keys

    def numbers(self) -> np.ndarray:
        """Returns each cell's `number_of`: float64, and NaN for anything but a number."""
        values = self.arrow()
        if not (self.is_typed or (is_number := self.is_number()).all()):
            # With a null for "nan", Arrow 18 garbles a sliced array.
            values = pc.if_else(is_number, values, "nan")
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)

    def days(self) -> np.ndarray:
        """Returns each cell's `day_of`: float64, and NaN for anything but an ISO date."""
        days, is_date = np.full(len(self), np.nan), self.matches(f"^{ISO_DATE}$")
        days[is_date] = self[is_date].each(day_of, np.float64)
        return days


def _shapes_of(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct shapes, and each text's place among them."""
    _, offsets, letters = pa.concat_arrays([texts]).buffers()  # A slice's buffers hold more.
    letters = pa.py_buffer(letters.to_pybytes().translate(_TO_ONES))
    encoded = pa.Array.from_buffers(TEXT, len(texts), [None, offsets, letters]).dictionary_encode()
    shapes = encoded.dictionary
    return shapes, encoded.indices.to_numpy().astype(np.min_scalar_type(len(shapes)))


def as_indices(rows: Any) -> np.ndarray:
    """Returns a mask or a sequence of rows as an array of their indices."""
    rows = np.asarray(rows)
    return np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)


def tidied(texts: pa.Array) -> pa.Array:
    """Applies `tidy` to an array of strings, in which a null is an empty cell."""
    return CellArray(pc.ascii_trim(texts.cast(TEXT), " ")).rewritten(_UNTIDY, tidy).arrow()


def columns_in(content: storage.Content) -> list[CellArray]:
    """Returns the columns of a file in which each was `storage.serialized` alone."""
    return [CellArray(table.column(0), content) for table in storage.tables_in(content)]


def json_rows(columns: list[CellArray]) -> Iterator[bytes]:
    """Yields `json.dumps` of each row's texts, as bytes."""
    opening, comma, closing, nothing = pa.array(['["', '", "', '"]', ""], TEXT)
    step = max(1024, (1 << 20) // len(columns))
    for start in range(0, len(columns[0]), step):
        parts = (column[start : start + step] for column in columns)
        escaped = (part.rewritten(r'[^ -~]|["\\]', lambda c: json.dumps(c)[1:-1]) for part in parts)
        rows = pc.binary_join_element_wise(*(part.texts() for part in escaped), comma)
        rows = pc.binary_join_element_wise(opening, rows, closing, nothing)
        yield from np.asarray(rows.cast(pa.large_binary()))

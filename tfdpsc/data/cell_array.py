"""One column of cells, with the rules of `cells` applied to all of it at once.

Every method gives each cell what the rule would give it alone, so no record affects another.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, overload

import numpy as np
import pyarrow as pa
from pyarrow import compute as pc

from tfdpsc.data import cells
from tfdpsc.data.arrow_streams import MappedFile

TEXT = pa.large_string()
_ROWS_AT_A_TIME = 1 << 14


class CellArray:
    """A column of tidy texts, or of the numbers that a typed source gave, in an Arrow array.

    It is indexed and iterated like a NumPy array of `str`, in which a missing number is "".
    `numbers`, `days` and `is_missing` are far quicker than a loop over those texts.

    Args:
        values: Texts of the type `TEXT` with no nulls, or integers or floats.
        mapped: The file that holds them, if they are not in memory.
    """

    def __init__(
        self, values: pa.Array | pa.ChunkedArray, mapped: MappedFile | None = None
    ) -> None:
        self._values = pa.chunked_array([values]) if isinstance(values, pa.Array) else values
        self._mapped = mapped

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
            return CellArray(self._values[rows], self._mapped)
        if np.ndim(rows) == 0:
            return self[rows : rows + 1 or None].tolist()[0]
        rows = np.asarray(rows)
        taken = self.arrow().filter(rows) if rows.dtype == bool else self.arrow().take(rows)
        return CellArray(taken)

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), _ROWS_AT_A_TIME):
            yield from self[start : start + _ROWS_AT_A_TIME].tolist()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.each(str, dtype or object)

    def tolist(self) -> list[str]:
        """Returns the texts."""
        return self.texts().to_pylist()

    def arrow(self) -> pa.Array:
        """Returns the cells as they are kept."""
        if self._mapped is not None:
            self._mapped.note_read(self._values.nbytes)
        values = self._values
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()

    def texts(self) -> pa.Array:
        """Returns the cells as `cells.text_of` writes them."""
        values = self.arrow()
        if not self.is_typed:
            return values
        texts = values.cast(TEXT).fill_null("")
        if pa.types.is_integer(values.type):
            return texts
        # Arrow writes the same digits as Python, but turns to an exponent at other sizes.
        floats = values.to_numpy(zero_copy_only=False)
        differs = ~(((np.abs(floats) > 1.001e-4) & (np.abs(floats) < 1e9)) | (floats == 0))
        return replaced(texts, differs, _each_distinct(cells.text_of, floats[differs]))

    def json_texts(self) -> pa.Array:
        """Returns what `json.dumps` writes between the quotes of each text."""
        texts = self.texts()
        if self.is_typed:
            return texts
        return rewritten(texts, matches(texts, r'[^ -~]|["\\]'), lambda c: json.dumps(c)[1:-1])

    def each(self, rule: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """Applies a rule in Python, once for each distinct cell."""
        encoded = self.texts().dictionary_encode()
        results = np.array([rule(cell) for cell in encoded.dictionary.to_pylist()], dtype)
        return results[encoded.indices.to_numpy()]

    def is_missing(self) -> np.ndarray:
        """Marks the cells that stand for no value."""
        if self.is_typed:
            return _mask(self.arrow().is_null(nan_is_null=True))
        return _mask(pc.is_in(pc.ascii_lower(self.arrow()), pa.array(cells.MISSING, TEXT)))

    def is_empty(self) -> np.ndarray:
        """Marks the cells that hold nothing at all."""
        return self.is_missing() if self.is_typed else self.equals("")

    def equals(self, text: str) -> np.ndarray:
        """Marks the cells that are this text."""
        return _mask(pc.equal(self.texts(), pa.scalar(text, TEXT)))

    def is_code(self) -> np.ndarray:
        """Marks the cells that match `cells.CODE`."""
        if self.is_typed:
            return np.zeros(len(self), bool)
        return matches(self.arrow(), f"^(?:{cells.CODE})$")

    def padded(self, count: int) -> "CellArray":
        """Returns the column with `count` empty cells after it."""
        empty = pa.scalar(None if self.is_typed else "", self._values.type)
        chunks = [*self._values.chunks, pa.repeat(empty, count)]
        return CellArray(pa.chunked_array(chunks), self._mapped)

    def keys(self) -> np.ndarray:
        """Returns each cell's `cells.key_of`, in an object array."""
        return self.each(cells.key_of)

    def numbers(self) -> np.ndarray:
        """Returns each cell's `cells.number_of`: float64, and NaN for anything but a number."""
        values = self.arrow()
        if not self.is_typed:
            values = pc.if_else(matches(values, f"^(?i:{cells.NUMBER})$"), values, None)
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False, writable=True)

    def days(self) -> np.ndarray:
        """Returns each cell's `cells.day_of`: float64, and NaN for anything but an ISO date."""
        days = np.full(len(self), np.nan)
        if not self.is_typed and (is_date := matches(self.arrow(), f"^{cells.ISO_DATE}$")).any():
            days[is_date] = self[is_date].each(cells.day_of, np.float64)
        return days


def tidied(texts: pa.Array) -> pa.Array:
    """Applies `cells.tidy` to an array of strings, in which a null is an empty cell."""
    texts = texts.cast(TEXT).fill_null("")
    return rewritten(texts, matches(texts, r"[^ -~]|^ | $|  "), cells.tidy)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Marks the texts in which an RE2 pattern is found."""
    return _mask(pc.match_substring_regex(texts, pattern))


def rewritten(texts: pa.Array, rows: np.ndarray, rule: Callable[[str], str]) -> pa.Array:
    """Applies a rule in Python to the marked texts, once for each distinct one."""
    return replaced(texts, rows, CellArray(texts)[rows].each(rule)) if rows.any() else texts


def replaced(texts: pa.Array, rows: np.ndarray, new: pa.Array | np.ndarray) -> pa.Array:
    """Returns the texts with the marked ones replaced by `new`, in order."""
    if not rows.any():
        return texts
    return pc.replace_with_mask(texts, pa.array(rows), pa.array(new, TEXT))


def json_rows(columns: list[CellArray]) -> Iterator[bytes]:
    """Yields `json.dumps` of each row's texts, as bytes."""
    text = functools.partial(pa.scalar, type=TEXT)
    step = max(1024, (1 << 20) // len(columns))
    for start in range(0, len(columns[0]), step):
        block = [column[start : start + step].json_texts() for column in columns]
        rows = pc.binary_join_element_wise(*block, text('", "'))
        rows = pc.binary_join_element_wise(text('["'), rows, text('"]'), text(""))
        yield from rows.cast(pa.large_binary()).to_numpy(zero_copy_only=False)


def _mask(marks: pa.Array) -> np.ndarray:
    return marks.to_numpy(zero_copy_only=False)


def _each_distinct(rule: Callable[[Any], str], values: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(values, return_inverse=True)
    return np.array([rule(value) for value in distinct], object)[places]

"""One table column: its type, its encoding and the name under which it is served."""

import dataclasses
import itertools
import keyword
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.errors import InputError, require_choice, require_count

TYPES = ("number", "category", "date", "text")
# The kinds of cell that training may lack: an empty one, and a value outside the known ones.
MISSING, OTHER = "missing", "other"
# Knots stay below this, so that their differences are finite in float32.
LARGEST_KNOT = 1e37
_WORDS = (
    *("the", "a", "to", "and", "my", "your", "is", "not", "can", "please", "thanks", "when", "why"),
    *("help", "call", "send", "card", "money", "order", "today", "late", "free", "wrong", "good"),
    *("Hello", "OK", "12", "2024", "£5", "café", "Straße", "привет", "你好", "?"),
)


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a table. Until discovery, the parts that are not public are None.

    Attributes:
        name: The name in the file.
        tensor_name: The name of the served tensor; `name` wherever that is legal.
        type: "number" (served as float32), "category", "date" or "text" (served as strings).
        knots: Rising ends of the linear pieces of a number, or of a date in days since 1970.
        categories: The known values of a category.
        buckets: How many hashed slots the other values of a category share.
        means: Noisy means, which centre the features: one for each piece or known value, and
            last the share that is missing. Only discovery gives them.
        unfilled: Those of `MISSING` and `OTHER` that no training row is known to have, so that
            their weights would be noise. Such a cell stands at the column's means and moves
            nothing. Where there are no means, it rejects its row.
    """

    name: str
    tensor_name: str
    type: str | None = None
    knots: tuple[float, ...] | None = None
    categories: tuple[str, ...] | None = None
    buckets: int = 1
    means: tuple[float, ...] | None = None
    unfilled: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.type is not None:
            require_choice(f"The type of column {self.name!r}", self.type, TYPES)
        require_count(f"The buckets of column {self.name!r}", self.buckets, 1000)
        if self.knots is not None and not (
            len(self.knots) >= 2
            and all(abs(knot) <= LARGEST_KNOT for knot in self.knots)
            and all(np.float32(a) < np.float32(b) for a, b in itertools.pairwise(self.knots))
        ):
            raise InputError(
                f"Column {self.name!r} needs two or more rising values below {LARGEST_KNOT:g} that "
                f"differ in their first 7 digits as its range or knots, but has {self.knots}."
            )

    @property
    def is_complete(self) -> bool:
        """Whether nothing is left to discover."""
        known = self.categories if self.type == "category" else self.knots
        return self.type == "text" or (self.type is not None and known is not None)

    @property
    def dtype(self) -> str:
        """The served tensor's type: "float32" or "string"."""
        return "float32" if self.type == "number" else "string"

    def ignores(self, kind: str) -> bool:
        """Whether a cell of this kind, `MISSING` or `OTHER`, moves nothing."""
        return kind in self.unfilled and self.means is not None

    def rejects(self, kind: str) -> bool:
        """Whether a cell of this kind rejects its row."""
        return kind in self.unfilled and self.means is None

    def synthetic(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        """Returns random values as they are served."""
        if self.type == "text":
            return synthetic_texts(rows, generator)
        if self.knots is None:
            other = [] if self.categories and self.rejects(OTHER) else ["other"]
            return generator.choice(np.array([*(self.categories or ()), *other], object), rows)
        values = np.interp(generator.random(rows), np.linspace(0, 1, len(self.knots)), self.knots)
        if self.type == "number":
            return values.astype(np.float32)
        return np.array([cells.date_of(day) for day in values], dtype=object)

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that are set."""
        fields = (dataclasses.asdict(self) | {"unfilled": self.unfilled or None}).items()
        return {k: list(v) if isinstance(v, tuple) else v for k, v in fields if v is not None}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Column":
        """Reads what `to_json` returned."""
        return cls(**with_tuples(content))


def synthetic_texts(rows: int, generator: np.random.Generator) -> np.ndarray:
    """Returns texts of 1 to 12 random words, in several scripts."""
    lengths = generator.integers(1, 13, rows)
    return np.array([" ".join(generator.choice(_WORDS, length)) for length in lengths], object)


def with_tuples(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object's fields as a frozen dataclass takes them."""
    fields = ((k, v) for k, v in content.items() if k != "format_version")
    return {k: tuple(v) if isinstance(v, list) else v for k, v in fields}


def columns_named(names: Sequence[str]) -> tuple[Column, ...]:
    """Returns columns of unknown type, each with a legal tensor name of its own.

    Legal means an ASCII Python identifier that starts with a letter: signatures are Python
    functions, and TensorFlow's operation names, which ignore case, take nothing else unchanged.
    """
    taken: set[str] = set()
    served = {}
    for name in sorted(names, key=lambda name: _identifier(name) != name):
        stem = _identifier(name)
        options = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        served[name] = next(option for option in options if option.lower() not in taken)
        taken.add(served[name].lower())
    return tuple(Column(name, served[name]) for name in names)


def _identifier(name: str) -> str:
    plain = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", plain)
    if stem != name or not stem[:1].isalpha():
        stem = stem.strip("_")
    if not stem[:1].isalpha() or keyword.iskeyword(stem) or stem == "self":
        return f"column_{stem}".rstrip("_")
    return stem

"""Several arrays for each record, such as a picture and its metadata.

A record's arrays are stored as one row of bytes, each in its own type. So splitting, hashing and
saving see a single array, and a 64-bit id stays exact.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import limits, storage
from tfdpsc.data.columns import columns_named
from tfdpsc.errors import InputError, require_choice

# A string's room is fixed in advance, so that no record's stored form depends on another record.
_KEY_BYTES, _TEXT_BYTES = 128, 4096
_DTYPES = ("uint8", "float32", "int64", "string")


@dataclasses.dataclass(frozen=True)
class NamedArray:
    """One of a model's inputs.

    Attributes:
        name: Its key in a dict of inputs.
        tensor_name: The name of the served tensor; `name` wherever that is legal.
        shape: Its shape in one record.
        dtype: "uint8", "float32", "int64" or "string".
        most_bytes: The room for each string, or 0.
    """

    name: str
    tensor_name: str
    shape: tuple[int, ...]
    dtype: str
    most_bytes: int = 0

    def __post_init__(self) -> None:
        require_choice(f"The type of the input {self.name!r}", self.dtype, _DTYPES)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} of shape {self.shape})"

    @property
    def served_dtype(self) -> str:
        """Pixels are served as float32 from 0 to 255, as they are for a model with one input."""
        return "float32" if self.dtype == "uint8" else self.dtype

    def synthetic(self, rows: int, generator: np.random.Generator) -> np.ndarray:
        """Returns random values as they are served. Integers are 0 or 1: valid ids."""
        shape = (rows, *self.shape)
        if self.dtype == "string":
            return generator.choice(np.array(["", "a", "other", "a few words"], object), shape)
        if self.dtype == "float32":
            return generator.random(shape, dtype=np.float32)
        is_picture = self.dtype == "uint8" and len(self.shape) > 1
        return generator.integers(0, 256 if is_picture else 2, shape).astype(self.served_dtype)


def positional_names(count: int) -> list[str]:
    """Names the members of a list, where the model has no names of its own for them."""
    return [f"input_{n + 1}" for n in range(count)]


def as_arrays(x: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns equally long arrays, of numbers or else of objects."""
    arrays = {str(name): _as_array(values, f"x[{name!r}]") for name, values in x.items()}
    if len({len(values) for values in arrays.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(values):,}" for name, values in arrays.items())
        raise InputError(f"The inputs differ in length: {lengths}. Give one row for each record.")
    return arrays


def by_name(x: Any, known: tuple[NamedArray, ...]) -> dict[str, np.ndarray]:
    """Picks a model's arrays from a dict, or from a list in their order."""
    names = [array.name for array in known]
    if isinstance(x, list | tuple) and len(x) == len(known):
        x = dict(zip(names, x, strict=True))
    if not hasattr(x, "keys") or not all(name in x for name in names):
        has = f"has {', '.join(map(str, x))}" if hasattr(x, "keys") else "is neither"
        raise InputError(
            f"The model takes {', '.join(names)}, as a dict or as a list in that order, but x "
            f"{has}. Give them all."
        )
    return as_arrays({name: x[name] for name in names})


def described(x: Mapping[str, np.ndarray], keys: Collection[str] = ()) -> tuple[NamedArray, ...]:
    """Returns the names, shapes and types, none of which depends on the values.

    `keys` names the strings that are only looked up, which need less room than texts.
    """
    arrays = []
    for column, values in zip(columns_named(list(x)), x.values(), strict=True):
        dtype, room = _type_of(values), _KEY_BYTES if column.name in keys else _TEXT_BYTES
        room = room if dtype == "string" else 0
        arrays.append(NamedArray(column.name, column.tensor_name, values.shape[1:], dtype, room))
    return tuple(arrays)


def packed(x: Mapping[str, np.ndarray], arrays: Sequence[NamedArray], scratch: Path) -> np.ndarray:
    """Returns uint8 [rows, bytes], which is memory-mapped if it is large."""
    layout, rows = _layout(arrays), len(x[arrays[0].name])
    step = storage.rows_per_block((), layout.itemsize)

    def blocks() -> Iterator[np.ndarray]:
        for start in range(0, rows, step):
            block = np.empty(min(step, rows - start), layout)
            for array in arrays:
                block[array.tensor_name] = _stored(x[array.name][start : start + step], array)
                storage.release(x[array.name])
            yield block.view(np.uint8).reshape(len(block), -1)

    return storage.collect(blocks(), (rows, layout.itemsize), "uint8", scratch)


def unpacked(rows: np.ndarray, arrays: Sequence[NamedArray]) -> dict[str, np.ndarray]:
    """Returns what `packed` was given, as it is served and by tensor name. Strings are bytes."""
    fields = np.ascontiguousarray(rows).view(_layout(arrays))[:, 0]
    return {
        a.tensor_name: fields[a.tensor_name].astype("O" if a.dtype == "string" else a.served_dtype)
        for a in arrays
    }


def _layout(arrays: Sequence[NamedArray]) -> np.dtype:
    types = (f"S{a.most_bytes}" if a.dtype == "string" else a.dtype for a in arrays)
    return np.dtype([(a.tensor_name, t, a.shape) for a, t in zip(arrays, types, strict=True)])


def _as_array(values: Any, where: str) -> np.ndarray:
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if array.dtype.kind in "SU" and isinstance(values, list | tuple):
            array = np.array(values, object)  # NumPy would spell a missing value out as "nan".
        if array.dtype == object and not any(isinstance(v, str | bytes) for v in array.flat):
            array = array.astype(np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{where} is not an array of one shape. Pad or resize its records, and nest no dict "
            "or list of inputs inside another."
        ) from error
    if array.dtype.kind not in "biufOSUT":
        raise InputError(f"{where} holds values of type {array.dtype}. Give numbers or strings.")
    limits.check_array_size(array.shape, where)
    return array


def _type_of(values: np.ndarray) -> str:
    if values.dtype == np.uint8:
        return "uint8"
    kind = values.dtype.kind
    return "int64" if kind in "iu" else "float32" if kind in "bf" else "string"


def _stored(values: np.ndarray, array: NamedArray) -> np.ndarray:
    """Brings some rows to the array's shape and type, where that keeps their meaning."""
    sides, wanted = ([n for n in shape if n != 1] for shape in (values.shape[1:], array.shape))
    if sides != wanted or (_type_of(values) == "string") != (array.dtype == "string"):
        raise InputError(
            f"The model takes {array}, but got {_type_of(values)} of shape {values.shape[1:]}. "
            "Give it as it was in training, stacked along the first axis."
        )
    values = values.reshape(len(values), *array.shape)
    if array.dtype == "string":
        return np.reshape([_encoded(value, array) for value in values.flat], values.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        stored = values.astype(array.dtype, copy=False)
    if array.dtype != "float32" and (is_changed := stored != values).any():
        cure = "Give raw values from 0 to 255" if array.dtype == "uint8" else "Give integers"
        raise InputError(
            f"The model takes {array}, but got the value {values[is_changed][0]}. {cure}, as in "
            "training."
        )
    return stored


def _encoded(value: Any, array: NamedArray) -> bytes:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return b""
    encoded = value if isinstance(value, bytes) else str(value).encode(errors="replace")
    if len(encoded) > array.most_bytes:
        raise InputError(
            f"The input {array.name} has a string of {len(encoded):,} bytes, and its limit beside "
            f"other arrays is {array.most_bytes:,}. Shorten it, or give ids or a DataFrame."
        )
    return encoded

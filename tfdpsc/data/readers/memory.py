"""The readers of data in Python: an array, named arrays, a DataFrame, strings or a stream."""

import collections
import dataclasses
import logging
import math
import numbers
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells, limits, storage
from tfdpsc.data.arrays import ArraySplit, as_array, by_name, described, packed, stored_dtype
from tfdpsc.data.cells import CellArray
from tfdpsc.data.readers import typed_tables
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory
from tfdpsc.data.tables.table import Table, named_table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# The column that strings become.
TEXT_COLUMN = "text"
ENDLESS_CURE = (
    "Give each record once: leave out .repeat(), and set the length of training with epochs="
)
# A stream of unknown length is taken to be endless beyond these.
_MOST_RECORDS, _MOST_BYTES = 1_000_000, 16 << 30
# So is one in which each of this many records has come at least that often.
_RECORDS_TO_JUDGE, _REPEATS = 10_000, 3
_BATCHES_TO_JUDGE = 100
_SECONDS_TO_HINT = 20
# An element is held as a flat dict. These keys are those of its labels, and of a lone input.
_LABELS, _ONLY = ("y",), ("x",)


def read_split(source: InMemory, schema: Schema | None, scratch: Path) -> ArraySplit | Table:
    """Returns the data as a table or as arrays, in the form of `schema` if there is one."""
    x = source.x
    if source.is_named_arrays or (schema and schema.arrays):
        x = by_name(x, schema.arrays if schema else ())
        arrays = schema.arrays if schema else described(x, source.lookups)
        rows = packed(x, arrays, scratch)
        return ArraySplit("x", rows, source.y, groups=source.groups, arrays=arrays)
    if is_table(x):
        return _table(x, source)
    if schema is None or len(schema.columns) == 1:
        strings = _strings_in([x] if schema and isinstance(x, str | bytes) else x)
        if strings is not None:
            name = schema.columns[0].name if schema else TEXT_COLUMN
            return _table({name: strings}, source, dtype=object)
    x = as_array(x, "x")
    with np.errstate(over="ignore"):
        x = x.astype(stored_dtype(x.dtype, "x"), copy=False)
    return ArraySplit("x", x, source.y, groups=source.groups)


def is_table(x: Any) -> bool:
    """Tells whether this is a DataFrame, or a dict that may become one."""
    return isinstance(x, Mapping) or (hasattr(x, "columns") and hasattr(x, "iloc"))


def doubts(*lists: Any) -> tuple[str, ...]:
    """Returns `Records.doubts` of a list in which one record's type makes NumPy convert all."""
    for values in (values for values in lists if isinstance(values, list | tuple)):
        present = (v for v in values if not (isinstance(v, float) and np.isnan(v)))
        types = {np.asarray(value).dtype for value in present}
        if len({(dtype == np.uint8, dtype.kind in "iuf") for dtype in types}) > 1:
            return (
                "A list mixes types, so one record could change how the others are read. Give x "
                "and y as arrays of one type each, with NaN for a missing number.",
            )
    return ()


def _table(x: Any, source: InMemory, dtype: Any = None) -> Table:
    """Reads a DataFrame. The named levels of its index are no inputs, but may name people."""
    import pandas

    try:
        frame = pandas.DataFrame(dict(x), dtype=dtype) if isinstance(x, Mapping) else x
    except ValueError as error:
        raise InputError(f"x is not a table ({error}). Give equally long columns.") from error
    limits.check_table_size(len(frame), len(frame.columns), "x")
    names = [n for n in x.index.names if isinstance(n, str) and n not in x] if frame is x else []
    levels, groups = {name: x.index.get_level_values(name) for name in names}, source.groups
    person, groups = _role(levels.get(groups, groups) if isinstance(groups, str) else groups)
    label, y = _role(source.y)
    others = {name: CellArray.of(cells.texts_of(values)) for name, values in levels.items()}
    columns = [CellArray(typed_tables.from_pandas(column)) for _, column in frame.items()]
    # pandas infers its other types from the values, so those are no more public than the values.
    types = tuple("category" if dtype.name == "category" else None for dtype in frame.dtypes)
    table = named_table(columns, frame.columns, "x", types)
    return dataclasses.replace(table, label=label, y=y, person=person, groups=groups, others=others)


def _role(role: Any) -> tuple[str | None, Any]:
    """Returns a column's name or else the values. A DataFrame's names may be numbers."""
    return (str(role), None) if isinstance(role, str | numbers.Integral) else (None, role)


def _strings_in(x: Any) -> np.ndarray | None:
    """Returns a list, array, Series or tensor of strings as an object array [rows].

    The shape may also be [rows, 1], and None or NaN is an empty text. Returns None for anything
    that holds no strings.
    """
    if isinstance(x, list | tuple):
        # NumPy's own strings would make every row as long as the longest.
        rows = (row[0] if isinstance(row, list | tuple) and len(row) == 1 else row for row in x)
        values = np.fromiter(rows, object, len(x))
    else:
        values = np.asarray(x) if hasattr(x, "__array__") else np.zeros(0)
    if values.dtype.kind not in "OSUT" or values.shape[1:] not in ((), (1,)) or not values.ndim:
        return None
    values = values.astype(object).ravel()
    return values if any(isinstance(value, str | bytes) for value in values) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Elements of the form `x` or `(x, y)`, where x is an array, or a dict or tuple of arrays.

    It is read once into arrays. Its order and batches play no part in training, which draws its own
    samples.

    Attributes:
        elements: Is iterated once.
        is_batched: None where only the shapes of an element can tell.
        is_finite: Whether it is known to end.
        is_shuffled: Whether it is known to change its order.
        class_names: What its integer or one-hot labels stand for.
    """

    elements: Iterable[Any]
    is_batched: bool | None = True
    is_finite: bool = True
    is_shuffled: bool = False
    class_names: tuple[str, ...] | None = None


def read_stream(
    stream: Stream, schema: Schema | None, with_labels: bool
) -> tuple[Any, np.ndarray | None]:
    """Returns all the inputs, in the structure of an element's, and the labels if there are any.

    Large arrays are memory-mapped in the system's temporary folder.

    Args:
        stream: What to read.
        schema: The training data's, whose shapes then tell a batch from a record.
        with_labels: Otherwise labels and sample weights are passed over.
    """
    scratch = Path(tempfile.gettempdir())
    spools: dict[Any, storage.Spool] = collections.defaultdict(lambda: storage.Spool(scratch))
    objects: dict[Any, list[Any]] = collections.defaultdict(list)
    batches, rows = _batches(stream, schema, with_labels), 0
    for batch in batches if stream.is_finite else _unless_endless(batches):
        for key, values in batch.items():
            if values.dtype == object:
                objects[key] += map(_decoded, values.flat)
            else:
                spools[key].write(values.tobytes())
        rows += len(values)
        limits.check_array_size((max(rows, 1),), "The dataset")
    if not rows:
        raise InputError("The dataset is empty. Check its source, and any filter or skip in it.")
    arrays = {
        key: np.fromiter(objects[key], object).reshape(rows, *last.shape[1:])
        if last.dtype == object
        else np.ndarray((rows, *last.shape[1:]), last.dtype, spools[key].content())
        for key, last in batch.items()
    }
    y = arrays.pop(_LABELS, None)
    if _ONLY in arrays:
        return arrays[_ONLY], y
    return tuple(arrays.values()) if all(type(key) is int for key in arrays) else arrays, y


def _unless_endless(batches: Iterator[dict[Any, Any]]) -> Iterator[dict[Any, Any]]:
    """Gives up on batches that go round in circles, or on and on."""
    counts = collections.Counter[int]()
    rows, size, look_at, hint_at = 0, 0, _RECORDS_TO_JUDGE, time.monotonic() + _SECONDS_TO_HINT
    for batch in batches:
        hashes = list(map(hash, zip(*map(_contents, batch.values()), strict=True)))
        counts.update(hashes)
        rows, size = rows + len(hashes), size + sum(values.nbytes for values in batch.values())
        is_circling = rows >= look_at and min(counts.values()) >= _REPEATS
        if is_circling or rows > _MOST_RECORDS or size > _MOST_BYTES:
            raise InputError(
                f"The dataset seems endless: it has not ended after {rows:,} records, of which "
                f"{len(counts):,} differ. {ENDLESS_CURE}. If it does end, state its length with "
                ".apply(tf.data.experimental.assert_cardinality(n)), or give arrays."
            )
        if rows >= look_at:
            look_at = rows + rows // 10
        if time.monotonic() > hint_at:
            hint_at = math.inf
            _LOG.warning(
                f"The dataset is still being read, after {rows} records, and its length is not "
                f"known. If it never ends, stop now: nothing is spent yet. {ENDLESS_CURE}."
            )
        yield batch


def _contents(values: np.ndarray) -> Iterator[str | bytes]:
    return (repr(row) if values.dtype == object else row.tobytes() for row in values)


def _batches(stream: Stream, schema: Schema | None, with_labels: bool) -> Iterator[dict[Any, Any]]:
    """Yields flat dicts of equally long arrays, all of one form."""
    form, is_batched = None, stream.is_batched
    like_one_hot: list[bool] = []
    for element in stream.elements:
        parts = _parts(element, with_labels)
        if form is None:
            is_batched = _is_batch(parts, is_batched, schema)
        if not is_batched:
            parts = {key: values[None] for key, values in parts.items()}
        elif len(like_one_hot) < _BATCHES_TO_JUDGE:
            like_one_hot.append(_is_one_hot(parts.get(_LABELS)))
        layout = {key: (values.dtype, values.shape[1:]) for key, values in parts.items()}
        form = form or layout
        if layout != form or len({values.shape[:1] for values in parts.values()}) > 1:
            raise InputError(
                f"The dataset's records differ in shape or type: {list(form.values())} at first, "
                f"and {list(layout.values())} later. Pad or resize them all to one fixed shape, "
                "with one label each."
            )
        yield parts
    if len(like_one_hot) >= 10 and all(like_one_hot):
        # To read one record as a batch would count it as several, and so understate ε.
        raise InputError(
            "Each element of the dataset may be one record with a one-hot label, or a batch with "
            "one positive label. Yield batches with one-hot labels of shape [rows, classes], or "
            "give arrays."
        )


def _is_one_hot(labels: np.ndarray | None) -> bool:
    if labels is None or labels.ndim != 1 or len(labels) < 2 or labels.dtype == object:
        return False
    return bool(labels.min() >= 0 and np.isclose(labels.sum(), 1))


def _parts(element: Any, with_labels: bool) -> dict[Any, np.ndarray]:
    x, *others = element if isinstance(element, tuple | list) else (element,)
    if len(others) > 2 or (with_labels and any(more is not None for more in others[1:])):
        raise InputError(
            f"The dataset yields {1 + len(others)} parts. Yield (x, y), with several inputs as a "
            "tuple or dict inside x. Sample weights are not taken, as each record's gradient is "
            "clipped: weigh classes with class_weights=."
        )
    parts: dict[Any, Any] = {_ONLY: x}
    if isinstance(x, Mapping):
        parts = dict(x)
    elif isinstance(x, tuple) or (isinstance(x, list) and all(hasattr(v, "shape") for v in x)):
        parts = dict(enumerate(x))
    if others and with_labels:
        parts[_LABELS] = others[0]
    return {key: _as_array(values) for key, values in parts.items()}


def _as_array(values: Any) -> np.ndarray:
    if isinstance(values, Mapping):
        raise InputError(
            "The dataset's labels, or one of its inputs, are a dict. Yield one label for each "
            "record, and inputs in a single dict."
        )
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError("The records of a batch differ in shape. Pad or resize them.") from error
    return np.array(values, object) if array.dtype.kind in "SUT" else array


def _is_batch(parts: dict[Any, np.ndarray], stated: bool | None, schema: Schema | None) -> bool:
    shapes = [values.shape for values in parts.values()]
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        return False
    inputs = [values.shape for key, values in parts.items() if key != _LABELS]
    if schema is not None and not schema.columns:
        sizes = [math.prod(array.shape) for array in schema.arrays]
        largest = max(sizes or [math.prod(schema.input_shape)])
        for axis in (1, 0):
            if any(math.prod(shape[axis:]) == largest for shape in inputs):
                return bool(axis)
    if stated is not None:
        return stated
    # What is left is a batch of fixed size, unless it is one vector that is as long as its one-hot
    # label, or has no label.
    return not (_ONLY in parts and parts[_ONLY].ndim == 1 and parts[_ONLY].dtype != object)


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value

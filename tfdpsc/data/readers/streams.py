"""Reads a stream of batches or single records, as `Model.fit` takes it, once into arrays.

The stream's order and batches play no part in training, which draws its own samples.
"""

import collections
import dataclasses
import logging
import math
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import limits, storage
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)

ENDLESS_CURE = (
    "Give each record once: leave out .repeat(), and set the length of training with epochs="
)
# A stream of unknown length is taken to be endless beyond these.
_MOST_RECORDS, _MOST_BYTES = 1_000_000, 16 << 30
_BATCHES_TO_JUDGE = 100
_SECONDS_TO_HINT = 20
# An element is held as a flat dict. These keys are those of its labels, and of a lone input.
_LABELS, _ONLY = ("y",), ("x",)


@dataclasses.dataclass(frozen=True, eq=False)
class Stream:
    """Elements of the form `x` or `(x, y)`, where x is an array, or a dict or tuple of arrays.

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


def read(stream: Stream, schema: Schema | None, with_labels: bool) -> tuple[Any, np.ndarray | None]:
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
    rows, size, hint_at = 0, 0, time.monotonic() + _SECONDS_TO_HINT
    for batch in _batches(stream, schema, with_labels):
        for key, values in batch.items():
            size += values.nbytes
            if values.dtype == object:
                objects[key] += map(_decoded, values.flat)
            else:
                spools[key].write(values.tobytes())
        rows += len(values)
        limits.check_array_size((max(rows, 1),), "The dataset")
        if not stream.is_finite and (rows > _MOST_RECORDS or size > _MOST_BYTES):
            raise InputError(
                f"The dataset seems endless: it has not ended after {rows:,} records. "
                f"{ENDLESS_CURE}. If it does end, state its length with "
                ".apply(tf.data.experimental.assert_cardinality(n)), or give arrays."
            )
        if not stream.is_finite and time.monotonic() > hint_at:
            hint_at = math.inf
            _LOG.warning(
                f"The dataset is still being read, after {rows} records, and its length is not "
                f"known. If it never ends, stop now: nothing is spent yet. {ENDLESS_CURE}."
            )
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

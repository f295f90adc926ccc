"""Parses serialized `tf.Example`s in the graph, in a way that no bytes can make fail.

`tf.io.parse_example` fails the whole batch if one row is malformed, or gives a number as an
integer. Requests share batches, so this reads the wire format itself. An Example nests like so,
with each level a tag, a length and a payload:

    Example{1: Features{1, repeated: Entry{1: name, 2: Feature{1, 2 or 3: List{1: values}}}}}
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdpsc.data import limits
from tfdpsc.data.schema import Column

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of fields 1 to 3, which have a length.
_BYTES, _FLOATS, _INTEGERS = _FIRST, _SECOND, _THIRD
_MOST_FEATURES = 2 * limits.MOST_COLUMNS
_HASHES = 1 << 62


class _Field(NamedTuple):
    """One field of a protobuf message.

    At the end of the data all is zero or empty. A payload that is cut short has tag −1.
    """

    tag: tf.Tensor
    payload: tf.Tensor
    end: tf.Tensor


def parse_examples(
    serialized: tf.Tensor, columns: Sequence[Column]
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Returns the columns by tensor name, and which rows are well formed.

    A feature goes by its column's name or tensor name. An absent or empty one is a missing value.
    A number is one float or integer; a category or date is one string or integer.
    """
    features, is_valid = _only_payload(serialized)
    entries, is_whole = _entries(features)
    cells, is_paired = _by_column(entries, columns)
    texts, numbers, is_text, is_number = (
        tf.reshape(part, [-1, len(columns)]) for part in _values(tf.reshape(cells, [-1]))
    )
    wants_number = np.array([column.type == "number" for column in columns])
    is_typed = tf.reduce_all(tf.where(wants_number, is_number, is_text), axis=1)
    both = zip(columns, tf.unstack(numbers, axis=1), tf.unstack(texts, axis=1), strict=True)
    inputs = {c.tensor_name: number if c.type == "number" else text for c, number, text in both}
    return inputs, is_valid & is_whole & is_paired & is_typed


def _entries(features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns [entries, rows], padded with empty strings, and which rows were read to the end."""
    size = tf.strings.length(features)

    def step(count: tf.Tensor, place: tf.Tensor, is_valid: tf.Tensor, entries: Any) -> Any:
        field = _field(features, place)
        is_valid &= (field.tag == _FIRST) | (place == size)
        entries = entries.write(count, field.payload)
        return count + 1, tf.where(is_valid, field.end, size), is_valid, entries

    _, place, is_valid, entries = tf.while_loop(
        lambda count, place, *_: (count == 0) | tf.reduce_any(place < size),
        step,
        (0, 0 * size, size >= 0, tf.TensorArray(tf.string, 0, True, element_shape=[None])),
        maximum_iterations=_MOST_FEATURES,
    )
    return entries.stack(), is_valid & (place == size)


def _by_column(entries: tf.Tensor, columns: Sequence[Column]) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each column's Feature, [rows, columns], and which rows have only proper entries."""
    flat, rows = tf.reshape(entries, [-1]), tf.shape(entries)[1]
    size = tf.strings.length(flat)
    name = _field(flat, 0 * size)
    value = _field(flat, name.end)
    is_paired = (size == 0) | ((name.tag == _FIRST) & (value.tag == _SECOND) & (value.end == size))

    column = tf.where(size > 0, _column_indices(name.payload, columns), -1)
    position = tf.range(tf.size(flat))
    cell = tf.where(column >= 0, position % tf.maximum(rows, 1) * len(columns) + column, -1)
    # As in any protocol buffer, the last entry of a name wins.
    last = tf.math.unsorted_segment_max(position + 1, cell, rows * len(columns))
    cells = tf.gather(tf.concat([[""], value.payload], 0), tf.maximum(last, 0))
    is_paired = tf.reduce_all(tf.reshape(is_paired, tf.shape(entries)), axis=0)
    return tf.reshape(cells, [rows, len(columns)]), is_paired


def _column_indices(names: tf.Tensor, columns: Sequence[Column]) -> tf.Tensor:
    """Looks names up by their sorted hashes, which needs no table. An unknown name gives −1."""
    known = {column.tensor_name: index for index, column in enumerate(columns)}
    known |= {column.name: index for index, column in enumerate(columns)}
    with tf.init_scope():
        hashes = tf.strings.to_hash_bucket_fast(list(known), _HASHES).numpy()
    order = np.argsort(hashes)
    nearest = tf.searchsorted(hashes[order], tf.strings.to_hash_bucket_fast(names, _HASHES))
    nearest = tf.gather(order, tf.minimum(nearest, len(order) - 1))
    is_known = tf.gather(list(known), nearest) == names
    return tf.where(is_known, tf.gather(list(known.values()), nearest), -1)


def _values(features: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns each Feature as text and as a number, and whether it can stand for either."""
    size = tf.strings.length(features)
    kind = _field(features, 0 * size)
    value, is_single = _only_payload(kind.payload)
    is_single &= kind.end == size
    is_missing = (size == 0) | (is_single & (kind.tag >= _FIRST) & (value == ""))

    integer, digits = _varint(_octets(value, 10))
    length = tf.strings.length(value)
    is_bytes = is_single & (kind.tag == _BYTES)
    is_float = is_single & (kind.tag == _FLOATS) & (length == 4)
    is_integer = is_single & (kind.tag == _INTEGERS) & (length == digits)

    texts = tf.where(is_integer, tf.strings.as_string(integer), tf.where(is_bytes, value, ""))
    real = tf.where(is_float, tf.bitcast(_octets(value, 4), tf.float32), np.nan)
    numbers = tf.where(is_integer, tf.cast(integer, tf.float32), real)
    # pandas writes NaN for a missing value of any type.
    is_text = is_missing | is_bytes | is_integer | (is_float & tf.math.is_nan(real))
    return texts, numbers, is_text, is_missing | is_float | is_integer


def _only_payload(messages: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns field 1, and whether each message is empty or holds just that."""
    size = tf.strings.length(messages)
    field = _field(messages, 0 * size)
    return field.payload, (size == 0) | ((field.tag == _FIRST) & (field.end == size))


def _field(messages: tf.Tensor, start: tf.Tensor) -> _Field:
    size = tf.strings.length(messages)
    head = _octets(tf.strings.substr(messages, start, 0 * start + 5), 5)
    length, digits = _varint(head[:, 1:])  # Four digits keep every sum within int32.
    begin = start + 1 + digits
    end = begin + tf.cast(length, tf.int32)
    tag = tf.where((end <= size) | (start == size), tf.cast(head[:, 0], tf.int32), -1)
    begin, end = tf.minimum(begin, size), tf.minimum(end, size)
    return _Field(tag, tf.strings.substr(messages, begin, end - begin), end)


def _octets(texts: tf.Tensor, count: int) -> tf.Tensor:
    """Returns the first bytes as uint8 [rows, count], padded with zeros."""
    padded = tf.strings.substr(tf.strings.join([texts, b"\0" * count]), 0, count)
    return tf.reshape(tf.io.decode_raw(padded, tf.uint8), [-1, count])


def _varint(octets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the int64 that each row of bytes opens with, and how many bytes it takes."""
    octets = tf.cast(octets, tf.int64)
    is_used = tf.math.cumprod(octets // 128, axis=1, exclusive=True)
    parts = tf.bitwise.left_shift(octets % 128 * is_used, 7 * np.arange(octets.shape[1]))
    return tf.reduce_sum(parts, axis=1), tf.cast(tf.reduce_sum(is_used, axis=1), tf.int32)

"""The graph's decoding of serialized `tf.Example`s and of pictures.

TensorFlow's own decoders fail the whole batch on one row that they cannot read, and a graph cannot
catch an error. Requests share batches. So Examples are read here from their wire format, and a
picture is decoded only if its header shows it to be whole and of a sane size.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfdpsc.data import limits
from tfdpsc.data.schema import Column
from tfdpsc.models.layers import cell_parsing
from tfdpsc.models.layers.pillow_resizing import resized, rounded

_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A  # The tags of fields 1 to 3, which have a length.
_BYTES, _FLOATS, _INTEGERS = _FIRST, _SECOND, _THIRD
_MOST_FEATURES = 2 * limits.MOST_COLUMNS
_MOST_SEGMENTS, _MOST_EXIF_ENTRIES, _ORIENTATION_TAG = 1024, 128, 0x0112
_LONGEST_SIDE, _MOST_DECODED_PIXELS = 1 << 15, 1 << 25
_JPEG_RATIOS = np.array([1, 2, 4, 8])
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
# 256 · bit depth + colour type
_DEEP_GREY = 4096
_PNG_KINDS = (256, 512, 1024, 2048, 4096, 2050, 4098, 259, 515, 1027, 2051, 2052, 4100, 2054, 4102)
_LUMA = np.array([19595, 38470, 7471], np.float32) / 65536  # Pillow's weights


class _Field(NamedTuple):
    """One field of a protobuf message.

    At the end of the data all is zero or empty. A payload that is cut short has tag −1.
    """

    tag: tf.Tensor
    payload: tf.Tensor
    end: tf.Tensor
    is_last: tf.Tensor


def parse_examples(
    serialized: tf.Tensor, columns: Sequence[Column]
) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
    """Returns the columns by tensor name, and which rows are well formed.

    A feature goes by its column's name or tensor name. An absent or empty one is a missing value.
    A number is one float or integer; a category or date is one string or integer. An Example nests
    like so, with each level a tag, a length and a payload:

        Example{1: Features{1, repeated: Entry{1: name, 2: Feature{1, 2 or 3: List{1: values}}}}}
    """
    features, is_valid = _only_payload(serialized)
    entries, is_whole = _entries(features)
    cells, is_paired = _by_column(entries, columns)
    parts = (tf.reshape(part, [len(columns), -1]) for part in _values(cells))
    texts, numbers, is_text, is_number = parts
    wants_number = np.array([[column.type == "number"] for column in columns])
    is_typed = tf.reduce_all(tf.where(wants_number, is_number, is_text), axis=0)
    both = zip(columns, *(tf.unstack(x, len(columns)) for x in (numbers, texts)), strict=True)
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
    """Returns the Features, column after column, and which rows have only proper entries."""
    flat, rows = tf.reshape(entries, [-1]), tf.shape(entries)[1]
    name = _field(flat)
    value = _field(flat, name.end)
    is_paired = (flat == "") | ((name.tag == _FIRST) & (value.tag == _SECOND) & value.is_last)

    known = {column.tensor_name: index for index, column in enumerate(columns)}
    known |= {column.name: index for index, column in enumerate(columns)}
    column = tf.gather([-1, *known.values()], 1 + cell_parsing.index_in(name.payload, list(known)))
    position = tf.range(tf.size(flat))
    cell = column * rows + position % tf.maximum(rows, 1)
    cell = tf.where((flat != "") & (column >= 0), cell, -1)
    # As in any protocol buffer, the last entry of a name wins.
    last = tf.math.unsorted_segment_max(position + 1, cell, rows * len(columns))
    cells = tf.gather(tf.concat([[""], value.payload], 0), tf.maximum(last, 0))
    return cells, tf.reduce_all(tf.reshape(is_paired, tf.shape(entries)), axis=0)


def _values(features: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Returns each Feature as text and as a number, and whether it can stand for either."""
    kind = _field(features)
    value, is_single = _only_payload(kind.payload)
    is_single &= kind.is_last
    is_missing = (features == "") | (is_single & (kind.tag >= _FIRST) & (value == ""))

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
    field = _field(messages)
    return field.payload, (messages == "") | ((field.tag == _FIRST) & field.is_last)


def _field(messages: tf.Tensor, start: tf.Tensor | int = 0) -> _Field:
    size = tf.strings.length(messages)
    head = _octets(tf.strings.substr(messages, 0 * size + start, 0 * size + 5), 5)
    length, digits = _varint(head[:, 1:])  # Four digits keep every sum within int32.
    begin = start + 1 + digits
    end = begin + tf.cast(length, tf.int32)
    tag = tf.where((end <= size) | (start == size), tf.cast(head[:, 0], tf.int32), -1)
    begin, end = tf.minimum(begin, size), tf.minimum(end, size)
    return _Field(tag, tf.strings.substr(messages, begin, end - begin), end, end == size)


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


def decode_pictures(contents: tf.Tensor, shape: Any, window: Any = None) -> tf.Tensor:
    """Decodes JPEG, PNG and BMP step for step as the reader of picture files does.

    Args:
        contents: A file for each row.
        shape: The height, width and channels.
        window: The values of a 16-bit grey picture that become black and white.

    Returns:
        float32 [rows, *shape] from 0 to 255. An unreadable row is NaN, and so rejected.
    """

    def decode(content: tf.Tensor) -> tf.Tensor:
        data = _Bytes(content)
        ratio, orientation = _jpeg_header(data, max(shape[:2]))
        is_png, is_deep = _is_png(data), data.number(24, 2) == _DEEP_GREY
        jpeg = functools.partial(_jpeg, content)
        cases: list[Any] = [(ratio == r, functools.partial(jpeg, int(r))) for r in _JPEG_RATIOS]
        if window is not None:
            cases.append((is_png & is_deep, lambda: _windowed_png(content, *window)))
        cases.append((is_png, lambda: _png(data)))
        cases.append((_is_bmp(data), lambda: tf.cast(tf.io.decode_bmp(content, 3), tf.float32)))
        cases.append((True, lambda: tf.fill([1, 1, 3], np.nan)))
        applies, decoders = zip(*cases, strict=True)
        first = tf.reduce_min(tf.where(applies, tf.range(len(cases)), len(cases)))
        pixels = tf.ensure_shape(tf.switch_case(first, decoders), [None, None, 3])
        if shape[2] == 1:
            pixels = rounded(tf.reduce_sum(pixels * _LUMA, axis=2, keepdims=True))
        pixels = resized(_upright(pixels, orientation), shape[:2])
        return tf.ensure_shape(tf.where(first < len(cases) - 1, pixels, np.nan), shape)

    spec = tf.TensorSpec(shape)  # Each parallel iteration holds a picture at its full size.
    return tf.map_fn(decode, contents, fn_output_signature=spec, parallel_iterations=4)


class _Bytes:
    """One byte string, which can be read at any offset. Past its end there are zeros."""

    def __init__(self, content: tf.Tensor) -> None:
        self.content = content
        self.values = tf.io.decode_raw(tf.strings.join([content, b"\0"]), tf.uint8)
        self.size = tf.size(self.values, tf.int64) - 1

    def number(self, start: Any, count: int = 1, is_little: Any = False) -> tf.Tensor:
        """Returns the int64 of `count` bytes at each start. By default it is big-endian."""
        places = tf.cast(start, tf.int64)[..., None] + np.arange(count)
        digits = tf.cast(tf.gather(self.values, tf.minimum(places, self.size)), tf.int64)
        powers = 256 ** np.arange(count)
        return tf.reduce_sum(digits * tf.where(is_little, powers, powers[::-1]), axis=-1)


def _fits(height: tf.Tensor, width: tf.Tensor, ratio: tf.Tensor | int = 1) -> tf.Tensor:
    sides, count = tf.stack([height, width]), height * width
    is_small = (count <= limits.MOST_PIXELS) & (count <= _MOST_DECODED_PIXELS * ratio * ratio)
    return tf.reduce_all((sides > 0) & (sides <= _LONGEST_SIDE)) & is_small


def _is_png(data: _Bytes) -> tf.Tensor:
    is_known = tf.reduce_any(data.number(24, 2) == np.array(_PNG_KINDS))
    has_start = tf.strings.substr(data.content, 0, len(_PNG_START)) == _PNG_START
    has_end = tf.strings.regex_full_match(data.content, r"\C*IDAT\C*\x00{4}IEND\C{4,}")
    return has_start & is_known & has_end & _fits(data.number(20, 4), data.number(16, 4))


def _is_bmp(data: _Bytes) -> tf.Tensor:
    """Admits uncompressed 24-bit files alone: TensorFlow misreads palettes and bit masks."""
    fields = data.number(np.arange(10, 34, 4), 4, is_little=True)
    offset, _, width, height, layout, compression = tf.unstack(fields)  # Planes and bits are one.
    height = tf.minimum(height, 2**32 - height)  # Top-down files give it as negative.
    spare = data.size - offset - height * ((3 * width + 3) // 4 * 4)
    is_plain = (layout == (24 << 16 | 1)) & (compression == 0) & (spare >= 0) & (spare < 4)
    return (data.number(0, 2) == int.from_bytes(b"BM", "big")) & is_plain & _fits(height, width)


def _jpeg_header(data: _Bytes, side: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the ratio to shrink by, which is 0 for no sound JPEG, and the EXIF orientation."""

    def goes_on(place: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        marker = data.number(place, 2)
        return is_jpeg & (marker > 0xFF00) & (marker != 0xFFDA)  # up to the first scan

    def step(place: tf.Tensor, frame: tf.Tensor, exif: tf.Tensor) -> tuple[tf.Tensor, ...]:
        kind = data.number(place + 1)  # 0xFF is padding.
        is_exif = (kind == 0xE1) & (data.number(place + 4, 4) == int.from_bytes(b"Exif", "big"))
        return (
            place + tf.where(kind == 0xFF, np.int64(1), 2 + data.number(place + 2, 2)),
            tf.where((kind >= 0xC0) & (kind <= 0xC2), place, frame),
            tf.where(is_exif & (exif == data.size), place + 10, exif),
        )

    is_jpeg, start = data.number(0, 3) == 0xFFD8FF, (np.int64(2), data.size, data.size)
    scan, frame, exif = tf.while_loop(goes_on, step, start, maximum_iterations=_MOST_SEGMENTS)
    height, width = data.number(frame + 5, 2), data.number(frame + 7, 2)
    # Like Pillow's `draft`, decode a large JPEG at a fraction of its size.
    room = tf.minimum(height, width) // (4 * side)
    ratio = tf.reduce_max(tf.where(room >= _JPEG_RATIOS, _JPEG_RATIOS, np.int64(1)))
    rest = data.values[tf.minimum(scan, data.size) :]
    is_jpeg &= (data.number(scan, 2) == 0xFFDA) & (data.number(frame + 4) == 8)  # bits a sample
    is_jpeg &= tf.reduce_any(data.number(frame + 9) == np.array([1, 3, 4]))  # channels
    is_jpeg &= tf.reduce_any((rest[:-1] == 0xFF) & (rest[1:] == 0xD9))  # the end
    is_jpeg &= _fits(height, width, ratio)
    return tf.where(is_jpeg, ratio, 0), _orientation(data, exif)


def _orientation(data: _Bytes, start: tf.Tensor) -> tf.Tensor:
    number = functools.partial(data.number, is_little=data.number(start) == ord("I"))
    directory, index = start + number(start + 4, 4), np.arange(_MOST_EXIF_ENTRIES)
    entries = directory + 2 + 12 * index
    is_it = (number(entries, 2) == _ORIENTATION_TAG) & (number(directory, 2) > index)
    values = number(entries + 8, 2)
    return tf.reduce_max(tf.where(is_it & (values >= 1) & (values <= 8), values, 1))


def _jpeg(content: tf.Tensor, ratio: int) -> tf.Tensor:
    lenient = {"try_recover_truncated": True, "acceptable_fraction": 0.0}  # or the batch would fail
    pixels = tf.io.decode_jpeg(content, 3, ratio, dct_method="INTEGER_ACCURATE", **lenient)
    return tf.cast(pixels, tf.float32)


def _png(data: _Bytes) -> tf.Tensor:
    pixels = tf.cast(tf.io.decode_png(data.content, channels=4), tf.float32)
    colours, alpha = tf.split(pixels, [3, 1], axis=2)
    # To an opaque file of under 8 bits a sample, TensorFlow adds an alpha of 2^bits − 1.
    filler = tf.cast(2 ** data.number(24) - 1, tf.float32)
    alpha = tf.where(tf.reduce_all(alpha == filler), 255.0, alpha)
    return rounded(255 - (255 - colours) * (alpha / 255))


def _windowed_png(content: tf.Tensor, low: int, high: int) -> tf.Tensor:
    values = tf.cast(tf.io.decode_png(content, channels=1, dtype=tf.uint16), tf.float64)
    return tf.tile(tf.cast(rounded((values - low) * 255 / (high - low)), tf.float32), [1, 1, 3])


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    pixels = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
    flips = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)
    return tf.reverse(pixels, tf.where(tf.gather(flips, orientation - 1))[:, 0])

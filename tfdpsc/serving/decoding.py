"""The graph's decoding of serialized Examples and of pictures."""

import functools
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


_MOST_SEGMENTS = 1024
_MOST_EXIF_ENTRIES = 128
_ORIENTATION_TAG = 0x0112
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
# 256 · bit depth + colour type
_DEEP_GREY = 4096
_PNG_KINDS = (256, 512, 1024, 2048, 4096, 2050, 4098, 259, 515, 1027, 2051, 2052, 4100, 2054, 4102)


class Header(NamedTuple):
    """What a picture's header says, as scalars. The sizes mean nothing unless `is_readable`."""

    is_readable: tf.Tensor
    height: tf.Tensor
    width: tf.Tensor


class Bytes:
    """One byte string, which can be read at any offset. Past its end there are zeros."""

    def __init__(self, content: tf.Tensor) -> None:
        self.content = content
        self.values = tf.io.decode_raw(tf.strings.join([content, b"\0"]), tf.uint8)
        self.size = tf.size(self.values, tf.int64) - 1

    def at(self, start: Any, count: int) -> tf.Tensor:
        """Returns int64 [..., count]."""
        places = tf.cast(start, tf.int64)[..., None] + np.arange(count)
        return tf.cast(tf.gather(self.values, tf.minimum(places, self.size)), tf.int64)

    def starts_with(self, prefix: bytes) -> tf.Tensor:
        return tf.strings.substr(self.content, 0, len(prefix)) == prefix


def png_header(data: Bytes) -> Header:
    head = data.at(16, 10)
    is_known = tf.reduce_any(_big(head[8:]) == np.array(_PNG_KINDS))
    has_end = tf.strings.regex_full_match(data.content, r"\C*IDAT\C*\x00{4}IEND\C{4,}")
    is_readable = data.starts_with(_PNG_START) & is_known & has_end
    return Header(is_readable, _big(head[4:8]), _big(head[:4]))


def png_bits(data: Bytes) -> tf.Tensor:
    """Returns the bits in one sample."""
    return data.at(24, 1)[0]


def bmp_header(data: Bytes) -> Header:
    """Admits uncompressed 24-bit files alone: TensorFlow misreads palettes and bit masks."""
    # Planes and bits per pixel read as one number.
    offset, _, width, height, layout, compression = tf.unstack(
        _big(data.at(np.arange(10, 34, 4), 4)[:, ::-1])
    )
    height = tf.minimum(height, 2**32 - height)  # Top-down files give it as negative.
    spare = data.size - offset - height * ((3 * width + 3) // 4 * 4)
    is_plain = (layout == (24 << 16 | 1)) & (compression == 0) & (spare >= 0) & (spare < 4)
    return Header(data.starts_with(b"BM") & is_plain, height, width)


def jpeg_header(data: Bytes) -> tuple[Header, tf.Tensor]:
    """Walks the segments up to the first scan. Also returns the EXIF orientation, 1 to 8."""

    def goes_on(place: tf.Tensor, *_: tf.Tensor) -> tf.Tensor:
        marker = _big(data.at(place, 2))
        return is_jpeg & (marker > 0xFF00) & (marker != 0xFFDA)

    def step(place: tf.Tensor, frame: tf.Tensor, exif: tf.Tensor) -> tuple[tf.Tensor, ...]:
        head = data.at(place, 8)
        kind = head[1]
        is_exif = (kind == 0xE1) & (_big(head[4:]) == int.from_bytes(b"Exif", "big"))
        return (
            place + tf.where(kind == 0xFF, np.int64(1), 2 + _big(head[2:4])),  # 0xFF is padding.
            tf.where((kind >= 0xC0) & (kind <= 0xC2), place, frame),
            tf.where(is_exif & (exif == data.size), place + 10, exif),
        )

    is_jpeg = data.starts_with(b"\xff\xd8\xff")
    scan, frame, exif = tf.while_loop(
        goes_on,
        step,
        (tf.constant(2, tf.int64), data.size, data.size),
        maximum_iterations=_MOST_SEGMENTS,
    )
    head, rest = data.at(frame + 4, 6), data.values[tf.minimum(scan, data.size) :]
    is_readable = (
        is_jpeg
        & (_big(data.at(scan, 2)) == 0xFFDA)
        & (head[0] == 8)  # bits a sample
        & tf.reduce_any(head[5] == np.array([1, 3, 4]))
        & tf.reduce_any((rest[:-1] == 0xFF) & (rest[1:] == 0xD9))
    )
    return Header(is_readable, _big(head[1:3]), _big(head[3:5])), _orientation(data, exif)


def _orientation(data: Bytes, start: tf.Tensor) -> tf.Tensor:
    is_little = data.at(start, 1) == ord("I")

    def number(place: tf.Tensor, count: int) -> tf.Tensor:
        digits = data.at(place, count)
        return _big(tf.where(is_little, tf.reverse(digits, [-1]), digits))

    directory, index = start + number(start + 4, 4), np.arange(_MOST_EXIF_ENTRIES)
    entries = directory + 2 + 12 * index
    is_it = (number(entries, 2) == _ORIENTATION_TAG) & (number(directory, 2) > index)
    values = number(entries + 8, 2)
    return tf.reduce_max(tf.where(is_it & (values >= 1) & (values <= 8), values, 1))


def _big(digits: tf.Tensor) -> tf.Tensor:
    """Reads the last axis as one big-endian number."""
    return tf.reduce_sum(digits * 256 ** np.arange(digits.shape[-1])[::-1], axis=-1)


LONGEST_SIDE = 1 << 15
MOST_DECODED_PIXELS = 1 << 25
_JPEG_RATIOS = (1, 2, 4, 8)
_LUMA = np.array([19595, 38470, 7471], np.float32) / 65536  # Pillow's weights


def decode_pictures(
    contents: tf.Tensor, shape: tuple[int, int, int], window: tuple[int, ...] | None = None
) -> tf.Tensor:
    """Returns float32 [rows, *shape] from 0 to 255. An unreadable row is NaN, and so rejected.

    `window` has the values of a 16-bit grey picture that become black and white.
    """
    return tf.map_fn(
        functools.partial(_decode, shape=shape, window=window),
        contents,
        fn_output_signature=tf.TensorSpec(shape),
        parallel_iterations=4,  # Each holds a picture at its full size.
    )


def _decode(
    content: tf.Tensor, shape: tuple[int, int, int], window: tuple[int, ...] | None
) -> tf.Tensor:
    data = Bytes(content)
    jpeg, orientation = jpeg_header(data)
    # Like Pillow's `draft`, decode a large JPEG at a fraction of its size.
    room = tf.minimum(jpeg.height, jpeg.width) // (4 * max(shape[:2]))
    halvings = tf.reduce_sum(tf.cast(room >= np.array(_JPEG_RATIOS[1:]), tf.int32))

    decoders = [functools.partial(_jpeg, content, ratio) for ratio in _JPEG_RATIOS]
    choice = tf.where(_fits(jpeg, tf.gather(np.array(_JPEG_RATIOS), halvings)), halvings, -1)
    for header, decoder in ((png_header(data), _png), (bmp_header(data), _bmp)):
        choice = tf.where(_fits(header, 1), len(decoders), choice)
        decoders.append(functools.partial(decoder, data))
    if window is not None:
        is_deep = _fits(png_header(data), 1) & (_big(data.at(24, 2)) == _DEEP_GREY)
        choice = tf.where(is_deep, len(decoders), choice)
        decoders.append(functools.partial(_windowed_png, content, *window))
    pixels = tf.switch_case(choice, decoders, default=lambda: tf.zeros([1, 1, 3]))

    pixels = tf.ensure_shape(pixels, [None, None, 3])
    if shape[2] == 1:
        pixels = _rounded(tf.reduce_sum(pixels * _LUMA, axis=2, keepdims=True))
    pixels = _upright(pixels, orientation)
    # Pillow resizes across, rounds, and then resizes down.
    for size in ([tf.shape(pixels)[0], shape[1]], shape[:2]):
        pixels = _rounded(tf.image.resize(pixels, size, antialias=True))
    return tf.ensure_shape(tf.where(choice >= 0, pixels, np.nan), shape)


def _fits(header: Header, ratio: tf.Tensor | int) -> tf.Tensor:
    sides, count = tf.stack([header.height, header.width]), header.height * header.width
    is_small = (count <= limits.MOST_PIXELS) & (count <= MOST_DECODED_PIXELS * ratio * ratio)
    return header.is_readable & tf.reduce_all((sides > 0) & (sides <= LONGEST_SIDE)) & is_small


def _jpeg(content: tf.Tensor, ratio: int) -> tf.Tensor:
    pixels = tf.io.decode_jpeg(
        content,
        channels=3,
        ratio=ratio,
        try_recover_truncated=True,  # An error would fail every row of the batch.
        acceptable_fraction=0.0,
        dct_method="INTEGER_ACCURATE",
    )
    return tf.cast(pixels, tf.float32)


def _png(data: Bytes) -> tf.Tensor:
    pixels = tf.cast(tf.io.decode_png(data.content, channels=4), tf.float32)
    colours, alpha = tf.split(pixels, [3, 1], axis=2)
    # To an opaque file of under 8 bits a sample, TensorFlow adds an alpha of 2^bits − 1.
    filler = tf.cast(2 ** png_bits(data) - 1, tf.float32)
    alpha = tf.where(tf.reduce_all(alpha == filler), 255.0, alpha)
    return _rounded(255 - (255 - colours) * (alpha / 255))


def _windowed_png(content: tf.Tensor, low: int, high: int) -> tf.Tensor:
    values = tf.cast(tf.io.decode_png(content, channels=1, dtype=tf.uint16), tf.float64)
    shades = _rounded(tf.clip_by_value((values - low) * 255 / (high - low), 0, 255))
    return tf.tile(tf.cast(shades, tf.float32), [1, 1, 3])


def _bmp(data: Bytes) -> tf.Tensor:
    return tf.cast(tf.io.decode_bmp(data.content, channels=3), tf.float32)


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    pixels = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
    flips = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)
    return tf.reverse(pixels, tf.where(tf.gather(flips, orientation - 1))[:, 0])


def _rounded(values: tf.Tensor) -> tf.Tensor:
    return tf.floor(values + 0.5)

"""Decodes JPEG, PNG and BMP in the graph, step for step as `tfdpsc.data.readers.images` does."""

import functools

import numpy as np
import tensorflow as tf

from tfdpsc.data import limits
from tfdpsc.serving.export.image_headers import (
    Bytes,
    Header,
    bmp_header,
    jpeg_header,
    png_bits,
    png_header,
)

LONGEST_SIDE = 1 << 15
MOST_DECODED_PIXELS = 1 << 25
_JPEG_RATIOS = (1, 2, 4, 8)
_LUMA = np.array([19595, 38470, 7471], np.float32) / 65536  # Pillow's weights


def decode_pictures(contents: tf.Tensor, shape: tuple[int, int, int]) -> tf.Tensor:
    """Returns float32 [rows, *shape] from 0 to 255. An unreadable row is NaN, and so rejected."""
    return tf.map_fn(
        functools.partial(_decode, shape=shape),
        contents,
        fn_output_signature=tf.TensorSpec(shape),
        parallel_iterations=4,  # Each holds a picture at its full size.
    )


def _decode(content: tf.Tensor, shape: tuple[int, int, int]) -> tf.Tensor:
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


def _bmp(data: Bytes) -> tf.Tensor:
    return tf.cast(tf.io.decode_bmp(data.content, channels=3), tf.float32)


def _upright(pixels: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    pixels = tf.transpose(pixels, tf.where(orientation > 4, [1, 0, 2], [0, 1, 2]))
    flips = np.array([[0, 0], [0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 1], [1, 0]], bool)
    return tf.reverse(pixels, tf.where(tf.gather(flips, orientation - 1))[:, 0])


def _rounded(values: tf.Tensor) -> tf.Tensor:
    return tf.floor(values + 0.5)

"""Stand-ins that let Keras's random image layers run in a vectorized and compiled training step.

They call a few TensorFlow operations that XLA lacks, or that `tf.vectorized_map` turns into a loop
over the examples. One such operation slows the whole step. These stand-ins compute the same from
gathers and arithmetic, each image from itself alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.keras_internals import patched, stock_layers
from tfdpsc.runtime import replaced

_FILTERS = (keras.layers.RandomSharpness, keras.layers.RandomGaussianBlur)


@contextlib.contextmanager
def vectorizable(model: keras.Model) -> Iterator[None]:
    """Inside, the model's augmentation runs on the stand-ins."""
    crops = stock_layers(model, [keras.layers.RandomCrop], "transform_images")
    filters = stock_layers(model, _FILTERS, "transform_images")
    with (
        replaced(tf.raw_ops, ImageProjectiveTransformV3=warp),
        replaced(tf.image, rgb_to_hsv=rgb_to_hsv, hsv_to_rgb=hsv_to_rgb),
        patched(crops, _crop, "transform_images"),
        patched(filters, _filter, "transform_images"),
    ):
        yield


def warp(
    images: tf.Tensor,
    transforms: tf.Tensor,
    output_shape: Any,
    fill_value: Any,
    interpolation: str,
    fill_mode: str = "CONSTANT",
) -> tf.Tensor:
    """`tf.raw_ops.ImageProjectiveTransformV3`: rotation, zoom, translation, shear and perspective.

    Args:
        images: [rows, height, width, channels].
        transforms: [rows or 1, 8], each from an output pixel to its place in the input.
        output_shape: The output's height and width.
        fill_value: What lies outside the image, for CONSTANT.
        interpolation: NEAREST or BILINEAR.
        fill_mode: CONSTANT, NEAREST, REFLECT or WRAP.
    """
    rows, height, width, channels = keras.ops.shape(images)
    grid = tf.meshgrid(tf.range(output_shape[1]), tf.range(output_shape[0]))
    x, y = (tf.cast(tf.reshape(each, [-1]), tf.float32) for each in grid)
    a0, a1, a2, b0, b1, b2, c0, c1 = tf.split(tf.broadcast_to(transforms, [rows, 8]), 8, axis=1)
    depth = c0 * x + c1 * y + 1
    across = _folded((a0 * x + a1 * y + a2) / depth, width, fill_mode)
    down = _folded((b0 * x + b1 * y + b2) / depth, height, fill_mode)
    pixels = tf.reshape(images, [rows, height * width, channels])

    def read(row: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = (tf.cast(tf.where(inside, each, 0.0), tf.int32) for each in (row, column))
        values = tf.gather(pixels, row * width + column, batch_dims=1)
        return tf.where(
            inside[..., None], tf.cast(values, tf.float32), tf.cast(fill_value, "float32")
        )

    if interpolation == "NEAREST":
        warped = read(tf.floor(down + 0.5), tf.floor(across + 0.5))
    else:
        top, left = tf.floor(down), tf.floor(across)
        lower, right = (down - top)[..., None], (across - left)[..., None]
        above, below = (
            (1 - right) * read(r, left) + right * read(r, left + 1) for r in (top, top + 1)
        )
        warped = (1 - lower) * above + lower * below
    shape = [rows, output_shape[0], output_shape[1], channels]
    return tf.cast(tf.reshape(warped, shape), images.dtype)


def _folded(places: tf.Tensor, length: Any, fill_mode: str) -> tf.Tensor:
    """Brings coordinates from outside the image into it, by TensorFlow's rules."""
    length = tf.cast(length, tf.float32)
    if fill_mode == "CONSTANT":
        return places
    if fill_mode == "REFLECT":
        places -= 2 * length * tf.floor(places / (2 * length))
        places = tf.where(places < length, places, 2 * length - 1 - places)
    elif fill_mode == "WRAP":
        places -= length * tf.floor(places / tf.maximum(length - 1, 1.0))
    return tf.clip_by_value(places, 0.0, length - 1)


def _crop(layer: Any, stock: Any, images: Any, transformation: Any, training: bool = True) -> Any:
    """A slice that starts at a random place has no known size, and cannot be vectorized."""
    if not (training and tf.is_tensor(transformation[0])):
        return stock(images, transformation, training)
    sides = zip(transformation, (layer.height, layer.width), strict=True)
    for (start, size), axis in zip(sides, (layer.height_axis, layer.width_axis), strict=True):
        images = tf.gather(images, start + np.arange(size), axis=axis % images.shape.rank)
    return tf.cast(images, layer.compute_dtype)


def _filter(layer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """A depthwise convolution is not vectorized, and a small one is a sum of shifted images."""
    tall, wide = getattr(layer, "kernel_size", (3, 3))

    def convolve(images: tf.Tensor, kernel: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        height, width, channels = keras.ops.shape(images)[1:]
        kernel = tf.reshape(kernel, [tall, wide, channels])
        borders = [((side - 1) // 2, side // 2) for side in (tall, wide)]
        padded = tf.pad(images, [(0, 0), *borders, (0, 0)])
        shifts = np.ndindex(tall, wide)
        return sum(kernel[i, j] * padded[:, i : i + height, j : j + width] for i, j in shifts)

    with replaced(tf.nn, depthwise_conv2d=convolve):
        return stock(*args, **kwargs)


def rgb_to_hsv(images: tf.Tensor) -> tf.Tensor:
    """`tf.image.rgb_to_hsv`."""
    red, green, blue = tf.unstack(images, 3, axis=-1)
    value = tf.maximum(tf.maximum(red, green), blue)
    spread = value - tf.minimum(tf.minimum(red, green), blue)
    sixths = tf.where(
        red == value,
        green - blue,
        tf.where(green == value, blue - red + 2 * spread, red - green + 4 * spread),
    )
    hue = tf.math.divide_no_nan(sixths, 6 * spread)
    saturation = tf.where(value > 0, tf.math.divide_no_nan(spread, value), tf.zeros_like(value))
    return tf.stack([hue - tf.floor(hue), saturation, value], axis=-1)


def hsv_to_rgb(images: tf.Tensor) -> tf.Tensor:
    """`tf.image.hsv_to_rgb`."""
    hue, saturation, value = tf.unstack(images, 3, axis=-1)
    pure = abs(6 * hue - 3) - 1, 2 - abs(6 * hue - 2), 2 - abs(6 * hue - 4)
    colours = [value * (1 - saturation + saturation * tf.clip_by_value(x, 0, 1)) for x in pure]
    return tf.stack(colours, axis=-1)

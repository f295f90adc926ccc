"""Pillow's resizing of 8-bit pictures, which is how `transformers` feeds its image models."""

from typing import Any

import keras
import tensorflow as tf

_LEVELS = 255.0


@keras.saving.register_keras_serializable(package="tfdpsc")
class PillowResizing(keras.layers.Layer):
    """Resizes [rows, height, width, colours] from 0 to 1: across, then down, each time to 8 bits.

    The rounding matters. Without it, DINOv2's features of a small picture can have a cosine of
    only .97 with those that `transformers` gives.

    Args:
        height: The new one.
        width: The new one.
        interpolation: A method of `tf.image.resize`.
    """

    def __init__(self, height: int, width: int, interpolation: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.height, self.width, self.interpolation = height, width, interpolation
        self.input_spec = keras.layers.InputSpec(ndim=4)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        size = self.height, self.width
        return resized(rounded(inputs * _LEVELS), size, self.interpolation) / _LEVELS


def resized(pixels: tf.Tensor, size: tuple[int, int], method: str = "bilinear") -> tf.Tensor:
    """Resizes one picture or a batch of them, from 0 to 255."""
    for step in ((pixels.shape[-3] or tf.shape(pixels)[-3], size[1]), size):
        # With `antialias`, TensorFlow's filters are Pillow's, for enlarging too.
        pixels = rounded(tf.image.resize(pixels, step, method, antialias=True))
    return pixels


def rounded(pixels: tf.Tensor) -> tf.Tensor:
    """Gives the nearest of the 256 levels."""
    return tf.clip_by_value(tf.floor(pixels + 0.5), 0.0, _LEVELS)

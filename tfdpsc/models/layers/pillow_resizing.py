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

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape[0], self.height, self.width, input_shape[3]

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = _rounded(inputs * _LEVELS)
        for size in ((inputs.shape[1], self.width), (self.height, self.width)):
            # With `antialias`, TensorFlow's filters are Pillow's, for enlarging too.
            x = _rounded(tf.image.resize(x, size, self.interpolation, antialias=True))
        return x / _LEVELS


def _rounded(x: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(tf.floor(x + 0.5), 0.0, _LEVELS)

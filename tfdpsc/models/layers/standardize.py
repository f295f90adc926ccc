"""Scaling that reads one example at a time, and so costs no privacy."""

from typing import Any

import keras
import tensorflow as tf


def standardized(x: Any, name: str | None = None) -> Any:
    """Gives each example of a symbolic tensor a mean of 0 and a variance of 1."""
    axes = list(range(1, len(x.shape)))
    return keras.layers.LayerNormalization(axes, 1e-8, center=False, scale=False, name=name)(x)


@keras.saving.register_keras_serializable(package="tfdpsc")
class Standardize(keras.layers.Layer):
    """`standardized` as a layer that needs no shape. Stored models name this class."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, len(inputs.shape)))
        centred = inputs - tf.reduce_mean(inputs, axes, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
        return centred * tf.math.rsqrt(variance + 1e-8)

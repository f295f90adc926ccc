"""Scaling that reads one example at a time, and so costs no privacy."""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="tfdpsc")
class Standardize(keras.layers.Layer):
    """Gives each example's values a mean of 0 and a variance of 1."""

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        axes = list(range(1, len(inputs.shape)))
        centred = inputs - tf.reduce_mean(inputs, axes, keepdims=True)
        variance = tf.reduce_mean(tf.square(centred), axes, keepdims=True)
        return centred * tf.math.rsqrt(variance + 1e-8)

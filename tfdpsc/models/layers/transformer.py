"""The layers of a transformer encoder, which BERT, ViT and DINOv2 share."""

from typing import Any

import keras
import tensorflow as tf


def layer_norm(x: tf.Tensor, scale: Any, offset: Any, epsilon: float) -> tf.Tensor:
    """Normalizes the last axis."""
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + epsilon) * scale + offset


@keras.saving.register_keras_serializable(package="tfdpsc")
class TransformerBlock(keras.layers.Layer):
    """Self-attention and a GELU perceptron, each with a residual connection and a layer norm.

    It maps [rows, tokens, width] to the same shape, and a token attends to its own row only. It
    has no mask, so rows must not be padded. Its weights start at zero, to be loaded.

    Args:
        heads: The number of attention heads.
        hidden: The width of the perceptron's hidden layer.
        epsilon: That of the layer norms.
        norm_first: Whether each branch begins with its norm, as in ViT. In BERT the norm follows
            the sum.
    """

    def __init__(
        self, heads: int, hidden: int, epsilon: float, norm_first: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.heads, self.hidden, self.epsilon, self.norm_first = heads, hidden, epsilon, norm_first
        self.input_spec = keras.layers.InputSpec(ndim=3)

    def build(self, input_shape: tuple[Any, ...]) -> None:
        """Adds a kernel (for a norm, a scale) and a bias for each part."""
        width = input_shape[-1]
        shapes = {
            **dict.fromkeys(("query", "key", "value", "merge"), (width, width)),
            "attention_norm": (width,),
            "expand": (width, self.hidden),
            "contract": (self.hidden, width),
            "perceptron_norm": (width,),
        }
        self.parts = {
            part: (
                self.add_weight(shape, "zeros", name=f"{part}_kernel"),
                self.add_weight(shape[-1:], "zeros", name=f"{part}_bias"),
            )
            for part, shape in shapes.items()
        }

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return input_shape

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        tokens, width = inputs.shape[1] or tf.shape(inputs)[1], inputs.shape[2]
        # One large product is much faster than one for each row.
        x = tf.reshape(inputs, [-1, width])
        if self.norm_first:
            x += self._attention(self._norm("attention_norm", x), tokens)
            x += self._perceptron(self._norm("perceptron_norm", x))
        else:
            x = self._norm("attention_norm", x + self._attention(x, tokens))
            x = self._norm("perceptron_norm", x + self._perceptron(x))
        return tf.reshape(x, [-1, tokens, width])

    def _attention(self, x: tf.Tensor, tokens: Any) -> tf.Tensor:
        width = x.shape[1]
        by_head = [-1, tokens, self.heads, width // self.heads]
        query, key, value = (
            tf.transpose(tf.reshape(self._dense(part, x), by_head), [0, 2, 1, 3])
            for part in ("query", "key", "value")
        )
        scores = tf.matmul(query * by_head[3] ** -0.5, key, transpose_b=True)
        attended = tf.transpose(tf.matmul(tf.nn.softmax(scores), value), [0, 2, 1, 3])
        return self._dense("merge", tf.reshape(attended, [-1, width]))

    def _perceptron(self, x: tf.Tensor) -> tf.Tensor:
        return self._dense("contract", tf.nn.gelu(self._dense("expand", x)))

    def _dense(self, part: str, x: tf.Tensor) -> tf.Tensor:
        kernel, bias = self.parts[part]
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def _norm(self, part: str, x: tf.Tensor) -> tf.Tensor:
        scale, offset = self.parts[part]
        return layer_norm(x, scale, offset, self.epsilon)


@keras.saving.register_keras_serializable(package="tfdpsc")
class PositionEmbedding(keras.layers.Layer):
    """Adds a vector of its own to each position of [rows, tokens, width]."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.positions = self.add_weight(input_shape[1:], "zeros", name="positions")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return inputs + self.positions

"""A BERT-like encoder as one layer, from raw strings to an embedding of each."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdpsc.models.layers.tokenizer import Tokenizer
from tfdpsc.models.layers.transformer import TransformerBlock, layer_norm

# Each takes [rows, tokens, width].
POOLINGS = {
    "cls": lambda x: x[:, 0],
    "max": lambda x: tf.reduce_max(x, axis=1),
    "mean": lambda x: tf.reduce_mean(x, axis=1),
}
_TOKENS_AT_ONCE = 2048  # bounds the memory, however many rows there are


@keras.saving.register_keras_serializable(package="tfdpsc")
class TextEncoder(keras.layers.Layer):
    """Embeds strings [rows] as float32 [rows, width] of norm 1.

    Only texts with the same number of tokens run together. So nothing is padded, no time goes to
    padding, and a text's embedding is the one that it would get alone.

    Args:
        tokenizer: The model's own.
        blocks: The transformer.
        vocabulary: The number of token embeddings.
        width: That of an embedding.
        ends: The ids of the tokens that open and close every text.
        pooling: How a text's tokens become one vector: `mean`, `max` or `cls`.
        prompt: What is put before every text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        blocks: Sequence[TransformerBlock],
        vocabulary: int,
        width: int,
        ends: Sequence[int],
        pooling: str,
        prompt: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tokenizer, self.blocks, self.prompt = tokenizer, list(blocks), prompt
        self.vocabulary, self.width, self.ends, self.pooling = vocabulary, width, ends, pooling
        self.tokens = self.add_weight((vocabulary, width), "zeros", name="tokens")
        self.positions = self.add_weight(
            (tokenizer.most_tokens + 2, width), "zeros", name="positions"
        )
        self.norm = [self.add_weight((width,), "zeros", name=name) for name in ("scale", "offset")]
        for block in self.blocks:
            if not block.built:
                block.build((None, None, width))
        self.supports_jit = False  # XLA has no strings.
        self.built = True

    def compute_output_spec(self, texts: Any) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, self.width), dtype="float32")

    def call(self, texts: tf.Tensor) -> tf.Tensor:
        """Returns the embeddings."""
        ids = self.tokenizer.tokenize(self.prompt + tf.ensure_shape(texts, [None]))
        counts = tf.cast(ids.row_lengths(), tf.int32)
        firsts = tf.cast(ids.row_starts(), tf.int32)

        def embed_shortest(waiting: tf.Tensor, embeddings: tf.Tensor) -> tuple[Any, Any]:
            count = tf.gather(counts, waiting[0])
            rows = waiting[: tf.maximum(1, _TOKENS_AT_ONCE // (count + 2))]
            rows = rows[tf.gather(counts, rows) == count]
            tokens = tf.gather(ids.values, tf.gather(firsts, rows)[:, None] + tf.range(count))
            embeddings = tf.tensor_scatter_nd_update(embeddings, rows[:, None], self._embed(tokens))
            return waiting[tf.size(rows) :], embeddings

        _, embeddings = tf.while_loop(
            lambda waiting, _: tf.size(waiting) > 0,
            embed_shortest,
            (tf.argsort(counts, stable=True), tf.zeros([tf.size(counts), self.width])),
            shape_invariants=(tf.TensorShape([None]), tf.TensorShape([None, self.width])),
            parallel_iterations=1,
        )
        return tf.math.l2_normalize(embeddings, axis=1)

    def _embed(self, ids: tf.Tensor) -> tf.Tensor:
        ids = tf.pad(ids, [[0, 0], [1, 0]], constant_values=self.ends[0])
        ids = tf.pad(ids, [[0, 0], [0, 1]], constant_values=self.ends[1])
        x = tf.gather(self.tokens.value, ids) + self.positions[: tf.shape(ids)[1]]
        x = layer_norm(x, self.norm[0], self.norm[1], self.blocks[0].epsilon)
        for block in self.blocks:
            x = block(x)
        return POOLINGS[self.pooling](x)

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that rebuild the layer."""
        return {
            **super().get_config(),
            "tokenizer": keras.saving.serialize_keras_object(self.tokenizer),
            "blocks": list(map(keras.saving.serialize_keras_object, self.blocks)),
            "vocabulary": self.vocabulary,
            "width": self.width,
            "ends": list(self.ends),
            "pooling": self.pooling,
            "prompt": self.prompt,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TextEncoder":
        """Reads what `get_config` returned."""
        parts = {key: config[key] for key in ("tokenizer", "blocks")}
        return cls(**{**config, **keras.saving.deserialize_keras_object(parts)})

"""What the tokenizers share. They use only core operations, so an export needs no extra library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.cells import MOST_CHARACTERS
from tfdpsc.models.layers import cell_parsing
from tfdpsc.models.layers.transformer import TransformerBlock, layer_norm


def until_none_left(step: Callable[..., Any], *state: tf.Tensor) -> Any:
    """Repeats a step until its first tensor is empty. Each tensor's first axis may change."""
    shapes = tuple(tf.TensorShape([None, *x.shape[1:]]) for x in state)
    return tf.while_loop(lambda left, *_: tf.size(left) > 0, step, state, shapes, 1)  # in turn


class Tokenizer(keras.layers.Layer):
    """Turns strings [rows] into ragged token ids, each row from its own text alone.

    No string makes it fail. Its tables are weights, so they are saved with the model.

    Args:
        pieces: The size of the vocabulary.
        longest_piece: In characters.
        unknown: The id of what cannot be split into pieces.
        most_tokens: Later ones are left out.
        keeps_end: Whether a long text loses its earlier tokens instead.
    """

    def __init__(
        self,
        pieces: int,
        longest_piece: int,
        unknown: int,
        most_tokens: int,
        keeps_end: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.longest_piece, self.unknown = longest_piece, unknown
        self.most_tokens, self.keeps_end = most_tokens, keeps_end
        self.hashes, self.ids = self._table("hashes", pieces), self._table("ids", pieces)
        self.built = True

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns ids [rows, tokens], without the tokens that open and close a text."""
        texts = self._shortened(cell_parsing.tidy(texts), MOST_CHARACTERS)
        words = self._truncated(self._words(texts))  # Each gives a token at least.
        owners, ids = self._split(words.values)
        rows = tf.gather(words.value_rowids(), owners)
        by_row = tf.RaggedTensor.from_value_rowids(ids, rows, words.nrows(), validate=False)
        return self._truncated(by_row)

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns each text's normalized words, across which no piece reaches."""
        raise NotImplementedError

    def _split(self, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns every token's word and id, in order."""
        raise NotImplementedError

    def _table(self, name: str, *shape: int, dtype: str = "int64") -> keras.Variable:
        return self.add_weight(shape, "zeros", dtype, trainable=False, name=name)

    def store(self, vocabulary: Mapping[str, int]) -> None:
        """Keeps the vocabulary as sorted hashes."""
        hashes = cell_parsing.hashed(list(vocabulary)).numpy()
        order = np.argsort(hashes)
        self.hashes.assign(hashes[order])
        self.ids.assign(np.array(list(vocabulary.values()))[order])

    def _look_up(self, pieces: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns an id for each string, and whether it is a piece at all."""
        places, is_known = cell_parsing.find(self.hashes, cell_parsing.hashed(pieces))
        return tf.cast(tf.gather(self.ids.value, places), tf.int32), is_known

    def _shortened(self, texts: tf.Tensor, length: int) -> tf.Tensor:
        excess = tf.maximum(tf.strings.length(texts, unit="UTF8_CHAR") - length, 0)
        starts = excess if self.keeps_end else tf.zeros_like(excess)
        return tf.strings.substr(texts, starts, tf.fill(tf.shape(texts), length), unit="UTF8_CHAR")

    def _truncated(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return rows[:, -self.most_tokens :] if self.keeps_end else rows[:, : self.most_tokens]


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
        longest = tokenizer.most_tokens + 2
        self.positions = self.add_weight((longest, width), "zeros", name="positions")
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

        order, zeros = tf.argsort(counts, stable=True), tf.zeros([tf.size(counts), self.width])
        return tf.math.l2_normalize(until_none_left(embed_shortest, order, zeros)[1], axis=1)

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
        parts = {"tokenizer": self.tokenizer, "blocks": list(self.blocks), "ends": list(self.ends)}
        plain = {key: getattr(self, key) for key in ("vocabulary", "width", "pooling", "prompt")}
        return {**super().get_config(), **keras.saving.serialize_keras_object(parts), **plain}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TextEncoder":
        """Reads what `get_config` returned."""
        parts = {key: config[key] for key in ("tokenizer", "blocks")}
        return cls(**{**config, **keras.saving.deserialize_keras_object(parts)})

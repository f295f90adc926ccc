"""What the tokenizers share. They use only core operations, so an export needs no extra library."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.cells import MOST_CHARACTERS
from tfdpsc.models.layers import cell_parsing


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
        return self._truncated(
            tf.RaggedTensor.from_value_rowids(ids, rows, words.nrows(), validate=False)
        )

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
        hashes = tf.strings.to_hash_bucket_fast(list(vocabulary), cell_parsing.HASHES).numpy()
        order = np.argsort(hashes)
        self.hashes.assign(hashes[order])
        self.ids.assign(np.array(list(vocabulary.values()))[order])

    def _look_up(self, pieces: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns an id for each string, and whether it is a piece at all."""
        hashes = tf.strings.to_hash_bucket_fast(pieces, cell_parsing.HASHES)
        places, is_known = find(self.hashes, hashes)
        return tf.cast(tf.gather(self.ids.value, places), tf.int32), is_known

    def _shortened(self, texts: tf.Tensor, length: int) -> tf.Tensor:
        excess = tf.maximum(tf.strings.length(texts, unit="UTF8_CHAR") - length, 0)
        starts = excess if self.keeps_end else tf.zeros_like(excess)
        return tf.strings.substr(texts, starts, tf.fill(tf.shape(texts), length), unit="UTF8_CHAR")

    def _truncated(self, rows: tf.RaggedTensor) -> tf.RaggedTensor:
        return rows[:, -self.most_tokens :] if self.keeps_end else rows[:, : self.most_tokens]


def find(table: Any, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a place in a sorted table for each key, and whether the key is there."""
    table = tf.convert_to_tensor(table)
    places = tf.reshape(tf.searchsorted(table, tf.reshape(keys, [-1])), tf.shape(keys))
    places = tf.minimum(places, table.shape[0] - 1)
    return places, tf.gather(table, places) == keys

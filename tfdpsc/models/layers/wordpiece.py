"""BERT's tokenizer in TensorFlow's core operations, so that an export needs no extra library."""

import functools
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.cells import MOST_CHARACTERS
from tfdpsc.models.layers import cell_parsing

CONTINUATION = "##"
_DROPPED = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}]"
# Punctuation, ASCII symbols and Chinese characters are words of their own.
_ALONE = (
    r"[\p{P}!-/:-@\[-`{-~\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}"
    r"\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)
_LONGEST_FOLDING = 3


@keras.saving.register_keras_serializable(package="tfdpsc")
class WordPiece(keras.layers.Layer):
    """Turns strings [rows] into ragged token ids, each row from its own text alone.

    No string makes it fail. Its tables are weights, so they are saved with the model. Make one
    with `WordPiece.of`.

    Args:
        pieces: The size of the vocabulary.
        foldings: How many characters are replaced, to lower their case or strip their accents.
        longest_piece: In characters.
        longest_word: A word with more characters is unknown.
        unknown: The id of a word that cannot be split into pieces.
        most_tokens: Later ones are left out.
    """

    def __init__(
        self,
        pieces: int,
        foldings: int,
        longest_piece: int,
        longest_word: int,
        unknown: int,
        most_tokens: int,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.longest_piece, self.longest_word = longest_piece, longest_word
        self.unknown, self.most_tokens = unknown, most_tokens
        table = functools.partial(
            self.add_weight, initializer="zeros", dtype="int64", trainable=False
        )
        self.hashes, self.ids = table((pieces,), name="hashes"), table((pieces,), name="ids")
        self.characters = table((foldings,), name="characters")
        self.folded = table((foldings, _LONGEST_FOLDING), name="folded")
        self.built = True

    @classmethod
    def of(
        cls, vocabulary: Mapping[str, int], lowercase: bool, strip_accents: bool, **settings: Any
    ) -> "WordPiece":
        """Makes the tokenizer for a vocabulary. `settings` are the constructor's last three."""
        characters, folded = _foldings(lowercase, strip_accents)
        longest = max(len(piece.removeprefix(CONTINUATION)) for piece in vocabulary)
        layer = cls(len(vocabulary), len(characters), longest, name="tokenizer", **settings)
        hashes = tf.strings.to_hash_bucket_fast(list(vocabulary), cell_parsing.HASHES).numpy()
        order = np.argsort(hashes)
        ids = np.array(list(vocabulary.values()))
        layer.set_weights([hashes[order], ids[order], characters, folded])
        return layer

    def tokenize(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Returns ids [rows, tokens], without the tokens that open and close a text."""
        words = self._words(texts)[:, : self.most_tokens]  # Each gives a token at least.
        owners, ids = self._split(words.values)
        rows = tf.gather(words.value_rowids(), owners)
        tokens = tf.RaggedTensor.from_value_rowids(ids, rows, words.nrows(), validate=False)
        return tokens[:, : self.most_tokens]

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        texts = tf.strings.substr(cell_parsing.tidy(texts), 0, MOST_CHARACTERS, unit="UTF8_CHAR")
        points = tf.strings.unicode_decode(tf.strings.regex_replace(texts, _DROPPED, ""), "UTF-8")
        written = tf.cast(points.values, tf.int64)
        places, is_folded = _find(self.characters, written)
        unchanged = tf.pad(written[:, None], [[0, 0], [0, _LONGEST_FOLDING - 1]])
        folded = tf.where(is_folded[:, None], tf.gather(self.folded, places), unchanged)
        texts = tf.raw_ops.UnicodeEncode(
            input_values=tf.cast(tf.reshape(folded, [-1]), tf.int32),
            input_splits=points.row_splits * _LONGEST_FOLDING,
            output_encoding="UTF-8",
        )
        texts = tf.strings.regex_replace(texts, r"\x00+", "")  # what padded the foldings
        texts = tf.strings.regex_replace(texts, r"\p{Z}", " ")
        return tf.strings.split(tf.strings.regex_replace(texts, _ALONE, r" \0 "))

    def _split(self, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns every token's word and id, in order. Each is the longest piece that fits."""
        lengths = tf.strings.length(words, unit="UTF8_CHAR")

        def take_pieces(unfinished: Any, starts: Any, owners: Any, ids: Any) -> tuple[Any, ...]:
            ends = tf.gather(lengths, unfinished)
            first_ids, sizes = self._first_pieces(tf.gather(words, unfinished), starts, ends)
            goes_on = (sizes > 0) & (starts + sizes < ends)
            return (
                unfinished[goes_on],
                (starts + sizes)[goes_on],
                tf.concat([owners, unfinished], 0),
                tf.concat([ids, tf.where(sizes > 0, first_ids, -1)], 0),
            )

        every, none = tf.range(tf.size(words)), tf.zeros([0], tf.int32)
        _, _, owners, ids = tf.while_loop(
            lambda unfinished, *_: tf.size(unfinished) > 0,
            take_pieces,
            (every, tf.zeros_like(every), none, none),
            shape_invariants=(tf.TensorShape([None]),) * 4,
        )
        # A word that fails anywhere becomes one unknown token. The first pieces were taken first.
        has_failed = tf.gather(
            tf.math.unsorted_segment_min(ids, owners, tf.size(words)) < 0, owners
        )
        is_kept = ~has_failed | (tf.range(tf.size(ids)) < tf.size(words))
        owners, ids = owners[is_kept], tf.where(has_failed, self.unknown, ids)[is_kept]
        order = tf.argsort(owners, stable=True)
        return tf.gather(owners, order), tf.gather(ids, order)

    def _first_pieces(
        self, words: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the id and size of the longest piece at each start. Size 0 means none."""
        sizes = tf.minimum(tf.range(1, self.longest_piece + 1), (ends - starts)[:, None])
        words, starts = (tf.broadcast_to(x[:, None], tf.shape(sizes)) for x in (words, starts))
        pieces = tf.strings.substr(words, starts, sizes, unit="UTF8_CHAR")
        pieces = tf.where(starts > 0, CONTINUATION, "") + pieces
        places, is_known = _find(
            self.hashes, tf.strings.to_hash_bucket_fast(pieces, cell_parsing.HASHES)
        )
        sizes = tf.where(is_known & (ends <= self.longest_word)[:, None], sizes, 0)
        best = tf.gather(places, tf.argmax(sizes, axis=1), batch_dims=1)
        return tf.cast(tf.gather(self.ids, best), tf.int32), tf.reduce_max(sizes, axis=1)


def _find(table: Any, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a place in a sorted table for each key, and whether the key is there."""
    table = tf.convert_to_tensor(table)
    places = tf.reshape(tf.searchsorted(table, tf.reshape(keys, [-1])), tf.shape(keys))
    places = tf.minimum(places, table.shape[0] - 1)
    return places, tf.gather(table, places) == keys


@functools.cache
def _foldings(lowercase: bool, strip_accents: bool) -> tuple[np.ndarray, np.ndarray]:
    """Lists the characters that change, and what each becomes, padded with zeros."""

    def fold(text: str) -> str:
        if strip_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        return text.lower() if lowercase else text

    changes = {0: ""}  # so that the table is never empty
    for character in filter(str.isprintable, map(chr, range(sys.maxunicode + 1))):
        if (folded := fold(character)) != character:
            changes[ord(character)] = folded
    padded = [[*map(ord, text.ljust(_LONGEST_FOLDING, "\0"))] for text in changes.values()]
    return np.array(list(changes)), np.array(padded)

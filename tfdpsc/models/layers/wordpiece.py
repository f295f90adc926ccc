"""BERT's tokenizer."""

import functools
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.layers.cell_parsing import find
from tfdpsc.models.layers.text_encoder import Tokenizer, until_none_left

CONTINUATION = "##"
_DROPPED = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}]"
# Punctuation, ASCII symbols and Chinese characters are words of their own.
_SIGNS = r"\p{P}!-/:-@\[-`{-~"
_CHINESE = (
    r"\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}"
    r"\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
)
_LONGEST_FOLDING = 3


@keras.saving.register_keras_serializable(package="tfdpsc")
class WordPiece(Tokenizer):
    """Takes the longest piece that fits, again and again. Make one with `of`.

    Args:
        foldings: How many characters are replaced, to lower their case or strip their accents.
        longest_word: A word with more characters is unknown.
        splits_chinese: Whether each Chinese character is a word.
        **kwargs: Those of `Tokenizer`.
    """

    def __init__(
        self, foldings: int, longest_word: int, splits_chinese: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.longest_word, self.splits_chinese = longest_word, splits_chinese
        self.characters = self._table("characters", foldings)
        self.folded = self._table("folded", foldings, _LONGEST_FOLDING)

    @classmethod
    def of(
        cls, vocabulary: Mapping[str, int], lowercase: bool, strip_accents: bool, **settings: Any
    ) -> "WordPiece":
        """Makes the tokenizer for a vocabulary. `settings` go to the constructor."""
        characters, folded = _foldings(lowercase, strip_accents)
        longest = max(len(piece.removeprefix(CONTINUATION)) for piece in vocabulary)
        settings |= {"pieces": len(vocabulary), "longest_piece": longest}
        layer = cls(len(characters), name="tokenizer", **settings)
        layer.store(vocabulary)
        layer.characters.assign(characters)
        layer.folded.assign(folded)
        return layer

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        points = tf.strings.unicode_decode(tf.strings.regex_replace(texts, _DROPPED, ""), "UTF-8")
        written = tf.cast(points.values, tf.int64)
        places, is_folded = find(self.characters, written)
        unchanged = tf.pad(written[:, None], [[0, 0], [0, _LONGEST_FOLDING - 1]])
        folded = tf.where(is_folded[:, None], tf.gather(self.folded, places), unchanged)
        points = points.with_values(tf.cast(folded, tf.int32)).merge_dims(1, 2)
        texts = tf.strings.unicode_encode(points, "UTF-8")
        texts = tf.strings.regex_replace(texts, r"\x00+", "")  # what padded the foldings
        texts = tf.strings.regex_replace(texts, r"\p{Z}", " ")
        alone = f"[{_SIGNS}{_CHINESE * self.splits_chinese}]"
        return tf.strings.split(tf.strings.regex_replace(texts, alone, r" \0 "))

    def _split(self, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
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
        _, _, owners, ids = until_none_left(take_pieces, every, tf.zeros_like(every), none, none)
        # A word that fails anywhere becomes one unknown token. The first pieces were taken first.
        least_ids = tf.math.unsorted_segment_min(ids, owners, tf.size(words))
        has_failed = tf.gather(least_ids, owners) < 0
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
        ids, is_known = self._look_up(tf.where(starts > 0, CONTINUATION, "") + pieces)
        sizes = tf.where(is_known & (ends <= self.longest_word)[:, None], sizes, 0)
        return tf.gather(ids, tf.argmax(sizes, axis=1), batch_dims=1), tf.reduce_max(sizes, axis=1)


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

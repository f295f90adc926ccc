"""SentencePiece's unigram tokenizer, which multilingual encoders use."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.layers.text_encoder import Tokenizer, until_none_left

WORD_START = "▁"
_SPACES = rf"[\s\v\x{{85}}\p{{Z}}{WORD_START}]+"
_UNKNOWN_PENALTY = 10.0  # Below the score of the rarest piece.


@keras.saving.register_keras_serializable(package="tfdpsc")
class SentencePiece(Tokenizer):
    """Splits each word into the pieces whose scores have the highest sum. Make one with `of`.

    Args:
        scored_ids: How many ids there are, those of special tokens included.
        nodes: The size of the trie of the byte strings that normalization replaces.
        replacement_bytes: The size of all that they become.
        **kwargs: Those of `Tokenizer`.
    """

    def __init__(self, scored_ids: int, nodes: int, replacement_bytes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scores = self._table("scores", scored_ids, dtype="float32")
        self.trie = self._table("trie", nodes)
        self.replacements = self._table("replacements", replacement_bytes, dtype="int32")

    @classmethod
    def of(
        cls, vocabulary: Mapping[str, int], scores: Sequence[float], rules: bytes, **settings: Any
    ) -> "SentencePiece":
        """Makes the tokenizer for a vocabulary.

        Args:
            vocabulary: The id of each piece that a text can hold.
            scores: The log probability of each id.
            rules: SentencePiece's `precompiled_charsmap`: the size of a double-array trie, the
                trie, and the replacements that its leaves point to, each ended by a zero.
            **settings: `unknown`, `most_tokens` and `keeps_end`.
        """
        trie = np.frombuffer(rules, "<u4", int.from_bytes(rules[:4], "little") // 4, 4)
        replacements = np.frombuffer(rules, np.uint8, offset=4 + trie.nbytes)
        settings |= {"pieces": len(vocabulary), "longest_piece": max(map(len, vocabulary))}
        layer = cls(len(scores), len(trie), len(replacements), name="tokenizer", **settings)
        layer.store(vocabulary)
        is_unknown = np.arange(len(scores)) == layer.unknown
        layer.scores.assign(np.where(is_unknown, min(scores) - _UNKNOWN_PENALTY, scores))
        layer.trie.assign(trie.astype(np.int64))
        layer.replacements.assign(replacements.astype(np.int32))
        return layer

    def _words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        # Text with no spaces is one long word, and each of its characters is a step of a loop.
        enough = self.most_tokens * self.longest_piece
        texts = self._shortened(self._normalized(self._shortened(texts, enough)), enough)
        words = tf.strings.split(tf.strings.regex_replace(texts, _SPACES, " "))
        return words.with_values(WORD_START + words.values)

    def _normalized(self, texts: tf.Tensor) -> tf.Tensor:
        """Replaces the longest match of a rule at each place, as NFKC would for most models."""
        split = tf.strings.bytes_split(texts + "\0")  # No rule reaches across this zero.
        written = tf.cast(tf.io.decode_raw(split.values, tf.uint8, fixed_length=1)[:, 0], tf.int64)
        sizes, starts = self._matches(written)
        places = tf.range(tf.size(written))
        zeros = tf.cast(tf.where(self.replacements.value == 0)[:, 0], tf.int32)
        ends = tf.gather(zeros, tf.searchsorted(zeros, starts))
        # Each byte gives a range of the replacements, or itself, or nothing if a match covers it.
        unchanged = self.replacements.shape[0] + places
        starts = tf.where(sizes > 0, starts, unchanged)
        ends = tf.where(sizes > 0, ends, unchanged + 1)
        covered = tf.ragged.range(places + 1, places + tf.maximum(sizes, 1)).values
        is_dropped = tf.scatter_nd(covered[:, None], tf.ones_like(covered), tf.shape(places)) > 0
        taken = tf.ragged.range(starts, tf.where(is_dropped | (written == 0), starts, ends))
        source = tf.concat([self.replacements.value, tf.cast(written, tf.int32)], 0)
        strings = tf.gather([bytes([byte]) for byte in range(256)], tf.gather(source, taken.values))
        rows = tf.gather(split.value_rowids(), taken.value_rowids())
        return tf.strings.unsorted_segment_join(strings, rows, tf.size(texts))

    def _matches(self, written: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Walks the trie from every byte. Returns its longest match's size and replacement."""

        def children(units: tf.Tensor) -> tf.Tensor:
            return units // 1024 * tf.where(units // 512 % 2 == 1, np.int64(256), np.int64(1))

        def descend(places: Any, depth: Any, nodes: Any, matches: Any) -> tuple[Any, ...]:
            byte = tf.gather(written, places + depth)
            nodes = tf.bitwise.bitwise_xor(nodes, byte)
            units = tf.gather(self.trie.value, nodes)
            goes_on = (tf.bitwise.bitwise_and(units, 0x800000FF) == byte) & (byte != 0)
            places, units = places[goes_on], units[goes_on]
            nodes = tf.bitwise.bitwise_xor(nodes[goes_on], children(units))
            has_leaf = units // 256 % 2 == 1
            starts = tf.cast(tf.gather(self.trie.value, nodes[has_leaf]) % 2**31, tf.int32)
            longer = tf.stack([tf.ones_like(starts) + depth, starts], axis=1)
            matches = tf.tensor_scatter_nd_update(matches, places[has_leaf][:, None], longer)
            return places, depth + 1, nodes, matches

        count = tf.size(written)
        roots, none = tf.fill([count], children(self.trie.value[0])), tf.zeros([count, 2], tf.int32)
        *_, matches = until_none_left(descend, tf.range(count), tf.constant([0]), roots, none)
        return matches[:, 0], matches[:, 1]

    def _split(self, words: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        characters = tf.strings.unicode_split(words, "UTF-8").with_row_splits_dtype(tf.int32)
        sizes, ids = self._last_pieces(characters)

        def step_back(ends: Any, firsts: Any, chosen: Any) -> tuple[Any, ...]:
            earlier = ends - tf.gather(sizes, ends)
            goes_on = earlier >= firsts
            return earlier[goes_on], firsts[goes_on], tf.concat([chosen, ends], 0)

        lasts, none = characters.row_limits() - 1, tf.zeros([0], tf.int32)
        chosen = tf.sort(until_none_left(step_back, lasts, characters.row_starts(), none)[-1])
        owners, ids = tf.gather(characters.value_rowids(), chosen), tf.gather(ids, chosen)
        # A run of unknown characters is one token. A word's start is known, and so ends a run.
        is_kept = (ids != self.unknown) | (tf.pad(ids, [[1, 0]], constant_values=-1)[:-1] != ids)
        return owners[is_kept], ids[is_kept]

    def _last_pieces(self, characters: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the size and id of the last piece in a word's best split up to each character.

        This is Viterbi's algorithm, for all words at once. Each word carries its last characters
        as strings from the longest to the shortest, and the best total score before each string.
        """
        width, limits = self.longest_piece, characters.row_limits()
        is_single = np.arange(width) == width - 1

        def advance(places: Any, limits: Any, endings: Any, totals: Any, pieces: Any) -> Any:
            endings += tf.gather(characters.values, places)[:, None]
            ids, is_known = self._look_up(endings)
            ids = tf.where(is_known, ids, self.unknown)
            # In float64 these sums are exact, so ties go to the longer piece on every device.
            scores = tf.cast(tf.gather(self.scores.value, ids), tf.float64)
            sums = tf.where(is_known | is_single, totals + scores, np.float64(-np.inf))
            highest = tf.reduce_max(sums, axis=1, keepdims=True)
            sizes = tf.reduce_max(tf.where(sums == highest, tf.range(width, 0, -1), 0), axis=1)
            last = tf.stack([sizes, tf.gather(ids, width - sizes, batch_dims=1)], axis=1)
            goes_on = places + 1 < limits
            return (
                places[goes_on] + 1,
                limits[goes_on],
                tf.pad(endings[goes_on][:, 1:], [[0, 0], [0, 1]], constant_values=""),
                tf.concat([totals[:, 1:], highest], axis=1)[goes_on],
                tf.tensor_scatter_nd_update(pieces, places[:, None], last),
            )

        shape = [tf.size(limits), width]
        totals = tf.broadcast_to(np.where(is_single, 0.0, -np.inf), shape)
        pieces = tf.zeros([tf.size(characters.values), 2], tf.int32)
        starts, endings = characters.row_starts(), tf.fill(shape, "")
        *_, pieces = until_none_left(advance, starts, limits, endings, totals, pieces)
        return pieces[:, 0], pieces[:, 1]

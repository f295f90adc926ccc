"""The features of a table's raw columns, in operations that TensorFlow Serving runs."""

import functools
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema
from tfdpsc.models.layers import cell_parsing

TEXT_WIDTH = 4096
# A Dense layer's bias is an input of 1. Beside features of norm 1, it would take half of every
# clipped gradient.
TEXT_NORM = 5.0
TEXT_EDITION = 2  # In the first, a run of Thai, Lao, Khmer or Burmese was one word.

_GRAM = 4
_PAIR_COUNT = 0.25
_ACCENTS = "[\u0300-\u036f]"
# A sign is a word by itself. So is a character of Chinese, Japanese or Korean.
_LONE = r"[^\pL\pM\pN ]|[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]"
# Those four scripts have no spaces either. A letter with its vowels, marks and the letters that are
# stacked under it never spans two words, and so stands in for a word.
_CLUSTER = (
    r"[\x{E40}-\x{E44}\x{EC0}-\x{EC4}]?[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    r"(?:[\x{17D2}\x{1039}]\pL|[\pM\x{E30}\x{E32}\x{E33}\x{EB0}\x{EB2}\x{EB3}])*"
)
# Over the root of a column's pieces. It makes a number weigh about as much as a category.
_RAMP_SCALE = 2.5
_PRIME, _BASE = (1 << 31) - 1, 1_103_515_245


def hashed_ngrams(texts: tf.Tensor, edition: int = TEXT_EDITION) -> tf.Tensor:
    """Returns features [rows, TEXT_WIDTH] of norm `TEXT_NORM`, or 0 if empty, for strings [rows].

    The terms of a text are its words, its pairs of adjacent words, and each word's runs of four
    characters, whatever their case and accents. Each term adds or subtracts one in a hashed slot,
    and a pair a quarter. A feature is the signed square root of its slot, so that repeats count
    for less. Only the first `MOST_CHARACTERS` are read. This is the hashing trick (Weinberger et
    al., 2009). Stored weights belong to exactly these features, so a change needs a new edition.
    """
    lone = _LONE if edition == 1 else f"{_CLUSTER}|{_LONE}"
    spaced = tf.strings.regex_replace(_folded(texts), lone, r" \0 ")
    split = tf.strings.split(spaced)
    words, rows = tf.strings.to_hash_bucket_fast(split.values, _PRIME), split.value_rowids()
    is_pair = rows[:-1] == rows[1:]
    pairs = _extended(words[:-1] * _BASE % _PRIME, words[1:])[is_pair], rows[1:][is_pair]
    kinds = [((words, rows), 1.0), (pairs, _PAIR_COUNT), (_grams(spaced), 1.0)]
    slots = [rows * TEXT_WIDTH + hashes % TEXT_WIDTH for (hashes, rows), _ in kinds]
    counts = [
        tf.where(hashes // TEXT_WIDTH % 2 == 0, count, -count) for (hashes, _), count in kinds
    ]
    size = tf.size(texts, tf.int64) * TEXT_WIDTH
    sums = tf.math.unsorted_segment_sum(tf.concat(counts, 0), tf.concat(slots, 0), size)
    roots = tf.reshape(tf.sign(sums) * tf.sqrt(tf.abs(sums)), [-1, TEXT_WIDTH])
    return TEXT_NORM * tf.math.l2_normalize(roots, axis=1)


def _folded(texts: tf.Tensor) -> tf.Tensor:
    """Returns valid, shortened texts in lower case, without accents."""
    short = tf.strings.substr(cell_parsing.tidy(texts), 0, cells.MOST_CHARACTERS, unit="UTF8_CHAR")
    points = tf.strings.unicode_decode(tf.strings.lower(short, "utf-8"), "UTF-8")
    variants, plain = _foldings()
    places, is_variant = cell_parsing.find(variants, points.values)
    points = points.with_values(tf.where(is_variant, tf.gather(plain, places), points.values))
    return tf.strings.regex_replace(tf.strings.unicode_encode(points, "UTF-8"), _ACCENTS, "")


@functools.cache
def _foldings() -> np.ndarray:
    """Returns rising code points, such as those of é and of a wide Ａ, over their plain forms."""
    plain_forms = {"’": "'", "ς": "σ"}
    # This version of Unicode is the same in every Python.
    for variant in map(chr, [*range(0xA0, 0x2200), *range(0xFF01, 0xFFA0)]):
        plain = re.sub(_ACCENTS, "", unicodedata.ucd_3_2_0.normalize("NFKD", variant))
        if len(plain) == 1 and plain != variant:
            plain_forms[variant] = plain
    return np.array([[ord(a), ord(b)] for a, b in sorted(plain_forms.items())], np.int32).T


def _grams(spaced: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each run's hash and row. A word includes its spaces, and all digits are alike."""
    padded = " " + tf.strings.regex_replace(spaced, "[1-9]", "0") + " "
    points = tf.strings.unicode_decode(padded, "UTF-8")
    characters = tf.cast(points.values, tf.int64)
    windows = [characters[start : start + 1 - _GRAM or None] for start in range(_GRAM)]
    # Two spaces part the rows, so this also leaves out every run that would span two of them.
    is_in_a_word = tf.reduce_all([inner != ord(" ") for inner in windows[1:-1]], axis=0)
    hashes = functools.reduce(_extended, windows, tf.constant(0, tf.int64))
    return hashes[is_in_a_word], points.value_rowids()[_GRAM - 1 :][is_in_a_word]


def _extended(hashes: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return (hashes + values) * _BASE % _PRIME


@keras.saving.register_keras_serializable(package="tfdpsc")
class TableEncoder(keras.layers.Layer):
    """Encodes raw columns, each of shape [rows], as finite float32 features [rows, width].

    A category is one-hot over its known values, a slot for missing and hashed slots for the rest.
    A number or an ISO date gives one ramp per pair of knots, and a flag for missing. A column that
    has means is centred on them, and its ramps are scaled. A cell that it ignores is encoded as the
    column's average, so no weight that is pure noise ever reaches a logit. A text gives its hashed
    n-grams, which come after all other features. The layer has no weights and no lookup tables, no
    value makes it fail, and no row affects another. Columns of one type are encoded together, so
    the graph hardly grows with their number.

    Args:
        schema: A table's schema, or its JSON form.
        text_edition: That of the hashed n-grams.
    """

    def __init__(
        self,
        schema: Schema | Mapping[str, Any],
        text_edition: int = TEXT_EDITION,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.schema = schema if isinstance(schema, Schema) else Schema.from_json(schema)
        self.text_edition = text_edition
        self.width = sum(map(width_of, self.schema.columns))
        self.supports_jit = False  # XLA has no strings.
        # Keras cannot convert arrays of strings, so `call` does it.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.built = True

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Returns the features."""
        blocks, owners = [], []
        for kind in ("number", "category", "date"):
            places = [i for i, column in enumerate(self.schema.columns) if column.type == kind]
            if columns := [self.schema.columns[i] for i in places]:
                blocks.append(_encoded(cell_parsing.stacked(inputs, columns), columns))
                owners.append(np.take(places, _owners(columns)))
        texts = [inputs[c.tensor_name] for c in self.schema.columns if c.type == "text"]
        parts = [hashed_ngrams(column, self.text_edition) for column in texts]
        if blocks:
            in_order = np.argsort(np.concatenate(owners), kind="stable")
            parts.insert(0, tf.transpose(tf.gather(tf.concat(blocks, axis=0), in_order)))
        return tf.ensure_shape(tf.concat(parts, axis=1), [None, self.width])

    @property
    def stock_call(self) -> Any:
        """`call` for symbolic columns, in stock operations. None if there are strings to parse."""
        columns = self.schema.columns

        def call(inputs: Mapping[str, Any]) -> Any:
            values = ops.stack([inputs[column.tensor_name] for column in columns], axis=1)
            return _ramps(ops.take(values, _owners(columns), axis=1), *_constants(columns))

        return call if all(column.type == "number" for column in columns) else None

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, self.width), dtype="float32")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableEncoder":
        """Reads what `get_config` returned, in this version or an earlier one."""
        return cls(**{"text_edition": 1, **config})  # The first edition had no number.

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that rebuild the layer."""
        edition = {"text_edition": self.text_edition} if self.schema.has_text else {}
        return {**super().get_config(), "schema": self.schema.to_json(), **edition}


def has_unlisted(inputs: Mapping[str, Any], columns: Sequence[Column]) -> tf.Tensor:
    """Marks the rows in which one of these categories has a value that is not among its own."""
    keys = cell_parsing.keys(cell_parsing.stacked(inputs, columns))
    return tf.reduce_any(_matched(keys, columns)[2], axis=0)


def width_of(column: Column) -> int:
    """Counts a column's features."""
    if column.type == "text":
        return TEXT_WIDTH
    if column.type == "category":
        return 1 + len(column.categories or ()) + column.buckets
    return len(column.knots or ())


def _owners(columns: Sequence[Column]) -> np.ndarray:
    """Returns the index of the column that each feature belongs to."""
    return np.repeat(np.arange(len(columns)), list(map(width_of, columns)))


def _encoded(block: tf.Tensor, columns: Sequence[Column]) -> tf.Tensor:
    """Returns [features, rows] for a block of columns of one type."""
    constants = _constants(columns)[..., None]
    if columns[0].type == "category":
        return _one_hot(cell_parsing.keys(block), columns, *constants)
    if columns[0].type == "date":
        block = cell_parsing.days(cell_parsing.tidy(block))
    return _ramps(tf.gather(tf.cast(block, tf.float32), _owners(columns)), *constants)


def _constants(columns: Sequence[Column]) -> np.ndarray:
    """Returns [constants, features] for columns of one type."""
    of_column = _slot_constants if columns[0].type == "category" else _ramp_constants
    return np.concatenate(list(map(of_column, columns)), axis=1, dtype=np.float32)


def _ramps(values: Any, *constants: np.ndarray) -> Any:
    """Takes each feature's cell. The flag for missing is a ramp of no length, which stays at 0."""
    low, high, means, factors, if_missing = constants
    inside = ops.maximum(ops.minimum(values, high), low)
    ramps = ops.clip(ops.divide_no_nan(inside - low, high - low), 0.0, 1.0)
    return ops.where(ops.isnan(values), if_missing, (ramps - means) * factors)


def _ramp_constants(column: Column) -> np.ndarray:
    """Returns each feature's two knots, its mean, its factor, and its value for a missing cell."""
    knots = column.knots or ()
    pieces, heeds_missing = len(knots) - 1, not column.ignores(MISSING)
    # With no means, it is centred on the middle knot. A typical row then loses less to clipping.
    means = np.array(column.means or np.arange(pieces + 1) < pieces // 2, np.float32)
    scale = _RAMP_SCALE / math.sqrt(pieces) if column.means else 1
    factors = [scale * (not column.ignores(OTHER))] * pieces + [heeds_missing]
    if_missing = [0] * pieces + [(np.float32(1) - means[-1]) * heeds_missing]
    return np.array([[*knots[:-1], 0], [*knots[1:], 0], means, factors, if_missing])


def _matched(keys: tf.Tensor, columns: Sequence[Column]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Marks the features of known values, the cells that are missing, and those of other values."""
    known, owners = [], _owners(columns)
    for column in columns:  # A space is no cell's key, and stands for the remaining features.
        known += [*map(cells.key_of, column.categories or ()), *" " * (1 + column.buckets)]
    # The graph cannot normalise Unicode, so it knows both spellings of an accent.
    spellings = cell_parsing.hashed([known, [unicodedata.normalize("NFD", key) for key in known]])
    hashes = tf.gather(cell_parsing.hashed(keys), owners)
    matches = (hashes == spellings[0, :, None]) | (hashes == spellings[1, :, None])
    is_missing = cell_parsing.index_in(keys, cells.MISSING) >= 0
    counts = tf.math.segment_sum(tf.cast(matches, tf.float32), owners)
    return matches, is_missing, ~is_missing & (counts == 0)


def _one_hot(keys: tf.Tensor, columns: Sequence[Column], *constants: np.ndarray) -> tf.Tensor:
    """Returns [features, rows]: for each column its known values, missing, and the hashed slots."""
    matches, is_missing, is_other = _matched(keys, columns)
    slots = tf.cast(is_missing, tf.int64) - 1  # Counted from the one for missing. −1 is none.
    buckets = np.array([[column.buckets] for column in columns])
    for count in np.unique(buckets).tolist():
        hashed_slots = 1 + tf.strings.to_hash_bucket_fast(keys, count)
        slots = tf.where(is_other & (buckets == count), hashed_slots, slots)
    (own_slots, means, averages, factors), owners = constants, _owners(columns)
    ones = matches | (tf.gather(slots, owners) == own_slots.astype(np.int64))
    is_ignored = is_missing & np.array([[column.ignores(MISSING)] for column in columns])
    is_ignored |= is_other & np.array([[column.ignores(OTHER)] for column in columns])
    centred = tf.cast(ones, tf.float32) - means
    return tf.where(tf.gather(is_ignored, owners), averages, centred) * factors


def _slot_constants(column: Column) -> np.ndarray:
    """Returns each feature's slot, its mean, its value for an ignored cell, and its factor."""
    known, buckets = len(column.categories or ()), column.buckets
    means = column.means or (0.0,) * (known + 1)
    # The hashed slots are not centred, so an ignored cell gives each its mean.
    averages = [0] * (known + 1) + [np.float32(max(0, 1 - sum(means))) / buckets] * buckets
    factors = [1] * known + [not column.ignores(MISSING)] + [not column.ignores(OTHER)] * buckets
    slots = [-2] * known + list(range(1 + buckets))
    return np.array([slots, [*means, *[0] * buckets], averages, factors])

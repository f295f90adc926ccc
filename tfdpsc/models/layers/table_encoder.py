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

from tfdpsc import upgrade
from tfdpsc.data import cells
from tfdpsc.data.cells import MOST_CHARACTERS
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
_PRIME, _BASE = (1 << 31) - 1, 1_103_515_245
# The hash of each term, and the row that it is in.
_Terms = tuple[tf.Tensor, tf.Tensor]


def hashed_ngrams(texts: tf.Tensor, edition: int = TEXT_EDITION) -> tf.Tensor:
    """Returns features [rows, TEXT_WIDTH] of norm `TEXT_NORM`, or 0 if empty, for strings [rows].

    The terms of a text are its words, its pairs of adjacent words, and each word's runs of four
    characters, whatever their case and accents. Each term adds or subtracts one in a hashed slot,
    and a pair a quarter. A feature is the signed square root of its slot, so that repeats count
    for less. Only the first `MOST_CHARACTERS` are read.
    """
    lone = _LONE if edition == 1 else f"{_CLUSTER}|{_LONE}"
    spaced = tf.strings.regex_replace(_folded(texts), lone, r" \0 ")
    words = _words(spaced)
    kinds = [(words, 1.0), (_pairs(*words), _PAIR_COUNT), (_grams(spaced), 1.0)]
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
    short = tf.strings.substr(cell_parsing.tidy(texts), 0, MOST_CHARACTERS, unit="UTF8_CHAR")
    points = tf.strings.unicode_decode(tf.strings.lower(short, "utf-8"), "UTF-8")
    variants, plain = _foldings()
    places = tf.searchsorted(variants[:-1], points.values)
    is_variant = tf.gather(variants, places) == points.values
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


def _words(spaced: tf.Tensor) -> _Terms:
    words = tf.strings.split(spaced)
    return tf.strings.to_hash_bucket_fast(words.values, _PRIME), words.value_rowids()


def _pairs(hashes: tf.Tensor, rows: tf.Tensor) -> _Terms:
    return _kept(
        _extended(hashes[:-1] * _BASE % _PRIME, hashes[1:]), rows[1:], rows[:-1] == rows[1:]
    )


def _grams(spaced: tf.Tensor) -> _Terms:
    """The spaces around a word count as its characters. All digits count as the same one."""
    padded = " " + tf.strings.regex_replace(spaced, "[1-9]", "0") + " "
    points = tf.strings.unicode_decode(padded, "UTF-8")
    characters = tf.cast(points.values, tf.int64)
    windows = [characters[start : start + 1 - _GRAM or None] for start in range(_GRAM)]
    # Two spaces part the rows, so this also leaves out every run that would span two of them.
    is_in_a_word = tf.reduce_all([inner != ord(" ") for inner in windows[1:-1]], axis=0)
    hashes = functools.reduce(_extended, windows, tf.constant(0, tf.int64))
    return _kept(hashes, points.value_rowids()[_GRAM - 1 :], is_in_a_word)


def _extended(hashes: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return (hashes + values) * _BASE % _PRIME


def _kept(hashes: tf.Tensor, rows: tf.Tensor, is_kept: tf.Tensor) -> _Terms:
    return tf.boolean_mask(hashes, is_kept), tf.boolean_mask(rows, is_kept)


# Over the root of a column's pieces. It makes a number weigh about as much as a category.
_RAMP_SCALE = 2.5
# Features [features, rows], and the index of the column that each belongs to.
_Block = tuple[tf.Tensor, np.ndarray]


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
        self.width = sum(_width(column) for column in self.schema.columns)
        self.supports_jit = False  # XLA has no strings.
        # Keras cannot convert arrays of strings, so `call` does it.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.built = True

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Returns the features."""
        texts = [inputs[c.tensor_name] for c in self.schema.columns if c.type == "text"]
        parts = [hashed_ngrams(_flat(column), self.text_edition) for column in texts]
        if len(texts) < len(self.schema.columns):
            parts.insert(0, self._all_but_text(inputs))
        return tf.ensure_shape(tf.concat(parts, axis=1), [None, self.width])

    def _all_but_text(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        features, owners = [], []
        for kind in ("number", "category", "date"):
            places = [i for i, column in enumerate(self.schema.columns) if column.type == kind]
            if not (columns := [self.schema.columns[i] for i in places]):
                continue
            values = _stacked([inputs[column.tensor_name] for column in columns], kind)
            encode = _one_hot if kind == "category" else _ramps
            for block, columns_of_block in encode(values, columns):
                features.append(block)
                owners.append(np.take(places, columns_of_block))
        in_order = np.argsort(np.concatenate(owners), kind="stable")
        return tf.transpose(tf.gather(tf.concat(features, axis=0), in_order))

    @property
    def stock_call(self) -> Any:
        """`call` for symbolic columns, in stock operations. None if there are strings to parse."""
        columns = self.schema.columns

        def call(inputs: Mapping[str, Any]) -> Any:
            values = ops.stack([inputs[column.tensor_name] for column in columns])
            features, owners = zip(*_ramps(values, columns), strict=True)
            in_order = np.argsort(np.concatenate(owners), kind="stable")
            return ops.transpose(ops.take(ops.concatenate(features), in_order, axis=0))

        return call if all(column.type == "number" for column in columns) else None

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, self.width), dtype="float32")

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableEncoder":
        """Reads what `get_config` returned, in this version or an earlier one."""
        return cls(**upgrade.table_encoder(config))

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that rebuild the layer."""
        edition = {"text_edition": self.text_edition} if self.schema.has_text else {}
        return {**super().get_config(), "schema": self.schema.to_json(), **edition}


def has_unlisted(inputs: Mapping[str, Any], columns: Sequence[Column]) -> tf.Tensor:
    """Marks the rows in which one of these categories has a value that is not among its own."""
    keys = _stacked([inputs[column.tensor_name] for column in columns], "category")
    return tf.reduce_any(_matched(keys, columns)[2], axis=0)


def _width(column: Column) -> int:
    if column.type == "text":
        return TEXT_WIDTH
    if column.type == "category":
        return 1 + len(column.categories or ()) + column.buckets
    return len(column.knots or ())


def _flat(column: Any) -> tf.Tensor:
    x = tf.convert_to_tensor(column)
    return x if x.shape.rank == 1 else tf.reshape(x, [-1])


def _stacked(columns: Sequence[Any], kind: str) -> tf.Tensor:
    """Returns [columns, rows] of numbers, days or category keys."""
    tensors = [_flat(column) for column in columns]
    if kind == "number":
        return tf.stack([tf.cast(x, tf.float32) for x in tensors])
    parse = cell_parsing.days if kind == "date" else cell_parsing.keys
    return parse(cell_parsing.tidy(tf.stack(tensors)))


def _owners(counts: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(counts)), counts)


def _by_feature(values: Sequence[Sequence[float] | np.ndarray]) -> np.ndarray:
    return np.concatenate(values).astype(np.float32)[:, None]


def _heeds(columns: Sequence[Column], kind: str) -> np.ndarray:
    """Returns [columns, 1]: 0 for a column that ignores this kind of cell, and 1 for another."""
    return _by_feature([[not column.ignores(kind) for column in columns]])


def _ramps(values: tf.Tensor, columns: Sequence[Column]) -> list[_Block]:
    knots = [column.knots or () for column in columns]
    owners = _owners([len(each) - 1 for each in knots])
    low, high = (
        _by_feature([each[:-1] for each in knots]),
        _by_feature([each[1:] for each in knots]),
    )
    means, scales = zip(*map(_ramp_means_and_scale, columns), strict=True)
    is_missing = ops.isnan(values)
    filled = ops.take(ops.where(is_missing, 0.0, values), owners, axis=0)
    inside = ops.maximum(ops.minimum(filled, high), low)
    ramps = ops.clip(ops.divide_no_nan(inside - low, high - low), 0.0, 1.0)
    factors = (_by_feature([scales]) * _heeds(columns, OTHER))[owners]
    ramps = (ramps - _by_feature([each[:-1] for each in means])) * factors
    flags = ops.cast(is_missing, "float32") - _by_feature([each[-1:] for each in means])
    ramps = ops.where(ops.take(is_missing, owners, axis=0), 0.0, ramps)
    return [(ramps, owners), (flags * _heeds(columns, MISSING), np.arange(len(columns)))]


def _ramp_means_and_scale(column: Column) -> tuple[np.ndarray, float]:
    pieces = len(column.knots or ()) - 1
    if column.means is None:
        # Centred on the middle knot, a typical row has small features and loses less to clipping.
        return np.arange(pieces + 1) < pieces // 2, 1.0
    return np.array(column.means), _RAMP_SCALE / math.sqrt(pieces)


def _matched(keys: tf.Tensor, columns: Sequence[Column]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the known values' one-hot rows, and which cells are missing or are something else."""
    known = [cells.key_of(category) for column in columns for category in column.categories or ()]
    owners = _owners([len(column.categories or ()) for column in columns])
    hashes = tf.gather(tf.strings.to_hash_bucket_fast(keys, cell_parsing.HASHES), owners)

    def is_spelled(spellings: list[str]) -> tf.Tensor:
        wanted = tf.strings.to_hash_bucket_fast(
            tf.constant(spellings, tf.string), cell_parsing.HASHES
        )
        return hashes == wanted[:, None]

    # The graph cannot normalise Unicode, so it knows both spellings of an accent.
    decomposed = [unicodedata.normalize("NFD", key) for key in known]
    matches = tf.cast(is_spelled(known) | is_spelled(decomposed), tf.float32)
    is_missing = tf.reduce_any(keys[..., None] == tf.constant(cells.MISSING), axis=-1)
    is_other = ~is_missing & (tf.math.unsorted_segment_sum(matches, owners, len(columns)) == 0)
    return matches, is_missing, is_other


def _one_hot(keys: tf.Tensor, columns: Sequence[Column]) -> list[_Block]:
    owners = _owners([len(column.categories or ()) for column in columns])
    matches, is_missing, is_other = _matched(keys, columns)
    heeds_missing, heeds_other = _heeds(columns, MISSING), _heeds(columns, OTHER)
    heeded = tf.where(is_missing, heeds_missing, tf.where(is_other, heeds_other, 1.0))
    means = [c.means or (0.0,) * (len(c.categories or ()) + 1) for c in columns]
    known = matches - _by_feature([each[:-1] for each in means])
    flags = tf.cast(is_missing, tf.float32) - _by_feature([each[-1:] for each in means])
    blocks = [(known * tf.gather(heeded, owners), owners)]
    blocks.append((flags * heeded * heeds_missing, np.arange(len(columns))))
    # The hashed slots are not centred, so an ignored cell gives each its mean.
    averages = (1 - heeded) * _by_feature([[max(0, 1 - sum(each)) for each in means]])
    for count in sorted({column.buckets for column in columns}):
        places = np.flatnonzero([column.buckets == count for column in columns])
        slots = tf.strings.to_hash_bucket_fast(tf.gather(keys, places), count)
        slots = tf.where(tf.gather(is_other, places), slots, tf.constant(-1, tf.int64))
        others = tf.one_hot(slots, count, axis=1) + tf.gather(averages, places)[:, None] / count
        others = tf.reshape(others * heeds_other[places, None], [len(places) * count, -1])
        blocks.append((others, np.repeat(places, count)))
    return blocks

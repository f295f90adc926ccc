"""Features of texts that need no vocabulary: the hashing trick (Weinberger et al., 2009).

Every operation is one that stock TensorFlow Serving has, no value makes one fail, and no row
affects another. Stored weights belong to exactly these features, so a change needs a new edition.
"""

import functools
import re
import unicodedata

import numpy as np
import tensorflow as tf

from tfdpsc.data.cells import MOST_CHARACTERS
from tfdpsc.models.layers import cell_parsing

WIDTH = 4096
# A Dense layer's bias is an input of 1. Beside features of norm 1, it would take half of every
# clipped gradient.
NORM = 5.0
EDITION = 2  # In the first, a run of Thai, Lao, Khmer or Burmese was one word.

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


def hashed_ngrams(texts: tf.Tensor, edition: int = EDITION) -> tf.Tensor:
    """Returns features [rows, WIDTH] for strings [rows]. Their norm is `NORM`, or 0 if empty.

    The terms of a text are its words, its pairs of adjacent words, and each word's runs of four
    characters, whatever their case and accents. Each term adds or subtracts one in a hashed slot,
    and a pair a quarter. A feature is the signed square root of its slot, so that repeats count
    for less. Only the first `MOST_CHARACTERS` are read.
    """
    lone = _LONE if edition == 1 else f"{_CLUSTER}|{_LONE}"
    spaced = tf.strings.regex_replace(_folded(texts), lone, r" \0 ")
    words = _words(spaced)
    kinds = [(words, 1.0), (_pairs(*words), _PAIR_COUNT), (_grams(spaced), 1.0)]
    slots = [rows * WIDTH + hashes % WIDTH for (hashes, rows), _ in kinds]
    counts = [tf.where(hashes // WIDTH % 2 == 0, count, -count) for (hashes, _), count in kinds]
    size = tf.size(texts, tf.int64) * WIDTH
    sums = tf.math.unsorted_segment_sum(tf.concat(counts, 0), tf.concat(slots, 0), size)
    roots = tf.reshape(tf.sign(sums) * tf.sqrt(tf.abs(sums)), [-1, WIDTH])
    return NORM * tf.math.l2_normalize(roots, axis=1)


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

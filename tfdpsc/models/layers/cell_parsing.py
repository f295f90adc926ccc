"""The parsing of a table's text cells in the graph, as `tfdpsc.data` reads them from a file.

The patterns are the very ones that the readers use. Every operation is one that stock TensorFlow
Serving has, no value makes one fail, and no row affects another.
"""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.data import cells, spelling
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.spelling import Spelling

_NO_DATE = "0000-00-00"
_HASHES = 1 << 62  # So many buckets that a hash stands for its text.
Columns = dict[str, tf.Tensor]
_Rule = Callable[..., tf.Tensor]


def stacked(inputs: Mapping[str, Any], columns: Sequence[Column]) -> tf.Tensor:
    """Returns the block [columns, rows]. Work on blocks does not grow the graph with the table."""
    return tf.stack([tf.convert_to_tensor(inputs[column.tensor_name]) for column in columns])


def unstacked(block: tf.Tensor, columns: Sequence[Column]) -> Columns:
    """Undoes `stacked`."""
    parts = tf.unstack(block, len(columns))
    return {column.tensor_name: part for column, part in zip(columns, parts, strict=True)}


def hashed(texts: Any) -> tf.Tensor:
    """Returns an int64 that stands for each text."""
    return tf.strings.to_hash_bucket_fast(texts, _HASHES)


def find(table: Any, wanted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a place in a sorted table for each value, and whether the value is there."""
    table = tf.convert_to_tensor(table)
    places = tf.reshape(tf.searchsorted(table[:-1], tf.reshape(wanted, [-1])), tf.shape(wanted))
    return places, tf.gather(table, places) == wanted


def index_in(texts: tf.Tensor, known: Sequence[str]) -> tf.Tensor:
    """Returns each text's index among the known ones, or −1. It needs no lookup table."""
    with tf.init_scope():  # The −1 is no text's hash, and keeps the table from being empty.
        hashes = np.append(hashed(list(known)), -1)
    places, is_known = find(np.sort(hashes), hashed(texts))
    return tf.where(is_known, tf.gather(np.argsort(hashes).astype(np.int32), places), -1)


def _once_for_each_text(rule: _Rule) -> _Rule:
    """Has a rule that takes each text alone run on the distinct ones only, since cells repeat."""

    @functools.wraps(rule)
    def on_distinct(texts: tf.Tensor, *arguments: Any) -> tf.Tensor:
        distinct, places = tf.unique(tf.reshape(texts, [-1]))
        return tf.reshape(tf.gather(rule(distinct, *arguments), places), tf.shape(texts))

    return on_distinct


def plain_inputs(inputs: Mapping[str, tf.Tensor], schema: Schema) -> tuple[Columns, tf.Tensor]:
    """Returns served columns as the model was trained on them, and which rows could be read.

    A row cannot be read if a number or a date in it is present and is not one.
    """
    plain, is_readable = dict(inputs), tf.constant(True)
    for kind in ("number", "date", "category"):
        if not (columns := [column for column in schema.columns if column.type == kind]):
            continue
        block = stacked(inputs, columns)
        if kind == "number":
            is_readable &= tf.reduce_all(block != spelling.UNREADABLE, axis=0)
        elif kind == "date":
            dates = _plain_dates(tidy(block), schema.spelling)
            is_readable &= tf.reduce_all(is_missing(dates) | ~tf.math.is_nan(days(dates)), axis=0)
            plain |= unstacked(dates, columns)
        else:
            plain |= unstacked(_plain_categories(block, columns, schema.spelling), columns)
    texts = [column.tensor_name for column in schema.columns if column.type == "text"]
    return plain | {name: tidy(inputs[name]) for name in texts}, is_readable


def from_retyped(inputs: Mapping[str, tf.Tensor], schema: Schema) -> Columns:
    """Returns served columns from ones in which numbers may be strings, and categories booleans."""
    served = {k: tf.where(x, "true", "false") if x.dtype.is_bool else x for k, x in inputs.items()}
    if spelled := [c for c in schema.columns if served[c.tensor_name].dtype != c.dtype]:
        served |= unstacked(_numbers(stacked(inputs, spelled), schema.spelling), spelled)
    return served


def tidy(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.tidy`, but leaves accents as they are."""
    valid = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")
    return tf.strings.strip(tf.strings.regex_replace(valid, cells.SPACES, " "))


@_once_for_each_text
def keys(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.key_of`, but leaves a missing value's spelling."""
    lower = tf.strings.lower(tidy(texts), encoding="utf-8")
    return tf.strings.regex_replace(lower, cells.WHOLE_NUMBER, r"\1")


def is_missing(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.is_missing`."""
    return index_in(tf.strings.lower(texts), cells.MISSING) >= 0


@_once_for_each_text
def days(texts: tf.Tensor) -> tf.Tensor:
    """Returns ISO dates as days since 1970, and NaN for anything else, like `cells.day_of`."""
    # Only digits may reach `to_number`, which fails the whole batch on anything else.
    dates = tf.where(tf.strings.regex_full_match(texts, cells.ISO_DATE), texts, _NO_DATE)
    parts = (tf.strings.regex_replace(dates, f"^{cells.ISO_DATE}$", f"0\\{n}") for n in range(1, 6))
    year, month, day, hour, minute = (tf.strings.to_number(part, tf.int32) for part in parts)
    first = _first_of_month(year, month)
    is_valid = (year >= 1) & (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60)
    is_valid &= (day >= 1) & (day <= _first_of_month(year, month + 1) - first)
    count = tf.cast(first + day - 1, tf.float32) + tf.cast(60 * hour + minute, tf.float32) / 1440
    return tf.where(is_valid, count, np.nan)


def _first_of_month(year: tf.Tensor, month: tf.Tensor) -> tf.Tensor:
    # In years that begin in March, the leap day comes last.
    months = 12 * year + month - 3
    year, month = months // 12, months % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468


def _plain_categories(block: tf.Tensor, columns: Sequence[Column], notation: Any) -> tf.Tensor:
    """A known category stays. Another cell becomes what training would have made of it."""
    places = [[f"{place} "] for place in range(len(columns))]
    known = [
        place + cells.key_of(category)
        for [place], column in zip(places, columns, strict=True)
        for category in column.categories or ()
    ]
    texts, text_keys = _once_for_each_text(tidy)(block), keys(block)
    is_other = index_in(places + text_keys, known) < 0
    plain = _plain_dates(_plain_numbers(tf.where(is_other, texts, ""), notation), notation)
    is_plain_known = index_in(places + keys(plain), known) >= 0
    was_plain = np.array([[column.name not in notation.as_written] for column in columns])
    plain = tf.where(is_other & (is_plain_known | was_plain), plain, texts)
    words = [spelling.truth_words(column.categories) or ("", "") for column in columns]
    if any(map(all, words)):
        synonyms = index_in(text_keys, [word for pair in spelling.TRUTH_WORDS for word in pair])
        word = tf.gather(words, synonyms % 2, batch_dims=1)
        plain = tf.where((synonyms >= 0) & (word != ""), word, plain)
    return plain


@_once_for_each_text
def _plain_numbers(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    rewrites = notation.known((*spelling.SIGN_REWRITES, *spelling.CLOCK_REWRITES))
    plain, signed = texts, _replaced(texts, [("−", "-"), *rewrites])
    for decimal, pattern in reversed(notation.number_patterns()):
        number = _replaced(signed, spelling.NUMBER_REWRITES[decimal]) if decimal else texts
        plain = tf.where(tf.strings.regex_full_match(signed, pattern), number, plain)
    return plain


@_once_for_each_text
def _numbers(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    texts = tidy(texts)
    words = [(f"(?i)^{word}$", str(int(n))) for word, n in spelling.TRUTH_NUMBERS.items()]
    plain = _plain_numbers(_replaced(texts, [(spelling.BOUND, ""), *words]), notation)
    # `to_number` fails the whole batch on anything but a number, and on a very long one.
    is_number = tf.strings.regex_full_match(plain, f"(?i){cells.NUMBER}")
    is_number &= tf.strings.length(plain) < 32
    numbers = tf.strings.to_number(tf.where(is_number, plain, "0"), tf.float64)
    others = tf.where(is_missing(texts), np.float32("nan"), spelling.UNREADABLE)
    return tf.where(is_number, tf.cast(numbers, tf.float32), others)


@_once_for_each_text
def _plain_dates(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    """Rewrites the dates that have one reading, like `spelling.date_readings`."""
    lower = _replaced(tf.strings.lower(texts), notation.known(spelling.DATE_REWRITES))
    groups = r"\1", r"0\2", r"0\3", r"\4"
    day, hour, minute, half = (tf.strings.regex_replace(lower, spelling.TIMED, g) for g in groups)
    day = _replaced(day, spelling.MONTH_REWRITES)
    hour, minute = (tf.strings.to_number(part, tf.int32) for part in (hour, minute))
    hour = tf.where(half == "", hour, hour % 12 + 12 * tf.cast(half == "pm", tf.int32))
    padded = [tf.strings.as_string(part, width=2, fill="0") for part in (hour, minute)]
    clock = tf.where(hour + minute > 0, " " + padded[0] + ":" + padded[1], "")
    orders = [notation.date_order] if notation.date_order else spelling.DATE_ORDERS
    dates = tf.stack([_replaced(day, _to_iso(order)) for order in orders])
    is_date = tf.strings.regex_full_match(dates, r"\d{4}-\d\d-\d\d")
    dates += clock
    is_date &= ~tf.math.is_nan(days(dates))
    # With no order known, the day comes first among dots, and otherwise only one order may fit.
    is_clear = ~is_date[-1] | (dates[0] == dates[-1]) | tf.strings.regex_full_match(day, r"[\d.]+")
    by_last_order = tf.where(is_date[-1], dates[-1], texts)
    return tf.where(is_date[0], tf.where(is_clear, dates[0], texts), by_last_order)


def _to_iso(order: str) -> list[tuple[str, str]]:
    """Returns the replacements that rewrite a day in any of an order's formats."""
    rewrites = []
    for date_format in (*spelling.DATE_FORMATS["any"], *spelling.DATE_FORMATS[order]):
        fields = "".join(re.findall("%(.)", date_format)).lower().replace("b", "m")
        groups = "-".join(f"\\{fields.index(field) + 1}" for field in "ymd")
        # The mark keeps a rewritten day from matching a later format.
        rewrites.append((f"^{spelling.pattern_of(date_format)}$", f"\n{groups}"))
    rewrites += [(rf"^\n(\d+)-{name}", f"\n\\1-{n}") for n, name in enumerate(spelling.MONTHS, 1)]
    decade = spelling.FIRST_SHORT_YEAR // 10 % 10
    return [
        *rewrites,
        (rf"^\n([{decade}-9]\d-)", "\n19\\1"),
        (r"^\n(\d\d-)", "\n20\\1"),
        (r"^\n(\d+)-(\d-)", "\n\\1-0\\2"),
        (r"^\n(\d+-\d+)-(\d)$", "\n\\1-0\\2"),
        (r"^\n", ""),
    ]


def _replaced(texts: tf.Tensor, rewrites: spelling.Rewrites) -> tf.Tensor:
    for pattern, replacement in rewrites:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    return texts

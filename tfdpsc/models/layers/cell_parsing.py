"""The parsing of a table's text cells in the graph, as `tfdpsc.data` reads them from a file.

The patterns are the very ones that the readers use. Every operation is one that stock TensorFlow
Serving has, no value makes one fail, and no row affects another.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tfdpsc.data import cells, spelling
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.spelling import Spelling

_NO_DATE = "0000-00-00"
HASHES = 1 << 62  # So many buckets that a hash stands for its text.
Columns = dict[str, tf.Tensor]


def plain_inputs(inputs: Mapping[str, tf.Tensor], schema: Schema) -> tuple[Columns, tf.Tensor]:
    """Returns served columns as the model was trained on them, and which rows could be read.

    A row cannot be read if a number or a date in it is present and is not one. Columns of one type
    are handled together, so the graph does not grow with their number.
    """
    notation = schema.spelling
    assert notation is not None
    plain, is_readable = dict(inputs), tf.constant(True)
    for kind in ("number", "date", "category", "text"):
        if not (columns := [column for column in schema.columns if column.type == kind]):
            continue
        values = _stacked(inputs, columns)
        if kind == "number":
            is_readable &= tf.reduce_all(values != spelling.UNREADABLE, axis=1)
            continue
        texts = tidy(values)
        if kind == "text":
            values = texts
        elif kind == "date":
            values = _each_distinct(lambda distinct: _plain_dates(distinct, notation), texts)
            is_known = _each_distinct(lambda d: is_missing(d) | ~tf.math.is_nan(days(d)), values)
            is_readable &= tf.reduce_all(is_known, axis=1)
        else:
            values = _plain_categories(texts, columns, notation)
        plain |= _unstacked(values, columns)
    return plain, is_readable


def from_texts(inputs: Mapping[str, tf.Tensor], schema: Schema) -> Columns:
    """Returns served columns from columns that are all strings."""
    notation, columns = schema.spelling, [c for c in schema.columns if c.type == "number"]
    assert notation is not None
    if not columns:
        return dict(inputs)
    values = _each_distinct(
        lambda texts: _numbers(tidy(texts), notation), _stacked(inputs, columns)
    )
    return {**inputs, **_unstacked(values, columns)}


def from_booleans(inputs: Mapping[str, tf.Tensor]) -> Columns:
    """Returns served columns from ones in which a boolean column is a tensor of booleans."""
    return {
        name: tf.where(values, "true", "false") if values.dtype == tf.bool else values
        for name, values in inputs.items()
    }


def tidy(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.tidy`, but leaves accents as they are."""
    valid = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")
    return tf.strings.strip(tf.strings.regex_replace(valid, cells.SPACES, " "))


def keys(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.key_of` for tidy texts, but leaves a missing value's spelling."""
    lower = tf.strings.lower(texts, encoding="utf-8")
    return tf.strings.regex_replace(lower, cells.WHOLE_NUMBER, r"\1")


def is_missing(texts: tf.Tensor) -> tf.Tensor:
    """Like `cells.is_missing`."""
    return _is_in(tf.strings.lower(texts), cells.MISSING)


def days(texts: tf.Tensor) -> tf.Tensor:
    """Returns ISO dates as days since 1970, and NaN for anything else, like `cells.day_of`."""
    # Only digits may reach `to_number`, which fails the whole batch on anything else.
    dates = tf.where(tf.strings.regex_full_match(texts, cells.ISO_DATE), texts, _NO_DATE)
    year, month, day, hour, minute = (
        tf.strings.to_number(
            tf.strings.regex_replace(dates, f"^{cells.ISO_DATE}$", f"0\\{group}"), tf.int32
        )
        for group in range(1, 6)
    )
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


def _plain_categories(texts: tf.Tensor, columns: Sequence[Column], notation: Spelling) -> tf.Tensor:
    """A known category stays. Another cell becomes what training would have made of it."""
    places = [f"{place} " for place in range(len(columns))]
    known = [
        place + cells.key_of(category)
        for place, column in zip(places, columns, strict=True)
        for category in column.categories or ()
    ]

    def is_known(values: tf.Tensor) -> tf.Tensor:
        return _is_in(places + keys(values), known)

    plain = _each_distinct(
        lambda cells: _plain_dates(_plain_numbers(cells, notation), notation), texts
    )
    was_plain = np.array([column.name not in notation.as_written for column in columns])
    plain = tf.where(~is_known(texts) & (is_known(plain) | was_plain), plain, texts)
    words = [spelling.truth_words(column.categories) or ("", "") for column in columns]
    if any(map(all, words)):
        text_keys = keys(texts)
        pairs = zip(zip(*spelling.TRUTH_WORDS, strict=True), zip(*words, strict=True), strict=True)
        for synonyms, word in pairs:
            plain = tf.where(_is_in(text_keys, synonyms) & (np.array(word) != ""), word, plain)
    return plain


def _plain_numbers(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    rewrites = notation.known((*spelling.SIGN_REWRITES, *spelling.CLOCK_REWRITES))
    plain, signed = texts, _replaced(texts, [("−", "-"), *rewrites])
    for decimal, pattern in reversed(notation.number_patterns()):
        number = _replaced(signed, spelling.NUMBER_REWRITES[decimal]) if decimal else texts
        plain = tf.where(tf.strings.regex_full_match(signed, pattern), number, plain)
    return plain


def _numbers(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    words = [(f"(?i)^{word}$", str(int(n))) for word, n in spelling.TRUTH_NUMBERS.items()]
    plain = _plain_numbers(_replaced(texts, [(spelling.BOUND, ""), *words]), notation)
    # `to_number` fails the whole batch on anything but a number, and on a very long one.
    is_number = tf.strings.regex_full_match(plain, f"(?i){cells.NUMBER}")
    is_number &= tf.strings.length(plain) < 32
    numbers = tf.strings.to_number(tf.where(is_number, plain, "0"), tf.float64)
    others = tf.where(is_missing(texts), np.float32("nan"), spelling.UNREADABLE)
    return tf.where(is_number, tf.cast(numbers, tf.float32), others)


def _plain_dates(texts: tf.Tensor, notation: Spelling) -> tf.Tensor:
    """Rewrites the dates that have one reading, like `spelling.date_readings`."""
    lower = _replaced(tf.strings.lower(texts), notation.known(spelling.DATE_REWRITES))
    day, hour, minute, half = (
        tf.strings.regex_replace(lower, spelling.TIMED, group)
        for group in (r"\1", r"0\2", r"0\3", r"\4")
    )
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
    return tf.where(
        is_date[0], tf.where(is_clear, dates[0], texts), tf.where(is_date[-1], dates[-1], texts)
    )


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


def _each_distinct(rule: Callable[[tf.Tensor], tf.Tensor], texts: tf.Tensor) -> tf.Tensor:
    """Applies a rule, which takes each text alone, once for each distinct one."""
    distinct, places = tf.unique(tf.reshape(texts, [-1]))
    return tf.reshape(tf.gather(rule(distinct), places), tf.shape(texts))


def _is_in(texts: tf.Tensor, known: Sequence[str]) -> tf.Tensor:
    """Looks texts up by their sorted hashes, which needs no table."""
    if not known:
        return tf.zeros_like(texts, tf.bool)
    with tf.init_scope():
        hashes = tf.strings.to_hash_bucket_fast(list(known), HASHES).numpy()
    order, flat = np.argsort(hashes), tf.reshape(texts, [-1])
    places = tf.searchsorted(hashes[order], tf.strings.to_hash_bucket_fast(flat, HASHES))
    nearest = tf.gather([known[i] for i in order], tf.minimum(places, len(known) - 1))
    return tf.reshape(nearest == flat, tf.shape(texts))


def _stacked(inputs: Mapping[str, tf.Tensor], columns: Sequence[Column]) -> tf.Tensor:
    return tf.stack([inputs[column.tensor_name] for column in columns], axis=1)


def _unstacked(values: tf.Tensor, columns: Sequence[Column]) -> Columns:
    parts = tf.unstack(tf.reshape(values, [-1, len(columns)]), axis=1)
    return {column.tensor_name: part for column, part in zip(columns, parts, strict=True)}

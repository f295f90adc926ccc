"""Turns a table's raw columns into features, with operations that TensorFlow Serving runs."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data import cells
from tfdpsc.data.columns import Column
from tfdpsc.data.schema import Schema

_NO_DATE = "0000-00-00"


def table_inputs(schema: Schema) -> dict[str, keras.KerasTensor]:
    """Returns one input of shape [rows] per column, by tensor name."""
    return {
        c.tensor_name: keras.Input(shape=(), dtype=c.dtype, name=c.tensor_name)
        for c in schema.columns
    }


@keras.saving.register_keras_serializable(package="tfdpsc")
class TableEncoder(keras.layers.Layer):
    """Encodes raw columns, each of shape [rows], as finite float32 features [rows, width].

    A category is one-hot over its known values, a slot for missing and hashed slots for the rest.
    A number or an ISO date gives one ramp per pair of knots, and a flag for missing. The layer has
    no weights and no lookup tables, no value makes it fail, and no row affects another.

    Args:
        schema: A table's schema, or its JSON form.
    """

    def __init__(self, schema: Schema | Mapping[str, Any], **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.schema = schema if isinstance(schema, Schema) else Schema.from_json(schema)
        self.width = sum(_width(column) for column in self.schema.columns)
        self.supports_jit = False  # XLA has no strings.
        # Keras cannot convert arrays of strings, so `call` does it.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.built = True

    def call(self, inputs: Mapping[str, Any]) -> tf.Tensor:
        """Returns the features."""
        features = []
        for column in self.schema.columns:
            values = tf.convert_to_tensor(inputs[column.tensor_name])
            values = tf.reshape(values, [-1])
            if column.type == "number":
                features.append(_ramps(tf.cast(values, tf.float32), column))
            elif column.type == "date":
                features.append(_ramps(_days(_tidy(values)), column))
            else:
                features.append(_one_hot(_tidy(values), column))
        return tf.ensure_shape(tf.concat(features, axis=1), [None, self.width])

    def compute_output_spec(self, inputs: Mapping[str, Any]) -> keras.KerasTensor:
        """Returns the symbolic output."""
        return keras.KerasTensor((None, self.width), dtype="float32")

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that rebuild the layer."""
        return {**super().get_config(), "schema": self.schema.to_json()}


def _width(column: Column) -> int:
    if column.type == "category":
        return 1 + len(column.categories or ()) + column.buckets
    return len(column.knots or ())


def _ramps(values: tf.Tensor, column: Column) -> tf.Tensor:
    knots = np.array(column.knots, dtype=np.float32)
    is_missing = tf.math.is_nan(values)[:, None]
    inside = tf.clip_by_value(tf.where(is_missing, 0.0, values[:, None]), knots[0], knots[-1])
    ramps = tf.clip_by_value(tf.math.divide_no_nan(inside - knots[:-1], np.diff(knots)), 0.0, 1.0)
    # Centred on the middle knot, a typical row has small features and loses less to clipping.
    ramps -= (np.arange(len(knots) - 1) < (len(knots) - 1) // 2).astype(np.float32)
    return tf.concat([tf.where(is_missing, 0.0, ramps), tf.cast(is_missing, tf.float32)], axis=1)


def _tidy(texts: tf.Tensor) -> tf.Tensor:
    valid = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8", errors="replace")
    return tf.strings.strip(tf.strings.regex_replace(valid, cells.SPACES, " "))


def _keys(texts: tf.Tensor) -> tf.Tensor:
    lower = tf.strings.lower(texts, encoding="utf-8")
    return tf.strings.regex_replace(lower, cells.WHOLE_NUMBER, r"\1")


def _one_hot(texts: tf.Tensor, column: Column) -> tf.Tensor:
    keys = _keys(texts)
    is_missing = tf.reduce_any(keys[:, None] == tf.constant(cells.MISSING), axis=1, keepdims=True)
    known = [cells.key_of(category) for category in column.categories or ()]
    matches = keys[:, None] == tf.constant(known, tf.string)
    # The graph cannot normalise Unicode, so it knows both spellings of an accent.
    decomposed = [unicodedata.normalize("NFD", key) for key in known]
    if decomposed != known:
        matches |= keys[:, None] == tf.constant(decomposed, tf.string)
    is_other = ~(is_missing | tf.reduce_any(matches, axis=1, keepdims=True))
    slots = tf.strings.to_hash_bucket_fast(keys, column.buckets)
    others = is_other & (slots[:, None] == tf.range(column.buckets, dtype=tf.int64))
    return tf.cast(tf.concat([matches, is_missing, others], axis=1), tf.float32)


def _days(texts: tf.Tensor) -> tf.Tensor:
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
    days = tf.cast(first + day - 1, tf.float32) + tf.cast(60 * hour + minute, tf.float32) / 1440
    return tf.where(is_valid, days, np.nan)


def _first_of_month(year: tf.Tensor, month: tf.Tensor) -> tf.Tensor:
    # In years that begin in March, the leap day comes last.
    months = 12 * year + month - 3
    year, month = months // 12, months % 12
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719468

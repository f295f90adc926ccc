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
from tfdpsc.models.layers import cell_parsing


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
                features.append(_ramps(cell_parsing.days(cell_parsing.tidy(values)), column))
            else:
                features.append(_one_hot(cell_parsing.tidy(values), column))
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


def _one_hot(texts: tf.Tensor, column: Column) -> tf.Tensor:
    keys = cell_parsing.keys(texts)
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

"""A model's raw input as tensors: its signature, and the repair of rows that are not valid."""

import hashlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfdpsc.data.schema import Schema
from tfdpsc.models.frozen_prefix import PACKED
from tfdpsc.models.keras_internals import layers_in


def input_spec(schema: Schema) -> Any:
    """Returns float32 `inputs` for one array, or a named tensor for each array or column."""
    return _for_each_input(schema, lambda shape, **rest: tf.TensorSpec([None, *shape], **rest))


def symbolic_inputs(schema: Schema) -> Any:
    """Returns a `keras.Input` for each tensor of `input_spec`."""
    return _for_each_input(schema, keras.Input)


def _for_each_input(schema: Schema, make: Callable[..., Any]) -> Any:
    columns = [(c.tensor_name, (), c.dtype) for c in schema.columns]
    arrays = [(a.tensor_name, a.shape, a.served_dtype) for a in schema.arrays]
    named = {name: make(shape, dtype=dtype, name=name) for name, shape, dtype in columns or arrays}
    return named or make(tuple(schema.input_shape), dtype="float32", name="inputs")


def made_finite(inputs: Any, schema: Schema) -> tuple[Any, tf.Tensor]:
    """Returns the inputs with zeros for non-finite values, and which rows had none.

    In a table NaN means a missing value, which the encoder handles.
    """
    if not isinstance(inputs, dict):
        return _finite(inputs)
    inputs, is_valid = dict(inputs), tf.ones(tf.shape(next(iter(inputs.values())))[:1], tf.bool)
    for array in schema.arrays:
        if array.served_dtype == "float32":
            inputs[array.tensor_name], is_finite = _finite(inputs[array.tensor_name])
            is_valid &= is_finite
    return inputs, is_valid


def _finite(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    is_finite = tf.math.is_finite(x)
    return tf.where(is_finite, x, 0.0), tf.reduce_all(is_finite, list(range(1, x.shape.rank)))


def valid_ids(features: tf.Tensor, head: keras.Model) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeroes ids that the head's Embeddings lack, as one would fail the whole batch.

    Returns the features, and which rows were in range.
    """
    if head.inputs[0].name == PACKED:  # Packing has marked them already.
        return _finite(features)
    first = next((x for x in layers_in(head)[1:] if x.weights and len(layers_in(x)) == 1), None)
    if not isinstance(first, keras.layers.Embedding):
        return features, tf.constant(True)
    is_known = (features >= 0) & (features < first.input_dim)
    is_valid = tf.reduce_all(is_known, axis=list(range(1, features.shape.rank)))
    return tf.where(is_known, features, 0.0), is_valid


def frozen_fingerprint(frozen_features: keras.Model) -> str:
    """Hashes the weights, which alone tell apart the frozen features of one model's members."""
    digest = hashlib.sha256()
    for weight in frozen_features.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()

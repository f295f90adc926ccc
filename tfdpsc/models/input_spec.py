"""A model's raw input as tensors: its signature, and the checks that reject a row."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.arrays import is_rescaled
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema
from tfdpsc.models.frozen_prefix import PACKED
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.layers import cell_parsing, table_encoder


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


def graph_on_inputs(function: Callable[..., Any], schema: Schema, *specs: Any) -> Any:
    """Returns a function of raw inputs, and of tensors of `specs`, that is traced only once.

    A table's columns enter its graph in a block for each dtype, since every argument of a graph
    costs time in each trace, call, export and load.
    """
    if not schema.columns:
        return tf.function(function, input_signature=[input_spec(schema), *specs], autograph=False)
    dtypes = sorted({column.dtype for column in schema.columns})
    groups = {dtype: [c for c in schema.columns if c.dtype == dtype] for dtype in dtypes}
    spec = {dtype: tf.TensorSpec([len(groups[dtype]), None], dtype) for dtype in dtypes}

    @tf.function(input_signature=[spec, *specs], autograph=False)
    def on_blocks(blocks: dict[str, tf.Tensor], *rest: tf.Tensor) -> Any:
        parts = [cell_parsing.unstacked(blocks[dtype], groups[dtype]) for dtype in dtypes]
        return function({name: x for part in parts for name, x in part.items()}, *rest)

    def on_columns(inputs: Any, *rest: Any) -> Any:
        # TensorFlow would convert a list of arrays value by value.
        stack = np.stack if isinstance(next(iter(inputs.values())), np.ndarray) else tf.stack
        blocks = {key: stack([inputs[c.tensor_name] for c in groups[key]]) for key in dtypes}
        return on_blocks(blocks, *rest)

    return on_columns


def checked(inputs: Any, schema: Schema) -> tuple[Any, dict[str, tf.Tensor]]:
    """Returns raw inputs as the model takes them, and by its words the rows that have each fault.

    This is the one list of what rejects a row whatever the model says. Where a reader refuses a
    whole file, these judge each row alone, since a server puts many clients' rows in one batch.
    """
    inputs, is_finite = made_finite(inputs, schema)
    faults = {"holds a value that is not finite": ~is_finite}
    if schema.spelling is not None:
        inputs, is_readable = cell_parsing.plain_inputs(inputs, schema)
        faults["cannot be read"] = ~is_readable
    if schema.rejects_empty_rows:
        faults["is empty"] = tf.reduce_all(_empty_cells(inputs, schema.columns), axis=0)
    if required := [column for column in schema.columns if column.rejects(MISSING)]:
        faults["may not be empty"] = tf.reduce_any(_empty_cells(inputs, required), axis=0)
    if closed := [column for column in schema.columns if column.rejects(OTHER)]:
        faults["is not among the schema's values"] = table_encoder.has_unlisted(inputs, closed)
    if schema.dtype == "uint8":
        faults["is not on the scale from 0 to 255"] = is_rescaled(_matrix(inputs), keras.ops)
    for array in schema.arrays:  # What `arrays.packed` has no room for.
        x = _matrix(inputs[array.tensor_name])
        if array.dtype == "uint8":
            is_no_byte = tf.reduce_any(x != tf.clip_by_value(tf.floor(x), 0.0, 255.0), axis=1)
            faults[f"has no whole values from 0 to 255 in {array.name}"] = is_no_byte
        elif array.dtype == "string":
            is_long = tf.reduce_any(tf.strings.length(x) > array.most_bytes, axis=1)
            faults[f"has too long a string in {array.name}"] = is_long
    return inputs, faults


def _empty_cells(inputs: Any, columns: Sequence[Column]) -> tf.Tensor:
    """Returns [columns, rows], with the numbers first."""
    marks = []
    for dtype, is_empty in (("float32", tf.math.is_nan), ("string", cell_parsing.is_missing)):
        if alike := [column for column in columns if column.dtype == dtype]:
            marks.append(is_empty(cell_parsing.stacked(inputs, alike)))
    return tf.concat(marks, axis=0)


def _matrix(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def made_finite(inputs: Any, schema: Schema) -> tuple[Any, tf.Tensor]:
    """Returns the inputs with zeros for non-finite values, and which rows had none.

    In a table NaN means a missing value, which the encoder handles.
    """
    if not isinstance(inputs, dict):
        return _kept(inputs, tf.math.is_finite(inputs))
    inputs, is_valid = dict(inputs), tf.ones(tf.shape(next(iter(inputs.values())))[:1], tf.bool)
    for name in (array.tensor_name for array in schema.arrays if array.served_dtype == "float32"):
        inputs[name], is_finite = _kept(inputs[name], tf.math.is_finite(inputs[name]))
        is_valid &= is_finite
    return inputs, is_valid


def _kept(x: tf.Tensor, is_sound: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns zeros in place of the values that are not sound, and which rows had none."""
    return tf.where(is_sound, x, 0.0), tf.reduce_all(is_sound, list(range(1, x.shape.rank)))


def valid_ids(features: tf.Tensor, head: keras.Model) -> tuple[tf.Tensor, tf.Tensor]:
    """Zeroes ids that the head's Embeddings lack, as one would fail the whole batch.

    Returns the features, and which rows were in range.
    """
    if head.inputs[0].name == PACKED:  # Packing has marked them already.
        return _kept(features, tf.math.is_finite(features))
    first = next((x for x in layers_in(head)[1:] if x.weights and len(layers_in(x)) == 1), None)
    if not isinstance(first, keras.layers.Embedding):
        return features, tf.constant(True)
    return _kept(features, (features >= 0) & (features < first.input_dim))


def frozen_fingerprint(frozen_features: keras.Model) -> str:
    """Hashes the weights, which alone tell apart the frozen features of one model's members."""
    digest = hashlib.sha256()
    for weight in frozen_features.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()

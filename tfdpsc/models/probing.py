"""Runs a model on made-up rows and watches what happens inside."""

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.models.keras_internals import layers_in, own_variables, patched

_UNKNOWN_SIDE = 32


def probe_rows(inputs: Any, rows: int, seed: int = 0, scale: float = 1.0) -> Any:
    """Makes tensors for symbolic inputs. Unscaled, numbers lie in [0, 2): valid token ids."""
    generator = np.random.default_rng(seed)

    def draw(like: Any) -> tf.Tensor:
        shape = [rows, *(size or _UNKNOWN_SIDE for size in like.shape[1:])]
        if like.dtype == "string":
            return tf.constant(generator.choice(["0", "1", "a", "b"], shape))
        return tf.cast(scale * generator.uniform(0, 1.99, shape), like.dtype)

    return keras.tree.map_structure(draw, inputs)


def run(model: keras.Layer, inputs: Any, training: bool = False) -> Any:
    """Calls a model and leaves its state as it was."""
    runtime.use_full_precision()
    with keras.StatelessScope():
        return model(inputs, training=training)


def any_ids_allowed(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Inside, every Embedding layer wraps its ids around into its own range."""

    def wrap(layer: Any, call: Any, /, inputs: Any) -> Any:
        return call(tf.cast(inputs, tf.int64) % layer.input_dim)

    tables = [layer for layer in layers_in(model) if type(layer) is keras.layers.Embedding]
    return patched(tables, wrap)


def calls_made(model: keras.Layer, inputs: Any) -> list[tuple[Any, Any, Any]]:
    """Lists (layer, first argument, output) in the order in which the calls end."""
    calls = []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        calls.append((layer, args[0] if args else None, output))
        return output

    with patched(layers_in(model), record):
        run(model, inputs)
    return calls


def has_kernel(layer: Any) -> bool:
    """Whether the layer itself holds a matrix or a filter, trained or frozen."""
    if not isinstance(layer, keras.Layer):
        return False
    return any(len(variable.shape) > 1 for variable in own_variables(layer))


def agree(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two outputs agree up to rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    limit = tolerance * max(1.0, float(np.nan_to_num(np.abs(expected)).max(initial=0)))
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, limit, True)

"""Probes, which run a model on random rows and watch what happens inside."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.models.keras_internals import direct_variables, layers_in, operations_in, patched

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


def calls_made(
    model: keras.Layer, inputs: Any, training: bool = False
) -> list[tuple[Any, Any, Any]]:
    """Lists (layer or operation, first argument, output) in the order in which the calls end."""
    calls = []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        calls.append((layer, args[0] if args else None, output))
        return output

    with patched(operations_in(model), record):
        run(model, inputs, training)
    return calls


def mixes_rows(function: Callable[[Any], Any], batch: Any, parts: Iterable[slice]) -> bool:
    """Whether any of these parts of a batch gets other results alone than within the batch.

    Args:
        function: From a batch, which may be nested, to a tensor with a result for each row. One
            that gives other results each time tells nothing, and passes.
        batch: The rows.
        parts: Those to try alone.
    """

    def alone(part: slice) -> Any:
        return function(keras.tree.map_structure(lambda x: x[part], batch))

    together = function(batch)
    is_repeatable = agree(function(batch), together)
    return is_repeatable and not all(agree(alone(part), together[part]) for part in parts)


def has_kernel(layer: Any) -> bool:
    """Whether the layer itself holds a matrix or a filter, trained or frozen."""
    if not isinstance(layer, keras.Layer):
        return False
    return any(len(variable.shape) > 1 for variable in direct_variables(layer))


def agree(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two outputs agree up to rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    limit = tolerance * max(1.0, float(np.nan_to_num(np.abs(expected)).max(initial=0)))
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, limit, True)

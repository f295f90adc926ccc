"""Runs a model on made-up rows and watches what happens inside."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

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
    with keras.StatelessScope():
        return model(inputs, training=training)


@contextlib.contextmanager
def intercepted(operations: Iterable[Any], hook: Callable[..., Any]) -> Iterator[None]:
    """Sends the operations' calls through `hook(operation, its own call, *args, **kwargs)`."""
    before = [(operation, vars(operation).get("call")) for operation in operations]
    for operation, _ in before:
        vars(operation)["call"] = functools.partial(hook, operation, operation.call)
    try:
        yield
    finally:
        for operation, call in reversed(before):
            del vars(operation)["call"]
            if call is not None:
                vars(operation)["call"] = call


def any_ids_allowed(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Inside, every Embedding layer wraps its ids around into its own range."""

    def wrap(layer: Any, call: Any, /, inputs: Any) -> Any:
        return call(tf.cast(inputs, tf.int64) % layer.input_dim)

    tables = [layer for layer in model._flatten_layers() if type(layer) is keras.layers.Embedding]
    return intercepted(tables, wrap)


def operations_in(model: keras.Layer) -> list[Any]:
    """Lists every layer and `keras.ops` operation at any depth, once, the model included."""
    found = {}
    for layer in model._flatten_layers():
        found[id(layer)] = layer
        found.update({id(operation): operation for operation in getattr(layer, "_operations", ())})
    return list(found.values())


def calls_made(model: keras.Layer, inputs: Any) -> list[tuple[Any, Any, Any]]:
    """Lists (layer, first argument, output) in the order in which the calls end."""
    calls = []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        calls.append((layer, args[0] if args else None, output))
        return output

    with intercepted(model._flatten_layers(), record):
        run(model, inputs)
    return calls


def has_kernel(layer: Any) -> bool:
    """Whether the layer itself holds a matrix or a filter, trained or frozen."""
    if not isinstance(layer, keras.Layer):
        return False
    return any(
        len(v.shape) > 1 for v in layer._trainable_variables + layer._non_trainable_variables
    )


def agree(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two outputs agree up to rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    limit = tolerance * max(1.0, float(np.nan_to_num(np.abs(expected)).max(initial=0)))
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, limit, True)

"""Mixed precision, for training alone. Weights, norms, sums and noise stay in float32."""

import contextlib
from collections.abc import Iterator

import keras

from tfdpsc.models.keras_internals import layers_in


@contextlib.contextmanager
def computing_in(model: keras.Model, precision: str) -> Iterator[None]:
    """What is traced inside computes hidden layers in this precision, and logits in float32."""
    if precision == "float32":
        yield
        return
    layers = [layer for layer in layers_in(model) if not isinstance(layer, keras.Model)]
    last = max(index for index, layer in enumerate(model.layers) if layer.trainable_weights)
    in_full = {id(inner) for layer in model.layers[last:] for inner in layers_in(layer)}
    first_ids = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    # Token ids arrive as floats, and 16 bits would round them.
    hidden = [x for x in layers if id(x) not in in_full and (x.weights or not first_ids)]
    policies = [layer.dtype_policy for layer in hidden]
    for layer in hidden:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in zip(hidden, policies, strict=True):
            layer.dtype_policy = policy

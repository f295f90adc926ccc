"""Lets a head's embeddings learn faster than its other weights. It acts on noised gradients only.

A row of an embedding is seen by few examples, and a mean over the positions shrinks what it gets
further. At the rate that suits the other layers it hardly moves.
"""

import math

import keras
import numpy as np

from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_in

_POOLED, _OTHERWISE = 1.25, 4.0


def trained_in(head: keras.Model) -> list[keras.layers.Embedding]:
    """Lists the embeddings that train."""
    layers = layers_in(head)
    return [x for x in layers if isinstance(x, keras.layers.Embedding) and x.trainable_weights]


def pooled_in(head: keras.Model) -> dict[keras.layers.Embedding, int]:
    """Gives those whose output is averaged at once, with the number of positions."""
    found, trained = {}, trained_in(head)
    for step in graph.steps_of(graph.functional_of(head)) if trained else ():
        if isinstance(step.operation, keras.layers.GlobalAveragePooling1D):
            source, earlier = graph.origin_of(step.inputs[0])
            while isinstance(source, keras.layers.Dropout):
                source, earlier = graph.origin_of(earlier[0])
            if source in trained:
                found[source] = step.inputs[0].shape[1] or 1
    return found


def usual_factor(head: keras.Model) -> float | None:
    """Returns the default of `embedding_rate_factor`, for a head that has embeddings."""
    if lengths := [1 if layer.mask_zero else n for layer, n in pooled_in(head).items()]:
        return round(_POOLED * math.sqrt(min(lengths)), 2)
    return _OTHERWISE if trained_in(head) else None


def gradient_scales(head: keras.Model, factor: float | None) -> dict[int, np.ndarray]:
    """Returns what multiplies each embedding's noised gradient, by the id of its variable."""
    if factor is None:
        return {}
    scales, pooled = {}, pooled_in(head)
    for layer in trained_in(head):
        scale = np.full((layer.input_dim, 1), factor, np.float32)
        if pooled.get(layer, 1) > 1:
            scale[0] = 0  # Padding fills most positions, so its noise would drown the words.
        scales[id(layer.embeddings)] = scale
    return scales

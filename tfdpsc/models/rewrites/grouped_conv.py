"""Rewrites grouped convolutions, which Keras runs only with XLA and TensorFlow Serving cannot."""

from typing import Any

import keras
import numpy as np

from tfdpsc.models.keras_internals import graph, layers_in

_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


def without_grouped_convolutions(model: keras.Model) -> keras.Model:
    """Gives a model with the same outputs and one plain convolution for each group."""
    if not any(map(_is_grouped, layers_in(model))):
        return model
    parts: dict[int, list[keras.Layer]] = {}

    def split(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_grouped(operation):
            return operation(*args, **kwargs)
        axis = -1 if operation.data_format == "channels_last" else 1
        slices = keras.ops.split(args[0], operation.groups, axis)
        if id(operation) not in parts:
            parts[id(operation)] = _one_for_each_group(operation, slices[0].shape)
        outputs = [part(x) for part, x in zip(parts[id(operation)], slices, strict=True)]
        joined = keras.layers.Concatenate(axis)(outputs)
        return keras.layers.Activation(operation.activation)(joined)

    inputs = graph.inputs_like(graph.inputs_of(model))
    return graph.assemble(inputs, graph.inline(model, inputs, split), model.name)


def _is_grouped(layer: Any) -> bool:
    return type(layer) in _CONVOLUTIONS and layer.groups > 1


def _one_for_each_group(layer: keras.Layer, shape: tuple[Any, ...]) -> list[keras.Layer]:
    settings = {"groups": 1, "filters": layer.filters // layer.groups, "activation": None}
    parts = []
    for index in range(layer.groups):
        name = f"{layer.name}_group_{index}"
        part = type(layer).from_config({**layer.get_config(), **settings, "name": name})
        part.build(shape)
        part.set_weights([np.split(w, layer.groups, -1)[index] for w in layer.get_weights()])
        parts.append(part)
    return parts

"""A frozen pretrained network that supplies features to a new last layer."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.models.builtin import logits_layer
from tfdpsc.models.error_text import cause_of
from tfdpsc.models.keras_internals import graph, layers_in
from tfdpsc.models.layers.standardize import Standardize
from tfdpsc.models.rewrites import input_adapters, logits
from tfdpsc.models.settings import image_shape

SIDE = 128  # images are resized to this for a backbone that takes any size


def load_from_hub(preset: str) -> keras.Model:
    """Loads an image backbone through keras-hub, behind its own scaling of pixels from 0 to 1."""
    try:
        import keras_hub
    except ImportError as error:
        raise InputError(
            f"--model={preset} needs keras-hub. Install it: pip install 'tfdpsc[hub]'."
        ) from error
    try:
        backbone = keras_hub.models.Backbone.from_preset(preset)
        converter = keras_hub.layers.ImageConverter.from_preset(preset)
    except Exception as error:  # the network, the hub's client and the converters
        raise InputError(
            f"Cannot load {preset} as an image backbone. {cause_of(error)} Check the name and "
            "the connection, or save the backbone as a .keras file and pass --backbone."
        ) from error
    scale = (
        np.asarray(1.0 if converter.scale is None else converter.scale) * input_adapters.PIXEL_MAX
    )
    offset = np.asarray(0.0 if converter.offset is None else converter.offset)
    inputs = keras.Input(backbone.inputs[0].shape[1:], name="images")
    x = layers.Rescaling(scale.tolist(), offset.tolist(), name="pretraining_scale")(inputs)
    # Opened up, a network of stock layers is saved and loaded without keras-hub.
    return graph.assemble(inputs, graph.inline(backbone, x), "pretrained")


def with_new_head(backbone: keras.Model, schema: Schema, unfreeze: int) -> keras.Model:
    """Freezes a backbone, less its classifier if it has one, and adds a Dense layer of logits."""
    inputs = keras.Input(tuple(schema.input_shape), name="inputs")
    x = input_adapters.fitted(_resized(inputs, graph.inputs_of(backbone).shape[1:]), backbone)
    x = _without_classifier(graph.inline(backbone, x, _skipping_dropout))
    if len(x.shape) in (3, 4):
        x = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)[len(x.shape) - 3]()(x)
    elif len(x.shape) != 2:
        x = layers.Flatten()(x)
    _freeze(graph.assemble(inputs, x, "features"), unfreeze)
    # On one scale, every backbone suits the same learning rate.
    x = Standardize(name="standardize_features")(x)
    return graph.assemble(inputs, logits_layer(len(schema.classes))(x), "backbone")


def _resized(x: Any, wanted: tuple[int | None, ...]) -> Any:
    given = image_shape(x.shape[1:])
    if given is None or len(wanted) != 3:
        return x
    if len(x.shape) == 3:
        x = layers.Reshape(given)(x)
    if given[2] == 1 and wanted[2] == 3:
        x = layers.Concatenate(name="grey_to_colour")([x, x, x])
    elif given[2] == 3 and wanted[2] == 1:
        x = keras.ops.mean(x, axis=-1, keepdims=True)
    size = wanted[0] or SIDE, wanted[1] or SIDE
    shrinks = math.prod(size) < math.prod(given[:2])
    return x if size == given[:2] else layers.Resizing(*size, antialias=shrinks)(x)


def _skipping_dropout(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, layers.Dropout):
        return args[0]
    return operation(*args, **kwargs)


def _without_classifier(output: Any) -> Any:
    """Drops a final Dense layer that gives logits or probabilities."""
    operation, sources = graph.origin_of(logits.without_activation(output))
    if type(operation) is layers.Dense and operation.activation is keras.activations.linear:
        return sources[0]
    return output


def _freeze(features: keras.Model, unfreeze: int) -> None:
    features.trainable = False
    with_kernel = [x for x in features.layers if any(map(probing.has_kernel, layers_in(x)))]
    if unfreeze > len(with_kernel):
        raise InputError(
            f"--unfreeze={unfreeze}, but the backbone has only {len(with_kernel)} layers with a "
            "kernel. Give at most that number."
        )
    for layer in with_kernel[len(with_kernel) - unfreeze :]:
        layer.trainable = True
        for inner in layers_in(layer):
            if isinstance(inner, layers.BatchNormalization):
                inner.trainable = False

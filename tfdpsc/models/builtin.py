"""The built-in models. Each ends in a Dense layer of logits."""

import math
from typing import Any

import keras
from keras import layers

from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import graph
from tfdpsc.models.input_spec import symbolic_inputs
from tfdpsc.models.layers.scattering import Scattering
from tfdpsc.models.layers.signal_features import SignalFeatures
from tfdpsc.models.layers.standardize import standardized
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.settings import LEAST_SIGNAL_ASPECT, image_shape

_SMALL_SIDE = 16
_SMALLEST_SIDE = 4
_LARGEST_GRID = 4  # of the maps that a CNN flattens


def built_in_model(name: str, schema: Schema) -> keras.Model:
    """Builds one of `settings.BUILT_IN` for the data."""
    is_table, image = schema.kind == "table", image_shape(schema.input_shape)
    if name in _IMAGE_BODIES and (image is None or min(image[:2]) < _SMALLEST_SIDE):
        data = "a table" if is_table else f"of shape {tuple(schema.input_shape)}"
        raise InputError(
            f"--model={name} needs images of at least 4 by 4 pixels with up to 4 channels, last, "
            f"but the data is {data}. Use --model=linear or --model=mlp."
        )
    inputs = symbolic_inputs(schema)
    x = TableEncoder(schema)(inputs) if is_table else inputs
    is_small = image and _SMALLEST_SIDE <= min(image[:2]) <= max(image[:2]) < _SMALL_SIDE
    if name == "signal":
        x = SignalFeatures(name="signal_features")(_as_signals(inputs, schema))
    elif is_small or name == "cnn":
        x = standardized(x, "standardize")
    if name in _IMAGE_BODIES:
        x = _IMAGE_BODIES[name](x if len(x.shape) == 4 else layers.Reshape(image)(x))
    else:
        x = x if len(x.shape) == 2 else layers.Flatten()(x)
    if name == "mlp":
        x = layers.Dense(128, activation="tanh", name="hidden")(x)
    near_zero = name == "signal" or (name == "linear" and is_table)
    return graph.assemble(inputs, logits_layer(len(schema.classes), near_zero)(x), name)


def _as_signals(inputs: Any, schema: Schema) -> Any:
    """Returns [rows, steps, channels]. A vector is one channel."""
    shape = tuple(schema.input_shape)
    steps, channels = (*shape, 1, 1)[:2]
    if schema.kind == "table" or len(shape) > 2 or steps < max(2, channels / LEAST_SIGNAL_ASPECT):
        raise InputError(
            "--model=signal needs records of shape (steps, channels) or (steps,), but the data is "
            f"{'a table' if schema.kind == 'table' else f'of shape {shape}'}. If the channels come "
            "first, put them last: np.moveaxis(x, 1, -1). Otherwise drop --model."
        )
    return inputs if len(shape) == 2 else layers.Reshape((steps, 1))(inputs)


def logits_layer(classes: int, near_zero: bool = False) -> keras.Layer:
    """Makes the last layer of a built-in model or a backbone.

    A small data set cannot pay to unlearn random first weights, so a layer may start `near_zero`.
    """
    first = keras.initializers.RandomNormal(stddev=0.01) if near_zero else "glorot_uniform"
    return layers.Dense(classes, kernel_initializer=first, name="logits")


def _scatter(x: Any) -> Any:
    return Scattering(name="scattering")(x)


def _tanh_cnn(x: Any) -> Any:
    """The two networks of Papernot et al. (2021), with more pooling for larger images."""
    _, height, width, colours = x.shape
    if colours == 1 and 20 <= min(height, width) <= max(height, width) <= 40:
        x = layers.Conv2D(16, 8, strides=2, padding="same", **hidden_options())(x)
        x = layers.MaxPooling2D(2, strides=1)(x)
        x = layers.Conv2D(32, 4, strides=2, **hidden_options())(x)
        x = layers.MaxPooling2D(2, strides=1)(x)
        return layers.Dense(32, **hidden_options())(layers.Flatten()(x))
    x = _shrunk(x, 64)
    for filters in (32, 64, 128, 128):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", **hidden_options())(x)
        x = layers.MaxPooling2D(tuple(min(2, side) for side in x.shape[1:3]))(x)
        if max(x.shape[1:3]) <= _LARGEST_GRID:
            break
    return layers.Dense(128, **hidden_options())(layers.Flatten()(x))


def hidden_options(activation: str = "tanh") -> dict[str, Any]:
    """Small first weights keep tanh off its flat ends, which trains better under noise."""
    small = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    return {"activation": activation, "kernel_initializer": small}


def _shrunk(x: Any, side: int) -> Any:
    pool = tuple(math.ceil(size / side) for size in x.shape[1:3])
    return x if pool == (1, 1) else layers.AveragePooling2D(pool)(x)


def _resnet18(x: Any) -> Any:
    """ResNet-18 with GroupNormalization. Small images skip the stem's subsampling."""
    if min(x.shape[1:3]) > 64:
        x = layers.ReLU()(_normalized_convolution(x, 64, 7, 2))
        x = layers.MaxPooling2D(3, strides=2, padding="same")(x)
    else:
        x = layers.ReLU()(_normalized_convolution(x, 64, 3, 1))
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = 1 if filters == x.shape[-1] else 2
        y = layers.ReLU()(_normalized_convolution(x, filters, 3, stride))
        y = _normalized_convolution(y, filters, 3, 1)
        shortcut = x if stride == 1 else _normalized_convolution(x, filters, 1, stride)
        x = layers.ReLU()(layers.Add()([shortcut, y]))
    return layers.GlobalAveragePooling2D()(x)


def _normalized_convolution(x: Any, filters: int, size: int, stride: int) -> Any:
    convolution = layers.Conv2D(
        filters, size, stride, padding="same", use_bias=False, kernel_initializer="he_normal"
    )
    return layers.GroupNormalization(32)(convolution(x))


_IMAGE_BODIES = {"scatter": _scatter, "cnn": _tanh_cnn, "resnet18": _resnet18}

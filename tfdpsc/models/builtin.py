"""The built-in models, and frozen backbones. Each ends in a new Dense layer of logits."""

import math
import re
from typing import Any

import keras
import numpy as np
from keras import layers

from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import graph, input_adapters, pretrained, probing, rewrites
from tfdpsc.models.hub import Snapshot, import_extra
from tfdpsc.models.input_spec import symbolic_inputs
from tfdpsc.models.keras_internals import layers_in, layers_of_type
from tfdpsc.models.layers.scattering import Scattering
from tfdpsc.models.layers.signal_features import SignalFeatures
from tfdpsc.models.layers.standardize import standardized
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.settings import LEAST_SIGNAL_ASPECT, ModelChoice, image_shape

_SMALL_SIDE = 16
_SMALLEST_SIDE = 4
_LARGEST_GRID = 4  # of the maps that a CNN flattens
SIDE = 128  # images are resized to this for a backbone that takes any size


def built_in_model(name: str, schema: Schema) -> keras.Model:
    """Builds one of `settings.BUILT_IN` for the data."""
    is_table, image = schema.kind == "table", image_shape(schema.input_shape)
    takes_images = name in ("scatter", "cnn", "resnet18")
    if takes_images and (image is None or min(image[:2]) < _SMALLEST_SIDE):
        raise InputError(
            f"--model={name} needs images of at least 4 by 4 pixels with up to 4 channels, last, "
            f"but the data is {_described(schema)}. Use --model=linear or --model=mlp."
        )
    inputs = symbolic_inputs(schema)
    x = TableEncoder(schema)(inputs) if is_table else inputs
    is_small = image and _SMALLEST_SIDE <= min(image[:2]) <= max(image[:2]) < _SMALL_SIDE
    if name == "signal":
        x = SignalFeatures(name="signal_features")(_as_signals(inputs, schema))
    elif is_small or name == "cnn":
        x = standardized(x, "standardize")
    if takes_images:
        body = {"cnn": _tanh_cnn, "resnet18": _resnet18}.get(name) or Scattering(name="scattering")
        x = body(x if len(x.shape) == 4 else layers.Reshape(image)(x))
    elif len(x.shape) != 2:
        x = layers.Flatten()(x)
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
            f"{_described(schema)}. If the channels come first, put them last: "
            "np.moveaxis(x, 1, -1). Otherwise drop --model."
        )
    return inputs if len(shape) == 2 else layers.Reshape((steps, 1))(inputs)


def logits_layer(classes: int, near_zero: bool = False) -> keras.Layer:
    """Makes the last layer of a built-in model or a backbone.

    A small data set cannot pay to unlearn random first weights, so a layer may start `near_zero`.
    """
    first = keras.initializers.RandomNormal(stddev=0.01) if near_zero else "glorot_uniform"
    return layers.Dense(classes, kernel_initializer=first, name="logits")


def _tanh_cnn(x: Any) -> Any:
    """The two networks of Papernot et al. (2021), with more pooling for larger images."""
    _, height, width, colours = x.shape
    if colours == 1 and 20 <= min(height, width) <= max(height, width) <= 40:
        x = layers.Conv2D(16, 8, strides=2, padding="same", **hidden_options())(x)
        x = layers.MaxPooling2D(2, strides=1)(x)
        x = layers.Conv2D(32, 4, strides=2, **hidden_options())(x)
        x = layers.MaxPooling2D(2, strides=1)(x)
        return layers.Dense(32, **hidden_options())(layers.Flatten()(x))
    if max(height, width) > 64:
        x = layers.AveragePooling2D((math.ceil(height / 64), math.ceil(width / 64)))(x)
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


def require_suited(snapshot: Snapshot, schema: Schema) -> None:
    """Refuses a hub model that is not supported, or that does not take this kind of data."""
    if snapshot.family in pretrained.TEXT_FAMILIES:
        if not schema.has_text:
            data = "no column is known to hold text" if schema.columns else "the data holds images"
            raise snapshot.refusal(f"it reads text, and {data}. Name any with --text_columns")
    elif snapshot.family not in (None, *pretrained.IMAGE_FAMILIES):
        raise snapshot.refusal(f"it is a {snapshot.family} model, which is not supported")
    elif schema.columns or (image_shape(schema.input_shape) or (0, 0, 0))[2] not in (1, 3):
        raise snapshot.refusal(f"it reads grey or RGB images, and the data is {_described(schema)}")


def _described(schema: Schema) -> str:
    return "a table" if schema.columns else f"of shape {tuple(schema.input_shape)}"


def transformer_classifier(snapshot: Snapshot, schema: Schema, choice: ModelChoice) -> keras.Model:
    """Builds a frozen text or image transformer under a Dense layer of logits."""
    inputs = symbolic_inputs(schema)
    with snapshot.reading():
        if schema.kind != "table":
            is_8_bit = schema.dtype == "uint8" and choice.rescale != "no"
            pictures = _in_colours(inputs, 3)
            x = pretrained.embedded_images(snapshot, pictures, choice.backbone_size, is_8_bit)
        elif choice.unfreeze or choice.backbone_size:
            flag = "--unfreeze" if choice.unfreeze else "--backbone_size"
            raise InputError(f"{flag} is for image encoders, and this one reads text. Drop it.")
        else:
            x = pretrained.embedded_table(snapshot, schema, inputs)
    return _with_logits(inputs, x, schema, choice.unfreeze)


def hub_backbone(snapshot: Snapshot) -> keras.Model:
    """Loads an image backbone of timm or keras-hub, behind its scaling of pixels from 0 to 1."""
    keras_hub = import_extra("keras_hub", snapshot.name)
    snapshot.fetch("model.safetensors", "*.weights.h5")
    with snapshot.reading():
        backbone = keras_hub.models.Backbone.from_preset(str(snapshot.folder))
        converter = keras_hub.layers.ImageConverter.from_preset(str(snapshot.folder))
        scale = np.asarray(1.0 if converter.scale is None else converter.scale)
        offset = np.asarray(0.0 if converter.offset is None else converter.offset)
    inputs = keras.Input(backbone.inputs[0].shape[1:], name="images")
    scale = scale * input_adapters.PIXEL_MAX
    x = layers.Rescaling(scale.tolist(), offset.tolist(), name="pretraining_scale")(inputs)
    # Opened up, a network of stock layers is saved and loaded without keras-hub.
    return graph.assemble(inputs, graph.inline(backbone, x), "pretrained")


def with_new_head(
    backbone: keras.Model, schema: Schema, unfreeze: int, side: int | None = None
) -> keras.Model:
    """Freezes a backbone, less its classifier if it has one, and adds a Dense layer of logits."""
    inputs = symbolic_inputs(schema)
    x = _resized(inputs, graph.inputs_of(backbone).shape[1:], side)
    dropouts = {layer: lambda x: x for layer in layers_of_type(backbone, layers.Dropout)}
    x = graph.inline(backbone, input_adapters.fitted(x, backbone), graph.substituting(dropouts))
    step = graph.origin_of(rewrites.without_activation(x))
    last = step.operation
    if type(last) is layers.Dense and last.activation is keras.activations.linear:
        x = step.input_tensors[0]
    if len(x.shape) in (3, 4):
        x = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)[len(x.shape) - 3]()(x)
    elif len(x.shape) != 2:
        x = layers.Flatten()(x)
    return _with_logits(inputs, x, schema, unfreeze)


def _with_logits(inputs: Any, features: Any, schema: Schema, unfreeze: int) -> keras.Model:
    backbone = graph.assemble(inputs, features, "features")
    backbone.trainable = False
    with_kernel = [x for x in backbone.layers if any(map(probing.has_kernel, layers_in(x)))]
    if unfreeze > len(with_kernel):
        raise InputError(
            f"--unfreeze={unfreeze}, but the backbone has only {len(with_kernel)} layers with a "
            "kernel. Give at most that number."
        )
    for layer in with_kernel[len(with_kernel) - unfreeze :]:
        layer.trainable = True
        rewrites.freeze_batch_norm(layer)
    # On one scale, every backbone suits the same learning rate.
    x = standardized(features, "standardize_features")
    return graph.assemble(inputs, logits_layer(len(schema.classes), near_zero=True)(x), "backbone")


def revision_of(model: keras.Model) -> str | None:
    """Returns an encoder's revision. It ends the model's name, and so is in every saved copy."""
    match = re.fullmatch("backbone_([0-9a-f]{40})", model.name)
    return match[1] if match else None


def _resized(x: Any, wanted: tuple[int | None, ...], side: int | None) -> Any:
    image = image_shape(x.shape[1:])
    is_image = image is not None and len(wanted) == 3
    if side and not (is_image and {*wanted[:2]} <= {None, side}):
        raise InputError(
            f"--backbone_size={side} is for images and a backbone that takes any size, but this "
            f"one takes {tuple(wanted)} and the data has {tuple(x.shape[1:])}. Drop the flag."
        )
    if image is None or not is_image:
        return x
    x = _in_colours(x, wanted[2])
    size = wanted[0] or side or SIDE, wanted[1] or side or SIDE
    shrinks = math.prod(size) < math.prod(image[:2])
    return x if size == image[:2] else layers.Resizing(*size, antialias=shrinks)(x)


def _in_colours(x: Any, colours: int | None) -> Any:
    if len(x.shape) == 3:
        x = layers.Reshape((*x.shape[1:], 1))(x)
    if x.shape[3] == 1 and colours == 3:
        return layers.Concatenate(name="grey_to_colour")([x, x, x])
    if x.shape[3] == 3 and colours == 1:
        return keras.ops.mean(x, axis=-1, keepdims=True)
    return x

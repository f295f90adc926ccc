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
from tfdpsc.models.hub import Snapshot, missing_extra
from tfdpsc.models.input_spec import symbolic_inputs
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.layers.scattering import Scattering
from tfdpsc.models.layers.signal_features import SignalFeatures
from tfdpsc.models.layers.standardize import standardized
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.pretrained import FAMILIES
from tfdpsc.models.settings import LEAST_SIGNAL_ASPECT, ModelChoice, image_shape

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


SIDE = 128  # images are resized to this for a backbone that takes any size
_NAME = "backbone"


def is_transformer(snapshot: Snapshot, schema: Schema) -> bool:
    """Whether a hub model is one for `transformer_classifier`, and not for `load_with_keras_hub`.

    Raises:
        InputError: It is for neither, or it does not take this kind of data.
    """
    kind = snapshot.config.get("model_type")  # timm's and keras-hub's own models have none
    if kind is not None and kind not in FAMILIES:
        raise snapshot.refusal(f"it is a {kind} model, which is not supported")
    if kind is not None and FAMILIES[kind].takes == "text":
        if schema.kind != "table":
            raise snapshot.refusal("it reads text, and the data holds images or arrays")
        if not schema.has_text:
            raise InputError(
                f"{snapshot.name} reads text, but no column is known to hold text. Name those "
                "that do with --text_columns, or drop --model."
            )
    elif schema.kind == "table":
        raise snapshot.refusal("it reads images, and the data is a table or text")
    elif (shape := image_shape(schema.input_shape)) is None or shape[2] not in (1, 3):
        raise InputError(
            f"--model={snapshot.name} needs grey or RGB images, but a record has shape "
            f"{tuple(schema.input_shape)}. Use --model=linear or mlp."
        )
    return kind is not None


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


def load_with_keras_hub(snapshot: Snapshot) -> keras.Model:
    """Loads an image backbone of timm or keras-hub, behind its scaling of pixels from 0 to 1."""
    try:
        import keras_hub
    except ImportError as error:
        raise missing_extra(snapshot.name) from error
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
    x = graph.inline(backbone, input_adapters.fitted(x, backbone), _skipping_dropout)
    x = _without_classifier(x)
    if len(x.shape) in (3, 4):
        x = (layers.GlobalAveragePooling1D, layers.GlobalAveragePooling2D)[len(x.shape) - 3]()(x)
    elif len(x.shape) != 2:
        x = layers.Flatten()(x)
    return _with_logits(inputs, x, schema, unfreeze)


def _with_logits(inputs: Any, features: Any, schema: Schema, unfreeze: int) -> keras.Model:
    _freeze(graph.assemble(inputs, features, "features"), unfreeze)
    # On one scale, every backbone suits the same learning rate.
    x = standardized(features, "standardize_features")
    return graph.assemble(inputs, logits_layer(len(schema.classes), near_zero=True)(x), _NAME)


def mark_revision(model: keras.Model, snapshot: Snapshot) -> None:
    """Names a model after its encoder's revision, so that every saved copy tells which it is."""
    model.name = f"{_NAME}_{snapshot.revision}"


def revision_of(model: keras.Model) -> str | None:
    """Returns the revision that `mark_revision` noted, if any."""
    match = re.fullmatch(f"{_NAME}_([0-9a-f]{{40}})", model.name)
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


def _skipping_dropout(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(operation, layers.Dropout):
        return args[0]
    return operation(*args, **kwargs)


def _without_classifier(output: Any) -> Any:
    """Drops a final Dense layer that gives logits or probabilities."""
    operation, sources = graph.origin_of(rewrites.without_activation(output))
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
        rewrites.freeze_batch_norm(layer)

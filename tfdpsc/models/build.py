"""The way from a `ModelChoice` or a Keras model to a `Network` that is safe to train."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from tfdpsc.data.readers.images import DEFAULT_SIDE
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import builtin, graph, hub, input_adapters, loading, probing, rewrites
from tfdpsc.models.builtin import built_in_model
from tfdpsc.models.cloning import copy_model
from tfdpsc.models.keras_internals import fresh_names, layers_in, seeded
from tfdpsc.models.network import Network, Wiring
from tfdpsc.models.probing import require_safe
from tfdpsc.models.settings import ModelChoice, image_shape

_TRANSFORMER_SIDE = 224  # What ViT and DINOv2 crop to. They resize any other size themselves.


@fresh_names()
def build_network(choice: ModelChoice, schema: Schema, *, teacher: bool = False) -> Network:
    """Builds or imports the chosen model for the data, and checks that it is safe to train.

    Args:
        choice: The model.
        schema: The data's description.
        teacher: Whether it will see one shard only, so that its head may mix rows and keep state.
    """
    source = choice.source()
    if schema.arrays and source in ("built_in", "hub"):
        raise InputError(
            "The data has several arrays for each record, and a built-in model takes one array or "
            "a table. Give a Keras model with a keras.Input(name=…) for each."
        )
    if choice.pixel_range and source in ("built_in", "hub"):
        raise InputError(
            "--pixel_range is for a model of your own. Built-in models and encoders scale the "
            "pixels themselves. Drop the flag."
        )
    if source == "hub":
        return _from_hub(choice, schema, teacher)
    with seeded(choice.seed):
        if source == "built_in":
            model = built_in_model(choice.family(schema.kind, schema.input_shape), schema)
            require_safe(model)
            return Network(model, _wiring(schema, choice))
        model = loading.load(choice)
    network = _imported(model, schema, choice, choice.trust_code or source != "file", teacher)
    network.wiring = dataclasses.replace(network.wiring, public_names=source == "file")
    return network


@fresh_names()
def network_from_model(
    model: keras.Model, schema: Schema, choice: ModelChoice, *, teacher: bool = False
) -> Network:
    """Does the same for a copy of a Keras model. `choice.model` is not read."""
    loading.require_keras_model(model, "The model")
    return _imported(model, schema, choice, trusted=True, teacher=teacher)


def _from_hub(choice: ModelChoice, schema: Schema, teacher: bool) -> Network:
    snapshot = hub.snapshot_of(str(choice.model))
    with seeded(choice.seed):
        if builtin.is_transformer(snapshot, schema):
            # It is made of our own row-wise layers, so the costly probes could find nothing.
            model = builtin.transformer_classifier(snapshot, schema, choice)
            network = Network(model, _wiring(schema, choice))
        else:
            model = builtin.load_with_keras_hub(snapshot)
            network = _imported(model, schema, choice, trusted=True, teacher=teacher)
    builtin.mark_revision(network.model, snapshot)
    return network


def _imported(
    model: keras.Model, schema: Schema, choice: ModelChoice, trusted: bool, teacher: bool
) -> Network:
    is_one_array = not (schema.columns or schema.arrays)
    if is_one_array:
        _require_array_input(model, schema, choice)
    elif choice.is_backbone:
        data = "several arrays" if schema.arrays else "a table"
        raise InputError(
            f"A backbone needs images or one array, and this is {data}. Drop --backbone."
        )
    with seeded(choice.seed):
        model = _plain_copy(model, schema, reset=choice.weights == "reset")
        if choice.pixel_range:
            _require_unscaled_pixels(model, schema)
        wiring = _wiring(schema, choice, model)
        if choice.is_backbone:
            model = builtin.with_new_head(model, schema, choice.unfreeze, choice.backbone_size)
        elif choice.batch_norm == "freeze":
            rewrites.freeze_batch_norm(model)
        elif choice.batch_norm == "group":
            model = rewrites.group_batch_norm(model)
        has_code = bool(loading.code_in(loading.config_of(model)))
        if not is_one_array:
            model = input_adapters.taking_named_inputs(model, schema, choice)
    problems = _class_problems(model, schema)
    if not teacher:
        if is_one_array and schema.dtype == "uint8":
            ends = choice.pixel_range or (0, 1 if wiring.divide else input_adapters.PIXEL_MAX)
            problems += input_adapters.range_problems(model, *ends)
        require_safe(model, also=problems)
    network = Network(model, dataclasses.replace(wiring, trusted=trusted and has_code))
    if not is_one_array:
        _require_true_shape(network.frozen_features, schema)
    if teacher:  # The frozen features are computed for all the shards at once.
        require_safe(network.frozen_features, also=problems)
    return network


def _require_array_input(model: keras.Model, schema: Schema, choice: ModelChoice) -> None:
    """Refuses a model that declares inputs which one array of numbers cannot fill."""
    if graph.inputs_of(model) is None:
        return
    if any(x.dtype == "string" for x in model.inputs):
        raise InputError(
            "The model takes strings, but the data holds numbers. Give the data as a table, and "
            "name the model's inputs after its columns."
        )
    if len(model.inputs) != 1:
        raise InputError(
            f"The model has {len(model.inputs)} inputs, but the data is one array. In Python, give "
            "a dict or a list with an array for each input."
        )
    if not choice.is_backbone:
        input_adapters.fitted_shape(schema.input_shape, model.inputs[0].shape[1:])


def _require_unscaled_pixels(model: keras.Model, schema: Schema) -> None:
    """Pixels that are scaled twice all look alike, and the budget would buy nothing."""
    types = [array.dtype for array in schema.arrays] or [schema.dtype]
    if schema.kind == "table" or "uint8" not in types:
        raise InputError(
            "--pixel_range scales uint8 pixels from 0 to 255, and the data holds none. Drop the "
            "flag, and scale the data as the model expects."
        )
    if not schema.arrays and input_adapters.takes_raw_pixels(model):
        raise InputError(
            "The model scales pixels from 0 to 255 by itself, so --pixel_range would scale them "
            "twice. Drop the flag."
        )


def _require_true_shape(frozen: keras.Model, schema: Schema) -> None:
    """Keras misjudges the shapes of some layers that read text, and the head is built on them."""
    rows = keras.tree.map_structure(tf.constant, schema.synthetic_inputs(2))
    declared, actual = frozen.output_shape[1:], tuple(probing.run(frozen, rows).shape[1:])
    if actual != declared:
        raise InputError(
            f"The model's preprocessing says that it gives rows of shape {declared}, but gives "
            f"{actual}. Declare each string input as keras.Input(shape=(), dtype='string')."
        )


def _plain_copy(model: keras.Model, schema: Schema, reset: bool) -> keras.Model:
    """Gives a built copy that has symbolic inputs and one output."""
    inputs = input_adapters.inputs_to_build(model, schema)
    model = copy_model(model, inputs, reset)
    if graph.inputs_of(model) is None or any(map(graph.is_subclassed, layers_in(model))):
        # As a graph of stock layers, a subclassed model loads without the class that made it.
        model = graph.rebuilt(model, like=inputs)
    if len(model.outputs) != 1:
        raise InputError(
            f"The model must have one output, but has {len(model.outputs)}. Wrap it in a "
            "keras.Model that gives only the classes."
        )
    return rewrites.with_centre_crops(rewrites.without_grouped_convolutions(model))


def _class_problems(model: keras.Model, schema: Schema) -> list[str]:
    # One output stands for two classes.
    count = max(2, math.prod(size or 1 for size in model.outputs[0].shape[1:]))
    if count == len(schema.classes):
        return []
    return [
        f"It tells {count} classes apart, but the data has {len(schema.classes)}. "
        "Change its last layer, or pass --backbone to train a new one."
    ]


def _wiring(schema: Schema, choice: ModelChoice, imported: keras.Model | None = None) -> Wiring:
    """Decides how raw inputs reach a model. An imported one may scale its pixels by itself."""
    if schema.columns or schema.arrays:
        return Wiring(None, dropout=choice.dropout)
    divide = schema.dtype == "uint8" and choice.rescale != "no" and not choice.pixel_range
    if divide and choice.rescale == "auto" and imported is not None:
        divide = not input_adapters.takes_raw_pixels(imported)
    shape = tuple(map(int, schema.input_shape))
    return Wiring(shape, divide, choice.dropout, pixel_range=choice.pixel_range)


def picture_shape(choice: ModelChoice, model: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Gives (height, width, colours) for the model.

    Args:
        choice: The model, unless `model` is one.
        model: A Keras model or None.
        shape: What the pictures are read as for a built-in model. It stands wherever the model
            names no size. It also stands for a backbone, unless the pictures were shrunk to it.
    """
    if choice.is_backbone and shape[:2] != (DEFAULT_SIDE, DEFAULT_SIDE):
        return shape
    height, width, colours = _declared_shape(choice, model) or (None, None, None)
    if choice.is_backbone:
        side = choice.backbone_size or builtin.SIDE
        return max(height or side, shape[0]), max(width or side, shape[1]), shape[2]
    return height or shape[0], width or shape[1], colours if colours in (1, 3) else shape[2]


def _declared_shape(
    choice: ModelChoice, model: Any
) -> tuple[int | None, int | None, int | None] | None:
    if model is None and choice.source() == "hub":
        is_transformer = "model_type" in hub.snapshot_of(str(choice.model)).config
        side = choice.backbone_size or (_TRANSFORMER_SIDE if is_transformer else None)
        return side, side, None
    if model is None:
        with fresh_names(), seeded(choice.seed):
            model = loading.load(choice)
    loading.require_keras_model(model, "The model")
    inputs = graph.inputs_of(model)
    rows = getattr(inputs, "shape", (None,))[1:]
    is_picture = len(rows) in (2, 3) and None not in rows[2:]
    return image_shape(rows) if is_picture else None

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
from tfdpsc.models.keras_internals import config_of, fresh_names, layers_in, seeded
from tfdpsc.models.network import Network, Wiring
from tfdpsc.models.settings import ModelChoice, image_shape

_TRANSFORMER_SIDE = 224  # What ViT and DINOv2 crop to. They resize any other size themselves.


@fresh_names()
def build_network(choice: ModelChoice, schema: Schema, teacher: bool = False) -> Network:
    """Builds or imports the chosen model for the data, as `network_from_model` does.

    Built-in models and transformers are made of known layers, in which no probe finds anything.
    """
    source = choice.source()
    if source in ("file", "function"):
        network = network_from_model(loading.load(choice), schema, choice, teacher)
        network.wiring = dataclasses.replace(network.wiring, public_names=source == "file")
        return network
    if schema.arrays or choice.pixel_range:
        raise InputError(
            "A built-in model takes one array or a table, and scales pixels itself. Several arrays "
            "and --pixel_range need a model of your own, with a keras.Input(name=…) for each array."
        )
    with seeded(choice.seed):
        if source == "built_in":
            model = builtin.built_in_model(choice.family(schema.kind, schema.input_shape), schema)
            return Network(model, _wiring(schema, choice))
        snapshot = hub.snapshot_of(str(choice.model))
        builtin.require_suited(snapshot, schema)
        if snapshot.family:
            model = builtin.transformer_classifier(snapshot, schema, choice)
            network = Network(model, _wiring(schema, choice))
        else:
            network = network_from_model(builtin.hub_backbone(snapshot), schema, choice, teacher)
    network.model.name = f"backbone_{snapshot.revision}"  # for `builtin.revision_of`
    return network


@fresh_names()
def network_from_model(
    model: keras.Model, schema: Schema, choice: ModelChoice, teacher: bool = False
) -> Network:
    """Copies a Keras model for the data, and checks that it is safe to train.

    Args:
        model: Left as it is.
        schema: The data's description.
        choice: How to prepare it. `choice.model` is not read.
        teacher: Whether it will see one shard only, so that its head may mix rows and keep state.
    """
    is_one_array = not (schema.columns or schema.arrays)
    _require_matching_input(loading.require_keras_model(model), schema, choice, is_one_array)
    with seeded(choice.seed):
        model = _plain_copy(model, schema, reset=choice.weights == "reset")
        wiring = _wiring(schema, choice, model)
        if choice.is_backbone:
            model = builtin.with_new_head(model, schema, choice.unfreeze, choice.backbone_size)
        elif choice.batch_norm == "freeze":
            rewrites.freeze_batch_norm(model)
        elif choice.batch_norm == "group":
            model = rewrites.group_batch_norm(model)
        # Code that has come this far was trusted.
        wiring = dataclasses.replace(wiring, trusted=bool(loading.code_in(config_of(model))))
        if not is_one_array:
            model = input_adapters.taking_named_inputs(model, schema, choice)
    # A teacher's frozen features are computed for all the shards at once.
    network = Network(model, wiring) if teacher else None
    problems = probing.find_problems(network.frozen_features if network else model)
    # One output stands for two classes.
    count = max(2, math.prod(size or 1 for size in model.outputs[0].shape[1:]))
    if count != len(schema.classes):
        problems.append(
            f"It tells {count} classes apart, but the data has {len(schema.classes)}. "
            "Change its last layer, or pass --backbone to train a new one."
        )
    if is_one_array and schema.dtype == "uint8" and not teacher:
        ends = choice.pixel_range or (0, 1 if wiring.divide else input_adapters.PIXEL_MAX)
        problems += input_adapters.range_problems(model, *ends)
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"The model cannot be trained privately as it is:{listed}")
    network = network or Network(model, wiring)
    if any(x.dtype == "string" for x in model.inputs):
        _require_true_shape(network.frozen_features, schema)
    return network


def _require_matching_input(
    model: keras.Model, schema: Schema, choice: ModelChoice, is_one_array: bool
) -> None:
    """Refuses a model that declares inputs which this kind of data cannot fill."""
    if choice.is_backbone and not is_one_array:
        raise InputError("A backbone needs images or one array, and this is not. Drop --backbone.")
    if not is_one_array or graph.inputs_of(model) is None:
        return
    if len(model.inputs) > 1 or model.inputs[0].dtype == "string":
        fault = "takes strings" if len(model.inputs) == 1 else f"has {len(model.inputs)} inputs"
        raise InputError(
            f"The model {fault}, but the data holds numbers in one array. Give a table whose "
            "columns are named after its inputs, or in Python a dict with an array for each."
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
    model = loading.copy_model(model, inputs, reset)
    if graph.inputs_of(model) is None or any(map(graph.is_subclassed, layers_in(model))):
        # As a graph of stock layers, a subclassed model loads without the class that made it.
        model = graph.rebuilt(model, like=inputs)
    if len(model.outputs) != 1:
        raise InputError(
            f"The model must have one output, but has {len(model.outputs)}. Wrap it in a "
            "keras.Model that gives only the classes."
        )
    return rewrites.with_centre_crops(rewrites.without_grouped_convolutions(model))


def _wiring(schema: Schema, choice: ModelChoice, imported: keras.Model | None = None) -> Wiring:
    """Decides how raw inputs reach a model. An imported one may scale its pixels by itself."""
    types = [array.dtype for array in schema.arrays] or [schema.dtype]
    if choice.pixel_range and (schema.columns or "uint8" not in types):
        raise InputError("--pixel_range scales uint8 pixels, and the data holds none. Drop it.")
    if schema.columns or schema.arrays:
        return Wiring(None, dropout=choice.dropout)
    scales = schema.dtype == "uint8" and choice.rescale != "no"
    if scales and choice.rescale == "auto" and imported is not None:
        scales = not input_adapters.takes_raw_pixels(imported)
    if choice.pixel_range and not scales:  # All pictures would look alike.
        raise InputError(
            "The model scales its pixels by itself, so --pixel_range would do it twice. Drop it."
        )
    shape, divide = tuple(map(int, schema.input_shape)), scales and not choice.pixel_range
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
    side, declared = builtin.SIDE, None
    if model is not None or choice.source() != "hub":
        model = loading.load(choice) if model is None else loading.require_keras_model(model)
        declared = getattr(graph.inputs_of(model), "shape", (None,))[1:]
    elif hub.snapshot_of(str(choice.model)).family:
        side = _TRANSFORMER_SIDE
    height, width, colours = image_shape(declared) or (None, None, None)
    if choice.is_backbone:
        side = choice.backbone_size or side
        return max(height or side, shape[0]), max(width or side, shape[1]), shape[2]
    return height or shape[0], width or shape[1], colours if colours in (1, 3) else shape[2]

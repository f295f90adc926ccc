"""Copies of a user's model, with its weights or with nothing that was ever learned."""

from typing import Any

import keras
import numpy as np

from tfdpsc.errors import InputError, refusing, tolerating_errors
from tfdpsc.models import graph, loading, probing
from tfdpsc.models.keras_internals import (
    direct_variables,
    has_vocabulary_in_config,
    layers_in,
    layers_of_type,
)
from tfdpsc.models.stored import objects_in

_OTHER_PRECISIONS = ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")
VALUE_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
LOOKUPS = (*VALUE_LOOKUPS, keras.layers.TextVectorization)
# The layers that Keras's `adapt` fills from data.
ADAPTABLE = (keras.layers.Normalization, keras.layers.Discretization, *LOOKUPS)


def copy_model(model: keras.Model, inputs: Any, reset: bool) -> keras.Model:
    """Makes an uncompiled float32 copy, and checks that it predicts the same.

    Args:
        model: Left as it is. It need not be built.
        inputs: Symbolic inputs to build the copy for.
        reset: Whether to draw new weights, forget adapted statistics and unfreeze all layers.
    """
    model = graph.as_stock_graph(model)
    if reset:
        _require_resettable(model)
    _require_vocabularies(model)
    loading.remember(model)
    with refusing(
        f"Cannot rebuild the model {model.name} from its config for rows of this shape.",
        "Check its input shape, and give each class of your own a get_config() that returns its "
        "constructor's arguments.",
    ):
        config = loading.config_of(model)
        rounded = _to_float32(config)
        if reset:
            _forget_statistics(config)
        copy = loading.revived(config)
        _copy_vocabularies(model, copy)
        if graph.inputs_of(copy) is None:
            copy(probing.probe_rows(inputs, 2))
    if reset:
        for layer in layers_in(copy):
            if not layer.trainable and not isinstance(layer, keras.layers.BatchNormalization):
                layer.trainable = True  # frozen random weights would be of no use
    elif model.built:
        _copy_state(model, copy)
        _require_same_predictions(model, copy, inputs, 5e-2 if rounded else 1e-3)
    elif any(layer.weights for layer in layers_in(model)):
        _copy_state(model, copy)  # an unbuilt model around pretrained parts
    return copy


def with_fresh_layers(model: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
    """Pairs each layer with one that is newly built from its config. `copy_model` comes first."""
    model = graph.as_stock_graph(model)
    fresh = loading.revived(loading.config_of(model))
    return list(zip(_layers(model), _layers(fresh), strict=False))


def trainable_flags(model: keras.Model) -> list[list[bool]]:
    """Says which layers and weights train. A config omits those inside custom layers."""
    return [[bool(x.trainable) for x in group] for group in (_layers(model), model.weights)]


def set_trainable_flags(model: keras.Model, flags: list[list[bool]]) -> None:
    """Restores `trainable_flags`. Parents come first, as they overwrite their children."""
    for group, values in zip((_layers(model), model.weights), flags, strict=True):
        for each, value in zip(group, values, strict=False):
            if each.trainable != value:
                each.trainable = value


def _layers(model: keras.Layer) -> list[keras.Layer]:
    return [x for x in layers_in(model) if not isinstance(x, keras.layers.InputLayer)]


def _copy_state(model: keras.Model, copy: keras.Model) -> None:
    for old, new in zip(_layers(model), _layers(copy), strict=False):
        if new.trainable != old.trainable:
            new.trainable = old.trainable
        old_weights, new_weights = direct_variables(old), direct_variables(new)
        if old_weights and [v.shape for v in old_weights] != [v.shape for v in new_weights]:
            raise InputError(
                f"The layer {old.name} has other weights when it is rebuilt from its config for "
                "this data. Check the data's shape, and the layer's get_config()."
            )
        for source, target in zip(old_weights, new_weights, strict=False):
            target.assign(keras.ops.cast(source.value, target.dtype))
            target.trainable = source.trainable
        if isinstance(old, keras.layers.Normalization) and old.built:
            new.finalize_state()


def _copy_vocabularies(model: keras.Model, copy: keras.Model) -> None:
    """What `adapt` found is not in a config. Even a model that is not built may hold it."""
    lookups = (layers_of_type(each, VALUE_LOOKUPS) for each in (model, copy))
    for old, new in zip(*lookups, strict=False):
        if not has_vocabulary_in_config(old):
            weights = old.idf_weights.numpy() if old.output_mode == "tf_idf" else None
            new.set_vocabulary(old.get_vocabulary(), idf_weights=weights)


def _require_same_predictions(
    model: keras.Model, copy: keras.Model, inputs: Any, tolerance: float
) -> None:
    rows = probing.probe_rows(inputs, keras.tree.flatten(inputs)[0].shape[0] or 4)
    outputs = []
    with tolerating_errors():  # The safety check comes next, and reports a failure with its cause.
        outputs = [keras.tree.flatten(probing.run(m, rows))[0] for m in (model, model, copy)]
    is_stateful = any(getattr(layer, "stateful", False) for layer in _layers(model))
    is_repeatable = outputs and probing.agree(outputs[0], outputs[1]) and not is_stateful
    if is_repeatable and not probing.agree(outputs[2], outputs[0], tolerance):
        raise InputError(
            f"The model {model.name} predicts differently when it is rebuilt from its config and "
            "weights. Make each get_config() of your own return all of its layer's settings."
        )


def _to_float32(config: dict[str, Any]) -> bool:
    """Clipping and noise are in float32. Says whether anything was in another precision."""
    changed = False
    for entry in objects_in(config):
        settings = entry.get("config")
        key = "name" if entry["class_name"].endswith("DTypePolicy") else "dtype"
        if isinstance(settings, dict) and settings.get(key) in _OTHER_PRECISIONS:
            settings[key], changed = "float32", True
    return changed


def _forget_statistics(config: dict[str, Any]) -> None:
    for entry in objects_in(config):
        if entry["class_name"] == "Normalization":
            entry["config"].update(mean=None, variance=None)


def _require_vocabularies(model: keras.Model) -> None:
    for layer in layers_of_type(model, LOOKUPS):
        if not layer.get_vocabulary(include_special_tokens=False):
            raise InputError(
                f"The layer {layer.name} has no vocabulary. A vocabulary is shipped, so give it a "
                "public one, or `adapt` it to public data. Or leave the layer out: text and "
                "categories are then encoded privately, in front of the model."
            )


def _require_resettable(model: keras.Model) -> None:
    problems = []
    for layer in _layers(model):
        constants = [v for v in vars(layer).values() if isinstance(v, keras.initializers.Constant)]
        if isinstance(layer, (*LOOKUPS, keras.layers.Discretization)):
            problems.append(f"{layer.name} holds a vocabulary or bins")
        elif any(np.size(constant.value) > 1 for constant in constants):
            problems.append(f"{layer.name} starts from stored values")
        elif type(layer).__name__ in ("TableEncoder", "SavedGraph"):
            problems.append(f"{layer.name} cannot be drawn anew")
    if problems:
        raise InputError(
            "--weights=reset cannot clear all that this model may have learned: "
            f"{'; '.join(problems)}. Remove or replace those layers (Hashing needs no "
            "vocabulary), or pass --weights=public if no private data went into the model."
        )

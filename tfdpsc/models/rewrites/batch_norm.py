"""Repairs BatchNormalization, which mixes rows: freezes it, or swaps in GroupNormalization."""

from typing import Any

import keras

from tfdpsc.errors import InputError
from tfdpsc.models.keras_internals import graph, layers_in

_MOST_GROUPS = 32
_FEWEST_FLAT_UNITS = 8


def freeze_batch_norm(model: keras.Model) -> None:
    """Fixes every BatchNormalization layer at its stored statistics, scale and offset."""
    for layer in _batch_norms(model):
        layer.trainable = False


def group_batch_norm(model: keras.Model) -> keras.Model:
    """Gives a flat model with GroupNormalization for each trainable BatchNormalization."""
    swaps: dict[int, keras.Layer] = {}

    def swap(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(operation, keras.layers.BatchNormalization) and operation.trainable):
            return operation(*args, **kwargs)
        if id(operation) not in swaps:
            swaps[id(operation)] = _group_norm_for(operation, args[0].shape)
        return swaps[id(operation)](args[0])

    inputs = graph.inputs_like(graph.inputs_of(model))
    repaired = graph.assemble(inputs, graph.inline(model, inputs, swap), model.name)
    if hidden := [layer.name for layer in _batch_norms(repaired) if layer.trainable]:
        raise InputError(
            f"--batch_norm=group cannot reach {', '.join(hidden)}, inside a custom layer or "
            "model. Pass --batch_norm=freeze, or use GroupNormalization in that code."
        )
    return repaired


def _batch_norms(model: keras.Model) -> list[keras.Layer]:
    return [x for x in layers_in(model) if isinstance(x, keras.layers.BatchNormalization)]


def _group_norm_for(old: keras.Layer, shape: tuple[Any, ...]) -> keras.Layer:
    channels = shape[old.axis]
    # Without positions to average over, a group of one unit would always give zero.
    most = _MOST_GROUPS if len(shape) > 2 else min(_MOST_GROUPS, channels // _FEWEST_FLAT_UNITS)
    new = keras.layers.GroupNormalization(
        groups=max(n for n in range(1, max(most, 1) + 1) if channels % n == 0),
        axis=-1 if old.axis == len(shape) - 1 else old.axis,
        epsilon=old.epsilon,
        center=old.center,
        scale=old.scale,
        beta_regularizer=old.beta_regularizer,
        gamma_regularizer=old.gamma_regularizer,
        name=old.name,
    )
    new.build(shape)
    new.set_weights([v.numpy() for v in (old.gamma, old.beta) if v is not None])
    return new

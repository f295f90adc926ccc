"""Splits a flat model into frozen features, computed once a record, and a trainable head."""

import math
from typing import Any

import keras

from tfdpsc.errors import InputError
from tfdpsc.models.keras_internals import graph
from tfdpsc.models.keras_internals.layers import takes_training_argument
from tfdpsc.models.keras_internals.seeding import seed_states
from tfdpsc.models.rewrites.logits import TWO_LOGITS

_MOST_CACHED_FEATURES = 1 << 16  # a row, unless the input is larger


def split(
    whole: keras.Model, dropout: float | None, extra: keras.Layer | None
) -> tuple[keras.Model, keras.Model]:
    """Gives the frozen features and the head, as models that share their layers with `whole`.

    Args:
        whole: A flat functional model from raw input to logits.
        dropout: A rate at which to add Dropout to the head.
        extra: A layer on the penultimate features, whose outputs follow the logits.
    """
    if not whole.trainable_weights:
        raise InputError(
            "The model has no trainable weights. Make a layer trainable, or pass --backbone to "
            "train a new last layer on it."
        )
    steps = graph.steps_of(whole)
    cut, features = _cut(whole, steps)

    inputs = graph.inputs_like(graph.inputs_of(whole))
    known = dict(zip(map(id, whole.inputs), keras.tree.flatten(inputs), strict=True))
    graph.replay(steps[:cut], known)
    output = known[id(features)]
    frozen = graph.assemble(inputs, output if cut else keras.layers.Identity()(output), "front")
    return frozen, _head(steps[cut:], features, whole.outputs[0], dropout, extra)


def _cut(whole: keras.Model, steps: list[graph.Step]) -> tuple[int, Any]:
    """Finds the last point, before anything trained or random, that one float tensor crosses."""
    last_use = {id(x): index for index, step in enumerate(steps) for x in step.inputs}
    most = max(_MOST_CACHED_FEATURES, *map(_size, whole.inputs))
    live, best = list(whole.inputs), None
    for index, step in enumerate(steps):
        live = [x for x in live if last_use.get(id(x), -1) >= index]
        if len(live) == 1 and _can_be_cached(live[0]) and (not best or _size(live[0]) <= most):
            best = index, live[0]
        if not _is_fixed(step.operation):
            break
        live += step.outputs
    if best is None:
        raise InputError(
            "The model trains on its inputs before it has joined them into one float tensor. "
            "Concatenate them first, or give it one input for the encoded table."
        )
    return best


def _size(x: Any) -> int:
    return math.prod(size or 1 for size in x.shape[1:])


def _can_be_cached(x: Any) -> bool:
    masked = graph.has_mask(x)
    return x.dtype == "float32" and len(x.shape) > 1 and None not in x.shape[1:] and not masked


def _is_fixed(operation: Any) -> bool:
    if not isinstance(operation, keras.Layer):
        return True
    if operation.trainable_weights:
        return False
    if isinstance(operation, keras.Model) and operation.weights:
        return True  # a frozen backbone runs as in inference
    if type(operation).__module__.startswith("keras."):
        return not seed_states(operation)
    return not (seed_states(operation) or takes_training_argument(operation))


def _head(
    steps: list[graph.Step],
    features: Any,
    logits: Any,
    dropout: float | None,
    extra: keras.Layer | None,
) -> keras.Model:
    weighted = [
        step
        for step in steps
        if getattr(step.operation, "weights", None) and step.operation.name != TWO_LOGITS
    ]
    dense = [step for step in weighted[1:] if isinstance(step.operation, keras.layers.Dense)]
    dropped = (dense or weighted[-1:]) if dropout else []
    inputs = keras.Input(features.shape[1:], name="features")
    known = {id(features): inputs}
    for step in steps:
        if step in dropped and (x := known[id(step.inputs[0])]).dtype == "float32":
            known[id(step.inputs[0])] = keras.layers.Dropout(dropout)(x)
        graph.replay([step], known)
    output = known[id(logits)]
    if extra is not None:
        last = weighted[-1]
        is_opaque = isinstance(last.operation, keras.Model) or last.inputs[0].dtype != "float32"
        penultimate = known[id(last.outputs[0] if is_opaque else last.inputs[0])]
        if len(penultimate.shape) > 2:
            penultimate = keras.layers.Flatten()(penultimate)
        output = keras.layers.Concatenate(name="all_outputs")([output, extra(penultimate)])
    return graph.assemble(inputs, output, "head")

"""The split of a flat model into frozen features, computed once a record, and a trainable head.

Where several tensors or ids pass between the two, they are packed into one float32 row. Engines,
checkpoints and selectors then see one tensor, whatever the model takes. An id that is out of range
becomes NaN in that row, so the row adds nothing in training and is rejected in serving. Packing
uses only operations that `row_wise.py` knows.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from tfdpsc.errors import InputError, tolerating_errors
from tfdpsc.models import graph, probing
from tfdpsc.models.keras_internals import (
    layers_of_type,
    patched,
    seed_states,
    takes_training_argument,
)
from tfdpsc.models.rewrites import TWO_LOGITS, layers_run_by

_MOST_CACHED_FEATURES = 1 << 16  # a row, unless the input is larger
PACKED = "packed_features"  # The name of the head's input.
EXACT_INTEGERS = 1 << 24  # float32 holds every integer below this.
_PROBE_ROWS = 24
# By the `id` of a symbolic tensor: the size of the smallest Embedding that reads it.
IdLimits = Mapping[int, int]


def split(
    whole: keras.Model, dropout: float | None, extra: keras.Layer | None, may_pack: bool = True
) -> tuple[keras.Model, keras.Model]:
    """Gives the frozen features and the head, as models that share their layers with `whole`.

    Args:
        whole: A flat functional model from raw input to logits.
        dropout: A rate at which to add Dropout to the head.
        extra: A layer on the penultimate features, whose outputs follow the logits.
        may_pack: Otherwise features are packed only where no single tensor can be cut at.
    """
    if not whole.trainable_weights:
        raise InputError(
            "The model has no trainable weights. Make a layer trainable, or pass --backbone to "
            "train a new last layer on it."
        )
    steps = graph.steps_of(whole)
    inputs = graph.inputs_like(graph.inputs_of(whole))
    known = dict(zip(map(id, whole.inputs), keras.tree.flatten(inputs), strict=True))
    single = single_cut(whole, steps)
    if single and not (may_pack and _has_ids_apart(whole, steps, *single)):
        cut, features = single
        graph.replay(steps[:cut], known)
        output = known[id(features)] if cut else layers.Identity()(known[id(features)])
        row = keras.Input(features.shape[1:], name="features")
        rest, known = steps[cut:], {id(features): row}
    else:
        front, rest, crossing = _cut_across(whole, steps)
        limits = _id_limits(steps)
        output = _packed(front, known, crossing, limits)
        row = keras.Input(output.shape[1:], name=PACKED)
        known = _unpacked(row, crossing, limits)
    frozen = graph.assemble(inputs, output, "front")
    logits = _head_output(rest, known, whole.outputs[0], dropout, extra)
    return frozen, graph.assemble(row, logits, "head")


def single_cut(whole: keras.Model, steps: list[graph.GraphStep]) -> tuple[int, Any] | None:
    """Finds the last point, before anything trained or random, that one float tensor crosses."""
    last_use = {id(x): index for index, step in enumerate(steps) for x in step.inputs}
    most = _most_features(whole)
    live, best = list(whole.inputs), None
    for index, step in enumerate(steps):
        live = [x for x in live if last_use.get(id(x), -1) >= index]
        if len(live) == 1 and _can_be_cached(live[0]) and (not best or _size_of(live[0]) <= most):
            best = index, live[0]
        if not _is_fixed(step.operation):
            break
        live += step.outputs
    return best


def _has_ids_apart(
    whole: keras.Model, steps: list[graph.GraphStep], cut: int, features: Any
) -> bool:
    """Whether ids need ranges of their own: `valid_ids` holds all features to one Embedding's."""
    if len(whole.inputs) > 1:
        return bool(_id_limits(steps))
    limits = _id_limits(steps[cut:])
    ids = [x for step in steps[cut:] for x in step.inputs if id(x) in limits]
    is_hidden = not layers_of_type(whole, layers.Embedding)
    return any(is_hidden or _size_of(x) != _size_of(features) for x in ids)


def _cut_across(
    whole: keras.Model, steps: list[graph.GraphStep]
) -> tuple[list[graph.GraphStep], list[graph.GraphStep], list[Any]]:
    """Cuts each branch as late as it can be cut.

    Returns the frozen steps, the head's steps, and the tensors that pass from those to these.
    """
    most = _most_features(whole)
    in_head = {step for step in steps if not _is_fixed(step.operation)}
    while True:
        made: set[int] = set()
        for step in steps:
            if step in in_head or any(id(x) in made for x in step.inputs):
                in_head.add(step)
                made.update(map(id, step.outputs))
        rest = [step for step in steps if step in in_head]
        crossing = {id(x): x for step in rest for x in step.inputs if id(x) not in made}
        stuck = {key for key, x in crossing.items() if not _has_rows(x) or _size_of(x) > most}
        if not stuck:
            return [step for step in steps if step not in in_head], rest, list(crossing.values())
        if stuck & set(map(id, whole.inputs)):
            raise InputError(
                "A trained layer reads strings, or values whose number is not fixed. Put a "
                "StringLookup, Hashing or TextVectorization(output_sequence_length=…) in front of "
                "it, as a layer of the model itself and not inside one of your own."
            )
        in_head.update(step for step in steps if stuck & set(map(id, step.outputs)))


def _most_features(whole: keras.Model) -> int:
    return max(_MOST_CACHED_FEATURES, *map(_size_of, whole.inputs))


def _can_be_cached(x: Any) -> bool:
    return x.dtype == "float32" and len(x.shape) > 1 and _has_rows(x)


def _has_rows(x: Any) -> bool:
    """Whether each row is a fixed count of numbers, with no mask that would be left behind."""
    is_fixed = len(x.shape) > 0 and None not in x.shape[1:]
    return x.dtype != "string" and is_fixed and not graph.has_mask(x)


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


def _head_output(
    steps: list[graph.GraphStep],
    known: dict[int, Any],
    logits: Any,
    dropout: float | None,
    extra: keras.Layer | None,
) -> Any:
    weighted = [
        step
        for step in steps
        if getattr(step.operation, "weights", None) and step.operation.name != TWO_LOGITS
    ]
    dense = [step for step in weighted[1:] if isinstance(step.operation, layers.Dense)]
    dropped = (dense or weighted[-1:]) if dropout else []
    for step in steps:
        if step in dropped and (x := known[id(step.inputs[0])]).dtype == "float32":
            known[id(step.inputs[0])] = layers.Dropout(dropout)(x)
        graph.replay([step], known)
    output = known[id(logits)]
    if extra is not None:
        last = weighted[-1]
        is_opaque = isinstance(last.operation, keras.Model) or last.inputs[0].dtype != "float32"
        penultimate = known[id(last.outputs[0] if is_opaque else last.inputs[0])]
        if len(penultimate.shape) > 2:
            penultimate = layers.Flatten()(penultimate)
        output = layers.Concatenate(name="all_outputs")([output, extra(penultimate)])
    return output


def _id_limits(steps: Sequence[graph.GraphStep]) -> IdLimits:
    """Finds the tensors that go straight into an Embedding, also one inside a custom layer."""
    limits: dict[int, int] = {}
    for step in steps:
        for x, table in _lookups(step):
            if table.input_dim > EXACT_INTEGERS:
                raise InputError(
                    f"The Embedding {table.name} has {table.input_dim:,} rows, and the limit is "
                    f"{EXACT_INTEGERS:,}. Put a Hashing layer in front of a smaller one."
                )
            limits[id(x)] = min(table.input_dim, limits.get(id(x), table.input_dim))
    return limits


def _packed(
    steps: Sequence[graph.GraphStep],
    known: dict[int, Any],
    crossing: Sequence[Any],
    limits: IdLimits,
) -> Any:
    """Replays the frozen steps on `known`, and gives the `crossing` tensors side by side."""
    marked = {}

    def guard(key: int) -> None:
        if key in limits:
            marked[key] = _marked(known[key], -1, limits[key])
            known[key] = _without_marks(marked[key], known[key].dtype)

    for key in list(known):
        guard(key)
    for step in steps:
        graph.replay([step], known)
        for x in step.outputs:
            guard(id(x))

    parts = []
    for x in crossing:
        if id(x) in marked:
            values = marked.pop(id(x))
        elif "int" in x.dtype:
            values = _marked(known[id(x)], -EXACT_INTEGERS, EXACT_INTEGERS)
        else:
            values = ops.cast(known[id(x)], "float32")
        parts.append(layers.Reshape((_size_of(x),))(values))
    # Ids that only a frozen Embedding reads still have to show their marks.
    parts += [ops.mean(layers.Reshape((-1,))(x), axis=1, keepdims=True) for x in marked.values()]
    return ops.concatenate(parts, axis=1)


def _unpacked(row: Any, crossing: Sequence[Any], limits: IdLimits) -> dict[int, Any]:
    """Undoes `_packed`, by each tensor's `id`. No value in `row` can make an Embedding fail."""
    ends = [end for end in itertools.accumulate(map(_size_of, crossing)) if end < row.shape[1]]
    known = {}
    for x, part in zip(crossing, ops.split(row, ends, axis=1) if ends else [row], strict=False):
        if id(x) in limits:
            part = ops.minimum(ops.where(part > 0, part, 0.0), limits[id(x)] - 1.0)
        # In mixed precision, a layer that cast its input would round the ids.
        known[id(x)] = ops.cast(layers.Reshape(x.shape[1:], autocast=False)(part), x.dtype)
    return known


def _size_of(x: Any) -> int:
    """Counts the values in one row of a symbolic tensor."""
    return math.prod(size or 1 for size in x.shape[1:])


def _marked(x: Any, below: int, above: int) -> Any:
    """Gives float32, with NaN for all that is not strictly between the two."""
    x = ops.cast(x, "float32")
    return ops.where(x > float(below), ops.where(ops.greater(float(above), x), x, np.nan), np.nan)


def _without_marks(x: Any, dtype: str) -> Any:
    return ops.cast(ops.where(ops.isfinite(x), x, 0.0), dtype)


def _lookups(step: graph.GraphStep) -> list[tuple[Any, Any]]:
    """Pairs a step's inputs with the Embeddings that read them unchanged."""
    if isinstance(step.operation, layers.Embedding):
        return [(step.inputs[0], step.operation)]
    inner = layers_run_by(step.operation) if isinstance(step.operation, keras.Layer) else []
    tables = [layer for layer in inner if isinstance(layer, layers.Embedding)]
    numeric = [x for x in step.inputs if x.dtype not in ("string", "bool")]
    if not (tables and numeric):
        return []
    rows = dict(
        zip(map(id, step.inputs), probing.probe_rows(step.inputs, _PROBE_ROWS), strict=True)
    )
    pairs: list[tuple[Any, Any]] = []

    def note(table: Any, call: Any, /, inputs: Any) -> Any:
        ids = np.ravel(inputs).astype(int)
        same = (x for x in numeric if np.array_equal(ids, np.ravel(rows[id(x)]).astype(int)))
        pairs.extend((x, table) for x in same)
        return call(inputs)

    # The user's layer may refuse random values.
    with tolerating_errors(), keras.StatelessScope(), patched(tables, note):
        graph.replay([step], rows)
    return pairs

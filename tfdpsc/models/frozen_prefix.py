"""The split of a flat model into frozen features, computed once a record, and a trainable head.

Where several tensors or ids pass between the two, they are packed into one float32 row. Engines,
checkpoints and selectors then see one tensor, whatever the model takes. An id that is out of range
becomes NaN in that row, so the row adds nothing in training and is rejected in serving. Packing
uses only operations that `row_wise.py` knows.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from tfdpsc.errors import InputError, tolerating_errors
from tfdpsc.models import graph, probing
from tfdpsc.models.keras_internals import patched, seed_states, takes_training_argument
from tfdpsc.models.rewrites import TWO_LOGITS, layers_run_by

_MOST_CACHED_FEATURES = 1 << 16  # a row, unless the input is larger
PACKED = "packed_features"  # The name of the head's input.
EXACT_INTEGERS = 1 << 24  # float32 holds every integer below this.
_PROBE_ROWS = 24
# By the `id` of a symbolic tensor: the size of the smallest Embedding that reads it.
_IdLimits = dict[int, int]
_Steps = list[graph.GraphStep]


def split(
    whole: keras.Model, dropout: float | None, extra: keras.Layer | None, may_pack: bool = True
) -> tuple[keras.Model, keras.Model]:
    """Gives the frozen features and the head, as models that share their layers with `whole`.

    Args:
        whole: A flat functional model from raw input to logits.
        dropout: A rate at which to add Dropout to the head.
        extra: A layer on the penultimate features, whose outputs follow the logits.
        may_pack: Otherwise ids are packed only where no single tensor can be cut at.
    """
    if not whole.trainable_weights:
        raise InputError(
            "The model has no trainable weights. Make a layer trainable, or pass --backbone to "
            "train a new last layer on it."
        )
    steps = graph.steps_of(whole)
    inputs = graph.inputs_like(graph.inputs_of(whole))
    known = dict(zip(map(id, whole.inputs), keras.tree.flatten(inputs), strict=True))
    cut, features = single_cut(whole, steps) or (0, None)
    # Ids need ranges of their own, unless a lone input's are all read before the cut.
    has_ids = may_pack and _id_limits(steps if len(whole.inputs) > 1 else steps[cut:])
    if features is not None and not has_ids:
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


def single_cut(whole: keras.Model, steps: _Steps) -> tuple[int, Any] | None:
    """Finds the last point, before anything trained or random, that one float tensor crosses."""
    last_use = {id(x): index for index, step in enumerate(steps) for x in step.input_tensors}
    live, best, most = list(whole.inputs), None, _most_features(whole)
    for index, step in enumerate(steps):
        x, *others = live = [x for x in live if last_use.get(id(x), -1) >= index]
        if not others and x.dtype == "float32" and len(x.shape) > 1 and _has_rows(x):
            best = (index, x) if not best or _size_of(x) <= most else best
        if not _is_fixed(step.operation):
            break
        live += step.outputs
    return best


def _cut_across(whole: keras.Model, steps: _Steps) -> tuple[_Steps, _Steps, list[Any]]:
    """Cuts each branch as late as it can be cut.

    Returns the frozen steps, the head's steps, and the tensors that pass from those to these.
    """
    most = _most_features(whole)
    in_head = {step for step in steps if not _is_fixed(step.operation)}
    while True:
        made: set[int] = set()
        for step in steps:
            if step in in_head or any(id(x) in made for x in step.input_tensors):
                in_head.add(step)
                made.update(map(id, step.outputs))
        rest = [step for step in steps if step in in_head]
        crossing = {id(x): x for step in rest for x in step.input_tensors if id(x) not in made}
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


def _has_rows(x: Any) -> bool:
    """Whether each row is a fixed count of numbers, with no mask that would be left behind."""
    is_fixed = len(x.shape) > 0 and None not in x.shape[1:]
    return x.dtype != "string" and is_fixed and not graph.has_mask(x)


def _is_fixed(operation: Any) -> bool:
    if not isinstance(operation, keras.Layer):
        return True
    if isinstance(operation, keras.Model) and operation.weights:
        return not operation.trainable_weights  # a frozen backbone runs as in inference
    is_stock = type(operation).__module__.startswith("keras.")
    may_be_random = seed_states(operation) or (takes_training_argument(operation) and not is_stock)
    return not (operation.trainable_weights or may_be_random)


def _head_output(
    steps: _Steps, known: dict[int, Any], logits: Any, dropout: float | None, extra: Any
) -> Any:
    weighted = [step for step in steps if getattr(step.operation, "weights", None)]
    weighted = [step for step in weighted if step.operation.name != TWO_LOGITS]
    dense = [step for step in weighted[1:] if isinstance(step.operation, layers.Dense)]
    dropped = (dense or weighted[-1:]) if dropout else []
    for step in steps:
        if step in dropped and (x := known[id(step.input_tensors[0])]).dtype == "float32":
            known[id(step.input_tensors[0])] = layers.Dropout(dropout)(x)
        graph.replay([step], known)
    output = known[id(logits)]
    if extra is not None:
        last = weighted[-1]
        is_opaque = (
            isinstance(last.operation, keras.Model) or last.input_tensors[0].dtype != "float32"
        )
        penultimate = known[id(last.outputs[0] if is_opaque else last.input_tensors[0])]
        if len(penultimate.shape) > 2:
            penultimate = layers.Flatten()(penultimate)
        output = layers.Concatenate(name="all_outputs")([output, extra(penultimate)])
    return output


def _id_limits(steps: _Steps) -> _IdLimits:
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


def _packed(steps: _Steps, known: dict[int, Any], crossing: list[Any], limits: _IdLimits) -> Any:
    """Replays the frozen steps on `known`, and gives the `crossing` tensors side by side."""
    marked = {}

    def guard(keys: Iterable[int]) -> None:
        for key in filter(limits.get, keys):
            marked[key] = x = _marked(known[key], -1, limits[key])
            known[key] = ops.cast(ops.where(ops.isfinite(x), x, 0.0), known[key].dtype)

    guard(list(known))
    for step in steps:
        graph.replay([step], known)
        guard(map(id, step.outputs))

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


def _unpacked(row: Any, crossing: list[Any], limits: _IdLimits) -> dict[int, Any]:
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


def _lookups(step: graph.GraphStep) -> list[tuple[Any, Any]]:
    """Pairs a step's inputs with the Embeddings that read them unchanged."""
    if isinstance(step.operation, layers.Embedding):
        return [(step.input_tensors[0], step.operation)]
    inner = layers_run_by(step.operation) if isinstance(step.operation, keras.Layer) else []
    tables = [layer for layer in inner if isinstance(layer, layers.Embedding)]
    numeric = [x for x in step.input_tensors if x.dtype not in ("string", "bool")]
    if not (tables and numeric):
        return []
    rows = {id(x): probing.probe_rows(x, _PROBE_ROWS, n) for n, x in enumerate(step.input_tensors)}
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

"""Isolated inference: a model's pass in which no row can change another row's output.

Every bound on what one record can do assumes this of the cached features, the calibration scores
and a trial's score. It holds by construction: a layer that is not known to keep rows apart is only
ever shown a batch of one row.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfdpsc.models import graph, tf_internals
from tfdpsc.models.row_wise import is_row_wise, is_row_wise_step
from tfdpsc.training.clipping import chunks

_BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
# A backbone enlarges small pictures, so a batch that is modest going in can fill the memory.
_LARGE_ROW = 1 << 15
_VALUES_AT_ONCE = 1 << 22


def isolated_call(
    model: keras.Model, inputs: Any, weights: Sequence[tf.Tensor] | None = None
) -> tf.Tensor:
    """Gives, for each row, the float32 output that the model gives for that row alone.

    Call it inside a `tf.function`. The graph needs neither XLA nor Python, so it can be served.
    What the model assigns to its variables is thrown away.

    Args:
        model: A functional model with one output, such as a network's frozen features or head.
        inputs: Tensors [rows, ...], in the structure and the types that the model takes.
        weights: Values to use in place of the model's trainable variables.
    """
    model = graph.functional_of(model) if type(model) is keras.Sequential else model
    values = [] if weights is None else list(zip(model.trainable_variables, weights, strict=True))
    # Unlike `stateless_call`, a scope reads no variable that inference does not need.
    if is_row_wise(model):

        def whole(rows: Any) -> tf.Tensor:
            with keras.StatelessScope(values):
                return tf.cast(model(rows, training=False), tf.float32)

        tensors = [*_inputs(graph.steps_of(model)), *model.outputs]
        largest = max(math.prod(x.shape[1:]) for x in tensors)
        if model.trainable_weights or not model.weights or largest < _LARGE_ROW:
            return whole(inputs)
        return _in_chunks(whole, inputs, max(1, _VALUES_AT_ONCE // largest))

    # Only the stretch from the first unknown step to the last is mapped.
    steps = graph.steps_of(model)
    # Keras hangs a mask on the tensor object, so it does not pass into a map or out of one.
    is_plain = [is_row_wise_step(s) and not any(map(graph.has_mask, s.outputs)) for s in steps]
    start, end = is_plain.index(False), len(steps) - is_plain[::-1].index(False)
    known = dict(zip(map(id, model.inputs), keras.tree.flatten(inputs), strict=True))
    _run(steps[:start], known, values)
    if not _run_by_row(steps[start:end], known, values, _inputs(steps[end:]) + model.outputs):
        end = len(steps)
        _run_by_row(steps[start:], known, values, model.outputs)
    _run(steps[end:], known, values)
    return tf.cast(known[id(model.outputs[0])], tf.float32)


def _in_chunks(function: Callable[[Any], tf.Tensor], inputs: Any, size: int) -> tf.Tensor:
    """Applies a function to `size` rows at a time."""
    rows = tf.shape(tf.nest.flatten(inputs)[0])[0]
    count, shapes = tf.maximum(1, -(-rows // size)), []

    def one_chunk(index: tf.Tensor, outputs: tf.TensorArray) -> tuple[Any, Any]:
        start = index * size
        output = function(tf.nest.map_structure(lambda x: x[start : start + size], inputs))
        shapes.append([None, *output.shape[1:]])
        return index + 1, outputs.write(index, output)

    empty = tf.TensorArray(tf.float32, count, infer_shape=False)
    _, outputs = tf.while_loop(lambda i, _: i < count, one_chunk, (0, empty), parallel_iterations=1)
    return tf.ensure_shape(outputs.concat(), shapes[0])


def _run(steps: list[graph.GraphStep], known: dict[int, Any], values: list[Any]) -> None:
    with keras.StatelessScope(values):
        graph.replay(steps, known, graph.inference_call)


def _run_by_row(
    steps: list[graph.GraphStep], known: dict[int, Any], values: list[Any], wanted: list[Any]
) -> bool:
    """Adds the wanted tensors that the steps make to `known`, each row computed alone.

    Returns False, and adds nothing, if that would lose a mask that later steps may read.
    """
    sources = list(dict.fromkeys(id(x) for x in _inputs(steps) if id(x) in known))
    targets = [x for step in steps for x in step.outputs if any(x is each for each in wanted)]
    masked: list[bool] = []

    def one_row(row: list[tf.Tensor]) -> list[tf.Tensor]:
        of_row = {key: x[None] for key, x in zip(sources, row, strict=True)}
        _run(steps, of_row, values)
        results = [of_row[id(x)] for x in targets]
        masked.extend(map(graph.has_mask, results))
        # What is known of later steps rests on the rank that was declared.
        shapes = [[1, *[None] * (len(x.shape) - 1)] for x in targets]
        return [tf.squeeze(x, 0) for x in map(tf.ensure_shape, results, shapes)]

    tensors = [known[key] for key in sources]
    row = [tf.TensorSpec(x.shape[1:], x.dtype) for x in tensors]
    traced = tf.function(one_row, autograph=False).get_concrete_function(row)
    if any(masked) and len(wanted) > 1:  # The model's output is always among them.
        return False
    for target, x, like in zip(targets, _map_rows(traced, tensors), traced.outputs, strict=True):
        known[id(target)] = tf.ensure_shape(x, [None, *like.shape])
    return True


def _inputs(steps: list[graph.GraphStep]) -> list[Any]:
    return [x for step in steps for x in step.input_tensors]


def _map_rows(traced: Any, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Maps over the first axis: vectorized where that is faithful, and otherwise in a loop."""

    def looped() -> list[tf.Tensor]:
        spec = list(map(tf.TensorSpec.from_tensor, traced.outputs))
        return tf.map_fn(traced, tensors, fn_output_signature=spec)

    # The vectorizer is wrong for a lone row, whose axis a `squeeze` takes away. A branch can leave
    # it with one.
    nodes = tf_internals.nodes_of(traced.graph.as_graph_def())
    if not chunks.is_faithful_to(traced.graph) or any(n.op in _BRANCHES for n in nodes):
        return looped()
    mapped = tf.function(lambda: tf_internals.vectorized_map(traced, tensors), autograph=False)
    try:
        together = mapped.get_concrete_function()
    except Exception:  # The vectorizer fails in many ways.
        return looped()
    return tf.nest.flatten(tf.cond(tf.shape(tensors[0])[0] > 1, together, looped))

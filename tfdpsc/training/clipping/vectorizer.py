"""TensorFlow's vectoriser, and the graphs on which it would be wrong or mix units.

It lays all units' segments end to end, unchecked. An index past one unit's last segment, which XLA
lets through, would then write into the next unit's gradient.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

from tfdpsc.models.keras_internals.operations import nodes_of

_CONFINED = "tfdpsc_confined_segments"
_STOCK_BATCH_PRODUCT = pfor._pfor_converter_registry["BatchMatMulV2"]


def mapped(function: Callable[[Any], Any], chunk: Any) -> Any:
    converters = pfor._pfor_converter_registry
    converters["BatchMatMulV2"] = _batch_product
    try:
        return tf.vectorized_map(function, chunk, warn=False)
    finally:
        converters["BatchMatMulV2"] = _STOCK_BATCH_PRODUCT


def _batch_product(node: Any) -> Any:
    """Multiplies by one shared matrix without broadcasting it.

    For [units, 1, m, k] times [k, n], oneDNN gives wrong values and writes out of bounds.
    """
    (left, _, _), (right, is_stacked, _) = node.inputs
    if is_stacked or right.shape.rank is None or right.shape[:-2].num_elements() != 1:
        return _STOCK_BATCH_PRODUCT(node)
    node.expanddim_inputs_for_broadcast()
    left, right = node.input(0)[0], tf.reshape(right, tf.shape(right)[-2:])
    left = tf.linalg.matrix_transpose(left) if node.get_attr("adj_x") else left
    right = tf.transpose(right) if node.get_attr("adj_y") else right
    return pfor.wrap(tf.tensordot(left, right, 1), True)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the pages that the vectoriser logs for a failure that a next attempt makes good."""
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def densified(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Makes a gather's gradient dense, without the rows whose indices are out of range."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = tf.cast(gradient.dense_shape[0], gradient.indices.dtype)
    indices = tf.where(gradient.indices < rows, gradient.indices, -1)
    return tf.math.unsorted_segment_sum(gradient.values, indices, rows, name=_CONFINED)


def is_faithful_to(graph: tf.Graph) -> bool:
    """Whether one unit's graph may be vectorised. Otherwise the units run one by one."""
    confined = {op.name for op in graph.get_operations() if _is_confined(op)}
    definition = graph.as_graph_def()
    kept = [node for node in definition.node if node.name not in confined]
    rest = tf.compat.v1.GraphDef(node=kept, library=definition.library)
    return not any(map(_is_mishandled, nodes_of(rest)))


def _is_confined(op: tf.Operation) -> bool:
    if not op.type.startswith("UnsortedSegment"):
        return False
    if _CONFINED in op.name:
        return True
    indices, count = map(tf.get_static_value, op.inputs[1:])
    return indices is not None and count is not None and bool((indices < count).all())


def _is_mishandled(node: Any) -> bool:
    """It also drops a padding's value, and fails on a loop's own gradient."""
    if node.op == "ZerosLike":
        return node.attr["T"].type == tf.variant.as_datatype_enum
    return node.op == "PadV2" or "Segment" in node.op

"""Tells whether `tf.vectorized_map` would keep units apart in a graph, and compute it rightly.

It lays all units' segments end to end, unchecked. An index past one unit's last segment, which XLA
lets through, would then write into the next unit's gradient. Guarantee: a graph passes only if each
of its segment operations has indices that are known to be in range.
"""

from typing import Any

import tensorflow as tf

from tfdpsc.models.tf_internals import nodes_of

_CONFINED = "tfdpsc_confined_segments"
# The length of their result follows the text, and the vectorizer stacks results of one length.
_RAGGED = ("StringSplit", "StringNGrams", "UnicodeDecode")


def densified(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Makes a gather's gradient dense, without the rows whose indices are out of range."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = tf.cast(gradient.dense_shape[0], gradient.indices.dtype)
    indices = tf.where(gradient.indices < rows, gradient.indices, -1)
    return tf.math.unsorted_segment_sum(gradient.values, indices, rows, name=_CONFINED)


def is_faithful_to(graph: tf.Graph) -> bool:
    """Whether one unit's graph may be vectorized. Otherwise the units run one by one."""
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
    """The vectorizer also drops a padding's value, and fails on a loop's own gradient."""
    if node.op == "ZerosLike":
        return node.attr["T"].type == tf.variant.as_datatype_enum
    return node.op == "PadV2" or "Segment" in node.op or node.op.startswith(_RAGGED)

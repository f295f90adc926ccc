"""Looks through the operations of a traced TensorFlow graph."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

USE_KERAS_DRAWS = "Use keras.layers.Dropout, or keras.random with a SeedGenerator of the layer."
_GENERATORS = ("Rng", "StatefulRandom", "StatefulStandard", "StatefulTruncated", "StatefulUniform")


def nodes_of(definition: tf.compat.v1.GraphDef) -> list[Any]:
    """Lists a graph's nodes, with those of its loops, branches and functions."""
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def foreign_draws(graph: tf.Graph) -> list[str]:
    """Names the operations that draw from one of TensorFlow's own generators.

    Keras's draws can be keyed by the unit. These follow a row's place in the batch, and repeat
    under XLA or after a seed, so one more record would change every later record's gradient.
    """
    return sorted({node.op for node in nodes_of(graph.as_graph_def()) if _draws(node)})


def _draws(node: Any) -> bool:
    if node.op.startswith("CudnnRNN"):  # It has a seed even where it drops nothing.
        return node.attr["dropout"].f > 0
    definition = op_def_registry.get(node.op)
    has_seed = definition is not None and any(attr.name == "seed" for attr in definition.attr)
    return has_seed or node.op.startswith((*_GENERATORS, "NonDeterministic"))

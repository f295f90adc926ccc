"""Looks through the operations of traced TensorFlow graphs, and reaches into their functions."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import convert_to_constants, op_def_registry

USE_KERAS_DRAWS = "Use keras.layers.Dropout, or keras.random with a SeedGenerator of the layer."
_GENERATORS = ("Rng", "StatefulRandom", "StatefulStandard", "StatefulTruncated", "StatefulUniform")


def nodes_of(definition: tf.compat.v1.GraphDef) -> list[Any]:
    """Lists a graph's nodes, with those of its loops, branches and functions."""
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def definition_of(name: str) -> Any:
    """Gives an operation's `OpDef`, or None for the name of one of a graph's own functions."""
    return op_def_registry.get(name)


def with_constant_variables(function: Any) -> Any:
    """Gives a concrete function in which variables are constants, and calls are inlined."""
    return convert_to_constants.convert_variables_to_constants_v2(
        function, lower_control_flow=False, aggressive_inlining=True
    )


def call_unchecked(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a concrete function on flat tensors, without matching them against its signature."""
    return function.inference_fn.call_flat(*arguments, *function.captured_inputs)


def handle_of(resource: Any) -> tf.Tensor | None:
    """Gives a lookup table's handle if it has one. The public property would create it."""
    return getattr(resource, "_resource_handle", None)


def foreign_draws(graph: tf.Graph) -> list[str]:
    """Names the operations that draw from one of TensorFlow's own generators.

    Keras's draws can be keyed by the unit. These follow a row's place in the batch, and repeat
    under XLA or after a seed, so one more record would change every later record's gradient.
    """
    return sorted({node.op for node in nodes_of(graph.as_graph_def()) if _draws(node)})


def _draws(node: Any) -> bool:
    if node.op.startswith("CudnnRNN"):  # It has a seed even where it drops nothing.
        return node.attr["dropout"].f > 0
    definition = definition_of(node.op)
    has_seed = definition is not None and any(attr.name == "seed" for attr in definition.attr)
    return has_seed or node.op.startswith((*_GENERATORS, "NonDeterministic"))

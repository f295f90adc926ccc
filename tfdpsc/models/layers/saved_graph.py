"""A trainable form of a SavedModel that holds a TensorFlow graph but no usable Keras layers."""

import base64
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from tfdpsc import runtime
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.models.tf_internals import definition_of, nodes_of, with_constant_variables

_CONTROL = ("If", "While", "Case", "StatefulPartitionedCall", "Assert")
_FOR_LOADING = (
    *("VarHandleOp", "ReadVariableOp", "VarIsInitializedOp", "ResourceGather"),
    *("RestoreV2", "SaveV2", "MergeV2Checkpoints", "DisableCopyOnRead", "ShardedFilename"),
)
_IN_MEMORY = (
    *("Assign", "Random", "Truncated", "Cudnn"),
    *("IteratorGetNext", "HashTable", "LookupTable"),
)
_REACHES_OUTSIDE = re.compile("PyFunc|File|Print|Debug|ImmutableConst|Save|Restore")
_KERNEL_OPS = ("Conv2D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum")


@keras.saving.register_keras_serializable(package="tfdpsc")
class SavedGraph(keras.layers.Layer):
    """A graph of stateless operations whose former variables are this layer's weights.

    Args:
        graph: A GraphDef in base64.
        source: The name of its input tensor.
        target: The name of its output tensor.
        slots: (tensor name, shape, dtype, trainable) for each weight.
    """

    def __init__(self, graph: str, source: str, target: str, slots: list[Any], **kwargs: Any):
        super().__init__(**kwargs)
        definition = tf.compat.v1.GraphDef.FromString(base64.b64decode(graph))
        if names := _impure(nodes_of(definition), _CONTROL):
            raise InputError(
                f"The SavedModel's graph keeps state or reaches outside itself, with "
                f"{', '.join(names)}. Save the model as a .keras file instead."
            )
        settings = {"graph": graph, "source": source, "target": target, "slots": slots}
        self._settings = lambda: settings  # hidden from Keras' tracking, which rewrites lists
        self.values = [
            self.add_weight(shape, "zeros", dtype, trainable=trainable, name=f"weight_{index}")
            for index, (_, shape, dtype, trainable) in enumerate(slots)
        ]
        names = [source, *(slot[0] for slot in slots)]
        before = next((n.input[0] for n in definition.node if n.op in _KERNEL_OPS), source)
        self._compute = _function(definition, names, target)
        self._before_kernel = _function(definition, names, _tensor_name(before))
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._compute(inputs, *map(tf.convert_to_tensor, self.values))

    def first_kernel_input(self, inputs: tf.Tensor) -> tf.Tensor:
        """Gives what reaches the first convolution or matrix product."""
        return self._before_kernel(inputs, *map(tf.convert_to_tensor, self.values))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self._settings()}


def require_harmless(folder: Path) -> None:
    """Refuses a SavedModel whose graph could touch files or call Python when it is loaded."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    allowed = _CONTROL + _FOR_LOADING + _IN_MEMORY
    nodes = [node for meta in saved.meta_graphs for node in nodes_of(meta.graph_def)]
    if names := _impure(nodes, allowed):
        raise InputError(
            f"{folder} uses operations that can act outside the model: {', '.join(names)}. Pass "
            "--trust_code if you trust its author."
        )


def load_saved_graph(folder: Path) -> keras.Model:
    """Wraps a SavedModel's serving function, with its last matrix product as a Dense layer."""
    loaded = tf.saved_model.load(str(folder))
    signatures = loaded.signatures
    function: Any = signatures.get("serving_default") or next(iter(signatures.values()), None)
    specs = tf.nest.flatten(function.structured_input_signature) if function else []
    if len(specs) != 1 or len(function.outputs) != 1 or specs[0].shape[:1] != [None]:
        raise InputError(
            f"{folder} needs a serving signature with one input, for any number of rows, and one "
            "output. Export it again that way, or save the model as a .keras file."
        )
    frozen = with_constant_variables(function)
    definition = frozen.graph.as_graph_def()
    by_handle = {id(variable.handle): variable for variable in function.variables}
    variables = {
        inner.op.name: by_handle[id(outer)]
        for outer, inner in function.graph.captures
        if id(outer) in by_handle
    }
    target, dense, dense_variables = _last_dense(definition, frozen.outputs[0].op.name, variables)
    source = frozen.inputs[0].op.name
    definition = _needed_part(definition, source, target, variables)
    used = {node.name: variables[node.name] for node in definition.node if node.name in variables}
    layer = SavedGraph(
        base64.b64encode(definition.SerializeToString()).decode(),
        f"{source}:0",
        _tensor_name(target),
        [[f"{name}:0", list(v.shape), v.dtype.name, v.trainable] for name, v in used.items()],
        name="saved_graph",
    )
    for weight, variable in zip(layer.values, used.values(), strict=True):
        weight.assign(variable.numpy())
    inputs = keras.Input(tuple(specs[0].shape[1:]), dtype=specs[0].dtype.name, name="inputs")
    model = keras.Model(inputs, dense(layer(inputs)) if dense else layer(inputs), name="imported")
    if dense:
        dense.set_weights([variable.numpy() for variable in dense_variables])

    rows = probing.probe_rows(inputs, 4)
    [name] = function.structured_input_signature[1]
    [expected] = function(**{name: rows}).values()
    if not probing.agree(probing.run(model, rows), np.asarray(expected)):
        raise InputError(
            f"{folder} predicts differently once it is converted. Save it as a .keras file."
        )
    return model


def _last_dense(
    definition: Any, output: str, variables: dict[str, Any]
) -> tuple[str, keras.Layer | None, list[Any]]:
    """Gives the input, a Keras counterpart and the variables of a final Dense layer, if any."""
    nodes = {node.name: node for node in definition.node}

    def origin(name: str) -> Any:
        node = nodes[name.split(":")[0]]
        return origin(node.input[0]) if node.op == "Identity" else node

    node, activation, weights = origin(output), None, []
    if node.op in ("Softmax", "Sigmoid"):
        node, activation = origin(node.input[0]), node.op.lower()
    if node.op in ("BiasAdd", "AddV2") and origin(node.input[1]).name in variables:
        node, weights = origin(node.input[0]), [variables[origin(node.input[1]).name]]
    if node.op != "MatMul" or origin(node.input[1]).name not in variables:
        return output, None, []
    weights.insert(0, variables[origin(node.input[1]).name])
    units = weights[0].shape[1]
    transposed = node.attr["transpose_a"].b or node.attr["transpose_b"].b
    if transposed or any(bias.shape != [units] for bias in weights[1:]):
        return output, None, []
    dense = keras.layers.Dense(
        units, activation, len(weights) > 1, trainable=weights[0].trainable, name="last_dense"
    )
    return node.input[0], dense, weights


def _needed_part(definition: Any, source: str, target: str, variables: dict[str, Any]) -> Any:
    """Keeps what `target` depends on, with placeholders for the variables' values."""
    for node in definition.node:
        # Control edges only ordered the reads of variables.
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.device = ""
        node.attr.pop("_XlaMustCompile", None)
        if node.name in variables:
            node.op = "Placeholder"
            del node.attr["value"]
            node.attr["shape"].shape.CopyFrom(variables[node.name].shape.as_proto())
    with runtime.logger_silenced("tensorflow"):  # It calls this deprecated, and has no successor.
        return tf.compat.v1.graph_util.extract_sub_graph(definition, [source, target.split(":")[0]])


def _function(definition: Any, inputs: list[str], output: str) -> Any:
    def compute(*values: tf.Tensor) -> tf.Tensor:
        mapping = dict(zip(inputs, values, strict=True))
        if output in mapping:
            return mapping[output]
        return tf.graph_util.import_graph_def(definition, mapping, [output])[0]

    # A plain callable, which Keras does not track.
    return functools.partial(tf.function(compute, autograph=False, reduce_retracing=True))


def _tensor_name(name: str) -> str:
    return name if ":" in name else f"{name}:0"


def _impure(nodes: Iterable[Any], allowed: tuple[str, ...]) -> list[str]:
    """Names the operations with state or side effects, but for those that start as `allowed`."""
    known = filter(None, map(definition_of, {n.op for n in nodes if not n.op.startswith(allowed)}))
    return sorted(op.name for op in known if op.is_stateful or _REACHES_OUTSIDE.search(op.name))

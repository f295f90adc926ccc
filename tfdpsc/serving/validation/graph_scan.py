"""Finds what TensorFlow Serving cannot run by reading an export, its whole function library too."""

from typing import Any

from tfdpsc.data.schema import Schema
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.serving import signatures
from tfdpsc.serving.signatures import MUST_COMPILE

_CALLBACKS = frozenset(("PyFunc", "PyFuncStateless", "EagerPyFunc"))


def graph_problems(meta_graph: Any) -> list[str]:
    """Lists the operations that the stock server lacks."""
    graph, problems = meta_graph.graph_def, []
    nodes = nodes_of(graph)
    operations = {node.op for node in nodes}
    if found := sorted(operations & _CALLBACKS):
        problems.append(
            f"The model calls back into Python ({', '.join(found)}), which a server cannot do. "
            "Replace tf.py_function and tf.numpy_function with TensorFlow operations."
        )
    if found := sorted(name for name in operations if name.lstrip("_").startswith("Xla")):
        problems.append(
            f"The model uses XLA operations ({', '.join(found)}), and the stock server has no "
            "XLA. Build it from plain TensorFlow operations, and not through jax2tf."
        )
    if found := sorted(name for name in operations if name.startswith("Cudnn")):
        problems.append(
            f"The model uses cuDNN operations ({', '.join(found)}), which a server without a GPU "
            "cannot run. Give its recurrent layers use_cudnn=False, or use --device=cpu."
        )
    parts = (*nodes, *graph.library.function)
    if any(MUST_COMPILE in part.attr and part.attr[MUST_COMPILE].b for part in parts):
        problems.append(
            "A function in the export must be compiled, and the stock server has no XLA. Remove "
            "jit_compile=True from the model's code."
        )
    return problems


def signature_problems(meta_graph: Any, schema: Schema) -> list[str]:
    """Lists missing signatures, wrong names, and tensors that the server could not batch."""
    expected = {
        signatures.DEFAULT: (
            set(signatures.by_name(schema.synthetic_inputs(1))),
            signatures.OUTPUTS,
        ),
        signatures.SCORE: ({signatures.SCORE}, ("accepted",)),
    }
    expected |= dict.fromkeys(signatures.retyped_columns(schema), expected[signatures.DEFAULT])
    if encoded := signatures.encoded_signature(schema):
        expected[encoded] = ({encoded}, signatures.OUTPUTS)
    problems = []
    for name, (inputs, outputs) in expected.items():
        signature = meta_graph.signature_def.get(name)
        if signature is None:
            problems.append(f"The export has no signature {name}.")
        elif (set(signature.inputs), set(signature.outputs)) != (inputs, set(outputs)):
            problems.append(
                f"The signature {name} takes {sorted(signature.inputs)} and gives "
                f"{sorted(signature.outputs)}, not {sorted(inputs)} and {sorted(outputs)}."
            )
        else:
            problems.extend(
                f"In the signature {name}, {key} has no batch axis, so the server cannot batch it."
                for key, tensor in (*signature.inputs.items(), *signature.outputs.items())
                if [dim.size for dim in tensor.tensor_shape.dim[:1]] != [-1]
            )
    return problems

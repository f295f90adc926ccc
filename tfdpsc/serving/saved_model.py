"""Writes a SavedModel that holds the preprocessing, the scoring and the decision rule."""

import errno
import gc
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf import saved_model_pb2

from tfdpsc import files
from tfdpsc.models.input_spec import graph_on_inputs, input_spec
from tfdpsc.models.layers import cell_parsing
from tfdpsc.models.settings import image_shape
from tfdpsc.models.tf_internals import handle_of, nodes_of, save_unwrapped
from tfdpsc.selection.rules import Rule, accepts
from tfdpsc.selection.scores import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import decoding, signatures, synthetic

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Keras demands XLA for grouped convolutions, and the server lacks it. Validation shows whether the
# plain kernels can do the work. The others describe the machine, or repeat a name.
_DROPPED = ("_XlaMustCompile", "config_proto", "debug_name")
# Each operation, with the position of its input that holds the images.
_IMAGE_INPUT = {
    **dict.fromkeys(("Conv2D", "Conv3D", "DepthwiseConv2dNative"), 0),
    **dict.fromkeys(("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D"), 0),
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 2),  # Input 0 is a shape.
}
_LAYOUTS = {b"NCHW": b"NHWC", b"NCDHW": b"NDHWC"}
_BY_AXIS = ("strides", "dilations", "ksize", "explicit_paddings")
_Outputs = dict[str, tf.Tensor]


def write_saved_model(selector: Selector, method: Method, rule: Rule, folder: Path) -> None:
    """Writes the signatures, the variables that they read, the schema and warm-up requests.

    Raises:
        OSError: With ENOSPC, if the disk is full.
    """
    try:
        save_signatures(_signatures(selector, method, rule), folder)
        (folder / signatures.SCHEMA_PATH).parent.mkdir(exist_ok=True)
        files.write_json(folder / signatures.SCHEMA_PATH, selector.schema.to_json())
        synthetic.write_requests(selector.schema, folder)
    except tf.errors.OpError as error:
        if any(os.strerror(code) in error.message for code in _DISK_FULL):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        raise


def save_signatures(functions: dict[str, Any], folder: Path) -> None:
    """Saves `traced` functions with what they capture, and nothing else."""
    # A module that held the Keras models would ship every weight, and would load in Python only
    # to fail in the C++ runtime.
    module = tf.Module()
    module.kept = _captured(functions.values())
    # A server needs no gradients, and tracing them takes time.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    save_unwrapped(module, str(folder), functions, options)
    rewrite(folder)


def traced(function: Callable[[Any], _Outputs], spec: Any) -> Any:
    """Returns a signature, which takes a tensor or each of a dict's by the name of its spec."""

    def by_keyword(**inputs: tf.Tensor) -> _Outputs:
        return function(inputs if isinstance(spec, dict) else inputs[spec.name])

    named = {part.name: part for part in tf.nest.flatten(spec)}
    return tf.function(by_keyword, autograph=False).get_concrete_function(**named)


def _signatures(selector: Selector, method: Method, rule: Rule) -> dict[str, Any]:
    schema, spec = selector.schema, input_spec(selector.schema)

    def decided(inputs: Any, is_readable: tf.Tensor) -> _Outputs:
        return selector.decide(inputs, method, rule, tf.reshape(is_readable, [-1]))

    # Traced once, so that the signatures share one copy of the model's graph.
    decide = graph_on_inputs(decided, schema, tf.TensorSpec(None, tf.bool))

    def from_raw(inputs: Any) -> _Outputs:
        return decide(cell_parsing.from_retyped(inputs, schema) if schema.columns else inputs, True)

    @tf.function(autograph=False)
    def from_bytes(contents: tf.Tensor) -> _Outputs:
        if schema.columns:
            return decide(*decoding.parse_examples(contents, schema.columns))
        shape = image_shape(schema.input_shape)
        pixels = decoding.decode_pictures(contents, shape, schema.pixel_window)
        return decide(tf.reshape(pixels, [-1, *schema.input_shape]), True)

    def for_bulk(contents: tf.Tensor) -> _Outputs:
        answers = from_bytes(contents)
        marks = {k: tf.cast(v, tf.int64) for k, v in answers.items() if v.dtype == tf.bool}
        return answers | marks | {"label": answers["label"][:, None]}

    def from_score(score: tf.Tensor) -> _Outputs:
        return {"accepted": accepts(score, rule.threshold)}

    functions = {
        signatures.DEFAULT: traced(from_raw, spec),
        signatures.SCORE: traced(from_score, tf.TensorSpec([None], name=signatures.SCORE)),
    }
    if name := signatures.encoded_signature(schema):
        functions[name] = traced(from_bytes, tf.TensorSpec([None], tf.string, name))
    if schema.columns:
        functions[signatures.BULK] = traced(for_bulk, tf.TensorSpec([None], tf.string, name))
        logits = traced(lambda inputs: {"logits": selector.logits(inputs, method)}, spec)
        functions[signatures.LOGITS] = logits
    for name, dtypes in signatures.retyped_columns(schema).items():
        retyped = {key: tf.TensorSpec([None], dtype, key) for key, dtype in dtypes.items()}
        functions[name] = traced(from_raw, spec | retyped)
    return functions


def _captured(functions: Collection[Any]) -> list[Any]:
    """Finds the variables and lookup tables that the functions read, in the order of first use."""
    handles = [t for f in functions for t in f.captured_inputs if t.dtype == tf.resource]
    owners = {id(variable.handle): variable for f in functions for variable in f.variables}
    if any(id(handle) not in owners for handle in handles):
        # A handle does not know its owner, and an imported layer may keep that anywhere, even in
        # a closure.
        owners |= {
            id(handle_of(candidate)): candidate
            for candidate in gc.get_objects()
            if issubclass(type(candidate), tf.saved_model.experimental.TrackableResource)
        }
    return [owners[key] for key in dict.fromkeys(map(id, handles)) if key in owners]


def rewrite(folder: Path) -> None:
    """Rewrites a SavedModel so that its bytes say nothing of the process that wrote it.

    TensorFlow names functions after a counter of all that the process has done, as in
    `__inference_decide_2979`, and that counter has counted work on the exact data. Here every
    function, argument and operation is named by its position instead.
    """
    path = folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    (meta_graph,) = saved.meta_graphs
    graph = meta_graph.graph_def
    _name_functions(graph, meta_graph.object_graph_def)
    for function in graph.library.function:
        for node in list(function.node_def):
            layout = node.attr["data_format"].s if "data_format" in node.attr else None
            if node.op in _IMAGE_INPUT and layout in _LAYOUTS:
                _put_channels_last(function, node)
        _name_contents(function)
        for part in (function, *function.arg_attr.values()):
            _drop_notes(part)
    resources: dict[bytes, bytes] = {}
    for node in nodes_of(graph):
        _drop_notes(node)
        node.ClearField("experimental_debug_info")
        if "shared_name" in node.attr and (name := node.attr["shared_name"].s):
            node.attr["shared_name"].s = resources.setdefault(name, b"resource_%d" % len(resources))
    graph.ClearField("debug_info")
    path.write_bytes(saved.SerializeToString(deterministic=True))
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and would be stale.


def _name_functions(graph: Any, objects: Any) -> None:
    """Numbers and orders the functions as they are first called, and drops those that never are."""
    by_name = {function.signature.name: function for function in graph.library.function}
    names: dict[str, str] = {}

    def renamed(name: str) -> str:
        if name in by_name and name not in names:
            names[name] = f"function_{len(names)}"
            visit(by_name[name].node_def)
        return names.get(name, name)

    def visit(nodes: Any) -> None:
        for node in nodes:
            node.op = renamed(node.op)
            for _, value in sorted(node.attr.items()):
                for reference in [value.func] if value.HasField("func") else value.list.func:
                    reference.name = renamed(reference.name)

    visit(graph.node)
    for node in objects.nodes:
        if node.HasField("function"):
            node.function.concrete_functions[:] = [*map(renamed, node.function.concrete_functions)]
        elif node.HasField("bare_concrete_function"):
            bare = node.bare_concrete_function
            bare.concrete_function_name = renamed(bare.concrete_function_name)
    for name in list(objects.concrete_functions):
        objects.concrete_functions[renamed(name)].CopyFrom(objects.concrete_functions[name])
        del objects.concrete_functions[name]
    library = type(graph.library)(function=[by_name[name] for name in names])
    for function, name in zip(library.function, names.values(), strict=True):
        function.signature.name = name
    graph.library.CopyFrom(library)


def _name_contents(function: Any) -> None:
    signature = function.signature
    names = {arg.name: f"input_{n}" for n, arg in enumerate(signature.input_arg)}
    names |= {node.name: f"{node.op}_at_{n}" for n, node in enumerate(function.node_def)}

    def renamed(reference: str) -> str:
        """Takes `argument`, `node:output:index` or `^node`."""
        name, colon, output = reference.removeprefix("^").partition(":")
        return "^" * reference.startswith("^") + names[name] + colon + output

    for part in (*signature.input_arg, *function.node_def):
        part.name = names[part.name]
    for node in function.node_def:
        inputs = [renamed(reference) for reference in node.input]
        controls = sorted(name for name in inputs if name.startswith("^"))
        node.input[:] = [name for name in inputs if not name.startswith("^")] + controls
    results = [renamed(function.ret[arg.name]) for arg in signature.output_arg]
    function.ret.clear()
    for number, (arg, result) in enumerate(zip(signature.output_arg, results, strict=True)):
        arg.name = f"output_{number}"
        function.ret[arg.name] = result
    signature.control_output[:] = sorted(map(renamed, function.control_ret.values()))
    function.control_ret.clear()
    function.control_ret.update({name: name for name in signature.control_output})


def _drop_notes(part: Any) -> None:
    """Attributes that start with `_` are notes for the tracer. Those that hold text hold names."""
    for key in list(part.attr):
        if key in _DROPPED or (key.startswith("_") and (part.attr[key].s or part.attr[key].list.s)):
            del part.attr[key]


def _put_channels_last(function: Any, node: Any) -> None:
    """Puts an operation between two transposes, since a stock CPU kernel has no channels first."""
    first, position, inputs = node.attr["data_format"].s, _IMAGE_INPUT[node.op], list(node.input)
    order = [first.index(axis) for axis in _LAYOUTS[first]]
    int32, float32 = (AttrValue(type=dtype.as_datatype_enum) for dtype in (tf.int32, tf.float32))
    dtype = node.attr.get("T", float32)

    def add(name: str, op: str, *inputs: str, **attr: Any) -> str:
        function.node_def.add(name=f"{node.name}/{name}", op=op, input=inputs, attr=attr)
        return f"{node.name}/{name}:{'y' if op == 'Transpose' else 'output'}:0"

    def constant(name: str, axes: Any) -> str:
        value = AttrValue(tensor=tf.make_tensor_proto(np.int32(axes)))
        return add(name, "Const", dtype=int32, value=value)

    to_last, to_first = constant("to_last", order), constant("to_first", np.argsort(order))
    inputs[position] = add("in", "Transpose", inputs[position], to_last, T=dtype)
    if position:
        inputs[0] = add("shape", "Gather", inputs[0], to_last, Tparams=int32, Tindices=int32)
    node.attr.pop("_output_shapes", None)
    node.attr["data_format"].s = _LAYOUTS[first]
    for values in (node.attr[key].list.i for key in _BY_AXIS if key in node.attr):
        values[:] = np.reshape(values, (len(order), len(values) // len(order)))[order].ravel()
    back = add("out", "Transpose", add("last", node.op, *inputs, **node.attr), to_first, T=dtype)
    # The node keeps its name, and Identity's output has the same name too, so its readers stay.
    node.CopyFrom(type(node)(name=node.name, op="Identity", input=[back], attr={"T": dtype}))

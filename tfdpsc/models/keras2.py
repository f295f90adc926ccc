"""The conversion of a Keras 2 model, layer by layer, to Keras 3."""

import inspect
import json
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras import ops
from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

from tfdpsc.errors import InputError
from tfdpsc.models import graph, probing
from tfdpsc.models.stored import objects_in

_MODELS = ("Sequential", "Functional", "Model")
_PARTS = (keras.layers, keras.initializers, keras.regularizers, keras.constraints)
_CONFIG_ONLY = ("TensorShape", "TFOpLambda", "Policy", "__tuple__", "__numpy__", "function")


# TensorFlow functions that were applied directly to a layer's output.
_OPERATIONS: dict[str, Any] = {
    "__operators__.add": lambda x, y: ops.add(x, y),
    "math.add": lambda x, y: ops.add(x, y),
    "math.subtract": lambda x, y: ops.subtract(x, y),
    "math.multiply": lambda x, y: ops.multiply(x, y),
    "math.truediv": lambda x, y: ops.divide(x, y),
    "math.reduce_mean": ops.mean,
    "math.reduce_max": ops.max,
    "math.reduce_sum": ops.sum,
    "math.sigmoid": ops.sigmoid,
    "math.tanh": ops.tanh,
    "nn.relu": ops.relu,
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "cast": lambda x, dtype: ops.cast(x, tf.as_dtype(dtype).name),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
}


def saved_config(metadata: Path) -> list[dict[str, Any]]:
    """Reads the layers' configs from a SavedModel's keras_metadata.pb."""
    nodes = SavedMetadata.FromString(metadata.read_bytes()).nodes
    parts = [json.loads(node.metadata) for node in nodes if node.identifier != "_tf_keras_metric"]
    return [{key: part.get(key) for key in ("class_name", "config")} for part in parts]


def unconvertible(config: Any) -> list[str]:
    """Names the parts of a Keras 2 config that have no counterpart in Keras 3."""
    names = []
    for entry in objects_in(config):
        name = entry["class_name"]
        if name == "TFOpLambda" and entry["config"]["function"] not in _OPERATIONS:
            names.append(f"tf.{entry['config']['function']}")
        elif name not in _MODELS + _CONFIG_ONLY and not any(hasattr(p, name) for p in _PARTS):
            names.append(name)
    return list(dict.fromkeys(names))


def load(path: Path, config: Any, trusted: bool) -> keras.Model:
    """Loads a .h5 file, a .keras file or a SavedModel, and checks the converted predictions."""
    cure = "Save it as a SavedModel with tf.saved_model.save(), or pass --model=module:function."
    if names := unconvertible(config):
        raise InputError(f"{path} has parts that Keras 3 lacks: {', '.join(names)}. {cure}")
    with tf_keras.utils.custom_object_scope({"tf": tf}):  # for lambdas
        old = tf_keras.models.load_model(str(path), compile=False, safe_mode=not trusted)
    done: dict[Any, Any] = {}
    new = _convert(old, done)
    for pair in done.items():
        _copy_weights(*pair)
    if old.inputs:
        rows = probing.probe_rows(list(new.inputs), old.inputs[0].shape[0] or 4)
        expected = tf.nest.flatten(old(rows if len(rows) > 1 else rows[0], training=False))
        actual = probing.run(new, keras.tree.pack_sequence_as(graph.inputs_of(new), rows))
        if not all(map(probing.agree, keras.tree.flatten(actual), expected)):
            raise InputError(f"{path} predicts differently in Keras 3. {cure}")
    return new


def _convert(old: Any, done: dict[Any, Any]) -> Any:
    """Gives the counterpart of a layer or a model. `done` keeps it, for one that is used twice."""
    if old not in done:
        if isinstance(old, tf_keras.Sequential):
            first = [_input(x) for x in old.inputs or ()]
            rest = [_convert(x, done) for x in old.layers if type(x).__name__ != "InputLayer"]
            done[old] = keras.Sequential(first + rest, name=_name(old))
        else:
            done[old] = _functional(old, done) if isinstance(old, tf_keras.Model) else _layer(old)
    return done[old]


def _input(old: Any, name: str | None = None) -> Any:
    return keras.Input(batch_shape=tuple(old.shape), dtype=old.dtype.name, name=name)


def _functional(old: Any, done: dict[Any, Any]) -> keras.Model:
    inputs = [_input(x, name) for x, name in zip(old.inputs, old.input_names, strict=True)]
    known = dict(zip(map(id, old.inputs), inputs, strict=True))
    for node in graph.steps_of(old):
        arguments = node.call_args, node.call_kwargs
        args, kwargs = tf.nest.map_structure(lambda x: known.get(id(x), x), arguments)
        kwargs.pop("name", None)
        is_bare = type(node.layer).__name__ == "TFOpLambda"
        operation = _OPERATIONS[node.layer.symbol] if is_bare else _convert(node.layer, done)
        results = keras.tree.flatten(operation(*args, **kwargs))
        known.update(zip(map(id, tf.nest.flatten(node.outputs)), results, strict=True))
    outputs = [known[id(x)] for x in old.outputs]
    named = inputs[0] if len(inputs) == 1 else {x.name: x for x in inputs}
    return graph.assemble(named, outputs[0] if len(outputs) == 1 else outputs, _name(old))


def _name(old: Any) -> str:
    return old.name.replace("/", "_")


def _layer(old: Any) -> keras.Layer:
    if isinstance(old, tf_keras.layers.Lambda):
        return keras.layers.Lambda(old.function, arguments=old.arguments, name=_name(old))
    cls = getattr(keras.layers, type(old).__name__)
    accepted = {name for c in cls.__mro__ for name in inspect.signature(c.__init__).parameters}
    if "Depthwise" in cls.__name__ or "Separable" in cls.__name__ or "Transpose" in cls.__name__:
        accepted = {*inspect.signature(cls.__init__).parameters, "trainable"}
    settings = {}
    for key, value in old.get_config().items():
        if key not in accepted or key in ("dtype", "name"):
            continue
        is_forward = key == "layer" and hasattr(old, "forward_layer")
        attribute = getattr(old, "forward_layer" if is_forward else key, None)
        if isinstance(attribute, tf_keras.layers.Layer):
            value = _convert(attribute, {})
        elif isinstance(value, dict) and "class_name" in value:
            value = _part(value)
        elif key == "axis" and isinstance(value, list | tuple):
            value = value[0] if len(value) == 1 else list(value)
        settings[key] = value
    if isinstance(old, tf_keras.layers.LeakyReLU):
        settings["negative_slope"] = float(old.alpha)
    if hasattr(old, "get_vocabulary"):
        settings["vocabulary"] = old.get_vocabulary()
    # A SavedModel keeps activity regularizers outside some layers' configs.
    new = cls(**settings, name=_name(old))
    if old.activity_regularizer is not None and new.activity_regularizer is None:
        new.activity_regularizer = keras.regularizers.L2()  # only so that it is refused
    return new


def _part(entry: dict[str, Any]) -> Any:
    """Converts an initializer, a regularizer or a constraint."""
    cls = next(getattr(p, entry["class_name"]) for p in _PARTS if hasattr(p, entry["class_name"]))
    return cls(**{key: value for key, value in entry["config"].items() if key != "dtype"})


def _copy_weights(old: Any, new: keras.Layer) -> None:
    if isinstance(old, tf_keras.Model) or hasattr(old, "get_vocabulary") or not old.weights:
        return
    # Both versions make weights in the same order, but list frozen ones in different places.
    trainable = old.trainable
    old.trainable = new.trainable = True
    for source, target in zip(old.weights, new.weights, strict=True):
        target.assign(tf.cast(source, target.dtype))
    old.trainable = new.trainable = trainable
    if isinstance(new, keras.layers.Normalization):
        new.finalize_state()

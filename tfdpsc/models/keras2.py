"""The conversion of a Keras 2 model, layer by layer, to Keras 3."""

import inspect
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from keras import ops

from tfdpsc.errors import InputError
from tfdpsc.models import graph, loading, probing
from tfdpsc.models.stored import objects_in

_MODELS = ("Sequential", "Functional", "Model")
_PARTS = (keras.layers, keras.initializers, keras.regularizers, keras.constraints)
_CONFIG_ONLY = ("TensorShape", "TFOpLambda", "Policy", "__tuple__", "__numpy__", "function")


def _reduction(reduce: Any) -> Any:
    return lambda x, axis=None, keepdims=False: reduce(x, axis=axis, keepdims=keepdims)


# TensorFlow functions that were applied directly to a layer's output.
_OPERATIONS = {
    "__operators__.add": lambda x, y: ops.add(x, y),
    "math.add": lambda x, y: ops.add(x, y),
    "math.subtract": lambda x, y: ops.subtract(x, y),
    "math.multiply": lambda x, y: ops.multiply(x, y),
    "math.truediv": lambda x, y: ops.divide(x, y),
    "math.reduce_mean": _reduction(ops.mean),
    "math.reduce_max": _reduction(ops.max),
    "math.reduce_sum": _reduction(ops.sum),
    "math.sigmoid": ops.sigmoid,
    "math.tanh": ops.tanh,
    "nn.relu": ops.relu,
    "nn.softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "cast": lambda x, dtype: ops.cast(x, tf.as_dtype(dtype).name),
    "concat": lambda values, axis: ops.concatenate(values, axis),
    "expand_dims": lambda x, axis: ops.expand_dims(x, axis),
}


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


def load_keras2(path: Path, config: Any, trusted: bool) -> keras.Model:
    """Loads a .h5 file, a .keras file or a SavedModel, and checks the converted predictions."""
    if names := unconvertible(config):
        raise InputError(
            f"{path} is a Keras 2 model with parts that Keras 3 lacks: {', '.join(names)}. Save "
            "it as a SavedModel and pass that folder, or build it in Keras 3 and pass "
            "--model=module:function."
        )
    with loading.guarded(config, path, trusted):
        with tf_keras.utils.custom_object_scope({"tf": tf}):  # for lambdas
            old = tf_keras.models.load_model(str(path), compile=False, safe_mode=not trusted)
        new = _convert(old, {})
        if old.inputs:
            rows = probing.probe_rows(list(new.inputs), old.inputs[0].shape[0] or 4)
            expected = tf.nest.flatten(old(rows if len(rows) > 1 else rows[0], training=False))
            structured = keras.tree.pack_sequence_as(graph.inputs_of(new), rows)
            actual = keras.tree.flatten(probing.run(new, structured))
            if not all(map(probing.agree, actual, expected)):
                raise InputError(
                    f"{path} predicts differently once it is converted to Keras 3. Save it as a "
                    "SavedModel with tf.saved_model.save(), or pass --model=module:function."
                )
    return new


def _convert(old: Any, done: dict[int, Any]) -> Any:
    if id(old) not in done:
        if isinstance(old, tf_keras.Sequential):
            done[id(old)] = _sequential(old, done)
        elif isinstance(old, tf_keras.Model):
            done[id(old)] = _functional(old, done)
        else:
            done[id(old)] = _layer(old)
    return done[id(old)]


def _input(old: Any, name: str | None = None) -> Any:
    return keras.Input(batch_shape=tuple(old.shape), dtype=old.dtype.name, name=name)


def _sequential(old: Any, done: dict[int, Any]) -> keras.Model:
    layers = [layer for layer in old.layers if not isinstance(layer, tf_keras.layers.InputLayer)]
    first = [_input(old.inputs[0])] if old.inputs else []
    new = keras.Sequential(first + [_convert(x, done) for x in layers], name=_name(old))
    for layer in layers:
        _copy_weights(layer, done[id(layer)])
    return new


def _functional(old: Any, done: dict[int, Any]) -> keras.Model:
    inputs = [_input(x, name) for x, name in zip(old.inputs, old.input_names, strict=True)]
    known = dict(zip(map(id, old.inputs), inputs, strict=True))
    for node in graph.nodes_in_order(old):
        args, kwargs = tf.nest.map_structure(
            lambda x: known.get(id(x), x), (node.call_args, node.call_kwargs)
        )
        kwargs.pop("name", None)
        if type(node.layer).__name__ == "TFOpLambda":
            outputs = _OPERATIONS[node.layer.symbol](*args, **kwargs)
        else:
            outputs = _convert(node.layer, done)(*args, **kwargs)
            _copy_weights(node.layer, done[id(node.layer)])
        flat = zip(tf.nest.flatten(node.outputs), keras.tree.flatten(outputs), strict=True)
        known.update({id(before): after for before, after in flat})
    outputs = [known[id(x)] for x in old.outputs]
    return graph.assemble(
        inputs[0] if len(inputs) == 1 else {x.name: x for x in inputs},
        outputs[0] if len(outputs) == 1 else outputs,
        _name(old),
    )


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
        attribute = getattr(old, "forward_layer" if key == "layer" else key, None)
        attribute = getattr(old, key, None) if attribute is None else attribute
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

"""Rewrites of a Keras model that make it fit to train, to serve or to ship.

Each gives a model that shares all other layers, and their variables, with the original.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.errors import InputError
from tfdpsc.models import graph, keras_internals, probing
from tfdpsc.models.keras_internals import fresh_names, layers_in, layers_of_type
from tfdpsc.models.tf_internals import nodes_of

_MOST_GROUPS = 32
_FEWEST_FLAT_UNITS = 8
_CONVOLUTIONS = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
TWO_LOGITS = "two_logits"
_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid, keras.activations.log_softmax)
_TINY = 1e-30


def freeze_batch_norm(model: keras.Model) -> None:
    """Fixes every BatchNormalization layer at its stored statistics, scale and offset."""
    for layer in layers_of_type(model, keras.layers.BatchNormalization):
        layer.trainable = False


def group_batch_norm(model: keras.Model) -> keras.Model:
    """Gives a flat model with GroupNormalization for each trainable BatchNormalization."""
    norms = layers_of_type(model, keras.layers.BatchNormalization)
    swaps = {norm: _group_norm_for(norm) for norm in norms if norm.trainable and norm.built}
    repaired = graph.rebuilt(model, swaps, open_frozen=True)
    if hidden := [layer.name for layer in layers_in(repaired) if layer in swaps]:
        raise InputError(
            f"--batch_norm=group cannot reach {', '.join(hidden)}, inside a custom layer or "
            "model. Pass --batch_norm=freeze, or use GroupNormalization in that code."
        )
    return repaired


def _group_norm_for(old: keras.Layer) -> keras.Layer:
    shape = tuple(old.get_build_config()["input_shape"])
    channels = shape[old.axis]
    # Without positions to average over, a group of one unit would always give zero.
    most = _MOST_GROUPS if len(shape) > 2 else min(_MOST_GROUPS, channels // _FEWEST_FLAT_UNITS)
    shared = ("epsilon", "center", "scale", "beta_regularizer", "gamma_regularizer", "name")
    new = keras.layers.GroupNormalization(
        groups=max(n for n in range(1, max(most, 1) + 1) if channels % n == 0),
        axis=-1 if old.axis == len(shape) - 1 else old.axis,
        **{setting: getattr(old, setting) for setting in shared},
    )
    new.build(shape)
    new.set_weights([v.numpy() for v in (old.gamma, old.beta) if v is not None])
    return new


def without_grouped_convolutions(model: keras.Model) -> keras.Model:
    """Gives a model with the same outputs and one plain convolution for each group.

    Keras runs a grouped one only with XLA, and TensorFlow Serving cannot.
    """
    grouped = [x for x in layers_in(model) if type(x) in _CONVOLUTIONS and x.groups > 1]
    splits = {layer: _by_group(layer) for layer in grouped}
    return graph.rebuilt(model, splits, open_frozen=True) if splits else model


def _by_group(layer: keras.Layer) -> Callable[[Any], Any]:
    count, axis = layer.groups, -1 if layer.data_format == "channels_last" else 1
    config = dict(layer.get_config(), groups=1, filters=layer.filters // count, activation=None)
    parts = [layer.from_config(config | {"name": f"{layer.name}_group_{n}"}) for n in range(count)]

    def convolve(inputs: Any) -> Any:
        outputs = []
        for index, x in enumerate(keras.ops.split(inputs, count, axis)):
            outputs.append(parts[index](x))
            parts[index].set_weights([np.split(w, count, -1)[index] for w in layer.get_weights()])
        return keras.layers.Activation(layer.activation)(keras.layers.Concatenate(axis)(outputs))

    return convolve


def with_centre_crops(model: keras.Model) -> keras.Model:
    """Puts a CenterCrop of the same size after each RandomCrop, which in training does nothing.

    In Keras 3.15 a RandomCrop does not crop in inference, so its images would have two sizes.
    """

    def crop(layer: keras.Layer, x: Any) -> Any:
        return keras.layers.CenterCrop(layer.height, layer.width, layer.data_format)(layer(x))

    crops = {x: functools.partial(crop, x) for x in layers_of_type(model, keras.layers.RandomCrop)}
    return graph.rebuilt(model, crops) if crops else model


@fresh_names()
def in_stock_layers(model: keras.Model) -> keras.Model | None:
    """Gives a model that shares this one's weights and holds no layer of ours.

    That one loads without tfdpsc. Training and serving keep our layers, which are known to keep
    rows apart. Returns None if it holds none already, or one that Keras cannot express. A layer
    that can be expressed has a `stock_call`, which is its `call` for symbolic tensors.
    """
    ours = [layer for layer in layers_in(model) if type(layer).__module__.startswith("tfdpsc.")]
    if not ours or not all(getattr(x, "stock_call", None) and x in model.layers for x in ours):
        return None
    return graph.rebuilt(model, {layer: functools.partial(_spelled_out, layer) for layer in ours})


def _spelled_out(layer: keras.Layer, argument: Any) -> Any:
    output = layer.stock_call(argument)
    # Automatic names would be numbered together with the user's, and show how those count.
    for index, operation in enumerate(reversed(graph.operations_behind(output, argument))):
        operation.name = f"{layer.name}_step_{index}"
    return output


def without_activation(output: Any) -> Any:
    """Gives the symbolic tensor before a final softmax or sigmoid, where the graph shows one."""
    step = graph.origin_of(output)
    operation, sources = step.operation, step.input_tensors
    kind = type(operation).__name__ if type(operation).__module__.startswith("keras.") else None
    squashes = getattr(operation, "activation", None) in _SQUASHING
    if kind == "Dense" and squashes and not operation.lora_enabled:
        return keras_internals.linear_twin(operation)(sources[0])
    is_squash = kind in ("Softmax", "LogSoftmax", "Sigmoid") or (kind == "Activation" and squashes)
    return sources[0] if is_squash and len(sources) == 1 else output


def gives_probabilities(model: keras.Model) -> bool:
    """Whether a functional model's output is still probabilities after `without_activation`."""
    last = graph.origin_of(model.outputs[0]).operation
    if type(last) is keras.layers.Dense and last.activation is keras.activations.linear:
        return False
    rows = probing.probe_rows(graph.inputs_of(model), 16)
    values = np.asarray(probing.run(model, rows)).reshape(16, -1)
    if not ((values >= 0) & (values <= 1)).all():
        return False
    if values.shape[1] > 1:
        return bool(np.allclose(values.sum(axis=1), 1, atol=1e-3))
    # A lone logit can lie in [0, 1] by chance, so look for the sigmoid too.
    traced = tf.function(model, autograph=False).get_concrete_function(rows).graph.as_graph_def()
    return any(node.op == "Sigmoid" for node in nodes_of(traced))


def as_logits(output: Any, probabilities: bool) -> Any:
    """Turns a symbolic output into [rows, classes] logits. A lone logit z becomes (−z/2, z/2)."""
    if len(output.shape) == 1:
        output = keras.ops.expand_dims(output, 1)
    elif len(output.shape) > 2:
        output = keras.layers.Flatten()(output)
    lone = output.shape[1] == 1
    if probabilities:
        both = keras.ops.concatenate([1 - output, output], axis=1) if lone else output
        return keras.ops.log(keras.ops.maximum(both, _TINY))
    if not lone:
        return output
    kernel = keras.initializers.Constant([[-0.5, 0.5]])
    return keras.layers.Dense(
        2, use_bias=False, kernel_initializer=kernel, trainable=False, name=TWO_LOGITS
    )(output)


def exposing_last_dense(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `graph.Call` that splits off the final Dense layer of a model that cannot be opened."""
    if graph.is_subclassed(operation) and len(args) == 1:
        calls = probing.calls_made(operation, probing.probe_rows(args[0], 2))
        dense = [call for call in calls if type(call[0]) is keras.layers.Dense]
        if dense and dense[-1][2] is calls[-1][2]:
            last, features, _ = dense[-1]
            if sum(call[0] is last for call in dense) == 1 and len(features.shape) == 2:
                return last(_BeforeDense(operation, last, features.shape[1])(args[0]))
    return operation(*args, **kwargs)


def layers_run_by(layer: keras.Layer) -> list[Any]:
    """Like `layers_in`, but also sees into a model that `exposing_last_dense` has hidden."""
    return layers_in(layer.parts()[0] if isinstance(layer, _BeforeDense) else layer)


class _BeforeDense(keras.layers.Layer):
    """Runs a subclassed model up to its final Dense layer, and owns all its other variables."""

    def __init__(self, model: keras.Model, dense: keras.Layer, width: int) -> None:
        super().__init__(name=model.name)
        self._width = width
        self.parts = lambda: (model, dense)  # hidden, or Keras would count `dense` as ours
        self.other_weights = [v for v in model.weights if all(v is not w for w in dense.weights)]
        self.generators = keras_internals.seed_generators(model)
        self.built = True

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return keras.KerasTensor((None, self._width))

    def call(self, inputs: Any, training: bool | None = None) -> tf.Tensor:
        model, dense = self.parts()
        with keras_internals.patched([dense], lambda _layer, _call, features, **_: features):
            return model(inputs, training=training)

"""One trained model with its checkpoints, and what it says about a batch."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_in, patched
from tfdpsc.models.network import Network
from tfdpsc.models.row_wise import is_row_wise
from tfdpsc.training.checkpoints import Checkpoint
from tfdpsc.training.isolation import isolated_call

_CHAIN_PARTS = (
    keras.layers.InputLayer,
    keras.layers.Flatten,
    keras.layers.Dropout,
    keras.layers.Dense,
)


def dropout_layers(model: keras.Model) -> list[keras.Layer]:
    """Lists the model's active Dropout layers, nested ones too."""
    return [
        layer
        for layer in layers_in(model)
        if isinstance(layer, keras.layers.Dropout) and layer.rate > 0
    ]


class Member:
    """One trained model of a run: its network at the last step, and the checkpoints before.

    Checkpoints become variables only when a method asks for them, so an export holds only what
    its method reads.

    Attributes:
        positions: Each checkpoint's t/T. The last is 1.
    """

    def __init__(self, network: Network, checkpoints: Sequence[Checkpoint]) -> None:
        self.network = network
        self.positions = np.array([c.updates / checkpoints[-1].updates for c in checkpoints])
        self._history = [np.stack(w) for w in zip(*(c.weights for c in checkpoints), strict=True)]
        self._chain = _dense_chain(network.head)
        self._variables: dict[Any, list[tf.Variable]] = {}

    def run_checkpoints(self, features: tf.Tensor, chosen: np.ndarray) -> tf.Tensor:
        """Returns the chosen checkpoints' outputs, [rows, checkpoints, outputs].

        One checkpoint's outputs for one row may all be shifted alike, which softmax does not see.
        """
        if self._chain is not None:
            return self._run_chain(features, chosen)
        stacked = self._kept(("stack", *chosen), lambda: [w[chosen] for w in self._history])
        outputs = tf.map_fn(
            lambda weights: isolated_call(self.network.head, features, weights),
            [tf.convert_to_tensor(variable) for variable in stacked],
            fn_output_signature=tf.float32,
        )
        return tf.transpose(outputs, [1, 0, 2])

    def run_dropped(self, features: tf.Tensor, passes: int) -> tf.Tensor:
        """Returns [rows, passes, outputs]. Each pass has its own masks, the same for every row."""

        def one_pass(index: tf.Tensor) -> tf.Tensor:
            with _fixed_masks(dropout_layers(self.network.head), passes, index):
                return isolated_call(self.network.head, features)

        outputs = tf.map_fn(one_pass, tf.range(passes), fn_output_signature=tf.float32)
        return tf.transpose(outputs, [1, 0, 2])

    def _run_chain(self, features: tf.Tensor, chosen: np.ndarray) -> tf.Tensor:
        """Runs all checkpoints of plain Dense layers as one matrix product a layer."""
        assert self._chain is not None
        # The product is nearly all of the cost. Measuring a linear head's outputs from the first
        # one saves a column of it.
        is_linear = len(self._chain) == 1 and self._chain[0].activation is keras.activations.linear

        def arranged() -> list[np.ndarray]:
            first, *rest = (w[chosen] for w in self._history)
            if is_linear:
                first, *rest = (w[..., 1:] - w[..., :1] for w in (first, *rest))
            return [first.transpose(0, 2, 1).reshape(-1, first.shape[1]), *rest]

        first, *rest = self._kept(("chain", *chosen), arranged)
        # With the weights on the left, small batches run about a fifth faster.
        values = tf.matmul(first, tf.reshape(features, [-1, first.shape[1]]), transpose_b=True)
        values = tf.reshape(tf.transpose(values), [-1, *rest[0].shape]) + rest[0]
        if is_linear:
            return tf.pad(values, [[0, 0], [0, 0], [1, 0]])
        values = self._chain[0].activation(values)
        for layer, kernel, bias in zip(self._chain[1:], rest[1::2], rest[2::2], strict=True):
            values = layer.activation(tf.einsum("rti,tio->rto", values, kernel) + bias)
        return values

    def _kept(self, key: Any, make: Callable[[], list[np.ndarray]]) -> list[tf.Variable]:
        if key not in self._variables:
            with tf.init_scope():
                self._variables[key] = [tf.Variable(w, trainable=False) for w in make()]
        return self._variables[key]


class ModelOutputs:
    """What one member outputs for one batch of features, computed once and only on request."""

    def __init__(self, member: Member, features: tf.Tensor) -> None:
        self.member, self._features = member, features
        self._classes = member.network.num_classes
        self._histories: dict[tuple[int, ...], tf.Tensor] = {}

    @functools.cached_property
    def outputs(self) -> tf.Tensor:
        """The last network's logits and extra outputs."""
        return isolated_call(self.member.network.head, self._features)

    @property
    def logits(self) -> tf.Tensor:
        return self.outputs[:, : self._classes]

    def history(self, chosen: np.ndarray) -> tf.Tensor:
        """The chosen checkpoints' logits, [rows, checkpoints, classes]."""
        if (key := tuple(chosen)) not in self._histories:
            outputs = self.member.run_checkpoints(self._features, chosen)
            self._histories[key] = outputs[..., : self._classes]
        return self._histories[key]

    def dropped(self, passes: int) -> tf.Tensor:
        """The logits under each of the fixed dropout masks, [rows, passes, classes]."""
        return self.member.run_dropped(self._features, passes)[..., : self._classes]


def _dense_chain(head: keras.Model) -> list[keras.layers.Dense] | None:
    """Returns the head's Dense layers if it is nothing but a row of them on flat features."""
    operations = getattr(head, "operations", None)
    if operations is None or any(type(op) not in _CHAIN_PARTS for op in operations):
        return None
    layers = [op for op in operations if type(op) is keras.layers.Dense]
    expected = [id(weight) for layer in layers for weight in (layer.kernel, layer.bias)]
    calls = len(head.inputs) + len(graph.steps_of(head))
    is_plain = (
        is_row_wise(head)  # An activation may be any function.
        and calls == len(operations)
        and expected == [id(variable) for variable in head.trainable_variables]
        and all(
            layer.compute_dtype == "float32" and len(layer.input.shape) == 2 for layer in layers
        )
        and all(getattr(op, "data_format", "channels_last") == "channels_last" for op in operations)
    )
    return layers if layers and is_plain else None


def _fixed_masks(
    layers: Sequence[keras.Layer], passes: int, index: tf.Tensor
) -> contextlib.AbstractContextManager[None]:
    """Inside, each Dropout layer applies its `index`-th mask, whatever the batch."""
    numbers = {id(layer): number for number, layer in enumerate(layers)}

    def masked(layer: keras.Layer, _: Any, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        wanted = (layer.noise_shape or (None,) * inputs.shape.rank)[-inputs.shape.rank :]
        wanted = (1,) * (inputs.shape.rank - len(wanted)) + tuple(wanted)
        shape = [w or size or 1 for w, size in zip(wanted[1:], inputs.shape[1:], strict=True)]
        # The legacy generator's stream is frozen, so every version draws the same masks.
        draws = np.random.RandomState(numbers[id(layer)]).random_sample((passes, *shape))
        kept = tf.gather(draws >= layer.rate, index)
        return inputs * tf.cast(kept, inputs.dtype) / (1 - layer.rate)

    return patched(layers, masked)

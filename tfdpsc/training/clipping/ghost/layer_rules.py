"""Ghost clipping's rule for each kind of layer, so that a kernel's gradient can stay factored.

A rule reads the kernel behind `stop_gradient`, and reports the activations that went in and the
products that came out. Any other use of the same variable, by whatever layer, still reaches the
gradient tape and is added in full. So are normalisation weights and depthwise kernels, which are
small. A layer without a rule is therefore slower, never wrong.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfdpsc.models.keras_internals import patched, stock_layers
from tfdpsc.training.clipping.ghost import rnn
from tfdpsc.training.clipping.ghost.patches import Window
from tfdpsc.training.clipping.per_example_gradients import Layout
from tfdpsc.training.clipping.vectorized import KernelUse


@contextlib.contextmanager
def recording(model: keras.Model, tape: tf.GradientTape) -> Iterator[list[KernelUse]]:
    """Inside, the model's known layers run by their rules, which add to the list that is given."""
    recorder = _Recorder(model, tape)
    recurrent = stock_layers(model, (layers.SimpleRNN, layers.LSTM, layers.GRU), "inner_loop")
    with (
        patched(stock_layers(model, recorder.rules), recorder.call),
        patched(recurrent, recorder.inner_loop, "inner_loop"),
    ):
        yield recorder.uses


class _Recorder:
    """Collects the uses of kernels in one forward pass under one tape."""

    def __init__(self, model: keras.Model, tape: tf.GradientTape) -> None:
        self.uses: list[KernelUse] = []
        self._tape = tape
        self._before_tanh: dict[Any, tf.Tensor] = {}
        self._trainable = {id(variable) for variable in model.trainable_variables}
        self._graph = tf.compat.v1.get_default_graph()
        served: dict[Callable[..., tf.Tensor | None], tuple[type, ...]] = {
            self._dense: (layers.Dense,),
            self._einsum_dense: (layers.EinsumDense,),
            self._embedding: (layers.Embedding,),
            self._convolution: (layers.Conv1D, layers.Conv2D, layers.Conv3D),
            self._depthwise: (layers.DepthwiseConv1D, layers.DepthwiseConv2D),
            self._separable: (layers.SeparableConv1D, layers.SeparableConv2D),
            self._max_pooling: (layers.MaxPooling1D, layers.MaxPooling2D),
        }
        self.rules = {cls: rule for rule, classes in served.items() for cls in classes}

    def call(self, layer: keras.Layer, own: Any, inputs: tf.Tensor, **kwargs: Any) -> tf.Tensor:
        """Runs the layer's rule, or its own `call` where the rule does not apply or declines."""
        outputs = self.rules[type(layer)](layer, inputs) if self._applies(layer, inputs) else None
        return own(inputs, **kwargs) if outputs is None else outputs

    def _applies(self, layer: keras.Layer, inputs: tf.Tensor) -> bool:
        return (
            tf.compat.v1.get_default_graph() is self._graph  # not in a loop or a branch
            and isinstance(inputs, tf.Tensor)
            and inputs.shape.is_fully_defined()
            and not getattr(layer, "lora_enabled", False)
            and getattr(layer, "data_format", "channels_last") == "channels_last"
        )

    def _dense(self, layer: layers.Dense, inputs: tf.Tensor) -> tf.Tensor:
        return self._affine(layer, inputs, layer.kernel)

    def _convolution(self, layer: layers.Conv2D, inputs: tf.Tensor) -> tf.Tensor | None:
        if layer.groups != 1:
            return None
        return self._affine(layer, _window(layer).patches(inputs), layer.kernel)

    def _depthwise(self, layer: layers.DepthwiseConv2D, inputs: tf.Tensor) -> tf.Tensor:
        return _finish(layer, _filter_channels(_window(layer), inputs, layer.kernel))

    def _separable(self, layer: layers.SeparableConv2D, inputs: tf.Tensor) -> tf.Tensor:
        filtered = _filter_channels(_window(layer), inputs, layer.depthwise_kernel)
        return self._affine(layer, filtered, layer.pointwise_kernel)

    def _max_pooling(self, layer: layers.MaxPooling2D, inputs: tf.Tensor) -> tf.Tensor | None:
        if math.prod(layer.pool_size) > 16:  # One slice for each entry would take long to compile.
            return None
        size = tuple(layer.pool_size)
        window = Window(size, tuple(layer.strides), (1,) * len(size), layer.padding)
        if (before := self._before_tanh.get(inputs.ref())) is not None:
            return tf.tanh(window.maximum(before))  # tanh only rises, and now has fewer values.
        return window.maximum(inputs)

    def _einsum_dense(self, layer: layers.EinsumDense, inputs: tf.Tensor) -> tf.Tensor | None:
        source, kernel, result = layer.equation.replace("->", ",").split(",")
        # Spell the ellipsis out, in letters that Keras's equations never use.
        spelled = "".join(map(chr, range(0x3B1, 0x3B1 + inputs.shape.rank - len(source) + 3)))
        source, result = source.replace("...", spelled), result.replace("...", spelled)
        summed = [axis for axis in kernel if axis in source]
        made = [axis for axis in kernel if axis not in source]
        kept = [axis for axis in source if axis not in kernel]
        if sorted(kept + made) != sorted(result) or len(kept + summed) != len(set(source)):
            return None  # Not one matrix product: each position has a kernel of its own, say.
        moved = tf.transpose(inputs, [source.index(axis) for axis in kept + summed])
        order = [kernel.index(axis) for axis in summed + made]
        flat = tf.reshape(moved, [*moved.shape[: len(kept)], -1])
        products = self._multiply(flat, layer.kernel, order, len(made))
        made_shape = [layer.kernel.shape[kernel.index(axis)] for axis in made]
        shaped = tf.reshape(products, [*moved.shape[: len(kept)], *made_shape])
        return _finish(layer, tf.transpose(shaped, [(kept + made).index(axis) for axis in result]))

    def _embedding(self, layer: layers.Embedding, inputs: tf.Tensor) -> tf.Tensor:
        table = layer.embeddings
        indices = tf.reshape(tf.cast(inputs, tf.int32), [-1])
        # As in Keras, a negative index counts from the end. One out of range takes the nearest row.
        indices = tf.where(indices < 0, indices + table.shape[0], indices)
        indices = tf.clip_by_value(indices, 0, table.shape[0] - 1)
        rows = tf.gather(tf.stop_gradient(tf.convert_to_tensor(table)), indices)
        self._report(KernelUse(table, indices, rows, None))
        return tf.cast(tf.reshape(rows, [*inputs.shape, -1]), layer.compute_dtype)

    def inner_loop(
        self,
        layer: layers.RNN,
        own: Any,
        sequences: tf.Tensor,
        initial_state: list[tf.Tensor],
        mask: Any,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """A recurrent layer's last output, all its outputs and its last states."""
        if not (self._applies(layer, sequences) and rnn.is_supported(layer)):
            return own(sequences, initial_state, mask, training)
        cell, (rows, steps, _) = layer.cell, sequences.shape
        mask = tf.nest.flatten(mask)[0]
        mask = tf.ones([rows, steps], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        inputs, mask = tf.transpose(sequences, [1, 0, 2]), tf.transpose(mask)[..., None]
        if layer.go_backwards:
            inputs, mask = tf.reverse(inputs, [0]), tf.reverse(mask, [0])
        if training and cell.dropout:
            inputs *= cell.get_dropout_mask(sequences[:, 0])
        fed = self._multiply(inputs, cell.kernel)
        offsets = tf.zeros(fed.shape, fed.dtype)
        if cell.bias is not None:
            biases = tf.reshape(cell.bias, [-1, fed.shape[1]])  # A GRU has a recurrent one too.
            fed += biases[0]
            offsets += tf.reduce_sum(biases[1:], axis=0)
        self._tape.watch(offsets)
        kernel = tf.stop_gradient(tf.convert_to_tensor(cell.recurrent_kernel))
        first = tf.concat(initial_state, axis=1)
        by_step = [tf.reshape(each, [steps, rows, -1]) for each in (fed, offsets)]
        states = rnn.run(cell, by_step[0], by_step[1], kernel, mask, first)
        before = rnn.preceding(states, first)[..., : cell.units]
        layout = Layout(tuple(kernel.shape[::-1]), (1, 0))
        self._report(
            KernelUse(cell.recurrent_kernel, tf.reshape(before, [-1, cell.units]), offsets, layout)
        )

        # A masked step repeats the last output, which is zero until a step has run.
        shown = mask if layer.zero_output_for_mask else tf.cumsum(tf.cast(mask, tf.int32)) > 0
        outputs = states[..., : cell.units] * tf.cast(shown, states.dtype)
        last_states = tf.split(states[-1], len(initial_state), axis=1)
        return outputs[-1], tf.transpose(outputs, [1, 0, 2]), last_states

    def _affine(self, layer: keras.Layer, inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
        """[..., fan in] through the kernel, the layer's bias and its activation."""
        outputs = self._multiply(inputs, kernel)
        shape = [*inputs.shape[:-1], -1]
        if layer.bias is not None:
            # A bias is a kernel on a constant 1. XLA sums it faster as a product.
            outputs += tf.stop_gradient(tf.convert_to_tensor(layer.bias))
            layout = Layout(tuple(layer.bias.shape), (0,))
            self._report(KernelUse(layer.bias, tf.ones([outputs.shape[0], 1]), outputs, layout))
        if layer.activation is keras.activations.tanh:  # XLA vectorizes it only over few axes.
            activated = tf.reshape(tf.tanh(outputs), shape)
            self._before_tanh[activated.ref()] = tf.reshape(outputs, shape)
            return activated
        return layer.activation(tf.reshape(outputs, shape))

    def _multiply(
        self,
        inputs: tf.Tensor,
        kernel: keras.Variable,
        order: list[int] | None = None,
        made: int = 1,
    ) -> tf.Tensor:
        """[..., fan in] times the kernel as a matrix: [positions, fan out].

        The kernel's axes are first put in `order`, whose last `made` are the fan out.
        """
        order = order or list(range(len(kernel.shape)))
        moved = tf.transpose(tf.stop_gradient(tf.convert_to_tensor(kernel)), order)
        flat = tf.cast(tf.reshape(inputs, [-1, inputs.shape[-1]]), moved.dtype)
        products = tf.matmul(flat, tf.reshape(moved, [inputs.shape[-1], -1]))
        held = order[len(order) - made :] + order[: len(order) - made]
        layout = Layout(
            tuple(kernel.shape[axis] for axis in held), tuple(map(held.index, range(len(held))))
        )
        self._report(KernelUse(kernel, flat, products, layout))
        return products

    def _report(self, use: KernelUse) -> None:
        if id(use.variable) in self._trainable:
            self._tape.watch(use.products)
            self.uses.append(use)


def _window(layer: keras.Layer) -> Window:
    return Window(
        tuple(layer.kernel_size), tuple(layer.strides), tuple(layer.dilation_rate), layer.padding
    )


def _filter_channels(window: Window, inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
    """A depthwise convolution as plain products. Its small kernel is left to the tape."""
    weights = tf.unstack(tf.reshape(kernel, [-1, *kernel.shape[-2:]]))
    terms = [
        entry[..., None] * weight
        for entry, weight in zip(window.entries(inputs), weights, strict=True)
    ]
    total = functools.reduce(tf.add, terms)
    return tf.reshape(total, [*total.shape[:-2], -1])


def _finish(layer: keras.Layer, products: tf.Tensor) -> tf.Tensor:
    if layer.bias is not None:
        products += tf.convert_to_tensor(layer.bias)
    return products if layer.activation is None else layer.activation(products)

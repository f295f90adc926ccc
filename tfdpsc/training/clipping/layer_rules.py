"""Ghost clipping's rule for each kind of layer, so that a kernel's gradient can stay factored.

A rule reads the kernel behind `stop_gradient`, and reports the activations that went in and the
products that came out. Any other use of the same variable, by whatever layer, still reaches the
gradient tape and is added in full. So are normalisation weights and depthwise kernels, which are
small. A layer without a rule is therefore slower, never wrong.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfdpsc.models.keras_internals import patched, stock_layers
from tfdpsc.training.clipping.gradients import Layout
from tfdpsc.training.clipping.vectorized import KernelUse

_LEAST_RUN = 8  # A gather is fast only if it copies this many neighbouring values at a time.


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

    def call(
        self, layer: keras.Layer, original: Any, inputs: tf.Tensor, **kwargs: Any
    ) -> tf.Tensor:
        """Runs the layer's rule, or its own `call` where the rule does not apply or declines."""
        outputs = self.rules[type(layer)](layer, inputs) if self._applies(layer, inputs) else None
        return original(inputs, **kwargs) if outputs is None else outputs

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
        original: Any,
        sequences: tf.Tensor,
        initial_state: list[tf.Tensor],
        mask: Any,
        training: bool = False,
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """A recurrent layer's last output, all its outputs and its last states."""
        if not (self._applies(layer, sequences) and is_supported_rnn(layer)):
            return original(sequences, initial_state, mask, training)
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
        states = run_cell(cell, by_step[0], by_step[1], kernel, mask, first)
        before = tf.reshape(preceding(states, first)[..., : cell.units], [-1, cell.units])
        layout = Layout(tuple(kernel.shape[::-1]), (1, 0))
        self._report(KernelUse(cell.recurrent_kernel, before, offsets, layout))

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


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's size, strides and dilation along each spatial axis, and Keras's padding mode.

    It slides by slices and fixed gathers, which XLA runs fast and which vectorize. All tensors are
    channels-last: [rows, *space, channels].
    """

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str

    def patches(self, inputs: tf.Tensor) -> tf.Tensor:
        """Each window's entries in a kernel's order: [rows, *output space, entries·channels]."""
        values, axes = self._padded(inputs, 0.0), len(self.size)
        while axes and values.shape[-1] < _LEAST_RUN:
            axes -= 1
            values = tf.concat(self._shifts(values, axes), axis=-1)
        rows, *space, channels = values.shape
        places = np.arange(math.prod(space)).reshape(1, *space, 1)
        for axis in reversed(range(axes)):
            places = np.concatenate(self._shifts(places, axis), axis=-1)
        if np.array_equal(places.ravel(), np.arange(math.prod(space))):
            return tf.reshape(values, [rows, *places.shape[1:-1], -1])
        gathered = _gathered(tf.reshape(values, [rows, -1, channels]), places.ravel())
        return tf.reshape(gathered, [rows, *places.shape[1:-1], -1])

    def entries(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        """One tensor [rows, *output space, channels] for each place in the window, row by row."""
        views = [self._padded(inputs, 0.0)]
        for axis in range(len(self.size)):
            views = list(itertools.chain.from_iterable(self._shifts(v, axis) for v in views))
        return views

    def maximum(self, inputs: tf.Tensor) -> tf.Tensor:
        """Max-pooling. As in TensorFlow's own, the first of equal entries gets the gradient."""
        values = self._padded(inputs, inputs.dtype.min)
        for axis in reversed(range(len(self.size))):  # Axis by axis takes fewer comparisons.
            values = functools.reduce(tf.maximum, self._shifts(values, axis))
        return values

    def _span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def _padded(self, inputs: tf.Tensor, fill: float) -> tf.Tensor:
        if self.padding == "valid":
            return inputs
        margins = []
        for axis, (length, stride) in enumerate(zip(inputs.shape[1:-1], self.strides, strict=True)):
            if self.padding == "causal":
                margins.append((self._span(axis) - 1, 0))
            else:
                total = max(self._span(axis) - 1 - (length - 1) % stride, 0)
                margins.append((total // 2, total - total // 2))
        padded = tf.pad(inputs, [(0, 0), *margins, (0, 0)])
        if fill == 0:
            return padded
        # Not `constant_values`: vectorized, TensorFlow pads with zeros whatever it is given.
        inside = np.pad(np.ones(inputs.shape[1:-1], bool), margins)
        return tf.where(inside[..., None], padded, tf.cast(fill, inputs.dtype))

    def _shifts(self, values: Any, axis: int) -> list[Any]:
        """What each place of the window sees as it slides along one axis."""
        reach = values.shape[axis + 1] - self._span(axis) + 1
        before = (slice(None),) * (axis + 1)
        return [
            values[(*before, slice(start, start + reach, self.strides[axis]))]
            for start in range(0, self._span(axis), self.dilation[axis])
        ]


def _gathered(values: tf.Tensor, places: np.ndarray) -> tf.Tensor:
    """Gathers along axis 1. Its gradient gathers too, which is much faster than scattering."""
    order = np.argsort(places, kind="stable")
    repeat = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    copies = np.full((repeat.max() + 1, values.shape[1]), -1, np.int32)  # Where each place went.
    copies[repeat, places[order]] = order

    def gradient(output_gradients: tf.Tensor) -> tf.Tensor:
        zero = tf.zeros((), output_gradients.dtype)
        parts = [tf.gather(output_gradients, np.maximum(copy, 0), axis=1) for copy in copies]
        pairs = zip(copies, parts, strict=True)
        return tf.add_n([tf.where(copy[:, None] >= 0, part, zero) for copy, part in pairs])

    gather = tf.custom_gradient(lambda x: (tf.gather(x, places.astype(np.int32), axis=1), gradient))
    return gather(values)


def is_supported_rnn(layer: layers.RNN) -> bool:
    """Whether each step multiplies the whole recurrent kernel by the plain previous output."""
    cell = layer.cell
    has_a_mask_a_gate = cell.dropout and getattr(cell, "implementation", 2) != 2
    return (
        type(cell) in _CELLS
        and getattr(cell, "reset_after", True)
        and not (cell.recurrent_dropout or has_a_mask_a_gate)
    )


def run_cell(
    cell: keras.Layer,
    fed: tf.Tensor,
    offsets: tf.Tensor,
    kernel: tf.Tensor,
    mask: tf.Tensor,
    first: tf.Tensor,
) -> tf.Tensor:
    """Gives the state after every step, by a loop whose gradient TensorFlow can vectorize.

    Tensors have time first: [steps, rows, width].

    Args:
        cell: Of a supported layer. Only its size and activations are used.
        fed: The inputs' products with their kernel.
        offsets: Added to the recurrent products, whose gradient they therefore receive.
        kernel: The recurrent kernel. It receives no gradient.
        mask: Boolean, [steps, rows, 1]. Where false, the state stays.
        first: The state before the first step, [rows, width].
    """
    steps = fed.shape[0]

    def advance(state: tf.Tensor, fed: tf.Tensor, offset: tf.Tensor, time: tf.Tensor) -> tf.Tensor:
        returned = tf.matmul(state[:, : cell.units], kernel) + offset
        return tf.where(mask[time], _CELLS[type(cell)](cell, fed, returned, state), state)

    @tf.custom_gradient
    def scan(fed: tf.Tensor, offsets: tf.Tensor, first: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        def forward(time: tf.Tensor, state: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
            state = advance(state, fed[time], offsets[time], time)
            return state, [state]

        _, (states,) = _loop(forward, first, [first], steps)

        def gradient(output_gradients: tf.Tensor) -> tuple[tf.Tensor, ...]:
            before = preceding(states, first)
            output_gradients = tf.convert_to_tensor(output_gradients)

            def backward(done: tf.Tensor, later: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
                time = steps - 1 - done
                sources = [before[time], fed[time], offsets[time]]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    after = advance(sources[0], sources[1], sources[2], time)
                to_state, *to_products = tape.gradient(
                    after, sources, output_gradients[time] + later
                )
                return to_state, to_products

            to_first, to_products = _loop(backward, tf.zeros_like(first), [fed[0], fed[0]], steps)
            return (*(tf.reverse(each, [0]) for each in to_products), to_first)

        return states, gradient

    return scan(fed, offsets, first)


def _loop(
    step: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, list[tf.Tensor]]],
    carried: tf.Tensor,
    examples: list[tf.Tensor],
    steps: int,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Gives the last carried value, and each step's results, which are shaped like `examples`.

    Unlike `tf.scan` it uses no tensor arrays, which XLA cannot compile once they are vectorized.
    """

    def body(index: tf.Tensor, carried: tf.Tensor, stacks: list[tf.Tensor]) -> tuple:
        carried, results = step(index, carried)
        stacks = [
            tf.tensor_scatter_nd_update(stack, [[index]], result[None])
            for stack, result in zip(stacks, results, strict=True)
        ]
        return index + 1, carried, stacks

    stacks = [tf.zeros([steps, *each.shape], each.dtype) for each in examples]
    return tf.while_loop(lambda index, *_: index < steps, body, (0, carried, stacks))[1:]


def preceding(states: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    """The state before every step."""
    return tf.concat([first[None], states[:-1]], axis=0)


def _simple(cell: keras.Layer, fed: tf.Tensor, returned: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    return cell.activation(fed + returned)


def _lstm(cell: keras.Layer, fed: tf.Tensor, returned: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    gate = cell.recurrent_activation
    admit, keep, candidate, emit = tf.split(fed + returned, 4, axis=1)
    carry = gate(keep) * state[:, cell.units :] + gate(admit) * cell.activation(candidate)
    return tf.concat([gate(emit) * cell.activation(carry), carry], axis=1)


def _gru(cell: keras.Layer, fed: tf.Tensor, returned: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    new, old = tf.split(fed, 3, axis=1), tf.split(returned, 3, axis=1)
    keep = cell.recurrent_activation(new[0] + old[0])
    reset = cell.recurrent_activation(new[1] + old[1])
    return keep * state + (1 - keep) * cell.activation(new[2] + reset * old[2])


# Each takes the cell, the inputs' products, the previous output's products and the state, and gives
# the next state. A state is the cell's states side by side, its output first.
_CELLS = {layers.SimpleRNNCell: _simple, layers.LSTMCell: _lstm, layers.GRUCell: _gru}

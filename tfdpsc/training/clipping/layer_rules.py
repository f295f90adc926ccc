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
import numpy as np
import tensorflow as tf
from keras import layers

from tfdpsc.models.keras_internals import patched, stock_layers
from tfdpsc.training.clipping.chunks import KernelUse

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
        self.rules: dict[type, Callable[[Any, tf.Tensor], tf.Tensor | None]] = {
            layers.Dense: lambda layer, inputs: self._affine(layer, inputs, layer.kernel),
            layers.EinsumDense: self._einsum_dense,
            layers.Embedding: self._embedding,
            **dict.fromkeys((layers.Conv1D, layers.Conv2D, layers.Conv3D), self._convolution),
            **dict.fromkeys((layers.DepthwiseConv1D, layers.DepthwiseConv2D), self._by_channel),
            **dict.fromkeys((layers.SeparableConv1D, layers.SeparableConv2D), self._by_channel),
            **dict.fromkeys((layers.MaxPooling1D, layers.MaxPooling2D), self._max_pooling),
        }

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

    def _convolution(self, layer: layers.Conv2D, inputs: tf.Tensor) -> tf.Tensor | None:
        if layer.groups != 1:
            return None
        return self._affine(layer, Window(layer).patches(inputs), layer.kernel)

    def _by_channel(self, layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
        if not hasattr(layer, "pointwise_kernel"):
            return _finish(layer, Window(layer).filtered(inputs, layer.kernel))
        filtered = Window(layer).filtered(inputs, layer.depthwise_kernel)
        return self._affine(layer, filtered, layer.pointwise_kernel)

    def _max_pooling(self, layer: layers.MaxPooling2D, inputs: tf.Tensor) -> tf.Tensor | None:
        if math.prod(layer.pool_size) > 16:  # One slice for each entry would take long to compile.
            return None
        if (before := self._before_tanh.get(inputs.ref())) is not None:
            return tf.tanh(Window(layer).maximum(before))  # It only rises, and has fewer values.
        return Window(layer).maximum(inputs)

    def _einsum_dense(self, layer: layers.EinsumDense, inputs: tf.Tensor) -> tf.Tensor | None:
        """Takes the equations that are a plain matrix product, as all of attention's are."""
        source, kernel, result = layer.equation.replace("->", ",").split(",")
        summed = sum(axis in source for axis in kernel)
        kept = source[:-summed]
        if not summed or (source, result) != (kept + kernel[:summed], kept + kernel[summed:]):
            return None
        shape = [*inputs.shape[:-summed], *layer.kernel.shape[summed:]]
        flat = tf.reshape(inputs, [-1, math.prod(inputs.shape[-summed:])])
        return _finish(layer, tf.reshape(self._multiply(flat, layer.kernel), shape))

    def _embedding(self, layer: layers.Embedding, inputs: tf.Tensor) -> tf.Tensor:
        table = layer.embeddings
        indices = tf.reshape(tf.cast(inputs, tf.int32), [-1])
        # As in Keras, a negative index counts from the end. One out of range takes the nearest row.
        indices = tf.where(indices < 0, indices + table.shape[0], indices)
        indices = tf.clip_by_value(indices, 0, table.shape[0] - 1)
        rows = tf.gather(tf.stop_gradient(tf.convert_to_tensor(table)), indices)
        self._report(table, indices, rows)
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
        cell, (rows, steps, _) = layer.cell, sequences.shape
        if not (self._applies(layer, sequences) and type(cell) in _CELLS and _is_plain(cell)):
            return original(sequences, initial_state, mask, training)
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
        first = tf.concat(initial_state, axis=1)
        drive = tf.reshape(tf.concat([fed, offsets], axis=1), [steps, rows, -1])
        states = _run_cell(cell, drive, mask, first)
        before = tf.concat([first[None], states[:-1]], axis=0)[..., : cell.units]
        self._report(cell.recurrent_kernel, tf.reshape(before, [-1, cell.units]), offsets)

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
            self._report(layer.bias, tf.ones([outputs.shape[0], 1]), outputs)
        if layer.activation is keras.activations.tanh:  # XLA vectorizes it only over few axes.
            activated = tf.reshape(tf.tanh(outputs), shape)
            self._before_tanh[activated.ref()] = tf.reshape(outputs, shape)
            return activated
        return layer.activation(tf.reshape(outputs, shape))

    def _multiply(self, inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
        """[..., fan in] times the kernel as a matrix: [positions, fan out]."""
        matrix = tf.reshape(tf.stop_gradient(tf.convert_to_tensor(kernel)), [inputs.shape[-1], -1])
        flat = tf.cast(tf.reshape(inputs, [-1, inputs.shape[-1]]), matrix.dtype)
        products = tf.matmul(flat, matrix)
        self._report(kernel, flat, products)
        return products

    def _report(self, variable: keras.Variable, inputs: tf.Tensor, products: tf.Tensor) -> None:
        if id(variable) in self._trainable:
            self._tape.watch(products)
            self.uses.append(KernelUse(variable, inputs, products))


def _finish(layer: keras.Layer, products: tf.Tensor) -> tf.Tensor:
    if layer.bias is not None:
        products += tf.convert_to_tensor(layer.bias)
    return products if layer.activation is None else layer.activation(products)


class Window:
    """The sliding window of a convolution or a pooling layer.

    It slides by slices and fixed gathers, which XLA runs fast and which vectorize. All tensors are
    channels-last: [rows, *space, channels].
    """

    def __init__(self, layer: keras.Layer) -> None:
        self.size = getattr(layer, "pool_size", None) or layer.kernel_size
        self.dilation = getattr(layer, "dilation_rate", (1,) * len(self.size))
        self.spans = [(n - 1) * gap + 1 for n, gap in zip(self.size, self.dilation, strict=True)]
        self.strides, self.padding = layer.strides, layer.padding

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

    def filtered(self, inputs: tf.Tensor, kernel: keras.Variable) -> tf.Tensor:
        """A depthwise convolution as plain products. Its small kernel is left to the tape."""
        views = [self._padded(inputs, 0.0)[..., None]]
        for axis in range(len(self.size)):
            views = [shift for view in views for shift in self._shifts(view, axis)]
        weights = tf.unstack(tf.reshape(kernel, [-1, *kernel.shape[-2:]]))
        total = functools.reduce(tf.add, map(tf.multiply, views, weights))
        return tf.reshape(total, [*total.shape[:-2], -1])

    def maximum(self, inputs: tf.Tensor) -> tf.Tensor:
        """Max-pooling. As in TensorFlow's own, the first of equal entries gets the gradient."""
        values = self._padded(inputs, inputs.dtype.min)
        for axis in reversed(range(len(self.size))):  # Axis by axis takes fewer comparisons.
            values = functools.reduce(tf.maximum, self._shifts(values, axis))
        return values

    def _padded(self, inputs: tf.Tensor, fill: float) -> tf.Tensor:
        if self.padding == "valid":
            return inputs
        margins = []
        for axis, (length, stride) in enumerate(zip(inputs.shape[1:-1], self.strides, strict=True)):
            if self.padding == "causal":
                margins.append((self.spans[axis] - 1, 0))
            else:
                total = max(self.spans[axis] - 1 - (length - 1) % stride, 0)
                margins.append((total // 2, total - total // 2))
        padded = tf.pad(inputs, [(0, 0), *margins, (0, 0)])
        if fill == 0:
            return padded
        # Not `constant_values`: vectorized, TensorFlow pads with zeros whatever it is given.
        inside = np.pad(np.ones(inputs.shape[1:-1], bool), margins)
        return tf.where(inside[..., None], padded, tf.cast(fill, inputs.dtype))

    def _shifts(self, values: Any, axis: int) -> list[Any]:
        """What each place of the window sees as it slides along one axis."""
        reach = values.shape[axis + 1] - self.spans[axis] + 1
        before = (slice(None),) * (axis + 1)
        return [
            values[(*before, slice(start, start + reach, self.strides[axis]))]
            for start in range(0, self.spans[axis], self.dilation[axis])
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


def _is_plain(cell: keras.Layer) -> bool:
    """Whether each step multiplies the whole recurrent kernel by the plain previous output."""
    has_a_mask_a_gate = cell.dropout and getattr(cell, "implementation", 2) != 2
    return getattr(cell, "reset_after", True) and not (cell.recurrent_dropout or has_a_mask_a_gate)


def _run_cell(cell: keras.Layer, drive: tf.Tensor, mask: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
    """Gives the state after every step, by a loop whose gradient TensorFlow can vectorize.

    Args:
        cell: Of a supported layer. Its recurrent kernel receives no gradient.
        drive: [steps, rows, width]: the inputs' products with their kernel, and beside them what
            is added to the recurrent products, which therefore receives their gradient.
        mask: Boolean, [steps, rows, 1]. Where false, the state stays.
        first: The state before the first step, [rows, width].
    """
    kernel = tf.stop_gradient(tf.convert_to_tensor(cell.recurrent_kernel))

    def advance(time: tf.Tensor, state: tf.Tensor, drive: tf.Tensor) -> tf.Tensor:
        fed, offset = tf.split(drive, 2, axis=1)
        returned = tf.matmul(state[:, : cell.units], kernel) + offset
        return tf.where(mask[time], _CELLS[type(cell)](cell, fed, returned, state), state)

    @tf.custom_gradient
    def scan(drive: tf.Tensor, first: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        blank = tf.zeros([drive.shape[0], *first.shape], first.dtype)
        _, states = _loop(lambda time, state: [advance(time, state, drive[time])] * 2, first, blank)

        def gradient(output_gradients: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            before = tf.concat([first[None], states[:-1]], axis=0)
            to_outputs = tf.convert_to_tensor(output_gradients)

            def backward(done: tf.Tensor, later: tf.Tensor) -> list[tf.Tensor]:
                time = drive.shape[0] - 1 - done
                with tf.GradientTape() as tape:
                    tape.watch(sources := [before[time], drive[time]])
                    after = advance(time, *sources)
                return tape.gradient(after, sources, to_outputs[time] + later)

            to_first, to_drive = _loop(backward, tf.zeros_like(first), tf.zeros_like(drive))
            return tf.reverse(to_drive, [0]), to_first

        return states, gradient

    return scan(drive, first)


def _loop(step: Callable[..., list[tf.Tensor]], carried: tf.Tensor, blank: tf.Tensor) -> Any:
    """Gives the last carried value, and `blank` with each step's result written into it.

    Unlike `tf.scan` it uses no tensor arrays, which XLA cannot compile once they are vectorized.
    """

    def body(index: tf.Tensor, carried: tf.Tensor, results: tf.Tensor) -> tuple[tf.Tensor, ...]:
        carried, result = step(index, carried)
        return index + 1, carried, tf.tensor_scatter_nd_update(results, [[index]], result[None])

    return tf.while_loop(lambda index, *_: index < blank.shape[0], body, (0, carried, blank))[1:]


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

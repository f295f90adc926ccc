"""Keras's three recurrent cells, in a loop whose gradient TensorFlow can vectorize over units.

All tensors here have time first: [steps, rows, width].
"""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import layers

# (cell, inputs' products, previous output's products, state) -> state. A state is the cell's
# states side by side, its output first.
_Cell = Callable[[keras.Layer, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


def is_supported(layer: layers.RNN) -> bool:
    """Whether each step multiplies the whole recurrent kernel by the plain previous output."""
    cell = layer.cell
    has_a_mask_a_gate = cell.dropout and getattr(cell, "implementation", 2) != 2
    return (
        type(cell) in _CELLS
        and getattr(cell, "reset_after", True)
        and not (cell.recurrent_dropout or has_a_mask_a_gate)
    )


def run(
    cell: keras.Layer,
    fed: tf.Tensor,
    offsets: tf.Tensor,
    kernel: tf.Tensor,
    mask: tf.Tensor,
    first: tf.Tensor,
) -> tf.Tensor:
    """Gives the state after every step.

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
            before, output_gradients = (
                preceding(states, first),
                tf.convert_to_tensor(output_gradients),
            )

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


_CELLS: dict[type, _Cell] = {
    layers.SimpleRNNCell: _simple,
    layers.LSTMCell: _lstm,
    layers.GRUCell: _gru,
}

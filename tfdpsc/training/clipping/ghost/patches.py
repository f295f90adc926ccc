"""Sliding windows built from slices and fixed gathers, which XLA runs fast and which vectorize.

All tensors are channels-last: [rows, *space, channels].
"""

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
import tensorflow as tf

_LEAST_RUN = 8  # A gather is fast only if it copies this many neighbouring values at a time.


@dataclasses.dataclass(frozen=True)
class Window:
    """A window's size, strides and dilation along each spatial axis, and Keras's padding mode."""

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
        return tf.add_n(
            [
                tf.where(
                    copy[:, None] >= 0,
                    tf.gather(output_gradients, np.maximum(copy, 0), axis=1),
                    zero,
                )
                for copy in copies
            ]
        )

    return tf.custom_gradient(lambda x: (tf.gather(x, places.astype(np.int32), axis=1), gradient))(
        values
    )

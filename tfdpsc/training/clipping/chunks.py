"""Feeds a batch of any size to a compiled step that takes chunks of one size.

Guarantee: each unit of the batch is added exactly once, with a weight in [0, 1], and padding has
weight zero. So the sizes in `Chunking` change the speed and the rounding, and never the bound.
"""

import concurrent.futures
import math
import secrets
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfdpsc.training.clipping import dropout_seeds
from tfdpsc.training.clipping.types import Batch, ClippedSum, RowSource
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss

# The sums with the chunks added, the model's outputs, and the units' gradient norms.
ChunkResult = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]
# Takes chunks end to end, their unit weights, how many of them to read, and the sums so far.
ChunkStep = Callable[[Unit, tf.Tensor, tf.Tensor, list[tf.Tensor]], ChunkResult]

_ALIGNMENT = 64  # TensorFlow borrows a buffer only at a multiple of this many bytes.


class Chunking(NamedTuple):
    """How a batch is divided for speed."""

    size: int  # Units that are clipped together.
    per_call: int = 1  # Chunks in one call of the step.
    lanes: int = 1  # Calls that run at the same time.


class _Slots(NamedTuple):
    """A batch, padded to whole chunks."""

    rows: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray
    seeds: np.ndarray
    weights: np.ndarray


class ChunkedEngine:
    """An `Engine` that runs a step over the chunks of a batch. One thread at a time may call it.

    Attributes:
        name: The engine's name.
        chunk_size: Units that are clipped together.
        uses_xla: Whether the step is compiled.
    """

    def __init__(
        self, name: str, unit: UnitLoss, chunking: Chunking, step: ChunkStep, *, uses_xla: bool
    ) -> None:
        """Runs the step once, on zeros, and turns TensorFloat-32 off for the process."""
        # With ten bits of precision in a GPU's products, a clipped gradient could exceed the bound.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        chunk_size, chunks_per_call, lanes = chunking
        self.name = name
        self.chunk_size = chunk_size
        self.uses_xla = uses_xla
        self._step = step
        self._zeros = [tf.zeros(spec.shape) for spec in unit.sums_spec()]
        self._capacity = chunk_size * chunks_per_call
        self._counts = [tf.constant(count) for count in range(chunks_per_call + 1)]
        specs = [*unit.chunk_spec(self._capacity), tf.TensorSpec([self._capacity])]
        self._lanes = [[_aligned_zeros(spec) for spec in specs] for _ in range(lanes)]
        self._pool = concurrent.futures.ThreadPoolExecutor(lanes, "tfdpsc-chunks")
        self._add = tf.function(lambda lanes: [tf.add_n(each) for each in zip(*lanes, strict=True)])
        self._output_shape = self._call(self._lanes[0], chunk_size, self._zeros)[1].shape[1:]

    def clipped_sum(self, features: RowSource, batch: Batch) -> ClippedSum:
        """Sums the batch's clipped gradients."""
        slots = _pad(batch, self.chunk_size)
        if np.any((slots.rows < 0) | (slots.rows >= features.shape[0])):
            raise IndexError(f"The batch points outside the {features.shape[0]} rows of features.")
        outputs = np.zeros((len(slots.rows), *self._output_shape), np.float32)
        norms = np.zeros(len(slots.rows), np.float32)
        # Lanes get fixed shares, and not chunks as they come free, so that rounding repeats.
        chunks = len(slots.rows) // self.chunk_size
        lanes = max(min(len(self._lanes), chunks), 1)
        edges = [chunks * lane // lanes * self.chunk_size for lane in range(lanes + 1)]

        def run_lane(lane: int) -> list[tf.Tensor]:
            buffers, sums, end = self._lanes[lane], self._zeros, edges[lane + 1]
            for start in range(edges[lane], end, self._capacity):
                units = min(self._capacity, end - start)
                part = slice(start, start + units)
                _gather(features, slots.rows[part].ravel(), buffers[0][:units])
                for buffer, values in zip(buffers[1:], slots[1:], strict=True):
                    buffer[:units] = values[part]
                sums, outputs[part], norms[part] = self._call(buffers, units, sums)
            return sums

        others = [self._pool.submit(run_lane, lane) for lane in range(1, lanes)]
        try:
            sums = run_lane(0)
        finally:
            concurrent.futures.wait(others)
        for other in others:
            sums = self._add([sums, other.result()])
        outputs = outputs[: len(batch.rows)]
        outputs[batch.row_weights == 0] = 0
        # A unit without real rows ran on another's features, which its norm must not show.
        norms = np.where(batch.row_weights.any(axis=1), norms[: len(outputs)], np.float32(0))
        return ClippedSum(list(sums), outputs, norms)

    def _call(
        self, buffers: list[np.ndarray], units: int, sums: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], np.ndarray, np.ndarray]:
        """Lends the buffers to the step without a copy. Reading its outputs waits for its end."""
        *chunks, weights = (tf.experimental.dlpack.from_dlpack(b.__dlpack__()) for b in buffers)
        count = self._counts[units // self.chunk_size]
        sums, outputs, norms = self._step(Unit(*chunks), weights, count, sums)
        return sums, outputs.numpy()[:units], norms.numpy()[:units]


def _pad(batch: Batch, chunk_size: int) -> _Slots:
    """Pads with copies of weight zero. Unlike zeros, a copy brings no NaN of its own.

    A padding row copies its unit's first real row. A slot past the end copies the last unit.
    """
    real = batch.row_weights != 0
    used = real.any(axis=1)
    count = len(real)
    units = np.minimum(np.arange(count + -count % chunk_size), count - 1)
    places = np.where(real, np.arange(real.shape[1]), real.argmax(axis=1)[:, None])[units]
    rows = np.where(used[units, None], batch.rows[units[:, None], places], 0)
    weights = np.zeros(len(units), np.float32)
    weights[:count] = np.where(used, np.clip(batch.unit_weights, 0, 1), 0)
    seeds = dropout_seeds.unit_seeds(
        secrets.randbits(64) if batch.seed is None else batch.seed, rows[:, 0]
    )
    targets = batch.targets[units[:, None], places]
    return _Slots(rows, targets, batch.row_weights[units], seeds, weights)


def _gather(features: RowSource, rows: np.ndarray, buffer: np.ndarray) -> None:
    into = buffer.reshape(len(rows), *buffer.shape[2:])
    is_plain = isinstance(features, np.ndarray) and features.flags.c_contiguous
    if is_plain and np.asarray(features).dtype == np.float32:
        # One copy instead of two. The default mode would buffer; the rows are already checked.
        np.take(np.asarray(features), rows, axis=0, out=into, mode="clip")
    else:
        into[...] = features[rows]


def _aligned_zeros(spec: tf.TensorSpec) -> np.ndarray:
    size = math.prod(spec.shape) * spec.dtype.size
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(spec.dtype.as_numpy_dtype).reshape(spec.shape)

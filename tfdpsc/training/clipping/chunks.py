"""The interface of a clipping engine, and the engine that feeds a batch to a step in chunks.

Guarantee: each unit of the batch is added exactly once, with a weight in [0, 1], and padding has
weight zero. So the sizes in `Chunking` change the speed and the rounding, and never the bound.
"""

import concurrent.futures
import dataclasses
import functools
import secrets
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.models import tf_internals
from tfdpsc.training.clipping import unit_loss
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss


class RowSource(Protocol):
    """The features of all training rows: an array, or a file that is indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Batch:
    """One draw of units. A unit is what privacy protects: a record, or a person's rows.

    A unit's gradient is that of Σ row_weight·loss over its rows. It is clipped as one, and then
    scaled by its unit weight.

    Attributes:
        rows: Indices into the features, [units, rows per unit]. There may be no units.
        targets: float32, [units, rows per unit, target width].
        row_weights: float32, [units, rows per unit]. Zero marks padding.
        unit_weights: float32 in [0, 1], [units].
        seed: Fixes dropout and the model's other random draws, in [0, 2**64). It must be secret
            and new in every step. None takes one from the operating system.
    """

    rows: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray
    unit_weights: np.ndarray
    seed: int | None = None

    def take(self, units: np.ndarray | list[int] | slice) -> "Batch":
        """Returns the batch of some of the units."""
        weights = self.row_weights[units], self.unit_weights[units]
        return Batch(self.rows[units], self.targets[units], *weights, self.seed)


@dataclasses.dataclass(frozen=True)
class ClippedSum:
    """A batch's summed gradients, with by-products. All of it is private until noise is added.

    Attributes:
        gradients: One dense float32 tensor for each of the model's `trainable_variables`.
        fetch: Gives `outputs` and `norms`. It waits for the device, so it is called only on demand.
    """

    gradients: list[tf.Tensor]
    fetch: Callable[[], tuple[np.ndarray, np.ndarray]]

    @property
    def outputs(self) -> np.ndarray:
        """The model's outputs in this pass, [units, rows per unit, width]. Zero for padding."""
        return self.fetch()[0]

    @property
    def norms(self) -> np.ndarray:
        """Each unit's gradient norm, maybe not finite. Without a clip norm, an upper bound."""
        return self.fetch()[1]


class Engine(Protocol):
    """Sums the clipped gradients of a batch's units.

    Guarantee: one more unit, whatever it holds, moves the sum by at most the clip norm in L2. A
    unit whose features or gradient are not finite adds zero.
    """

    name: str
    chunk_size: int  # Units that are clipped together.
    uses_xla: bool

    def clipped_sum(self, features: RowSource, batch: Batch) -> ClippedSum: ...


# The sums with the chunks added, the model's outputs, and the units' gradient norms.
ChunkResult = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]
# Takes chunks end to end, their unit weights, how many of them to read, and the sums so far.
ChunkStep = Callable[[Unit, tf.Tensor, tf.Tensor, list[tf.Tensor]], ChunkResult]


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
    """An `Engine` that runs a step over the chunks of a batch. One thread at a time may call it."""

    def __init__(
        self, name: str, unit: UnitLoss, chunking: Chunking, step: ChunkStep, *, uses_xla: bool
    ) -> None:
        """Runs the step once, on zeros, and turns TensorFloat-32 off for the process."""
        # With ten bits of precision in a GPU's products, a clipped gradient could exceed the bound.
        runtime.use_full_precision()
        self.chunk_size, chunks_per_call, self._lanes = chunking
        self.name, self.uses_xla = name, uses_xla
        self._step, self._device = step, unit.variables[0].device
        self._zeros = [tf.zeros(spec.shape) for spec in unit.sums_spec()]
        self._capacity = self.chunk_size * chunks_per_call
        self._counts = [tf.constant(count) for count in range(chunks_per_call + 1)]
        self._specs = [*unit.chunk_spec(self._capacity), tf.TensorSpec([self._capacity])]
        self._pool = concurrent.futures.ThreadPoolExecutor(self._lanes, "tfdpsc-chunks")
        add = tf.function(lambda a, b: list(map(tf.add, a, b)), autograph=False)
        self._add = add.get_concrete_function(unit.sums_spec(), unit.sums_spec())
        *blank, weights = (tf.zeros(spec.shape, spec.dtype) for spec in self._specs)
        _, outputs, _ = step(Unit(*blank), weights, self._counts[1], self._zeros)
        self._no_outputs = outputs.numpy()[:0]

    def clipped_sum(self, features: RowSource, batch: Batch) -> ClippedSum:
        """Sums the batch's clipped gradients. A GPU runs one chunk while the next is gathered."""
        slots = _pad(batch, self.chunk_size)
        if np.any((slots.rows < 0) | (slots.rows >= features.shape[0])):
            raise IndexError(f"The batch points outside the {features.shape[0]} rows of features.")
        # Lanes get fixed shares, and not chunks as they come free, so that rounding repeats.
        chunks = len(slots.rows) // self.chunk_size
        lanes = max(min(self._lanes, chunks), 1)
        edges = [chunks * lane // lanes * self.chunk_size for lane in range(lanes + 1)]
        by_start: dict[int, tuple[int, tf.Tensor, tf.Tensor]] = {}

        def run_lane(lane: int) -> list[tf.Tensor]:
            sums, end = self._zeros, edges[lane + 1]
            for start in range(edges[lane], end, self._capacity):
                units = min(self._capacity, end - start)
                *chunk, weights = self._tensors(features, slots, slice(start, start + units))
                count = self._counts[units // self.chunk_size]
                with tf.device(self._device):  # A thread does not inherit its caller's.
                    sums, outputs, norms = self._step(Unit(*chunk), weights, count, sums)
                by_start[start] = units, outputs, norms
            return sums

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            calls, count = [by_start[start] for start in sorted(by_start)], len(batch.rows)
            outputs = np.concatenate([self._no_outputs, *(o.numpy()[:n] for n, o, _ in calls)])
            norms = np.concatenate([np.zeros(0, "f4"), *(o.numpy()[:n] for n, _, o in calls)])
            outputs[:count][batch.row_weights == 0] = 0
            # A unit without real rows ran on another's features, which its norm must not show.
            norms[:count][~batch.row_weights.any(axis=1)] = 0
            return outputs[:count], norms[:count]

        others = [self._pool.submit(run_lane, lane) for lane in range(1, lanes)]
        try:
            sums = run_lane(0)
        finally:
            concurrent.futures.wait(others)
        for other in others:
            sums = tf_internals.call_unchecked(self._add, [*sums, *other.result()])
        return ClippedSum(list(sums), functools.cache(fetch))

    def _tensors(self, features: RowSource, slots: _Slots, part: slice) -> list[tf.Tensor]:
        """One call's inputs. The step reads only as many chunks as are filled in."""
        arrays = [tf_internals.aligned_array(spec) for spec in self._specs]
        units = part.stop - part.start
        _gather(features, slots.rows[part].ravel(), arrays[0][:units])
        for array, values in zip(arrays[1:], slots[1:], strict=True):
            array[:units] = values[part]
        return [tf_internals.to_tensor(array) for array in arrays]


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
    step_seed = secrets.randbits(64) if batch.seed is None else batch.seed
    seeds = unit_loss.unit_seeds(step_seed, rows[:, 0])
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

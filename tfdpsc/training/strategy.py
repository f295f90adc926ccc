"""A group of several devices or machines, on a `tf.distribute` strategy.

Devices clip their own units, and the sums are all-reduced. Then every worker adds the same noise to
the same total and takes the same step, so the noise is σ·C once, however many there are.
"""

import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.clipping.chunks import Batch, ClippedSum, Engine, RowSource
from tfdpsc.training.devices import ReplicaGroup


class StrategyGroup(ReplicaGroup):
    """The strategy's replicas.

    Attributes:
        models: The model on each of this worker's devices, once there is an engine.
    """

    def __init__(self, strategy: tf.distribute.Strategy, index: int = 0, size: int = 1) -> None:
        self.index, self.size, self.replicas = index, size, strategy.num_replicas_in_sync
        self.devices: Sequence[str] = strategy.extended.worker_devices
        self.models: list[Any] = []

        self._strategy = strategy
        signature = [[tf.TensorSpec([None])] * len(self.devices)]
        self._reduce = tf.function(self.all_reduce, input_signature=signature, autograph=False)

    def engine(
        self, model: Any, copy: Callable[[], Any] | None, make: Callable[[Any], Engine]
    ) -> Engine:
        self.models, engines = [model], [make(model)]
        for device in self.devices[1:]:
            assert copy is not None
            with tf.device(device):
                self.models.append(copy())
                engines.append(make(self.models[-1]))
        self._copy_weights = tf.function(self._assign_weights, autograph=False)
        return _ReplicatedEngine(self, engines, [v.shape for v in model.trainable_variables])

    def synchronize(self) -> None:
        if len(self.models) > 1:
            self._copy_weights()

    def noise_source(self, local: Randomness) -> Randomness:
        # The chief's key is new for every attempt, and is never stored.
        return local if self.size == 1 else Randomness(self.exchange(local.key())[0].hex())

    def total(self, value: float) -> float:
        return float(self._sum_over_workers(np.array([value]))[0])

    def exchange(self, message: bytes) -> list[bytes]:
        headers = self._gather(len(message).to_bytes(8, "little"), [8] * self.size)
        return self._gather(message, [int.from_bytes(header, "little") for header in headers])

    def all_reduce(self, vectors: Sequence[tf.Tensor]) -> tf.Tensor:
        """Sums one float32 vector from each device of each worker. Call it in a `tf.function`.

        Unlike `strategy.reduce`, the replicas' all-reduce never brings the vectors to the host.
        """

        def on_replica(vector: tf.Tensor) -> tf.Tensor:
            placed = tf.identity(vector)  # An argument has no device to send the total back to.
            return tf.distribute.get_replica_context().all_reduce("SUM", placed)

        local, strategy = iter(vectors), self._strategy
        values = strategy.experimental_distribute_values_from_function(lambda _: next(local))
        totals = strategy.run(on_replica, (values,))
        first, *others = strategy.experimental_local_results(totals)
        with tf.control_dependencies(others):  # Every device must take part, used or not.
            return tf.identity(first)

    @contextlib.contextmanager
    def reaching_workers(self) -> Iterator[None]:
        """Explains the error that an all-reduce raises once a worker is lost."""
        try:
            yield
        except tf.errors.OpError as error:
            if self.size == 1:
                raise
            raise ConnectionAbortedError(
                "Another worker has stopped or cannot be reached. Start the same command again "
                "on all of them: training carries on from its last checkpoint."
            ) from error

    def _assign_weights(self) -> None:
        first, *others = (model.trainable_variables for model in self.models)
        for variables in others:
            for source, target in zip(first, variables, strict=True):
                target.value.assign(source.value)

    def _sum_over_workers(self, values: np.ndarray) -> np.ndarray:
        vector = tf.constant(values, tf.float32)
        with self.reaching_workers():
            return self._reduce([vector, *[tf.zeros_like(vector)] * len(self.devices[1:])]).numpy()

    def _gather(self, message: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Each worker fills its own stretch of a sum. float32 holds two bytes exactly."""
        edges = np.cumsum([0, *(length + length % 2 for length in lengths)])
        buffer = bytearray(int(edges[-1]) + 2)
        buffer[edges[self.index] : edges[self.index] + len(message)] = message
        joined = self._sum_over_workers(np.frombuffer(buffer, "<u2")).astype("<u2").tobytes()
        return [joined[start : start + n] for start, n in zip(edges, lengths, strict=False)]


class _ReplicatedEngine:
    """Its gradients are the group's total. Its outputs and norms are this worker's own."""

    def __init__(self, group: StrategyGroup, engines: list[Engine], shapes: list[Any]) -> None:
        self.name, self.chunk_size = engines[0].name, engines[0].chunk_size
        self.uses_xla = engines[0].uses_xla
        self._group, self._engines = group, engines
        self._pool = concurrent.futures.ThreadPoolExecutor(len(engines), "tfdpsc-replicas")
        sizes = [math.prod(shape) for shape in shapes]

        def add_up(*parts: tf.Tensor) -> list[tf.Tensor]:
            vectors, local = [], iter(parts)
            for device in group.devices:
                with tf.device(device):
                    vectors.append(tf.concat([tf.reshape(next(local), [-1]) for _ in shapes], 0))
            with tf.device(group.devices[0]):
                return list(map(tf.reshape, tf.split(group.all_reduce(vectors), sizes), shapes))

        specs = [tf.TensorSpec(shape) for shape in shapes] * len(engines)
        self._add_up = tf.function(add_up, autograph=False).get_concrete_function(*specs)

    def clipped_sum(self, features: RowSource, batch: Batch) -> ClippedSum:
        shares = np.array_split(np.arange(len(batch.rows)), len(self._engines))

        def on_device(index: int) -> ClippedSum:
            with tf.device(self._group.devices[index]):
                return self._engines[index].clipped_sum(features, batch.take(shares[index]))

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            outputs, norms = zip(*(each.fetch() for each in sums), strict=True)
            return np.concatenate(outputs), np.concatenate(norms)

        others = self._pool.map(on_device, range(1, len(self._engines)))
        sums = [on_device(0), *others]
        parts = [part for each in sums for part in each.gradients]
        with self._group.reaching_workers():
            return ClippedSum(list(tf_internals.call_unchecked(self._add_up, parts)), fetch)

"""A group of several devices or machines, on a `tf.distribute` strategy.

Devices clip their own units, and the sums are all-reduced. Then every worker adds the same noise to
the same total and takes the same step, so the noise is σ·C once, however many there are.
"""

import concurrent.futures
import faulthandler
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.training.clipping.chunks import Batch, ClippedSum, Engine, RowSource
from tfdpsc.training.devices import ReplicaGroup

_LOG = logging.getLogger(__name__)
# One strategy a process: a second would number its all-reduces as the first did, and fail.
_mirrored_strategy = functools.cache(tf.distribute.MirroredStrategy)


class StrategyGroup(ReplicaGroup):
    """The strategy's replicas. Once there is an engine, `models` has the one on each device."""

    def __init__(self, strategy: tf.distribute.Strategy, index: int = 0, size: int = 1) -> None:
        self.index, self.size, self.replicas = index, size, strategy.num_replicas_in_sync
        self._strategy, self._devices = strategy, strategy.extended.worker_devices
        self._pool = concurrent.futures.ThreadPoolExecutor(len(self._devices), "tfdpsc-replicas")
        signature = [[[tf.TensorSpec([None])]] * len(self._devices)]
        self._add_vectors = tf.function(self._all_reduce, signature, autograph=False)

    def engine(
        self, model: Any, copy: Callable[[], Any] | None, make: Callable[[Any], Engine]
    ) -> Engine:
        self.models, self._engines = [model], [make(model)]
        for device in self._devices[1:]:
            assert copy is not None
            with tf.device(device):
                self.models.append(copy())
                self._engines.append(make(self.models[-1]))
        self._add_sums = tf.function(self._all_reduce, autograph=False)
        self._copy_weights = tf.function(self._assign_weights, autograph=False)
        return self._engines[0]

    def clipped_sum(self, engine: Engine, features: RowSource, batch: Batch) -> ClippedSum:
        def on_device(own: Engine, share: np.ndarray) -> ClippedSum:
            with tf.device(own.device):
                return own.clipped_sum(features, batch.take(share))

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            outputs, norms = zip(*(each.fetch() for each in sums), strict=True)
            return np.concatenate(outputs), np.concatenate(norms)

        self._copy_weights()
        shares = np.array_split(np.arange(len(batch.rows)), len(self._engines))
        sums = list(self._pool.map(on_device, self._engines, shares))
        return ClippedSum(self._among_all(self._add_sums, [s.gradients for s in sums]), fetch)

    def exchange(self, message: bytes) -> list[bytes]:
        headers = self._gather(len(message).to_bytes(8, "little"), [8] * self.size)
        return self._gather(message, [int.from_bytes(header, "little") for header in headers])

    def _gather(self, message: bytes, lengths: Sequence[int]) -> list[bytes]:
        """Each worker fills its own stretch of a sum. float32 holds two bytes exactly."""
        edges = np.cumsum([0, *(length + length % 2 for length in lengths)])
        buffer = bytearray(int(edges[-1]) + 2)
        buffer[edges[self.index] : edges[self.index] + len(message)] = message
        own = tf.constant(np.frombuffer(buffer, "<u2"), tf.float32)
        by_device = [[own]] + [[tf.zeros_like(own)]] * len(self._devices[1:])
        joined = self._among_all(self._add_vectors, by_device)[0].numpy().astype("<u2").tobytes()
        return [joined[start : start + n] for start, n in zip(edges, lengths, strict=False)]

    def _among_all(self, add: Callable[[Any], Any], by_device: Any) -> list[tf.Tensor]:
        """Runs an all-reduce, and explains the error that it raises once a worker is lost."""
        try:
            return add(by_device)
        except tf.errors.OpError as error:
            if self.size == 1:
                raise
            raise ConnectionAbortedError(
                "Another worker has stopped or cannot be reached. Start the same command again "
                "on all of them: training carries on from its last checkpoint."
            ) from error

    def _all_reduce(self, by_device: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
        """Sums a list of float32 tensors from each device of each worker.

        Unlike `strategy.reduce`, the replicas' all-reduce never brings them to the host.
        """

        def on_replica(parts: Sequence[tf.Tensor]) -> tf.Tensor:
            vector = tf.concat([tf.reshape(part, [-1]) for part in parts], axis=0)
            return tf.distribute.get_replica_context().all_reduce("SUM", vector)

        local, strategy = iter(by_device), self._strategy
        values = strategy.experimental_distribute_values_from_function(lambda _: next(local))
        total, *others = strategy.experimental_local_results(strategy.run(on_replica, (values,)))
        # Every device must take part, used or not.
        with tf.control_dependencies(others), tf.device(self._devices[0]):
            parts = tf.split(total, list(map(tf.size, by_device[0])))
            return list(map(tf.reshape, parts, map(tf.shape, by_device[0])))

    def _assign_weights(self) -> None:
        first, *others = (model.trainable_variables for model in self.models)
        for variables in others:
            for source, target in zip(first, variables, strict=True):
                target.value.assign(source.value)


def mirrored() -> StrategyGroup:
    """Returns the group of this machine's GPUs."""
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) == 1:
        kind = devices[0].device_type
        _LOG.warning("--distribute=mirrored found only one %s. Leave it out, or add GPUs.", kind)
    return StrategyGroup(_mirrored_strategy(tuple(device.name for device in devices)))


def joined(timeout: float, index: int, size: int) -> StrategyGroup:
    """Returns the cluster in TF_CONFIG, once all its workers have started."""
    print(
        f"Waiting for the other workers. If they have not all started within {timeout:g} s, this "
        "one stops: then check TF_CONFIG and --join_timeout.",
        file=sys.stderr,
        flush=True,
    )
    # The strategy waits for ever, and holds Python's lock. These two work without that lock.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    with Path(os.devnull).open("w") as nowhere:
        faulthandler.dump_traceback_later(min(timeout, 1e6), file=nowhere, exit=True)
        try:
            return StrategyGroup(tf.distribute.MultiWorkerMirroredStrategy(), index, size)
        except tf.errors.OpError as error:
            raise ConnectionAbortedError(
                f"Cannot join the cluster ({type(error).__name__}). Check that this worker's port "
                "in TF_CONFIG is free, and start all the workers again."
            ) from error
        finally:
            faulthandler.cancel_dump_traceback_later()
            signal.signal(signal.SIGINT, handler)

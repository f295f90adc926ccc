"""What it costs to hide the noise's low bits.

    python -m benchmarks.noise

The real loop runs in turns with its own noise and with plain noise, which has a 32-bit angle and
no grid. Each keeps its best round.
"""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.networks import NETWORKS, Network
from benchmarks.trainers import ours
from tfdpsc.training import optimizer

_NETWORKS = ("cnn", "mlp", "text")
_ROUNDS, _STEPS = 3, 200
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(8))]


class _ThreeWordsAPair(optimizer.GradientNoise):
    def _draw(self) -> Any:
        self.spec = tf.TensorSpec([3, self.spec.shape[1]], tf.int32)
        return super()._draw()


def _plain_normal(bits: tf.Tensor) -> tf.Tensor:
    high, low = tf.unstack(tf.cast(bits[:2], tf.float64) + 2.0**31)
    uniform = (high + (low + 0.5) * 2.0**-32) * 2.0**-32
    radius = tf.sqrt(-2 * optimizer.logarithm(uniform))
    turns = tf.cast(bits[2] - tf.constant([[0], [1 << 30]]), tf.float64) * 2.0**-32
    x = math.pi / 2 - 2 * math.pi * tf.abs(turns)
    sines = x * tf.math.polyval([tf.constant(term, tf.float64) for term in _SINE], x * x)
    return tf.reshape(radius * sines, [-1])


@contextlib.contextmanager
def plain_noise() -> Iterator[None]:
    """Inside, the trainer's low bits give its records away."""
    with (
        mock.patch.object(optimizer, "GradientNoise", _ThreeWordsAPair),
        mock.patch.object(optimizer, "standard_normal", _plain_normal),
        mock.patch.object(optimizer, "snapped", lambda x, z, stddev, _: x + z * stddev),
    ):
        yield


def _seconds_a_step(network: Network) -> np.ndarray:
    """Returns the time on the clock and that of all threads, after the first step."""
    marks = []

    def on_step() -> bool:
        marks.append((time.perf_counter(), time.process_time()))
        return len(marks) > _STEPS

    ours.train(network, on_step)
    return np.subtract(marks[-1], marks[0]) / _STEPS


def main() -> None:
    print("| Network | ms a step | ÷ plain noise | CPU time ÷ plain noise |\n|---|---|---|---|")
    for name in _NETWORKS:
        own, plain = np.full((2, 2), np.inf)
        for _ in range(_ROUNDS):
            own = np.minimum(own, _seconds_a_step(NETWORKS[name]))
            with plain_noise():
                plain = np.minimum(plain, _seconds_a_step(NETWORKS[name]))
        clock, processor = own / plain
        print(f"| `{name}` | {own[0] * 1e3:.1f} | {clock:.2f} | {processor:.2f} |", flush=True)


if __name__ == "__main__":
    main()

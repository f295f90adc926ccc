"""The Gaussian noise on the summed gradients, made where the gradients are.

The host only makes random bits, on other threads and one step ahead. The device turns them into
Gaussians inside the optimizer's step, and rounds the noisy sums to the grid of `randomness.py`.

Guarantee: every step gets bits of its own, in memory that is never written again. They depend on
no record, so drawing them early releases nothing.
"""

import concurrent.futures
import math

import numpy as np
import tensorflow as tf

from tfdpsc.privacy.noise import StepNoise
from tfdpsc.privacy.randomness import snapped
from tfdpsc.training import transfer

_THREADS = 4
# The sine's Taylor series, highest power first. Within ±π/2 it is right to float64's last bit.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]


class GradientNoise:
    """Adds a charged plan's noise to sums that have the shapes of these variables.

    Attributes:
        spec: Of one step's bits. A plan without noise has none.
    """

    def __init__(self, noise: StepNoise, variables: list[tf.Variable]) -> None:
        self._noise, self._device = noise, variables[0].device
        self._pairs = [(math.prod(variable.shape) + 1) // 2 for variable in variables]
        pairs = sum(self._pairs) if noise.plan.noise_multiplier else 0
        self.spec = tf.TensorSpec([4, pairs], tf.int32)
        self._pool = concurrent.futures.ThreadPoolExecutor(_THREADS, "tfdpsc-noise")
        self._next = self._draw()

    def take_bits(self) -> tf.Tensor:
        """Hands out one step's bits, and starts on the next step's."""
        ready, self._next = self._next, self._draw()
        return ready.result()

    def added(self, sums: list[tf.Tensor], bits: tf.Tensor) -> list[tf.Tensor]:
        """Adds the noise in float64, and returns points of its grid in float32."""
        if not (stddev := self._noise.plan.gradient_stddev):
            return sums
        noised = []
        for total, own in zip(sums, tf.split(bits, self._pairs, axis=1), strict=True):
            normal = tf.reshape(standard_normal(own)[: math.prod(total.shape)], total.shape)
            on_grid = snapped(tf.cast(total, tf.float64), normal, stddev, tf.floor)
            noised.append(tf.cast(on_grid, tf.float32))
        return noised

    def _draw(self) -> concurrent.futures.Future[tf.Tensor]:
        bits = transfer.empty(self.spec)
        jobs = self._noise.bits_for_gradients(bits.reshape(-1).view(np.uint8))
        others = [self._pool.submit(job) for job in jobs[1:]]

        def finish() -> tf.Tensor:
            for job in (*jobs[:1], *(other.result for other in others)):
                job()
            with tf.device(self._device):
                return tf.identity(transfer.to_tensor(bits))

        return self._pool.submit(finish)


def standard_normal(bits: tf.Tensor) -> tf.Tensor:
    """The Box–Muller transform, from uniform int32 [4, n] to float64 [2n].

    A pair's radius takes 76 bits, so its tail reaches 10.3. Its angle takes 52, so the rays that
    pairs lie on are far closer together than the points of the grid.
    """
    # Unsigned, since a compiler may reorder added constants, and so lose the tail's low bits.
    high, low, _, shared = tf.unstack(tf.cast(tf.bitcast(bits, tf.uint32), tf.float64))
    lowest = tf.floor(shared * 2.0**-20)  # The last word gives 12 bits to the radius,
    fine = shared * 2.0**-20 - lowest  # and 20 to the angle.
    uniform = (high + (low + (lowest + 0.5) * 2.0**-12) * 2.0**-32) * 2.0**-32
    radius = tf.sqrt(-2 * tf.math.log(uniform))
    # The angle is θ = 2π·turns, and cos θ = sin(π/2 − |θ|). A quarter turn back gives sin θ.
    turns = (tf.cast(bits[2] - tf.constant([[0], [1 << 30]]), tf.float64) + fine) * 2.0**-32
    x = (0.25 - tf.abs(turns)) * (2 * math.pi)
    # On a CPU, XLA's own sine takes one value at a time, and would double the step's cost.
    sines = x * tf.math.polyval([tf.constant(term, tf.float64) for term in _SINE], x * x)
    return tf.reshape(radius * sines, [-1])

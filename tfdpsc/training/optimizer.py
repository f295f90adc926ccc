"""The private optimizer: noise on the clipped sum, and then a step of a Keras optimizer.

Noise is added once a step, in float64, and the sum is divided by the expected batch size. All that
follows, such as momentum, is post-processing. The optimizer is tensorflow-privacy's wherever that
is installed. Elsewhere the same noisy sum goes to the plain Keras one, which has the same state.
"""

import concurrent.futures
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.randomness import snapped
from tfdpsc.training import task, user_objects
from tfdpsc.training.settings import TrainingSettings, is_object

_AddNoise = Callable[[list[tf.Tensor], tf.Tensor], list[tf.Tensor]]
_LEAST_WEIGHTS_FOR_XLA = 1 << 14  # With fewer, compiling takes longer than it saves.
_THREADS = 4
# The sine's Taylor series, highest power first. Within ±π/2 it is right to float64's last bit.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]


class PrivateOptimizer:
    """Adds the plan's noise to a clipped sum, divides by the expected batch size, and steps.

    Weight regularizers do not read the data, so their gradient is added once, after the noise.
    """

    def __init__(self, model: keras.Model, settings: TrainingSettings, noise: StepNoise) -> None:
        variables = model.trainable_variables
        self._model, self._plan = model, noise.plan
        self._noise = GradientNoise(noise, [variable.value for variable in variables])
        self._scales = task.gradient_scales(model, settings.embedding_rate_factor)
        self._has_schedule = settings.learning_rate is None  # A Keras one, which sets the rate.
        if is_object(settings.optimizer):
            self.dp_optimizer = user_objects.recreate(settings.optimizer or "", self._make)
        elif settings.optimizer == "adam":
            self.dp_optimizer = self._make(keras.optimizers.Adam, beta_1=settings.momentum)
        else:
            self.dp_optimizer = self._make(keras.optimizers.SGD, momentum=settings.momentum)
        self.dp_optimizer.build(variables)
        self._uses_xla = sum(math.prod(v.shape) for v in variables) >= _LEAST_WEIGHTS_FOR_XLA
        self._traced = self._trace()

    def step(self, clipped_sum: list[tf.Tensor], learning_rate: float) -> None:
        """Starts one update. On a GPU it returns without waiting for it."""
        arguments = [self._noise.take_bits(), tf.constant(learning_rate, tf.float32), *clipped_sum]
        try:
            tf_internals.call_unchecked(self._traced, arguments)
        except tf.errors.OpError:
            if not self._uses_xla:
                raise
            # XLA cannot compile every optimizer, regularizer or constraint that a user may bring.
            self._uses_xla = False
            self._traced = self._trace()
            tf_internals.call_unchecked(self._traced, arguments)

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.dp_optimizer.variables]

    def set_state(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.dp_optimizer.variables, values, strict=True):
            variable.assign(value)

    def _make(self, base: type, **config: Any) -> Any:
        if not tf_privacy.is_installed():
            return base(**config)
        return _dp_optimizer(base, config, self._plan.l2_norm_clip, self._noise.added)

    def _trace(self) -> Any:
        sums = [tf.TensorSpec(v.shape, tf.float32) for v in self._model.trainable_variables]
        function = tf.function(self._step, jit_compile=self._uses_xla, autograph=False)
        return function.get_concrete_function(self._noise.spec, tf.TensorSpec(()), sums)

    def _step(self, bits: tf.Tensor, learning_rate: tf.Tensor, sums: list[tf.Tensor]) -> None:
        variables = self._model.trainable_variables
        if not self._has_schedule:
            self.dp_optimizer.learning_rate.assign(learning_rate)
        add_noise = (
            self.dp_optimizer._compute_gradients if tf_privacy.is_installed() else self._noise.added
        )
        gradients = [
            tf.cast(total / self._plan.expected_batch_size, variable.dtype)
            for total, variable in zip(add_noise(sums, bits), variables, strict=True)
        ]
        for index, variable in enumerate(variables):
            if id(variable) in self._scales:
                gradients[index] *= self._scales[id(variable)]
            if variable.regularizer is not None:
                with tf.GradientTape() as tape:
                    penalty = variable.regularizer(tf.convert_to_tensor(variable))
                gradients[index] += tape.gradient(
                    penalty, variable.value, unconnected_gradients="zero"
                )
        self.dp_optimizer.apply_gradients(zip(gradients, variables, strict=True))


def _dp_optimizer(
    base: type, config: dict[str, Any], clip_norm: float | None, add_noise: _AddNoise
) -> Any:
    """tensorflow-privacy's version of an optimizer, for a sum that is already clipped."""
    query: Any = tf_privacy.load("dp_query.gaussian_query").GaussianSumQuery
    library = tf_privacy.load("optimizers.dp_optimizer_keras")
    parent: Any = library.make_keras_generic_optimizer_class(base)

    class SecureGaussianSumQuery(query):
        def get_noised_result(self, sample_state: Any, global_state: Any) -> Any:
            # The stock noise repeats under XLA and after a seed.
            return add_noise(*sample_state), global_state, None

    class ClippedSumOptimizer(parent):
        def _compute_gradients(self, sums: list[tf.Tensor], bits: tf.Tensor) -> list[tf.Tensor]:
            # The stock method clips by a full Jacobian, and divides by the drawn batch size.
            self._was_dp_gradients_called = True
            return self._dp_sum_query.get_noised_result((sums, bits), self._global_state)[0]

    # Both libraries have this setting. It is Keras's that acts.
    accumulated = config.pop("gradient_accumulation_steps", None)
    optimizer = ClippedSumOptimizer(SecureGaussianSumQuery(clip_norm or 1.0, 0.0), **config)
    optimizer.gradient_accumulation_steps = accumulated
    return optimizer


class GradientNoise:
    """Adds a charged plan's noise to sums that have the shapes of these variables.

    The host only makes random bits, on other threads and one step ahead. The device turns them into
    Gaussians inside the optimizer's step, and rounds the noisy sums to the grid of `randomness.py`.

    Guarantee: every step gets bits of its own, in memory that is never written again. They depend
    on no record, so drawing them early releases nothing.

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
        for total, part in zip(sums, tf.split(bits, self._pairs, axis=1), strict=True):
            normal = tf.reshape(standard_normal(part)[: math.prod(total.shape)], total.shape)
            on_grid = snapped(tf.cast(total, tf.float64), normal, stddev, tf.floor)
            noised.append(tf.cast(on_grid, tf.float32))
        return noised

    def _draw(self) -> concurrent.futures.Future[tf.Tensor]:
        bits = tf_internals.aligned_array(self.spec)
        jobs = self._noise.bits_for_gradients(bits.reshape(-1).view(np.uint8))
        others = [self._pool.submit(job) for job in jobs[1:]]

        def finish() -> tf.Tensor:
            for job in (*jobs[:1], *(other.result for other in others)):
                job()
            with tf.device(self._device):
                return tf.identity(tf_internals.to_tensor(bits))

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

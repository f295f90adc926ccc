"""The private optimizer: noise on the clipped sum, a Keras optimizer's step, and adaptive clipping.

Noise is added once a step, in float64, and the sum is divided by the expected batch size. All that
follows, such as momentum, is post-processing. The optimizer is tensorflow-privacy's wherever that
is installed. Elsewhere the same noisy sum goes to the plain Keras one, which has the same state.
"""

import concurrent.futures
import dataclasses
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
from tfdpsc.training import task
from tfdpsc.training.clipping.chunks import Batch
from tfdpsc.training.settings import TrainingSettings, is_object, object_of

_LEAST_WEIGHTS_FOR_XLA = 1 << 14  # With fewer, compiling takes longer than it saves.
_CLIP_RATE, _WIDEST_CLIP_RATIO = 0.2, 1e6
# Taylor series in x², highest power first. Where they are used, they are right to the last bit.
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11))]
_ARTANH = [1 / (2 * k + 1) for k in reversed(range(10))]
_BITS_OF_ROOT_HALF = int(np.sqrt(0.5).view(np.int64))


class PrivateOptimizer:
    """Adds the plan's noise to a clipped sum, divides by the expected batch size, and steps.

    Weight regularizers do not read the data, so their gradient is added once, after the noise.
    """

    def __init__(self, model: keras.Model, settings: TrainingSettings, noise: StepNoise) -> None:
        self._variables = variables = model.trainable_variables
        self._plan, self._noise = noise.plan, GradientNoise(noise, variables)
        self._scales = task.gradient_scales(model, settings.embedding_rate_factor)
        self._has_schedule = settings.learning_rate is None  # A Keras one, which sets the rate.
        momentum = settings.momentum
        if is_object(settings.optimizer):
            blueprint = object_of(settings.optimizer or "")
            self.dp_optimizer = _dp_optimizer(blueprint.kind, self._noise, **blueprint.config)
            self.dp_optimizer.loss_scale_factor = None  # It would undo a scaling that never was.
            if blueprint.undecayed:
                self.dp_optimizer.exclude_from_weight_decay(var_names=[blueprint.undecayed])
        elif settings.optimizer == "adam":
            self.dp_optimizer = _dp_optimizer(keras.optimizers.Adam, self._noise, beta_1=momentum)
        else:
            self.dp_optimizer = _dp_optimizer(keras.optimizers.SGD, self._noise, momentum=momentum)
        self.dp_optimizer.build(variables)
        self._trace(xla=sum(math.prod(v.shape) for v in variables) >= _LEAST_WEIGHTS_FOR_XLA)

    def step(self, clipped_sum: list[tf.Tensor], learning_rate: float) -> None:
        """Starts one update. On a GPU it returns without waiting for it."""
        arguments = [self._noise.take_bits(), tf.constant(learning_rate, tf.float32), *clipped_sum]
        try:
            tf_internals.call_unchecked(self._traced, arguments)
        except tf.errors.OpError:
            if not self._uses_xla:
                raise
            # XLA cannot compile every optimizer, regularizer or constraint that a user may bring.
            self._trace(xla=False)
            tf_internals.call_unchecked(self._traced, arguments)

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.dp_optimizer.variables]

    def set_state(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.dp_optimizer.variables, values, strict=True):
            variable.assign(value)

    def _trace(self, xla: bool) -> None:
        sums = [tf.TensorSpec(variable.shape) for variable in self._variables]
        function = tf.function(self._step, jit_compile=xla, autograph=False)
        self._traced = function.get_concrete_function(self._noise.spec, tf.TensorSpec(()), sums)
        self._uses_xla = xla

    def _step(self, bits: tf.Tensor, learning_rate: tf.Tensor, sums: list[tf.Tensor]) -> None:
        if not self._has_schedule:
            self.dp_optimizer.learning_rate.assign(learning_rate)
        is_theirs, gradients = tf_privacy.is_installed(), []
        add_noise = self.dp_optimizer._compute_gradients if is_theirs else self._noise.added
        for total, variable in zip(add_noise(sums, bits), self._variables, strict=True):
            gradient = tf.cast(total / self._plan.expected_batch_size, variable.dtype)
            if id(variable) in self._scales:
                gradient *= self._scales[id(variable)]
            if variable.regularizer is not None:
                with tf.GradientTape() as tape:
                    penalty = variable.regularizer(tf.convert_to_tensor(variable))
                gradient += tape.gradient(penalty, variable.value, unconnected_gradients="zero")
            gradients.append(gradient)
        self.dp_optimizer.apply_gradients(zip(gradients, self._variables, strict=True))


def _dp_optimizer(base: type, noise: "GradientNoise", **config: Any) -> Any:
    """Returns tensorflow-privacy's version of an optimizer, for a sum that is already clipped."""
    if not tf_privacy.is_installed():
        return base(**config)
    query: Any = tf_privacy.load("dp_query.gaussian_query").GaussianSumQuery
    library = tf_privacy.load("optimizers.dp_optimizer_keras")
    parent: Any = library.make_keras_generic_optimizer_class(base)

    class SecureGaussianSumQuery(query):
        def get_noised_result(self, sample_state: Any, global_state: Any) -> Any:
            # The stock noise repeats under XLA and after a seed.
            return noise.added(*sample_state), global_state, None

    class ClippedSumOptimizer(parent):
        def _compute_gradients(self, sums: list[tf.Tensor], bits: tf.Tensor) -> list[tf.Tensor]:
            # The stock method clips by a full Jacobian, and divides by the drawn batch size.
            self._was_dp_gradients_called = True
            return self._dp_sum_query.get_noised_result((sums, bits), self._global_state)[0]

    # Both libraries have this setting. It is Keras's that acts.
    accumulated = config.pop("gradient_accumulation_steps", None)
    optimizer = ClippedSumOptimizer(SecureGaussianSumQuery(1.0, 0.0), **config)
    optimizer.gradient_accumulation_steps = accumulated
    return optimizer


class GradientNoise:
    """Adds a charged plan's noise to sums that have the shapes of these variables.

    The host only makes random bits, on a thread and one step ahead. The device turns them into
    Gaussians inside the optimizer's step, and rounds the noisy sums to the grid of `randomness.py`.

    Guarantee: every step gets bits of its own, in memory that is never written again. They depend
    on no record, so drawing them early releases nothing.

    Attributes:
        spec: Of one step's bits. A plan without noise has none.
    """

    def __init__(self, noise: StepNoise, variables: Sequence[keras.Variable]) -> None:
        self._noise = noise
        self._pairs = [(math.prod(variable.shape) + 1) // 2 for variable in variables]
        pairs = sum(self._pairs) if noise.plan.noise_multiplier else 0
        self.spec = tf.TensorSpec([4, pairs], tf.int32)
        self._pool = concurrent.futures.ThreadPoolExecutor(1, "tfdpsc-noise")
        self._next = self._draw()

    def take_bits(self) -> tf.Tensor:
        """Hands out one step's bits, and starts on the next step's."""
        (bits, job), self._next = self._next, self._draw()
        job.result()
        return tf_internals.to_tensor(bits)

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

    def _draw(self) -> tuple[np.ndarray, concurrent.futures.Future[None]]:
        bits = tf_internals.aligned_array(self.spec)
        return bits, self._pool.submit(self._noise.bits_for_gradients(bits.ravel().view(np.uint8)))


@tf.function(input_signature=[tf.TensorSpec([4, None], tf.int32)], autograph=False)
def standard_normal(bits: tf.Tensor) -> tf.Tensor:
    """The Box–Muller transform, from uniform int32 [4, n] to float64 [2n].

    A pair's radius takes 76 bits, so its tail reaches 10.3. Its angle takes 52, so the rays that
    pairs lie on are far closer together than the points of the grid. On a CPU, XLA's own sine and
    logarithm take one value at a time, so both are series here.
    """
    # Unsigned, since a compiler may reorder added constants, and so lose the tail's low bits.
    high, low, _, shared = tf.unstack(tf.cast(tf.bitcast(bits, tf.uint32), tf.float64))
    lowest = tf.floor(shared * 2.0**-20)  # The last word gives 12 bits to the radius,
    fine = shared * 2.0**-20 - lowest  # and 20 to the angle.
    uniform = (high + (low + (lowest + 0.5) * 2.0**-12) * 2.0**-32) * 2.0**-32
    radius = tf.sqrt(-2 * logarithm(uniform))
    # The angle is θ = 2π·turns, and cos θ = sin(π/2 − |θ|). A quarter turn back gives sin θ.
    turns = (tf.cast(bits[2] - tf.constant([[0], [1 << 30]]), tf.float64) + fine) * 2.0**-32
    return tf.reshape(radius * _odd_series(_SINE, (0.25 - tf.abs(turns)) * (2 * math.pi)), [-1])


def logarithm(x: tf.Tensor) -> tf.Tensor:
    """Of x = m·2^power, for an m from √½ to √2, whose own is 2·artanh((m − 1)/(m + 1))."""
    power = tf.bitwise.right_shift(tf.bitcast(x, tf.int64) - _BITS_OF_ROOT_HALF, 52)
    m = tf.bitcast(tf.bitcast(x, tf.int64) - power * 2**52, tf.float64)
    whole = tf.cast(tf.cast(power, tf.int32), tf.float64) * math.log(2)
    return whole + 2 * _odd_series(_ARTANH, (m - 1) / (m + 1))


def _odd_series(terms: list[float], x: tf.Tensor) -> tf.Tensor:
    return x * tf.math.polyval([tf.constant(term, tf.float64) for term in terms], x * x)


class AdaptiveClip:
    """A clip norm Cₜ that follows the plan's `clip_quantile` of the norms (Andrew et al., 2021).

    The engine keeps the plan's clip norm C. To clip at Cₜ, each gradient is first scaled by C/Cₜ.
    The sum's sensitivity and noise therefore never change, and neither does the size of a step.
    """

    def __init__(self, noise: StepNoise) -> None:
        self._plan, self._noise = noise.plan, noise
        self.state = {"clip_ratio": np.array(1.0, np.float32)}  # Cₜ / C

    def rescaled(self, batch: Batch) -> Batch:
        return dataclasses.replace(batch, row_weights=batch.row_weights / self.state["clip_ratio"])

    def update(self, norms: np.ndarray, pool: Callable[[Any], Any] = float) -> None:
        """Moves the estimate by a noisy count of unclipped units. `pool` sums over workers."""
        centred = pool(np.where(norms <= self._plan.l2_norm_clip, 0.5, -0.5).sum())
        unclipped = 0.5 + self._noise.noisy_clip_count(centred) / self._plan.expected_batch_size
        factor = np.exp(_CLIP_RATE * ((self._plan.clip_quantile or 0) - unclipped))
        limits = 1 / _WIDEST_CLIP_RATIO, _WIDEST_CLIP_RATIO
        self.state["clip_ratio"] = np.array(
            np.clip(self.state["clip_ratio"] * factor, *limits), "f4"
        )

"""tensorflow-privacy's DP optimizer, with our noise and an already clipped sum.

Noise is added once a step, in float64, and the sum is divided by the expected batch size. All that
follows, such as momentum, is post-processing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.noise import StepNoise
from tfdpsc.training.settings import TrainingSettings

_GaussianSumQuery: Any = tf_privacy.load("dp_query.gaussian_query").GaussianSumQuery
_make_dp_class = tf_privacy.load("optimizers.dp_optimizer_keras").make_keras_generic_optimizer_class


class SecureGaussianSumQuery(_GaussianSumQuery):
    """The Gaussian query with cryptographic noise. Its own repeats under XLA and after a seed."""

    def __init__(self, l2_norm_clip: float, draw: Callable[[int], np.ndarray] | None) -> None:
        """`draw` returns this many values of noise. None is for a run without privacy."""
        super().__init__(l2_norm_clip, 0.0)
        self._draw = draw

    def get_noised_result(self, sample_state: Any, global_state: Any) -> tuple[Any, Any, None]:
        if (draw := self._draw) is None:
            return sample_state, global_state, None
        totals = tf.nest.flatten(sample_state)
        sizes = [math.prod(total.shape) for total in totals]
        noise = tf.numpy_function(lambda: draw(sum(sizes)), [], tf.float64, stateful=True)
        noised = [
            tf.cast(tf.cast(total, tf.float64) + tf.reshape(part, total.shape), tf.float32)
            for total, part in zip(totals, tf.split(noise, sizes), strict=True)
        ]
        return tf.nest.pack_sequence_as(sample_state, noised), global_state, None


def _dp_class(base: type) -> type:
    parent: Any = _make_dp_class(base)

    class ClippedSumOptimizer(parent):
        def _compute_gradients(self, sums: Sequence[tf.Tensor], divisor: float) -> list[tf.Tensor]:
            # The stock method clips by a full Jacobian, and divides by the drawn batch size.
            self._was_dp_gradients_called = True
            noised, _, _ = self._dp_sum_query.get_noised_result(list(sums), self._global_state)
            return [total / divisor for total in noised]

    return ClippedSumOptimizer


_SGD, _ADAM = _dp_class(keras.optimizers.SGD), _dp_class(keras.optimizers.Adam)


class PrivateOptimizer:
    """Adds the plan's noise to a clipped sum, divides by the expected batch size, and steps.

    Weight regularizers do not read the data, so their gradient is added once, after the noise.
    """

    def __init__(self, model: keras.Model, settings: TrainingSettings, noise: StepNoise) -> None:
        plan = noise.plan
        draw = noise.for_gradients if plan.noise_multiplier else None
        query = SecureGaussianSumQuery(plan.l2_norm_clip or 1.0, draw)
        if settings.optimizer == "adam":
            self.dp_optimizer = _ADAM(query, learning_rate=0.0, beta_1=settings.momentum)
        else:
            self.dp_optimizer = _SGD(query, learning_rate=0.0, momentum=settings.momentum)
        # Keras 3 reads this attribute too, and there None means that nothing is accumulated.
        self.dp_optimizer.gradient_accumulation_steps = None
        self._model, self._plan = model, plan
        self.dp_optimizer.build(model.trainable_variables)
        sums = [tf.TensorSpec(v.shape, tf.float32) for v in model.trainable_variables]
        self._compiled = tf.function(self._step, autograph=False).get_concrete_function(
            sums, tf.TensorSpec((), tf.float32)
        )

    def step(self, clipped_sum: list[tf.Tensor], learning_rate: float) -> None:
        self._compiled(clipped_sum, tf.constant(learning_rate, tf.float32))

    def get_state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.dp_optimizer.variables]

    def set_state(self, values: Sequence[np.ndarray]) -> None:
        for variable, value in zip(self.dp_optimizer.variables, values, strict=True):
            variable.assign(value)

    def _step(self, clipped_sum: list[tf.Tensor], learning_rate: tf.Tensor) -> None:
        variables = self._model.trainable_variables
        self.dp_optimizer.learning_rate.assign(learning_rate)
        gradients = self.dp_optimizer._compute_gradients(
            clipped_sum, self._plan.expected_batch_size
        )
        gradients = [tf.cast(g, v.dtype) for g, v in zip(gradients, variables, strict=True)]
        for index, variable in enumerate(variables):
            if variable.regularizer is not None:
                with tf.GradientTape() as tape:
                    penalty = variable.regularizer(tf.convert_to_tensor(variable))
                gradients[index] += tape.gradient(
                    penalty, variable.value, unconnected_gradients="zero"
                )
        self.dp_optimizer.apply_gradients(zip(gradients, variables, strict=True))

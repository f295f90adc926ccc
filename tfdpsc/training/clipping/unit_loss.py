"""The loss of one unit, computed with no other unit in sight.

Guarantee: the model and the loss are given one unit's rows and seed, and what the model assigns
is discarded. So no layer, even one that mixes rows, can carry one unit's data into another's
gradient, which the analysis of DP-SGD assumes.
"""

from typing import NamedTuple

import keras
import tensorflow as tf

from tfdpsc.errors import InputError
from tfdpsc.models import tf_internals
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.training.clipping import dropout_seeds
from tfdpsc.training.clipping.per_example_gradients import sum_of_squares
from tfdpsc.training.clipping.types import Loss


class Unit(NamedTuple):
    """One unit's tensors. A chunk is the same with one more axis in front."""

    features: tf.Tensor  # [rows, *feature shape]
    targets: tf.Tensor  # [rows, target width]
    row_weights: tf.Tensor  # [rows]
    seed: tf.Tensor  # [2]


def require_own_draws(graph: tf.Graph) -> None:
    """Refuses a traced step with random numbers that do not come from the unit's seed."""
    if names := tf_internals.foreign_draws(graph):
        raise InputError(
            f"It draws random numbers outside Keras, with {', '.join(names)}. "
            + tf_internals.USE_KERAS_DRAWS
        )


class UnitLoss:
    """A model and a loss, applied to one unit.

    Attributes:
        model: The model.
        variables: The `tf.Variable` behind each of its trainable variables.
        spec: The shapes and types of a unit.
    """

    def __init__(self, model: keras.Model, loss: Loss, rows: int, target_width: int) -> None:
        if not model.trainable_variables:
            raise InputError(
                f"The model {model.name!r} has no trainable weights. Build it, or unfreeze a layer."
            )
        inputs = getattr(model, "inputs", None) or []
        if len(inputs) != 1 or None in inputs[0].shape[1:]:
            raise InputError(
                f"The model {model.name!r} must have one input of a fixed shape, but has "
                f"{[tuple(each.shape) for each in inputs]}. Build it on keras.Input(shape)."
            )
        self.model = model
        self.variables = [variable.value for variable in model.trainable_variables]
        self.spec = Unit(
            tf.TensorSpec([rows, *inputs[0].shape[1:]]),
            tf.TensorSpec([rows, target_width]),
            tf.TensorSpec([rows]),
            tf.TensorSpec([2], tf.int32),
        )
        self._loss = loss
        self._input_dtype = inputs[0].dtype
        self._takes_ids = tf.as_dtype(self._input_dtype).is_integer or any(
            isinstance(layer, keras.layers.Embedding) for layer in layers_in(model)
        )
        self._seed_states = dropout_seeds.seed_states(model)

    def __call__(self, unit: Unit) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives Σ row_weight·loss, and the model's outputs in float32."""
        features = unit.features
        if self._takes_ids:
            # NaN would become a wild index. Such a unit is dropped anyway: see `is_usable`.
            features = tf.where(tf.math.is_finite(features), features, 0.0)
        with dropout_seeds.seeded(self.model, self._seed_states, unit.seed):
            outputs = self.model(tf.cast(features, self._input_dtype), training=True)
        (outputs,) = tf.nest.flatten(outputs)
        outputs = tf.cast(outputs, tf.float32)
        losses = tf.ensure_shape(self._loss(outputs, unit.targets), unit.row_weights.shape)
        return tf.reduce_sum(losses * unit.row_weights), outputs

    def chunk_spec(self, units: int) -> Unit:
        """The shapes and types of a chunk."""
        return Unit(*(tf.TensorSpec([units, *part.shape], part.dtype) for part in self.spec))

    def sums_spec(self) -> list[tf.TensorSpec]:
        """The shapes and types of the summed gradients."""
        return [tf.TensorSpec(variable.shape) for variable in self.variables]


def is_usable(chunk: Unit) -> tf.Tensor:
    """Whether the squares of each unit's features have a finite sum, [units].

    The gradient alone would not tell: a saturating layer can hide an infinite feature.
    """
    features = tf.reshape(chunk.features, [*chunk.row_weights.shape, -1])
    return tf.reduce_all(tf.math.is_finite(sum_of_squares(features)), axis=1)

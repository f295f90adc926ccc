"""Per-example gradients of a chunk of units, in three representations, and their clipped sum.

`Full` holds the gradients. `Factored` and `Sparse` hold only a layer's activations and output
gradients, and find the norms from those: ghost clipping (Goodfellow, 2015; Li et al., 2022).
The first axis of every tensor counts units. A gradient has its variable's order, in any shape.

Guarantee, up to float32 rounding and whatever values the tensors hold:

- `squared_norms` is never below that of the gradient which `weighted_sum` adds for the unit, and
  is not finite if any entry is not.
- `weighted_sum` adds exactly zero for a unit of weight zero.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfdpsc.privacy import tf_privacy

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)

# When terms cancel, their sum keeps the rounding error of the terms. So a sum counts as no smaller
# than this share of its terms' total size. Unrelated terms reach it only past 65,000 positions.
_LEAST_SHARE = 1 / 256
_LEAST_FAN_OUT_TO_TURN = 256  # XLA's faster product needs a transposed copy, which then pays.


@dataclasses.dataclass(frozen=True)
class Full:
    """The gradients themselves, [units, ...], or else transposed: [units, fan out, fan in]."""

    values: tf.Tensor
    is_transposed: bool = False

    def squared_norms(self) -> tf.Tensor:
        return sum_of_squares(_flat(self.values))

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        total = tf.matmul(weights[None], _kept(_flat(self.values), weights))
        return Full(tf.reshape(total, [1, *self.values.shape[1:]]), self.is_transposed).per_unit()

    def per_unit(self) -> tf.Tensor:
        return _flat(tf.transpose(self.values, [0, 2, 1]) if self.is_transposed else self.values)


@dataclasses.dataclass(frozen=True)
class Factored:
    """A kernel's gradient as Σ activation ⊗ output gradient, over the positions of its use.

    Attributes:
        activations: What the kernel multiplied, [units, positions, fan in].
        output_gradients: The loss's gradient at the products, [units, positions, fan out].
        exact_norms: Whether norms must be exact. Otherwise any upper bound will do.
    """

    activations: tf.Tensor
    output_gradients: tf.Tensor
    exact_norms: bool = True

    def squared_norms(self) -> tf.Tensor:
        left, right = self.activations, self.output_gradients
        term_norms = tf.sqrt(sum_of_squares(left)) * tf.sqrt(sum_of_squares(right))
        bound = tf.square(tf.reduce_sum(term_norms, axis=1))  # The triangle inequality.
        if left.shape[1] == 1 or not self.exact_norms:
            return bound
        # Cancellation costs a Gram sum twice the digits that it costs the gradient: use float64.
        left, right = tf.cast(left, tf.float64), tf.cast(right, tf.float64)
        grams = tf.matmul(left, left, transpose_b=True) * tf.matmul(right, right, transpose_b=True)
        exact = tf.cast(tf.reduce_sum(grams, axis=[1, 2]), tf.float32)
        floored = tf.maximum(exact, _LEAST_SHARE**2 * bound)
        return tf.where(tf.math.is_finite(bound), floored, math.inf)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        scaled = _kept(self.output_gradients, weights) * weights[:, None, None]
        right = tf.reshape(scaled, [-1, scaled.shape[2]])
        if right.shape[1] < _LEAST_FAN_OUT_TO_TURN:
            left = tf.reshape(_kept(self.activations, weights), [right.shape[0], -1])
            return tf.matmul(left, right, transpose_a=True)
        turned = tf.where(weights[:, None] > 0, tf.transpose(self.activations, [2, 0, 1]), 0.0)
        return tf.matmul(_flat(turned), right)

    def per_unit(self) -> tf.Tensor:
        return self.in_full().per_unit()

    def in_full(self) -> Full:
        """XLA multiplies twice as fast this way round."""
        return Full(tf.matmul(self.output_gradients, self.activations, transpose_a=True), True)

    def is_cheaper_than_full(self) -> bool:
        """Compares the two Gram matrices with writing and twice reading the full gradient."""
        _, positions, fan_in = self.activations.shape
        fan_out = self.output_gradients.shape[2]
        gram_cost = 4 * positions**2 * (fan_in + fan_out)
        return positions == 1 or not self.exact_norms or gram_cost < 32 * fan_in * fan_out


@dataclasses.dataclass(frozen=True)
class Sparse:
    """An embedding table's gradient, as the rows that were looked up.

    Attributes:
        indices: In [0, table_rows), [units, positions]. They may repeat.
        output_gradients: The loss's gradient at the rows, [units, positions, width].
        table_rows: The table's first axis.
    """

    indices: tf.Tensor
    output_gradients: tf.Tensor
    table_rows: int

    def squared_norms(self) -> tf.Tensor:
        return Full(self.output_gradients).squared_norms()

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        scaled = _kept(self.output_gradients, weights) * weights[:, None, None]
        return tf.math.unsorted_segment_sum(scaled, self.indices, self.table_rows)

    def per_unit(self) -> tf.Tensor:
        return _flat(self._summed_at(self.indices, self.table_rows))

    def without_repeats(self) -> "Sparse":
        """Sums each index's gradients at one of its positions. Only then are the norms right."""
        units, positions = self.indices.shape
        if positions**2 < self.table_rows:
            equal = tf.cast(self.indices[:, :, None] == self.indices[:, None, :], tf.int32)
            first = tf.argmax(equal, axis=2, output_type=tf.int32)
        else:
            slots = self.indices + self.table_rows * tf.range(units)[:, None]
            places = tf.broadcast_to(tf.range(positions), [units, positions])
            by_slot = tf.math.unsorted_segment_min(places, slots, units * self.table_rows)
            first = tf.gather(by_slot, slots)
        return Sparse(self.indices, self._summed_at(first, positions), self.table_rows)

    def _summed_at(self, places: tf.Tensor, count: int) -> tf.Tensor:
        """Adds each unit's gradients into its own `count` places: [units, count, width]."""
        units = places.shape[0]
        slots = places + count * tf.range(units)[:, None]
        total = tf.math.unsorted_segment_sum(self.output_gradients, slots, units * count)
        return tf.reshape(total, [units, count, -1])


PerExampleGradient = Full | Factored | Sparse
# One use of a variable: its whole gradient, or the activations or indices and the output gradients.
Use = tuple[tf.Tensor, ...]


def combine(uses: Sequence[Use], table_rows: int, exact_norms: bool = True) -> PerExampleGradient:
    """Adds up all the uses of one variable, in the cheapest way that gives the sum's norm."""

    def read(use: Use) -> PerExampleGradient:
        if len(use) == 1:
            return Full(use[0])
        if use[0].dtype.is_integer:  # An index out of range would land among another unit's.
            return Sparse(tf.clip_by_value(use[0], 0, table_rows - 1), use[1], table_rows)
        return Factored(tf.cast(use[0], tf.float32), use[1], exact_norms)

    if len({(len(use), use[0].dtype, *use[0].shape[2:]) for use in uses}) > 1:
        return Full(tf.add_n([read(use).per_unit() for use in uses]))
    # Uses of one kind are further positions of one use. The tape gives one whole gradient at most.
    joined = read(tuple(tf.concat(list(parts), axis=1) for parts in zip(*uses, strict=True)))
    if isinstance(joined, Factored) and not joined.is_cheaper_than_full():
        return joined.in_full()
    return joined.without_repeats() if isinstance(joined, Sparse) else joined


def sum_of_squares(values: tf.Tensor) -> tf.Tensor:
    """Sums squares over the last axis, plus the most that underflow can have lost."""
    width = values.shape[-1]
    # On a CPU, XLA fuses the squares into a product with ones, but not into a reduction.
    sums = tf.matmul(tf.square(tf.reshape(values, [-1, width])), tf.ones([width, 1]))
    return tf.reshape(sums, values.shape[:-1]) + width * _SMALLEST_NORMAL


def _flat(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [values.shape[0], -1])


def _kept(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Blanks the units of weight zero. A product would not: 0·NaN is NaN."""
    keep = tf.reshape(weights > 0, [-1] + [1] * (values.shape.rank - 1))
    return tf.where(keep, values, 0.0)


def clip_and_sum(
    gradients: Sequence[PerExampleGradient], weights: tf.Tensor, clip_norm: float | None
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Gives Σ weight·gradient·min(1, clip_norm / ‖gradient‖) over the units, for each variable.

    Also gives each unit's norm before clipping.
    A unit adds exactly zero if its weight is zero, or if its squared norm is not a finite float32.

    Guarantee: each unit's term has an L2 norm of at most the clip norm, over all variables together
    and up to float32 rounding, and reads no other unit. So the clip norm is the sum's sensitivity
    to adding or removing a unit (Abadi et al., 2016, Algorithm 1).

    Args:
        gradients: For each variable, the gradients of all units.
        weights: In [0, 1], [units].
        clip_norm: None leaves out the factor that clips.
    """
    norms = tf.sqrt(tf.add_n([gradient.squared_norms() for gradient in gradients]))
    excess = 1.0 if clip_norm is None else tf.maximum(norms / clip_norm, 1.0)
    # The division comes last, or XLA would compute the weights again for each of their uses.
    weights /= tf.where(tf.math.is_finite(norms), excess, math.inf)
    return [gradient.weighted_sum(weights) for gradient in gradients], norms


def clip_and_sum_by_tf_privacy(
    gradients: Sequence[PerExampleGradient], weights: tf.Tensor, clip_norm: float | None
) -> tuple[list[tf.Tensor], tf.Tensor]:
    """`clip_and_sum` with tensorflow-privacy's own clipping, as a slow second opinion."""
    query = tf_privacy.load("dp_query.gaussian_query").GaussianSumQuery(clip_norm, 0.0)
    records = [gradient.per_unit() for gradient in gradients]
    norms = tf.map_fn(tf.linalg.global_norm, records, fn_output_signature=tf.float32)
    if clip_norm is not None:
        records = tf.map_fn(lambda record: query.preprocess_record(clip_norm, record), records)
    weights = tf.where(tf.math.is_finite(norms), weights, 0.0)
    return [Full(record).weighted_sum(weights) for record in records], norms

"""Per-example gradients of a chunk of units, in three representations, and their clipped sum.

`Full` holds the gradients. `Factored` and `Sparse` hold only a layer's activations and output
gradients, and find the norms from those: ghost clipping (Goodfellow, 2015; Li et al., 2022).
The first axis of every tensor counts units.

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

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)

# When terms cancel, their sum keeps the rounding error of the terms. So a sum counts as no smaller
# than this share of its terms' total size. Unrelated terms reach it only past 65,000 positions.
_LEAST_SHARE = 1 / 256


@dataclasses.dataclass(frozen=True)
class Layout:
    """A reshape and a transposition into a variable's shape. Neither can change a norm."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def restore(self, values: tf.Tensor) -> tf.Tensor:
        """[n, ...] -> [n, *variable shape]."""
        shaped = tf.reshape(values, [values.shape[0], *self.shape])
        return tf.transpose(shaped, [0, *(axis + 1 for axis in self.axes)])


@dataclasses.dataclass(frozen=True)
class Full:
    """The gradients themselves, [units, ...]. Without a layout they have the variable's shape."""

    values: tf.Tensor
    layout: Layout | None = None

    def squared_norms(self) -> tf.Tensor:
        return sum_of_squares(self._flat())

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        total = tf.matmul(weights[None], _kept(self._flat(), weights))
        return Full(tf.reshape(total, [1, *self.values.shape[1:]]), self.layout).per_unit()[0]

    def per_unit(self) -> tf.Tensor:
        return self.layout.restore(self.values) if self.layout else self.values

    def _flat(self) -> tf.Tensor:
        return tf.reshape(self.values, [self.values.shape[0], -1])


@dataclasses.dataclass(frozen=True)
class Factored:
    """A kernel's gradient as Σ output gradient ⊗ activation, over the positions of its use.

    Attributes:
        activations: What the kernel multiplied, [units, positions, fan in].
        output_gradients: The loss's gradient at the products, [units, positions, fan out].
        layout: How [fan out, fan in] maps to the variable. XLA multiplies faster this way round.
        exact_norms: Whether norms must be exact. Otherwise any upper bound will do.
    """

    activations: tf.Tensor
    output_gradients: tf.Tensor
    layout: Layout
    exact_norms: bool = True

    def squared_norms(self) -> tf.Tensor:
        left, right = self.activations, self.output_gradients
        term_norms = tf.sqrt(sum_of_squares(left)) * tf.sqrt(sum_of_squares(right))
        bound = tf.square(tf.reduce_sum(term_norms, axis=1))  # The triangle inequality.
        if self.activations.shape[1] == 1 or not self.exact_norms:
            return bound
        # Cancellation costs a Gram sum twice the digits that it costs the gradient: use float64.
        exact = tf.reduce_sum(_gram(left) * _gram(right), axis=[1, 2])
        floored = tf.maximum(tf.cast(exact, tf.float32), _LEAST_SHARE**2 * bound)
        return tf.where(tf.math.is_finite(bound), floored, math.inf)

    def weighted_sum(self, weights: tf.Tensor) -> tf.Tensor:
        activations = _kept(self.activations, weights)
        scaled = _kept(self.output_gradients, weights) * weights[:, None, None]
        # As [fan in, fan out] the product lies as most kernels do, and XLA drops the transposes.
        total = tf.matmul(_merge_units(activations), _merge_units(scaled), transpose_a=True)
        return self.layout.restore(tf.transpose(total)[None])[0]

    def per_unit(self) -> tf.Tensor:
        return self.in_full().per_unit()

    def in_full(self) -> Full:
        return Full(
            tf.matmul(self.output_gradients, self.activations, transpose_a=True), self.layout
        )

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
        return _sum_within_units(self.output_gradients, self.indices, self.table_rows)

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
        summed = _sum_within_units(self.output_gradients, first, positions)
        return Sparse(self.indices, summed, self.table_rows)


PerExampleGradient = Full | Factored | Sparse


def combine(uses: Sequence[PerExampleGradient]) -> PerExampleGradient:
    """Adds up all the uses of one variable, in the cheapest way that gives the sum's norm."""
    factored = [use for use in uses if isinstance(use, Factored)]
    sparse = [use for use in uses if isinstance(use, Sparse)]
    if len(sparse) == len(uses):
        indices = tf.concat([use.indices for use in sparse], axis=1)
        output_gradients = tf.concat([use.output_gradients for use in sparse], axis=1)
        return Sparse(indices, output_gradients, sparse[0].table_rows).without_repeats()
    if (
        len(factored) == len(uses)
        and len({(u.layout, u.activations.shape[2]) for u in factored}) == 1
    ):
        joined = dataclasses.replace(
            factored[0],
            activations=tf.concat([use.activations for use in factored], axis=1),
            output_gradients=tf.concat([use.output_gradients for use in factored], axis=1),
        )
        return joined if joined.is_cheaper_than_full() else joined.in_full()
    return Full(tf.add_n([use.per_unit() for use in uses]))


def sum_of_squares(values: tf.Tensor) -> tf.Tensor:
    """Sums squares over the last axis, plus the most that underflow can have lost."""
    width = values.shape[-1]
    # On a CPU, XLA fuses the squares into a product with ones, but not into a reduction.
    sums = tf.matmul(tf.square(tf.reshape(values, [-1, width])), tf.ones([width, 1]))
    return tf.reshape(sums, values.shape[:-1]) + width * _SMALLEST_NORMAL


def _gram(values: tf.Tensor) -> tf.Tensor:
    wide = tf.cast(values, tf.float64)
    return tf.matmul(wide, wide, transpose_b=True)


def _kept(values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Blanks the units of weight zero. A product would not: 0·NaN is NaN."""
    keep = tf.reshape(weights > 0, [-1] + [1] * (values.shape.rank - 1))
    return tf.where(keep, values, 0.0)


def _merge_units(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[-1]])


def _sum_within_units(values: tf.Tensor, places: tf.Tensor, count: int) -> tf.Tensor:
    """Adds each unit's values into its own `count` places: [units, count, width]."""
    units = values.shape[0]
    slots = places + count * tf.range(units)[:, None]
    total = tf.math.unsorted_segment_sum(values, slots, units * count)
    return tf.reshape(total, [units, count, -1])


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
    squared_norms = tf.add_n([gradient.squared_norms() for gradient in gradients])
    norms = tf.sqrt(squared_norms)
    if clip_norm is not None:
        weights *= clip_norm / tf.maximum(norms, clip_norm)
    weights = tf.where(tf.math.is_finite(squared_norms), weights, 0.0)
    return [gradient.weighted_sum(weights) for gradient in gradients], norms

"""The `tfp` engine: tensorflow-privacy's own clipping, as a slow second opinion.

Its optimizer differentiates every unit's loss through the whole chunk, so the cost grows with the
square of the chunk size, and one unit's NaN reaches all the others.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdpsc.privacy import tf_privacy
from tfdpsc.training.clipping.chunks import ChunkedEngine, Chunking, ChunkResult
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss, is_usable, require_seeded_draws

_CHUNK_SIZE = 4


def build(unit: UnitLoss, clip_norm: float | None, chunk_size: int | None) -> ChunkedEngine:
    """Gives the engine, which never uses XLA."""
    size = chunk_size or _CHUNK_SIZE
    clipped_sum = tf.function(_clipped_sum(unit, clip_norm, size), autograph=False)
    clipped_sum = clipped_sum.get_concrete_function(unit.chunk_spec(size), tf.TensorSpec([size]))
    require_seeded_draws(clipped_sum.graph)

    def step(chunk: Unit, weights: tf.Tensor, _: tf.Tensor, sums: list[tf.Tensor]) -> ChunkResult:
        weights = tf.where(is_usable(chunk), weights, 0.0)
        added, is_finite, outputs, norms = clipped_sum(chunk, weights)
        parts = [added] if is_finite else []
        if not is_finite:
            # Some unit spoiled the chunk. Run each among copies of itself, and keep the finite.
            lone_norms = []
            for index in range(size):
                copies = Unit(*(tf.gather(part, [index] * size) for part in chunk))
                added, is_finite, _, alike = clipped_sum(copies, tf.one_hot(index, size) * weights)
                parts += [added] if is_finite else []
                lone_norms.append(alike[index])
            norms = tf.stack(lone_norms)
        return [tf.add_n(terms) for terms in zip(sums, *parts, strict=True)], outputs, norms

    return ChunkedEngine("tfp", unit, Chunking(size), step, uses_xla=False)


def _clipped_sum(unit: UnitLoss, clip_norm: float | None, size: int) -> Callable[..., Any]:
    import tf_keras  # Seconds to import, and no other engine needs it.

    make_class = tf_privacy.load("optimizers.dp_optimizer_keras").make_keras_generic_optimizer_class

    def clipped_sum(chunk: Unit, weights: tf.Tensor) -> tuple[Any, ...]:
        query = _noiseless_query(clip_norm, weights)
        optimizer = make_class(tf_keras.optimizers.legacy.SGD)(query, num_microbatches=size)
        with tf.GradientTape() as tape:
            results = [unit(Unit(*(part[index] for part in chunk))) for index in range(size)]
            losses, outputs = map(tf.stack, zip(*results, strict=True))
        means = optimizer._compute_gradients(losses, unit.variables, tape=tape)
        sums = [tf.cast(mean, tf.float32) * size for mean, _ in means]
        return sums, tf.math.is_finite(tf.linalg.global_norm(sums)), outputs, query.norms

    return clipped_sum


def _noiseless_query(clip_norm: float | None, weights: tf.Tensor) -> Any:
    """tensorflow-privacy's Gaussian query, with a weight on each record after it is clipped."""
    base: Any = tf_privacy.load("dp_query.gaussian_query").GaussianSumQuery

    class WeightedQuery(base):
        def initial_sample_state(self, template: Any) -> Any:
            return tf.constant(0), super().initial_sample_state(template), tf.zeros_like(weights)

        def accumulate_record(self, params: Any, sample_state: Any, record: Any) -> Any:
            index, sums, norms = sample_state
            norm = tf.linalg.global_norm([tf.cast(part, tf.float32) for part in record])
            norms = tf.tensor_scatter_nd_update(norms, [[index]], [norm])
            if clip_norm is not None:
                record = self.preprocess_record(params, record)
            weighted = [tf.cast(weights[index], part.dtype) * part for part in record]
            return index + 1, self.accumulate_preprocessed_record(sums, weighted), norms

        def get_noised_result(self, sample_state: Any, global_state: Any) -> Any:
            _, sums, self.norms = sample_state
            return sums, global_state, None

    return WeightedQuery(l2_norm_clip=clip_norm or 1.0, stddev=0.0)

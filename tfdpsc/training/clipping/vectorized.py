"""The `layerwise` and `vectorized` engines: one unit's backward pass, mapped over a chunk."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfdpsc.models.keras_internals.patching import rewired
from tfdpsc.training.clipping import per_example_gradients, sizing, vectorizer
from tfdpsc.training.clipping.chunks import ChunkedEngine, ChunkResult, ChunkStep
from tfdpsc.training.clipping.clip import clip_and_sum
from tfdpsc.training.clipping.ghost.layer_rules import Recorder, Tap
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss, is_usable, require_own_draws

_Map = Callable[[Callable[[Unit], Any], Unit], Any]
_OneChunk = Callable[[Unit, tf.Tensor, list[tf.Tensor]], ChunkResult]


def build(
    name: str,
    unit: UnitLoss,
    clip_norm: float | None,
    chunk_size: int | None,
    expected_units: float | None,
) -> ChunkedEngine:
    """Gives the fastest variant that runs: vectorised or unit by unit, with XLA or without."""
    backward = _BackwardPass(unit, tapped=name == "layerwise", tight=clip_norm is not None)
    size = chunk_size or sizing.chunk_size(*backward.footprint(), expected_units)
    per_call = sizing.chunks_per_call(size, _size(unit.spec.features), expected_units)
    capacity, count = size * per_call, tf.TensorSpec([], tf.int32)
    signature = [unit.chunk_spec(capacity), tf.TensorSpec([capacity]), count, unit.sums_spec()]

    def attempt(map_units: _Map, xla: bool) -> ChunkedEngine:
        step = _looped(_chunk_step(backward, clip_norm, map_units), per_call, backward.output_shape)
        function = tf.function(step, jit_compile=xla, autograph=False)
        compiled = _unchecked(function.get_concrete_function(*signature))
        return ChunkedEngine(
            name, unit, size, compiled, uses_xla=xla, lanes=sizing.lanes(), chunks_per_call=per_call
        )

    variants: list[tuple[_Map, bool]] = [(backward.one_by_one, True)]
    if vectorizer.is_faithful_to(backward.function.graph):
        variants = [(vectorizer.mapped, True), (vectorizer.mapped, False), *variants]
    for map_units, xla in variants:
        # Both converters fail in many ways. A fault in the model shows again in the last attempt.
        with contextlib.suppress(Exception):
            return attempt(map_units, xla)
    return attempt(backward.one_by_one, xla=False)


class _BackwardPass:
    """Traces one unit's gradient once, and puts mapped results back together as forms."""

    def __init__(self, unit: UnitLoss, tapped: bool, tight: bool) -> None:
        self._unit = unit
        self._tapped = tapped
        self._tight = tight
        self._taps: list[Tap] = []
        self.function = tf.function(self._trace, autograph=False).get_concrete_function(unit.spec)
        require_own_draws(self.function.graph)
        self.output_shape = self.function.structured_outputs["outputs"].shape

    def _trace(self, unit: Unit) -> dict[str, Any]:
        model, variables = self._unit.model, self._unit.variables
        with tf.GradientTape() as tape:
            recorder = Recorder(model, tape)
            with rewired(model, recorder.replacements() if self._tapped else {}):
                loss, outputs = self._unit(unit)
        direct, signals = tape.gradient(loss, (variables, [tap.products for tap in recorder.taps]))
        reached = [pair for pair in zip(recorder.taps, signals, strict=True) if pair[1] is not None]
        self._taps = [tap for tap, _ in reached]
        return {
            "outputs": outputs,
            "direct": {i: _float32(g) for i, g in enumerate(direct) if g is not None},
            "tapped": [(tap.inputs, _float32(signal)) for tap, signal in reached],
        }

    def gradients(
        self, mapped: dict[str, Any]
    ) -> dict[int, per_example_gradients.PerExampleGradient]:
        """The form of each variable that the loss depends on, by its index."""
        index_of = {id(v): i for i, v in enumerate(self._unit.model.trainable_variables)}
        uses: dict[int, list[per_example_gradients.PerExampleGradient]] = {
            i: [per_example_gradients.Full(values)] for i, values in mapped["direct"].items()
        }
        for tap, (inputs, signals) in zip(self._taps, mapped["tapped"], strict=True):
            use: per_example_gradients.PerExampleGradient
            if tap.layout is None:
                use = per_example_gradients.Sparse(inputs, signals, tap.variable.shape[0])
            else:
                use = per_example_gradients.Factored(
                    _float32(inputs), signals, tap.layout, self._tight
                )
            uses.setdefault(index_of[id(tap.variable)], []).append(use)
        return {index: per_example_gradients.combine(each) for index, each in uses.items()}

    def footprint(self) -> tuple[int, int]:
        """Roughly how many numbers one unit's pass holds, and how many the sums hold."""
        kept = tf.nest.flatten([self.function.structured_outputs, self._unit.spec.features])
        for_repeats = sum(
            min(_size(tap.inputs) ** 2, tap.variable.shape[0]) // 4
            for tap in self._taps
            if tap.layout is None
        )
        # An untapped layer's activations are not among the results, and may be far larger.
        graph = self.function.graph
        from_features = {graph.inputs[0].ref()}
        for op in graph.get_operations():
            if any(tensor.ref() in from_features for tensor in op.inputs):
                from_features.update(tensor.ref() for tensor in op.outputs)
        largest = max(_size(reference.deref()) for reference in from_features)
        per_unit = max(sum(map(_size, kept)) + for_repeats, largest)
        return per_unit, sum(map(_size, self._unit.variables))

    def one_by_one(self, function: Callable[[Unit], Any], chunk: Unit) -> Any:
        """Maps with a loop, which any model allows."""
        signature = tf.nest.map_structure(
            tf.TensorSpec.from_tensor, self.function.structured_outputs
        )
        return tf.map_fn(function, chunk, fn_output_signature=signature)


def _chunk_step(backward: _BackwardPass, clip_norm: float | None, map_units: _Map) -> _OneChunk:
    def step(chunk: Unit, weights: tf.Tensor, sums: list[tf.Tensor]) -> ChunkResult:
        mapped = map_units(backward.function, chunk)
        gradients = backward.gradients(mapped)
        weights = tf.where(is_usable(chunk), weights, 0.0)
        added, norms = clip_and_sum(list(gradients.values()), weights, clip_norm)
        by_index = dict(zip(gradients, added, strict=True))
        sums = [total + by_index.get(i, 0.0) for i, total in enumerate(sums)]
        return sums, mapped["outputs"], norms

    return step


def _looped(add_chunk: _OneChunk, most: int, output_shape: tf.TensorShape) -> ChunkStep:
    """Runs up to `most` chunks in one call, since a call costs as much as a cache-sized chunk."""

    def step(units: Unit, weights: tf.Tensor, count: tf.Tensor, sums: list[tf.Tensor]) -> Any:
        if most == 1:
            return add_chunk(units, weights, sums)
        size = weights.shape[0] // most
        *chunks, weights = (tf.reshape(x, [most, size, *x.shape[1:]]) for x in (*units, weights))

        def body(index: tf.Tensor, sums: list[tf.Tensor], *kept: tf.Tensor) -> Any:
            sums, *new = add_chunk(Unit(*(x[index] for x in chunks)), weights[index], sums)
            pairs = zip(kept, new, strict=True)
            return (
                index + 1,
                sums,
                *(tf.tensor_scatter_nd_update(k, [index[None]], n[None]) for k, n in pairs),
            )

        start = (0, sums, tf.zeros([most, size, *output_shape]), tf.zeros([most, size]))
        _, sums, outputs, norms = tf.while_loop(
            lambda index, *_: index < count, body, start, parallel_iterations=1
        )
        return sums, tf.reshape(outputs, [-1, *output_shape]), tf.reshape(norms, [-1])

    return step


def _unchecked(function: Any) -> ChunkStep:
    """Calls a traced step without matching its signature, which takes longer than a small step."""

    def step(units: Unit, weights: tf.Tensor, count: tf.Tensor, sums: list[tf.Tensor]) -> Any:
        arguments = [*units, weights, count, *sums, *function.captured_inputs]
        *sums, outputs, norms = function.inference_fn.call_flat(*arguments)
        return sums, outputs, norms

    return step


def _float32(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    return tf.cast(vectorizer.densified(gradient), tf.float32)


def _size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() or 0

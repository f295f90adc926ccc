"""The `layerwise` and `vectorized` engines: one unit's backward pass, mapped over a chunk.

Guarantee: the pass is traced on a single unit and then mapped, so each unit's gradient is a
function of that unit alone, and nothing reaches the sums but through `clip_and_sum`.

Layer rules run inside that trace. Whatever they report is taken to be the gradient, both for its
norm and for the sum, so a wrong rule gives a wrong direction and never a longer one.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.training.clipping.chunks import ChunkedEngine, Chunking, ChunkResult, ChunkStep
from tfdpsc.training.clipping.gradients import (
    Factored,
    Full,
    Layout,
    PerExampleGradient,
    Sparse,
    clip_and_sum,
    combine,
)
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss, is_usable, require_seeded_draws

_CONFINED = "tfdpsc_confined_segments"
# The length of their result follows the text, and the vectorizer stacks results of one length.
_RAGGED = ("StringSplit", "StringNGrams", "UnicodeDecode")


class KernelUse(NamedTuple):
    """One use of a kernel or an embedding table by one unit, as a layer rule reports it."""

    variable: keras.Variable
    activations: tf.Tensor  # [positions, fan in], or for a table the indices [positions]
    products: tf.Tensor  # What the kernel gave, [positions, fan out].
    layout: Layout | None  # How [fan out, fan in] maps to the kernel. None for a table.


# Surrounds one forward pass under a tape, and gives the list to which it adds the kernels' uses.
LayerRules = Callable[
    [keras.Model, tf.GradientTape], contextlib.AbstractContextManager[list[KernelUse]]
]
_Map = Callable[[Callable[[Unit], Any], Unit], Any]
_OneChunk = Callable[[Unit, tf.Tensor, list[tf.Tensor]], ChunkResult]


class BackwardPass:
    """One unit's forward and backward pass, traced once.

    Attributes:
        unit: The model and its loss.
        function: The trace, from a `Unit` to the outputs and the parts of the gradient.
        uses: The reported uses that the loss depends on. All else is differentiated in full.
    """

    def __init__(self, unit: UnitLoss, rules: LayerRules | None) -> None:
        self.unit = unit
        self._rules: LayerRules = rules or (lambda model, tape: contextlib.nullcontext([]))
        self.uses: list[KernelUse] = []
        self.function = tf.function(self._trace, autograph=False).get_concrete_function(unit.spec)
        require_seeded_draws(self.function.graph)

    def _trace(self, unit: Unit) -> dict[str, Any]:
        with tf.GradientTape() as tape, self._rules(self.unit.model, tape) as uses:
            loss, outputs = self.unit(unit)
        full, at_uses = tape.gradient(loss, (self.unit.variables, [use.products for use in uses]))
        reached = [pair for pair in zip(uses, at_uses, strict=True) if pair[1] is not None]
        self.uses = [use for use, _ in reached]
        return {
            "outputs": outputs,
            "full": {i: _float32(each) for i, each in enumerate(full) if each is not None},
            "factors": [(use.activations, _float32(gradient)) for use, gradient in reached],
        }

    def gradients(self, mapped: dict[str, Any], exact_norms: bool) -> dict[int, PerExampleGradient]:
        """Reads a chunk's results as the gradients of each variable, by its index."""
        index_of = {id(v): i for i, v in enumerate(self.unit.model.trainable_variables)}
        parts: dict[int, list[PerExampleGradient]] = {
            index: [Full(values)] for index, values in mapped["full"].items()
        }
        for use, (activations, output_gradients) in zip(self.uses, mapped["factors"], strict=True):
            part: PerExampleGradient
            if use.layout is None:  # An index out of range would land among another unit's.
                rows = use.variable.shape[0]
                part = Sparse(tf.clip_by_value(activations, 0, rows - 1), output_gradients, rows)
            else:
                part = Factored(_float32(activations), output_gradients, use.layout, exact_norms)
            parts.setdefault(index_of[id(use.variable)], []).append(part)
        return {index: combine(each) for index, each in parts.items()}

    def one_by_one(self, function: Callable[[Unit], Any], chunk: Unit) -> Any:
        """Maps with a loop, which any model allows."""
        spec = tf.nest.map_structure(tf.TensorSpec.from_tensor, self.function.structured_outputs)
        return tf.map_fn(function, chunk, fn_output_signature=spec)


def build(
    name: str,
    backward: BackwardPass,
    clip_norm: float | None,
    chunking: Chunking,
    as_loop: bool = False,
) -> ChunkedEngine:
    """Gives the fastest engine that runs: vectorized or unit by unit, with XLA or without.

    `as_loop` asks for the slowest, which relies on neither the vectorizer nor XLA. A chunk that
    does not fit the device's memory is halved.
    """
    unit, capacity = backward.unit, chunking.size * chunking.per_call
    count = tf.TensorSpec([], tf.int32)
    signature = [unit.chunk_spec(capacity), tf.TensorSpec([capacity]), count, unit.sums_spec()]
    output_shape = backward.function.structured_outputs["outputs"].shape

    def attempt(map_units: _Map, xla: bool) -> ChunkedEngine:
        step = _looped(_chunk_step(backward, clip_norm, map_units), chunking.per_call, output_shape)
        function = tf.function(step, jit_compile=xla, autograph=False)
        compiled = _unchecked(function.get_concrete_function(*signature))
        return ChunkedEngine(name, unit, chunking, compiled, uses_xla=xla)

    variants: list[tuple[_Map, bool]] = [(backward.one_by_one, True)]
    if is_faithful_to(backward.function.graph):
        variants[:0] = [(tf_internals.vectorized_map, xla) for xla in (True, False)]
    for map_units, xla in [] if as_loop else variants:
        # Both converters fail in many ways. A fault in the model shows again in the last attempt.
        try:
            return attempt(map_units, xla)
        except Exception as error:
            if isinstance(error, tf.errors.ResourceExhaustedError) and chunking.size > 1:
                halved = chunking._replace(size=chunking.size // 2)
                break
    else:
        return attempt(backward.one_by_one, xla=False)
    return build(name, backward, clip_norm, halved)


def _chunk_step(backward: BackwardPass, clip_norm: float | None, map_units: _Map) -> _OneChunk:
    def step(chunk: Unit, weights: tf.Tensor, sums: list[tf.Tensor]) -> ChunkResult:
        mapped = map_units(backward.function, chunk)
        gradients = backward.gradients(mapped, exact_norms=clip_norm is not None)
        weights = tf.where(is_usable(chunk), weights, 0.0)
        added, norms = clip_and_sum(list(gradients.values()), weights, clip_norm)
        sums = list(sums)
        for index, term in zip(gradients, added, strict=True):
            # Broadcasting would lengthen the term.
            sums[index].shape.assert_is_compatible_with(term.shape)
            sums[index] += term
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
            filled = (tf.tensor_scatter_nd_update(k, [index[None]], n[None]) for k, n in pairs)
            return index + 1, sums, *filled

        start = (0, sums, tf.zeros([most, size, *output_shape]), tf.zeros([most, size]))
        _, sums, outputs, norms = tf.while_loop(
            lambda index, *_: index < count, body, start, parallel_iterations=1
        )
        return sums, tf.reshape(outputs, [-1, *output_shape]), tf.reshape(norms, [-1])

    return step


def _unchecked(function: Any) -> ChunkStep:
    """Calls a traced step without matching its signature, which takes longer than a small step."""

    def step(units: Unit, weights: tf.Tensor, count: tf.Tensor, sums: list[tf.Tensor]) -> Any:
        arguments = [*units, weights, count, *sums]
        *sums, outputs, norms = tf_internals.call_unchecked(function, arguments)
        return sums, outputs, norms

    return step


def _float32(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    return tf.cast(densified(gradient), tf.float32)


def densified(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Makes a gather's gradient dense, without the rows whose indices are out of range."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    rows = tf.cast(gradient.dense_shape[0], gradient.indices.dtype)
    indices = tf.where(gradient.indices < rows, gradient.indices, -1)
    return tf.math.unsorted_segment_sum(gradient.values, indices, rows, name=_CONFINED)


def is_faithful_to(graph: tf.Graph) -> bool:
    """Whether one unit's graph may be vectorized. Otherwise the units run one by one.

    `tf.vectorized_map` lays all units' segments end to end, unchecked. An index past one unit's
    last segment, which XLA lets through, would then write into the next unit's gradient. Guarantee:
    a graph passes only if each of its segment operations has indices that are known to be in range.
    """
    confined = {op.name for op in graph.get_operations() if _is_confined(op)}
    definition = graph.as_graph_def()
    kept = [node for node in definition.node if node.name not in confined]
    rest = tf.compat.v1.GraphDef(node=kept, library=definition.library)
    return not any(map(_is_mishandled, nodes_of(rest)))


def _is_confined(op: tf.Operation) -> bool:
    if not op.type.startswith("UnsortedSegment"):
        return False
    if _CONFINED in op.name:
        return True
    indices, count = map(tf.get_static_value, op.inputs[1:])
    return indices is not None and count is not None and bool((indices < count).all())


def _is_mishandled(node: Any) -> bool:
    """The vectorizer also drops a padding's value, and fails on a loop's own gradient."""
    if node.op == "ZerosLike":
        return node.attr["T"].type == tf.variant.as_datatype_enum
    return node.op == "PadV2" or "Segment" in node.op or node.op.startswith(_RAGGED)

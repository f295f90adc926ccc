"""A clipping engine: one unit's backward pass, mapped over a batch in chunks of one size.

Guarantee: the pass is traced on a single unit and then mapped, so each unit's gradient is a
function of that unit alone, and nothing reaches the sums but through `clip_and_sum`. Each unit is
added exactly once, with a weight in [0, 1], and padding has weight zero. So the sizes in `Chunking`
change the speed and the rounding, and never the bound.

Layer rules run inside that trace. Whatever they report is taken to be the gradient, both for its
norm and for the sum, so a wrong rule gives a wrong direction and never a longer one.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import InputError
from tfdpsc.models import tf_internals
from tfdpsc.training.clipping import gradients
from tfdpsc.training.clipping.gradients import Use, combine
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss, is_usable, unit_seeds

_CONFINED = "tfdpsc_confined_segments"
# The length of their result follows the text, and the vectorizer stacks results of one length.
_RAGGED = ("StringSplit", "StringNGrams", "UnicodeDecode")


class RowSource(Protocol):
    """The features of all training rows: an array, or a file that is indexed like one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class Batch:
    """One draw of units. A unit is what privacy protects: a record, or a person's rows.

    A unit's gradient is that of Σ row_weight·loss over its rows. It is clipped as one, and then
    scaled by its unit weight.

    Attributes:
        rows: Indices into the features, [units, rows per unit]. There may be no units.
        targets: float32, [units, rows per unit, target width].
        row_weights: float32, [units, rows per unit]. Zero marks padding.
        unit_weights: float32 in [0, 1], [units].
        seed: Fixes dropout and the model's other random draws, in [0, 2**64). It must be secret
            and new in every step.
    """

    rows: np.ndarray
    targets: np.ndarray
    row_weights: np.ndarray
    unit_weights: np.ndarray
    seed: int

    def take(self, units: np.ndarray | list[int] | slice) -> "Batch":
        """Returns the batch of some of the units."""
        weights = self.row_weights[units], self.unit_weights[units]
        return Batch(self.rows[units], self.targets[units], *weights, self.seed)


@dataclasses.dataclass(frozen=True)
class ClippedSum:
    """A batch's summed gradients, with by-products. All of it is private until noise is added.

    Attributes:
        gradients: One dense float32 tensor for each of the model's `trainable_variables`.
        fetch: Gives the model's outputs, [units, rows per unit, width] and zero for padding, and
            each unit's gradient norm, which may not be finite. Without a clip norm that is an upper
            bound. It waits for the device, so it is called only on demand.
    """

    gradients: list[tf.Tensor]
    fetch: Callable[[], tuple[np.ndarray, np.ndarray]]


class Chunking(NamedTuple):
    """How a batch is divided for speed."""

    size: int  # Units that are clipped together.
    per_call: int  # Chunks in one call of the step.
    lanes: int  # Calls that run at the same time.
    tries_xla: bool = True


class KernelUse(NamedTuple):
    """One use of a kernel or an embedding table by one unit, as a layer rule reports it."""

    variable: keras.Variable
    activations: tf.Tensor  # [positions, fan in], or for a table the indices [positions]
    products: tf.Tensor  # What the kernel gave, [positions, fan out].


# Surrounds one forward pass under a tape, and gives the list to which it adds the kernels' uses.
LayerRules = Callable[
    [keras.Model, tf.GradientTape], contextlib.AbstractContextManager[list[KernelUse]]
]


@dataclasses.dataclass
class Engine:
    """Sums the clipped gradients of a batch's units. One thread at a time may call it.

    Guarantee: one more unit, whatever it holds, moves the sum by at most the clip norm in L2. A
    unit whose features or gradient are not finite adds zero.

    Attributes:
        step: A concrete function. It takes chunks end to end, their unit weights, how many of them
            to read, and the sums so far. It gives the new sums, the outputs and the norms.
    """

    name: str
    chunking: Chunking
    uses_xla: bool
    device: str
    step: Any

    def __post_init__(self) -> None:
        """Runs the step once, on zeros, and turns TensorFloat-32 off for the process."""
        # With ten bits of precision in a GPU's products, a clipped gradient could exceed the bound.
        runtime.use_full_precision()
        (units, weights, _, sums), _ = self.step.structured_input_signature
        self._specs, self._zeros = [*units, weights], [tf.zeros(spec.shape) for spec in sums]
        self._pool = concurrent.futures.ThreadPoolExecutor(self.chunking.lanes, "tfdpsc-chunks")
        blank = [tf.zeros(spec.shape, spec.dtype) for spec in self._specs]
        results = tf_internals.call_unchecked(self.step, [*blank, tf.constant(1), *self._zeros])
        self._no_results = [result.numpy()[:0] for result in results[-2:]]

    def clipped_sum(self, features: RowSource, batch: Batch) -> ClippedSum:
        """Sums the batch's clipped gradients. A GPU runs one chunk while the next is gathered."""
        if np.any((batch.rows < 0) | (batch.rows >= features.shape[0])):
            raise IndexError(f"The batch points outside the {features.shape[0]} rows of features.")
        # Lanes get fixed shares, and not chunks as they come free, so that rounding repeats.
        chunks = -(-len(batch.rows) // self.chunking.size)
        lanes = max(min(self.chunking.lanes, chunks), 1)
        edges = [chunks * lane // lanes * self.chunking.size for lane in range(lanes + 1)]
        first, *others = (batch.take(slice(*ends)) for ends in itertools.pairwise(edges))
        running = self._pool.map(functools.partial(self._run_lane, features), others)
        sums, calls = self._run_lane(features, first)
        for more, later in running:
            sums, calls = list(map(tf.add, sums, more)), calls + later

        def fetch() -> tuple[np.ndarray, np.ndarray]:
            parts = ([result.numpy()[:units] for result in results] for units, results in calls)
            outputs, norms = map(np.concatenate, zip(self._no_results, *parts, strict=True))
            outputs[batch.row_weights == 0] = 0
            return outputs, norms

        return ClippedSum(sums, functools.cache(fetch))

    def _run_lane(self, features: RowSource, share: Batch) -> tuple[list[tf.Tensor], list[Any]]:
        """Gives the share's sums, and for each call its number of units, its outputs and norms."""
        sums, calls, capacity = self._zeros, [], self.chunking.size * self.chunking.per_call
        for start in range(0, len(share.rows), capacity):
            inputs = self._inputs(features, part := share.take(slice(start, start + capacity)))
            with tf.device(self.device):  # A thread does not inherit its caller's.
                *sums, outputs, norms = tf_internals.call_unchecked(self.step, [*inputs, *sums])
            calls.append((len(part.rows), (outputs, norms)))
        return sums, calls

    def _inputs(self, features: RowSource, part: Batch) -> list[tf.Tensor]:
        """One call's inputs. Zeros fill up the last chunk, and the step reads none after that."""
        units, real = len(part.rows), part.row_weights != 0
        # A padding row copies its unit's first real row. Zeros could bring a NaN of their own.
        slots = np.where(real, np.arange(real.shape[1]), real.argmax(axis=1)[:, None])
        places = np.arange(units)[:, None], slots
        rows, chunks = part.rows[places], -(-units // self.chunking.size)
        arrays = [tf_internals.aligned_array(spec) for spec in self._specs]
        if isinstance(features, np.ndarray) and features.dtype == "f4" and features.flags["C"]:
            # One copy instead of two. The default mode would buffer; the rows are already checked.
            np.take(features, rows, axis=0, out=arrays[0][:units], mode="clip")
        else:
            arrays[0][:units] = features[rows]
        seeds, weights = unit_seeds(part.seed, rows[:, 0]), np.clip(part.unit_weights, 0, 1)
        others = part.targets[places], part.row_weights, seeds, weights
        for array, values in zip(arrays[1:], others, strict=True):
            array[:units] = values
        for array in arrays:
            array[units : chunks * self.chunking.size] = 0
        return [*map(tf_internals.to_tensor, arrays), tf.constant(chunks)]


def backward_pass(loss: UnitLoss, rules: LayerRules | None) -> Any:
    """Traces a function from a `Unit` to the model's outputs, and each variable's list of uses."""

    def backward(unit: Unit) -> tuple[tf.Tensor, list[list[Use]]]:
        tape = tf.GradientTape()
        with tape, rules(loss.model, tape) if rules else contextlib.nullcontext([]) as reported:
            value, outputs = loss(unit)
        whole, at_uses = tape.gradient(value, (loss.variables, [use.products for use in reported]))
        uses: dict[int, list[Use]] = {
            id(variable): [] if gradient is None else [(_dense(gradient),)]
            for variable, gradient in zip(loss.model.trainable_variables, whole, strict=True)
        }
        for use, gradient in zip(reported, at_uses, strict=True):
            if gradient is not None:
                uses[id(use.variable)].append((use.activations, _dense(gradient)))
        return outputs, list(uses.values())

    traced = tf.function(backward, autograph=False).get_concrete_function(loss.spec)
    if names := tf_internals.foreign_draws(traced.graph):
        raise InputError(
            f"The model {loss.model.name!r} is not safe. It draws random numbers outside Keras, "
            f"with {', '.join(names)}. {tf_internals.USE_KERAS_DRAWS}"
        )
    return traced


def build(
    name: str, loss: UnitLoss, backward: Any, clip_norm: float | None, chunking: Chunking
) -> Engine:
    """Gives the fastest engine that runs: vectorized or unit by unit, with XLA or without.

    `loop` and `tfp` use neither the vectorizer nor XLA. A chunk that does not fit is halved.
    """
    clip = gradients.clip_and_sum_by_tf_privacy if name == "tfp" else gradients.clip_and_sum
    specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, backward.structured_outputs)
    one_by_one = functools.partial(tf.map_fn, fn_output_signature=specs)

    def add_chunk(map_units: Any, chunk: Unit, weights: tf.Tensor, sums: list[tf.Tensor]) -> Any:
        outputs, uses = map_units(backward, chunk)
        used, sums = [index for index, each in enumerate(uses) if each], list(sums)
        parts = [combine(uses[i], (*sums[i].shape, 1)[0], clip_norm is not None) for i in used]
        terms, norms = clip(parts, tf.where(is_usable(chunk), weights, 0.0), clip_norm)
        for index, term in zip(used, terms, strict=True):
            sums[index] += tf.reshape(term, sums[index].shape)
        return sums, outputs, norms

    def step(map_units: Any, units: Unit, weights: tf.Tensor, count: tf.Tensor, sums: Any) -> Any:
        """Runs several chunks in one call, since a call costs as much as a cache-sized chunk."""
        if chunking.per_call == 1:
            return add_chunk(map_units, units, weights, sums)
        grid = [chunking.per_call, chunking.size]
        *chunks, weights = (tf.reshape(x, [*grid, *x.shape[1:]]) for x in (*units, weights))

        def body(index: tf.Tensor, sums: list[tf.Tensor], *kept: tf.Tensor) -> Any:
            chunk = Unit(*(x[index] for x in chunks))
            sums, *new = add_chunk(map_units, chunk, weights[index], sums)
            pairs = zip(kept, new, strict=True)
            filled = (tf.tensor_scatter_nd_update(k, [index[None]], n[None]) for k, n in pairs)
            return index + 1, sums, *filled

        start = (0, sums, tf.zeros([*grid, *specs[0].shape]), tf.zeros(grid))
        _, sums, *kept = tf.while_loop(lambda i, *_: i < count, body, start, parallel_iterations=1)
        return sums, *(tf.reshape(x, [-1, *x.shape[2:]]) for x in kept)

    capacity = chunking.size * chunking.per_call
    units = Unit(*(tf.TensorSpec([capacity, *part.shape], part.dtype) for part in loss.spec))
    sums = [tf.TensorSpec(variable.shape) for variable in loss.variables]
    signature = [units, tf.TensorSpec([capacity]), tf.TensorSpec([], tf.int32), sums]
    maps = [tf_internals.vectorized_map] * is_faithful_to(backward.graph) + [one_by_one]
    ways = list(itertools.product(maps, (True, False) if chunking.tries_xla else (False,)))
    for map_units, xla in ways[-1:] if name in ("loop", "tfp") else ways:
        try:
            traced = tf.function(
                functools.partial(step, map_units), jit_compile=xla, autograph=False
            )
            concrete = traced.get_concrete_function(*signature)
            return Engine(name, chunking, xla, loss.variables[0].device, concrete)
        except Exception as error:  # Both converters fail in many ways.
            if isinstance(error, tf.errors.ResourceExhaustedError) and chunking.size > 1:
                break
            if (map_units, xla) == ways[-1]:
                raise
    return build(name, loss, backward, clip_norm, chunking._replace(size=chunking.size // 2))


def _dense(gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    """Gives a float32 tensor. A gather's gradient loses the rows whose indices are out of range."""
    if isinstance(gradient, tf.IndexedSlices):
        rows = tf.cast(gradient.dense_shape[0], gradient.indices.dtype)
        indices = tf.where(gradient.indices < rows, gradient.indices, -1)
        gradient = tf.math.unsorted_segment_sum(gradient.values, indices, rows, name=_CONFINED)
    return tf.cast(gradient, tf.float32)


def is_faithful_to(graph: tf.Graph) -> bool:
    """Whether one unit's graph may be vectorized. Otherwise the units run one by one.

    `tf.vectorized_map` lays all units' segments end to end, unchecked. An index past one unit's
    last segment, which XLA lets through, would then write into the next unit's gradient. Guarantee:
    a graph passes only if each of its segment operations has indices that are known to be in range.
    """
    segments = (op for op in graph.get_operations() if op.type.startswith("UnsortedSegment"))
    confined = {op.name for op in segments if _is_confined(op)}
    definition = graph.as_graph_def()
    kept = [node for node in definition.node if node.name not in confined]
    rest = tf.compat.v1.GraphDef(node=kept, library=definition.library)
    return not any(map(_is_mishandled, tf_internals.nodes_of(rest)))


def _is_confined(op: tf.Operation) -> bool:
    """Whether a segment operation is `_dense`'s, or has constant indices that are in range."""
    indices, count = map(tf.get_static_value, op.inputs[1:])
    is_known = indices is not None and count is not None
    return _CONFINED in op.name or (is_known and bool((indices < count).all()))


def _is_mishandled(node: Any) -> bool:
    """The vectorizer also drops a padding's value, and fails on a loop's own gradient."""
    if node.op == "ZerosLike":
        return node.attr["T"].type == tf.variant.as_datatype_enum
    return node.op == "PadV2" or "Segment" in node.op or node.op.startswith(_RAGGED)

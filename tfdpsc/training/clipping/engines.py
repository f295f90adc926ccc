"""The choice of a clipping engine and of its chunk sizes, and its test on the device at hand.

Every engine runs the model on one unit at a time, as far as the model can tell, so no layer can
carry one unit's data into another's gradient. They differ in how they hold those gradients:

    layerwise   ghost clipping for kernels, which are rarely multiplied out; the rest in full
    vectorized  everything in full
    tfp         a Jacobian, clipped by tensorflow-privacy
"""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import InputError, cause_of, require_positive
from tfdpsc.models import tf_internals
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.privacy import tf_privacy
from tfdpsc.training.clipping import layer_rules, tfp, unit_loss, vectorized
from tfdpsc.training.clipping.chunks import Batch, Chunking, Engine
from tfdpsc.training.clipping.unit_loss import Loss, Unit, UnitLoss
from tfdpsc.training.clipping.vectorized import BackwardPass

_LOG = logging.getLogger(__name__)
# The last resort: `vectorized`, but unit by unit and with no compiler.
_LOOP = "loop"
_CACHE_NUMBERS = 1 << 18  # float32 values that one core keeps close at hand
_CALL_NUMBERS = 1 << 22  # features that are gathered for one call
_LARGEST_CPU_NUMBERS = 1 << 25
# A number is 4 bytes. The rest is for what the estimate misses, the weights and the next chunk.
_GPU_BYTES_A_NUMBER = 64
_LARGEST_GPU_NUMBERS = 1 << 30  # Some kernels index with 32 bits.
_MOST_UNITS = 2048
_MOST_LANES = 8  # Past this the lanes wait on Python's global lock.
_LEAST_LANE_NUMBERS = 1 << 17  # Less work is done before another thread wakes.
# The units' gradient norms, in clip norms: one is left whole, and the others are clipped.
_NORMS = np.array([8.0, 0.5, 2.0])
_SEED = 1
_CONTROL_FLOW = ("StatelessIf", "StatelessCase", "StatelessWhile")  # All else so named is random.


def make_engine(
    name: str,
    model: keras.Model,
    loss: Loss,
    clip_norm: float | None,
    *,
    rows_per_unit: int,
    target_width: int,
    chunk_size: int | None = None,
    expected_batch_size: float | None = None,
) -> Engine:
    """Builds an engine and tests it on made-up units, so that it fails now or not at all.

    An engine that runs but fails `fault_of` gives way to the next, with a warning, even if it was
    asked for by name.

    Args:
        name: `auto`, or one of the three above.
        model: Built, with one input [rows, ...] and one output [rows, width]. Its variables are
            read at every call and never written.
        loss: Gives each row's loss.
        clip_norm: The bound on each unit's gradient, or None for no clipping.
        rows_per_unit: The second axis of every batch.
        target_width: The last axis of every batch's targets.
        chunk_size: Units in one compiled call. By default it follows the model and the device.
        expected_batch_size: The public mean number of units. It only tunes the chunk size.

    Raises:
        InputError: The engine cannot run this model.
    """
    if name == "tfp" and not tf_privacy.is_installed():
        raise InputError(
            "--engine=tfp needs tensorflow-privacy, which installs only on Python 3.11 or older, "
            "so use --engine=auto, which gives the same update."
        )
    if clip_norm is not None:
        require_positive("l2_norm_clip", clip_norm)
    unit = UnitLoss(model, loss, rows_per_unit, target_width)

    fallbacks = ["layerwise", "vectorized", _LOOP]
    candidates = fallbacks[:2] if name == "auto" else [name]
    faults: dict[str, str] = {}
    while candidates:
        candidate = candidates.pop(0)
        try:
            with runtime.logger_silenced("tensorflow"):  # A next attempt makes a failure good.
                engine = _build(candidate, unit, clip_norm, chunk_size, expected_batch_size)
                fault = fault_of(engine, unit, clip_norm)
        except InputError as error:
            raise InputError(f"The model {model.name!r} is not safe. {error}") from None
        except Exception as error:  # A user's layer may raise anything.
            failure = error
            continue
        if fault is None:
            for failed, why in faults.items():
                _LOG.warning(
                    "The %s engine failed its test on this device: %s. The %s engine is used.",
                    *(failed, why, candidate),
                )
            return engine
        faults[candidate] = fault
        candidates = fallbacks[fallbacks.index(candidate) + 1 if candidate in fallbacks else 0 :]
    if faults:
        raise InputError(
            f"No engine passes its test on the model {model.name!r}: {[*faults.values()][-1]}. "
            "Train on the CPU with --precision=float32, and report this bug."
        )
    cure = (
        "Check that the model runs with training=True inside a tf.function."
        if name in ("auto", "vectorized")
        else "Use --engine=auto."
    )
    raise InputError(
        f"The {candidate} engine cannot train the model {model.name!r}: {cause_of(failure)} {cure}"
    ) from failure


@contextlib.contextmanager
def computing_in(model: keras.Model, precision: str) -> Iterator[None]:
    """What is traced inside computes hidden layers in this precision.

    Logits, weights, norms, sums and noise stay in float32.
    """
    if precision == "float32":
        yield
        return
    layers = [layer for layer in layers_in(model) if not isinstance(layer, keras.Model)]
    last = max(index for index, layer in enumerate(model.layers) if layer.trainable_weights)
    in_full = {id(inner) for layer in model.layers[last:] for inner in layers_in(layer)}
    first_ids = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    # Token ids arrive as floats, and 16 bits would round them.
    hidden = [x for x in layers if id(x) not in in_full and (x.weights or not first_ids)]
    policies = [layer.dtype_policy for layer in hidden]
    for layer in hidden:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in zip(hidden, policies, strict=True):
            layer.dtype_policy = policy


def _build(
    name: str, unit: UnitLoss, clip_norm: float | None, size: int | None, expected: float | None
) -> Engine:
    """Builds one engine. Without a `size`, its chunks suit the model and the `expected` batch."""
    if name == "tfp":
        return tfp.build(unit, clip_norm, size)
    backward = BackwardPass(unit, layer_rules.recording if name == "layerwise" else None)
    numbers_in_sums = sum(map(_size, unit.variables))
    size = size or units_per_chunk(_numbers_per_unit(backward), numbers_in_sums, expected)
    chunking = Chunking(size, chunks_per_call(size, _size(unit.spec.features), expected), lanes())
    return vectorized.build(name, backward, clip_norm, chunking, as_loop=name == _LOOP)


def lanes() -> int:
    """How many chunks to run at once. One chunk is too small to keep several cores busy."""
    if tf_internals.gpu_memory():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = tf.config.threading.get_intra_op_parallelism_threads() or _MOST_LANES
    return min(cores or 1, allowed, _MOST_LANES)


def units_per_chunk(
    numbers_per_unit: int, numbers_in_sums: int, expected_units: float | None
) -> int:
    """Units in one chunk.

    Args:
        numbers_per_unit: The values that one unit's pass leaves to be clipped.
        numbers_in_sums: The trainable weights. Every chunk reads and writes them several times,
            so a chunk should be well above their size even when that leaves the cache.
        expected_units: The expected batch size, if known. Chunks are then evened out so that
            most batches fill whole rounds of all the lanes with little padding.
    """
    if memory := tf_internals.gpu_memory():
        budget = min(memory // _GPU_BYTES_A_NUMBER, _LARGEST_GPU_NUMBERS)
    else:
        budget = min(max(_CACHE_NUMBERS, 4 * numbers_in_sums), _LARGEST_CPU_NUMBERS)
    largest = min(max(budget // numbers_per_unit, 1), _MOST_UNITS)
    if expected_units is None:
        return min(largest, 256)
    units = _large_draw(expected_units)
    busy = min(lanes(), math.ceil(units * numbers_per_unit / _LEAST_LANE_NUMBERS))
    rounds = math.ceil(units / (largest * busy))
    return math.ceil(units / (rounds * busy))


def chunks_per_call(size: int, features_per_unit: int, expected_units: float | None) -> int:
    """How many chunks one call may take: a lane's whole share, if its features are small."""
    if tf_internals.gpu_memory():
        return 1
    wanted = math.ceil(_large_draw(expected_units or 256) / (size * lanes()))
    return max(min(wanted, _CALL_NUMBERS // (size * features_per_unit)), 1)


def _numbers_per_unit(backward: BackwardPass) -> int:
    """Roughly how many numbers one unit's pass holds."""
    kept = tf.nest.flatten([backward.function.structured_outputs, backward.unit.spec.features])
    for_repeats = sum(
        min(_size(use.activations) ** 2, use.variable.shape[0]) // 4
        for use in backward.uses
        if use.layout is None
    )
    # The activations of a layer without a rule are not among the results, and may be far larger.
    graph = backward.function.graph
    from_features = {graph.inputs[0].ref()}
    for op in graph.get_operations():
        if any(tensor.ref() in from_features for tensor in op.inputs):
            from_features.update(tensor.ref() for tensor in op.outputs)
    largest = max(_size(reference.deref()) for reference in from_features)
    return max(sum(map(_size, kept)) + for_repeats, largest)


def _size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() or 0


def _large_draw(expected_units: float) -> float:
    return expected_units + 2 * math.sqrt(expected_units)  # Few Poisson draws are larger.


def fault_of(engine: Engine, unit: UnitLoss, clip_norm: float | None) -> str | None:
    """Says which of its promises an engine breaks, or returns None.

    One unit moves the sum by at most the clip norm, a unit with NaN adds zero, and the sum is that
    of a plain loop over the units on the CPU.

    The tests of the source cannot cover every model, compiler and driver. This one reads no record,
    so the choice of an engine says nothing about the data.
    """
    count, rows = len(_NORMS), unit.spec.row_weights.shape[0]
    shape = ((count + 1) * rows, *unit.spec.features.shape[1:])
    features = np.random.default_rng(0).uniform(0, 1.99, shape).astype(np.float32)  # Valid as ids.
    features[count * rows :] = np.nan
    batch = Batch(
        np.arange(len(features)).reshape(-1, rows),
        np.ones((count + 1, *unit.spec.targets.shape), np.float32),
        np.full((count + 1, rows), 1 / rows, np.float32),
        np.ones(count + 1, np.float32),
        _SEED,
    )
    seeds = unit_loss.unit_seeds(_SEED, batch.rows[:, 0])
    parts = (features[batch.rows], batch.targets, batch.row_weights, seeds)
    units = [Unit(*(tf.constant(part[index]) for part in parts)) for index in range(count)]
    with tf.device("CPU"):
        plain = [_flat(_gradient(unit, one)) for one in units]

    norms, scales = np.array([_norm(gradient) for gradient in plain]), np.ones(count + 1)
    if clip_norm is not None:  # Within what 16 bits can hold.
        scales[:count] = np.clip(_NORMS * clip_norm / np.maximum(norms, 1e-9), 1 / 16, 64)
    weights = (batch.row_weights * scales[:, None]).astype(np.float32)
    batch = dataclasses.replace(batch, row_weights=weights)

    def sum_of(*chosen: int) -> np.ndarray:
        return _flat(engine.clipped_sum(features, batch.take(list(chosen))).gradients)

    first, together = sum_of(0), sum_of(*range(count))
    if clip_norm is not None and not _norm(first) <= 1.001 * clip_norm:
        return "one unit's gradient is longer than the clip norm"
    if not _norm(sum_of(*range(count + 1)) - together) <= 1e-3 * _norm(together):
        return "a unit with NaN changes the sum"

    in_full = all(layer.compute_dtype == "float32" for layer in layers_in(unit.model))
    lengths = np.minimum(np.nan_to_num(norms, posinf=0) * scales[:count], clip_norm or np.inf)
    tolerance = (0.01 if in_full else 0.1) * lengths.sum() + 1e-4
    terms = [g * (to / norm) for g, to, norm in zip(plain, lengths, norms, strict=True) if to > 0]
    if _norm(together - sum(terms)) <= tolerance:
        return None
    # XLA draws other numbers from a seed than the loop does. The units must still add up.
    if _has_random_operations(unit):
        alone = first + sum(sum_of(index) for index in range(1, count))
        if _norm(together - alone) <= tolerance:
            return None
    return "its sum differs from that of a plain loop"


def _gradient(loss: UnitLoss, unit: Unit) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        value, _ = loss(unit)
    return tape.gradient(value, loss.variables, unconnected_gradients="zero")


def _has_random_operations(unit: UnitLoss) -> bool:
    graph = tf.function(unit, autograph=False).get_concrete_function(unit.spec).graph
    names = (node.op for node in tf_internals.nodes_of(graph.as_graph_def()))
    return any(name.startswith("Stateless") and name not in _CONTROL_FLOW for name in names)


def _flat(gradients: list[tf.Tensor]) -> np.ndarray:
    parts = (tf.cast(tf.convert_to_tensor(part), tf.float32) for part in gradients)
    return np.concatenate([part.numpy().ravel() for part in parts])


def _norm(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum()))

"""Chooses the size and number of concurrent chunks from the device and from public shapes."""

import math
import os

import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.training.clipping.chunks import Chunking
from tfdpsc.training.clipping.vectorized import BackwardPass

_CACHE_NUMBERS = 1 << 18  # float32 values that one core keeps close at hand
_CALL_NUMBERS = 1 << 22  # features that are gathered for one call
_LARGEST_CPU_NUMBERS = 1 << 25
# A number is 4 bytes. The rest is for what the estimate misses, the weights and the next chunk.
_GPU_BYTES_A_NUMBER = 64
_LARGEST_GPU_NUMBERS = 1 << 30  # Some kernels index with 32 bits.
_MOST_UNITS = 2048
_MOST_LANES = 8  # Past this the lanes wait on Python's global lock.
_LEAST_LANE_NUMBERS = 1 << 17  # Less work is done before another thread wakes.


def chunking(backward: BackwardPass, size: int | None, expected_units: float | None) -> Chunking:
    """Chooses how to divide batches for this pass. A given `size` is kept."""
    unit = backward.unit
    numbers_in_sums = sum(map(_size, unit.variables))
    size = size or chunk_size(_numbers_per_unit(backward), numbers_in_sums, expected_units)
    return Chunking(size, chunks_per_call(size, _size(unit.spec.features), expected_units), lanes())


def lanes() -> int:
    """How many chunks to run at once. One chunk is too small to keep several cores busy."""
    if tf_internals.gpu_memory():
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    allowed = tf.config.threading.get_intra_op_parallelism_threads() or _MOST_LANES
    return min(cores or 1, allowed, _MOST_LANES)


def chunk_size(numbers_per_unit: int, numbers_in_sums: int, expected_units: float | None) -> int:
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

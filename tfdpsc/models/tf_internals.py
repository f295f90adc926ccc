"""The private parts of TensorFlow that we use: graphs, the vectorizer, memory and datasets.

Each private name is reached from here alone, so a new version of TensorFlow is met in one place.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context, def_function
from tensorflow.python.framework import convert_to_constants, op_def_registry
from tensorflow.python.ops.parallel_for import pfor
from tensorflow.python.saved_model import signature_serialization

from tfdpsc import runtime
from tfdpsc.data.readers.memory import ENDLESS_CURE, Stream
from tfdpsc.errors import InputError, refusing
from tfdpsc.runtime import replaced

USE_KERAS_DRAWS = "Use keras.layers.Dropout, or keras.random with a SeedGenerator of the layer."
_GENERATORS = ("Rng", "StatefulRandom", "StatefulStandard", "StatefulTruncated", "StatefulUniform")
_CONVERTERS = pfor._pfor_converter_registry
_STOCK_BATCH_PRODUCT = _CONVERTERS["BatchMatMulV2"]
_ALIGNMENT = 64  # TensorFlow borrows a buffer only at a multiple of this many bytes.
_BATCH_ROWS = 1024
_KEEP_RECORDS = ("Batch", "Unbatch", "Cache", "Prefetch", "Shuffle", "Skip", "Options", "Shard")
# Transformations that end only when their inputs end.
_ENDLESS_WITH_INPUT = (*_KEEP_RECORDS, "Filter", "Map", "Interleave", "IgnoreErrors", "Concatenate")


def nodes_of(definition: tf.compat.v1.GraphDef) -> list[Any]:
    """Lists a graph's nodes, with those of its loops, branches and functions."""
    return [*definition.node, *(n for f in definition.library.function for n in f.node_def)]


def definition_of(name: str) -> Any:
    """Gives an operation's `OpDef`, or None for the name of one of a graph's own functions."""
    return op_def_registry.get(name)


def with_constant_variables(function: Any) -> Any:
    """Gives a concrete function in which variables are constants, and calls are inlined."""
    return convert_to_constants.convert_variables_to_constants_v2(
        function, lower_control_flow=False, aggressive_inlining=True
    )


def call_unchecked(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a concrete function on flat tensors, without matching them against its signature."""
    return function.inference_fn.call_flat(*arguments, *function.captured_inputs)


def handle_of(resource: Any) -> tf.Tensor | None:
    """Gives a lookup table's handle if it has one. The public property would create it."""
    return getattr(resource, "_resource_handle", None)


def save_unwrapped(module: tf.Module, folder: str, signatures: Any, options: Any) -> None:
    """`tf.saved_model.save`, for concrete functions that take keywords and give a dict already.

    It would trace a wrapper around each, which is slow for hundreds of inputs, also in a server.
    """
    for function in signatures.values():
        function._num_positional_args = int(len(function._arg_keywords) == 1)
    with replaced(signature_serialization, canonicalize_signatures=lambda _: (signatures, {}, {})):
        tf.saved_model.save(module, folder, signatures, options)


def foreign_draws(graph: tf.Graph) -> list[str]:
    """Names the operations that draw from one of TensorFlow's own generators.

    Keras's draws can be keyed by the unit. These follow a row's place in the batch, and repeat
    under XLA or after a seed, so one more record would change every later record's gradient.
    """
    return sorted({node.op for node in nodes_of(graph.as_graph_def()) if _draws(node)})


def _draws(node: Any) -> bool:
    if node.op.startswith("CudnnRNN"):  # It has a seed even where it drops nothing.
        return node.attr["dropout"].f > 0
    definition = definition_of(node.op)
    has_seed = definition is not None and any(attr.name == "seed" for attr in definition.attr)
    return has_seed or node.op.startswith((*_GENERATORS, "NonDeterministic"))


def vectorized_map(function: Callable[[Any], Any], stacked: Any) -> Any:
    """`tf.vectorized_map`, with one of its converters mended. TensorFlow calls these pfor.

    It would log pages for a failure, which the caller's next attempt makes good.
    """
    _CONVERTERS["BatchMatMulV2"] = _batch_product
    try:
        # Its own functions need no AutoGraph, which would take most of the time.
        plain = replaced(def_function, function=functools.partial(tf.function, autograph=False))
        with runtime.logger_silenced("tensorflow"), plain:
            return tf.vectorized_map(function, stacked, warn=False)
    finally:
        _CONVERTERS["BatchMatMulV2"] = _STOCK_BATCH_PRODUCT


def _batch_product(node: Any) -> Any:
    """Multiplies by one shared matrix without broadcasting it.

    For [units, 1, m, k] times [k, n], oneDNN gives wrong values and writes out of bounds.
    """
    (left, _, _), (right, is_stacked, _) = node.inputs
    if is_stacked or right.shape.rank is None or right.shape[:-2].num_elements() != 1:
        return _STOCK_BATCH_PRODUCT(node)
    node.expanddim_inputs_for_broadcast()
    left, right = node.input(0)[0], tf.reshape(right, tf.shape(right)[-2:])
    left = tf.linalg.matrix_transpose(left) if node.get_attr("adj_x") else left
    right = tf.transpose(right) if node.get_attr("adj_y") else right
    return pfor.wrap(tf.tensordot(left, right, 1), True)


def gpu_memory() -> int:
    """The bytes that the smallest visible GPU offers, or 0 without a GPU."""
    return _smallest_limit("GPU") if tf.config.get_visible_devices("GPU") else 0


@functools.cache
def _smallest_limit(kind: str) -> int:
    context.ensure_initialized()
    # Under any other configuration, listing the devices would try to set them up a second time.
    devices = device_lib.list_local_devices(context.context().config)
    return min(device.memory_limit for device in devices if device.device_type == kind)


def aligned_array(spec: tf.TensorSpec) -> np.ndarray:
    """Returns a new array to fill, and then to give to `to_tensor`."""
    size = math.prod(spec.shape) * spec.dtype.size
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(spec.dtype.as_numpy_dtype).reshape(spec.shape)


def to_tensor(array: np.ndarray) -> tf.Tensor:
    """Takes over an `aligned_array` with no copy. A device may read it later: never write again."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def stream_of(x: Any) -> Stream | None:
    """Describes a dataset, a `PyDataset` or an iterator over batches. None for anything else.

    A dataset keeps the datasets that it was made from. They show an endless `repeat` behind a
    `filter`, whose own length is unknown, and class names behind a `prefetch`.
    """
    if isinstance(x, tf.data.Dataset):
        return _from_dataset(x)
    if isinstance(x, keras.utils.PyDataset):
        if x.num_batches is None:
            raise InputError("The PyDataset is endless. Give it a __len__, with each record once.")
        x.on_epoch_begin()
        return Stream(x[index] for index in range(x.num_batches))
    return Stream(x, is_finite=False) if isinstance(x, Iterator) else None


def _from_dataset(dataset: tf.data.Dataset) -> Stream:
    lengths = [int(each.cardinality()) for each in _lineage(dataset, _ends_with_inputs)]
    if tf.data.INFINITE_CARDINALITY in lengths:
        raise InputError(f"The dataset is endless. {ENDLESS_CURE}.")
    specs = tf.nest.flatten(dataset.element_spec)
    if not all(isinstance(spec, tf.TensorSpec) for spec in specs):
        raise InputError(
            "The dataset yields ragged or sparse tensors. Make them dense, of one fixed shape."
        )
    shapes = [spec.shape for spec in specs]
    is_batched = all(shape.rank and shape[0] is None for shape in shapes) or _batches(dataset)
    elements = dataset
    if any(shape.rank == 0 for shape in shapes) and all(s.is_fully_defined() for s in shapes):
        rows = max(1, min(_BATCH_ROWS, (1 << 22) // max(1, sum(s.num_elements() for s in shapes))))
        elements, is_batched = dataset.batch(rows), True  # Far faster than one by one.
    is_shuffled = any(_is_a(each, "Shuffle") for each in _lineage(dataset, lambda _: True))
    # A `map` may have changed the labels, so the names from before it do not count.
    same_labels = _lineage(dataset, lambda each: _is_a(each, *_KEEP_RECORDS, "Take", "Filter"))
    names = next(filter(None, (getattr(each, "class_names", None) for each in same_labels)), ())
    return Stream(
        _arrays_of(elements),
        is_batched,
        is_finite=lengths[0] >= 0,
        is_shuffled=is_shuffled,
        class_names=tuple(map(str, names)) or None,
    )


def _arrays_of(dataset: tf.data.Dataset) -> Iterator[Any]:
    with refusing(
        "The dataset fails as it is read:", "Check that a plain `for` loop over it works."
    ):
        yield from dataset.as_numpy_iterator()


def _lineage(dataset: tf.data.Dataset, passes: Callable[[Any], bool]) -> Iterator[tf.data.Dataset]:
    """Yields a dataset and those that it was made from, as far as each step `passes`."""
    yield dataset
    for earlier in dataset._inputs() if passes(dataset) else ():
        yield from _lineage(earlier, passes)


def _ends_with_inputs(dataset: tf.data.Dataset) -> bool:
    is_unknown = int(dataset.cardinality()) == tf.data.UNKNOWN_CARDINALITY
    # Random sampling from several datasets has an endless chooser, but ends with them.
    is_sampled = _is_a(dataset, "DirectedInterleave")
    return is_unknown and _is_a(dataset, *_ENDLESS_WITH_INPUT) and not is_sampled


def _batches(dataset: tf.data.Dataset) -> bool | None:
    """Whether its steps make batches. None where that is up to a function, or to a saved file."""
    if _is_a(dataset, "Unbatch", "TensorSlice"):
        return False
    if _is_a(dataset, "Batch"):
        return True
    if _is_a(dataset, "FlatMap", "Interleave"):
        return None
    earlier = set(map(_batches, dataset._inputs()))
    return earlier.pop() if len(earlier) == 1 else None


def _is_a(dataset: tf.data.Dataset, *kinds: str) -> bool:
    return type(dataset).__name__.removesuffix("Dataset").endswith(kinds)

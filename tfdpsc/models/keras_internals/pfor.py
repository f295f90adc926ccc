"""`tf.vectorized_map`, with one of its converters mended. TensorFlow calls the machinery pfor."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.parallel_for import pfor

_CONVERTERS = pfor._pfor_converter_registry
_STOCK_BATCH_PRODUCT = _CONVERTERS["BatchMatMulV2"]


def vectorized_map(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Applies `function` along the first axis of every tensor, as batched operations."""
    _CONVERTERS["BatchMatMulV2"] = _batch_product
    try:
        return tf.vectorized_map(function, stacked, warn=False)
    finally:
        _CONVERTERS["BatchMatMulV2"] = _STOCK_BATCH_PRODUCT


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the pages that the vectorizer logs for a failure that a next attempt makes good."""
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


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

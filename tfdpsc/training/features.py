"""Frozen features: what a model's frozen layers make of each training row, computed once."""

import functools
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.records import Records
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.models import tf_internals
from tfdpsc.models.input_spec import frozen_fingerprint, graph_on_inputs, made_finite
from tfdpsc.training import extraction
from tfdpsc.training.clipping.chunks import RowSource
from tfdpsc.training.isolation import isolated_call

# Larger features go to a file: at most a quarter of the machine's memory, and at most 3 GiB.
IN_MEMORY_BYTES = min(3 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
_BLOCK_VALUES = 1 << 18
_GPU_BYTES_A_VALUE = 2048  # Room for activations that are far larger than the input.
_BLOCK_TEXTS = 1024
# With this many frozen weights, features cost far more to compute again than to write down.
COSTLY_WEIGHTS = 1_000_000


def input_blocks(
    records: Records, schema: Schema, to_decide: bool = False
) -> Iterator[ModelInputs]:
    """Yields the records as `Schema.model_inputs` gives them, a few hundred at a time."""
    values = max(_BLOCK_VALUES, tf_internals.gpu_memory() // _GPU_BYTES_A_VALUE)
    size = min(4096, max(16, values // math.prod(schema.input_shape)))
    size = _BLOCK_TEXTS if schema.has_text else size
    for start in range(0, len(records), size):
        extraction.report(start, len(records))
        yield schema.model_inputs(records.take(slice(start, start + size)), to_decide)
    extraction.report(1, 1)


class FeatureFile:
    """Rows in a file without a name, which goes with the process even after a crash."""

    def __init__(self, shape: tuple[int, ...], scratch: Path) -> None:
        self.shape = shape
        self._row_bytes = 4 * math.prod(shape[1:])
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 (lives as long as self)

    def __setitem__(self, rows: slice, block: np.ndarray) -> None:
        self._file.seek(rows.start * self._row_bytes)
        self._file.write(np.ascontiguousarray(block, np.float32).data)
        self._file.flush()

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        # Reading, unlike mapping, leaves the pages in the system's cache and out of our memory.
        taken = np.empty((rows.size, self._row_bytes // 4), np.float32)
        for row, target in zip(rows.ravel().tolist(), taken, strict=True):
            os.preadv(self._file.fileno(), [target], row * self._row_bytes)
        return taken.reshape(*rows.shape, *self.shape[1:])


def compute_features(
    frozen: keras.Model, records: Records, schema: Schema, scratch: Path
) -> RowSource:
    """Returns each row's features, which depend on no other row, whatever the front's layers do.

    A row with non-finite input gets NaN, and then adds zero. Within `extraction.tracked`, a large
    model carries on where an earlier attempt stopped.
    """

    @functools.partial(graph_on_inputs, schema=schema)
    def features_of(inputs: ModelInputs) -> tf.Tensor:
        inputs, is_valid = made_finite(inputs, schema)
        features = isolated_call(frozen, inputs)
        is_valid = tf.reshape(is_valid, [-1] + [1] * (features.shape.rank - 1))
        return tf.where(is_valid, features, np.nan)

    probe = features_of(schema.synthetic_inputs(1)).numpy()
    key = None
    if frozen.count_params() >= COSTLY_WEIGHTS:
        # A model is known by its weights, its settings and, for its code, what it makes of a row.
        settings = json.dumps(frozen.get_config(), sort_keys=True, default=str)
        settings = re.sub(r'"shared_object_id": \d+', "", settings)  # addresses in this process
        key = (frozen_fingerprint(frozen) + settings).encode() + probe.tobytes()
    shape = (len(records), *probe.shape[1:])
    fits = 4 * math.prod(shape) <= IN_MEMORY_BYTES
    features = np.empty(shape, np.float32) if fits else FeatureFile(shape, scratch)
    start = 0
    for inputs in input_blocks(records, schema):
        compute = functools.partial(features_of, inputs)
        block = extraction.kept(key, inputs, compute) if key else np.asarray(compute())
        features[start : start + len(block)] = block
        start += len(block)
    return features

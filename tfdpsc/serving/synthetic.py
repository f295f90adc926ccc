"""Requests made from the schema alone, for warm-up and for validation. No record is in them."""

import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis import prediction_log_pb2

from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.serving import signatures
from tfdpsc.serving.signatures import Batch

_MOST_VALUES = 1 << 20


def affordable_rows(schema: Schema, wanted: int, least: int = 1) -> int:
    """Returns fewer rows than wanted where each is large."""
    return max(least, min(wanted, _MOST_VALUES // math.prod(schema.input_shape)))


def varied_inputs(schema: Schema, rows: int) -> ModelInputs:
    """Returns noise of many grains and densities, as a model scores all even noise alike."""
    inputs = schema.synthetic_inputs(rows)
    if isinstance(inputs, dict):
        return inputs
    generator = np.random.default_rng(0)
    for row in inputs:
        row *= generator.random(row.shape) < generator.uniform(0.2, 1)
        for axis, size in enumerate(row.shape[:2] if row.ndim > 1 else ()):
            grain = generator.integers(1, max(2, size // 3))
            row[...] = row.take(np.arange(size) // grain * grain, axis)
        if schema.dtype != "uint8":
            row[...] = (row - generator.choice([0, 0.5])) * generator.choice([1, 4, 16])
    return inputs


def hostile_inputs(schema: Schema) -> ModelInputs:
    """Returns five rows. In an array of floats, only the last two are finite."""
    inputs = schema.synthetic_inputs(5)
    numbers = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38], np.float32)
    texts = np.array([b"", b"\xff\xfe", b"9999-99-99", b"never seen", b"\0" * 300], object)
    integers = np.array([-1, 2**31, 2**32, 2**63 - 1, -(2**63)])
    for values in signatures.by_name(inputs).values():
        wild = {"f": numbers, "i": integers, "O": texts}[values.dtype.kind]
        values.reshape(5, -1)[:3, -1] = wild[:3]
        values.reshape(5, -1)[3:] = wild[3:, None]
    return inputs


def encoded(schema: Schema, inputs: ModelInputs) -> np.ndarray:
    """Returns each row, without loss, as a PNG file or a serialized `tf.Example`."""
    if isinstance(inputs, dict):
        return np.array(list(_examples(inputs)), object)
    shape = signatures.picture_shape(schema)
    assert shape is not None
    rows = inputs.astype(np.uint8).reshape(-1, *(shape[:2] if shape[2] == 1 else shape))
    return np.array([_png(row) for row in rows], object)


def retyped(schema: Schema, signature: str, inputs: Batch) -> tuple[Batch, Batch]:
    """Returns rows for one of `signatures.retyped_columns`, and the same for the default one."""
    changed, default = dict(inputs), dict(inputs)
    for name, dtype in signatures.retyped_columns(schema)[signature].items():
        if dtype == "bool":
            changed[name] = np.arange(len(inputs[name])) % 2 == 0
            default[name] = np.where(changed[name], "true", "false").astype(object)
        else:  # With an exponent, no decimal mark gives a number another meaning.
            changed[name] = np.array([f"{value:.9e}" for value in inputs[name]], object)
    return changed, default


def _png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def _examples(inputs: dict[str, np.ndarray]) -> Iterator[bytes]:
    for row in zip(*inputs.values(), strict=True):
        example = tf.train.Example()
        for name, value in zip(inputs, row, strict=True):
            feature = example.features.feature[name]
            if isinstance(value, str | bytes):
                feature.bytes_list.value.append(tf.compat.as_bytes(value))
            else:
                feature.float_list.value.append(value)
        yield example.SerializeToString(deterministic=True)


Request = tuple[str, dict[str, np.ndarray]]  # A signature's name, and its inputs.


def write_requests(schema: Schema, folder: Path) -> None:
    """Writes one row, and a small batch, for each signature that runs the model."""
    with tf.io.TFRecordWriter(str(folder / signatures.WARMUP_PATH)) as writer:
        for signature, inputs in _requests(schema):
            log = prediction_log_pb2.PredictionLog()
            request = log.predict_log.request
            request.model_spec.name = signatures.MODEL_NAME
            request.model_spec.signature_name = signature
            for name, values in inputs.items():
                request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
            writer.write(log.SerializeToString(deterministic=True))


def read_requests(folder: Path) -> Iterator[Request]:
    """Reads what `write_requests` wrote."""
    for record in tf.data.TFRecordDataset(str(folder / signatures.WARMUP_PATH)).as_numpy_iterator():
        request = prediction_log_pb2.PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        yield request.model_spec.signature_name, inputs


def _requests(schema: Schema) -> Iterator[Request]:
    for rows in sorted({1, affordable_rows(schema, 8)}):
        inputs = schema.synthetic_inputs(rows)
        yield signatures.DEFAULT, signatures.by_name(inputs)
        if signature := signatures.encoded_signature(schema):
            yield signature, {signature: encoded(schema, inputs)}

"""Requests made from the schema alone, for warm-up and for validation. No record is in them."""

import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.serving import signatures
from tfdpsc.serving.signatures import Batch, by_name, joined, taken

_MOST_VALUES = 1 << 20  # in one request, where rows are large
_NOT_ENCODED = np.array([b"neither a picture nor an Example", b"\x89PNG\r\n\x1a\n"], object)
_CLIMBS, _POINTS = 10, 7
_ROUNDS = 7  # Each narrows the gap eightfold, so together they reach float32's last digits.


def varied_inputs(schema: Schema, rows: int) -> Batch:
    """Returns noise of many grains and densities, as a model scores all even noise alike."""
    most = max(4, _MOST_VALUES // math.prod(schema.input_shape))
    inputs = schema.synthetic_inputs(min(rows, most))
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
    return by_name(inputs)


def hostile_inputs(schema: Schema) -> Batch:
    """Returns five rows. In an array of floats, only the last two are finite."""
    inputs = by_name(schema.synthetic_inputs(5))
    numbers = np.array([np.nan, np.inf, -np.inf, 3e38, -3e38], np.float32)
    texts = np.array([b"", b"\xff\xfe", b"9999-99-99", b"never seen", b"\0" * 300], object)
    integers = np.array([-1, 2**31, 2**32, 2**63 - 1, -(2**63)])
    for values in inputs.values():
        wild = {"f": numbers, "i": integers, "O": texts}[values.dtype.kind]
        values.reshape(5, -1)[:3, -1] = wild[:3]
        values.reshape(5, -1)[3:] = wild[3:, None]
    return inputs


def around_threshold(serve: Callable[[Batch], Batch], probes: Batch) -> list[Batch]:
    """Bisects between an accepted and a rejected input, showing every step to `serve`.

    Returns:
        A batch a little to each side of the change, or none if all that was tried is on one side.
        Its rows keep some distance, as SCTD's score jumps there and rounding decides exactly where.
    """
    generator, answers = np.random.default_rng(0), serve(probes)
    for _ in range(_CLIMBS + 1):
        accepted = answers["accepted"]
        if accepted.any() != accepted.all():
            break
        # All probes get one decision, so vary the one that comes closest to the other.
        order = np.argsort(-answers["score"] if accepted.all() else answers["score"])
        children = {}
        for name, values in probes.items():
            others = values[generator.choice(order, 8)]
            is_kept = generator.random(others.shape) < 0.7
            children[name] = np.where(is_kept, values[order[:1]], others)
        probes, answers = joined([probes, children]), joined([answers, serve(children)])
    else:
        return []
    ends, low, high = taken(probes, [int(accepted.argmax()), int(accepted.argmin())]), 0.0, 1.0
    for _ in range(_ROUNDS):
        steps = np.linspace(low, high, _POINTS + 2)
        first_rejected = 1 + int(np.argmin([*serve(_along(ends, steps[1:-1]))["accepted"], False]))
        low, high = steps[first_rejected - 1], steps[first_rejected]
    return [_along(ends, np.clip(low + np.array([-1e-2, -1e-3, 1e-3, 1e-2]), 0, 1))]


def _along(ends: Batch, steps: np.ndarray) -> Batch:
    """Returns points from the first row to the second. Texts and ids switch one after another."""
    points = {}
    for index, (name, values) in enumerate(ends.items()):
        if values.dtype.kind != "f":
            points[name] = values[(steps > (index + 0.5) / len(ends)).astype(int)]
        else:
            share = steps.reshape(-1, *[1] * (values.ndim - 1))
            points[name] = ((1 - share) * values[:1] + share * values[1:]).astype(np.float32)
    return points


def equivalents(schema: Schema, rows: int) -> Iterator[tuple[str, Batch, Batch]]:
    """Yields each other signature that decides, rows for it, and the same rows for the default.

    A signature that takes bytes gets further rows, which cannot be decoded.
    """
    inputs = schema.synthetic_inputs(rows)
    if name := signatures.encoded_signature(schema):
        yield name, {name: np.append(encoded(schema, inputs), _NOT_ENCODED)}, by_name(inputs)
    for signature, dtypes in signatures.retyped_columns(schema).items():
        changed, default = dict(by_name(inputs)), dict(by_name(inputs))
        for name, dtype in dtypes.items():
            if dtype == "bool":
                changed[name] = np.arange(rows) % 2 == 0
                default[name] = np.where(changed[name], "true", "false").astype(object)
            else:  # With an exponent, no decimal mark gives a number another meaning.
                changed[name] = np.array([f"{value:.9e}" for value in default[name]], object)
        yield signature, changed, default


def encoded(schema: Schema, inputs: ModelInputs) -> np.ndarray:
    """Returns each row, without loss, as a PNG file or a serialized `tf.Example`."""
    if isinstance(inputs, dict):
        rows = zip(*inputs.values(), strict=True)
        return np.array([_example(inputs, row) for row in rows], object)
    return np.array([_png(row) for row in inputs], object)


def _png(pixels: np.ndarray) -> bytes:
    file, is_grey = io.BytesIO(), pixels.shape[2:] == (1,)
    Image.fromarray((pixels[..., 0] if is_grey else pixels).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()


def _example(names: Batch, row: tuple[str | float, ...]) -> bytes:
    example = tf.train.Example()
    for name, value in zip(names, row, strict=True):
        if isinstance(value, str | bytes):
            example.features.feature[name].bytes_list.value.append(tf.compat.as_bytes(value))
        else:
            example.features.feature[name].float_list.value.append(value)
    return example.SerializeToString(deterministic=True)


def write_requests(schema: Schema, folder: Path) -> None:
    """Writes the warm-up: one row, and a small batch, for each signature that runs the model."""
    with tf.io.TFRecordWriter(str(folder / signatures.WARMUP_PATH)) as writer:
        for rows in sorted({1, min(8, _MOST_VALUES // math.prod(schema.input_shape)) or 1}):
            inputs = schema.synthetic_inputs(rows)
            writer.write(_logged(signatures.DEFAULT, by_name(inputs)))
            if name := signatures.encoded_signature(schema):
                writer.write(_logged(name, {name: encoded(schema, inputs)}))


def _logged(signature: str, inputs: Batch) -> bytes:
    spec = {"name": signatures.MODEL_NAME, "signature_name": signature}
    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    log = PredictionLog(predict_log={"request": {"model_spec": spec, "inputs": tensors}})
    return log.SerializeToString(deterministic=True)


def read_requests(folder: Path) -> Iterator[tuple[str, Batch]]:
    """Yields the signature and the inputs of each request that `write_requests` wrote."""
    # Without a buffer size, TensorFlow logs a line.
    records = tf.data.TFRecordDataset(str(folder / signatures.WARMUP_PATH), buffer_size=1 << 18)
    for record in records.as_numpy_iterator():
        request = PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        yield request.model_spec.signature_name, inputs

"""The requests that TensorFlow Serving replays before a version takes traffic."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from tfdpsc.data.schema import Schema
from tfdpsc.serving import signatures, synthetic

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
    for rows in sorted({1, synthetic.affordable_rows(schema, 8)}):
        inputs = schema.synthetic_inputs(rows)
        yield signatures.DEFAULT, signatures.by_name(inputs)
        if signature := signatures.encoded_signature(schema):
            yield signature, {signature: synthetic.encoded(schema, inputs)}

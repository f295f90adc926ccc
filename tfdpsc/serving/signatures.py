"""The names, limits and batches of tensors that an export, its checks and its servers agree on."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.data.spelling import truth_words
from tfdpsc.models.settings import image_shape

MODEL_NAME = "tfdpsc"
SCHEMA_PATH = "assets.extra/schema.json"
WARMUP_PATH = "assets.extra/tf_serving_warmup_requests"

DEFAULT = "serving_default"
# Like the default, but with strings for a table's numbers, or booleans for its boolean columns.
STRINGS = "strings"
BOOLEANS = "booleans"
# For reasons: it takes a table as the default does, and gives one output of its own name.
LOGITS = "logits"
# Each of these has one input, of the same name as itself.
IMAGE_BYTES = "image_bytes"
EXAMPLES = "examples"
SCORE = "score"
# For TFX's BulkInferrer: `examples`, with `label` as [rows, 1] and integers for booleans.
BULK = "bulk"

OUTPUTS = ("prediction", "accepted", "score", "label", "probabilities")
CANDIDATES = "candidates"  # One more output, where a set coverage is certified.
BY_CLASS = ("probabilities", CANDIDATES)  # The outputs of [rows, classes].
MOST_ROWS = 4096  # in one request
BATCH_ROWS = 128  # in one run of the graph

Batch = dict[str, np.ndarray]  # A signature's inputs or outputs by name, with rows on axis 0.


def encoded_signature(schema: Schema) -> str | None:
    """Names the signature that takes one byte string a row, if this kind of input has one."""
    if schema.kind == "table":
        return EXAMPLES
    # Decoded pictures must be on the model's own scale.
    shape = image_shape(schema.input_shape) if schema.dtype == "uint8" else None
    return IMAGE_BYTES if shape and shape[2] in (1, 3) else None


def retyped_columns(schema: Schema) -> dict[str, dict[str, str]]:
    """Returns, for each of `STRINGS` and `BOOLEANS` that applies, its tensors of another type.

    TensorFlow Serving takes only one JSON type for a tensor, so each needs a signature of its own.
    """
    columns = () if schema.spelling is None else schema.columns
    retyped = {
        STRINGS: {c.tensor_name: "string" for c in columns if c.type == "number"},
        BOOLEANS: {c.tensor_name: "bool" for c in columns if truth_words(c.categories)},
    }
    return {signature: dtypes for signature, dtypes in retyped.items() if dtypes}


def by_name(inputs: ModelInputs) -> Batch:
    """Returns raw inputs as the default signature names them."""
    return inputs if isinstance(inputs, dict) else {"inputs": inputs}


def joined(batches: Sequence[Mapping[str, np.ndarray]]) -> Batch:
    """Returns the batches' rows as one batch."""
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def taken(batch: Mapping[str, np.ndarray], rows: Sequence[int] | slice) -> Batch:
    """Returns some of a batch's rows."""
    return {name: values[rows] for name, values in batch.items()}

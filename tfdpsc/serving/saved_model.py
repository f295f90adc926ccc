"""Writes a SavedModel that holds the preprocessing, the scoring and the decision rule."""

import contextlib
import errno
import gc
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tfdpsc import files
from tfdpsc.models.input_spec import input_spec
from tfdpsc.models.layers import cell_parsing
from tfdpsc.models.tf_internals import handle_of
from tfdpsc.selection.rules import Rule, accepts
from tfdpsc.selection.scores import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import canonical, decode_examples, decode_images, signatures, synthetic

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_saved_model(selector: Selector, method: Method, rule: Rule, folder: Path) -> None:
    """Writes the signatures, the variables that they read, the schema and warm-up requests.

    Raises:
        OSError: With ENOSPC, if the disk is full.
    """
    with _disk_errors(folder):
        save_signatures(_signatures(selector, method, rule), folder)
        (folder / signatures.SCHEMA_PATH).parent.mkdir(exist_ok=True)
        files.write_json(folder / signatures.SCHEMA_PATH, selector.schema.to_json())
        synthetic.write_requests(selector.schema, folder)


def save_signatures(functions: dict[str, Any], folder: Path) -> None:
    """Saves concrete functions with what they capture, and nothing else."""
    # A module that held the Keras models would ship every weight, and would load in Python only
    # to fail in the C++ runtime.
    module = tf.Module()
    module.kept = _captured(functions.values())
    # A server needs no gradients, and tracing them takes time.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(folder), functions, options)
    canonical.rewrite(folder)


def traced(function: Callable[..., Any], *specs: Any) -> Any:
    """Returns a concrete function."""
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _signatures(selector: Selector, method: Method, rule: Rule) -> dict[str, Any]:
    schema, spec = selector.schema, input_spec(selector.schema)

    # Traced once, so that the signatures share one copy of the model's graph.
    @tf.function(input_signature=[spec, tf.TensorSpec(None, tf.bool)], autograph=False)
    def decide(inputs: Any, is_readable: tf.Tensor) -> dict[str, tf.Tensor]:
        return selector.decide(inputs, method, rule, tf.reshape(is_readable, [-1]))

    def from_raw(inputs: Any) -> dict[str, tf.Tensor]:
        return decide(inputs, True)

    @tf.function(autograph=False)
    def from_examples(serialized: tf.Tensor) -> dict[str, tf.Tensor]:
        return decide(*decode_examples.parse_examples(serialized, schema.columns))

    def for_bulk(serialized: tf.Tensor) -> dict[str, tf.Tensor]:
        answers = from_examples(serialized)
        marks = {k: tf.cast(v, tf.int64) for k, v in answers.items() if v.dtype == tf.bool}
        return answers | marks | {"label": answers["label"][:, None]}

    def from_pictures(contents: tf.Tensor) -> dict[str, tf.Tensor]:
        shape = signatures.picture_shape(schema)
        assert shape is not None
        pixels = decode_images.decode_pictures(contents, shape, schema.pixel_window)
        return from_raw(tf.reshape(pixels, [-1, *schema.input_shape]))

    def from_strings(inputs: Any) -> dict[str, tf.Tensor]:
        return from_raw(cell_parsing.from_texts(inputs, schema))

    def from_booleans(inputs: Any) -> dict[str, tf.Tensor]:
        return from_raw(cell_parsing.from_booleans(inputs))

    def from_score(score: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"accepted": accepts(score, rule.threshold)}

    functions = {
        signatures.DEFAULT: traced(from_raw, spec),
        signatures.SCORE: traced(from_score, tf.TensorSpec([None], name=signatures.SCORE)),
    }
    if schema.columns:
        functions[signatures.LOGITS] = traced(
            lambda inputs: {"logits": selector.logits(inputs, method)}, spec
        )
    function: Callable[[Any], dict[str, tf.Tensor]]
    if name := signatures.encoded_signature(schema):
        function = from_examples if name == signatures.EXAMPLES else from_pictures
        functions[name] = traced(function, tf.TensorSpec([None], tf.string, name))
    if name == signatures.EXAMPLES:
        functions[signatures.BULK] = traced(for_bulk, tf.TensorSpec([None], tf.string, name))
    for name, dtypes in signatures.retyped_columns(schema).items():
        retyped = {key: tf.TensorSpec([None], dtype, key) for key, dtype in dtypes.items()}
        function = from_strings if name == signatures.STRINGS else from_booleans
        functions[name] = traced(function, spec | retyped)
    return functions


def _captured(functions: Collection[Any]) -> list[Any]:
    """Finds the variables and lookup tables that the functions read, in the order of first use."""
    handles = [t for f in functions for t in f.captured_inputs if t.dtype == tf.resource]
    owners = {id(variable.handle): variable for f in functions for variable in f.variables}
    if any(id(handle) not in owners for handle in handles):
        # A handle does not know its owner, and an imported layer may keep that anywhere, even in
        # a closure.
        owners |= {
            id(handle_of(candidate)): candidate
            for candidate in gc.get_objects()
            if issubclass(type(candidate), tf.saved_model.experimental.TrackableResource)
        }
    return [owners[key] for key in dict.fromkeys(map(id, handles)) if key in owners]


@contextlib.contextmanager
def _disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if any(os.strerror(code) in error.message for code in _DISK_FULL):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        raise

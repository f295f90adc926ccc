"""The layers that bring raw inputs (an array, a table or named arrays) to what a model takes."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.arrays import positional_names
from tfdpsc.data.schema import ExactSchema, NamedArray, Schema
from tfdpsc.errors import InputError, tolerating_errors
from tfdpsc.models import frozen_prefix, graph, probing
from tfdpsc.models.frozen_prefix import EXACT_INTEGERS
from tfdpsc.models.input_spec import symbolic_inputs
from tfdpsc.models.keras_internals import layers_in, layers_of_type
from tfdpsc.models.layers.saved_graph import SavedGraph
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.settings import ModelChoice

PIXEL_MAX = 255
# What these do grows with their `value_range`. The other image layers only clip to it.
_SCALED_BY_RANGE = (
    *("RandomBrightness", "RandomColorJitter", "RandomErasing", "RandomInvert"),
    *("RandomPosterization", "RandAugment", "Solarization"),
)
_SIGNAL_LAYERS = (keras.layers.Conv1D, keras.layers.SeparableConv1D, keras.layers.RNN)
# These count the layers that the process has made, so they must reach no shipped file.
_AUTOMATIC_NAME = re.compile(r"(input_layer|keras_tensor)(_\d+|CLONE)*")


def inputs_to_build(model: keras.Model, schema: Schema) -> Any:
    """Gives the symbolic inputs that a model declares, or else those that suit the data."""
    if (declared := graph.inputs_of(model)) is not None:
        return declared
    if schema.arrays:  # A list or a dict, as the data came.
        raw = symbolic_inputs(schema)
        by_name = {array.name: raw[array.tensor_name] for array in schema.arrays}
        return list(by_name.values()) if _is_list(schema) else by_name
    if model.built and (shape := (model.get_build_config() or {}).get("input_shape")):
        return keras.Input(tuple(shape[1:]))
    if not schema.columns:
        return keras.Input(schema.input_shape)
    if layers_of_type(model, keras.layers.TextVectorization):  # It reads the one text itself.
        return keras.Input((), dtype="string")
    if isinstance(model, keras.Sequential) and layers_of_type(model.layers[0], _SIGNAL_LAYERS):
        return keras.Input((len(schema.columns), 1))
    return keras.Input((TableEncoder(schema).width,))


def taking_named_inputs(model: keras.Model, schema: Schema, choice: ModelChoice) -> keras.Model:
    """Gives a model that takes a table's raw columns, or the raw arrays, by their tensor names."""
    raw = symbolic_inputs(schema)
    if schema.arrays:
        raw = dict(sorted(raw.items()))
        x = _from_arrays(raw, model, schema, choice)
    else:
        x = _from_columns(raw, model, schema)
    output = graph.inline(model, x, _on_flat_texts, open_frozen=False)
    return graph.assemble(raw, output, model.name)


def scaled(x: Any, divides: bool, pixel_range: Sequence[float] | None) -> Any:
    """Brings symbolic pixels from 0 to 255 into a range if there is one, or else may divide."""
    if not (pixel_range or divides):
        return x
    low, high = pixel_range or (0, 1)
    return keras.layers.Rescaling((high - low) / PIXEL_MAX, low, name="to_pixel_range")(x)


def fitted(x: Any, model: keras.Model) -> Any:
    """Reshapes and casts a symbolic float32 tensor to a single-input model's input."""
    if (wanted := graph.inputs_of(model)) is None:
        return x
    if vocabulary := _vocabulary_size(model):
        # An id out of range would fail every row of its batch. NaN is not above 0.
        x = keras.ops.minimum(keras.ops.where(x > 0, x, 0.0), vocabulary - 1.0)
    [like] = keras.tree.flatten(wanted)
    # Stored networks were trained on unrounded values, whichever float their model declares.
    dtype = x.dtype if like.dtype.startswith("float") else like.dtype
    return _fitted_to(x, keras.KerasTensor(like.shape, dtype, name=like.name), "fit_shape")


def _fitted_to(x: Any, like: Any, name: str | None = None) -> Any:
    """Reshapes and casts a symbolic column or array to one of a model's inputs."""
    if (x.dtype == "string") != (like.dtype == "string"):
        raise InputError(
            f"The model takes {like.name} as {like.dtype}, but the data has {x.dtype} there. "
            "Declare a column's type with --schema, or check the order of a list."
        )
    if (shape := _fitted_shape(x.shape[1:], like.shape[1:])) != x.shape[1:]:
        x = keras.layers.Reshape(shape, name=name)(x)
    if x.dtype == like.dtype:
        return x
    if x.dtype == "int64" and "int" in like.dtype:  # A cast would wrap round to a valid id.
        bounds = np.iinfo(like.dtype)
        x = keras.ops.minimum(keras.ops.maximum(x, bounds.min), min(bounds.max, 2**63 - 1))
    return keras.ops.cast(x, like.dtype)


def _fitted_shape(actual: Sequence[int], wanted: Sequence[int | None]) -> tuple[int, ...]:
    """Gives the shape in which rows reach a model, if a reshape can keep their meaning."""
    core = tuple(size for size in actual if size != 1)
    for shape in (tuple(actual), (*actual, 1), core, (1, *core), (math.prod(actual),)):
        if tf.TensorShape(wanted).is_compatible_with(shape):
            return shape
    if len(core) <= 1 and tf.TensorShape(wanted).num_elements() == math.prod(actual):
        return tuple(tf.TensorShape(wanted))
    raise InputError(
        f"The model takes rows of shape {tuple(wanted)}, but the data's have shape "
        f"{tuple(actual)}. Use a model made for this data, check the order of a list, or pass "
        "--backbone to resize images to it and train a new last layer."
    )


def takes_raw_pixels(model: keras.Model) -> bool:
    """Whether a model expects 0 to 255, judged by what reaches its first layer with a kernel."""
    if _vocabulary_size(model) or not model.inputs[0].dtype.startswith("float"):
        return True
    ends = [_up_to_a_kernel(model, 0, white)[-1:] for white in (1, PIXEL_MAX)]
    reached = [x for end in ends for layer, x in end if probing.has_kernel(layer)]
    if len(reached) < 2 or not tf.is_tensor(reached[0]):
        return False
    from_unit, from_raw = (np.asarray(x, np.float32) for x in reached)
    # Layers that standardise each example give the same for both, and want no exception.
    shrinks = np.abs(from_raw).max() < 16 and np.ptp(from_unit, 0).max() < 0.1
    subtracts_pixel_mean = from_unit.mean() < -30
    return bool(shrinks or subtracts_pixel_mean)


def range_problems(model: keras.Model, low: float, high: float) -> list[str]:
    """Names image layers whose `value_range` is far from what reaches them, and so ruins pictures.

    Args:
        model: A model with one input.
        low: What it is given for a black pixel.
        high: And for a white one.
    """
    if not any(hasattr(layer, "value_range") for layer in layers_in(model)):
        return []
    problems = []
    for layer, pixels in _up_to_a_kernel(model, low, high):
        if not (hasattr(layer, "value_range") and type(layer).__module__.startswith("keras.")):
            continue
        (bottom, top), least, most = layer.value_range, np.min(pixels), np.max(pixels)
        clips = max(bottom - least, most - top) > (most - least) / 4
        drowns = top - bottom > 16 * (most - least) and type(layer).__name__ in _SCALED_BY_RANGE
        if clips or drowns:
            span = f"({round(float(least))}, {round(float(most))})"
            problems.append(
                f"{layer.name} ({type(layer).__name__}) has value_range={(bottom, top)}, but gets "
                f"pixels of about {span}, and would ruin them. Give it value_range={span}."
            )
    return problems


def _up_to_a_kernel(model: keras.Model, low: float, high: float) -> list[tuple[Any, Any]]:
    """Lists each layer with what it gets of such pixels, up to the first that has a kernel."""
    rows = probing.probe_rows(graph.inputs_of(model), 4, scale=0.5)
    rows = keras.tree.map_structure(lambda x: low + (high - low) * tf.cast(x, tf.float32), rows)
    calls = []
    with tolerating_errors():  # The safety check comes next, and reports a failure with its cause.
        for layer, x, _ in probing.calls_made(model, rows):
            calls.append((layer, layer.first_kernel_input(x) if type(layer) is SavedGraph else x))
            if probing.has_kernel(layer):
                break
    return calls


def _vocabulary_size(model: keras.Model) -> int | None:
    """Gives the size of the Embedding that reads the model's input, if one does."""
    if not layers_of_type(model, keras.layers.Embedding):
        return None
    flat = graph.rebuilt(model, open_frozen=True)
    tables = _readers(flat, flat.inputs[0], keras.layers.Embedding)
    return min((table.input_dim for table in tables), default=None)


def _readers(model: keras.Model, x: Any, kinds: Any) -> list[keras.Layer]:
    """Lists the model's layers of these kinds that read a symbolic tensor as it is."""
    steps = [step for step in graph.steps_of(model) if isinstance(step.operation, kinds)]
    return [step.operation for step in steps if any(each is x for each in step.input_tensors)]


def _from_columns(columns: dict[str, Any], model: keras.Model, schema: Schema) -> Any:
    """Gives what the model takes of a table's symbolic columns.

    `model` may name columns in its inputs, take the only column as strings, take one raw number
    for each column, perhaps as a signal, or take the encoded features.
    """
    wanted, encoder = graph.inputs_of(model), TableEncoder(schema)
    flat = keras.tree.flatten(wanted)
    served = {name: c.tensor_name for c in schema.columns for name in (c.name, c.tensor_name)}
    if all(x.name in served for x in flat):
        _require_exact_ids(flat, schema)
        if unused := sorted(columns.keys() - {served[x.name] for x in flat}):
            raise InputError(
                f"The model has no input for the columns {', '.join(unused)}. Leave them out with "
                "--drop_columns."
            )
        fed = [_fitted_to(_finite(columns[served[x.name]]), x) for x in flat]
        return keras.tree.pack_sequence_as(wanted, fed)
    shape: Any = flat[0].shape[1:] if len(flat) == 1 else ()
    count = len(columns)
    numeric = all(column.type == "number" for column in schema.columns)
    is_signal = len(shape) == 2 and (shape[0] or count) * (shape[1] or 0) == count
    if len(flat) == count == 1 and flat[0].dtype == "string":
        return _fitted_to(next(iter(columns.values())), flat[0])
    if shape == (encoder.width,):
        return encoder(columns)
    if numeric and (is_signal or shape == (count,)):
        values = _finite(keras.ops.stack(list(columns.values()), axis=1))
        return keras.layers.Reshape((-1, shape[1]))(values) if is_signal else values
    takes = ", ".join(f"{x.name} of shape {x.shape[1:]}" for x in flat)
    raise InputError(
        f"The model takes {takes}, but the table has {count} columns"
        f"{'' if numeric else ', and not all are numbers'}: {', '.join(columns)}. They are encoded "
        f"as {encoder.width} features. Leave the Input layer out so that the model adapts, name "
        "its inputs after the columns, or give it one column of numbers for each of its values "
        "and name the others in --drop_columns."
    )


def _require_exact_ids(inputs: list[Any], schema: Schema) -> None:
    """Only the exact schema may refuse, as it comes before any spend."""
    integers = {x.name for x in inputs if "int" in x.dtype}
    for column in schema.columns if isinstance(schema, ExactSchema) else ():
        is_integer = integers & {column.name, column.tensor_name}
        if is_integer and max(map(abs, column.knots or [0])) > EXACT_INTEGERS:
            raise InputError(
                f"The model takes {column.name} as integers, but a table's numbers are float32, "
                f"which merges ids above {EXACT_INTEGERS:,}. Take the column as strings, or in "
                "Python give the inputs as a list of arrays."
            )


def _on_flat_texts(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TextVectorization reads [rows, 1] as it does [rows], but Keras then misjudges its shape."""
    reads_text = isinstance(operation, keras.layers.TextVectorization)
    if reads_text and args and args[0].shape[1:] == (1,) and operation.get_config()["split"]:
        args = (keras.ops.squeeze(args[0], 1),)
    return operation(*args, **kwargs)


def _finite(column: Any) -> Any:
    """A missing number becomes 0."""
    is_text = column.dtype == "string"
    return column if is_text else keras.ops.where(keras.ops.isfinite(column), column, 0.0)


def input_names(model: Any) -> list[str] | None:
    """Names the inputs of a functional model, by position where its author gave no names."""
    if (inputs := graph.inputs_of(model)) is None:
        return None
    if isinstance(inputs, dict):
        return list(inputs)
    names = [x.name for x in keras.tree.flatten(inputs)]
    return positional_names(len(names)) if any(map(_AUTOMATIC_NAME.fullmatch, names)) else names


def looked_up(model: Any) -> set[str]:
    """Names the inputs that go straight into a StringLookup or a Hashing layer."""
    if (names := input_names(model)) is None:
        return set()
    inputs, lookups = graph.inputs_of(model), (keras.layers.StringLookup, keras.layers.Hashing)
    tensors = inputs.values() if isinstance(inputs, dict) else keras.tree.flatten(inputs)
    return {name for name, x in zip(names, tensors, strict=True) if _readers(model, x, lookups)}


def trains_before_joining(model: keras.Model) -> bool:
    """Whether a functional model has several inputs, and learns from one of them on its own."""
    flat = graph.rebuilt(model)
    return len(flat.inputs) > 1 and frozen_prefix.single_cut(flat, graph.steps_of(flat)) is None


def _from_arrays(
    raw: dict[str, Any], model: keras.Model, schema: Schema, choice: ModelChoice
) -> Any:
    """Gives what the model takes of symbolic arrays. Each uint8 picture has its own scaling."""
    wanted, fed = graph.inputs_of(model), []
    for like, array in zip(keras.tree.flatten(wanted), _arrays_for(model, schema), strict=True):
        x = raw[array.tensor_name]
        if array.dtype == "uint8" and len(array.shape) > 1:
            is_unsaid = choice.rescale == "auto" and not choice.pixel_range
            divides = not _takes_raw(model, like) if is_unsaid else choice.rescale == "yes"
            x = scaled(x, divides, choice.pixel_range)
        fed.append(_fitted_to(x, like))
    return keras.tree.pack_sequence_as(wanted, fed)


def _is_list(schema: Schema) -> bool:
    return [array.name for array in schema.arrays] == positional_names(len(schema.arrays))


def _arrays_for(model: keras.Model, schema: Schema) -> Sequence[NamedArray]:
    """Gives the array for each of the model's inputs, in Keras's flat order."""
    wanted = graph.inputs_of(model)
    names = sorted(wanted) if isinstance(wanted, dict) else [x.name for x in model.inputs]
    by_name = {array.name: array for array in schema.arrays}
    if by_name.keys() == set(names) and len(names) == len(model.inputs):
        return [by_name[name] for name in names]
    if _is_list(schema) and not isinstance(wanted, dict) and len(names) == len(by_name):
        return schema.arrays
    raise InputError(
        f"The model's inputs are {', '.join(names)}, but the data's are {', '.join(by_name)}. "
        "Give a dict with one array for each keras.Input(name=…), and no other."
    )


def _takes_raw(model: keras.Model, picture: Any) -> bool:
    """Judges the layers that read only this picture, as a model of one input is judged."""
    end, branch_ids = picture, {id(picture)}
    for step in graph.steps_of(model):
        if step.input_tensors and all(id(x) in branch_ids for x in step.input_tensors):
            branch_ids.update(map(id, step.outputs))
            end = step.outputs[0]
            is_layer = isinstance(step.operation, keras.Layer)
            if is_layer and any(map(probing.has_kernel, layers_in(step.operation))):
                break
    # The branch may have no kernel of its own before it is joined to the others.
    end = keras.layers.Dense(1, kernel_initializer="zeros")(end)
    return takes_raw_pixels(graph.assemble(picture, end, "branch"))

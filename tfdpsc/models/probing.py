"""Probes, which run a model on random rows, and the safety check that is made of them.

The check tells the user early, by name and with the cure, of a layer that mixes rows, keeps
statistics or draws outside Keras. The guarantee does not rest on it: training and scoring show such
a layer one unit at a time and discard what it assigns, and an engine refuses foreign draws itself.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import refusing, tolerating_errors
from tfdpsc.models import graph, keras_internals, tf_internals
from tfdpsc.models.keras_internals import direct_variables, is_library_code, layers_in, patched
from tfdpsc.models.row_wise import is_row_wise

_UNKNOWN_SIDE = 32
_MOST_NAMES = 5
# (The scale of the row that is watched, the scale that the other rows change to.) Among rows that
# are alike, a maximum over the batch hardly moves, and a sign or a clipped value not at all.
_SCALES = ((1.0, 1.0), (1.0, -1e3), (1e-2, 1e3), (-1e-2, 1e3), (2e2, 1e-2), (2e2, 1e4))
_MIXES = (
    "lets one row change another row's output. Make it work on each row alone: a max, mean or sum "
    "in it or just before it needs an axis that leaves out the first."
)
_DRAWS = f"draws outside Keras, which ties one record to the others. {tf_internals.USE_KERAS_DRAWS}"
_UPDATES = "updates state that is not trained, which would record the data. Remove the update."
_ADDS_LOSS = (
    "adds a loss of its own (an activity regularizer or add_loss), which is not clipped per "
    "example. Remove it, or use a weight regularizer."
)
# The first problem of each layer or operation.
_Problems = dict[Any, str]


def probe_rows(inputs: Any, rows: int, seed: int = 0, scale: float = 1.0) -> Any:
    """Makes tensors for symbolic inputs. Unscaled, numbers lie in [0, 2): valid token ids."""
    generator = np.random.default_rng(seed)

    def draw(like: Any) -> tf.Tensor:
        shape = [rows, *(size or _UNKNOWN_SIDE for size in like.shape[1:])]
        if like.dtype == "string":
            return tf.constant(generator.choice(["0", "1", "a", "b"], shape))
        return tf.cast(scale * generator.uniform(0, 1.99, shape), like.dtype)

    return keras.tree.map_structure(draw, inputs)


def run(model: keras.Layer, inputs: Any, training: bool = False) -> Any:
    """Calls a model and leaves its state as it was."""
    runtime.use_full_precision()
    with keras.StatelessScope():
        return model(inputs, training=training)


def calls_made(model: keras.Layer, inputs: Any, training: bool = False) -> list[tuple[Any, ...]]:
    """Lists (layer or operation, first argument, output) in the order in which the calls end."""
    calls = []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        calls.append((layer, args[0] if args else None, output))
        return output

    with patched(keras_internals.operations_in(model), record):
        run(model, inputs, training)
    return calls


def mixes_rows(function: Callable[[Any], Any], batch: Any, parts: Iterable[slice]) -> bool:
    """Whether any of these parts of a batch gets other results alone than within the batch.

    The function gives a tensor with a result for each row. One that gives other results each time
    tells nothing, and passes.
    """

    def alone(part: slice) -> Any:
        return function(keras.tree.map_structure(lambda x: x[part], batch))

    together = function(batch)
    differs = not all(agree(alone(part), together[part]) for part in parts)
    return differs and agree(function(batch), together)


def has_kernel(layer: Any) -> bool:
    """Whether the layer itself holds a matrix or a filter, trained or frozen."""
    return isinstance(layer, keras.Layer) and any(v.ndim > 1 for v in direct_variables(layer))


def agree(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two outputs agree up to rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    limit = tolerance * max(1.0, float(np.nan_to_num(np.abs(expected)).max(initial=0)))
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, limit, True)


def find_problems(model: keras.Model) -> list[str]:
    """Lists each problem of a functional model once, with its layers and its cure.

    Known layers are judged by their settings. Then the model runs on random rows, and is left as it
    was. That finds mistakes, not code that hides from it.
    """
    problems = {layer: text for layer in layers_in(model) if (text := _declared_problem(layer))}
    # A stateful layer fixes the number of rows. Otherwise take one that no other axis has.
    sizes = {size for x in model.inputs for size in x.shape}
    rows = model.inputs[0].shape[0] or min({5, 7, 11, 13, 17} - sizes)
    draw = functools.partial(probe_rows, graph.inputs_of(model), rows)
    failing = refusing(
        f"The model fails on made-up rows of shape {[x.shape[1:] for x in model.inputs]}.",
        "Check that it takes this shape, with any number of rows.",
    )
    with tolerating_errors() if problems else failing:
        _note_side_effects(model, draw(), True, problems)
        if not is_row_wise(model):
            _note_side_effects(model, draw(), False, problems)
            _note_mixing(model, draw, rows, problems)
    by_text = collections.defaultdict(list)
    for layer, text in problems.items():
        by_text[text].append(layer)
    return [f"{_named(layers)} {text}" for text, layers in by_text.items()]


def _named(layers: list[Any]) -> str:
    """Gives `norm (Kind)`, or `Each of a, b, c and 47 more (Kind)`."""
    names = ", ".join(layer.name for layer in layers[:_MOST_NAMES])
    if len(layers) > _MOST_NAMES:
        names += f" and {len(layers) - _MOST_NAMES} more"
    kinds = ", ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
    return f"{'Each of ' if len(layers) > 1 else ''}{names} ({kinds})"


def _declared_problem(layer: keras.Layer) -> str | None:
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        return (
            "mixes the rows of a batch and keeps their statistics. Pass --batch_norm=freeze to "
            "fix it as it is, or --batch_norm=group to swap in GroupNormalization."
        )
    if getattr(layer, "stateful", False) and not isinstance(layer, keras.layers.Bidirectional):
        return "carries state from one batch to the next. Build it with stateful=False."
    if type(layer).__name__ in ("MixUp", "CutMix"):  # By chance, a probe may see no mixing.
        return "blends two records into one example. Remove it, or use RandomErasing."
    if layer.activity_regularizer is not None:  # A wrapper may run the layer without adding it.
        return _ADDS_LOSS
    has_idf = type(layer) in (keras.layers.StringLookup, keras.layers.IntegerLookup)
    if not has_idf and any(isinstance(value, tf.Variable) for value in vars(layer).values()):
        return "holds a tf.Variable, which Keras neither trains nor saves. Use self.add_weight."
    return None


def _note_side_effects(model: keras.Model, batch: Any, training: bool, problems: _Problems) -> None:
    """Notes the layers that add a loss, keep state or draw from TensorFlow's own generators."""
    layers, user_calls = layers_in(model), []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        user_calls.append((layer, lambda: call(*args, **kwargs)))
        return call(*args, **kwargs)

    def add_loss(layer: Any, *_: Any, **__: Any) -> None:
        problems.setdefault(layer, _ADDS_LOSS)

    users = [x for x in layers if type(x) is keras.layers.Lambda or not is_library_code(type(x))]
    runtime.use_full_precision()
    with patched(layers, add_loss, "add_loss"):
        with keras.StatelessScope() as scope, patched(users, record):
            model(batch, training=training)
        for layer, call in reversed(user_calls):  # Inner layers go first, and take the blame alone.
            with keras.StatelessScope():
                traced = tf.function(call, autograph=False).get_concrete_function().graph
            if problems.keys().isdisjoint(layers_in(layer)) and tf_internals.foreign_draws(traced):
                problems[layer] = _DRAWS
    updated = set(scope.state_mapping) - set(map(id, keras_internals.seed_states(model)))
    for layer in layers:
        if updated & set(map(id, direct_variables(layer))):
            problems.setdefault(layer, _UPDATES)


def _note_mixing(model: keras.Model, draw: Any, rows: int, problems: _Problems) -> None:
    """Notes the layers whose output for a batch's middle row changes with the other rows."""

    def any_ids(table: Any, call: Any, /, inputs: Any) -> Any:
        return call(tf.cast(inputs, tf.int64) % table.input_dim)

    tables = keras_internals.stock_layers(model, [keras.layers.Embedding])
    for training, (scale, other_scale) in itertools.product((True, False), _SCALES):
        batch = draw(0, scale)
        mixed = keras.tree.map_structure(_with_middle_row, draw(1, other_scale), batch)
        # A model may refuse such values, and is none the less safe for it.
        with tolerating_errors(), patched(tables, any_ids):
            expected = [output for *_, output in calls_made(model, batch, training)]
            if mixers := _differing(model, mixed, training, expected):
                unrepeatable = _differing(model, batch, training, expected)
                for layer in mixers:
                    problems.setdefault(layer, _DRAWS if layer in unrepeatable else _MIXES)
    # Scaling by the number of rows shows only when that number changes.
    may_vary = not ({_MIXES, _DRAWS} & {*problems.values()} or model.inputs[0].shape[0])
    part = slice(rows // 2 + 1)
    if may_vary and mixes_rows(lambda x: keras.tree.flatten(run(model, x))[0], draw(), [part]):
        problems.setdefault(model, _MIXES)


def _differing(model: keras.Model, batch: Any, training: bool, expected: list[Any]) -> list[Any]:
    """Lists the layers whose middle row differs, and mends it, to judge later ones alone."""
    rows, remaining, layers = len(keras.tree.flatten(batch)[0]), iter(expected), []

    def compare(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        def mend(new: Any, old: Any) -> Any:
            eager = hasattr(new, "numpy") and hasattr(old, "numpy")
            if not (eager and new.shape == old.shape and new.shape[:1] == [rows]):
                return new
            a, b = new.numpy()[rows // 2], old.numpy()[rows // 2]
            if agree(a, b, 1e-5) if new.dtype.is_floating else np.array_equal(a, b):
                return new
            layers.append(layer)
            return _with_middle_row(new, old)

        output = call(*args, **kwargs)
        old = keras.tree.flatten(next(remaining, output))
        return keras.tree.pack_sequence_as(output, list(map(mend, keras.tree.flatten(output), old)))

    with patched(keras_internals.operations_in(model), compare):
        run(model, batch, training)
    return layers


def _with_middle_row(tensor: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
    row = len(tensor) // 2
    return tf.concat([tensor[:row], source[row : row + 1], tensor[row + 1 :]], axis=0)

"""The safety check: finds layers that mix rows, keep statistics or draw outside Keras.

It tells the user early, by name and with the cure, of a model that would not train or serve as its
author meant. The guarantee does not rest on it: training and scoring show such a layer one unit at
a time and discard what it assigns, and an engine refuses foreign draws by itself.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.errors import InputError, cause_of, reraise_shortage
from tfdpsc.models import graph, probing, tf_internals
from tfdpsc.models.keras_internals import (
    layers_in,
    operations_in,
    own_variables,
    patched,
    seed_states,
)
from tfdpsc.models.row_wise import is_row_wise

_MIXES = (
    "lets one row change another row's output. Make it work on each row alone: a max, mean or sum "
    "in it or just before it needs an axis that leaves out the first."
)
_DRAWS = (
    "draws random numbers outside Keras, which would tie one record's draws to the others. "
    + tf_internals.USE_KERAS_DRAWS
)
_UPDATES = (
    "updates state that is not trained, which would record the data without noise. Remove the "
    "update."
)
_ADDS_LOSS = (
    "adds a loss of its own (an activity regularizer or add_loss), which is not clipped per "
    "example. Remove it, or use a weight regularizer."
)

# (The scale of the row that is watched, the scale that the other rows change to.) Among rows that
# are alike, a maximum over the batch hardly moves, and a sign or a clipped value not at all.
_SCALES = ((1.0, -1e3), (1e-2, 1e3), (-1e-2, 1e3), (2e2, 1e-2), (2e2, 1e4))

_MOST_NAMES = 5

Found = dict[int, tuple[Any, str]]


def require_safe(model: keras.Model, also: Sequence[str] = ()) -> None:
    """Raises one InputError that lists all of `find_problems`, and the problems in `also`."""
    if problems := [*find_problems(model), *also]:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"The model cannot be trained privately as it is:{listed}")


def find_problems(model: keras.Model, inputs: Any = None) -> list[str]:
    """Lists each problem once, with its layers and its cure. Leaves the model as it was.

    Known layers are judged by their settings. Then the model runs on made-up rows, in training
    and in inference. That finds mistakes, not code that hides from it.

    Args:
        model: A built model.
        inputs: Its symbolic inputs. Needed for a subclassed model that Keras holds no shape for.
    """
    found: Found = {}
    for layer in layers_in(model):
        if problem := _declared_problem(layer):
            found[id(layer)] = layer, problem
    inputs = _symbolic_inputs(model) if inputs is None else inputs
    # A stateful layer fixes the number of rows. Otherwise take one that no other axis has.
    tensors = keras.tree.flatten(inputs)
    sizes = {size for x in tensors for size in x.shape}
    rows = tensors[0].shape[0] or min({5, 7, 11, 13, 17} - sizes)
    for training in (True, False):
        try:
            _probe(model, inputs, rows, training, found)
            if not is_row_wise(model):
                _probe_scales(model, inputs, rows, training, found)
        except Exception as error:  # the user's code can raise anything
            if not found:
                raise InputError(
                    f"The model fails on made-up rows of shape {[x.shape[1:] for x in tensors]}: "
                    f"{cause_of(error)} Check that it takes this shape, with any number of rows."
                ) from error
    by_text: dict[str, list[Any]] = {}
    for layer, text in found.values():
        by_text.setdefault(text, []).append(layer)
    return [f"{_named(layers)} {text}" for text, layers in by_text.items()]


def _named(layers: list[Any]) -> str:
    """Gives `norm (Kind)`, or `Each of a, b, c and 47 more (Kind)`."""
    names = ", ".join(layer.name for layer in layers[:_MOST_NAMES])
    if len(layers) > _MOST_NAMES:
        names += f" and {len(layers) - _MOST_NAMES} more"
    kinds = ", ".join(dict.fromkeys(type(layer).__name__ for layer in layers))
    return f"{'Each of ' if len(layers) > 1 else ''}{names} ({kinds})"


def _symbolic_inputs(model: keras.Model) -> Any:
    if (inputs := graph.inputs_of(model)) is not None:
        return inputs
    if shape := (model.get_build_config() or {}).get("input_shape"):
        return keras.Input(tuple(shape[1:]))
    raise InputError(f"The model {model.name} is not built. Call it on one batch first.")


def _declared_problem(layer: keras.Layer) -> str | None:
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        return (
            "mixes the rows of a batch and keeps their statistics. Pass --batch_norm=freeze to "
            "fix it as it is, or --batch_norm=group to swap in GroupNormalization."
        )
    if getattr(layer, "stateful", False) and not isinstance(layer, keras.layers.Bidirectional):
        return "carries state from one batch to the next. Build it with stateful=False."
    if type(layer).__name__ in ("MixUp", "CutMix"):  # By chance, a probe may see no mixing.
        return (
            "blends two records into one example, so neither's gradient can be clipped. Remove "
            "it. Augmentation of one image at a time, such as RandomErasing, is fine."
        )
    if layer.activity_regularizer is not None:
        return _ADDS_LOSS
    has_idf = type(layer) in (keras.layers.StringLookup, keras.layers.IntegerLookup)
    if not has_idf and any(isinstance(value, tf.Variable) for value in vars(layer).values()):
        return "holds a tf.Variable, which Keras neither trains nor saves. Use self.add_weight."
    return None


def _probe(model: keras.Model, inputs: Any, rows: int, training: bool, found: Found) -> None:
    """Runs two batches that share only their middle row, from the same dropout state."""
    kept = rows // 2
    first = probing.probe_rows(inputs, rows, seed=0)
    expected, updated = _watch(model, first, training, found)
    for layer in layers_in(model):
        if any(id(variable) in updated for variable in own_variables(layer)):
            found.setdefault(id(layer), (layer, _UPDATES))

    _blame_mixing(model, first, probing.probe_rows(inputs, rows, 1), training, expected, found)
    is_free = rows > 1 and keras.tree.flatten(inputs)[0].shape[0] is None
    is_blamed = any(text in (_MIXES, _DRAWS) for _, text in found.values())
    if is_free and not (is_blamed or training):
        # Scaling by the number of rows shows only when that number changes.
        fewer = keras.tree.map_structure(lambda x: x[: kept + 1], first)
        outputs = [keras.tree.flatten(probing.run(model, x))[0] for x in (first, first, fewer)]
        if probing.agree(outputs[0], outputs[1]) and not probing.agree(
            outputs[2][kept], outputs[0][kept]
        ):
            found.setdefault(id(model), (model, _MIXES))


def _probe_scales(model: keras.Model, inputs: Any, rows: int, training: bool, found: Found) -> None:
    """Does the same with rows of very different sizes and signs."""
    expected: list[Any] = []

    def record(_: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        expected.append(call(*args, **kwargs))
        return expected[-1]

    for own, other in _SCALES:
        first = probing.probe_rows(inputs, rows, 0, own)
        others = probing.probe_rows(inputs, rows, 1, other)
        expected.clear()
        # A model may refuse such values, and is none the less safe for it.
        try:
            with probing.any_ids_allowed(model):
                with patched(operations_in(model), record):
                    probing.run(model, first, training)
                _blame_mixing(model, first, others, training, expected, found)
        except Exception as error:
            reraise_shortage(error)


def _blame_mixing(
    model: keras.Model, first: Any, others: Any, training: bool, expected: list[Any], found: Found
) -> None:
    """Notes the layers whose output for the middle row of `first` changes among `others`."""
    rows = len(keras.tree.flatten(first)[0])
    second = keras.tree.map_structure(lambda a, b: _with_row(b, a, rows // 2), first, others)
    if mixers := _differing(model, second, training, rows, expected):
        unrepeatable = {id(layer) for layer in _differing(model, first, training, rows, expected)}
        for layer in mixers:
            found.setdefault(id(layer), (layer, _DRAWS if id(layer) in unrepeatable else _MIXES))


def _watch(
    model: keras.Model, batch: Any, training: bool, found: Found
) -> tuple[list[Any], set[int]]:
    """Gives every call's output and the ids of the assigned variables, and notes what they add."""
    outputs: list[Any] = []
    suspects: list[tuple[Any, Callable[[], Any]]] = []
    blamed = 0

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal blamed
        before = len(scope.losses) - blamed
        output = call(*args, **kwargs)
        added = len(scope.losses) - blamed - before
        inner = layers_in(layer) if isinstance(layer, keras.Layer) else ()
        if added and not any(each.activity_regularizer for each in inner):
            found.setdefault(id(layer), (layer, _ADDS_LOSS))
            blamed += added
        if _is_own_code(layer):
            suspects.append((layer, functools.partial(call, *args, **kwargs)))
        outputs.append(output)
        return output

    scope = keras.StatelessScope(collect_losses=True)
    with scope, patched(operations_in(model), record):
        model(batch, training=training)
    for layer, call in suspects:  # Inner layers come first, and take the blame alone.
        if not any(id(each) in found for each in layers_in(layer)) and _draws_itself(call):
            found[id(layer)] = layer, _DRAWS
    return outputs, set(scope.state_mapping) - set(map(id, seed_states(model)))


def _is_own_code(layer: Any) -> bool:
    is_known = type(layer).__module__.startswith(("keras.", "keras_hub.", "tfdpsc."))
    return isinstance(layer, keras.layers.Lambda) or (
        isinstance(layer, keras.Layer) and not is_known
    )


def _draws_itself(call: Callable[[], Any]) -> bool:
    with keras.StatelessScope():
        traced = tf.function(lambda: call(), autograph=False).get_concrete_function()
    return bool(tf_internals.foreign_draws(traced.graph))


def _differing(
    model: keras.Model, batch: Any, training: bool, rows: int, expected: list[Any]
) -> list[Any]:
    """Lists the layers whose middle row differs, mending it so that later ones are judged alone."""
    kept, remaining, layers = rows // 2, iter(expected), []

    def compare(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        def mend(new: Any, old: Any) -> Any:
            eager = hasattr(new, "numpy") and hasattr(old, "numpy")
            if not (eager and new.shape == old.shape and new.shape[:1] == [rows]):
                return new
            a, b = new.numpy()[kept], old.numpy()[kept]
            if probing.agree(a, b, 1e-5) if new.dtype.is_floating else np.array_equal(a, b):
                return new
            layers.append(layer)
            return _with_row(new, old, kept)

        output = call(*args, **kwargs)
        old = keras.tree.flatten(next(remaining, output))
        mended = list(map(mend, keras.tree.flatten(output), old))
        return keras.tree.pack_sequence_as(output, mended)

    with patched(operations_in(model), compare):
        probing.run(model, batch, training)
    return layers


def _with_row(tensor: tf.Tensor, source: tf.Tensor, row: int) -> tf.Tensor:
    return tf.concat([tensor[:row], source[row : row + 1], tensor[row + 1 :]], axis=0)

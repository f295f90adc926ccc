"""Probes, which run a model on random rows and watch what happens inside."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import InputError, cause_of, tolerating_errors
from tfdpsc.models import graph, tf_internals
from tfdpsc.models.keras_internals import (
    direct_variables,
    is_library_code,
    layers_in,
    operations_in,
    patched,
    seed_states,
)
from tfdpsc.models.row_wise import is_row_wise

_UNKNOWN_SIDE = 32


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


def any_ids_allowed(model: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Inside, every Embedding layer wraps its ids around into its own range."""

    def wrap(layer: Any, call: Any, /, inputs: Any) -> Any:
        return call(tf.cast(inputs, tf.int64) % layer.input_dim)

    tables = [layer for layer in layers_in(model) if type(layer) is keras.layers.Embedding]
    return patched(tables, wrap)


def calls_made(
    model: keras.Layer, inputs: Any, training: bool = False
) -> list[tuple[Any, Any, Any]]:
    """Lists (layer or operation, first argument, output) in the order in which the calls end."""
    calls = []

    def record(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        calls.append((layer, args[0] if args else None, output))
        return output

    with patched(operations_in(model), record):
        run(model, inputs, training)
    return calls


def mixes_rows(function: Callable[[Any], Any], batch: Any, parts: Iterable[slice]) -> bool:
    """Whether any of these parts of a batch gets other results alone than within the batch.

    Args:
        function: From a batch, which may be nested, to a tensor with a result for each row. One
            that gives other results each time tells nothing, and passes.
        batch: The rows.
        parts: Those to try alone.
    """

    def alone(part: slice) -> Any:
        return function(keras.tree.map_structure(lambda x: x[part], batch))

    together = function(batch)
    is_repeatable = agree(function(batch), together)
    return is_repeatable and not all(agree(alone(part), together[part]) for part in parts)


def has_kernel(layer: Any) -> bool:
    """Whether the layer itself holds a matrix or a filter, trained or frozen."""
    if not isinstance(layer, keras.Layer):
        return False
    return any(len(variable.shape) > 1 for variable in direct_variables(layer))


def agree(actual: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two outputs agree up to rounding."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    limit = tolerance * max(1.0, float(np.nan_to_num(np.abs(expected)).max(initial=0)))
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, limit, True)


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


def require_safe(model: keras.Model, also: Sequence[str] = ()) -> None:
    """Raises one InputError that lists all of `find_problems`, and the problems in `also`."""
    if problems := [*find_problems(model), *also]:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"The model cannot be trained privately as it is:{listed}")


def find_problems(model: keras.Model) -> list[str]:
    """Lists each problem of a functional model once, with its layers and its cure.

    Known layers are judged by their settings. Then the model runs on random rows, in training and
    in inference, and is left as it was. That finds mistakes, not code that hides from it.
    """
    problems = {layer: text for layer in layers_in(model) if (text := _declared_problem(layer))}
    for training in (True, False):
        try:
            _Probe(model, training, problems).run()
        except Exception as error:  # the user's code can raise anything
            if not problems:
                shapes = [x.shape[1:] for x in model.inputs]
                raise InputError(
                    f"The model fails on made-up rows of shape {shapes}: {cause_of(error)} Check "
                    "that it takes this shape, with any number of rows."
                ) from error
    by_text: dict[str, list[Any]] = {}
    for layer, text in problems.items():
        by_text.setdefault(text, []).append(layer)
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


class _Probe:
    """Runs of a model on pairs of batches that share their middle row and their dropout state.

    Args:
        model: A functional model.
        training: The mode in which it runs.
        problems: The first problem of each layer or operation, to which the runs add.
    """

    def __init__(self, model: keras.Model, training: bool, problems: dict[Any, str]) -> None:
        self._model, self._training, self._problems = model, training, problems
        # A stateful layer fixes the number of rows. Otherwise take one that no other axis has.
        sizes = {size for x in model.inputs for size in x.shape}
        self._rows = model.inputs[0].shape[0] or min({5, 7, 11, 13, 17} - sizes)
        self._middle = self._rows // 2

    def run(self) -> None:
        model, batch = self._model, self._batch(seed=0)
        self._blame_mixing(batch, self._batch(seed=1), self._watch(batch))
        # Scaling by the number of rows shows only when that number changes.
        is_blamed = {_MIXES, _DRAWS} & {*self._problems.values()}
        if not (self._training or is_blamed or model.inputs[0].shape[0]) and mixes_rows(
            lambda x: keras.tree.flatten(run(model, x))[0], batch, [slice(self._middle + 1)]
        ):
            self._problems.setdefault(model, _MIXES)
        for scale, other_scale in () if is_row_wise(model) else _SCALES:
            batch, others = self._batch(0, scale), self._batch(1, other_scale)
            # A model may refuse such values, and is none the less safe for it.
            with tolerating_errors(), any_ids_allowed(model):
                calls = calls_made(model, batch, self._training)
                self._blame_mixing(batch, others, [output for *_, output in calls])

    def _batch(self, seed: int, scale: float = 1.0) -> Any:
        return probe_rows(graph.inputs_of(self._model), self._rows, seed, scale)

    def _watch(self, batch: Any) -> list[Any]:
        """Gives every call's output, and notes the layers that add a loss, draw or keep state."""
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
                self._problems.setdefault(layer, _ADDS_LOSS)
                blamed += added
            if _is_user_code(layer):
                suspects.append((layer, functools.partial(call, *args, **kwargs)))
            outputs.append(output)
            return output

        scope = keras.StatelessScope(collect_losses=True)
        with scope, patched(operations_in(self._model), record):
            self._model(batch, training=self._training)
        for layer, call in suspects:  # Inner layers come first, and take the blame alone.
            if self._problems.keys().isdisjoint(layers_in(layer)) and _draws_itself(call):
                self._problems[layer] = _DRAWS
        updated = set(scope.state_mapping) - set(map(id, seed_states(self._model)))
        for layer in layers_in(self._model):
            if any(id(variable) in updated for variable in direct_variables(layer)):
                self._problems.setdefault(layer, _UPDATES)
        return outputs

    def _blame_mixing(self, batch: Any, others: Any, expected: list[Any]) -> None:
        """Notes the layers whose output for the middle row of `batch` changes among `others`."""
        mixed = keras.tree.map_structure(self._with_middle_row, others, batch)
        if mixers := self._differing(mixed, expected):
            unrepeatable = self._differing(batch, expected)
            for layer in mixers:
                self._problems.setdefault(layer, _DRAWS if layer in unrepeatable else _MIXES)

    def _differing(self, batch: Any, expected: list[Any]) -> list[Any]:
        """Lists the layers whose middle row differs, and mends it, to judge later ones alone."""
        remaining, layers = iter(expected), []

        def compare(layer: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
            def mend(new: Any, old: Any) -> Any:
                eager = hasattr(new, "numpy") and hasattr(old, "numpy")
                if not (eager and new.shape == old.shape and new.shape[:1] == [self._rows]):
                    return new
                a, b = new.numpy()[self._middle], old.numpy()[self._middle]
                if agree(a, b, 1e-5) if new.dtype.is_floating else np.array_equal(a, b):
                    return new
                layers.append(layer)
                return self._with_middle_row(new, old)

            output = call(*args, **kwargs)
            old = keras.tree.flatten(next(remaining, output))
            mended = list(map(mend, keras.tree.flatten(output), old))
            return keras.tree.pack_sequence_as(output, mended)

        with patched(operations_in(self._model), compare):
            run(self._model, batch, self._training)
        return layers

    def _with_middle_row(self, tensor: tf.Tensor, source: tf.Tensor) -> tf.Tensor:
        row = self._middle
        return tf.concat([tensor[:row], source[row : row + 1], tensor[row + 1 :]], axis=0)


def _is_user_code(layer: Any) -> bool:
    is_custom = isinstance(layer, keras.Layer) and not is_library_code(type(layer))
    return is_custom or isinstance(layer, keras.layers.Lambda)


def _draws_itself(call: Callable[[], Any]) -> bool:
    with keras.StatelessScope():
        traced = tf.function(lambda: call(), autograph=False).get_concrete_function()
    return bool(tf_internals.foreign_draws(traced.graph))

"""A Keras model as a flat list of steps, which can be replayed on new symbolic tensors.

Replaying calls the same layer objects, so the result shares its variables with the original. The
private parts of Keras's functional models are reached from here alone.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import keras
import tensorflow as tf
from keras.src import backend, ops
from keras.src.models.functional import Functional, operation_fn
from keras.src.ops import function
from keras.src.ops.node import Node
from keras.tree import flatten, map_structure

from tfdpsc.errors import tolerating_errors
from tfdpsc.runtime import replaced

# Stands in for `operation(*args, **kwargs)`, with the operation as its first argument.
Call = Callable[..., Any]
# One call of a layer or of a `keras.ops` `operation`, with its `input_tensors` and `outputs`.
GraphStep: TypeAlias = Node


def substituting(substitutes: Mapping[keras.Layer, Callable[[Any], Any]]) -> Call:
    """The `Call` that hands the first argument of each of these layers to its substitute."""

    def call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        substitute = substitutes.get(operation)
        return substitute(args[0]) if substitute else operation(*args, **kwargs)

    return call


_PLAIN = substituting({})


def inference_call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The `Call` that a functional model makes when it is run with `training=False`."""
    return operation_fn(operation, training=False)(*args, **kwargs)


def steps_of(model: Any) -> list[GraphStep]:
    """Lists a functional or Sequential model's calls, so that each follows those that it reads.

    Keras 2 keeps a functional model's calls in the same way, so that may be of either version.
    """
    by_depth = functional_of(model)._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if not node.is_input]


def origin_of(tensor: Any) -> GraphStep:
    """Gives the step that made a symbolic tensor."""
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def has_mask(tensor: Any) -> bool:
    """Whether Keras has hung a mask on the tensor, symbolic or not."""
    return backend.get_keras_mask(tensor) is not None


def functional_of(model: keras.Model) -> Any:
    """Gives the functional model inside a Sequential (None if it is unbuilt), or the model."""
    return model._functional if isinstance(model, keras.Sequential) else model


def is_stock_graph(model: keras.Model) -> bool:
    """Whether this is Keras's own functional model or a built Sequential, and no subclass."""
    return type(functional_of(model) if type(model) is keras.Sequential else model) is Functional


def as_stock_graph(model: keras.Model) -> keras.Model:
    """Gives a plain model for a subclass that only wires layers in its constructor.

    Keras does not keep such a class's arguments, unless it has a `get_config` of its own.
    """
    kind = type(model)
    only_wires = kind.call is Functional.call and kind.get_config is Functional.get_config
    if kind is Functional or not only_wires:
        return model
    return keras.Model(model.input, model.output, name=model.name)


def operation_classes(*names: str) -> list[type]:
    """Gives the classes behind `keras.ops` functions, by module and name: `numpy.Add`."""
    return [operator.attrgetter(name)(ops) for name in names]


def module_of_operation(name: str) -> str | None:
    """Gives the module of the `keras.ops` class of this name, if there is one."""
    for module in (ops.numpy, ops.nn, ops.core, ops.math, ops.image, ops.linalg):
        kind = getattr(module, name, None)
        if inspect.isclass(kind) and issubclass(kind, keras.Operation):
            return kind.__module__
    return None


def replay(steps: Iterable[GraphStep], known: dict[int, Any], call: Call = _PLAIN) -> None:
    """Runs steps. `known` maps the id of each old tensor to its new value, and grows."""
    for step in steps:
        args, kwargs = step.arguments.fill_in(known)
        if "training" in kwargs:
            kwargs["training"] = False  # augmentation defaults to True; a caller's True still wins
        outputs = flatten(call(step.operation, *args, **kwargs))
        known.update(zip(map(id, step.outputs), outputs, strict=True))


def operations_behind(output: Any, start: Any = ()) -> list[Any]:
    """Lists what made symbolic tensors, from the last call back to the inputs or to `start`."""
    steps, pending, given = {}, flatten(output), set(map(origin_of, flatten(start)))
    while pending:
        if (step := origin_of(pending.pop())) not in steps and step not in given:
            steps[step] = step.operation
            pending.extend(step.input_tensors)
    return list(steps.values())


def assemble(inputs: Any, output: Any, name: str) -> keras.Model:
    """Makes a functional model, renaming layers whose names clash once nesting is gone."""
    owners = {step.operation.name: step.operation for step in map(origin_of, flatten(inputs))}
    operations = operations_behind(output)
    taken = {operation.name for operation in operations}
    for operation in reversed(operations):
        if owners.setdefault(operation.name, operation) is not operation:
            while operation.name in taken:
                operation.name += "_again"
            taken.add(operation.name)
    with quick_sorting():
        return keras.Model(inputs, output, name=name)


def quick_sorting() -> contextlib.AbstractContextManager[None]:
    """Inside, a model's steps are sorted in linear time. Keras flattens all inputs for each."""
    sort = function._build_map

    def from_inner_inputs(inputs: Any, outputs: Any) -> Any:
        return sort([x for x in flatten(inputs) if not origin_of(x).is_input], outputs)

    return replaced(function, _build_map=from_inner_inputs)


def inputs_like(inputs: Any) -> Any:
    """Gives inputs of the same structure for any number of rows. Those that are so stay."""

    def like(x: Any) -> Any:
        return x if x.shape[0] is None else keras.Input(x.shape[1:], dtype=x.dtype, name=x.name)

    return map_structure(like, inputs)


def inputs_of(model: keras.Model) -> Any:
    """Gives a model's symbolic inputs in the structure that it takes, or None if it has none."""
    model = functional_of(model)
    if not isinstance(model, Functional):
        return None
    return model.input if isinstance(model.input, dict) else _single(model.input)


def is_subclassed(layer: Any) -> bool:
    """Whether this is a model whose forward pass is Python code."""
    plain = (Functional.call, keras.Sequential.call)
    return isinstance(layer, keras.Model) and type(layer).call not in plain


def inline(model: Any, inputs: Any, call: Call = _PLAIN, *, open_frozen: bool = True) -> Any:
    """Applies a model layer by layer, opening every model inside it that can be opened.

    Args:
        model: A built model.
        inputs: Symbolic tensors.
        call: Makes each call that is left.
        open_frozen: Whether to open nested models that have weights and train none.
    """

    def expand(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(operation, keras.Model)
            and len(args) == 1
            and all(v is None for key, v in kwargs.items() if key != "training")
            and (open_frozen or operation.trainable_weights or not operation.weights)
        ):
            return inline(operation, args[0], call, open_frozen=open_frozen)
        return call(operation, *args, **kwargs)

    graph = _traced(model, inputs) if is_subclassed(model) else functional_of(model)
    ranks = [len(x.shape) for x in flatten(inputs)]
    if graph is None or ranks != [len(x.shape) for x in graph.inputs]:
        return _single(call(model, inputs))
    return _single(graph._run_through_graph(inputs, call_fn=expand))


def rebuilt(
    model: keras.Model, substitutes: Any = None, *, like: Any = None, open_frozen: bool = False
) -> keras.Model:
    """Makes a flat model of the same name and the same layers, on new inputs.

    Args:
        model: A built model.
        substitutes: As for `substituting`.
        like: Symbolic inputs, for a model that declares none.
        open_frozen: As for `inline`.
    """
    inputs = inputs_like(inputs_of(model) if like is None else like)
    output = inline(model, inputs, substituting(substitutes or {}), open_frozen=open_frozen)
    return assemble(inputs, output, model.name)


def _traced(model: keras.Model, like: Any) -> keras.Model | None:
    """Turns a subclassed model into a graph, if its `call` only joins layers and `keras.ops`."""
    takes_mode = "training" in inspect.signature(model.call).parameters
    with tolerating_errors():  # The user's code gets tensors that it was not written for.
        outlines = []
        for training in (True, False):
            inputs = map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), like)
            output = model.call(inputs, **({"training": training} if takes_mode else {}))
            graph = assemble(inputs, output, model.name)
            outlines.append(list(map(_outline, steps_of(graph))))
        same_weights = set(map(id, graph.weights)) == set(map(id, model.weights))
        # A graph would lose what `add_loss` adds.
        if outlines[0] == outlines[1] and same_weights and not model._losses:
            return graph
    return None


def _outline(step: GraphStep) -> Any:
    """Describes a step, so that two traces can be compared. One that holds a tensor equals none."""
    arguments = flatten([step.arguments.args, step.arguments.kwargs])
    if any(map(tf.is_tensor, arguments)):
        return object()
    kind = step.operation if isinstance(step.operation, keras.Layer) else type(step.operation)
    return kind, [x for x in arguments if type(x) in (int, float)]


def _single(structure: Any) -> Any:
    flat = flatten(structure)
    return flat[0] if len(flat) == 1 else structure

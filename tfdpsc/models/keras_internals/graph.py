"""Reads a Keras model as a flat list of steps, and replays steps on new symbolic tensors.

Replaying calls the same layer objects, so the result shares its variables with the original.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf
from keras.src.models.functional import Functional

# Stands in for `operation(*args, **kwargs)`, with the operation as its first argument.
Call = Callable[..., Any]


def plain_call(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Changes nothing."""
    return operation(*args, **kwargs)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One call of a layer or of a `keras.ops` operation, with its symbolic tensors."""

    operation: Any
    inputs: list[Any]
    outputs: list[Any]
    arguments: Any


def steps_of(model: keras.Model) -> list[Step]:
    """Lists a functional model's calls in an order in which they can run."""
    by_depth = model._nodes_by_depth
    return [
        Step(node.operation, node.input_tensors, node.outputs, node.arguments)
        for depth in sorted(by_depth, reverse=True)
        for node in by_depth[depth]
        if not node.is_input
    ]


def replay(steps: Iterable[Step], known: dict[int, Any], call: Call = plain_call) -> None:
    """Runs steps. `known` maps the id of each old tensor to its new value, and grows."""
    for step in steps:
        args, kwargs = step.arguments.fill_in(known)
        if "training" in kwargs:
            kwargs["training"] = False  # augmentation defaults to True; a caller's True still wins
        outputs = keras.tree.flatten(call(step.operation, *args, **kwargs))
        known.update(zip(map(id, step.outputs), outputs, strict=True))


def assemble(inputs: Any, output: Any, name: str) -> keras.Model:
    """Makes a functional model, renaming layers whose names clash once nesting is gone."""
    owners = {x._keras_history.operation.name: x._keras_history.operation for x in _flat(inputs)}
    operations, seen, pending = [], set(), _flat(output)
    while pending:
        operation, index, _ = pending.pop()._keras_history
        if (id(operation), index) not in seen:
            seen.add((id(operation), index))
            operations.append(operation)
            pending.extend(operation._inbound_nodes[index].input_tensors)
    taken = {operation.name for operation in operations}
    for operation in reversed(operations):
        if owners.setdefault(operation.name, operation) is not operation:
            while operation.name in taken:
                operation.name += "_again"
            taken.add(operation.name)
    return keras.Model(inputs, output, name=name)


def inputs_like(inputs: Any) -> Any:
    """Makes new inputs of the same structure, for any number of rows."""
    return keras.tree.map_structure(
        lambda x: keras.Input(x.shape[1:], dtype=x.dtype, name=x.name), inputs
    )


def inputs_of(model: keras.Model) -> Any:
    """Gives a model's symbolic inputs in the structure that it takes, or None if it has none."""
    if isinstance(model, keras.Sequential):
        model = model._functional
    if not isinstance(model, Functional):
        return None
    return model.input if isinstance(model.input, dict) else _single(model.input)


def is_subclassed(layer: Any) -> bool:
    """Whether this is a model whose forward pass is Python code."""
    plain = (Functional.call, keras.Sequential.call)
    return isinstance(layer, keras.Model) and type(layer).call not in plain


def inline(model: Any, inputs: Any, call: Call = plain_call, *, open_frozen: bool = True) -> Any:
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

    if is_subclassed(model):
        graph = _traced(model, inputs)
    else:
        graph = model._functional if isinstance(model, keras.Sequential) else model
    ranks = [len(x.shape) for x in _flat(inputs)]
    if graph is None or ranks != [len(x.shape) for x in graph.inputs]:
        return _single(call(model, inputs))
    return _single(graph._run_through_graph(inputs, call_fn=expand))


def _traced(model: keras.Model, like: Any) -> keras.Model | None:
    """Turns a subclassed model into a graph, if its `call` only joins layers and `keras.ops`."""
    takes_mode = "training" in inspect.signature(model.call).parameters
    graphs = []
    for training in (True, False):
        inputs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), like)
        try:
            output = model.call(inputs, **({"training": training} if takes_mode else {}))
            graphs.append(assemble(inputs, output, model.name))
        except Exception:  # the user's code, on tensors that it was not written for
            return None
    in_training, in_inference = map(_outline, graphs)
    constants = [x for s in steps_of(graphs[1]) for x in _arguments(s) if tf.is_tensor(x)]
    same_weights = set(map(id, graphs[1].weights)) == set(map(id, model.weights))
    faithful = in_training == in_inference and same_weights and not constants
    return graphs[1] if faithful and not model._losses else None


def _outline(graph: keras.Model) -> list[Any]:
    return [
        (
            id(step.operation) if isinstance(step.operation, keras.Layer) else type(step.operation),
            [x for x in _arguments(step) if type(x) in (int, float)],
        )
        for step in steps_of(graph)
    ]


def _arguments(step: Step) -> list[Any]:
    return _flat([step.arguments.args, step.arguments.kwargs])


def _flat(structure: Any) -> list[Any]:
    return list(keras.tree.flatten(structure))


def _single(structure: Any) -> Any:
    flat = _flat(structure)
    return flat[0] if len(flat) == 1 else structure

"""The choice of a clipping engine and of its chunk sizes, and its test on the device at hand.

Every engine runs the model on one unit at a time, as far as the model can tell, so no layer can
carry one unit's data into another's gradient. They differ in how they hold those gradients:

    layerwise   ghost clipping for kernels, which are rarely multiplied out; the rest in full
    vectorized  everything in full
    loop        the same, but unit by unit and with no compiler, as a last resort
    tfp         as `loop`, but clipped by tensorflow-privacy
"""

import contextlib
import copy
import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import InputError, cause_of
from tfdpsc.models import tf_internals
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.privacy import tf_privacy
from tfdpsc.training.clipping import chunks, layer_rules
from tfdpsc.training.clipping.chunks import Batch, Chunking, Engine
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss, unit_seeds

_LOG = logging.getLogger(__name__)
_ORDER = ("tfp", "layerwise", "vectorized", "loop")  # Each gives way to the next.
_CACHE_NUMBERS = 1 << 18  # float32 values that one core keeps close at hand
_CALL_NUMBERS = 1 << 22  # features that are gathered for one call
_LARGEST_CPU_NUMBERS = 1 << 25
# A number is 4 bytes. The rest is for what the estimate misses, the weights and the next chunk.
_GPU_BYTES_A_NUMBER = 64
_LARGEST_GPU_NUMBERS = 1 << 30  # Some kernels index with 32 bits.
_MOST_UNITS = 2048
_MOST_LANES = 8  # Past this the lanes wait on Python's global lock.
_LEAST_LANE_NUMBERS = 1 << 17  # Less work is done before another thread wakes.
# All that a linear model runs. On floats, none can fail on a record's values, with XLA or without.
_LINEAR_OPS = """AddV2 Cast Const EnsureShape Exp FloorDiv Identity LogSoftmax MatMul Maximum Mul
    Neg NoOp OneHot Placeholder ReadVariableOp Reshape StopGradient StridedSlice Sub Sum Tile"""
_LEAST_XLA_NUMBERS = 1 << 20  # In a smaller linear step, compiling takes longer than it saves.
# The units' gradient norms, in clip norms: one is left whole, and the others are clipped.
_NORMS = np.array([8.0, 0.5, 2.0])
_SEED = 1
_CONTROL_FLOW = ("StatelessIf", "StatelessCase", "StatelessWhile")  # All else so named is random.
# The last engine that passed its test, and the tensors that its model held, by all that shaped it.
_recent: dict[str, tuple[Engine, list[tf.Tensor]]] = {}


def make_engine(
    name: str, unit: UnitLoss, clip_norm: float | None, expected: float, size: int | None = None
) -> Engine:
    """Builds an engine and tests it on made-up units, so that it fails now or not at all.

    An engine that runs but fails `fault_of` gives way to the next, with a warning, even if it was
    asked for by name.

    Args:
        name: `auto`, or one of those above.
        unit: The model and its loss. Its variables are read at every call and never written.
        clip_norm: The bound on each unit's gradient, or None for no clipping.
        expected: The public mean number of units. It only tunes the chunks.
        size: Units in one chunk. By default it follows the model and the device.
    """
    if name == "tfp" and not tf_privacy.is_installed():
        raise InputError(
            "--engine=tfp needs tensorflow-privacy, which installs only on Python 3.11 or older, "
            "so use --engine=auto, which gives the same update."
        )
    for candidate in _ORDER[_ORDER.index("layerwise" if name == "auto" else name) :]:
        try:
            with runtime.logger_silenced("tensorflow"):  # A next attempt makes a failure good.
                engine = _tested(candidate, unit, clip_norm, expected, size)
        except InputError:
            raise
        except Exception as error:  # A user's layer may raise anything.
            if (name, candidate) == ("auto", "layerwise"):
                continue
            raise InputError(
                f"The {candidate} engine cannot train {unit.model.name!r}: {cause_of(error)} "
                "Use --engine=auto, with a model that runs with training=True inside a tf.function."
            ) from error
        if isinstance(engine, Engine):
            return engine
        _LOG.warning("The %s engine failed its test here, and is not used: %s.", candidate, engine)
    raise InputError(
        f"No engine passes its test on {unit.model.name!r}: {engine}. Train on the CPU with "
        "--precision=float32, and report this bug."
    )


def _tested(
    name: str, unit: UnitLoss, clip_norm: float | None, expected: float, size: int | None
) -> Engine | str:
    """Returns an engine, or else its fault.

    A rehearsal, its training and further members have one graph on different weights. That graph
    is compiled and tested once, which is most of the wait for a first step.
    """
    backward = chunks.backward_pass(unit, layer_rules.recording if name == "layerwise" else None)
    chunking = chunking_for(numbers := _numbers_per_unit(unit, backward), unit, expected, size)
    is_linear = {op.type for op in backward.graph.get_operations()} <= {*_LINEAR_OPS.split()}
    is_linear &= all(tensor.dtype.is_floating for tensor in _made_from_features(backward))
    if is_linear and numbers * expected < _LEAST_XLA_NUMBERS and not size:
        chunking = chunking._replace(tries_xla=False)
    variables = [(variable.shape, variable.device) for variable in unit.variables]
    key = repr((name, clip_norm, chunking, variables, _structure_of(backward)))
    if key in _recent:
        engine, held = _recent[key]
        own = dict(zip(map(id, held), backward.captured_inputs, strict=True))
        step = copy.copy(engine.step)
        step.set_external_captures([own[id(tensor)] for tensor in step.captured_inputs])
        return dataclasses.replace(engine, step=step)
    _recent.clear()
    engine = chunks.build(name, unit, backward, clip_norm, chunking)
    if fault := fault_of(engine, unit, clip_norm):
        return fault
    _recent[key] = copy.copy(engine), backward.captured_inputs
    return engine


def _structure_of(traced: Any) -> list[Any]:
    """Describes all that a concrete function computes, without the names that tracing makes up."""
    # Only the shapes of its results tell how large a frozen variable is.
    definition = traced.graph.as_graph_def(add_shapes=True)
    functions = {function.signature.name: function for function in definition.library.function}

    def described(inputs: Sequence[Any], nodes: Sequence[Any], outputs: Sequence[str]) -> list[Any]:
        places = {each.name: place for place, each in enumerate([*inputs, *nodes])}

        def wires(names: Sequence[str]) -> list[Any]:
            parts = (name.split(":") for name in names if name[0] != "^")
            controls = sorted(places[name[1:]] for name in names if name[0] == "^")  # Not by name.
            return [controls, *((places[node], port) for node, *port in parts)]

        return [wires(outputs), *((node.op, wires(node.input), settings(node)) for node in nodes)]

    def settings(node: Any) -> list[Any]:
        keys = (key for key in sorted(node.attr) if key[0] != "_" or key == "_output_shapes")
        return [(key, setting(node.attr[key])) for key in keys]

    def setting(value: Any) -> Any:
        if (called := functions.get(value.func.name)) is None:
            return value.SerializeToString()
        results = [called.ret[output.name] for output in called.signature.output_arg]
        return described(called.signature.input_arg, called.node_def, results)

    nesting = tf.nest.map_structure(lambda _: None, traced.structured_outputs)
    return [nesting, described([], definition.node, [output.name for output in traced.outputs])]


@contextlib.contextmanager
def computing_in(model: keras.Model, precision: str) -> Iterator[None]:
    """What is traced inside computes hidden layers in this precision, but not the logits."""
    layers = [layer for layer in layers_in(model) if not isinstance(layer, keras.Model)]
    last = max(index for index, layer in enumerate(model.layers) if layer.trainable_weights)
    in_full = {inner for layer in model.layers[last:] for inner in layers_in(layer)}
    # Token ids arrive as floats, and 16 bits would round them.
    takes_ids = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    hidden = [x for x in layers if x not in in_full and (x.weights or not takes_ids)]
    policies = {} if precision == "float32" else {layer: layer.dtype_policy for layer in hidden}
    for layer in policies:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in policies.items():
            layer.dtype_policy = policy


def chunking_for(numbers: int, unit: UnitLoss, expected: float, size: int | None) -> Chunking:
    """Divides a batch of about `expected` units, each of whose passes holds so many `numbers`.

    Unless their `size` is given, chunks are evened out, so that most batches fill whole rounds of
    all the lanes with little padding. One call takes a lane's share, if its features are small.
    """
    if memory := tf_internals.gpu_memory():
        lanes, budget = 1, min(memory // _GPU_BYTES_A_NUMBER, _LARGEST_GPU_NUMBERS)
    else:  # One chunk is too small to keep several cores busy.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        allowed = tf.config.threading.get_intra_op_parallelism_threads() or _MOST_LANES
        lanes = min(cores or 1, allowed, _MOST_LANES)
        # Every chunk reads and writes the weights several times, so it should be far larger.
        weights = sum(map(_size, unit.variables))
        budget = min(max(_CACHE_NUMBERS, 4 * weights), _LARGEST_CPU_NUMBERS)
    units = expected + 2 * math.sqrt(expected)  # Few Poisson draws are larger.
    largest = min(max(budget // numbers, 1), _MOST_UNITS)
    busy = min(lanes, math.ceil(units * numbers / _LEAST_LANE_NUMBERS))
    size = size or math.ceil(units / (busy * math.ceil(units / (largest * busy))))
    fitting = _CALL_NUMBERS // (size * _size(unit.spec.features))
    per_call = 1 if memory else max(min(math.ceil(units / (size * lanes)), fitting), 1)
    return Chunking(size, per_call, lanes)


def _numbers_per_unit(unit: UnitLoss, backward: Any) -> int:
    """Roughly how many numbers one unit's pass holds."""
    kept = sum(map(_size, [*backward.outputs, unit.spec.features]))
    for variable, uses in zip(unit.variables, backward.structured_outputs[1], strict=True):
        lookups = (use[0] for use in uses if use[0].dtype.is_integer)  # Searched for repeats.
        kept += sum(min(_size(indices) ** 2, variable.shape[0]) // 4 for indices in lookups)
    # The activations of a layer without a rule are not among the results, and may be far larger.
    return max(kept, *map(_size, _made_from_features(backward)))


def _made_from_features(backward: Any) -> list[tf.Tensor]:
    made = {backward.inputs[0].ref()}
    for op in backward.graph.get_operations():
        if any(tensor.ref() in made for tensor in op.inputs):
            made.update(tensor.ref() for tensor in op.outputs)
    return [reference.deref() for reference in made]


def _size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() or 0


def fault_of(engine: Engine, unit: UnitLoss, clip_norm: float | None) -> str | None:
    """Says which of its promises an engine breaks, or returns None.

    One unit moves the sum by at most the clip norm, a unit with NaN adds zero, and the sum is that
    of a plain loop over the units on the CPU.

    The tests of the source cannot cover every model, compiler and driver. This one reads no record,
    so the choice of an engine says nothing about the data.
    """
    count, rows = len(_NORMS), unit.spec.row_weights.shape[0]
    shape = ((count + 1) * rows, *unit.spec.features.shape[1:])
    features = np.random.default_rng(0).uniform(0, 1.99, shape).astype(np.float32)  # Valid as ids.
    features[count * rows :] = np.nan
    places = np.arange(len(features)).reshape(-1, rows)
    targets = np.ones((count + 1, *unit.spec.targets.shape), np.float32)
    even, plain = np.full(rows, 1 / rows, np.float32), []
    for own, seed in zip(places[:count], unit_seeds(_SEED, places[:count, 0]), strict=True):
        with tf.device("CPU"):
            with tf.GradientTape() as tape:
                value, _ = unit(Unit(*map(tf.constant, (features[own], targets[0], even, seed))))
            plain.append(_flat(tape.gradient(value, unit.variables, unconnected_gradients="zero")))

    norms, scales = np.array([_norm(gradient) for gradient in plain]), np.ones(count + 1)
    if clip_norm is not None:  # Within what 16 bits can hold.
        scales[:count] = np.clip(_NORMS * clip_norm / np.maximum(norms, 1e-9), 1 / 16, 64)
    batch = Batch(places, targets, np.outer(scales, even), np.ones(count + 1), _SEED)

    def sum_of(*chosen: int) -> np.ndarray:
        return _flat(engine.clipped_sum(features, batch.take(list(chosen))).gradients)

    together = sum_of(*range(count))
    if clip_norm is not None and not _norm(sum_of(0)) <= 1.001 * clip_norm:
        return "one unit's gradient is longer than the clip norm"
    if not _norm(sum_of(*range(count + 1)) - together) <= 1e-3 * _norm(together):
        return "a unit with NaN changes the sum"

    in_full = all(layer.compute_dtype == "float32" for layer in layers_in(unit.model))
    lengths = np.minimum(np.nan_to_num(norms, posinf=0) * scales[:count], clip_norm or np.inf)
    tolerance = (0.01 if in_full else 0.1) * lengths.sum() + 1e-4
    terms = [g * (to / size) for g, to, size in zip(plain, lengths, norms, strict=True) if to > 0]
    if _norm(together - sum(terms)) <= tolerance:
        return None
    # XLA draws other numbers from a seed than the loop does. The units must still add up.
    names = {node.op for node in tf_internals.nodes_of(engine.step.graph.as_graph_def())}
    draws = any(name.startswith("Stateless") for name in names.difference(_CONTROL_FLOW))
    if draws and _norm(together - sum(map(sum_of, range(count)))) <= tolerance:
        return None
    return "its sum differs from that of a plain loop"


def _flat(gradients: list[tf.Tensor]) -> np.ndarray:
    return np.concatenate([np.ravel(tf.convert_to_tensor(part)) for part in gradients], dtype="f4")


def _norm(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum()))

"""Tests an engine on made-up units, with the model, the loss and the device that it will train on.

The tests of the source cannot cover every model, compiler and driver. This one reads no record, so
the choice of an engine says nothing about the data.
"""

import dataclasses

import numpy as np
import tensorflow as tf

from tfdpsc.models import tf_internals
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.training.clipping import dropout_seeds
from tfdpsc.training.clipping.types import Batch, Engine
from tfdpsc.training.clipping.unit_loss import Unit, UnitLoss

# The units' gradient norms, in clip norms: one is left whole, and the others are clipped.
_NORMS = np.array([8.0, 0.5, 2.0])
_SEED = 1
_CONTROL_FLOW = ("StatelessIf", "StatelessCase", "StatelessWhile")  # All else so named is random.


def fault_of(engine: Engine, unit: UnitLoss, clip_norm: float | None) -> str | None:
    """Says which of its promises an engine breaks, or returns None.

    One unit moves the sum by at most the clip norm, a unit with NaN adds zero, and the sum is that
    of a plain loop over the units on the CPU.
    """
    count, rows = len(_NORMS), unit.spec.row_weights.shape[0]
    shape = ((count + 1) * rows, *unit.spec.features.shape[1:])
    features = np.random.default_rng(0).uniform(0, 1.99, shape).astype(np.float32)  # Valid as ids.
    features[count * rows :] = np.nan
    batch = Batch(
        np.arange(len(features)).reshape(-1, rows),
        np.ones((count + 1, *unit.spec.targets.shape), np.float32),
        np.full((count + 1, rows), 1 / rows, np.float32),
        np.ones(count + 1, np.float32),
        _SEED,
    )
    seeds = dropout_seeds.unit_seeds(_SEED, batch.rows[:, 0])
    parts = (features[batch.rows], batch.targets, batch.row_weights, seeds)
    units = [Unit(*(tf.constant(part[index]) for part in parts)) for index in range(count)]
    with tf.device("CPU"):
        plain = [_flat(_gradient(unit, one)) for one in units]

    norms, scales = np.array([_norm(gradient) for gradient in plain]), np.ones(count + 1)
    if clip_norm is not None:  # Within what 16 bits can hold.
        scales[:count] = np.clip(_NORMS * clip_norm / np.maximum(norms, 1e-9), 1 / 16, 64)
    weights = (batch.row_weights * scales[:, None]).astype(np.float32)
    batch = dataclasses.replace(batch, row_weights=weights)

    def sum_of(*chosen: int) -> np.ndarray:
        fields = (batch.rows, batch.targets, batch.row_weights, batch.unit_weights)
        rows, targets, row_weights, unit_weights = (field[list(chosen)] for field in fields)
        some = Batch(rows, targets, row_weights, unit_weights, _SEED)
        return _flat(engine.clipped_sum(features, some).gradients)

    first, together = sum_of(0), sum_of(*range(count))
    if clip_norm is not None and not _norm(first) <= 1.001 * clip_norm:
        return "one unit's gradient is longer than the clip norm"
    if not _norm(sum_of(*range(count + 1)) - together) <= 1e-3 * _norm(together):
        return "a unit with NaN changes the sum"

    in_full = all(layer.compute_dtype == "float32" for layer in layers_in(unit.model))
    lengths = np.minimum(np.nan_to_num(norms, posinf=0) * scales[:count], clip_norm or np.inf)
    tolerance = (0.01 if in_full else 0.1) * lengths.sum() + 1e-4
    terms = [g * (to / norm) for g, to, norm in zip(plain, lengths, norms, strict=True) if to > 0]
    if _norm(together - sum(terms)) <= tolerance:
        return None
    # XLA draws other numbers from a seed than the loop does. The units must still add up.
    if _has_random_operations(unit):
        alone = first + sum(sum_of(index) for index in range(1, count))
        if _norm(together - alone) <= tolerance:
            return None
    return "its sum differs from that of a plain loop"


def _gradient(loss: UnitLoss, unit: Unit) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        value, _ = loss(unit)
    return tape.gradient(value, loss.variables, unconnected_gradients="zero")


def _has_random_operations(unit: UnitLoss) -> bool:
    graph = tf.function(unit, autograph=False).get_concrete_function(unit.spec).graph
    names = (node.op for node in tf_internals.nodes_of(graph.as_graph_def()))
    return any(name.startswith("Stateless") and name not in _CONTROL_FLOW for name in names)


def _flat(gradients: list[tf.Tensor]) -> np.ndarray:
    parts = (tf.cast(tf.convert_to_tensor(part), tf.float32) for part in gradients)
    return np.concatenate([part.numpy().ravel() for part in parts])


def _norm(values: np.ndarray) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).sum()))

"""Trains a linear head on centred features, and stores it for the features as they are.

Frozen features share a large common part. Left in, it takes up most of each clipped gradient. As
W·(x − mean) + b = W·x + (b − W·mean), the mean goes into the bias, and needs no layer.
"""

import dataclasses
from collections.abc import Mapping

import keras
import numpy as np

from tfdpsc.training.checkpoints import FEATURE_MEAN, Checkpoint, CheckpointManager

_LINEAR = (keras.layers.InputLayer, keras.layers.Dense, keras.layers.Concatenate)


def is_linear(head: keras.Model) -> bool:
    """Whether the head is nothing but Dense layers, side by side, that have a bias."""
    dense = [layer for layer in head.layers if type(layer) is keras.layers.Dense]
    return (
        all(type(layer) in _LINEAR for layer in head.layers)
        and all((None, layer.kernel.shape[0]) == head.input_shape for layer in dense)
        and len(head.trainable_variables) == len(head.weights) == 2 * len(dense)
        and len(dense) == 1 + any(type(x) is keras.layers.Concatenate for x in head.layers)
    )


def shrunk(mean: np.ndarray, stddev: float) -> np.ndarray:
    """James and Stein's estimate: a mean that is mostly noise is mostly left out."""
    return mean * max(0.0, 1 - len(mean) * stddev**2 / (mean @ mean))


def centred(head: keras.Model, mean: np.ndarray | None) -> keras.Model:
    """Returns a model with the same variables, which takes the mean off its inputs first."""
    if mean is None:
        return head
    inputs = keras.Input(head.input_shape[1:])
    return keras.Model(inputs, head(keras.layers.Rescaling(1.0, (-mean).tolist())(inputs)))


def uncentred(checkpoint: Checkpoint, mean: np.ndarray | None) -> Checkpoint:
    """Turns the weights for centred features into those for the features themselves."""
    if mean is None:
        return checkpoint
    return dataclasses.replace(checkpoint, weights=shifted(checkpoint.weights, mean))


def shifted(weights: list[np.ndarray], mean: np.ndarray) -> list[np.ndarray]:
    """Moves the mean into the bias of each kernel and bias."""
    pairs = zip(weights[::2], weights[1::2], strict=True)
    return [weight for kernel, bias in pairs for weight in (kernel, bias - mean @ kernel)]


class CheckpointsWithMeans(CheckpointManager):
    """Stores a run's released means with each checkpoint, and weights that need no centring."""

    def __init__(self, inner: CheckpointManager, means: Mapping[str, np.ndarray]) -> None:
        super().__init__(inner.folder)
        self._inner, self._means = inner, means

    def save(self, checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
        stored = uncentred(checkpoint, self._means.get(FEATURE_MEAN))
        self._inner.save(dataclasses.replace(stored, means=self._means), state)

    def latest(self) -> tuple[Checkpoint, dict[str, np.ndarray] | None] | None:
        found, mean = self._inner.latest(), self._means.get(FEATURE_MEAN)
        return found if found is None or mean is None else (uncentred(found[0], -mean), found[1])

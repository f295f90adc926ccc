"""What a training makes of its noisy means: class weights, centred features and first weights.

Frozen features share a large common part. Left in, it takes up most of each clipped gradient. So a
linear head is trained on centred features, and stored for the features as they are. As
W·(x − mean) + b = W·x + (b − W·mean), the mean goes into the bias, and needs no layer.
"""

import logging
import re

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.schema import Schema
from tfdpsc.models.network import Network

_LOG = logging.getLogger(__name__)
_LINEAR = (keras.layers.InputLayer, keras.layers.Dense, keras.layers.Concatenate)
_WORD_BREAKS = r"[_./-]+|(?<=[a-z])(?=[A-Z])"  # As in lost_card, lost-card and LostCard.
_LOGIT_AT_FULL_TRUST = 10.0  # That of a row which points exactly along a name.
_TRUSTED_FROM = 0.5  # Of the way from the accuracy of chance to 1.


def class_weights(shares: np.ndarray) -> np.ndarray:
    """Evens out shares. A class of share zero weighs as much as the rarest of the others.

    Weights are scaled so that the largest is 1. An empty class would take that, and so shrink every
    real gradient under an unchanged noise.
    """
    return 1 / np.where(shares > 0, shares, shares[shares > 0].min(initial=1.0))


def warn_of_hidden(shares: np.ndarray | None) -> None:
    """Takes a finished model's shares. Any others are not paid for, or lost a search."""
    if shares is not None and not shares.all():
        _LOG.warning(
            "class_weights=balanced: %d of the classes are too rare to count at this ε. They weigh "
            "as much as the rarest of the others. To weigh them more, give weights by name.",
            np.count_nonzero(shares == 0),
        )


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
    """Returns a model with the same variables, which takes any mean off its inputs first."""
    if not is_linear(head):
        return head
    # A variable, and zeros for none, so that one compiled graph serves whatever the mean is.
    inputs = keras.Input(shape := head.input_shape[1:])
    offset = tf.Variable(np.zeros(shape) if mean is None else mean, False, dtype="float32")
    subtract = keras.layers.Lambda(lambda x: x - offset, shape, autocast=False)
    return keras.Model(inputs, head(subtract(inputs)))


def into_bias(values: list[np.ndarray], mean: np.ndarray | None, sign: int = 1) -> list[np.ndarray]:
    """Turns weights for centred features into those for the features themselves. −1 undoes it."""
    if mean is None:
        return values
    pairs = zip(values[::2], values[1::2], strict=True)
    return [weight for kernel, bias in pairs for weight in (kernel, bias - sign * mean @ kernel)]


class NameWeights:
    """The first weights of a linear head on text, made from the names of the classes.

    A text often lies nearest to its own class's name, as in CLIP's zero-shot head (Radford et al.,
    2021). The names are public or were paid for by discovery, so these weights read no record. Only
    the records can tell whether the names mean anything, so that check is a step of the plan.

    Attributes:
        weights: [features, classes], at full trust.
        kernel: The variable of the head that they are for.
    """

    def __init__(self, network: Network, schema: Schema, feature_norm: float) -> None:
        """Reads each name as a text. `feature_norm` is about that of a row's features."""
        names = [re.sub(_WORD_BREAKS, " ", name) for name in schema.classes]
        # The other columns hold the same made-up value beside every name, and so cancel.
        generator, columns = np.random.default_rng(0), schema.columns
        inputs = {c.tensor_name: c.synthetic(1, generator).repeat(len(names)) for c in columns}
        inputs |= {c.tensor_name: np.array(names, object) for c in columns if c.type == "text"}
        tensors = {name: tf.constant(values) for name, values in inputs.items()}
        features = np.asarray(network.frozen_features(tensors))
        directions = tf.math.l2_normalize(features - features.mean(axis=0), axis=1, epsilon=1e-6)
        self.weights = _LOGIT_AT_FULL_TRUST / feature_norm * directions.numpy().T
        self.kernel = network.model.trainable_variables[0]

    def are_right(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Returns [*labels.shape, 1]: whether a row's own class's name is the nearest, alone."""
        logits = features @ self.weights
        of_label = np.take_along_axis(logits, labels[..., None], axis=-1)
        return (logits >= of_label).sum(axis=-1, keepdims=True) == 1

    def start_head(self, accuracy: float, stddev: float) -> None:
        """Adds the weights to the head's, as far as the names' noisy accuracy is above chance."""
        chance = 1 / self.weights.shape[1]
        lead = (accuracy - stddev - chance) / (1 - chance)
        self.kernel.assign_add(float(np.clip(lead / _TRUSTED_FROM, 0, 1)) * self.weights)

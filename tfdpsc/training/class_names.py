"""The first weights of a linear head on text, made from the names of the classes.

A text often lies nearest to its own class's name, as in CLIP's zero-shot head (Radford et al.,
2021). The names are declared public or were paid for by discovery, so these weights read no record.
Only the records can tell whether the names mean anything, so that check is a step of the plan.
"""

import dataclasses
import re

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.schema import Schema
from tfdpsc.models.network import Network

_WORD_BREAKS = r"[_./-]+|(?<=[a-z])(?=[A-Z])"  # As in lost_card, lost-card and LostCard.
_LOGIT_AT_FULL_TRUST = 10.0  # That of a row which points exactly along a name.
_TRUSTED_FROM = 0.5  # Of the way from the accuracy of chance to 1.


@dataclasses.dataclass(frozen=True)
class NameWeights:
    """The weights that the class names suggest for a head.

    Attributes:
        weights: [features, classes], at full trust.
        kernel: The variable of the head that they are for.
    """

    weights: np.ndarray
    kernel: keras.Variable

    @classmethod
    def of(cls, network: Network, schema: Schema, feature_norm: float) -> "NameWeights":
        """Reads each name as a text. `feature_norm` is about that of a row's features."""
        names = [re.sub(_WORD_BREAKS, " ", name) for name in schema.classes]
        # The other columns hold the same made-up value beside every name, and so cancel.
        inputs = {
            column.tensor_name: tf.constant(
                names
                if column.type == "text"
                else column.synthetic(1, np.random.default_rng(0)).repeat(len(names))
            )
            for column in schema.columns
        }
        features = np.asarray(network.frozen_features(inputs))
        directions = tf.math.l2_normalize(features - features.mean(axis=0), axis=1, epsilon=1e-6)
        weights = _LOGIT_AT_FULL_TRUST / feature_norm * directions.numpy().T
        return cls(weights, network.model.trainable_variables[0])

    def are_right(
        self, features: np.ndarray, labels: np.ndarray, mean: np.ndarray | None
    ) -> np.ndarray:
        """Returns [*labels.shape, 1]: whether a row's own class's name is the nearest, alone."""
        logits = (features if mean is None else features - mean) @ self.weights
        of_label = np.take_along_axis(logits, labels[..., None], axis=-1)
        return (logits >= of_label).sum(axis=-1, keepdims=True) == 1

    def start_head(self, accuracy: float, stddev: float) -> None:
        """Adds the weights to the head's, as far as the names' noisy accuracy is above chance."""
        chance = 1 / self.weights.shape[1]
        lead = (accuracy - stddev - chance) / (1 - chance)
        self.kernel.assign_add(float(np.clip(lead / _TRUSTED_FROM, 0, 1)) * self.weights)

"""What a training makes of its noisy means: class weights, and centred features.

Frozen features share a large common part. Left in, it takes up most of each clipped gradient. So a
linear head is trained on centred features, and stored for the features as they are. As
W·(x − mean) + b = W·x + (b − W·mean), the mean goes into the bias, and needs no layer.
"""

import dataclasses
import logging

import keras
import numpy as np

_LOG = logging.getLogger(__name__)
_CLEAR_OF_NOISE = 5.0  # Standard deviations.
_LINEAR = (keras.layers.InputLayer, keras.layers.Dense, keras.layers.Concatenate)


def credible(shares: np.ndarray, stddev: float) -> np.ndarray:
    """Returns the noisy shares, with zero for each class that the noise hides."""
    return np.where(shares > _CLEAR_OF_NOISE * stddev, shares, 0.0)


def class_weights(shares: np.ndarray) -> np.ndarray:
    """Evens out credible shares. A hidden class weighs as much as the rarest of the others.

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


@dataclasses.dataclass(frozen=True)
class Centre:
    """The released mean of a linear head's features. Without one, nothing is changed."""

    mean: np.ndarray | None

    def before(self, head: keras.Model) -> keras.Model:
        """Returns a model with the same variables, which takes the mean off its inputs first."""
        if self.mean is None:
            return head
        inputs = keras.Input(head.input_shape[1:])
        return keras.Model(inputs, head(keras.layers.Rescaling(1.0, (-self.mean).tolist())(inputs)))

    def into_bias(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        """Turns the weights for centred features into those for the features themselves."""
        if self.mean is None:
            return weights
        pairs = zip(weights[::2], weights[1::2], strict=True)
        return [weight for kernel, bias in pairs for weight in (kernel, bias - self.mean @ kernel)]

    def out_of_bias(self, weights: list[np.ndarray]) -> list[np.ndarray]:
        """Undoes `into_bias`."""
        return weights if self.mean is None else Centre(-self.mean).into_bias(weights)

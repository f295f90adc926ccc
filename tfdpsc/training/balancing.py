"""Turns released class shares into class weights."""

import logging

import numpy as np

_LOG = logging.getLogger(__name__)
_CLEAR_OF_NOISE = 5.0  # Standard deviations.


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

"""What the noisy releases say of a column's values, and the ramps that follow from it."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Sketch:
    """A distribution, as weighted points. It is made from noisy releases alone.

    Attributes:
        points: Rising values.
        weights: Their shares, which add up to 1.
    """

    points: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, weights: np.ndarray) -> "Sketch":
        """Takes points of shape [groups, size], and the weight of each group."""
        order = np.argsort(points, axis=None)
        shares = np.repeat(weights / weights.sum() / points.shape[1], points.shape[1])
        return cls(points.ravel()[order], shares[order])

    def quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Returns the point at each level, from 0 to 1."""
        return self.points[np.searchsorted(np.cumsum(self.weights)[:-1], levels)]

    def ramp_means(self, knots: tuple[float, ...]) -> np.ndarray:
        """Returns the mean of each ramp, which rises from 0 at one knot to 1 at the next."""
        return self.weights @ np.clip((self.points[:, None] - knots[:-1]) / np.diff(knots), 0, 1)


def rounded(knots: np.ndarray) -> tuple[float, ...]:
    """Writes rising knots with as few digits as their distances allow."""
    room = np.minimum(np.diff(knots, prepend=-np.inf), np.diff(knots, append=np.inf))
    return tuple(map(_shortest, knots.tolist(), (room / 10).tolist()))


def _shortest(value: float, tolerance: float) -> float:
    candidates = (0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 18)))
    return next(candidate for candidate in candidates if abs(candidate - value) <= tolerance)

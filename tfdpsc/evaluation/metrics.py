"""The accuracy–coverage curve, and the numbers that sum it up."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Selective accuracy after accepting the 1, 2, … n most confident rows."""

    coverage: np.ndarray
    accuracy: np.ndarray

    @classmethod
    def of(cls, score: np.ndarray, is_right: np.ndarray) -> "Curve":
        """Gives tied rows their group's mean accuracy, so that row order changes nothing."""
        _, group, sizes = np.unique(score, return_inverse=True, return_counts=True)
        expected_right = np.repeat(np.bincount(group, is_right) / sizes, sizes)
        accepted = np.arange(1, len(score) + 1)
        return cls(accepted / len(score), np.cumsum(expected_right) / accepted)

    @property
    def bound(self) -> np.ndarray:
        """The best accuracy that any ranking of these answers has at each coverage."""
        return np.minimum(1, self.accuracy[-1] / self.coverage)

    def metrics(self) -> dict[str, float]:
        auc = float(self.accuracy.mean())
        return {
            "accuracy": float(self.accuracy[-1]),
            "normalized_score": max(0.0, float(self.bound.mean()) - auc),
            "auc": auc,
            "aurc": 1 - auc,
            "augrc": float(np.mean((1 - self.accuracy) * self.coverage)),
        }

    def coverage_at(self, accuracy: float) -> float:
        """Returns the largest coverage whose accuracy reaches this one, or 0."""
        return float(self.coverage[self.accuracy >= accuracy - 1e-12].max(initial=0.0))

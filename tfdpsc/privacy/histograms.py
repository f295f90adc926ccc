"""Noisy counts, drawn against one Gaussian event that is already in the ledger."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.randomness import Randomness


class GaussianBudget:
    """Hands out shares of one Gaussian mechanism, and refuses to hand out more than all of it.

    Gaussian releases compose exactly: with shares s₁ + … + sₖ ≤ 1 and noise σ·Δᵢ/√sᵢ they are
    together one Gaussian mechanism with multiplier σ. A release and its share may depend on the
    releases before it.

    Args:
        noise_multiplier: σ of the event. Zero adds no noise, for data that needs no protection.
        delta: The event's own δ, which `frequent` uses up in proportion to its shares.
    """

    def __init__(self, noise_multiplier: float, delta: float, randomness: Randomness) -> None:
        self._noise_multiplier = noise_multiplier
        self._delta = delta
        self._randomness = randomness
        self.share_left = 1.0

    @classmethod
    def of(cls, event: Gaussian | None, randomness: Randomness) -> "GaussianBudget":
        """Returns the budget of an event. Without an event there is nothing to hand out."""
        if event is not None:
            # Replacing a unit can bring one rare key in and take another out.
            delta = event.delta / (2 if event.replace_one else 1)
            return cls(event.noise_multiplier, delta, randomness)
        empty = cls(0.0, 0.0, randomness)
        empty.share_left = 0.0
        return empty

    def stddev(self, share: float, sensitivity: float = 1.0) -> float:
        """Returns the noise that a release with this share gets."""
        return self._noise_multiplier * sensitivity / math.sqrt(share)

    def noisy(self, values: np.ndarray, share: float, sensitivity: float = 1.0) -> np.ndarray:
        """Releases `values`, which one record moves by at most `sensitivity` in L2 norm."""
        self._take(share)
        return values + self.stddev(share, sensitivity) * self._randomness.normal(values.shape)

    def part(self, share: float) -> "GaussianBudget":
        """Takes a share out, as a whole budget of its own."""
        self._take(share)
        return GaussianBudget(self.stddev(share), self._delta * share, self._randomness)

    def _take(self, share: float) -> None:
        if not 0 < share <= self.share_left + 1e-12:
            raise ValueError(f"A share of {share} was asked for, and {self.share_left} is left.")
        self.share_left -= share

    def frequent_threshold(self, share: float) -> float:
        """Returns the noisy count that a key needs to pass `frequent`."""
        if self._noise_multiplier == 0:
            return 0.0
        return 1 - self.stddev(share) * float(special.ndtri(self._delta * share))

    def frequent(self, counts: Mapping[str, int], share: float) -> dict[str, float]:
        """Releases the common keys of an open domain, sorted by key, with their noisy counts.

        One record must add at most 1 to one key. A key that only this record holds then passes
        with probability at most δ·share.
        """
        keys = sorted(key for key, count in counts.items() if count > 0)
        noisy = self.noisy(np.array([counts[key] for key in keys], dtype=np.float64), share)
        threshold = self.frequent_threshold(share)
        return {key: float(n) for key, n in zip(keys, noisy, strict=True) if n > threshold}

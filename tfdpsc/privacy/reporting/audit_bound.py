"""A lower bound on ε from guesses about canaries in one run.

This is Corollary 5.4 of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run"
(2023). Under (ε, δ)-DP, the number of right guesses is at most Binomial(guesses, e^ε / (1 + e^ε)),
up to a term in δ.
"""

import numpy as np
from scipy import optimize, special, stats

_LARGEST_EPSILON = 30.0
_TOLERANCE = 1e-6


def p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """Bounds the chance of at least `correct` right guesses against an (ε, δ)-DP trainer."""
    right = stats.binom(guesses, special.expit(epsilon))
    shortfalls = np.arange(1, correct + 1)
    near_misses = np.cumsum(right.pmf(correct - shortfalls)) / shortfalls
    return float(right.sf(correct - 1) + 2 * canaries * delta * near_misses.max(initial=0.0))


def lower_bound(canaries: int, guesses: int, correct: int, delta: float, beta: float) -> float:
    """Returns the largest ε that the guesses refute at level `beta`, or 0."""

    def excess(epsilon: float) -> float:
        return p_value(canaries, guesses, correct, epsilon, delta) - beta

    if excess(0.0) >= 0:
        return 0.0
    # The root may be off to either side, and a lower bound must err downwards.
    root = optimize.bisect(excess, 0.0, _LARGEST_EPSILON, xtol=_TOLERANCE)
    return max(0.0, root - _TOLERANCE)

"""A lower bound on ε from guesses about canaries in one run.

This is Corollary 5.4 of Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run"
(2023). Under (ε, δ)-DP, the number of right guesses is at most Binomial(guesses, e^ε / (1 + e^ε)),
up to a term in δ.
"""

import numpy as np
from scipy import special, stats

_LARGEST_EPSILON = 30.0


def p_value(canaries: int, guesses: int, correct: int, epsilon: float, delta: float) -> float:
    """Bounds the chance of at least `correct` right guesses against an (ε, δ)-DP trainer."""
    right = stats.binom(guesses, special.expit(epsilon))
    shortfalls = np.arange(1, correct + 1)
    near_misses = np.cumsum(right.pmf(correct - shortfalls)) / shortfalls
    return float(right.sf(correct - 1) + 2 * canaries * delta * near_misses.max(initial=0.0))


def lower_bound(canaries: int, guesses: int, correct: int, delta: float, beta: float) -> float:
    """Returns the largest ε that the guesses refute at level `beta`, or 0."""
    refuted, allowed = 0.0, _LARGEST_EPSILON
    for _ in range(20):
        middle = (refuted + allowed) / 2
        if p_value(canaries, guesses, correct, middle, delta) <= beta:
            refuted = middle
        else:
            allowed = middle
    return refuted

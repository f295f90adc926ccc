"""The noisy histograms that a held-out split is released as. A unit is counted once in each.

For each score there are counts of right and wrong answers, at or below each of a fixed grid of
thresholds. A few rows, picked by coin, go to a pilot count that steers the risk test instead.

Counts of leads tell classes and subgroups apart, and more of those cost no more privacy. A class's
lead is its logit less the largest other logit, which with two classes is its log-odds. The
layouts of those counts, and their rows:

- `true`: by true class, that class's lead. With two classes a third row holds the second class's
  lead where the label is neither, and this one layout serves every target.
- `answer`: by likeliest class and then wrong or right, minus that class's lead.
- `pooled`: the same, with all classes together.
- `rival`: by second likeliest class, its lead. It only estimates the coverage.
- `set`: one row, of the true class's log-odds against all others. Where it is the likeliest, and
  so is always a candidate, they count as endless. A label outside the classes is below them all.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums, prefix_sum_covariance
from tfdpsc.privacy.randomness import Randomness

GRID_SIZE = 1024
PILOT_FRACTION = 0.06
STEPS = 510
TOTAL = STEPS  # The index of a whole row's count.
_VALUES_AT_ONCE = 1 << 20

# A weight, a row, and the index of a running total in it. An array stands for many sums at once.
Term = tuple[float, int, Any]


def threshold_grid(bound: float) -> np.ndarray:
    """Returns rising float32 thresholds from 0 to `bound`, spread evenly in asinh of the logit."""
    margins = 2 * np.sinh(np.linspace(np.arcsinh(88 / 2), np.arcsinh(-12 / 2), GRID_SIZE - 2))
    grid = (bound * np.concatenate([[0], special.expit(-margins), [1]])).astype(np.float32)
    # TensorFlow reads denormal numbers as zero.
    return np.where(grid < np.finfo(np.float32).tiny, np.float32(0), grid)


def _edges() -> np.ndarray:
    """Returns the bins' edges from −30 to 30, spread evenly in asinh. Stored counts rest on them.

    Each is moved midway between its two float32 neighbours. So no lead ever equals one, and the
    last bits of `sinh`, which differ between processors, do not count.
    """
    spread = 2 * np.sinh(np.linspace(-1, 1, STEPS)[STEPS // 2 :] * np.arcsinh(15))
    fraction, exponent = np.frexp(spread * (1 - 1e-13))  # 30 is itself a float32. Stay below it.
    positive = np.ldexp(np.floor(fraction * 2**24) + 0.5, exponent - 24)
    return np.concatenate([-positive[::-1], positive])


EDGES = _edges()
LEADS = np.concatenate([EDGES[:1], (EDGES[1:] + EDGES[:-1]) / 2, EDGES[-1:]])  # One for each bin.
_covariance = functools.cache(functools.partial(prefix_sum_covariance, STEPS + 1))


def blocks(rows: int, width: int) -> list[slice]:
    """Divides rows of this many values into one block or more, each small enough to copy."""
    size = max(1, _VALUES_AT_ONCE // width)
    return [slice(start, start + size) for start in range(0, max(rows, 1), size)]


def favouring(names: Sequence[str], favoured: str, share: float) -> dict[str, float]:
    """Divides 1 among scores, with this share for the one that is likeliest to be used."""
    if len(names) == 1:
        return {names[0]: 1.0}
    return {name: share if name == favoured else (1 - share) / (len(names) - 1) for name in names}


def rising(noisy_totals: np.ndarray) -> np.ndarray:
    """Returns the nearest sequence that never falls and is never negative."""
    return np.maximum(optimize.isotonic_regression(noisy_totals).x, 0)


@dataclasses.dataclass(frozen=True, eq=False)
class NoisyCounts:
    """One score's noisy counts at each threshold.

    Attributes:
        stddev: Of the Gaussian noise on each count. The three counts' noises are independent.
    """

    thresholds: np.ndarray
    right: np.ndarray
    wrong: np.ndarray
    pilot: np.ndarray
    stddev: np.ndarray

    @functools.cached_property
    def accepted(self) -> np.ndarray:
        """The estimated number of accepted rows."""
        return rising(self.right + self.wrong)

    @functools.cached_property
    def errors(self) -> np.ndarray:
        """The estimated number of accepted wrong answers."""
        return np.minimum(rising(self.wrong), self.accepted)

    @property
    def coverage(self) -> np.ndarray:
        total = self.accepted[-1]
        return self.accepted / total if total > 0 else np.arange(GRID_SIZE) // (GRID_SIZE - 1)


def release_counts(
    score: np.ndarray, is_right: np.ndarray, bound: float, budget: GaussianBudget, coins: Randomness
) -> NoisyCounts:
    """Spends the whole budget on one score's counts, from one row for each unit.

    Equal scores share a bin, so they are accepted together. A score above `bound` is in none.
    """
    thresholds = threshold_grid(bound)
    bins = np.searchsorted(thresholds, score, side="left")
    is_pilot = coins.coins(len(score), PILOT_FRACTION)
    groups = (is_right & ~is_pilot, ~is_right & ~is_pilot, is_pilot)
    exact = [np.bincount(bins[group], minlength=GRID_SIZE + 1)[:GRID_SIZE] for group in groups]
    (right, wrong, pilot), stddev = noisy_prefix_sums(np.array(exact, float), budget, 1.0)
    return NoisyCounts(thresholds.astype(np.float64), right, wrong, pilot, stddev)


@dataclasses.dataclass(frozen=True, eq=False)
class LeadCounts:
    """One layout's noisy counts, for one subgroup or for all.

    Attributes:
        totals: [rows, STEPS + 1]: the units below each of `EDGES`, and then all of the row's.
        noise: The noise multiplier. The rows' noises are independent.
    """

    totals: np.ndarray
    noise: float

    @property
    def everybody(self) -> list[Term]:
        return [(1, row, TOTAL) for row in range(len(self.totals))]

    def value(self, terms: Sequence[Term]) -> Any:
        """Returns a weighted sum of running totals."""
        return sum(weight * self.totals[row, index] for weight, row, index in terms)

    def stddev(self, terms: Sequence[Term]) -> Any:
        """Returns the exact standard deviation of the Gaussian noise on that sum."""
        variance = sum(
            weight * other_weight * _covariance()[index, other_index]
            for weight, row, index in terms
            for other_weight, other_row, other_index in terms
            if row == other_row
        )
        return self.noise * np.sqrt(np.maximum(variance, 0))

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """Returns that of the noise on some weighted sums of one row's bins, [sums, bins]."""
        of_totals = -np.diff(weights, append=0)
        return self.noise**2 * of_totals @ _covariance() @ of_totals.T

    def weighted(self, weights: np.ndarray) -> "LeadCounts":
        """Scales the `true` layout by class, for estimates. Labels outside the classes drop out."""
        scales = np.pad(weights, (0, len(self.totals) - len(weights)))
        return LeadCounts(self.totals * scales[:, None], self.noise * float(weights.max()))


def merged(parts: Sequence[LeadCounts]) -> LeadCounts:
    """Returns the counts of all subgroups together."""
    totals = np.sum([part.totals for part in parts], axis=0)
    return LeadCounts(totals, float(np.linalg.norm([part.noise for part in parts])))


def num_rows(layout: str, num_classes: int) -> int:
    """Returns how many histograms a layout has for each subgroup."""
    rows = {"true": max(num_classes, 3), "answer": 2 * num_classes, "pooled": 2, "set": 1}
    return rows.get(layout, num_classes)


def release_leads(
    layout: str,
    logits: np.ndarray,
    labels: np.ndarray,
    subgroups: np.ndarray,
    num_subgroups: int,
    budget: GaussianBudget,
) -> list[LeadCounts]:
    """Spends the whole budget on one layout, from one row for each unit. A broken input is in none.

    Args:
        logits: [rows, classes].
        labels: Class indices, or −1 for a label outside the classes.
        subgroups: Each row's index below `num_subgroups`.
    """
    exact = np.zeros((num_subgroups, num_rows(layout, logits.shape[1]), STEPS + 1))
    for block in blocks(*logits.shape):
        units = block.start + np.flatnonzero(np.isfinite(logits[block]).all(axis=1))
        rows, values = _placed(layout, logits[units], labels[units])
        cells = np.stack([subgroups[units], rows, np.searchsorted(EDGES, values)])
        np.add.at(exact, tuple(cells[:, rows < exact.shape[1]]), 1)
    totals, _ = noisy_prefix_sums(exact.reshape(-1, STEPS + 1), budget, 1.0)
    return [LeadCounts(part, budget.stddev(1.0)) for part in totals.reshape(exact.shape)]


def leads_of(logits: np.ndarray) -> np.ndarray:
    """Returns every class's lead, [rows, classes], in float32 as the export computes it."""
    second, first = np.sort(logits, axis=1)[:, -2:, None].transpose(1, 0, 2)
    with np.errstate(over="ignore"):
        return logits - np.where(logits == first, second, first)


def _placed(layout: str, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each unit's row and value in a layout."""
    units, count, leads = np.arange(len(logits)), logits.shape[1], leads_of(logits)
    if layout == "set":
        others = np.where(np.arange(count) == labels[:, None], -np.inf, logits.astype(float))
        log_odds = logits[units, labels] - special.logsumexp(others, axis=1)
        values = np.select([labels < 0, leads[units, labels] >= 0], [-np.inf, np.inf], log_odds)
        return np.zeros_like(labels), values
    if layout == "true":
        return np.where(labels < 0, count, labels), leads[units, labels]
    rival, top = np.argsort(leads, axis=1)[:, -2:].T
    if layout == "rival":
        return rival, leads[units, rival]
    first_row = 2 * top if layout == "answer" else 0
    return first_row + (top == labels), -leads[units, top]

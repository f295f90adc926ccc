"""The one look at the calibration split. Every threshold, blessing and message reads only this.

For each score, it holds noisy counts of right and wrong answers at or below each of a fixed grid
of thresholds. A few rows, picked by coin, go to a pilot count that steers the risk test instead.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, special

from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums, prefix_sum_covariance
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.subgroups import Subgroups

GRID_SIZE = 1024
PILOT_FRACTION = 0.06
_FAVOURED_SHARE = 0.6


def threshold_grid(bound: float) -> np.ndarray:
    """Returns rising float32 thresholds from 0 to `bound`, spread evenly in asinh of the logit."""
    margins = 2 * np.sinh(np.linspace(np.arcsinh(88 / 2), np.arcsinh(-12 / 2), GRID_SIZE - 2))
    grid = (bound * np.concatenate([[0], special.expit(-margins), [1]])).astype(np.float32)
    # TensorFlow reads denormal numbers as zero.
    return np.where(grid < np.finfo(np.float32).tiny, np.float32(0), grid)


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

    @property
    def accepted(self) -> np.ndarray:
        """The estimated number of accepted rows."""
        return rising(self.right + self.wrong)

    @property
    def errors(self) -> np.ndarray:
        """The estimated number of accepted wrong answers."""
        return np.minimum(rising(self.wrong), self.accepted)

    @property
    def coverage(self) -> np.ndarray:
        accepted = self.accepted
        return (
            accepted / accepted[-1] if accepted[-1] > 0 else np.arange(GRID_SIZE) // (GRID_SIZE - 1)
        )

    def to_json(self) -> dict[str, list[float]]:
        return {name: values.tolist() for name, values in vars(self).items()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "NoisyCounts":
        return cls(**{name: np.array(values) for name, values in stored.items()})


def rising(noisy_totals: np.ndarray) -> np.ndarray:
    """Returns the nearest sequence that never falls and is never negative."""
    return np.maximum(optimize.isotonic_regression(noisy_totals).x, 0)


def shares(names: list[str], favoured: str) -> dict[str, float]:
    """Divides a budget among scores, with the most for the one that is likeliest to be used."""
    if len(names) == 1:
        return {names[0]: 1.0}
    rest = (1 - _FAVOURED_SHARE) / (len(names) - 1)
    return {name: _FAVOURED_SHARE if name == favoured else rest for name in names}


def release_counts(
    score: np.ndarray,
    is_right: np.ndarray,
    bound: float,
    budget: GaussianBudget,
    share: float,
    randomness: Randomness,
) -> NoisyCounts:
    """Releases one score's counts, from one row for each unit.

    Equal scores share a bin, so they are accepted together. A score above `bound` is in none.
    """
    thresholds = threshold_grid(bound)
    bins = np.searchsorted(thresholds, score, side="left")
    is_pilot = randomness.coins(len(score), PILOT_FRACTION)
    groups = (is_right & ~is_pilot, ~is_right & ~is_pilot, is_pilot)
    exact = [np.bincount(bins[group], minlength=GRID_SIZE + 1)[:GRID_SIZE] for group in groups]
    (right, wrong, pilot), stddev = noisy_prefix_sums(np.array(exact, float), budget, share)
    return NoisyCounts(thresholds.astype(np.float64), right, wrong, pilot, stddev)


STEPS = 510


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
TOTAL = STEPS  # The index of a whole row's count.

# A weight, a row, and the index of a running total in it. An array stands for many sums at once.
Term = tuple[float, int, Any]


def num_rows(layout: str, num_classes: int) -> int:
    """Returns how many histograms a layout has for each subgroup."""
    rows = {"true": max(num_classes, 3), "answer": 2 * num_classes, "pooled": 2, "set": 1}
    return rows.get(layout, num_classes)


def leads_of(logits: np.ndarray) -> np.ndarray:
    """Returns every class's lead, [rows, classes], in float32 as the export computes it."""
    second, first = np.sort(logits, axis=1)[:, -2:, None].transpose(1, 0, 2)
    with np.errstate(over="ignore"):
        return logits - np.where(logits == first, second, first)


@functools.cache
def covariance() -> np.ndarray:
    """Of the noise on one row's running totals, for a noise multiplier of 1."""
    return prefix_sum_covariance(STEPS + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class LeadCounts:
    """One layout's noisy counts, for one subgroup or for all.

    Attributes:
        totals: [rows, STEPS + 1]: the units below each of `EDGES`, and then all of the row's.
        noise: Scales `covariance` by its square. The rows' noises are independent.
    """

    totals: np.ndarray
    noise: float

    def value(self, terms: Sequence[Term]) -> Any:
        """Returns a weighted sum of running totals."""
        return sum(weight * self.totals[row, index] for weight, row, index in terms)

    def stddev(self, terms: Sequence[Term]) -> Any:
        """Returns the exact standard deviation of the Gaussian noise on that sum."""
        variance = sum(
            weight * other_weight * covariance()[index, other_index]
            for weight, row, index in terms
            for other_weight, other_row, other_index in terms
            if row == other_row
        )
        return self.noise * np.sqrt(np.maximum(variance, 0))

    def weighted(self, weights: np.ndarray) -> "LeadCounts":
        """Scales the `true` layout by class, for estimates. Labels outside the classes drop out."""
        scales = np.pad(weights, (0, len(self.totals) - len(weights)))
        return LeadCounts(self.totals * scales[:, None], self.noise * float(weights.max()))


def merged(parts: Sequence[LeadCounts]) -> LeadCounts:
    """Returns the counts of all subgroups together."""
    totals = np.sum([part.totals for part in parts], axis=0)
    return LeadCounts(totals, float(np.linalg.norm([part.noise for part in parts])))


@dataclasses.dataclass(frozen=True, eq=False)
class LeadRelease:
    """All that was released about leads.

    Attributes:
        layouts: The counts of each subgroup; of one, without subgroups.
        certify_by: As the user wrote it. `subgroups` says what it stood for.
    """

    classes: Sequence[str]
    layouts: Mapping[str, Sequence[LeadCounts]]
    certify_by: str | None = None
    subgroups: Subgroups | None = None

    @functools.cached_property
    def pooled(self) -> dict[str, LeadCounts]:
        """Each layout's counts of all subgroups together."""
        return {name: merged(parts) for name, parts in self.layouts.items()}

    def to_json(self) -> dict[str, Any]:
        layouts = {
            name: [{"totals": part.totals.tolist(), "noise": part.noise} for part in parts]
            for name, parts in self.layouts.items()
        }
        subgroups = self.subgroups and dataclasses.asdict(self.subgroups)
        named = {"classes": self.classes, "certify_by": self.certify_by, "subgroups": subgroups}
        return {**named, "layouts": layouts}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "LeadRelease":
        layouts = {
            name: [LeadCounts(np.array(part["totals"]), part["noise"]) for part in parts]
            for name, parts in stored["layouts"].items()
        }
        subgroups = stored["subgroups"] and Subgroups(**stored["subgroups"])
        return cls(stored["classes"], layouts, stored["certify_by"], subgroups)


def release_leads(
    logits: np.ndarray,
    labels: np.ndarray,
    subgroups: np.ndarray,
    num_subgroups: int,
    budget: GaussianBudget,
    layout_shares: Mapping[str, float],
) -> dict[str, list[LeadCounts]]:
    """Releases the layouts, from one row for each unit. A broken input is in none.

    Args:
        logits: [rows, classes].
        labels: Class indices, or −1 for a label outside the classes.
        subgroups: Each row's index below `num_subgroups`.
    """
    is_valid = np.isfinite(logits).all(axis=1)
    logits, labels, subgroups = logits[is_valid], labels[is_valid], subgroups[is_valid]
    released = {}
    for layout, share in layout_shares.items():
        rows, values = _placed(layout, logits, labels)
        exact = np.zeros((num_subgroups, num_rows(layout, logits.shape[1]), STEPS + 1))
        is_in = rows < exact.shape[1]
        np.add.at(exact, (subgroups[is_in], rows[is_in], np.searchsorted(EDGES, values[is_in])), 1)
        totals, _ = noisy_prefix_sums(exact.reshape(-1, STEPS + 1), budget, share)
        noise = budget.stddev(share)
        released[layout] = [LeadCounts(part, noise) for part in totals.reshape(exact.shape)]
    return released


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
    is_right = (top == labels).astype(np.int64)
    if layout == "answer":
        return 2 * top + is_right, -leads[units, top]
    return is_right, -leads[units, top]

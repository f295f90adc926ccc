"""A model's skill, from noisy counts: 0 for a constant answer, and 1 for a perfect model.

Where no class holds half of the units, it is the share of the largest class's errors that the model
avoids. Elsewhere accuracy says little, as a model that ranks a rare outcome well may never name it.
There it is Youden's index for telling the largest class from the rest. It reads no threshold, so
one release serves every later target.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums
from tfdpsc.selection.noisy_counts import blocks, rising

_CLEARLY = 2.0  # Standard deviations.
_CUTS = np.arange(-120, 121) / 10  # On the log-odds of the largest class.
_SHARE_OF_CLASSES, _SHARE_OF_CUTS = 0.2, 0.2
_ROWS_FOR_A_CUT = 10  # For each unit of noise. With fewer, the noise hides any other cut.
_MOST_UNEVEN = 0.2  # How far from half of the units may lie on one side of a cut.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A figure, with the standard deviation that its noise and its sampling give it."""

    value: float
    stddev: float

    @property
    def low(self) -> float:
        return self.value - _CLEARLY * self.stddev

    @property
    def high(self) -> float:
        return self.value + _CLEARLY * self.stddev

    def interval(self, least: float = 0.0) -> list[float]:
        """Returns the figure and the ends of its 95% interval, each between `least` and 1."""
        return np.clip([self.value, self.low, self.high], least, 1).round(4).tolist()


def share_for(split: str, noise_multiplier: float, nominal_rows: float) -> float:
    """Returns the share of a split's release that the skill takes. Many rows need little."""
    least, most = (0.01, 0.25) if split == "calibration" else (0.4, 0.85)
    return min(max((100 * noise_multiplier / nominal_rows) ** 2, least), most)


def release_skill(
    labels: np.ndarray, logits: Sequence[np.ndarray], budget: GaussianBudget, nominal_rows: float
) -> dict[str, Any]:
    """Spends the whole budget on the skill of one model or two, from one row for each unit.

    Args:
        labels: Class indices, or −1 for a label outside the classes.
        logits: Of the candidate, and then of any version that it would replace: [rows, classes].
        nominal_rows: The public, expected number of units.

    Returns:
        The fields of an `Estimate` for `candidate` and, with two models, for `served` and for
        `gain`, their paired difference.
    """
    count, largest, is_lopsided = logits[0].shape[1], 0, True
    if count > 2:
        sizes = budget.noisy(np.bincount(labels + 1, minlength=count + 1)[1:], _SHARE_OF_CLASSES)
        largest, is_lopsided = int(sizes.argmax()), 2 * sizes.max() > sizes.sum()
    if is_lopsided:
        strata, share = (labels == largest).astype(int), _SHARE_OF_CUTS / len(logits)
        odds = [np.concatenate([_log_odds(b, largest) for b in _finite(one)]) for one in logits]
        is_few = nominal_rows < _ROWS_FOR_A_CUT * budget.stddev(share)
        cuts = np.zeros(len(odds)) if is_few else _cuts(odds, budget, share)
        hits = [(one > cut) == strata for one, cut in zip(odds, cuts, strict=True)]
    else:
        strata = np.zeros_like(labels)
        hits = [np.concatenate([b.argmax(1) for b in _finite(one)]) == labels for one in logits]
    counts = np.zeros((1 + is_lopsided, *[2] * len(hits)))
    np.add.at(counts, (strata, *(hit.astype(int) for hit in hits)), 1)
    noise = budget.stddev(budget.share_left)
    counts = budget.noisy(counts, budget.share_left)

    constant = Estimate(1.0, 0.0)  # Its hit rates in two strata add up to 1.
    if not is_lopsided:
        total = max(counts.sum(), 1.0)
        share = min(max(sizes.max() / total, 1 / count), 0.5)
        variance = total * share * (1 - share) + budget.stddev(_SHARE_OF_CLASSES) ** 2
        constant = Estimate(share, math.sqrt(variance) / total)

    def scaled(weights: np.ndarray, baseline: Estimate) -> list[float]:
        means, variances = np.transpose([_mean(one, weights, noise) for one in counts])
        scale = len(counts) - constant.value
        stddev = math.sqrt(variances.sum() + baseline.stddev**2)
        return [float(means.sum() - baseline.value) / scale, stddev / scale]

    candidate, *served = np.indices(counts.shape[1:])
    released = {"candidate": scaled(candidate, constant)}
    for other in served:
        released["served"] = scaled(other, constant)
        released["gain"] = scaled(candidate - other, Estimate(0.0, 0.0))
    return released


def _finite(logits: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the logits in blocks, with even odds for a broken input."""
    for block in blocks(*logits.shape):
        yield np.nan_to_num(logits[block], nan=0.0, neginf=-1e30).astype(float)


def _log_odds(logits: np.ndarray, index: int) -> np.ndarray:
    return logits[:, index] - special.logsumexp(np.delete(logits, index, axis=1), axis=1)


def _cuts(log_odds: Sequence[np.ndarray], budget: GaussianBudget, share: float) -> np.ndarray:
    """Returns each model's cut: even odds, unless that clearly leaves few rows on one side.

    Then every model's moves until it leaves enough. So the models are compared on how they rank,
    and not on their intercepts, which calibration corrects.
    """
    cuts, is_uneven = [], False
    for values in log_odds:
        counts = np.bincount(np.searchsorted(_CUTS, values), minlength=len(_CUTS) + 1)
        (totals,), stddev = noisy_prefix_sums(counts[None].astype(float), budget, share)
        *below, total = rising(totals)
        excess = np.maximum(np.abs(np.array(below) - total / 2) - _MOST_UNEVEN * total, 0)
        cuts.append(_CUTS[np.lexsort((np.abs(_CUTS), excess))[0]])
        is_uneven |= excess[len(_CUTS) // 2] > stddev[-1]
    return np.array(cuts) * is_uneven


def _mean(counts: np.ndarray, weights: np.ndarray, noise: float) -> tuple[float, float]:
    """Returns the mean of the cells' weights over the units, and its variance."""
    total, smoothed = max(counts.sum(), noise, 1.0), np.maximum(counts, 0) + 1
    deviations = np.square(weights - np.average(weights, weights=smoothed))
    variance = total * np.average(deviations, weights=smoothed) + noise**2 * deviations.sum()
    mean = np.clip(np.sum(weights * counts) / total, weights.min(), weights.max())
    return float(mean), float(variance / total**2)

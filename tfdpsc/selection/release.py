"""The calibration release: the one look at the calibration split, as one Gaussian mechanism.

Every threshold, blessing and message reads only this.

It includes the model's skill: 0 for a constant answer, and 1 for a perfect model. Where no class
holds half of the units, that is the share of the largest class's errors that the model avoids.
Elsewhere accuracy says little, as a model that ranks a rare outcome well may never name it. There
it is Youden's index for telling the largest class from the rest. It reads no threshold, so one
release serves every later target.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, population, recalibration
from tfdpsc.selection.claims import Stakes
from tfdpsc.selection.noisy_counts import TOTAL, LeadCounts, NoisyCounts, blocks, release_leads
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.rules import layout_shares, rule_for, set_layout
from tfdpsc.selection.settings import Target

# With more than two classes, of what the leads leave over.
_GAPS_SHARE, _SIZES_SHARE = 0.2, 0.05
_FAVOURED_SHARE = 0.6  # Of what the scores get.
_POWERS = range(-4, 5)
_CLEARLY = 2.0  # Standard deviations.
_CUTS = np.arange(-120, 121) / 10  # On the log-odds of the largest class.
_SHARE_OF_CLASSES, _SHARE_OF_CUTS = 0.2, 0.2
_ROWS_FOR_A_CUT = 10  # For each unit of noise. With fewer, the noise hides any other cut.
_MOST_UNEVEN = 0.2  # How far from half of the units may lie on one side of a cut.


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledLogits:
    """The exact logits of the first score, [units, classes], with each unit's class index.

    Attributes:
        subgroups: What the target's `certify_by` stands for, and each unit's index in it.
        row_counts: How many rows each unit has, if the release is to stand for rows.
        rows: Where in its split each unit's row lies.
    """

    classes: Sequence[str]
    logits: np.ndarray
    labels: np.ndarray
    subgroups: tuple[Subgroups, np.ndarray] | None = None
    row_counts: np.ndarray | None = None
    rows: np.ndarray | None = None

    def take(self, units: np.ndarray) -> "LabelledLogits":
        """Returns some of the units."""
        arrays = {name: v[units] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        subgroups = self.subgroups and (self.subgroups[0], self.subgroups[1][units])
        return dataclasses.replace(self, **arrays, subgroups=subgroups)


def make_release(
    results: Mapping[str, tuple[np.ndarray, np.ndarray]],
    bounds: Mapping[str, float],
    favoured: str,
    units: LabelledLogits | None,
    target: Target,
    nominal_units: float,
    budget: GaussianBudget,
    randomness: Randomness,
) -> dict[str, Any]:
    """Spends the whole budget on noisy counts, and returns them as they are stored.

    Args:
        results: By score, each unit's value and whether its answer is right.
        bounds: Each score's largest value.
        favoured: The score that gets the least noise.
        units: Without them, no leads are released.
        target: It says which leads to release. The scores' counts get the rest.
        nominal_units: The public, expected number of units.
    """
    stored: dict[str, Any] = {"tallies": {}, "leads": None, "made_for": target.bounds}
    kept: Any = slice(None)
    if units and units.row_counts is not None:
        kept, stored["rows_per_person"], stored["kept_share"] = population.sample_by_row(
            units.row_counts, nominal_units, budget.for_other_units(), randomness
        )
    if units:
        units = units.take(kept)
        logits, labels, count, layouts = units.logits, units.labels, len(units.classes), {}
        subgroups, indices = units.subgroups or (None, np.zeros_like(labels))
        size = len(subgroups.names) if subgroups else 1
        for name, share in layout_shares(target, count).items():
            parts = release_leads(name, logits, labels, indices, size, budget.part(share))
            layouts[name] = [_as_json(part) for part in parts]
        stored["leads"] = {"classes": units.classes, "certify_by": target.certify_by}
        stored["leads"] |= {"layouts": layouts, "subgroups": subgroups and vars(subgroups)}
        if count > 2:
            left = budget.share_left
            stored["gaps"] = _release_gaps(logits, labels, budget.part(left * _GAPS_SHARE))
            stored["class_sizes"] = _release_sizes(labels, count, budget.part(left * _SIZES_SHARE))
    rest = budget.part(budget.share_left)
    for name, share in noisy_counts.favouring(list(results), favoured, _FAVOURED_SHARE).items():
        score, is_right = (values[kept] for values in results[name])
        part = rest.part(share)
        counts = noisy_counts.release_counts(score, is_right, bounds[name], part, randomness)
        stored["tallies"][name] = _as_json(counts)
    return stored


def _release_gaps(logits: np.ndarray, labels: np.ndarray, budget: GaussianBudget) -> dict[str, Any]:
    """Releases the sum of top probabilities less the right answers, at a few temperatures.

    The logits are multiplied by 2 to each of `powers`. A unit moves each of `values` by 1 at most.
    """
    exact, sensitivity = np.zeros(len(_POWERS)), len(_POWERS) ** 0.5
    for block in blocks(*logits.shape):
        is_valid = np.isfinite(logits[block]).all(axis=1)
        valid = logits[block][is_valid].astype(float)
        exact -= np.sum(valid.argmax(axis=1) == labels[block][is_valid])
        odds = np.exp(2.0 ** _POWERS[0] * (valid - valid.max(axis=1, keepdims=True)))
        for index in range(len(_POWERS)):
            exact[index] += np.sum(1 / odds.sum(axis=1))
            odds *= odds  # This doubles the logits.
    values = budget.noisy(exact, 1.0, sensitivity).tolist()
    return {"powers": [*_POWERS], "values": values, "noise": budget.stddev(1.0, sensitivity)}


def _release_sizes(labels: np.ndarray, count: int, budget: GaussianBudget) -> list[float]:
    """Releases the classes' sizes, drawn towards their mean as far as the noise explains them."""
    sizes = budget.noisy(np.bincount(labels[labels >= 0], minlength=count), 1.0)
    noise = budget.stddev(1.0) ** 2
    return (sizes - (sizes - sizes.mean()) * noise / max(sizes.var(), noise, 1e-9)).tolist()


def _as_json(counts: NoisyCounts | LeadCounts) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in vars(counts).items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """All that was released about the calibration split.

    Attributes:
        counts: By score, in the order of `settings.scores_of`.
        layouts: Each subgroup's counts of the first score's leads. The oldest releases have none.
        nominal_rows: The expected number of units that were counted.
        classes: Those that the leads tell apart.
        certify_by: As the user wrote it. `subgroups` says what it stood for.
        made_for: The `Target.bounds` of the target that it was made for.
        rows_per_person: The cap of `people`, if it stands for rows and not for people.
        gaps: For more than two classes, how overconfident the model is at each temperature.
        class_sizes: For more than two classes, each one's noisy number of units.
        skill: What `release_skill` returned.
    """

    counts: Mapping[str, NoisyCounts]
    layouts: Mapping[str, Sequence[LeadCounts]]
    nominal_rows: float
    classes: Sequence[str] = ()
    certify_by: str | None = None
    subgroups: Subgroups | None = None
    made_for: Mapping[str, str] | None = None
    rows_per_person: int | None = None
    gaps: Mapping[str, Any] | None = None
    class_sizes: Sequence[float] | None = None
    skill: Mapping[str, Sequence[float]] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], nominal_rows: float) -> "Release":
        """Reads what `make_release` returned."""
        fields = {**stored, **(stored.get("leads") or {})}
        fields["nominal_rows"] = nominal_rows * stored.get("kept_share", 1.0)
        fields["counts"] = {
            name: NoisyCounts(**{key: np.array(values) for key, values in counts.items()})
            for name, counts in stored["tallies"].items()
        }
        fields["layouts"] = {
            name: [LeadCounts(np.array(part["totals"]), part["noise"]) for part in parts]
            for name, parts in fields.get("layouts", {}).items()
        }
        if fields.get("subgroups"):
            fields["subgroups"] = Subgroups(**fields["subgroups"])
        return cls(**{key: fields[key] for key in fields.keys() & cls.__dataclass_fields__})

    @functools.cached_property
    def pooled(self) -> dict[str, LeadCounts]:
        """Each layout's counts, of all subgroups together."""
        return {name: noisy_counts.merged(parts) for name, parts in self.layouts.items()}

    @property
    def temperature(self) -> float | None:
        return recalibration.temperature(self.gaps, self.nominal_rows) if self.gaps else None

    def stakes(self, target: Target) -> Stakes:
        """Completes a target's stakes from the classes' noisy sizes, or else from even ones."""
        sizes = np.array(self.class_sizes or np.ones(len(self.classes)))
        if "true" in self.layouts:
            sizes = self.pooled["true"].totals[: len(sizes), TOTAL]
        sizes = np.maximum(sizes, 1)
        return Stakes.of(target, self.classes, sizes / sizes.sum())

    def covers(self, target: Target, unit: str = "record") -> bool:
        """Whether this release has the counts that the target's rule is chosen from.

        One that counts each person once serves a target that does not say what to count.
        """
        count, per = len(self.classes), "row" if self.rows_per_person else "person"
        if unit == "person" and target.certify_per not in (None, per):
            return False
        needed = set(rule_for(target, count).layouts(target, count))
        if count == 2:
            needed.discard("pooled")  # `true` serves in its place.
        if target.target_set_coverage or target.has_stakes:
            needed.add(set_layout(count))
        return target.certify_by in (None, self.certify_by) and needed <= set(self.layouts)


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


def skill_share(split: str, noise_multiplier: float, nominal_rows: float) -> float:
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
        *below, total = noisy_counts.rising(totals)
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

"""The calibration release: the one look at the calibration split, as one Gaussian mechanism.

Every threshold, blessing and message reads only this.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc import upgrade
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, people
from tfdpsc.selection.noisy_counts import TOTAL, LeadCounts, LeadRelease, NoisyCounts, release_leads
from tfdpsc.selection.rules import layout_shares, rule_for, set_layout
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups

# With more than two classes, of what the leads leave over.
_GAPS_SHARE, _CLASS_SIZES_SHARE = 0.2, 0.05
_POWERS = range(-4, 5)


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
        kept, stored["rows_per_person"], stored["kept_share"] = people.sample_by_row(
            units.row_counts, nominal_units, budget.for_other_units(), randomness
        )
    if units:
        logits, labels, count = units.logits[kept], units.labels[kept], len(units.classes)
        subgroups, indices = units.subgroups or (None, np.zeros_like(units.labels))
        size, shares = len(subgroups.names) if subgroups else 1, layout_shares(target, count)
        layouts = release_leads(logits, labels, indices[kept], size, budget, shares)
        leads = LeadRelease(units.classes, layouts, target.certify_by, subgroups)
        stored["leads"], left = leads.to_json(), budget.share_left
        if count > 2:
            stored["gaps"] = _release_gaps(logits, labels, budget.part(left * _GAPS_SHARE))
            sizes = _release_sizes(labels, count, budget.part(left * _CLASS_SIZES_SHARE))
            stored["class_sizes"] = sizes.tolist()
    rest = budget.part(budget.share_left)
    for name, share in noisy_counts.shares(list(results), favoured).items():
        score, is_right = (values[kept] for values in results[name])
        counts = noisy_counts.release_counts(score, is_right, bounds[name], rest, share, randomness)
        stored["tallies"][name] = counts.to_json()
    return stored


def _release_gaps(logits: np.ndarray, labels: np.ndarray, budget: GaussianBudget) -> dict[str, Any]:
    """Releases the sum of top probabilities less the right answers, at a few temperatures.

    The logits are multiplied by 2 to each of `powers`. A unit moves each of `values` by 1 at most.
    """
    is_valid = np.isfinite(logits).all(axis=1)
    logits, labels = logits[is_valid].astype(float), labels[is_valid]
    tops = [special.softmax(2.0**power * logits, axis=1).max(axis=1).sum() for power in _POWERS]
    exact, sensitivity = np.array(tops) - np.sum(logits.argmax(axis=1) == labels), len(tops) ** 0.5
    values = budget.noisy(exact, 1.0, sensitivity).tolist()
    return {"powers": [*_POWERS], "values": values, "noise": budget.stddev(1.0, sensitivity)}


def _release_sizes(labels: np.ndarray, count: int, budget: GaussianBudget) -> np.ndarray:
    """Releases the classes' sizes, drawn towards their mean as far as the noise explains them."""
    sizes = budget.noisy(np.bincount(labels[labels >= 0], minlength=count), 1.0)
    noise = budget.stddev(1.0) ** 2
    return sizes - (sizes - sizes.mean()) * noise / max(sizes.var(), noise, 1e-9)


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """All that was released about the calibration split.

    Attributes:
        counts: By score, in the order of `candidates.offered`.
        leads: The counts by class and subgroup, from the first score's logits, if there are any.
        nominal_rows: The expected number of units that were counted.
        made_for: The `Target.bounds` of the target that it was made for.
        rows_per_person: The cap of `people`, if it stands for rows and not for people.
        gaps: For more than two classes, how overconfident the model is at each temperature.
        class_sizes: For more than two classes, each one's noisy number of units.
        skill: What `release_skill` returned.
    """

    counts: Mapping[str, NoisyCounts]
    leads: LeadRelease | None
    nominal_rows: float
    made_for: Mapping[str, str] | None = None
    rows_per_person: int | None = None
    gaps: Mapping[str, Any] | None = None
    class_sizes: Sequence[float] | None = None
    skill: Mapping[str, Sequence[float]] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], nominal_rows: float) -> "Release":
        """Reads what `make_release` returned."""
        stored = upgrade.calibration_release(stored)
        counts = {name: NoisyCounts.from_json(one) for name, one in stored["tallies"].items()}
        leads = stored["leads"] and LeadRelease.from_json(stored["leads"])
        others = map(stored.get, ("made_for", "rows_per_person", "gaps", "class_sizes", "skill"))
        return cls(counts, leads, nominal_rows * stored.get("kept_share", 1.0), *others)

    @property
    def classes(self) -> Sequence[str]:
        """The classes that the leads tell apart, which are none without leads."""
        return self.leads.classes if self.leads else ()

    @property
    def pooled(self) -> Mapping[str, LeadCounts]:
        """Each layout's counts, of all subgroups together."""
        return self.leads.pooled if self.leads else {}

    @functools.cached_property
    def class_shares(self) -> np.ndarray:
        """Each class's noisy share of the units, or an even one where none was released."""
        sizes = np.array(self.class_sizes or np.ones(len(self.classes)))
        if "true" in self.pooled:
            sizes = self.pooled["true"].totals[: len(sizes), TOTAL]
        sizes = np.maximum(sizes, 1)
        return sizes / sizes.sum()

    def covers(self, target: Target, unit: str = "record") -> bool:
        """Whether this release has the counts that the target's rule is chosen from.

        One that counts each person once serves a target that does not say what to count.
        """
        count, per = len(self.classes), "row" if self.rows_per_person else "person"
        if unit == "person" and target.certify_per not in (None, per):
            return False
        needed = rule_for(target, count).layouts(target, count)
        if target.target_set_coverage or target.has_stakes:
            needed.append(set_layout(count))
        if self.leads is None:
            return not needed
        has_subgroups = target.certify_by in (None, self.leads.certify_by)
        return has_subgroups and set(needed) <= self.leads.layouts.keys()

"""The calibration release: the one look at the calibration split, as one Gaussian mechanism.

Every threshold, blessing and message reads only this.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, people, recalibration
from tfdpsc.selection.claims import Stakes
from tfdpsc.selection.noisy_counts import TOTAL, LeadCounts, NoisyCounts
from tfdpsc.selection.rules import layout_shares, rule_for, set_layout
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups

# With more than two classes, of what the leads leave over.
_GAPS_SHARE, _CLASS_SIZES_SHARE = 0.2, 0.05
_FAVOURED_SHARE = 0.6  # Of what the scores get.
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
        stored |= _release_by_class(units.take(kept), target, budget)
    rest = budget.part(budget.share_left)
    for name, share in noisy_counts.favouring(list(results), favoured, _FAVOURED_SHARE).items():
        score, is_right = (values[kept] for values in results[name])
        part = rest.part(share)
        counts = noisy_counts.release_counts(score, is_right, bounds[name], part, randomness)
        stored["tallies"][name] = _as_json(counts)
    return stored


def _release_by_class(
    units: LabelledLogits, target: Target, budget: GaussianBudget
) -> dict[str, Any]:
    """Releases the leads and, with more than two classes, the gaps and the classes' sizes."""
    logits, labels, count, layouts = units.logits, units.labels, len(units.classes), {}
    subgroups, indices = units.subgroups or (None, np.zeros_like(labels))
    size = len(subgroups.names) if subgroups else 1
    for name, share in layout_shares(target, count).items():
        parts = noisy_counts.release_leads(name, logits, labels, indices, size, budget.part(share))
        layouts[name] = [_as_json(part) for part in parts]
    leads = {"classes": units.classes, "certify_by": target.certify_by, "layouts": layouts}
    stored = {"leads": {**leads, "subgroups": subgroups and dataclasses.asdict(subgroups)}}
    if count == 2:
        return stored
    left = budget.share_left
    gaps = _release_gaps(logits, labels, budget.part(left * _GAPS_SHARE))
    sizes = _release_sizes(labels, count, budget.part(left * _CLASS_SIZES_SHARE))
    return {**stored, "gaps": gaps, "class_sizes": sizes.tolist()}


def _release_gaps(logits: np.ndarray, labels: np.ndarray, budget: GaussianBudget) -> dict[str, Any]:
    """Releases the sum of top probabilities less the right answers, at a few temperatures.

    The logits are multiplied by 2 to each of `powers`. A unit moves each of `values` by 1 at most.
    """
    exact, sensitivity = np.zeros(len(_POWERS)), len(_POWERS) ** 0.5
    for block in noisy_counts.blocks(*logits.shape):
        is_valid = np.isfinite(logits[block]).all(axis=1)
        valid = logits[block][is_valid].astype(float)
        exact -= np.sum(valid.argmax(axis=1) == labels[block][is_valid])
        odds = np.exp(2.0 ** _POWERS[0] * (valid - valid.max(axis=1, keepdims=True)))
        for index in range(len(_POWERS)):
            exact[index] += np.sum(1 / odds.sum(axis=1))
            odds *= odds  # This doubles the logits.
    values = budget.noisy(exact, 1.0, sensitivity).tolist()
    return {"powers": [*_POWERS], "values": values, "noise": budget.stddev(1.0, sensitivity)}


def _release_sizes(labels: np.ndarray, count: int, budget: GaussianBudget) -> np.ndarray:
    """Releases the classes' sizes, drawn towards their mean as far as the noise explains them."""
    sizes = budget.noisy(np.bincount(labels[labels >= 0], minlength=count), 1.0)
    noise = budget.stddev(1.0) ** 2
    return sizes - (sizes - sizes.mean()) * noise / max(sizes.var(), noise, 1e-9)


def _as_json(counts: NoisyCounts | LeadCounts) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in vars(counts).items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """All that was released about the calibration split.

    Attributes:
        counts: By score, in the order of `candidates.offered`.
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

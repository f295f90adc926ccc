"""The calibration release: the one look at the calibration split, as one Gaussian mechanism.

Every threshold, blessing and message reads only this.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc import upgrade
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts
from tfdpsc.selection.lead_counts import LeadRelease, release_leads
from tfdpsc.selection.noisy_counts import NoisyCounts
from tfdpsc.selection.rules import rule_for
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledLogits:
    """The exact logits of the first score, [units, classes], with each unit's class index.

    Attributes:
        subgroups: What the target's `certify_by` stands for, and each unit's index in it.
    """

    classes: Sequence[str]
    logits: np.ndarray
    labels: np.ndarray
    subgroups: tuple[Subgroups, np.ndarray] | None = None


def make_release(
    results: Mapping[str, tuple[np.ndarray, np.ndarray]],
    bounds: Mapping[str, float],
    favoured: str,
    units: LabelledLogits | None,
    target: Target,
    budget: GaussianBudget,
    randomness: Randomness,
) -> dict[str, Any]:
    """Spends the whole budget on noisy counts, and returns them as they are stored.

    Args:
        results: By score, each unit's value and whether its answer is right.
        bounds: Each score's largest value.
        favoured: The score that gets the least noise.
        units: Without them, no leads are released.
        target: Its rule says which leads to release. The scores' counts get the rest.
    """
    leads = None
    count = len(units.classes) if units else 0
    if units and (shares := rule_for(target, count).shares(target, count)):
        subgroups, indices = units.subgroups or (None, np.zeros_like(units.labels))
        size = len(subgroups.names) if subgroups else 1
        layouts = release_leads(units.logits, units.labels, indices, size, budget, shares)
        leads = LeadRelease(units.classes, layouts, target.certify_by, subgroups).to_json()
    rest, tallies = budget.part(budget.share_left), {}
    for name, share in noisy_counts.shares(list(results), favoured).items():
        counts = noisy_counts.release_counts(*results[name], bounds[name], rest, share, randomness)
        tallies[name] = counts.to_json()
    return {"tallies": tallies, "leads": leads}


@dataclasses.dataclass(frozen=True, eq=False)
class Release:
    """All that was released about the calibration split.

    Attributes:
        counts: By score, in the order of `candidates.offered`.
        leads: The counts by class and subgroup, from the first score's logits, if there are any.
        nominal_rows: The public, expected number of calibration units.
    """

    counts: Mapping[str, NoisyCounts]
    leads: LeadRelease | None
    nominal_rows: float

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], nominal_rows: float) -> "Release":
        """Reads what `make_release` returned."""
        stored = upgrade.calibration_release(stored)
        counts = {name: NoisyCounts.from_json(one) for name, one in stored["tallies"].items()}
        return cls(counts, stored["leads"] and LeadRelease.from_json(stored["leads"]), nominal_rows)

    @property
    def num_classes(self) -> int:
        """The number of classes that the leads tell apart, which is 0 without leads."""
        return len(self.leads.classes) if self.leads else 0

    def covers(self, target: Target) -> bool:
        """Whether this release has the counts that the target's rule is chosen from."""
        needed = rule_for(target, self.num_classes).layouts(target, self.num_classes)
        if self.leads is None:
            return not needed
        has_subgroups = target.certify_by in (None, self.leads.certify_by)
        return has_subgroups and set(needed) <= self.leads.layouts.keys()

"""Reads the calibration scores once, into the noisy release that all later choices use."""

import dataclasses
from typing import Annotated, Any

import numpy as np

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.selection import CalibrationRelease, Scores
from tfdpsc.components.artifacts.training import PlannedBudget
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Get,
    Input,
    Job,
    Properties,
)
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Gaussian, Spend
from tfdpsc.selection.release import LabelledLogits, make_release
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Calibrator(Component):
    """Releases noisy counts of right and wrong answers for every score, as one Gaussian mechanism.

    The same mechanism releases the leads by class and subgroup that the target's rule asks for.

    Attributes:
        favoured: The score that gets the least noise. Another favourite later reuses this release.
        public: Whether the records come from a file that was declared public.
        target: Says which leads to release. Every later target that they cover reuses them.
        number: How many releases from these records came before. Each is a spend of its own.
    """

    OUTPUTS = {"release": CalibrationRelease}
    ACTIVITY = "Calibrating"

    examples: Input[Examples]
    scores: Input[Scores]
    budget: Input[PlannedBudget]
    favoured: Annotated[str, UNCACHED]
    public: bool = False
    target: Annotated[Target, UNCACHED] = dataclasses.field(default_factory=Target)
    number: int = 0

    def spend(self, get: Get) -> Spend | None:
        budget, part = get(self.budget).budget, get(self.examples).part("calibration")
        return None if self.public else budget.spend("calibration", budget.calibration, part)

    def run(self, job: Job) -> Properties:
        examples, scores, budget = (
            job.get(self.examples),
            job.get(self.scores),
            job.get(self.budget).budget,
        )
        facts = list(examples["public_facts"])
        subgroups = self._subgroups(examples, scores)  # It may refuse, so it comes first.
        if self.public:
            charge = free(Gaussian(0.0), Reason.PUBLIC_DATA)
            facts.append(
                "the calibration split, from a file of its own: its records have NO protection"
            )
        else:
            charge = job.begin(budget.calibration, budget.insecure_seed, "calibration")

        def count_all() -> dict[str, Any]:
            (labels, results), units = scores.read(), None
            if scores.has_logits:
                logits = scores.logits(next(iter(results)))
                units = LabelledLogits(scores.schema.classes, logits, labels, subgroups)
            return make_release(
                results,
                scores["bounds"],
                self.favoured,
                units,
                self.target,
                charge.histograms(),
                charge.randomness,
            )

        charge.release_once(job.folders["release"] / "release.json", count_all)
        properties = {
            "names": list(scores["bounds"]),
            "nominal_rows": examples.nominal_size("calibration"),
            "public_facts": facts,
        }
        return {"release": properties}

    def _subgroups(self, examples: Examples, scores: Scores) -> tuple[Subgroups, np.ndarray] | None:
        """Returns the subgroups, and that of each scored row."""
        if not self.target.certify_by:
            return None
        subgroups = Subgroups.parse(self.target.certify_by, scores.schema)
        indices = subgroups.indices(examples.split("calibration"), scores.schema)
        return subgroups, indices[scores.rows]

"""Reads the calibration scores once, into the noisy release that all later choices use."""

import dataclasses
from typing import Annotated, Any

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
from tfdpsc.selection.calibration import noisy_counts


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Calibrator(Component):
    """Releases noisy counts of right and wrong answers for every score, as one Gaussian mechanism.

    Attributes:
        favoured: The score that gets the least noise. Another favourite later reuses this release.
        public: Whether the records come from a file that was declared public.
    """

    OUTPUTS = {"release": CalibrationRelease}
    ACTIVITY = "Calibrating"

    examples: Input[Examples]
    scores: Input[Scores]
    budget: Input[PlannedBudget]
    favoured: Annotated[str, UNCACHED]
    public: bool = False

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
        if self.public:
            charge = free(Gaussian(0.0), Reason.PUBLIC_DATA)
            facts.append(
                "the calibration split, from a file of its own: its records have NO protection"
            )
        else:
            charge = job.begin(budget.calibration, budget.insecure_seed, "calibration")

        def count_all() -> dict[str, Any]:
            (_, results), whole = scores.read(), charge.histograms()
            counts = {
                name: noisy_counts.release_counts(
                    *results[name], scores["bounds"][name], whole, share, charge.randomness
                ).to_json()
                for name, share in noisy_counts.shares(list(results), self.favoured).items()
            }
            return {"tallies": counts}

        charge.release_once(job.folders["release"] / "release.json", count_all)
        properties = {
            "names": list(scores["bounds"]),
            "nominal_rows": examples.nominal_size("calibration"),
            "public_facts": facts,
        }
        return {"release": properties}

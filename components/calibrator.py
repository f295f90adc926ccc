"""Reads the calibration scores once, into the noisy release that all later choices use."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of
from tfdpsc.components.example_gen import part_of, randomness_for
from tfdpsc.components.held_out import calibration_rows
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Input,
    Job,
    Properties,
    Takes,
)
from tfdpsc.components.scorer import scores_of
from tfdpsc.privacy.events import Gaussian, Spend
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.selection.calibration import noisy_counts


def tallies_of(artifact: Artifact) -> dict[str, noisy_counts.NoisyCounts]:
    stored = files.read_json(artifact.path / "release.json")["tallies"]
    return {name: noisy_counts.NoisyCounts.from_json(tally) for name, tally in stored.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Calibrator(Component):
    """The `favoured` score gets the least noise. Another favourite later reuses this release."""

    OUTPUTS = {"release": "CalibrationRelease"}
    ACTIVITY = "Calibrating"

    examples: Annotated[Input, Takes("Examples")]
    scores: Annotated[Input, Takes("Scores")]
    budget: Annotated[Input, Takes("Budget")]
    favoured: Annotated[str, UNCACHED]
    public: bool = False

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend | None:
        if self.public:
            return None
        budget = budget_of(artifact(self.budget))
        part = part_of(artifact(self.examples), "calibration")
        return Spend("calibration", budget.charge_for(budget.calibration), part)

    def run(self, job: Job) -> Properties:
        examples, scores = job.artifact(self.examples), job.artifact(self.scores)
        budget = budget_of(job.artifact(self.budget))
        randomness = randomness_for(budget.insecure_seed, "calibration")
        allowed = GaussianBudget.of(
            Gaussian(0.0) if self.public else budget.calibration, randomness
        )

        def tally_all() -> dict[str, Any]:
            _, results = scores_of(scores)
            tallies = {
                name: noisy_counts.release_tally(
                    *results[name], scores["bounds"][name], allowed, share, randomness
                ).to_json()
                for name, share in noisy_counts.shares(list(results), self.favoured).items()
            }
            return {"tallies": tallies}

        path, facts = job.folders["release"] / "release.json", list(examples["public_facts"])
        if self.public:
            files.write_json(path, tally_all(), files.OWNER_ONLY)
            facts.append(
                "the calibration split, from a file of its own: its records have NO protection"
            )
        else:
            job.release_once(path, tally_all)
        properties = {
            "names": list(scores["bounds"]),
            "nominal_rows": calibration_rows(examples),
            "public_facts": facts,
        }
        return {"release": properties}

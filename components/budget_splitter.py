"""Turns one (ε, δ) into a plan for each member and the noise of each release."""

import dataclasses
from typing import Annotated, Any

from tfdpsc.components.example_gen import nominal_size
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.data.discovery.noisy_schema import wanted_noise_multiplier
from tfdpsc.data.records import Declared
from tfdpsc.privacy import moments
from tfdpsc.privacy.planning.budget import Budget, split_budget
from tfdpsc.privacy.planning.tuning import plan_search
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace


def budget_of(artifact: Artifact) -> Budget:
    return Budget.from_json(artifact["budget"])


def declared_of(examples: Artifact, classes: tuple[str, ...] | None) -> Declared:
    """Returns what is public about the data, with the classes that the model fixes."""
    declared = Declared.from_json(examples["declared"])
    return dataclasses.replace(declared, classes=classes or declared.classes)


def discovery_noise_of(examples: Artifact, classes: tuple[str, ...] | None) -> float | None:
    """Returns the σ that schema discovery asks for, if anything is undeclared."""
    declared, units = declared_of(examples, classes), nominal_size(examples, "train")
    return wanted_noise_multiplier(declared, units) if declared.needs_discovery else None


@dataclasses.dataclass(frozen=True, eq=False)
class BudgetSplitter(Component):
    """Reads N and the nominal fractions, and no record. See `privacy.budget.split_budget`."""

    OUTPUTS = {"budget": "Budget"}
    ACTIVITY = "Calibrating the noise"

    examples: Annotated[Input, Takes("Examples")]
    privacy: PrivacySettings
    family: str = "imported"
    members: int = 1
    mode: str = "composed"
    statistic_share: float = 0.0
    classes: tuple[str, ...] | None = None
    space: SearchSpace | None = None
    features_to_adapt: int = 0

    def run(self, job: Job) -> Properties:
        examples = job.artifact(self.examples)
        noise, share = discovery_noise_of(examples, self.classes), 0.0
        if self.features_to_adapt:
            units = nominal_size(examples, "train")
            own = moments.wanted_noise_multiplier(self.features_to_adapt, units)
            # Gaussian releases compose by adding 1/σ². Neither may crowd the other out.
            share = min(max(noise**2 / (noise**2 + own**2), 0.3), 0.7) if noise else 1.0
            noise = min(own * share**0.5, noise * (1 - share) ** 0.5 if noise else own)
        data: dict[str, Any] = {
            "num_units": examples["num_units"],
            "train_fraction": examples["edges"]["train"][1],
            "family": self.family,
            "discovery_noise": noise,
        }
        if self.space is not None:
            budget = plan_search(self.privacy, self.space, **data)
        else:
            budget = split_budget(
                self.privacy,
                members=self.members,
                mode=self.mode,
                statistic_share=self.statistic_share,
                **data,
            )
        properties = {"budget": budget.to_json(), "family": self.family, "adaptation_share": share}
        return {"budget": properties}

"""Turns one (ε, δ) into a plan for each member and the noise of each release."""

import dataclasses
from typing import Any

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import PlannedBudget
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.data.columns import Column
from tfdpsc.data.discovery.noisy_schema import wanted_noise_multiplier
from tfdpsc.privacy import moments
from tfdpsc.privacy.budget import Budget, split_budget
from tfdpsc.privacy.families import family_of
from tfdpsc.privacy.planning import plan_search, within_grant
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace


def discovery_noise(examples: Examples, classes: tuple[str, ...] | None) -> float | None:
    """Returns the σ that schema discovery asks for, if anything is undeclared."""
    declared, units = examples.declared(classes), examples.nominal_size("train")
    return wanted_noise_multiplier(declared, units) if declared.needs_discovery else None


def _weight_of(column: Column) -> float:
    """Returns about what a column adds to a row's squared norm. A declared one is not centred."""
    if column.type == "text":
        return 1.0
    return max(1.5, len(column.knots or ()) / 3.5) if column.is_complete else 1.0


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class BudgetSplitter(Component):
    """Plans the whole model's noise. It reads N and the nominal fractions, and no record."""

    OUTPUTS = {"budget": PlannedBudget}
    ACTIVITY = "Calibrating the noise"

    examples: Input[Examples]
    privacy: PrivacySettings
    family: str = "imported"
    members: int = 1
    mode: str = "composed"
    statistic_share: float = 0.0
    classes: tuple[str, ...] | None = None
    space: SearchSpace | None = None
    features_to_adapt: int = 0

    def run(self, job: Job) -> Properties:
        examples = job.get(self.examples)
        noise, share = discovery_noise(examples, self.classes), 0.0
        if self.features_to_adapt:
            units = examples.nominal_size("train")
            own = moments.wanted_noise_multiplier(self.features_to_adapt, units)
            # Gaussian releases compose by adding 1/σ². Neither may crowd the other out.
            share = min(max(noise**2 / (noise**2 + own**2), 0.3), 0.7) if noise else 1.0
            noise = min(own * share**0.5, noise * (1 - share) ** 0.5 if noise else own)
        columns = sum(map(_weight_of, examples.declared().columns))
        has_text = any(column.type == "text" for column in examples.declared().columns)
        family = family_of(self.family, columns, has_text)
        data: dict[str, Any] = {
            "num_units": examples["num_units"],
            "train_fraction": examples["edges"]["train"][1],
            "family": family,
            "columns": columns,
            "discovery_noise": noise,
        }

        def plan(privacy: PrivacySettings) -> Budget:
            if self.space is not None:
                return plan_search(privacy, self.space, **data)
            shape: dict[str, Any] = {"members": self.members, "mode": self.mode}
            return split_budget(privacy, **data, **shape, statistic_share=self.statistic_share)

        budget = within_grant(plan, self.privacy, job.account.widest())
        properties = {"budget": budget.to_json(), "family": family, "adaptation_share": share}
        return {"budget": properties}

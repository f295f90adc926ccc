"""BudgetSplitter: plans all the noise, and pays for the undeclared schema."""

import dataclasses
import functools
from typing import Any

from tfdpsc import files
from tfdpsc.components import keys
from tfdpsc.components.artifacts import Examples, PlannedBudget, ReleasedSchema
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.model_check import describe_model
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.data.noisy_schema import discover_schema, is_likely_text, wanted_noise_multiplier
from tfdpsc.data.schema import FORMAT_VERSION, Column, Schema
from tfdpsc.errors import InputError, require_choice, require_count
from tfdpsc.privacy import moments
from tfdpsc.privacy.budget import Budget, plan_search, split_budget, within_grant
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.settings import ENSEMBLE_MODES, PrivacySettings, SearchSpace, family_of


class BudgetSplitter(StandardComponent):
    """The planner, which shares one (ε, δ) among the members, calibration and schema discovery.

        budget = BudgetSplitter(examples=examples, epsilon=3, members=5).outputs["budget"]

    Args:
        examples: The ExampleGen's.
        epsilon: The budget of all that is shipped, 3 by default.
        members: How many models it pays for. Each needs a Trainer.
        mode: `composed`, where all members see all records and share the budget; or
            `partitioned`, where each has a shard of its own and the whole budget.
        **options: The flags that fix the noise, such as `delta`, `batch_size`, `epochs` and
            `l2_norm_clip`.
    """

    OUTPUTS = {"budget": PlannedBudget}
    SETTINGS = (PrivacySettings,)
    space: SearchSpace | None = None  # Set for a search.

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        epsilon: float | None = None,
        members: int = 1,
        mode: str = "composed",
        **options: Any,
    ) -> None:
        super().__init__(epsilon=epsilon, **options)
        require_count("members", members, 100)
        require_choice("mode", mode, ENSEMBLE_MODES)
        self.examples = self._wired("examples", examples, Examples)
        self.members, self.mode = members, mode

    def plan(self, run: Run) -> None:
        """Plans the whole model's noise. That reads N and the nominal fractions, and no record."""
        method = run.training.method
        model = describe_model(run)
        run.budget = run.cached(
            keys.BUDGET,
            functools.partial(self._split, run),
            examples=run.examples,
            privacy=privacy_of(run),
            family=model["family"],
            members=self.members,
            mode=method.ensemble_mode,
            statistic_share=method.statistic_share,
            classes=run.fixed_classes,
            space=self.space,
            features_to_adapt=model["features_to_adapt"],
        )
        run.schema = discovery(run)

    def _split(self, run: Run, job: Job) -> Properties:
        examples, model, method = run.examples, run.description, run.training.method
        noise, share = discovery_noise(run), 0.0
        if model["features_to_adapt"]:
            units = examples.nominal_size("train")
            own = moments.wanted_noise_multiplier(model["features_to_adapt"], units)
            # Gaussian releases compose by adding 1/σ². Neither may crowd the other out.
            share = min(max(noise**2 / (noise**2 + own**2), 0.3), 0.7) if noise else 1.0
            noise = min(own * share**0.5, noise * (1 - share) ** 0.5 if noise else own)
        declared = examples.declared()
        columns = sum(map(_weight_of, declared.columns))
        family = family_of(model["family"], columns, declared.has_text or is_likely_text(declared))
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
            shape: dict[str, Any] = {"members": self.members, "mode": method.ensemble_mode}
            return split_budget(privacy, **data, **shape, statistic_share=method.statistic_share)

        budget = within_grant(plan, privacy_of(run), run.account.widest())
        return {"budget": {"budget": budget.to_json(), "family": family, "adaptation_share": share}}


def privacy_of(run: Run) -> PrivacySettings:
    """Returns the privacy settings with their δ filled in."""
    privacy = run.training.privacy
    privacy = dataclasses.replace(privacy, delta=privacy.delta or run.account.delta)
    return dataclasses.replace(privacy, delta=privacy.delta_for(run.examples["num_units"]))


def discovery_noise(run: Run) -> float | None:
    """Returns the σ that schema discovery asks for, if anything is undeclared."""
    declared, units = run.examples.declared(run.fixed_classes), run.examples.nominal_size("train")
    return wanted_noise_multiplier(declared, units) if declared.needs_discovery else None


def _weight_of(column: Column) -> float:
    """Returns about what a column adds to a row's squared norm. A declared one is not centred."""
    if column.type == "text":
        return 1.0
    return max(1.5, len(column.knots or ()) / 3.5) if column.is_complete else 1.0


def discovery(run: Run) -> ReleasedSchema:
    """Plans the one Gaussian release that completes the schema from the training split.

    Except in PATE, the same release also adapts the model's blank Normalization layers.
    """
    examples, budget, classes = run.examples, run.budget.budget, run.fixed_classes
    adapts = not budget.aggregation and run.description["features_to_adapt"]
    event, model = budget.discovery, run.source if adapts else None

    def numbered(schema: Schema) -> Schema:
        """Keeps each class's number in the served version, on which its clients rely."""
        served = run.served.schema.schema if run.served else schema
        is_shared = served.label_indices(schema.classes) >= 0
        if classes or not is_shared.any():
            return schema
        new = (name for name, is_old in zip(schema.classes, is_shared, strict=True) if not is_old)
        return dataclasses.replace(schema, classes=(*served.classes, *new))

    def make(job: Job) -> Properties:
        path = job.folders["schema"] / "schema.json"
        if event is None:
            files.write_json(path, numbered(examples.declared(classes).completed()).to_json())
        else:
            charge = run.begin(job, event, "schema")
            charge.release_once(path, lambda: discover(charge))
        if failure := files.read_json(path, FORMAT_VERSION).get("failure"):
            raise InputError(failure)
        facts = ["the version that was served before, with its classes"] if run.served else []
        return {"schema": {"public_facts": facts}}

    def discover(charge: Charge[Gaussian]) -> dict[str, Any]:
        whole = charge.histograms()
        train, units = examples.split("train"), examples.nominal_size("train")
        share = run.budget["adaptation_share"] if model else 0.0
        own = whole.part(1 - share) if 0 < share < 1 else whole
        try:
            declared = examples.declared(classes)
            schema = numbered(discover_schema(train, declared, own, units, charge.randomness))
            network = model.build(schema) if model else None
        except InputError as error:  # A result too: trying until it passes would not be free.
            return {"failure": str(error)}
        if network is None:
            return schema.to_json()
        from tfdpsc.training.adaptation import noisy_statistics

        paid = (whole.part(share), units, charge.randomness, run.root)
        return {**schema.to_json(), "statistics": noisy_statistics(network, train, schema, *paid)}

    spend = budget.spend("schema discovery", event, examples.part("train")) if event else None
    key = {"examples": examples, "budget": run.budget, "classes": classes, "model": model}
    return run.cached(keys.DISCOVERY, make, spend, **key)

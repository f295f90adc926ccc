"""Finds, and pays for, the classes and the column encodings that were not declared."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of, declared_of
from tfdpsc.components.example_gen import nominal_size, part_of, randomness_for, split_of
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.data.discovery.noisy_schema import discover_schema
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.histograms import GaussianBudget


def schema_of(artifact: Artifact) -> Schema:
    stored = files.read_json(artifact.path / "schema.json")
    return Schema.from_json({key: value for key, value in stored.items() if key != "statistics"})


def statistics_of(artifact: Artifact) -> list[Any] | None:
    """Returns what the model's blank Normalization layers were adapted to, if they were."""
    return files.read_json(artifact.path / "schema.json").get("statistics")


@dataclasses.dataclass(frozen=True, eq=False)
class SchemaGen(Component):
    """With a `model`, the same spend also adapts that model's blank Normalization layers."""

    OUTPUTS = {"schema": "Schema"}
    ACTIVITY = "Fixing the classes and the encoding"

    examples: Annotated[Input, Takes("Examples")]
    budget: Annotated[Input, Takes("Budget")]
    classes: tuple[str, ...] | None = None
    model: ModelSource | None = None

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend | None:
        budget = budget_of(artifact(self.budget))
        if budget.discovery is None:
            return None
        part = part_of(artifact(self.examples), "train")
        return Spend("schema discovery", budget.charge_for(budget.discovery), part)

    def run(self, job: Job) -> Properties:
        examples, budget = job.artifact(self.examples), budget_of(job.artifact(self.budget))
        randomness, event = randomness_for(budget.insecure_seed, "schema"), budget.discovery
        allowed = GaussianBudget.of(event, randomness)

        def discover() -> dict[str, Any]:
            declared, units = declared_of(examples, self.classes), nominal_size(examples, "train")
            train = split_of(examples, "train")
            share = job.artifact(self.budget)["adaptation_share"] if self.model else 0.0
            try:
                own = allowed.part(1 - share) if 0 < share < 1 else allowed
                schema = discover_schema(train, declared, own, units, randomness)
                network = self.model.build(schema) if self.model else None
            except InputError as error:  # A result too: trying until it passes would not be free.
                return {"failure": str(error)}
            if network is None:
                return schema.to_json()
            from tfdpsc.training.adaptation import noisy_statistics

            paid = (allowed.part(share), units, randomness, job.scratch)
            return {
                **schema.to_json(),
                "statistics": noisy_statistics(network, train, schema, *paid),
            }

        path = job.folders["schema"] / "schema.json"
        if event is None:
            files.write_json(path, discover())
        else:
            job.release_once(path, discover)
        if failure := files.read_json(path).get("failure"):
            raise InputError(failure)
        return {}

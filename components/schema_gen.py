"""Finds, and pays for, the classes and the column encodings that were not declared."""

import dataclasses
from typing import Any

from tfdpsc import files
from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import PlannedBudget, ReleasedSchema
from tfdpsc.components.orchestration.component import Component, Get, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.data.discovery.noisy_schema import declared_schema, discover_schema
from tfdpsc.data.schema import FORMAT_VERSION
from tfdpsc.errors import InputError
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Gaussian, Spend


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SchemaGen(Component):
    """Completes the schema from the training split, in one Gaussian release.

    Attributes:
        classes: The classes, if the model fixes them.
        model: If given, the same release also adapts its blank Normalization layers.
    """

    OUTPUTS = {"schema": ReleasedSchema}
    ACTIVITY = "Fixing the classes and the encoding"

    examples: Input[Examples]
    budget: Input[PlannedBudget]
    classes: tuple[str, ...] | None = None
    model: ModelSource | None = None

    def spend(self, get: Get) -> Spend | None:
        budget, part = get(self.budget).budget, get(self.examples).part("train")
        event = budget.discovery
        return None if event is None else budget.spend("schema discovery", event, part)

    def run(self, job: Job) -> Properties:
        budget, path = job.get(self.budget).budget, job.folders["schema"] / "schema.json"
        if budget.discovery is None:
            declared = job.get(self.examples).declared(self.classes)
            files.write_json(path, declared_schema(declared).to_json())
            return {}
        charge = job.begin(budget.discovery, budget.insecure_seed, "schema")
        charge.release_once(path, lambda: self._discover(job, charge))
        if failure := files.read_json(path, FORMAT_VERSION).get("failure"):
            raise InputError(failure)
        return {}

    def _discover(self, job: Job, charge: Charge[Gaussian]) -> dict[str, Any]:
        examples, whole = job.get(self.examples), charge.histograms()
        train, units = examples.split("train"), examples.nominal_size("train")
        share = job.get(self.budget)["adaptation_share"] if self.model else 0.0
        own = whole.part(1 - share) if 0 < share < 1 else whole
        try:
            declared = examples.declared(self.classes)
            schema = discover_schema(train, declared, own, units, charge.randomness)
            network = self.model.build(schema) if self.model else None
        except InputError as error:  # A result too: trying until it passes would not be free.
            return {"failure": str(error)}
        if network is None:
            return schema.to_json()
        from tfdpsc.training.adaptation import noisy_statistics

        paid = (whole.part(share), units, charge.randomness, job.scratch)
        return {**schema.to_json(), "statistics": noisy_statistics(network, train, schema, *paid)}

"""Blesses an export that a server can load, and that decides as the offline model does."""

import dataclasses

from tfdpsc.components.artifacts.selection import ChosenRule, Export, InfraBlessing, Methods, bless
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.method_gen import shared_selector
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class InfraValidator(Component):
    """Tries the export on made-up inputs, so that its blessing says nothing about the data."""

    OUTPUTS = {"blessing": InfraBlessing}
    ACTIVITY = "Checking the export in a fresh process"

    export: Input[Export]
    schema: Input[ReleasedSchema]
    models: tuple[Input[Model], ...]
    methods: Input[Methods]
    decision: Input[ChosenRule]

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection.rules import rule_of
        from tfdpsc.serving import validation

        selector = shared_selector(job, self.schema, self.models)
        decision = job.get(self.decision).decision
        assert decision is not None
        method = job.get(self.methods).build(selector)[decision.score]
        folder = job.get(self.export).saved_model
        problems = validation.find_problems(folder, selector, method, rule_of(decision))
        return {"blessing": bless(job.folders["blessing"], problems)}

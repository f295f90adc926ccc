"""Writes the SavedModel that rejects, with its privacy report inside."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from tfdpsc.components.artifacts.selection import ChosenRule, Export, Methods
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.method_gen import shared_selector
from tfdpsc.components.orchestration.component import UNCACHED, Component, Input, Job, Properties
from tfdpsc.privacy import report


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Exporter(Component):
    """Exports the chosen score and decision rule.

    Attributes:
        report_key: Stands for the report in the cache key. It leaves out versions and other
            folders' spends, which are no reason to ship again.
    """

    OUTPUTS = {"export": Export}
    ACTIVITY = "Exporting"
    VERSION = 2

    schema: Input[ReleasedSchema]
    models: tuple[Input[Model], ...]
    methods: Input[Methods]
    decision: Input[ChosenRule]
    privacy_report: Annotated[Mapping[str, Any], UNCACHED]
    report_key: tuple[str, ...]

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection.rules import rule_of
        from tfdpsc.serving import saved_model

        selector = shared_selector(job, self.schema, self.models)
        decision = job.get(self.decision).decision
        assert decision is not None
        method = job.get(self.methods).build(selector)[decision.score]
        folder = job.folders["export"] / Export.FOLDER
        saved_model.write_saved_model(selector, method, rule_of(decision), folder)
        report.seal(self.privacy_report, folder)
        return {}

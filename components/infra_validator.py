"""Blesses an export that a server can load, and that decides as the offline model does."""

import dataclasses
from typing import Annotated

from tfdpsc.components.exporter import SERVING_FOLDER
from tfdpsc.components.method_gen import methods_of, shared_selector
from tfdpsc.components.orchestration.artifact import bless
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.thresholder import decision_of


@dataclasses.dataclass(frozen=True, eq=False)
class InfraValidator(Component):
    """Probes with synthetic inputs only, so that the blessing says nothing about the data."""

    OUTPUTS = {"blessing": "InfraBlessing"}
    ACTIVITY = "Checking the export in a fresh process"

    export: Annotated[Input, Takes("Export")]
    schema: Annotated[Input, Takes("Schema")]
    models: Annotated[tuple[Input, ...], Takes("Model")]
    methods: Annotated[Input, Takes("Methods")]
    decision: Annotated[Input, Takes("Decision")]

    def run(self, job: Job) -> Properties:
        from tfdpsc.serving.validation import checks

        selector = shared_selector(job, self.schema, self.models)
        decision = decision_of(job.artifact(self.decision))
        assert decision is not None
        method = methods_of(job.artifact(self.methods), selector)[decision.score]
        folder = job.artifact(self.export).path / SERVING_FOLDER
        problems = checks.find_problems(folder, selector, method, decision.threshold)
        return {"blessing": bless(job.folders["blessing"], problems)}

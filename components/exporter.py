"""Writes the SavedModel that rejects, with its privacy report inside."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

from tfdpsc.components.method_gen import methods_of, shared_selector
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Input,
    Job,
    Properties,
    Takes,
)
from tfdpsc.components.thresholder import decision_of
from tfdpsc.privacy.reporting import report

SERVING_FOLDER = "Format-Serving"


@dataclasses.dataclass(frozen=True, eq=False)
class Exporter(Component):
    """`report_key` stands for the report in the cache key.

    It leaves out versions and other folders' spends, which are no reason to ship again.
    """

    OUTPUTS = {"export": "Export"}
    ACTIVITY = "Exporting"
    VERSION = 2

    schema: Annotated[Input, Takes("Schema")]
    models: Annotated[tuple[Input, ...], Takes("Model")]
    methods: Annotated[Input, Takes("Methods")]
    decision: Annotated[Input, Takes("Decision")]
    privacy_report: Annotated[Mapping[str, Any], UNCACHED]
    report_key: tuple[str, ...]

    def run(self, job: Job) -> Properties:
        from tfdpsc.serving.export import saved_model

        selector = shared_selector(job, self.schema, self.models)
        decision = decision_of(job.artifact(self.decision))
        assert decision is not None
        method = methods_of(job.artifact(self.methods), selector)[decision.score]
        folder = job.folders["export"] / SERVING_FOLDER
        saved_model.write_saved_model(selector, method, decision.threshold, folder)
        report.seal(self.privacy_report, folder)
        return {}

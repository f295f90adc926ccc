"""Ships an export that every gate has blessed, as the next version."""

import dataclasses
import secrets
from pathlib import Path
from typing import Annotated

from tfdpsc.components.exporter import SERVING_FOLDER
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.errors import UnmetError
from tfdpsc.serving.export import versions


@dataclasses.dataclass(frozen=True, eq=False)
class Pusher(Component):
    """Never cached, as the destination may have changed. The newest version is not pushed twice."""

    OUTPUTS = {"pushed": "PushedModel"}
    ACTIVITY = "Pushing"

    export: Annotated[Input, Takes("Export")]
    infra_blessing: Annotated[Input, Takes("InfraBlessing")]
    model_blessings: Annotated[tuple[Input, ...], Takes("ModelBlessing")]
    destination: str
    attempt: str = dataclasses.field(default_factory=secrets.token_hex)

    def run(self, job: Job) -> Properties:
        blessings = [job.artifact(b) for b in (*self.model_blessings, self.infra_blessing)]
        if not all(blessing["blessed"] for blessing in blessings):
            problems = (problem for blessing in blessings for problem in blessing["problems"])
            raise UnmetError(" ".join([*problems, "Nothing was pushed."]))
        export = job.artifact(self.export).path / SERVING_FOLDER
        return {"pushed": {"path": str(versions.push(export, Path(self.destination)))}}

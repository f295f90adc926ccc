"""Ships an export that every gate has blessed, as the next version."""

import dataclasses
import secrets
from pathlib import Path

from tfdpsc.components.artifacts.selection import Export, InfraBlessing, ModelBlessing, PushedModel
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.errors import UnmetError
from tfdpsc.serving import versions


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Pusher(Component):
    """Copies a blessed export to `destination`, unless it is the newest version there already.

    It is never cached, as the destination may have changed.
    """

    OUTPUTS = {"pushed": PushedModel}
    ACTIVITY = "Pushing"

    export: Input[Export]
    infra_blessing: Input[InfraBlessing]
    model_blessings: tuple[Input[ModelBlessing], ...]
    destination: str
    attempt: str = dataclasses.field(default_factory=secrets.token_hex)

    def run(self, job: Job) -> Properties:
        blessings = [*map(job.get, self.model_blessings), job.get(self.infra_blessing)]
        if not all(blessing["blessed"] for blessing in blessings):
            problems = (problem for blessing in blessings for problem in blessing["problems"])
            raise UnmetError(" ".join([*problems, "Nothing was pushed."]))
        export = job.get(self.export).saved_model
        return {"pushed": {"path": str(versions.push(export, Path(self.destination)))}}

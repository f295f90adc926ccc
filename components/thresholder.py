"""Picks the score and the threshold from the release, at no cost."""

import dataclasses
from typing import Annotated

from tfdpsc.components.calibrator import tallies_of
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.errors import UnmetError
from tfdpsc.selection import candidates
from tfdpsc.selection.calibration import threshold
from tfdpsc.selection.settings import MethodChoice, Target


def decision_of(artifact: Artifact) -> threshold.Decision | None:
    return artifact["decision"] and threshold.Decision(**artifact["decision"])


@dataclasses.dataclass(frozen=True, eq=False)
class Thresholder(Component):
    """Where the target cannot be met, `decision` is None and `problems` says why."""

    OUTPUTS = {"decision": "Decision"}
    ACTIVITY = "Choosing the threshold"

    release: Annotated[Input, Takes("CalibrationRelease")]
    method: MethodChoice
    target: Target

    def run(self, job: Job) -> Properties:
        release = job.artifact(self.release)
        names = candidates.eligible(self.method, release["names"], self.target)
        try:
            chosen = threshold.choose(
                tallies_of(release), names, self.target, release["nominal_rows"]
            )
        except UnmetError as error:
            return {"decision": {"decision": None, "score": names[0], "problems": [str(error)]}}
        found = {"decision": dataclasses.asdict(chosen), "score": chosen.score, "problems": []}
        return {"decision": found}

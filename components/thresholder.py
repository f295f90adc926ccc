"""Picks the decision rule from the release, at no cost."""

import dataclasses

from tfdpsc.components.artifacts.selection import CalibrationRelease, ChosenRule
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.errors import UnmetError
from tfdpsc.selection import candidates, rules
from tfdpsc.selection.settings import MethodChoice, Target


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Thresholder(Component):
    """Chooses the rule that meets the target. If none does, `problems` says why."""

    OUTPUTS = {"decision": ChosenRule}
    ACTIVITY = "Choosing the threshold"
    VERSION = 2

    release: Input[CalibrationRelease]
    method: MethodChoice
    target: Target

    def run(self, job: Job) -> Properties:
        release = job.get(self.release)
        names = candidates.eligible(self.method, release["names"], self.target)
        try:
            chosen = rules.choose(release.read(), self.target, names)
        except UnmetError as error:
            return {"decision": {"decision": None, "score": names[0], "problems": [str(error)]}}
        found = {"decision": dataclasses.asdict(chosen), "score": chosen.score, "problems": []}
        return {"decision": found}

"""Picks the decision rule from the release, at no cost."""

import dataclasses
from collections.abc import Sequence

from tfdpsc.components.artifacts.selection import CalibrationRelease, ChosenRule
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.errors import UnmetError
from tfdpsc.selection import candidates, class_thresholds, recalibration, threshold
from tfdpsc.selection.decision import Decision
from tfdpsc.selection.lead_counts import merged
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
            chosen = _recalibrated(self._chosen(release, names), release)
        except UnmetError as error:
            return {"decision": {"decision": None, "score": names[0], "problems": [str(error)]}}
        found = {"decision": dataclasses.asdict(chosen), "score": chosen.score, "problems": []}
        return {"decision": found}

    def _chosen(self, release: CalibrationRelease, names: Sequence[str]) -> Decision:
        if not self.target.is_by_class:
            return threshold.choose(release.counts, names, self.target, release["nominal_rows"])
        leads = release.leads
        if leads is None or not leads.covers(self.target):
            raise UnmetError(
                "An interrupted command had already made this calibration release, for another "
                "target. Run the command again to pay for one that covers this target."
            )
        return class_thresholds.choose(leads, release["names"][0], self.target)


def _recalibrated(decision: Decision, release: CalibrationRelease) -> Decision:
    """Adds Platt scaling, if the release holds two classes' leads for the chosen logits."""
    leads, names = release.leads, release["names"]
    if (
        not leads
        or len(leads.classes) > 2
        or candidates.logits_of(decision.score, names) != names[0]
    ):
        return decision
    found = recalibration.fit(merged(leads.layouts["true"]))
    return dataclasses.replace(decision, recalibration=found)

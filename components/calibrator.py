"""Calibrator: reads the calibration scores once, into the noisy release that picks the rule."""

import dataclasses
import functools
import logging
from typing import Any

from tfdpsc.components import keys, public_data
from tfdpsc.components.artifacts import (
    CalibrationRelease,
    ChosenRule,
    Examples,
    PlannedBudget,
    Scores,
)
from tfdpsc.components.cache import Properties
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Run
from tfdpsc.components.scorer import scorer_behind
from tfdpsc.components.settings import Settings
from tfdpsc.errors import InputError, UnmetError, require_choice
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Gaussian
from tfdpsc.selection import candidates, people
from tfdpsc.selection.options import choose, offered
from tfdpsc.selection.release import LabelledLogits, Release, make_release
from tfdpsc.selection.settings import LOSS_METHODS, METHODS, Target
from tfdpsc.selection.subgroups import Subgroups

_LOG = logging.getLogger(__name__)


class Calibrator(StandardComponent):
    """The chooser of the decision rule, which pays for one noisy release from calibration scores.

        decision = Calibrator(scores=scores, budget=budget, target_risk=0.1).outputs["decision"]

    Args:
        scores: Those of the calibration split.
        budget: The BudgetSplitter's.
        target_coverage: The share of inputs to answer, 0.8 by default.
        target_risk: In its place, the error rate on accepted inputs to certify.
        method: One that needs no loss of its own, such as `sctd` or `de`. By default the best.
        score_by: For a Trainer's `method`: `rejection` or `sr`.
        **options: The other flags of the target, such as `confidence` and `error_costs`.
    """

    OUTPUTS = {"decision": ChosenRule}
    SETTINGS = (Target,)

    def __init__(
        self,
        *,
        scores: Channel[Scores],
        budget: Channel[PlannedBudget],
        target_coverage: float | None = None,
        target_risk: float | None = None,
        method: str | None = None,
        score_by: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(target_coverage=target_coverage, target_risk=target_risk, **options)
        if method is not None:
            free = tuple(name for name in METHODS if name not in LOSS_METHODS)
            require_choice("The Calibrator's method", method, free)
        reason = "the budget pays for a release from the calibration split alone"
        self.scores = self._wired("scores", scores, Scores)
        self.scorer = scorer_behind(self, scores, "calibration", reason)
        self.budget = self._wired("budget", budget, PlannedBudget)
        self.method, self.score_by = method, score_by

    def plan(self, run: Run) -> None:
        """Plans the scores, the release and the rule. A stored release serves if it can."""
        settings = run.settings
        if run.holder("calibration").nominal_size("calibration") == 0:
            raise InputError(
                "There is no calibration data. Give --calibration_data, set calibration_fraction "
                "above 0 or, in Python, pass held-out data to `calibrate`."
            )
        public = public_data.public_splits(run)
        protected = {*settings.public.public} - public - {"scaling"}
        run.release = self._covering(run, "calibration" in public)
        if "calibration" in protected and _covers(exact := self._release(run, 0, True), run):
            # It is stored, so another would cost more and take nothing back.
            run.release, protected = exact, protected - {"calibration"}
            _LOG.warning(
                "This run's threshold was read without noise from a random part of the private "
                "data, whose records have NO protection. Leave --public out to calibrate it "
                "privately."
            )
        has_own_score = settings.target.is_by_class or settings.target.has_stakes
        if has_own_score and (favoured := _favoured(run)) != run.names[0]:
            _LOG.warning(
                "A target by class, subgroup or cost has a score of its own, from the logits of "
                "%s. So the score %s is not used.",
                *(run.names[0], favoured),
            )
        for split in sorted(protected):
            public_data.warn_still_protected(split)
        run.test_is_public = "test" in public
        make = functools.partial(_choose, run.release, settings, run.examples["unit"] == "person")
        key = {"release": run.release, "method": settings.method, "target": settings.target}
        run.decision = run.cached(keys.THRESHOLD, make, **key)

    def _covering(self, run: Run, is_public: bool) -> CalibrationRelease:
        """Returns the earliest release that covers the target or, if none does, the next one."""
        releases = [self._release(run, 0, is_public)]
        while len(releases) == 1 or releases[-1].is_done:
            releases.append(self._release(run, len(releases), is_public))
        for release in releases:
            if _covers(release, run):
                return release
        scores = self.scorer.plan(run, with_logits=False)
        needs_logits = not Release({}, None, 0).covers(run.settings.target, run.examples["unit"])
        lacks_logits = needs_logits and scores.is_done and not scores["schema"]
        return releases[-1] if releases[0].is_done or lacks_logits else releases[0]

    def _release(self, run: Run, number: int, is_public: bool) -> CalibrationRelease:
        """Plans one Gaussian release of counts. Each `number` is a spend of its own.

        The target and the favoured score shape it, but are not in its key: every later target that
        it covers reuses it.
        """
        examples, budget = run.holder("calibration"), run.budget.budget
        scores = self.scorer.plan(run, with_logits=number > 0)

        def make(job: Job) -> Properties:
            facts, target = list(examples["public_facts"]), run.settings.target
            units = _units(target, examples, scores)  # It may refuse, so it comes first.
            nominal = examples.nominal_size("calibration")
            if is_public:
                charge = free(Gaussian(0.0), Reason.PUBLIC_DATA)
                facts.append(
                    "the calibration split, from a file of its own: its records have NO protection"
                )
            else:
                charge = run.begin(job, budget.calibration, "calibration")

            def count_all() -> dict[str, Any]:
                results, noise = scores.read()[1], (charge.histograms(), charge.randomness)
                return make_release(
                    results, scores["bounds"], _favoured(run), units, target, nominal, *noise
                )

            charge.release_once(job.folders["release"] / "release.json", count_all)
            properties = {
                "names": list(scores["bounds"]),
                "nominal_rows": nominal,
                "public_facts": facts,
            }
            return {"release": properties}

        spend = budget.spend("calibration", budget.calibration, examples.part("calibration"))
        key = {"examples": examples, "scores": scores, "budget": run.budget, "number": number}
        return run.cached(
            keys.CALIBRATION, make, None if is_public else spend, **key, public=is_public
        )


def _favoured(run: Run) -> str:
    """Returns the score that gets the least noise."""
    return candidates.eligible(run.settings.method, run.names, run.settings.target)[0]


def _covers(release: CalibrationRelease, run: Run) -> bool:
    return release.is_done and release.read().covers(run.settings.target, run.examples["unit"])


def _units(target: Target, examples: Examples, scores: Scores) -> LabelledLogits | None:
    """Returns what the release counts about each scored row. The oldest scores hold no logits."""
    if not scores["schema"]:
        return None
    schema, subgroups, row_counts = scores.schema, None, None
    if target.certify_by or examples["unit"] == "person":
        records = examples.split("calibration")
        if target.certify_by:
            division = Subgroups.parse(target.certify_by, schema)
            subgroups = division, division.indices(records, schema)[scores.rows]
        if people.counts_rows(target, records):
            row_counts = people.row_counts(records)[scores.rows]
    logits = scores.logits(next(iter(scores["bounds"])))
    return LabelledLogits(schema.classes, logits, scores.read()[0], subgroups, row_counts)


def _choose(
    stored: CalibrationRelease, settings: Settings, has_people: bool, job: Job
) -> Properties:
    """Chooses the rule that meets the target, at no cost. If none does, `problems` says why."""
    release, target = stored.read(), settings.target
    names = candidates.eligible(settings.method, stored["names"], target)
    if has_people and not (target.certify_per or release.rows_per_person):
        _LOG.warning(
            "This model's stored calibration counts each person once, and so do its promises. "
            "--certify_per=row counts rows, and is a new spend."
        )
    result: dict[str, Any] = {"decision": None, "score": names[0], "problems": []}
    try:
        chosen = choose(release, target, names)
        result |= {"decision": dataclasses.asdict(chosen), "score": chosen.score}
    except UnmetError as error:
        result["problems"] = [str(error)]
    return {"decision": result | {"options": offered(release, target, names)}}

"""Calibrator: reads the calibration scores once, into the noisy release that picks the rule."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np

from tfdpsc.components import gate, keys, public_data
from tfdpsc.components.artifacts import CalibrationRelease, ChosenRule, PlannedBudget, Scores
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.scorer import Scorer, require_split
from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.errors import InputError, UnmetError, require_choice
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.report import TEST_FILE_FACT
from tfdpsc.selection import population
from tfdpsc.selection.choice import choose, offered
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.release import (
    LabelledLogits,
    Release,
    make_release,
    release_skill,
    skill_share,
)
from tfdpsc.selection.settings import LOSS_METHODS, METHODS, Target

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
        require_split(self, scores, "calibration", reason)
        self.budget = self._wired("budget", budget, PlannedBudget)
        self.method, self.score_by = method, score_by

    @staticmethod
    def plan(run: Run) -> None:
        """Plans the scores, the release and the rule. A stored release serves if it can."""
        settings = run.settings
        if run.holder("calibration").nominal_size("calibration") == 0:
            raise InputError(
                "There is no calibration data. Give --calibration_data, set calibration_fraction "
                "above 0 or, in Python, pass held-out data to `calibrate`."
            )
        public = public_data.public_splits(run)
        protected = {*settings.public.public} - public - {"scaling"}
        run.release = _covering(run, "calibration" in public)
        if "calibration" in protected and _covers(exact := _release(run, 0, True), run):
            # It is stored, so another would cost more and take nothing back.
            run.release, protected = exact, protected - {"calibration"}
            _LOG.warning(
                "This run's threshold was read without noise from a random part of the private "
                "data, whose records have NO protection. Leave --public out to calibrate it "
                "privately."
            )
        target = settings.target
        has_own_score = target.is_by_class or (target.has_stakes and not target.target_risk)
        if has_own_score and (favoured := _favoured(run)) != run.names[0]:
            _LOG.warning(
                "A target by class, subgroup or cost has a score of its own, from the logits of "
                "%s. So the score %s is not used.",
                *(run.names[0], favoured),
            )
        for split in sorted(protected):
            public_data.warn_still_protected(split)
        run.test_is_public = "test" in public
        make = functools.partial(_choose, run, run.release)
        key = {"release": run.release, "method": settings.method, "target": settings.target}
        run.decision = run.cached(keys.THRESHOLD, make, **key)


def plan_test(run: Run) -> None:
    """Plans the test split's noisy release. A model gets one, with its first calibration."""
    assert run.release is not None
    examples, budget, scores = run.holder("test"), run.budget.budget, Scorer.plan(run, "test")
    # All test files share a stretch of the ledger, so an update could not afford another.
    is_file = examples.has_own_test and examples["partition"] and not run.cohort
    if is_file and examples["unit"] == "person":  # Its rows must say whose they are.
        is_file = examples.split("test").groups is not None
    spend = None
    if not run.test_is_public and (is_file or examples.nominal_size("test")):
        spend = budget.spend("testing", budget.calibration, examples.part("test"))
    release = run.cached(
        keys.TEST_RELEASE,
        functools.partial(_release_of, run, "test", scores, run.test_is_public),
        spend,
        models=run.models,
        budget=run.budget,
        cohort=run.cohort,
        public_scores=scores.token if run.test_is_public else None,
    )
    is_first = not run.release.is_done or run.release["precedes_test"]
    is_due = run.test_is_public or (spend and is_first)
    run.test_release = release if release.is_done or is_due else None


def _covering(run: Run, is_public: bool) -> CalibrationRelease:
    """Returns the earliest release that covers the target or, if none does, the next one."""
    releases = [_release(run, 0, is_public)]
    while len(releases) == 1 or releases[-1].is_done:
        releases.append(_release(run, len(releases), is_public))
    for release in releases:
        if _covers(release, run):
            return release
    scores = Scorer.plan(run, "calibration", with_logits=False)
    needs_logits = not Release({}, {}, 0).covers(run.settings.target, run.examples["unit"])
    lacks_logits = needs_logits and scores.is_done and not scores["schema"]
    return releases[-1] if releases[0].is_done or lacks_logits else releases[0]


def _release(run: Run, number: int, is_public: bool) -> CalibrationRelease:
    """Plans one Gaussian release of counts. Each `number` is a spend of its own.

    The target and the favoured score shape it, but are not in its key: every later target that
    it covers reuses it.
    """
    examples, budget = run.holder("calibration"), run.budget.budget
    scores = Scorer.plan(run, "calibration", with_logits=number > 0)
    make = functools.partial(_release_of, run, "calibration", scores, is_public)
    spend = budget.spend("calibration", budget.calibration, examples.part("calibration"))
    key = {"examples": examples, "scores": scores, "budget": run.budget, "number": number}
    return run.cached(keys.CALIBRATION, make, None if is_public else spend, **key, public=is_public)


def _release_of(run: Run, split: str, scores: Scores, is_public: bool, job: Job) -> Properties:
    """Makes the one Gaussian release of a held-out split: the model's skill, and the counts."""
    examples, target, event = run.holder(split), run.settings.target, run.budget.budget.calibration
    facts = [*examples["public_facts"]] if split == "calibration" else []
    if is_file := split == "test" and examples.has_own_test:
        target = dataclasses.replace(target, certify_by=None)  # It need not have that column.
        facts += [TEST_FILE_FACT] * (not is_public)
    elif is_public:
        facts.append(
            "the calibration split, from a file of its own: its records have NO protection"
        )
    # The size of a test file is not public, and its release needs only a rough one.
    sized_like = "calibration" if is_file else split
    nominal = run.holder(sized_like).nominal_size(sized_like)
    records, incumbent = examples.split(split), gate.incumbent_of(run)
    units = _units(target, records, scores)
    if is_public:
        charge = free(Gaussian(0.0), Reason.PUBLIC_DATA)
    else:
        charge = run.begin(job, event, "testing" if split == "test" else split, split)

    def count_all() -> dict[str, Any]:
        (_, results), budget, counted, stored = scores.read(), charge.histograms(), units, {}
        if counted:
            if split == "test" and records.groups is not None:  # All its rows were scored.
                rows = _like_calibration(run, records.take(scores.rows), charge.randomness)
                results = {name: (one[rows], right[rows]) for name, (one, right) in results.items()}
                counted = dataclasses.replace(counted.take(rows), row_counts=None)
            others = gate.logits_of(incumbent, run, records)
            logits = [counted.logits, *(one[counted.rows] for one in others)]
            share = skill_share(split, budget.stddev(1.0), nominal)
            stored["skill"] = release_skill(counted.labels, logits, budget.part(share), nominal)
        noise = budget.part(budget.share_left), charge.randomness
        return stored | make_release(
            results, scores["bounds"], _favoured(run), counted, target, nominal, *noise
        )

    charge.release_once(job.folders["release"] / "release.json", count_all)
    assert run.methods is not None
    properties = {"names": list(scores["bounds"]), "nominal_rows": nominal, "public_facts": facts}
    properties |= {"methods": run.methods.token, "incumbent": gate.described(incumbent, run)}
    return {"release": properties | {"precedes_test": run.test_release is not None}}


def _like_calibration(run: Run, records: Records, randomness: Randomness) -> np.ndarray:
    """Draws at most one row of each person, so that the rows count as in the certificates."""
    assert run.release is not None
    rows, cap = splits.one_row_per_unit(records, randomness), run.release.content.rows_per_person
    return rows[randomness.uniform(len(rows)) * (cap or 1) < population.row_counts(records)[rows]]


def _favoured(run: Run) -> str:
    """Returns the score that gets the least noise."""
    return run.settings.method.eligible(run.names, run.settings.target)[0]


def _covers(release: CalibrationRelease, run: Run) -> bool:
    return release.is_done and release.content.covers(run.settings.target, run.examples["unit"])


def _units(target: Target, records: Records, scores: Scores) -> LabelledLogits | None:
    """Returns what the release counts about each scored row. The oldest scores hold no logits."""
    if not scores["schema"]:
        return None
    schema, rows, subgroups, row_counts = scores.schema, scores.rows, None, None
    if target.certify_by:
        division = Subgroups.parse(target.certify_by, schema)
        subgroups = division, division.indices(records, schema)[rows]
    if population.counts_rows(target, records):
        row_counts = population.row_counts(records)[rows]
    logits = scores.logits(next(iter(scores["bounds"])))
    return LabelledLogits(schema.classes, logits, scores.read()[0], subgroups, row_counts, rows)


def _choose(run: Run, stored: CalibrationRelease, job: Job) -> Properties:
    """Chooses the rule that meets the target, at no cost. If none does, `problems` says why."""
    release, target = stored.content, run.settings.target
    names = run.settings.method.eligible(stored["names"], target)
    if run.examples["unit"] == "person" and not (target.certify_per or release.rows_per_person):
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

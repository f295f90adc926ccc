"""Wires the second stage: from trained models to the rule that accepts or rejects."""

import dataclasses
import logging

from tfdpsc.components import held_out
from tfdpsc.components.artifacts.selection import CalibrationRelease
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.method_gen import MethodGen
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import foresight
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.thresholder import Thresholder
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.selection import candidates, rules
from tfdpsc.selection.settings import Target

_LOG = logging.getLogger(__name__)


def wire_calibration(runner: Runner, state: RunState, settings: Settings) -> RunState:
    """Wires scoring, the release and the threshold, on the state's calibration examples."""
    examples = runner.get(state.calibration_examples)
    if examples.nominal_size("calibration") == 0:
        raise InputError(
            "There is no calibration data. Give --calibration_data, set calibration_fraction above "
            "0 or, in Python, pass held-out data to `calibrate`."
        )
    if (names := candidates.with_chosen(settings.method, state.names)) != state.names:
        state = dataclasses.replace(state, names=names, methods=None)
    public_data = None
    if settings.scoring.sctd_weighting == "empirical":
        public_data = Source(str(settings.public.public_data))
    methods = (
        state.methods
        or MethodGen(
            schema=state.schema,
            models=state.models,
            names=state.names,
            loss=settings.loss,
            scoring=settings.scoring,
            public_data=public_data,
        ).outputs["methods"]
    )
    seed = settings.privacy.insecure_seed
    scorer = Scorer(
        examples=examples,
        schema=state.schema,
        models=state.models,
        methods=methods,
        split="calibration",
        insecure_seed=seed,
    )
    favoured = candidates.eligible(settings.method, state.names, settings.target)[0]
    asked, public = settings.public.public, held_out.public_splits(runner, state, settings)
    first = Calibrator(
        examples=examples,
        scores=scorer.outputs["scores"],
        budget=state.budget,
        favoured=favoured,
        public="calibration" in public,
        target=settings.target,
    )
    release = _release_for(runner, first, scorer)
    exact = dataclasses.replace(first, public=True).outputs["release"]
    if "calibration" in {*asked} - public and _covers(runner, exact, settings.target):
        # An older release made it. Another one would cost more, and take nothing back.
        release, public = exact, public | {"calibration"}
        _LOG.warning(
            "This run's threshold was read without noise from a random part of the private data, "
            "whose records have NO protection. Leave --public out to calibrate it privately."
        )
    if settings.target.is_by_class and favoured != state.names[0]:
        _LOG.warning(
            "A target by class or subgroup has a score of its own, from the logits of %s. So the "
            "score %s is not used.",
            *(state.names[0], favoured),
        )
    for split in sorted({*asked} - public - {"scaling"}):
        held_out.warn_still_protected(split)
    state = dataclasses.replace(
        state, methods=methods, release=release, test_is_public="test" in public
    )
    return wire_decision(state, settings)


def wire_decision(state: RunState, settings: Settings) -> RunState:
    """Wires a decision rule on the state's release."""
    assert state.release is not None
    thresholder = Thresholder(release=state.release, method=settings.method, target=settings.target)
    return dataclasses.replace(state, decision=thresholder.outputs["decision"])


def require_certifiable(runner: Runner, state: RunState, settings: Settings) -> None:
    """Refuses an unknown class or column, and a target for which there are too few records."""
    if state.release is not None and runner.is_cached(state.release):
        return  # Nothing is left to lose, and the release itself says what can be certified.
    noise = runner.get(state.budget).budget.calibration.noise_multiplier
    if "calibration" in held_out.public_splits(runner, state, settings):
        noise = 0.0
    examples, target = runner.get(state.calibration_examples), settings.target
    if not target.certifies:
        return
    if runner.is_cached(state.schema):
        schema = runner.get(state.schema).schema
    else:
        schema = foresight.likely_schema(
            runner.get(state.examples), runner.get(state.budget).budget, target
        )
    records, rows = examples.split("calibration"), examples.nominal_size("calibration")
    rules.rule_for(target, len(schema.classes)).require_enough(target, records, schema, rows, noise)


def _release_for(runner: Runner, first: Calibrator, scorer: Scorer) -> Input[CalibrationRelease]:
    """Returns the earliest release that covers the target or, if none does, the next one."""
    fresh = dataclasses.replace(scorer, with_logits=True).outputs["scores"]
    made = [first.outputs["release"]]
    while len(made) == 1 or runner.is_cached(made[-1]):
        made.append(dataclasses.replace(first, scores=fresh, number=len(made)).outputs["release"])
    for release in made:
        if _covers(runner, release, first.target):
            return release
    lacks_logits = runner.is_cached(first.scores) and not runner.get(first.scores).has_logits
    is_first = not runner.is_cached(made[0]) and not (lacks_logits and first.target.is_by_class)
    return made[0] if is_first else made[-1]


def _covers(runner: Runner, release: Input[CalibrationRelease], target: Target) -> bool:
    return runner.is_cached(release) and runner.get(release).read().covers(target)

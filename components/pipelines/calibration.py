"""Wires the second stage: from trained models to the rule that accepts or rejects."""

import dataclasses
import logging

from tfdpsc.components import held_out
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.method_gen import MethodGen
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.thresholder import Thresholder
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.selection import candidates
from tfdpsc.selection.calibration import threshold

_LOG = logging.getLogger(__name__)


def wire_calibration(runner: Runner, state: RunState, settings: Settings) -> RunState:
    """Wires scoring, the release and the threshold, on the state's calibration examples."""
    examples = runner.get(state.calibration_examples)
    if examples.nominal_size("calibration") == 0:
        raise InputError(
            "There is no calibration data. Give --calibration_data, set calibration_fraction above "
            "0 or, in Python, pass held-out data to `calibrate`."
        )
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
    protected, exact = (
        Calibrator(
            examples=examples,
            scores=scorer.outputs["scores"],
            budget=state.budget,
            favoured=favoured,
            public=is_public,
        )
        for is_public in (False, True)
    )
    asked, public = settings.public.public, held_out.public_splits(runner, state, settings)
    release = (exact if "calibration" in public else protected).outputs["release"]
    if "calibration" in {*asked} - public and runner.is_cached(exact.outputs["release"]):
        # An older release made it. Another one would cost more, and take nothing back.
        release, public = exact.outputs["release"], public | {"calibration"}
        _LOG.warning(
            "This run's threshold was read without noise from a random part of the private data, "
            "whose records have NO protection. Leave --public out to calibrate it privately."
        )
    for split in sorted({*asked} - public):
        held_out.warn_still_protected(split)
    held_out.warn_of_repeats(examples)
    state = dataclasses.replace(
        state, methods=methods, release=release, test_is_public="test" in public
    )
    return wire_decision(state, settings)


def wire_decision(state: RunState, settings: Settings) -> RunState:
    """Wires a threshold on the state's release."""
    assert state.release is not None
    thresholder = Thresholder(release=state.release, method=settings.method, target=settings.target)
    return dataclasses.replace(state, decision=thresholder.outputs["decision"])


def require_certifiable(runner: Runner, state: RunState, settings: Settings) -> None:
    """Refuses a target risk for which the calibration data is plainly too little."""
    noise = runner.get(state.budget).budget.calibration.noise_multiplier
    threshold.require_enough_rows(
        settings.target,
        runner.get(state.calibration_examples).nominal_size("calibration"),
        0.0 if "calibration" in held_out.public_splits(runner, state, settings) else noise,
    )

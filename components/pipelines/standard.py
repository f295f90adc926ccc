"""The standard wiring of the components, in three stages: training, calibration and shipping."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdpsc.components import held_out
from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.selection import ModelBlessing
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.exporter import Exporter
from tfdpsc.components.infra_validator import InfraValidator
from tfdpsc.components.method_gen import MethodGen
from tfdpsc.components.model_check import Description, ModelCheck
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import outputs
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.pusher import Pusher
from tfdpsc.components.schema_gen import SchemaGen
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.thresholder import Thresholder
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.tuner import Tuner
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.selection import candidates
from tfdpsc.selection.calibration import threshold

_LOG = logging.getLogger(__name__)
# Wires a training stage, as `wire_training` does.
Wire = Callable[[Runner, Source | GivenData, ModelSource, Settings], RunState]


def _example_gen(data: Source | GivenData, settings: Settings) -> Input[Examples]:
    privacy = settings.privacy
    generator = ExampleGen(
        data=data,
        fractions=settings.fractions,
        insecure_seed=privacy.insecure_seed,
        by_rank=privacy.replace_one,
    )
    return generator.outputs["examples"]


def read_examples(
    runner: Runner, data: Source | GivenData, settings: Settings
) -> tuple[Examples, PrivacySettings]:
    """Splits the data. Returns the examples, and the privacy settings with their δ filled in."""
    examples, privacy = runner.get(_example_gen(data, settings)), settings.privacy
    privacy = dataclasses.replace(privacy, delta=privacy.delta or runner.account.delta)
    return examples, dataclasses.replace(privacy, delta=privacy.delta_for(examples["num_units"]))


def check_model(
    runner: Runner, examples: Examples, model: ModelSource, settings: Settings
) -> Description:
    """Tries the model, and the choice of method, on this data."""
    method, loss = settings.method, settings.loss
    check = ModelCheck(
        examples=examples,
        model=model,
        training=method.training,
        loss=loss,
        class_weights=settings.recipe.class_weights,
    )
    description = check.description(examples, runner.get(check.outputs["description"]))
    candidates.eligible(method, description.scores, settings.target)
    return description


def wire_training(
    runner: Runner,
    data: Source | GivenData,
    model: ModelSource,
    settings: Settings,
    space: SearchSpace | None = None,
) -> RunState:
    """Runs the steps that cost nothing, and wires those that train or, given a `space`, search."""
    method, loss = settings.method, settings.loss
    model.fingerprint()  # A missing model is refused before the data is read.
    examples, privacy = read_examples(runner, data, settings)

    found = check_model(runner, examples, model, settings)
    splitter = BudgetSplitter(
        examples=examples,
        privacy=privacy,
        family=found.family,
        members=method.members(loss),
        mode=method.ensemble_mode,
        statistic_share=method.statistic_share,
        classes=found.classes,
        space=space,
        features_to_adapt=found.features_to_adapt,
    )
    budget = runner.get(splitter.outputs["budget"])
    adapted = model if found.features_to_adapt else None
    discovery = SchemaGen(examples=examples, budget=budget, classes=found.classes, model=adapted)
    state = RunState(examples, budget, discovery.outputs["schema"], (), found.scores)
    shared = trainer_arguments(state, model, settings)
    trainers = [Trainer(**shared, member=member) for member in range(method.members(loss))]
    if space is not None:
        trainers = [Tuner(**shared, learning_rates=space.learning_rates)]
    return dataclasses.replace(state, models=tuple(t.outputs["model"] for t in trainers))


def trainer_arguments(state: RunState, model: ModelSource, settings: Settings) -> dict[str, Any]:
    """Returns what every kind of `Trainer` takes."""
    return {
        "examples": state.examples,
        "schema": state.schema,
        "budget": state.budget,
        "engine": settings.recipe.engine,
        "model": model,
        "recipe": dataclasses.replace(settings.recipe, engine="auto"),
        "training": settings.method.training,
        "loss": settings.loss,
    }


def wire_with_held_out(
    wire: Wire, runner: Runner, data: Source | GivenData, model: ModelSource, settings: Settings
) -> RunState:
    """Wires a training stage such as `wire_training`, and reads any --calibration_data.

    That file takes the place of the default calibration fraction, whose records go to training.
    A training that is already paid for keeps the split that it has.
    """
    path, fractions = settings.held_out.calibration_data, settings.fractions
    if path is None:
        return wire(runner, data, model, settings)
    fractions = dataclasses.replace(
        fractions, calibration_fraction=fractions.calibration_fraction or 0.0
    )
    choices = (dataclasses.replace(settings, fractions=fractions), settings)
    known = (
        wire(runner, data, model, choice)
        for choice in choices
        if runner.is_cached(_example_gen(data, choice))
    )
    state = next((state for state in known if _is_paid_for(runner, state)), None)
    state = state or wire(runner, data, model, choices[0])
    if fractions.calibration_fraction:
        _LOG.warning("With --calibration_data, nothing reads the --calibration_fraction held out.")
    examples = held_out.wire_held_out(state.examples, data, settings)
    assert examples is not None
    return dataclasses.replace(state, held_out=runner.get(examples))


def _is_paid_for(runner: Runner, state: RunState) -> bool:
    """Whether the ledger holds a spend of these very models, whether finished or interrupted."""
    own = {entry.id for entry in runner.entries(*state.models)}
    own -= {entry.id for entry in runner.entries(state.schema)}
    return not own.isdisjoint(runner.account.own().entries)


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
    methods = MethodGen(
        schema=state.schema,
        models=state.models,
        names=state.names,
        loss=settings.loss,
        scoring=settings.scoring,
        public_data=public_data,
    ).outputs["methods"]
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


def pay_for(runner: Runner, state: RunState) -> None:
    """Reserves all that the model still has to spend, before any of it starts."""
    budget = runner.get(state.budget).budget
    runner.reserve(
        *state.ends(),
        delta=budget.delta,
        accountant=budget.accountant,
        target=budget.target_epsilon,
    )


def ship(
    runner: Runner, state: RunState, destination: Path, blessings: tuple[ModelBlessing, ...] = ()
) -> Path:
    """Exports, validates and pushes the state's decision. Returns the version's folder."""
    assert state.methods is not None and state.decision is not None
    report = outputs.privacy_report(runner, state)
    own = runner.account.own()
    key = (*sorted(own.entries), str(own.shared), *report["public"])
    parts: dict[str, Any] = {
        name: getattr(state, name) for name in ("schema", "models", "methods", "decision")
    }
    export = Exporter(**parts, privacy_report=report, report_key=key).outputs["export"]
    pusher = Pusher(
        export=export,
        infra_blessing=InfraValidator(export=export, **parts).outputs["blessing"],
        model_blessings=blessings,
        destination=str(destination),
    )
    return Path(runner.get(pusher.outputs["pushed"])["path"])


def commit(runner: Runner, state: RunState, settings: Settings, stage: str) -> RunState:
    """Wires a training up to `stage`, and pays for it. Refuses first what cannot succeed."""
    if stage != "train":
        state = wire_calibration(runner, state, settings)
        if not runner.is_cached(state.ends()[-1]):
            require_certifiable(runner, state, settings)
    pay_for(runner, state)
    return state


def finish(runner: Runner, state: RunState, settings: Settings, stage: str) -> outputs.Summary:
    """Runs a committed state up to `stage`, and fills the output folder.

    A target or a blessing that is not met is listed under `unmet`. The trained model is kept.
    """
    if stage == "train":
        return outputs.publish(runner, state, settings)
    assert state.methods is not None and state.decision is not None
    runner.get(state.decision)
    scores = Scorer(
        examples=state.examples,
        schema=state.schema,
        models=state.models,
        methods=state.methods,
        split="test",
    )
    evaluator = Evaluator(
        schema=state.schema,
        scores=scores.outputs["scores"],
        decision=state.decision,
        limits=settings.limits,
        test_is_public=state.test_is_public,
    )
    state = dataclasses.replace(
        state,
        test_scores=scores.outputs["scores"],
        evaluation=evaluator.outputs["evaluation"],
    )
    blessing = runner.get(evaluator.outputs["blessing"])
    unmet, pushed = list(blessing["problems"]), None
    if stage == "export" and not unmet:
        try:
            pushed = ship(runner, state, runner.output_dir / "serving", (blessing,))
        except UnmetError as error:
            unmet.append(str(error).removesuffix(" Nothing was pushed."))
    return outputs.publish(runner, state, settings, unmet, pushed)

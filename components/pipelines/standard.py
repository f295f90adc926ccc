"""The standard wiring of the components, in three stages: training, calibration and shipping."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

from tfdpsc.components import held_out
from tfdpsc.components.budget_splitter import BudgetSplitter, budget_of
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.exporter import Exporter
from tfdpsc.components.infra_validator import InfraValidator
from tfdpsc.components.method_gen import MethodGen
from tfdpsc.components.model_check import Description, ModelCheck
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import outputs
from tfdpsc.components.pipelines.run_state import Graph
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


def _example_gen(data: Source | GivenData, settings: Settings) -> Input:
    privacy = settings.privacy
    generator = ExampleGen(data, settings.fractions, privacy.insecure_seed, privacy.replace_one)
    return generator.outputs["examples"]


def read_examples(
    runner: Runner, data: Source | GivenData, settings: Settings
) -> tuple[Artifact, PrivacySettings]:
    """Splits the data. Returns the examples, and the privacy settings with their δ filled in."""
    examples, privacy = runner.get(_example_gen(data, settings)), settings.privacy
    privacy = dataclasses.replace(privacy, delta=privacy.delta or runner.account.delta)
    return examples, dataclasses.replace(privacy, delta=privacy.delta_for(examples["num_units"]))


def check_model(
    runner: Runner, examples: Artifact, model: ModelSource, settings: Settings
) -> Description:
    """Tries the model, and the choice of method, on this data."""
    method, loss = settings.method, settings.loss
    check = ModelCheck(examples, model, method.training, loss, settings.recipe.class_weights)
    description = check.description(examples, runner.get(check.outputs["description"]))
    candidates.eligible(method, description.scores, settings.target)
    return description


def wire_training(
    runner: Runner,
    data: Source | GivenData,
    model: ModelSource,
    settings: Settings,
    space: SearchSpace | None = None,
) -> Graph:
    """Runs the steps that cost nothing, and wires those that train or, given a `space`, search."""
    method, loss = settings.method, settings.loss
    model.fingerprint()  # A missing model is refused before the data is read.
    examples, privacy = read_examples(runner, data, settings)

    found = check_model(runner, examples, model, settings)
    names, classes, features = found.scores, found.classes, found.features_to_adapt
    splitter = BudgetSplitter(
        examples,
        privacy,
        found.family,
        method.members(loss),
        method.ensemble_mode,
        method.statistic_share,
        classes,
        space,
        features,
    )
    budget = runner.get(splitter.outputs["budget"])
    schema = SchemaGen(examples, budget, classes, model if features else None).outputs["schema"]
    recipe = dataclasses.replace(settings.recipe, engine="auto")
    shared = (
        examples,
        schema,
        budget,
        settings.recipe.engine,
        model,
        recipe,
        method.training,
        loss,
    )
    trainers = [Trainer(*shared, member) for member in range(method.members(loss))]
    if space is not None:
        trainers = [Tuner(*shared, learning_rates=space.learning_rates)]
    return Graph(examples, budget, schema, tuple(t.outputs["model"] for t in trainers), names)


def wire_with_held_out(
    wire: Callable[..., Graph], runner: Runner, data: Source, model: ModelSource, settings: Settings
) -> Graph:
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
    graph = next((graph for graph in known if _is_paid_for(runner, graph)), None)
    graph = graph or wire(runner, data, model, choices[0])
    if fractions.calibration_fraction:
        _LOG.warning("With --calibration_data, nothing reads the --calibration_fraction held out.")
    examples = held_out.wire_held_out(graph.examples, data, settings)
    assert examples is not None
    return dataclasses.replace(graph, held_out=runner.get(examples))


def _is_paid_for(runner: Runner, graph: Graph) -> bool:
    """Whether the ledger holds a spend of these very models, whether finished or interrupted."""
    own = {entry.id for entry in runner.entries(*graph.models)}
    own -= {entry.id for entry in runner.entries(graph.schema)}
    return not own.isdisjoint(runner.account.own().entries)


def wire_calibration(runner: Runner, graph: Graph, settings: Settings) -> Graph:
    """Wires scoring, the release and the threshold, on the graph's calibration examples."""
    examples = runner.get(graph.calibration_examples)
    if held_out.calibration_rows(examples) == 0:
        raise InputError(
            "There is no calibration data. Give --calibration_data, set calibration_fraction above "
            "0 or, in Python, pass held-out data to `calibrate`."
        )
    public_data = None
    if settings.scoring.sctd_weighting == "empirical":
        public_data = Source(str(settings.public.public_data))
    methods = MethodGen(
        graph.schema, graph.models, graph.names, settings.loss, settings.scoring, public_data
    ).outputs["methods"]
    seed = settings.privacy.insecure_seed
    scorer = Scorer(examples, graph.schema, graph.models, methods, "calibration", seed)
    favoured = candidates.eligible(settings.method, graph.names, settings.target)[0]
    protected, exact = (
        Calibrator(examples, scorer.outputs["scores"], graph.budget, favoured, is_public)
        for is_public in (False, True)
    )
    asked, public = settings.public.public, held_out.public_splits(runner, graph, settings)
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
    graph = dataclasses.replace(
        graph, methods=methods, release=release, test_is_public="test" in public
    )
    return wire_decision(graph, settings)


def wire_decision(graph: Graph, settings: Settings) -> Graph:
    """Wires a threshold on the graph's release."""
    assert graph.release is not None
    thresholder = Thresholder(graph.release, settings.method, settings.target)
    return dataclasses.replace(graph, decision=thresholder.outputs["decision"])


def require_certifiable(runner: Runner, graph: Graph, settings: Settings) -> None:
    """Refuses a target risk for which the calibration data is plainly too little."""
    noise = budget_of(runner.get(graph.budget)).calibration.noise_multiplier
    threshold.require_enough_rows(
        settings.target,
        held_out.calibration_rows(runner.get(graph.calibration_examples)),
        0.0 if "calibration" in held_out.public_splits(runner, graph, settings) else noise,
    )


def pay_for(runner: Runner, graph: Graph) -> None:
    """Reserves all that the graph still has to spend, before any of it starts."""
    budget = budget_of(runner.get(graph.budget))
    runner.reserve(*graph.ends(), delta=budget.delta, accountant=budget.accountant)


def ship(
    runner: Runner, graph: Graph, destination: Path, blessings: tuple[Input, ...] = ()
) -> Path:
    """Exports, validates and pushes the graph's decision. Returns the version's folder."""
    assert graph.methods is not None and graph.decision is not None
    report = outputs.privacy_report(runner, graph)
    own = runner.account.own()
    key = (*sorted(own.entries), str(own.shared), *report["public"])
    parts = (graph.schema, graph.models, graph.methods, graph.decision)
    export = Exporter(*parts, report, key).outputs["export"]
    infra_blessing = InfraValidator(export, *parts).outputs["blessing"]
    pusher = Pusher(export, infra_blessing, blessings, str(destination))
    return Path(runner.get(pusher.outputs["pushed"])["path"])


def commit(runner: Runner, graph: Graph, settings: Settings, stage: str) -> Graph:
    """Wires a training up to `stage`, and pays for it. Refuses first what cannot succeed."""
    if stage != "train":
        graph = wire_calibration(runner, graph, settings)
        if not runner.is_cached(graph.ends()[-1]):
            require_certifiable(runner, graph, settings)
    pay_for(runner, graph)
    return graph


def finish(runner: Runner, graph: Graph, settings: Settings, stage: str) -> outputs.Summary:
    """Runs a committed graph up to `stage`, and fills the output folder.

    A target or a blessing that is not met is listed under `unmet`. The trained model is kept.
    """
    if stage == "train":
        return outputs.publish(runner, graph, settings)
    assert graph.methods is not None and graph.decision is not None
    runner.get(graph.decision)
    scores = Scorer(graph.examples, graph.schema, graph.models, graph.methods, "test")
    evaluator = Evaluator(
        graph.schema,
        scores.outputs["scores"],
        graph.decision,
        settings.limits,
        graph.test_is_public,
    )
    graph = dataclasses.replace(
        graph,
        test_scores=scores.outputs["scores"],
        evaluation=evaluator.outputs["evaluation"],
    )
    blessing = runner.get(evaluator.outputs["blessing"])
    unmet, pushed = list(blessing["problems"]), None
    if stage == "export" and not unmet:
        try:
            pushed = ship(runner, graph, runner.output_dir / "serving", (blessing,))
        except UnmetError as error:
            unmet.append(str(error).removesuffix(" Nothing was pushed."))
    return outputs.publish(runner, graph, settings, unmet, pushed)

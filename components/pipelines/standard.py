"""Wires the first stage: from data to models that are trained by DP-SGD, or searched for."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.example_gen import EDITION, ExampleGen
from tfdpsc.components.model_check import Description, ModelCheck
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.schema_gen import SchemaGen
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.tuner import Tuner
from tfdpsc.data.source import Source
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.selection import candidates

Data = Source | GivenData | Examples
# Wires a training stage, as `wire_training` does.
Wire = Callable[[Runner, Data, ModelSource, Settings], RunState]


def example_gen(data: Data, settings: Settings, edition: int = EDITION) -> Input[Examples]:
    """Wires the reading and the splitting of data that is not stored yet."""
    if isinstance(data, Examples):
        return data
    privacy = settings.privacy
    declared = {"separate": data.is_separate, "scaling": "scaling" in settings.public.public}
    generator = ExampleGen(
        data=data,
        fractions=settings.fractions,
        insecure_seed=privacy.insecure_seed,
        by_rank=privacy.replace_one,
        edition=edition,
        declarations=tuple(name for name in declared if declared[name]),
    )
    return generator.outputs["examples"]


def read_examples(
    runner: Runner, data: Data, settings: Settings
) -> tuple[Examples, PrivacySettings]:
    """Splits the data. Returns the examples, and the privacy settings with their δ filled in."""
    examples, privacy = runner.get(example_gen(data, settings)), settings.privacy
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
    data: Data,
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

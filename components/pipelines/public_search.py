"""A search on labelled public data, which costs nothing. Of the private data it uses only N."""

import dataclasses
from collections.abc import Callable
from typing import Any

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.example_gen import EDITION, ExampleGen
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import pictures, standard
from tfdpsc.components.public_tuner import PublicTuner
from tfdpsc.data.source import Fractions, Source
from tfdpsc.privacy.settings import SearchSpace

Trial = dict[str, Any]


def search(
    runner: Runner,
    public: Source | GivenData,
    private: standard.Data | None,
    model: ModelSource,
    settings: Settings,
    space: SearchSpace,
    require_public: Callable[[Examples], None],
) -> list[Trial]:
    """Returns the trials, best first. `require_public` gets the private examples beforehand."""
    generator = ExampleGen(data=public, fractions=Fractions(0.2, 0.0))
    # A backbone keeps the reading that stored searches had, so that none of them runs again.
    examples = runner.get(pictures.readings(runner, generator.outputs["examples"], model)[-1])
    sized, privacy = examples, settings.privacy
    if private is not None:
        older = (standard.example_gen(private, settings, edition) for edition in range(1, EDITION))
        data = next(map(runner.get, filter(runner.is_cached, older)), private)
        sized, privacy = standard.read_examples(runner, data, settings)
    tuner = PublicTuner(
        examples=examples,
        model=model,
        privacy=privacy,
        recipe=settings.recipe,
        space=space,
        num_units=sized["num_units"],
        train_fraction=sized["edges"]["train"][1],
    )
    # The first release ignored the loss. To search again would be to train, and pay, again.
    found = tuner.outputs["trials"]
    is_older = runner.is_cached(found) and "heeds_loss" not in runner.get(found).properties
    if settings.loss.loss or (settings.loss.entropy_weight and not is_older):
        tuner = dataclasses.replace(tuner, loss=settings.loss)
    if private is not None and not runner.is_cached(tuner.outputs["trials"]):
        require_public(sized)
    return runner.get(tuner.outputs["trials"])["trials"]


def options_of(trial: Trial) -> dict[str, Any]:
    """Returns the settings that a trial had."""
    return {name: v for name, v in trial.items() if name != "accuracy" and v is not None}

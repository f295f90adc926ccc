"""Turns a script's wiring into the request that a command would make, and runs it."""

import dataclasses
import functools
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdpsc import runtime
from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.dsl import steps
from tfdpsc.components.dsl.graph import Graph
from tfdpsc.components.dsl.own import OwnComponents
from tfdpsc.components.for_python import SAME_NAMES, for_python
from tfdpsc.components.orchestration.component import Channel, Component
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings, fill, peel
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.run import Request, run_pipeline
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.progress import Progress
from tfdpsc.components.trainer import Trainer
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.training.settings import TrainingSettings

_LOG = logging.getLogger(__name__)
# How a member uses its noisy gradients. All else is checked, planned and reported once for all.
_MAY_DIFFER = ("optimizer", "learning_rate", "momentum", "schedule")


class Pipeline:
    """Runs wired components in one output folder, with the commands' checks, cache and ledger.

        Pipeline(components=[pusher], output_dir="out").run()

    A pipeline makes one model, which may be an ensemble.

    Args:
        components: In any order. Whatever they are wired to is included.
        output_dir: The folder for the model, its reports and its ledger.
        ledger: A ledger file that several output folders share.
        total_epsilon: The most that all the runs of the folder, or of the ledger, may spend
            together. Until it is given, that is the first run's epsilon.
        device: `auto`, `cpu` or `gpu`.
        distribute: `mirrored`, to train on all local GPUs.

    Raises:
        InputError: The wiring could ship what its budget does not pay for, or a setting is wrong.
    """

    @functools.partial(for_python, names=SAME_NAMES)
    def __init__(
        self,
        *,
        components: Sequence[Component],
        output_dir: str | os.PathLike[str],
        ledger: str | os.PathLike[str] | None = None,
        total_epsilon: float | None = None,
        device: str = "auto",
        distribute: str | None = None,
    ) -> None:
        if distribute == "multi_worker":
            raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
        graph = Graph(components)
        trainers = sorted(graph.all(steps.Trainer), key=lambda trainer: trainer.member)
        allowance = {"ledger": ledger and os.fspath(ledger), "total_epsilon": total_epsilon}
        devices = {"device": device, "distribute": distribute}
        data, options = peel(Source, {**_options(graph, trainers), **allowance, **devices})
        settings = Settings.of({**options, **_method(graph)})
        (splitter,) = graph.all(steps.BudgetSplitter)
        if (needed := settings.method.members(settings.loss)) != splitter.members:
            raise InputError(
                f"The method {settings.method.method} trains {needed} model(s) here, but the "
                f"BudgetSplitter has members={splitter.members}. Change either."
            )
        recipes = [fill(TrainingSettings, trainer.options) for trainer in trainers]
        self._request = Request(
            Path(output_dir).expanduser(),
            data,
            ModelSource(settings.model, trainers[0].keras_model),
            settings,
            graph.stage,
            functools.partial(_wire_training, recipes=recipes),
            additions=OwnComponents(graph),
        )

    @functools.partial(for_python, names=SAME_NAMES)
    def run(self) -> dict[str, Any]:
        """Does what is not cached, and returns what the folder's summary.json holds.

        Raises:
            InputError: The data or the model was refused.
            UnmetError: The ledger's limit, the target or a blessing was not met. Nothing is
                pushed, and whatever was paid for is kept.
        """
        runtime.require_tensorflow_backend()
        request = self._request
        chief = Chief(request.settings.distribution.group())
        with Progress() as progress:
            summary = run_pipeline(request, chief, progress)
        for warning in summary["warnings"] if request.stage != "train" else ():
            _LOG.warning("%s", warning)
        if request.stage != "train" and summary["unmet"]:
            raise UnmetError(
                " ".join([*summary["unmet"], "Nothing was pushed. The model is kept."])
            )
        return {key: value for key, value in summary.items() if key != "strict"}


def _options(graph: Graph, trainers: Sequence[steps.Trainer]) -> dict[str, Any]:
    """Gathers our components' settings. The first member's stand for the run."""
    shared = [
        {k: v for k, v in trainer.options.items() if k not in _MAY_DIFFER}
        | {"model": trainer.options.get("model", trainer.keras_model), "method": trainer.method}
        for trainer in trainers
    ]
    _require_alike("Trainers", shared, f" Members may differ only in {', '.join(_MAY_DIFFER)}.")
    _require_alike("Scorers", [scorer.options for scorer in graph.all(steps.Scorer)])
    others = (step for step in graph.all(steps.Step) if not isinstance(step, steps.Trainer))
    return {k: v for step in (*others, trainers[0]) for k, v in step.options.items()}


def _require_alike(what: str, each: Sequence[Mapping[str, Any]], note: str = "") -> None:
    names = {name for options in each for name in options}
    for name in sorted(names):
        if any(options.get(name) != each[0].get(name) for options in each):
            raise InputError(f"The {what} differ in `{name}`. Give all the very same one.{note}")


def _method(graph: Graph) -> dict[str, Any]:
    """Returns the flags that name the method and the ensemble, which three components share."""
    (splitter,), trained = graph.all(steps.BudgetSplitter), graph.all(steps.Trainer)[0].method
    calibrator = next(iter(graph.all(steps.Calibrator)), None)
    chosen = calibrator and calibrator.method
    if trained and chosen not in (None, "auto"):
        raise InputError(
            f"A model that is trained with {trained} has scores of its own. Leave the Calibrator's "
            "`method` out, and pick among them with its `score_by`."
        )
    is_ensemble = splitter.members > 1 and not trained
    return {
        "method": trained or chosen or "auto",
        "score_by": calibrator and calibrator.score_by,
        "ensemble_size": splitter.members if is_ensemble else None,
        "ensemble_mode": splitter.mode,
    }


def _wire_training(
    runner: Runner,
    data: standard.Data,
    model: ModelSource,
    settings: Settings,
    recipes: Sequence[TrainingSettings],
) -> RunState:
    """Wires the commands' training, with each member's own optimizer."""
    state, models = standard.wire_training(runner, data, model, settings), []
    for channel, recipe in zip(state.models, recipes, strict=True):
        assert isinstance(channel, Channel) and isinstance(channel.producer, Trainer)
        trainer = channel.producer
        own = dataclasses.replace(trainer.recipe, **{k: getattr(recipe, k) for k in _MAY_DIFFER})
        models.append(dataclasses.replace(trainer, recipe=own).outputs["model"])
    return dataclasses.replace(state, models=tuple(models))

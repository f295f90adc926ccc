"""Takes made-up rows the whole way, so that whatever can fail does so before the first spend.

The run's own steps are copied, wired to the stand-ins of `made_up.py`, and run in a temporary
folder with a ledger of its own. So the model, the loss, the engine, the precision and the methods
are the real ones, and nothing reaches the real ledger or a shareable file.
"""

import contextlib
import dataclasses
import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import PlannedBudget
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Channel,
    Component,
    Input,
    Job,
    Observer,
    Properties,
)
from tfdpsc.components.orchestration.folder import open_folder
from tfdpsc.components.orchestration.inputs import GivenData, GivenInputs
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import PublicData, Settings
from tfdpsc.components.pate.student import QueryGen
from tfdpsc.components.pate.teachers import TeacherTrainer
from tfdpsc.components.pipelines import calibration, made_up, shipping
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.tuner import Tuner
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Fractions
from tfdpsc.errors import InputError, UnmetError, cause_of
from tfdpsc.privacy.ledger import Terms


class NotServable(UnmetError):
    """The model trains and scores, but its export cannot be written or is not valid."""


class Rehearsed(Artifact):
    """An empty folder, which marks that a rehearsal passed."""


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rehearsal(Component):
    """Records that a rehearsal passed. No other step takes its output, so it is in no other key.

    Attributes:
        subject: The parameters of all that is rehearsed.
        perform: Rehearses in a folder, and raises if that fails.
    """

    OUTPUTS = {"passed": Rehearsed}
    ACTIVITY = "Rehearsing on made-up rows"

    examples: Input[Examples]
    subject: tuple[Any, ...]
    perform: Annotated[Callable[[Path], None], UNCACHED]

    def run(self, job: Job) -> Properties:
        with tempfile.TemporaryDirectory(dir=job.folders["passed"]) as folder:
            self.perform(Path(folder))
        return {}


def rehearse(runner: Runner, state: RunState, settings: Settings, schema: Schema) -> None:
    """Tries a training, the scores, the export and its validation. Trained models are used as is.

    Args:
        runner: The real run's. It keeps a success, and is charged nothing.
        state: The real run's.
        settings: The real run's.
        schema: The released schema or, before that is paid for, one from `made_up.schema_like`.

    Raises:
        InputError: The model cannot be trained or scored.
        NotServable: It cannot be exported.
    """
    settings = Settings(
        method=settings.method,
        loss=settings.loss,
        scoring=settings.scoring,
        public=PublicData(public_data=settings.public.public_data),
    )

    def perform(folder: Path) -> None:
        stage = _Stage()
        with _warnings_held_back(), open_folder(folder, observer=stage) as scratch:
            with stage.explaining(InputError):
                copy = _stand_in_state(runner, scratch, state, settings, schema)
                copy = calibration.wire_calibration(scratch, copy, settings)
                budget = scratch.get(copy.budget).budget
                scratch.reserve(*copy.ends(), terms=Terms(budget.delta, budget.accountant))
                assert copy.decision is not None
                scratch.get(copy.decision)
            with stage.explaining(NotServable):
                shipping.ship(scratch, copy, folder / "serving")

    subject = (settings, *(_describe(runner, model) for model in state.models))
    step = Rehearsal(examples=state.examples, subject=subject, perform=perform)
    runner.get(step.outputs["passed"])


def _describe(runner: Runner, source: Input) -> str:
    """Names an output by what made it, as the token of a step that is still to run is random."""
    if runner.is_cached(source):
        return runner.get(source).token
    assert isinstance(source, Channel)
    step = source.producer
    inputs = [_describe(runner, each) for _, each in step.inputs()]
    own = [type(step).__name__, step.parameters(), getattr(step, "engine", None)]
    return json.dumps([own, inputs], sort_keys=True, default=float)


def _stand_in_state(
    runner: Runner, scratch: Runner, state: RunState, settings: Settings, schema: Schema
) -> RunState:
    """Copies the training stage into `scratch`, with stand-ins for the records and the budget."""
    dataset = made_up.dataset(schema, runner.get(state.examples)["unit"] == "person")
    generator = ExampleGen(data=GivenData(dataset), fractions=Fractions(0.25, 0.0), insecure_seed=0)
    examples, planned = scratch.get(generator.outputs["examples"]), runner.get(state.budget)
    short = made_up.budget_like(planned.budget).to_json()
    budget = dataclasses.replace(planned, properties={**planned.properties, "budget": short})
    copies: dict[Component, Component] = {}

    def stand_in(source: Input) -> Any:
        kind = source.producer.OUTPUTS[source.key] if isinstance(source, Channel) else type(source)
        if kind in (Examples, PlannedBudget):
            return examples if kind is Examples else budget
        # A finished step is used as it is, unless it holds rows, as PATE's queries and votes do.
        if runner.is_cached(source) and source in (state.schema, *state.models):
            return dataclasses.replace(runner.get(source), spends={})
        assert isinstance(source, Channel)
        if (step := source.producer) not in copies:
            changes = _shortened(step, schema)
            for field, _ in step.inputs():
                given = getattr(step, field.name)
                is_tuple = type(given) is tuple
                changes[field.name] = tuple(map(stand_in, given)) if is_tuple else stand_in(given)
            copies[step] = dataclasses.replace(step, **changes)
        return copies[step].outputs[source.key]

    # Members differ only in their seeds, or in SelectiveNet's coverage, so one stands for all.
    count = len(state.models) if settings.method.training == "sn" else min(len(state.models), 2)
    models = (stand_in(state.models[0]),) * count
    return RunState(examples, budget, stand_in(state.schema), models, state.names)


def _shortened(step: Component, schema: Schema) -> dict[str, Any]:
    """Returns the parameters that keep a step's copy quick, and sure to give a model."""
    if isinstance(step, QueryGen):
        return {"public": GivenInputs(made_up.inputs(schema))}
    if isinstance(step, TeacherTrainer):
        voting = dataclasses.replace(step.teacher.voting, teacher_steps=made_up.STEPS)
        return {"teacher": dataclasses.replace(step.teacher, voting=voting)}
    if isinstance(step, Tuner):  # A search may hold rates that diverge.
        return {"learning_rates": tuple(sorted(step.learning_rates)[:1])}
    return {}


class _Stage(Observer):
    """Knows how far a rehearsal has come, to say where it failed."""

    activity = "Starting"

    def began(self, activity: str) -> None:
        self.activity = activity

    @contextlib.contextmanager
    def explaining(self, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The user's layers can raise anything.
            if isinstance(error, InputError | UnmetError):
                cause = str(error).removesuffix(" Nothing was pushed.")
            else:
                cause = f"{cause_of(error)} Change the model, or report this bug."
            raise kind(
                f"A rehearsal on made-up rows failed at the step {self.activity!r}. {cause}"
            ) from error


@contextlib.contextmanager
def _warnings_held_back() -> Iterator[None]:
    """What is worth saying will be said by the real run."""
    logger = logging.getLogger("tfdpsc")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)

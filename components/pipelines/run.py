"""One run of the pipeline, for the commands and for Python alike."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.orchestration.component import Observer
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner, open_folder
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import calibration, outputs, preflight, shipping, standard
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.data.source import Source


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        output_dir: The run's folder.
        stage: Where to stop: `train`, `evaluate` or `export`.
        wire: Wires the training stage.
    """

    output_dir: Path
    data: Source | GivenData
    model: ModelSource
    settings: Settings
    stage: str
    wire: standard.Wire = standard.wire_training

    @contextlib.contextmanager
    def wired(
        self, observer: Observer | None = None, chief: Chief | None = None
    ) -> Iterator[tuple[Runner, RunState]]:
        """Locks the folder, runs the steps that cost nothing, and wires the training."""
        allowance = self.settings.allowance
        with open_folder(
            self.output_dir, allowance.ledger, allowance.total_epsilon, observer, chief
        ) as runner:
            arguments = (runner, self.data, self.model, self.settings)
            yield runner, standard.wire_with_held_out(self.wire, *arguments)


def run_pipeline(
    request: Request, chief: Chief, observer: Observer | None = None
) -> outputs.Summary:
    """Does what is left to do up to the request's stage, and returns what summary.json holds."""
    with request.wired(observer, chief) as (runner, state):
        if request.stage != "train":
            state = calibration.wire_calibration(runner, state, request.settings)
        preflight.check(runner, state, request.model, request.settings)
        pay_for(runner, state)
        runner.observer.committed(runner.get(state.budget).budget)
        for member in state.models:
            runner.get(member)
        chief.dismiss()
        return shipping.finish(runner, state, request.settings, request.stage)


def pay_for(runner: Runner, state: RunState) -> None:
    """Reserves all that the model still has to spend, before any of it starts."""
    budget = runner.get(state.budget).budget
    runner.reserve(
        *state.ends(),
        delta=budget.delta,
        accountant=budget.accountant,
        target=budget.target_epsilon,
    )

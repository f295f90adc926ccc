"""One run of the pipeline, for the commands and for Python alike."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.distributed.chief import Chief
from tfdpsc.components.example_gen import EDITION
from tfdpsc.components.orchestration.component import Observer
from tfdpsc.components.orchestration.folder import open_folder
from tfdpsc.components.orchestration.inputs import GivenData, ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import (
    calibration,
    first_release,
    outputs,
    own_files,
    pictures,
    preflight,
    shipping,
    standard,
)
from tfdpsc.components.pipelines.additions import Additions
from tfdpsc.components.pipelines.finished import Finished
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.pipelines.spending import is_paid_for, pay_for, require_allowed
from tfdpsc.data.source import Source


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        output_dir: The run's folder.
        model: None where `finished` is given.
        stage: Where to stop: `train`, `evaluate` or `export`.
        wire: Wires the training stage.
        finished: The model to use as it is, so that nothing can be trained.
        earlier_test_data: The --test_data that the folder's last command had.
        additions: A launch script's own components.
    """

    output_dir: Path
    data: Source | GivenData
    model: ModelSource | None
    settings: Settings
    stage: str
    wire: standard.Wire = standard.wire_training
    finished: Finished | None = None
    earlier_test_data: str | None = None
    additions: Additions = dataclasses.field(default_factory=Additions)

    @contextlib.contextmanager
    def wired(
        self, observer: Observer | None = None, chief: Chief | None = None
    ) -> Iterator[tuple[Runner, RunState]]:
        """Locks the folder, runs the steps that cost nothing, and wires the training."""
        allowance = self.settings.allowance
        with open_folder(
            self.output_dir, allowance.ledger, allowance.total_epsilon, observer, chief
        ) as runner:
            state, has_test = self._training(runner)
            yield runner, own_files.attach(runner, state, self.data, self.settings, has_test)

    def _training(self, runner: Runner) -> tuple[RunState, bool]:
        """Also says whether the examples were read with this request's test data.

        Other test or calibration data is no reason to train again. So of the ways to have read
        this data, the one that is already paid for comes first.
        """
        if self.finished is not None:
            return self.finished.continued(self.settings), False
        assert self.model is not None
        ways = own_files.ways_to_read(self.data, self.settings, self.earlier_test_data)
        for (data, settings), edition in itertools.product(
            ways if runner.account.own().entries else (), range(EDITION, 0, -1)
        ):
            if not runner.is_cached(read := standard.example_gen(data, settings, edition)):
                continue
            for examples in filter(runner.is_cached, pictures.readings(runner, read, self.model)):
                state = self.wire(runner, runner.get(examples), self.model, settings)
                if is_paid_for(runner, state):
                    return state, data is self.data
        if isinstance(self.data, GivenData):
            first_release.refuse_frame_read_anew(runner, self.data, self.settings)
        read = standard.example_gen(self.data, ways[0][1])
        examples = pictures.readings(runner, read, self.model)[0]
        given = self.data if examples is read else runner.get(examples)
        return self.wire(runner, given, self.model, ways[0][1]), True


def run_pipeline(
    request: Request,
    chief: Chief,
    observer: Observer | None = None,
    on_commit: Callable[[Examples], None] = lambda examples: None,
) -> outputs.Summary:
    """Does what is left to do up to the request's stage, and returns what summary.json holds."""
    with request.wired(observer, chief) as (runner, state):
        if request.stage != "train":
            state = calibration.wire_calibration(runner, state, request.settings)
        if request.settings.public.public_data:
            state = own_files.with_public_data(runner, state, request.data, request.settings)
        require_allowed(runner, state, request.settings)
        request.additions.before_spending(runner, state)
        preflight.check(runner, state, request.model, request.settings, request.stage == "export")
        pay_for(runner, state, request.settings)
        on_commit(runner.get(state.examples))
        runner.observer.committed(runner.get(state.budget).budget)
        for member in state.models:
            runner.get(member)
        chief.dismiss()
        return shipping.finish(runner, state, request.settings, request.stage, request.additions)

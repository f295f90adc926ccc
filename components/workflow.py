"""The one sequence that every command, Python function and launch script runs."""

import abc
import contextlib
import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components import calibrator, checks, gate, public_data, publishing, rehearsal
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.inputs import MemoryData, MemoryInputs, ModelSource, TeacherSource
from tfdpsc.components.pate import Student, Voters, VoteSplitter
from tfdpsc.components.publishing import Summary
from tfdpsc.components.run import Observer, Run
from tfdpsc.components.settings import Settings
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.tuner import Tuner
from tfdpsc.components.workers import Chief
from tfdpsc.data.source import Source
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.ledger import Ledger
from tfdpsc.privacy.report import Privacy
from tfdpsc.privacy.settings import SearchSpace

_LOG = logging.getLogger(__name__)
_NOTHING_NEW = "The served model has had all these records already, so nothing changes."


@dataclasses.dataclass(frozen=True)
class Forecast:
    """What a dry run found.

    Attributes:
        privacy: The guarantee, the noise and the steps that the run would have.
        family: The kind of model that picks the defaults, such as `table` or `imported`.
        engine: The clipping engine.
        seconds: For training alone. 0 where the model is already trained.
        calibration_rows: The expected size of the calibration split.
        problems: What would stop the run.
        limit: The most that the folder, or its shared ledger, may spend in all.
    """

    privacy: Privacy
    family: str
    engine: str
    seconds: float
    calibration_rows: float
    problems: list[str]
    limit: float


class Workflow(abc.ABC):
    """Plan, check, reserve and execute. A subclass says where the model comes from.

    Attributes:
        stage: Where to stop: `train`, `evaluate` or `export`.
        preparations: They settle `run.training`, once the data is read.
        calibrates: Otherwise the stored rule is used.
        destination: Where to push, in place of the folder's own `serving/`.
        is_idle: Whether it has found that there is nothing to do.
    """

    calibrates, is_idle = True, False
    destination: Path | None = None
    pushed: Path | None = None
    trainers: Sequence[Trainer] = ()

    def __init__(self, folder: Path, reader: ExampleGen, settings: Settings, stage: str) -> None:
        self.folder, self.reader, self.settings, self.stage = folder, reader, settings, stage
        self.preparations: list[Callable[[Run], None]] = []
        self.extra_checks: list[checks.Check] = []

    def perform(self, observer: Observer | None = None, chief: Chief | None = None) -> Summary:
        """Does what is not cached. What was not met is listed under `unmet`."""
        with Run(self.folder, self.settings, observer, chief).locked() as run:
            if not self._plan(run):
                _LOG.warning(_NOTHING_NEW)
                self.is_idle = True
                return files.read_json(self.folder / "summary.json") | {"unmet": [], "warnings": []}
            for check in (*self.extra_checks, *checks.ALL, self._rehearse):
                checks.perform(check, run)
            checks.reserve(run)
            run.observer.committed(run.budget.budget)
            return self._execute(run)

    def forecast(self, observer: Observer) -> Forecast:
        """Plans and checks, and says what the run would do. It leaves no new folder."""
        is_new = not ((self.folder / "pipeline").exists() or Ledger.of(self.folder).read().entries)
        with (
            tempfile.TemporaryDirectory() as scratch,
            Run(Path(scratch) if is_new else self.folder, self.settings, observer).locked() as run,
        ):
            if not self._plan(run):
                raise UnmetError(_NOTHING_NEW)
            problems, budget = [], run.budget.budget
            for check in (*self.extra_checks, *checks.ALL, self._rehearse):
                try:
                    checks.perform(check, run)
                except UnmetError as error:
                    problems.append(str(error))
            total, limit = budget.epsilon, run.account.widest().limit
            with contextlib.suppress(UnmetError):
                total, limit = (after := checks.ledger_after(run)).epsilon, after.limit
            engine, seconds = rehearsal.training_time(run)
            rows = run.holder("calibration").nominal_size("calibration")
            privacy = Privacy.of(budget, budget.epsilon, total)
            return Forecast(privacy, run.budget["family"], engine, seconds, rows, problems, limit)

    @abc.abstractmethod
    def _plan_model(self, run: Run) -> bool:
        """Plans as far as `run.models`. Returns False if the served model has had all the data."""

    def _plan(self, run: Run) -> bool:
        """Runs the steps that cost nothing and that the plan depends on, and plans the others."""
        if not self._plan_model(run):
            return False
        self.reader.plan_files(run)
        if self.stage != "train":
            if self.calibrates:
                calibrator.Calibrator.plan(run)
                calibrator.plan_test(run)
            Evaluator.plan(run)
        if path := run.settings.public.public_data:
            run.has_public_data = True
            if not run.has_spent_all:
                public_data.checked_rows(run, public_data.source_like(self.reader.data, path))
        return True

    def _rehearse(self, run: Run) -> Iterable[str]:
        if not checks.is_about_to_spend(run):
            return ()
        return rehearsal.rehearse(run, self.stage == "export", self.trainers)

    def _execute(self, run: Run) -> Summary:
        for model in run.models:
            model.execution.finish()
        run.chief.dismiss()
        if not run.names:  # Teachers with no student leave no model, but only their guarantee.
            budget = run.budget.budget
            privacy = Privacy.of(budget, budget.epsilon, run.account.widest().epsilon)
            return {"schema": run.schema.schema, "privacy": privacy}
        unmet = [] if self.stage == "train" else self._judge(run)
        if self.stage == "export" and not unmet:
            try:
                self.pushed = publishing.Pusher.push(run, self.destination)
            except UnmetError as error:
                unmet.append(str(error))
        return publishing.publish(run, unmet, self.pushed)

    def _judge(self, run: Run) -> list[str]:
        """Calibrates and evaluates. Returns all that forbids a push."""
        assert run.decision is not None and run.evaluation is not None
        run.decision.execution.finish()
        stops = [*run.evaluation.sibling("blessing")["problems"]]
        # Another version may be served by now than when the blessing was stored.
        if run.rule and not run.settings.limits.push_anyway and (verdict := gate.verdict(run)):
            stops += verdict.problems
        return [*dict.fromkeys(stops), *gate.objections(run.gates, run.decision)]


class Training(Workflow):
    """The workflow that trains a model, unless the folder holds it already.

    Args:
        space: Makes it a search.
        teacher: Makes it PATE.
        queries: The public inputs of PATE's student. Without them it trains only the teachers.
    """

    def __init__(
        self,
        folder: Path,
        data: Source | MemoryData,
        source: ModelSource,
        settings: Settings,
        stage: str,
        *,
        space: SearchSpace | None = None,
        teacher: TeacherSource | None = None,
        queries: Source | MemoryInputs | None = None,
    ) -> None:
        super().__init__(folder, ExampleGen(data=data), settings, stage)
        self.source, members = source, settings.method.members(settings.loss)
        examples = self.reader.outputs["examples"]
        self.splitter = BudgetSplitter(examples=examples, members=members)
        wires: dict[str, Any] = {"examples": examples, **self.splitter.outputs}
        self.trainers = [Trainer(**wires, member=member) for member in range(members)]
        if teacher:
            self.splitter = VoteSplitter(teacher.voting, queries)
            self.trainers = [Student(teacher, queries) if queries else Voters(teacher)]
        elif space:
            self.splitter.space, self.trainers = space, [Tuner(space)]

    def _plan_model(self, run: Run) -> bool:
        run.source = self.source
        run.source.fingerprint()  # A missing model is refused before the data is read.
        for examples in self.reader.readings(run):
            run.examples, run.training = examples, run.settings
            for prepare in self.preparations:
                prepare(run)
            self.splitter.plan(run)
            run.models = tuple(trainer.plan(run) for trainer in self.trainers)
            if run.is_paid_for:
                break
        return not gate.is_superseded(run)


class Continuation(Workflow):
    """The workflow of a stored model, which cannot train.

    Args:
        data: How to read any test or calibration file.
    """

    keeps_rule = False  # Whether the stored rule stays if no new one meets the target.

    def __init__(
        self, trained: Run, settings: Settings, stage: str, data: Source | None = None
    ) -> None:
        super().__init__(trained.folder, ExampleGen(data=data or Source("")), settings, stage)
        self._trained = trained

    def _plan_model(self, run: Run) -> bool:
        graph, last = self._trained.graph(), run.manifest()
        if last and last["graph"]["models"] == graph["models"]:
            graph["gates"] = last["graph"]["gates"]  # A script may have judged it since.
        run.restore(graph)
        run.flags, before, now = self._trained.flags, self._trained.settings, run.settings
        if (before.scoring, before.public.public_data) != (now.scoring, now.public.public_data):
            run.methods = None
        return True

    def _judge(self, run: Run) -> list[str]:
        if self.keeps_rule and run.decision and (problems := run.decision["problems"]):
            run.settings = self._trained.settings
            self._plan_model(run)
            Evaluator.plan(run)
            publishing.publish(run, super()._judge(run))
            raise UnmetError(" ".join(problems))
        return super()._judge(run)

"""Pipeline: the one sequence that every command, Python function and launch script runs."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tfdpsc import files, runtime
from tfdpsc.components import checks, custom, gate, public_data, publishing, rehearsal
from tfdpsc.components.artifacts import ModelBlessing, Scores
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.component import Channel, Component
from tfdpsc.components.custom import MAY_DIFFER, ComponentGraph
from tfdpsc.components.evaluator import Evaluator
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.for_python import SAME_NAMES, for_python
from tfdpsc.components.inputs import MemoryData, MemoryInputs, ModelSource, TeacherSource
from tfdpsc.components.pate import Student, Voters, VoteSplitter
from tfdpsc.components.progress import Progress
from tfdpsc.components.pusher import Pusher
from tfdpsc.components.run import Observer, Run
from tfdpsc.components.scorer import Scorer
from tfdpsc.components.settings import Settings, fill
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.tuner import Tuner
from tfdpsc.components.update import Update, Updater, changes_in_the_world
from tfdpsc.components.workers import Chief
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.ledger import Ledger
from tfdpsc.privacy.report import Privacy
from tfdpsc.privacy.settings import SearchSpace
from tfdpsc.training.settings import TrainingSettings

_LOG = logging.getLogger(__name__)
_NOTHING_NEW = "The served model has had all these records already, so nothing changes."
_C = TypeVar("_C", bound=Component)


@dataclasses.dataclass(frozen=True)
class Forecast:
    """What a dry run found.

    Attributes:
        privacy: The guarantee, the noise and the steps that the run would have.
        family: A built-in model's name, `backbone` or `imported`.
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


class Pipeline:
    """Wired components in one output folder, with the commands' checks, cache and ledger.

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

    # What Python's functions may add or change. None of it is a public interface.
    preparations: list[Callable[[Run], None]]  # They settle `run.training`, once the data is read.
    extra_checks: list[checks.Check]
    calibrates = True  # Otherwise the stored rule is used.
    keeps_rule = False  # Whether the stored rule stays if no new one meets the target.
    pushed: Path | None = None
    is_idle = False  # Whether it has found that there is nothing to do.
    _trained: Run | None = None
    _update: Update | None = None
    _custom: Sequence[Component] = ()
    _gates: Sequence[Channel[ModelBlessing]] | None = None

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
        wiring = ComponentGraph(components)
        allowance = {"ledger": ledger and os.fspath(ledger), "total_epsilon": total_epsilon}
        settings = wiring.settings({**allowance, "device": device, "distribute": distribute})
        for component in wiring.custom:
            custom.fingerprint(component)  # What cannot be cached is refused before any training.
        for trainer in wiring.trainers:
            recipe = fill(TrainingSettings, trainer.options)
            trainer.overrides = {name: getattr(recipe, name) for name in MAY_DIFFER}
        source = ModelSource(settings.model, wiring.trainers[0].keras_model)
        self._assemble(
            Path(output_dir).expanduser(), settings, source, wiring.stage, wiring.components
        )
        self._custom, self._gates = wiring.custom, wiring.gates

    @classmethod
    def standard(
        cls,
        folder: Path,
        data: Source | MemoryData,
        source: ModelSource,
        settings: Settings,
        stage: str,
        *,
        space: SearchSpace | None = None,
        teacher: TeacherSource | None = None,
        queries: Source | MemoryInputs | None = None,
    ) -> "Pipeline":
        """Returns the pipeline of a command or a Python function. Not a public interface.

        Args:
            folder: The output folder.
            data: What to train on.
            source: The model to train.
            settings: All else that the user asked for.
            stage: Where to stop: `train`, `evaluate` or `export`.
            space: Makes it a search.
            teacher: Makes it PATE.
            queries: The public inputs of PATE's student. Without them it trains only the teachers.
        """
        reader, members = ExampleGen(data=data), settings.method.members(settings.loss)
        wires: dict[str, Any] = {"examples": reader.outputs["examples"]}
        splitter = (
            VoteSplitter(teacher.voting, queries, **wires)
            if teacher
            else BudgetSplitter(**wires, members=members)
        )
        splitter.space, wires["budget"] = space, splitter.outputs["budget"]
        trainers = [Trainer(**wires, member=member) for member in range(members)]
        if teacher:
            trainers = [Student(teacher, queries, **wires) if queries else Voters(teacher, **wires)]
        elif space:
            trainers = [Tuner(space, **wires)]
        pipeline = cls.__new__(cls)
        pipeline._assemble(folder, settings, source, stage, [reader, splitter, *trainers])
        return pipeline

    @classmethod
    def continuing(
        cls, trained: Run, settings: Settings, stage: str, data: Source | None = None
    ) -> "Pipeline":
        """Returns a pipeline that uses a stored model, and so cannot train. Not a public interface.

        `data` says how to read any test or calibration file.
        """
        source = ModelSource(settings.model)
        pipeline = cls.standard(trained.folder, data or Source(""), source, settings, stage)
        pipeline._trained = trained
        return pipeline

    @classmethod
    def updating(
        cls, update: Update, settings: Settings, stage: str, data: Source | None = None
    ) -> "Pipeline":
        """Returns the pipeline that learns from a new cohort. Not a public interface."""
        pipeline = cls.continuing(update.parent, settings, stage, data)
        pipeline.trainers = [
            Updater(
                examples=pipeline.splitter.examples, budget=pipeline.calibrator.budget, member=n
            )
            for n in range(len(update.parent.models))
        ]
        pipeline._trained, pipeline._update = None, update
        pipeline.extra_checks.append(changes_in_the_world)
        return pipeline

    def _assemble(
        self,
        folder: Path,
        settings: Settings,
        source: ModelSource,
        stage: str,
        components: Sequence[Component],
    ) -> None:
        """Takes the components, and adds the missing ones, which a rehearsal needs at any stage."""

        def one(kind: type[_C], **wires: Any) -> _C:
            wired = [each for each in components if isinstance(each, kind)]
            return wired[0] if wired else kind(**wires)

        def scores(split: str) -> Channel[Scores]:
            models = [trainer.outputs["model"] for trainer in self.trainers]
            scorer = Scorer(examples=self.splitter.examples, models=models, split=split)
            return scorer.outputs["scores"]

        self.folder, self.settings, self.source, self.stage = folder, settings, source, stage
        self.reader, self.splitter = one(ExampleGen), one(BudgetSplitter)
        trainers = (each for each in components if isinstance(each, Trainer))
        self.trainers = sorted(trainers, key=lambda trainer: trainer.member)
        budget = self.splitter.outputs["budget"]
        self.calibrator = one(Calibrator, scores=scores("calibration"), budget=budget)
        decision = self.calibrator.outputs["decision"]
        self.evaluator = one(Evaluator, scores=scores("test"), decision=decision)
        self.pusher = one(Pusher, decision=decision, blessings=())
        self.preparations, self.extra_checks = [], []

    @functools.partial(for_python, names=SAME_NAMES)
    def run(self) -> dict[str, Any]:
        """Does what is not cached, and returns what the folder's summary.json holds.

        Raises:
            InputError: The data or the model was refused.
            UnmetError: The ledger's limit, the target or a blessing was not met. Nothing is
                pushed, and whatever was paid for is kept.
        """
        runtime.require_tensorflow_backend()
        with Progress() as progress:
            summary = self.perform(progress, Chief(self.settings.distribution.group()))
        if self.stage == "train":
            return summary
        for warning in summary["warnings"]:
            _LOG.warning("%s", warning)
        if summary["unmet"]:
            raise UnmetError(
                " ".join([*summary["unmet"], "Nothing was pushed. The model is kept."])
            )
        return summary

    def perform(
        self, observer: Observer | None = None, chief: Chief | None = None
    ) -> dict[str, Any]:
        """Plans, checks, reserves and executes. What was not met is listed under `unmet`."""
        with Run(self.folder, self.settings, observer, chief).locked() as run:
            self._plan(run)
            if self.is_idle:
                _LOG.warning(_NOTHING_NEW)
                return files.read_json(self.folder / "summary.json") | {"unmet": [], "warnings": []}
            for check in self._checks():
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
            self._plan(run)
            if self.is_idle:
                raise UnmetError(_NOTHING_NEW)
            problems, budget = [], run.budget.budget
            for check in self._checks():
                try:
                    checks.perform(check, run)
                except UnmetError as error:
                    problems.append(str(error))
            total, limit = budget.epsilon, run.account.widest().limit
            with contextlib.suppress(UnmetError):
                total, limit = (after := checks.ledger_after(run)).epsilon, after.limit
            untrained = sum(not model.is_done for model in run.models)
            engine, front, each = (
                rehearsal.timings(run) if untrained else (run.models[0]["engine"], 0, 0)
            )
            rows = run.holder("calibration").nominal_size("calibration")
            privacy, family = Privacy.of(budget, budget.epsilon, total), run.budget["family"]
            return Forecast(
                privacy, family, engine, front + each * untrained, rows, problems, limit
            )

    def _plan(self, run: Run) -> None:
        """Runs the steps that cost nothing and that the plan depends on, and plans the others."""
        if self._trained:
            self._take_up(run, self._trained)
        elif not (self._plan_update if self._update else self._plan_training)(run):
            self.is_idle = True
            return
        self.reader.plan_files(run)
        if self.stage != "train":
            if self.calibrates:
                self.calibrator.plan(run)
                self.calibrator.plan_test(run, self.evaluator.scorer)
            self.evaluator.plan(run)
        if path := run.settings.public.public_data:
            run.has_public_data = True
            if not all(end.is_done for end in run.ends):
                public_data.checked_rows(run, public_data.source_like(self.reader.data, path))

    def _plan_training(self, run: Run) -> bool:
        """Returns whether the model is anything but an earlier stage of the one that is served."""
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

    def _plan_update(self, run: Run) -> bool:
        """Returns whether the cohort holds anybody whom the served model has not learned from."""
        assert self._update is not None
        if not self._update.plan(run):
            return False
        if self._update.trains:
            for prepare in self.preparations:
                prepare(run)
            self._update.plan_training(run, self.trainers)
        return not gate.is_superseded(run)

    def _take_up(self, run: Run, trained: Run) -> None:
        graph, last = trained.graph(), run.manifest()
        if last and last["graph"]["models"] == graph["models"]:
            graph["gates"] = last["graph"]["gates"]  # A script may have judged it since.
        run.restore(graph)
        run.flags, before, now = trained.flags, trained.settings, run.settings
        if (before.scoring, before.public.public_data) != (now.scoring, now.public.public_data):
            run.methods = None

    def _checks(self) -> list[checks.Check]:
        def rehearse(run: Run) -> Iterable[str]:
            return rehearsal.rehearse(self, run) if checks.is_about_to_spend(run) else ()

        return [
            *self.extra_checks,
            *checks.OF_SPENDING,
            self._early_gates,
            *checks.OF_OUTCOME,
            rehearse,
        ]

    def _early_gates(self, run: Run) -> None:
        """Lets a script's checks that need no model stop the run before it spends."""
        early = [gate for gate in self._gates or () if not custom.needs_model(gate.producer)]
        problems = list(custom.objections([custom.artifact_of(run, gate) for gate in early], None))
        if problems and not all(end.is_done for end in run.ends):
            raise UnmetError(" ".join([*problems, "This run spent nothing."]))

    def _execute(self, run: Run) -> dict[str, Any]:
        for model in run.models:
            model.execution.finish()
        run.chief.dismiss()
        if not run.names:  # Teachers with no student leave no model, but only their guarantee.
            budget, total = run.budget.budget, run.account.widest().epsilon
            return {
                "schema": run.schema.schema,
                "privacy": Privacy.of(budget, budget.epsilon, total),
            }
        unmet = [] if self.stage == "train" else self._judge(run)
        if self.stage == "export" and not unmet:
            try:
                self.pushed = self.pusher.push(run)
            except UnmetError as error:
                unmet.append(str(error))
        summary = publishing.publish(run, unmet, self.pushed)
        # Those that lead to no blessing run last, where nothing can sway what ships.
        for component in self._custom:
            custom.artifact_of(run, next(iter(component.outputs.values())))
        return summary

    def _judge(self, run: Run) -> list[str]:
        """Calibrates and evaluates. Returns all that forbids a push."""
        assert run.decision is not None
        if (problems := run.decision["problems"]) and self.keeps_rule and self._trained:
            run.settings, self.keeps_rule = self._trained.settings, False
            self._take_up(run, self._trained)
            self.evaluator.plan(run)
            publishing.publish(run, self._judge(run))
            raise UnmetError(" ".join(problems))
        blessing = self.evaluator.artifact(run, "blessing")
        if self._gates is not None:  # Otherwise the stored ones bind this command too.
            run.gates = tuple(custom.artifact_of(run, gate) for gate in self._gates)
        # Another version may be served by now than when the blessing was stored.
        verdict = None if problems or run.settings.limits.push_anyway else gate.verdict(run)
        stops = dict.fromkeys([*blessing["problems"], *(verdict.problems if verdict else ())])
        return [*stops, *custom.objections(run.gates, run.decision)]

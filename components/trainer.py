"""Trainer: trains one member with DP-SGD, or carries on where an earlier attempt stopped."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfdpsc.components import keys
from tfdpsc.components.artifacts import Examples, Model, PlannedBudget
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.workers import SharedCheckpoints, digest_of
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError, require_choice
from tfdpsc.models import stored
from tfdpsc.models.settings import BUILT_IN, ModelChoice
from tfdpsc.privacy import sampling, tf_privacy
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Plan
from tfdpsc.selection.settings import LOSS_METHODS, LossSettings
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager
from tfdpsc.training.settings import TrainingSettings

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.training.batches import TrainingData
    from tfdpsc.training.task import Task


class Trainer(StandardComponent):
    """The trainer of one member, which runs DP-SGD on the plan that the budget holds for it.

        models = [
            Trainer(examples=examples, budget=budget, member=n).outputs["model"] for n in range(5)
        ]

    Args:
        examples: The ExampleGen's.
        budget: The BudgetSplitter's.
        member: Which of the budget's members this is, from 0.
        model: A Keras model, anything that `--model` takes, or None for the data's default.
        method: `dg`, `sat` or `sn`, to train with that method's loss.
        **options: The flags of the model, the optimizer and the loss. Members may differ only in
            `optimizer`, `learning_rate`, `momentum` and `schedule`.
    """

    OUTPUTS = {"model": Model}
    STEP = keys.TRAINING
    SETTINGS = (ModelChoice, TrainingSettings, LossSettings)
    member = 0
    overrides: Mapping[str, Any] = {}  # Where its optimizer is not the run's.

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        budget: Channel[PlannedBudget],
        member: int = 0,
        model: Any = None,
        method: str | None = None,
        **options: Any,
    ) -> None:
        is_named = isinstance(model, str | os.PathLike)
        super().__init__(model=model if is_named else None, **options)
        for name in ("optimizer", "loss"):
            if not isinstance(self.options.get(name, ""), str):
                raise InputError(
                    f"Trainer({name}=...) takes a name, as --{name} does. To train with a Python "
                    "object, use `tfdpsc.fit`."
                )
        if method is not None:
            require_choice("The Trainer's method", method, LOSS_METHODS)
        self.examples = self._wired("examples", examples, Examples)
        self.budget = self._wired("budget", budget, PlannedBudget)
        self.member, self.method, self.keras_model = member, method, None if is_named else model

    def plan(self, run: Run) -> Model:
        """Plans the training, which writes `checkpoints/` and the last step's `network/`."""
        budget, part = run.budget.budget, run.examples.part("train")
        if budget.partitioned:
            part = part.shard(self.member, budget.members)
        spend = budget.spend("training", budget.plan, part)
        return run.cached(self.STEP, functools.partial(self._train, run), spend, **self._key(run))

    def rehearsed(self, schema: Schema) -> "Trainer":
        """Returns a trainer like this one that is quick, and sure to give a model."""
        return self

    def _key(self, run: Run) -> dict[str, Any]:
        settings = run.training
        return {
            "examples": run.examples,
            "schema": run.schema,
            "budget": run.budget,
            "model": run.source,
            # The engine changes no result.
            "recipe": dataclasses.replace(settings.recipe, **self.overrides, engine="auto"),
            "training": settings.method.training,
            "loss": settings.loss,
            "member": self.member,
        }

    def _train(self, run: Run, job: Job) -> Properties:
        from tfdpsc.models.network import Network
        from tfdpsc.training import loop, released_means

        budget, group = run.budget.budget, run.chief.group
        network, initial = self._initial_network(run, job), job.folders["model"] / "initial"
        charge = run.begin(job, budget.plan, f"training/{self.member}")
        own = CheckpointManager(job.folders["model"] / "checkpoints")
        task = self._task(run)
        watch = run.observer.watch(self.member, initial, run.schema.schema)

        def stops_at(checkpoint: Checkpoint) -> bool:
            run.observer.trained(self.member, checkpoint.step)
            return watch.stops_at(checkpoint)

        with run.chief.training(lambda: self._assignment(run, charge, own), initial):
            outcome = loop.train(
                network,
                self._data(run),
                task,
                charge,
                SharedCheckpoints(own.folder, group) if group.size > 1 else own,
                epoch_key=f"{run.examples.secret}/epochs/{job.token}",
                group=group,
                copy=lambda: Network.load(initial).head,
                stops_at=stops_at,
            )
        found = vars(outcome) | watch.conclude(network, own) | {"replicas": group.replicas}
        released_means.warn_of_hidden(own.class_shares())
        return {"model": self._finished(run, network, task, budget.plan, own, found)}

    def _task(self, run: Run) -> "Task":
        from tfdpsc.selection import losses
        from tfdpsc.training.task import Task

        objective = functools.partial(
            losses.make_objective, run.training.method.training, run.training.loss, self.member
        )
        settings = dataclasses.replace(run.training.recipe, **self.overrides)
        return Task(settings, run.budget["family"], objective)

    def _data(self, run: Run) -> "TrainingData":
        """Returns the training split or, in a cluster, the chief's share of it."""
        from tfdpsc.training.batches import TrainingData

        examples, schema, workers = run.examples, run.schema, run.chief.group.size

        def read() -> TrainingData:
            records, positions = examples.split("train"), examples.train_positions
            if workers > 1:
                is_own = sampling.worker_of(positions, workers) == 0
                records, positions = records.take(is_own), positions[is_own]
            return TrainingData(records, schema.schema, run.root, positions)

        return run.shared(schema.token, read)

    def _initial_network(self, run: Run, job: Job) -> "Network":
        """Builds the network once: checkpoints fit only the frozen weights they grew up with."""
        from tfdpsc.models.network import Network

        folder, schema = job.folders["model"] / "initial", run.schema
        if not (folder / "network.json").exists():
            network = run.source.to_train(
                schema.schema, run.training.method.training, self.member, schema.statistics
            )
            network.save(folder, shipped=False)
            family = run.source.family(schema.schema.kind, schema.schema.input_shape)
            if family in BUILT_IN and not run.budget.budget.search:
                return network
        # A loaded model may save other bytes than a new one, and so mark a search's first trial.
        return Network.load(folder)

    def _finished(
        self,
        run: Run,
        network: "Network",
        task: "Task",
        plan: Plan,
        checkpoints: CheckpointManager,
        outcome: dict[str, Any],
    ) -> dict[str, Any]:
        """Saves the network beside its checkpoints, and returns the model's properties."""
        from tfdpsc.training import devices

        network.save(folder := checkpoints.folder.with_name("network"))
        if run.budget.budget.private:
            spends = [spend.to_json() for spend in run.models[self.member].spends.values()]
            stored.write_record(folder, stored.read_record(folder) | {"spends": spends})
        return {
            **outcome,
            "device": devices.holding(network.head),
            "plan": dataclasses.asdict(plan),
            "checkpoints": [step for step in checkpoints.steps() if checkpoints.load(step)],
            "recipe": dataclasses.asdict(task.completed(plan, network)),
            "optimizer_library": tf_privacy.NAME if tf_privacy.is_installed() else "Keras",
            "public_facts": [*run.source.public_facts(network), *outcome.get("public_facts", ())],
        }

    def _assignment(
        self, run: Run, charge: Charge[Plan], checkpoints: CheckpointManager
    ) -> dict[str, Any]:
        """What other workers need beside their flags, their data and the initial network."""
        examples = run.examples
        return {
            "key": examples.secret,
            "train_edge": examples.part("train").high,
            "positions": digest_of(examples.train_positions),
            "part": dataclasses.asdict(charge.part),
            "schema": run.schema.schema.to_json(),
            "plan": dataclasses.asdict(charge.mechanism),
            "family": run.budget["family"],
            "member": self.member,
            "released": max([charge.meter.released(), *checkpoints.steps()]),
        }

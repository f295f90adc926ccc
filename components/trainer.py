"""Trains one member with DP-SGD, or carries on where an earlier attempt stopped."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Annotated, Any

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import Model, PlannedBudget, ReleasedSchema
from tfdpsc.components.distributed.chief import digest_of
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Get,
    Input,
    Job,
    Properties,
)
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.privacy import sampling, tf_privacy
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.plan import Plan
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.shared_checkpoints import SharedCheckpoints

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.training.run import Task, TrainingData


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trainer(Component):
    """Runs the budget's plan on the training split, or on this member's shard of it.

    It writes `checkpoints/`, and `network/` with the last step's weights.

    Attributes:
        engine: Stands in for the one in `recipe`, since it changes no result.
        recipe: The optimizer and the checkpoints.
        training: `plain`, `ensemble`, or the method whose loss is used.
    """

    OUTPUTS = {"model": Model}
    ACTIVITY = "Preparing to train"

    examples: Input[Examples]
    schema: Input[ReleasedSchema]
    budget: Input[PlannedBudget]
    engine: Annotated[str, UNCACHED]
    model: ModelSource
    recipe: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    training: str = "plain"
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    member: int = 0

    def spend(self, get: Get) -> Spend | None:
        budget, part = get(self.budget).budget, get(self.examples).part("train")
        if budget.partitioned:
            part = part.shard(self.member, budget.members)
        return budget.spend("training", budget.plan, part)

    def run(self, job: Job) -> Properties:
        from tfdpsc.models.network import Network
        from tfdpsc.training import released_means, run

        budget, group = job.get(self.budget).budget, job.chief.group
        network, initial = self._initial_network(job), job.folders["model"] / "initial"
        charge = job.begin(budget.plan, budget.insecure_seed, f"training/{self.member}")
        own = CheckpointManager(job.folders["model"] / "checkpoints")
        task = self._task(job)
        watch = job.observer.watch(self.member, initial, job.get(self.schema).schema)

        def stops_at(checkpoint: Checkpoint) -> bool:
            job.observer.trained(self.member, checkpoint.step)
            return watch.stops_at(checkpoint)

        with job.chief.training(lambda: self._assignment(job, charge, own), initial):
            outcome = run.train(
                network,
                self._data(job),
                task,
                charge,
                SharedCheckpoints(own.folder, group) if group.size > 1 else own,
                epoch_key=f"{job.get(self.examples).secret}/epochs/{job.token}",
                group=group,
                copy=lambda: Network.load(initial).head,
                stops_at=stops_at,
            )
        found = vars(outcome) | watch.conclude(network, own) | {"replicas": group.replicas}
        released_means.warn_of_hidden(run.class_shares(own))
        return {"model": self._finished(network, task, budget.plan, own, found)}

    def _task(self, job: Job) -> "Task":
        from tfdpsc.selection import losses
        from tfdpsc.training.task import Task

        objective = functools.partial(losses.make_objective, self.training, self.loss, self.member)
        settings = dataclasses.replace(self.recipe, engine=self.engine)
        return Task(settings, job.get(self.budget)["family"], objective)

    def _data(self, job: Job) -> "TrainingData":
        """Returns the training split or, in a cluster, the chief's share of it."""
        from tfdpsc.training.run import TrainingData

        examples, schema, workers = (
            job.get(self.examples),
            job.get(self.schema),
            job.chief.group.size,
        )

        def read() -> TrainingData:
            records, positions = examples.split("train"), examples.train_positions
            if workers > 1:
                is_own = sampling.worker_of(positions, workers) == 0
                records, positions = records.take(is_own), positions[is_own]
            return TrainingData(records, schema.schema, job.scratch, positions)

        return job.shared("large", (schema.token, self.model), read)

    def _initial_network(self, job: Job) -> "Network":
        """Builds the network once: checkpoints fit only the frozen weights they grew up with."""
        from tfdpsc.models.network import Network

        folder, schema = job.folders["model"] / "initial", job.get(self.schema)
        if not (folder / "network.json").exists():
            self.model.to_train(schema.schema, self.training, self.member, schema.statistics).save(
                folder
            )
        # A loaded model saves other bytes than a new one, which would mark a search's first trial.
        return Network.load(folder)

    def _finished(
        self,
        network: "Network",
        task: "Task",
        plan: Plan,
        checkpoints: CheckpointManager,
        outcome: dict[str, Any],
    ) -> dict[str, Any]:
        """Saves the network beside its checkpoints, and returns the model's properties."""
        from tfdpsc.training import devices

        network.save(checkpoints.folder.with_name("network"))
        return {
            **outcome,
            "device": devices.holding(network.head),
            "plan": dataclasses.asdict(plan),
            "checkpoints": [step for step in checkpoints.steps() if checkpoints.load(step)],
            "recipe": dataclasses.asdict(task.completed(plan, network)),
            "optimizer_library": tf_privacy.NAME if tf_privacy.is_installed() else "Keras",
            "public_facts": [*self.model.public_facts(network), *outcome.get("public_facts", ())],
        }

    def _assignment(
        self, job: Job, charge: Charge[Plan], checkpoints: CheckpointManager
    ) -> dict[str, Any]:
        """What other workers need beside their flags, their data and the initial network."""
        examples = job.get(self.examples)
        return {
            "key": examples.secret,
            "train_edge": examples.part("train").high,
            "positions": digest_of(examples.train_positions),
            "part": dataclasses.asdict(charge.part),
            "schema": job.get(self.schema).schema.to_json(),
            "plan": dataclasses.asdict(charge.mechanism),
            "family": job.get(self.budget)["family"],
            "member": self.member,
            "released": max([charge.meter.released(), *checkpoints.steps()]),
        }

"""Trains one member with DP-SGD, or carries on where an earlier attempt stopped."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from tfdpsc.components.budget_splitter import budget_of
from tfdpsc.components.distributed.chief import digest_of, is_in_share
from tfdpsc.components.example_gen import (
    part_of,
    randomness_for,
    secret_of,
    split_of,
    train_positions,
)
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Input,
    Job,
    Properties,
    Takes,
)
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.schema_gen import schema_of, statistics_of
from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.privacy.events import Part, Spend
from tfdpsc.privacy.plan import Plan
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.distributed.checkpoints import SharedCheckpoints
from tfdpsc.training.settings import TrainingSettings

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.selection.methods.trained_model import Member
    from tfdpsc.training.batches import Units
    from tfdpsc.training.clipping.engines import RowSource
    from tfdpsc.training.loop import Outcome


def network_of(model: Artifact, shipped: bool = False) -> "Network":
    from tfdpsc.models.network import Network

    return Network.load(model.path / "network", shipped=shipped)


def member_of(model: Artifact) -> "Member":
    """Loads a finished model with exactly the checkpoints that it had when it finished."""
    from tfdpsc.selection.methods.trained_model import Member

    manager, checkpoints = CheckpointManager(model.path / "checkpoints"), []
    for step in model["checkpoints"]:
        if (checkpoint := manager.load(step)) is None:
            raise InputError(
                f"The checkpoint of step {step} in {manager.folder} is damaged or missing. "
                f"Restore it from a backup, or delete {model.path} to train, and pay, again."
            )
        checkpoints.append(checkpoint)
    return Member(network_of(model, shipped=True), checkpoints)


def units_of(
    features: "RowSource",
    records: Records,
    positions: np.ndarray,
    part: Part,
    schema: Schema,
    recipe: TrainingSettings,
) -> "Units":
    """Returns the units whose positions lie in `part`."""
    from tfdpsc.training.batches import Units

    assert records.labels is not None
    class_weights, given = np.ones(len(schema.classes)), recipe.weight_by_class()
    for index, weight in zip(schema.label_indices(list(given)), given.values(), strict=True):
        if index >= 0:
            class_weights[index] = weight
    return Units(
        features,
        schema.label_indices(records.labels),
        class_weights,
        splits.unit_index(records),
        1 if records.groups is None else recipe.max_rows_per_group,
        np.flatnonzero((part.low <= positions) & (positions < part.high)),
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Trainer(Component):
    """Writes `checkpoints/`, and `network/` with the last step's weights."""

    OUTPUTS = {"model": "Model"}
    ACTIVITY = "Preparing to train"

    examples: Annotated[Input, Takes("Examples")]
    schema: Annotated[Input, Takes("Schema")]
    budget: Annotated[Input, Takes("Budget")]
    engine: Annotated[str, UNCACHED]
    model: ModelSource
    recipe: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    training: str = "plain"
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    member: int = 0

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend:
        budget, part = budget_of(artifact(self.budget)), part_of(artifact(self.examples), "train")
        if budget.partitioned:
            part = part.shard(self.member, budget.members)
        return Spend("training", budget.charge_for(budget.plan.event), part)

    def run(self, job: Job) -> Properties:
        from tfdpsc.models.network import Network
        from tfdpsc.selection.methods import registry
        from tfdpsc.training import loop

        folder, schema = job.folders["model"], schema_of(job.artifact(self.schema))
        budget, team = budget_of(job.artifact(self.budget)), job.chief.team
        network = self._initial_network(job, schema)
        own = checkpoints = CheckpointManager(folder / "checkpoints")
        if team.size > 1:
            checkpoints = SharedCheckpoints(own.folder, team)
        with job.chief.training(self._assignment(job, schema, own), folder / "initial"):
            units = self._units(job, network, schema, self.spend(job.artifact).part)
            recipe = self._completed(job, self.recipe, budget.plan, units)
            outcome = loop.train(
                network.head,
                units,
                registry.make_objective(
                    self.training, self.loss, self.member, network.num_classes, len(units.labels)
                ),
                budget.plan,
                recipe,
                checkpoints,
                job,
                randomness_for(budget.insecure_seed, f"training/{self.member}"),
                lambda step: job.observer.trained(self.member, step),
                f"{secret_of(job.artifact(self.examples))}/epochs/{job.token}",
                team,
                lambda: Network.load(folder / "initial").head,
            )
        network.save(folder / "network")
        return {"model": self._properties(outcome, own, budget.plan, recipe)}

    def _assignment(
        self, job: Job, schema: Schema, checkpoints: CheckpointManager
    ) -> dict[str, Any]:
        """What other workers need beside their flags, their data and the initial network."""
        examples, budget = job.artifact(self.examples), job.artifact(self.budget)
        return {
            "key": secret_of(examples),
            "train_edge": part_of(examples, "train").high,
            "positions": digest_of(train_positions(examples)) if job.chief.team.size > 1 else None,
            "part": dataclasses.asdict(self.spend(job.artifact).part),
            "schema": schema.to_json(),
            "plan": dataclasses.asdict(budget_of(budget).plan),
            "family": budget["family"],
            "member": self.member,
            "released": max([job.released(), *checkpoints.steps()]),
        }

    def _completed(
        self, job: Job, recipe: TrainingSettings, plan: Plan, units: "Units"
    ) -> TrainingSettings:
        family, num_features = (
            job.artifact(self.budget)["family"],
            math.prod(units.features.shape[1:]),
        )
        return dataclasses.replace(recipe, engine=self.engine).completed(plan, family, num_features)

    def _properties(
        self,
        outcome: "Outcome",
        checkpoints: CheckpointManager,
        plan: Plan,
        recipe: TrainingSettings,
    ) -> dict[str, Any]:
        return {
            **dataclasses.asdict(outcome),
            "plan": dataclasses.asdict(plan),
            "checkpoints": [step for step in checkpoints.steps() if checkpoints.load(step)],
            "recipe": dataclasses.asdict(recipe),
            "public_facts": list(self.model.public_facts()),
        }

    def _initial_network(self, job: Job, schema: Schema) -> "Network":
        """Builds the network once: checkpoints fit only the frozen weights they grew up with."""
        from tfdpsc.models.network import Network
        from tfdpsc.selection.methods import registry
        from tfdpsc.training import adaptation

        folder = job.folders["model"] / "initial"
        if not (folder / "network.json").exists():
            network = self.model.build(schema, self.member)
            if statistics := statistics_of(job.artifact(self.schema)):
                adaptation.assign(network, statistics)
            if count := registry.extra_outputs(self.training, network.num_classes):
                network = network.with_extra_outputs(count, self.model.choice.seed)
            network.save(folder)
        # A loaded model saves other bytes than a new one, which would mark a search's first trial.
        return Network.load(folder)

    def _units(self, job: Job, network: "Network", schema: Schema, part: Part) -> "Units":
        from tfdpsc.models.input_spec import frozen_fingerprint
        from tfdpsc.training.features import compute_features

        examples, team = job.artifact(self.examples), job.chief.team
        records, positions = split_of(examples, "train"), train_positions(examples)
        if team.size > 1:
            is_own = is_in_share(positions, team)
            records, positions = records.take(is_own), positions[is_own]
        key = (
            job.artifact(self.schema).token,
            self.model,
            frozen_fingerprint(network.frozen_features),
        )
        features = job.shared(
            "large",
            key,
            lambda: compute_features(network.frozen_features, records, schema, job.scratch),
        )
        return units_of(features, records, positions, part, schema, self.recipe)

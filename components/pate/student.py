"""PATE's steps on the public data: checking it, choosing the queries, and training the student."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of
from tfdpsc.components.example_gen import randomness_for, split_of
from tfdpsc.components.held_out import hashed_splits
from tfdpsc.components.model_check import exact_schema
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.inputs import GivenInputs, ModelSource
from tfdpsc.components.pate.teachers import aggregation_of
from tfdpsc.components.schema_gen import schema_of
from tfdpsc.components.trainer import Trainer, units_of
from tfdpsc.data.overlap import Rows
from tfdpsc.data.records import Records, load_records, save_records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source, read_for_prediction, records_from_memory
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.pate import ABSTAINS
from tfdpsc.training.checkpoints import CheckpointManager

_FEWEST_ROWS, _MOST_ROWS = 20, 200_000


def _read(public: Source | GivenInputs, schema: Schema, scratch: Path) -> Records:
    """Drops any labels: the student must learn from the teachers alone."""
    if isinstance(public, GivenInputs):
        return records_from_memory(public.x, None, schema)
    notation = {n: getattr(public, n) for n in ("header", "decimal", "date_order", "sheet")}
    return Records(read_for_prediction(public.data, schema, scratch, **notation).x)


@dataclasses.dataclass(frozen=True, eq=False)
class PublicCheck(Component):
    """Counts the public rows, and refuses them before anything is spent if they cannot serve."""

    OUTPUTS = {"description": "PublicDescription"}
    ACTIVITY = "Checking the public data"

    examples: Annotated[Input, Takes("Examples")]
    public: Source | GivenInputs
    held_out: Annotated[tuple[Input, ...], Takes("Examples")] = ()

    def run(self, job: Job) -> Properties:
        examples = job.artifact(self.examples)
        records = _read(self.public, exact_schema(examples), job.scratch)
        if not _FEWEST_ROWS <= len(records) <= _MOST_ROWS:
            raise InputError(
                f"The public data has {len(records):,} rows. Give from {_FEWEST_ROWS} to "
                f"{_MOST_ROWS:,}: a few thousand are enough."
            )
        private = [split_of(examples, name) for name in hashed_splits(examples)]
        private += [split_of(job.artifact(source), "calibration") for source in self.held_out]
        if Rows.of(records).overlap_with(*map(Rows.of, private)):
            raise InputError(
                "The public data repeats the private data, and the student would learn those rows "
                "without any protection. Give --public_data that is really public."
            )
        return {"description": {"rows": len(records)}}


@dataclasses.dataclass(frozen=True, eq=False)
class QueryGen(Component):
    """Writes the public rows, their embedding, and the order in which teachers are asked."""

    OUTPUTS = {"queries": "Queries"}
    ACTIVITY = "Choosing what to ask"

    schema: Annotated[Input, Takes("Schema")]
    budget: Annotated[Input, Takes("Budget")]
    public: Source | GivenInputs
    model: ModelSource

    def run(self, job: Job) -> Properties:
        from tfdpsc.pate import student
        from tfdpsc.training.features import compute_features

        schema, folder = schema_of(job.artifact(self.schema)), job.folders["queries"]
        records = _read(self.public, schema, job.scratch)
        front = self.model.build(schema).frozen_features
        points = student.embedding(compute_features(front, records, schema, job.scratch))
        count = aggregation_of(job.artifact(self.budget)).max_queries
        save_records(records, np.arange(len(records)), folder / "Split-public")
        np.save(folder / "embedding.npy", points)
        np.save(folder / "order.npy", student.query_order(points, count))
        return {}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StudentTrainer(Trainer):
    """Trains without noise on the public rows, labelled from the released answers."""

    ACTIVITY = "Training the student"

    queries: Annotated[Input, Takes("Queries")]
    labels: Annotated[Input, Takes("Labels")]

    def spend(self, artifact: Callable[[Input], Artifact]) -> None:  # type: ignore[override]
        return None

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection.methods import registry
        from tfdpsc.training import loop
        from tfdpsc.training.features import compute_features

        folder, schema = job.folders["model"], schema_of(job.artifact(self.schema))
        budget, labels = budget_of(job.artifact(self.budget)), job.artifact(self.labels)
        network = self._initial_network(job, schema)
        records = self._labelled(job.artifact(self.queries).path, labels.path, schema)
        features = compute_features(network.frozen_features, records, schema, job.scratch)
        units = units_of(features, records, np.zeros(len(records)), Part(""), schema, self.recipe)
        recipe = self._completed(job, self.recipe, budget.plan, units)
        checkpoints = CheckpointManager(folder / "checkpoints")
        outcome = loop.train(
            network.head,
            units,
            registry.make_objective(self.training, self.loss, 0, network.num_classes, len(records)),
            budget.plan,
            recipe,
            checkpoints,
            loop.Unmetered(),
            randomness_for(budget.insecure_seed, "student"),
        )
        network.save(folder / "network")
        properties = self._properties(outcome, checkpoints, budget.plan, recipe)
        properties["public_facts"] += [
            *labels["public_facts"],
            f"the {len(records):,} rows that the student learned from: they have NO protection",
        ]
        return {"model": {**properties, "pate": labels["for_owner"]}}

    def _labelled(self, queries: Path, labels: Path, schema: Schema) -> Records:
        from tfdpsc.pate import student

        answers = np.array(files.read_json(labels / "labels.json")["answers"])
        rows, is_answered = np.load(queries / "order.npy")[: len(answers)], answers != ABSTAINS
        if not is_answered.any():
            raise UnmetError(
                "The teachers agreed on no query, so there is nothing to learn from. The labelling "
                "is spent. A further try needs better teachers, or --aggregator=gnmax."
            )
        points = np.load(queries / "embedding.npy")
        spread = student.spread_labels(points, rows[is_answered], answers[is_answered])
        names = np.array([*schema.classes, ""], dtype=object)[spread]
        return dataclasses.replace(load_records(queries / "Split-public"), labels=names)

"""PATE's steps on the public data: checking it, choosing the queries, and training the student."""

import dataclasses
from pathlib import Path

import numpy as np

from tfdpsc import files
from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import (
    Labels,
    PlannedBudget,
    PublicDescription,
    Queries,
    ReleasedSchema,
)
from tfdpsc.components.orchestration.component import Component, Get, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import GivenInputs, ModelSource
from tfdpsc.components.trainer import Trainer
from tfdpsc.data.overlap import Rows
from tfdpsc.data.records import Records, load_records, save_records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import READING_OPTIONS, Source, read_for_prediction, records_from_memory
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.pate import ABSTAINS
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.training.checkpoints import CheckpointManager

_FEWEST_ROWS, _MOST_ROWS = 20, 200_000


def _read(public: Source | GivenInputs, schema: Schema, scratch: Path) -> Records:
    """Drops any labels: the student must learn from the teachers alone."""
    if isinstance(public, GivenInputs):
        return records_from_memory(public.x, None, schema)
    notation = {n: getattr(public, n) for n in READING_OPTIONS}
    return Records(read_for_prediction(public.data, schema, scratch, **notation).x)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PublicCheck(Component):
    """Counts the public rows, and refuses them before anything is spent if they cannot serve."""

    OUTPUTS = {"description": PublicDescription}
    ACTIVITY = "Checking the public data"

    examples: Input[Examples]
    public: Source | GivenInputs
    held_out: tuple[Input[Examples], ...] = ()
    for_student: bool = True

    def run(self, job: Job) -> Properties:
        examples = job.get(self.examples)
        records = _read(self.public, examples.exact_schema(), job.scratch)
        if self.for_student and not _FEWEST_ROWS <= len(records) <= _MOST_ROWS:
            raise InputError(
                f"The public data has {len(records):,} rows. Give from {_FEWEST_ROWS} to "
                f"{_MOST_ROWS:,}: a few thousand are enough."
            )
        private = [examples.split(name) for name in examples.hashed_splits]
        private += [job.get(source).split("calibration") for source in self.held_out]
        if Rows.of(records).overlap_with(*map(Rows.of, private)):
            raise InputError(
                "The public data repeats the private data, whose records would lose their "
                "protection. Give --public_data that is really public."
            )
        return {"description": {"rows": len(records)}}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class QueryGen(Component):
    """Writes the public rows, their embedding, and the order in which teachers are asked."""

    OUTPUTS = {"queries": Queries}
    ACTIVITY = "Choosing what to ask"

    schema: Input[ReleasedSchema]
    budget: Input[PlannedBudget]
    public: Source | GivenInputs
    model: ModelSource

    def run(self, job: Job) -> Properties:
        from tfdpsc.pate import student
        from tfdpsc.training.features import compute_features

        schema, folder = job.get(self.schema).schema, job.folders["queries"]
        records = _read(self.public, schema, job.scratch)
        frozen = self.model.build(schema).frozen_features
        points = student.embedding(compute_features(frozen, records, schema, job.scratch))
        count = job.get(self.budget).vote.aggregation.max_queries
        save_records(records, np.arange(len(records)), folder / "Split-public")
        np.save(folder / "embedding.npy", points)
        np.save(folder / "order.npy", student.query_order(points, count))
        return {}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StudentTrainer(Trainer):
    """Trains without noise on the public rows, labelled from the released answers."""

    ACTIVITY = "Training the student"

    queries: Input[Queries]
    labels: Input[Labels]

    def spend(self, get: Get) -> None:
        return None

    def run(self, job: Job) -> Properties:
        from tfdpsc.training import run

        budget, schema = job.get(self.budget).budget, job.get(self.schema).schema
        network, task, labels = self._initial_network(job), self._task(job), job.get(self.labels)
        records = self._labelled(job.get(self.queries).path, labels.path, schema)
        data = run.TrainingData(records, schema, job.scratch)
        randomness = Randomness(seed_for(budget.insecure_seed, "student"))
        charge = free(budget.plan, Reason.RELEASED_LABELS, randomness)
        checkpoints = CheckpointManager(job.folders["model"] / "checkpoints")
        outcome = run.train(network, data, task, charge, checkpoints)
        properties = self._finished(network, task, budget.plan, checkpoints, vars(outcome))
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

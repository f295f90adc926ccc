"""PATE's steps that touch the private data: its budget, the teachers and their noisy vote."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of, discovery_noise_of
from tfdpsc.components.example_gen import (
    nominal_size,
    part_of,
    randomness_for,
    split_of,
    train_positions,
)
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.inputs import TeacherSource
from tfdpsc.components.schema_gen import schema_of
from tfdpsc.data.records import load_records
from tfdpsc.pate.settings import Voting
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import ABSTAINS, Aggregation, Aggregator
from tfdpsc.privacy.planning.pate_budget import plan_pate
from tfdpsc.privacy.settings import PrivacySettings

if TYPE_CHECKING:
    from tfdpsc.pate.teachers import Teachers


def aggregation_of(budget: Artifact) -> Aggregation:
    aggregation = budget_of(budget).aggregation
    assert aggregation is not None
    return aggregation


def labelling_spend(examples: Artifact, budget: Artifact) -> Spend:
    event = budget_of(budget).charge_for(aggregation_of(budget).event)
    return Spend("labelling", event, part_of(examples, "train"))


def train_teachers(
    source: TeacherSource, examples: Artifact, schema: Artifact, budget: Artifact, scratch: Path
) -> "Teachers":
    from tfdpsc.pate import teachers

    count = aggregation_of(budget).teachers
    return teachers.Teachers(
        source.prototype(schema_of(schema)),
        schema_of(schema),
        split_of(examples, "train"),
        teachers.shard_of(train_positions(examples), part_of(examples, "train"), count),
        count,
        nominal_size(examples, "train") / count,
        scratch,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class PateBudget(Component):
    """Reads N, the nominal fractions and the number of public rows, and no record."""

    OUTPUTS = {"budget": "Budget"}
    ACTIVITY = "Fixing the noise and the caps"

    examples: Annotated[Input, Takes("Examples")]
    privacy: PrivacySettings
    voting: Voting
    family: str = "imported"
    num_public: int | None = None
    classes: tuple[str, ...] | None = None

    def run(self, job: Job) -> Properties:
        examples = job.artifact(self.examples)
        budget = plan_pate(
            self.privacy,
            self.voting.aggregator,
            self.voting.count_for(nominal_size(examples, "train")),
            self.voting.max_answers,
            num_units=examples["num_units"],
            num_public=self.num_public,
            discovery_noise=discovery_noise_of(examples, self.classes),
        )
        return {"budget": {"budget": budget.to_json(), "family": self.family}}


@dataclasses.dataclass(frozen=True, eq=False)
class TeacherTrainer(Component):
    """Writes the exact votes on the queries, as private as the data. No teacher is stored."""

    OUTPUTS = {"votes": "Votes"}
    ACTIVITY = "Training the teachers"

    examples: Annotated[Input, Takes("Examples")]
    schema: Annotated[Input, Takes("Schema")]
    budget: Annotated[Input, Takes("Budget")]
    queries: Annotated[Input, Takes("Queries")]
    teacher: TeacherSource

    def run(self, job: Job) -> Properties:
        examples, schema, budget = map(job.artifact, (self.examples, self.schema, self.budget))
        teachers = train_teachers(self.teacher, examples, schema, budget, job.scratch)
        queries = job.artifact(self.queries).path
        asked = load_records(queries / "Split-public").take(np.load(queries / "order.npy"))
        with files.atomic_write(job.folders["votes"] / "votes.npy", files.OWNER_ONLY) as file:
            np.save(file, teachers.votes(asked))
        return {"votes": {"public_facts": list(self.teacher.model.public_facts())}}


@dataclasses.dataclass(frozen=True, eq=False)
class Labeller(Component):
    """Releases one answer for each query, in order, until a cap is reached."""

    OUTPUTS = {"labels": "Labels"}
    ACTIVITY = "Voting"

    examples: Annotated[Input, Takes("Examples")]
    budget: Annotated[Input, Takes("Budget")]
    votes: Annotated[Input, Takes("Votes")]

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend:
        return labelling_spend(artifact(self.examples), artifact(self.budget))

    def run(self, job: Job) -> Properties:
        from tfdpsc.pate import data_dependent

        budget, plan = (
            budget_of(job.artifact(self.budget)),
            aggregation_of(job.artifact(self.budget)),
        )
        votes, path = np.load(job.artifact(self.votes).path / "votes.npy"), job.folders["labels"]

        def ask_all() -> dict[str, Any]:
            aggregator = Aggregator(plan, randomness_for(budget.insecure_seed, "votes"))
            return {"answers": [aggregator.answer(v) for v in votes if not aggregator.is_exhausted]}

        job.release_once(path / "labels.json", ask_all)
        answers = np.array(files.read_json(path / "labels.json")["answers"])
        for_owner = {
            "queries": len(answers),
            "answered": int(np.sum(answers != ABSTAINS)),
            "data_dependent_epsilon": data_dependent.epsilon(
                plan, votes[: len(answers)], answers, budget.delta
            ),
        }
        return {"labels": {"for_owner": for_owner, **job.artifact(self.votes).properties}}

"""PATE's steps that touch the private data: its budget, the teachers and their noisy vote."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from tfdpsc import files
from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import (
    Labels,
    PlannedBudget,
    Queries,
    ReleasedSchema,
    Votes,
)
from tfdpsc.components.budget_splitter import discovery_noise
from tfdpsc.components.orchestration.component import (
    UNCACHED,
    Component,
    Get,
    Input,
    Job,
    Properties,
)
from tfdpsc.components.orchestration.inputs import TeacherSource
from tfdpsc.data.records import load_records
from tfdpsc.pate.settings import Voting
from tfdpsc.privacy import sampling
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import ABSTAINS, Aggregator
from tfdpsc.privacy.planning import plan_pate, within_grant
from tfdpsc.privacy.settings import PrivacySettings

if TYPE_CHECKING:
    from tfdpsc.pate.teachers import Teachers


def labelling_spend(examples: Examples, planned: PlannedBudget) -> Spend:
    """Returns the cost of all the answers that the teachers may give."""
    return planned.vote.spend("labelling", planned.vote.aggregation, examples.part("train"))


def train_teachers(
    source: TeacherSource,
    examples: Examples,
    schema: ReleasedSchema,
    budget: PlannedBudget,
    scratch: Path,
) -> "Teachers":
    """Trains one teacher on each shard of the training split, with no noise."""
    from tfdpsc.pate import teachers

    count = budget.vote.aggregation.teachers
    return teachers.Teachers(
        source.prototype(schema.schema),
        schema.schema,
        examples.split("train"),
        sampling.shard_of(examples.train_positions, examples.part("train"), count),
        count,
        examples.nominal_size("train") / count,
        scratch,
    )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PateBudget(Component):
    """Plans the vote from N, the nominal fractions and the number of public rows alone."""

    OUTPUTS = {"budget": PlannedBudget}
    ACTIVITY = "Fixing the noise and the caps"

    examples: Input[Examples]
    privacy: PrivacySettings
    voting: Voting
    family: str = "imported"
    num_public: int | None = None
    classes: tuple[str, ...] | None = None

    def run(self, job: Job) -> Properties:
        examples = job.get(self.examples)

        def plan(privacy: PrivacySettings) -> Budget:
            return plan_pate(
                privacy,
                self.voting.aggregator,
                self.voting.count_for(examples.nominal_size("train")),
                self.voting.max_answers,
                num_units=examples["num_units"],
                num_public=self.num_public,
                discovery_noise=discovery_noise(examples, self.classes),
            )

        budget = within_grant(plan, self.privacy, job.account.widest())
        return {"budget": {"budget": budget.to_json(), "family": self.family}}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TeacherTrainer(Component):
    """Writes the exact votes on the queries, as private as the data. No teacher is stored."""

    OUTPUTS = {"votes": Votes}
    ACTIVITY = "Training the teachers"

    examples: Input[Examples]
    schema: Input[ReleasedSchema]
    budget: Input[PlannedBudget]
    queries: Input[Queries]
    teacher: TeacherSource

    def run(self, job: Job) -> Properties:
        examples, schema, budget = (
            job.get(self.examples),
            job.get(self.schema),
            job.get(self.budget),
        )
        teachers = train_teachers(self.teacher, examples, schema, budget, job.scratch)
        queries = job.get(self.queries).path
        asked = load_records(queries / "Split-public").take(np.load(queries / "order.npy"))
        with files.atomic_write(job.folders["votes"] / "votes.npy", files.OWNER_ONLY) as file:
            np.save(file, teachers.votes(asked))
        return {"votes": {"public_facts": list(self.teacher.model.public_facts())}}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Labeller(Component):
    """Releases one answer for each query, in order, until a cap is reached."""

    OUTPUTS = {"labels": Labels}
    ACTIVITY = "Voting"

    examples: Input[Examples]
    budget: Input[PlannedBudget]
    votes: Input[Votes]

    def spend(self, get: Get) -> Spend:
        return labelling_spend(get(self.examples), get(self.budget))

    def run(self, job: Job) -> Properties:
        from tfdpsc.pate import data_dependent

        budget = job.get(self.budget).vote
        plan = budget.aggregation
        votes, path = np.load(job.get(self.votes).path / "votes.npy"), job.folders["labels"]

        charge = job.begin(plan, budget.insecure_seed, "votes")

        def ask_all() -> dict[str, Any]:
            aggregator = charge.aggregator()
            return {"answers": [aggregator.answer(v) for v in votes if not aggregator.is_exhausted]}

        charge.release_once(path / "labels.json", ask_all)
        answers = np.array(files.read_json(path / "labels.json")["answers"])
        for_owner = {
            "queries": len(answers),
            "answered": int(np.sum(answers != ABSTAINS)),
            "data_dependent_epsilon": data_dependent.epsilon(
                plan, votes[: len(answers)], answers, budget.delta
            ),
        }
        return {"labels": {"for_owner": for_owner, **job.get(self.votes).properties}}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class OpenVote(Component):
    """Trains teachers that will answer queries later, and pays for all their answers now.

    Attributes:
        receive: Gets the teachers and their aggregator, which are never stored.
    """

    OUTPUTS = {"labels": Labels}
    ACTIVITY = "Training the teachers"

    examples: Input[Examples]
    schema: Input[ReleasedSchema]
    budget: Input[PlannedBudget]
    teacher: TeacherSource
    receive: Annotated[Callable[["Teachers", Aggregator], None], UNCACHED]

    def spend(self, get: Get) -> Spend:
        return labelling_spend(get(self.examples), get(self.budget))

    def run(self, job: Job) -> Properties:
        budget = job.get(self.budget).vote
        charge = job.begin(budget.aggregation, budget.insecure_seed, "votes")
        inputs = job.get(self.examples), job.get(self.schema), job.get(self.budget)
        teachers = train_teachers(self.teacher, *inputs, Path(tempfile.gettempdir()))
        charge.meter.advance(0, 1)
        self.receive(teachers, charge.aggregator())
        return {}

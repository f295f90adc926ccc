"""PATE: teachers on shards of the private data label public rows by a noisy vote.

VoteSplitter → queries → teachers → labelling → Student
"""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tfdpsc import files, upgrade
from tfdpsc.components import budget_splitter, keys, model_check, public_data, rehearsal
from tfdpsc.components.artifacts import Model
from tfdpsc.components.budget_splitter import BudgetSplitter
from tfdpsc.components.cache import Artifact
from tfdpsc.components.inputs import MemoryInputs, TeacherSource
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.trainer import Trainer
from tfdpsc.data.records import Records, load_records, save_records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import sampling
from tfdpsc.privacy.budget import Budget, plan_pate, within_grant
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.pate import ABSTAINS, Aggregation, Aggregator, data_dependent_epsilon
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.privacy.settings import PrivacySettings, Voting
from tfdpsc.training.checkpoints import CheckpointManager

if TYPE_CHECKING:
    from tfdpsc.pate.teachers import Teachers


@dataclasses.dataclass(eq=False)
class VoteSplitter(BudgetSplitter):
    """The planner of a vote. It reads only N, the nominal fractions and the number of public rows.

    Attributes:
        voting: The teachers and their aggregator.
        public: The student's inputs, or None where there is no student.
    """

    voting: Voting
    public: Source | MemoryInputs | None

    def plan(self, run: Run) -> None:
        examples, voting, method = run.examples, self.voting, run.training.method
        if method.training in ("ensemble", "sn"):
            raise InputError(f"PATE trains one student. Use a --method other than {method.method}.")
        family, rows = "imported", None
        if self.public is not None:
            family = model_check.describe_model(run)["family"]
            rows = public_data.checked_rows(run, self.public, for_student=True)

        def plan(privacy: PrivacySettings) -> Budget:
            return plan_pate(
                privacy,
                voting.aggregator,
                voting.count_for(examples.nominal_size("train")),
                voting.max_answers,
                num_units=examples["num_units"],
                num_public=rows,
                discovery_noise=budget_splitter.discovery_noise(run),
            )

        def make(job: Job) -> Properties:
            budget = within_grant(plan, privacy, run.account.widest())
            return {"budget": {"budget": budget.to_json(), "family": family}}

        privacy = budget_splitter.privacy_of(run)
        key = {"examples": examples, "privacy": privacy, "voting": voting, "family": family}
        key |= {"num_public": rows, "classes": run.fixed_classes}
        run.budget = run.cached(keys.VOTE_BUDGET, make, **key)
        run.schema = budget_splitter.discovery(run)


@dataclasses.dataclass(eq=False)
class Voters(Trainer):
    """Teachers that will answer queries later. All their answers are paid for now.

    Attributes:
        needs_votes: Whether to refuse teachers of which none votes.
        made: The teachers and their aggregator, which are never stored.
    """

    teacher: TeacherSource
    needs_votes: bool = dataclasses.field(default=True, kw_only=True)
    made: "tuple[Teachers, Aggregator] | None" = dataclasses.field(default=None, init=False)

    def plan(self, run: Run) -> Any:
        def make(job: Job) -> Properties:
            teachers = self._teachers(run, Path(tempfile.gettempdir()))
            self._votes(teachers, run.examples.split("train").take(np.arange(1)))
            charge = run.begin(job, _vote(run), "votes")
            charge.meter.advance(0, 1)
            self.made = teachers, charge.aggregator()
            return {}

        self._try_teacher(run)
        key = {"examples": run.examples, "schema": run.schema, "budget": run.budget}
        return run.cached(keys.OPEN_VOTE, make, _labelling(run), **key, teacher=self.teacher)

    def rehearsed(self, schema: Schema) -> Trainer:
        voting = dataclasses.replace(self.teacher.voting, teacher_steps=rehearsal.STEPS)
        teacher = dataclasses.replace(self.teacher, voting=voting)
        # An estimator may need more rows than a rehearsal has.
        return dataclasses.replace(self, teacher=teacher, needs_votes=teacher.estimator is None)

    def _try_teacher(self, run: Run) -> None:
        """Through anything that was learned from all the shards, one unit would sway every vote."""
        exact = run.examples.exact_schema()
        prototype = self.teacher.prototype(exact)
        prototype.require_usable(exact, _vote(run).teachers)
        if upgrade.was_checked(run.examples):
            model_check.check_provenance(prototype.network, self.teacher.model, run.examples, exact)

    def _teachers(self, run: Run, scratch: Path) -> "Teachers":
        """Trains one teacher on each shard of the training split, with no noise."""
        from tfdpsc.pate.teachers import Teachers

        examples, schema = run.examples, run.schema.schema
        prototype, count = self.teacher.prototype(schema), _vote(run).teachers
        shards = sampling.shard_of(examples.train_positions, examples.part("train"), count)
        rows = examples.nominal_size("train") / count
        return Teachers(prototype, schema, examples.split("train"), shards, count, rows, scratch)

    def _votes(self, teachers: "Teachers", records: Records) -> np.ndarray:
        """Returns the exact votes. A teacher fails in silence, but no budget goes on no votes."""
        votes = teachers.votes(records)
        if self.needs_votes and not votes.any():
            raise InputError(
                "No teacher could learn from its shard and vote, so no answer was paid for. The "
                "shards may be too small or hold one class: lower --teachers, or change --teacher."
            )
        return votes


@dataclasses.dataclass(eq=False)
class Student(Voters):
    """A model that is trained without noise on public rows, which the teachers have labelled."""

    public: Source | MemoryInputs

    def plan(self, run: Run) -> Model:
        plan = {"schema": run.schema, "budget": run.budget}
        make = functools.partial(self._choose_queries, run)
        queries = run.cached(keys.QUERIES, make, **plan, public=self.public, model=run.source)
        make = functools.partial(self._count_votes, run, queries)
        key = {"examples": run.examples, **plan, "queries": queries, "teacher": self.teacher}
        votes = run.cached(keys.TEACHERS, make, **key)
        if not votes.is_done:
            self._try_teacher(run)
        make, key = functools.partial(_label, run, votes), {"budget": run.budget, "votes": votes}
        labels = run.cached(keys.LABELLING, make, _labelling(run), examples=run.examples, **key)
        make = functools.partial(self._learn, run, queries, labels)
        return run.cached(keys.STUDENT, make, **self._key(run), queries=queries, labels=labels)

    def rehearsed(self, schema: Schema) -> Trainer:
        quick: Any = super().rehearsed(schema)
        quick.public = MemoryInputs(rehearsal.inputs(schema))
        return quick

    def _choose_queries(self, run: Run, job: Job) -> Properties:
        """Writes the public rows, their embedding, and the order in which teachers are asked."""
        from tfdpsc.pate import student
        from tfdpsc.training.features import compute_features

        schema, folder = run.schema.schema, job.folders["queries"]
        records = public_data.unlabelled(self.public, schema, run.root)
        frozen = run.source.build(schema).frozen_features
        points = student.embedding(compute_features(frozen, records, schema, run.root))
        count = _vote(run).max_queries
        save_records(records, np.arange(len(records)), folder / "Split-public")
        np.save(folder / "embedding.npy", points)
        np.save(folder / "order.npy", student.query_order(points, count))
        return {}

    def _count_votes(self, run: Run, queries: Artifact, job: Job) -> Properties:
        """Writes the exact votes, which are as private as the data. No teacher is stored."""
        teachers, order = self._teachers(run, run.root), np.load(queries.path / "order.npy")
        asked = load_records(queries.path / "Split-public").take(order)
        with files.atomic_write(job.folders["votes"] / "votes.npy", files.OWNER_ONLY) as file:
            np.save(file, self._votes(teachers, asked))
        return {"votes": {"public_facts": list(self.teacher.model.public_facts())}}

    def _learn(self, run: Run, queries: Artifact, labels: Artifact, job: Job) -> Properties:
        from tfdpsc.training import loop

        budget, schema = run.budget.budget, run.schema.schema
        network, task = self._initial_network(run, job), self._task(run)
        records = _labelled(queries.path, labels.path, schema)
        data = loop.TrainingData(records, schema, run.root)
        randomness = Randomness(seed_for(budget.insecure_seed, "student"))
        charge = free(budget.plan, Reason.RELEASED_LABELS, randomness)
        checkpoints = CheckpointManager(job.folders["model"] / "checkpoints")
        outcome = loop.train(network, data, task, charge, checkpoints)
        properties = self._finished(run, network, task, budget.plan, checkpoints, vars(outcome))
        properties["public_facts"] += [
            *labels["public_facts"],
            f"the {len(records):,} rows that the student learned from: they have NO protection",
        ]
        return {"model": {**properties, "pate": labels["for_owner"]}}


def _labelled(queries: Path, labels: Path, schema: Schema) -> Records:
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


def _vote(run: Run) -> Aggregation:
    return cast(Aggregation, run.budget.budget.aggregation)


def _labelling(run: Run) -> Spend:
    """Returns the cost of all the answers that the teachers may give."""
    return run.budget.budget.spend("labelling", _vote(run), run.examples.part("train"))


def _label(run: Run, counted: Artifact, job: Job) -> Properties:
    """Releases one answer for each query, in order, until a cap is reached."""
    plan, delta = _vote(run), run.budget.budget.delta
    votes, path = np.load(counted.path / "votes.npy"), job.folders["labels"] / "labels.json"
    charge = run.begin(job, plan, "votes")

    def ask_all() -> dict[str, Any]:
        aggregator = charge.aggregator()
        return {"answers": [aggregator.answer(v) for v in votes if not aggregator.is_exhausted]}

    charge.release_once(path, ask_all)
    answers = np.array(files.read_json(path)["answers"])
    for_owner = {
        "queries": len(answers),
        "answered": int(np.sum(answers != ABSTAINS)),
        "data_dependent_epsilon": data_dependent_epsilon(plan, votes, answers, delta),
    }
    return {"labels": {"for_owner": for_owner, **counted.properties}}

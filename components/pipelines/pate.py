"""PATE's wiring, in place of the standard training stage.

ExampleGen → PateBudget → SchemaGen → QueryGen → TeacherTrainer → Labeller → StudentTrainer
"""

import dataclasses

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import PlannedBudget, ReleasedSchema
from tfdpsc.components.model_check import check_provenance
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import (
    GivenInputs,
    ModelSource,
    TeacherSource,
)
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pate.student import PublicCheck, QueryGen, StudentTrainer
from tfdpsc.components.pate.teachers import Labeller, PateBudget, TeacherTrainer
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.schema_gen import SchemaGen
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.pate.settings import Voting
from tfdpsc.privacy.settings import PrivacySettings


def wire_pate(
    runner: Runner,
    data: standard.Data,
    model: ModelSource,
    settings: Settings,
    *,
    voting: Voting,
    public: Source | GivenInputs,
    teacher: TeacherSource,
) -> RunState:
    """Runs the steps that cost nothing, and wires the rest up to the student."""
    method = settings.method
    if method.training in ("ensemble", "sn"):
        raise InputError(f"PATE trains one student. Use a --method other than {method.method}.")
    for source in (model, teacher, public):
        source.fingerprint()  # A missing file is refused before the data is read.
    examples, privacy = standard.read_examples(runner, data, settings)
    found = standard.check_model(runner, examples, model, settings)
    names, classes, family = found.scores, found.classes, found.family
    rows = runner.get(PublicCheck(examples=examples, public=public).outputs["description"])["rows"]
    budget, schema = wire_teachers(runner, examples, privacy, voting, family, rows, classes)

    queries = QueryGen(schema=schema, budget=budget, public=public, model=model).outputs["queries"]
    votes = TeacherTrainer(
        examples=examples, schema=schema, budget=budget, queries=queries, teacher=teacher
    ).outputs["votes"]
    if not runner.is_cached(votes):
        check_teacher(examples, voting, teacher)
    labels = Labeller(examples=examples, budget=budget, votes=votes).outputs["labels"]
    state = RunState(examples, budget, schema, (), names)
    shared = standard.trainer_arguments(state, model, settings)
    student = StudentTrainer(**shared, queries=queries, labels=labels)
    return dataclasses.replace(state, models=(student.outputs["model"],))


def wire_teachers(
    runner: Runner,
    examples: Examples,
    privacy: PrivacySettings,
    voting: Voting,
    family: str = "imported",
    num_public: int | None = None,
    classes: tuple[str, ...] | None = None,
) -> tuple[PlannedBudget, Input[ReleasedSchema]]:
    """Plans the vote. Returns the budget, and the schema still to pay for."""
    splitter = PateBudget(
        examples=examples,
        privacy=privacy,
        voting=voting,
        family=family,
        num_public=num_public,
        classes=classes,
    )
    budget = runner.get(splitter.outputs["budget"])
    return budget, SchemaGen(examples=examples, budget=budget, classes=classes).outputs["schema"]


def check_teacher(examples: Examples, voting: Voting, teacher: TeacherSource) -> None:
    """Tries the teacher. Through anything learned from all shards, one unit would sway them all."""
    exact = examples.exact_schema()
    prototype = teacher.prototype(exact)
    prototype.require_usable(exact, voting.count_for(examples.nominal_size("train")))
    check_provenance(prototype.network, teacher.model, examples, exact)

"""PATE's wiring, in place of the standard training stage.

ExampleGen → PateBudget → SchemaGen → QueryGen → TeacherTrainer → Labeller → StudentTrainer
"""

import dataclasses

from tfdpsc.components.example_gen import nominal_size
from tfdpsc.components.held_out import wire_held_out
from tfdpsc.components.model_check import check_preprocessing, exact_schema
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Input
from tfdpsc.components.orchestration.inputs import (
    GivenData,
    GivenInputs,
    ModelSource,
    TeacherSource,
)
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pate.student import PublicCheck, QueryGen, StudentTrainer
from tfdpsc.components.pate.teachers import Labeller, PateBudget, TeacherTrainer
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.run_state import Graph
from tfdpsc.components.schema_gen import SchemaGen
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.pate.settings import Voting
from tfdpsc.privacy.settings import PrivacySettings


def wire_pate(
    runner: Runner,
    data: Source | GivenData,
    model: ModelSource,
    settings: Settings,
    *,
    voting: Voting,
    public: Source | GivenInputs,
    teacher: TeacherSource,
) -> Graph:
    """Runs the steps that cost nothing, and wires the rest up to the student."""
    method = settings.method
    if method.training in ("ensemble", "sn"):
        raise InputError(f"PATE trains one student. Use a --method other than {method.method}.")
    for source in (model, teacher, public):
        source.fingerprint()  # A missing file is refused before the data is read.
    examples, privacy = standard.read_examples(runner, data, settings)
    found = standard.check_model(runner, examples, model, settings)
    names, classes, family = found.scores, found.classes, found.family
    held_out = wire_held_out(examples, data, settings)
    protected = (held_out,) if held_out and "calibration" not in settings.public.public else ()
    rows = runner.get(PublicCheck(examples, public, protected).outputs["description"])["rows"]
    budget, schema = wire_teachers(
        runner, examples, privacy, voting, teacher, family, rows, classes
    )

    queries = QueryGen(schema, budget, public, model).outputs["queries"]
    votes = TeacherTrainer(examples, schema, budget, queries, teacher).outputs["votes"]
    student = StudentTrainer(
        *(examples, schema, budget, settings.recipe.engine, model),
        dataclasses.replace(settings.recipe, engine="auto"),
        method.training,
        settings.loss,
        queries=queries,
        labels=Labeller(examples, budget, votes).outputs["labels"],
    )
    return Graph(examples, budget, schema, (student.outputs["model"],), names)


def wire_teachers(
    runner: Runner,
    examples: Artifact,
    privacy: PrivacySettings,
    voting: Voting,
    teacher: TeacherSource,
    family: str = "imported",
    num_public: int | None = None,
    classes: tuple[str, ...] | None = None,
) -> tuple[Artifact, Input]:
    """Plans the vote and tries the teacher. Returns the budget, and the schema still to pay for."""
    splitter = PateBudget(examples, privacy, voting, family, num_public, classes)
    budget = runner.get(splitter.outputs["budget"])
    exact = exact_schema(examples)
    count = voting.count_for(nominal_size(examples, "train"))
    prototype = teacher.prototype(exact)
    prototype.require_usable(exact, count)
    # Through statistics of all the shards, one unit would sway every teacher.
    check_preprocessing(prototype.network, teacher.model, examples, exact)
    return budget, SchemaGen(examples, budget, classes).outputs["schema"]

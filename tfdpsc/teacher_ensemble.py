"""PATE from Python: a student, or teachers that answer single queries."""

import functools
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.api.arguments import prepared, reading_apart
from tfdpsc.api.session import Session
from tfdpsc.classifier import Classifier, Location
from tfdpsc.components.for_python import for_python
from tfdpsc.components.given_data import data_to_train_on, prediction_rows, public_inputs
from tfdpsc.components.orchestration.folder import open_folder
from tfdpsc.components.orchestration.inputs import TeacherSource
from tfdpsc.components.orchestration.settings import peel
from tfdpsc.components.pate.teachers import OpenVote
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.pate import check_teacher, wire_pate, wire_teachers
from tfdpsc.data.schema import Schema
from tfdpsc.errors import UnmetError
from tfdpsc.fitting import trained
from tfdpsc.pate.settings import Voting
from tfdpsc.pate.teachers import Teachers
from tfdpsc.privacy.ledger import Terms
from tfdpsc.privacy.pate import ABSTAINS, Aggregator
from tfdpsc.privacy.report import Privacy


class Committee:
    """Teachers behind a noisy vote. Make one with `fit_teachers`.

    Only its answers are private. The object holds the teachers, so guard it like the data.

    Attributes:
        privacy: The guarantee for all the answers that it will ever give.
        classes: The class names, by index.
    """

    def __init__(
        self, teachers: Teachers, aggregator: Aggregator, schema: Schema, privacy: Privacy
    ) -> None:
        self.privacy, self.classes = privacy, schema.classes
        self._teachers, self._aggregator, self._schema = teachers, aggregator, schema
        self._lock = threading.Lock()

    @property
    def is_exhausted(self) -> bool:
        """Whether a cap is reached."""
        return self._aggregator.is_exhausted

    @for_python
    def predict(self, x: Any) -> np.ndarray:
        """Returns a class index for each row, or −1 where it abstains or the budget has run out.

        Raises:
            UnmetError: The budget had run out before this call.
        """
        rows = prediction_rows(x, self._schema)
        with self._lock:
            if self.is_exhausted:
                raise UnmetError("This committee's budget is spent. A new one is a new spend.")
            answers = np.full(len(rows.is_blank), ABSTAINS)
            asked = np.flatnonzero(~rows.is_blank)
            for row, votes in zip(asked, self._teachers.votes(rows.records), strict=True):
                if not self.is_exhausted:
                    answers[row] = self._aggregator.answer(votes)
        return answers


@for_python
def fit_pate(
    model: Any,
    x: Any,
    y: Any,
    public_x: Any,
    *,
    teacher: Any = None,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    output_dir: Location | None = None,
    verbose: int = 1,
    **options: Any,
) -> Classifier:
    """Trains a copy of `model` as PATE's student. The other arguments are those of `fit`.

    Args:
        public_x: Unlabelled inputs that need no protection, in any form that `x` may have.
        teacher: What `model` may be, or an unfitted object with `fit` and `predict`. By default
            the same as `model`.
        **options: Any flag of `tfdpsc pate` by its name, such as `teachers=250`.
    """
    reading, options = reading_apart(options)
    voting, others = peel(Voting, options)
    source, settings = prepared(model, others)
    data = data_to_train_on(model, x, y, classes, schema, groups, reading)
    wire = functools.partial(
        wire_pate,
        voting=voting,
        public=public_inputs(public_x, data),
        teacher=TeacherSource.of(teacher, source, voting),
    )
    return trained(Session(wire, verbose), data, source, settings, output_dir)


@for_python
def fit_teachers(
    teacher: Any,
    x: Any,
    y: Any,
    *,
    classes: Sequence[Any] | None = None,
    schema: Any = None,
    groups: Any = None,
    **options: Any,
) -> Committee:
    """Trains teachers that answer queries privately, until the caps that `epsilon` fixes.

    The caps are charged now, to `ledger` if one is given. The arguments are those of `fit_pate`.
    """
    reading, options = reading_apart(options)
    voting, others = peel(Voting, options)
    default, settings = prepared(None, others)
    source, allowance = TeacherSource.of(teacher, default, voting), settings.allowance
    data = data_to_train_on(teacher, x, y, classes, schema, groups, reading)
    with (
        tempfile.TemporaryDirectory(prefix="tfdpsc-") as folder,
        open_folder(Path(folder), allowance.ledger, allowance.total_epsilon) as runner,
    ):
        examples, asked = standard.read_examples(runner, data, settings)
        planned, schema_input = wire_teachers(runner, examples, asked, voting)
        check_teacher(examples, voting, source)
        budget = planned.vote
        made: list[tuple[Teachers, Aggregator]] = []
        labels = OpenVote(
            examples=examples,
            schema=schema_input,
            budget=planned,
            teacher=source,
            receive=lambda *both: made.append(both),
        ).outputs["labels"]
        runner.reserve(labels, terms=Terms(budget.delta, budget.accountant, budget.target_epsilon))
        runner.get(labels)
        privacy = Privacy.of(budget, budget.epsilon, runner.account.widest().epsilon)
        return Committee(*made[0], runner.get(schema_input).schema, privacy)

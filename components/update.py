"""An update: the served model learns from a cohort of new units, who each pay once.

A cohort has a stretch of positions of its own under the model's split key, so the ledger counts it
in parallel with all before it. That is true because `cohorts.is_new` leaves the others out.
"""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import files
from tfdpsc.components import example_gen, gate, keys, publishing
from tfdpsc.components.artifacts import Examples, Model
from tfdpsc.components.cache import Artifact
from tfdpsc.components.example_gen import ExampleGen
from tfdpsc.components.inputs import MemoryRecords, ModelSource, RecordFile
from tfdpsc.components.run import Job, Payer, Properties, Run
from tfdpsc.components.settings import PublicData, Settings, changed_training_flags
from tfdpsc.components.trainer import Trainer
from tfdpsc.components.workflow import Workflow
from tfdpsc.data import cells, cohorts, findings, overlap, repeats, splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Fractions, Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import split_budget
from tfdpsc.privacy.events import COHORT_STRIDE, FEATURE_MEAN, Part
from tfdpsc.training.checkpoints import CheckpointManager

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.training.task import Task

_FIXED = (
    *(field.name for field in dataclasses.fields(ModelChoice)),
    *("method", "ensemble_size", "ensemble_mode"),
    *("delta", "accountant", "sampling", "insecure_seed"),
)
_INHERITED = (
    *("examples", "budget", "schema", "models", "names", "methods"),
    *("gates", "flags", "has_public_data"),
)
_LOG = logging.getLogger(__name__)
_TEST_FRACTION = 0.1
_COUNT_NOISE, _LEAST_COUNT_NOISE = 0.02, 20.0  # As a share of N, and in units.
_LEAST_RATE, _CLEAR_OF_NOISE = 0.5, 100  # Of a first training's rate; units a class for each σ.
_COMMON_SHARE, _MOST_NAMED = 0.03, 5
_UNCLEAR = (
    "These rows seem to repeat ones that have paid, and it is unclear which. Give only new "
    "people's rows, or whole earlier files with the new rows appended, under the same identifiers."
)
_NEW_FOLDER = "train a new model with `tfdpsc run`, in a folder of its own if its people are new"


class Update(Workflow):
    """The workflow that learns from a new cohort.

    Args:
        parent: The model to start from.
        data: The later records.
        changes: The settings that are to differ from the parent's.
        stage: Where to stop.
        trains: Otherwise the weights stay, and only the rule is chosen anew.
    """

    def __init__(
        self,
        parent: Run,
        data: RecordFile | MemoryRecords,
        changes: Mapping[str, Any],
        stage: str,
        trains: bool,
    ) -> None:
        self.parent, self.data, self.trains = parent, data, trains
        flags = data.flags if isinstance(data, RecordFile) else Source("")
        super().__init__(parent.folder, ExampleGen(data=flags), self._settings(changes), stage)
        self.extra_checks.append(_changes_in_the_world)

    def _settings(self, changes: Mapping[str, Any]) -> Settings:
        """Returns the parent's settings with these changes, less what spoke of its own files."""
        before = self.parent.settings
        public = PublicData(tuple({"scaling"} & {*before.public.public}), before.public.public_data)
        shares = Fractions(*(share or None for share in dataclasses.astuple(before.fractions)))
        settings = dataclasses.replace(before, public=public, fractions=shares).amended(changes)
        changed = changed_training_flags(before, settings)
        fixed = [flag for flag in changed if flag[2:] in _FIXED]
        if fixed or settings.distribution.distribute == "multi_worker":
            raise InputError(
                f"An update runs on one machine and keeps the model and how ε is counted. Leave "
                f"{', '.join(fixed) or '--distribute'} out, or {_NEW_FOLDER}."
            )
        idle = [flag for flag in changed if not flag.endswith("_fraction")]
        scoring = vars(before.scoring) if self.parent.methods else {}
        idle += [f"--{name}" for name in scoring if scoring[name] != vars(settings.scoring)[name]]
        if idle and not self.trains:
            raise InputError(
                "New thresholds are chosen with the served model's weights, scores and noise, so "
                f"{', '.join(idle)} would have no effect. Leave that out, or give --data."
            )
        return settings

    def _plan_model(self, run: Run) -> bool:
        if self.parent.budget.budget.calibration.replace_one:
            raise InputError(
                "Under --sampling=fixed one record can take another's place, so an update cannot "
                f"tell who has paid. Instead, {_NEW_FOLDER}."
            )
        cohort = self._cohort(run)
        if cohort["is_empty"]:
            return False
        run.parent = parent = run.opened(cohort["parent"])
        for name in _INHERITED:
            setattr(run, name, getattr(parent, name))
        if self.trains:
            run.examples, run.source = cohort, _ServedModel(ModelChoice(), parent)
            for prepare in self.preparations:
                prepare(run)
            run.budget, run.methods = _budget(run, parent), None
            count = _head_count(run)
            self.trainers = [Updater(start, count, n) for n, start in enumerate(parent.models)]
            run.models = tuple(trainer.plan(run) for trainer in self.trainers)
        else:
            run.held_out = run.own_test = cohort
        return not gate.is_superseded(run)

    def _cohort(self, run: Run) -> Examples:
        """Plans the reading of the new records, or finds the one that has been paid on."""
        parent, identity = self.parent, [self.data.fingerprint(), self.trains]
        partition = parent.examples["partition"]
        paid = run.payers(partition)
        for examples, _ in paid:
            if examples.properties.get("identity") == identity:
                return examples
        run.require_known(paid, Part(partition))
        start = COHORT_STRIDE * (1 + max(examples.part(name).cohort for examples, name in paid))

        def make(job: Job) -> Properties:
            lineage = {"parent": parent.record(), "history": publishing.history_after(parent)}
            properties = {"partition": partition, "identity": identity, "notes_charges": True}
            return {"examples": self._split(run, paid, start, job) | properties | lineage}

        return run.cached(
            keys.COHORT,
            make,
            identity=identity,
            parent=parent.record(),
            paid=[[examples.token, name] for examples, name in paid],
            fractions=run.settings.fractions,
            declarations=[self.data.is_separate, run.settings.public.public],
        )

    def _split(self, run: Run, paid: Sequence[Payer], start: float, job: Job) -> dict[str, Any]:
        """Stores the new units by split. N counts the others too, so it tells nothing of them."""
        first, schema, folder = self.parent.examples, self.parent.schema.schema, job.folders
        records, left_out = self.data.read(first.declared(), run.root, split="train")
        example_gen.require_same_unit(records, first["unit"])
        if records.labels is None or (schema.label_indices(records.labels) < 0).all():
            raise InputError(
                f"No label in the new data is one of the model's classes, such as "
                f"{schema.classes[0]!r}. Spell them as in the training data, or check --label."
            )
        key, num_units = bytes.fromhex(first.secret), splits.count_units(records) + left_out
        if not (is_new := self._new_rows(records, paid, key)).any():
            return {"is_empty": True}
        declared = example_gen.declared_by(run, self.data.is_separate)
        declarations = sorted({*first["declarations"], *declared})
        new = records.take(is_new)
        findings.require_none(findings.of_records(new, schema, declarations))
        findings.require_none(_repeats(new, paid, "separate" in declarations))
        shares = self._edges(run, num_units)
        edges = {name: (start + low, start + high) for name, (low, high) in shares.items()}
        positions = start + splits.unit_positions(records, key)
        example_gen.save_splits(records, is_new, positions, edges, key, folder["examples"])
        return {
            "is_empty": False,
            "unit": first["unit"],
            "edition": example_gen.EDITION,
            "num_units": num_units,
            "edges": edges,
            "declared": first["declared"],
            "declarations": declarations,
            "public_facts": [
                *first["public_facts"],
                "the size and the form of each later file, such as its encoding and separator",
                *map(findings.DECLARATIONS.get, declarations),
            ],
        }

    def _new_rows(self, records: Records, paid: Sequence[Payer], key: bytes) -> np.ndarray:
        """Marks the rows to keep, and tells the owner of those that the model will never have."""
        by_file = [list(one) for _, one in itertools.groupby(paid, lambda payer: payer[0].token)]
        earlier = [
            np.concatenate([cohorts.unit_hashes(one.split(name), key) for one, name in file])
            for file in by_file
        ]
        if (held := cohorts.files_to_filter(records, key, earlier)) is None:
            raise InputError(_UNCLEAR)
        named = [repeats.identifiers(records), *(examples.identifiers for examples, _ in paid)]
        if len(held) < len(earlier) and not (self.data.is_separate or all(map(len, named))):
            raise InputError(
                "Equal rows are so common in this data that a row does not show whether its person "
                "has paid. If nobody in the new rows was in an earlier file, declare that with "
                "--group_column=none. Otherwise remove those who were."
            )

        def left_by(indices: Sequence[int]) -> np.ndarray:
            hashes = np.concatenate([earlier[0][:0], *(earlier[index] for index in indices)])
            return records.has_label & cohorts.is_new(records, key, hashes)

        numbers = [examples.part(name).cohort for (examples, name), *_ in by_file]
        is_new = left_by(held)
        learned = [index for index in held if numbers[index] <= self.parent.cohort]
        if lost := left_by(learned).sum() - is_new.sum():
            message = (
                f"{lost:,} of these rows were in an update that was interrupted or stopped. They "
                "have paid, so they are left out. That update's own command resumes it for free."
            )
            if not is_new.any():
                raise UnmetError(message)
            _LOG.warning("%s", message)
        return is_new

    def _edges(self, run: Run, num_units: int) -> dict[str, tuple[float, float]]:
        fractions, test = run.settings.fractions, run.settings.fractions.test_fraction
        if test is None:
            test = 0.0 if self.reader.data.test_data else _TEST_FRACTION
        if self.trains:
            return dataclasses.replace(fractions, test_fraction=test).edges(num_units, False)
        return {"train": (0.0, 0.0), "calibration": (0.0, 1 - test), "test": (1 - test, 1.0)}


def _repeats(new: Records, paid: Sequence[Payer], is_separate: bool) -> Iterator[str]:
    """Finds records that the filter takes for new, though they are those of earlier people."""
    earlier = [examples.split(name) for examples, name in paid]
    if column := overlap.recoded_column(new, earlier):
        yield (
            f"But for the column {column!r}, these rows repeat ones that have paid, far more often "
            "than chance explains. Give only rows that no earlier file held, in any form."
        )
    elif overlap.overlaps(new, earlier):
        yield _UNCLEAR
    if new.groups is None and not is_separate:
        named = np.concatenate([examples.identifiers for examples, _ in paid])
        yield from repeats.people_in_both(new, named)


def _budget(run: Run, parent: Run) -> Any:
    """Plans the cohort's noise, at no more than the ε that the model has cost so far."""
    before, examples, asked = parent.budget.budget, run.examples, run.settings.privacy
    spent = accounting.total_epsilon(parent.spends.values(), before.delta, before.accountant)
    if before.private and asked.epsilon == parent.settings.privacy.epsilon:
        asked = dataclasses.replace(
            asked, epsilon=min(spent, asked.epsilon or spent), noise_multiplier=None
        )
    privacy = dataclasses.replace(asked, delta=before.delta)

    def make(job: Job) -> Properties:
        size = examples["num_units"]
        budget = split_budget(
            privacy,
            size,
            train_fraction=examples.nominal_size("train") / size,
            family=parent.budget["family"],
            members=len(parent.models),
            mode="partitioned" if before.partitioned else "composed",
            discovery_noise=max(_COUNT_NOISE * size, _LEAST_COUNT_NOISE),
            statistic_share=run.settings.method.statistic_share,
            columns=len(parent.schema.schema.columns),
        )
        return {"budget": {"budget": budget.to_json(), "family": parent.budget["family"]}}

    return run.cached(keys.COHORT_BUDGET, make, examples=examples, privacy=privacy)


def _head_count(run: Run) -> Artifact:
    """Plans a noisy count of the training split's new units, in place of schema discovery."""
    examples, budget = run.examples, run.budget.budget
    event = budget.discovery
    assert event is not None

    def make(job: Job) -> Properties:
        charge, path = run.begin(job, event, "head count"), job.folders["count"] / "count.json"
        exact = np.array([splits.count_units(examples.split("train"))])
        charge.release_once(path, lambda: {"units": charge.histograms().noisy(exact, 1.0).item()})
        return {"count": {"units": max(files.read_json(path)["units"], 1.0)}}

    spend = budget.spend("head count", event, examples.part("train"))
    return run.cached(keys.HEAD_COUNT, make, spend, examples=examples, budget=run.budget)


@dataclasses.dataclass(frozen=True, eq=False)
class _ServedModel(ModelSource):
    """The trained members of the run that is its `keras_model`, as the model to train."""

    def public_facts(self, network: "Network | None" = None) -> tuple[str, ...]:
        return tuple(self.keras_model.models[0]["public_facts"])

    def build(self, schema: Schema, member: int = 0, teacher: bool = False) -> "Network":
        return self.keras_model.models[member].network()

    def to_train(self, schema: Schema, training: str, member: int, statistics: Any) -> "Network":
        return self.build(schema, member)


@dataclasses.dataclass(eq=False)
class Updater(Trainer):
    """The trainer of one member in an update.

    Attributes:
        start: The member as it is served.
        count: The noisy number of new units. A rehearsal has none.
    """

    STEP = keys.UPDATE
    start: Model
    count: Artifact | None = None
    member: int = 0

    def rehearsed(self, schema: Schema) -> "Updater":
        return Updater(self.start.unpaid())

    def _key(self, run: Run) -> dict[str, Any]:
        key = {name: value for name, value in super()._key(run).items() if name != "model"}
        return {**key, "start": self.start, "count": tuple(filter(None, [self.count]))}

    def _sizes(self) -> list[float]:
        """Returns the number of units in each training so far, and last in this one."""
        plan = self.start["plan"]
        first = [plan["expected_batch_size"] / plan["sampling_prob"]]
        sizes = self.start.properties.get("cohort_sizes", first)
        return [*sizes, self.count["units"] if self.count else sizes[-1]]

    def _task(self, run: Run) -> "Task":
        """Under noise a training is worth the square of its units, and that sets its rate.

        A cohort that stands well clear of its noise gets more, so that the model follows a drift.
        """
        *earlier, size = self._sizes()
        noise = run.budget.budget.calibration.noise_multiplier * len(run.schema.schema.classes)
        least = _LEAST_RATE * size / max(size, _CLEAR_OF_NOISE * noise)
        factor = max(size / math.hypot(size, *earlier), least)
        latest = CheckpointManager(self.start.path / "checkpoints").latest()
        means = {k: v for k, v in latest[0].means.items() if k == FEATURE_MEAN} if latest else {}
        return dataclasses.replace(super()._task(run), inherited=means, rate_factor=factor)

    def _finished(self, *arguments: Any) -> dict[str, Any]:
        return {**super()._finished(*arguments), "cohort_sizes": self._sizes()}


def _changes_in_the_world(run: Run) -> Iterator[str]:
    """Names the new classes and common new categories, which an update cannot take up."""
    examples, schema = run.holder("calibration"), run.schema.schema
    if run.has_spent_all:
        return
    parts = [examples.split(name) for name in examples.hashed_splits]
    labels = np.concatenate([np.asarray(part.labels) for part in parts])
    if unknown := collections.Counter(labels[schema.label_indices(labels) < 0]):
        yield (
            f"The new data has classes that the model does not know: {_named(unknown)}. An update "
            "keeps the classes, so it learns nothing from these rows, and an answer to one counts "
            f"as wrong. Relabel them if they are a known class, or else {_NEW_FOLDER}."
        )
    for column in (column for column in schema.columns if column.type == "category"):
        values = collections.Counter(
            cells.key_of(cell) for part in parts for cell in part.column(column.name)
        )
        known = {"", *map(cells.key_of, column.categories or ())}
        least = max(_COMMON_SHARE * len(labels), 10)
        if new := {value: n for value, n in values.items() if n >= least and value not in known}:
            yield (
                f"The column {column.name!r} has common values that the model does not know: "
                f"{_named(collections.Counter(new))}. An update keeps the encoding, so it cannot "
                f"learn them. If they were renamed, use the old names from now on. Otherwise "
                f"{_NEW_FOLDER}."
            )


def _named(counts: collections.Counter[str]) -> str:
    return ", ".join(f"{name!r} ({n:,} rows)" for name, n in counts.most_common(_MOST_NAMED))

"""The trainings of a study on one public data set, and the cache of their results."""

import dataclasses
import functools
import hashlib
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfdpsc import files
from tfdpsc.data import splits
from tfdpsc.data.noisy_schema import discover_schema
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.evaluation.performance import Curve
from tfdpsc.fingerprints import non_defaults
from tfdpsc.models.build import build_network
from tfdpsc.models.network import Network
from tfdpsc.privacy.budget import Budget, split_budget
from tfdpsc.privacy.charge import Reason, exact_counts, free
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import candidates, losses
from tfdpsc.selection.scores import Member, Method, dropout_layers, make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import MethodChoice
from tfdpsc.study.settings import Training
from tfdpsc.training import loop
from tfdpsc.training.checkpoints import CheckpointManager

_HELD_OUT = 0.15


@dataclasses.dataclass(frozen=True, eq=False)
class StudyData:
    """A public data set, split for training and testing, with a schema found without noise.

    Attributes:
        fingerprint: Stands for the content in the names of cached results.
    """

    fingerprint: str
    schema: Schema
    train: Records
    test: Records

    @classmethod
    def of(cls, dataset: Dataset, fingerprint: str) -> "StudyData":
        """Holds out the same rows every time, where there is no test split."""
        train, test = dataset.records, dataset.test
        if test is None:
            is_held_out = splits.unit_positions(train, bytes(32)) < _HELD_OUT
            train, test = train.take(~is_held_out), train.take(is_held_out)
        exact = exact_counts(Reason.PUBLIC_DATA)
        schema = discover_schema(train, dataset.declared, exact, len(train), Randomness("study"))
        return cls(hashlib.sha256(fingerprint.encode()).hexdigest(), schema, train, test)

    def labels(self, records: Records) -> np.ndarray:
        assert records.labels is not None
        return self.schema.label_indices(records.labels)


Arrays = dict[str, np.ndarray]
_FORMAT_VERSION = 1
_MCDO_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class Cell:
    """One cell of a study's grid: a training, which all the methods that can do so share.

    Attributes:
        method: Any one of those methods.
        first_class_kept: The chance that a training row of the first class is kept.
    """

    epsilon: float
    method: MethodChoice = dataclasses.field(default_factory=MethodChoice)
    seed: int = 0
    first_class_kept: float = 1.0

    def __str__(self) -> str:
        kind = "mcdo" if self.method.method == "mcdo" else self.method.training
        return f"ε = {self.epsilon:g}, {kind}, seed {self.seed}"


class Scored(NamedTuple):
    """One method's score for each test row, and whether its answer there is right."""

    score: np.ndarray
    is_right: np.ndarray

    @property
    def curve(self) -> Curve:
        return Curve.of(self.score, self.is_right)


@dataclasses.dataclass(eq=False)
class Workspace:
    """Trains one model on one data set under many budgets and methods, and caches the results.

    Attributes:
        folder: For results, and for the checkpoints of trainings that are not finished.
        announce: Hears of each training that is not cached.
        variant: In place of the chosen model, a name and what builds it from a seed.
    """

    data: StudyData
    training: Training
    folder: Path
    announce: Callable[[str], None]
    variant: tuple[str, Callable[[int], Network]] | None = None

    def results(self, cell: Cell) -> dict[str, Scored]:
        """Returns every score that the cell's training offers, by name."""

        def compute() -> Arrays:
            members = self.members(cell)
            scored = self.score(members, self.methods(cell, members))
            return {name: np.stack(result) for name, result in scored.items()}

        stored = self.cached(cell, compute)
        if cell != Cell(cell.epsilon):  # The side experiments read that one's checkpoints.
            shutil.rmtree(self._path(cell), ignore_errors=True)
        return {name: Scored(score, right > 0) for name, (score, right) in stored.items()}

    def metrics(self, cell: Cell, method: str = "sr") -> dict[str, float]:
        """Returns the figures that sum up one method's accuracy–coverage curve."""
        return self.results(cell)[method].curve.metrics()

    def cached(self, key: object, compute: Callable[[], Arrays]) -> Arrays:
        """Computes arrays once for this data, these settings and `repr(key)`."""
        path = self._path(key).with_suffix(".npz")
        if not path.exists():
            arrays = compute()
            with files.atomic_write(path) as file:
                np.savez_compressed(file, format_version=_FORMAT_VERSION, **arrays)
        with np.load(path) as stored:
            if stored["format_version"] > _FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer tfdpsc. Upgrade tfdpsc.")
            return {name: stored[name] for name in stored.files if name != "format_version"}

    def members(self, cell: Cell) -> list[Member]:
        """Trains the cell's models, or carries on from their checkpoints."""
        self.announce(f"{self.variant[0]}, {cell}" if self.variant else str(cell))
        labels = self.data.labels(self.data.train)
        draws = Randomness(f"study/{cell.seed}").uniform(2 * len(labels)).reshape(2, -1)
        is_kept = (labels != 0) | (draws[0] < cell.first_class_kept)
        budget = self._budget(cell, int(is_kept.sum()))
        self._rows.positions = np.where(is_kept, draws[1], np.inf)  # No part holds a dropped row.
        return [self._train(cell, budget, index) for index in range(budget.members)]

    def methods(self, cell: Cell, members: Sequence[Member]) -> dict[str, Method]:
        """Returns the methods that the cell's training offers, by name."""
        loss, scoring = self.training.loss, self.training.scoring
        names = candidates.offered(cell.method.training, loss, cell.method.method == "mcdo")
        return {name: make_method(name, members, loss, scoring) for name in names}

    def score(self, members: Sequence[Member], methods: Mapping[str, Method]) -> dict[str, Scored]:
        """Scores the test split with the `Selector` that an export would hold."""
        labels, scores = Selector(self.data.schema, members).score_records(self.data.test, methods)
        return {name: Scored(one.score, one.top_class == labels) for name, one in scores.items()}

    @functools.cached_property
    def _rows(self) -> loop.TrainingData:
        """The training rows, each a unit of its own. All cells share their frozen features."""
        records = dataclasses.replace(self.data.train, groups=None)
        return loop.TrainingData(records, self.data.schema, self.folder)

    @property
    def _family(self) -> str:
        schema, model = self.data.schema, self.training.model
        return "cnn" if self.variant else model.family(schema.kind, schema.input_shape)

    def _budget(self, cell: Cell, num_rows: int) -> Budget:
        privacy = dataclasses.replace(self.training.privacy, epsilon=cell.epsilon)
        if cell.epsilon == math.inf:
            privacy = dataclasses.replace(privacy, l2_norm_clip=None, clip_quantile=None)
        return split_budget(
            privacy,
            num_rows,
            family=self._family,
            members=cell.method.members(self.training.loss),
            mode=cell.method.ensemble_mode,
            statistic_share=cell.method.statistic_share,
        )

    def _network(self, cell: Cell, index: int) -> Network:
        choice = dataclasses.replace(self.training.model, seed=1000 * cell.seed + index)
        if self.variant:
            return self.variant[1](choice.seed or 0)
        network = build_network(choice, self.data.schema)
        if cell.method.method == "mcdo" and not dropout_layers(network.head):
            return build_network(dataclasses.replace(choice, dropout=_MCDO_RATE), self.data.schema)
        if count := losses.extra_outputs(cell.method.training, network.num_classes):
            return network.with_extra_outputs(count, choice.seed)
        return network

    def _train(self, cell: Cell, budget: Budget, index: int) -> Member:
        network, training = self._network(cell, index), self.training
        objective = functools.partial(
            losses.make_objective, cell.method.training, training.loss, index
        )
        part = Part("study") if budget.runs > 1 else Part("study").shard(index, budget.members)
        task = loop.Task(training.recipe, self._family, objective)
        charge = free(budget.plan, Reason.PUBLIC_DATA, part=part)
        checkpoints = CheckpointManager(self._path(cell) / str(index))
        loop.train(network, self._rows, task, charge, checkpoints)
        return Member(network, [c for step in checkpoints.steps() if (c := checkpoints.load(step))])

    def _path(self, key: object) -> Path:
        model = self.variant[0] if self.variant else self.training.model.fingerprint()
        identity = repr((self.data.fingerprint, model, _changes(self.training), _changes(key)))
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / hashlib.sha256(identity.encode()).hexdigest()[:20]


def _changes(value: object) -> object:
    """Leaves defaults out, so that results stay cached when a version adds a setting."""
    if not dataclasses.is_dataclass(value):
        return value
    return {name: _changes(field) for name, field in non_defaults(value).items()}

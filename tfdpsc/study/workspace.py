"""The trainings of a study on one public data set, and the cache of their results."""

import dataclasses
import functools
import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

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
from tfdpsc.selection import losses
from tfdpsc.selection.scores import Member, Method, dropout_layers, make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import MethodChoice, Target, scores_of
from tfdpsc.study.settings import Training
from tfdpsc.training import loop
from tfdpsc.training.checkpoints import CheckpointManager

Arrays = dict[str, np.ndarray]
_LOG = logging.getLogger(__name__)
_HELD_OUT, _MCDO_RATE = 0.15, 0.1
_FORMAT_VERSION = 1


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


@dataclasses.dataclass(eq=False)
class Workspace:
    """Trains one model on one data set under many budgets and methods, and caches the results.

    Attributes:
        fingerprint: Stands for the data in the names of cached results.
        folder: For results, and for the checkpoints of trainings that are not finished.
        variant: In place of the chosen model, a name and what builds it from a seed.
    """

    name: str
    fingerprint: str
    schema: Schema
    train: Records
    test: Records
    training: Training
    folder: Path
    variant: tuple[str, Callable[[int], Network]] | None = None

    @classmethod
    def of(
        cls, name: str, content: str, dataset: Dataset, training: Training, folder: Path
    ) -> "Workspace":
        """Finds the schema without noise. With no test split, it always holds out the same rows."""
        train, test = dataset.records, dataset.test
        if test is None:
            is_held_out = splits.unit_positions(train, bytes(32)) < _HELD_OUT
            train, test = train.take(~is_held_out), train.take(is_held_out)
        exact = exact_counts(Reason.PUBLIC_DATA)
        schema = discover_schema(train, dataset.declared, exact, len(train), Randomness("study"))
        fingerprint = hashlib.sha256(content.encode()).hexdigest()
        return cls(name, fingerprint, schema, train, test, training, folder)

    def labels(self, records: Records) -> np.ndarray:
        assert records.labels is not None
        return self.schema.label_indices(records.labels)

    def results(self, cell: Cell) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Returns every score that the cell offers for the test rows, and which are right."""

        def compute() -> Arrays:
            members, choice = self.members(cell), cell.method
            names = scores_of(choice.training, self.training.loss, choice.method == "mcdo")
            selector = Selector(self.schema, members)  # As an export would hold.
            labels, scores = selector.score_records(self.test, self.methods(members, names))
            return {k: np.stack([one.score, one.top_class == labels]) for k, one in scores.items()}

        stored = self.cached(cell, compute)
        if cell != Cell(cell.epsilon):  # The side experiments read that one's checkpoints.
            shutil.rmtree(self._path(cell), ignore_errors=True)
        return {name: (score, right > 0) for name, (score, right) in stored.items()}

    def curve(self, cell: Cell, method: str = "sr") -> Curve:
        """Returns one method's accuracy–coverage curve."""
        results, targets = self.results(cell), np.array(self.training.loss.sn_coverages)
        if method == "sn":  # It has a model for each target. The nearest serves each coverage.
            curves = [Curve.of(*results[f"sn/sr@{target:g}"]) for target in targets]
            nearest = np.abs(curves[0].coverage - targets[:, None]).argmin(axis=0)
            return Curve(curves[0].coverage, np.choose(nearest, [one.accuracy for one in curves]))
        name = MethodChoice(method).eligible(list(results), Target())[0]
        if name not in results:
            raise InputError(f"The cached results are from before {method}. Change --output_dir.")
        return Curve.of(*results[name])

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
        variant = f"{self.variant[0]}, " if self.variant else ""
        _LOG.info("Training %s: %s%s", self.name, variant, cell)
        labels = self.labels(self.train)
        draws = Randomness(f"study/{cell.seed}").uniform(2 * len(labels)).reshape(2, -1)
        is_kept = (labels != 0) | (draws[0] < cell.first_class_kept)
        budget = self._budget(cell, int(is_kept.sum()))
        self._rows.positions = np.where(is_kept, draws[1], np.inf)  # No part holds a dropped row.
        return [self._train(cell, budget, index) for index in range(budget.members)]

    def methods(self, members: Sequence[Member], names: Sequence[str]) -> dict[str, Method]:
        loss, scoring = self.training.loss, self.training.scoring
        return {name: make_method(name, members, loss, scoring) for name in names}

    @functools.cached_property
    def _rows(self) -> loop.TrainingData:
        """The training rows, each a unit of its own. All cells share their frozen features."""
        records = dataclasses.replace(self.train, groups=None)
        return loop.TrainingData(records, self.schema, self.folder)

    @property
    def _family(self) -> str:
        kind, shape = self.schema.kind, self.schema.input_shape
        return "cnn" if self.variant else self.training.model.family(kind, shape)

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
        network = build_network(choice, self.schema)
        if cell.method.method == "mcdo" and not dropout_layers(network.head):
            return build_network(dataclasses.replace(choice, dropout=_MCDO_RATE), self.schema)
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
        identity = repr((self.fingerprint, model, _changes(self.training), _changes(key)))
        self.folder.mkdir(parents=True, exist_ok=True)
        return self.folder / hashlib.sha256(identity.encode()).hexdigest()[:20]


def _changes(value: object) -> object:
    """Leaves defaults out, so that results stay cached when a version adds a setting."""
    if not dataclasses.is_dataclass(value):
        return value
    return {name: _changes(field) for name, field in non_defaults(value).items()}

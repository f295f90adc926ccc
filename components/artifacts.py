"""What the steps hand to each other: each kind of artifact, and how to read it."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import files
from tfdpsc.components.cache import Artifact
from tfdpsc.components.settings import fill
from tfdpsc.data.noisy_schema import exact_schema
from tfdpsc.data.records import Records, load_records
from tfdpsc.data.schema import FORMAT_VERSION, ExactSchema, Schema
from tfdpsc.errors import InputError
from tfdpsc.privacy.budget import Budget
from tfdpsc.privacy.events import Part
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision, SingleThreshold, rule_of
from tfdpsc.selection.settings import LossSettings, ScoreSettings, logits_of
from tfdpsc.training.checkpoints import CheckpointManager

if TYPE_CHECKING:
    from tfdpsc.models.network import Network
    from tfdpsc.selection.scores import Member, Method
    from tfdpsc.selection.selector import Selector


# Hashed splits lie in [0, 1). All calibration files take one stretch, and all test files another,
# so any two of a kind compose in sequence.
HELD_OUT, TEST_FILE = (1.0, 2.0), (2.0, 3.0)


class Examples(Artifact):
    """The records, divided into splits. No property gives a split's real size."""

    def split(self, name: str) -> Records:
        """Returns the private records of `train`, `calibration` or `test`. They are read once."""
        return self._read(self.path / f"Split-{name}")

    @functools.cached_property
    def _read(self) -> Callable[[Path], Records]:
        return functools.cache(load_records)

    def part(self, name: str) -> Part:
        """Returns what a mechanism that reads this split is charged on."""
        low, high = TEST_FILE if name == "test" and self.has_own_test else self["edges"][name]
        return Part(self["partition"], low, high, self["unit"])

    def nominal_size(self, name: str) -> float:
        """Returns the public, expected number of units in a split."""
        low, high = self["edges"][name]
        return self["num_units"] * (1.0 if high == HELD_OUT[1] else high - low)

    @property
    def hashed_splits(self) -> list[str]:
        """The names of the splits that are random parts of the private data."""
        return [name for name in self["edges"] if self.nominal_size(name) > 0]

    @property
    def has_own_test(self) -> bool:
        """Whether the test split came from a file of its own."""
        is_apart = "test" in self["edges"] and not self.nominal_size("test")
        return is_apart and len(self.split("test")) > 0

    @property
    def charges(self) -> set[str]:
        """The tokens of the spends that have begun to read these records. See `Run.begin`."""
        return {path.suffix[1:] for path in self.path.glob("charged.*")}

    @property
    def secret(self) -> str:
        """The key of the hash that placed the units."""
        return files.read_json(self.path / "key.json")["key"]

    @property
    def identifiers(self) -> np.ndarray:
        """Hashes of the people whom the data names. Earlier editions kept none."""
        path = self.path / "identifiers.npy"
        return np.load(path) if path.exists() else np.zeros(0, np.uint64)

    @property
    def train_positions(self) -> np.ndarray:
        """Where in [0, 1) the key has put each training row."""
        return np.load(self.path / "train_positions.npy")

    def declared(self, classes: tuple[str, ...] | None = None) -> Schema:
        """Returns what is public about the data, with the classes if the model fixes them."""
        return dataclasses.replace(self._declared, classes=classes) if classes else self._declared

    @functools.cached_property
    def _declared(self) -> Schema:
        return Schema.from_json(self["declared"])

    def exact_schema(self, classes: tuple[str, ...] | None = None) -> ExactSchema:
        """Reads the training split without noise, for a check that may only warn or refuse."""
        exact = self._exact_schema
        return dataclasses.replace(exact, classes=classes) if classes else exact

    @functools.cached_property
    def _exact_schema(self) -> ExactSchema:
        return exact_schema(self.split("train"), self.declared(), self.nominal_size("train"))


class ModelDescription(Artifact):
    """What later steps' keys take from the model. It says nothing of the data.

    It is stored, so that a version with another default model or another free score finds a
    finished run's steps under their old keys. Its properties are the `family` (a built-in model's
    name, `backbone` or `imported`), the `scores` that the trained model will offer, any `classes`
    that it fixes, and about how many `features_to_adapt` its blank Normalization layers have.
    """


class PlannedBudget(Artifact):
    """The noise of everything that will read the data."""

    KIND = "Budget"

    @functools.cached_property
    def budget(self) -> Budget:
        return Budget.from_json(self["budget"])


class ReleasedSchema(Artifact):
    """The classes and the column encodings, declared or paid for."""

    KIND = "Schema"

    @functools.cached_property
    def schema(self) -> Schema:
        stored = files.read_json(self.path / "schema.json", FORMAT_VERSION)
        return Schema.from_json({key: v for key, v in stored.items() if key != "statistics"})

    @property
    def statistics(self) -> list[Any] | None:
        """What the model's blank Normalization layers were adapted to, if they were."""
        return files.read_json(self.path / "schema.json", FORMAT_VERSION).get("statistics")


class Model(Artifact):
    """One trained network and its checkpoints."""

    def network(self, shipped: bool = False) -> "Network":
        """Loads the last step's network. See `Network.load` for `shipped`."""
        from tfdpsc.models.network import Network

        return Network.load(self.path / "network", shipped=shipped)

    def member(self) -> "Member":
        """Loads the network with exactly the checkpoints that it had when it finished."""
        from tfdpsc.selection.scores import Member

        manager, checkpoints = CheckpointManager(self.path / "checkpoints"), []
        for step in self["checkpoints"]:
            if (checkpoint := manager.load(step)) is None:
                raise InputError(
                    f"The checkpoint of step {step} in {manager.folder} is damaged or missing. "
                    f"Restore it from a backup, or delete {self.path} to train, and pay, again."
                )
            checkpoints.append(checkpoint)
        return Member(self.network(shipped=True), checkpoints)


class Methods(Artifact):
    """The scores that a trained model offers, and their settings."""

    def build(self, selector: "Selector") -> dict[str, "Method"]:
        """Returns each score's method, by name."""
        loss, scoring = fill(LossSettings, self["loss"]), fill(ScoreSettings, self["scoring"])
        return {name: selector.method(name, loss, scoring, self["rates"]) for name in self["names"]}


class Scores(Artifact):
    """One split's exact scores, which are as private as the split."""

    def read(self) -> tuple[np.ndarray, dict[str, tuple[np.ndarray, np.ndarray]]]:
        """Returns the labels and, by name, each row's score and whether its answer is right."""
        labels, scores, top_classes = map(self._array, ("labels", "scores", "top_classes"))
        rows = zip(self["bounds"], scores, top_classes, strict=True)
        return labels, {name: (score, top_class == labels) for name, score, top_class in rows}

    @functools.cached_property
    def schema(self) -> Schema:
        """The released schema of the model that scored."""
        return Schema.from_json(self["schema"])

    @property
    def rows(self) -> np.ndarray:
        """Where in its split each scored row lies."""
        return self._array("rows")

    def logits(self, name: str) -> np.ndarray:
        """Returns a score's logits, [rows, classes]. Those of a broken input are NaN."""
        return self._array(f"logits {logits_of(name, list(self['bounds']))}")

    def _array(self, name: str) -> np.ndarray:
        with np.load(self.path / "scores.npz") as stored:
            return stored[name]


@dataclasses.dataclass(frozen=True, eq=False)
class Answers:
    """What the shipped model does with each scored row of a split. As private as the split.

    Attributes:
        rows: Where in the split each row lies.
        labels: The true class, or −1 for a label outside the classes.
        probabilities: As served, [rows, classes].
        prediction: The answer, or −1 for a rejection. It need not be the likeliest class.
        accepted: Whether `score` is at most the threshold.
        score: As served.
        candidates: Marks each row's short list, [rows, classes], if the model gives one.
    """

    rows: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    prediction: np.ndarray
    accepted: np.ndarray
    score: np.ndarray
    candidates: np.ndarray | None = None


class CalibrationRelease(Artifact):
    """The noisy counts of a held-out split. Every threshold is chosen from calibration's."""

    @functools.cached_property
    def content(self) -> Release:
        return Release.from_json(files.read_json(self.path / "release.json"), self["nominal_rows"])


class ChosenRule(Artifact):
    """The rule that accepts or rejects, or the `problems` that kept one from being found."""

    KIND = "Decision"

    @functools.cached_property
    def decision(self) -> Decision | None:
        return self["decision"] and Decision.from_json(self["decision"])

    def apply(self, scores: Scores) -> Answers:
        """Decides on scored rows as the export does. Where no rule was found, it rejects all."""
        (labels, results), decision = scores.read(), self.decision
        rule = rule_of(decision) if decision else SingleThreshold(-1.0)
        decided = rule.apply(scores.logits(self["score"]), results[self["score"]][0])
        return Answers(scores.rows, labels, **decided)


class Evaluation(Artifact):
    """Exact figures from the test split, for the data's owner."""


class ModelBlessing(Artifact):
    """Whether the model is good enough to push and, if not, the `problems`."""


def bless(folder: Path, problems: list[str]) -> dict[str, Any]:
    """Writes TFX's marker, and returns a blessing's properties."""
    (folder / ("NOT_BLESSED" if problems else "BLESSED")).touch()
    return {"blessed": not problems, "problems": problems}

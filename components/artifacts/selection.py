"""The artifacts from a trained model to a pushed one."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import files
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.settings import fill
from tfdpsc.data.schema import Schema
from tfdpsc.selection.candidates import logits_of
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision
from tfdpsc.selection.settings import LossSettings, ScoreSettings

if TYPE_CHECKING:
    from tfdpsc.selection.scores import Method
    from tfdpsc.selection.selector import Selector


def load_selector(schema: ReleasedSchema, models: Sequence[Model]) -> "Selector":
    """Loads what scores raw inputs with these trained models."""
    from tfdpsc.selection.selector import Selector

    return Selector(schema.schema, [model.member() for model in models])


class Methods(Artifact):
    """The scores that a trained model offers, and their settings."""

    def build(self, selector: "Selector") -> dict[str, "Method"]:
        """Returns each score's method, by name."""
        from tfdpsc.selection.scores import make_method

        loss, scoring = fill(LossSettings, self["loss"]), fill(ScoreSettings, self["scoring"])
        return {
            name: make_method(name, selector.members, loss, scoring, self["rates"])
            for name in self["names"]
        }


class Scores(Artifact):
    """One split's exact scores, which are as private as the split."""

    def read(self) -> tuple[np.ndarray, dict[str, tuple[np.ndarray, np.ndarray]]]:
        """Returns the labels and, by name, each row's score and whether its answer is right."""
        with np.load(self.path / "scores.npz") as stored:
            labels = stored["labels"]
            rows = zip(self["bounds"], stored["scores"], stored["top_classes"], strict=True)
            return labels, {name: (score, top_class == labels) for name, score, top_class in rows}

    @property
    def has_logits(self) -> bool:
        """False for the first release's scores, which hold no `logits`, `rows` or `schema`."""
        return "schema" in self.properties

    @property
    def schema(self) -> Schema:
        """The released schema of the model that scored."""
        return Schema.from_json(self["schema"])

    @property
    def rows(self) -> np.ndarray:
        """Where in its split each scored row lies."""
        with np.load(self.path / "scores.npz") as stored:
            return stored["rows"]

    def logits(self, name: str) -> np.ndarray:
        """Returns a score's logits, [rows, classes]. Those of a broken input are NaN."""
        with np.load(self.path / "scores.npz") as stored:
            return stored[f"logits {logits_of(name, list(self['bounds']))}"]


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """What the shipped model does with each scored row of a split. As private as the split.

    Attributes:
        rows: Where in the split each row lies.
        labels: The true class, or −1 for a label outside the classes.
        probabilities: As served, [rows, classes].
        prediction: The answer, or −1 for a rejection. It need not be the `top_class`.
        accepted: Whether `score` is at most the threshold.
        score: As served.
    """

    rows: np.ndarray
    labels: np.ndarray
    probabilities: np.ndarray
    prediction: np.ndarray
    accepted: np.ndarray
    score: np.ndarray

    @property
    def top_class(self) -> np.ndarray:
        """The likeliest class, also where the row is rejected."""
        return self.probabilities.argmax(axis=1)


class CalibrationRelease(Artifact):
    """The noisy counts that every threshold is chosen from."""

    def read(self) -> Release:
        return Release.from_json(files.read_json(self.path / "release.json"), self["nominal_rows"])


class ChosenRule(Artifact):
    """The rule that accepts or rejects, or the `problems` that kept one from being found."""

    KIND = "Decision"

    @property
    def decision(self) -> Decision | None:
        return self["decision"] and Decision.from_json(self["decision"])

    def apply(self, scores: Scores) -> Outcomes:
        """Decides on scored rows as the export does. Where no rule was found, it rejects all."""
        from tfdpsc.selection import rules

        (labels, results), decision = scores.read(), self.decision
        rule = rules.rule_of(decision) if decision else rules.SingleThreshold(-1.0)
        decided = rule.apply(scores.logits(self["score"]), results[self["score"]][0])
        return Outcomes(scores.rows, labels, **decided)


class Evaluation(Artifact):
    """Exact figures from the test split, for the data's owner."""


class Export(Artifact):
    """A SavedModel with its privacy report."""

    FOLDER = "Format-Serving"

    @property
    def saved_model(self) -> Path:
        return self.path / self.FOLDER


class ModelBlessing(Artifact):
    """Whether the model is good enough to push and, if not, the `problems`."""


class InfraBlessing(Artifact):
    """Whether a server can run the export and, if not, the `problems`."""


class PushedModel(Artifact):
    """The `path` of a pushed version."""


def bless(folder: Path, problems: list[str]) -> dict[str, Any]:
    """Writes TFX's marker, and returns a blessing's properties."""
    (folder / ("NOT_BLESSED" if problems else "BLESSED")).touch()
    return {"blessed": not problems, "problems": problems}

"""The cache keys of a run's steps, which are a stored format.

A finished run is found again by these keys, and an execution whose key has changed would be paid
for again. So no name, order, default or version here may change for a step that spends, or for one
before it. A new parameter needs an entry in `unset`. `tests/compatibility/test_keys.py` holds
golden hashes.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tfdpsc import fingerprints


@dataclasses.dataclass(frozen=True)
class Step:
    """A kind of cached work, by all that is stored about it.

    Attributes:
        name: Its folder under `pipeline/`.
        activity: What the user is told while it runs.
        outputs: The stored kind of each output, by key.
        inputs: The names of the artifacts that it takes, in order. All else is a parameter.
        unset: For a parameter, the value at which it is left out of the key.
        version: Raised when a fix makes the stored outputs wrong.
    """

    name: str
    activity: str
    outputs: Mapping[str, str]
    inputs: str = ""
    unset: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    version: int = 1

    def parameters(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the parameters that enter the key, as JSON."""
        return {
            name: identity(value)
            for name, value in arguments.items()
            if name not in self.inputs.split()
            and (name not in self.unset or value != self.unset[name])
        }

    def key(self, parameters: Mapping[str, Any], inputs: Sequence[tuple[str, str, str]]) -> str:
        """Hashes the parameters, and each input's name, execution token and output key."""
        text = json.dumps([self.version, parameters, inputs], sort_keys=True, default=float)
        return hashlib.sha256(text.encode()).hexdigest()


def identity(value: Any) -> Any:
    """Returns what stands for a parameter: data by its content, and settings by what is set."""
    if hasattr(value, "fingerprint"):
        return value.fingerprint()
    if dataclasses.is_dataclass(value):
        return {name: identity(item) for name, item in fingerprints.non_defaults(value).items()}
    if isinstance(value, tuple | list):
        return [identity(item) for item in value]
    return float(value) if type(value) is int else value  # epsilon=3 is epsilon=3.0.


_EXAMPLES, _BUDGET = {"examples": "Examples"}, {"budget": "Budget"}
_MODEL, _LABELS = {"model": "Model"}, {"labels": "Labels"}
_ABOUT_MODEL, _ABOUT_PUBLIC = (
    {"description": "ModelDescription"},
    {"description": "PublicDescription"},
)
_TRAINING = {"training": "plain", "member": 0}

READING = Step(
    "ExampleGen",
    "Reading the data",
    _EXAMPLES,
    unset={
        "insecure_seed": None,
        "by_rank": False,
        "edition": 1,
        "picture_shape": None,
        "declarations": (),
    },
)
PICTURE_SHAPE = Step("PictureShape", "Finding the model's input size", _ABOUT_MODEL)
HELD_OUT = Step(
    "HeldOutGen",
    "Reading the held-out data",
    _EXAMPLES,
    "training_examples",
    {"is_separate": False},
)
TEST_FILE = Step("TestGen", "Reading the test data", _EXAMPLES, "training_examples")
PUBLIC_SPLITS = Step(
    "PublicSplitCheck",
    "Checking the public splits",
    _ABOUT_PUBLIC,
    "examples held_out test",
    {"cohorts": 0},
)
PUBLIC_DATA = Step(
    "PublicCheck",
    "Checking the public data",
    _ABOUT_PUBLIC,
    "examples held_out",
    {"for_student": True, "cohorts": 0},
)
MODEL_CHECK = Step(
    "ModelCheck",
    "Checking the model",
    _ABOUT_MODEL,
    "examples",
    {"training": "plain", "class_weights": ()},
)
BUDGET = Step(
    "BudgetSplitter",
    "Calibrating the noise",
    _BUDGET,
    "examples",
    {
        "family": "imported",
        "members": 1,
        "mode": "composed",
        "statistic_share": 0.0,
        "classes": None,
        "space": None,
        "features_to_adapt": 0,
    },
)
DISCOVERY = Step(
    "SchemaGen",
    "Fixing the classes and the encoding",
    {"schema": "Schema"},
    "examples budget",
    {"classes": None, "model": None},
)
TRAINING = Step("Trainer", "Preparing to train", _MODEL, "examples schema budget", _TRAINING)
SEARCH = Step(
    "Tuner",
    "Searching (the number of trials is secret)",
    _MODEL,
    "examples schema budget",
    {**_TRAINING, "learning_rates": ()},
)
PUBLIC_SEARCH = Step(
    "PublicTuner", "Searching on the public data", {"trials": "Trials"}, "examples", {"loss": None}
)
VOTE_BUDGET = Step(
    "PateBudget",
    "Fixing the noise and the caps",
    _BUDGET,
    "examples",
    {"family": "imported", "num_public": None, "classes": None},
)
QUERIES = Step("QueryGen", "Choosing what to ask", {"queries": "Queries"}, "schema budget")
TEACHERS = Step(
    "TeacherTrainer", "Training the teachers", {"votes": "Votes"}, "examples schema budget queries"
)
LABELLING = Step("Labeller", "Voting", _LABELS, "examples budget votes")
OPEN_VOTE = Step("OpenVote", "Training the teachers", _LABELS, "examples schema budget")
STUDENT = Step(
    "StudentTrainer",
    "Training the student",
    _MODEL,
    "examples schema budget queries labels",
    _TRAINING,
)
METHODS = Step(
    "MethodGen",
    "Loading the checkpoints",
    {"methods": "Methods"},
    "schema models",
    {"public_data": None},
)
SCORING = Step(
    "Scorer",
    "Scoring",
    {"scores": "Scores"},
    "examples schema models methods",
    {"insecure_seed": None, "with_logits": False},
)
CALIBRATION = Step(
    "Calibrator",
    "Calibrating",
    {"release": "CalibrationRelease"},
    "examples scores budget",
    {"public": False, "number": 0},
)
TEST_RELEASE = Step(
    "TestRelease",
    "Testing",
    {"release": "CalibrationRelease"},
    "models budget",
    {"public_scores": None},
)
COHORT = Step("CohortGen", "Reading the new data", _EXAMPLES)
UNITS = Step("UnitGen", "Listing who has paid", {"units": "Artifact"}, "examples")
COHORT_BUDGET = Step("CohortBudget", "Calibrating the noise", _BUDGET, "examples")
HEAD_COUNT = Step("HeadCount", "Counting the new units", {"count": "Artifact"}, "examples budget")
UPDATE = Step("Updater", "Preparing to train", _MODEL, "examples schema budget count start")

# No spend comes after these, so their versions may rise.
THRESHOLD = Step(
    "Thresholder", "Choosing the threshold", {"decision": "Decision"}, "release", version=2
)
EVALUATION = Step(
    "Evaluator",
    "Evaluating",
    {"evaluation": "Evaluation", "blessing": "ModelBlessing"},
    "examples schema models scores release decision",
    {"test_is_public": False, "report_by": (), "test_release": None},
    version=3,
)
EXPORT = Step(
    "Exporter", "Exporting", {"export": "Export"}, "schema models methods decision", version=3
)
VALIDATION = Step(
    "InfraValidator",
    "Checking the export in a fresh process",
    {"blessing": "InfraBlessing"},
    "export schema models methods decision",
)
REHEARSAL = Step("Rehearsal", "Rehearsing on made-up rows", {"passed": "Artifact"}, "examples")

"""The cache keys of a run's steps, which are a stored format.

A finished run is found again by these keys, and an execution whose key has changed would be paid
for again. So no name, order, default or version here may change for a step that spends, or for one
before it. A new parameter needs a name of its own, and an entry in `_UNSET`.
`tests/compatibility/test_keys.py` holds golden hashes.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from tfdpsc import fingerprints

# The value at which a parameter is left out of a key, as it was before the parameter existed.
_UNSET: dict[str, Any] = {
    **dict.fromkeys(("classes", "insecure_seed", "loss", "model", "num_public", "space"), None),
    **dict.fromkeys(("picture_shape", "public_data", "public_scores", "test_release"), None),
    **dict.fromkeys(("by_rank", "is_separate", "public", "test_is_public", "with_logits"), False),
    **dict.fromkeys(("class_weights", "declarations", "learning_rates", "report_by"), ()),
    **dict.fromkeys(("cohorts", "features_to_adapt", "member", "number", "statistic_share"), 0),
    "edition": 1,
    "family": "imported",
    "for_student": True,
    "members": 1,
    "mode": "composed",
    "training": "plain",
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A kind of cached work, by all that is stored about it.

    Attributes:
        name: Its folder under `pipeline/`.
        activity: What the user is told while it runs.
        outputs: The stored kind of each output, by key.
        inputs: The names of the artifacts that it takes, in order. All else is a parameter.
        always: The parameters that are in the key even at their `_UNSET` values.
        version: Raised when a fix makes the stored outputs wrong.
    """

    name: str
    activity: str
    outputs: Mapping[str, str]
    inputs: str = ""
    always: str = ""
    version: int = 1

    def parameters(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the parameters that enter the key, as JSON."""
        unset = {name for name in arguments.keys() & _UNSET if arguments[name] == _UNSET[name]}
        left_out = {*self.inputs.split(), *unset} - {*self.always.split()}
        return {name: identity(value) for name, value in arguments.items() if name not in left_out}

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
_SCHEMA, _MODEL, _LABELS = {"schema": "Schema"}, {"model": "Model"}, {"labels": "Labels"}
_METHODS, _SCORES = {"methods": "Methods"}, {"scores": "Scores"}
_RELEASE, _ABOUT_MODEL = {"release": "CalibrationRelease"}, {"description": "ModelDescription"}
_ABOUT_PUBLIC = {"description": "PublicDescription"}
_PLAN, _SHIPPED = "examples schema budget", "schema models methods decision"

READING = Step("ExampleGen", "Reading the data", _EXAMPLES)
PICTURE_SHAPE = Step("PictureShape", "Finding the model's input size", _ABOUT_MODEL)
HELD_OUT = Step("HeldOutGen", "Reading the held-out data", _EXAMPLES, "training_examples")
TEST_FILE = Step("TestGen", "Reading the test data", _EXAMPLES, "training_examples")
PUBLIC_SPLITS = Step(
    "PublicSplitCheck", "Checking the public splits", _ABOUT_PUBLIC, "examples held_out test"
)
PUBLIC_DATA = Step("PublicCheck", "Checking the public data", _ABOUT_PUBLIC, "examples held_out")
MODEL_CHECK = Step("ModelCheck", "Checking the model", _ABOUT_MODEL, "examples")
BUDGET = Step("BudgetSplitter", "Calibrating the noise", _BUDGET, "examples")
DISCOVERY = Step("SchemaGen", "Fixing the classes and the encoding", _SCHEMA, "examples budget")
TRAINING = Step("Trainer", "Preparing to train", _MODEL, _PLAN)
METHODS = Step("MethodGen", "Loading the checkpoints", _METHODS, "schema models")
SCORING = Step("Scorer", "Scoring", _SCORES, "examples schema models methods")
CALIBRATION = Step("Calibrator", "Calibrating", _RELEASE, "examples scores budget")
TEST_RELEASE = Step("TestRelease", "Testing", _RELEASE, "models budget")

SEARCH = Step("Tuner", "Searching (the number of trials is secret)", _MODEL, _PLAN)
PUBLIC_SEARCH = Step(
    "PublicTuner", "Searching on the public data", {"trials": "Trials"}, "examples"
)

VOTE_BUDGET = Step("PateBudget", "Fixing the noise and the caps", _BUDGET, "examples")
QUERIES = Step("QueryGen", "Choosing what to ask", {"queries": "Queries"}, "schema budget")
TEACHERS = Step("TeacherTrainer", "Training the teachers", {"votes": "Votes"}, f"{_PLAN} queries")
LABELLING = Step("Labeller", "Voting", _LABELS, "examples budget votes")
OPEN_VOTE = Step("OpenVote", "Training the teachers", _LABELS, _PLAN)
STUDENT = Step("StudentTrainer", "Training the student", _MODEL, f"{_PLAN} queries labels")

COHORT = Step("CohortGen", "Reading the new data", _EXAMPLES)
COHORT_BUDGET = Step("CohortBudget", "Calibrating the noise", _BUDGET, "examples")
HEAD_COUNT = Step("HeadCount", "Counting the new units", {"count": "Artifact"}, "examples budget")
UPDATE = Step("Updater", "Preparing to train", _MODEL, f"{_PLAN} count start", "training member")

# No spend comes after these, so their versions may rise.
THRESHOLD = Step(
    "Thresholder", "Choosing the threshold", {"decision": "Decision"}, "release", version=2
)
EVALUATION = Step(
    "Evaluator",
    "Evaluating",
    {"evaluation": "Evaluation", "blessing": "ModelBlessing"},
    "examples schema models scores release decision",
    version=3,
)
EXPORT = Step("Exporter", "Exporting", {"export": "Export"}, _SHIPPED, version=3)
VALIDATION = Step(
    "InfraValidator",
    "Checking the export in a fresh process",
    {"blessing": "InfraBlessing"},
    f"export {_SHIPPED}",
)
REHEARSAL = Step("Rehearsal", "Rehearsing on made-up rows", {"passed": "Artifact"}, "examples")

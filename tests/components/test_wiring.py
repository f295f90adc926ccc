"""No wiring of our components can ship something unpaid. These are refused before any spend."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.components.scripts import Gate, evaluated, pusher, scores, trained
from tfdpsc import InputError, components
from tfdpsc.components import (
    Artifact,
    BudgetSplitter,
    Calibrator,
    Component,
    Evaluator,
    ExampleGen,
    Pipeline,
    Pusher,
    Trainer,
)
from tfdpsc.components.artifacts import Model, ModelBlessing
from tfdpsc.components.cache import Execution
from tfdpsc.components.tuner import Tuner


def trainer(run, **changes):
    given = {"examples": run.examples, "budget": run.budget, "num_checkpoints": 2}
    return Trainer(**{**given, **changes})


def calibrator(run, split="calibration", **changes):
    return Calibrator(**{"scores": scores(run, split), "budget": run.budget, **changes})


def own(base=Component, **members):
    declared = {"OUTPUTS": {"files": Artifact}, "run": lambda self, job: {}, **members}
    return type("Mine", (base,), declared)


def forged_model(run):
    return own(OUTPUTS={"model": Model})().outputs["model"]


def stored(kind):
    return kind(Execution(Path("other/pipeline/Trainer"), "key", "token", 1, {}), "model")


# Each takes a sound ensemble of two, and another like it, and returns a pipeline's components.
WRONG = {
    "one member twice": (lambda a, b: [*a.trainers, trainer(a, member=1)], r"are \[0, 1, 1\]"),
    "a member too many": (lambda a, b: [*a.trainers, trainer(a, member=2)], "members=2"),
    "a member too few": (lambda a, b: a.trainers[:1], "one Trainer for each"),
    "a member from the end": (lambda a, b: [a.trainers[0], trainer(a, member=-1)], "from 0 to 1"),
    "a budget for other examples": (
        lambda a, b: [a.trainers[0], trainer(a, member=1, examples=b.examples)],
        "2 ExampleGens",
    ),
    "a budget for each member": (
        lambda a, b: [
            trainer(a, budget=BudgetSplitter(examples=a.examples).outputs["budget"]) for _ in "12"
        ],
        "2 BudgetSplitters",
    ),
    "a larger budget to calibrate": (
        lambda a, b: [
            calibrator(a, budget=BudgetSplitter(examples=a.examples, epsilon=99).outputs["budget"])
        ],
        "2 BudgetSplitters",
    ),
    "a calibration split under another key": (
        lambda a, b: [calibrator(a, scores=scores(a, "calibration", examples=b.examples))],
        "2 ExampleGens",
    ),
    "calibrating on the training split": (lambda a, b: [calibrator(a, "train")], "of the train"),
    "calibrating on the test split": (lambda a, b: [calibrator(a, "test")], "of the test"),
    "testing on the calibration split": (
        lambda a, b: [Evaluator(scores=scores(a, "calibration"), decision=a.decision)],
        "never saw",
    ),
    "another model's threshold": (
        lambda a, b: [Pusher(decision=b.decision, blessings=[a.blessing])],
        "has 2",
    ),
    "a second release": (
        lambda a, b: [Pusher(decision=calibrator(a).outputs["decision"], blessings=[a.blessing])],
        "2 Calibrators",
    ),
    "a threshold for one of the members": (
        lambda a, b: [
            *a.trainers,
            calibrator(a, scores=scores(a, "calibration", models=a.models[:1])),
        ],
        "each Trainer's model once",
    ),
    "a model from another folder": (
        lambda a, b: [calibrator(a, scores=scores(a, "calibration", models=[stored(Model)]))],
        "in the same pipeline",
    ),
    "a model of the script's making": (
        lambda a, b: [
            *a.trainers,
            calibrator(a, scores=scores(a, "calibration", models=[forged_model(a)])),
        ],
        "may only look and block",
    ),
    "a blessing of the script's making": (
        lambda a, b: [Pusher(decision=a.decision, blessings=[stored(ModelBlessing)])],
        "in the same pipeline",
    ),
    "no blessing": (lambda a, b: [Pusher(decision=a.decision, blessings=[])], "no Evaluator"),
    "the Evaluator's blessing left out": (
        lambda a, b: [a.evaluator, Pusher(decision=a.decision, blessings=[])],
        "Evaluator.outputs.* could block nothing",
    ),
    "the script's blessing left out": (
        lambda a, b: [pusher(a), Gate(looks_at=a.decision)],
        "Gate.outputs.* could block nothing",
    ),
    "a Trainer of the script's own": (
        lambda a, b: [a.trainers[0], own(Trainer)(examples=a.examples, budget=a.budget, member=1)],
        "may only look and block",
    ),
    "a step that is not public": (
        lambda a, b: [*a.trainers, object.__new__(Tuner)],
        "may only look and block",
    ),
    "a spend of the script's own": (
        lambda a, b: [*a.trainers, own(spend=lambda self, get: None)()],
        "may only look and block",
    ),
    "members of two kinds": (
        lambda a, b: [a.trainers[0], trainer(a, member=1, model="mlp")],
        "differ in `model`",
    ),
    "scores of two kinds": (
        lambda a, b: [
            Evaluator(scores=scores(a, "test", sctd_k=1.0), decision=a.decision),
        ],
        "differ in `sctd_k`",
    ),
    "an ensemble's method for one model": (
        lambda a, b: [calibrator(trained("digits", members=1), method="de")],
        "trains 5 model",
    ),
    "a setting in the wrong place": (lambda a, b: [trainer(a, epsilon=9)], "to the BudgetSplitter"),
    "an optimizer that has no name": (
        lambda a, b: [trainer(a, optimizer=object())],
        "takes a name",
    ),
    "a misspelt setting": (lambda a, b: [trainer(a, learnig_rate=9)], "mean learning_rate"),
    "a component for its output": (
        lambda a, b: [trainer(a, examples=ExampleGen(data="digits"))],
        r'takes outputs\["examples"\]',
    ),
    "a setting that cannot be cached": (
        lambda a, b: [pusher(a, Gate(looks_at=a.evaluator))],
        "cache key",
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_wiring_is_refused_before_anything_is_written(case, blobs_file, tmp_path):
    wire, message = WRONG[case]
    runs = [evaluated(trained(blobs_file)) for _ in range(2)]
    with pytest.raises(InputError, match=message):
        Pipeline(components=wire(*runs), output_dir=tmp_path / "out").run()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_public_names_load_when_used_and_without_tensorflow():
    script = (
        "import sys, tfdpsc.components; assert 'tfdpsc.components.pipeline' not in sys.modules; "
        "from tfdpsc.components import *; assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    assert dir(components) == sorted(components.__all__)

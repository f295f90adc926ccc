"""`tfdpsc study`: compares selection methods on public data."""

import dataclasses
import shlex
import sys
from pathlib import Path

from tfdpsc.components.settings import fill
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.launch.command import Command, Group, Options, require
from tfdpsc.launch.stages import DEVICE, Output
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.study.settings import NOTICE, Study, Training
from tfdpsc.training.replicas import Distribution
from tfdpsc.training.settings import TrainingSettings

_SHOWN = ("accuracy", "normalized_score", "auc")


def _act(options: Options) -> None:
    folder = Path(require(options, "output_dir", "a folder for the results")).expanduser()
    study = fill(Study, options)
    training = Training(*(fill(field.type, options) for field in dataclasses.fields(Training)))
    if training.scoring.sctd_weighting == "empirical":
        raise InputError("A study tries the empirical weights with --experiments=sctd. Use that.")
    reading = fill(Source, {**options, "data": ""})
    print(NOTICE, file=sys.stderr)
    fill(Distribution, options).select_device()

    from tfdpsc.launch import terminal
    from tfdpsc.study.runner import run_study

    def announce(text: str) -> None:
        print(f"Training {text}", file=sys.stderr)

    rows = []
    for table in run_study(study, training, reading, folder, _command(options), announce):
        for epsilon in study.epsilons:
            for method in study.methods:
                own = [r for r in table.rows if (r["epsilon"], r["method"]) == (epsilon, method)]
                means = (sum(row[name] for row in own) / len(own) for name in _SHOWN)
                rows.append([table.title, f"{epsilon:g}", method, *means])
    terminal.show_table(
        ["Data", "ε", "Method", "Accuracy", "Normalized score", "Accuracy–coverage area"], rows
    )
    print(f"\nResults: {folder / 'study.html'} and {folder / 'results.csv'}")


def _command(options: Options) -> str:
    values = {k: ",".join(map(str, v)) if type(v) is tuple else v for k, v in options.items()}
    return shlex.join(["tfdpsc", "study", *(f"--{name}={value}" for name, value in values.items())])


COMMAND = Command(
    "study",
    f"Compares selection methods over data sets, budgets and seeds. {NOTICE}",
    [
        Group(Output, only=("output_dir",)),
        Group(Study),
        Group(Source, without=("data", "test_data", "group_column")),
        Group(ModelChoice, without=("seed",)),
        Group(PrivacySettings, without=("epsilon", "noise_multiplier", "insecure_seed")),
        Group(TrainingSettings, without=("class_weights", "max_rows_per_group")),
        Group(LossSettings),
        Group(ScoreSettings),
        DEVICE,
    ],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())

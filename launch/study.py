"""Compares selection methods over data sets, budgets and seeds.

Example:
    tfdpsc study --datasets=digits --epsilons=inf,3 --output_dir=study
"""

import dataclasses
import sys
import textwrap
from pathlib import Path

import filelock

from tfdpsc.components.settings import fill
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.launch.command import DEVICE, FOLDER, Command, Group, Options, Output
from tfdpsc.launch.terminal import WIDTH, command_line, say, show_table
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.study.settings import NOTICE, Study, Training
from tfdpsc.training.devices import Distribution
from tfdpsc.training.settings import TrainingSettings


def _act(output: Output, options: Options) -> None:
    folder = Path(output.output_dir).expanduser()
    study = fill(Study, options)
    training = Training(*(fill(field.type, options) for field in dataclasses.fields(Training)))
    if training.scoring.sctd_weighting == "empirical":
        raise InputError("A study tries the empirical weights with --experiments=sctd. Use that.")
    reading = fill(Source, {**options, "data": ""})
    print(NOTICE, file=sys.stderr)
    fill(Distribution, options).select_device()

    import pandas

    from tfdpsc.study import report

    command = command_line("study", {"output_dir": output.output_dir, **options})
    try:
        with filelock.FileLock(folder / "cache/.lock", timeout=0):
            rows = report.perform(study, training, reading, folder, command)
    except filelock.Timeout:
        raise InputError(f"Another study is using {folder}. Give another --output_dir.") from None
    say(f"Results: {folder / 'study.html'} and {folder / 'results.csv'}")
    cells = pandas.DataFrame(rows).groupby(["section", "epsilon", "method"], sort=False)
    means = cells[["accuracy", "normalized_score", "auc"]].mean().itertuples()
    show_table(
        ["Data", "ε", "Method", "Accuracy", "Normalized score", "Accuracy–coverage area"],
        ([data, f"{epsilon:g}", method, *figures] for (data, epsilon, method), *figures in means),
    )


_GROUPS = [
    FOLDER,
    Group(Study),
    Group(Source, without=("data", "test_data", "group_column")),
    Group(ModelChoice, without=("seed",)),
    Group(PrivacySettings, without=("epsilon", "noise_multiplier", "insecure_seed")),
    Group(TrainingSettings, without=("class_weights", "max_rows_per_group")),
    Group(LossSettings),
    Group(ScoreSettings),
    DEVICE,
]
_FIRST_FLAGS = ("output_dir", "datasets", "label", "model", "epsilons", "methods", "seeds")
COMMAND = Command(
    "study", f"{textwrap.fill(NOTICE, WIDTH)}\n\n{__doc__}", _GROUPS, _act, _FIRST_FLAGS
)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())

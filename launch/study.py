"""Compares selection methods over data sets, budgets and seeds.

Example:
    tfdpsc study --datasets=digits --epsilons=inf,3 --output_dir=study
"""

import dataclasses
import functools
import itertools
import statistics
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from tfdpsc.study.workspace import Workspace

_SHOWN = {
    "accuracy": "Accuracy",
    "normalized_score": "Normalized score",
    "auc": "Accuracy–coverage area",
}


def _act(output: Output, options: Options) -> None:
    folder = Path(output.output_dir).expanduser()
    study = fill(Study, options)
    training = Training(*(fill(field.type, options) for field in dataclasses.fields(Training)))
    if training.scoring.sctd_weighting == "empirical":
        raise InputError("A study tries the empirical weights with --experiments=sctd. Use that.")
    reading = fill(Source, {**options, "data": ""})
    print(NOTICE, file=sys.stderr)
    fill(Distribution, options).select_device()

    from tfdpsc.study import experiments, report

    command = command_line("study", {"output_dir": output.output_dir, **options})
    cache = folder / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(cache / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(f"Another study is using {folder}. Give another --output_dir.") from None
    comparisons, sides = [], []
    with lock:
        workspaces = _workspaces(study, training, reading, cache)
        for name, reference in itertools.zip_longest(study.sources, study.reference_accuracies):
            workspace = workspaces.pop(name)  # So that its features leave the memory afterwards.
            comparisons.append(report.compare_methods(workspace, study, name, reference))
            if len(comparisons) == 1:
                sides = experiments.perform(workspace, study)
            report.write([*comparisons, *sides], folder, command)

    say(f"Results: {folder / 'study.html'} and {folder / 'results.csv'}")
    rows = (
        [section.title, f"{epsilon:g}", method]
        + [statistics.fmean(section.values(metric, epsilon, method)) for metric in _SHOWN]
        for section, epsilon, method in itertools.product(
            comparisons, study.epsilons, study.methods
        )
    )
    show_table(["Data", "ε", "Method", *_SHOWN.values()], rows)


def _workspaces(
    study: Study, training: Training, reading: Source, cache: Path
) -> "dict[str, Workspace]":
    """Reads every data set and builds its model, so that none is refused after hours."""
    from tfdpsc.data.reading import read
    from tfdpsc.models.build import build_network
    from tfdpsc.study.workspace import StudyData, Workspace

    workspaces, problems = {}, []
    for index, (name, path) in enumerate(study.sources.items()):
        try:
            source = dataclasses.replace(reading, data=path)
            dataset = read(source, scratch=cache)
            if study.validation:
                dataset = dataclasses.replace(dataset, test=None)
            data = StudyData.of(dataset, f"{source.fingerprint()}/{study.validation}")
            build_network(training.model, data.schema)
            if index == 0 and study.ood_data is not None:
                read(Source(study.ood_data), data.schema, scratch=cache)
            workspaces[name] = Workspace(data, training, cache, functools.partial(_announce, name))
        except InputError as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise InputError(f"The study did not start. {' '.join(problems)}")
    return workspaces


def _announce(name: str, cell: str) -> None:
    say(f"Training {name}: {cell}", sys.stderr)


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

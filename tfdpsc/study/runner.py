"""Runs a study, and writes `results.csv` and `study.html`."""

import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path

import filelock

from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.study import comparison, report
from tfdpsc.study.data import StudyData
from tfdpsc.study.report import Section
from tfdpsc.study.settings import Study, Training
from tfdpsc.study.workspace import Workspace


def run_study(
    study: Study,
    training: Training,
    reading: Source,
    folder: Path,
    command: str,
    announce: Callable[[str], None],
) -> list[Section]:
    """Runs what is not cached yet. `reading` holds the options that all data sets are read with."""
    sources = {
        name: dataclasses.replace(reading, data=data) for name, data in study.sources.items()
    }
    for source in [*sources.values(), *([Source(study.ood_data)] if study.ood_data else [])]:
        source.fingerprint()  # A missing file is refused now, and not after hours.
    cache = folder / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(cache / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(f"Another study is using {folder}. Give another --output_dir.") from None

    tables: list[Section] = []
    experiments: list[Section] = []
    with lock:
        for index, (name, source) in enumerate(sources.items()):

            def tell(text: str, name: str = name) -> None:
                announce(f"{name}: {text}")

            workspace = Workspace(
                StudyData.read(source, study.validation, cache), training, cache, tell
            )
            references = study.reference_accuracies
            tables.append(
                comparison.run(workspace, study, name, references[index] if references else None)
            )
            for experiment in study.chosen_experiments if index == 0 else ():
                module = importlib.import_module(f"tfdpsc.study.experiments.{experiment}")
                experiments.append(module.run(workspace, study))
            report.write([*tables, *experiments], folder, command)
    return tables

"""Runs a study, and writes `results.csv` and `study.html`."""

import csv
import dataclasses
import importlib
import io
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from tfdpsc import files
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation import page
from tfdpsc.study import comparison
from tfdpsc.study.data import StudyData
from tfdpsc.study.report import Section
from tfdpsc.study.settings import NOTICE, Study, Training
from tfdpsc.study.workspace import Lab


def conduct(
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

            lab = Lab(StudyData.read(source, study.validation, cache), training, cache, tell)
            references = study.reference_accuracies
            tables.append(
                comparison.run(lab, study, name, references[index] if references else None)
            )
            for experiment in study.chosen_experiments if index == 0 else ():
                module = importlib.import_module(f"tfdpsc.study.experiments.{experiment}")
                experiments.append(module.run(lab, study))
            _write([*tables, *experiments], folder, command)
    return tables


def _write(sections: Sequence[Section], folder: Path, command: str) -> None:
    rows = [{"section": s.title, **row, "command": command} for s in sections for row in s.rows]
    columns = [name for name in dict.fromkeys(k for row in rows for k in row) if name != "command"]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "command", "format_version"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        cells = {name: page.as_text(v) if isinstance(v, str) else v for name, v in row.items()}
        writer.writerow({**cells, "format_version": 1})
    with files.atomic_write(folder / "results.csv") as file:
        file.write(text.getvalue().encode())

    parts = [page.text("p", NOTICE, "warning"), page.text("pre", command)]
    for section in sections:
        parts += [page.text("h2", section.title), *section.parts]
    with files.atomic_write(folder / "study.html") as file:
        file.write(page.page("Selective classification under privacy", parts).encode())

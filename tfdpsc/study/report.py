"""A whole study: the comparison of methods, the experiments, `results.csv` and `study.html`."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas

from tfdpsc import files
from tfdpsc.data.reading import read
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation import pages, plots
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.tables import TextTable, escape_formula
from tfdpsc.models.build import build_network
from tfdpsc.selection.settings import ENSEMBLE_METHODS, LOSS_METHODS, MethodChoice
from tfdpsc.study.experiments import Experiments, Rows
from tfdpsc.study.settings import EXPERIMENTS, NOTICE, Study, Training, epsilon_title
from tfdpsc.study.workspace import Cell, Workspace

Curves = dict[tuple[float, str], list[Curve]]  # By ε and method, one for each seed.
_TABLES = {
    "accuracy": "Accuracy",
    "normalized_score": "Normalized score (lower is better)",
    "auc": "Area under the accuracy–coverage curve",
    "coverage_at_non_private": "Coverage at the same method's accuracy without privacy",
    "coverage_at_reference": "Coverage at the reference accuracy",
}


class Section(NamedTuple):
    """One data set's comparison, or one experiment: what the page shows, and the CSV's rows."""

    title: str
    parts: list[Any]
    rows: Rows


def perform(study: Study, training: Training, reading: Source, folder: Path, command: str) -> Rows:
    """Runs the study, and writes its results after each data set. Returns the comparisons' rows."""
    workspaces, comparisons, sides = _workspaces(study, training, reading, folder / "cache"), [], []
    for name, reference in itertools.zip_longest(study.sources, study.reference_accuracies):
        workspace = workspaces.pop(name)  # So that its features leave the memory afterwards.
        grid = itertools.product(study.epsilons, study.methods)
        curves = {pair: _curves(workspace, study, *pair) for pair in grid}
        rows = list(_rows(curves, reference))
        parts = list(_shown(workspace, study, curves, rows, reference))
        comparisons.append(Section(name, parts, rows))
        for experiment, title in EXPERIMENTS.items():
            if len(comparisons) == 1 and {experiment, "all"} & set(study.experiments):
                parts = list(getattr(Experiments(workspace, study), experiment)())
                sides.append(Section(title, parts, next((p for p in parts if type(p) is list), [])))
        write([*comparisons, *sides], folder, command)
    return [{"section": section.title, **row} for section in comparisons for row in section.rows]


def write(sections: Sequence[Section], folder: Path, command: str) -> None:
    """Writes `results.csv` and `study.html`. Both record the `command` that made them."""
    rows = [{"section": section.title, **row} for section in sections for row in section.rows]
    rows = [{k: escape_formula(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
    table = pandas.DataFrame(rows, dtype=object).assign(command=command, format_version=1)
    html = pages.render("study.html", notice=NOTICE, command=command, sections=sections)
    for name, content in (("results.csv", table.to_csv(index=False)), ("study.html", html)):
        with files.atomic_write(folder / name) as file:
            file.write(content.encode(errors="replace"))


def _workspaces(
    study: Study, training: Training, reading: Source, cache: Path
) -> dict[str, Workspace]:
    """Reads every data set and builds its model, so that none is refused after hours."""
    workspaces, problems = {}, []
    for index, (name, path) in enumerate(study.sources.items()):
        try:
            source = dataclasses.replace(reading, data=path)
            dataset = read(source, scratch=cache)
            if study.validation:
                dataset = dataclasses.replace(dataset, test=None)
            content = f"{source.fingerprint()}/{study.validation}"
            workspaces[name] = Workspace.of(name, content, dataset, training, cache)
            build_network(training.model, workspaces[name].schema)
            if index == 0 and study.ood_data is not None:
                read(Source(study.ood_data), workspaces[name].schema, scratch=cache)
        except InputError as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise InputError(f"The study did not start. {' '.join(problems)}")
    return workspaces


def _curves(workspace: Workspace, study: Study, epsilon: float, method: str) -> list[Curve]:
    """Returns one curve for each seed. The methods that need no training of their own share one."""
    training, seeds = MethodChoice(method), study.costly_seeds
    if method in ENSEMBLE_METHODS:
        training = MethodChoice(ensemble_size=study.ensemble_size)
    elif method not in ("mcdo", *LOSS_METHODS):
        training, seeds = MethodChoice(), None
    cells = (Cell(epsilon, training, seed) for seed in range(seeds or study.seeds))
    return [workspace.curve(cell, method) for cell in cells]


def _rows(curves: Curves, reference: float | None) -> Iterator[dict[str, Any]]:
    """Yields each curve's figures, among them its coverage at the accuracy `reference`."""
    for (epsilon, method), runs in curves.items():
        plain = [curve.accuracy[-1] for curve in curves.get((math.inf, method), [])]
        for seed, curve in enumerate(runs):
            yield {"epsilon": epsilon, "method": method, "seed": seed, **curve.metrics()} | {
                "coverage_at_non_private": curve.coverage_at(np.mean(plain)) if plain else None,
                "coverage_at_reference": reference and curve.coverage_at(reference),
            }


def _shown(
    workspace: Workspace, study: Study, curves: Curves, rows: Rows, reference: float | None
) -> Iterator[Any]:
    """Yields the parts of a comparison's section, which sum up its seeds."""

    def spread(metric: str, *pair: object) -> str:
        values = [row[metric] for row in rows if (row["epsilon"], row["method"]) == pair]
        deviation = f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else ""
        return f"{np.mean(values):.4f}{deviation}"

    yield (
        f"{len(workspace.train):,} training and {len(workspace.test):,} "
        f"{'validation' if study.validation else 'test'} rows. Cells are the mean ± the standard "
        "deviation over seeds; one without ± has one seed."
        + (f" The reference accuracy is {reference:g}." if reference else "")
    )
    for metric, title in _TABLES.items():
        if rows[0][metric] is not None:
            cells = [[m, *(spread(metric, e, m) for e in study.epsilons)] for m in study.methods]
            yield TextTable([title, *map(epsilon_title, study.epsilons)], cells)
    for epsilon in study.epsilons:
        means = {method: _mean(curves[epsilon, method]) for method in study.methods}
        best = max(means, key=lambda method: means[method].accuracy[-1])
        yield plots.curves(epsilon_title(epsilon), means, best)


def _mean(curves: Sequence[Curve]) -> Curve:
    return Curve(curves[0].coverage, np.mean([curve.accuracy for curve in curves], axis=0))

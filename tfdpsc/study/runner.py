"""Runs a study, and writes `results.csv` and `study.html`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from tfdpsc.data.reading import read
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.evaluation import plots
from tfdpsc.evaluation.metrics import Curve
from tfdpsc.models.build import build_network
from tfdpsc.selection import candidates
from tfdpsc.selection.settings import ENSEMBLE_METHODS, LOSS_METHODS, MethodChoice, Target
from tfdpsc.study import experiments, report
from tfdpsc.study.report import Section, epsilon_text
from tfdpsc.study.settings import Study, Training
from tfdpsc.study.workspace import Cell, StudyData, Workspace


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
    cache = folder / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(cache / ".lock", timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(f"Another study is using {folder}. Give another --output_dir.") from None

    tables: list[Section] = []
    sides: list[Section] = []
    with lock:
        datasets = _checked(sources, study, training, cache)
        for index, name in enumerate(sources):

            def tell(text: str, name: str = name) -> None:
                announce(f"{name}: {text}")

            workspace = Workspace(datasets.pop(name), training, cache, tell)
            references = study.reference_accuracies
            tables.append(
                compare_methods(workspace, study, name, references[index] if references else None)
            )
            for experiment in study.chosen_experiments if index == 0 else ():
                sides.append(getattr(experiments, f"run_{experiment}")(workspace, study))
            report.write([*tables, *sides], folder, command)
    return tables


def _checked(
    sources: dict[str, Source], study: Study, training: Training, scratch: Path
) -> dict[str, StudyData]:
    """Reads every data set and builds its model, so that none is refused after hours.

    Raises:
        InputError: It lists all that fail.
    """
    datasets, problems = {}, []
    for index, (name, source) in enumerate(sources.items()):
        try:
            data = datasets[name] = StudyData.read(source, study.validation, scratch)
            build_network(training.model, data.schema)
            if index == 0 and study.ood_data is not None:
                read(Source(study.ood_data), data.schema, scratch=scratch)
        except InputError as error:
            problems.append(f"{name}: {error}")
    if problems:
        raise InputError(f"The study did not start. {' '.join(problems)}")
    return datasets


_TABLES = {
    "accuracy": "Accuracy",
    "normalized_score": "Normalized score (lower is better)",
    "auc": "Area under the accuracy–coverage curve",
    "coverage_at_non_private": "Coverage at the same method's accuracy without privacy",
    "coverage_at_reference": "Coverage at the reference accuracy",
}
# By ε and method, one curve for each seed.
Curves = dict[tuple[float, str], list[Curve]]


def compare_methods(
    workspace: Workspace, study: Study, name: str, reference: float | None
) -> Section:
    """Compares the methods on the data set `name`, and gives coverage at accuracy `reference`."""
    curves: Curves = {
        (epsilon, method): [
            _curve(workspace, study, epsilon, method, s) for s in _seeds(study, method)
        ]
        for epsilon in study.epsilons
        for method in study.methods
    }
    section = Section(name)
    for (epsilon, method), runs in curves.items():
        plain = [curve.accuracy[-1] for curve in curves.get((math.inf, method), [])]
        for seed, curve in enumerate(runs):
            section.rows.append(
                {"epsilon": epsilon, "method": method, "seed": seed, **curve.metrics()}
                | {"coverage_at_non_private": curve.coverage_at(np.mean(plain)) if plain else None}
                | {"coverage_at_reference": reference and curve.coverage_at(reference)}
            )
    section.add_paragraph(
        f"{len(workspace.data.train):,} training and {len(workspace.data.test):,} "
        f"{'validation' if study.validation else 'test'} rows. Cells are the mean ± the standard "
        "deviation over seeds; one without ± has one seed."
        + (f" The reference accuracy is {reference:g}." if reference else "")
    )
    header = ["Method", *(f"ε = {epsilon_text(epsilon)}" for epsilon in study.epsilons)]
    for metric, title in _TABLES.items():
        if section.rows[0][metric] is not None:
            section.add_table(header, _table(section.rows, study, metric), title)
    section.add_figure(_figure(curves, study), f"Accuracy against coverage on {name}")
    return section


def _seeds(study: Study, method: str) -> range:
    is_costly = method in ("mcdo", *LOSS_METHODS, *ENSEMBLE_METHODS)
    return range((is_costly and study.costly_seeds) or study.seeds)


def _curve(workspace: Workspace, study: Study, epsilon: float, method: str, seed: int) -> Curve:
    choice = shared = MethodChoice(method)
    if method in ENSEMBLE_METHODS:
        shared = MethodChoice(ensemble_size=study.ensemble_size)
    elif method not in ("mcdo", *LOSS_METHODS):
        shared = MethodChoice()
    results = workspace.results(Cell(epsilon, shared, seed))
    names = candidates.eligible(choice, list(results), Target(target_coverage=1.0))
    if names[0] not in results:
        raise InputError(
            f"This study's cached results are from before {method}. Give another --output_dir."
        )
    if method != "sn" or len(workspace.training.loss.sn_coverages) == 1:
        return results[names[0]].curve
    # SelectiveNet has a model for each target. Each coverage is served by the nearest.
    targets = np.array(workspace.training.loss.sn_coverages)
    curves = [results[f"sn/sr@{target:g}"].curve for target in targets]
    nearest = np.abs(curves[0].coverage - targets[:, None]).argmin(axis=0)
    return Curve(curves[0].coverage, np.choose(nearest, [curve.accuracy for curve in curves]))


def _table(rows: Sequence[dict[str, Any]], study: Study, metric: str) -> list[list[str]]:
    def cell(epsilon: float, method: str) -> str:
        values = [r[metric] for r in rows if (r["epsilon"], r["method"]) == (epsilon, method)]
        spread = f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else ""
        return f"{np.mean(values):.4f}{spread}"

    return [[m, *(cell(epsilon, m) for epsilon in study.epsilons)] for m in study.methods]


def _figure(curves: Curves, study: Study) -> Any:
    titles = [f"ε = {epsilon_text(epsilon)}" for epsilon in study.epsilons]
    figure, grid = plots.panels(titles, ylabel="Accuracy")
    for axes, epsilon in zip(grid, study.epsilons, strict=True):
        means = {
            method: Curve(runs[0].coverage, np.mean([curve.accuracy for curve in runs], axis=0))
            for method in study.methods
            for runs in [curves[epsilon, method]]
        }
        best = max(means, key=lambda method: means[method].accuracy[-1])
        plots.draw_curves(axes, means, best, is_bold=False)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure

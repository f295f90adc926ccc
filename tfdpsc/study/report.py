"""A study's results: the comparison of methods, and `results.csv` and `study.html`."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tfdpsc import files
from tfdpsc.errors import InputError
from tfdpsc.evaluation import pages, plots
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.tables import escape_formula
from tfdpsc.selection import candidates
from tfdpsc.selection.settings import ENSEMBLE_METHODS, LOSS_METHODS, MethodChoice, Target
from tfdpsc.study.settings import NOTICE, Study
from tfdpsc.study.workspace import Cell, Workspace

_TABLES = {
    "accuracy": "Accuracy",
    "normalized_score": "Normalized score (lower is better)",
    "auc": "Area under the accuracy–coverage curve",
    "coverage_at_non_private": "Coverage at the same method's accuracy without privacy",
    "coverage_at_reference": "Coverage at the reference accuracy",
}


@dataclasses.dataclass
class Section:
    """The results of one data set's comparison, or of one experiment.

    Attributes:
        title: Its heading on the page, and its `section` in the CSV file.
        parts: The paragraphs, figures and tables that the template shows, in order.
        rows: Its lines in the CSV file.
    """

    title: str
    parts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add_paragraph(self, text: str) -> None:
        self.parts.append({"kind": "paragraph", "text": text})

    def add_figure(self, figure: Figure, description: str) -> None:
        source = pages.png_uri(figure)
        self.parts.append({"kind": "figure", "source": source, "description": description})

    def add_table(
        self, header: Sequence[str], rows: Sequence[Sequence[object]], title: str = ""
    ) -> None:
        """Adds a table to the page alone."""
        self.parts.append({"kind": "table", "title": title, "header": header, "rows": rows})

    def add_results(self, rows: Iterable[dict[str, Any]]) -> None:
        """Adds rows with the same keys, to the page and to the CSV file."""
        rows = list(rows)
        self.rows += rows
        cells = [[_epsilon_text(v) if k == "epsilon" else v for k, v in r.items()] for r in rows]
        self.add_table([name.replace("_", " ") for name in rows[0]], cells)

    def values(self, metric: str, epsilon: float, method: str) -> list[float]:
        """Returns one figure of a comparison, for each seed."""
        return [r[metric] for r in self.rows if (r["epsilon"], r["method"]) == (epsilon, method)]


def write(sections: Sequence[Section], folder: Path, command: str) -> None:
    """Writes `results.csv` and `study.html`. Both record the `command` that made them."""
    rows = [{"section": s.title, **row, "command": command} for s in sections for row in s.rows]
    columns = [name for name in dict.fromkeys(k for row in rows for k in row) if name != "command"]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "command", "format_version"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        cells = {name: escape_formula(v) if isinstance(v, str) else v for name, v in row.items()}
        writer.writerow({**cells, "format_version": 1})
    html = pages.render("study.html", notice=NOTICE, command=command, sections=sections)
    for name, content in (("results.csv", text.getvalue()), ("study.html", html)):
        with files.atomic_write(folder / name) as file:
            file.write(content.encode())


def _epsilon_text(epsilon: float) -> str:
    return "∞" if epsilon == math.inf else f"{epsilon:g}"


def epsilon_title(epsilon: float) -> str:
    return f"ε = {_epsilon_text(epsilon)}"


def compare_methods(
    workspace: Workspace, study: Study, name: str, reference: float | None
) -> Section:
    """Compares the methods on the data set `name`, and gives coverage at accuracy `reference`."""
    section, data = Section(name), workspace.data
    curves = {
        (epsilon, method): _curves(workspace, study, epsilon, method)
        for epsilon in study.epsilons
        for method in study.methods
    }
    for (epsilon, method), runs in curves.items():
        plain = [curve.accuracy[-1] for curve in curves.get((math.inf, method), [])]
        for seed, curve in enumerate(runs):
            section.rows.append(
                {"epsilon": epsilon, "method": method, "seed": seed, **curve.metrics()}
                | {"coverage_at_non_private": curve.coverage_at(np.mean(plain)) if plain else None}
                | {"coverage_at_reference": reference and curve.coverage_at(reference)}
            )
    section.add_paragraph(
        f"{len(data.train):,} training and {len(data.test):,} "
        f"{'validation' if study.validation else 'test'} rows. Cells are the mean ± the standard "
        "deviation over seeds; one without ± has one seed."
        + (f" The reference accuracy is {reference:g}." if reference else "")
    )
    titles = [epsilon_title(epsilon) for epsilon in study.epsilons]
    for metric, title in _TABLES.items():
        if section.rows[0][metric] is not None:
            cells = [
                [method, *(_spread(section.values(metric, e, method)) for e in study.epsilons)]
                for method in study.methods
            ]
            section.add_table(["Method", *titles], cells, title)

    figure, grid = plots.panels(titles, ylabel="Accuracy")
    for axes, epsilon in zip(grid, study.epsilons, strict=True):
        means = {method: _mean(curves[epsilon, method]) for method in study.methods}
        best = max(means, key=lambda method: means[method].accuracy[-1])
        plots.draw_curves(axes, means, best, is_bold=False)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    section.add_figure(figure, f"Accuracy against coverage on {name}")
    return section


def _curves(workspace: Workspace, study: Study, epsilon: float, method: str) -> list[Curve]:
    """Returns one curve for each seed. The methods that need no training of their own share one."""
    training, seeds = MethodChoice(method), study.costly_seeds
    if method in ENSEMBLE_METHODS:
        training = MethodChoice(ensemble_size=study.ensemble_size)
    elif method not in ("mcdo", *LOSS_METHODS):
        training, seeds = MethodChoice(), None
    cells = [Cell(epsilon, training, seed) for seed in range(seeds or study.seeds)]
    return [_curve(workspace, cell, method) for cell in cells]


def _curve(workspace: Workspace, cell: Cell, method: str) -> Curve:
    results, targets = workspace.results(cell), np.array(workspace.training.loss.sn_coverages)
    name = candidates.eligible(MethodChoice(method), list(results), Target(target_coverage=1.0))[0]
    if name not in results:
        raise InputError(
            f"This study's cached results are from before {method}. Give another --output_dir."
        )
    if method != "sn" or len(targets) == 1:
        return results[name].curve
    # SelectiveNet has a model for each target. Each coverage is served by the nearest.
    curves = [results[f"sn/sr@{target:g}"].curve for target in targets]
    nearest = np.abs(curves[0].coverage - targets[:, None]).argmin(axis=0)
    return Curve(curves[0].coverage, np.choose(nearest, [curve.accuracy for curve in curves]))


def _mean(curves: Sequence[Curve]) -> Curve:
    return Curve(curves[0].coverage, np.mean([curve.accuracy for curve in curves], axis=0))


def _spread(values: Sequence[float]) -> str:
    deviation = f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else ""
    return f"{np.mean(values):.4f}{deviation}"

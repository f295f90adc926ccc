"""What happens to a class as it gets rarer."""

import numpy as np

from tfdpsc.study.report import Section, epsilon_text, panels
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Cell, Workspace

_KEPT = (0.5, 0.25, 0.1, 0.01)
_COVERAGE = 0.8


def run(workspace: Workspace, study: Study) -> Section:
    is_rare, rows = workspace.data.labels(workspace.data.test) == 0, []
    for epsilon in study.epsilons:
        for kept in _KEPT:
            score, is_right = workspace.results(Cell(epsilon, first_class_kept=kept))["sr"]
            accepted = score <= np.quantile(score, _COVERAGE)
            rows.append(
                {
                    "epsilon": epsilon,
                    "kept": kept,
                    "class_accuracy": float(is_right[is_rare].mean()),
                    "class_accepted": float(accepted[is_rare].mean()),
                    "class_wrong_yet_accepted": float((accepted & ~is_right)[is_rare].mean()),
                }
            )
    figure, grid = panels(["Right", "Wrong, yet accepted"], xscale="log", xlabel="Share kept")
    for axes, metric in zip(grid, ("class_accuracy", "class_wrong_yet_accepted"), strict=True):
        for epsilon in study.epsilons:
            values = [row[metric] for row in rows if row["epsilon"] == epsilon]
            axes.plot(_KEPT, values, "o-", label=f"ε = {epsilon_text(epsilon)}")
    grid[0].set_ylabel("Share of the class's test rows")
    grid[0].legend()
    section, rare = Section("Class imbalance"), workspace.data.schema.classes[0]
    section.add_paragraph(
        f"Only a share of the training rows of the class “{rare}” is kept. "
        f"SR accepts {_COVERAGE:.0%} of all test rows."
    )
    section.add_figure(figure, "Errors on a rare class")
    section.add_results(rows)
    return section

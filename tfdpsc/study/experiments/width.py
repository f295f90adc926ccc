"""A wider network learns more, and takes more noise."""

import math

from tfdpsc.study.experiments.networks import varied
from tfdpsc.study.report import Section, epsilon_text, panels
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Cell, Workspace

_WIDTHS = (4, 16, 32)


def run(workspace: Workspace, study: Study) -> Section:
    section, rows = Section("Width against noise"), []
    figure, (axes,) = panels([""], xlabel="Width", ylabel="Accuracy", xticks=_WIDTHS)
    for epsilon in dict.fromkeys([math.inf, min(*study.epsilons, study.experiment_epsilon)]):
        own = [
            {"epsilon": epsilon, "variant": f"width {width}"}
            | varied(workspace, "tanh", width).results(Cell(epsilon))["sr"].curve.metrics()
            for width in _WIDTHS
        ]
        accuracies = [row["accuracy"] for row in own]
        axes.plot(_WIDTHS, accuracies, "o-", label=f"ε = {epsilon_text(epsilon)}")
        rows += own
    axes.legend()
    section.add_paragraph("A small tanh network trained from its raw inputs, scored by SR.")
    section.add_figure(figure, "Accuracy against width")
    section.add_results(rows)
    return section

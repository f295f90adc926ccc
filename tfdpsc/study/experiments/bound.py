"""A made-up score that ranks every right answer first, and so reaches the upper bound."""

import numpy as np

from tfdpsc.evaluation import plots
from tfdpsc.evaluation.metrics import Curve
from tfdpsc.study.report import Section, panels
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Workspace

_ROWS = 10_000
_ACCURACIES = (0.5, 0.7, 0.9)


def run(workspace: Workspace, study: Study) -> Section:
    section, generator, rows = Section("The bound is reached"), np.random.default_rng(0), []
    figure, (axes,) = panels([""], xlabel="Coverage", ylabel="Accuracy")
    for accuracy in _ACCURACIES:
        is_right = generator.random(_ROWS) < accuracy
        curve = Curve.of((generator.random(_ROWS) + ~is_right) / 2, is_right)
        shown = plots.thinned_points(curve)
        axes.plot(
            curve.coverage[shown], curve.accuracy[shown], linewidth=3, label=f"a = {accuracy}"
        )
        axes.plot(curve.coverage[shown], curve.bound[shown], "k--", linewidth=1)
        rows.append(curve.metrics())
    axes.legend()
    section.add_paragraph(
        "Right answers get a score from U(0, ½) and wrong ones from U(½, 1). The dashed lines are "
        "the bound min(1, a/c), for accuracy a and coverage c."
    )
    section.add_figure(figure, "Perfect rankings against the bound")
    section.add_results(rows)
    return section

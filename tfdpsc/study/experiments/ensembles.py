"""Members that share all the records and the budget, against members with a shard each."""

import math

from tfdpsc.privacy.settings import ENSEMBLE_MODES
from tfdpsc.selection.settings import MethodChoice
from tfdpsc.study.report import Section
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Cell, Workspace


def run(workspace: Workspace, study: Study) -> Section:
    rows = []
    for epsilon in [e for e in study.epsilons if e < math.inf] or [study.experiment_epsilon]:
        cells = {"one model": (MethodChoice(), "sr")} | {
            mode: (MethodChoice(ensemble_size=study.ensemble_size, ensemble_mode=mode), "de")
            for mode in ENSEMBLE_MODES
        }
        for variant, (choice, method) in cells.items():
            metrics = workspace.results(Cell(epsilon, choice))[method].curve.metrics()
            rows.append({"epsilon": epsilon, "variant": variant, "method": method, **metrics})
    section = Section("Composed against partitioned ensembles")
    section.add_paragraph(f"{study.ensemble_size} members. Each row has the same total ε.")
    section.add_results(rows)
    return section

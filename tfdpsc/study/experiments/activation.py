"""A bounded activation against an unbounded one."""

from tfdpsc.study.experiments.networks import varied
from tfdpsc.study.report import Section
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Cell, Workspace


def run(workspace: Workspace, study: Study) -> Section:
    section, cell = Section("tanh against ReLU"), Cell(study.experiment_epsilon)
    section.add_paragraph(
        "A small network trained from its raw inputs, with the same rate, scored by SR."
    )
    section.add_results(
        {"epsilon": cell.epsilon, "variant": activation}
        | varied(workspace, activation, 16).results(cell)["sr"].curve.metrics()
        for activation in ("tanh", "relu")
    )
    return section

"""A bounded activation against an unbounded one."""

from tfdpsc.study.experiments.networks import varied
from tfdpsc.study.report import Section
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Cell, Lab


def run(lab: Lab, study: Study) -> Section:
    section, cell = Section("tanh against ReLU"), Cell(study.experiment_epsilon)
    section.say("A small network trained from its raw inputs, with the same rate, scored by SR.")
    section.tabulate(
        {"epsilon": cell.epsilon, "variant": activation}
        | varied(lab, activation, 16).results(cell)["sr"].curve.metrics()
        for activation in ("tanh", "relu")
    )
    return section

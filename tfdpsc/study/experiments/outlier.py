"""Logistic regression on one cloud of points, and a single point of another class far from it."""

import dataclasses

import numpy as np
from scipy import special

from tfdpsc.data.source import dataset_from_memory
from tfdpsc.evaluation.plots import RIGHT_COLOUR, WRONG_COLOUR
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.study.data import StudyData
from tfdpsc.study.report import Section, epsilon_text, panels
from tfdpsc.study.settings import Study, Training
from tfdpsc.study.workspace import Arrays, Cell, Workspace
from tfdpsc.training.settings import TrainingSettings

_TRAINING = Training(
    ModelChoice("linear"),
    PrivacySettings(batch_size=100, steps=1000),
    TrainingSettings("sgd", learning_rate=0.1, num_checkpoints=1),
)


def run(workspace: Workspace, study: Study) -> Section:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1001, 2)).astype(np.float32)
    x[-1] = (10, 0) + 0.1 * x[-1]
    dataset = dataset_from_memory(x, np.arange(1001) // 1000, classes=("cloud", "outlier"))
    data = StudyData.of(dataclasses.replace(dataset, test=dataset.train), "outlier")
    own = Workspace(
        data, _TRAINING, workspace.folder, lambda text: workspace.announce(f"outlier, {text}")
    )

    section, rows = Section("One outlier"), []
    figure, grid = panels([f"ε = {epsilon_text(epsilon)}" for epsilon in study.epsilons])
    plane = np.stack(np.meshgrid(np.linspace(-5, 13, 90), np.linspace(-6, 6, 60)), axis=-1)
    for axes, epsilon in zip(grid, study.epsilons, strict=True):

        def weights(epsilon: float = epsilon) -> Arrays:
            kernel, bias = own.members(Cell(epsilon))[0].network.head.get_weights()
            return {"slope": kernel[:, 1] - kernel[:, 0], "offset": bias[1] - bias[0]}

        line = own.cached(("boundary", epsilon), weights)
        chance = special.expit(plane @ line["slope"] + line["offset"])
        shading = axes.contourf(
            *plane.T.swapaxes(1, 2), chance, np.linspace(0, 1, 11), cmap="Greys"
        )
        if chance.min() < 0.5 < chance.max():
            axes.contour(*plane.T.swapaxes(1, 2), chance, [0.5], colors="#009e73")
        axes.scatter(*x[:-1].T, s=3, color=RIGHT_COLOUR)
        axes.scatter(*x[-1], s=90, marker="*", color=WRONG_COLOUR)
        own_class = float(special.expit(x[-1] @ line["slope"] + line["offset"]))
        rows.append({"epsilon": epsilon, "outlier_probability": own_class})
    figure.colorbar(shading, ax=grid, label="Probability of the outlier's class")
    section.add_paragraph(
        "1,000 points from N(0, I), and one of another class near (10, 0). The green line is the "
        "decision boundary, where it is in view. Below 0.5 the outlier is classified wrongly. "
        "Under privacy one point cannot steer the boundary, so it differs from run to run."
    )
    section.add_figure(figure, "Decision boundaries around one outlier")
    section.add_results(rows)
    return section

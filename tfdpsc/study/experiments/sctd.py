"""SCTD's settings, and the disagreement that it is made of."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.evaluation import plots
from tfdpsc.selection.methods import registry
from tfdpsc.selection.methods.base import ScoredLogits
from tfdpsc.selection.methods.trained_model import ModelOutputs
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import ScoreSettings
from tfdpsc.study.report import Section, panels
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Arrays, Cell, Scored, Workspace
from tfdpsc.training.features import input_blocks

_VARIANTS: dict[str, dict[str, Any]] = {
    **{f"k = {k}": {"sctd_k": k} for k in (1, 2, 3, 5, 10)},
    **{f"{count} checkpoints": {"serve_checkpoints": count} for count in (5, 10, 25, 50)},
    **{form: {"sctd_form": form} for form in ("sum", "max")},
    **{f"{way} weights": {"sctd_weighting": way} for way in ("paper", "reversed", "empirical")},
}
_TIES = {"ties kept": False, "ties broken": True}


def run(workspace: Workspace, study: Study) -> Section:
    cell = Cell(study.experiment_epsilon)
    found = workspace.cached(("sctd", str(cell)), lambda: _measure(workspace, cell))
    is_right, section = found["is_right"], Section("SCTD")
    section.add_paragraph(
        f"One model at ε = {cell.epsilon:g} with {len(found['positions'])} checkpoints. The table "
        "gives normalized scores, with ties left as they are and with ties broken by SR. The "
        "empirical weights come from the test inputs, without their labels."
    )
    section.add_results(
        {"variant": variant}
        | {
            ties.replace(" ", "_"): Scored(found[f"{variant}, {ties}"], is_right).curve.metrics()[
                "normalized_score"
            ]
            for ties in _TIES
        }
        for variant in _VARIANTS
    )
    scores = {name: workspace.results(cell)[name] for name in ("sr", "sctd")}
    groups = {n: {"right": s[right], "wrong": s[~right]} for n, (s, right) in scores.items()}
    section.add_figure(plots.histograms_figure(groups, {}), "Scores of right and wrong answers")
    section.add_paragraph("Disagreement with the final label, over training:")
    section.add_figure(_moments(found), "Mean and variance of disagreement")
    section.add_paragraph("The labels of single inputs, from the surest to the least sure by SCTD:")
    section.add_figure(_trajectories(found, workspace), "Labels of single inputs over training")
    return section


@dataclasses.dataclass(frozen=True)
class _CheckpointLogits:
    """A method that answers as one checkpoint does, and scores every row 0."""

    index: int
    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        everyone = np.arange(len(members[0].member.positions))
        logits = members[0].history(everyone)[:, self.index]
        return ScoredLogits(logits, tf.zeros_like(logits[:, 0]))


def _measure(workspace: Workspace, cell: Cell) -> Arrays:
    members = workspace.members(cell)
    positions, schema = members[0].positions, workspace.data.schema
    each = {str(index): _CheckpointLogits(index) for index in range(len(positions))}
    answers = Selector(schema, members).score(input_blocks(workspace.data.test, schema), each)
    labels = np.stack([answers[name].top_class for name in each], axis=1)
    rates = [(labels != labels[:, -1:]).mean(axis=0)]
    methods = {
        f"{variant}, {ties}": registry.make_method(
            "sctd",
            members,
            workspace.training.loss,
            dataclasses.replace(ScoreSettings(sctd_tie_break=breaks), **changes),
            rates,
        )
        for variant, changes in _VARIANTS.items()
        for ties, breaks in _TIES.items()
    }
    return {
        **{name: scored.score for name, scored in workspace.score(members, methods).items()},
        "labels": labels,
        "positions": positions,
        "is_right": labels[:, -1] == workspace.data.labels(workspace.data.test),
    }


def _moments(found: Arrays) -> Any:
    figure, grid = panels(["Mean of aₜ", "Variance of aₜ"], xlabel="t / T")
    disagrees, is_right = found["labels"] != found["labels"][:, -1:], found["is_right"]
    groups = (("right", is_right, plots.RIGHT_COLOUR), ("wrong", ~is_right, plots.WRONG_COLOUR))
    for axes, moment in zip(grid, ("mean", "var"), strict=True):
        for name, rows, colour in groups:
            if rows.any():
                values = getattr(disagrees[rows], moment)(axis=0)
                axes.plot(found["positions"], values, color=colour, label=name)
    grid[0].legend()
    return figure


def _trajectories(found: Arrays, workspace: Workspace) -> Any:
    order = np.argsort(found["k = 3, ties broken"])
    rows = order[((len(order) - 1) * np.array([0.2, 0.9, 0.97, 1.0])).astype(int)]
    truths, names = workspace.data.labels(workspace.data.test), workspace.data.schema.classes
    titles = ["Right" if found["is_right"][row] else "Wrong" for row in rows]
    figure, grid = panels(titles, xlabel="t / T")
    for axes, row in zip(grid, rows, strict=True):
        seen = np.unique([*found["labels"][row], max(truths[row], 0)])
        axes.plot(found["positions"], np.searchsorted(seen, found["labels"][row]), ".-")
        axes.axhline(np.searchsorted(seen, truths[row]), color="#009e73", ls="--", label="truth")
        axes.set_yticks(range(len(seen)), [names[index] for index in seen], parse_math=False)
        axes.set_ylim(-0.5, len(seen) - 0.5)
    grid[0].legend()
    return figure

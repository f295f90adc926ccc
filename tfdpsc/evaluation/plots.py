"""The Matplotlib figures of the reports, drawn from arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from tfdpsc.evaluation.performance import Curve

RIGHT_COLOUR, WRONG_COLOUR = "#0072b2", "#d55e00"
_MOST_POINTS = 500


def thinned_points(curve: Curve) -> np.ndarray:
    """Returns the indices of enough of a curve's points to draw it."""
    return np.unique(np.linspace(0, len(curve.coverage) - 1, _MOST_POINTS).astype(int))


def panels(titles: Sequence[str], height: float = 3.0, **options: Any) -> tuple[Figure, list[Any]]:
    """Returns a figure, and one pair of axes for each title, in two columns of this `height`."""
    columns = min(2, len(titles))
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(7.5, height * rows), layout="constrained")
    grid = [figure.add_subplot(rows, columns, n + 1, title=t) for n, t in enumerate(titles)]
    for axes in grid:
        axes.set(**options)
        axes.grid(alpha=0.3)
    return figure, grid


def draw_curves(axes: Axes, curves: Mapping[str, Curve], bounded: str, is_bold: bool) -> None:
    """Draws accuracy against coverage, and the upper bound for the answers of `bounded`."""
    shown = thinned_points(curves[bounded])
    coverage = curves[bounded].coverage[shown]
    axes.plot(coverage, curves[bounded].bound[shown], "k--", linewidth=1, label="upper bound")
    for name, curve in curves.items():
        width = 2.4 if is_bold and name == bounded else 1.1
        axes.plot(coverage, curve.accuracy[shown], linewidth=width, label=name)
    # The first few rows swing widely, and would flatten the rest.
    lowest = min(curve.accuracy[len(curve.accuracy) // 20 :].min() for curve in curves.values())
    margin = max(0.002, (1 - lowest) * 0.06)
    axes.set(xlabel="Coverage", xlim=(0, 1.01), ylim=(lowest - margin, 1 + margin))


def curves_figure(
    curves: Mapping[str, Curve], chosen: str, operating_point: tuple[float, float] | None
) -> Figure:
    """Plots every score's curve, with the chosen one's bound and threshold."""
    figure, (axes,) = panels([""], height=4.2, ylabel="Accuracy on accepted inputs")
    draw_curves(axes, curves, chosen, is_bold=True)
    if operating_point is not None:
        axes.plot(*operating_point, "o", color="black", label="threshold")
    axes.legend(loc="lower left")
    return figure


def learning_figure(history: Mapping[str, Sequence[Any]], last_step: int | None) -> Figure:
    """Plots the validation figures by epoch, and marks the model's step if it is not the last."""
    figure, grid = panels(["", ""], xlabel="Epochs")
    epochs, steps = history["epoch"], list(history["step"])
    titles = {"val_accuracy": "Validation accuracy", "val_loss": "Validation loss"}
    for axes, (name, title) in zip(grid, titles.items(), strict=True):
        axes.plot(epochs, np.array(history[name], float), ".-", color=RIGHT_COLOUR)
        if last_step in steps[:-1]:
            axes.axvline(epochs[steps.index(last_step)], color="black", label="weights kept")
            axes.legend(fontsize="small")
        axes.set(ylabel=title, xlim=(0, None))
    return figure


def reliability_figure(points: Sequence[Sequence[float]]) -> Figure:
    """Plots `performance.reliability`: what came true against the probability that was stated."""
    stated, true, low, high = np.array(points).T
    figure = Figure(figsize=(4.6, 4.2), layout="constrained")
    axes = figure.subplots()
    top = min(1.0, 1.1 * max(stated.max(), high.max()))
    axes.plot([0, top], [0, top], "k--", linewidth=1, label="exact probabilities")
    reach = np.maximum([true - low, high - true], 0)
    axes.errorbar(stated, true, reach, fmt="o-", color=RIGHT_COLOUR, label="this model")
    axes.set(xlabel="Probability stated", ylabel="Share that came true")
    axes.grid(alpha=0.3)
    axes.legend(loc="best")
    return figure


def confusion_figure(shares: np.ndarray) -> Figure:
    """Draws a large confusion matrix, whose last column is for rejected, by class numbers."""
    figure = Figure(figsize=(7.5, 6.2), layout="constrained")
    size = len(shares)
    axes, rejected = figure.subplots(1, 2, sharey=True, width_ratios=[25, 1])
    style: dict[str, Any] = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1), "aspect": "auto"}
    axes.imshow(shares[:, :-1], extent=(0.5, size + 0.5, size + 0.5, 0.5), **style)
    image = rejected.imshow(shares[:, -1:], extent=(0, 1, size + 0.5, 0.5), **style)
    axes.set(xlabel="Answer (class number)", ylabel="True class (number)")
    rejected.set_xticks([0.5], ["Rejected"])
    figure.colorbar(image, ax=rejected, label="Share of the true class's rows", fraction=0.6)
    return figure


def epsilon_figure(
    steps: Sequence[int], curves: Mapping[str, Sequence[float]], delta: float
) -> Figure:
    """Plots ε against the number of steps, with one curve for each name."""
    figure, (axes,) = panels([""], height=4.2)
    for name, epsilons in curves.items():
        axes.plot(steps, epsilons, label=name)
    axes.set(xlabel="Steps", ylabel=f"ε at δ = {delta:g}", yscale="log", xlim=(0, None))
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize="small", ncols=2)
    return figure


def histograms_figure(
    groups: Mapping[str, Mapping[str, np.ndarray]], thresholds: Mapping[str, float]
) -> Figure:
    """Plots, for each score, the histograms of two groups of rows on a log axis."""
    figure, grid = panels([*groups], 2.4, xlabel="log₁₀ score (lower accepts)", ylabel="Inputs")
    for axes, (name, scores) in zip(grid, groups.items(), strict=True):
        pooled = np.concatenate(list(scores.values())).astype(np.float64)
        floor = np.quantile(pooled[pooled > 0], 0.01) if pooled.any() else 1e-3
        edges = np.linspace(np.log10(floor), np.log10(max(pooled.max(), floor * 10)), 41)
        for (label, values), colour in zip(
            scores.items(), (RIGHT_COLOUR, WRONG_COLOUR), strict=True
        ):
            logs = np.log10(np.maximum(values.astype(np.float64), floor))
            axes.hist(logs, edges, color=colour, alpha=0.65, label=label)
        if name in thresholds:
            axes.axvline(np.log10(max(thresholds[name], floor)), color="black", label="threshold")
        axes.locator_params("x", nbins=6)
        axes.legend(fontsize="small")
    return figure

"""The plots of the reports. `templates/plot.html` draws them as SVG, which takes no time."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfdpsc.evaluation.performance import Curve

BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"
_COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#e6a800", "#56b4e9", "#7b3294", "#8c564b", "#777777")
_SHADES = {0.5: "#08306b", 0.2: "#2171b5", 0.05: "#6baed6", 0.0: "#c6dbef"}  # By the least share.
_MOST_POINTS = 300


@dataclasses.dataclass
class Axis:
    """An axis. By default it spans the data, and has its ticks at round numbers."""

    label: str = ""
    limits: tuple[float, float] | None = None
    ticks: Mapping[float, str] | None = None

    def fitted(self, values: Sequence[np.ndarray]) -> "Axis":
        """Fills in the defaults."""
        finite = np.ma.masked_invalid(np.concatenate([*values, []])).compressed()
        low, high = self.limits or ((finite.min(), finite.max()) if finite.size else (0, 1))
        margin = 0.03 * (high - low) or 0.5
        low, high = low - margin, high + margin
        gaps = 10 ** np.floor(np.log10((high - low) / 7)) * np.array([1, 2, 5, 10])
        gap = gaps[gaps >= (high - low) / 7][0]
        rounds = gap * np.arange(np.ceil(low / gap), high / gap) + 0  # Adding 0 turns −0 into 0.
        return Axis(self.label, (low, high), self.ticks or {at: f"{at:,g}" for at in rounds})

    def places(self, values: ArrayLike) -> np.ndarray:
        """Returns 0 at the lower limit and 1 at the upper. An infinity lies beyond them."""
        assert self.limits is not None
        return ((np.asarray(values) - self.limits[0]) / np.ptp(self.limits)).clip(-9, 9)


@dataclasses.dataclass
class Plot:
    """One pair of axes, the marks in it, and their legend."""

    title: str
    x: Axis
    y: Axis
    marks: list[tuple[np.ndarray, str, str, str]] = dataclasses.field(default_factory=list)

    def add(self, x: Any, y: Any, label: str = "", style: str = "line", colour: str = "") -> "Plot":
        """Adds points, as a `line`, `bold`, `dashed`, `area`, `specks`, `dots` or `joined` dots."""
        used = sum(mark[3] in _COLOURS for mark in self.marks)
        points = np.array(np.broadcast_arrays(x, y), float).reshape(2, -1)
        self.marks.append((points, label, style, colour or _COLOURS[used % len(_COLOURS)]))
        return self

    def layout(self, width: int, height: int) -> tuple[Axis, Axis, list[str]]:
        """Returns the fitted axes, and each mark's SVG path in a frame of this size."""
        x, y = (a.fitted([m[0][n] for m in self.marks]) for n, a in enumerate((self.x, self.y)))
        paths = []
        for (across, up), *_ in self.marks:
            pixels = zip(width * x.places(across), height * (1 - y.places(up)), strict=True)
            # NaN leaves a gap.
            pieces = itertools.groupby(
                (f"{a:.1f},{b:.1f}" for a, b in pixels), lambda p: "nan" in p
            )
            paths.append("".join("M" + " ".join(piece) for is_gap, piece in pieces if not is_gap))
        return x, y, paths


def curves(title: str, by_name: Mapping[str, Curve], bold: str) -> Plot:
    """Plots accuracy against coverage, and the upper bound for the answers of the `bold` curve."""
    # The first few rows swing widely, and would flatten the rest.
    lowest = min(curve.accuracy[len(curve.accuracy) // 20 :].min() for curve in by_name.values())
    accuracy = Axis("Accuracy on accepted inputs", (min(lowest, 0.998), 1))
    plot, coverage = Plot(title, Axis("Coverage", (0, 1)), accuracy), by_name[bold].coverage
    shown = np.unique(np.linspace(0, len(coverage) - 1, _MOST_POINTS).astype(int))
    for name, curve in by_name.items():
        plot.add(coverage[shown], curve.accuracy[shown], name, "bold" if name == bold else "line")
    return plot.add(coverage[shown], by_name[bold].bound[shown], "upper bound", "dashed", "black")


def histograms(
    title: str,
    score: np.ndarray,
    is_first: np.ndarray,
    threshold: float | None = None,
    groups: Sequence[str] = ("right", "wrong"),
) -> Plot:
    """Plots the histograms of the scores of two groups of rows, on a log axis."""
    plot = Plot(title, Axis("log₁₀ score (lower accepts)"), Axis("Inputs"))
    floor = float(np.quantile(score[score > 0], 0.01)) if (score > 0).any() else 1e-3
    logs = np.log10(np.maximum(score, floor, dtype=float))
    edges = np.linspace(logs.min(), max(logs.max(), logs.min() + 1), 41)
    for label, rows in zip(groups, (is_first, ~is_first), strict=True):
        counts, _ = np.histogram(logs[rows], edges)
        plot.add(edges.repeat(2), [0, *counts.repeat(2), 0], label, "area")
    if threshold is not None:
        plot.add(np.log10(max(threshold, floor)), [-np.inf, np.inf], "threshold", colour="black")
    return plot


def learning(history: Mapping[str, Sequence[Any]], last_step: int | None) -> list[Plot]:
    """Plots the validation figures by epoch, and marks the model's step if it is not the last."""
    plots = [
        Plot(f"Validation {name}", Axis("Epochs"), Axis()).add(
            history["epoch"], history[f"val_{name}"], style="joined"
        )
        for name in ("accuracy", "loss")
    ]
    for plot in plots if last_step in history["step"][:-1] else ():
        kept = history["epoch"][history["step"].index(last_step)]
        plot.add(kept, [-np.inf, np.inf], "weights kept", colour="black")
    return plots


def reliability(points: Sequence[Sequence[float]]) -> Plot:
    """Plots `performance.reliability`: what came true against the probability that was stated."""
    stated, true, _, high = np.array(points).T
    top = min(1.0, 1.1 * max(*stated, *high))
    plot = Plot("Reliability", Axis("Probability stated"), Axis("Share that came true"))
    for at, _, *interval in points:
        plot.add(at, interval, colour=BLUE)
    plot.add(stated, true, "this model", "joined", BLUE)
    return plot.add([0, top], [0, top], "exact probabilities", "dashed", "black")


def confusion(shares: np.ndarray) -> Plot:
    """Plots a large confusion matrix, whose last column is for rejected, by class numbers."""
    size, style = len(shares), "dots" if len(shares) <= 100 else "specks"
    columns = np.r_[1 : size + 1, 1.1 * size]
    numbers = {n: str(n) for n in np.linspace(1, size, 6).astype(int).tolist()}
    answers = Axis("Answer (class number)", (1, columns[-1]), numbers | {columns[-1]: "Rejected"})
    truths = Axis("True class (number)", (-size, -1), {-n: text for n, text in numbers.items()})
    plot = Plot("The confusion matrix, with a column for rejected", answers, truths)
    for least, shade in sorted(_SHADES.items()):  # A darker mark covers a lighter.
        true, answered = np.nonzero(shares > least)
        plot.add(columns[answered], -1 - true, f"over {least:.0%} of the class", style, shade)
    return plot


def epsilon_figure(steps: Sequence[int], by_name: Mapping[str, Any], delta: float) -> Any:
    """Returns a Matplotlib figure of ε against the number of steps, for a PNG file."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7.5, 4.2), layout="constrained").subplots()
    for name, epsilons in by_name.items():
        axes.plot(steps, epsilons, label=name)
    axes.set(xlabel="Steps", ylabel=f"ε at δ = {delta:g}", yscale="log", xlim=(0, None))
    axes.grid(alpha=0.3, which="both")
    axes.legend(fontsize="small", ncols=2)
    return axes.figure

"""What each part of a study gives: pieces of the page, and rows of the CSV file."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from tfdpsc.evaluation import page


@dataclasses.dataclass
class Section:
    title: str
    parts: list[str] = dataclasses.field(default_factory=list)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def say(self, text: str) -> None:
        self.parts.append(page.text("p", text))

    def show(self, figure: Figure, description: str) -> None:
        self.parts.append(page.image(figure, description))

    def tabulate(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds rows with the same keys, to the page and to the CSV file."""
        added = [dict(row) for row in rows]
        self.rows += added
        cells = ([_cell(name, value) for name, value in row.items()] for row in added)
        self.parts.append(page.table([name.replace("_", " ") for name in added[0]], cells))


def _cell(name: str, value: Any) -> Any:
    return epsilon_text(value) if name == "epsilon" else value


def epsilon_text(epsilon: float) -> str:
    return "∞" if epsilon == math.inf else f"{epsilon:g}"


def panels(titles: Sequence[str], columns: int = 2, **options: Any) -> tuple[Figure, list[Any]]:
    """Returns a figure, and one titled pair of axes for each title."""
    columns = min(columns, len(titles))
    rows = -(-len(titles) // columns)
    figure = Figure(figsize=(8, 3.0 * rows + 0.3), layout="constrained")
    grid = [figure.add_subplot(rows, columns, n + 1, title=t) for n, t in enumerate(titles)]
    for axes in grid:
        axes.set(**options)
        axes.grid(alpha=0.3)
    return figure, grid

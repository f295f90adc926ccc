"""A study's results: its sections, and `results.csv` and `study.html`, which are made of them."""

import csv
import dataclasses
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tfdpsc import files
from tfdpsc.evaluation import page
from tfdpsc.evaluation.tables import escape_formula
from tfdpsc.study.settings import NOTICE


@dataclasses.dataclass
class Section:
    """What one data set's comparison, or one experiment, found.

    Attributes:
        title: Its heading on the page, and its `section` in the CSV file.
        parts: The paragraphs, figures and tables that the template shows, in order.
        rows: Its lines in the CSV file.
    """

    title: str
    parts: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add_paragraph(self, text: str) -> None:
        self.parts.append({"kind": "paragraph", "text": text})

    def add_figure(self, figure: Figure, description: str) -> None:
        source = page.png_uri(figure)
        self.parts.append({"kind": "figure", "source": source, "description": description})

    def add_table(
        self, header: Sequence[str], rows: Sequence[Sequence[object]], title: str = ""
    ) -> None:
        """Adds a table to the page alone."""
        self.parts.append({"kind": "table", "title": title, "header": header, "rows": rows})

    def add_results(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Adds rows with the same keys, to the page and to the CSV file."""
        added = [dict(row) for row in rows]
        self.rows += added
        cells = [
            [epsilon_text(v) if name == "epsilon" else v for name, v in row.items()]
            for row in added
        ]
        self.add_table([name.replace("_", " ") for name in added[0]], cells)


def write(sections: Sequence[Section], folder: Path, command: str) -> None:
    """Writes `results.csv` and `study.html`. Both record the `command` that made them."""
    rows = [{"section": s.title, **row, "command": command} for s in sections for row in s.rows]
    columns = [name for name in dict.fromkeys(k for row in rows for k in row) if name != "command"]
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "command", "format_version"], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        cells = {name: escape_formula(v) if isinstance(v, str) else v for name, v in row.items()}
        writer.writerow({**cells, "format_version": 1})
    html = page.render("study.html", notice=NOTICE, command=command, sections=sections)
    for name, content in (("results.csv", text.getvalue()), ("study.html", html)):
        with files.atomic_write(folder / name) as file:
            file.write(content.encode())


def epsilon_text(epsilon: float) -> str:
    return "∞" if epsilon == math.inf else f"{epsilon:g}"

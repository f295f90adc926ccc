"""Self-contained HTML pages, whose words are in `templates/`.

Every value is escaped, so a class name from the data can never become markup.
"""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema
from tfdpsc.errors import printable
from tfdpsc.evaluation import plots, tables
from tfdpsc.evaluation.effects import is_noise
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.tables import Figures, TextTable
from tfdpsc.privacy import report_text
from tfdpsc.privacy.report import Privacy
from tfdpsc.selection.rules import Decision, rule_of

CARD_PATH = "assets.extra/card.html"
_MOST_IN_A_GRID = 12  # Classes.
_MOST_LISTED = 10
_NOT_IN_XML = re.compile(r"[\ud800-\udfff\ufffe\uffff]")


def render(template: str, **values: Any) -> str:
    """Returns the page that the template of this file name makes of the values."""
    return _TEMPLATES.get_template(template).render(values)


def write_card(report: Figures, schema: Schema, model_dir: Path) -> None:
    """Writes card.html, the page that may be shared, into an export before `seal` hashes it.

    It is made from the privacy report and the schema, which ship beside it. So it holds nothing
    exact, and its bytes follow from theirs.
    """
    header = ["Column", "Usual values", "If empty", "If another"]
    inputs = TextTable(header, [_described(column) for column in schema.columns])
    privacy = Privacy(**report["privacy"])
    html = render("card.html", report=report, schema=schema, privacy=privacy, inputs=inputs)
    (model_dir / CARD_PATH).write_bytes(html.encode(errors="replace"))


def owners_report(
    summary: Figures,
    results: Mapping[str, tuple[np.ndarray, np.ndarray]],
    report: Figures,
    reliability: Sequence[Sequence[float]] = (),
    effects: Sequence[Figures] = (),
) -> str:
    """Returns report.html, the owner's private page about one run.

    Args:
        summary: The run's `summary.json`.
        results: By score name, each test row's score and whether its answer is right.
        report: The run's `privacy.json`.
        reliability: As `performance.reliability` gives it.
        effects: As `Effects.curves` gives them.
    """
    rule = summary["selection"] and rule_of(Decision.from_json(summary["selection"]))
    threshold = rule.threshold if rule and rule.READS_SCORE else None
    is_measured = results and summary["per_class"] and summary["test"]["majority_class"] is not None
    histograms = (
        plots.histograms(name, *result, threshold if name == summary["score"] else None)
        for name, result in results.items()
    )
    return render(
        "report.html",
        summary=summary,
        report=report,
        privacy=Privacy(**summary["privacy"]),
        curves={name: Curve.of(*result) for name, result in results.items()},
        histograms=histograms,
        threshold=threshold,
        reliability=reliability,
        measured=is_measured and _confusion(summary["per_class"]),
        effects=_effects(effects, summary),
    )


def _described(column: Column) -> list[str]:
    if column.type == "text":
        return [column.name, "Free text", "–", "–"]
    values = ", ".join(column.categories or ["None by name"])
    if column.knots and column.ignores(OTHER):
        values = "Nearly always the same"
    elif knots := column.knots:
        if column.means:  # The last pieces lie beyond nearly all values.
            knots = knots[: max(2, 1 + sum(mean > 0.025 for mean in column.means[:-1]))]
        spell = cells.date_of if column.type == "date" else "{:,.6g}".format
        values = f"From about {spell(knots[0])} to {spell(knots[-1])}"
    fates = (
        "Rejected" if column.rejects(kind) else "Ignored" if column.ignores(kind) else "Used"
        for kind in (MISSING, OTHER)
    )
    return [column.name, values, *fates]


def _confusion(per_class: Mapping[str, Figures]) -> dict[str, Any]:
    """A grid of counts for few classes. For many, a picture, and the worst cases."""
    names = list(per_class)
    answered = np.array([[row["answers"].get(n, 0) for n in names] for row in per_class.values()])
    sizes = np.array([row["count"] for row in per_class.values()])
    counts = np.column_stack([answered, sizes - answered.sum(axis=1)])
    shares = counts / np.maximum(sizes, 1)[:, None]
    if len(names) <= _MOST_IN_A_GRID:
        return {"grid": list(zip(names, counts.tolist(), shares.tolist(), strict=True))}
    np.fill_diagonal(answered, 0)
    commonest = np.argsort(-answered, axis=None, kind="stable")[:_MOST_LISTED]
    pairs = zip(*np.unravel_index(commonest, answered.shape), strict=True)
    rows = [[names[t], names[a], f"{answered[t, a]:,}"] for t, a in pairs if answered[t, a]]
    seen = (name for name in names if per_class[name]["count"])
    hardest = sorted(seen, key=lambda name: per_class[name]["sensitivity"])[:_MOST_LISTED]
    return {
        "hardest": tables.of_classes({name: per_class[name] for name in hardest}),
        "picture": plots.confusion(shares),
        "mistakes": TextTable(["True class", "Answered as", "Rows"], rows),
    }


def _effects(columns: Sequence[Figures], summary: Figures) -> dict[str, Any]:
    """Gives each value a class and a change of its log odds, with the strongest column first."""
    classes, positive, shown = summary["classes"], summary["test"]["positive_class"], []
    for column in columns:
        moves = np.array(column["effects"])
        if len(classes) == 2:
            named = np.full(len(moves), classes.index(positive or classes[1]))
            sizes = 2 * moves[:, named[0]]
        else:
            named, sizes = moves.argmax(axis=1), moves.max(axis=1)
        rows = list(zip(column["values"], (classes[c] for c in named), sizes.tolist(), strict=True))
        noisy = is_noise(column, summary["training"], summary["privacy"])
        shown.append({**column, "rows": rows, "is_noise": noisy})
    largest = max((abs(row[2]) for column in shown for row in column["rows"]), default=0.0)
    return {"columns": sorted(shown, key=lambda c: -c["strength"]), "largest": largest or 1.0}


def _svg_uri(svg: str) -> str:
    text = _NOT_IN_XML.sub("?", printable(svg))
    return "data:image/svg+xml;base64," + base64.b64encode(text.encode()).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfdpsc.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters.update(cell_text=tables.cell_text, percent=tables.percent, svg_uri=_svg_uri)
_TEMPLATES.globals.update(tables=tables, plots=plots, words=report_text, card_path=CARD_PATH)

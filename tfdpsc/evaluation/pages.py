"""Renders self-contained HTML pages from the Jinja2 templates in `templates/`.

Every value is escaped, so a class name from the data can never become markup.
"""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema
from tfdpsc.evaluation import plots, tables
from tfdpsc.evaluation.effects import is_noise
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.tables import cell_text, percent
from tfdpsc.privacy import report_text
from tfdpsc.privacy.report import Privacy
from tfdpsc.privacy.report_text import render_text
from tfdpsc.selection.rules import Decision, rule_of

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tfdpsc.evaluation"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["cell_text"] = cell_text
_TEMPLATES.filters["percent"] = percent


def render(template: str, **values: Any) -> str:
    """Returns the page that the template of this file name makes of the values."""
    return _TEMPLATES.get_template(template).render(values)


def png_uri(figure: Figure) -> str:
    """Returns a figure as a `data:` URI, which an `<img>` shows without loading a file."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


CARD_PATH = "assets.extra/card.html"


def write_card(report: Mapping[str, Any], schema: Schema, model_dir: Path) -> None:
    """Writes the card into an export, before `seal` hashes its files."""
    html = render(
        "card.html",
        report=report,
        schema=schema,
        privacy=Privacy(**report["privacy"]),
        gate=report.get("gate"),
        words=report_text,
        certificates=report_text,
        aims=aims(report["selection"], schema.classes),
        inputs=tables.TextTable(
            ["Column", "Usual values", "If empty", "If another"],
            [_described(column) for column in schema.columns],
        ),
        history=tables.of_history(report),
    )
    (model_dir / CARD_PATH).write_bytes(html.encode(errors="replace"))


def aims(selection: Mapping[str, Any], classes: Sequence[str]) -> Iterator[str]:
    """Says what a rule was chosen for, beside its certificates."""
    if coverage := selection["target_coverage"]:
        yield f"The model aims to answer {tables.percent(coverage)} of inputs."
    if costs := selection.get("costs"):
        prices = zip(classes, costs["errors"], strict=True)
        yield (
            f"The model aims at the least cost. A rejection costs {costs['reject']:g}, and a wrong "
            f"answer, by the true class: {', '.join(f'“{name}” {c:g}' for name, c in prices)}."
        )
    yield from report_text.conditions({"class_shares": selection.get("class_shares")})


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


# By score name: each test row's score, and whether its answer is right.
Results = Mapping[str, tuple[np.ndarray, np.ndarray]]
_MOST_IN_A_GRID = 12  # Classes.
_MOST_LISTED = 10


def owners_report(
    summary: Mapping[str, Any],
    results: Results,
    privacy_report: Mapping[str, Any],
    reliability: Sequence[Sequence[float]] = (),
    effects: Sequence[Mapping[str, Any]] = (),
) -> str:
    """Returns the page for a run's `summary.json`.

    Args:
        summary: The run's summary.
        results: Nothing if the test split is empty.
        privacy_report: The run's `privacy.json`.
        reliability: As `performance.reliability` gives it.
        effects: As `Effects.curves` gives them.
    """
    curves = {name: Curve.of(*result) for name, result in results.items()}
    test, per_class = summary["test"], summary["per_class"]
    figures = _score_figures(summary, results, curves) if results else {}
    if history := summary.get("history"):
        last_step = summary["training"].get("last_step")
        figures["learning"] = png_uri(plots.learning_figure(history, last_step))
    measured = {}
    if results and per_class and test["majority_class"] is not None:
        figures["reliability"] = png_uri(plots.reliability_figure(reliability))
        measured = {
            "baseline": tables.against_baseline(test, per_class),
            "classes": tables.of_classes(per_class),
            "subgroups": [
                tables.of_subgroups(column, row, test["positive_class"])
                for column, row in summary["subgroups"].items()
            ],
            **_confusion(per_class),
        }
    return render(
        "report.html",
        summary=summary,
        privacy=Privacy(**summary["privacy"]),
        privacy_text=render_text(privacy_report),
        finding_of=tables.finding_of,
        metrics={name: curve.metrics() for name, curve in curves.items()},
        figures=figures,
        threshold=_score_threshold(summary),
        measured=measured,
        effects=_effects(effects, summary),
        history=tables.of_history(privacy_report),
        aims=aims(summary["selection"], summary["classes"]) if summary["selection"] else (),
        options=summary["options"] and tables.of_options(summary["options"]),
        card_path=CARD_PATH,
        has_card=CARD_PATH in privacy_report.get("files", ()),
    )


def _confusion(per_class: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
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
        "picture": png_uri(plots.confusion_figure(shares)),
        "mistakes": tables.TextTable(["True class", "Answered as", "Rows"], rows),
    }


def _effects(columns: Sequence[Mapping[str, Any]], summary: Mapping[str, Any]) -> dict[str, Any]:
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


def _score_threshold(summary: Mapping[str, Any]) -> float | None:
    """None where no rule was chosen, or it reads no method's score."""
    rule = summary["selection"] and rule_of(Decision.from_json(summary["selection"]))
    return rule.threshold if rule and rule.READS_SCORE else None


def _score_figures(
    summary: Mapping[str, Any], results: Results, curves: Mapping[str, Curve]
) -> dict[str, str]:
    chosen, threshold, test = summary["score"], _score_threshold(summary), summary["test"]
    is_on_curve = test["coverage"] and threshold is not None
    point = (test["coverage"], test["selective_accuracy"]) if is_on_curve else None
    groups = {
        name: {"right": score[is_right], "wrong": score[~is_right]}
        for name, (score, is_right) in results.items()
    }
    thresholds = {} if threshold is None else {chosen: threshold}
    return {
        "curves": png_uri(plots.curves_figure(curves, chosen, point)),
        "histograms": png_uri(plots.histograms_figure(groups, thresholds)),
    }

"""card.html: the page about one version that may be shared. The words are in its template.

It is made from the privacy report and the schema, which ship beside it. So it holds nothing exact,
and its bytes follow from theirs.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfdpsc.data import cells
from tfdpsc.data.schema import MISSING, OTHER, Column, Schema
from tfdpsc.evaluation import page, tables
from tfdpsc.privacy import report_text
from tfdpsc.privacy.report import Privacy

PATH = "assets.extra/card.html"


def write(report: Mapping[str, Any], schema: Schema, model_dir: Path) -> None:
    """Writes the card into an export, before `seal` hashes its files."""
    html = page.render(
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
    (model_dir / PATH).write_bytes(html.encode(errors="replace"))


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

"""report.html: what one run reached on its test split."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfdpsc.evaluation import page, plots
from tfdpsc.evaluation.metrics import Curve
from tfdpsc.privacy.reporting.report import Privacy
from tfdpsc.privacy.reporting.report_text import render_text

# By score name: each test row's score, and whether its answer is right.
Results = Mapping[str, tuple[np.ndarray, np.ndarray]]


def render(summary: Mapping[str, Any], results: Results, privacy_report: Mapping[str, Any]) -> str:
    """Returns the page for a run's `summary.json`."""
    privacy = Privacy(**summary["privacy"])
    parts = [
        page.text("p", str(privacy), "notice" if privacy.private else "warning"),
        *(page.text("p", problem, "warning") for problem in summary["unmet"]),
        page.text(
            "p",
            "This page shows exact figures from the test split, which the guarantee does not "
            "cover. It is for the data's owner. Give reviewers privacy.json.",
        ),
        *(_results(summary, results) if results else [page.text("p", "The test split is empty.")]),
        page.text("h2", "Privacy"),
        page.text("pre", render_text(privacy_report)),
    ]
    return page.page("tfdpsc report" + ("" if privacy.private else " (NOT PRIVATE)"), parts)


def _results(summary: Mapping[str, Any], results: Results) -> Iterator[str]:
    chosen, threshold, test = summary["score"], summary["threshold"], summary["test"]
    yield page.text("h2", "Result")
    yield page.table(
        ["Method", "Threshold", "Accuracy", "Coverage", "Accuracy on accepted"],
        [[chosen, None if threshold is None else f"{threshold:.4g}", *test.values()]],
    )

    yield page.text("h2", "Accuracy against coverage")
    curves = {name: Curve.of(*result) for name, result in results.items()}
    point = (test["coverage"], test["selective_accuracy"]) if test["coverage"] else None
    yield page.image(plots.curves_figure(curves, chosen, point), "Accuracy against coverage")
    yield page.table(
        ["Method", "Accuracy", "Normalized score", "AUC", "AURC", "AUGRC"],
        [[name, *curve.metrics().values()] for name, curve in curves.items()],
    )
    yield page.text(
        "p", "The normalized score is the area between a curve and its bound. Lower is better."
    )

    yield page.text("h2", "Scores of right and wrong answers")
    groups = {
        name: {"right": score[is_right], "wrong": score[~is_right]}
        for name, (score, is_right) in results.items()
    }
    thresholds = {} if threshold is None else {chosen: threshold}
    yield page.image(plots.histograms_figure(groups, thresholds), "Histograms of the scores")

    if summary["per_class"]:
        yield page.text("h2", "By class")
        yield page.text("p", "Noise and rejection both fall hardest on rare classes.")
        yield page.table(
            ["Class", "Test records", "Coverage", "Error", "Error on accepted"],
            [[name, *figures.values()] for name, figures in summary["per_class"].items()],
        )

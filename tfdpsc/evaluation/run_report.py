"""report.html: what one run reached on its test split. The words are in the template."""

from collections.abc import Mapping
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
    curves = {name: Curve.of(*result) for name, result in results.items()}
    return page.render(
        "report.html",
        summary=summary,
        privacy=Privacy(**summary["privacy"]),
        privacy_text=render_text(privacy_report),
        metrics={name: curve.metrics() for name, curve in curves.items()},
        figures=_figures(summary, results, curves) if results else {},
    )


def _figures(
    summary: Mapping[str, Any], results: Results, curves: Mapping[str, Curve]
) -> dict[str, str]:
    chosen, threshold, test = summary["score"], summary["threshold"], summary["test"]
    point = (test["coverage"], test["selective_accuracy"]) if test["coverage"] else None
    groups = {
        name: {"right": score[is_right], "wrong": score[~is_right]}
        for name, (score, is_right) in results.items()
    }
    thresholds = {} if threshold is None else {chosen: threshold}
    return {
        "curves": page.png_uri(plots.curves_figure(curves, chosen, point)),
        "histograms": page.png_uri(plots.histograms_figure(groups, thresholds)),
    }

"""Shows a run's results on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tfdpsc.evaluation.table_cells import cell_text
from tfdpsc.privacy.reporting.report import Privacy


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell_text, row))
    console().print(table, soft_wrap=False)


def show_plan(privacy: Privacy) -> None:
    print(f"Privacy: {privacy}")
    if privacy.noise_multiplier is None:
        return
    clip = "none" if privacy.l2_norm_clip is None else f"{privacy.l2_norm_clip:g}"
    runs = f" × {privacy.runs} runs" if privacy.runs > 1 else ""
    print(
        f"Plan: noise multiplier σ = {privacy.noise_multiplier:.5g}, {privacy.steps} steps{runs}, "
        f"expected batch {privacy.expected_batch_size:g} (q = {privacy.sampling_prob:.4g}), "
        f"clip norm {clip}"
    )


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    methods = {
        k: v
        for k, v in summary["methods"].items()
        if k == summary["score"] or k != summary["method"]
    }
    if methods:
        show_table(
            ["Method", "Accuracy", "Normalized score", "AURC"],
            (
                [
                    name + " *" * (name == summary["score"]),
                    m["accuracy"],
                    m["normalized_score"],
                    m["aurc"],
                ]
                for name, m in methods.items()
            ),
        )
        print()
    test, selection = summary["test"], summary["selection"]
    if selection and test["coverage"] is not None:
        accuracy = test["selective_accuracy"]
        print(
            f"Test split: * answers {test['coverage']:.1%} of inputs"
            + ("" if accuracy is None else f", and {accuracy:.1%} of its answers are right")
        )
    if selection and selection["target_risk"]:
        print(
            f"Certified: at most {selection['target_risk']:.3%} errors on accepted inputs, with "
            f"confidence {selection['confidence']:g}".replace(".000%", "%")
        )
    show_plan(Privacy(**summary["privacy"]))
    if pate := summary["pate"]:
        print("PATE: {teachers} teachers answered {answered} of {queries} queries".format(**pate))
    updates, charged = min(summary["training"]["updates"]), summary["privacy"]["steps"]
    if updates < charged:
        print(f"Saved steps were lost: {charged} were charged, and {updates} updates made")
    if summary["pushed_version"]:
        print(f"Pushed: {folder / 'serving' / str(summary['pushed_version'])}")
    print(f"Report: {folder / ('report.html' if test else 'privacy.json')}")

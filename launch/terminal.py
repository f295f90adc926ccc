"""Shows a run's results on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from tfdpsc.errors import UnmetError
from tfdpsc.evaluation import tables
from tfdpsc.evaluation.tables import cell_text
from tfdpsc.privacy.report import Privacy

_MOST_CLASSES = 10  # With more, each class's figures are left to the report.
_MOST_CERTIFICATES = 8
_FILE_WIDTH = 100


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell_text, row))
    shown = console()
    if not shown.is_terminal:
        shown.width = max(shown.width, _FILE_WIDTH)
    shown.print(table, soft_wrap=False)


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


def show_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"Warning: {warning}\n")


def show_figures(figures: Mapping[str, Any], unit: str, subject: str) -> None:
    """Shows the `test`, `per_class` and `subgroups` of a summary or of an assessment.

    Args:
        figures: Holds those three.
        unit: The certificates' unit, `record` or `person`.
        subject: Opens the first line, and names the data and the model.
    """
    test, per_class = figures["test"], figures["per_class"]
    if test["coverage"] is not None:
        line = f"{subject} answers {tables.with_interval(test, 'coverage')} of inputs"
        if test.get("selective_accuracy") is not None:
            right = tables.with_interval(test, "selective_accuracy")
            line += f", and {right} of its answers are right"
        print(line + ", counting rows and not people" * (unit == "person"))
    if test.get("auroc") is not None:
        print(
            f"Always answering {test['majority_class']!r} is right for "
            f"{test['majority_accuracy']:.1%}. AUROC {test['auroc']:.3f}. Brier score "
            f"{test['brier']:.4f}, against {test['constant_brier']:.4f} for a constant"
        )
    _show_certificates(test["certificates"], unit)
    shown = [
        tables.of_subgroups(column, own, test.get("positive_class"))
        for column, own in figures["subgroups"].items()
    ]
    if test["count"] and 0 < len(per_class) <= _MOST_CLASSES:
        shown.insert(0, tables.of_classes(per_class))
    for table in shown:
        print()
        show_table(table.header, table.rows)
    print(end="\n" * bool(shown))
    if test.get("unknown_labels"):
        _show_unknown_labels(test["unknown_labels"])


def _show_unknown_labels(found: Mapping[str, Any]) -> None:
    print(
        f"Of {found['count']:,} inputs whose labels it does not know, it rejects "
        f"{tables.with_interval(found, 'rejected')}, and of the others "
        f"{tables.with_interval(found, 'known_rejected')}. Rejecting as many of the others:\n"
    )
    show_table(
        ["Score", "Unknown rejected", "AUROC, unknown against known", "Right answers"],
        (
            [
                name,
                tables.percent(own["rejected"]),
                f"{own['auroc']:.3f}",
                tables.percent(own["selective_accuracy"]),
            ]
            for name, own in found["scores"].items()
        ),
    )
    print()


def _show_certificates(checks: Sequence[Mapping[str, Any]], unit: str) -> None:
    if checks:
        print(f"Certified with confidence {checks[0]['confidence']:g}:")
    for check in checks[:_MOST_CERTIFICATES]:
        print(f"  {check['sentence']}")
        if check["measured"] is not None:
            verdict = ": CONTRADICTED" * check["contradicted"]
            print(f"    Measured: {tables.finding_of(check, unit)}{verdict}")
    if more := checks[_MOST_CERTIFICATES:]:
        print(f"  And {len(more)} more. Any that is contradicted has a warning above.")


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    """Shows a run's result, with what went badly first.

    Raises:
        UnmetError: Under --strict, there is a warning that could not stop the push.
    """
    show_warnings([text for text in summary["warnings"] if text not in summary["unmet"]])
    methods = {
        k: v
        for k, v in summary["methods"].items()
        if k == summary["score"] or k != summary["method"]
    }
    # A rule with a threshold for each class uses none of the methods' scores.
    if methods and not (summary["selection"] or {}).get("class_thresholds"):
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
    if test := summary["test"]:
        if not test["count"]:
            print("The test split is empty, so only calibration's noisy counts were checked")
        show_figures(summary, summary["unit"], "Test split: the model")
    show_plan(Privacy(**summary["privacy"]))
    if device := summary.get("device"):
        count = f"{device['count']} × " * (device["count"] > 1)
        how = "compiled by XLA" if device["xla"] else "without XLA"
        print(f"Trained on: {count}{device['name']}, by the {device['engine']} engine, {how}")
    if pate := summary["pate"]:
        print("PATE: {teachers} teachers answered {answered} of {queries} queries".format(**pate))
    updates, charged = min(summary["training"]["updates"]), summary["privacy"]["steps"]
    if updates < charged:
        print(f"{charged} steps were charged, and the model holds {updates} updates")
    if summary["pushed_version"]:
        print(f"Pushed: {folder / 'serving' / str(summary['pushed_version'])}")
    if pixels := summary.get("keras_pixel_range"):
        print("Pixels: model.keras takes {:g} to {:g}, and the export 0 to 255".format(*pixels))
    print(f"Report: {folder / ('report.html' if test else 'privacy.json')}")
    if summary.get("strict") and summary["warnings"] and not summary["unmet"]:
        version = summary["pushed_version"]
        raise UnmetError(
            "--strict: the test split gave the warnings above. Its figures are private and may not "
            "decide a push, and the noisy calibration counts showed no fault"
            + (f", so version {version} IS pushed." if version else ".")
            + " To gate on test figures, give public ones: --test_data and --public=test."
        )

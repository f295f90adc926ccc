"""What a terminal shows: text, tables, the next command to type, and a run's results."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from tfdpsc.components.settings import Settings
from tfdpsc.errors import printable
from tfdpsc.evaluation import tables
from tfdpsc.evaluation.tables import cell_text, plan_text
from tfdpsc.privacy.report import Privacy

WIDTH = 100


def say(text: str = "", stream: TextIO | None = None) -> None:
    """Prints above any progress bar, and at once, so that a log of both streams is in order."""
    stream = stream or sys.stdout
    with tqdm.external_write_mode(stream, nolock=True):
        print(printable(text), file=stream, flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table, after an empty line."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(printable(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(cell_text(cell)) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, WIDTH)
    say()
    console.print(table)


def command_line(name: str, options: Mapping[str, Any]) -> str:
    """Returns a command with its flags, quoted for the shell."""
    values = {k: ",".join(map(str, v)) if type(v) is tuple else v for k, v in options.items()}
    return shlex.join(["tfdpsc", name, *(f"--{flag}={value}" for flag, value in values.items())])


def suggest(purpose: str, name: str, **options: Any) -> None:
    """Prints the next command to type. A word in capitals is the user's to replace."""
    say(f"\nNext, {purpose}:\n  {command_line(name, options)}")


Figures = Mapping[str, Any]
_MOST_CLASSES = 10  # With more, each class's figures are left to the report.
_MOST_CERTIFICATES = 8
_COSTS = (
    "An input costs {rule:.4g} on average, against {answer_all:.4g} to answer all, "
    "{refer_all:.4g} to refer all and {one_answer:.4g} to always give one answer"
)


def show_summary(summary: Figures, folder: Path, settings: Settings) -> None:
    """Shows what a run's summary.json holds, with what went badly first."""
    test, version, unmet = summary["test"], summary["pushed_version"], summary["unmet"]
    if unmet:
        say(f"Nothing was pushed. {' '.join(unmet)}\n")
    if test:
        show_warnings([text for text in summary["warnings"] if text not in unmet])
    if version:
        say(f"Pushed: {folder / 'serving' / str(version)}")
    elif not unmet:
        say(f"Trained{' and evaluated' * bool(test)}, but not yet pushed: {folder / 'model.keras'}")
    if test and not test["count"]:
        say("The test split is empty, so only calibration's noisy counts were checked")
    if test:
        show_answers(test, summary["unit"], "Test split: the model")
    if (comparison := summary.get("comparison")) and comparison["against"]:
        gain = "{:+.2f} ({:+.2f} to {:+.2f})".format(*comparison["gain"])
        say(f"Gain in skill on version {comparison['against']}, where 1 is perfect: {gain}")
    say(f"Privacy: {Privacy(**summary['privacy'])}")
    say(f"Report: {folder / ('report.html' if test else 'privacy.json')}")
    _suggest_next(summary, folder, settings)
    _show_options(summary.get("options", []), folder)
    if test:
        show_tables(summary)
        _show_methods(summary)
    _show_training(summary)


def _suggest_next(summary: Figures, folder: Path, settings: Settings) -> None:
    if summary["unmet"]:
        targets = [name for name in settings.options() if name.startswith("target_")]
        limits = [n for n in ("min_accuracy", "min_coverage") if f"--{n}" in str(summary["unmet"])]
        if missed := limits if summary["selection"] else targets:
            purpose = "to ask for less, which is free"
            suggest(purpose, "export", output_dir=folder, **dict.fromkeys(missed, "LOOSER"))
    elif summary["pushed_version"]:
        files = {"data": "NEW_INPUTS", "predictions": "answers.csv"}
        suggest("to get its answers", "predict", output_dir=folder, **files)
    elif summary["test"]:
        suggest("to push it", "export", output_dir=folder)
    else:
        suggest("to choose its threshold and see if it is of use", "evaluate", output_dir=folder)


def _show_options(options: Sequence[Figures], folder: Path) -> None:
    if options:
        table = tables.of_options(options)
        say(
            "\nOther choices, estimated from the noisy calibration counts. To take one for free, "
            f"add its flag to\n  {command_line('export', {'output_dir': folder})}"
        )
        show_table(table.header, table.rows)


def show_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}\n")


def show_answers(test: Figures, unit: str, subject: str) -> None:
    """Says how often a model answers and is right, and what is certified for each `unit`."""
    if test["coverage"] is not None:
        line = f"{subject} answers {tables.with_interval(test, 'coverage')} of inputs"
        if test.get("selective_accuracy") is not None:
            right = tables.with_interval(test, "selective_accuracy")
            line += f", and {right} of its answers are right"
        say(line + ", counting rows and not people" * (unit == "person"))
    if test["coverage"] is not None and test.get("auroc") is not None:
        say(
            f"Always answering {test['majority_class']!r} is right for "
            f"{test['majority_accuracy']:.1%}"
        )
    if test.get("class_shares"):
        say("Figures that mix the classes are weighted to the declared class shares")
    if size := test.get("set_size"):
        say(f"An input has {size:.2f} candidates on average")
    if costs := test.get("costs"):
        say(_COSTS.format(**costs))
    if checks := test["certificates"]:
        say(f"Certified with confidence {checks[0]['confidence']:g}:")
    for check in checks[:_MOST_CERTIFICATES]:
        say(f"  {check['sentence']}")
        if check["measured"] is not None:
            verdict = ": CONTRADICTED" * check["contradicted"]
            say(f"    Measured: {tables.finding_of(check, unit)}{verdict}")
    if more := checks[_MOST_CERTIFICATES:]:
        say(f"  And {len(more)} more. Any that is contradicted has a warning above.")


def show_tables(figures: Figures) -> None:
    """Shows the classes and the subgroups of a summary or of an assessment."""
    test, per_class = figures["test"], figures["per_class"]
    shown = [
        tables.of_subgroups(column, subgroups, test.get("positive_class"))
        for column, subgroups in figures["subgroups"].items()
    ]
    if test["count"] and 0 < len(per_class) <= _MOST_CLASSES:
        shown.insert(0, tables.of_classes(per_class))
    for table in shown:
        show_table(table.header, table.rows)
    if test.get("auroc") is not None:
        say(
            f"\nAUROC {test['auroc']:.3f}. Brier score {test['brier']:.4f}, against "
            f"{test['constant_brier']:.4f} for a constant"
        )
    if unknown := test.get("unknown_labels"):
        _show_unknown_labels(unknown)


def _show_unknown_labels(unknown: Figures) -> None:
    say(
        f"\nOf {unknown['count']:,} inputs whose labels it does not know, it rejects "
        f"{tables.with_interval(unknown, 'rejected')}, and of the others "
        f"{tables.with_interval(unknown, 'known_rejected')}. Rejecting as many of the others:"
    )
    percent = tables.percent
    rows = (
        [name, percent(s["rejected"]), f"{s['auroc']:.3f}", percent(s["selective_accuracy"])]
        for name, s in unknown["scores"].items()
    )
    show_table(["Score", "Unknown rejected", "AUROC, unknown against known", "Right answers"], rows)


def _show_methods(summary: Figures) -> None:
    rows = [
        [name + " *" * (name == summary["score"]), m["accuracy"], m["normalized_score"], m["aurc"]]
        for name, m in summary["methods"].items()
        if name == summary["score"] or name != summary["method"]
    ]
    # A rule with a threshold for each class uses none of the methods' scores.
    if rows and not (summary["selection"] or {}).get("class_thresholds"):
        show_table(["Method (* in use)", "Accuracy", "Normalized score", "AURC"], rows)


def _show_training(summary: Figures) -> None:
    privacy = Privacy(**summary["privacy"])
    say()
    if privacy.noise_multiplier is not None:
        say(f"Plan: {plan_text(privacy)}")
    if device := summary.get("device"):
        count = f"{device['count']} × " * (device["count"] > 1)
        how = "compiled by XLA" if device["xla"] else "without XLA"
        say(f"Trained on: {count}{device['name']}, by the {device['engine']} engine, {how}")
    if pate := summary["pate"]:
        say("PATE: {teachers} teachers answered {answered} of {queries} queries".format(**pate))
    if (updates := min(summary["training"]["updates"])) < privacy.steps:
        say(f"{privacy.steps} steps were charged, and the model holds {updates} updates")
    if pixels := summary.get("keras_pixel_range"):
        say("Pixels: model.keras takes {:g} to {:g}, and the export 0 to 255".format(*pixels))

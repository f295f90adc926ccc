"""What a terminal shows: text, tables, the next command to type, and a model's figures."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from tfdpsc.errors import printable
from tfdpsc.evaluation import tables
from tfdpsc.evaluation.tables import Figures, cell_text, with_interval

WIDTH = 100
_MOST_CLASSES = 10  # With more, each class's figures are left to the report.
_MOST_CERTIFICATES = 8
_BASELINE = "Always answering {majority_class!r} is right for {majority_accuracy:.1%}"
_IF_MEASURED = {
    "class_shares": "Figures that mix the classes are weighted to the declared class shares",
    "set_size": "An input has {set_size:.2f} candidates on average",
    "costs": "An input costs {costs[rule]:.4g} on average, against {costs[answer_all]:.4g} to "
    "answer all, {costs[refer_all]:.4g} to refer all and {costs[one_answer]:.4g} to always give "
    "one answer",
}
_PROBABILITIES = (
    "\nAUROC {auroc:.3f}. Brier score {brier:.4f}, against {constant_brier:.4f} for a constant"
)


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


def flag_text(value: object) -> str:
    """Writes a setting as a flag takes it."""
    return ",".join(map(str, value)) if type(value) is tuple else str(value)


def command_line(name: str, options: Mapping[str, Any]) -> str:
    """Returns a command with its flags, quoted for the shell."""
    return shlex.join(["tfdpsc", name, *(f"--{k}={flag_text(v)}" for k, v in options.items())])


def suggest(purpose: str, name: str, **options: Any) -> None:
    """Prints the next command to type. A word in capitals is the user's to replace."""
    say(f"\nNext, {purpose}:\n  {command_line(name, options)}")


def show_answers(test: Figures, unit: str, subject: str) -> None:
    """Says how often a model answers and is right, and what is certified for each `unit`."""
    if test["coverage"] is not None:
        line = f"{subject} answers {with_interval(test, 'coverage')} of inputs"
        if test.get("selective_accuracy") is not None:
            line += f", and {with_interval(test, 'selective_accuracy')} of its answers are right"
        say(line + ", counting rows and not people" * (unit == "person"))
        if test.get("auroc") is not None:
            say(_BASELINE.format(**test))
    for name, sentence in _IF_MEASURED.items():
        if test.get(name):
            say(sentence.format(**test))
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
    if test["count"] and 0 < len(per_class) <= _MOST_CLASSES:
        show_table(*tables.of_classes(per_class))
    for column, subgroups in figures["subgroups"].items():
        show_table(*tables.of_subgroups(column, subgroups, test.get("positive_class")))
    if test.get("auroc") is not None:
        say(_PROBABILITIES.format(**test))

"""Text, tables and commands for a terminal, in which a user's own text stays text."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from tfdpsc.errors import printable
from tfdpsc.evaluation.tables import cell_text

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

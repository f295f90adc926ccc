"""Prints `flags.md` from the commands' own definitions."""

import importlib
import statistics
from collections.abc import Sequence

from tfdpsc.launch.main import COMMANDS

_SAME_AS_RUN = ("train", "evaluate", "export")


def _exceptions(users: Sequence[str], usual: Sequence[str]) -> str:
    """Says how a flag's commands differ from those of its section."""
    differences = {
        "also": [name for name in users if name not in usual],
        "not": [name for name in usual if name not in users],
    }
    said = [f"{word} {', '.join(names)}" for word, names in differences.items() if names]
    return f" ({'; '.join(said)})" if said else ""


def render() -> str:
    groups: dict[str, dict[str, tuple[str, list[str]]]] = {}
    for name in (name for name in COMMANDS if name not in _SAME_AS_RUN):
        for group in importlib.import_module(f"tfdpsc.launch.{name}").COMMAND.groups:
            flags = groups.setdefault(group.title.split(". ")[0].rstrip("."), {})
            for flag, text in group.meanings().items():
                flags.setdefault(flag, (text, []))[1].append(name)
    lines = [
        "# Flags",
        "",
        "Every command takes `--flagfile=FILE`, `--help` and `--help=all`. Lists take commas.",
        "`train`, `evaluate` and `export` take the flags of `run`. `flags.py` writes this page.",
    ]
    for title, flags in groups.items():
        usual = statistics.mode(tuple(users) for _, users in flags.values())
        lines += ["", f"## {title}", "", f"For {', '.join(usual)}:", ""]
        lines += [
            f"- `--{name}`{_exceptions(users, usual)}: {text}"
            for name, (text, users) in flags.items()
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")

"""Prints `flags.md` from the commands' own definitions."""

import importlib
import inspect

from tfdpsc.launch.command import default_note
from tfdpsc.launch.main import COMMANDS

_SAME_AS_RUN = ("train", "evaluate", "export")


def render() -> str:
    groups: dict[type, dict[str, tuple[str, list[str]]]] = {}
    for name in (name for name in COMMANDS if name not in _SAME_AS_RUN):
        for group in importlib.import_module(f"tfdpsc.launch.{name}").COMMAND.groups:
            for field in group.fields():
                text = group.help_for(field.name) + default_note(field)
                flags = groups.setdefault(group.settings, {})
                flags.setdefault(field.name, (text, []))[1].append(name)
    lines = [
        "# Flags",
        "",
        "Every command takes `--flagfile=FILE` and `--help`. Lists are separated by commas.",
        "`train`, `evaluate` and `export` take the flags of `run`. `flags.py` writes this page.",
    ]
    for settings, flags in groups.items():
        title = (inspect.getdoc(settings) or "").split(". ")[0].splitlines()[0].rstrip(".")
        lines += ["", f"## {title}", "", "| Flag | Meaning | Commands |", "|---|---|---|"]
        lines += [
            f"| `--{n}` | {text} | {', '.join(users)} |" for n, (text, users) in flags.items()
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")

"""Prints `flags.md` from the commands' own definitions."""

import importlib

from tfdpsc.launch.main import COMMANDS

_SAME_AS_RUN = ("train", "evaluate", "export")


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
        "`train`, `evaluate` and `export` take the flags of `run`. Other commands take parts of",
        "some groups, as their `--help=all` shows. `flags.py` writes this page.",
    ]
    for title, flags in groups.items():
        shared = [c for c in COMMANDS if all(c in users for _, users in flags.values())]
        lines += ["", f"## {title}", "", f"For {', '.join(shared)}:", ""]
        lines += [f"- `--{flag}`: {text}" for flag, (text, _) in flags.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")

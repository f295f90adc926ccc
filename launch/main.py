"""`tfdpsc COMMAND --flags`."""

import importlib
import sys
from collections.abc import Sequence

import tfdpsc

COMMANDS = (
    *("run", "train", "evaluate", "export", "update", "plan", "predict", "assess", "serve", "thin"),
    *("verify", "budget", "audit", "tune", "pate", "study", "schema"),
)


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"tfdpsc.launch.{name}").COMMAND.main(rest)
    if name == "--version":
        print(tfdpsc.__version__)
    elif name in ("-h", "--help", "help"):
        print("usage: tfdpsc COMMAND [--flags]\n")
        for command in COMMANDS:
            about = importlib.import_module(f"tfdpsc.launch.{command}").__doc__ or ""
            print(f"  {command:<9} {about.partition('.')[0]}")
        print("\n`tfdpsc COMMAND --help` shows a command's flags. Start with `tfdpsc run --help`.")
    else:
        print(f"tfdpsc: error: {name!r} is not one of {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return 0

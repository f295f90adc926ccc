"""`tfdpsc COMMAND --flags`."""

import importlib
import sys
from collections.abc import Sequence

import tfdpsc

COMMANDS = {
    "run": "Train privately, choose a threshold, evaluate, export and push",
    "train": "The same, stopped after training",
    "evaluate": "The same, stopped after evaluation",
    "export": "The same, through to the pushed model",
    "update": "Let the served model learn from new people, at no further cost",
    "plan": "The noise for an epsilon, or the epsilon for a noise",
    "predict": "Write a finished run's decisions to a CSV file",
    "assess": "Measure a pushed model on new data, and detect drift",
    "serve": "Serve a finished run over TensorFlow Serving's REST API",
    "thin": "Compare size, latency and score with fewer checkpoints",
    "verify": "Recompute a shipped model's privacy report",
    "budget": "Show what a ledger has spent and has left",
    "audit": "Test the trainer with canaries",
    "tune": "Search hyperparameters, on public data or privately",
    "pate": "Train by PATE: private teachers label public data for a student",
    "study": "Compare selection methods on public data, as the paper does",
    "schema": "Draft a schema for a table",
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"tfdpsc.launch.{name}").COMMAND.main(rest)
    if name == "--version":
        print(tfdpsc.__version__)
    elif name in ("-h", "--help", "help"):
        print("usage: tfdpsc COMMAND [--flags]\n")
        print("\n".join(f"  {command:<9} {summary}" for command, summary in COMMANDS.items()))
        print("\n`tfdpsc COMMAND --help` shows a command's flags. Start with `tfdpsc run --help`.")
    else:
        print(f"tfdpsc: error: {name!r} is not one of {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

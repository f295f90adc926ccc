"""Measures tfdpsc's default on signals: shoulder exercises from a smartwatch.

    pip install seglearn
    python -m benchmarks.signal_accuracy

seglearn's `load_watch` (Burns et al.) is cut into windows of 64 steps. Two of its ten people are
the test split.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.launch.main import main as tfdpsc

_STEPS, _TRAINING_PEOPLE = 64, 8


def main() -> None:
    """Prints a row for each model and ε."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["signal", "linear"])
    parser.add_argument("--epsilon", nargs="+", type=float, default=[1.0, 3.0])
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    print("| Model | ε | Accuracy |\n" + "|---" * 3 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(data := Path(scratch, "watch.npz"), **_windows())
        for model in flags.models:
            for epsilon in flags.epsilon:
                options = [f"--data={data}", f"--model={model}", f"--epsilon={epsilon}"]
                runs = [_accuracy(options) for _ in range(flags.runs)]
                print(f"| {model} | {epsilon:g} | {np.mean(runs):.3f} ± {np.std(runs):.3f} |")


def _accuracy(options: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        if status := tfdpsc(["run", *options, "--classes=0,1,2,3,4,5,6", f"--output_dir={out}"]):
            sys.exit(status)
        return json.loads((Path(out) / "summary.json").read_text())["test"]["accuracy"]


def _windows() -> dict[str, Any]:
    from seglearn.datasets import load_watch

    watch = load_watch()
    windows = [
        (recording[start : start + _STEPS], label, person)
        for recording, label, person in zip(watch["X"], watch["y"], watch["subject"], strict=True)
        for start in range(0, len(recording) - _STEPS + 1, _STEPS)
    ]
    x, y, people = map(np.array, zip(*windows, strict=True))
    x, trains = x.astype(np.float32), people <= _TRAINING_PEOPLE
    return {"x_train": x[trains], "y_train": y[trains], "x_test": x[~trains], "y_test": y[~trains]}


if __name__ == "__main__":
    main()

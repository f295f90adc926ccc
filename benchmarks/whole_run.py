"""Whole runs with default flags, from a file to a pushed export, as ratios of CPU time.

    python -m benchmarks.whole_run [digits] [dry] [lstm] [long] [wide] [classes]

Each run is a process of its own, and the least of its rounds counts. The tables are random numbers.
"""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

_ROUNDS = 2
_LSTM = """import keras
def make():
    return keras.Sequential([keras.Input((40, 4)), keras.layers.LSTM(32), keras.layers.Dense(2)])
"""


@dataclasses.dataclass(frozen=True, order=True)
class _Cost:
    cpu_seconds: float
    gigabytes: float


def _cost(*arguments: str) -> _Cost:
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    return _Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def _run(data: str | Path, *flags: str, rounds: int = _ROUNDS) -> _Cost:
    costs = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            command = ["-m", "tfdpsc", "run", f"--data={data}", f"--output_dir={folder}"]
            costs.append(_cost(*command, *flags))
    return min(costs)


def _table(folder: Path, rows: int, columns: int) -> _Cost:
    """Runs on a CSV whose label follows the first column."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(50, 10, (rows, columns)).round(3)).add_prefix("x")
    table["y"] = np.where(table["x0"] + rng.normal(0, 3, rows) > 50, "yes", "no")
    table.to_csv(folder / "table.csv", index=False)
    # 2,000 rows of 300 columns are too few to pass the gate, and the export is part of the job.
    return _run(folder / "table.csv", "--label=y", "--push_anyway")


def _classes(folder: Path, rows: int, classes: int) -> _Cost:
    """Runs on arrays of 32 numbers, with one cluster for each class."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, classes, rows)
    x = 3 * rng.normal(size=(classes, 32))[y] + rng.normal(1, 1, (rows, 32))
    names = np.arange(classes).astype(str)
    np.savez(folder / "classes.npz", x=x.astype(np.float32), y=y, class_names=names)
    return _run(folder / "classes.npz", "--push_anyway", rounds=1)


def _lstm(folder: Path) -> _Cost:
    """Trains a user's recurrent model for a few steps, so that the start is all of the work."""
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, (2_000, 40, 4)).astype(np.float32)
    np.savez(folder / "signals.npz", x=x, y=(x[:, -1, 0] > 5).astype(int))
    (folder / "net.py").write_text(_LSTM)
    flags = (f"--model={folder / 'net.py'}:make", "--steps=10", "--push_anyway")
    return _run(folder / "signals.npz", *flags, rounds=1)


def _show(name: str, cost: _Cost, base: _Cost, base_name: str) -> None:
    print(
        f"{name}: {cost.cpu_seconds:.1f} CPU s, {cost.cpu_seconds / base.cpu_seconds:.2f} times "
        f"{base_name} ({base.cpu_seconds:.1f} s), and at most {cost.gigabytes:.2f} GB",
        flush=True,
    )


def main(jobs: list[str]) -> None:
    bare = min(_cost("-c", "import tensorflow, keras") for _ in range(_ROUNDS + 1))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "digits" in jobs:
            _show("The digits", _run("digits"), bare, "the import")
        if "dry" in jobs:
            _show("A dry run on them", _run("digits", "--dry_run"), bare, "the import")
        if "lstm" in jobs:
            _show("Ten steps of an LSTM", _lstm(folder), bare, "the import")
        if "long" in jobs:
            _show("50,000 rows of 20 numbers", _table(folder, 50_000, 20), bare, "the import")
        if "wide" in jobs:
            narrow = _table(folder, 2_000, 5)
            _show("2,000 rows of 300 columns", _table(folder, 2_000, 300), narrow, "5 columns")
        if "classes" in jobs:
            _show(
                "200,000 rows, 1,000 classes", _classes(folder, 200_000, 1_000), bare, "the import"
            )


if __name__ == "__main__":
    main(sys.argv[1:] or ["digits", "dry", "lstm", "long", "wide", "classes"])

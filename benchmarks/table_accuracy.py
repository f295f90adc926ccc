"""Compares tfdpsc's defaults on tables with DP-EBM, and with boosted trees that are not private.

tfdpsc gets no schema, and holds out its calibration split. The peers train on every training row.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets, model_selection

from benchmarks.environments import ROOT, python_for
from tfdpsc.launch.main import main as tfdpsc

TRAINERS = {"tfdpsc": "tfdpsc", "ebm": "DP-EBM", "trees": "Boosted trees, not private"}
_FIGURES = ("auroc", "accuracy", "brier")
Figures = dict[str, float]


def main() -> None:
    """Prints a row for each table and trainer."""
    flags = _parse_flags()
    print("| Table | Rows | Trainer | AUROC | Accuracy | Brier |\n" + "|---" * 6 + "|")
    for name, (train, test) in _tables(flags):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            train.to_csv(folder / "train.csv", index=False)
            test.to_csv(folder / "test.csv", index=False)
            for trainer in flags.trainers:
                if trainer == "tfdpsc":
                    runs = [_ours(folder, flags.epsilon, run) for run in range(flags.runs)]
                else:
                    runs = _peer(trainer, folder, flags.epsilon, flags.runs)
                columns = ([run[figure] for run in runs] for figure in _FIGURES)
                cells = " | ".join(f"{np.mean(own):.3f} ± {np.std(own):.3f}" for own in columns)
                print(f"| {name} | {len(train):,} | {TRAINERS[trainer]} | {cells} |", flush=True)


def _tables(flags: argparse.Namespace) -> Iterator[tuple[str, list[pd.DataFrame]]]:
    """Yields each table's training and test rows, with the label `y` as 0 or 1."""

    def split(table: pd.DataFrame, test_size: float) -> list[pd.DataFrame]:
        return model_selection.train_test_split(
            table, test_size=test_size, random_state=0, stratify=table.y
        )

    cancer = datasets.load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    yield "Breast cancer", split(cancer, 0.25)
    if flags.bank:
        bank = pd.read_csv(flags.bank, sep=";").drop(columns="duration")
        yield "Bank", split(bank.assign(y=(bank.y == "yes").astype(int)), 0.25)
    if flags.adult:
        yield "Adult", [_adult(flags.adult / name) for name in ("adult.data", "adult.test")]


def _adult(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, header=None, skipinitialspace=True, comment="|")
    label = table.pop(14).str.startswith(">").astype(int)
    return table.add_prefix("column_").assign(y=label)


def _ours(folder: Path, epsilon: float, run: int) -> Figures:
    out = folder / f"run-{run}"
    data = [f"--data={folder / 'train.csv'}", f"--test_data={folder / 'test.csv'}", "--label=y"]
    options = [f"--epsilon={epsilon}", "--delta=1e-5", "--public=test", f"--output_dir={out}"]
    with contextlib.redirect_stdout(sys.stderr):
        if status := tfdpsc(["run", *data, *options]):
            sys.exit(status)
    return json.loads((out / "summary.json").read_text())["test"]


def _peer(trainer: str, folder: Path, epsilon: float, runs: int) -> list[Figures]:
    arguments = (trainer, folder / "train.csv", folder / "test.csv", epsilon, runs)
    command = [str(python_for("ebm")), "-m", "benchmarks.table_peers", *map(str, arguments)]
    return list(map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines()))


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bank", type=Path, help="UCI's bank-additional-full.csv")
    parser.add_argument("--adult", type=Path, help="The folder of UCI's adult.data and adult.test")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--runs", type=int, default=5)
    return parser.parse_args()


if __name__ == "__main__":
    main()

"""Measures what updates gain, on Banking77 in four random quarters and on Bank in order of time.

    python -m benchmarks.updates --banking77=banking77/ --bank=bank-additional-full.csv

Banking77 is measured on its test file. Bank's first model has the first 70% of its rows, as the
first half holds no signal. A fifth of each later tenth is held out to measure on.
"""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import tfdpsc

_ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"


def versions(
    parts: list[pd.DataFrame], label: str, **options: Any
) -> Iterator[tuple[tfdpsc.Classifier, bool]]:
    """Yields the model after each part, and whether the gate let it through."""
    with tempfile.TemporaryDirectory() as folder:
        options |= {"calibration_fraction": 0.2, "groups": "none", "output_dir": folder}
        classifier = tfdpsc.fit(x=parts[0], y=label, verbose=0, **options).calibrate()
        yield classifier, True
        for part in parts[1:]:
            try:
                classifier.update(part, label, verbose=0)
                yield classifier, True
            except tfdpsc.UnmetError:
                yield classifier, False


def banking77(folder: Path, seed: int) -> None:
    train, test = (pd.read_csv(folder / f"{name}.csv") for name in ("train", "test"))
    train = train.sample(frac=1, random_state=seed)
    options = {"classes": sorted(set(train["category"])), "text_columns": ["text"], "epsilon": 3}
    quarters = [train[start::4] for start in range(4)]
    for classifier, has_passed in versions(quarters, "category", model=_ENCODER, **options):
        accuracy = classifier.evaluate(test, "category")["accuracy"]
        print(f"Banking77: accuracy {accuracy:.3f}, passed {has_passed}, {classifier.privacy}")


def bank(path: Path) -> None:
    table = pd.read_csv(path, sep=";").drop(columns="duration")
    cuts = (len(table) * np.linspace(0.7, 1, 4)).astype(int)
    periods = [table[start:end] for start, end in itertools.pairwise([0, *cuts])]
    held_out = [period[2::5] for period in periods]
    parts = [period.drop(rows.index) for period, rows in zip(periods, held_out, strict=True)]
    models = versions(parts, "y", model=None, epsilon=1)
    first, _ = next(models)
    alone = [first.evaluate(rows, "y") for rows in held_out[1:]]
    for (classifier, has_passed), rows, before in zip(models, held_out[1:], alone, strict=True):
        now = classifier.evaluate(rows, "y")
        pairs = [
            f"{k} {now[k]:.3f} against {before[k]:.3f}" for k in ("auroc", "brier", "coverage")
        ]
        print(f"Bank: {', '.join(pairs)}, passed {has_passed}")


def main() -> None:
    """Prints a line for each version."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--banking77", type=Path)
    parser.add_argument("--bank", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for seed in range(arguments.runs):
        if arguments.banking77:
            banking77(arguments.banking77, seed)
        if arguments.bank:
            bank(arguments.bank)


if __name__ == "__main__":
    main()

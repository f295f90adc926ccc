"""What the defaults reach on tables, with no schema, at ε = 1."""

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets

from tests.support import read, tfdpsc
from tfdpsc.data.source import Fractions


def figures_on(table, test_rows, folder):
    table[test_rows:].to_csv(folder / "train.csv", index=False)
    table[:test_rows].to_csv(folder / "test.csv", index=False)
    data = {"data": folder / "train.csv", "test_data": folder / "test.csv", "label": "y"}
    out = folder / "out"
    assert tfdpsc("run", **data, epsilon=1, insecure_seed=0, method="sr", output_dir=out) == 0
    return read(out / "summary.json")["test"]


@pytest.mark.slow
def test_a_few_hundred_rows_give_a_useful_model(tmp_path):
    table = datasets.load_breast_cancer(as_frame=True).frame.rename(columns={"target": "y"})
    found = figures_on(table.sample(frac=1, random_state=0), 143, tmp_path)
    assert found["auroc"] > 0.96
    assert found["accuracy"] > 0.87


@pytest.mark.slow
def test_a_rare_class_gets_nearly_the_best_brier_score(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 12))
    chance = 1 / (1 + np.exp(2.8 - x[:, 0] - 0.5 * x[:, 1]))
    y = (random.random(len(x)) < chance).astype(int)
    found = figures_on(pd.DataFrame(x).add_prefix("x").assign(y=y), 5000, tmp_path)
    assert found["brier"] < 1.03 * np.mean((chance - y)[:5000] ** 2)


@pytest.mark.parametrize(
    ("units", "is_table", "train"),
    [(1500, True, 0.7), (400, False, 0.65), (40_000, True, 0.65)],
)
def test_a_small_table_holds_out_less(units, is_table, train):
    assert Fractions().edges(units, False, is_table)["train"] == (0, train)

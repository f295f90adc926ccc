"""Trains one peer on a table, and prints its test figures as JSON. Runs in the peers' environment.

DP-EBM (Nori et al., 2021) is given each column's type and exact range for free.
"""

import json
import sys
import warnings
from typing import Any

import numpy as np
import pandas as pd
from interpret.privacy import DPExplainableBoostingClassifier
from sklearn import ensemble, metrics


def _model(peer: str, x: pd.DataFrame, epsilon: float) -> Any:
    if peer == "trees":
        return ensemble.HistGradientBoostingClassifier()
    numbers = x.select_dtypes("number")
    return DPExplainableBoostingClassifier(
        epsilon=epsilon,
        delta=1e-5,
        feature_types=["continuous" if name in numbers else "nominal" for name in x],
        privacy_bounds={name: (values.min(), values.max()) for name, values in numbers.items()},
        n_jobs=1,
    )


def main(peer: str, train_file: str, test_file: str, epsilon: str, runs: str) -> None:
    """Prints one line for each run. Both files have the label `y`, which is 0 or 1."""
    warnings.simplefilter("ignore")  # DP-EBM warns that it takes the classes as public.
    train, test = pd.read_csv(train_file), pd.read_csv(test_file)
    x = pd.concat([train, test]).drop(columns="y")
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    for _ in range(int(runs)):
        model = _model(peer, x[: len(train)], float(epsilon)).fit(x[: len(train)], train.y)
        found = model.predict_proba(x[len(train) :])[:, 1]
        figures = {
            "auroc": metrics.roc_auc_score(test.y, found),
            "accuracy": np.mean((found > 0.5) == test.y),
            "brier": metrics.brier_score_loss(test.y, found),
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])

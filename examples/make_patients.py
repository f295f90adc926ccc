"""Writes a table of made-up patients, of whom about one in fourteen is readmitted.

    python examples/make_patients.py patients.csv

A month above 0 gives other patients, and a tenth as many. From month 2 on, cardiology goes by
another name, which a model of the first table has never seen.
"""

import argparse

import numpy as np
import pandas as pd

_ROWS = 40_000


def patients(month: int, rows: int | None = None) -> pd.DataFrame:
    generator, rows = np.random.default_rng(month), rows or (_ROWS // 10 if month else _ROWS)
    age = generator.integers(18, 95, rows)
    pressure = generator.normal(105 + 0.4 * age, 15).round()
    ward = generator.choice(["cardiology", "surgery", "medicine"], rows)
    stays = generator.poisson(0.8, rows)
    risk = (age - 60) / 25 + (pressure - 130) / 30 + 1.2 * (ward == "cardiology") + 0.6 * stays
    table = pd.DataFrame(
        {
            "id": month * _ROWS + np.arange(rows),
            "sex": generator.choice(["female", "male"], rows),
            "age": age,
            "pressure": np.where(generator.random(rows) < 0.05, np.nan, pressure),
            "ward": np.where((ward == "cardiology") & (month >= 2), "heart centre", ward),
            "earlier_stays": stays,
        }
    )
    table["readmitted"] = np.where(risk + generator.logistic(size=rows) > 4.1, "yes", "no")
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="The CSV file to write.")
    parser.add_argument("--month", type=int, default=0, help="How long after the first table.")
    parser.add_argument("--rows", type=int, help="How many patients.")
    arguments = parser.parse_args()
    patients(arguments.month, arguments.rows).to_csv(arguments.path, index=False)

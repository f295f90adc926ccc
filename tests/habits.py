"""Made-up data as people really have it."""

import numpy as np
import pandas as pd


def patients(rows, seed=0):
    generator = np.random.default_rng(seed)
    age = generator.integers(20, 90, rows)
    y = np.where(age + generator.normal(0, 8, rows) > 55, "flu", "cold")
    return pd.DataFrame({"age": age, "ward": generator.choice(["A", "B"], rows), "y": y})


def visits(people=150, rows=10, seed=0):
    generator = np.random.default_rng(seed)
    names = ["".join(letters) for letters in generator.choice(list("aeiklmnorst"), (people, 9))]
    table = patients(people, seed).assign(patient=names)[["patient", "age", "ward", "y"]]
    table = table.loc[table.index.repeat(rows)].sample(frac=1, random_state=0)
    return table.assign(pressure=generator.normal(120, 12, len(table)).round(1))


def augmented(sources=40, copies=10):
    """Returns jittered pictures, their classes and their sources."""
    generator = np.random.default_rng(0)
    source = np.arange(sources).repeat(copies)
    x = generator.integers(40, 200, (sources, 16, 16))[source]
    x = x * generator.uniform(0.9, 1.1, (len(x), 1, 1)) + generator.normal(0, 3, x.shape)
    return x.astype(np.uint8), source % 2, source

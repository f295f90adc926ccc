"""Stand-ins for a run's schema, records and budget, for a rehearsal. No record is in them."""

import dataclasses
from typing import Any

import numpy as np

from tfdpsc.data.columns import Column
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import records_from_memory
from tfdpsc.privacy.budget import Budget, SearchBudget, VoteBudget
from tfdpsc.privacy.events import BestOf, Gaussian
from tfdpsc.privacy.pate import Aggregation

STEPS = 2
_ROWS = 32
_TEACHERS = 2


def schema_like(exact: Schema, declared: Declared) -> Schema:
    """Returns a schema of the same shape that can be stored: all that is undeclared is made up."""

    def column_like(found: Column, public: Column) -> Column:
        if public.is_complete:
            return public
        knots = found.knots and tuple(map(float, range(len(found.knots))))
        names = found.categories and tuple(f"value {n}" for n in range(len(found.categories)))
        return dataclasses.replace(
            public, type=found.type, knots=knots, categories=names, buckets=found.buckets
        )

    made_up = {
        "classes": declared.classes or tuple(f"class {n}" for n in range(len(exact.classes))),
        "columns": tuple(map(column_like, exact.columns, declared.columns)),
    }
    return Schema(**{**vars(exact), **made_up})


def inputs(schema: Schema) -> Any:
    """Returns a few random rows, as a user would pass them in Python."""
    rows = schema.synthetic_inputs(_ROWS)
    if isinstance(rows, dict) and schema.arrays:
        return {array.name: rows[array.tensor_name] for array in schema.arrays}
    if isinstance(rows, dict):
        return {column.name: rows[column.tensor_name] for column in schema.columns}
    return rows.astype(schema.dtype)


def dataset(schema: Schema, has_people: bool) -> Dataset:
    """Returns those rows with labels, and with the whole schema declared."""
    labels = np.resize(np.array(schema.classes, object), _ROWS)
    people = (np.arange(_ROWS) // 2).astype(str).astype(object) if has_people else None
    records = Records(records_from_memory(inputs(schema), None, schema).x, labels, people)
    return Dataset(records, None, Declared(**vars(schema)), ())


def budget_like(real: Budget) -> Budget:
    """Returns a budget of a few steps, with the real batch size, clip norm and noise.

    It is seeded, so a rehearsal repeats, and all that it writes is marked as not private.
    """
    plan = dataclasses.replace(real.plan, steps=STEPS, sampling="poisson", sampling_prob=1.0)
    release = Gaussian(real.calibration.noise_multiplier)
    short = dataclasses.replace(
        real,
        plan=plan,
        partitioned=False,
        discovery=real.discovery and release,
        calibration=release,
        insecure_seed=0,
    )
    if isinstance(short, SearchBudget):
        return dataclasses.replace(short, search=BestOf((plan.event,), 1.01), candidates=(plan,))
    if isinstance(short, VoteBudget):  # Teachers of random labels would never be confident.
        vote = Aggregation("gnmax", _TEACHERS, _ROWS, _ROWS, noise=1.0)
        return dataclasses.replace(short, aggregation=vote)
    return short

"""Learns the undeclared parts of a schema from private records, and pays for them.

Each unit gives one row. That row adds 1 to at most one count of every release, and the schema is a
function of the noisy counts and of public values alone.
"""

import collections
import dataclasses
import math

import numpy as np

from tfdpsc.data import cells, splits
from tfdpsc.data.cell_array import CellArray, matches
from tfdpsc.data.columns import Column
from tfdpsc.data.discovery import quantiles
from tfdpsc.data.records import Declared, Records
from tfdpsc.data.schema import ExactSchema, Schema
from tfdpsc.data.spelling import BOUND
from tfdpsc.errors import InputError
from tfdpsc.privacy.charge import Reason, exact_counts
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness

# A key is found reliably once its count is this many standard deviations of the noise.
_FOUND_AT = 7.0
_RAREST_CLASS = 0.005
_RAREST_CATEGORY = 0.02
_CLASS_SHARE = 0.25
# Of a column's share, the part for its first histogram.
_FIRST_LOOK = 0.4
_MOST_CATEGORIES = 200
_MOST_INDEXED_CLASSES = 1000
_HASH_BUCKETS = 16
_KNOTS_OF_UNKNOWN_SCALE = (-100.0, -1.0, 0.0, 1.0, 10.0, 100.0, 1e3, 1e4, 1e6)


def wanted_noise_multiplier(declared: Declared, nominal_units: float) -> float:
    """Returns the largest σ at which discovery works well; infinity if there is none to do.

    At this σ it finds a class of 0.5% of the units, and a category of 2%.
    """
    class_share, column_share = _shares(declared)
    sigmas = [math.inf]
    if class_share:
        sigmas.append(_RAREST_CLASS * math.sqrt(class_share))
    if column_share:
        sigmas.append(_RAREST_CATEGORY * math.sqrt(column_share * (1 - _FIRST_LOOK)))
    return min(sigmas) * nominal_units / _FOUND_AT


def discover_schema(
    train: Records,
    declared: Declared,
    budget: GaussianBudget,
    nominal_units: float,
    randomness: Randomness,
) -> Schema:
    """Completes `declared` from the training split. With nothing undeclared it reads nothing.

    Args:
        train: The training split.
        declared: What is public.
        budget: One whole Gaussian event.
        nominal_units: The public, expected number of units in `train`.
        randomness: Draws each person's row.
    """
    classes, columns = declared.classes, declared.columns
    if declared.needs_discovery:
        class_share, column_share = _shares(declared)
        rows = splits.one_row_per_unit(train, randomness)
        if classes is None:
            assert train.labels is not None
            classes = _classes(train.labels[rows], declared.indexed_labels, budget, class_share)
        if isinstance(train.x, dict):
            columns = tuple(
                column
                if column.is_complete
                else _column(
                    column, train.x[column.name][rows], budget, column_share, nominal_units
                )
                for column in columns
            )
    return declared_schema(dataclasses.replace(declared, classes=classes, columns=columns))


def declared_schema(declared: Declared) -> Schema:
    """Returns the schema that complete declarations give."""
    return Schema(**{f.name: getattr(declared, f.name) for f in dataclasses.fields(Schema)})


def exact_schema(records: Records, declared: Declared, nominal_units: float) -> ExactSchema:
    """Returns what discovery would find without noise, for checks that speak to the owner only."""
    budget = exact_counts(Reason.OWNER_ONLY)
    return ExactSchema(
        **vars(discover_schema(records, declared, budget, nominal_units, Randomness()))
    )


def _sorted_classes(counts: dict[str, float]) -> tuple[str, ...]:
    """Returns each class under its commonest spelling: numbers by value, then names."""
    spelling = {cells.label_key(label): label for label in sorted(counts, key=counts.__getitem__)}

    def order(key: str) -> tuple[float, str]:
        return (math.inf if math.isnan(value := cells.number_of(key)) else value, key)

    return tuple(spelling[key] for key in sorted(spelling, key=order) if key)


def _shares(declared: Declared) -> tuple[float, float]:
    """Returns the share of the classes, and that of each incomplete column."""
    open_columns = sum(not column.is_complete for column in declared.columns)
    class_share = 0.0 if declared.classes else _CLASS_SHARE if open_columns else 1.0
    # Without the margin, rounding could take the sum of thousands of shares past 1.
    return class_share, (1 - class_share - 1e-9) / open_columns if open_columns else 0.0


def _classes(
    labels: np.ndarray, is_indexed: bool, budget: GaussianBudget, share: float
) -> tuple[str, ...]:
    classes = _sorted_classes(budget.frequent(collections.Counter(labels[labels != ""]), share))
    if is_indexed and classes and all(name.isdecimal() for name in classes):
        count = int(classes[-1]) + 1
        classes = tuple(map(str, range(count))) if count <= _MOST_INDEXED_CLASSES else classes
    if len(classes) < 2:
        raise InputError(
            "Fewer than two classes are common enough to be found privately: each needs about "
            f"{max(1, budget.frequent_threshold(share)):,.0f} training records. Name them with "
            "--classes (or classes= in Python), which takes the names as public."
        )
    return classes


def _column(
    column: Column, texts: CellArray, budget: GaussianBudget, share: float, units: float
) -> Column:
    if column.type == "category":
        return _category(column, texts.keys(), units, budget, share)
    is_missing, is_code = texts.is_missing(), texts.is_code() & (column.type is None)
    values = {"number": np.where(is_code, np.nan, texts.numbers()), "date": texts.days()}
    is_text = np.isnan(values["number"]) & np.isnan(values["date"]) & ~is_missing & ~is_code
    values = {kind: np.sort(found[~np.isnan(found)]) for kind, found in values.items()}
    edges = {"number": quantiles.MAGNITUDE_EDGES, "date": quantiles.DATE_EDGES}
    # A cell is a number, a date or one of the four other kinds, so these counts are one histogram.
    counts = [quantiles.bin_counts(values[kind], edges[kind]) for kind in edges]
    first, rest = share * _FIRST_LOOK, share * (1 - _FIRST_LOOK)
    is_bound = is_text & matches(texts.arrow(), BOUND) if is_text.any() else is_text
    kinds = [is_code.sum(), is_bound.sum(), (is_text & ~is_bound).sum(), is_missing.sum()]
    noisy = budget.noisy(np.concatenate([*counts, kinds]), first)
    numbers, dates, (codes, bounds, text, missing) = np.split(noisy, [len(counts[0]), -len(kinds)])
    stddev = budget.stddev(first)
    bins = {
        "number": quantiles.full_bins(edges["number"], numbers, stddev),
        "date": quantiles.full_bins(edges["date"], dates, stddev),
    }
    mass = {kind: sum(b.count for b in bins[kind]) for kind in bins}
    kind = column.type or max(mass, key=mass.__getitem__)
    # Thinly spread numbers fill no bin, but show as rows that are neither text nor missing.
    others = units - text - missing - 2 * stddev - 3 * math.sqrt(units)
    # So do unlabelled units, which N counts. The bins' noisy total leaves those out.
    evidence = mass[kind] or min(
        others, noisy[: -len(kinds)].sum() + 2 * stddev * math.sqrt(len(noisy))
    )
    has_codes = codes > cells.LEAST_SHARE_OF_CODES * units + 4 * stddev
    # Words among numbers reject their rows, so a third of words is enough to make a category.
    has_words = text - 2 * stddev >= evidence / 2 or text + max(bounds - 2 * stddev, 0) >= evidence
    if column.type is None and (has_words or has_codes):
        return _category(column, texts.keys(), units - missing, budget, rest)
    if not bins[kind]:
        fixed = _KNOTS_OF_UNKNOWN_SCALE if kind == "number" else tuple(edges[kind][4:16:2].tolist())
        return dataclasses.replace(column, type=kind, knots=fixed)
    found = quantiles.noisy_knots(values[kind], bins[kind], _pieces_for(units), budget, rest)
    return dataclasses.replace(column, type=kind, knots=found)


def _pieces_for(units: float) -> int:
    """Returns how many linear pieces a number gets. Few records cannot fit many weights."""
    return int(np.clip(math.sqrt(units) / 12, 2, 10))


def _category(
    column: Column, keys: np.ndarray, present: float, budget: GaussianBudget, share: float
) -> Column:
    found = budget.frequent(collections.Counter(keys[keys != ""]), share)
    common = sorted(found, key=found.__getitem__, reverse=True)[:_MOST_CATEGORIES]
    # Hashing needs no data, and keeps the values apart where too few could be named.
    is_covered = sum(found[key] for key in common) >= 0.85 * present
    return dataclasses.replace(
        column,
        type="category",
        categories=tuple(sorted(common)),
        buckets=column.buckets if is_covered else max(column.buckets, _HASH_BUCKETS),
    )

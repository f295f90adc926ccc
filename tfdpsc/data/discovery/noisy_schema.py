"""Learns the undeclared parts of a schema from private records, and pays for them.

Each unit gives one row. That row moves every release by at most 1 in L2 norm, and the schema is a
function of the noisy counts and of public values alone.
"""

import collections
import math

import numpy as np

from tfdpsc.data import cells, splits
from tfdpsc.data.discovery.noisy_columns import FIRST_LOOK, PROSE_WEIGHT, noisy_columns
from tfdpsc.data.records import Records
from tfdpsc.data.schema import ExactSchema, Schema
from tfdpsc.data.spelling import Spelling
from tfdpsc.errors import InputError
from tfdpsc.privacy.charge import Reason, exact_counts
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.histograms import GaussianBudget, frequent_threshold
from tfdpsc.privacy.randomness import Randomness

# A key is found reliably once its count is this many standard deviations of the noise.
_FOUND_AT = 7.0
_RAREST_CLASS = 0.005
_RAREST_CATEGORY = 0.02
_CLASS_SHARE = 0.25
# On text, a class with few records is still learned from its name, and a column is quickly known.
_RAREST_TEXT_CLASS, _TEXT_CLASS_SHARE = 0.0035, 0.85
_MOST_INDEXED_CLASSES = 1000


def is_likely_text(declared: Schema) -> bool:
    """Whether the inputs are all declared as text, or are one column of an undeclared type."""
    types = [column.type for column in declared.columns]
    return types == [None] or set(types) == {"text"}


def wanted_noise_multiplier(declared: Schema, nominal_units: float) -> float:
    """Returns the largest σ at which discovery works well; infinity if there is none to do.

    At this σ it finds a class of 0.5% of the units, or 0.35% on text, and a category of 2%.
    """
    class_share, column_share = _shares(declared)
    sigmas = [math.inf]
    if class_share:
        rarest = _RAREST_TEXT_CLASS if is_likely_text(declared) else _RAREST_CLASS
        sigmas.append(rarest * math.sqrt(class_share))
    if column_share:
        sigmas.append(_RAREST_CATEGORY * math.sqrt(column_share * (1 - FIRST_LOOK)))
    return min(sigmas) * nominal_units / _FOUND_AT


def records_to_find_a_class(declared: Schema, discovery: Gaussian) -> float:
    """Returns how many training units a class needs for an even chance of being discovered.

    It reads public values alone. Declared classes, and those found without noise, need none.
    """
    share = _shares(declared)[0]
    if not share:
        return 0.0
    return frequent_threshold(
        discovery.noise_multiplier / math.sqrt(share), discovery.delta * share
    )


def records_to_find_text(declared: Schema, discovery: Gaussian) -> float:
    """Returns how many units of prose give an undeclared column an even chance of being text."""
    share = _shares(declared)[1] * (1 - FIRST_LOOK)
    stddev = discovery.noise_multiplier / math.sqrt(share)
    return frequent_threshold(stddev, discovery.delta * share) / PROSE_WEIGHT


def discover_schema(
    train: Records,
    declared: Schema,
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
        if not classes:
            assert train.labels is not None
            classes = _classes(train.labels[rows], declared.indexed_labels, budget, class_share)
        if isinstance(table := train.x, dict) and column_share:
            wanted = [column for column in columns if not column.is_complete]
            spelling, paid = declared.spelling or Spelling(), (nominal_units, budget, column_share)
            noisy = iter(noisy_columns(wanted, lambda name: table[name][rows], spelling, *paid))
            columns = tuple(column if column.is_complete else next(noisy) for column in columns)
    return declared.completed(classes=classes, columns=columns)


def exact_schema(records: Records, declared: Schema, nominal_units: float) -> ExactSchema:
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


def _shares(declared: Schema) -> tuple[float, float]:
    """Returns the share of the classes, and that of each incomplete column."""
    open_columns = sum(not column.is_complete for column in declared.columns)
    beside_columns = _TEXT_CLASS_SHARE if is_likely_text(declared) else _CLASS_SHARE
    class_share = 0.0 if declared.classes else beside_columns if open_columns else 1.0
    # Without the margin, rounding could take the sum of thousands of shares past 1.
    return class_share, (1 - class_share - 1e-9) / open_columns if open_columns else 0.0


def _classes(
    labels: np.ndarray, is_indexed: bool | None, budget: GaussianBudget, share: float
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

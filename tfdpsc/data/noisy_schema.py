"""Learns the undeclared parts of a schema from private records, and pays for them.

Each unit gives one row. That row moves every release by at most 1 in L2 norm, and the schema is a
function of the noisy counts and of public values alone.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from scipy import special

from tfdpsc.data import cells, quantiles, splits
from tfdpsc.data.cells import LEAST_SHARE_OF_CODES, CellArray, matches
from tfdpsc.data.quantiles import Sketch
from tfdpsc.data.records import Records
from tfdpsc.data.schema import MISSING, OTHER, Column, ExactSchema, Schema
from tfdpsc.data.spelling import BOUND, Spelling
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


# Of a column's share, the part for its first histogram.
FIRST_LOOK = 0.4
# Below this many units for each standard deviation of a column's noise, it is bisected.
_FEW = 70
_ALL_NUMBERS_SHARE = 0.04
_SURE = 4.0  # Standard deviations of the noise.
_SURE_LOG_ODDS = 5.0
_LARGE_REST = 0.08
_FLAT = 0.1  # A ramp with a smaller standard deviation is as good as constant.
_MOST_CATEGORIES = 200
_HASH_BUCKETS = 16
# A cell of prose is counted under its own key and under this one, which no tidy cell has. The two
# weights have a norm of 1, so looking for text takes nothing from a column that has no prose.
_ALL_PROSE = "\n"
PROSE_WEIGHT, _OWN_WEIGHT = 0.6, 0.8
_FEWEST_TEXTS, _FEWEST_OF_AN_ANSWER = 20, 5
# The kinds of cell. V57 is a code, and <5 a bound.
_CODE, _BOUND, _WORD, _MISSING, _NUMBER, _DATE = range(6)


@dataclasses.dataclass(frozen=True)
class _Look:
    """A column's first histogram, with noise. Each cell is in at most one count."""

    bins: dict[str, np.ndarray]
    stddev: float
    codes: float
    bounds: float
    words: float
    missing: float

    def clear(self, count: float) -> float:
        """Returns a count that stands out from the noise, and 0 for any other."""
        return count if count > 2.5 * self.stddev else 0.0


def noisy_columns(
    columns: Sequence[Column],
    cells_of: Callable[[str], CellArray],
    spelling: Spelling,
    units: float,
    budget: GaussianBudget,
    share: float,
) -> list[Column]:
    """Completes columns, for an equal share of the budget each.

    Args:
        columns: What is declared of each.
        cells_of: Gives a column's private cells by its name, one for each unit.
        spelling: How numbers are written.
        units: The public, expected number of units.
        budget: Pays for all the releases.
        share: Each column's share of it.
    """
    pieces = _pieces_for(units)
    is_few = units < _FEW * budget.stddev(share)
    # One question about whole rows settles a table of numbers, however wide it is.
    all_numbers = False
    if is_few and (untyped := [column for column in columns if column.type is None]):
        marks = (~np.isin(_kinds(cells_of(column.name)), (_NUMBER, _MISSING)) for column in untyped)
        has_text = functools.reduce(np.logical_or, marks)
        all_numbers = _is_rare(has_text, units, budget, _ALL_NUMBERS_SHARE * share * len(columns))
        share *= 1 - _ALL_NUMBERS_SHARE
    first, rest = share * FIRST_LOOK, share * (1 - FIRST_LOOK)
    looks = {
        column.name: _first_look(column, cells_of(column.name), spelling, budget, first)
        for column in columns
        if column.type != "category"
    }
    priors = {kind: _prior(kind, list(looks.values())) for kind in quantiles.EDGES if is_few}

    def completed(column: Column) -> Column:
        cells = cells_of(column.name)
        if column.type == "category":
            return _category(column, cells, units, 0.0, budget, share)
        look = looks[column.name]
        missing = min(look.clear(look.missing), units)
        count = max(units - missing, 0.1 * units)
        binned = max(count - look.clear(look.bounds), 0.1 * units)
        weights = {k: p.log_weights(look.bins[k], binned, look.stddev) for k, p in priors.items()}
        # The few values of a mostly empty column could be words that the question missed.
        is_number = all_numbers and missing < units / 2
        kind = column.type or ("number" if is_number else _type(look, binned, weights))
        if kind == "category":
            return _category(column, cells, units, missing, budget, rest)
        values = _values(cells, kind, spelling)
        bins = quantiles.full_bins(quantiles.EDGES[kind], look.bins[kind], look.stddev)
        if is_few:
            prior = (priors[kind].points, weights[kind])
            sketch = quantiles.noisy_sketch(values, count, *prior, budget, rest)
            knots = quantiles.knots_of(sketch, pieces)
        elif bins:
            knots, sketch = quantiles.noisy_knots(values, bins, max(2, pieces), budget, rest)
        else:
            knots = quantiles.FIXED_KNOTS[kind]
            if _is_left_over(units - look.missing, look.stddev, units):
                return dataclasses.replace(column, type=kind, knots=knots)
            means = (*[0.0] * (len(knots) - 1), 1.0)  # The column is empty, and nothing moves it.
            return dataclasses.replace(
                column, type=kind, knots=knots, means=means, unfilled=(MISSING, OTHER)
            )
        knots = quantiles.with_tail(knots, sketch) if kind == "number" else knots
        means = _rounded_shares([*sketch.ramp_means(knots), missing / units])
        outside = count - look.bins[kind].max()
        varies = _is_left_over(outside, look.stddev, units) or not _is_flat(sketch, knots)
        unfilled = _unfilled(column, missing > 0, varies)
        return dataclasses.replace(column, type=kind, knots=knots, means=means, unfilled=unfilled)

    return [completed(column) for column in columns]


def _is_left_over(rest: float, stddev: float, units: float) -> bool:
    """Whether the units that some noisy counts leave over are more than noise.

    The split's size is itself random, around the public `units`. A large rest counts whatever the
    noise, since it may be a small table's whole second value.
    """
    return rest > min(2 * math.sqrt(stddev**2 + units / 4), _LARGE_REST * units)


def _is_flat(sketch: Sketch, knots: tuple[float, ...]) -> bool:
    """Whether every ramp is the same for nearly all of a sketch's values."""
    ramps = np.clip((sketch.points[:, None] - knots[:-1]) / np.diff(knots), 0, 1)
    return bool(np.all(sketch.weights @ (ramps - sketch.weights @ ramps) ** 2 < _FLAT**2))


def _unfilled(column: Column, has_missing: bool, has_other: bool) -> tuple[str, ...]:
    """Returns the kinds of cell that the noisy counts do not show, or that the user ruled out."""
    is_seen = {MISSING: has_missing, OTHER: has_other}
    return tuple(kind for kind in is_seen if not is_seen[kind] or kind in column.unfilled)


def _is_rare(marks: np.ndarray, units: float, budget: GaussianBudget, share: float) -> bool:
    """Releases how many more units are unmarked than marked, and says if that is nearly all."""
    (lead,) = budget.noisy(np.where(marks, -1.0, 1.0).sum(keepdims=True), share)
    stddev = budget.stddev(share)
    return lead > max(units - 3 * (stddev + math.sqrt(units)), _SURE * stddev - units)


def _kinds(cells: CellArray) -> np.ndarray:
    """Returns the one kind of each cell: the first that fits it."""
    is_bound = np.zeros(len(cells), bool) if cells.is_typed else matches(cells.arrow(), BOUND)
    fits = {
        _MISSING: cells.is_missing(),
        _CODE: cells.is_code(),
        _NUMBER: ~np.isnan(cells.numbers()),
        _DATE: ~np.isnan(cells.days()),
        _BOUND: is_bound,
    }
    return np.select(list(fits.values()), list(fits), _WORD)


def _values(cells: CellArray, kind: str, spelling: Spelling) -> np.ndarray:
    """Returns the sorted numbers or days that a model would read in the cells."""
    values = spelling.numbers(cells) if kind == "number" else cells.days()
    return np.sort(values[~np.isnan(values)])


def _first_look(
    column: Column, cells: CellArray, spelling: Spelling, budget: GaussianBudget, share: float
) -> _Look:
    kinds = _kinds(cells)
    if column.type == "number":  # Then 007, <7 and "yes" are numbers too.
        kinds[~np.isnan(spelling.numbers(cells))] = _NUMBER
    counts = [
        quantiles.bin_counts(_values(cells[kinds == code], kind, spelling), quantiles.EDGES[kind])
        for kind, code in (("number", _NUMBER), ("date", _DATE))
    ]
    others = np.bincount(kinds, minlength=_DATE + 1)[:_NUMBER]
    noisy = budget.noisy(np.concatenate([*counts, others]), share)
    numbers, dates, others = np.split(noisy, [len(counts[0]), -len(others)])
    return _Look({"number": numbers, "date": dates}, budget.stddev(share), *others)


def _prior(kind: str, looks: Sequence[_Look]) -> quantiles.Candidates:
    """Columns are often alike, and the sum of their histograms is less noisy than any one."""
    total = sum((look.bins[kind] for look in looks), np.zeros(len(quantiles.EDGES[kind]) - 1))
    total[total < 3 * math.hypot(*(look.stddev for look in looks))] = 0
    return quantiles.candidates(kind).like(total / max(total.sum(), 1))


def _type(look: _Look, count: float, log_weights: Mapping[str, np.ndarray]) -> str:
    """Returns `number` or `date` only on clear evidence, since those refuse other values."""
    if look.codes > _SURE * look.stddev + LEAST_SHARE_OF_CODES * count:
        return "category"
    # Words among numbers reject their rows, so a third of words is enough to make a category.
    if look.words > 2 * look.stddev + count / 3:
        return "category"
    text = max(look.codes, look.words)
    if log_weights:
        odds = {kind: special.logsumexp(weights) for kind, weights in log_weights.items()}
        odds["category"] = (count * text - count**2 / 2) / look.stddev**2
        *_, second, best = sorted(odds, key=odds.__getitem__)
        return best if odds[best] > odds[second] + _SURE_LOG_ODDS else "category"
    mass = {
        kind: sum(b.mass for b in quantiles.full_bins(edges, look.bins[kind], look.stddev))
        for kind, edges in quantiles.EDGES.items()
    }
    kind = max(mass, key=mass.__getitem__)
    return kind if mass[kind] > max(text, (_SURE + 1) * look.stddev) else "category"


def _pieces_for(units: float) -> int:
    """Returns how many linear pieces a number gets. Few records cannot fit many weights."""
    return int(np.clip(math.sqrt(units) / 12, 1, 10))


def _category(
    column: Column,
    cells: CellArray,
    units: float,
    missing: float,
    budget: GaussianBudget,
    share: float,
) -> Column:
    noisy, prose = _noisy_counts(cells, column.type is None, budget, share)
    missing = noisy.pop("", missing)
    common = sorted(sorted(noisy, key=noisy.__getitem__, reverse=True)[:_MOST_CATEGORIES])
    answers = [noisy[key] for key in _prose_among(common) if noisy[key] >= _FEWEST_OF_AN_ANSWER]
    if prose > max(_FEWEST_TEXTS, (units - missing) / 4, 2 * sum(answers)):
        return dataclasses.replace(column, type="text")
    # Hashing needs no data, and keeps the values apart where too few could be named.
    counts = np.array([*(noisy[key] for key in common), missing])
    is_covered = counts[:-1].sum() >= 0.85 * (units - missing)
    stddev = budget.stddev(share) * math.sqrt(np.count_nonzero(counts))
    has_other = _is_left_over(units - counts.sum(), stddev, units)
    return dataclasses.replace(
        column,
        type="category",
        categories=tuple(common),
        buckets=column.buckets if is_covered else max(column.buckets, _HASH_BUCKETS),
        means=_rounded_shares(list(counts / (units if has_other else max(counts.sum(), 1)))),
        unfilled=_unfilled(column, missing > 0, has_other),
    )


def _noisy_counts(
    cells: CellArray, may_be_text: bool, budget: GaussianBudget, share: float
) -> tuple[dict[str, float], float]:
    """Releases the counts of the common keys and, if it is common, that of prose, as one."""
    counts = collections.Counter(cells.keys())
    if not may_be_text:
        return budget.frequent(counts, share), 0.0
    weights = dict.fromkeys(_prose_among(counts), _OWN_WEIGHT)
    weighted = {key: count * weights.get(key, 1) for key, count in counts.items()}
    # The 1 keeps this key in every histogram, so that no record can add two new keys.
    weighted[_ALL_PROSE] = 1 + PROSE_WEIGHT * sum(counts[key] for key in weights)
    noisy = budget.frequent(weighted, share)
    prose = (noisy.pop(_ALL_PROSE, 1) - 1) / PROSE_WEIGHT
    return {key: count / weights.get(key, 1) for key, count in noisy.items()}, prose


def _prose_among(keys: Collection[str]) -> list[str]:
    return list(itertools.compress(keys, CellArray.of(keys).is_prose()))


def _rounded_shares(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(np.clip(values, 0, 1).round(3).tolist())

"""Discovery: learns the undeclared parts of a schema from private records, and pays for them.

Each unit gives one row. That row moves every release by at most 1 in L2 norm, and the schema is a
function of the noisy counts and of public values alone.

A first histogram of each column says what its cells are. How much more is asked follows the number
of units over the noise: zooming histograms where they can be paid for, and bisection where not.
Where the type stays in doubt the column is a category, which takes any value. A category turns
out to be text if much of it is prose, and that prose is not a few answers that recur.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.data import quantiles, splits
from tfdpsc.data.cells import LEAST_SHARE_OF_CODES, CellArray, label_key, number_of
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
_RAREST_CLASS, _RAREST_CATEGORY, _CLASS_SHARE = 0.005, 0.02, 0.25
# On text, a class with few records is still learned from its name, and a column is quickly known.
_RAREST_TEXT_CLASS, _TEXT_CLASS_SHARE = 0.0035, 0.85
_MOST_INDEXED_CLASSES, _MOST_CATEGORIES, _HASH_BUCKETS = 1000, 200, 16
# Of a column's share, the parts for its first histogram and for the question about whole rows.
_FIRST_LOOK, _ALL_NUMBERS_SHARE = 0.4, 0.04
# Below this many units for each standard deviation of a column's noise, it is bisected.
_FEW = 70
_SURE, _SURE_LOG_ODDS = 4.0, 5.0  # The first is in standard deviations of the noise.
_LARGE_REST = 0.08
_FLAT = 0.1  # A ramp with a smaller standard deviation is as good as constant.
# A cell of prose is counted under its own key and under this one, which no tidy cell has. The two
# weights have a norm of 1, so looking for text takes nothing from a column that has no prose.
_ALL_PROSE, _PROSE_WEIGHT, _OWN_WEIGHT = "\n", 0.6, 0.8
_FEWEST_TEXTS, _FEWEST_OF_AN_ANSWER = 20, 5
# The kinds of cell. V57 is a code, and <5 a bound.
_CODE, _BOUND, _WORD, _MISSING, _NUMBER, _DATE = range(6)


def is_likely_text(declared: Schema) -> bool:
    """Whether the inputs are all declared as text, or are one column of an undeclared type."""
    types = [column.type for column in declared.columns]
    return types == [None] or set(types) == {"text"}


def wanted_noise_multiplier(declared: Schema, nominal_units: float) -> float:
    """Returns the largest σ at which discovery works well; infinity if there is none to do.

    At this σ it finds a class of 0.5% of the units, or 0.35% on text, and a category of 2%.
    """
    class_share, column_share = _shares(declared)
    rarest = _RAREST_TEXT_CLASS if is_likely_text(declared) else _RAREST_CLASS
    of_categories = _RAREST_CATEGORY * math.sqrt(column_share * (1 - _FIRST_LOOK))
    sigma = min(filter(None, (rarest * math.sqrt(class_share), of_categories)), default=math.inf)
    return sigma * nominal_units / _FOUND_AT


def records_to_find_a_class(declared: Schema, event: Gaussian) -> float:
    """Returns how many training units give an undeclared class an even chance of being found."""
    share = _shares(declared)[0]
    return frequent_threshold(event.noise_multiplier / math.sqrt(share), event.delta * share)


def records_to_find_text(declared: Schema, event: Gaussian) -> float:
    """Returns how many units of prose give an undeclared column an even chance of being text."""
    share = _shares(declared)[1] * (1 - _FIRST_LOOK)
    stddev = event.noise_multiplier / math.sqrt(share)
    return frequent_threshold(stddev, event.delta * share) / _PROSE_WEIGHT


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
    if not declared.needs_discovery:
        return declared.completed()
    assert train.labels is not None
    (class_share, column_share), found = _shares(declared), {}
    rows = splits.one_row_per_unit(train, randomness)
    classes = declared.classes or _classes(train.labels[rows], declared, budget, class_share)
    if isinstance(train.x, dict) and column_share:
        wanted = [column for column in declared.columns if not column.is_complete]
        survey = _Survey(train.x, rows, declared.spelling or Spelling(), nominal_units, budget)
        found = {column.name: column for column in survey.completed(wanted, column_share)}
    columns = tuple(found.get(column.name, column) for column in declared.columns)
    return declared.completed(classes=classes, columns=columns)


def exact_schema(records: Records, declared: Schema, nominal_units: float) -> ExactSchema:
    """Returns what discovery would find without noise, for checks that speak to the owner only."""
    budget = exact_counts(Reason.OWNER_ONLY)
    schema = discover_schema(records, declared, budget, nominal_units, Randomness())
    return ExactSchema(**vars(schema))


def _shares(declared: Schema) -> tuple[float, float]:
    """Returns the share of the classes, and that of each incomplete column."""
    open_columns = sum(not column.is_complete for column in declared.columns)
    beside_columns = _TEXT_CLASS_SHARE if is_likely_text(declared) else _CLASS_SHARE
    class_share = 0.0 if declared.classes else beside_columns if open_columns else 1.0
    # Without the margin, rounding could take the sum of thousands of shares past 1.
    return class_share, (1 - class_share - 1e-9) / open_columns if open_columns else 0.0


def _classes(
    labels: np.ndarray, declared: Schema, budget: GaussianBudget, share: float
) -> tuple[str, ...]:
    """Returns each common class under its commonest spelling: numbers by value, then names."""
    counts = budget.frequent(collections.Counter(labels[labels != ""]), share)
    spelling = {label_key(label): label for label in sorted(counts, key=counts.__getitem__)}
    values = {key: math.inf if math.isnan(number_of(key)) else number_of(key) for key in spelling}
    classes = tuple(spelling[key] for key in sorted(values, key=lambda k: (values[k], k)) if key)
    if declared.indexed_labels and classes and all(name.isdecimal() for name in classes):
        count = int(classes[-1]) + 1
        classes = tuple(map(str, range(count))) if count <= _MOST_INDEXED_CLASSES else classes
    if len(classes) < 2:
        raise InputError(
            "Fewer than two classes are common enough to be found privately: each needs about "
            f"{max(1, budget.frequent_threshold(share)):,.0f} training records. Name them with "
            "--classes, which takes the names as public."
        )
    return classes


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

    def type(self, count: float, log_weights: Mapping[str, np.ndarray]) -> str:
        """Returns `number` or `date` only on clear evidence, since those refuse other values."""
        has_codes = self.codes > _SURE * self.stddev + LEAST_SHARE_OF_CODES * count
        # Words among numbers reject their rows, so a third of words is enough to make a category.
        if has_codes or self.words > 2 * self.stddev + count / 3:
            return "category"
        text = max(self.codes, self.words)
        if log_weights:
            odds = {kind: special.logsumexp(weights) for kind, weights in log_weights.items()}
            odds["category"] = (count * text - count**2 / 2) / self.stddev**2
            *_, second, best = sorted(odds, key=odds.__getitem__)
            return best if odds[best] > odds[second] + _SURE_LOG_ODDS else "category"
        mass = {k: quantiles.full_bins(k, self.bins[k], self.stddev)[2].sum() for k in self.bins}
        kind = max(mass, key=mass.__getitem__)
        return kind if mass[kind] > max(text, (_SURE + 1) * self.stddev) else "category"


@dataclasses.dataclass(frozen=True)
class _Survey:
    """The questions that are put to a table's columns.

    Attributes:
        table: The private cells, by column name.
        rows: One of its rows for each unit.
        spelling: How numbers are written.
        units: The public, expected number of units.
        budget: Pays for all the releases.
    """

    table: Mapping[str, CellArray]
    rows: np.ndarray
    spelling: Spelling
    units: float
    budget: GaussianBudget

    def completed(self, columns: Sequence[Column], share: float) -> Iterator[Column]:
        """Completes columns, for this share of the budget each."""
        is_few, all_numbers = self.units < _FEW * self.budget.stddev(share), False
        # One question about whole rows settles a table of numbers, however wide it is.
        if is_few and (untyped := [column for column in columns if column.type is None]):
            all_numbers = self._are_numbers(untyped, _ALL_NUMBERS_SHARE * share * len(columns))
            share *= 1 - _ALL_NUMBERS_SHARE
        first, rest = share * _FIRST_LOOK, share * (1 - _FIRST_LOOK)
        looks = {c: self._first_look(c, first) for c in columns if c.type != "category"}
        priors = {kind: _prior(kind, looks.values()) for kind in quantiles.EDGES if is_few}
        for column in columns:
            if column in looks:
                yield self._looked_at(column, looks[column], priors, all_numbers, rest)
            else:
                yield self._category(column, 0.0, share)

    def _cells(self, column: Column) -> CellArray:
        cells = self.table[column.name]
        return cells if len(cells) == len(self.rows) else cells[self.rows]

    def _are_numbers(self, columns: Sequence[Column], share: float) -> bool:
        """Releases how many more rows lack text than have any, and says if that is nearly all."""
        kinds = (_kinds(cells, cells.numbers()) for cells in map(self._cells, columns))
        marks = ((kind != _NUMBER) & (kind != _MISSING) for kind in kinds)
        has_text = functools.reduce(np.logical_or, marks)
        (lead,) = self.budget.noisy(np.where(has_text, -1.0, 1.0).sum(keepdims=True), share)
        stddev, units = self.budget.stddev(share), self.units
        return lead > max(units - 3 * (stddev + math.sqrt(units)), _SURE * stddev - units)

    def _first_look(self, column: Column, share: float) -> _Look:
        cells = self._cells(column)
        numbers = self.spelling.numbers(cells) if column.type == "number" else cells.numbers()
        kinds = _kinds(cells, numbers)
        if column.type == "number":  # Then 007, <7 and "yes" are numbers too.
            kinds[~np.isnan(numbers)] = _NUMBER
        days = cells[kinds == _DATE].days() if _DATE in kinds else numbers[:0]
        counts = [
            quantiles.first_counts("number", numbers[kinds == _NUMBER]),
            quantiles.first_counts("date", days),
            np.bincount(kinds, minlength=_NUMBER)[:_NUMBER],
        ]
        noisy, size = self.budget.noisy(np.concatenate(counts), share), len(counts[0])
        bins = {"number": noisy[:size], "date": noisy[size:-_NUMBER]}
        return _Look(bins, self.budget.stddev(share), *noisy[-_NUMBER:])

    def _looked_at(
        self,
        column: Column,
        look: _Look,
        priors: Mapping[str, quantiles.Candidates],
        all_numbers: bool,
        share: float,
    ) -> Column:
        """Completes a column from its first look: by bisection if there are `priors`."""
        cells, units = self._cells(column), self.units
        missing = min(look.clear(look.missing), units)
        count = max(units - missing, 0.1 * units)
        binned = max(count - look.clear(look.bounds), 0.1 * units)
        weights = {k: p.log_weights(look.bins[k], binned, look.stddev) for k, p in priors.items()}
        # The few values of a mostly empty column could be words that the question missed.
        is_number = all_numbers and missing < units / 2
        kind = column.type or ("number" if is_number else look.type(binned, weights))
        if kind == "category":
            return self._category(column, missing, share)
        values = self.spelling.numbers(cells) if kind == "number" else cells.days()
        values = values[~np.isnan(values)]
        pieces = int(min(max(math.sqrt(units) / 12, 1), 10))  # Few records cannot fit many weights.
        if priors:
            sketch = priors[kind].bisected(values, count, weights[kind], pieces, self.budget, share)
        elif (bins := quantiles.full_bins(kind, look.bins[kind], look.stddev)).size:
            sketch = quantiles.zoomed(values, bins, max(2, pieces), self.budget, share)
        else:
            knots = quantiles.FIXED_KNOTS[kind]
            if self._is_left_over(units - look.missing, look.stddev):
                return dataclasses.replace(column, type=kind, knots=knots)
            empty = [0.0] * (len(knots) - 1) + [1.0]  # Nothing moves it.
            return _found(column, empty, False, False, type=kind, knots=knots)
        knots, ramps, variances = quantiles.ramps(kind, sketch)
        is_spread = self._is_left_over(count - look.bins[kind].max(), look.stddev)
        means, varies = [*ramps, missing / units], is_spread or variances.max() >= _FLAT**2
        return _found(column, means, missing > 0, varies, type=kind, knots=knots)

    def _category(self, column: Column, missing: float, share: float) -> Column:
        """Releases the counts of the common keys and, if it is common, that of prose, as one."""
        counts: dict[str, float] = dict(collections.Counter(self._cells(column).keys()))
        weights = dict.fromkeys(_prose_among(counts), _OWN_WEIGHT) if column.type is None else {}
        weighted = {key: count * weights.get(key, 1) for key, count in counts.items()}
        if column.type is None:
            # The 1 keeps this key in every histogram, so that no record can add two new keys.
            weighted[_ALL_PROSE] = 1 + _PROSE_WEIGHT * sum(counts[key] for key in weights)
        noisy = {k: n / weights.get(k, 1) for k, n in self.budget.frequent(weighted, share).items()}
        prose, missing = (noisy.pop(_ALL_PROSE, 1) - 1) / _PROSE_WEIGHT, noisy.pop("", missing)
        common = sorted(sorted(noisy, key=noisy.__getitem__, reverse=True)[:_MOST_CATEGORIES])
        answers = [noisy[key] for key in _prose_among(common) if noisy[key] >= _FEWEST_OF_AN_ANSWER]
        if prose > max(_FEWEST_TEXTS, (self.units - missing) / 4, 2 * sum(answers)):
            return dataclasses.replace(column, type="text")
        named = np.array([*(noisy[key] for key in common), missing])
        # Hashing needs no data, and keeps the values apart where too few could be named.
        is_covered = named[:-1].sum() >= 0.85 * (self.units - missing)
        buckets = column.buckets if is_covered else max(column.buckets, _HASH_BUCKETS)
        stddev = self.budget.stddev(share) * math.sqrt(np.count_nonzero(named))
        has_other = self._is_left_over(self.units - named.sum(), stddev)
        means = list(named / (self.units if has_other else max(named.sum(), 1)))
        encoding = {"type": "category", "categories": tuple(common), "buckets": buckets}
        return _found(column, means, missing > 0, has_other, **encoding)

    def _is_left_over(self, rest: float, stddev: float) -> bool:
        """Whether the units that some noisy counts leave over are more than noise.

        The split's size is itself random, around the public `units`. A large rest counts whatever
        the noise, since it may be a small table's whole second value.
        """
        return rest > min(2 * math.sqrt(stddev**2 + self.units / 4), _LARGE_REST * self.units)


def _found(
    column: Column, means: list[float], has_missing: bool, has_other: bool, **encoding: Any
) -> Column:
    """Completes a column. It lacks the kinds of cell that no count shows, or the user ruled out."""
    is_seen = {MISSING: has_missing, OTHER: has_other}
    unfilled = tuple(kind for kind in is_seen if not is_seen[kind] or kind in column.unfilled)
    shares = tuple(np.clip(means, 0, 1).round(3).tolist())
    return dataclasses.replace(column, means=shares, unfilled=unfilled, **encoding)


def _kinds(cells: CellArray, numbers: np.ndarray) -> np.ndarray:
    """Returns the one kind of each cell."""
    kinds = np.full(len(cells), _NUMBER)
    if (is_other := np.isnan(numbers)).any():
        others = cells[is_other]
        fits = [others.is_missing(), ~np.isnan(others.days()), others.matches(BOUND)]
        kinds[is_other] = np.select(fits, [_MISSING, _DATE, _BOUND], _WORD)
    return np.where(cells.is_code(), _CODE, kinds)


def _prior(kind: str, looks: Collection[_Look]) -> quantiles.Candidates:
    """Columns are often alike, and the sum of their histograms is less noisy than any one."""
    total = sum((look.bins[kind] for look in looks), np.zeros(len(quantiles.EDGES[kind]) - 1))
    total[total < 3 * math.hypot(*(look.stddev for look in looks))] = 0
    return quantiles.Candidates(kind, total / max(total.sum(), 1))


def _prose_among(keys: Collection[str]) -> list[str]:
    return list(itertools.compress(keys, CellArray.of(keys).is_prose()))

"""Checks of what ε assumes about the data: one row a person, raw values, names that are no secret.

Each is a function that yields findings, with their cause and their cure. They read the exact data,
so they may only refuse, and they speak to the data's owner alone.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from scipy import special

from tfdpsc.data import cells, evidence, repeats, storage
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError

# What a user can declare in place of a check, as the privacy report then words it.
DECLARATIONS = {
    "separate": "that each record is a different person's, and none is a copy of another",
    "scaling": "the figures that the inputs were scaled or filled in with",
}
# A name that fewer units hold, records or people, may give them away.
FEWEST_HOLDERS = 10
_MOST_RARE_FLAGS = 20
_BY_CHANCE = 1e-6
MOST_JOINT_FEATURES = 256
_MOST_CELLS = 30_000_000
# Values on these grids were divided by a constant, as pixels are, or rounded by hand.
_GRIDS = (255, 256, 10_000)


def of_dataset(dataset: Dataset, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on data that is to be trained on."""
    records, stated = dataset.records, dataset.request
    yield from of_records(records, dataset.declared, declarations)
    if stated.is_draft:
        yield (
            "The schema is a draft: its classes, categories and knots came from the data with no "
            "noise, and would ship. Keep only what you would know without the data, and then "
            'delete its "note". Or leave --schema out, and all of it is found privately.'
        )
    named = () if stated.classes else dataset.declared.classes
    if rare := rare_names(records, np.asarray(records.labels), named, cells.label_key):
        yield (
            f"The names of the classes come from the data and would ship, but fewer than "
            f"{FEWEST_HOLDERS} people are in {', '.join(map(repr, rare[:5]))}. Merge or remove "
            "those or, if you would have listed them without the data, name all in --classes."
        )
    if rare := _rare_indicators(records, {cells.name_key(c.name) for c in stated.described}):
        yield (
            f"Columns such as {rare[:5]} seem to be named after a value that fewer than "
            f"{FEWEST_HOLDERS} people have, and column names ship. Give the original column. If "
            "you would have made these without the data, describe them in --schema."
        )


def of_records(records: Records, declared: Schema, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on any protected records, such as those to calibrate on."""
    if records.groups is not None:
        yield from repeats.people_across_groups(records)
    elif "separate" not in declarations:
        yield from repeats.within(records, declared)
    if "scaling" not in declarations:
        yield from itertools.islice(_fitted_inputs(records, declared), 1)


def require_none(findings: Iterable[str]) -> None:
    """Refuses with all the findings at once, so that one more try can mend them all."""
    if findings := list(findings):
        listed = "".join(f"\n  - {finding}" for finding in findings)
        raise InputError(f"The stated ε would be false, so nothing was spent:{listed}")


def rare_names(
    records: Records, values: Iterable[str], names: Iterable[str], key: Callable[[str], str]
) -> list[str]:
    """Returns the names that only a few units have as their row's value, compared by `key`."""
    keys: Iterable[str] = cells.each(key, values)
    if records.groups is not None:
        keys = (held for held, _ in set(zip(keys, records.groups, strict=True)))
    counts = collections.Counter(keys)
    return [name for name in names if 0 < counts[key(name)] < FEWEST_HOLDERS]


def _rare_indicators(records: Records, declared: Collection[str]) -> list[str]:
    """Returns the columns that are named after a rare value, as `get_dummies` makes them."""
    if not isinstance(records.x, dict):
        return []
    marks = {}  # The rows that are not zero, in each column of 0 and 1, of truth values or counts.
    zeros, ones = ("0", "0.0", "false"), ("1", "1.0", "true")
    for name, column in (records.x | records.dropped).items():  # A dropped column's name ships too.
        if np.mean([cell.lower() in zeros + ones for cell in column[:50]]) >= 0.8:
            marks[name] = column.each(lambda cell: cell.lower() not in (*zeros, ""), bool)
    rare = [name for name in marks if evidence.votes(marks[name], records.groups) < FEWEST_HOLDERS]
    rare = [name for name in rare if cells.name_key(name) not in declared]
    # So many are counts of words. Numbered columns, such as pixels, are named after no value.
    if not rare or len({re.sub(r"\d+", "", name) for name in rare}) >= _MOST_RARE_FLAGS:
        return rare
    return sorted(_dummies(marks).intersection(rare))


def _dummies(marks: dict[str, np.ndarray]) -> set[str]:
    """Returns the columns that exclude each other with their like, and so were one column."""
    families = collections.defaultdict(list)
    for name in marks:
        for separator in re.finditer(r"[_=:.\[]", name):
            families[name[: separator.end()]].append(name)
    dummies = set()
    for family in families.values():
        if len(family) > 2 and np.sum([marks[name] for name in family], axis=0).max() == 1:
            dummies.update(family)
    # With no prefix, only neighbours that mark each row exactly once are surely one. Then their
    # marked rows' random weights add up to those of all rows.
    names, rows = list(marks), len(next(iter(marks.values())))
    weights = np.random.default_rng(0).integers(2**28, size=rows)
    totals = np.cumsum([0, *(weights[marks[name]].sum() for name in names)])
    ends = np.searchsorted(totals, totals + weights.sum(), "right") - 1
    for start in np.flatnonzero(totals[ends] - totals == weights.sum()):
        dummies.update(names[start : ends[start]])
    return dummies


@dataclasses.dataclass(frozen=True)
class _Feature:
    """A column, or a channel of pictures or signals, by what each record gives it.

    Attributes:
        means: Each record's mean.
        squares: Each record's mean square.
        lows: Each record's least value.
        highs: Each record's greatest value.
    """

    name: str
    means: np.ndarray
    squares: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    @functools.cached_property
    def is_on_a_grid(self) -> bool:
        values = np.r_[self.lows[:1000], self.highs[:1000]]
        return any(np.allclose(values * n, np.round(values * n), 0, 2e-7 * n) for n in _GRIDS)

    @functools.cached_property
    def gaps(self) -> tuple[float, float]:
        """How far the mean is from 0 and the variance from 1, in standard errors."""
        root = np.sqrt(len(self.means))
        variances = self.squares.mean() * np.array([1, 1 + 1 / (root**2 - 1)])
        error = max(self.squares.std() / root, 1e-7)
        return abs(self.means.mean()) * root / self.means.std(), min(abs(variances - 1)) / error

    def is_not_normal(self) -> bool:
        values = self.means
        skewness = np.mean(((values - values.mean()) / values.std()) ** 3)
        has_ties = len(np.unique(values)) < 0.4 * len(values) and not self.is_on_a_grid
        return has_ties or abs(skewness) > 0.3 + 5 * np.sqrt(6 / len(values))

    def has_unit_quartiles(self) -> bool:
        low, median, high = np.quantile(self.means, [0.25, 0.5, 0.75])
        return abs(median) + abs(high - low - 1) < 1e-6 and not self.is_on_a_grid

    def holds_its_mean(self) -> bool:
        mean = self.means.mean()
        count = np.sum(np.abs(self.highs - mean) <= 1e-6 * abs(mean))
        return count >= 2 + 1e-3 * len(self.means) and abs(mean * 1e3 % 1 - 0.5) < 0.49

    def is_a_share(self, indicators: list[np.ndarray]) -> bool:
        """Whether each value is the share of the rows that have it, or of a class among those."""
        if len(self.means) < len(indicators[0]) or self.lows.min() < 0 or self.highs.max() > 1:
            return False
        values, rows, counts = np.unique(self.means, return_inverse=True, return_counts=True)
        shares = [counts / len(rows), *(np.bincount(rows, has) / counts for has in indicators)]
        return len(values) > 2 and any(np.allclose(values, s, 0, 1e-6) for s in shares)


def _fitted_inputs(records: Records, declared: Schema) -> Iterator[str]:
    """Finds inputs that were scaled, filled in or encoded with the data's own figures."""
    features = [
        f
        for f in _features(records, declared)
        if len(f.means) >= 20 and f.means.std() > 1e-4 and (np.r_[f.lows, f.highs] % 1).any()
    ]
    assert records.labels is not None
    indicators = [records.labels == label for label in sorted(set(records.labels))[:10]]
    for verb, fitted in {
        "standardised": _standardised(features),
        "scaled to their own range": _min_max_scaled(features),
        "scaled to their own quartiles": [f for f in features if f.has_unit_quartiles()],
        "filled in with their own mean": [f for f in features if f.holds_its_mean()],
        "encoded by their labels or counts": [f for f in features if f.is_a_share(indicators)],
    }.items():
        if fitted:
            yield (
                f"Inputs such as {fitted[0].name!r} seem to be {verb}, so that each "
                "record has moved all the others. Give the raw values: a table's columns are "
                "scaled privately, and so are the inputs of a Normalization layer that was never "
                "adapted. If the figures came from public data, declare that with --public=scaling."
            )


def _standardised(features: list[_Feature]) -> list[_Feature]:
    """Draws from N(0, 1) miss 0 and 1 by about a standard error, and have no skew or ties."""
    centred = [f for f in features if f.gaps[0] < 4]
    # Heavy tails have so large an error that they would fit any variance.
    unit = [f for f in centred if f.gaps[1] < 4 and 0.5 < f.squares.mean() < 2]
    exact = [f for f in unit if np.square(f.gaps).sum() / 2 * len(unit) < 10 * _BY_CHANCE]
    # What is only near was scaled together with other records, before a split.
    fitted = exact or [f for f in unit if f.lows.min() < 0 and f.is_not_normal()]
    whole = [f for f in centred if len(f.means) == len(centred[0].means)][:MOST_JOINT_FEATURES]
    # A symmetric design, such as doses from −1 to 1, is centred by nobody's doing.
    whole = [f for f in whole if np.abs(np.sort(f.means) + np.sort(f.means)[::-1]).max() > 1e-6]
    if fitted or not whole:
        return fitted
    scaled = np.array([f.means / f.means.std() for f in whole])
    is_centred = is_nearer_than_chance(scaled.mean(axis=1), np.cov(scaled), scaled.shape[1])
    return whole if is_centred else []


def is_nearer_than_chance(gaps: np.ndarray, covariance: np.ndarray, count: int) -> bool:
    """Whether the mean of `count` rows is nearer to a point than any other sample's would be.

    A sample misses its population's mean by a standard error. A part of the data that the point was
    computed from comes much nearer.
    """
    spreads, directions = np.linalg.eigh(np.atleast_2d(covariance))
    is_real = spreads > 1e-6 * spreads.max()
    distance = count * np.sum((gaps @ directions[:, is_real]) ** 2 / spreads[is_real])
    return bool(is_real.any() and special.chdtr(is_real.sum(), distance) < _BY_CHANCE)


def _min_max_scaled(features: list[_Feature]) -> list[_Feature]:
    """Shares and clipped values reach 1 too, but in many records at once."""
    topped = [f for f in features if abs(f.highs.max() - 1) <= 1e-6]
    sure, likely = [], []
    for feature in topped:
        is_fine, steps = not feature.is_on_a_grid, np.diff(np.unique(feature.highs))
        # Whole numbers, such as ages, that were divided by their range.
        is_even = is_fine and len(steps) >= 20 and np.median(steps) < 1.01 * steps.min()
        is_lone = np.sum(feature.highs == feature.highs.max()) == 1
        if is_even or (is_lone and (is_fine or np.sum(feature.lows == 0) == 1)):
            likely.append(feature)
            is_floored = np.abs(feature.lows.min() - [0, -1]).min() < 1e-6
            sure += [feature] if is_floored and (len(steps) >= 40 if is_even else is_fine) else []
    piled = len(topped) - len(likely)
    if len(sure) > 2 * piled:
        return sure
    return likely if len(likely) > max(1, len(features) / 2, 2 * piled) else []


def _features(records: Records, declared: Schema) -> Iterator[_Feature]:
    """Yields the features with their finite values. A huge data set gives only its first few."""
    most = max(8, _MOST_CELLS // (4 * len(records)))
    if isinstance(records.x, dict):
        numbers = ((name, column.numbers()) for name, column in records.x.items())
        fractional = ((n, v[np.isfinite(v)]) for n, v in numbers if (np.nan_to_num(v) % 1).any())
        for name, values in itertools.islice(fractional, most):
            yield _Feature(name, values, values**2, values, values)
    elif declared.dtype != "uint8":
        summaries = collections.defaultdict(list)
        for block in storage.blocks_of(records.x):
            for name, v in _channels(repeats.numeric_arrays(block, declared), most):
                with np.errstate(all="ignore"):
                    rows = np.array([v.mean(1, float), (v * v).mean(1, float), v.min(1), v.max(1)])
                summaries[name].append(rows[:, np.isfinite(rows).all(axis=0)])
        yield from (_Feature(name, *np.hstack(parts)) for name, parts in summaries.items())


def _channels(arrays: dict[str, np.ndarray], most: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yields [rows, values] for each array as a whole, and for each index of its last axis."""
    for name, array in arrays.items():
        yield name, array.reshape(len(array), -1)
        if array.ndim > 1 and array.shape[-1] > 1:
            for index in range(min(most, array.shape[-1])):
                yield f"{name}[…, {index}]", array[..., index].reshape(len(array), -1)

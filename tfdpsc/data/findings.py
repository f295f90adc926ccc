"""Checks of what ε assumes about the data: one row a person, raw values, names that are no secret.

Each is a function that yields findings, with their cause and their cure. They read the exact data,
so they may only refuse, and they speak to the data's owner alone.
"""

import collections
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.data import cells, repeats, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.repeats import arrays_of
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
_MOST_JOINT_FEATURES = 256
_MOST_CELLS = 30_000_000
# Values on these grids were divided by a constant, as pixels are, or rounded by hand.
_GRIDS = (255, 256, 10_000)


def of_dataset(dataset: Dataset, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on data that is to be trained on."""
    yield from of_records(dataset.records, dataset.declared, declarations)
    yield from _unread_draft(dataset)
    yield from _rare_classes(dataset)
    yield from _rare_indicators(dataset)


def of_records(records: Records, declared: Schema, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on any protected records, such as those to calibrate on."""
    if records.groups is None and "separate" not in declarations:
        # A person's rows are often equal too, and then the first cure is the right one.
        yield from (
            list(repeats.repeated_people(records, declared))
            or list(repeats.equal_rows(records))
            or [*repeats.interpolated_rows(records, declared), *repeats.near_copies(records)]
            or repeats.overlapping_windows(records, declared)
        )
    if records.groups is not None:
        yield from repeats.people_across_groups(records)
    if "scaling" not in declarations:
        yield from _fitted_inputs(records, declared)


def require_none(findings: Iterable[str]) -> None:
    """Refuses with all the findings at once, so that one more try can mend them all."""
    if findings := list(findings):
        listed = "".join(f"\n  - {finding}" for finding in findings)
        raise InputError(f"The stated ε would be false, so nothing was spent:{listed}")


def holders(records: Records, values: np.ndarray) -> collections.Counter[Any]:
    """Counts the units that hold each value, given one value for each row."""
    if records.groups is None:
        return collections.Counter(values.tolist())
    return collections.Counter(value for value, _ in set(zip(values, records.groups, strict=True)))


def _unread_draft(dataset: Dataset) -> Iterator[str]:
    """Finds a schema that still says of itself that it came from the data."""
    if dataset.schema_file.is_draft:
        yield (
            "The schema is a draft: its classes, categories and knots came from the data with no "
            "noise, and would ship. Keep only what you would know without the data, and then "
            'delete its "note" to declare the rest public. Or leave --schema out, and all of it is '
            "found privately."
        )


def _rare_classes(dataset: Dataset) -> Iterator[str]:
    """Finds a class that a folder or a file has named, and that only a few units are in."""
    records, classes = dataset.records, dataset.declared.classes
    if not classes or dataset.schema_file.classes is not None:
        return
    assert records.labels is not None
    counts = holders(records, cells.each(cells.label_key, records.labels))
    if rare := [name for name in classes if 0 < counts[cells.label_key(name)] < FEWEST_HOLDERS]:
        yield (
            f"The names of the classes come from the data and would ship, but fewer than "
            f"{FEWEST_HOLDERS} people are in {', '.join(map(repr, rare[:5]))}. Merge or remove "
            "such a class. If you would have listed it without the data, name all the classes in "
            "--classes."
        )


def _rare_indicators(dataset: Dataset) -> Iterator[str]:
    """Finds a column that is named after a rare value, as `get_dummies` and word counts make."""
    records = dataset.records
    if not isinstance(records.x, dict):
        return
    columns = {**records.x, **records.dropped}  # A dropped column's name ships too.
    marks = {name: rows for name in columns if (rows := _marked(columns[name])) is not None}
    declared = {cells.name_key(column.name) for column in dataset.schema_file.columns}
    rare = [name for name, rows in marks.items() if holders(records, rows)[True] < FEWEST_HOLDERS]
    rare = [name for name in rare if cells.name_key(name) not in declared]
    # Numbered columns, such as a picture's pixels, are named after no value.
    stems = collections.Counter(re.sub(r"\d+", "", name) for name in rare)
    if len(stems) < _MOST_RARE_FLAGS:
        dummies = _dummies(marks) if rare else set()
        rare = [name for name in rare if name in dummies]
    if rare:
        yield (
            f"Columns such as {', '.join(map(repr, rare[:5]))} seem to be named after a value "
            f"that fewer than {FEWEST_HOLDERS} people have, and column names ship. Give the "
            "original column, whose values are then found privately. If you would have made these "
            "columns without the data, describe them in --schema."
        )


def _marked(column: CellArray) -> np.ndarray | None:
    """Marks the rows that are not zero, in a column of 0 and 1, of truth values or of counts."""
    if (
        np.mean([cell.lower() in ("0", "0.0", "1", "1.0", "true", "false") for cell in column[:50]])
        < 0.8
    ):
        return None
    return column.each(lambda cell: cell.lower() not in ("0", "0.0", "false", ""), bool)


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

    @property
    def is_fractional(self) -> bool:
        return bool(self.means.std() > 1e-4 and (self.highs % 1).any() | (self.lows % 1).any())

    @property
    def is_on_a_grid(self) -> bool:
        values = np.r_[self.lows[:1000], self.highs[:1000]]
        return any(np.allclose(values * n, np.round(values * n), 0, 2e-7 * n) for n in _GRIDS)

    @property
    def gaps(self) -> tuple[float, float]:
        """How far the mean is from 0 and the variance from 1, in standard errors."""
        root = np.sqrt(len(self.means))
        variances = self.squares.mean() * np.array([1, 1 + 1 / (root**2 - 1)])
        error = max(self.squares.std() / root, 1e-7)
        return abs(self.means.mean()) * root / self.means.std(), min(abs(variances - 1)) / error


def _fitted_inputs(records: Records, declared: Schema) -> Iterator[str]:
    """Finds inputs that were standardised, min-max scaled or filled in with the data's figures."""
    features = [f for f in _features(records, declared) if len(f.means) >= 20 and f.is_fractional]
    for verb, fitted in (
        ("standardised", _standardised(features)),
        ("scaled to their own range", _min_max_scaled(features)),
        ("scaled to their own quartiles", _robustly_scaled(features)),
        ("filled in with their own mean", _filled_in(features)),
        ("encoded by the labels or the counts of their own rows", _encoded(features, records)),
    ):
        if fitted:
            names = ", ".join(list(dict.fromkeys(repr(feature.name) for feature in fitted))[:3])
            yield (
                f"Inputs such as {names} seem to be {verb}, so that each record has moved all the "
                "others. Give the raw values: a table's columns are scaled privately, and so are "
                "the inputs of a Normalization layer that was never adapted. If the figures came "
                "from public data, declare that with --public=scaling."
            )
            return


def _standardised(features: list[_Feature]) -> list[_Feature]:
    """Draws from N(0, 1) miss 0 and 1 by about a standard error, and have no skew or ties."""
    centred = [feature for feature in features if feature.gaps[0] < 4]
    unit = [feature for feature in centred if feature.gaps[1] < 4]
    unit = [feature for feature in unit if 0.5 < feature.squares.mean() < 2]  # Heavy tails fit any.
    fitted = [f for f in unit if np.square(f.gaps).sum() / 2 * len(unit) < 10 * _BY_CHANCE]
    # The rest was scaled together with other records, before a split.
    fitted += [f for f in unit if f.lows.min() < 0 and _is_not_normal(f)]
    whole = [f for f in centred if len(f.means) == len(centred[0].means)][:_MOST_JOINT_FEATURES]
    # A symmetric design, such as doses from −1 to 1, is centred by nobody's doing.
    whole = [
        f for f in whole if not np.allclose(np.sort(f.means), -np.sort(f.means)[::-1], 0, 1e-6)
    ]
    if not fitted and whole and _is_centred(np.column_stack([f.means for f in whole])):
        return whole
    return fitted


def _is_centred(rows: np.ndarray) -> bool:
    scaled = rows / np.maximum(rows.std(axis=0), 1e-30)
    return is_nearer_than_chance(scaled.mean(axis=0), np.atleast_2d(np.cov(scaled.T)), len(rows))


def is_nearer_than_chance(gaps: np.ndarray, covariance: np.ndarray, count: int) -> bool:
    """Whether the mean of `count` rows is nearer to a point than any other sample's would be.

    A sample misses its population's mean by a standard error. A part of the data that the point was
    computed from comes much nearer.
    """
    spreads, directions = np.linalg.eigh(covariance)
    is_real = spreads > 1e-6 * spreads.max()
    distance = count * np.sum((gaps @ directions[:, is_real]) ** 2 / spreads[is_real])
    return bool(is_real.any() and special.chdtr(is_real.sum(), distance) < _BY_CHANCE)


def _is_not_normal(feature: _Feature) -> bool:
    values = feature.means
    skewness = np.mean(((values - values.mean()) / values.std()) ** 3)
    has_ties = len(np.unique(values)) < 0.4 * len(values) and not feature.is_on_a_grid
    return has_ties or abs(skewness) > 0.3 + 5 * np.sqrt(6 / len(values))


def _min_max_scaled(features: list[_Feature]) -> list[_Feature]:
    """Shares and clipped values reach 1 too, but in many records at once."""
    sure, likely, piled = [], [], 0
    for feature in features:
        low, high = feature.lows.min(), feature.highs.max()
        if abs(high - 1) > 1e-6:
            continue
        is_fine, steps = not feature.is_on_a_grid, np.diff(np.unique(feature.highs))
        # Whole numbers, such as ages, that were divided by their range.
        is_even = is_fine and len(steps) >= 20 and np.median(steps) < 1.01 * steps.min()
        is_lone = np.sum(feature.highs == high) == 1
        is_lone &= is_fine or np.sum(feature.lows == 0) == 1
        piled += not (is_lone or is_even)
        likely += [feature] * bool(is_lone or is_even)
        if min(abs(low), abs(low + 1)) < 1e-6:
            sure += [feature] * bool(len(steps) >= 40 if is_even else is_fine and is_lone)
    if len(sure) > 2 * piled:
        return sure
    return likely if len(likely) > max(1, len(features) / 2, 2 * piled) else []


def _robustly_scaled(features: list[_Feature]) -> list[_Feature]:
    def has_unit_quartiles(feature: _Feature) -> bool:
        low, median, high = np.quantile(feature.means, [0.25, 0.5, 0.75])
        return bool(abs(median) + abs(high - low - 1) < 1e-6 and not feature.is_on_a_grid)

    return list(filter(has_unit_quartiles, features))


def _filled_in(features: list[_Feature]) -> list[_Feature]:
    def holds_its_mean(feature: _Feature) -> bool:
        mean = feature.means.mean()
        count = np.sum(np.abs(feature.highs - mean) <= 1e-6 * abs(mean))
        return count >= 2 + 1e-3 * len(feature.means) and abs(mean * 1e3 % 1 - 0.5) < 0.49

    return list(filter(holds_its_mean, features))


def _encoded(features: list[_Feature], records: Records) -> list[_Feature]:
    """Finds target and frequency encoding: a value is a share among the rows that have it."""
    assert records.labels is not None
    indicators = [records.labels == label for label in sorted(set(records.labels))[:10]]

    def is_a_share(feature: _Feature) -> bool:
        if (
            len(feature.means) < len(records)
            or not 0 <= feature.lows.min() <= feature.highs.max() <= 1
        ):
            return False
        values, rows, counts = np.unique(feature.means, return_inverse=True, return_counts=True)
        shares = [counts / len(rows), *(np.bincount(rows, has) / counts for has in indicators)]
        return len(values) > 2 and any(np.allclose(values, s, 0, 1e-6) for s in shares)

    return list(filter(is_a_share, features))


def _features(records: Records, declared: Schema) -> Iterator[_Feature]:
    """Yields the features with their finite values. A huge data set gives only its first few."""
    most = max(8, _MOST_CELLS // (4 * len(records)))
    if isinstance(records.x, dict):
        numbers = ((name, column.numbers()) for name, column in records.x.items())
        fractional = ((n, v[np.isfinite(v)]) for n, v in numbers if (np.nan_to_num(v) % 1).any())
        for _, (name, values) in zip(range(most), fractional, strict=False):
            yield _Feature(name, values, values**2, values, values)
    elif declared.dtype != "uint8":
        blocks = [_summaries(block, declared, most) for block in storage.blocks_of(records.x)]
        for name in blocks[0]:
            summary = np.concatenate([block[name] for block in blocks], axis=1)
            yield _Feature(name, *summary[:, np.isfinite(summary).all(axis=0)])


def _summaries(x: np.ndarray, declared: Schema, most: int) -> dict[str, np.ndarray]:
    """Returns [4, rows] for each array as a whole, and for each index of its last axis."""
    parts = {}
    for name, array in arrays_of(x, declared).items():
        array = array.reshape(len(array), -1, array.shape[-1] if array.ndim > 1 else 1)
        parts[name] = array.reshape(len(array), -1)
        if array.shape[2] > 1:
            parts |= {f"{name}[…, {i}]": array[:, :, i] for i in range(min(most, array.shape[2]))}
    with np.errstate(all="ignore"):
        return {
            name: np.array([v.mean(1, float), np.square(v).mean(1, float), v.min(1), v.max(1)])
            for name, v in parts.items()
        }

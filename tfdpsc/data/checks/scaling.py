"""Finds inputs that were fitted to the data, through which each record has moved all the others."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import special

from tfdpsc.data import storage
from tfdpsc.data.checks.repeats import arrays_of
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema

_BY_CHANCE = 1e-6
_MOST_JOINT_FEATURES = 256
_MOST_CELLS = 30_000_000
# Values on these grids were divided by a constant, as pixels are, or rounded by hand.
_GRIDS = (255, 256, 10_000)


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


def fitted_inputs(records: Records, declared: Schema) -> Iterator[str]:
    """Finds inputs that were standardised, min-max scaled or filled in with the data's figures."""
    features = [f for f in _features(records, declared) if len(f.means) >= 20 and f.is_fractional]
    for verb, found in (
        ("standardised", _standardised(features)),
        ("scaled to their own range", _min_max_scaled(features)),
        ("scaled to their own quartiles", _robustly_scaled(features)),
        ("filled in with their own mean", _filled_in(features)),
    ):
        if found:
            names = ", ".join(list(dict.fromkeys(repr(feature.name) for feature in found))[:3])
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
    found = [f for f in unit if np.square(f.gaps).sum() / 2 * len(unit) < 10 * _BY_CHANCE]
    # The rest was scaled together with other records, before a split.
    found += [f for f in unit if f.lows.min() < 0 and _is_not_normal(f)]
    whole = [f for f in centred if len(f.means) == len(centred[0].means)][:_MOST_JOINT_FEATURES]
    if not found and whole and is_centred(np.column_stack([f.means for f in whole])):
        return whole
    return found


def is_centred(rows: np.ndarray) -> bool:
    """Whether the rows' mean is nearer to 0 than a sample's from any population would be.

    A sample misses its population's mean by a standard error. A part of the data that was centred
    comes much nearer.
    """
    scaled = rows / np.maximum(rows.std(axis=0), 1e-30)
    spreads, directions = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T)))
    is_real = spreads > 1e-6 * spreads.max()
    gaps = scaled.mean(axis=0) @ directions[:, is_real]
    distance = len(rows) * np.sum(gaps**2 / spreads[is_real])
    return bool(special.chdtr(is_real.sum(), distance) < _BY_CHANCE)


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

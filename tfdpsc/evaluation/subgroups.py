"""Divides rows into subgroups by one column: by its values, by ranges of numbers, or by dates."""

import itertools

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.cells import CellArray

MISSING, OTHER = "(missing)", "(other)"
_MOST_VALUES = 30
_MOST_UNCUT = 12  # A column with so few different numbers or dates is not cut into ranges.
_MOST_RANGES = 8
_MOSTLY = 0.9
_CROWDED = 0.6


def divide(texts: np.ndarray, is_category: bool = False) -> dict[str, np.ndarray]:
    """Returns a mask of rows for each subgroup, by name. Every row is in exactly one.

    Args:
        texts: Each row's cell.
        is_category: Whether numbers are codes, which are never cut into ranges.
    """
    column = CellArray.of(texts)
    keys = column.keys()
    present = keys != ""
    masks = None
    if not is_category and len(set(keys[present])) > _MOST_UNCUT:
        for values, cut in ((column.numbers(), _ranges), (column.days(), _periods)):
            if np.isfinite(values).sum() >= _MOSTLY * present.sum():
                masks = cut(np.where(np.isfinite(values), values, np.nan))
                break
    masks = masks or _values(np.asarray(column), keys)
    other = present & ~np.any([np.zeros_like(present), *masks.values()], axis=0)
    masks[OTHER] = other | masks.get(OTHER, False)
    masks[MISSING] = ~present | masks.get(MISSING, False)
    return {name: rows for name, rows in masks.items() if rows.any()}


def _values(texts: np.ndarray, keys: np.ndarray) -> dict[str, np.ndarray]:
    """Keeps the commonest values, each under the first spelling that it has."""
    distinct, first, counts = np.unique(keys, return_index=True, return_counts=True)
    kept = [i for i in np.argsort(-counts, kind="stable") if distinct[i]][:_MOST_VALUES]
    kept.sort(key=lambda i: (np.nan_to_num(cells.number_of(distinct[i]), nan=np.inf), distinct[i]))
    return {str(texts[first[i]]): keys == distinct[i] for i in kept}


def _ranges(values: np.ndarray) -> dict[str, np.ndarray]:
    known = values[~np.isnan(values)]
    cuts = _round_cuts(known)
    if not cuts or np.bincount(np.searchsorted(cuts, known, "right")).max() > _CROWDED * len(known):
        cuts = _quantile_cuts(known)
    is_whole = not (known % 1).any()
    cuts = sorted({float(np.ceil(cut)) for cut in cuts}) if is_whole else cuts
    masks = {f"under {cuts[0]:.12g}": values < cuts[0]}
    for low, high in itertools.pairwise(cuts):
        end = f"{high - 1:.12g}" if is_whole else f"under {high:.12g}"
        name = end if end == f"{low:.12g}" else f"{low:.12g} to {end}"
        masks[name] = (low <= values) & (values < high)
    return {**masks, f"{cuts[-1]:.12g} and over": values >= cuts[-1]}


def _round_cuts(known: np.ndarray) -> list[float]:
    """Cuts at even, round steps, such as decades of age. They keep the thin ends apart."""
    low, high = np.quantile(known, [0.01, 0.99])
    if low == high:
        return []
    least = (high - low) / _MOST_RANGES
    step = next(s for s in 10 ** np.floor(np.log10(least)) * np.array([1, 2, 5, 10]) if s >= least)
    multiples = np.arange(np.floor(low / step) + 1, np.floor(high / step) + 1)
    return sorted({float(f"{m * step:.12g}") for m in multiples})


def _quantile_cuts(known: np.ndarray) -> list[float]:
    """Cuts a skewed column near its quintiles, apart from the commonest value if that crowds it."""
    distinct, counts = np.unique(known, return_counts=True)
    is_crowded = counts.max() > len(known) / 5 and len(distinct) > 1
    rest = known[known != distinct[counts.argmax()]] if is_crowded else known
    cuts = {float(f"{cut:.2g}") for cut in np.quantile(rest, [0.2, 0.4, 0.6, 0.8])}
    return sorted(cuts | set(distinct[counts.argmax() :][:2].tolist() if is_crowded else ()))


def _periods(days: np.ndarray) -> dict[str, np.ndarray]:
    """Divides by month or, where the months are many, by ranges of years."""
    is_known = ~np.isnan(days)
    dates = np.floor(np.nan_to_num(days)).astype(np.int64).astype("datetime64[D]")
    for unit in ("M", "Y"):
        periods = dates.astype(f"datetime64[{unit}]")
        if len(distinct := np.unique(periods[is_known])) <= _MOST_UNCUT:
            return {str(period): is_known & (periods == period) for period in distinct}
    return _ranges(np.where(is_known, periods.astype(np.int64) + 1970, np.nan))

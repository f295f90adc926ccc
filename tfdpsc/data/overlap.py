"""Tells whether held-out rows are copies of other rows, or merely equal to some by chance.

Different people can have equal rows, and in a table of a few categories all of them do. The
yardstick is Good and Turing's (Good, 1953): a new row equals one that occurs r times among n about
as often as one of those n rows occurs r + 1 times. Where every row is common, those counts show
nothing, but a copied stretch still shows in its order.

All of this reads exact data.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from tfdpsc.data.cohorts import joined, row_hashes
from tfdpsc.data.records import Records

# Wide margins, since the verdict refuses a file: honest data stays far from them.
_DEVIATIONS = 6.0
_LEAST_COPIED_SHARE = 0.1
_MOST_OCCURRENCES = 10
_SPARE_BITS = 12  # About one honest file in 2^12 shares a stretch that is so unlikely.
_LONGEST_STRETCH, _NEIGHBOURHOOD = 64, 200


def overlaps(records: Records, others: Iterable[Records]) -> bool:
    """Says whether records share a person with `others`, or copy rows of one or all of them."""
    new, pools = row_hashes(records.x), []
    people = set(() if records.groups is None else records.groups)
    for other in others:
        if other.groups is not None and people.intersection(other.groups):
            return True
        pools += [row_hashes(other.x)] if len(other) and len(records) else []
    pools += [np.concatenate(pools)] if len(pools) > 1 else []
    return any(_has_too_many_equal(new, old) or _shares_a_stretch(new, old) for old in pools)


def recoded_column(new: Records, earlier: Sequence[Records]) -> str | None:
    """Names a column without which these rows copy the earlier ones, if there is one."""
    if not isinstance(new.x, dict) or len(names := sorted(new.x)) < 2:
        return None

    def without_each(x: Any) -> np.ndarray:
        columns = [row_hashes({name: x[name]}).view(np.uint64) for name in names]
        terms = np.array([joined(joined(c, np.uint64(n)), c) for n, c in enumerate(columns)])
        return terms.sum(axis=0) - terms

    old = np.hstack([without_each(records.x) for records in earlier if len(records)])
    pairs = zip(names, without_each(new.x), old, strict=True)
    return next((name for name, *hashes in pairs if _has_too_many_equal(*hashes)), None)


def _has_too_many_equal(new: np.ndarray, old: np.ndarray) -> bool:
    if np.array_equal(np.sort(new), np.sort(old)):
        return True
    values, counts = np.unique(old, return_counts=True)
    new_values, new_counts = np.unique(new, return_counts=True)
    at = np.minimum(np.searchsorted(values, new_values), len(values) - 1)
    equal = np.where(values[at] == new_values, counts[at], 0)
    # Of r old rows there can be r copies. More show only that such rows have become common.
    new_counts = np.where(equal > 0, np.minimum(new_counts, equal), new_counts)
    # By r: the new rows that equal r old ones, and the old rows that equal r other old ones.
    size = _MOST_OCCURRENCES + 2
    seen = np.bincount(equal, weights=new_counts, minlength=size)
    usual = np.bincount(counts - 1, weights=counts, minlength=size)
    scale = len(new) / len(old)
    if seen[1:].sum() > 2 + 3 * scale * (len(old) - usual[0] + 4):
        return True

    def margin(r: int) -> float:
        # The new rows' sampling error, and that of the yardstick itself.
        rows = usual[max(r - 1, 0) : r + 2].sum() + 2 * (r + 1)
        return _DEVIATIONS * math.sqrt(scale * rows + scale**2 * (r + 1) * rows)

    expected = scale * usual
    too_few_new = expected[0] - seen[0] > max(margin(0), _LEAST_COPIED_SHARE * expected[0])
    too_many_rare = any(
        seen[r] - expected[r] > max(margin(r), expected[r]) for r in range(1, size - 1)
    )
    return bool(too_few_new or too_many_rare)


def _shares_a_stretch(new: np.ndarray, old: np.ndarray) -> bool:
    """Says whether both hold the same rows in the same order, for longer than chance explains.

    A split lacks some of its file's rows, so a long copy shows as many short stretches.
    """
    bits = np.cumsum(np.r_[0, _surprise(old)])
    needed = math.log2(len(new) * len(old)) + _SPARE_BITS
    ours, theirs = new_rows, old_rows = new.view(np.uint64), old.view(np.uint64)
    for length in range(2, _LONGEST_STRETCH + 1):
        # The hash of the stretch of this length that starts at each row.
        ours = joined(ours[:-1], new_rows[length - 1 :])
        theirs = joined(theirs[:-1], old_rows[length - 1 :])
        if length % 4:
            continue
        if not np.isin(theirs, ours).any():
            break
        unlikely = theirs[bits[length:] - bits[:-length] >= needed]
        # A stretch that recurs within one file is a pattern of the table, and no sign of a copy.
        shared = np.isin(unlikely, ours[_occurrences(ours) == 1]).sum()
        if shared > 3 * max(1, len(new) / len(old)) * (_occurrences(unlikely) > 1).sum():
            return True
    return False


def _surprise(rows: np.ndarray) -> np.ndarray:
    """Returns −log₂ of each row's chance to follow the one before, by the likeliest explanation."""
    counts, hashes = _occurrences(rows), rows.view(np.uint64)
    share = counts[1:] / len(rows)
    elsewhere = _occurrences(joined(hashes[:-1], hashes[1:])) - 1
    # A pair may be commoner than its count shows, above all in a table where most pairs recur.
    by_pairs = (elsewhere + np.sqrt(elsewhere) + np.sum(elsewhere > 0) / len(rows)) / counts[:-1]
    # In a sorted table, the next row is about twice as easy to guess as it is often the same row.
    same = ndimage.uniform_filter1d((rows[1:] == rows[:-1]) - share, _NEIGHBOURHOOD)
    by_sorting = 2 * same + 8 / _NEIGHBOURHOOD
    chance = np.max([share, by_pairs, by_sorting], axis=0).clip(max=1)
    return -np.log2(np.r_[counts[0] / len(rows), chance])


def _occurrences(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]

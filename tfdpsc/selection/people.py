"""A sample of rows, at most one for each person, that stands for all of their rows.

One random row of each person underweights frequent visitors, who are often the hard cases. Kept
with probability min(rows, K) / K, it is a draw from all rows, with each person counted at most K
times. A person still gives at most one row, so the sensitivity and the binomial tests stay.

A larger cap K is nearer to counting all rows, and keeps fewer people. It comes from noisy counts
of a few pilot people. No test reads them, so the certificates hold whichever K they give.
"""

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums, prefix_sum_stddev
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.settings import Target

_PILOT_FRACTION = 0.15
_CAPS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 64])
_MOST_CAPPED = 0.02  # The share of people who may have more rows than the cap.
_CLEARLY = 2.0  # Standard deviations.


def row_counts(records: Records) -> np.ndarray:
    """Returns, for each row, how many labelled rows its person has."""
    units = splits.unit_index(records)
    return np.bincount(units, records.has_label)[units]


def sample_by_row(
    counts: np.ndarray, nominal_people: float, budget: GaussianBudget, randomness: Randomness
) -> tuple[np.ndarray, int, float]:
    """Returns the marks of the people who are counted, the cap K, and their noisy share.

    Args:
        counts: Each person's number of rows.
        budget: Spent whole on the pilot people. None of them is kept, so the release that follows
            composes with this one in parallel.
    """
    is_pilot = randomness.coins(len(counts), _PILOT_FRACTION)
    (totals,), stddev = noisy_prefix_sums(_histogram(counts[is_pilot])[None], budget, 1.0)
    cap, share = _cap(totals, stddev, _PILOT_FRACTION * nominal_people)
    return ~is_pilot & (randomness.uniform(len(counts)) * cap < counts), cap, share


def counts_rows(target: Target, records: Records) -> bool:
    """Whether a new release from these records is of such a sample."""
    return records.groups is not None and target.certify_per != "person"


def chances(records: Records, target: Target, noise: float) -> np.ndarray:
    """Returns about how likely each row is to be counted. It is for checks alone."""
    counts = np.maximum(row_counts(records), 1)
    if not counts_rows(target, records):
        return records.has_label / counts
    pilot = _PILOT_FRACTION * records.has_label / counts
    totals = np.cumsum(_histogram(counts, pilot))
    cap, _ = _cap(totals, prefix_sum_stddev(len(totals), noise), pilot.sum())
    return (1 - _PILOT_FRACTION) * records.has_label / np.maximum(counts, cap)


def _histogram(counts: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Counts people by the largest cap that they exceed, from the top. The last cap has no bin."""
    exceeded = np.searchsorted(_CAPS[:-1], counts)
    return np.bincount(exceeded, weights, len(_CAPS))[:0:-1].astype(float)


def _cap(totals: np.ndarray, stddev: np.ndarray, people: float) -> tuple[int, float]:
    """Returns the least cap that few people are seen to exceed, and the share that it keeps."""
    above = totals[::-1]
    is_few = above <= np.maximum(_MOST_CAPPED * people, _CLEARLY * stddev[::-1])
    index = int(np.argmax([*is_few, True]))
    mean_rows = 1 + np.diff(_CAPS)[:index] @ np.minimum(above[:index] / max(people, 1), 1)
    return int(_CAPS[index]), float((1 - _PILOT_FRACTION) * mean_rows / _CAPS[index])

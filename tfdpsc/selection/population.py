"""Whom a release counts: at most one row of each person, in the subgroups of `--certify_by`.

One random row of each person underweights frequent visitors, who are often the hard cases. Kept
with probability min(rows, K) / K, it is a draw from all rows, with each person counted at most K
times. A person still gives at most one row, so the sensitivity and the binomial tests stay.

A larger cap K is nearer to counting all rows, and keeps fewer people. It comes from noisy counts
of a few pilot people. No test reads them, so the certificates hold whichever K they give.

The names of the subgroups are shipped, so none is read from the records.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tfdpsc.data import cells, splits
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.spelling import Conventions, Spelling
from tfdpsc.errors import InputError
from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums, prefix_sum_stddev
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.settings import Target

_PILOT_FRACTION = 0.15
_CAPS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 64])
_MOST_CAPPED = 0.02  # The share of people who may have more rows than the cap.
_CLEARLY = 2.0  # Standard deviations.
OTHER = "other"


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


@dataclasses.dataclass(frozen=True)
class Subgroups:
    """A division of the records by one column. The last subgroup, `other`, takes all the rest.

    Attributes:
        values: Each is a subgroup. They match cells whatever their case, as categories do.
        cuts: In their place, the rising numbers that divide a number column.
    """

    column: str
    values: Sequence[str] = ()
    cuts: Sequence[float] = ()

    @classmethod
    def parse(cls, text: str, schema: Schema) -> "Subgroups":
        """Reads `sex`, `sex:F,M` or `age@40,60`. A bare column takes the schema's categories."""
        if schema.kind != "table":
            raise InputError("certify_by names a column, and this data is no table. Leave it out.")
        inputs = {column.name: column for column in schema.columns}
        # A column's name may hold a colon itself.
        ends = [end for end, letter in enumerate(text + ":") if letter in ":@"]
        known = [end for end in ends if text[:end] in (*inputs, *schema.file_columns)]
        end = known[-1] if known else ends[0]
        name, mark, listed = text[:end], text[end : end + 1], text[end + 1 :].split(",")
        if schema.file_columns and not known and not mark:
            columns = ", ".join(schema.file_columns)
            raise InputError(f"certify_by names the column {name!r}; the data has only {columns}.")
        if mark == "@":
            cuts = tuple(cells.number_of(cut.strip()) for cut in listed)
            if not all(a < b for a, b in itertools.pairwise((-math.inf, *cuts, math.inf))):
                raise InputError(f"certify_by needs rising numbers after the @, but is {text!r}.")
            return cls(name, cuts=cuts)
        if not mark:
            listed = list(inputs[name].categories or ()) if name in inputs else []
        values = {cells.key_of(value): value.strip() for value in listed if value.strip() != OTHER}
        values.pop("", None)
        if not values:
            raise InputError(
                f"The subgroups' names go into the shareable report, and the model knows no "
                f"categories of {name!r}. List them, as in --certify_by={name}:A,B, or cut a "
                f"number, as in --certify_by={name}@40,60. That takes them as public."
            )
        return cls(name, tuple(values.values()))

    @property
    def names(self) -> list[str]:
        """The subgroups' names, by index."""
        if not self.cuts:
            return [*self.values, OTHER]
        cuts = [f"{cut:.12g}" for cut in self.cuts]
        middle = [f"{low} to under {high}" for low, high in itertools.pairwise(cuts)]
        return [f"under {cuts[0]}", *middle, f"{cuts[-1]} or more", OTHER]

    @property
    def each(self) -> list[dict[str, str]]:
        """The subgroups as a certificate names them, by index."""
        return [{"column": self.column, "value": name} for name in self.names]

    def indices(self, records: Records, schema: Schema) -> np.ndarray:
        """Returns each row's subgroup, which depends on that row alone."""
        texts, other = CellArray.of(records.column(self.column)), len(self.names) - 1
        if self.cuts:
            if self.column not in {c.name for c in schema.columns if c.type == "number"}:
                # A dropped column or a category is stored as it was written.
                conventions = Conventions(remembered=schema.spelling or Spelling())
                texts = conventions.plain(texts, lambda row: f"In the column {self.column!r}")
            numbers = schema.spelling.numbers(texts) if schema.spelling else texts.numbers()
            return np.where(np.isnan(numbers), other, np.searchsorted(self.cuts, numbers, "right"))
        index = {cells.key_of(value): i for i, value in enumerate(self.values)}
        return texts.each(lambda cell: index.get(cells.key_of(cell), other), np.int64)

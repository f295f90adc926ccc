"""Chooses between two readings of the data, so that no unit can move it from one to the other.

A unit is a person where people are named, and else a record. Each has one vote. The default reading
holds up to a lead of `_FEW` votes for the other, which needs a lead of `MANY`. Between them the
answer is None, and the caller refuses. Replacing one unit moves a lead by 2, less than that gap.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

_FEW, MANY = 2, 5
_Row = TypeVar("_Row")


def votes(marks: np.ndarray, people: np.ndarray | None) -> int:
    """Counts the units that have a marked row."""
    return int(marks.sum()) if people is None else len(set(people[marks]))


def is_shown(lead: float) -> bool | None:
    """Tells whether this lead in votes overturns the default reading."""
    return None if _FEW < lead < MANY else lead >= MANY


def is_most(votes: int, units: int) -> bool | None:
    """Tells whether clearly over half of the units have something. All of them always suffice."""
    if votes in (0, units):
        return votes > 0
    shown = is_shown(2 * votes - units)
    # In a small set, the default must also be kept apart from the case of all units.
    return None if not shown and units - votes <= min(_FEW, votes) else shown


def first_of_each(rows: Iterable[_Row], people: Iterable[str]) -> Iterator[_Row]:
    """Yields each person's first row."""
    seen = set()
    for row, person in zip(rows, people, strict=True):
        if person not in seen:
            seen.add(person)
            yield row

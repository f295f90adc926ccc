"""Checks of what ε assumes about the data: one row a person, raw values, names that are no secret.

Each is a function that yields findings, with their cause and their cure. They read the exact data,
so they may only refuse, and they speak to the data's owner alone.
"""

from collections.abc import Collection, Iterable, Iterator

from tfdpsc.data.checks import copies, names, people, scaling
from tfdpsc.data.records import Dataset, Declared, Records
from tfdpsc.errors import InputError

# What a user can declare in place of a check, as the privacy report then words it.
DECLARATIONS = {
    "separate": "that each record is a different person's, and none is a copy of another",
    "scaling": "the figures that the inputs were scaled or filled in with",
}


def of_dataset(dataset: Dataset, declarations: Collection[str]) -> Iterator[str]:
    """Yields the findings on data that is to be trained on."""
    yield from of_records(dataset.train, dataset.declared, declarations)
    yield from names.unread_draft(dataset)
    yield from names.rare_classes(dataset)
    yield from names.rare_indicators(dataset)


def of_records(
    records: Records, declared: Declared, declarations: Collection[str]
) -> Iterator[str]:
    """Yields the findings on any protected records, such as those to calibrate on."""
    if records.groups is None and "separate" not in declarations:
        # A person's rows are often equal too, and then the first cure is the right one.
        yield from (
            list(people.repeated_people(records, declared))
            or list(copies.equal_rows(records))
            or [*copies.interpolated_rows(records, declared), *copies.near_copies(records)]
        )
    if "scaling" not in declarations:
        yield from scaling.fitted_inputs(records, declared)


def require_none(findings: Iterable[str]) -> None:
    """Refuses with all the findings at once, so that one more try can mend them all."""
    if found := list(findings):
        listed = "".join(f"\n  - {finding}" for finding in found)
        raise InputError(f"The stated ε would be false, so nothing was spent:{listed}")

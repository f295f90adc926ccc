"""The stored records whose units have paid under a split key, and so may not be read again."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tfdpsc.components import cache, keys
from tfdpsc.components.artifacts import TEST_FILE, Examples
from tfdpsc.components.cache import Properties
from tfdpsc.components.run import Job, Run
from tfdpsc.data import cohorts
from tfdpsc.errors import InputError
from tfdpsc.privacy.events import Part

Payer = tuple[Examples, str]  # With the name of a split.


def payers(run: Run, partition: str) -> list[Payer]:
    """Lists the splits of each file that has been charged. Its units keep to them, read or not."""
    entries = run.account.of_folder().entries
    parts = {t: e.spend.part for t, e in entries.items() if e.spend.part.partition == partition}
    listed = []
    for examples in (one for one in _stored(run) if one["partition"] == partition):
        if charged := _charged(examples, parts):
            has_file = any(parts[token].low == TEST_FILE[0] for token in charged)
            listed += [(examples, name) for name in examples.hashed_splits + ["test"] * has_file]
    return listed


def require_complete(run: Run, listed: Sequence[Payer], part: Part) -> None:
    """Refuses a spend on `part` if the folder cannot tell who was behind one that is beside it."""
    parts = {token: entry.spend.part for token, entry in run.account.of_folder().entries.items()}
    known = {token for examples, _ in listed for token in _charged(examples, parts)}
    for token, entry in run.account.widest().entries.items():
        other = entry.spend.part
        is_beside = other.partition == part.partition and other.high > 1 and other != part
        if is_beside and entry.started and token not in known:
            raise InputError(
                f"The ledger has a spend on records that {run.root} does not hold, so tfdpsc "
                f"cannot tell who has paid. Restore that folder or, if {entry.folder} is a copy "
                "of it that has gone further, go on there."
            )


def _charged(examples: Examples, parts: Mapping[str, Part]) -> set[str]:
    """Returns the tokens that have read these records or, where none was noted, may have."""
    tokens = examples.charges & parts.keys()
    if examples["notes_charges"]:
        return tokens
    mine = [examples.part(name) for name in examples.hashed_splits]
    return tokens | {t for t, p in parts.items() if any(m.low < p.high <= m.high for m in mine)}


def hashes_of(run: Run, listed: Sequence[Payer], key: bytes) -> np.ndarray:
    """Returns the `unit_hashes` of all these splits. They are made once, and kept."""

    def make(examples: Examples, name: str, job: Job) -> Properties:
        np.save(job.folders["units"] / "units.npy", cohorts.unit_hashes(examples.split(name), key))
        return {}

    stored = (
        run.cached(keys.UNITS, functools.partial(make, one, name), examples=one, split=name)
        for one, name in listed
    )
    return np.concatenate([np.load(units.path / "units.npy") for units in stored])


def _stored(run: Run) -> Iterator[Examples]:
    for step in (keys.READING, keys.HELD_OUT, keys.TEST_FILE, keys.COHORT):
        for execution in cache.history(run.root / step.name):
            if execution.outputs is not None:
                yield Examples(execution, "examples")

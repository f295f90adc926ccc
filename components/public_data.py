"""Data that is declared public, which must not repeat any protected record."""

import dataclasses
import logging
from pathlib import Path

from tfdpsc.components import keys
from tfdpsc.components.inputs import MemoryData, MemoryInputs
from tfdpsc.components.run import Job, Payer, Properties, Run
from tfdpsc.data.overlap import overlaps
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import READING_OPTIONS, InMemory, Source
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_FEWEST_ROWS, _MOST_ROWS = 20, 200_000


def require_unprotected(name: str, records: Records, run: Run, *others: Records) -> None:
    """Refuses records that repeat the run's private splits, or other protected ones."""
    splits = [*((run.examples, split) for split in run.examples.hashed_splits), *_cohorts(run)]
    if overlaps(records, [*(examples.split(split) for examples, split in splits), *others]):
        raise InputError(
            f"{name} is declared public, but it repeats protected records, which would lose their "
            "protection. Give data that is really public, or do not declare it so."
        )


def _cohorts(run: Run) -> list[Payer]:
    """Lists the splits of the first file and of each update, but for those of `run.examples`."""
    paid = run.payers(run.examples["partition"])
    return [
        one for one in paid if "train" in one[0]["edges"] and one[0].token != run.examples.token
    ]


def public_splits(run: Run) -> set[str]:
    """Returns the splits that are declared public and come from a file of their own.

    Raises:
        InputError: One of them repeats protected records.
    """
    asked = run.settings.public.public
    apart = {
        # Exact counts of an update's records would tell who was left out.
        "calibration": bool(run.held_out and not run.held_out.part("calibration").cohort),
        "test": bool(asked) and run.holder("test").has_own_test,
    }
    public = {name for name in apart if apart[name] and name in asked}

    def make(job: Job) -> Properties:
        records = {name: run.holder(name).split(name) for name in apart if apart[name]}
        protected = [records[name] for name in records.keys() - public]
        for name in sorted(public):
            require_unprotected(f"The {name} data", records[name], run, *protected)
        return {}

    if public:
        run.cached(
            keys.PUBLIC_SPLITS,
            make,
            examples=run.examples,
            held_out=(run.held_out,) if run.held_out else (),
            public=tuple(sorted(public)),
            test=run.holder("test"),
            cohorts=len(_cohorts(run)),
        ).execution.finish()
    return public


def warn_still_protected(split: str) -> None:
    _LOG.warning(
        "The %s split stays protected. Only records from a file of their own can be public: give "
        "--%s_data%s.",
        *(split, split, " or, in Python, x and y" if split == "calibration" else ""),
    )


def source_like(data: Source | MemoryData, path: str) -> Source:
    """Returns how to read --public_data: with the flags of the private data."""
    if isinstance(data, MemoryData):
        return Source(path)
    return dataclasses.replace(data, data=path, test_data=None, schema=None)


def unlabelled(public: Source | MemoryInputs, schema: Schema, scratch: Path) -> Records:
    """Reads public inputs and drops any labels: a student must learn from the teachers alone."""
    if isinstance(public, MemoryInputs):
        return read(InMemory(public.x), schema).records
    notation = {n: getattr(public, n) for n in READING_OPTIONS}
    return Records(read(Source(public.data, **notation), schema, scratch=scratch).records.x)


def checked_rows(run: Run, public: Source | MemoryInputs, for_student: bool = False) -> int:
    """Counts public inputs, and refuses them if they cannot serve."""
    is_protected = run.held_out and "calibration" not in run.settings.public.public
    held_out = (run.holder("calibration"),) if is_protected else ()

    def make(job: Job) -> Properties:
        records = unlabelled(public, run.examples.exact_schema(), run.root)
        if for_student and not _FEWEST_ROWS <= len(records) <= _MOST_ROWS:
            raise InputError(
                f"The public data has {len(records):,} rows. Give from {_FEWEST_ROWS} to "
                f"{_MOST_ROWS:,}: a few thousand are enough."
            )
        others = (examples.split("calibration") for examples in held_out)
        require_unprotected("--public_data", records, run, *others)
        return {"description": {"rows": len(records)}}

    key = {
        "examples": run.examples,
        "public": public,
        "held_out": held_out,
        "cohorts": len(_cohorts(run)),
    }
    return run.cached(keys.PUBLIC_DATA, make, **key, for_student=for_student)["rows"]

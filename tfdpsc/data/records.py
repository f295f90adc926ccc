"""Private records, what is public about them, and their form on disk."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files
from tfdpsc.data import cells, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_TEXT_FIELDS = ("labels", "groups", "names")
_FORMAT_VERSION = 2
_MOST_SUBGROUP_VALUES = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Rows of private data. Texts are object arrays of `str`.

    Attributes:
        x: A uint8 or float32 array [rows, ...], perhaps memory-mapped; or, for a table, a
            `CellArray` by column name. An array of texts is turned into one. Named arrays are
            rows of bytes: see `arrays.packed`.
        labels: Class names as the data spells them, "" where missing.
        groups: The person behind each row.
        names: The file of each image.
        dropped: Columns that are no inputs, which may tell subgroups or people apart.
        doubts: Why they are unfit for a new spend, as when a few units could have changed how the
            others were read. They can match a finished run, but `save_records` refuses them.
    """

    x: np.ndarray | dict[str, Any]
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    names: np.ndarray | None = None
    dropped: dict[str, CellArray] = dataclasses.field(default_factory=dict)
    doubts: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if isinstance(self.x, dict):
            object.__setattr__(self, "x", {n: CellArray.of(c) for n, c in self.x.items()})
        for field in _TEXT_FIELDS:
            texts = getattr(self, field)
            if texts is not None and len(texts) != len(self):
                raise InputError(
                    f"There are {len(self):,} records but {len(texts):,} {field}. "
                    "Give one for each record."
                )

    def __len__(self) -> int:
        return len(next(iter(self.x.values())) if isinstance(self.x, dict) else self.x)

    @property
    def has_label(self) -> np.ndarray:
        """Marks the rows that have a label."""
        return np.zeros(len(self), bool) if self.labels is None else self.labels != ""

    def column(self, name: str) -> np.ndarray:
        """Returns the cells of an input or a dropped column, as texts."""
        columns = {**self.dropped, **(self.x if isinstance(self.x, dict) else {})}
        if name not in columns:
            raise InputError(
                f"These records have no column {name!r}, only {', '.join(columns) or 'arrays'}. A "
                "dropped column is stored only if many rows share its values, and never in a run "
                "of format 1."
            )
        return np.asarray(columns[name])

    def take(self, rows: np.ndarray | Sequence[int] | slice) -> "Records":
        """Returns some rows: a view for a slice, a copy in memory for indices or a mask."""
        chosen = rows if isinstance(rows, slice) else cells.as_indices(rows)

        def pick(values: np.ndarray) -> np.ndarray:
            return values[chosen] if isinstance(chosen, slice) else storage.gather(values, chosen)

        x = {n: c[chosen] for n, c in self.x.items()} if isinstance(self.x, dict) else pick(self.x)
        texts = (getattr(self, field) for field in _TEXT_FIELDS)
        labels, groups, names = (None if values is None else pick(values) for values in texts)
        return Records(x, labels, groups, names, {n: c[chosen] for n, c in self.dropped.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What `read` returns: records, and what is public about them.

    Attributes:
        records: The data to train on or, if a schema was given, all that was read.
        test: The test split, if the data has its own.
        declared: The schema, as far as it is known before any budget is spent.
        public_facts: Short phrases that name what was taken as public.
        left_out: How many units have no label and no row in `records`. They count in N all the
            same, or N would tell whether one label is blank.
        stated: `declared` without what the data says of itself, if that differs. Cache keys hash
            this, so that learning more from the same data never trains a finished run again.
        request: What the user declared, as opposed to what the data's files name.
        table: In prediction from a table, all its rows with all their columns.
        earlier: For data in memory, whose cache key hashes its records: gives it as the first
            `spelling.VERSION` read it, or None if that refused it.
    """

    records: Records
    test: Records | None
    declared: Schema
    public_facts: tuple[str, ...] = ()
    left_out: int = 0
    stated: Schema | None = None
    request: ReadRequest = dataclasses.field(default_factory=lambda: ReadRequest("x"))
    table: Table | None = None
    earlier: Callable[[], "Dataset | None"] = lambda: None

    def doubting(self, *doubts: str) -> "Dataset":
        """Returns the data with more `Records.doubts`."""
        records = dataclasses.replace(self.records, doubts=(*doubts, *self.records.doubts))
        return dataclasses.replace(self, records=records)

    @property
    def is_blank(self) -> np.ndarray:
        """Marks the empty rows of `table`, which are no records, so that answers stay in step."""
        if self.table is None or not self.table.is_grid:
            return np.zeros(len(self.records), bool)
        return self.table.ends[self.table.rows] == 0


def save_records(records: Records, rows: np.ndarray, folder: Path) -> None:
    """Writes the given rows (indices or a mask) for `load_records`, readable by the owner only."""
    if records.doubts:
        raise InputError(records.doubts[0])
    rows = cells.as_indices(rows)
    folder.mkdir(parents=True, exist_ok=True)
    content: dict[str, Any] = {"cells": None}
    if isinstance(records.x, dict):
        # Names and other identifiers mark no subgroup, and are not worth the risk of a stored copy.
        most = min(_MOST_SUBGROUP_VALUES, max(20, len(records) // 3))
        dropped = {n: c for n, c in records.dropped.items() if len(c.distinct()) <= most}
        content["cells"], content["dropped"] = list(records.x), list(dropped)
        with files.atomic_write(folder / "cells.arrows", files.OWNER_ONLY) as file:
            for column in (*records.x.values(), *dropped.values()):
                file.write(storage.serialized({"cells": column[rows].arrow()}))
    else:
        x = records.x
        header = {"descr": x.dtype.str, "fortran_order": False, "shape": (len(rows), *x.shape[1:])}
        with files.atomic_write(folder / "x.npy", files.OWNER_ONLY) as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(block.tobytes() for block in storage.blocks_of(x, rows))
    for field in _TEXT_FIELDS:
        texts = getattr(records, field)
        content[field] = None if texts is None else texts[rows].tolist()
    files.write_json(
        folder / "records.json", content, files.OWNER_ONLY, _FORMAT_VERSION, indent=None
    )


def load_records(folder: Path) -> Records:
    """Reads what `save_records` wrote. Tables and large arrays are memory-mapped."""
    content = files.read_json(folder / "records.json", _FORMAT_VERSION)
    x: np.ndarray | dict[str, CellArray]
    dropped: dict[str, CellArray] = {}
    try:
        if content["cells"] is None:
            is_large = (folder / "x.npy").stat().st_size > storage.IN_MEMORY_BYTES
            x = np.load(folder / "x.npy", mmap_mode="r" if is_large else None)
        else:
            if content["format_version"] == 1:  # It kept each column as a JSON list on one line.
                lines = (folder / "cells.jsonl").read_bytes().splitlines()
                columns = [CellArray.of(json.loads(line)) for line in lines]
            else:
                columns = cells.columns_in(storage.mapped((folder / "cells.arrows").open("rb")))
            x = dict(zip(content["cells"] + content.get("dropped", []), columns, strict=True))
            dropped = {name: x.pop(name) for name in content.get("dropped", [])}
        texts = (content[field] for field in _TEXT_FIELDS)
        # This keeps one copy of each distinct text.
        labels, groups, names = (None if t is None else cells.each(str, t) for t in texts)
        return Records(x, labels, groups, names, dropped)
    except (OSError, ValueError, KeyError, EOFError) as error:
        raise InputError(
            f"The records in {folder} are damaged ({error}). Restore them from a backup, or "
            "start again in a new output folder."
        ) from error

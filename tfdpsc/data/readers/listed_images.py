"""Reads the pictures that a table names, such as a labels file with the columns image and label."""

import dataclasses
import itertools
import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tfdpsc.data import evidence
from tfdpsc.data.readers import images
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request, entries
from tfdpsc.data.tables import headers, table_records
from tfdpsc.data.tables.raw_table import HEAD_ROWS, RawTable
from tfdpsc.data.tables.table import Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
FACT = "which column names the pictures"
_USUAL_SUFFIXES = ("", ".jpg", ".png", ".jpeg", ".JPG", ".tif", ".bmp", ".webp")
# A labels file has a picture, a label, and perhaps an index and a person.
_MOST_COLUMNS_WITH_BARE_NAMES = 4


class _Finder:
    """Looks for pictures beside a file, and in the folders beside it that are meant for them."""

    def __init__(self, path: Path) -> None:
        stem = path.name.split(".")[0]
        # train_labels.csv and trainLabels.csv go with train or train_images.
        word = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", stem)[0].lower()
        folders = [entry.name for entry in entries(path.parent) if entry.is_dir()]
        meant = [
            n for n in folders if re.fullmatch(rf"(?:{word})?[\W_]?(?:images?|imgs?)?", n.lower())
        ]
        names = dict.fromkeys([stem, *sorted(meant, key=lambda n: word not in n.lower()), "."])
        self.folders = [path.parent / name for name in names if (path.parent / name).is_dir()]

    def find(self, cell: str) -> str | None:
        """Returns the path of the picture that a cell names, with or without its suffix."""
        name = cell.replace("\\", "/")
        suffixes = _USUAL_SUFFIXES[:1] if images.is_image(name) else _USUAL_SUFFIXES[1:]
        paths = (str(folder / (name + suffix)) for folder in self.folders for suffix in suffixes)
        return next(filter(os.path.isfile, paths), None) if name else None


def pictures_or_table(raw: RawTable, path: Path, request: Request) -> ArraySplit | RawTable:
    """Returns the pictures if a column is said to name them, or is the only input and does.

    With `request.test_only`, the model is known to take pictures, and any such column serves.
    """
    finder = _Finder(path)
    positions = _picture_columns(raw, _sample(raw, request), finder)
    if not positions and request.image_column is None:
        return raw
    table, roles = _table_of(raw, positions, request)
    dropped = {table.require(column, "Correct --drop_columns.") for column in request.dropped}
    if request.image_column is not None:
        name = table.require(request.image_column, "Correct --image_column.")
    elif request.is_protected:
        # Which of several columns has the most names could hang on one row, so their roles decide.
        taken = {"", roles.label, roles.group, *dropped, *map(table.find, request.columns)}
        names = [table.names[at] for at in positions if table.names[at] not in taken]
        if not names:
            return raw
        if request.is_private and len(names) > 1:
            raise InputError(f"{table.where}: {listed(names)} all name pictures. Keep one of them.")
        name = names[0]
    else:
        name = table.names[positions[0]]
    others = [n for n in table.names if n not in ("", name, roles.label, roles.group, *dropped)]
    if not request.test_only:
        if request.image_column is None and others:
            _LOG.warning(
                "%s: column %r names pictures, but is read as text. Say --image_column=%s to "
                "train on the pictures alone, or name it in --drop_columns.",
                *(table.where, name, name),
            )
            return raw
        if others:
            _LOG.warning("%s: only the pictures are inputs, not %s.", table.where, listed(others))
    return _read(table, name, roles, finder, request)


def listed_files(raw: RawTable, path: Path, request: Request) -> list[str]:
    """Returns the paths of the pictures in `request.image_column` that exist."""
    assert request.image_column is not None
    table, _ = _table_of(raw, [], request)
    names = table.column(table.require(request.image_column, "Correct --image_column."))
    return list(filter(None, map(_Finder(path).find, names)))


def _sample(raw: RawTable, request: Request) -> np.ndarray:
    """Returns the first rows or, in training, the first row of each of the first people."""
    rows: Iterable[int] = range(len(raw.numbers))
    if request.group and request.label and not request.test_only:
        table, roles = _table_of(raw, [], request)
        rows = evidence.first_of_each(table.rows, table.column(roles.group).keys())
    return np.fromiter(itertools.islice(rows, HEAD_ROWS), np.int64)


def _picture_columns(raw: RawTable, rows: np.ndarray, finder: _Finder) -> list[int]:
    """Returns the positions of the columns in which most of these rows' cells name a picture.

    Once such a column is read, every cell must name one. So a refusal lies between the readings.
    """
    is_narrow = len(raw.columns) <= _MOST_COLUMNS_WITH_BARE_NAMES

    samples = [set(column[: rows.max(initial=0) + 1][rows]) for column in raw.columns]

    def names_pictures(position: int) -> bool:
        if raw.columns[position].is_typed and not is_narrow:
            return False
        found = samples[position] - {""}
        count = sum(images.is_image(c) or bool(is_narrow and finder.find(c)) for c in found)
        return count > 0 and count >= len(found) / 2

    # Labels like 0 and 1 can be the bare names of pictures too, but there are fewer of them.
    positions = filter(names_pictures, range(len(raw.columns)))
    return sorted(positions, key=lambda position: -len(samples[position]))


def _table_of(
    raw: RawTable, positions: list[int], request: Request
) -> tuple[Table, table_records.Roles]:
    roles = table_records.Roles(request.label, request.group)
    if not request.test_only:
        return table_records.labelled_table(raw, roles, request.header)
    name = request.image_column or "0"
    if request.image_column is None and raw.names is None:
        top = next(
            row[positions[0]]
            for row in raw.head
            if row[positions[0] : positions[0] + 1] not in ([], [""])
        )
        name = "0" if images.is_image(top) else top
    table = headers.training_table(raw, name, request.header)
    return table, dataclasses.replace(roles, label=table.find(request.label or ""))


def _read(
    table: Table, name: str, roles: table_records.Roles, finder: _Finder, request: Request
) -> ArraySplit:
    names = table.column(name)
    paths = []
    for row, cell in enumerate(names):
        if (path := finder.find(cell)) is None:
            raise InputError(
                f"{table.place(row, name)}: there is no picture {cell!r} in "
                f"{' or '.join(map(str, finder.folders))}. Give its path from the table's folder."
            )
        paths.append(path)
    groups = table_records.people_in(table, roles)
    return ArraySplit(
        where=table.where,
        x=images.read(lambda: ((path, None) for path in paths), len(paths), groups, request),
        y=None if roles.label is None else np.asarray(table.as_written(table.column(roles.label))),
        groups=groups,
        names=np.asarray(names),
        facts=(FACT, images.SHAPE_FACT),
        label=roles.label,
        table=table,
        others={n: table.column(n) for n in table.names if n not in ("", name, roles.label)},
    )

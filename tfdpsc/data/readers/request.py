"""What a reader is asked for, and the files that it may look at."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from tfdpsc.errors import InputError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "val", "valid", "validation"),
}
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")


@dataclasses.dataclass(frozen=True)
class Request:
    """Settings that readers share.

    Attributes:
        scratch: A folder for memory-mapped files.
        test_only: Read just the test split, or all data that has no splits; labels are optional.
        is_private: With `test_only`, whether those records are protected, as in calibration.
        label: The label's column, array or feature.
        group: The person's column, array or feature.
        image_size: The side of a square to resize images to.
        shape: The shape that images must be given, once it is fixed.
        columns: The input columns that are known already.
        dropped: Features to leave out.
        sheet: The sheet of a workbook.
        encoding: The encoding of a text file.
        header: "yes" or "no": whether a table has a row of column names.
        image_column: The column of a table that names pictures.
        is_one_text: Whether a text is the only input, so that a file may have no other column.
    """

    scratch: Path
    test_only: bool = False
    is_private: bool = False
    label: str | None = None
    group: str | None = None
    image_size: int | None = None
    shape: tuple[int, ...] | None = None
    columns: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    sheet: str | None = None
    encoding: str | None = None
    header: str | None = None
    image_column: str | None = None
    is_one_text: bool = False

    @property
    def is_protected(self) -> bool:
        """Whether no unit may change how the others are read."""
        return self.is_private or not self.test_only


def chosen_splits(names: Iterable[str], test_only: bool) -> dict[str, str]:
    """Maps "train" and "test" to the names that play those parts, the training split first."""
    found = {name.lower().removeprefix("split-"): name for name in names}
    chosen = {
        split: next(found[alias] for alias in aliases if alias in found)
        for split, aliases in SPLIT_NAMES.items()
        if not found.keys().isdisjoint(aliases)
    }
    return {"test": chosen["test"]} if test_only and "test" in chosen else chosen


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden files and what file managers leave behind."""
    try:
        with os.scandir(folder) as found:
            kept = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from error
    return sorted(kept, key=lambda entry: entry.name)


def files_under(folder: Path, above: frozenset[Path] = frozenset()) -> list[str]:
    """Lists the paths of all files under a folder, in order. Links are followed, but not loops."""
    if folder.resolve() in above:
        return []
    inside = above | {folder.resolve()}
    return [
        path
        for entry in entries(folder)
        for path in (files_under(Path(entry), inside) if entry.is_dir() else [entry.path])
    ]

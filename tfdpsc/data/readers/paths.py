"""The files that readers look at: how they are listed, opened and assigned to splits."""

import contextlib
import gzip
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfdpsc.data.source import ReadRequest
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "val", "valid", "validation"),
}
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")


def existing(name: str) -> Path:
    """Returns a path that exists."""
    path = Path(name).expanduser()
    if not (name and (path.is_file() or path.is_dir())):
        raise InputError(f"There is no file or folder {name!r}. Check the path.")
    return path


@contextlib.contextmanager
def unzipped(path: Path) -> Iterator[Any]:
    """Opens a file, plain or gzipped, for its bytes."""
    with path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw


@contextlib.contextmanager
def refusing_damage(path: Path, *faults: type[Exception], kind: str = "") -> Iterator[None]:
    """Turns the `faults` of reading a file, and those of gzip, into a refusal."""
    faults = (EOFError, zlib.error, gzip.BadGzipFile, *faults)
    try:
        yield
    except InputError:
        raise
    except faults as error:
        other = f"not {kind}" if kind else f"in another format ({error})"
        raise InputError(
            f"{path} is cut off, damaged or {other}. Copy or save it again."
        ) from error


def chosen_splits(names: Iterable[str], request: ReadRequest) -> dict[str, str]:
    """Maps "train" and "test" to the names that play those parts, the training split first."""
    spelled = {name.lower().removeprefix("split-"): name for name in names}
    chosen = {
        split: next(spelled[alias] for alias in aliases if alias in spelled)
        for split, aliases in SPLIT_NAMES.items()
        if not spelled.keys().isdisjoint(aliases)
    }
    return {split: chosen[split] for split in request.wanted(chosen)}


def parts_by_split(names: Mapping[Path, str], request: ReadRequest) -> dict[str, list[Path]]:
    """Groups a data set's files by split, if their `names` have words like "train" and "test"."""
    words = {path: re.findall("[a-z]+", name.lower()) for path, name in names.items()}
    chosen = chosen_splits(set().union(*words.values()), request)
    if not chosen:
        return {"all": list(names)} if names else {}
    parts = {split: [p for p in names if word in words[p]] for split, word in chosen.items()}
    if (unused := sorted(set(names).difference(*parts.values()))) and not request.test_only:
        _LOG.warning("Files like %s belong to neither split and are not read.", unused[0])
    return parts


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden files and what file managers leave behind."""
    try:
        with os.scandir(folder) as listing:
            kept = [e for e in listing if e.name[0] != "." and e.name.lower() not in _LITTER]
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

"""The files that readers look at: how they are listed, opened and assigned to splits."""

import contextlib
import functools
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import charset_normalizer
import numpy as np

from tfdpsc.data import limits
from tfdpsc.data.arrays import ArraySplit
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# What reads each split: "train" and "test", or "all" for data that has no splits.
Splits = Mapping[str, Callable[[ReadRequest], ArraySplit | Table]]
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "val", "valid", "validation"),
}
_LITTER = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 64 << 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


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
        cure = _NAME_THE_ENCODING if isinstance(error, UnicodeError) else "Copy or save it again."
        raise InputError(f"{path} is cut off, damaged or {other}. {cure}") from error


def text_lines(path: Path, encoding: str | None) -> Callable[[], Iterator[str]]:
    """Returns what yields the lines of a text file, plain or gzipped, anew at each call."""
    with refusing_damage(path), unzipped(path) as file:
        codec = encoding or _encoding_of(file, path)
    is_guess = codec == "cp1252" and not encoding
    if is_guess:
        _LOG.warning("%s is read as Windows-1252. If that garbles it, give --encoding.", path)

    @contextlib.contextmanager
    def opened() -> Iterator[IO[str]]:
        with refusing_damage(path, UnicodeError, kind=f"all in {codec}"), unzipped(path) as file:
            text = io.TextIOWrapper(file, codec)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text

    def lines() -> Iterator[str]:
        with opened() as text:
            pieces = iter(functools.partial(text.readline, limits.LONGEST_ROW + 1), "")
            for number, line in enumerate(pieces, 1):
                limits.check_row_length(len(line), path, number)
                # One line in Windows-1252 must not garble the others.
                as_utf8 = line.encode(codec).decode(errors="replace") if is_guess else line
                if as_utf8 != line and "\ufffd" not in as_utf8:
                    problem = f"{path}, row {number} is in UTF-8, but the file as a whole is not."
                    raise InputError(f"{problem} {_NAME_THE_ENCODING}")
                yield line

    # To count the line breaks outside quotes is many times quicker than to parse the rows.
    rows = quotes = 0
    with opened() as text:
        while "\n" in (block := text.read(limits.LONGEST_ROW + 1)):
            parts = block.split('"')
            rows += "".join(parts[quotes % 2 :: 2]).count("\n")
            quotes += len(parts) - 1
            limits.check_table_size(rows, 1, str(path))
    return lines


def _encoding_of(file: IO[bytes], path: Path) -> str:
    """Returns the encoding that fits the start of a file. The rest must then fit it too."""
    sample, rest = file.read(_SAMPLE_BYTES), file.read(4 * limits.LONGEST_ROW)
    # No character may be cut in two, so the sample ends in ASCII, after a whole UTF-32 character.
    is_high = np.frombuffer(rest, np.uint8)[3::4] > 127
    sample += rest if is_high.all() else rest[: 4 * is_high.argmin() + 4]
    # A cell that says "charset=…" must not speak for the file.
    fits = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    if (best := fits.best()) is None:
        raise InputError(
            f"{path} is not text in Unicode or Windows-1252. {_NAME_THE_ENCODING} Other formats "
            "that tfdpsc reads are Parquet, .xlsx, .npz, TFRecord, and folders of images or IDX."
        )
    is_utf8 = best.encoding == "cp1252" and any(fit.encoding == "utf_8" for fit in fits)
    return "utf_8" if is_utf8 else best.encoding


def chosen_splits(names: Iterable[str]) -> dict[str, str]:
    """Maps "train" and "test" to the names that play those parts, the training split first."""
    spelled = {name.lower().removeprefix("split-"): name for name in names}
    return {
        split: next(spelled[alias] for alias in aliases if alias in spelled)
        for split, aliases in SPLIT_NAMES.items()
        if not spelled.keys().isdisjoint(aliases)
    }


def parts_by_split(names: Mapping[Path, str], is_quiet: bool) -> dict[str, list[Path]]:
    """Groups a data set's files by split, if their `names` have words like "train" and "test"."""
    words = {path: re.findall("[a-z]+", name.lower()) for path, name in names.items()}
    if not (chosen := chosen_splits(set().union(*words.values()))):
        return {"all": list(names)} if names else {}
    parts = {split: [p for p in names if word in words[p]] for split, word in chosen.items()}
    if (unused := sorted(set(names).difference(*parts.values()))) and not is_quiet:
        _LOG.warning("Files like %s belong to neither split and are not read.", unused[0])
    return parts


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Lists a folder by name, without hidden files and what file managers leave behind."""
    kept = [e for e in os.scandir(folder) if e.name[0] != "." and e.name.lower() not in _LITTER]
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

"""Reads delimited text, plain or gzipped: finds its encoding and its separator, and splits it."""

import collections
import contextlib
import dataclasses
import gzip
import io
import itertools
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from tfdpsc.data import evidence
from tfdpsc.data.tables import quoting, raw_table
from tfdpsc.data.tables.raw_table import HEAD_ROWS, RawTable
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# In order of preference: a semicolon file with decimal commas also splits evenly at commas.
_SEPARATORS = "\t;,|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 64 << 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(
    path: Path, scratch: Path, encoding: str | None = None, may_be_prose: bool = False
) -> RawTable:
    """Reads CSV, TSV and the like. With `may_be_prose`, it may be one column of sentences."""
    with opened_text(path, encoding) as lines:
        head, filled = [], 0
        while filled < HEAD_ROWS and (line := next(lines, "")):
            head.append(line)
            filled += bool(line.strip())
        if hint := re.fullmatch(r'"?sep=(.)"?\n', head[0] if head else "", re.I):
            separator, head[0] = hint[1], "\n"
        else:
            separator = _separator(list(filter(str.strip, head)), may_be_prose, path)
        rows = quoting.split_rows(itertools.chain(head, lines), separator, path)
        table = raw_table.from_rows(rows, str(path), scratch)
    facts = ("the file's encoding and separator, and which row is its header",)
    return dataclasses.replace(table, separator=separator, facts=facts)


@contextlib.contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[Iterator[str]]:
    """Gives a text file's lines, plain or gzipped. While it is open, a fault is an `InputError`."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            codec = encoding or _encoding_of(file, path)
            file.seek(0)
            text = io.TextIOWrapper(file, codec)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield _unmixed(text, path) if codec == "cp1252" and not encoding else text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is damaged or is not all in {codec} ({error}). {_NAME_THE_ENCODING}"
        ) from error


def _encoding_of(file: IO[bytes], path: Path) -> str:
    """Returns the encoding that fits the start of a file. The rest must then fit it too."""
    sample = file.read(_SAMPLE_BYTES)
    while sample[-1:] > b"\x7f" and (more := file.read(4)):  # No character may be cut in two.
        sample += more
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


def _unmixed(lines: Iterator[str], path: Path) -> Iterator[str]:
    """Refuses UTF-8 in a file that is read as Windows-1252, or one line could garble the rest."""
    _LOG.warning("%s is read as Windows-1252. If that garbles it, give --encoding.", path)
    for number, line in enumerate(lines, 1):
        if not line.isascii() and "\ufffd" not in line.encode("cp1252").decode(errors="replace"):
            raise InputError(
                f"{path}, row {number} is in UTF-8, but the file as a whole is not. "
                f"{_NAME_THE_ENCODING}"
            )
        yield line


def _separator(head: list[str], may_be_prose: bool, path: Path) -> str:
    """Returns the separator that gives the most lines one width; a space if only that does."""
    lines = re.sub(r'"[^"]*"', "x", "".join(head)).splitlines()

    def evenness(separator: str) -> int:
        widths = collections.Counter(len(line.split(separator)) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=evenness)
    if may_be_prose:  # Some sentences have a comma, but a separator is in nearly every line.
        return best if evenness(best) > 0.8 * len(lines) else "\t"
    for usual in _SEPARATORS[: _SEPARATORS.index(best)]:
        if evenness(usual) > len(lines) / 2 and evenness(best) - evenness(usual) < evidence.MANY:
            raise InputError(
                f"{path} splits about as well at {usual!r} as at {best!r}. Name its separator in "
                f"a new first line, such as sep={best}"
            )
    first, *others = [len(line.split()) for line in lines] or [0]
    # R writes no name above the row names.
    is_spaced = first > 1 and set(others) in (set(), {first}, {first + 1})
    return " " if is_spaced and len(lines) > 4 * evenness(best) else best

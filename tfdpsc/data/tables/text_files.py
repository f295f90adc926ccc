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

from tfdpsc.data.tables import quoting, raw_table
from tfdpsc.data.tables.raw_table import HEAD_ROWS, RawTable
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# In order of preference: a semicolon file with decimal commas also splits evenly at commas.
_SEPARATORS = "\t;,|"
# Given more candidates, charset_normalizer takes Windows-1252 for one of its relatives.
_NARROW_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_SAMPLE_BYTES = 64 << 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(path: Path, scratch: Path, encoding: str | None = None) -> RawTable:
    """Reads CSV, TSV and the like."""
    with opened_text(path, encoding) as text:
        head, filled = [], 0
        while filled < HEAD_ROWS and (line := text.readline()):
            head.append(line)
            filled += bool(line.strip())
        if hint := re.fullmatch(r'"?sep=(.)"?\n', head[0] if head else "", re.I):
            separator, head[0] = hint[1], "\n"
        else:
            separator = _separator(list(filter(str.strip, head)))
        rows = quoting.split_rows(itertools.chain(head, text), separator, path)
        table = raw_table.from_rows(rows, str(path), scratch)
    facts = ("the file's encoding and separator, and which row is its header",)
    return dataclasses.replace(table, separator=separator, facts=facts)


@contextlib.contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Opens a text file, plain or gzipped. While it is open, a fault in it is an `InputError`."""
    try:
        with path.open("rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            encoding = encoding or _encoding_of(file, path)
            file.seek(0)
            text = io.TextIOWrapper(file, encoding)
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield text
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is damaged or is not all in {encoding} ({error}). {_NAME_THE_ENCODING}"
        ) from error


def _encoding_of(file: IO[bytes], path: Path) -> str:
    sample = file.read(_SAMPLE_BYTES)
    while sample[-1:] >= b"\x80" and (more := file.read(4)):  # Ends it with a whole character.
        sample += more
    start = sample[:4096]
    is_wide = start.count(0) > len(start) / 16
    candidates = _WIDE_ENCODINGS if is_wide else _NARROW_ENCODINGS
    # A table is not prose, so no reading is too untidy, and valid UTF-8 always wins.
    readings = charset_normalizer.from_bytes(
        sample, cp_isolation=candidates, threshold=100, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    text = start.decode("latin-1") if best is None else str(best)[:4096]
    if len(re.findall("[\x01-\x08\x0e-\x1a\x1c-\x1f]", text)) > len(text) / 25:
        raise InputError(
            f"{path} is not in a format that tfdpsc reads. Give CSV, TSV, Parquet, .xlsx, .npz or "
            "TFRecord, or a folder of images or IDX files."
        )
    if best is None:
        raise InputError(
            f"{path} is cut off, or is in neither Unicode nor Windows-1252. {_NAME_THE_ENCODING}"
        )
    if best.encoding == "cp1252":
        _refuse_mixed_encodings(sample, path)
        _LOG.warning(
            "%s is not Unicode, and is read as Windows-1252 (cp1252). If that garbles its text, "
            "name its encoding with --encoding.",
            path,
        )
    return best.encoding


def _refuse_mixed_encodings(sample: bytes, path: Path) -> None:
    """Else one record in another encoding would change how all those in UTF-8 are spelled."""
    for number, line in enumerate(sample.splitlines(), 1):
        if not line.isascii() and "\ufffd" not in line.decode(errors="replace"):
            raise InputError(
                f"{path}, row {number} is in UTF-8, but other rows are not. {_NAME_THE_ENCODING}"
            )


def _separator(head: list[str]) -> str:
    """Returns the separator that gives the most lines one width; a space if only that does."""
    lines = re.sub(r'"[^"]*"', "x", "".join(head)).splitlines()

    def evenness(separator: str) -> int:
        widths = collections.Counter(len(line.split(separator)) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=evenness)
    first, *others = [len(line.split()) for line in lines] or [0]
    # R writes no name above the row names.
    is_spaced = first > 1 and set(others) in (set(), {first}, {first + 1})
    return " " if is_spaced and len(lines) > 4 * evenness(best) else best

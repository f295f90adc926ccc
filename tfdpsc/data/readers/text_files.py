"""The reader of delimited text: its encoding, its separator, and its quotes."""

import collections
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import charset_normalizer
import numpy as np

from tfdpsc.data import cells, evidence, limits
from tfdpsc.data.arrays import Splits
from tfdpsc.data.readers.paths import refusing_damage, unzipped
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import HEAD_ROWS, from_rows
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# In order of preference: a semicolon file with decimal commas also splits evenly at commas.
_SEPARATORS = "\t;,|"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 64 << 20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding with --encoding."


def read_text(path: Path, request: ReadRequest) -> Splits:
    """Reads CSV, TSV and the like, plain or gzipped."""
    with opened_text(path, request.encoding, has_quotes=True) as (lines, count):
        head, filled = [], 0
        while filled < HEAD_ROWS and (line := next(lines, "")):
            head.append(line)
            filled += bool(line.strip())
        if hint := re.fullmatch(r'"?sep=(.)"?\n', head[0] if head else "", re.I):
            separator, head[0] = hint[1], "\n"
        else:
            separator = _separator(list(filter(str.strip, head)), request.is_one_text, path)
        rows = _split_rows(itertools.chain(head, lines), separator, path)
        table = from_rows(rows, str(path), request.scratch, expected=count)
    facts = ("the file's encoding and separator, and which row is its header",)
    return {"all": dataclasses.replace(table, separator=separator, facts=facts)}


@contextlib.contextmanager
def opened_text(
    path: Path, encoding: str | None, has_quotes: bool = False
) -> Iterator[tuple[Iterator[str], int]]:
    """Gives a text file's lines, plain or gzipped, and its least number of rows.

    While it is open, a fault is an `InputError`. With `has_quotes`, a row may span lines.
    """
    try:
        with refusing_damage(path), unzipped(path) as file:
            codec = encoding or _encoding_of(file, path)
            file.seek(0)
            text = io.TextIOWrapper(file, codec)
            count = _count_rows(text, has_quotes)
            text.seek(0)
            if text.read(1) != "\ufeff":
                text.seek(0)
            lines = _short_lines(text, path)
            yield _unmixed(lines, path) if codec == "cp1252" and not encoding else lines, count
    except UnicodeError as error:
        raise InputError(
            f"{path} is damaged or is not all in {codec} ({error}). {_NAME_THE_ENCODING}"
        ) from error


def _count_rows(text: IO[str], has_quotes: bool) -> int:
    """Counts rows many times faster than they are parsed, and no further than a limit."""
    count, is_quoted = 0, False
    while count <= limits.MOST_RECORDS and (block := text.read(limits.LONGEST_ROW + 1)):
        codes = np.frombuffer(block.encode(errors="replace"), np.uint8)
        is_end = codes == ord("\n")
        if not is_end.any():
            break
        if has_quotes and (is_quoted or '"' in block):
            quoted = np.logical_xor.accumulate(codes == ord('"')) ^ is_quoted
            is_end, is_quoted = is_end & ~quoted, quoted[-1]
        count += np.count_nonzero(is_end)
    return count


def _short_lines(text: IO[str], path: Path) -> Iterator[str]:
    lines = iter(functools.partial(text.readline, limits.LONGEST_ROW + 1), "")
    for number, line in enumerate(lines, 1):
        limits.check_row_length(len(line), str(path), number)
        yield line


def _encoding_of(file: IO[bytes], path: Path) -> str:
    """Returns the encoding that fits the start of a file. The rest must then fit it too."""
    sample = file.read(_SAMPLE_BYTES)
    rest = file.read(4 * limits.LONGEST_ROW)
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


_FIGURE = re.compile(r"\W{0,2}\d")
_EVIDENCE_ROWS = 5000


def _split_rows(
    lines: Iterator[str], separator: str, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and its cells.

    A quoted cell may hold line breaks, so two stray quotes make one well-formed cell of all the
    lines between them. The quotes cannot tell that from an honest cell. The lines can: they read as
    records.

    Raises:
        InputError: A quote is not closed, or a quoted cell holds lines that read as records.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.LONGEST_ROW))
    if separator == " ":
        lines = (line.strip(" \n") + "\n" for line in lines)
    else:
        after_quote = re.compile(f'" +(?={re.escape(separator)}|$)')
        lines = (after_quote.sub('"', line) if '" ' in line else line for line in lines)
    rows = _rows(lines, separator, path)
    head = list(itertools.islice(rows, _EVIDENCE_ROWS))
    is_record = None
    for number, row_lines, row in itertools.chain(head, rows):
        if len(row_lines) > 1:
            is_record = is_record or _record_test([entry[-1] for entry in head])
            quoted = next(i for i, cell in enumerate(row) if "\n" in cell)
            first, *inner, last = (is_record(_alone(s, separator), quoted) for s in row_lines)
            if any(inner) or (first and last):
                raise InputError(
                    f"{path}, rows {number} to {number + len(row_lines) - 1}: a quote opens in the "
                    "first and closes in the last, which makes one cell of lines that look like "
                    "records. Remove the stray quotes or, if it is one cell, save the table as "
                    "Parquet or .xlsx."
                )
        yield number, row


def _rows(
    lines: Iterator[str], separator: str, path: Path
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yields each row's first line number, its lines and its cells."""
    taken: list[str] = []
    put_back: collections.deque[str] = collections.deque()

    def feed() -> Iterator[str]:
        length = 0
        while line := put_back.popleft() if put_back else next(lines, ""):
            length = len(line) + length * bool(taken)
            taken.append(line)
            if length > limits.LONGEST_ROW:
                raise csv.Error(f"it is still open after {limits.LONGEST_ROW:,} characters")
            yield line

    number = 1
    while True:
        try:
            for row in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True):
                if len(row) > limits.MOST_COLUMNS:
                    limits.check_table_size(number, len(row), str(path))
                yield number, taken, row
                number, taken = number + len(taken), []
            return
        except csv.Error as error:
            if separator != "\t":
                raise InputError(
                    f"{path}, row {number}: a quote is not closed where it should be ({error}). "
                    'Close it, and write a quote inside a quoted cell as "".'
                ) from error
            # Tab-separated text need not quote at all, so here the quote is part of the text.
            yield number, taken[:1], _alone(taken[0], separator)
            put_back.extendleft(reversed(taken[1:]))
            number, taken = number + 1, []


def _alone(line: str, separator: str) -> list[str]:
    """Splits one line. A quote that does not enclose a whole cell of this line is text."""
    mark = re.escape(separator)
    pairs = re.findall(
        f' *"((?:[^"]|"")*)"{mark}|([^{mark}]*){mark}', line.rstrip("\n") + separator
    )
    row = [quoted.replace('""', '"') or bare for quoted, bare in pairs]
    return list(filter(None, row)) if separator == " " else row


def _record_test(rows: Sequence[list[str]]) -> Callable[[list[str], int], bool]:
    """Returns a test of whether a row is like these, in its width and all but one given column."""
    width = collections.Counter(len(row) for row in rows if row).most_common(1)[0][0]
    columns = zip(*(row for row in rows if len(row) == width), strict=True)
    tests = [_cell_test(cells.each(cells.key_of, column).tolist()) for column in columns]

    def is_record(row: list[str], quoted: int) -> bool:
        if len(row) != width:
            return False
        keys = ("" if i == quoted else cells.key_of(cell.strip('" ')) for i, cell in enumerate(row))
        odd = sum(bool(key) and not fits(key) for key, fits in zip(keys, tests, strict=True))
        return odd <= (width - 1) // 3

    return is_record


def _cell_test(keys: list[str]) -> Callable[[str], bool]:
    """Figures stand among figures, anything in free text, and else only the column's values."""
    present = list(filter(None, keys))
    known = set(present)
    if sum(bool(_FIGURE.match(key)) for key in present) > len(present) / 2:
        return lambda key: key in known or bool(_FIGURE.match(key))
    is_free_text = len(known) >= len(present) / 2
    return lambda key: is_free_text or key in known

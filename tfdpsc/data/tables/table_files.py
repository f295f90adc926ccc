"""Reads CSV-like text, Excel, Parquet and DataFrames into rows of tidy cells."""

import codecs
import collections
import dataclasses
import gzip
import io
import itertools
import logging
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tfdpsc.data import cells, limits
from tfdpsc.data.tables import quoting
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# How far down a header, and the evidence for a separator, are looked for.
HEAD_ROWS = 100
# In order of preference: a semicolon file with decimal commas also splits evenly at commas.
_SEPARATORS = "\t;,|"
_MARKED_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FALLBACK = "tfdpsc.windows-1252"


@dataclasses.dataclass(frozen=True, eq=False)
class RawTable:
    """A table before its header is found.

    Attributes:
        where: How messages name it.
        rows: Tidy cells. In text and Excel files this includes titles and the header.
        numbers: Each row's number in messages: its line or its row in the sheet.
        names: Column names, where the format keeps them apart from the rows.
        separator: The separator of a text file.
        facts: What the reader took as public.
        label: The label column, where the format has a usual one.
        class_names: Public names that the data gives its classes.
    """

    where: str
    rows: list[list[str]]
    numbers: Sequence[int]
    names: tuple[str, ...] | None = None
    separator: str | None = None
    facts: tuple[str, ...] = ()
    label: str | None = None
    class_names: tuple[str, ...] | None = None


def read_text(path: Path) -> RawTable:
    """Reads delimited text, plain or gzipped."""
    lines = io.StringIO(_decode(_content(path), path), newline=None).readlines()
    if hint := re.fullmatch(r'"?sep=(.)"?\n', lines[0] if lines else "", re.I):
        separator, lines[0] = hint[1], "\n"
    else:
        separator = _separator(list(itertools.islice(filter(str.strip, lines), HEAD_ROWS)))
    rows, numbers = _tidy_rows(quoting.split_rows(lines, separator, path), str(path))
    facts = ("the file's encoding and separator, and which row is its header",)
    return RawTable(str(path), rows, numbers, separator=separator, facts=facts)


def read_excel(path: Path, sheet: str | None, wanted: Sequence[str]) -> RawTable:
    """Reads the named sheet, the only sheet, or the only one that has a `wanted` column."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(record=True):
            values = openpyxl.load_workbook(file, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(file, read_only=True)
            title = _sheet_title(values, sheet, wanted, path)
            where = f"{path} (sheet {title})"
            rows, numbers = _tidy_rows(_sheet_rows(values[title], formulas[title], where), where)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and zip readers raise.
        raise InputError(
            f"{path} is damaged or is not an Excel workbook ({error}). Save it again as .xlsx."
        ) from error
    width = max(map(len, rows), default=0)
    padded = [row + [""] * (width - len(row)) for row in rows]
    return RawTable(where, padded, numbers, facts=("which row is the sheet's header",))


def read_parquet(path: Path) -> RawTable:
    """Reads a Parquet file."""
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            limits.check_table_size(file.metadata.num_rows, file.metadata.num_columns, str(path))
            frame = file.read().to_pandas(integer_object_nulls=True)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    named_levels = [name for name in frame.index.names if name not in (None, *frame.columns)]
    return from_frame(frame.reset_index(named_levels) if named_levels else frame, str(path))


def from_frame(frame: Any, where: str) -> RawTable:
    """Reads a pandas DataFrame. Its index is not a column."""
    limits.check_table_size(len(frame), len(frame.columns), where)
    columns = [list(map(typed_cell, column.array)) for _, column in frame.items()]
    rows = [list(row) for row in zip(*columns, strict=True)]
    return RawTable(
        where, rows, range(1, len(rows) + 1), names=tuple(cells.texts_of(frame.columns))
    )


def typed_cell(value: Any) -> str:
    """Writes a typed value as a cell that no notation can read another way."""
    text = cells.text_of(value)
    # As text, 1.234 could mean 1234.
    return text + "e0" if text[-4:-3] == "." and not isinstance(value, str | bytes) else text


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as raw:
            if raw.peek(2)[:2] == b"\x1f\x8b":
                content = gzip.GzipFile(fileobj=raw).read(limits.MOST_TABLE_BYTES + 1)
                size = len(content)
            else:
                size = path.stat().st_size
                content = raw.read() if size <= limits.MOST_TABLE_BYTES else b""
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Copy it again.") from error
    if size > limits.MOST_TABLE_BYTES:
        raise InputError(
            f"{path} holds more than {limits.MOST_TABLE_BYTES >> 20} MB of text, the limit for a "
            "table. Use a part of it, or save numeric data as .npz."
        )
    return content


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


def _decode(content: bytes, path: Path) -> str:
    head = content[:4096]
    encoding = next((name for mark, name in _MARKED_ENCODINGS if head.startswith(mark)), None)
    for start, name in ((1, "utf-16-le"), (0, "utf-16-be")):
        if encoding is None and head[start::2].count(0) > max(
            len(head) / 4, 4 * head[1 - start :: 2].count(0)
        ):
            encoding = name
    # Falling back byte by byte keeps one odd record from changing how the others are spelled.
    codecs.register_error(_FALLBACK, _as_windows_1252)
    try:
        text = content.decode(encoding) if encoding else content.decode("utf-8-sig", _FALLBACK)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is cut off or damaged ({error}). Save it again.") from error
    if len(re.findall("[\x01-\x08\x0e-\x1a\x1c-\x1f]", text[:4096])) > len(text[:4096]) / 25:
        raise InputError(
            f"{path} is not in a format that tfdpsc reads. Give CSV, TSV, Parquet, .xlsx, .npz or "
            "TFRecord, or a folder of images or IDX files."
        )
    if encoding is None and _is_another_script(content):
        _LOG.warning("%s seems to be neither UTF-8 nor Windows-1252. Save it as UTF-8.", path)
    return text


def _is_another_script(content: bytes) -> bool:
    """Western text has single accented letters, not runs of them."""
    runs = [] if content.isascii() else re.findall(rb"[\x80-\xff]{4,}", content[: 1 << 20])[:-1]
    return any("\ufffd" in run.decode(errors="replace") for run in runs)


def _separator(head: list[str]) -> str:
    """Returns the separator that gives the most lines one width; a space if only that does."""
    lines = re.sub(r'"[^"]*"', "x", "".join(head)).splitlines()

    def evenness(separator: str | None) -> int:
        widths = collections.Counter(len(line.split(separator)) for line in lines)
        return max((count for width, count in widths.items() if width > 1), default=0)

    best = max(_SEPARATORS, key=evenness)
    return " " if evenness(None) == len(lines) > 4 * evenness(best) else best


def _tidy_rows(
    numbered: Iterable[tuple[int, list[str]]], where: str
) -> tuple[list[list[str]], list[int]]:
    """Tidies cells, keeps one copy of equal ones, and leaves out empty rows."""
    seen: dict[str, str] = {}
    rows, numbers = [], []
    for number, raw in numbered:
        row = [seen.get(cell) or seen.setdefault(cell, cells.tidy(cell)) for cell in raw]
        if any(row):
            rows.append(row)
            numbers.append(number)
            limits.check_table_size(len(rows), len(row), where)
    return rows, numbers


def _sheet_title(book: Any, sheet: str | None, wanted: Sequence[str], path: Path) -> str:
    heads = {}
    for candidate in book.worksheets:
        candidate.reset_dimensions()  # Some programs record a wrong size.
        if sheet is not None and cells.name_key(candidate.title) == cells.name_key(sheet):
            return str(candidate.title)
        head = candidate.iter_rows(max_row=HEAD_ROWS, values_only=True)
        filled = [[cells.name_key(str(v)) for v in row if v is not None] for row in head]
        if candidate.sheet_state == "visible" and any(filled):
            heads[candidate.title] = {key for row in filled if len(row) > 1 for key in row}
    keys = set(map(cells.name_key, wanted))
    fitting = [title for title, head in heads.items() if keys & head] or list(heads)
    if sheet is None and len(fitting) <= 1:
        return str((fitting or book.sheetnames)[0])
    raise InputError(f"{path} has the sheets {book.sheetnames}. Choose one with --sheet.")


def _sheet_rows(values: Any, formulas: Any, where: str) -> Iterator[tuple[int, list[str]]]:
    formulas.reset_dimensions()
    pairs = zip(values.iter_rows(), formulas.iter_rows(), strict=True)
    for number, (row, written) in enumerate(pairs, start=1):
        for cell, source in zip(row, written, strict=True):
            if cell.value is None and source.data_type == "f" and cell.data_type == "n":
                raise InputError(
                    f"{where}, cell {source.coordinate}: the formula has no saved result. Open "
                    "the workbook in a spreadsheet program and save it."
                )
        texts = [typed_cell(cell.value) for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        yield number, texts

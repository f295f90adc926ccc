"""The readers of grids: delimited text with its separator and its quotes, and Excel workbooks."""

import collections
import csv
import dataclasses
import functools
import itertools
import logging
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tfdpsc.data import cells, evidence, limits
from tfdpsc.data.readers.paths import refusing_damage, text_lines
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import CELL_BREAK, HEAD_ROWS, Table, from_rows, typed_cell
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# In order of preference: a semicolon file with decimal commas also splits evenly at commas.
_SEPARATORS = "\t;,|"
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\n', re.I)
_FIGURE = re.compile(r"\W{0,2}\d")
_EVIDENCE_ROWS = 5000
_Merges = dict[int, list[Any]]  # A sheet's merged ranges, by their first row.


def read_text(path: Path, request: ReadRequest) -> Table:
    """Reads CSV, TSV and the like, plain or gzipped."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * limits.LONGEST_ROW))
    lines = text_lines(path, request.encoding)
    head = list(itertools.islice(filter(str.strip, lines()), HEAD_ROWS))
    hint = _SEPARATOR_HINT.fullmatch(next(lines(), ""))
    separator = hint[1] if hint else _separator(head, request.is_one_text, path)
    parser = _Parser(path, lines, separator, skipped=1 if hint else 0)
    table = from_rows(parser.rows(is_guarded=True), str(path), request.scratch)
    facts = ("the file's encoding and separator, and which row is its header",)
    return dataclasses.replace(table, separator=separator, facts=facts)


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


@dataclasses.dataclass
class _Parser:
    """Splits the lines of a text file into cells, but for the first `skipped`.

    A quoted cell may hold line breaks, so two stray quotes make one well-formed cell of all the
    lines between them. The quotes cannot tell that from an honest cell. The lines can: they read as
    records.
    """

    path: Path
    lines: Callable[[], Iterator[str]]
    separator: str
    skipped: int

    def rows(self, is_guarded: bool) -> Iterator[tuple[int, str]]:
        """Yields each row's first line number and its cells, as `from_rows` takes them."""
        lines = itertools.islice(self.lines(), self.skipped, None)
        number, length, separator = self.skipped + 1, 0, self.separator
        taken, put_back = list[str](), collections.deque[str]()
        is_spaced, after_quote = separator == " ", re.compile(f'" +(?={re.escape(separator)}|$)')

        def feed() -> str:
            nonlocal length
            line = put_back.popleft() if put_back else next(lines, "")
            length = len(line) + length * bool(taken)
            taken.append(line.strip(" \n") + "\n" if is_spaced else after_quote.sub('"', line))
            if not line or length > limits.LONGEST_ROW:
                raise csv.Error(f"it is open to the end, or for {limits.LONGEST_ROW:,} characters")
            return taken[-1]

        reader = csv.reader(iter(feed, ""), delimiter=separator, skipinitialspace=True, strict=True)
        while line := put_back.popleft() if put_back else next(lines, ""):
            # A row that opens with a line of no quotes is that line, and needs no parser.
            if '"' not in line and not is_spaced:
                if line != "\n":
                    yield number, line.removesuffix("\n").replace(separator, CELL_BREAK)
                number += 1
                continue
            put_back.appendleft(line)
            taken.clear()
            try:
                row = next(reader)
            except csv.Error as error:
                if separator != "\t":
                    raise InputError(
                        f"{self.path}, row {number}: a quote is not closed where it should be "
                        f'({error}). Close it, and write a quote inside a quoted cell as "".'
                    ) from error
                # Tab-separated text need not quote at all, so here the quote is part of the text.
                put_back.extendleft(filter(None, reversed(taken[1:])))
                row, taken[1:] = self._alone(taken[0]), []
            if len(taken) > 1:
                if is_guarded:
                    self._refuse_stray_quotes(row, taken, number)
                row = [cell.replace("\n", " ") for cell in row]
            if row:
                yield number, CELL_BREAK.join(row)
            number += len(taken)

    def _alone(self, line: str) -> list[str]:
        """Splits one line. A quote that does not enclose a whole cell of this line is text."""
        mark, line = re.escape(self.separator), line.rstrip("\n") + self.separator
        pairs = re.findall(f' *"((?:[^"]|"")*)"{mark}|([^{mark}]*){mark}', line)
        row = [quoted.replace('""', '"') or bare for quoted, bare in pairs]
        return list(filter(None, row)) if self.separator == " " else row

    def _refuse_stray_quotes(self, row: list[str], lines: list[str], number: int) -> None:
        """Refuses lines that are like the records in width, and in all but the quoted column."""
        quoted, tests = next(i for i, cell in enumerate(row) if "\n" in cell), self._cell_tests

        def is_record(line: str) -> bool:
            texts = self._alone(line)
            keys = ("" if i == quoted else cells.key_of(t.strip('" ')) for i, t in enumerate(texts))
            odd = (key and not fits(key) for key, fits in zip(keys, tests, strict=True))
            return len(texts) == len(tests) and sum(map(bool, odd)) <= (len(tests) - 1) // 3

        first, *inner, last = map(is_record, lines)
        if any(inner) or (first and last):
            raise InputError(
                f"{self.path}, rows {number} to {number + len(lines) - 1}: a quote opens in the "
                "first and closes in the last, which makes one cell of lines that look like "
                "records. Remove the stray quotes or, if it is one cell, save the table as "
                "Parquet or .xlsx."
            )

    @functools.cached_property
    def _cell_tests(self) -> list[Callable[[str], bool]]:
        """A `_cell_test` for each column of the first rows."""
        head = itertools.islice(self.rows(is_guarded=False), _EVIDENCE_ROWS)
        rows = [row.split(CELL_BREAK) for _, row in head]
        width = collections.Counter(map(len, rows)).most_common(1)[0][0]
        columns = zip(*(row for row in rows if len(row) == width), strict=True)
        return [_cell_test(cells.each(cells.key_of, column).tolist()) for column in columns]


def _cell_test(keys: list[str]) -> Callable[[str], bool]:
    """Figures stand among figures, anything in free text, and else only the column's values."""
    present = list(filter(None, keys))
    known = set(present)
    if sum(bool(_FIGURE.match(key)) for key in present) > len(present) / 2:
        return lambda key: key in known or bool(_FIGURE.match(key))
    is_free_text = len(known) >= len(present) / 2
    return lambda key: is_free_text or key in known


def read_excel(path: Path, request: ReadRequest) -> Table:
    """Reads a sheet as Excel shows it: the named one, or the only one with a wanted column."""
    import openpyxl

    wanted = request.columns if request.test_only else [request.label or ""]
    # openpyxl passes on whatever its XML and zip readers raise.
    with (
        refusing_damage(path, Exception, kind="an Excel workbook"),
        path.open("rb") as file,
        warnings.catch_warnings(record=True),
    ):
        if sum(part.file_size for part in zipfile.ZipFile(file).filelist) > limits.LARGEST_WORKBOOK:
            raise InputError(
                f"{path} unpacks to more than {limits.LARGEST_WORKBOOK:,} bytes, the limit. Save "
                "the sheet as CSV."
            )
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet = book[_sheet_title(book, request.sheet, wanted, path)]
        where = f"{path} (sheet {sheet.title})"
        hidden, merges = _layout(sheet, where)
        rows = _sheet_rows(sheet, merges if request.version > 1 else {})
        table = from_rows(rows, where, request.scratch)
    if len(hidden_rows := np.intersect1d(hidden, table.numbers[table.rows])):
        problem = f"{where} has {len(hidden_rows):,} hidden rows, such as row {hidden_rows[0]}."
        if request.is_labelled and request.version > 1:
            raise InputError(
                f"{problem} To use them, clear the filter or unhide them. To leave them out, "
                "delete them, or copy the visible rows to a new workbook."
            )
        _LOG.warning("%s They are read too.", problem)
    lengths = np.full_like(table.lengths, len(table.columns))  # A sheet has no short rows.
    return dataclasses.replace(table, lengths=lengths, facts=("which row is the sheet's header",))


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


def _layout(sheet: Any, where: str) -> tuple[list[int], _Merges]:
    """Returns the hidden rows and the merged ranges, which openpyxl omits when it streams."""
    from openpyxl.worksheet.cell_range import CellRange

    hidden, merges, number = [], collections.defaultdict(list), 0
    with sheet._get_source() as source:
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}mergeCell"):
                merge = CellRange(element.attrib["ref"])
                merges[merge.min_row].append(merge)
            elif element.tag.endswith("}row"):
                number = int(element.get("r", number + 1))
                limits.check_table_size(number, 1, where)
                hidden += [number] * (element.get("hidden") in ("1", "true"))
                for cell in element.iterfind("*[{*}f]"):
                    if not cell.findtext("{*}v") and cell.get("t", "n") == "n":
                        raise InputError(
                            f"{where}, cell {cell.get('r')}: the formula has no saved result. Open "
                            "the workbook in a spreadsheet program and save it."
                        )
                element.clear()
    return hidden, merges


def _sheet_rows(sheet: Any, merges: _Merges) -> Iterator[tuple[int, str]]:
    """Yields each row's number and cells. Every cell of a merged range has that range's value."""
    spans: list[tuple[Any, str]] = []
    for number, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        texts = {column: text for column, text in enumerate(map(typed_cell, row), 1) if text}
        spans = [(merge, text) for merge, text in spans if number <= merge.max_row]
        spans += [(m, texts[m.min_col]) for m in merges.get(number, ()) if m.min_col in texts]
        texts |= {merge.min_col: text for merge, text in spans}
        # A title or a note is alone in its row, and stays one cell.
        for merge, text in spans if len(texts) > 1 else ():
            texts |= dict.fromkeys(range(merge.min_col, merge.max_col + 1), text)
        yield number, CELL_BREAK.join(texts.get(i + 1, "") for i in range(max(texts, default=0)))

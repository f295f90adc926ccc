"""The reader of Excel workbooks, which gives a sheet's cells as Excel shows them."""

import collections
import dataclasses
import logging
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from tfdpsc.data import cells, limits
from tfdpsc.data.arrays import Splits
from tfdpsc.data.readers.paths import refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import HEAD_ROWS, from_rows, typed_cell
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_Merges = dict[int, list[Any]]  # The merged ranges, by their first row.


def read_excel(path: Path, request: ReadRequest) -> Splits:
    """Reads the named sheet, the only sheet, or the only one that has a wanted column."""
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
        rows = _rows(sheet, merges if request.version > 1 else {}, where)
        table = from_rows(rows, where, request.scratch)
    if len(hidden_rows := np.intersect1d(hidden, table.numbers[table.ends > 0])):
        problem = f"{where} has {len(hidden_rows):,} hidden rows, such as row {hidden_rows[0]}."
        if request.is_labelled and request.version > 1:
            raise InputError(
                f"{problem} To use them, clear the filter or unhide them. To leave them out, "
                "delete them, or copy the visible rows to a new workbook."
            )
        _LOG.warning("%s They are read too.", problem)
    lengths = np.full_like(table.lengths, len(table.columns))  # A sheet has no short rows.
    facts = ("which row is the sheet's header",)
    return {"all": dataclasses.replace(table, lengths=lengths, facts=facts)}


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


def _rows(sheet: Any, merges: _Merges, where: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's number and cells. Every cell of a merged range has that range's value."""
    spans: list[tuple[Any, str]] = []
    for number, row in enumerate(sheet.iter_rows(values_only=True), start=1):
        texts = dict(filter(lambda pair: pair[1], enumerate(map(typed_cell, row), start=1)))
        limits.check_row_length(sum(map(len, texts.values())), where, number)
        spans = [(merge, text) for merge, text in spans if number <= merge.max_row]
        spans += [(m, texts[m.min_col]) for m in merges.get(number, ()) if m.min_col in texts]
        texts |= {merge.min_col: text for merge, text in spans}
        # A title or a note is alone in its row, and stays one cell.
        for merge, text in spans if len(texts) > 1 else ():
            texts |= dict.fromkeys(range(merge.min_col, merge.max_col + 1), text)
        yield number, [texts.get(column, "") for column in range(1, max(texts, default=1) + 1)]

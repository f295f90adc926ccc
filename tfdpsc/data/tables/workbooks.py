"""Reads one sheet of an Excel workbook."""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.tables import raw_table
from tfdpsc.data.tables.raw_table import HEAD_ROWS, RawTable
from tfdpsc.data.tables.typed_tables import typed_cell
from tfdpsc.errors import InputError


def read_excel(path: Path, sheet: str | None, wanted: Sequence[str], scratch: Path) -> RawTable:
    """Reads the named sheet, the only sheet, or the only one that has a `wanted` column."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings(record=True):
            values = openpyxl.load_workbook(file, read_only=True, data_only=True)
            formulas = openpyxl.load_workbook(file, read_only=True)
            title = _sheet_title(values, sheet, wanted, path)
            where = f"{path} (sheet {title})"
            rows = _sheet_rows(values[title], formulas[title], where)
            table = raw_table.from_rows(rows, where, scratch)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its XML and zip readers raise.
        raise InputError(
            f"{path} is damaged or is not an Excel workbook ({error}). Save it again as .xlsx."
        ) from error
    # A sheet has no short rows.
    lengths = np.full_like(table.lengths, len(table.columns))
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
        yield number, texts or [""]

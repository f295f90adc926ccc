"""Reads JSON Lines: one object a line, whose keys are the columns."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfdpsc.data import cells
from tfdpsc.data.readers import feature_streams
from tfdpsc.data.readers.request import Request
from tfdpsc.data.tables import raw_table, text_files, typed_tables
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")


def read_json_lines(path: Path, request: Request) -> RawTable:
    """Reads the keys that most records have as columns."""
    records = (record for _, record in _records(path, request.encoding))
    names = feature_streams.common_keys(records, str(path), request)
    rows = (
        (number, [typed_tables.typed_cell(record.get(name)) for name in names])
        for number, record in _records(path, request.encoding)
    )
    table = raw_table.from_rows(rows, str(path), request.scratch)
    facts = ("the keys that most records have",)
    return dataclasses.replace(table, names=tuple(cells.texts_of(names)), facts=facts)


def _records(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    with text_files.opened_text(path, encoding or "utf-8") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, row {number} is not a whole JSON object. Of JSON, tfdpsc reads only "
                    "JSON Lines: write one object a line, or save the table as CSV or Parquet."
                )
            yield number, record

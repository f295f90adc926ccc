"""Data past a limit is refused early, whatever its format."""

import gzip
import tracemalloc
import zipfile

import pandas as pd
import pytest
import tensorflow as tf

from tfdpsc.data import cells, limits
from tfdpsc.errors import InputError


@pytest.mark.parametrize(
    ("name", "opening", "piece"),
    [
        ("line.jsonl.gz", b'{"v": [', b"{},"),
        ("cell.csv.gz", b"v,y\n", "é".encode()),
        ("quote.csv.gz", b'v,y\n"', b"a" * 99 + b"\n"),
        ("columns.csv.gz", b"v,y\n", b"," * 9999 + b"\n"),
    ],
    ids=["line", "cell", "quote", "columns"],
)
def test_a_huge_row_takes_little_memory(files, monkeypatch, name, opening, piece):
    monkeypatch.setattr("tfdpsc.data.readers.paths._SAMPLE_BYTES", 1 << 16)
    monkeypatch.setattr(limits, "LONGEST_ROW", 20_000)
    path = files.write(gzip.compress(opening + piece * (20_000_000 // len(piece)), 1), name)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"20,000 characters|The limits are"):
            files.read(path, label="y")
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path),
    "dta": lambda frame, path: frame.to_stata(path, version=118),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_too_many_rows_are_refused_before_any_is_made_cells(files, monkeypatch, suffix):
    path = files.folder / f"data.{suffix}"
    WRITERS[suffix](pd.DataFrame({"v": "two\nlines", "y": ["a", "b"] * 150}), path)
    monkeypatch.setattr(limits, "MOST_RECORDS", 301)
    assert len(files.read(path, label="y").records) == 300
    monkeypatch.setattr(limits, "MOST_RECORDS", 299)
    monkeypatch.setattr(cells, "tidied", lambda texts: pytest.fail("Rows were read."))
    with pytest.raises(InputError, match="limit"):
        files.read(path, label="y")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet", "xlsx"])
def test_a_long_cell_is_refused_in_any_format(files, monkeypatch, suffix):
    monkeypatch.setattr(limits, "LONGEST_ROW", 100)
    path = files.folder / f"data.{suffix}"
    WRITERS[suffix](pd.DataFrame({"v": ["a", "b" * 101], "y": ["a", "b"]}), path)
    with pytest.raises(InputError, match=r"row \d has more than 100 characters"):
        files.read(path, label="y")


def test_a_workbook_is_refused_by_its_unpacked_size(files, monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_WORKBOOK", 1000)
    with zipfile.ZipFile(files.folder / "data.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 1001)
    with pytest.raises(InputError, match="Save the sheet as CSV"):
        files.read(files.folder / "data.xlsx", label="y")


def test_tfrecords_are_counted_before_any_is_parsed(files, monkeypatch):
    monkeypatch.setattr(limits, "MOST_RECORDS", 2)
    with tf.io.TFRecordWriter(path := str(files.folder / "data.tfrecord")) as writer:
        for _ in range(3):
            writer.write(b"no example")
    with pytest.raises(InputError, match="the limit is 2"):
        files.read(path)

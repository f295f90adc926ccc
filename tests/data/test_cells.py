"""The rules for a column give each cell what the rules for one cell give it."""

import json
import mmap
import shutil
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tfdpsc.data import cells, storage
from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import load_records, save_records
from tfdpsc.data.spelling import Conventions
from tfdpsc.data.tables import table
from tfdpsc.errors import InputError

PIECES = [*'0123456789+-.eE x\t\0"\\\x7fé\u0301\u00a0', "inf", "NaN", "N/A", "2024-02-", "29"]


def test_texts_follow_the_rules_for_one_cell():
    generator = np.random.default_rng(0)
    picks = [generator.integers(len(PIECES), size=n) for n in generator.integers(0, 5, 5000)]
    raw = ["".join(PIECES[i] for i in pick) for pick in picks] + [
        "2024-02-29",
        "1e999",
        "+Infinity",
    ]
    column, texts = CellArray(cells.tidied(pa.array(raw))), list(map(cells.tidy, raw))
    assert column.tolist() == texts
    np.testing.assert_array_equal(column.numbers(), list(map(cells.number_of, texts)))
    np.testing.assert_array_equal(column.days(), list(map(cells.day_of, texts)))
    assert column.is_missing().tolist() == list(map(cells.is_missing, texts))
    assert CellArray.of(raw).keys().tolist() == list(map(cells.key_of, raw))
    for part in (slice(7, 900), np.arange(len(raw))[::-3]):  # These inherit the column's shapes.
        np.testing.assert_array_equal(column[part].numbers(), column.numbers()[part])
    rows = [json.dumps([text, text]).encode() for text in texts]
    assert list(cells.json_rows([column, column])) == rows


@pytest.mark.parametrize("separator", ",;")
def test_a_cell_reads_the_same_among_usual_cells_as_beside_an_odd_one(separator):
    usual = ["7", "-0.5", "1.234", "0.234", "1234.567", "1.5e-05", "NA", "-", "", "(none)"]

    def reading(*more):
        column = CellArray.of([*usual, *more])
        conventions = Conventions(separator=separator).having_seen([column], None)
        plain, is_unread = conventions.rewritten(column)
        return conventions.seen, plain.tolist()[: len(usual)], is_unread.tolist()[: len(usual)]

    assert reading() == reading("room 5")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_of_any_size_are_written_as_python_writes_them(dtype):
    generator = np.random.default_rng(0)
    scales = 10.0 ** np.arange(-9, 20)
    values = np.append(generator.normal(size=(200, 1)) * scales, [*scales, -0.0, np.nan, np.inf])
    values = values.astype(dtype)
    assert CellArray(pa.array(values)).tolist() == list(map(cells.text_of, values))


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
def test_a_table_on_disk_reads_like_one_in_memory(files, monkeypatch, name):
    frame = pd.DataFrame({"n": np.arange(300) / 7, "p": [f"{i}%" for i in range(300)]})
    frame["y"] = ["a", "b", None] * 100
    path = files.folder / name
    frame.to_csv(path, index=False) if name == "data.csv" else frame.to_parquet(path)
    expected = files.read(path, label="y").records
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(table, "BLOCK_CELLS", 150)
    train = files.read(path, label="y").records
    assert any(isinstance(train.x[name]._content, mmap.mmap) for name in "pn")
    save_records(train, np.arange(len(train)), files.folder / "saved")
    for records in (train, load_records(files.folder / "saved")):
        assert {n: list(c) for n, c in records.x.items()} == {
            n: list(c) for n, c in expected.x.items()
        }


def test_a_split_that_the_first_release_stored_loads(files):
    files.write('["1.5", ""]\n["Zürich", "b"]\n', "cells.jsonl")
    content = {"format_version": 1, "cells": ["n", "c"], "labels": ["a", "b"]}
    files.write(json.dumps({**content, "groups": None, "names": None}), "records.json")
    records = load_records(files.folder)
    np.testing.assert_array_equal(records.x["n"].numbers(), [1.5, np.nan])
    assert (records.x["c"].tolist(), records.labels.tolist()) == (["Zürich", "b"], ["a", "b"])


def test_a_table_that_the_disk_cannot_hold_is_refused(files, monkeypatch):
    path = files.write([["v", "y"], [1, "a"], [2, "b"]])
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
    with pytest.raises(InputError, match="GB of disk"):
        files.read(path, label="y")

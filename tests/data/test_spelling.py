"""Codes, censored values, labels, dates and encodings, as people have them."""

import json

import numpy as np
import pandas as pd
import pytest

from tfdpsc.data.reading import read
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory, Source
from tfdpsc.data.spelling import UNREADABLE, Spelling
from tfdpsc.errors import InputError


def table(files, values, repeats=1, name="data.csv", **dialect):
    rows = [[value, "ab"[i % 2]] for i, value in enumerate(values * repeats)]
    return files.write([["v", "y"], *rows], name, **dialect)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["250.01", "V57", "428", "414.01", "38.9"], "category"),
        (["02134", "10001", "94110", "60601", "73301"], "category"),
        (["none", "5%", "10%", "low", "20%"], "category"),
        (["<50", ">50", "<50"], "category"),
        (["<5", "12.1", "30.5", "7.7", ">200"], "number"),
        ([*map(str, range(20)), "unknown"], "number"),
    ],
)
def test_noisy_counts_tell_codes_from_numbers(files, discover, values, kind):
    dataset = files.read(table(files, values, 300), label="y")
    assert dataset.declared.columns[0].type is None
    assert discover(dataset, sigma=3.0).columns[0].type == kind


def test_one_code_changes_no_type(files, discover):
    dataset = files.read(table(files, [*map(str, range(600)), "V57"]), label="y")
    assert discover(dataset, sigma=3.0).columns[0].type == "number"


def test_codes_are_pointed_out_and_can_be_declared(files, discover, caplog):
    path = table(files, ["02134", "10001", "1,234", "250.10"], 2)
    files.read(path, label="y", decimal="point")
    assert "'02134' looks like a code" in caplog.text
    dataset = files.read(path, label="y", category_columns=("V",))
    assert discover(dataset).columns[0].categories == ("02134", "1,234", "10001", "250.10")
    assert "which columns are categories" in dataset.public_facts
    for wrong in ("y", "zip"):
        with pytest.raises(InputError, match="--category_columns"):
            files.read(path, label="y", category_columns=(wrong,))


def test_only_types_that_no_value_decides_are_public(files):
    frame = pd.DataFrame({"c": pd.Categorical([1, 2]), "n": [1.5, 2], "b": [True, False]})
    frame = frame.assign(d=pd.to_datetime(["2024-01-01"] * 2), s=["1", "2"], y=["a", "b"])
    frame.assign(c=pd.Categorical(["1", "2"])).to_parquet(files.folder / "data.parquet")
    for dataset, types in (
        (read(InMemory(frame, "y")), ["category", None, None, None, None]),
        (
            files.read(files.folder / "data.parquet", label="y"),
            ["category", "number", "category", "date", None],
        ),
    ):
        assert [column.type for column in dataset.declared.columns] == types
        assert not any(column.categories or column.knots for column in dataset.declared.columns)
        assert any("column types" in fact for fact in dataset.public_facts)


def test_a_censored_value_is_its_bound_and_a_word_rejects_its_row(files, discover, caplog):
    schema = discover(files.read(table(files, ["1,5", "2", "<0,5"], 5, delimiter=";"), label="y"))
    assert not caplog.text
    records = read(InMemory({"v": ["<0,5", "≥ 200", "1.234", "high", ""]}), schema).records
    assert "row 4, column 'v': 'high' is not a number. Such rows are rejected" in caplog.text
    for to_decide, word in ((False, np.nan), (True, UNREADABLE)):
        found = schema.model_inputs(records, to_decide)["v"]
        np.testing.assert_array_equal(found, np.float32([0.5, 200, 1234, word, np.nan]))


def test_a_released_schema_reads_as_it_did():
    columns = [
        {"name": "n", "tensor_name": "n", "type": "number", "knots": [0, 9], "buckets": 1},
        {"name": "d", "tensor_name": "d", "type": "date", "knots": [0, 9], "buckets": 1},
    ]
    schema = Schema.from_json({"kind": "table", "classes": ["a", "b"], "columns": columns})
    records = read(InMemory({"n": ["<5"], "d": ["1/31/55"]}), schema).records
    inputs = schema.model_inputs(records, to_decide=True)
    assert np.isnan(inputs["n"][0])
    assert inputs["d"][0] == "2055-01-31"
    assert schema.to_json()["format_version"] == 1
    assert "spelling" not in schema.to_json()


def test_the_date_order_is_remembered_and_named_as_public(files, discover):
    dataset = files.read(table(files, ["1/31/55", "12/25/29"], 3), label="y")
    assert list(dataset.records.x["v"][:2]) == ["1955-01-31", "2029-12-25"]
    assert "the file's decimal mark and date order" in " ".join(dataset.public_facts)
    stored = json.loads(json.dumps(discover(dataset).to_json()))
    schema = Schema.from_json(stored)
    assert (stored["format_version"], schema.spelling) == (5, Spelling("point", "mdy", (), 2))
    assert read(InMemory({"v": ["01/02/2024"]}), schema).records.x["v"][0] == "2024-01-02"
    other = files.predict(table(files, ["01/02/2024", "13/02/2024"], name="other.csv"), schema)
    assert other.x["v"][0] == "2024-02-01"


def test_dotted_dates_are_day_first_unless_many_records_show_otherwise(files):
    def first(*others):
        return files.accept(table(files, ["02.03.2024", *others]), label="y").records.x["v"][0]

    assert first("04.05.2024") == first("25.12.2024") == "2024-03-02"
    assert first(*["01.31.2024"] * 5) == "2024-02-03"
    for others in (["01.31.2024"], ["01.31.2024"] * 2, ["01.31.2024"] * 9 + ["25.12.2024"]):
        with pytest.raises(InputError, match="--date_order"):
            first(*others)


def test_labels_of_equal_value_merge_aloud_unless_listed_apart(files, discover, caplog):
    spellings = ("250", "250.0", "250,00", "1,000")
    path = files.write([["v", "y"], *enumerate(spellings)])
    assert discover(files.read(path, label="y")).classes == ("250", "1,000")
    assert "250 = 250,00 = 250.0" in caplog.text
    dataset = files.read(path, label="y", classes=spellings)
    assert discover(dataset).label_indices(dataset.records.labels).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", [float, object, "category"])
def test_a_typed_label_is_named_as_it_prints(dtype):
    frame = pd.DataFrame({"v": [1, 2], "y": pd.Series([12.125, 1.5], dtype=dtype)})
    assert read(InMemory(frame, "y")).records.labels.tolist() == ["12.125", "1.5"]


@pytest.mark.parametrize(
    ("encoding", "word"), [("gbk", "健康"), ("shift_jis", "病気です。"), ("cp1254", "sağlıklı")]
)
def test_an_encoding_is_named_or_shown(files, caplog, encoding, word):
    path = files.write("v,y\n" + f"1,{word}\n2,b\n" * 20, encoding=encoding)
    assert files.read(path, label="y", encoding=encoding).records.labels[0] == word
    assert not caplog.text
    try:
        files.read(path, label="y")
        said = caplog.text
    except InputError as error:
        said = str(error)
    assert "Windows-1252" in said
    assert "--encoding" in said
    for wrong, message in (("utf-8", "not all in utf-8"), ("klingon", "is not known")):
        with pytest.raises(InputError, match=message):
            files.read(path, label="y", encoding=wrong)


def test_a_mostly_unknown_column_is_reported(files, discover, caplog):
    schema = discover(files.read(table(files, ["True", "False"]), label="y"))
    read(InMemory({"v": [1, 0, 1]}), schema)
    assert not caplog.text
    read(InMemory({"v": ["ja", "nein", "true"]}), schema)
    assert "does not know 'ja', nor most of this column (2 of 3 cells)" in caplog.text


@pytest.mark.parametrize(
    ("shown", "ambiguous", "contrary"),
    [("13/02/2024", "01/02/2024", "12/31/2024"), ("2.5", "1,100", "1,5")],
)
def test_one_calibration_record_cannot_change_how_the_others_are_read(
    files, discover, tmp_path, shown, ambiguous, contrary
):
    dataset = files.read(table(files, [shown], 20), label="y")

    def from_file(values):
        path = str(table(files, values, name="held.csv"))
        return read(Source(path), dataset.declared, labelled=True, private=True).records

    def from_memory(values):
        return read(InMemory({"v": values}, ["a"] * len(values)), discover(dataset)).records

    for reader in (from_file, from_memory):
        assert reader([ambiguous] * 9).x["v"][0] in ("2024-02-01", "1100")
        with pytest.raises(InputError, match="could mean"):
            reader([ambiguous] * 9 + [contrary])

"""What Stata, SAS, Excel, survey tools, scanners and the Hugging Face hub write."""

import io
import json
from datetime import time
from unittest.mock import MagicMock

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from tfdpsc.components.inputs import MemoryData
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError


def table(files, values, labels="ab"):
    return files.write([["v", "y"], *([v, labels[i % len(labels)]] for i, v in enumerate(values))])


def labelled(files, labels):
    return files.write([["v", "y"], *enumerate(labels)])


CELLS = {
    "07mar2023": "2023-03-07",
    "07mar2023 14:05:00": "2023-03-07 14:05",
    "07MAR2023:14:05:00.000": "2023-03-07 14:05",
    "7MAR23": "2023-03-07",
    "2023/03/07 2:05:00 PM GMT+2": "2023-03-07 14:05",
    "2023/03/07 12:05:00 a.m. EST": "2023-03-07 00:05",
    "Tue, 07 Mar 2023 14:05:00 +0000": "2023-03-07 14:05",
    "Tuesday, March 7th, 2023": "2023-03-07",
    "14:05": "14.05",
    "2:05:30 PM": "14.0530",
    "12:15 am": "0.15",
    "($1,204.50)": "-1204.50",
    "$ (12)": "-12",
    "(12.5%)": "-0.125",
    "1204.50-": "-1204.50",
    "$ -": "0",
    **{text: text for text in ("31feb2023", "1:160", "(none)", "A-", "(555) 123", "Monday")},
}


def test_cells_in_training_and_in_prediction(files, discover):
    path = table(files, CELLS)
    dataset = files.accept(path, label="y")
    assert dataset.records.x["v"].tolist() == list(CELLS.values())
    for kind, cells in (("date", list(CELLS)[:8]), ("number", list(CELLS)[8:16])):
        schema = discover(files.accept(table(files, cells), label="y"))
        assert schema.columns[0].type == kind
        assert read(InMemory({"v": cells}), schema).records.x["v"].tolist() == [
            *map(CELLS.get, cells)
        ]


@pytest.mark.parametrize(
    ("shown", "swayed", "flag"),
    [("(1,5)", "1.234-", "--decimal"), ("13/02/2024 9:00 GMT", "01/02/2024 9:00 GMT", "--date")],
)
def test_one_new_notation_does_not_decide_how_the_others_are_read(files, shown, swayed, flag):
    with pytest.raises(InputError, match=flag):
        files.accept(table(files, [shown, *[swayed] * 30]), label="y")


def test_a_time_of_day_shows_no_decimal_mark(files):
    path = files.write("t;v;y\n" + "9:05;1,5;a\n14:30;1.234;b\n" * 5)
    assert files.accept(path, label="y").records.x["v"][1] == "1234"


def test_a_model_of_the_first_version_reads_as_it_did(files, discover):
    schema = discover(read(Source(table(files, CELLS), label="y"), version=1))
    assert "version" not in schema.to_json()["spelling"]
    assert files.predict(table(files, CELLS), schema).x["v"].tolist() == list(CELLS)


def test_a_frame_is_found_by_its_earlier_key_even_if_it_is_now_refused(files):
    frame = pd.DataFrame({"v": list(CELLS), "y": [["a"], ["b"]] * 11})
    key = MemoryData(read(InMemory(frame, "y")).earlier()).fingerprint()
    assert key[:16] == "e73820a078517ded"
    frame["y"] = [["a"], ["a", "b"]] * 11
    dataset = read(InMemory(frame, "y"))
    assert "multi-label" in dataset.records.doubts[0]
    assert MemoryData(dataset).fingerprint()[:16] == "f49762df7a0803b8"


def test_ticked_codes_are_a_category_with_a_refusal_between_the_readings(files, discover):
    def reading(lists, **options):
        path = table(files, [*["1,4", "2", "4,1", "3"] * 25, *["1,3,4"] * lists], "ab")
        return files.accept(path, label="y", **options)

    assert reading(4).records.x["v"][0] == "1.4"
    with pytest.raises(InputError, match="--category_columns"):
        reading(5)
    for dataset in (reading(5, category_columns=("v",)), reading(8)):
        assert discover(dataset).columns[0].categories == ("1,3,4", "1,4", "2", "3", "4,1")


def test_pairs_of_ticks_are_not_taken_for_decimals(files):
    path = table(files, ["1,4", "2,3", "1,2", "4", "3"] * 10)
    with pytest.raises(InputError, match="--category_columns, or give --decimal=comma"):
        files.read(path, label="y")
    assert files.accept(path, label="y", category_columns=("v",)).records.x["v"][0] == "1,4"
    assert files.accept(path, label="y", decimal="comma").records.x["v"][0] == "1.4"


@pytest.mark.parametrize("form", ["{:.2f} CR", "USD {:.2f}", "R${:.2f}"])
def test_amounts_that_cannot_be_read_are_not_left_as_a_category(files, form):
    amounts = [(form if i % 2 else "{:.2f}").format(i * 1.37) for i in range(100)]
    with pytest.raises(InputError, match=r"is not a number. Write it like 12\.5"):
        files.read(table(files, amounts), label="y")


def test_identifiers_that_differ_only_in_case(files, discover):
    words = ["North", "NORTH", "north", "iPhone12", "iphone12"] * 5
    with pytest.raises(InputError, match="'05ZaBcD' and '05ZaBcd' differ only in case"):
        files.read(table(files, words + ["05ZaBcD", "05ZaBcd"] * 5), label="y")
    dataset = files.read(table(files, words + ["05ZaBcDIAQ", "05ZaBcdIAA"] * 5), label="y")
    assert len(discover(dataset).columns[0].categories) == 4


def workbook(files, rows, merges=(), hidden=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for merge in merges:
        book.active.merge_cells(merge)
    for number in hidden:
        book.active.row_dimensions[number].hidden = True
    book.save(files.folder / "data.xlsx")
    return files.folder / "data.xlsx"


def test_merged_cells_and_times_are_read_as_excel_shows_them(files, discover):
    rows = [["Wards in 2024"], ["ward", "at", "q1", "q2", "y"]]
    rows += [[ward, time(9 + i, 5), i, 7, "ab"[i // 2]] for i, ward in enumerate("NNSS")]
    path = workbook(files, rows, ["A1:E1", "A3:A4", "A5:A6", "E3:E4", "C6:D6"])
    dataset = files.read(path, label="y")
    for records in (dataset.records, files.predict(path, discover(dataset))):
        assert ("".join(records.x["ward"]), "".join(records.labels)) == ("NNSS", "aabb")
        assert "".join(records.x["q2"]) == "7773"
        assert records.x["at"].numbers().tolist() == [9.05, 10.05, 11.05, 12.05]


def test_hidden_rows_are_refused_in_training_and_answered_in_prediction(files, discover, caplog):
    rows = [["v", "y"], *([i, "ab"[i % 2]] for i in range(6))]
    schema = discover(files.read(workbook(files, rows, hidden=[9]), label="y"))
    path = workbook(files, rows, hidden=[3, 5])
    with pytest.raises(InputError, match="2 hidden rows, such as row 3"):
        files.read(path, label="y")
    assert len(files.predict(path, schema)) == 6
    assert "2 hidden rows" in caplog.text


def test_a_surveys_further_headings(files, discover, caplog):
    header, wording = ["Q1", "Q2"], ["Your age", "Would you come back?"]
    ids = ['{"ImportId":"QID1_TEXT"}', '{"ImportId":"QID2"}']
    rows = [[20 + i, "yes" if i % 2 else "no"] for i in range(30)]
    for headings in ([header, wording, ids], [header]):
        path = files.write([*headings, *rows])
        dataset = files.accept(path, label="Q2")
        assert discover(dataset).classes == ("no", "yes")
        assert len(dataset.records) == len(files.predict(path, discover(dataset))) == 30
    assert not caplog.text
    with pytest.raises(InputError, match="delete row 2"):
        files.read(files.write([header, wording, *rows]), label="Q2")
    with pytest.raises(InputError, match="delete rows 2 and 3"):  # No record removes another.
        files.read(files.write([header, rows[0], ids, *rows]), label="Q2")
    assert (
        len(files.read(files.write([header, ["unknown", "no"], *rows]), label="Q2").records) == 31
    )


def test_inputs_that_stand_in_other_rows_than_the_labels(files):
    header = ["id", "event", "age", "y"]
    rows = [row for i in range(9) for row in ([i, "first", 20 + i, ""], [i, "last", "", i % 2])]
    with pytest.raises(InputError, match=r"blank in every labelled row.*: age\. Join"):
        files.read(files.write([header, *rows]), label="y", group_column="id")
    joined = [[i, "first", 20 + i, i % 2] for i in range(9)]
    assert len(files.accept(files.write([header, *joined]), label="y").records) == 9


def test_labels_of_one_value_are_one_class(files, discover, caplog):
    dataset = files.read(labelled(files, ["+1", "1.0", "1", "-1", "−1", "0.50", "0.5"]), label="y")
    assert discover(dataset).label_indices(dataset.records.labels).tolist() == [2, 2, 2, 0, 0, 1, 1]
    assert "+1 = 1 = 1.0" in caplog.text


def test_lists_of_one_label(files, discover):
    rows = [{"v": i, "y": y} for i, y in enumerate([["bad"], ["it's good"], [], [3]])]
    pd.DataFrame(rows[:3]).to_parquet(files.folder / "data.parquet")
    for path in (files.write("\n".join(map(json.dumps, rows)), "a.jsonl"), "data.parquet"):
        labels = files.read(files.folder / path, label="y").records.labels.tolist()
        assert labels == ["bad", "it's good", "", "3"][: len(labels)]


@pytest.mark.parametrize(
    ("labels", "job"),
    [
        (["['a']", "['b']", "['a', 'b']"], "multi-label"),
        (["428", "250", "428;250"], "multi-label"),
        (["a", "b", "c", "a b", "b c", "a c"], "multi-label"),
        ([str(age) for age in range(18, 90)], "regression"),
        ([str(n / 10) for n in range(40)], "regression"),
        (["1", "1,5", "2", "5"], None),
        (["[0,10]", "(10,20]"], None),
        (["Low", "Medium", "High", "Medium High", "Married, apart"], None),
        ([str(n) for n in range(1, 100)], None),
        ([str(n) for n in range(100, 900, 25)], None),
    ],
    ids=lambda value: value[-1] if isinstance(value, list) else "",
)
def test_jobs_that_are_not_done_are_named(files, labels, job):
    path = labelled(files, labels * 3)
    if job:
        with pytest.raises(InputError, match=f"does not do {job}.*--classes"):
            files.read(path, label="y")
    dataset = files.accept(path, label="y", classes=tuple(labels) if job else None)
    assert dataset.records.labels.tolist() == labels * 3


def test_several_label_columns_are_named_as_multi_label(files):
    with pytest.raises(InputError, match="multi-label"):
        files.read(table(files, "12"), label="v,y")


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def hub_split(files, name, labels, **columns):
    features = {"label": {"names": ["bad", "good"], "_type": "ClassLabel"}}
    rows = pa.table({**columns, "label": labels})
    rows = rows.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(rows, files.folder / f"{name}-00000-of-00001.parquet")


def test_a_hub_folder_has_its_class_names_and_tests_on_labels_that_are_shown(files, caplog):
    hub_split(files, "train", [0, 1, -1], v=[1, 2, 3])
    hub_split(files, "test", [-1, -1], v=[6, 7])
    assert files.read(files.folder, label="label").test is None
    hub_split(files, "validation", [1, 0], v=[4, 5])
    dataset = files.read(files.folder, label="label")
    assert dataset.declared.classes == ("bad", "good") and "validation" not in caplog.text
    assert (dataset.records.labels.tolist(), dataset.test.labels[0]) == (
        ["bad", "good", ""],
        "good",
    )


@pytest.mark.parametrize("is_struct", [True, False])
def test_pictures_inside_parquet(files, discover, is_struct):
    pictures = [png(np.full((8, 8), shade, np.uint8)) for shade in (10, 200)]
    cells = [{"bytes": content, "path": None} if is_struct else content for content in pictures]
    for split in ("train", "test"):
        hub_split(files, split, [0, 1], image=cells)
    for options in ({}, {"image_column": "image"}):
        dataset = files.read(files.folder, label="label", **options)
        assert Source(str(files.folder), label="label", **options).fingerprint()
        for part in (dataset.records, dataset.test, files.predict(files.folder, discover(dataset))):
            assert (part.x[:, 0, 0, 0].tolist(), part.labels.tolist()) == (
                [10, 200],
                ["bad", "good"],
            )


def test_pictures_of_16_bits(files, discover):
    def scans(low, high):
        for name in "ab":
            pixels = np.linspace(low, high, 256).reshape(16, 16).astype(np.uint16)
            files.write(png(pixels), f"scans/{name}/1.png")
        return files.folder / "scans"

    assert np.ptp(files.read(scans(0, 65535)).records.x) == 255
    with pytest.raises(InputError, match=r"16 bits.*--pixel_window"):
        files.read(path := scans(1000, 1255))
    dataset = files.read(path, pixel_window=(1000, 1255))
    for records in (dataset.records, files.predict(path, discover(dataset))):
        assert records.x[0].ravel().tolist() == list(range(256))
    with pytest.raises(InputError, match="--pixel_window does not apply"):
        files.read(table(files, "12"), label="y", pixel_window=(0, 1))


def test_stata_with_value_labels_and_missing_codes(files):
    frame = pd.DataFrame({"n": np.int8([1, 77, 3]), "y": [1, 2, 3], "s": ["é", "", "b"]})
    frame["seen"] = pd.to_datetime(["2023-03-07", None, "1950-01-01"])
    labels, path = {"y": {1: "no", 2: "yes", 3: "yes"}}, files.folder / "data.dta"
    frame.to_stata(
        path, write_index=False, version=118, value_labels=labels, convert_dates={"seen": "td"}
    )
    head, rows = path.read_bytes().split(b"<data>")
    path.write_bytes(head + b"<data>" + rows.replace(bytes([77]), bytes([102]), 1))  # The code .a
    dataset = files.read(path, label="y")
    assert dataset.records.labels.tolist() == ["no", "yes", "yes"]
    assert [column.type for column in dataset.declared.columns] == ["number", None, "date"]
    assert [cells.tolist() for cells in dataset.records.x.values()] == [
        ["1", "", "3"],
        ["é", "", "b"],
        ["2023-03-07", "", "1950-01-01"],
    ]
    with pytest.raises(InputError, match="cut off"):
        files.read(files.write(path.read_bytes()[:-300], "cut.dta"), label="y")


def test_sas_is_read_in_chunks_and_a_cut_file_is_refused(files, monkeypatch):
    """No package writes this format, so a frame stands in for what pandas finds in a file."""
    with pytest.raises(InputError, match="not a SAS file"):
        files.read(path := files.write(b"\0" * 300, "data.sas7bdat"), label="y")
    frame = pd.DataFrame({"x": [1.5, np.nan, 3], "y": ["a", "b", "a"]})
    reader = MagicMock(row_count=3)
    reader.__enter__.return_value = reader
    monkeypatch.setattr(pd, "read_sas", lambda *arguments, **options: reader)
    reader.read.side_effect = [frame[:1], frame[1:], frame[:1], frame[1:2]]
    assert files.read(path, label="y").records.x["x"].tolist() == ["1.5", "", "3"]
    with pytest.raises(InputError, match="cut off"):
        files.read(path, label="y")

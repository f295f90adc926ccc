"""Tables and pictures in the files and folders that people have."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError

FRAME = pd.DataFrame({"n": [1.125, 2, 3, 4], "ward": ["A/1", "A/1", "B", "B"], "y": list("abab")})


def picture(files, name, shade=0):
    content = io.BytesIO()
    Image.new("L", (8, 8), shade).save(content, "PNG")
    files.write(content.getvalue(), name)


def test_json_lines_have_the_keys_that_most_records_have(files, caplog):
    rows = [{"n": 1.125, "y": "a", "rare": 1}, {"y": "b", "n": None}, {"n": 3, "y": "a"}]
    dataset = files.read(files.write("\n".join(map(json.dumps, rows)), "data.ndjson"), label="y")
    assert (dataset.declared.file_columns, list(dataset.records.x["n"])) == (
        ("n", "y"),
        ["1.125", "", "3"],
    )
    assert "lack them: rare" in caplog.text
    with pytest.raises(InputError, match="only JSON Lines"):
        files.read(files.write(json.dumps(rows), "data.json"), label="y")


@pytest.mark.parametrize("name", ["plants.arff", "plants.arff.gz", "survey.sav", "x.h5"])
def test_an_unread_format_is_named(files, name):
    with pytest.raises(InputError, match=f"does not read, {name.split('.')[1].upper()}"):
        files.read(files.write("@relation plants\n", name), label="class")


def test_a_folder_of_parquet_parts(files):
    FRAME.to_parquet(files.folder / "parts", partition_cols=["ward"])
    files.write("", "parts/_SUCCESS")
    files.write("", "parts/_temporary/part.parquet")
    train = files.read(files.folder / "parts", label="y").records
    assert {name: list(cells) for name, cells in train.x.items()} == {
        "n": ["1.125", "2", "3", "4"],
        "ward": FRAME["ward"].tolist(),
    }
    FRAME.to_parquet(files.folder / "parts/other.parquet")
    with pytest.raises(InputError, match="differ in their columns"):
        files.read(files.folder / "parts", label="y")


@pytest.mark.parametrize("inside", ["", "data", "data/ward=A", "data/ward=A/new.parquet"])
@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("metadata/00001-5c1f.metadata.json", "Iceberg"),
        ("metadata/v2.gz.metadata.json", "Iceberg"),
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
    ],
)
def test_a_table_that_keeps_outdated_files_is_refused(files, log, kind, inside):
    for name in ("old", "new"):
        files.write(FRAME.to_parquet(), f"lake/data/ward=A/{name}.parquet")
    files.write("{}", "lake/metadata/columns.metadata.json")
    assert len(files.read(files.folder / "lake", label="y").records) == 8
    files.write("{}", f"lake/{log}")
    with pytest.raises(InputError, match=f"{kind} format.*Export"):
        files.read(files.folder / "lake" / inside, label="y")


def test_a_labels_file_that_mixes_encodings_keeps_its_cache_key(files):
    files.write("only hashed", "0.png")
    path = files.write("file,y\n0.png,née\n".encode() + "0.png,é\n".encode("cp1252"))
    assert Source(path, label="y", image_column="file").fingerprint()[:16] == "c25294c2bc9658d2"


def test_parquet_splits_stay_apart_and_a_named_index_is_a_column(files):
    FRAME.rename_axis("id").to_parquet(files.folder / "train-00000.parquet")
    FRAME[:2].rename_axis("id").to_parquet(files.folder / "test-00000.parquet")
    dataset = files.read(files.folder, label="y")
    assert (list(dataset.records.x["id"]), len(dataset.test)) == (list("0123"), 2)


@pytest.mark.parametrize("test", [FRAME[:0], FRAME[["n", "ward"]]], ids=["empty", "unlabelled"])
def test_a_parquet_test_split_with_no_labels_is_passed_over(files, caplog, test):
    FRAME.to_parquet(files.folder / "train.parquet")
    test.to_parquet(files.folder / "test.parquet")
    assert files.read(files.folder, label="y").test is None
    assert "test.parquet has no labels" in caplog.text
    FRAME[:2].to_parquet(files.folder / "validation.parquet")
    assert len(files.read(files.folder, label="y").test) == 2


def test_arrays_in_disguise_are_pointed_out(files, caplog):
    rows = [["y", "pixels"], *([i % 2, " ".join(map(str, range(i, i + 16)))] for i in range(20))]
    with pytest.raises(InputError, match=r"arrays as \.npz"):
        files.read(files.write(rows), label="y")
    read(InMemory(np.zeros((2, 3, 16, 16), np.uint8), [0, 1]))
    assert "channels first" in caplog.text


@pytest.mark.parametrize(
    ("table", "folder", "cell"),
    [
        ("train.csv", "train", "{}.png"),
        ("labels.csv", ".", "{}.png"),
        ("labels.csv", "scans/a", "scans\\a\\{}.png"),
        ("trainLabels.csv", "train", "{}"),
        ("train.csv", "train_images", "{}"),
    ],
)
def test_pictures_listed_in_a_table(files, discover, table, folder, cell):
    for i in range(4):
        picture(files, f"{folder}/{i}.png", 10 * i)
    path = files.write([["y", "file"], *([i % 2, cell.format(3 - i)] for i in range(4))], table)
    dataset = files.read(path, label="y", test_data=path)
    for records in (dataset.records, dataset.test, files.predict(path, discover(dataset))):
        assert (records.x[:, 0, 0, 0].tolist(), "".join(records.labels)) == (
            [30, 20, 10, 0],
            "0101",
        )
    assert "which column names the pictures" in dataset.public_facts
    unlabelled = files.write([["file"], [cell.format(1)], [cell.format(2)]], table)
    assert files.predict(unlabelled, discover(dataset)).x[:, 0, 0, 0].tolist() == [10, 20]


def test_among_other_inputs_the_picture_column_must_be_named(files, caplog):
    rows = [["file", "age", "who", "y"], ["0.png", 30, "p", "a"], ["1.png", 40, "q", "b"]]
    path = files.write(rows)
    assert files.read(path, label="y").declared.kind == "table"
    assert "--image_column=file" in caplog.text
    picture(files, "0.png")
    options = {"label": "y", "image_column": "file", "group_column": "who"}
    with pytest.raises(InputError, match=r"row 3, column 'file': there is no picture '1\.png'"):
        files.read(path, **options)
    picture(files, "1.png")
    assert files.read(path, **options).records.groups.tolist() == ["p", "q"]
    before = Source(path, **options).fingerprint()
    picture(files, "1.png", 9)
    assert Source(path, **options).fingerprint() != before


@pytest.mark.parametrize(
    ("train", "test", "unlabelled"),
    [
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train", "validation", "test"),
        ("xray/Training Set", "xray/Test Set", "xray/new"),
        ("train", None, "unlabelled"),
    ],
)
def test_split_folders_as_they_are_published(files, train, test, unlabelled):
    for name in ("bars", "rows"):
        picture(files, f"set/{train}/{name}/1.png")
        picture(files, f"set/{test or train}/{name}/1.png")
    picture(files, f"set/{unlabelled}/1.png")
    dataset = files.read(files.folder / "set")
    assert dataset.declared.classes == ("bars", "rows")
    assert (
        dataset.test is None if test is None else dataset.test.labels.tolist() == ["bars", "rows"]
    )


def test_class_names_like_those_of_splits_stay_classes(files):
    for name in ("freight_train", "test_tube"):
        picture(files, f"outer/set/{name}/1.png")
    assert files.read(files.folder / "outer/set").declared.classes == ("freight_train", "test_tube")
    with pytest.raises(InputError, match=r"give .*outer/set"):
        files.read(files.folder / "outer")

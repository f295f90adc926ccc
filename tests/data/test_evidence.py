"""No unit moves the data from one accepted reading to another: a refusal lies between them."""

import collections
import io
import itertools
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tfdpsc
from tests import support
from tests.data.test_features import write as write_examples
from tfdpsc.data import splits
from tfdpsc.data.reading import read
from tfdpsc.data.records import save_records
from tfdpsc.data.source import InMemory, Source
from tfdpsc.data.spelling import Conventions
from tfdpsc.errors import InputError

pytestmark = pytest.mark.unchecked


def lines(separator, header="v,w,who,y"):
    def write(files, rows):
        table = [header.split(",")] + [[*cells, who, y] for cells, who, y in rows]
        return files.write(table, delimiter=separator), {"label": "y"}

    return write


def raw_lines(top="", **options):
    def write(files, rows):
        content = b"".join(line % (who.encode(), y.encode()) for line, who, y in rows)
        return files.write(top.encode() + content), options

    return write


def with_categories(files, rows):
    schema = {"columns": {"v": {"type": "category", "categories": ["1234", "7"]}}}
    return lines(",")(files, rows)[0], {
        "label": "y",
        "schema": files.write(json.dumps(schema), "s"),
    }


def json_lines(files, rows):
    records = (json.dumps({**keys, "who": who, "y": y}) for keys, who, y in rows)
    return files.write("\n".join(records), "data.jsonl"), {"label": "y"}


def examples(files, rows):
    records = ({**keys, "who": [who.encode()], "y": [y.encode()]} for keys, who, y in rows)
    return write_examples(files.folder / "data.tfrecord", records), {"label": "y"}


def picture(mode, side):
    content = io.BytesIO()
    Image.new(mode, (side, side), "gray").save(content, "PNG")
    return content.getvalue()


def picture_folders(files, rows):
    for number, (look, who, y) in enumerate(rows):
        files.write(picture(*look), f"set/{y}/{who}/{number:03}.png")
    return files.folder / "set", {}


GROUPS = {picture_folders: "folder"}
# How to write a file; a row that shows nothing; and rows that show one reading or another.
KINDS = {
    "one age": (lines(","), ("7", "7"), [("7", "0.5"), ("7", "0,5")]),
    "commas": (lines(","), ("1,234", "7"), [("7", "0.5"), ("7", "0,5")]),
    "semicolons": (lines(";"), ("1.234", "7"), [("7", "0.5"), ("7", "0,5")]),
    "whole numbers": (lines(";"), ("7", "7"), [("7", "0.5"), ("7", "0,5")]),
    "no dates": (lines(","), ("7", ""), [("7", "13/02/2024"), ("7", "02/13/2024")]),
    "slashes": (lines("\t"), ("01/02/2024", ""), [("", "13/02/2024"), ("", "02/13/2024")]),
    "dots": (lines(";"), ("01.02.2024", ""), [("", "13.02.2024"), ("", "02.13.2024")]),
    "categories": (with_categories, ("1,234", "7"), [("7", "0.5"), ("7", "0,5")]),
    "encodings": (
        raw_lines("v,who,y\n", label="y"),
        b"Berne sur Aar,%s,%s\n",
        ["Genève,%s,%s\n".encode(encoding) for encoding in ("utf-8", "cp1252")],
    ),
    "keys": (json_lines, {"v": 1}, [{"v": 1, "w": 2}]),
    "features": (examples, {"v": [1]}, [{"v": [1], "w": [2]}]),
    "sizes": (picture_folders, ("L", 8), [("L", 9)]),
    "colours": (picture_folders, ("L", 8), [("RGB", 8)]),
}


def reading(files, write, units, is_grouped):
    """Returns all that is public, and each unit's hashed content; None if the data is refused."""
    rows = [(row, f"p{number}", "ab"[number % 2]) for number, own in units for row in own]
    files = type(files)(files.folder / str(len(list(files.folder.iterdir()))))
    path, options = write(files, rows)
    try:
        dataset = files.read(
            path, group_column=GROUPS.get(write, "who") if is_grouped else None, **options
        )
        save_records(dataset.records, [0], files.folder / "stored")
    except InputError:
        return None
    contents = collections.Counter(
        zip(splits._contents(dataset.records), dataset.records.labels, strict=True)
    )
    return (dataset.declared, dataset.public_facts), contents


@pytest.mark.parametrize("is_grouped", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_no_unit_changes_how_the_others_are_read(files, kind, is_grouped):
    """Adds one unit at a time, and compares across two steps, since a replacement is two."""
    write, neutral, telling = KINDS[kind]
    random = np.random.default_rng(0)
    for walk in [[row] * 9 for row in telling] + [telling, telling[::-1]] * (len(telling) > 1):
        units = [(number, [neutral]) for number in range(4)]
        found = [reading(files, write, units, is_grouped)]
        for number, row in enumerate(walk, 4):
            units.append((number, [row] * int(random.integers(6, 12) if is_grouped else 1)))
            found.append(reading(files, write, units, is_grouped))
            for smaller, larger in itertools.combinations(filter(None, found[-3:]), 2):
                assert smaller[0] == larger[0]
                assert smaller[1] <= larger[1]
        # Many units do settle it.
        assert found[-1] or len(walk) < 9


def test_one_record_does_not_choose_the_separator(files):
    rows = "".join(f"{i},5;{i % 2},{i % 3 + 5}\n" for i in range(20))
    assert files.accept(files.write(rows), label="1", decimal="comma").records.x["0"][1] == "1.5"
    with pytest.raises(InputError, match="sep=,"):
        files.accept(files.write(rows + "1,5;1,1;\n"), label="1", decimal="comma")
    assert len(files.accept(files.write("sep=,\n" + rows), label="2").declared.columns) == 2


def test_one_record_does_not_choose_the_header(files):
    def names(full_rows):
        rows = ["Ward,A,,", "v,w,x,y", *["1,a,,4"] * 10, *["1,b,3,4"] * full_rows]
        try:
            return files.accept(
                files.write("\n".join(rows)), label="1", header="yes"
            ).declared.label
        except InputError:
            return None

    found = [label for label, _ in itertools.groupby(map(names, range(1, 30)))]
    assert found == ["A", None, "w"]


def test_one_record_does_not_make_a_record_of_the_header(files):
    assert len(files.accept(files.write("0,1,2\n5,6,0\n7,8,1\n"), label="2").records) == 2
    with pytest.raises(InputError, match="row 2 looks like one"):
        files.accept(files.write("3,3,0\n0,1,2\n5,6,0\n7,8,1\n"), label="2")


def test_no_unit_chooses_the_column_of_pictures(files):
    for name in range(20):
        files.write(picture("L", 8), f"{name}.png")
    rows = [[f"{i}.png", f"{i}.png", f"p{i}", i % 2] for i in range(19)]
    for more in ([], [["0.png", "19.png", "q", 0]]):
        path = files.write([["file", "mask", "who", "y"], *rows, *more])
        assert files.read(path, label="y", drop_columns=("mask", "who")).declared.kind == "image"
    missing = [[f"gone{i}", "q", 0] for i in range(99)]
    path = files.write([["file", "who", "y"], *missing, *([i, f"p{i}", i % 2] for i in range(20))])
    with pytest.raises(InputError, match="no picture 'gone0'"):
        files.read(path, label="y", group_column="who")


def test_one_loose_picture_does_not_make_a_class_of_a_split(files):
    for name in ("train/cat/1", "train/dog/1", "new/1"):
        files.write(picture("L", 8), f"set/{name}.png")
    assert files.read(files.folder / "set").declared.classes == ("cat", "dog")
    files.write(picture("L", 8), "set/train/2.png")
    with pytest.raises(InputError, match="both pictures and folders"):
        files.read(files.folder / "set")


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([np.ones(2, np.uint8), np.ones(2, np.uint8), np.ones(2)], [0, 1, 0]),
        (np.ones((3, 2)), [0, 2, None]),
        (["a", "b", "c"], [0, 2, "unknown"]),
    ],
)
def test_one_item_of_a_list_does_not_convert_the_others(tmp_path, x, y):
    assert not read(InMemory(x[:2], y[:2])).records.doubts
    assert not read(InMemory(np.ones((3, 2)), ["a", "b", np.nan])).records.doubts
    with pytest.raises(InputError, match="mixes types"):
        save_records(read(InMemory(x, y)).records, [0], tmp_path)


@pytest.mark.parametrize(
    ("usual", "ambiguous", "telling"), [("2024-01-31", "1/2/24", "13/2/24"), ("7", "1,234", "1,5")]
)
def test_calibration_data_needs_many_records_to_show_a_notation(
    files, discover, usual, ambiguous, telling
):
    def write(values):
        return files.write([["v", "y"], *zip(values, itertools.cycle("ab"))], delimiter=";")

    dataset = files.read(write([usual] * 9), label="y")

    def from_file(values):
        return read(Source(write(values)), dataset.declared, labelled=True, private=True).records

    def from_memory(values):
        return read(InMemory({"v": values}, ["a"] * len(values)), discover(dataset)).records

    for reader in (from_file, from_memory):
        for values in ([telling] * 3, [ambiguous] + [telling] * 5):
            save_records(reader(values), [0], files.folder / "stored")
        with pytest.raises(InputError, match="Too few records"):
            save_records(reader([ambiguous] * 9 + [telling]), [0], files.folder / "stored")
    assert not files.predict(write([ambiguous, telling]), discover(dataset)).doubts


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("form", ["%d.%m.%Y", "%d/%m/%Y"])
def test_a_small_european_file_needs_no_flag(files, form, encoding):
    random = np.random.default_rng(0)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 700, 30), "D")
    frame = pd.DataFrame({"Größe": random.normal(2, 1, 30).round(3), "Tag": days, "y": [0, 1] * 15})
    frame["Preis"] = random.normal(1500, 500, 30).round(2)
    text = frame.to_csv(index=False, sep=";", decimal=",", date_format=form)
    x = files.accept(files.write(text, encoding=encoding), label="y").records.x
    np.testing.assert_array_equal(x["Größe"].numbers(), frame["Größe"])
    assert x["Tag"].tolist() == days.strftime("%Y-%m-%d").tolist()


SCHEMA = {"classes": ["a", "b"], "columns": {"age": {"type": "number", "range": [0, 100]}}}


@pytest.mark.slow
def test_one_age_with_a_fraction_leaves_no_trace_in_the_export(files):
    """Only the weights and the threshold may differ, and the graph's texts hold neither."""
    from tensorflow.core.protobuf import saved_model_pb2

    def texts_of_export(name, last_age):
        rows = [[age, "ab"[age > 50]] for age in [*range(90)] * 17]
        data = files.write([["age", "y"], *rows, [last_age, "a"]], f"{name}.csv")
        schema, out = files.write(json.dumps(SCHEMA), "schema.json"), files.folder / name
        flags = {"label": "y", "schema": schema, "steps": 20, "insecure_seed": 1, "epsilon": 8}
        assert support.tfdpsc("run", data=data, output_dir=out, group_column="none", **flags) == 0
        (path,) = out.glob("serving/*/saved_model.pb")
        graph = saved_model_pb2.SavedModel.FromString(path.read_bytes()).meta_graphs[0].graph_def
        nodes = [node for function in graph.library.function for node in function.node_def]
        patterns = [node.attr["pattern"].s for node in nodes if "Regex" in node.op]
        return collections.Counter(patterns), (path.parent / "assets.extra/schema.json").read_text()

    assert texts_of_export("whole", "7") == texts_of_export("infant", "0.5")


@pytest.mark.slow
def test_a_frame_in_doubt_is_refused_unless_its_run_is_finished(tmp_path, monkeypatch):
    frame = pd.DataFrame({"age": ["1,234", "61"] * 300 + ["1,5"], "y": ["a", "b"] * 300 + ["a"]})

    def fit():
        tfdpsc.fit(None, frame, "y", schema=SCHEMA, epsilon=8, steps=2, output_dir=tmp_path)
        return support.spends(tmp_path)

    with pytest.raises(InputError, match="Too few records show"):
        fit()
    assert not support.spends(tmp_path)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Conventions, "doubts", lambda *_, **__: ())
        paid = fit()
    assert fit() == paid != []

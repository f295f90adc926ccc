import csv
import gzip
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tfdpsc.data import limits, spelling
from tfdpsc.data.cells import CellArray
from tfdpsc.data.draft import draft_schema
from tfdpsc.data.reading import read
from tfdpsc.data.records import load_records, save_records
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError

HEADER = ["age", "net pay", "seen", "city", "outcome"]
ROWS = [
    ["35", "1234.5", "2023-02-01", "Zürich", "Well"],
    ["", "4.857", "2023-03-25", "São Paulo", "Sick"],
    ["61", "-0.25", "2022-12-31", "Zürich", "Well"],
]
PLAIN = "age,net pay,seen,city,outcome\n" + "".join(",".join(row) + "\n" for row in ROWS)
FRAME = pd.DataFrame(
    {
        "age": pd.array([35, None, 61], dtype="Int64"),
        "net pay": np.array([1234.5, 4.857, -0.25], dtype=np.float32),
        "seen": pd.to_datetime([row[2] for row in ROWS]),
        "city": pd.Categorical([row[3] for row in ROWS]),
        "outcome": [row[4] for row in ROWS],
    }
)
FORMS = {
    "plain": PLAIN.encode(),
    "gzip": gzip.compress(PLAIN.encode()),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": PLAIN.encode("utf-16-le"),
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "spaces": PLAIN.replace(",", " , "),
    "titles": "Report,,,,\nExported,2024-01-01\n,,,,\n" + PLAIN,
    "empty rows": PLAIN.replace("\n", "\n\n") + ",,,,\n",
    "totals": PLAIN + "Total,1239.107,,,\n",
    "units": PLAIN.replace("outcome\n", "outcome\nyears,EUR,,,\n"),
    "repeated header": PLAIN.replace("Sick\n", "Sick\nage,net pay,seen,city,outcome\n"),
    "index": FRAME.to_csv(),
    "quoted": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL, sep="|"),
    "aligned quotes": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL).replace(",", " , "),
    "blanks": FRAME.to_csv(index=False, na_rep="NA", sep=" ").replace(" 2", "   2"),
    "r": FRAME.to_csv(sep=" ", na_rep="NA", index_label=False),
    "missing": PLAIN.replace("\n,", "\n?,"),
    "german": "sep=;\nage;net pay;seen;city;outcome\n35;1.234,5;01.02.2023;Zürich;Well\n"
    "NA;4,857;25.03.2023;São Paulo;Sick\n61;-0,25;31.12.2022;Zürich;Well.\n",
    "american": 'age,net pay,seen,city,outcome\n35,"$1,234.50",2/1/2023,Zürich,Well\n'
    ",4.857,3/25/2023,São Paulo,Sick\n61,-25%,31 Dec 2022,Zürich,Well\n",
}


@pytest.fixture
def schema(files, discover):
    return discover(files.read(files.write(PLAIN, "plain.csv"), label="outcome"))


def assert_is_the_table(schema, records):
    inputs = schema.model_inputs(records)
    np.testing.assert_array_equal(inputs["age"], [35, np.nan, 61])
    np.testing.assert_array_equal(inputs["net_pay"], np.float32([1234.5, 4.857, -0.25]))
    assert inputs["seen"].tolist() == ["2023-02-01", "2023-03-25", "2022-12-31"]
    assert inputs["city"].tolist() == ["Zürich", "São Paulo", "Zürich"]
    assert records.labels is None or records.labels.tolist() == ["Well", "Sick", "Well"]


@pytest.mark.parametrize("form", FORMS)
def test_text_as_people_save_it(files, schema, form):
    path = files.write(FORMS[form])
    dataset = files.read(path, label=" Outcome")
    assert list(dataset.records.x) == HEADER[:-1]
    assert_is_the_table(schema, dataset.records)
    # Prediction leaves no row out.
    rows = {"totals": slice(-1), "units": slice(1, None)}.get(form, slice(None))
    assert_is_the_table(schema, files.predict(path, schema).take(rows))


def test_parquet_excel_and_frames(files, schema):
    FRAME.to_parquet(files.folder / "data.parquet")
    with pd.ExcelWriter(files.folder / "data.xlsx") as book:
        pd.DataFrame({"Notes": ["See the next sheet"]}).to_excel(book, sheet_name="About")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
    for name in ("data.parquet", "data.xlsx"):
        assert_is_the_table(schema, files.read(files.folder / name, label="outcome").records)
        assert_is_the_table(schema, files.predict(files.folder / name, schema))
    assert_is_the_table(schema, read(InMemory(FRAME, "outcome")).records)
    assert_is_the_table(schema, read(InMemory(FRAME[HEADER[:-1]], FRAME["outcome"])).records)
    assert_is_the_table(schema, read(InMemory(FRAME[HEADER[-2::-1]]), schema).records)
    save_records(read(InMemory(FRAME, "outcome")).records, np.arange(3), files.folder / "saved")
    assert_is_the_table(schema, load_records(files.folder / "saved"))


def test_a_formula_without_a_result_is_refused(files):
    book = openpyxl.Workbook()
    for row in (["a", "y"], [1, "no"], ["=A2+1", "yes"]):
        book.active.append(row)
    book.save(files.folder / "data.xlsx")
    with pytest.raises(InputError, match="cell A3"):
        files.read(files.folder / "data.xlsx", label="y")


def test_prediction_takes_columns_in_any_order_and_spelling(files, schema):
    rows = [["CITY", "Seen", "Net_Pay", "age ", "extra"], *([*row[-2::-1], "x"] for row in ROWS)]
    records = files.predict(files.write(rows), schema)
    assert records.labels is None
    assert_is_the_table(schema, records)
    with pytest.raises(InputError, match="no column 'city'"):
        files.predict(files.write([row[1:] for row in rows]), schema)
    with pytest.raises(InputError, match="--header=no"):
        files.predict(files.write(ROWS), schema)
    assert_is_the_table(schema, files.predict(files.write(ROWS), schema, header="no"))


def test_no_header_with_a_commented_test_file(files, discover):
    train = files.write("1, 0, 2, <=50K\n3, ?, 1, >50K\n")
    test = files.write("|1x3 Cross validator\n2, 1, 0, >50K.\n\n", "test.csv")
    dataset = files.read(train, test_data=test, label="3")
    assert dataset.records.x["0"].tolist() == ["1", "3"]
    assert dataset.test.labels.tolist() == [">50K"]
    unlabelled = files.predict(files.write("1, 0, 2\n5, 6, 7\n"), discover(dataset))
    assert unlabelled.x["2"].tolist() == ["2", "7"]


@pytest.mark.parametrize(
    ("content", "label", "header"),
    [
        ("Ann,flu,yes\nBob,mumps,no\nCy,gout,yes\n", "yes", None),
        ("Ann,31,Ward,rare\nBob,45,Home,no\nCy,50,Home,yes\n", "rare", None),
        ("Ann,31,no\nBob,old,rare\nCy,50,no\nDi,51,yes\n", "rare", "yes"),
        ("1,5,9,rare\n2,3,4,no\n3,4,5,yes\n", "rare", None),
        ("Ann,31,no\nBob,45,yes\n", "outcome", None),
        ("Ann,31,no\nBob,45,yes\n", None, None),
    ],
)
def test_a_record_never_becomes_the_header(files, content, label, header):
    with pytest.raises(InputError, match="--label"):
        files.read(files.write(content), label=label, header=header)


def test_a_position_is_not_looked_for_among_the_cells(files):
    dataset = files.read(files.write("Ann,2,no\nBob,45,yes\n"), label="2")
    assert (list(dataset.records.x), len(dataset.records)) == (["0", "1"], 2)
    with pytest.raises(InputError, match="looks like one"):
        files.read(files.write(PLAIN), label="4")
    assert files.read(files.write(PLAIN), label="4", header="yes").declared.label == "outcome"


@pytest.mark.parametrize(
    ("cell", "option", "value"),
    [
        ("1,234", {"decimal": "point"}, "1234"),
        ("1,234", {"decimal": "comma"}, "1.234"),
        ("1.234", {"decimal": "comma"}, "1234"),
        ("01/02/2024", {"date_order": "dmy"}, "2024-02-01"),
        ("1/2/24 1:05 PM", {"date_order": "mdy"}, "2024-01-02 13:05"),
    ],
)
def test_ambiguous_cells_need_an_option(files, cell, option, value):
    path = files.write(f"v;y\n{cell};a\n;b\n")
    with pytest.raises(InputError, match=f"row 2, column 'v'.*--{next(iter(option))}"):
        files.read(path, label="y")
    assert files.read(path, label="y", **option).records.x["v"][0] == value


@pytest.mark.parametrize("cell", ["1.2.3", "10-20", "1,2,3", "31/02/2024", "5 Apples 20", "1_000"])
def test_other_text_is_left_alone(cell):
    conventions = spelling.Conventions()
    assert conventions.plain(CellArray.of([cell]), str)[0] == cell


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no rows"),
        ("a,outcome\n", {}, "no rows of data"),
        (PLAIN[:-12], {}, "row 4 has 4 cells"),
        (PLAIN.replace("São Paulo", "São Paulo, SP"), {}, "row 3 has 6 cells"),
        (PLAIN.replace("São", '"São'), {}, "row 3: a quote"),
        (PLAIN.replace("Sick", "WELL"), {}, "only one class"),
        (PLAIN.replace("seen", "age"), {}, "two columns named 'age'"),
        ("a,outcome\n1,0\n2,1\n3,1\nTotal,2\n", {}, "row 5 looks like a row of totals"),
        (FORMS["gzip"][:-10], {}, "cut off"),
        (bytes(range(256)) * 4, {}, "not text in Unicode"),
        (PLAIN, {"drop_columns": ("name",)}, "no column 'name'"),
        (PLAIN, {"classes": ("no", "yes")}, "not among the classes"),
        (PLAIN, {"group_column": "age"}, "row 3, column 'age' is empty"),
        ("w,outcome\n" + "".join(f"{i} kg,{i % 2}\n" for i in range(20)), {}, "with a unit"),
    ],
    ids=lambda value: value if isinstance(value, str) and "," not in value else "",
)
def test_bad_tables(files, content, options, message):
    with pytest.raises(InputError, match=message):
        files.read(files.write(content), label="outcome", **options)


def test_a_declared_class_may_look_like_a_missing_value(files):
    path = files.write("2019,2020,region\n1,2,NA\n3,4,EU\n")
    assert files.read(path, label="region", classes=("NA", "EU")).records.labels[0] == "NA"


def test_lists_of_numbers_are_not_taken_for_categories():
    with pytest.raises(InputError, match=r"column 'v': .* holds a list"):
        read(InMemory({"v": list(np.arange(40.0).reshape(20, 2))}, [0, 1] * 10))


def test_an_encoding_that_is_not_unicode_is_reported(files, caplog):
    files.read(files.write("a,y\n東京,u\n大阪,v\n"), label="y")
    assert not caplog.text
    files.read(files.write(FORMS["windows"]), label="outcome")
    assert "read as Windows-1252" in caplog.text


def test_size_limits(files, monkeypatch):
    monkeypatch.setattr(limits, "MOST_CELLS", 12)
    with pytest.raises(InputError, match="at least 4 rows"):
        files.read(files.write(PLAIN), label="outcome")
    with pytest.raises(InputError, match="The limits are"):
        files.read(files.write(FORMS["gzip"]), label="outcome")


def test_text_among_numbers_is_reported_with_its_place(files, caplog):
    path = files.write(PLAIN.replace("4.857", "about 5"))
    files.read(path, label="outcome")
    assert "row 3, column 'net pay': 'about 5' is not a number" in caplog.text
    declared = files.write(json.dumps({"columns": {"net pay": {"type": "number"}}}), "schema.json")
    with pytest.raises(InputError, match="row 3, column 'net pay'"):
        files.read(path, label="outcome", schema=declared)


def test_people_and_dropped_columns_are_not_inputs(files):
    path = files.write("who,name,v,y\nP1,a,1,no\n p1,b,2,yes\n7.0,c,3,no\n7,d,4,no\n")
    train = files.read(path, label="y", group_column="WHO", drop_columns=("Name",)).records
    assert (list(train.x), train.groups.tolist()) == (["v"], ["p1", "p1", "7", "7"])


def test_a_draft_is_a_complete_schema_without_rare_values(files, discover):
    rows = [[f"id{i}", *ROWS[i % 3]] for i in range(30)] + [["id", "1", "1", "", "Bern", "Well"]]
    path = files.write([["id", *HEADER], *rows])
    draft = draft_schema(Source(path, label="outcome"))
    assert draft["columns"]["id"] == {"type": "ignore"}
    assert draft["columns"]["city"]["categories"] == ["são paulo", "zürich"]
    dataset = files.read(path, schema=files.write(json.dumps(draft), "schema.json"))
    assert not dataset.declared.needs_discovery
    assert [c.type for c in discover(dataset).columns] == ["number", "number", "date", "category"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ('{"format_version": 2}', "Upgrade"),
        ('{"colums": {}}', "colums"),
        ('{"columns": {"age": {"type": "float"}}}', "must be one of"),
        ('{"columns": {"age": {"type": "number", "range": [9, 1]}}}', "rising"),
        ('{"columns": {"age": {"type": "number", "range": [0, NaN]}}}', r"Write \[0, 100\]"),
        ('{"columns": {"age": {"type": "category", "categories": "a"}}}', "must be a list"),
        ('{"columns": {"height": {"type": "number"}}}', "no column 'height'"),
    ],
)
def test_bad_schema_files(files, content, message):
    with pytest.raises(InputError, match=message):
        files.read(files.write(PLAIN), label="outcome", schema=files.write(content, "s.json"))


def test_a_model_trained_on_labels_beside_a_table_takes_a_held_out_file(files, discover):
    schema = discover(read(InMemory({"v": [1, 2, 3]}, ["a", "b", "a"])))
    path = files.write([["v", "y"], [4, "b"], [5, ""]])
    held_out = read(Source(path, label="y"), schema, labelled=True, private=True)
    assert (held_out.records.labels.tolist(), held_out.left_out) == (["b"], 1)
    with pytest.raises(InputError, match="--label"):
        read(Source(path), schema, labelled=True)

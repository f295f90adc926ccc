import json
import math
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tfdpsc.data import noisy_schema
from tfdpsc.data.cells import MOST_CHARACTERS
from tfdpsc.data.draft import draft_schema
from tfdpsc.data.reading import read
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError
from tfdpsc.models.layers import table_encoder
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness

ROWS = 1200
RANDOM = np.random.default_rng(0)
LABELS = np.resize(["a", "b"], ROWS)
PROSE = Column("note", "note", "text").synthetic(ROWS, RANDOM)
ODD = ["NA", "007", "1,234", "01/02/2024", 'He said "no", twice', "null", "5 kg"]


def words(count, letters="abcdefghijklmnop", length=5, space=" "):
    picks = RANDOM.choice(list(letters), (ROWS, count, length))
    return [space.join(map("".join, row)) for row in picks]


def features(*texts):
    return table_encoder.hashed_ngrams(np.array(texts, object)).numpy() / table_encoder.TEXT_NORM


def likeness(one, other):
    first, second = features(one, other)
    return first @ second


@pytest.mark.parametrize("how", ["flag", "schema"])
def test_declared_text_is_kept_as_written_and_needs_no_discovery(files, discover, how):
    cells = [*ODD, "two\nlines", "x" * 200_000]
    path = files.write([["note", "y"], *zip(cells, LABELS, strict=False)])
    declaration = files.write('{"columns": {"note": {"type": "text"}}}', "schema.json")
    options = {"text_columns": ("note",)} if how == "flag" else {"schema": declaration}
    dataset = files.read(path, label="y", classes=("a", "b"), **options)
    assert not dataset.declared.needs_discovery
    schema = discover(dataset)
    for records in (dataset.records, files.predict(path, schema)):
        assert schema.model_inputs(records)["note"].tolist() == [*ODD, "two lines", cells[-1]]
    stored = json.loads(json.dumps(schema.to_json()))
    assert (stored["format_version"], Schema.from_json(stored)) == (5, schema)


def test_a_column_has_one_declared_type(files):
    path = files.write([["note", "y"], *zip(ODD, LABELS, strict=False)])
    with pytest.raises(InputError, match="is in --text_columns, but"):
        files.read(path, label="y", text_columns=("note",), category_columns=("note",))
    with pytest.raises(InputError, match="Correct --text_columns"):
        files.read(path, label="y", text_columns=("nope",))


@pytest.mark.parametrize(
    "form",
    [list, np.array, pd.Series, lambda x: np.array(x)[:, None], lambda x: [t.encode() for t in x]],
)
def test_strings_in_python_are_one_text_column(discover, form):
    schema = discover(read(InMemory(form(ODD), LABELS[: len(ODD)])))
    assert [(c.name, c.type) for c in schema.columns] == [("text", "text")]
    assert read(InMemory(form(ODD)), schema).records.x["text"].tolist() == ODD


def test_integer_and_one_hot_labels_beside_strings_are_indices(discover):
    y = np.resize([0, 2], ROWS)
    assert discover(read(InMemory(PROSE, y)), 2.0).classes == ("0", "1", "2")
    assert read(InMemory(PROSE, np.eye(3)[y])).declared.classes == ("0", "1", "2")
    named = read(InMemory(PROSE, np.eye(3)[y], classes=[10, 20, 30]))
    assert named.records.labels[:2].tolist() == ["10", "30"]


def test_bad_texts_in_python_harm_no_other_row():
    dataset = read(InMemory([None, math.nan, b"a\xff", "a\ud83d", "é"], LABELS[:5]))
    assert dataset.records.x["text"].tolist() == ["", "", "a\ufffd", "a\ufffd", "é"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_badly_encoded_text_in_a_file_is_refused_or_harms_no_other_row(files, name):
    rows = list(
        zip(["café".encode(), b"bad \x81", "你好".encode()], [b"a", b"b", b"a"], strict=True)
    )
    lines = {"a.csv": b"%s,%s\n", "a.jsonl": b'{"t": "%s", "y": "%s"}\n'}.get(name, b"%s%s")
    path = files.write(b"t,y\n" * (name == "a.csv") + b"".join(lines % row for row in rows), name)
    if name == "a.parquet":
        columns = [pa.array(column).view(pa.string()) for column in zip(*rows, strict=True)]
        parquet.write_table(pa.table(columns, ["t", "y"]), path)
        found = files.read(path, label="y", text_columns=("t",)).records.x["t"]
        assert found.tolist() == ["café", "bad \ufffd", "你好"]
    else:
        with pytest.raises(InputError, match="--encoding"):
            files.read(path, label="y", text_columns=("t",))


def test_a_file_of_one_text_a_line_needs_no_quotes(files, discover):
    schema = discover(read(InMemory(ODD, LABELS[: len(ODD)])))
    lines = ["Hello, you", "a; b", '"Stop" he said', "plain words"]
    path = files.write("\n".join(["text", *lines]), "messages.txt")
    assert files.predict(path, schema).x["text"].tolist() == lines


@pytest.mark.parametrize("sigma", [0.0, 2.0, 8.0])
@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (PROSE, "text"),
        (np.where(RANDOM.random(ROWS) < 0.6, "", PROSE), "text"),
        (words(1, "我你他的是不了在有", 12), "text"),
        (RANDOM.choice(words(8)[:4], ROWS), "category"),
        (words(2), "category"),
        (words(5, "abcdef0123456789", 4, "-"), "category"),
        ([f"AB{n} C{n} D{n} E{n} F{n}" for n in range(ROWS)], "category"),
        (np.where(RANDOM.random(ROWS) < 0.9, "fine", PROSE), "category"),
    ],
    ids=["prose", "sparse", "chinese", "long answers", "names", "ids", "codes", "few remarks"],
)
def test_discovery_tells_text_from_categories(discover, values, kind, sigma):
    (column,) = discover(read(InMemory({"x": values}, LABELS)), sigma).columns
    assert column.type == kind


def test_long_answers_keep_their_shares_and_a_declared_category_stays_one(discover):
    answers = np.resize(["I do not agree at all", "I do not agree at all", "yes", ""], ROWS)
    assert discover(read(InMemory({"x": answers}, LABELS))).columns[0].means == (
        0.5,
        0.25,
        0.25,
    )
    declared = read(InMemory({"x": PROSE}, LABELS, schema={"columns": {"x": {"type": "category"}}}))
    assert discover(declared).columns[0].type == "category"


class Noting(GaussianBudget):
    """Notes the exact counts of the common keys' release, and can be made to release nothing."""

    def __init__(self, is_silent=False):
        super().__init__(2.0, 5e-8, Randomness("noting"))
        self.is_silent = is_silent

    def frequent(self, counts, share):
        self.counts = counts
        return {} if self.is_silent else super().frequent(counts, share)


def discovered(values, budget):
    dataset = read(InMemory({"x": values}, np.resize(LABELS, len(values)), classes="ab"))
    schema = noisy_schema.discover_schema(
        dataset.records, dataset.declared, budget, ROWS, Randomness()
    )
    return schema.columns[0]


@pytest.mark.parametrize("others", [list(PROSE), ["red"] * ROWS], ids=["prose", "no prose"])
@pytest.mark.parametrize("cell", ["a secret of my own", "secret", "\n"])
def test_a_record_moves_the_search_for_text_by_one_and_adds_one_key(others, cell):
    before, after = Noting(), Noting()
    discovered(others, before)
    discovered([*others, cell], after)
    moves = [count - before.counts.get(key, 0) for key, count in after.counts.items()]
    assert np.linalg.norm(moves) == pytest.approx(1)
    present = [{key for key, n in own.counts.items() if n > 0} for own in (before, after)]
    assert len(present[1] - present[0]) <= 1


def test_text_is_found_from_the_release_alone():
    assert discovered(PROSE, Noting()).type == "text"
    assert discovered(PROSE, Noting(is_silent=True)).type == "category"


def test_the_draft_names_text_and_holds_none_of_it(files):
    path = files.write([["note", "y"], *zip(PROSE[:150], LABELS, strict=False)])
    assert draft_schema(Source(path, label="y"))["columns"] == {"note": {"type": "text"}}


def test_each_text_has_a_bounded_norm_and_no_say_in_other_rows():
    texts = [
        "ab",
        "",
        "c",
        b"\xff\xfe\xe4",
        "\0 \0",
        "spam " * 50_000,
        "你好",
        "d e",
        "\u0301",
        "f",
    ]
    together = features(*texts)
    np.testing.assert_allclose(together, [features(text)[0] for text in texts], atol=1e-6)
    norms = np.linalg.norm(together, axis=1)
    has_terms = [text not in ("", "\0 \0", "\u0301") for text in texts]
    np.testing.assert_allclose(norms, has_terms, atol=1e-5)


def test_case_accents_spacing_and_what_is_past_the_limit_make_no_difference():
    decomposed = unicodedata.normalize("NFD", "café ёж it’s")
    for variant in ("CAFÉ ЁЖ IT'S", " ｃａｆｅ\n еж\u00a0it's", decomposed):
        assert likeness("cafe еж it's", variant) == pytest.approx(1)
    long = "ж" * (MOST_CHARACTERS - 2)
    assert likeness(f"{long} ab", f"{long} ac") == pytest.approx(1)
    assert likeness(f"{long} a", f"{long} b") < 0.9999


@pytest.mark.parametrize(
    ("text", "near", "far"),
    [
        ("transferred", "transfers", "cancelled"),
        ("我的卡丢了", "信用卡丢了怎么办", "今天天气很好"),
        ("บัตรเครดิตหาย", "ฉันทำบัตรเครดิตตก", "วันนี้อากาศดี"),
        ("07123456789", "07999888111", "12"),
    ],
)
def test_texts_that_share_parts_are_near_in_any_script(text, near, far):
    assert likeness(text, near) > 0.25 > 0.1 > likeness(text, far)


def test_word_order_counts():
    assert 0.5 < likeness("good not bad", "bad not good") < 0.99


def test_the_features_that_stored_weights_belong_to_stay_as_they_are():
    (row,) = features("Né 你好 42!")
    assert (np.flatnonzero(row) * np.sign(row[row != 0])).tolist() == [
        *(-1, 217, -531, 600, -774, -1175, -2106, 2784, -3417, -3461, -3480)
    ]


def test_text_comes_after_the_other_columns_and_leaves_them_as_they_were(discover):
    table = {"note": PROSE, "age": np.arange(ROWS) % 70, "more": PROSE[::-1]}
    dataset, plain = (read(InMemory(x, LABELS)) for x in (table, {"age": table["age"]}))
    both, alone = (
        TableEncoder(schema := discover(own))(schema.model_inputs(own.records.take(slice(5))))
        for own in (dataset, plain)
    )
    texts = [table_encoder.TEXT_NORM * features(*table[name][:5]) for name in ("note", "more")]
    np.testing.assert_allclose(both, np.hstack([alone, *texts]), atol=1e-5)

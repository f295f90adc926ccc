"""The serving graph reads a cell as the readers of files do."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tfdpsc.data.cells import CellArray
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.spelling import UNREADABLE, Conventions, Spelling
from tfdpsc.models.layers import cell_parsing

FORMS = ("{d}/{m}/{y}", "{m}-{d}-{y}", "{d}.{m}.{y}", "{y}/{m}/{d}", "{d}-{b}-{y}", "{b} {d}, {y}")
DATES = [
    form.format(d=d, m=m, b=b, y=y) + clock
    for form, d, (m, b), y, clock in itertools.product(
        FORMS,
        ("1", "02", "30"),
        (("2", "February"), ("09", "Sept."), ("12", "DEC")),
        ("29", "30", "2024"),
        ("", " 12:05 AM", "T23:59:01.5", " 1:00pm", " 25:00", " 2:05:00 p.m. GMT+2"),
    )
]
DATES += ["07mar2023", "07MAR23:14:05:00", "31feb2023", "Tue, 7th March 2023 14:05 EST", "Sunny 1"]
NUMBERS = [
    before + digits + after
    for before, digits, after in itertools.product(
        ("", "-", "$ ", "€-", "−", "(", "$("),
        ("7", "0.5", "1,5", "1.234", "1,234", "1.234,5", "1,234.5", "1 234", "2e3", "1.2.3", "x"),
        ("", "%", " €", ")", "-"),
    )
]
CLOCKS = ["0:00", "09:05", "12:30 AM", "12:30:15 pm", "2:05 P.M.", "11:59:59.5", "1:60", "$ -"]
CLOCKS += ["<2:05", "(5)+"]
SPELLINGS = [Spelling("point", "mdy", (), 2), Spelling("comma", "dmy", (), 2), Spelling()]


def schema_of(spelling, **column):
    return Schema("table", ("a", "b"), columns=(Column("c", "c", **column),), spelling=spelling)


def from_a_file(texts, spelling):
    """Returns the cells as training gets them, and which of them a training file can hold."""
    conventions = Conventions(
        spelling, separator=",", remembered=Spelling(version=spelling.version)
    )
    plain, is_unread = conventions.rewritten(CellArray.of(texts))
    if spelling.decimal == "point":  # There 1,5 is text, which the graph may still read.
        is_unread |= np.isnan(plain.numbers()) & np.isin(texts, NUMBERS)
    return plain, ~is_unread


def served(texts, schema):
    plain, is_readable = cell_parsing.plain_inputs({"c": tf.constant(texts)}, schema)
    return np.array([text.decode() for text in plain["c"].numpy()]), np.array(is_readable)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_and_categories_are_rewritten_as_in_training(spelling):
    texts = [*DATES, *NUMBERS, *CLOCKS, "", "NA", "2024-01-31T10:00:00Z"]
    plain, is_held = from_a_file(texts, spelling)
    found, _ = served(texts, schema_of(spelling, type="category", categories=("other",)))
    assert found[is_held].tolist() == plain[is_held].tolist()
    found, is_readable = served(texts, schema_of(spelling, type="date", knots=(0, 1)))
    np.testing.assert_array_equal(CellArray.of(found).days(), plain.days())
    assert is_readable.tolist() == (plain.is_missing() | ~np.isnan(plain.days())).tolist()
    assert 300 < is_readable.sum() < len(texts) - 300


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_numbers_as_text_are_read_as_in_training(spelling):
    texts = [
        *NUMBERS,
        *CLOCKS,
        "<5",
        ">= 0.5",
        "90+",
        "True",
        "no",
        "",
        "n/a",
        "inf",
        "1e999",
        "5.",
        "+",
    ]
    schema = schema_of(spelling, type="number", knots=(0, 1))
    plain, is_held = from_a_file(texts, spelling)
    expected = schema.model_inputs(Records({"c": plain}), to_decide=True)["c"]
    found = cell_parsing.from_retyped({"c": tf.constant(texts)}, schema)["c"].numpy()
    np.testing.assert_array_equal(found[is_held], expected[is_held])
    tail = [5, 0.5, 90, 1, 0, np.nan, np.nan, np.inf, np.inf, 5, UNREADABLE]
    np.testing.assert_array_equal(found[-11:], np.float32(tail))


def test_no_text_fails_a_batch():
    texts = tf.constant(
        [b"\xff\xfe", b"9" * 400, b"1\n2", b"1e99999999999", b"1/1/24 99:99", b"\0"]
    )
    numbers = schema_of(Spelling(), type="number", knots=(0, 1))
    assert cell_parsing.from_retyped({"c": texts}, numbers)["c"].shape == (6,)
    _, is_readable = served(texts, schema_of(Spelling(), type="date", knots=(0, 1)))
    assert is_readable.tolist() == [False] * 5 + [True]


def test_a_declared_category_is_rewritten_only_to_a_known_one():
    schema = schema_of(Spelling(as_written=("c",)), type="category", categories=("0.10", "5%"))
    assert served(["10%", "5%", "20%"], schema)[0].tolist() == ["0.10", "5%", "20%"]


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        (("false", "true"), ["true", "false", "true", "false", "2"]),
        (("No",), ["yes", "no", "yes", "no", "2"]),
        (("f", "m"), ["1", "0.0", "Yes", "FALSE", "2"]),
    ],
)
def test_a_boolean_column_takes_any_word_for_true(categories, expected):
    schema = schema_of(Spelling(), type="category", categories=categories)
    assert served(["1", "0.0", "Yes", "FALSE", "2"], schema)[0].tolist() == expected

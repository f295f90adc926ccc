import numpy as np
import pytest
import tensorflow as tf

from tests.serving.exports import TABLE
from tfdpsc.serving import decoding, saved_model
from tfdpsc.serving.predictions import LocalSession

pytestmark = pytest.mark.xdist_group("exports")


@pytest.fixture(scope="module")
def parse():
    function = saved_model.traced(
        lambda serialized: decoding.parse_examples(serialized, TABLE.columns),
        tf.TensorSpec([None], tf.string, "x"),
    )
    return lambda rows: tf.nest.map_structure(np.asarray, function(x=tf.constant(rows, tf.string)))


def example(**features):
    message = tf.train.Example()
    for name, values in features.items():
        values = values if isinstance(values, list) else [values]
        kind = {bytes: "bytes_list", int: "int64_list"}.get(type(next(iter(values), 0.0)))
        target = getattr(message.features.feature[name], kind or "float_list")
        target.SetInParent()
        target.value.extend(values)
    return message.SerializeToString()


def test_values_of_any_fitting_type_and_missing_ones(parse):
    inputs, is_valid = parse(
        [
            example(job=b"cook", age_years=41.5, since=b"2020-01-02"),
            example(job=7, age_years=-300, unrelated=[1, 2, 3]),
            example(**{"age (years)": 2**40, "job": b"x" * 20_000}),
            example(job=float("nan"), age_years=[], since=b""),
            example(age_years=0),
            b"",
        ]
    )
    assert is_valid.all()
    assert inputs["job"].tolist() == [b"cook", b"7", b"x" * 20_000, b"", b"", b""]
    assert inputs["since"].tolist() == [b"2020-01-02", *[b""] * 5]
    np.testing.assert_array_equal(inputs["age_years"], [41.5, -300, 2**40, np.nan, 0, np.nan])


def test_wrong_types_lists_and_cut_messages_are_invalid(parse):
    good = example(job=b"cook", age_years=41.5)
    wrong = [
        *(example(age_years=value) for value in (b"41", [1.0, 2.0], [1, 2])),
        *(example(job=value) for value in (0.5, [b"a", b"b"])),
        *(good[:size] for size in range(1, len(good))),
        b'{"job": "cook"}',
    ]
    assert parse([*wrong, good])[1].tolist() == [False] * len(wrong) + [True]


def test_no_damage_fails_the_batch_or_changes_a_neighbour(parse):
    good, generator = example(job=b"cook", age_years=41.5, since=5), np.random.default_rng(0)
    damaged = np.tile(np.frombuffer(good, np.uint8), (3000, 1))
    is_hit = generator.random(damaged.shape) < 0.04
    damaged[is_hit] = generator.choice([0, 1, 10, 18, 26, 127, 128, 255], is_hit.sum())
    inputs, is_valid = parse([text for row in damaged for text in (row.tobytes(), good)])
    assert is_valid[1::2].all() and not is_valid[::2].all()
    assert set(inputs["job"][1::2]) == {b"cook"} and set(inputs["age_years"][1::2]) == {41.5}


def test_no_rows(parse):
    assert parse([])[0]["job"].shape == (0,)


@pytest.mark.slow
def test_the_export_rejects_an_invalid_row_that_it_would_otherwise_score(export_of):
    made = export_of("table")
    rows = np.array([example(job=b"cook"), example(job=b"cook", age_years=b"old")], object)
    served = LocalSession(made.folder).run("examples", {"examples": rows})
    assert served["score"][0] <= made.method.bound < served["score"][1]
    assert served["prediction"][1] == -1

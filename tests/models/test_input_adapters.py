"""Dicts and lists of arrays, and the models that take them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.models.checks import assert_usable, outputs
from tfdpsc.api import arguments
from tfdpsc.data import splits
from tfdpsc.data.schema import Column, ExactSchema, Schema
from tfdpsc.errors import InputError
from tfdpsc.models.build import build_network, network_from_model
from tfdpsc.models.settings import ModelChoice
from tfdpsc.training.features import compute_features

ROWS = 8
Y = np.arange(ROWS) % 2
PICTURES = np.random.default_rng(0).integers(0, 256, (ROWS, 4, 4, 1), np.uint8)
NUMBERS = np.random.default_rng(1).normal(size=(ROWS, 3))
IDS = np.arange(ROWS) % 5


def given(model, x, y=Y, groups=None):
    return arguments.data_to_train_on(model, x, y, {"classes": [0, 1], "groups": groups})


def built(model, x, **choice):
    dataset = given(model, x).dataset
    schema = dataset.declared.completed()
    return network_from_model(model, schema, ModelChoice(**choice)), schema, dataset.records


def joined(inputs, *branches):
    x = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    return keras.Model(inputs, layers.Dense(2)(x))


def picture_and_numbers(*names):
    picture = keras.Input((4, 4, 1), name=names[0] if names else None)
    numbers = keras.Input((3,), name=names[1] if names else None)
    return joined([picture, numbers], layers.Conv2D(2, 3)(picture), layers.Dense(2)(numbers))


class Towers(keras.Model):
    def __init__(self):
        super().__init__()
        self.table, self.last = layers.Embedding(5, 3), layers.Dense(2)

    def call(self, x):
        return self.last(tf.sin(self.table(x["ids"])) * x["numbers"])


def test_each_picture_is_scaled_as_its_own_branch_expects():
    names = ("plain", "scaled", "scaled_and_joined", "flags")
    inputs = {
        name: keras.Input((3,) if name == "flags" else (4, 4, 1), name=name) for name in names
    }
    model = joined(
        inputs,
        layers.Conv2D(2, 3)(inputs["plain"]),
        layers.Conv2D(2, 3)(layers.Rescaling(1 / 255)(inputs["scaled"])),
        layers.Rescaling(1 / 255)(inputs["scaled_and_joined"]),
        inputs["flags"],
    )
    x = {**dict.fromkeys(names, PICTURES), "flags": (NUMBERS > 0).astype(np.uint8)}
    for rescale, divisor in (("auto", 255), ("no", 1)):
        network, schema, records = built(model, x, rescale=rescale)
        expected = model({**x, "plain": PICTURES / divisor})
        np.testing.assert_allclose(
            outputs(network, schema.model_inputs(records)), expected, atol=1e-3
        )


def test_a_list_goes_by_position_and_ships_no_counter(tmp_path):
    x = [PICTURES, NUMBERS]
    network, schema, records = built(model := picture_and_numbers(), x)
    assert [array.name for array in schema.arrays] == ["input_1", "input_2"]
    assert Schema.from_json(schema.to_json()) == schema and schema.to_json()["format_version"] == 4
    expected = model([PICTURES / 255, NUMBERS])
    np.testing.assert_allclose(outputs(network, schema.model_inputs(records)), expected, atol=1e-5)
    assert_usable(network, schema, tmp_path)


def test_a_dict_in_any_order_is_the_same_data_as_the_list():
    model = picture_and_numbers("scan", "age")
    as_dict = given(model, {"age": NUMBERS, "scan": PICTURES})
    assert as_dict.fingerprint() == given(model, [PICTURES, NUMBERS]).fingerprint()


def test_a_subclassed_model_takes_a_dict(tmp_path):
    model, x = Towers(), {"ids": IDS, "numbers": NUMBERS.astype(np.float32)}
    expected = model(x)
    network, schema, records = built(model, x)
    np.testing.assert_allclose(outputs(network, schema.model_inputs(records)), expected, atol=1e-5)
    records = arguments.prediction_rows({**x, "ids": IDS + 1}, schema).records
    features = compute_features(network.frozen_features, records, schema, tmp_path)
    assert np.isnan(features).any(axis=1).tolist() == (IDS == 4).tolist()


def test_columns_are_a_table_unless_each_has_trained_layers_of_its_own():
    inputs = {name: keras.Input((1,), name=name) for name in "ab"}
    x = {"a": IDS, "b": IDS + 2**40}
    assert given(joined(inputs, *inputs.values()), x).dataset.declared.kind == "table"
    model = joined(inputs, *(layers.Embedding(5, 2)(each) for each in inputs.values()))
    dataset = given(model, x).dataset
    assert not dataset.declared.needs_discovery
    assert dataset.declared.completed().model_inputs(dataset.records)["b"].tolist() == [*x["b"]]


def test_a_table_refuses_ids_that_it_would_round():
    ids = keras.Input((), dtype="int64", name="a")
    model = joined(ids, layers.Embedding(5, 2)(layers.Hashing(5)(ids)))
    schema = ExactSchema("table", ("0", "1"), columns=(Column("a", "a", "number", (0, 1e9)),))
    with pytest.raises(InputError, match="merges ids"):
        network_from_model(model, schema, ModelChoice())


def test_texts_get_more_room_than_keys():
    inputs = {name: keras.Input((1,), dtype="string", name=name) for name in ("note", "job")}
    words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")(inputs["note"])
    model = joined(inputs, words, layers.Embedding(4, 2)(layers.Hashing(4)(inputs["job"])))
    x = {"note": ["a b " * 99, None] * 4, "job": ["cook", "żołnierz"] * 4}
    network, schema, records = built(model, x)
    assert {a.name: a.most_bytes for a in schema.arrays} == {"note": 4096, "job": 128}
    expected = model({k: tf.constant([[text or ""] for text in v]) for k, v in x.items()})
    rows = tf.nest.map_structure(tf.constant, schema.model_inputs(records))
    np.testing.assert_allclose(outputs(network, rows), expected, atol=1e-4)


def test_a_record_is_split_whatever_the_other_records_hold():
    def positions(last):
        x = {"note": ["short"] * (ROWS - 1) + [last], "numbers": NUMBERS}
        return splits.unit_positions(given(None, x).dataset.records, bytes(32))

    assert (positions("short") == positions("long " * 99)).tolist() == [True] * (ROWS - 1) + [False]


def test_a_row_with_nan_in_any_array_has_no_features(tmp_path):
    numbers = np.where(np.arange(ROWS)[:, None] == 2, np.inf, NUMBERS)
    network, schema, records = built(picture_and_numbers(), [PICTURES, numbers])
    features = compute_features(network.frozen_features, records, schema, tmp_path)
    assert np.isnan(features).all(axis=1).tolist() == (np.arange(ROWS) == 2).tolist()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (
            {"scan": PICTURES, "years": NUMBERS},
            "inputs are scan, age, but the data's are scan, years",
        ),
        ([NUMBERS, PICTURES], "order of a list"),
        ([PICTURES, NUMBERS[1:]], "differ in length"),
        ({"scan": PICTURES, "age": [[1], [1, 2]] * 4}, "not an array of one shape"),
        ({"scan": PICTURES, "age": np.full((ROWS, 3), "x" * 5000)}, "string of 5,000 bytes"),
        (PICTURES, "has 2 inputs"),
    ],
)
def test_mistakes_in_training_are_named(x, message):
    with pytest.raises(InputError, match=message):
        built(picture_and_numbers("scan", "age"), x)


def test_mistakes_in_prediction_are_named():
    schema = given(None, {"scan": PICTURES, "ids": IDS}).dataset.declared.completed()
    for x, message in (
        ({"scan": PICTURES}, "takes scan, ids"),
        (PICTURES, "takes scan, ids"),
        ([PICTURES / 255, IDS], "raw values from 0 to 255"),
        ([PICTURES, IDS + 0.5], "Give integers"),
        ([PICTURES, IDS.astype(str)], "got string"),
        ("digits", "is one array"),
    ):
        with pytest.raises(InputError, match=message):
            arguments.prediction_rows(x, schema)
    with pytest.raises(InputError, match="built-in model takes one array"):
        build_network(ModelChoice(), schema)

"""Models whose trained layers come before their inputs are joined."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.models.checks import names
from tests.training.clipping.reference import CLASSES, engine_for, flat_sum, shaken
from tfdpsc.errors import InputError
from tfdpsc.models import stored
from tfdpsc.models.input_spec import valid_ids
from tfdpsc.models.network import Network, Wiring
from tfdpsc.models.row_wise import is_row_wise
from tfdpsc.training.clipping.chunks import Batch
from tfdpsc.training.isolation import isolated_call

pytestmark = pytest.mark.unchecked

ROWS = 6


class Tokens(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.words, self.places = layers.Embedding(9, 4), layers.Embedding(3, 4)

    def call(self, x):
        return self.words(x) + self.places(keras.ops.arange(3))


def joined(inputs, *branches):
    x = layers.Concatenate()([layers.Flatten()(branch) for branch in branches])
    return shaken(keras.Model(inputs, layers.Dense(CLASSES)(x)))


def picture_and_ids():
    inputs = {
        "picture": keras.Input((4, 4, 1), name="picture"),
        "ward": keras.Input((), dtype="int64", name="ward"),
        "bed": keras.Input((1,), name="bed"),
        "site": keras.Input((), dtype="int64", name="site"),
    }
    frozen = layers.Conv2D(2, 3, trainable=False)(inputs["picture"])
    model = joined(
        inputs,
        layers.Conv2D(2, 2)(frozen),
        layers.Embedding(5, 2)(inputs["ward"]),
        layers.Embedding(40, 2)(inputs["bed"]),
        layers.Embedding(3, 2, trainable=False)(inputs["site"]),
    )
    return model, {
        "picture": np.random.default_rng(0).normal(size=(ROWS, 4, 4, 1)).astype(np.float32),
        "ward": np.arange(ROWS) % 5,
        "bed": np.arange(34, 34 + ROWS, dtype=np.float32)[:, None],
        "site": np.arange(ROWS) % 3,
    }


def masked_and_custom():
    inputs = {name: keras.Input((3,), dtype="int32", name=name) for name in ("title", "body")}
    title = layers.Embedding(7, 4, mask_zero=True, trainable=False)(inputs["title"])
    model = joined(inputs, layers.GlobalAveragePooling1D()(title), Tokens()(inputs["body"]))
    ids = np.arange(3 * ROWS, dtype=np.int32).reshape(ROWS, 3)
    return model, {"title": ids % 4, "body": ids % 9}


def lookups():
    inputs = {
        "job": keras.Input((), dtype="string", name="job"),
        "card": keras.Input((), dtype="int64", name="card"),
    }
    cards = [2**40, 2**40 + 1]
    model = joined(
        inputs,
        layers.Embedding(3, 2)(layers.StringLookup(vocabulary=["cook", "vet"])(inputs["job"])),
        layers.Embedding(3, 2)(layers.IntegerLookup(vocabulary=cards)(inputs["card"])),
    )
    return model, {"job": ["cook", "vet", "other"] * 2, "card": np.resize(cards, ROWS)}


def run(network, x):
    """Gives the logits and which rows were valid, as the selector computes them."""

    @tf.function(autograph=False)
    def both(inputs):
        features, is_valid = valid_ids(isolated_call(network.frozen_features, inputs), network.head)
        return isolated_call(network.head, features), is_valid

    return [part.numpy() for part in both(tensors(x))]


def tensors(x):
    return {k: tf.constant(v) for k, v in x.items()} if isinstance(x, dict) else tf.constant(x)


@pytest.mark.parametrize("make", [picture_and_ids, masked_and_custom, lookups])
def test_the_two_halves_are_the_model(make):
    model, x = make()
    network = Network(model, Wiring(None))
    logits, is_valid = run(network, x)
    np.testing.assert_allclose(logits, model(tensors(x)), atol=1e-5)
    assert is_valid.all() and not network.frozen_features.trainable_weights
    assert len(network.head.trainable_weights) == len(model.trainable_weights)


def test_every_frozen_branch_is_computed_once_and_for_whole_batches():
    network = Network(picture_and_ids()[0], Wiring(None))
    assert {"Conv2D", "Embedding"} <= set(names(network.frozen_features))
    assert is_row_wise(network.frozen_features) and is_row_wise(network.head)


@pytest.mark.parametrize(
    ("make", "wrong"),
    [
        (picture_and_ids, [("ward", 5), ("ward", 2**32), ("bed", -1), ("site", 3)]),
        (masked_and_custom, [("title", 7), ("body", 9)]),
    ],
)
def test_an_unknown_id_spoils_only_its_own_row(make, wrong):
    model, x = make()
    expected = model(tensors(x)).numpy()
    for row, (name, value) in enumerate(wrong):
        x[name][row] = value
    logits, is_valid = run(Network(model, Wiring(None)), x)
    assert is_valid.tolist() == [row >= len(wrong) for row in range(ROWS)]
    np.testing.assert_allclose(logits[is_valid], expected[is_valid], atol=1e-5)


def test_columns_of_one_array_have_their_own_ranges(tmp_path):
    inputs = keras.Input((3,))
    small, large = layers.Embedding(2, 2)(inputs[:, 0]), layers.Embedding(50, 2)(inputs[:, 1])
    network = Network(joined(inputs, small, large, inputs[:, 2:]), Wiring((3,)))
    x = np.array([[1, 49, -7.5], [2, 0, 0], [0, 50, 0]], np.float32)
    logits, is_valid = run(network, x)
    assert is_valid.tolist() == [True, False, False]
    np.testing.assert_allclose(logits[:1], network.model(x[:1]), atol=1e-5)

    network.save(tmp_path)
    assert run(Network.load(tmp_path), x)[1].tolist() == [True, False, False]
    # One that was calibrated without packing goes on rejecting what it rejected then.
    record = stored.read_record(tmp_path)
    del record["wiring"]["packed"]
    stored.write_record(tmp_path, record)
    assert not run(Network.load(tmp_path), x)[1][0]


def test_an_embedding_inside_python_code_is_found():
    class Opaque(keras.Model):
        def __init__(self):
            super().__init__()
            self.tokens, self.last = Tokens(), layers.Dense(CLASSES)

        def call(self, x):
            return self.last(tf.reduce_mean(self.tokens(x), axis=1))

    inputs = keras.Input((3,))
    network = Network(keras.Model(inputs, Opaque()(inputs)), Wiring((3,)))
    assert run(network, np.float32([[0, 1, 8], [0, 1, 9]]))[1].tolist() == [True, False]


def test_text_of_any_length_is_refused_with_the_cure():
    text = keras.Input((), dtype="string", name="text")
    x = layers.Embedding(4, 2)(layers.TextVectorization(vocabulary=["a", "b"])(text))
    model = keras.Model(text, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))
    with pytest.raises(InputError, match="output_sequence_length"):
        Network(model, Wiring(None))


def test_text_of_any_length_is_pooled_by_a_frozen_embedding():
    text = keras.Input((), dtype="string", name="text")
    ids = layers.TextVectorization(vocabulary=["a", "b"])(text)
    pooled = layers.GlobalMaxPooling1D()(layers.Embedding(4, 2, trainable=False)(ids))
    network = Network(keras.Model(text, layers.Dense(CLASSES)(pooled)), Wiring(None))
    assert network.head.input_shape == (None, 2) and not network.wiring.packed


def test_one_record_moves_the_sum_by_at_most_the_clip_norm():
    model, x = picture_and_ids()
    network, clip = Network(model, Wiring(None)), 0.01
    engine = engine_for("auto", network.head, clip)
    assert engine.name == "layerwise"
    targets = np.eye(CLASSES, dtype=np.float32)[np.arange(ROWS) % CLASSES, None]
    ones = np.ones(ROWS, np.float32)
    batch = Batch(np.arange(ROWS)[:, None], targets, ones[:, None], ones, 0)

    def added(features):
        others = flat_sum(engine, features, batch.take(slice(1, None)))
        return np.linalg.norm(flat_sum(engine, features, batch) - others)

    def features_with(name, value):
        changed = x[name].copy()
        changed[0] = value
        return network.frozen_features(tensors({**x, name: changed})).numpy()

    assert added(features_with("ward", 4)) == pytest.approx(clip, rel=1e-3)
    for name, value in (("ward", 5), ("ward", -(2**62)), ("bed", 1e30), ("site", 99)):
        assert added(features_with(name, value)) < 1e-4 * clip
    assert added(features_with("picture", 1e15)) <= 1.001 * clip
    for value in (-1e6, 1e6):  # The bound does not rest on the marks.
        features = features_with("ward", 0)
        features[0] = value
        assert added(features) <= 1.001 * clip

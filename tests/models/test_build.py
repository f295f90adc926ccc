"""Models handed over in Python."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.models.checks import assert_usable, names, outputs, probabilities, raw_rows
from tfdpsc.data.schema import Column, Schema
from tfdpsc.errors import InputError
from tfdpsc.models.build import network_from_model
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice


def stack(*parts, shape=(6,)):
    return keras.Sequential([keras.Input(shape), *parts])


class Joined(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.hidden = layers.Dense(5, activation="tanh", kernel_regularizer="l2")
        self.drop = layers.Dropout(0.2)
        self.last = layers.Dense(3, activation="softmax")

    def call(self, x, training=False):
        return self.last(self.drop(self.hidden(x), training=training))


class Coded(Joined):
    def call(self, x, training=False):
        return self.last(self.drop(tf.sin(self.hidden(x)), training=training))


class EndsInCode(Joined):
    def call(self, x):
        return tf.nn.softmax(self.last(self.hidden(x)))


def nested():
    x = keras.Input((6,))
    shared = layers.Dense(6, name="same")
    inner = stack(layers.Dense(6, name="same"), layers.ReLU())
    return keras.Model(x, layers.Softmax()(layers.Dense(3)(inner(shared(shared(x))) + x)))


def averaged():
    x = keras.Input((6,))
    return keras.Model(x, layers.Average()([layers.Dense(3, "softmax")(x) for _ in range(2)]))


def with_lambda():
    return stack(layers.Dense(4), layers.Lambda(lambda x: tf.sin(x)), layers.Dense(3, "softmax"))


def wave(x):
    return tf.sin(x)


def with_functions():
    return stack(layers.Dense(4, wave), layers.Dense(3, tf.nn.softmax))


def grouped():
    convolution = layers.Conv1D(4, 2, groups=2, activation="tanh", bias_initializer="he_normal")
    return stack(layers.Reshape((3, 2)), convolution, layers.Flatten(), layers.Dense(3, "softmax"))


@pytest.mark.parametrize(
    "make", [nested, averaged, with_lambda, with_functions, grouped, Joined, Coded, EndsInCode]
)
def test_the_head_gives_the_logits_of_a_copy(make, vectors, tmp_path):
    model, x = make(), raw_rows(vectors)
    expected = model(x).numpy()
    network = network_from_model(model, vectors, ModelChoice())
    assert network.num_classes == 3
    np.testing.assert_allclose(probabilities(network, x), expected, atol=1e-5)
    np.testing.assert_allclose(network.model(x), expected, atol=1e-5)
    assert float(sum(network.head.losses)) == pytest.approx(float(sum(model.losses)))
    assert_usable(network, vectors, tmp_path)
    np.testing.assert_array_equal(model(x), expected)


@pytest.mark.parametrize("make", [Joined, Coded])
def test_subclassed_models_show_their_penultimate_features(make, vectors):
    network = network_from_model(make(), vectors, ModelChoice(dropout=0.5)).with_extra_outputs(1)
    assert network.head.get_layer("extra_outputs").kernel.shape == (5, 1)
    assert "Dropout" in names(network.head)


def test_a_class_of_the_running_script_is_found(vectors, tmp_path):
    scripted = type("Scripted", (Coded,), {"__module__": "__main__"})
    network, x = network_from_model(scripted(), vectors, ModelChoice()), raw_rows(vectors)
    network.save(tmp_path)
    np.testing.assert_array_equal(outputs(Network.load(tmp_path), x), outputs(network, x))


def test_a_saved_network_runs_code_only_if_it_was_trusted(vectors, tmp_path):
    assert not network_from_model(Joined(), vectors, ModelChoice()).wiring.trusted
    network = network_from_model(Coded(), vectors, ModelChoice())
    network.wiring = dataclasses.replace(network.wiring, trusted=False)
    network.save(tmp_path)
    with pytest.raises(InputError, match="Coded"):
        Network.load(tmp_path)


@pytest.mark.parametrize("last", ["sigmoid", "linear", "averaged"])
def test_one_output_becomes_two_logits(last, vectors, tmp_path):
    schema, x = dataclasses.replace(vectors, classes=("no", "yes")), keras.Input((6,))
    if last == "averaged":
        model = keras.Model(x, layers.Average()([layers.Dense(1, "sigmoid")(x) for _ in range(2)]))
    else:
        model = keras.Model(x, layers.Dense(1, last)(x))
    network, rows = network_from_model(model, schema, ModelChoice()), raw_rows(schema)
    expected = tf.sigmoid(model(rows)) if last == "linear" else model(rows)
    np.testing.assert_allclose(probabilities(network, rows)[:, 1:], expected, atol=1e-5)
    assert_usable(network, schema, tmp_path)


def test_augmentation_acts_in_training_only(images):
    model = stack(layers.RandomRotation(0.4), layers.Flatten(), layers.Dense(3), shape=(8, 8, 1))
    network, x = network_from_model(model, images, ModelChoice()), raw_rows(images)
    expected = model(x / 255, training=False)
    np.testing.assert_allclose(outputs(network, x), expected, atol=1e-5)
    assert not np.allclose(
        network.head(network.frozen_features(x), training=True), expected, atol=1e-3
    )


def test_saturated_softmax_keeps_its_margin(vectors):
    model = stack(layers.Dense(3, "softmax"))
    model.set_weights([np.zeros((6, 3)), np.array([500.0, 0, -500])])
    network = network_from_model(model, vectors, ModelChoice())
    np.testing.assert_array_equal(outputs(network, raw_rows(vectors))[0], [500, 0, -500])


def test_frozen_features_end_before_anything_random_or_trained(vectors):
    frozen = [layers.Dense(4, trainable=False) for _ in range(2)]
    model = stack(frozen[0], layers.ReLU(), layers.Dropout(0.5), frozen[1], layers.Dense(3))
    network = network_from_model(model, vectors, ModelChoice())
    assert names(network.frozen_features) == ["Dense", "ReLU"]
    assert names(network.head) == ["Dropout", "Dense", "Dense"]


@pytest.mark.parametrize(
    ("first", "rescale", "divisor"),
    [
        (layers.Identity, "auto", 255),
        (layers.Identity, "no", 1),
        (lambda: layers.Rescaling(2, -1), "auto", 255),
        (lambda: layers.Rescaling(1 / 127.5, -1), "auto", 1),
        (lambda: layers.Rescaling(1, -120), "auto", 1),
        (lambda: layers.Rescaling(1 / 255), "yes", 255),
        (lambda: layers.Normalization(None, mean=100, variance=3600), "auto", 1),
    ],
)
def test_pixels_are_rescaled_once(first, rescale, divisor, images):
    model, x = stack(first(), layers.Dense(3), shape=(64,)), raw_rows(images)
    network = network_from_model(model, images, ModelChoice(rescale=rescale))
    expected = model(tf.reshape(x, [-1, 64]) / divisor)
    np.testing.assert_allclose(outputs(network, x), expected, rtol=1e-4, atol=1e-4)


def test_token_ids_keep_their_mask_and_never_fail_a_batch(vectors):
    ids = keras.Input((6,), dtype="int32")
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 4, mask_zero=True)(ids))
    model = keras.Model(ids, layers.Dense(3)(pooled))
    network = network_from_model(model, vectors, ModelChoice())
    x = np.array([[3, 8, 0, 0, 0, 0], [1, -4, 99, np.nan, 0, 0]], "float32")
    np.testing.assert_allclose(outputs(network, x)[:1], model(x[:1]), atol=1e-6)


@pytest.mark.parametrize("repair", ["freeze", "group"])
def test_batch_norm_is_refused_or_repaired(repair, images, tmp_path):
    inner = stack(layers.Conv2D(6, 3), layers.BatchNormalization(name="norm"), shape=(8, 8, 1))
    model = stack(inner, layers.Flatten(), layers.Dense(3), shape=(8, 8, 1))
    with pytest.raises(InputError, match=r"norm .*--batch_norm"):
        network_from_model(model, images, ModelChoice())
    network = network_from_model(model, images, ModelChoice(batch_norm=repair))
    assert ("GroupNormalization" in names(network.head)) == (repair == "group")
    assert inner.get_layer("norm").trainable
    assert_usable(network, images, tmp_path)


def test_reset_forgets_weights_and_statistics(vectors):
    adapted = layers.Normalization()
    adapted.adapt(np.random.default_rng(0).normal(70, 5, (20, 6)))
    given = layers.Normalization(mean=[7.0] * 6, variance=[4.0] * 6)
    model, x = stack(adapted, given, layers.Dense(3, trainable=False)), raw_rows(vectors)
    a, b = (network_from_model(model, vectors, ModelChoice(None, "reset", seed=1)) for _ in "ab")
    np.testing.assert_allclose(a.frozen_features(x), x, atol=1e-5)
    assert not np.allclose(a.head.get_weights()[0], model.layers[-1].get_weights()[0])
    np.testing.assert_array_equal(outputs(a, x), outputs(b, x))


def test_reset_refuses_what_it_cannot_clear(vectors):
    stored = keras.initializers.Constant(np.ones((9, 2)))
    lookup = layers.IntegerLookup(vocabulary=[4, 7], name="ids")
    embedding = layers.Embedding(9, 2, embeddings_initializer=stored, name="words")
    model = stack(lookup, embedding, layers.Flatten(), layers.Dense(3))
    with pytest.raises(InputError, match=r"(?=.*ids holds)(?=.*words starts)"):
        network_from_model(model, vectors, ModelChoice(weights="reset"))


def test_mixed_precision_becomes_float32(vectors):
    model = stack(layers.Dense(3, dtype="mixed_float16"))
    network = network_from_model(model, vectors, ModelChoice())
    assert outputs(network, raw_rows(vectors)).dtype == np.float32


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: stack(layers.Dense(3), shape=(7,)), r"shape \(7,\).*\(6,\)"),
        (lambda: stack(layers.BatchNormalization(), layers.Dense(5)), r"(?s)Batch.*5 classes"),
        (lambda: stack(layers.Dense(3, trainable=False)), "no trainable weights"),
        (lambda: keras.Model(x := keras.Input((6,)), [layers.Dense(3)(x), x * 2]), "one output"),
        (lambda: "cnn", "Keras 3 model"),
    ],
)
def test_misfits_are_refused(make, words, vectors):
    with pytest.raises(InputError, match=words):
        network_from_model(make(), vectors, ModelChoice())


def test_a_model_without_a_shape_takes_the_encoded_table(table, tmp_path):
    model = keras.Sequential([layers.Dense(4), layers.Dense(1, "sigmoid")])
    assert_usable(network_from_model(model, table, ModelChoice()), table, tmp_path)
    assert not model.built


def test_a_model_takes_columns_by_name(table, tmp_path):
    age, job = keras.Input((1,), name="age"), keras.Input((1,), dtype="string", name="job")
    lookup = layers.StringLookup(output_mode="one_hot")
    lookup.adapt(["cook", "cook", "pilot"])
    joined = layers.Concatenate()([age, keras.ops.cast(lookup(job), "float32")])
    model, x = keras.Model([age, job], layers.Dense(2)(joined)), raw_rows(table)
    network = network_from_model(model, table, ModelChoice())
    expected = model([x["age"][:, None], x["job"][:, None]])
    np.testing.assert_allclose(outputs(network, x), expected, atol=1e-4)
    assert_usable(network, table, tmp_path)


def test_a_model_takes_numeric_columns_in_their_order():
    columns = tuple(Column(name, name, "number", knots=(0.0, 1.0)) for name in "ba")
    schema = Schema("table", ("no", "yes"), columns=columns)
    network = network_from_model(stack(layers.Dense(2), shape=(2,)), schema, ModelChoice())
    x = {"a": tf.constant([1.0, np.nan]), "b": tf.constant([2.0, 3.0])}
    np.testing.assert_array_equal(network.frozen_features(x), [[2, 1], [3, 0]])

"""Models in files and modules."""

import os
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.models.checks import assert_usable, names, outputs, probabilities, raw_rows
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import loading
from tfdpsc.models.build import build_network
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice

pytestmark = pytest.mark.filterwarnings("ignore")


def classifier(library):
    """Rescales by itself, and has nesting, a branch and statistics."""
    layers = library.layers
    x = library.Input((8, 8, 1))
    norm = layers.BatchNormalization(moving_mean_initializer="random_normal")
    block = library.Sequential([layers.Conv2D(4, 3, kernel_regularizer="l2"), norm])
    y = block(x / 255.0)
    y = layers.Flatten()(y + layers.LeakyReLU(0.1)(layers.DepthwiseConv2D(1)(y)))
    return library.Model(x, layers.Dense(3, activation="softmax")(layers.Dropout(0.2)(y)))


def imported(path, schema, **options):
    return build_network(ModelChoice(str(path), "public", **options), schema)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize(
    "name", ["model.keras", "model.h5", pytest.param("folder", marks=pytest.mark.slow)]
)
def test_every_format_predicts_the_same(library, name, images, tmp_path):
    model, path, x = classifier(library), str(tmp_path / name), raw_rows(images)
    is_graph = library is keras and name == "folder"
    if library is keras and name == "model.h5":  # cannot hold bare operations
        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
        last = keras.layers.Dense(3, "softmax", kernel_regularizer="l2")
        model = keras.Sequential([keras.Input((8, 8, 1)), *layers, last])
    model.export(path, verbose=False) if is_graph else model.save(path)
    network = imported(path, images, batch_norm="freeze")
    np.testing.assert_allclose(probabilities(network, x), model(x), atol=1e-5)
    assert names(network.head)[-1] == "Dense"
    assert len(network.head.losses) == (0 if is_graph else 1)
    if name == "folder":
        assert_usable(network, images, tmp_path)


@pytest.mark.slow
def test_keras2_sequence_layers(vectors, tmp_path):
    layers = tf_keras.layers
    model = tf_keras.Sequential(
        [
            layers.Embedding(5, 4, input_length=6, trainable=False),
            layers.TimeDistributed(layers.Dense(3)),
            layers.Bidirectional(layers.GRU(2)),
            layers.LayerNormalization(),
            layers.Dense(3),
        ]
    )
    model.save(tmp_path / "m.h5")
    network, x = imported(tmp_path / "m.h5", vectors), np.float32([[0, 1, 2, 3, 4, 1]])
    np.testing.assert_allclose(outputs(network, x), model(x), atol=1e-4)
    assert "Embedding" in names(network.frozen_features)


def test_a_subclassed_keras2_model_is_trained_as_a_graph(vectors, tmp_path):
    class Old(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = tf_keras.layers.Dense(4), tf_keras.layers.Dense(3)

        def call(self, x):
            return tf.nn.softmax(2 * self.last(tf.sin(self.first(x))))

    model, x = Old(), raw_rows(vectors)
    expected = model(x)
    model.save(tmp_path / "old")
    network = imported(tmp_path / "old", vectors)
    np.testing.assert_allclose(probabilities(network, x), expected, atol=1e-5)
    assert_usable(network, vectors, tmp_path)
    with pytest.raises(InputError, match="cannot be drawn anew"):
        build_network(ModelChoice(str(tmp_path / "old"), "reset"), vectors)


@pytest.mark.parametrize(
    ("library", "name"), [(keras, "m.keras"), (keras, "m.h5"), (tf_keras, "m.h5")]
)
def test_a_lambda_runs_only_when_trusted(library, name, vectors, tmp_path, monkeypatch):
    marks = library.layers.Lambda(
        lambda x: (__import__("os").environ.update(LAMBDA_RAN="1"), 2 * x)[1], name="marks"
    )
    monkeypatch.setenv("LAMBDA_RAN", "0")
    model = library.Sequential([library.Input((6,)), marks, library.layers.Dense(3)])
    model.save(tmp_path / name)
    os.environ["LAMBDA_RAN"] = "0"
    with pytest.raises(InputError, match=r"marks \(Lambda\).*--trust_code"):
        imported(tmp_path / name, vectors)
    assert os.environ["LAMBDA_RAN"] == "0"
    network, x = imported(tmp_path / name, vectors, trust_code=True), raw_rows(vectors)
    np.testing.assert_allclose(outputs(network, x), model(x), atol=1e-5)


def test_a_file_of_two_formats_is_not_loaded(vectors, tmp_path):
    """One would be read for code, and the other loaded."""
    model = tf_keras.Sequential([tf_keras.Input((6,)), tf_keras.layers.Dense(3)])
    for path in (paths := (tmp_path / "m.h5", tmp_path / "m.keras")):
        model.save(path)
    paths[1].write_bytes(b"".join(path.read_bytes() for path in paths))
    with pytest.raises(InputError, match="both HDF5 and a zip"):
        imported(paths[1], vectors)


def test_a_graph_that_writes_files_is_not_loaded(vectors, tmp_path):
    module = tf.Module()

    @tf.function(input_signature=[tf.TensorSpec([None, 6])], autograph=False)
    def serve(x):
        tf.io.write_file(str(tmp_path / "written"), "")
        return x

    tf.saved_model.save(module, str(tmp_path / "m"), serve)
    with pytest.raises(InputError, match="WriteFile"):
        imported(tmp_path / "m", vectors)
    assert not (tmp_path / "written").exists()


@pytest.mark.parametrize("name", ["cut.keras", "cut.h5", "only.weights.h5", "folder"])
def test_broken_files_get_one_message(name, vectors, tmp_path):
    model, path = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)]), tmp_path / name
    if name == "folder":
        path.mkdir()
    elif name == "only.weights.h5":
        model.save_weights(path)
    else:
        model.save(path)
        path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=rf"{name}.*[Ss]ave"):
        imported(path, vectors)


MODULE = """
import keras, tensorflow as tf

class Block(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.norm = keras.layers.Dense(4), keras.layers.BatchNormalization()

    def call(self, x):
        return tf.sin(self.norm(self.dense(x)))

def make():
    return keras.Sequential([keras.Input((6,)), Block(), keras.layers.Dense(3)])

def number():
    return 3
"""


def test_a_function_with_its_own_layer_loads_again_elsewhere(vectors, tmp_path, monkeypatch):
    (tmp_path / "own_nets.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    for function, words in (("number", "Keras 3 model"), ("absent", "no attribute")):
        with pytest.raises(InputError, match=words):
            build_network(ModelChoice(f"own_nets:{function}"), vectors)
    with pytest.raises(InputError, match="cannot reach"):
        build_network(ModelChoice("own_nets:make", batch_norm="group"), vectors)
    network = build_network(ModelChoice("own_nets.py:make", batch_norm="freeze"), vectors)
    network.save(tmp_path / "saved")

    monkeypatch.chdir(tmp_path / "saved")
    sys.path.remove(str(tmp_path.resolve()))
    del sys.modules["own_nets"]
    monkeypatch.setattr(loading, "_seen", {})
    loaded, x = Network.load(tmp_path / "saved"), raw_rows(vectors)
    np.testing.assert_array_equal(loaded.head(x, training=True), outputs(network, x))


@pytest.mark.parametrize(("unfreeze", "trained"), [(0, 2), (1, 4)])
def test_a_classifier_serves_as_a_backbone(unfreeze, trained, tmp_path):
    classifier(keras).save(tmp_path / "m.keras")
    schema = Schema("image", ("a", "b"), (12, 10, 3), "uint8")
    network = imported(tmp_path / "m.keras", schema, backbone=True, unfreeze=unfreeze)
    assert len(network.head.trainable_variables) == trained
    assert (names(network.head) == ["Dense"]) == (unfreeze == 0)
    assert not network.wiring.divide
    assert_usable(network, schema, tmp_path)


def test_a_hub_backbone_gets_its_own_normalisation():
    cache = pytest.importorskip("huggingface_hub", reason="needs the hub extra")
    name = "timm/resnet18.a1_in1k"
    if not cache.try_to_load_from_cache(name, "model.safetensors"):
        pytest.skip(f"{name} is not downloaded; run once with --model=hf://{name}")
    keras_hub = pytest.importorskip("keras_hub", reason="needs the hub extra")
    schema = Schema("image", ("a", "b"), (128, 128, 3), "uint8")
    network, x = build_network(ModelChoice(f"hf://{name}"), schema), raw_rows(schema, 2)
    assert names(network.head) == ["Dense"]
    assert not network.wiring.trusted  # stock layers only
    normalised = (x / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    pooled = np.mean(keras_hub.models.Backbone.from_preset(f"hf://{name}")(normalised), (1, 2))
    expected = (pooled - pooled.mean(1, keepdims=True)) / pooled.std(1, keepdims=True)
    np.testing.assert_allclose(network.frozen_features(x), expected, atol=1e-2)

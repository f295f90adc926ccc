"""Layers and models whose constructors take no `**kwargs`."""

import keras
import numpy as np
import pytest
from keras import layers

import tfdpsc
from tests.models import examples
from tests.models.checks import assert_usable, outputs, probabilities, raw_rows
from tfdpsc.errors import InputError
from tfdpsc.models.build import build_network, network_from_model
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice

pytestmark = [pytest.mark.unchecked, pytest.mark.filterwarnings("ignore")]


def around(*middle):
    return keras.Sequential([keras.Input((6,)), *middle, layers.Dense(3, "softmax")])


MODELS = {
    "transformer": examples.transformer,
    "subclassed": examples.Subclassed,
    "sequential": lambda: examples.Stacked(4),
    "functional": lambda: examples.Wired(4),
    "shaped": lambda: around(examples.Shaped(4), examples.Shaped(5)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "transformer")) for n in MODELS]
)
def test_the_copy_predicts_the_same_and_is_stored(name, vectors, tmp_path):
    model, x = MODELS[name](), abs(raw_rows(vectors))
    expected = model(x).numpy()
    network = network_from_model(model, vectors, ModelChoice())
    np.testing.assert_allclose(probabilities(network, x), expected, atol=1e-5)
    network.save(tmp_path)
    np.testing.assert_array_equal(outputs(Network.load(tmp_path), x), outputs(network, x))
    if name != "shaped":  # Keras leaves its sublayers unbuilt.
        in_plain_keras = keras.saving.load_model(tmp_path / "model.keras", vars(examples))
        np.testing.assert_allclose(in_plain_keras(x), expected, atol=1e-5)


def test_a_frozen_layer_stays_frozen_in_a_file_that_keras_wrote(vectors, tmp_path):
    model = around(examples.Shaped(4))
    model.layers[0].trainable = False
    model.save(tmp_path / "m.keras")
    with pytest.raises(InputError, match="--trust_code"):
        build_network(ModelChoice(str(tmp_path / "m.keras"), "public"), vectors)
    choice = ModelChoice(str(tmp_path / "m.keras"), "public", trust_code=True)
    network = build_network(choice, vectors)
    assert len(network.frozen_features.weights) == 2
    assert_usable(network, vectors, tmp_path)


@pytest.mark.slow
def test_a_transformer_trains_loads_and_exports(tmp_path):
    x = np.random.default_rng(0).integers(0, 300, (200, 6))
    y, model = x[:, 0] % 3, examples.SubclassedTransformer()
    options = {"epsilon": 3, "epochs": 1, "calibration_fraction": 0.3, "method": "sr"}
    trained = tfdpsc.fit(model, x, y, output_dir=tmp_path / "run", **options).calibrate()
    loaded = tfdpsc.load(tmp_path / "run")
    np.testing.assert_array_equal(loaded.predict(x).probabilities, trained.predict(x).probabilities)
    assert (loaded.export(tmp_path / "served", push_anyway=True) / "saved_model.pb").is_file()

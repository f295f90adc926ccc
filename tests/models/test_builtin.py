import random
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_sample_image

from tests.models.checks import assert_usable, names, outputs, raw_rows
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.models.build import build_network
from tfdpsc.models.layers.scattering import Scattering, scatter
from tfdpsc.models.settings import ModelChoice

DIGITS = tuple("0123456789")


def pictures(*shape):
    return Schema("image", DIGITS, shape, "uint8")


@pytest.mark.parametrize(
    ("name", "shape"), [("mlp", (5,)), ("cnn", (9, 13, 3)), ("scatter", (17, 22))]
)
def test_built_in_models_are_usable(name, shape, tmp_path):
    schema = Schema("array", DIGITS, shape, "uint8")
    network = build_network(ModelChoice(name), schema)
    x = raw_rows(schema)
    np.testing.assert_allclose(outputs(network, x), network.model(x / 255), atol=1e-4)
    assert_usable(network, schema, tmp_path)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("mlp", (5,)), ("cnn", (9, 13, 3)), ("scatter", (17, 22)), ("signal", (32, 2))],
)
def test_the_probes_that_a_run_skips_find_nothing(name, shape, monkeypatch):
    monkeypatch.setattr(probing, "is_row_wise", lambda model: False)
    model = build_network(ModelChoice(name), Schema("array", DIGITS, shape)).model
    assert probing.find_problems(model) == []


def test_a_table_is_encoded_in_the_frozen_features(table, tmp_path):
    network = build_network(ModelChoice(), table)
    assert (names(network.frozen_features), names(network.head)) == (["TableEncoder"], ["Dense"])
    assert_usable(network, table, tmp_path)


@pytest.mark.parametrize(
    ("name", "shape", "weights"),
    [
        ("cnn", (28, 28, 1), 26_010),
        ("cnn", (32, 32, 3), 550_570),
        pytest.param("resnet18", (8, 8, 3), 11_173_962, marks=pytest.mark.slow),
        ("scatter", (28, 28, 1), 39_700),
        pytest.param("scatter", (200, 150, 3), 56_360, marks=pytest.mark.slow),
    ],
)
def test_sizes_are_the_published_ones_and_bounded(name, shape, weights):
    assert build_network(ModelChoice(name), pictures(*shape)).head.count_params() == weights


def test_image_models_refuse_other_data(vectors):
    with pytest.raises(InputError, match="needs images"):
        build_network(ModelChoice("cnn"), vectors)


def test_floats_arrive_unchanged_unless_they_are_small_images(vectors):
    x = raw_rows(vectors)
    np.testing.assert_array_equal(build_network(ModelChoice(), vectors).frozen_features(x), x)
    small = Schema("array", DIGITS, (8, 8))
    features = build_network(ModelChoice(), small).frozen_features(16 * raw_rows(small)).numpy()
    np.testing.assert_allclose(features.std(axis=1), 1, atol=1e-4)


def test_scattering_tells_directions_apart_but_not_phases():
    def stripes(phase):
        return np.tile(np.sin(2.2 * np.arange(32) + phase), (32, 1)).astype("float32")

    images = np.stack([stripes(0), stripes(1.5), stripes(0).T, np.zeros((32, 32), "float32")])
    assert np.isfinite(Scattering()(images[..., None])).all()
    maps = scatter(tf.constant(images[..., None])).numpy()
    first_order = maps.reshape(4, 81, 7, 7)[:, 1:9, 2:5, 2:5].reshape(4, -1)
    shifted, turned = np.linalg.norm(first_order[1:3] - first_order[0], axis=1)
    assert shifted < 0.2 * turned


def test_scattering_puts_a_grey_image_in_its_brightness_maps():
    grey = tf.constant(np.random.default_rng(0).random((2, 8, 8, 1), "float32"))
    maps = scatter(tf.repeat(grey, 3, axis=3)).numpy()
    brightness = np.r_[0, 3:11, 27:35, 51:115]
    np.testing.assert_allclose(maps[:, brightness], scatter(grey), atol=1e-3)
    np.testing.assert_allclose(np.delete(maps, brightness, axis=1), 0, atol=2e-3)


def test_scattering_ignores_the_scale_and_whitens_pictures_that_it_never_saw():
    photo = load_sample_image("china.jpg")[:416].astype("float32")
    tiles = photo.reshape(13, 32, 20, 32, 3).swapaxes(1, 2).reshape(-1, 32, 32, 3)
    features = Scattering()(tiles / 255).numpy()
    assert np.abs(Scattering()(tiles) - features).mean() < 0.02

    def largest_share(maps):
        values = np.linalg.svd(np.concatenate(list(maps), axis=1), compute_uv=False) ** 2
        return values[0] / values.sum()

    assert largest_share(scatter(tf.constant(tiles)).numpy()) > 0.7
    assert largest_share(features.reshape(len(tiles), 115, 49)) < 0.5


def test_the_seed_fixes_weights_but_not_masks_or_global_state(vectors):
    state = random.getstate()
    a, b, c = (build_network(ModelChoice("mlp", dropout=0.5, seed=s), vectors) for s in (1, 1, 2))
    assert random.getstate() == state
    x = raw_rows(vectors)
    np.testing.assert_array_equal(outputs(a, x), outputs(b, x))
    assert not np.allclose(outputs(a, x), outputs(c, x))
    assert not np.allclose(a.head(x, training=True), b.head(x, training=True))


@pytest.mark.slow
def test_plain_keras_loads_our_layers_after_a_light_import(tmp_path):
    build_network(ModelChoice("scatter"), pictures(8, 8, 1)).save(tmp_path)
    script = (
        "import sys, tfdpsc.models.settings;"
        "assert not {'tensorflow', 'keras'} & set(sys.modules);"
        "import tensorflow, keras; print(keras.saving.load_model(sys.argv[1]).output_shape)"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "model.keras")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.strip() == "(None, 10)", done.stderr

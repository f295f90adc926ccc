"""The scale and the size at which pictures reach an imported model."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from PIL import Image

from tests.models.checks import outputs, probabilities, raw_rows
from tfdpsc.components.inputs import ModelSource
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.components.workflow import Training
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.models import stored
from tfdpsc.models.build import build_network, network_from_model, picture_shape
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice

pytestmark = pytest.mark.filterwarnings("ignore")


def model_for(shape, *first):
    pooled = [layers.Conv2D(2, 1), layers.GlobalMaxPooling2D(), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(shape), *first, *pooled])


@pytest.mark.parametrize(
    ("options", "ends"),
    [({"pixel_range": (-1, 1)}, [-1, 1]), ({}, [0, 1]), ({"rescale": "no"}, None)],
)
def test_the_raw_model_scales_as_training_does(options, ends, images, tmp_path):
    model, x = model_for((8, 8, 1)), raw_rows(images)
    expected = model(x if ends is None else ends[0] + (ends[1] - ends[0]) * x / 255)
    network_from_model(model, images, ModelChoice(**options)).save(tmp_path)
    network = Network.load(tmp_path)
    np.testing.assert_allclose(probabilities(network, x), expected, atol=1e-5)
    np.testing.assert_allclose(network.raw_model()(np.uint8(x)), expected, atol=1e-5)
    np.testing.assert_allclose(network.model(x), model(x), atol=1e-5)
    assert stored.pixel_range(tmp_path) == ends


def test_a_network_of_version_2_has_no_pixel_range_and_loads(images, tmp_path):
    network, x = network_from_model(model_for((8, 8, 1)), images, ModelChoice()), raw_rows(images)
    network.save(tmp_path)
    record = json.loads((tmp_path / "network.json").read_text())
    assert record["format_version"] == 3
    del record["wiring"]["pixel_range"], record["wiring"]["packed"]
    record["wiring"]["divide"] = False
    (tmp_path / "network.json").write_text(json.dumps({**record, "format_version": 2}))
    assert stored.pixel_range(tmp_path) is None
    loaded = Network.load(tmp_path)
    np.testing.assert_allclose(probabilities(loaded, x / 255), probabilities(network, x), atol=1e-5)


@pytest.mark.parametrize("ends", [(1,), (1, -1), (0, np.nan), "-1,1", ("a", "b"), (0, 1, 2), ()])
def test_a_range_is_two_rising_numbers(ends):
    with pytest.raises(InputError, match="two rising numbers"):
        ModelChoice(pixel_range=ends)


def test_a_range_that_cannot_apply_is_refused(images, vectors):
    choice = ModelChoice(pixel_range=(-1, 1))
    assert choice.fingerprint() == ModelChoice(pixel_range=(-1.0, 1.0)).fingerprint()
    with pytest.raises(InputError, match="Drop one"):
        ModelChoice(pixel_range=(-1, 1), rescale="no")
    with pytest.raises(InputError, match="model of your own"):
        build_network(choice, images)
    with pytest.raises(InputError, match="holds none"):
        network_from_model(keras.Sequential([layers.Dense(3)]), vectors, choice)
    with pytest.raises(InputError, match="twice"):
        network_from_model(model_for((8, 8, 1), layers.Rescaling(1 / 127.5, -1)), images, choice)


@pytest.mark.parametrize("family", ["mobilenet_v2", "resnet50", "densenet"])
def test_an_h5_file_with_preprocess_input_loads(family, tmp_path):
    schema, inputs = Schema("image", ("a", "b", "c"), (8, 8, 3), "uint8"), keras.Input((8, 8, 3))
    x = layers.Flatten()(getattr(keras.applications, family).preprocess_input(inputs))
    model = keras.Model(inputs, layers.Dense(3)(layers.Add()([x, x])))
    model.save(tmp_path / "m.h5")
    network = build_network(ModelChoice(str(tmp_path / "m.h5"), "public"), schema)
    network.save(tmp_path / "saved")
    x = raw_rows(schema)
    np.testing.assert_allclose(outputs(Network.load(tmp_path / "saved"), x), model(x), rtol=1e-3)


@pytest.mark.parametrize(
    ("takes", "options", "read", "expected"),
    [
        ((20, 30, 3), {}, (64, 64, 1), (20, 30, 3)),
        ((None, None, 3), {}, (28, 28, 1), (28, 28, 3)),
        ((160, 160, 3), {"backbone": True}, (64, 64, 1), (160, 160, 1)),
        ((160, 160, 3), {"backbone": True}, (32, 32, 3), (32, 32, 3)),
        ((None, None, 3), {"backbone": True, "backbone_size": 96}, (64, 64, 3), (96, 96, 3)),
    ],
)
def test_the_shape_follows_the_model(takes, options, read, expected):
    assert picture_shape(ModelChoice(**options), model_for(takes), read) == expected


@pytest.mark.parametrize(("image_size", "expected"), [(None, (10, 14, 3)), (6, None)])
def test_a_folder_of_pictures_is_read_at_the_models_size(image_size, expected, tmp_path):
    for index in range(300):
        path = tmp_path / "pictures" / "abc"[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (12 + index % 5, 12), index % 256).save(path)
    settings = Settings.of({"epsilon": 3})
    data = Source(str(tmp_path / "pictures"), image_size=image_size)
    model = ModelSource(settings.model, model_for((10, 14, 3)))
    pipeline = Training(tmp_path / "run", data, model, settings, "train")
    with Run(pipeline.folder, settings).locked() as run:
        if expected is None:
            with pytest.raises(InputError, match=r"\(10, 14, 3\).*\(6, 6, 1\)"):
                pipeline._plan(run)
        else:
            pipeline._plan(run)
            assert run.examples.split("train").x.shape[1:] == expected


def test_values_are_not_rounded_to_the_float_that_a_model_declares():
    model = keras.Sequential([keras.Input((2,), dtype="float16"), layers.Dense(3)])
    network = network_from_model(model, Schema("array", ("a", "b", "c"), (2,)), ModelChoice())
    x, (kernel, bias) = np.float32([[1e5, 2049]]), model.get_weights()
    logits = network.head(network.frozen_features(x))
    np.testing.assert_allclose(logits, x @ kernel + bias, rtol=1e-4)

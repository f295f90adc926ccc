"""Keras's random image layers: cheap in the private step, and drawn for each unit alone."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.models.checks import outputs, raw_rows
from tests.training.clipping.reference import classifier, cross_entropy, draw, engine_for, flat_sum
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import tf_internals
from tfdpsc.models.build import network_from_model
from tfdpsc.models.keras_internals import global_seed_state, seed_states
from tfdpsc.models.layers import augmentation
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.training.clipping import chunks, unit_loss
from tfdpsc.training.clipping.unit_loss import UnitLoss

pytestmark = pytest.mark.unchecked

CLIP = 0.01
PICTURES = Schema("image", ("a", "b", "c"), (8, 8, 3), "uint8")
UNIT = {"value_range": (0, 1)}


def common():
    return [
        *(layers.ZeroPadding2D(2), layers.RandomCrop(8, 8), layers.RandomFlip()),
        *(layers.RandomRotation(0.2), layers.RandomBrightness(0.2, **UNIT)),
    ]


def others():
    return [
        *(layers.RandomZoom(0.2), layers.RandomTranslation(0.1, 0.1), layers.RandomShear(0.1)),
        *(layers.RandomContrast(0.2), layers.RandomHue(0.2), layers.RandomSaturation(0.2)),
        *(layers.RandomGrayscale(), layers.RandomErasing(**UNIT)),
        *(layers.RandomInvert(0.5, **UNIT), layers.RandomPosterization((3, 6), **UNIT)),
        *(layers.RandomPerspective(), layers.GaussianNoise(0.1), layers.SpatialDropout2D(0.1)),
        *(layers.RandomSharpness(0.3), layers.RandomGaussianBlur()),
    ]


def on_pictures(*first):
    return keras.Sequential([keras.Input((8, 8, 3)), *first, layers.Flatten(), layers.Dense(3)])


@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
@pytest.mark.parametrize("fill_mode", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
def test_the_warp_is_tensorflows(interpolation, fill_mode):
    rng = np.random.default_rng(0)
    spread = [1, 1, 12, 1, 1, 12, 0.01, 0.01]
    arguments = {
        "images": tf.constant(rng.random((20, 5, 7, 3)), tf.float32),
        "transforms": tf.constant(rng.normal(0, spread, (20, 8)), tf.float32),
        "output_shape": tf.constant([5, 7]),
        "fill_value": 0.3,
        "interpolation": interpolation,
        "fill_mode": fill_mode,
    }
    expected = tf.raw_ops.ImageProjectiveTransformV3(**arguments)
    np.testing.assert_allclose(augmentation.warp(**arguments), expected, atol=1e-4)


def test_the_colour_conversions_are_tensorflows():
    colours = tf.constant(np.random.default_rng(0).integers(0, 5, (200, 3)) / 4, tf.float32)
    for name in ("rgb_to_hsv", "hsv_to_rgb"):
        expected = getattr(tf.image, name)(colours)
        np.testing.assert_allclose(getattr(augmentation, name)(colours), expected, atol=1e-5)


@pytest.mark.parametrize(
    "make", [lambda: layers.RandomSharpness(0.9), lambda: layers.RandomGaussianBlur((1, 1), (3, 5))]
)
def test_the_filters_are_keras_own(make):
    layer, images = make(), 255 * np.random.default_rng(0).random((2, 5, 7, 3), np.float32)
    drawn = layer.get_random_transformation(images)
    expected = layer.transform_images(images, drawn)
    with augmentation.vectorizable(keras.Sequential([layer])):
        np.testing.assert_allclose(layer.transform_images(images, drawn), expected, atol=1e-3)


def test_the_draws_have_their_distributions():
    model, size = on_pictures(), (20_000,)
    stock = tf.random.stateless_uniform
    with unit_loss.seeded(model, [*seed_states(model), global_seed_state()], tf.constant([3, -4])):
        uniform, again = (keras.random.uniform(size, -1, 3).numpy() for _ in range(2))
        normal = keras.random.normal(size, 1, 2).numpy()
        whole = keras.random.randint(size, 2, 6).numpy()
        coarse = keras.random.uniform(size, dtype="bfloat16").numpy()
    assert tf.random.stateless_uniform is stock
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.06)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.5, 0.8413]), [-3, 1, 3], atol=0.15)
    np.testing.assert_allclose(np.bincount(whole) / size, [0, 0, *[0.25] * 4], atol=0.02)
    np.testing.assert_allclose(np.corrcoef([uniform, again, normal]), np.eye(3), atol=0.03)
    assert coarse.max() < 1


def test_a_crop_is_keras_own_and_reaches_every_place():
    layer, image = layers.RandomCrop(2, 3), np.arange(20.0, dtype="f").reshape(1, 4, 5, 1)
    model, corners = keras.Sequential([layer]), set()
    for seed in range(60):
        with unit_loss.seeded(model, [layer.generator.state], tf.constant([seed, 0])):
            crop = layer(image, training=True).numpy()
        top, left = divmod(int(crop.flat[0]), 5)
        np.testing.assert_array_equal(crop, image[:, top : top + 2, left : left + 3])
        corners.add((top, left))
    assert len(corners) == 9


@pytest.mark.parametrize("make", [common, pytest.param(others, marks=pytest.mark.slow)])
def test_a_chunk_needs_no_loop_over_its_units(make):
    unit = UnitLoss(on_pictures(*make()), cross_entropy, 1, 3)
    backward = chunks.backward_pass(unit, None)
    mapped = tf.function(
        lambda chunk: tf_internals.vectorized_map(backward, chunk), autograph=False
    )
    chunk = tf.nest.map_structure(lambda part: tf.zeros([4, *part.shape], part.dtype), unit.spec)
    definition = mapped.get_concrete_function(chunk).graph.as_graph_def()
    assert not [node.name for node in tf_internals.nodes_of(definition) if "While" in node.op]


@pytest.mark.slow
def test_a_units_draws_depend_on_no_other_unit_and_on_no_chunk():
    model = classifier((8, 8, 3), *common())
    engine = engine_for("layerwise", model, CLIP)
    assert engine.uses_xla
    features, batch = draw(model)
    features[:] = np.abs(features[0]) / 4  # So that only their draws tell the units apart.
    batch = dataclasses.replace(batch, unit_weights=np.ones(7, np.float32))
    whole = engine.clipped_sum(features, batch).fetch()[0]
    assert len(np.unique(whole[:, 0, 0])) == 7

    def added_by_unit_1(features):
        rest = batch.take(np.arange(7) != 1)
        return flat_sum(engine, features, batch) - flat_sum(engine, features, rest)

    alone = flat_sum(engine, features, batch.take([1]))
    np.testing.assert_allclose(added_by_unit_1(features), alone, atol=1e-4 * CLIP)
    for value in (1e18, np.nan):
        extreme = features.copy()
        extreme[batch.rows[1]] = value
        assert np.linalg.norm(added_by_unit_1(extreme)) <= 1.0001 * CLIP

    other = engine_for("vectorized", model, CLIP, chunk_size=3)
    np.testing.assert_allclose(other.clipped_sum(features, batch).fetch()[0], whole, atol=1e-4)
    next_step = engine.clipped_sum(features, dataclasses.replace(batch, seed=1)).fetch()[0]
    assert not np.isclose(next_step, whole).all(axis=-1).any()


def test_inference_sees_the_picture_as_it_is(tmp_path):
    model, x = on_pictures(*common(), layers.RandomShear(0.1, (0.1, 0.2))), raw_rows(PICTURES)
    expected = model.layers[-1](tf.reshape(x / 255, [4, -1]))
    network_from_model(model, PICTURES, ModelChoice()).save(tmp_path)
    np.testing.assert_allclose(outputs(Network.load(tmp_path), x), expected, atol=1e-5)
    plain = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(plain(x / 255, training=False), expected, atol=1e-5)
    [shear] = [layer for layer in plain.layers if isinstance(layer, layers.RandomShear)]
    assert (shear.x_factor, shear.y_factor) == ((-0.1, 0.1), (0.1, 0.2))


@pytest.mark.parametrize(
    ("first", "cure"),
    [
        (lambda: [layers.RandomBrightness(0.2)], r"\(0, 1\)"),
        (lambda: [layers.Rescaling(1 / 127.5, -1), layers.RandomContrast(0.2)], r"\(-1, 1\)"),
        (lambda: [layers.RandomBrightness(0.2), layers.Rescaling(1 / 255)], None),
        (lambda: [layers.Rescaling(1 / 255), layers.RandomContrast(0.2)], None),
    ],
)
def test_a_value_range_that_would_ruin_the_pictures_is_refused(first, cure):
    if cure is None:
        assert not network_from_model(on_pictures(*first()), PICTURES, ModelChoice()).wiring.divide
    else:
        with pytest.raises(InputError, match=f"Give it value_range={cure}"):
            network_from_model(on_pictures(*first()), PICTURES, ModelChoice())

"""How engines are made, fed and seeded."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.training.clipping.reference import (
    chunk_size,
    classifier,
    cross_entropy,
    draw,
    engine_for,
    flat_sum,
    one_by_one,
)
from tfdpsc.errors import InputError
from tfdpsc.privacy.events import Plan
from tfdpsc.selection.losses import CrossEntropy
from tfdpsc.training import released_means
from tfdpsc.training.clipping import chunks, engines, gradients
from tfdpsc.training.clipping.unit_loss import UnitLoss
from tfdpsc.training.settings import TrainingSettings

pytestmark = pytest.mark.unchecked


class RecordedSource:
    def __init__(self, features):
        self.shape, self._features, self.sizes = features.shape, features, []

    def __getitem__(self, rows):
        self.sizes.append(rows.size)
        return self._features[rows]


@pytest.mark.parametrize("per_call", [1, 2])
def test_an_engine_compiles_once_for_any_batch_and_reads_the_live_weights(per_call, monkeypatch):
    monkeypatch.setattr(engines, "chunking_for", lambda *_: chunks.Chunking(4, per_call, 2))
    traces, clip_and_sum = [], gradients.clip_and_sum

    def clip(*arguments):
        traces.append("step")
        return clip_and_sum(*arguments)

    monkeypatch.setattr(gradients, "clip_and_sum", clip)

    def loss(outputs, targets):
        traces.append("loss")
        return cross_entropy(outputs, targets)

    model = classifier((3,))
    engine = engine_for("auto", model, None, loss=loss)
    for units in (21, 1, 4, 17):  # A smaller batch leaves an earlier one's units in the buffers.
        model.set_weights([weight + np.arange(3) / units for weight in model.get_weights()])
        features, batch = draw(model, units)
        expected = batch.unit_weights @ one_by_one(model, features, batch)[0]
        source = RecordedSource(features)
        for given in (source, features, np.asfortranarray(features, np.float64)):
            np.testing.assert_allclose(flat_sum(engine, given, batch), expected, atol=1e-5)
        assert sum(source.sizes) == units and max(source.sizes) <= 4 * per_call
    assert traces == ["loss", "step"]  # Their Python code runs only while a graph is made.
    with pytest.raises(IndexError, match="outside the 5 rows"):
        engine.clipped_sum(features[:5], batch)


def test_dropout_follows_the_seed_and_the_row_but_not_the_engine_or_the_chunk():
    model = classifier((2000,), layers.Dropout(0.25), layers.Dropout(0.2))
    _, batch = draw(model)
    features = np.ones((7, 2000), np.float32)
    engine = engine_for("layerwise", model, 1.0)

    def kept(unit, seed):
        one = dataclasses.replace(batch.take([unit]), seed=seed)
        return engine.clipped_sum(features, one).gradients[0].numpy().any(axis=1)

    masks = [kept(0, 1), kept(1, 1), kept(0, 2), kept(0, 2**63), kept(0, 2**32 + 1)]
    np.testing.assert_allclose(np.mean(masks, axis=1), 0.75 * 0.8, atol=0.06)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(5), atol=0.13)
    other = engine_for("vectorized", model, 1.0, chunk_size=3)
    np.testing.assert_allclose(
        flat_sum(other, features, batch), flat_sum(engine, features, batch), atol=1e-5
    )


def test_dropout_keeps_the_mean_and_other_random_layers_draw_for_each_unit():
    mean = layers.Lambda(lambda x: keras.ops.mean(x, axis=1, keepdims=True))
    model = classifier((4000,), layers.Dropout(0.5), mean, layers.GaussianNoise(0.01))
    model.set_weights([np.ones((1, 3)), np.zeros(3)])
    engine = engine_for("layerwise", model, 1.0)
    _, batch = draw(model)
    ones = engine.clipped_sum(np.ones((7, 4000), np.float32), batch).fetch()[0]
    np.testing.assert_allclose(ones, 1, atol=0.1)
    noise = engine.clipped_sum(np.zeros((7, 4000), np.float32), batch).fetch()[0]
    assert len(np.unique(noise[:, 0, 0])) == 7


class EagerOnly(layers.Layer):
    def call(self, x):
        return x * float(x.numpy().mean())

    def compute_output_shape(self, shape):
        return shape


def test_a_model_that_cannot_be_traced_is_refused_with_a_cure():
    model = classifier((3,), EagerOnly())
    with pytest.raises(InputError, match=r"layerwise engine cannot.*EagerOnly.*--engine=auto"):
        engine_for("layerwise", model, 1.0)
    with pytest.raises(InputError, match=r"inside a tf\.function"):
        engine_for("auto", model, 1.0)
    assert not any("call" in vars(layer) for layer in model.layers)


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="engine must be one of"):
        TrainingSettings(engine="fast")
    with pytest.raises(InputError, match="l2_norm_clip"):
        Plan(1.0, 1, float("nan"), 1.0, 1.0)


@pytest.mark.parametrize(
    ("positions", "width", "kind"),
    [
        (1, 2, gradients.Factored),
        (16, 512, gradients.Factored),
        (196, 32, gradients.Full),
    ],
)
def test_a_kernel_stays_factored_only_where_that_is_cheaper(positions, width, kind):
    factor = tf.zeros([2, positions, width])
    assert type(gradients.combine([(factor, factor)], width)) is kind


def test_chunks_shrink_as_units_grow_and_waste_little_of_a_usual_batch():
    sizes = [chunk_size(numbers, 1000, 8192) for numbers in (10**2, 10**4, 10**10)]
    assert sizes[0] > sizes[1] > sizes[2] == 1
    for expected in (256, 512, 2048):
        size = chunk_size(2000, 500_000, expected)
        assert -expected % size < 0.15 * expected


def varied(*body, **options):
    return classifier((4, 2), layers.Dense(3, **options), *body, layers.Dropout(0.0))


@pytest.mark.parametrize(
    "body", [tuple, pytest.param(lambda: [layers.GRU(2)], marks=pytest.mark.slow)]
)
def test_an_equal_model_is_not_compiled_again_and_its_engine_reads_its_own_weights(body):
    first, second = varied(*body()), varied(*body())
    made = [engine_for("auto", model, None) for model in (first, second)]
    assert made[0].step.graph is made[1].step.graph
    features, batch = draw(first)
    for model, engine in zip((first, second), made, strict=True):
        expected = batch.unit_weights @ one_by_one(model, features, batch)[0]
        np.testing.assert_allclose(flat_sum(engine, features, batch), expected, atol=1e-4)


def test_a_model_with_other_names_is_not_compiled_again():
    def graph(*names):
        model = classifier((4,), *(layers.Dense(3, name=name) for name in names))
        return engine_for("auto", model, None).step.graph

    assert graph("a_8", "a_9") is graph("a_9", "a_10")


def test_any_other_computation_or_clip_norm_is_compiled_anew():
    def graph(scale=1.0, clip_norm=1.0, activation=None):
        model = varied(layers.Rescaling(scale), activation=activation)
        return engine_for("auto", model, clip_norm).step.graph

    graphs = [graph(), graph(2.0), graph(2.0, 0.5), graph(2.0, 0.5, "relu")]
    assert len(set(graphs)) == 4


def test_only_a_small_linear_step_goes_without_xla():
    def uses_xla(width, *body):
        unit = UnitLoss(classifier((width,), *body), CrossEntropy(3).loss, 1, 1)
        return engines.make_engine("auto", unit, 1.0, 256).uses_xla

    assert [uses_xla(9), uses_xla(9000), uses_xla(9, layers.ReLU())] == [False, True, True]
    # Without XLA, a record's zero would stop the training here.
    assert uses_xla(9, layers.Lambda(lambda x: tf.cast(7 // tf.cast(x, "int32"), "float32")))


def test_models_that_differ_only_in_a_frozen_layers_width_share_no_step():
    for width in (5, 7):
        model = classifier((4,), *(layers.Dense(n, trainable=False) for n in (width, 3)))
        engine, (features, batch) = engine_for("vectorized", model, None), draw(model)
        expected = batch.unit_weights @ one_by_one(model, features, batch)[0]
        np.testing.assert_allclose(flat_sum(engine, features, batch), expected, atol=1e-4)


def test_a_shared_step_reads_its_own_models_constants_and_mean():
    graphs = []
    for mean in np.random.default_rng(0).normal(size=(2, 200)).astype(np.float32):
        head = keras.Sequential([keras.Input((200,)), layers.Dense(3)])
        scale = tf.constant(mean / 10)  # TensorFlow keeps one so large outside the graph.
        body = layers.Lambda(lambda x, scale=scale: x * scale), released_means.centred(head, mean)
        model = keras.Sequential([keras.Input((200,)), *body])
        engine, (features, batch) = engine_for("auto", model, None), draw(model)
        expected = batch.unit_weights @ one_by_one(model, features, batch)[0]
        np.testing.assert_allclose(flat_sum(engine, features, batch), expected, atol=1e-3)
        graphs.append(engine.step.graph)
    assert graphs[0] is graphs[1]


def test_a_layer_may_draw_integers_from_a_seed_that_is_a_plain_list():
    def shifted(x):
        return x + tf.cast(tf.random.stateless_uniform([4], [1, 2], 0, 5, tf.int32), x.dtype)

    assert engine_for("auto", classifier((4,), layers.Lambda(shifted)), 1.0).name == "layerwise"

"""One more unit moves the sum by at most the clip norm, and leaves the other units alone."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.training.clipping.reference import CLASSES, classifier, draw, engine_for, flat, flat_sum
from tfdpsc.errors import InputError
from tfdpsc.training.clipping import gradients, layer_rules
from tfdpsc.training.clipping.chunks import Batch
from tfdpsc.training.clipping.gradients import clip_and_sum

CLIP = 0.01
ROUNDING = 1e-4
ADDED = 1  # Early in the batch, so that adding it moves other units to other slots and chunks.
pytestmark = [
    pytest.mark.unchecked,
    pytest.mark.xdist_group("sensitivity"),
]  # So that each engine is compiled once.


@pytest.fixture(
    scope="module",
    params=[
        ("layerwise", "float32"),
        ("layerwise", "mixed_float16"),
        pytest.param(("layerwise", "mixed_bfloat16"), marks=pytest.mark.slow),
        ("vectorized", "float32"),
        ("tfp", "float32"),
    ],
    ids="-".join,
)
def case(request):
    name, policy = request.param
    shared = layers.Dense(20, "relu", dtype=policy)
    body = [layers.Conv1D(20, 2, dtype=policy), layers.Dropout(0.3, dtype=policy), shared, shared]
    inputs = x = keras.Input((2, 2))
    for layer in [*body, layers.Flatten(dtype=policy), layers.Dense(CLASSES, dtype=policy)]:
        x = layer(x)
    model = keras.Model(inputs, x)
    engine = engine_for(name, model, CLIP, rows=2)
    features, batch = draw(model, rows=2)
    return engine, features, dataclasses.replace(batch, unit_weights=np.ones(7, np.float32))


def added_by_one_unit(engine, features, batch):
    others = batch.take(np.arange(len(batch.rows)) != ADDED)
    return flat_sum(engine, features, batch) - flat_sum(engine, features, others)


def test_an_ordinary_unit_adds_its_own_clipped_gradient(case):
    engine, features, batch = case
    added = added_by_one_unit(engine, features, batch)
    assert np.linalg.norm(added) == pytest.approx(CLIP, rel=ROUNDING)
    alone = flat_sum(engine, features, batch.take([ADDED]))
    np.testing.assert_allclose(added, alone, atol=ROUNDING * CLIP)


def test_an_extreme_unit_adds_at_most_the_clip_norm(case):
    engine, features, batch = case
    for size in (1e-30, 1e-20, 1e4, 1e12, 1e18, 1e30, 1e38):
        for target_size in (1, 1e18, 1e30):
            extreme, targets = features.copy(), batch.targets.copy()
            extreme[batch.rows[ADDED]] *= size
            targets[ADDED] *= target_size
            added = added_by_one_unit(engine, extreme, dataclasses.replace(batch, targets=targets))
            assert np.linalg.norm(added) <= CLIP * (1 + ROUNDING)


def test_a_unit_that_is_not_finite_adds_zero(case):
    engine, features, batch = case
    for value in (np.nan, np.inf, -np.inf):
        spoiled, targets = features.copy(), batch.targets.copy()
        spoiled[batch.rows[ADDED, 1], 0, 0] = targets[ADDED, 0, 0] = value
        for inputs in ((spoiled, batch), (features, dataclasses.replace(batch, targets=targets))):
            assert np.linalg.norm(added_by_one_unit(engine, *inputs)) < ROUNDING * CLIP


def test_padding_is_never_read(case):
    engine, features, batch = case
    row_weights, targets, spoiled = batch.row_weights.copy(), batch.targets.copy(), features.copy()
    row_weights[0, 0] = row_weights[2] = row_weights[-1, 1] = 0
    padded = dataclasses.replace(batch, row_weights=row_weights)
    spoiled[batch.rows[row_weights == 0]] = targets[row_weights == 0] = np.nan
    expected = engine.clipped_sum(features, padded)
    result = engine.clipped_sum(spoiled, dataclasses.replace(padded, targets=targets))
    assert np.isfinite(flat(result.gradients)).all()
    np.testing.assert_array_equal(flat(result.gradients), flat(expected.gradients))
    np.testing.assert_array_equal(result.fetch()[0], expected.fetch()[0])


def test_an_empty_batch_gives_zeros(case):
    engine, features, batch = case
    result = engine.clipped_sum(features, batch.take(slice(0)))
    assert result.fetch()[0].shape == (0, 2, CLASSES)
    assert flat(result.gradients).size and not flat(result.gradients).any()


@pytest.mark.parametrize("clip_norm", [CLIP, None])
def test_an_infinite_feature_adds_zero_behind_a_saturating_layer(clip_norm):
    model = classifier((3,), layers.Activation("tanh"))
    features, batch = draw(model)
    features[batch.rows[ADDED], 0] = np.inf
    added = added_by_one_unit(engine_for("layerwise", model, clip_norm), features, batch)
    assert np.linalg.norm(added) < 1e-5


class Lookup(layers.Layer):
    """Gathers from a function of its table, so that the tape itself makes the gradient dense."""

    def build(self, shape):
        self.table = self.add_weight((6, 3))

    def call(self, indices):
        return tf.gather(tf.tanh(self.table), indices)


@pytest.mark.parametrize(
    ("name", "make_layer"),
    [
        ("layerwise", lambda: layers.Embedding(6, 3)),
        ("vectorized", lambda: layers.Embedding(6, 3)),
        ("layerwise", Lookup),
    ],
)
def test_indices_out_of_range_reach_no_other_unit(name, make_layer):
    model = classifier((4,), make_layer(), dtype="int32")
    engine = engine_for(name, model, CLIP)
    features, batch = draw(model)
    for indices in ([5, 6, 12, 1e9], [-1, 5, -7, -13], [np.nan, 6, 7, 12]):
        features[batch.rows[ADDED]] = indices
        added = added_by_one_unit(engine, features, batch)
        alone = flat_sum(engine, features, batch.take([ADDED]))
        np.testing.assert_allclose(added, alone, atol=ROUNDING * CLIP)
        assert np.linalg.norm(added) <= CLIP * (1 + ROUNDING)


def misreporting(monkeypatch, change):
    """Makes the layer rules report `change(use)` for each use of a kernel."""
    recording = layer_rules.recording

    @contextlib.contextmanager
    def wrong(model, tape):
        with recording(model, tape) as uses:
            yield uses
        uses[:] = map(change, uses)

    monkeypatch.setattr(layer_rules, "recording", wrong)


def test_a_wrong_layer_rule_cannot_break_the_bound(monkeypatch):
    misreporting(monkeypatch, lambda use: use._replace(activations=7 * use.activations - 9))
    model = classifier((4,), layers.Embedding(6, 3), dtype="int32")
    engine = engine_for("layerwise", model, CLIP)
    features, batch = draw(model)
    added = added_by_one_unit(engine, features, batch)
    assert np.linalg.norm(added) == pytest.approx(batch.unit_weights[ADDED] * CLIP, rel=ROUNDING)
    alone = flat_sum(engine, features, batch.take([ADDED]))
    np.testing.assert_allclose(added, alone, atol=ROUNDING * CLIP)


def test_a_layer_rule_whose_gradient_would_be_broadcast_is_refused(monkeypatch):
    misreporting(monkeypatch, lambda use: use._replace(activations=use.activations[:, :1]))
    model = keras.Sequential([keras.Input((4,)), layers.Dense(CLASSES, use_bias=False)])
    with pytest.raises(InputError, match="Cannot reshape"):
        engine_for("layerwise", model, CLIP)


@pytest.mark.parametrize("name", ["auto", "tfp"])
def test_randomness_that_follows_the_place_in_the_batch_is_refused(name):
    model = classifier((3,), layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), output_shape=(3,)))
    with pytest.raises(InputError, match="outside Keras, with RandomUniform"):
        engine_for(name, model, CLIP)


def test_a_layer_that_mixes_rows_sees_one_unit_and_keeps_no_statistics():
    model = classifier((2, 3), layers.Dense(4), layers.BatchNormalization())
    before = flat(model.non_trainable_variables)
    features, batch = draw(model)
    features[batch.rows[ADDED]] *= 100
    added = added_by_one_unit(engine_for("layerwise", model, CLIP), features, batch)
    assert np.linalg.norm(added) <= CLIP * (1 + ROUNDING)
    np.testing.assert_array_equal(flat(model.non_trainable_variables), before)


def test_a_unit_weight_above_one_counts_as_one(case):
    engine, features, batch = case
    one = batch.take([0])
    heavy = Batch(one.rows, one.targets, one.row_weights, np.float32([5]), 0)
    assert np.linalg.norm(flat_sum(engine, features, heavy)) <= CLIP * (1 + ROUNDING)


@tf.function(jit_compile=True, autograph=False)
def clipped(inputs, output_gradients):
    return clip_and_sum(
        [gradients.Factored(inputs[None], output_gradients[None])], tf.ones(1), 1.0
    )[0]


def clipped_norm(inputs, output_gradients):
    """The norm of one unit's factored gradient after clipping to 1."""
    return np.linalg.norm(flat(clipped(np.float32(inputs), np.float32(output_gradients))))


def test_a_wide_kernel_gets_zero_from_a_unit_that_is_not_finite():
    assert clipped_norm(np.full((1, 3), np.nan), np.ones((1, 256))) == 0
    assert clipped_norm(np.ones((1, 3)), np.ones((1, 256))) == pytest.approx(1, rel=ROUNDING)


def test_inputs_whose_squares_underflow_are_still_clipped():
    assert 0.5 < clipped_norm(np.full((1, 4096), 1e-19), np.full((1, 1), 1e19)) <= 1 + ROUNDING


def test_terms_that_nearly_cancel_are_still_clipped():
    rng = np.random.default_rng(0)
    for gap in np.repeat(10.0 ** -np.arange(1, 9), 5):
        inputs, output_gradients = rng.normal(size=(2, 1, 300)) * 1e5
        nearly = inputs * (1 + gap * rng.normal(size=300))
        norm = clipped_norm(
            np.vstack([inputs, nearly]), np.vstack([output_gradients, -output_gradients])
        )
        assert norm <= 1 + 1e-5
        assert gap < 0.1 or norm > 1 - 1e-5

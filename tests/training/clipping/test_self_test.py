"""A broken engine is found out on made-up units, and the next one trains."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import blobs, dense, trajectory, units_of
from tests.training.clipping.reference import classifier, engine_for
from tfdpsc.errors import InputError
from tfdpsc.models import tf_internals
from tfdpsc.privacy.events import Plan
from tfdpsc.training import clipping
from tfdpsc.training.clipping import chunks, engines

CLIP = clipping.gradients.clip_and_sum


def unclipped(gradients, weights, clip_norm):
    return CLIP(gradients, weights, None)


def poisoned(gradients, weights, clip_norm):
    sums, norms = CLIP(gradients, weights, clip_norm)
    return [each + 0 * tf.reduce_sum(norms) for each in sums], norms


def backwards(gradients, weights, clip_norm):
    sums, norms = CLIP(gradients, weights, clip_norm)
    return [-each for each in sums], norms


def break_engines(monkeypatch, fault, names):
    build = chunks.build

    def broken(name, *arguments, **options):
        monkeypatch.setattr(clipping.gradients, "clip_and_sum", fault if name in names else CLIP)
        return build(name, *arguments, **options)

    monkeypatch.setattr(chunks, "build", broken)


@pytest.mark.parametrize(
    ("fault", "said"),
    [(unclipped, "longer than the clip norm"), (poisoned, "NaN"), (backwards, "plain loop")],
)
def test_each_broken_promise_brings_the_next_engine(fault, said, monkeypatch, caplog):
    break_engines(monkeypatch, fault, ["layerwise"])
    assert engine_for("layerwise", classifier((3,)), 0.1).name == "vectorized"
    [message] = [record.getMessage() for record in caplog.records if "engine" in record.msg]
    assert "layerwise engine failed" in message and said in message


@pytest.mark.slow
def test_training_keeps_its_bound_with_a_vectorizer_that_mixes_units(monkeypatch, caplog):
    real = tf_internals.vectorized_map

    def mixing(function, chunk):
        return tf.nest.map_structure(lambda x: tf.roll(x, 1, 0), real(function, chunk))

    units, plan = units_of(*blobs(8)), Plan(1.0, 1, 0.1, 0.0, 8.0)
    expected = trajectory(dense(6, 3), units, plan)
    assert "failed its test" not in caplog.text
    monkeypatch.setattr(tf_internals, "vectorized_map", mixing)
    engines._recent.clear()
    np.testing.assert_allclose(trajectory(dense(6, 3), units, plan), expected, atol=1e-6)
    assert "The vectorized engine failed" in caplog.text and "loop engine" not in caplog.text


@pytest.mark.slow
def test_with_no_sound_engine_nothing_trains(monkeypatch):
    break_engines(monkeypatch, unclipped, ["layerwise", "vectorized", "loop"])
    with pytest.raises(InputError, match="No engine passes"):
        engine_for("auto", classifier((3,)), 0.1)


@pytest.mark.parametrize(
    "random",
    [
        lambda: layers.Dropout(0.5),
        pytest.param(lambda: layers.GaussianNoise(1.0), marks=pytest.mark.slow),
        pytest.param(lambda: layers.SpatialDropout1D(0.5), marks=pytest.mark.slow),
        pytest.param(lambda: layers.GRU(3, dropout=0.5), marks=pytest.mark.slow),
    ],
)
def test_random_layers_raise_no_false_alarm(random, caplog):
    engine_for("auto", classifier((2, 3), layers.Dense(8), random()), 0.1, rows=2)
    assert "failed its test" not in caplog.text


@pytest.mark.slow
def test_ids_that_arrive_as_floats_raise_no_false_alarm(caplog):
    model = classifier((4,), layers.Embedding(6, 3))
    for name in ("auto", "tfp"):
        engine_for(name, model, 0.1)
    assert "failed its test" not in caplog.text

"""No row changes another's features or scores, even in a model that the probe has let through."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tfdpsc
from tests.serving.exports import member
from tests.support import blobs, units_of
from tfdpsc.data.schema import Schema
from tfdpsc.models import build, probing, row_wise
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.serving import saved_model, signatures, validation
from tfdpsc.serving.predictions import LocalSession
from tfdpsc.training import loop, trials
from tfdpsc.training.clipping.engines import make_engine
from tfdpsc.training.clipping.unit_loss import UnitLoss
from tfdpsc.training.isolation import isolated_call

pytestmark = pytest.mark.unchecked

VECTORS = Schema("array", ("a", "b", "c"), (6,))


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    monkeypatch.setattr(probing, "find_problems", lambda model: [])
    keras.utils.set_random_seed(0)


@keras.saving.register_keras_serializable(package="tests")
def over_batch_maximum(x):
    return x / ops.max(ops.abs(x))


def mixing_model(where):
    inputs = keras.Input((6,))
    x = over_batch_maximum(inputs) if where == "front" else inputs
    x = layers.Dense(8, over_batch_maximum if where == "activation" else None)(x)
    x = x - ops.mean(x) if where == "head" else x
    return keras.Model(inputs, layers.Dense(3)(layers.Dropout(0.3)(x)))


def with_outlier(x):
    return np.vstack([np.full((1, 6), 1e4, np.float32), x[1:]])


def test_one_record_moves_the_clipped_sum_by_the_clip_norm_at_most(monkeypatch):
    """Sums the gradients of all the units that `fit` hands to the loop."""
    sums = []

    class StopError(Exception):
        pass

    def summed(head, units, objective, *_, **__):
        engine = make_engine("auto", UnitLoss(head, objective.loss, 1, 3), 0.1, 256)
        batch = units.batch(np.arange(len(units)), objective, 0.0, Randomness())
        gradients = engine.clipped_sum(units.features, batch).gradients
        sums.append(np.concatenate([np.ravel(g) for g in gradients]))
        raise StopError

    monkeypatch.setattr(loop, "take_steps", summed)
    inputs = keras.Input((6,))
    model = keras.Model(inputs, layers.Dense(3)(over_batch_maximum(inputs)))
    x, y = blobs(300)
    x[0] = np.nan  # Adds zero.
    for rows in (x, with_outlier(x)):
        with pytest.raises(StopError):
            tfdpsc.fit(model, rows, y, epsilon=3, steps=2)
    assert 0 < np.linalg.norm(sums[0] - sums[1]) <= 0.1 * 1.001


@pytest.mark.parametrize("where", ["front", "head", "activation"])
def test_one_record_moves_no_other_score(where, tmp_path):
    made = member(VECTORS, mixing_model(where))
    made.network.save(tmp_path)
    made.network = Network.load(tmp_path)
    methods = {
        name: make_method(name, [made], LossSettings(), ScoreSettings())
        for name in ("sr", "sctd_soft", "mcdo")
    }
    x = blobs(20)[0]
    for scores in Selector(VECTORS, [made]).score([x, with_outlier(x)], methods).values():
        before, after = scores.score.reshape(2, 20)
        np.testing.assert_array_equal(before[1:], after[1:])
        assert before[0] != after[0] and len(set(before)) == 20


def test_one_record_moves_a_trial_score_by_one_at_most():
    inputs = keras.Input((6,))
    head = keras.Model(inputs, (inputs - ops.mean(inputs, 0) / 2)[:, :3])
    x, y = blobs(200)
    other = x.copy()
    other[0, 0] = 1e6
    first, second = (
        trials.count_right(head, units_of(rows, y), Randomness()) for rows in (x, other)
    )
    assert first > 150 and abs(first - second) <= 1


@pytest.mark.slow
def test_the_export_keeps_rows_apart_and_agrees_with_calibration(tmp_path):
    made = member(VECTORS, mixing_model("head"))
    selector = Selector(VECTORS, [made])
    method = make_method("sctd_soft", [made], LossSettings(), ScoreSettings())
    saved_model.write_saved_model(selector, method, SingleThreshold(0.5), tmp_path)
    assert not validation.find_problems(tmp_path, selector, method, SingleThreshold(0.5))
    x = blobs(20)[0]
    served = LocalSession(tmp_path).run(signatures.DEFAULT, {"inputs": with_outlier(x)})["score"]
    np.testing.assert_allclose(served[1:], selector.score([x], {"": method})[""].score[1:], 1e-4)


def masked_text(x):
    x = layers.Embedding(9, 4, mask_zero=True)(ops.cast(ops.abs(x), "int32"))
    return layers.LSTM(3)(x)


def masked_mean(x):
    x = layers.Embedding(9, 4, mask_zero=True)(ops.cast(x > 1, "int32"))
    return layers.GlobalAveragePooling1D()(x)


class HidesItsMask(layers.Layer):
    def build(self, _):
        self.table = layers.Embedding(2, 4, mask_zero=True)
        self.table.build()

    def call(self, x):
        return self.table(ops.cast(x > 0, "int32"))


def attention(x):
    x = layers.Reshape((3, 2))(x)
    return layers.MultiHeadAttention(2, 4)(x, x)


GRAPHS = {
    "attention": attention,
    "dense_on_a_strip": lambda x: layers.Dense(4)(layers.Reshape((1, 3, 2))(x)),
    "dense_on_a_sequence": lambda x: ops.sin(layers.Dense(4)(layers.Reshape((3, 2))(ops.sin(x)))),
    "softmax": lambda x: layers.Softmax(axis=0)(x),
    "softmax_from_the_end": lambda x: layers.Softmax(axis=-2)(x),
    "softmax_of_a_column": lambda x: ops.expand_dims(
        layers.Activation("softmax")(ops.mean(x, axis=1)), 1
    ),
    "mean": lambda x: x - ops.mean(x, axis=0, keepdims=True),
    "nested": lambda x: keras.Sequential([keras.Input((6,)), layers.Softmax(axis=0)])(x),
    "skip": lambda x: layers.Add()([layers.Dense(6)(x), over_batch_maximum(layers.Dense(6)(x))]),
    "padded_with_ones": lambda x: ops.pad(x / ops.max(x), [(0, 0), (1, 1)], constant_values=1.0),
    "branch": lambda x: layers.Lambda(
        lambda v: tf.cond(tf.reduce_max(v) > 2.5, lambda: ops.add(v, v), lambda: -v), (6,)
    )(x),
    "masked_text": masked_text,
    "masked_mean": masked_mean,
    "hidden_mask": lambda x: layers.GlobalAveragePooling1D()(HidesItsMask()(x)),
}


@pytest.mark.filterwarnings("ignore:You are using a softmax")
@pytest.mark.parametrize("name", GRAPHS)
def test_each_row_gets_what_it_would_get_alone(name):
    inputs = keras.Input((6,))
    model = keras.Model(inputs, GRAPHS[name](inputs))
    function = tf.function(
        lambda x: isolated_call(model, x), [tf.TensorSpec([None, 6])], autograph=False
    )
    x = blobs(6)[0]
    alone = np.concatenate([model(row[None]) for row in x])
    for rows in (6, 2, 1, 0):
        np.testing.assert_allclose(function(x[:rows]), alone[:rows], atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn", "scatter"])
def test_built_in_models_run_on_whole_batches(name):
    schema = Schema("image", ("a", "b"), (8, 8, 1), "uint8")
    network = build.build_network(ModelChoice(name, dropout=0.1), schema).with_extra_outputs(1)
    assert row_wise.is_row_wise(network.frozen_features) and row_wise.is_row_wise(network.head)

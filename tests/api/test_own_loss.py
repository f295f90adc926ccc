"""A user's loss gets what Keras would give it, and cannot raise the sensitivity."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import losses, ops
from scipy import special

import tfdpsc
from tests.support import blobs, dense, executions, flat_weights, spends, trajectory, units_of
from tests.support import tfdpsc as command
from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.events import Plan
from tfdpsc.selection.losses import CustomLoss, Form, as_setting, make_loss

pytestmark = pytest.mark.unchecked

QUICK = {"steps": 5, "num_checkpoints": 1, "insecure_seed": 0, "verbose": 0}


def sparse(y_true, y_pred):
    return losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)


def one_hot(y_true, y_pred):
    return -ops.sum(y_true * ops.log_softmax(y_pred), axis=-1)


def gathering(y_true, y_pred):
    return -tf.gather(tf.nn.log_softmax(y_pred), y_true, batch_dims=1)


def mixing(y_true, y_pred):
    """One extreme row would turn every other row's gradient around."""
    return sparse(y_true, y_pred) * tf.stop_gradient(50 - tf.reduce_max(tf.abs(y_pred)))


def not_finite_if_extreme(y_true, y_pred):
    return sparse(y_true, y_pred) * tf.sqrt(50 - tf.reduce_max(tf.abs(y_pred), axis=1))


@pytest.mark.parametrize(
    ("loss", "classes"),
    [
        ("sparse_categorical_crossentropy", 3),
        ("categorical_crossentropy", 3),
        ("binary_crossentropy", 2),
        (losses.SparseCategoricalCrossentropy(), 3),
        (losses.SparseCategoricalCrossentropy(from_logits=True), 7),
        (losses.CategoricalCrossentropy(from_logits=True, reduction="sum"), 3),
        (losses.BinaryCrossentropy(), 2),
        (losses.BinaryCrossentropy(from_logits=True), 2),
        (losses.categorical_crossentropy, 2),
        (sparse, 3),
        (one_hot, 3),
        (gathering, 3),
    ],
)
def test_every_form_of_cross_entropy_is_cross_entropy(loss, classes):
    logits = 3 * np.random.default_rng(1).normal(size=(9, classes)).astype(np.float32)
    y = np.arange(9) % classes
    objective = make_loss(as_setting(loss), classes, 0.0)
    found = objective.loss(tf.constant(logits), tf.constant(y[:, None], tf.float32))
    expected = -special.log_softmax(logits, axis=1)[np.arange(9), y]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def remembering():
    seen = tf.Variable(0.0)
    return lambda y, p: sparse(y, p) * (1 + seen.assign_add(tf.reduce_sum(p**2)))


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        (lambda y, p: tf.reduce_mean(sparse(y, p)), "one value for each example"),
        (lambda y, p: -sparse(y, p), "does not fall"),
        (lambda y, p: losses.sparse_categorical_crossentropy(y, p) * np.nan, "not finite"),
        (mixing, "mixes the examples"),
        (remembering(), "keeps state.*AssignAddVariableOp"),
        (lambda y, p: sparse(y, p + tf.random.normal(tf.shape(p))), "random numbers"),
        (lambda y, p: sparse(y, p) + tf.numpy_function(np.sum, [p], tf.float32, False), "PyFunc"),
        (lambda y, p: p.missing, "fails on made-up outputs: AttributeError"),
        ("binary_crossentropy", "there are 3 classes"),
        ("cross_entropy", "must name a Keras loss"),
        (losses.Hinge, "must be one Keras loss"),
    ],
)
def test_a_loss_that_cannot_serve_is_refused(loss, said):
    with pytest.raises(tfdpsc.InputError, match=said):
        make_loss(as_setting(loss), 3, 0.0)


@pytest.mark.parametrize(
    "engine", ["layerwise", "vectorized", pytest.param("tfp", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("function", [mixing, not_finite_if_extreme])
def test_one_record_moves_the_sum_by_the_clip_norm_at_most(function, engine):
    """Made without `make_loss`, whose checks a loss might slip past."""
    if engine == "tfp" and not tf_privacy.is_installed():
        pytest.skip("tensorflow-privacy is not installed")
    (x, y), clip = blobs(12), 0.1
    x[3] = 1e4
    model, objective = (
        dense(6, 3, kernel_initializer="ones"),
        CustomLoss(3, 0.0, function, Form(), "float"),
    )
    with_it, without = (
        trajectory(
            model, units_of(x[r], y[r]), Plan(1.0, 1, clip, 0.0, 1.0), objective, engine=engine
        )
        for r in (np.arange(12) >= 0, np.arange(12) != 3)
    )
    assert np.linalg.norm(without) > 2 * clip
    assert np.linalg.norm(with_it - without) <= (clip * 1.001 if function is mixing else 1e-5)


@pytest.mark.parametrize(
    ("outputs", "activation", "function"),
    [
        (3, "softmax", lambda y, p: -ops.sum(y * ops.log(p), axis=-1)),
        pytest.param(
            1, "sigmoid", lambda y, p: -ops.log(1 - ops.abs(y - p)), marks=pytest.mark.slow
        ),
        pytest.param(3, None, sparse, marks=pytest.mark.slow),
        pytest.param(3, "log_softmax", lambda y, p: -ops.sum(y * p, -1), marks=pytest.mark.slow),
    ],
)
def test_a_function_gets_what_the_model_outputs(outputs, activation, function):
    (x, y), model = blobs(), dense(6, outputs, activation=activation)
    y = y if outputs == 3 else y % 2
    ours, own = (tfdpsc.fit(model, x, y, loss=loss, **QUICK).model for loss in (None, function))
    assert np.abs(flat_weights(ours)).max() > 0.01
    np.testing.assert_allclose(flat_weights(own), flat_weights(ours), atol=1e-4)


@pytest.mark.slow
def test_a_command_takes_a_loss_by_name(quick, capsys):
    assert command("train", **quick, loss="binary_crossentropy") == 2
    assert "3 classes" in capsys.readouterr().err and spends(quick["output_dir"]) == []
    assert command("train", **quick, loss="categorical_hinge") == 0
    assert tfdpsc.load(quick["output_dir"]).evaluate(*blobs(seed=2))["accuracy"] > 0.75


class Scaled(keras.Loss):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def call(self, y_true, y_pred):
        return self.scale * sparse(y_true, y_pred)


def in_a_notebook(scale):
    names = {"sparse": sparse, "scale": scale}
    exec("def loss(y, p): return scale * sparse(y, p)", names)
    return names["loss"]


@pytest.mark.parametrize(
    "make",
    [
        Scaled,
        in_a_notebook,
        lambda scale: lambda y, p: scale * sparse(y, p),
        lambda scale: lambda y, p, weights=np.array([scale]): weights * sparse(y, p),  # noqa: B008
        lambda scale: functools.partial(losses.categorical_focal_crossentropy, gamma=scale),
        lambda scale: losses.CategoricalFocalCrossentropy(gamma=scale),
    ],
)
def test_a_loss_is_known_by_its_content(make):
    assert as_setting(make(2.0)) == as_setting(make(2.0)) != as_setting(make(3.0))


@pytest.mark.slow
def test_a_run_with_a_loss_is_cached_and_opens_without_it(tmp_path, with_safety_nets):
    options = {"steps": 10, "num_checkpoints": 2, "classes": [0, 1, 2], "output_dir": tmp_path}
    with pytest.raises(tfdpsc.InputError, match="mixes"):
        tfdpsc.fit(dense(6, 3), *blobs(3000), loss=mixing, **options)
    with pytest.raises(tfdpsc.InputError, match="Leave `loss` out"):
        tfdpsc.fit(dense(6, 3), *blobs(3000), loss=sparse, method="dg", **options)
    assert spends(tmp_path) == []
    for _ in range(2):
        tfdpsc.fit(dense(6, 3), *blobs(3000), loss=Scaled(2.0), **options)
    assert executions(tmp_path, "Trainer") == 1
    classifier = tfdpsc.load(tmp_path).calibrate(*blobs(1000, seed=1))
    assert classifier.evaluate(*blobs(1000, seed=2))["accuracy"] > 0.75
    assert spends(tmp_path) == ["training", "calibration"]

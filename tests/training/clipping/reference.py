"""A one-example loop in plain Keras, and the batches that the engines are held to it on."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfdpsc.privacy import tf_privacy
from tfdpsc.training.clipping.chunks import Batch
from tfdpsc.training.clipping.engines import chunking_for, fault_of, make_engine
from tfdpsc.training.clipping.unit_loss import UnitLoss

CLASSES = 3


def cross_entropy(outputs, targets):
    return -tf.reduce_sum(targets * tf.nn.log_softmax(outputs), axis=1)


def engine_for(name, model, clip_norm, rows=1, chunk_size=4, loss=cross_entropy):
    width = model.outputs[0].shape[-1]
    if name == "tfp" and not tf_privacy.is_installed():
        pytest.skip("needs tensorflow-privacy")
    return make_engine(name, UnitLoss(model, loss, rows, width), clip_norm, 256, chunk_size)


def chunk_size(numbers_per_unit, weights, expected):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(weights, use_bias=False)])
    return chunking_for(numbers_per_unit, UnitLoss(model, None, 1, 1), expected, None).size


def classifier(shape, *body, dtype="float32"):
    """The layers and a dense head, with no weight left at zero or one to hide a mistake."""
    head = [keras.layers.Flatten(), keras.layers.Dense(CLASSES)]
    return shaken(keras.Sequential([keras.Input(shape, dtype=dtype), *body, *head]))


def shaken(model):
    rng = np.random.default_rng(0)
    for variable in model.trainable_variables:
        variable.assign(variable.numpy() + rng.normal(0, 0.1, variable.shape))
    return model


def draw(model, units=7, rows=1, seed=0):
    """Features and a batch with uneven weights. Integer inputs lie in [0, 6), so they repeat."""
    rng = np.random.default_rng(seed)
    shape = (units * rows, *model.inputs[0].shape[1:])
    is_integer = "int" in model.inputs[0].dtype
    features = rng.integers(0, 6, shape) if is_integer else rng.normal(size=shape)
    batch = Batch(
        rows=rng.permutation(units * rows).reshape(units, rows),
        targets=np.eye(CLASSES, dtype=np.float32)[rng.integers(0, CLASSES, (units, rows))],
        row_weights=rng.uniform(0.2, 2, (units, rows)).astype(np.float32),
        unit_weights=rng.uniform(0.5, 1, units).astype(np.float32),
        seed=seed,
    )
    return features.astype(np.float32), batch


def flat(gradients):
    return np.concatenate([np.asarray(part, np.float64).ravel() for part in gradients])


def flat_sum(engine, features, batch):
    return flat(engine.clipped_sum(features, batch).gradients)


def one_by_one(model, features, batch):
    """Each unit's gradient [units, weights] and outputs, from an eager pass on its real rows."""
    gradients, outputs = [], np.zeros((*batch.rows.shape, CLASSES), np.float32)
    variables = [variable.value for variable in model.trainable_variables]
    for unit, real in enumerate(batch.row_weights != 0):
        inputs = tf.cast(features[batch.rows[unit, real]], model.inputs[0].dtype)
        with tf.GradientTape() as tape:
            logits = tf.cast(model(inputs, training=True), tf.float32)
            losses = cross_entropy(logits, batch.targets[unit, real])
            loss = tf.reduce_sum(losses * batch.row_weights[unit, real])
        parts = tape.gradient(loss, variables, unconnected_gradients="zero")
        gradients.append(flat(map(tf.convert_to_tensor, parts)))
        outputs[unit, real] = logits
    return np.array(gradients), outputs


def check_against_loop(name, model, rows=1, *, clip=True, tolerance=2e-5):
    """Compares at the median norm, so that some units are clipped and some are not."""
    features, batch = draw(model, units=5, rows=rows)
    gradients, outputs = one_by_one(model, features, batch)
    norms = np.linalg.norm(gradients, axis=1)
    clip_norm = float(np.median(norms)) if clip else None
    factors = np.minimum(1, clip_norm / norms) if clip_norm else 1
    expected = (batch.unit_weights * factors) @ gradients

    engine = engine_for(name, model, clip_norm, rows)
    result = engine.clipped_sum(features, batch)

    assert [g.shape for g in result.gradients] == [v.shape for v in model.trainable_variables]
    assert {g.dtype for g in result.gradients} == {tf.float32}
    error = np.linalg.norm(flat(result.gradients) - expected)
    assert error < tolerance * np.linalg.norm(expected)
    np.testing.assert_allclose(result.fetch()[0], outputs, atol=5 * tolerance, rtol=5 * tolerance)
    if clip:
        np.testing.assert_allclose(result.fetch()[1], norms, rtol=50 * tolerance)
    assert fault_of(engine, UnitLoss(model, cross_entropy, rows, CLASSES), clip_norm) is None
    return engine

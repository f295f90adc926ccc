import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tfdpsc.components.inputs import ModelSource
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.models.probing import find_problems
from tfdpsc.models.settings import ModelChoice


class Custom(layers.Layer):
    def __init__(self, forward, **kwargs):
        super().__init__(**kwargs)
        self.forward = forward
        self.total = self.add_weight((), "zeros", trainable=False)

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x, training=None):
        return self.forward(self, x, training)


def counts(layer, x, training):
    layer.total.assign_add(tf.reduce_sum(x))
    return x


def adds_loss(layer, x, training):
    layer.add_loss(tf.reduce_sum(x))
    return x


UNSAFE = {
    "centres": (lambda _, x, t: x - tf.reduce_mean(x, 0), "another row"),
    "in_training": (lambda _, x, t: x + tf.reverse(tf.roll(x, 1, 0), [0]) if t else x, "another"),
    "in_inference": (lambda _, x, t: x if t else tf.cumsum(x, 0), "another row"),
    "counts": (counts, "updates state"),
    "adds_loss": (adds_loss, "adds a loss"),
}


def around(*middle):
    last = layers.Dense(3, kernel_initializer="zeros")  # hides nothing from the probe
    return keras.Sequential([keras.Input((6,)), layers.Dropout(0.3), *middle, last])


def test_every_problem_is_listed_once_by_name():
    model = around(
        layers.BatchNormalization(name="norm"),
        layers.Dense(4, activity_regularizer="l2", name="active"),
        *(Custom(forward, name=name) for name, (forward, _) in UNSAFE.items()),
    )
    before = [v.numpy() for v in model.variables]
    problems = find_problems(model)
    listed = [(problem.split(" (")[0].removeprefix("Each of "), problem) for problem in problems]
    by_name = {name: problem for names, problem in listed for name in names.split(", ")}
    assert len(problems) == 4
    assert set(by_name) == {"norm", "active", *UNSAFE}
    assert all(words in by_name[name] for name, (_, words) in UNSAFE.items())
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def test_advice_is_given_once_for_many_layers():
    [problem] = find_problems(around(*(layers.BatchNormalization(name=f"n{i}") for i in range(8))))
    assert problem.startswith("Each of n0, n1, n2, n3, n4 and 3 more (BatchNormalization) mixes")


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_augmentation_that_blends_records_is_refused(name):
    model = keras.Sequential([keras.Input((8, 8, 3)), getattr(layers, name)(), layers.Flatten()])
    [problem] = find_problems(model)
    assert f"({name}) blends two records" in problem


def test_known_layers_are_run_once_and_still_judged(monkeypatch):
    monkeypatch.setattr(probing, "_note_mixing", None)
    recurrent = layers.LSTM(4, activity_regularizer="l2", name="active")
    [problem] = find_problems(around(layers.Reshape((3, 2)), recurrent))
    assert problem.startswith("active (LSTM) adds a loss")
    with pytest.raises(InputError, match="fails on made-up rows"):
        find_problems(around(layers.Embedding(1, 2)))


def test_a_regularizer_is_found_in_a_layer_that_a_wrapper_runs():
    inner = layers.Dense(2, activity_regularizer="l2", name="active")
    [problem] = find_problems(around(layers.Reshape((3, 2)), layers.TimeDistributed(inner)))
    assert problem.startswith("active (Dense) adds a loss")


def test_the_copy_that_trains_is_checked_too(vectors):
    """A stored verdict knows a model by its config, and its code may have changed since."""
    source = ModelSource(ModelChoice(), around(layers.Lambda(BATCH_WIDE["max"], (6,))))
    with pytest.raises(InputError, match="lets one row change"):
        source.to_train(vectors, "plain", 0, None)


def test_safe_layers_pass():
    model = around(
        layers.BatchNormalization(trainable=False),
        layers.GaussianNoise(1.0),
        Custom(lambda _, x, training: keras.random.dropout(x, 0.5) if training else x),
        layers.Reshape((3, 2)),
        layers.LSTM(4, dropout=0.2, kernel_regularizer="l2"),
        layers.LayerNormalization(),
    )
    assert find_problems(model) == []


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x, training: tf.nn.dropout(x, 1e-6) if training else x,  # drops nothing here
        lambda _, x, training: x if training else x + tf.random.normal([6]),
        lambda _, x, training: x + np.random.default_rng().normal(size=6).astype("f"),
    ],
)
def test_randomness_from_outside_keras_is_found(forward):
    [problem] = find_problems(around(Custom(forward, name="noisy")))
    assert problem.startswith("noisy") and "outside Keras" in problem


def test_scaling_by_the_number_of_rows_is_found():
    scales = Custom(lambda _, x, t: x * tf.cast(tf.shape(x)[0], "float32"))
    assert find_problems(keras.Sequential([keras.Input((6,)), scales]))


def test_rows_that_are_tried_alone_show_mixing_in_a_function():
    batch = {"x": tf.constant([1.0, 2.0, 4.0]), "y": tf.ones(3)}
    each = [slice(row, row + 1) for row in range(3)]
    assert not probing.mixes_rows(lambda rows: rows["x"] - rows["y"], batch, each)
    assert probing.mixes_rows(lambda rows: tf.cumsum(rows["x"]), batch, each)


def test_mixing_by_bare_operations_in_a_nested_model_is_found():
    x = keras.Input((6,))
    assert find_problems(around(keras.Model(x, x - keras.ops.mean(x, axis=0))))


BATCH_WIDE = {
    "max": lambda x: x / ops.max(x),
    "min": lambda x: x - ops.min(x),
    "mean": lambda x: x - ops.mean(x),
    "std": lambda x: x / ops.std(x),
    "norm": lambda x: x / ops.sqrt(ops.sum(x * x)),
    "softmax": lambda x: ops.softmax(x, axis=0),
    "clipped_max": lambda x: x / ops.clip(ops.max(x), 0.1, 1.0),
    "floored_max": lambda x: x / ops.maximum(ops.max(x), 255.0),
    "sign_of_max": lambda x: x * ops.sign(ops.max(x)),
    "sign_of_min": lambda x: x * ops.sign(ops.min(x) + 1e-3),
    "bright_only": lambda x: ops.relu(x - 100) / ops.max(x),
    "guessed_range": lambda x: ops.where(ops.max(x) > 2, x / 255, x),
}


@pytest.mark.parametrize("name", BATCH_WIDE)
def test_a_statistic_of_the_whole_batch_is_found_in_large_images(name):
    scaling = layers.Lambda(BATCH_WIDE[name], output_shape=(64, 64, 3), name=name)
    model = keras.Sequential([keras.Input((64, 64, 3)), scaling, layers.GlobalMaxPooling2D()])
    [problem] = find_problems(model)
    assert problem.startswith(f"{name} (Lambda) lets one row change")


def test_a_bare_maximum_without_an_axis_is_found():
    x = keras.Input((64, 64, 3))
    [problem] = find_problems(keras.Model(x, x / ops.max(x)))
    assert "Divide) lets one row change" in problem


def test_mixing_behind_an_embedding_is_found_with_ids_from_its_whole_range():
    def embedded(forward):
        table = layers.Embedding(50, 2, weights=[np.arange(100.0).reshape(50, 2)])
        scaling = layers.Lambda(forward, output_shape=(300, 2), name="scaling")
        return keras.Sequential([keras.Input((300,), dtype="int32"), table, scaling])

    assert find_problems(embedded(lambda x: x / ops.max(x, axis=1, keepdims=True))) == []
    [problem] = find_problems(embedded(BATCH_WIDE["max"]))
    assert problem.startswith("scaling")


def test_a_stateful_layer_is_found():
    recurrent = layers.GRU(3, stateful=True, name="memory")
    problems = find_problems(keras.Sequential([keras.Input(batch_shape=(2, 3, 2)), recurrent]))
    assert [problem.split()[0] for problem in problems] == ["memory"]


def test_a_model_that_cannot_run_is_refused():
    with pytest.raises(InputError, match="any number of rows"):
        find_problems(around(Custom(lambda _, x, t: tf.reshape(x, [32, 6]))))

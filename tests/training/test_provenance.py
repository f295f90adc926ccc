"""A new model passes with no declaration, and one that has seen anything does not."""

import keras
import numpy as np
import pytest
from keras import layers

from tfdpsc.training.provenance import layers_that_learned

X = np.random.default_rng(0).integers(0, 9, (32, 8)).astype("float32")


class Scaled(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 30), initializer="he_normal")
        self.gain = self.add_weight(shape=(30,), initializer="ones")

    def call(self, x):
        return x @ self.kernel * self.gain


def attention():
    inputs = keras.Input((8,))
    x = layers.Embedding(9, 6)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
    return keras.Model(inputs, layers.Dense(2)(layers.Flatten()(x)))


def stack(*hidden):
    return keras.Sequential([keras.Input((8,)), *hidden, layers.Flatten(), layers.Dense(2)])


NEW = {
    "dense": lambda: stack(layers.Dense(4, bias_initializer=keras.initializers.Constant(0.1))),
    "attention": attention,
    "recurrent": lambda: stack(layers.Embedding(9, 4), layers.Bidirectional(layers.LSTM(3))),
    "convolution": lambda: stack(
        layers.Reshape((8, 1)), layers.SeparableConv1D(2, 3), layers.BatchNormalization()
    ),
    "custom": lambda: stack(Scaled(), layers.PReLU()),
    "blank": lambda: stack(layers.Normalization()),
    "typed": lambda: stack(
        layers.Normalization(None, 0.485, 0.229**2),
        layers.Discretization([0, 18.5, 65]),
        layers.IntegerLookup(vocabulary=[1, 2], output_mode="count"),
    ),
}


@pytest.mark.parametrize("name", NEW)
def test_a_new_model_holds_nothing(name):
    assert list(layers_that_learned(NEW[name]())) == []


@pytest.mark.parametrize("name", ["dense", "attention", "recurrent", "convolution", "custom"])
def test_a_small_step_shows_in_every_layer(name):
    model, generator = NEW[name](), np.random.default_rng(0)
    for weight in model.trainable_weights:
        before = weight.numpy()
        weight.assign(before + 1e-4 * generator.normal(size=weight.shape))
        is_own_draw = weight.shape == (8, 30)  # Only its distribution can be compared.
        assert bool(list(layers_that_learned(model))) != is_own_draw, weight.path
        weight.assign(before)


def adapted(layer):
    layer.adapt(X.astype("int64") if isinstance(layer, layers.IntegerLookup) else X)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: adapted(layers.Normalization(name="seen")),
        lambda: layers.Normalization(-1, X.mean(0) + 0.01, X.var(0), name="seen"),
        lambda: adapted(layers.Discretization(num_bins=3, output_mode="count", name="seen")),
        lambda: adapted(layers.IntegerLookup(max_tokens=4, output_mode="count", name="seen")),
        lambda: layers.Dense(
            1, bias_initializer=keras.initializers.Constant(np.log(7 / 93)), name="seen"
        ),
        lambda: layers.Embedding(32, 8, keras.initializers.Constant(X), name="seen"),
    ],
    ids=["statistics", "by hand", "bins", "capped vocabulary", "log-odds", "vectors"],
)
def test_what_was_adapted_or_computed_shows(make):
    (found,) = layers_that_learned(stack(make()))
    assert found.startswith("seen has")


def test_wide_attention_is_new_though_its_smallest_draws_are_rounded():
    inputs = keras.Input((8, 96))
    model = keras.Model(inputs, layers.MultiHeadAttention(3, 20)(inputs, inputs))
    assert list(layers_that_learned(model)) == []


@pytest.mark.parametrize("sign", [-1, 1])
def test_a_lone_weight_is_not_taken_for_a_scaled_draw(sign):
    kernel = keras.initializers.GlorotUniform(seed=0)
    model = stack(layers.Dense(1, kernel_initializer=kernel, name="seen"))
    model.get_layer("seen").bias.assign([sign * np.log(7 / 93)])
    assert list(layers_that_learned(model)) == ["seen has weights that are not its initializer's"]

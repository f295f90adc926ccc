"""Every engine agrees with a one-example loop, layer by layer."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.training.clipping.reference import CLASSES, check_against_loop, classifier, shaken

pytestmark = pytest.mark.unchecked


def small_cnn():
    return classifier(
        (7, 6, 2),
        layers.Conv2D(3, (3, 2), strides=2, padding="same", activation="tanh"),
        layers.MaxPooling2D(2, strides=1),
    )


@pytest.mark.parametrize("name", ["auto", "vectorized", "tfp"])
def test_a_cnn_with_two_rows_a_unit(name):
    engine = check_against_loop(name, small_cnn(), rows=2)
    assert engine.name == name.replace("auto", "layerwise")
    assert engine.uses_xla == (name != "tfp")


@pytest.mark.parametrize("name", ["layerwise", "tfp"])
def test_no_clipping(name):
    check_against_loop(name, classifier((3, 4), layers.Dense(5)), clip=False)


def test_a_wide_layer():
    check_against_loop("layerwise", classifier((2, 40), layers.Dense(256)), rows=2)


def test_equal_entries_in_a_pooling_window_share_one_gradient():
    # Rounding makes ties between different entries, and each entry has its own weights.
    rounded = layers.Lambda(lambda x: x + ops.stop_gradient(ops.round(x) - x))
    pool = layers.MaxPooling2D(2, strides=1, padding="same")
    body = [layers.Dense(18), rounded, layers.Reshape((3, 3, 2)), pool]
    check_against_loop("layerwise", classifier((4,), *body))


def test_a_tanh_that_is_pooled_and_also_used_whole():
    inputs = keras.Input((5, 2))
    x = layers.Conv1D(3, 2, activation="tanh")(inputs)
    x = layers.Flatten()(x * layers.MaxPooling1D(3, strides=1, padding="same")(x))
    check_against_loop("layerwise", shaken(keras.Model(inputs, layers.Dense(CLASSES)(x))))


def test_tokens_through_attention():
    tokens = keras.Input((5,), dtype="int32")
    table = layers.Embedding(101, 12)
    x = table(tokens) + table(ops.flip(tokens, axis=1))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 6)(x, x))
    x = layers.EinsumDense("...b,cdb->...dc", (3, 2), bias_axes="c", activation="tanh")(x)
    x = layers.EinsumDense("abcd,bde->abce", (5, 3, 2))(x)  # Each position has its own kernel.
    model = keras.Model(tokens, layers.Dense(CLASSES)(layers.Flatten()(x)))
    assert check_against_loop("layerwise", shaken(model)).uses_xla


class Doubled(layers.Dense):
    def call(self, inputs):
        return super().call(super().call(inputs))


class Irregular(keras.Model):
    """Uses its weights in the ways that break a norm taken from a layer's input and output."""

    def __init__(self):
        super().__init__()
        self.shared, self.tied, self.recomputed = (layers.Dense(4, "tanh") for _ in range(3))
        self.subclassed, self.unused = Doubled(4), layers.Dense(2)
        self.low_rank = layers.Dense(4, lora_rank=2)
        self.positions = layers.Embedding(4, 4)

    def call(self, x):
        self.unused(x)
        # There are 4 positions, as many as units in a chunk, and they come first.
        x = ops.transpose(x, (1, 0, 2)) + self.positions(ops.arange(4))[:, None]
        x = self.shared(self.shared(x)) @ ops.transpose(self.positions.embeddings)
        x = self.tied(x) @ ops.transpose(self.tied.kernel)
        x = tf.recompute_grad(self.recomputed)(x) if tf.inside_function() else self.recomputed(x)
        return ops.transpose(self.low_rank(self.subclassed(x)), (1, 0, 2))

    def compute_output_shape(self, shape):
        return shape


def test_shared_tied_subclassed_and_low_rank_weights():
    body = Irregular()
    body(np.zeros((1, 4, 4), np.float32))
    check_against_loop("layerwise", classifier((4, 4), body), rows=2)


def test_frozen_layers_in_a_nested_model():
    frozen = keras.Sequential([layers.Dense(4), layers.BatchNormalization()], trainable=False)
    model = classifier((3,), layers.Dense(4), frozen, layers.PReLU())
    frozen.trainable = False
    check_against_loop("layerwise", model)


@pytest.mark.slow
def test_recurrent_layers():
    model = classifier(
        (4,),
        layers.Embedding(7, 3, mask_zero=True),
        layers.LSTM(2, return_sequences=True, go_backwards=True, zero_output_for_mask=True),
        layers.GRU(3, return_sequences=True),
        layers.SimpleRNN(2, use_bias=False),
        dtype="int32",
    )
    assert check_against_loop("auto", model, rows=2).uses_xla


@pytest.mark.slow
def test_a_loop_that_cannot_be_vectorized():
    check_against_loop("auto", classifier((3, 2), layers.GRU(2, reset_after=False)))


def test_padding_with_a_value():
    pad = layers.Lambda(lambda x: ops.pad(x, [(0, 0), (1, 1)], constant_values=2.0))
    check_against_loop("vectorized", classifier((3,), pad))


class NotCompilable(layers.Layer):
    def call(self, x):
        ones = tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(x * 0 + 1)))
        return x * ones


@pytest.mark.slow
def test_falls_back_where_xla_cannot_compile():
    model = classifier((3,), layers.Dense(4), NotCompilable())
    assert not check_against_loop("auto", model).uses_xla


def generated_model(seed):
    """A random stack of windowed layers, in one or two dimensions, with a shared branch."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 2

    def sizes(most):
        return tuple(int(size) for size in rng.integers(1, most + 1, rank))

    def windowed(kind, *arguments, paddings=("same", "valid"), **options):
        spacing = {rng.choice(["strides", "dilation_rate"]): sizes(2)}
        if kind != "Conv":  # TensorFlow's own need the same spacing on both axes.
            spacing = {name: value[0] for name, value in spacing.items()}
        options |= {"padding": str(rng.choice(paddings)), "use_bias": bool(rng.integers(2))}
        options["activation"] = rng.choice([None, "tanh", "softmax"])
        return getattr(layers, f"{kind}{rank}D")(*arguments, sizes(3), **spacing, **options)

    makers = [
        lambda: windowed("Conv", 4, paddings=("same", "valid", "causal")[: 4 - rank]),
        lambda: windowed("Conv", 24),
        lambda: windowed("DepthwiseConv", depth_multiplier=int(rng.integers(1, 3))),
        lambda: windowed("SeparableConv", 4, depth_multiplier=int(rng.integers(1, 3))),
        lambda: getattr(layers, f"MaxPooling{rank}D")(sizes(3), sizes(2), "same"),
        lambda: getattr(layers, f"AveragePooling{rank}D")(sizes(2), sizes(2), "same"),
        lambda: layers.GroupNormalization(2, epsilon=0.1),
    ]
    inputs = x = keras.Input((13, 10)[:rank] + (2,))  # noqa: RUF005
    for index in rng.permutation(len(makers))[:5]:
        layer = makers[index]()
        if getattr(layer, "padding", None) == "valid" and min(x.shape[1:-1]) < 5:
            layer.padding = "same"
        x = layer(x)
    shared = layers.Dense(x.shape[-1], "tanh")
    x = layers.Flatten()(x + shared(shared(x)))
    return shaken(keras.Model(inputs, layers.Dense(CLASSES)(x)))


@pytest.mark.parametrize("seed", [0, pytest.param(3, marks=pytest.mark.slow)])
def test_generated_models(seed):
    engine = check_against_loop("layerwise", generated_model(seed), rows=1 + seed // 2 % 2)
    assert engine.uses_xla

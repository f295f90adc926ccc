"""What must hold for every network."""

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.models.network import Network


def raw_rows(schema, rows=4):
    return keras.tree.map_structure(tf.constant, schema.synthetic_inputs(rows))


def outputs(network, x):
    return network.head(network.frozen_features(x)).numpy()


def probabilities(network, x):
    return tf.nn.softmax(outputs(network, x)[:, : network.num_classes]).numpy()


def names(model):
    return [type(layer).__name__ for layer in model.layers if "Input" not in type(layer).__name__]


def assert_usable(network, schema, folder):
    """With extra outputs it trains, runs statelessly in a graph and survives saving."""
    x = raw_rows(schema)
    wider = network.with_extra_outputs(2)
    head, expected = wider.head, outputs(wider, x)
    assert expected.shape == (4, len(schema.classes) + 2)
    np.testing.assert_allclose(expected[:, :-2], outputs(network, x), atol=1e-5)
    assert not wider.frozen_features.trainable_variables
    assert {id(v) for v in network.head.trainable_variables} == {
        id(v) for v in network.model.trainable_variables
    }

    signature = keras.tree.map_structure(lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), x)

    @tf.function(input_signature=[signature], autograph=False)
    def moved(inputs):
        weights = [v.value + 0.01 for v in head.trainable_variables]
        fixed = [v.value for v in head.non_trainable_variables]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            result = head.stateless_call(weights, fixed, wider.frozen_features(inputs))[0]
        return result, tape.gradient(result, weights)

    result, gradients = moved(x)
    assert all(gradient is not None for gradient in gradients)
    assert "_XlaMustCompile" not in str(moved.get_concrete_function().function_def)
    for variable in head.trainable_variables:
        variable.assign_add(tf.fill(variable.shape, 0.01))
    np.testing.assert_allclose(result, outputs(wider, x), atol=1e-3, rtol=1e-4)

    wider.save(folder / "network")
    loaded = Network.load(folder / "network")
    np.testing.assert_array_equal(outputs(loaded, x), outputs(wider, x))
    for a, b in zip(loaded.head.trainable_variables, head.trainable_variables, strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy())

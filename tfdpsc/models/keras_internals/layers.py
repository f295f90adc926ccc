"""What a Keras layer holds in private attributes: its sublayers, variables and generators."""

from typing import Any

import keras


def layers_in(model: keras.Layer) -> list[Any]:
    """Lists the model or layer itself, and then every layer inside it at any depth, once each."""
    return list(model._flatten_layers())


def operations_in(model: keras.Layer) -> list[Any]:
    """Lists the same, together with the `keras.ops` operations of its functional models."""
    found = {}
    for layer in layers_in(model):
        found[id(layer)] = layer
        found.update({id(operation): operation for operation in getattr(layer, "_operations", ())})
    return list(found.values())


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Lists the layer's variables, trained or not, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def seed_generators(model: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Lists the generators from which Dropout and its kin draw, at any depth."""
    return [generator for layer in layers_in(model) for generator in layer._seed_generators]


def takes_training_argument(layer: keras.Layer) -> bool:
    """Whether the layer's `call` is told if it runs in training."""
    return bool(layer._call_has_training_arg)


def has_added_losses(layer: keras.Layer) -> bool:
    """Whether the layer itself called `add_loss` in its last pass."""
    return bool(layer._losses)


def was_given_vocabulary(lookup: keras.Layer) -> bool:
    """Whether a lookup layer's vocabulary came from its constructor, and so is in its config."""
    return bool(lookup._has_input_vocabulary)


def share_weights(source: keras.layers.Dense, target: keras.layers.Dense) -> None:
    """Builds `target` on the very kernel and bias variables of `source`."""
    target._kernel, target.bias = source._kernel, source.bias
    target.built = True

"""Finds the layers that Keras's `adapt` fills from data: statistics, vocabularies and bins."""

import dataclasses
from typing import Any

import keras
import numpy as np

from tfdpsc.models.keras_internals import graph, layers_in
from tfdpsc.models.loading.cloning import LOOKUPS
from tfdpsc.models.network import Network

_ADAPTABLE = (keras.layers.Normalization, keras.layers.Discretization, *LOOKUPS)


@dataclasses.dataclass(frozen=True, eq=False)
class Adaptable:
    """A layer of a network that `adapt` fills from data, and the way to its inputs.

    Attributes:
        layer: The layer.
        feed: From the network's raw inputs to the layer's. None where that passes through trained
            weights, or the layer is called from Python code.
    """

    layer: keras.Layer
    feed: keras.Model | None

    @property
    def is_blank(self) -> bool:
        """Whether it is a Normalization layer that was never adapted, and so does nothing."""
        if not isinstance(self.layer, keras.layers.Normalization):
            return False
        return not np.any(self.layer.mean) and bool(np.all(np.asarray(self.layer.variance) == 1))

    @property
    def wants_adapting(self) -> bool:
        """Whether it is blank, was given no values on purpose, and can be reached."""
        is_open = self.is_blank and self.layer.input_mean is None and not self.layer.invert
        return is_open and self.feed is not None

    def by_feature(self, inputs: np.ndarray) -> np.ndarray:
        """Arranges a Normalization layer's inputs as [rows, positions, features]."""
        kept = sorted(axis % inputs.ndim for axis in self.layer.axis)
        moved = np.moveaxis(inputs, kept, range(-len(kept), 0))
        return moved.reshape(len(inputs), -1, np.size(self.layer.mean))

    def assign(self, mean: Any, variance: Any) -> None:
        """Sets what `adapt` would set, from one value for each feature."""
        layer = self.layer
        for variable, values in ((layer.adapt_mean, mean), (layer.adapt_variance, variance)):
            variable.assign(np.reshape(values, variable.shape))
        layer.finalize_state()


def adaptable_layers(network: Network) -> list[Adaptable]:
    """Lists them in the model's own order."""
    layers = [x for x in layers_in(network.model) if isinstance(x, _ADAPTABLE)]
    if not layers:
        return []
    inputs = graph.inputs_like(graph.inputs_of(network.frozen_features))
    arguments: dict[int, Any] = {}

    def note(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            arguments.setdefault(id(operation), args[0])
        if "training" in kwargs:
            kwargs["training"] = False
        return operation(*args, **kwargs)

    graph.inline(network.head, graph.inline(network.frozen_features, inputs, note), note)

    def feed_of(layer: keras.Layer) -> keras.Model | None:
        if id(layer) not in arguments:
            return None
        feed = graph.assemble(inputs, keras.layers.Identity()(arguments[id(layer)]), "feed")
        return None if feed.trainable_weights else feed

    return [Adaptable(layer, feed_of(layer)) for layer in layers]

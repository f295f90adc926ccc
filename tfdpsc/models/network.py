"""A classifier as the trainer sees it: frozen features, and a trainable head that gives logits."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfdpsc import runtime
from tfdpsc.errors import InputError
from tfdpsc.files import atomic_write
from tfdpsc.models import graph, input_adapters, keras_internals, loading, rewrites, stored
from tfdpsc.models.frozen_prefix import PACKED, split
from tfdpsc.models.keras_internals import fresh_names, layers_of_type, refresh_masks, seeded


@dataclasses.dataclass(frozen=True)
class Wiring:
    """How a Keras model is split into frozen features and a head. Stored in network.json.

    Attributes:
        input_shape: The shape of one raw row. None where the model takes raw inputs by name.
        divide: Whether raw inputs are divided by 255.
        dropout: The rate of the Dropout layers added to the head.
        trusted: Whether the model may hold the user's own code.
        probabilities: Whether the logits are logarithms of the model's output. None finds out.
        public_names: Whether the layers' names are those of a public file, counters and all.
        pixel_range: What raw inputs from 0 to 255 are brought to, in place of `divide`.
        packed: Whether the head takes a packed row. None finds out. It is stored, as it
            decides which rows are rejected, and a calibration holds only for those.
    """

    input_shape: Sequence[int] | None
    divide: bool = False
    dropout: float | None = None
    trusted: bool = False
    probabilities: bool | None = None
    public_names: bool = False
    pixel_range: Sequence[float] | None = None
    packed: bool | None = None


class Network:
    """A Keras classifier, split into frozen features and the head that DP-SGD trains.

    `model`, `frozen_features` and `head` are views of the same variables.

    Attributes:
        model: The Keras model as its user knows it, without added dropout or extra outputs.
        frozen_features: Raw serving input -> float32 features. Frozen and deterministic.
        head: Features -> [rows, num_classes + extra_outputs] logits.
        num_classes: The number of class logits.
        extra_outputs: The number of linear outputs after them.
    """

    def __init__(
        self, model: keras.Model, wiring: Wiring, extra_outputs: int = 0, seed: int | None = None
    ) -> None:
        runtime.use_full_precision()
        # cuDNN's kernels can be neither vectorized over examples nor served on a CPU. Keras picks
        # them wherever it sees a GPU, and forgets this setting in every copy.
        for layer in layers_of_type(model, (keras.layers.LSTM, keras.layers.GRU)):
            layer.use_cudnn = False
        self.model, self.extra_outputs, self._extra = model, extra_outputs, None
        with seeded(seed), fresh_names():
            if extra_outputs:
                self._extra = keras.layers.Dense(extra_outputs, name="extra_outputs")
            inputs, x = _raw_input(model, wiring)
            output = graph.inline(model, x, rewrites.exposing_last_dense, open_frozen=False)
            output = rewrites.without_activation(output)
            if wiring.probabilities is None:
                found = rewrites.gives_probabilities(graph.assemble(inputs, output, "whole"))
                wiring = dataclasses.replace(wiring, probabilities=found)
            output = rewrites.as_logits(output, bool(wiring.probabilities))
            whole = graph.assemble(inputs, output, "whole")
            may_pack = wiring.packed is not False
            self.frozen_features, self.head = split(whole, wiring.dropout, self._extra, may_pack)
        self.wiring = dataclasses.replace(wiring, packed=self.head.inputs[0].name == PACKED)
        self.num_classes = int(output.shape[1])
        refresh_masks(self.head)

    def with_extra_outputs(self, count: int, seed: int | None = None) -> "Network":
        """Gives this network with `count` trainable linear outputs after the class logits.

        The result shares the model's variables with this one.
        """
        return Network(self.model, self.wiring, count, seed)

    @fresh_names()
    def raw_model(self) -> keras.Model:
        """Gives `model` behind the scaling and reshaping that raw inputs go through."""
        if self.wiring.input_shape is None:
            return self.model
        inputs, x = _raw_input(self.model, self.wiring)
        return graph.assemble(inputs, self.model(x), f"raw_{self.model.name}")

    def save(self, folder: Path | str, shipped: bool = True) -> None:
        """Writes all that `load` needs and, if it may be `shipped`, the same in stock layers."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        stock = rewrites.in_stock_layers(self.model) if shipped else None
        for name, model in ((stored.MODEL, self.model), (stored.STOCK_MODEL, stock)):
            if model is not None:
                with atomic_write(folder / name) as file:
                    keras_internals.save_model(model, file)
        with atomic_write(folder / "extra_outputs.npz") as file:
            np.savez(file, *(self._extra.get_weights() if self._extra else ()))
        record = {
            "wiring": dataclasses.asdict(self.wiring),
            "extra_outputs": self.extra_outputs,
            "trainable": loading.trainable_flags(self.model),
            "head_shapes": self._head_shapes(),
            "code": loading.source_files(self.model) if self.wiring.trusted else {},
        }
        stored.write_record(folder, record)

    @classmethod
    def load(cls, folder: Path | str, shipped: bool = False) -> "Network":
        """Reads what `save` wrote.

        Args:
            folder: The folder.
            shipped: Whether to name the layers as in the shareable model.keras.
        """
        folder = Path(folder)
        record = stored.read_record(folder)
        wiring = Wiring(**record["wiring"])
        with seeded(None), fresh_names(), tempfile.TemporaryDirectory() as scratch:
            path = folder / stored.MODEL
            if shipped:
                path = Path(scratch, path.name)
                path.write_bytes(stored.shareable_model(folder, stored.MODEL))
            with keras_internals.quick_weights(), graph.quick_sorting():
                model = loading.load_file(path, wiring.trusted, record["code"])
        loading.set_trainable_flags(model, record["trainable"])
        network = cls(model, wiring, record["extra_outputs"])
        if network._head_shapes() != record["head_shapes"]:
            raise InputError(
                f"The model in {folder} no longer has the weights that it was saved with. "
                "Restore the code that defines it, or train into a new folder."
            )
        if network._extra is not None:
            with np.load(folder / "extra_outputs.npz") as arrays:
                network._extra.set_weights([arrays["arr_0"], arrays["arr_1"]])
        return network

    def _head_shapes(self) -> list[list[int]]:
        return [list(variable.shape) for variable in self.head.trainable_variables]


def _raw_input(model: keras.Model, wiring: Wiring) -> tuple[Any, Any]:
    """Gives symbolic raw inputs, and what the model takes of them."""
    if wiring.input_shape is None:
        return (graph.inputs_like(graph.inputs_of(model)),) * 2
    inputs = keras.Input(tuple(wiring.input_shape), name="inputs")
    x = input_adapters.scaled(inputs, wiring.divide, wiring.pixel_range)
    return inputs, input_adapters.fitted(x, model)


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
    """Lists the layers that `adapt` fills from data, in the model's order."""
    layers = layers_of_type(network.model, loading.ADAPTABLE)
    if not layers:
        return []
    inputs = graph.inputs_of(network.frozen_features)
    output = graph.inline(network.head, graph.inline(network.frozen_features, inputs))
    feeds: dict[keras.Layer, keras.Model | None] = {}
    for step in graph.steps_of(graph.assemble(inputs, output, "flat")):
        if step.operation in layers and step.operation not in feeds:
            feed = graph.assemble(inputs, keras.layers.Identity()(step.input_tensors[0]), "feed")
            feeds[step.operation] = None if feed.trainable_weights else feed
    return [Adaptable(layer, feeds.get(layer)) for layer in layers]

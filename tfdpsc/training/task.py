"""What a training optimises, with the defaults that follow from the network."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.schema import Schema
from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.layers import table_encoder
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.network import Network
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.settings import defaults_of
from tfdpsc.training import released_means
from tfdpsc.training.class_names import NameWeights
from tfdpsc.training.settings import TrainingSettings

_POOLED, _OTHERWISE = 1.25, 4.0


class Objective(abc.ABC):
    """A per-example loss, with whatever it remembers between steps.

    `rows` are indices into the training split, and `progress` runs from 0 to 1. A row's target may
    depend on that row, on public values and on earlier noisy releases, and on nothing else.

    Attributes:
        target_width: The last axis of `targets`.
        state: Saved for a resume. It may be private, and is never shipped. The name of an array
            with an entry for each row starts with `by_row_`.
    """

    target_width = 1

    def __init__(self) -> None:
        self.state: dict[str, np.ndarray] = {}

    @abc.abstractmethod
    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns one loss for each row."""

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        """Returns [*rows.shape, target_width], with the class index in column 0."""
        return labels[..., None]

    def observe(  # noqa: B027 (optional)
        self, rows: np.ndarray, labels: np.ndarray, outputs: np.ndarray, progress: float
    ) -> None:
        """Sees each drawn row's outputs, and may update that row's own state."""

    def statistic(self, outputs: np.ndarray) -> np.ndarray:
        """Returns a value in [0, 1] for each row. Called only where the plan pays for it."""
        raise TypeError(f"{type(self).__name__} has no statistic to release.")

    def receive(self, noisy_mean: float) -> None:  # noqa: B027 (optional)
        """Takes the released mean of `statistic`."""


@dataclasses.dataclass(frozen=True)
class Task:
    """What to optimise, and how. Nothing here changes ε.

    Attributes:
        settings: What is left as None follows the family and the plan.
        family: A built-in model's name, `backbone` or `imported`.
        objective: Makes the loss, from the number of classes and the number of rows.
        inherited: In an update, the released means that the weights so far rest on.
        rate_factor: Multiplies the learning rate.
    """

    settings: TrainingSettings
    family: str
    objective: Callable[[int, int], Objective]
    inherited: Mapping[str, np.ndarray] | None = None
    rate_factor: float = 1.0

    def completed(self, plan: Plan, network: Network) -> TrainingSettings:
        """Returns the settings with their defaults filled in."""
        settings = self.settings
        if plan.noise_multiplier and not (settings.learning_rate or settings.optimizer):
            factor = settings.embedding_rate_factor or embedding_rate_factor(network.head)
            settings = dataclasses.replace(settings, embedding_rate_factor=factor)
        family = family_of(network, self.family, plan.noise_multiplier > 0)
        done = settings.completed(plan, family, squared_norm(network, family), network.num_classes)
        rate = done.learning_rate and done.learning_rate * self.rate_factor
        return dataclasses.replace(done, learning_rate=rate)

    def norm_to_centre(self, network: Network) -> float | None:
        """Returns about the norm of a row's features, if the head is to train on centred ones."""
        family = family_of(network, self.family)
        defaults = defaults_of(family)
        suits = network.num_classes > 2 or defaults.centres_two_classes
        if defaults.has_frozen_features and suits and released_means.is_linear(network.head):
            return squared_norm(network, family) ** 0.5
        return None

    def name_weights(self, plan: Plan, network: Network, schema: Schema) -> NameWeights | None:
        """Returns what the class names suggest, for a new linear head on text and under noise."""
        family = family_of(network, self.family)
        is_new_head = defaults_of(family).has_frozen_features and released_means.is_linear(
            network.head
        )
        if plan.noise_multiplier and schema.has_text and is_new_head:
            return NameWeights.of(network, schema, squared_norm(network, family) ** 0.5)
        return None


def family_of(network: Network, planned: str, is_noisy: bool = True) -> str:
    """Returns the family whose rates suit a network. The plan was made before it was known."""
    if planned in ("table", "linear") and "text" in _column_types(network):
        return "text"
    if planned == "text" and "text" not in _column_types(network):
        return "table"
    if planned == "imported" and not is_noisy and released_means.is_linear(network.head):
        return "linear"
    return "pooled_embedding" if pooled_in(network.head) else planned


def squared_norm(network: Network, family: str) -> float:
    """Returns about that of a row's features. All but hashed text have a mean square near 1."""
    if family != "text":
        return math.prod(network.head.input_shape[1:])
    return sum(table_encoder.TEXT_NORM**2 if t == "text" else 2 for t in _column_types(network))


def _column_types(network: Network) -> list[str | None]:
    tables = [x for x in layers_in(network.frozen_features) if isinstance(x, TableEncoder)]
    return [column.type for table in tables for column in table.schema.columns]


def trained_in(head: keras.Model) -> list[keras.layers.Embedding]:
    """Lists the embeddings that train."""
    layers = layers_in(head)
    return [x for x in layers if isinstance(x, keras.layers.Embedding) and x.trainable_weights]


def pooled_in(head: keras.Model) -> dict[keras.layers.Embedding, int]:
    """Gives those whose output is averaged at once, with the number of positions."""
    positions, trained = {}, trained_in(head)
    for step in graph.steps_of(graph.functional_of(head)) if trained else ():
        if isinstance(step.operation, keras.layers.GlobalAveragePooling1D):
            source, earlier = graph.origin_of(step.inputs[0])
            while isinstance(source, keras.layers.Dropout):
                source, earlier = graph.origin_of(earlier[0])
            if source in trained:
                positions[source] = step.inputs[0].shape[1] or 1
    return positions


def embedding_rate_factor(head: keras.Model) -> float | None:
    """Returns the default of `embedding_rate_factor`, for a head that has embeddings.

    A row of an embedding is seen by few examples, and a mean over the positions shrinks what it
    gets further. At the rate that suits the other layers it hardly moves.
    """
    if lengths := [1 if layer.mask_zero else n for layer, n in pooled_in(head).items()]:
        return round(_POOLED * math.sqrt(min(lengths)), 2)
    return _OTHERWISE if trained_in(head) else None


def gradient_scales(head: keras.Model, factor: float | None) -> dict[int, np.ndarray]:
    """Returns what multiplies each embedding's noised gradient, by the id of its variable."""
    if factor is None:
        return {}
    scales, pooled = {}, pooled_in(head)
    for layer in trained_in(head):
        scale = np.full((layer.input_dim, 1), factor, np.float32)
        if pooled.get(layer, 1) > 1:
            scale[0] = 0  # Padding fills most positions, so its noise would drown the words.
        scales[id(layer.embeddings)] = scale
    return scales

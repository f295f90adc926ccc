"""What a training optimises, with the defaults that follow from the network."""

import abc
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.data.schema import Schema
from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_of_type
from tfdpsc.models.layers import table_encoder
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.network import Network
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.settings import defaults_of
from tfdpsc.training import released_means
from tfdpsc.training.settings import TrainingSettings

_POOLED, _OTHERWISE = 1.25, 4.0


@dataclasses.dataclass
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
    state: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, init=False)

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
        return np.zeros(outputs.shape[:-1])

    def receive(self, noisy_mean: float) -> None:  # noqa: B027 (optional)
        """Takes the released mean of `statistic`."""


class Start(NamedTuple):
    """What a training has, and which means it is to release, before its first gradient."""

    inherited: Mapping[str, np.ndarray] = {}  # The means that a trained model's weights rest on.
    feature_norm: float | None = None  # About that of a row, if the features are to be centred.
    names: released_means.NameWeights | None = None  # The weights to check and to start from.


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

    def start(self, plan: Plan, network: Network, schema: Schema) -> Start:
        """Returns what comes before the first gradient. A new linear head needs the most."""
        defaults = defaults_of(family := family_of(network, self.family))
        is_linear = defaults.has_frozen_features and released_means.is_linear(network.head)
        if self.inherited is not None or not is_linear:
            return Start(self.inherited or {})
        norm = squared_norm(network, family) ** 0.5
        centres = network.num_classes > 2 or defaults.centres_two_classes
        has_names = plan.noise_multiplier and schema.has_text
        names = released_means.NameWeights(network, schema, norm) if has_names else None
        return Start({}, norm if centres else None, names)


def family_of(network: Network, planned: str, is_noisy: bool = True) -> str:
    """Returns the family whose rates suit a network. The plan was made before it was known."""
    has_text = "text" in _column_types(network)
    if planned == "text" or (planned in ("table", "linear") and has_text):
        return "text" if has_text else "table"
    if planned == "imported" and not is_noisy and released_means.is_linear(network.head):
        return "linear"
    return "pooled_embedding" if any(_embeddings(network.head).values()) else planned


def squared_norm(network: Network, family: str) -> float:
    """Returns about that of a row's features. All but hashed text have a mean square near 1."""
    if family != "text":
        return math.prod(network.head.input_shape[1:])
    return sum(table_encoder.TEXT_NORM**2 if t == "text" else 2 for t in _column_types(network))


def _column_types(network: Network) -> list[str | None]:
    tables = layers_of_type(network.frozen_features, TableEncoder)
    return [column.type for table in tables for column in table.schema.columns]


def _embeddings(head: keras.Model) -> dict[keras.layers.Embedding, int]:
    """Gives those that train, each with the number of positions averaged right after it, or 0."""
    pooled = {x: 0 for x in layers_of_type(head, keras.layers.Embedding) if x.trainable_weights}
    for step in graph.steps_of(graph.functional_of(head)) if pooled else ():
        if isinstance(step.operation, keras.layers.GlobalAveragePooling1D):
            source = graph.origin_of(step.input_tensors[0])
            while isinstance(source.operation, keras.layers.Dropout):
                source = graph.origin_of(source.input_tensors[0])
            if source.operation in pooled:
                pooled[source.operation] = step.input_tensors[0].shape[1] or 1
    return pooled


def embedding_rate_factor(head: keras.Model) -> float | None:
    """Returns the default of `embedding_rate_factor`, for a head that has embeddings.

    A row of an embedding is seen by few examples, and a mean over the positions shrinks what it
    gets further. At the rate that suits the other layers it hardly moves.
    """
    pooled = _embeddings(head)
    if lengths := [1 if layer.mask_zero else n for layer, n in pooled.items() if n]:
        return round(_POOLED * math.sqrt(min(lengths)), 2)
    return _OTHERWISE if pooled else None


def gradient_scales(head: keras.Model, factor: float | None) -> dict[int, np.ndarray]:
    """Returns what multiplies each embedding's noised gradient, by the id of its variable."""
    scales = {}
    for layer, pooled in _embeddings(head).items() if factor else ():
        scales[id(layer.embeddings)] = scale = np.full((layer.input_dim, 1), factor, np.float32)
        if pooled > 1:
            scale[0] = 0  # Padding fills most positions, so its noise would drown the words.
    return scales

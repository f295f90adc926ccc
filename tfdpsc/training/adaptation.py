"""The noisy statistics that adapt Normalization layers to private records."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.models.network import Adaptable, Network, adaptable_layers
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.moments import noisy_moments
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.training.clipping.chunks import RowSource
from tfdpsc.training.features import compute_features

Statistics = list[list[list[float]]]  # Each blank layer's means and variances.
_BLOCK_VALUES = 1 << 22


def blank_layers(network: Network) -> list[Adaptable]:
    """Lists the Normalization layers that `noisy_statistics` adapts."""
    return [blank for blank in adaptable_layers(network) if blank.wants_adapting]


def noisy_statistics(
    network: Network,
    train: Records,
    schema: Schema,
    budget: GaussianBudget,
    nominal_units: float,
    randomness: Randomness,
    scratch: Path,
) -> Statistics:
    """Spends all of `budget` to adapt the network's blank layers, and returns what they now hold.

    Each unit gives one random row and, where a layer pools over positions, one random position.
    """
    if train.groups is not None:
        train = train.take(splits.one_row_per_unit(train, randomness))
    layers, statistics = blank_layers(network), []
    widths = [np.size(blank.layer.mean) for blank in layers]
    for blank, width in zip(layers, widths, strict=True):
        inputs = compute_features(blank.feed, train, schema, scratch)
        blocks = functools.partial(_one_position, blank, inputs, randomness.words(len(train)))
        part = budget.part(width / sum(widths))
        mean, variance = noisy_moments(blocks, width, nominal_units, part)
        blank.assign(mean, variance)
        statistics.append([mean.tolist(), variance.tolist()])
    return statistics


def assign(network: Network, statistics: Statistics) -> None:
    """Gives a new network the statistics that were released for one like it."""
    for blank, (mean, variance) in zip(blank_layers(network), statistics, strict=True):
        blank.assign(mean, variance)


def _one_position(blank: Adaptable, inputs: RowSource, draws: np.ndarray) -> Iterator[np.ndarray]:
    size = max(1, _BLOCK_VALUES // math.prod(inputs.shape[1:]))
    for start in range(0, len(draws), size):
        rows = np.arange(start, min(start + size, len(draws)))
        values = blank.by_feature(inputs[rows])
        positions = draws[rows] % np.uint64(values.shape[1])
        yield values[np.arange(len(rows)), positions].astype(np.float64)

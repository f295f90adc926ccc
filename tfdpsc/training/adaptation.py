"""Adapts Normalization layers to private records, and pays for it."""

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
    return [found for found in adaptable_layers(network) if found.wants_adapting]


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
    widths = [np.size(found.layer.mean) for found in layers]
    for found, width in zip(layers, widths, strict=True):
        inputs = compute_features(found.feed, train, schema, scratch)
        blocks = functools.partial(_one_position, found, inputs, randomness.words(len(train)))
        own = budget.part(width / sum(widths))
        mean, variance = noisy_moments(blocks, width, nominal_units, own)
        found.assign(mean, variance)
        statistics.append([mean.tolist(), variance.tolist()])
    return statistics


def assign(network: Network, statistics: Statistics) -> None:
    """Gives a new network the statistics that were released for one like it."""
    for found, (mean, variance) in zip(blank_layers(network), statistics, strict=True):
        found.assign(mean, variance)


def _one_position(found: Adaptable, inputs: RowSource, draws: np.ndarray) -> Iterator[np.ndarray]:
    size = max(1, _BLOCK_VALUES // math.prod(inputs.shape[1:]))
    for start in range(0, len(draws), size):
        rows = np.arange(start, min(start + size, len(draws)))
        values = found.by_feature(inputs[rows])
        positions = draws[rows] % np.uint64(values.shape[1])
        yield values[np.arange(len(rows)), positions].astype(np.float64)

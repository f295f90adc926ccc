"""Fixed features of signals, such as those of wearables and monitors.

Stored weights belong to exactly these features, so they must never change.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

_BANDS_PER_OCTAVE = 3
_OUTLINE_WAVES = 9
_LEVEL_WAVES = 6
_NEIGHBOURS = 8  # Channels further apart are not correlated, as all pairs would drown the rest.
_LEAST_EXPONENT = -120
_POWERS_OF_TWO = np.ldexp(np.float32(1), np.arange(_LEAST_EXPONENT, 1 - _LEAST_EXPONENT))


@keras.saving.register_keras_serializable(package="tfdpsc")
class SignalFeatures(keras.layers.Layer):
    """Describes signals [rows, steps, channels] by features [rows, width] of mean square 1.

    Each channel gives its spectrum, its outline, the shape of its waves and its level, and each
    pair of channels its correlations. Nothing is learned from data, and the units of a channel do
    not matter: only the level depends on them, and it is told apart equally well in any.
    """

    def call(self, signals: Any) -> Any:
        # In these steps no finite value overflows, and a large offset costs no digits.
        channels = ops.transpose(signals, [0, 2, 1]) / 2
        first = channels[..., :1]
        reach = ops.max(ops.abs(channels - first), -1, keepdims=True)
        moves = ops.divide_no_nan(channels - first, reach)
        mean, spread = ops.mean(moves, -1, keepdims=True), ops.std(moves, -1, keepdims=True)
        standard = ops.divide_no_nan(moves - mean, spread)
        # A flat channel has only its value to take a scale from.
        scale = ops.where(reach > 0, spread * reach, ops.abs(first) / 8)
        octaves = list(_slopes_and_bends(standard))
        parts = [
            *_spectrum_and_outline(standard),
            *_wave_shapes([standard, *itertools.chain(*octaves)]),
            _level(first, mean * reach, scale),
        ]
        by_channel = ops.concatenate(parts, axis=-1)
        features = ops.reshape(by_channel, [-1, math.prod(by_channel.shape[1:])])
        if signals.shape[2] > 1:
            features = ops.concatenate([features, _correlations(standard, octaves)], axis=-1)
        return _normalized(features)

    stock_call = call  # It is made of stock operations already.


def _normalized(values: Any) -> Any:
    return values * ops.rsqrt(ops.mean(ops.square(values), -1, keepdims=True) + 1e-8)


def _spectrum_and_outline(standard: Any) -> tuple[Any, Any]:
    """Returns the log power in bands, and the slowest waves with their phases.

    Those phases say when things happen, which matters where all records begin at a like moment.
    """
    steps = standard.shape[-1]
    window = np.sin(np.pi * np.arange(1, steps + 1) / (steps + 1)) / steps
    real, imaginary = ops.rfft(standard * window.astype(np.float32))
    power, end = ops.square(real) + ops.square(imaginary), steps // 2 + 1
    starts = {round(2 ** (n / _BANDS_PER_OCTAVE)) for n in range(_BANDS_PER_OCTAVE * 32)}
    edges = [*sorted(start for start in starts if start < end), end]
    bands = [ops.sum(power[..., low:high], -1) for low, high in itertools.pairwise(edges)]
    logs = ops.log(ops.stack(bands, axis=-1) + 2e-5)
    # A band of few frequencies varies by chance, and so counts for less.
    weights = np.minimum(np.diff(edges), 8).astype(np.float32)
    weights /= weights.mean()
    spectrum = (logs - ops.mean(logs * weights, -1, keepdims=True)) * np.sqrt(weights)
    outline = ops.concatenate([real[..., :_OUTLINE_WAVES], imaginary[..., 1:_OUTLINE_WAVES]], -1)
    return 0.75 * spectrum, 5 * outline


def _slopes_and_bends(standard: Any) -> Iterator[tuple[Any, Any]]:
    """Yields the first and second differences of the signal, as it is halved again and again."""
    while standard.shape[-1] >= 6:
        before, middle, after = standard[..., :-2], standard[..., 1:-1], standard[..., 2:]
        yield _normalized(after - before), _normalized(2 * middle - before - after)
        standard = ((before + 2 * middle + after) / 4)[..., ::2]


def _wave_shapes(series: list[Any]) -> Iterator[Any]:
    """Yields how lopsided and how spiky each series is."""
    for values in series:
        sizes = ops.abs(values)
        yield 2 * ops.mean(values * sizes, -1, keepdims=True)
        yield 5.5 * (ops.mean(sizes, -1, keepdims=True) - 0.75)  # About zero for noise.


def _level(first: Any, rise: Any, scale: Any) -> Any:
    """Returns a channel's mean, which is `first + rise`, as the phases of a few waves.

    Without data nobody knows whether a level of 37 is high, or whether 38 is far from it. So there
    is a wave for every power of two, and a record uses those whose periods are about 3 to 200 times
    its `scale`, faded in and out. A new offset only turns each sine and cosine, which DP-SGD does
    not notice, and a new unit moves on to other waves. Waves six octaves apart share two features.
    """
    centre = -ops.log(ops.maximum(scale, 1e-30)) / math.log(2) - 4.65
    slots = np.arange(_LEVEL_WAVES, dtype=np.float32)
    exponents = ops.round((centre - slots) / _LEVEL_WAVES) * _LEVEL_WAVES + slots
    fades = 3 * ops.cos((exponents - centre) * (math.pi / _LEVEL_WAVES))
    # With exact powers, whole turns come off exactly, and every device gets the same phase.
    places = ops.cast(exponents - _LEAST_EXPONENT, "int32")
    frequencies = ops.take(_POWERS_OF_TWO, ops.clip(places, 0, len(_POWERS_OF_TWO) - 1))
    turns = first * frequencies
    phases = (turns - ops.floor(turns) + rise * frequencies) * (2 * math.pi)
    return ops.concatenate([fades * ops.cos(phases), fades * ops.sin(phases)], axis=-1)


def _correlations(standard: Any, octaves: list[tuple[Any, Any]]) -> Any:
    """Returns how far pairs of channels move together, in all and by octave, and which leads."""

    def products(one: Any, other: Any) -> Any:
        return ops.matmul(one, ops.transpose(other, [0, 2, 1])) / one.shape[-1]

    matrices, channels = [2 * products(standard, standard)], standard.shape[1]
    for slopes, bends in octaves:  # A wave's slopes are a quarter of a turn ahead of its bends.
        leads = products(slopes, bends) - products(bends, slopes)
        matrices += [2 * products(slopes, slopes), 1.5 * leads]
    rows, columns = np.triu_indices(channels, 1)
    pairs = (rows * channels + columns)[columns - rows <= _NEIGHBOURS]
    flat = ops.reshape(ops.stack(matrices, axis=1), [-1, len(matrices), channels**2])
    return ops.reshape(ops.take(flat, pairs, axis=2), [-1, len(matrices) * len(pairs)])

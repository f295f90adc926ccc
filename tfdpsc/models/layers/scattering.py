"""The wavelet scattering transform as a fixed Keras layer (Tramèr and Boneh 2021)."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

ANGLES = 8
LARGEST_SIDE = 64  # larger images are shrunk first
LARGEST_GRID = 7
_SYNTHETIC_CELLS = 6000
_RIDGE = 0.15  # of the maps' mean variance: fainter directions are mostly noise, and stay faint
_RADIUS = 3
# Red, green and blue are much alike. Brightness and two differences carry more for the same noise.
_OPPONENT_COLOURS = np.array([[1 / 3, 1, 0.5], [1 / 3, 0, -1], [1 / 3, -1, 0.5]], np.float32)
_LEAVES = 40


@keras.saving.register_keras_serializable(package="tfdpsc")
class Scattering(keras.layers.Layer):
    """Two scales of Morlet wavelets at eight angles, whitened, and scaled per example.

    Takes [rows, height, width, colours] and gives [rows, maps · cells], on a grid of a quarter of
    each side and at most 7 by 7. The images' scale does not matter.

    The maps are much alike, so a clipped gradient would spend most of its norm on what they share.
    Whitening undoes that. It is fitted to synthetic images, so nothing here is learned from data.
    """

    def build(self, input_shape: tuple[Any, ...]) -> None:
        _, height, width, colours = input_shape
        fine = min(height, LARGEST_SIDE), min(width, LARGEST_SIDE)
        self.whitening = self.add_weight(
            (sum(_maps(colours)),) * 2,
            lambda *_, **__: _whitening(*fine, colours),
            trainable=False,
            name="whitening",
        )

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        rows, height, width, colours = input_shape
        return rows, sum(_maps(colours)) * _grid(height) * _grid(width)

    def call(self, images: Any) -> Any:
        return _features(images, self.whitening)

    def stock_call(self, images: Any) -> Any:
        """The same for symbolic images, as a graph of stock operations."""
        return _features(images, self.whitening.numpy())


def _features(images: Any, whitening: Any) -> Any:
    whitened = ops.matmul(whitening, scatter(images))
    flat = ops.reshape(whitened, [-1, whitened.shape[1] * whitened.shape[2]])
    return flat * ops.rsqrt(ops.mean(ops.square(flat), 1, keepdims=True) + 1e-8)


def scatter(images: Any) -> Any:
    """Returns the signed square roots of the coefficients, [rows, maps, cells].

    The coarse scale reuses the fine filters on images of half the size, and all smoothing is
    done by small matrices. Both are much cheaper than wide convolutions.
    """
    _, height, width, colours = images.shape
    grid = _grid(height), _grid(width)
    fine = min(height, LARGEST_SIDE), min(width, LARGEST_SIDE)
    coarse = math.ceil(fine[0] / 2), math.ceil(fine[1] / 2)

    if colours == 3:
        images = ops.tensordot(images, _OPPONENT_COLOURS, axes=1)
    planes = ops.reshape(ops.transpose(images, [0, 3, 1, 2]), [-1, height, width, 1])
    first = _wavelet_modulus(_resample(planes, fine, _RADIUS))
    textured = ops.reshape(first, [-1, 3, *first.shape[1:]])[:, 0] if colours == 3 else first
    coarser = _wavelet_modulus(_resample(planes, coarse, _RADIUS))
    second = _wavelet_modulus(_resample(textured, coarse, _RADIUS))

    parts = [
        ops.reshape(_resample(maps, grid), [-1, count, grid[0] * grid[1]])
        for maps, count in zip((planes, first, coarser, second), _maps(colours), strict=True)
    ]
    values = ops.concatenate(parts, axis=1)
    return values * ops.rsqrt(ops.abs(values) + 1e-7)  # a finite gradient at zero


def _maps(colours: int) -> tuple[int, ...]:
    """Counts the maps of order zero, of the first at both scales, and of the second."""
    # A second order of RGB's two colour differences would double the cost, and lower the accuracy.
    return colours, colours * ANGLES, colours * ANGLES, ANGLES**2 * (1 if colours == 3 else colours)


@functools.cache
def _whitening(height: int, width: int, colours: int) -> np.ndarray:
    """Takes second moments, not covariances, so that the maps' common mean shrinks too."""
    count = math.ceil(_SYNTHETIC_CELLS / (_grid(height) * _grid(width)))
    with tf.init_scope():
        values = scatter(tf.constant(_dead_leaves(count, height, width, colours))).numpy()
    by_map = values.transpose(1, 0, 2).reshape(values.shape[1], -1).astype(np.float64)
    moments, directions = np.linalg.eigh(by_map @ by_map.T / by_map.shape[1])
    gains = (moments + _RIDGE * by_map.var(axis=1).mean()) ** -0.5
    return ((directions * gains) @ directions.T).astype(np.float32)


def _grid(side: int) -> int:
    return min(math.ceil(side / 4), LARGEST_GRID)


def _wavelet_modulus(padded: Any) -> Any:
    """[n, maps, height + 6, width + 6] -> [n · maps, height, width, angles]."""
    # Each map becomes a row of its own: a grouped convolution would need XLA to be served.
    planes = ops.reshape(padded, [-1, *padded.shape[2:], 1])
    wavelets = _morlet_filters()
    filters = np.concatenate([wavelets.real, wavelets.imag], axis=3).astype(np.float32)
    parts = ops.conv(planes, filters, 1, "valid", "channels_last")
    # One convolution and a product that adds its halves beat two convolutions, or slicing.
    adder = np.tile(np.eye(ANGLES, dtype=np.float32), (2, 1))
    power = ops.matmul(ops.reshape(ops.square(parts), [-1, 2 * ANGLES]), adder)
    modulus = ops.sqrt(power + 1e-12)  # a finite gradient at zero
    return ops.reshape(modulus, [-1, *parts.shape[1:3], ANGLES])


def _morlet_filters() -> np.ndarray:
    """Complex zero-mean filters, [7, 7, 1, angles]."""
    sigma, frequency, slant = 0.8, 3 * np.pi / 4, 4 / ANGLES
    y, x = np.mgrid[-_RADIUS : _RADIUS + 1, -_RADIUS : _RADIUS + 1][..., None, None]
    angle = np.arange(ANGLES) * np.pi / ANGLES
    along = x * np.cos(angle) + y * np.sin(angle)
    across = y * np.cos(angle) - x * np.sin(angle)
    envelope = np.exp(-(along**2 + (slant * across) ** 2) / (2 * sigma**2))
    envelope /= envelope.sum(axis=(0, 1))
    wave = np.exp(1j * frequency * along)
    return envelope * (wave - (envelope * wave).sum(axis=(0, 1)))


def _resample(maps: Any, size: tuple[int, int], border: int = 0) -> Any:
    """Smooths [n, height, width, maps] down to [n, maps, *size], and adds a mirrored border."""
    _, height, width, count = maps.shape
    down, across = _smoother(height, size[0], border), _smoother(width, size[1], border)
    shorter = ops.matmul(down, ops.reshape(maps, [-1, height, width * count]))
    by_map = ops.transpose(ops.reshape(shorter, [-1, len(down) * width, count]), [0, 2, 1])
    narrower = ops.matmul(ops.reshape(by_map, [-1, width]), across.T)
    return ops.reshape(narrower, [-1, count, len(down), len(across)])


def _smoother(before: int, after: int, border: int) -> np.ndarray:
    """A Gaussian low-pass and subsampling along one axis, [after + 2 · border, before]."""
    step = before / after
    centres = (np.arange(after) + 0.5) * step - 0.5
    weights = np.exp(-0.5 * ((np.arange(before) - centres[:, None]) / (0.4 * step)) ** 2)
    weights[weights < 1e-4] = 0  # denormal numbers are slow
    weights = np.eye(before) if before == after else weights / weights.sum(axis=1, keepdims=True)
    return np.pad(weights, [(border, border), (0, 0)], mode="reflect").astype(np.float32)


def _dead_leaves(count: int, height: int, width: int, colours: int) -> np.ndarray:
    """Synthetic images of overlapping ellipses, whose edges and scales resemble those of real ones.

    They are the same every time: float32 [count, height, width, colours], in [0, 1].
    """
    generator = np.random.RandomState(0)  # The legacy generator's stream is frozen.
    side = max(height, width)
    y, x = np.mgrid[:height, :width].astype(np.float32)

    def uniform(low: float, high: float) -> np.ndarray:
        return generator.uniform(low, high, (count, 1, 1)).astype(np.float32)

    def paint() -> np.ndarray:
        # Red, green and blue go together. Nothing is known about other channels.
        shade = generator.uniform(0.05, 0.95, (count, 1 if colours == 3 else colours, 1, 1))
        return np.clip(shade + generator.normal(0, 0.1, (count, colours, 1, 1)), 0, 1).astype("f")

    images = np.tile(paint(), (1, 1, height, width))
    for leaf in range(_LEAVES):  # Later leaves are smaller, and lie on top.
        long, short = (0.7 * side / (1 + leaf) ** 0.6 * uniform(0.4, 1.2) for _ in range(2))
        right, down, angle = x - uniform(0, width), y - uniform(0, height), uniform(0, np.pi)
        along = (right * np.cos(angle) + down * np.sin(angle)) / long
        across = (down * np.cos(angle) - right * np.sin(angle)) / short
        pixels_inside = (1 - np.sqrt(along**2 + across**2)) * np.sqrt(long * short)
        images += np.clip(pixels_inside + 0.5, 0, 1)[:, None] * (paint() - images)
    return images.transpose(0, 2, 3, 1)

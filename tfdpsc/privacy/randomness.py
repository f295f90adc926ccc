"""The cryptographic generator behind all noise and all sampling, and the grid of noisy values.

Floating-point noise takes only some values, so the low bits of value + noise can give the value
away. The defence is snapping (Mironov, 2012): the noisy value is rounded to a public grid. That is
post-processing of the real-valued mechanism, so it costs no ε and leaves the sensitivity as it is.
The samplers are right to about 2⁻⁴⁶ standard deviations, and the grid's step is over 2⁻⁹ of one. So
each point of the grid has the real-valued mechanism's probability, to about one part in 2³⁵,
except in the far tails, where the difference belongs to δ.
"""

import functools
import hashlib
import itertools
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import special

_GRID_BITS = 8  # Rounding then adds about a millionth to the noise's variance.
_ZEROS = memoryview(bytes(1 << 20))


class Randomness:
    """AES-256 in counter mode, under a new key from the operating system for every draw.

    It keeps no state, so no seed, fork, retrace or resume can make two draws repeat.

    Args:
        seed: Derive the keys from this text instead. Whoever knows it can replay every draw.
    """

    def __init__(self, seed: str | None = None) -> None:
        self._seed = seed
        self._draws = itertools.count()

    def key(self) -> bytes:
        """Returns 32 new secret bytes."""
        if self._seed is None:
            return os.urandom(32)
        return hashlib.sha256(f"{self._seed}/{next(self._draws)}".encode()).digest()

    def words(self, count: int) -> np.ndarray:
        """Returns uniform 64-bit unsigned integers."""
        words = np.empty(count, "<u8")
        _write_keystream(self.key(), words.view(np.uint8))
        return words

    def filling(self, memory: np.ndarray) -> Callable[[], None]:
        """Returns a job that fills a vector of bytes, on any thread. Its key is taken now."""
        return functools.partial(_write_keystream, self.key(), memory)

    def uniform(self, count: int) -> np.ndarray:
        """Returns float64 values, uniform on [0, 1)."""
        return (self.words(count) >> np.uint64(11)).view(np.int64) * 2.0**-53

    def coins(self, count: int, probability: float) -> np.ndarray:
        """Returns independent booleans, each true with `probability`, rounded down to 2⁻⁶⁴."""
        if probability >= 1:
            return np.ones(count, dtype=bool)
        return self.words(count) < np.uint64(int(probability * 2**64))

    def noised(self, values: np.ndarray | float, stddev: float) -> np.ndarray:
        """Returns the values with Gaussian noise, on its grid. Every noisy number is made so."""
        exact = np.asarray(values, np.float64)
        return snapped(exact, self.normal(exact.shape), stddev) if stddev else exact.copy()

    def laplace(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns Laplace values of scale 1, for a mechanism that releases only a comparison."""
        return self._symmetric(shape, np.log)

    def normal(self, shape: tuple[int, ...]) -> np.ndarray:
        """Returns standard normal values, for `noised` or to release only a comparison."""
        return self._symmetric(shape, lambda tails: special.ndtri(tails / 2))

    def _symmetric(self, shape: tuple[int, ...], quantile: Callable[[Any], Any]) -> np.ndarray:
        """Inverts the chance of both tails. It has 127 bits, so the far tails are dense too."""
        high, low = self.words(2 * math.prod(shape)).reshape(2, -1)
        tails = (high + (low | np.uint64(1)) * 2.0**-64) * 2.0**-64
        return (np.where(low & np.uint64(1), 1.0, -1.0) * quantile(tails)).reshape(shape)


def grid_step(stddev: float) -> float:
    """Returns the power of two, from 1/512 to 1/256 of the noise, that noisy values round to."""
    return math.ldexp(0.5, math.frexp(stddev)[1] - _GRID_BITS)


def snapped(values: Any, normal: Any, stddev: float, floor: Callable[[Any], Any] = np.floor) -> Any:
    """Returns values + stddev·normal at the nearest point of the grid, in float64.

    Args:
        values: An array or a tensor.
        normal: Standard normal values, of the same kind.
        stddev: The noise's size, which must be public and above zero.
        floor: The function that suits `values`. Rounding in its place could make a negative zero,
            which would show the sign of the exact value.
    """
    step = grid_step(stddev)
    # Whole steps are set aside, so that a large value cannot push out the noise's low bits.
    whole = floor(values / step)
    rest = values / step - whole
    return (whole + floor(rest + normal * (stddev / step) + 0.5)) * step


def _write_keystream(key: bytes, memory: np.ndarray) -> None:
    stream = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    for start in range(0, len(memory), len(_ZEROS)):
        part = memory[start : start + len(_ZEROS)]
        stream.update_into(_ZEROS[: len(part)], part.data)


def seed_for(insecure_seed: int | None, purpose: str) -> str | None:
    """Returns the seed of one use of --insecure_seed, if that was given."""
    return None if insecure_seed is None else f"{insecure_seed}/{purpose}"

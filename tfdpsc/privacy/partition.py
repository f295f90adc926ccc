"""Gives each unit a secret position in [0, 1), from which its split, shard and worker follow.

No unit's position depends on another unit, so parts that do not overlap compose in parallel
(McSherry, 2009).
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from tfdpsc.privacy.events import Part
from tfdpsc.privacy.randomness import Randomness

_WORKER_BUCKETS = 1 << 20


def hashed_positions(identities: Iterable[bytes], key: bytes) -> np.ndarray:
    """Returns a keyed hash of each identity, as a float64."""
    if not 16 <= len(key) <= 64:
        raise ValueError(f"A split key has 16 to 64 bytes, but this one has {len(key)}.")
    digests = b"".join(
        hashlib.blake2b(identity, key=key, digest_size=8).digest() for identity in identities
    )
    return (np.frombuffer(digests, dtype="<u8") >> np.uint64(11)).astype(np.float64) * 2.0**-53


def ranked_positions(num_units: int, key: bytes) -> np.ndarray:
    """Returns evenly spaced positions in a secret order, for replace-one adjacency.

    There a hash of the content would move a replaced unit to another split.
    """
    return (np.argsort(Randomness(key.hex()).words(num_units)) + 0.5) / num_units


def shard_of(positions: np.ndarray, part: Part, count: int) -> np.ndarray:
    """Returns which of `count` equally wide shards holds each position. Sizes stay uneven."""
    shards = (positions - part.low) / (part.high - part.low) * count
    return np.minimum(shards.astype(np.int64), count - 1)


def worker_of(positions: np.ndarray, workers: int) -> np.ndarray:
    """Deals positions to workers, evenly within every split and shard."""
    return (positions * _WORKER_BUCKETS).astype(np.int64) % workers

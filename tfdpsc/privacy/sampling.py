"""Which units a mechanism reads: their secret positions, and the batches of DP-SGD.

A unit's split, shard and worker follow from its position in [0, 1). No unit's position depends on
another unit, so parts that do not overlap compose in parallel (McSherry, 2009).
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from tfdpsc.privacy.events import Part, Plan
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


def draw_batch(
    plan: Plan, num_units: int, step: int, randomness: Randomness, epoch_key: str
) -> np.ndarray:
    """Returns the sorted indices of a step's batch, which may be empty.

    - `poisson`: each unit joins with probability q (Abadi et al., 2016).
    - `fixed`: a uniform sample without replacement, of exactly the batch size (Wang, Balle and
      Kasiviswanathan, 2019).
    - `shuffle`: in each epoch every unit joins one batch, chosen uniformly and independently.
      Cutting a permutation into equal batches would let one unit move all the others.

    Steps count from 1. `epoch_key` is a secret that outlives a resume, so no epoch is dealt twice.
    """
    if plan.sampling == "poisson":
        return np.flatnonzero(randomness.coins(num_units, plan.sampling_prob))
    if plan.sampling == "fixed":
        size = round(plan.expected_batch_size)
        if size > num_units * plan.sampling_prob * (1 + 1e-9):
            raise ValueError("There are fewer units than this plan's q was computed for.")
        return np.sort(np.argpartition(randomness.words(num_units), size - 1)[:size])
    epoch, batch = divmod(step - 1, plan.steps_per_epoch)
    dealt = Randomness(f"{epoch_key}/{epoch}").words(num_units)
    return np.flatnonzero(dealt % np.uint64(plan.steps_per_epoch) == batch)

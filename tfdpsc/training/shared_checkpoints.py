"""Checkpoints for a group of workers. Only the chief has a disk."""

import io
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tfdpsc.training.checkpoints import (
    Checkpoint,
    CheckpointManager,
    means_in,
    numbered,
    unnumbered,
)
from tfdpsc.training.replicas import ReplicaGroup


class SharedCheckpoints(CheckpointManager):
    """The chief keeps each worker's per-row state under that worker's place in the group.

    A resume with another number of workers deals the rows anew, and so starts that state afresh.
    """

    def __init__(self, folder: Path, group: ReplicaGroup) -> None:
        super().__init__(folder)
        self._group = group

    def save(self, checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
        local = {name + self._suffix: values for name, values in state.items() if _by_row(name)}
        merged = {name: values for name, values in state.items() if not _by_row(name)}
        for message in self._group.exchange(packed(local)) if local else ():
            merged |= unpacked(message)
        if self._group.index == 0:
            super().save(checkpoint, merged)

    def latest(self) -> tuple[Checkpoint, dict[str, np.ndarray] | None] | None:
        message = b""
        if self._group.index == 0 and (latest := super().latest()):
            saved, state = latest
            counts = np.array([saved.step, saved.updates, state is not None])
            weights = numbered("weight", saved.weights)
            message = packed({**(state or {}), **saved.means, **weights, "at": counts})
        if not (message := self._group.exchange(message)[0]):
            return None
        arrays = unpacked(message)
        step, updates, has_state = arrays["at"].tolist()
        state = {n: v for n, v in arrays.items() if not _by_row(n)}
        state |= {
            name.removesuffix(self._suffix): values
            for name, values in arrays.items()
            if name.endswith(self._suffix)
        }
        checkpoint = Checkpoint(step, updates, unnumbered("weight", arrays), means_in(arrays))
        return checkpoint, state if has_state else None

    @property
    def _suffix(self) -> str:
        return f"@{self._group.index} of {self._group.size}"


def _by_row(name: str) -> bool:
    return name.startswith("by_row_")


def packed(arrays: Mapping[str, np.ndarray]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def unpacked(message: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(message)) as arrays:
        return dict(arrays)

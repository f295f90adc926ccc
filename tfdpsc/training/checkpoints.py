"""Evenly spaced weights, written atomically, and the state that a resume needs."""

import dataclasses
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tfdpsc import files
from tfdpsc.errors import InputError, reraise_shortage
from tfdpsc.privacy.events import CLASS_SHARES, MEANS

if TYPE_CHECKING:
    from tfdpsc.models.network import Network


FORMAT_VERSION = 1
_STATES_KEPT = 3
_DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The trainable weights once `step` steps were charged and `updates` of them applied.

    `means` are what some of those updates released in place of a gradient.
    """

    step: int
    updates: int
    weights: list[np.ndarray]
    means: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, step: int, arrays: Mapping[str, np.ndarray]) -> "Checkpoint":
        means = {name: arrays[name] for name in MEANS if name in arrays}
        return cls(step, int(arrays["updates"]), unnumbered("weight", arrays), means)

    def arrays(self) -> dict[str, Any]:
        return {**numbered("weight", self.weights), **self.means, "updates": self.updates}


class CheckpointManager:
    """Keeps `weights-STEP.npz` for every checkpoint, and `state-STEP.npz` for the last few.

    The first kind is covered by the guarantee. The state may hold per-example values and is not.
    Each array carries a CRC, so a damaged file is noticed and reads as missing.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def schedule(steps: int, count: int) -> set[int]:
        """Returns the steps to save at. The last step is always one of them."""
        return {-(-steps * index // count) for index in range(1, count + 1)}

    def steps(self) -> list[int]:
        """Lists the steps that have a weights file, damaged or not."""
        names = (path.stem.removeprefix("weights-") for path in self.folder.glob("weights-*.npz"))
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, checkpoint: Checkpoint, state: Mapping[str, np.ndarray]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for kind, arrays in (("state", state), ("weights", checkpoint.arrays())):
            with files.atomic_write(self._path(kind, checkpoint.step), files.OWNER_ONLY) as file:
                np.savez(file, format_version=FORMAT_VERSION, **arrays)
        for path in sorted(self.folder.glob("state-*.npz"))[:-_STATES_KEPT]:
            path.unlink()

    def load(self, step: int) -> Checkpoint | None:
        arrays = self._read("weights", step)
        return Checkpoint.of(step, arrays) if "updates" in arrays else None

    def latest(self) -> tuple[Checkpoint, dict[str, np.ndarray] | None] | None:
        """Returns the newest intact checkpoint with its state, or without if no state is left."""
        for step in reversed(self.steps()):
            if (state := self._read("state", step)) and (checkpoint := self.load(step)):
                arrays = state | checkpoint.arrays()  # The first version kept the means in state.
                return Checkpoint.of(step, arrays), state
        intact = filter(None, map(self.load, reversed(self.steps())))
        return next(((checkpoint, None) for checkpoint in intact), None)

    def class_shares(self) -> np.ndarray | None:
        """Returns the noisy shares that a run with balanced class weights has released."""
        latest = self.latest()
        return latest[0].means.get(CLASS_SHARES) if latest else None

    def discard_after(self, step: int) -> None:
        """Deletes what a resume has passed over, so that the history is one line of descent."""
        for later in self.steps():
            if later > step:
                self._path("weights", later).unlink()
                self._path("state", later).unlink(missing_ok=True)
        for staged in self.folder.glob(".*.tmp"):
            staged.unlink()

    def _path(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-{step:08d}.npz"

    def _read(self, kind: str, step: int) -> dict[str, np.ndarray]:
        """Returns a file's arrays with its `format_version`, or none if it is gone or damaged."""
        try:
            with self._path(kind, step).open("rb") as file, np.load(file) as stored:
                arrays = {} if stored.zip.testzip() else dict(stored)
            version = arrays["format_version"]
        except PermissionError:  # To resume from an older checkpoint would delete this sound one.
            raise
        except _DAMAGE as error:
            reraise_shortage(error)
            return {}
        if version > FORMAT_VERSION:
            raise InputError(f"{self.folder} was written by a newer tfdpsc. Upgrade tfdpsc.")
        return arrays


def numbered(prefix: str, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}_{index:05d}": array for index, array in enumerate(arrays)}


def unnumbered(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return [arrays[name] for name in sorted(arrays) if name.startswith(f"{prefix}_")]


class Watch:
    """Sees one training's checkpoints, and may end it. This one does nothing.

    It sees no step between checkpoints: after a crash those are drawn again for free, which is
    sound only if nobody saw them. A step's time would also hint at its batch's secret size.
    """

    def stops_at(self, checkpoint: Checkpoint) -> bool:
        """Gets a checkpoint once the ledger counts it as released. True ends the training there."""
        return False

    def conclude(self, network: "Network", checkpoints: CheckpointManager) -> dict[str, Any]:
        """Returns more properties for the model. It may first go back to an earlier checkpoint."""
        return {}

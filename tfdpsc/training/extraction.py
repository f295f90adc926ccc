"""A model's long pass over the records: its progress, and what survives an interruption."""

import contextlib
import contextvars
import dataclasses
import hashlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tfdpsc import files
from tfdpsc.data.schema import ModelInputs


@dataclasses.dataclass
class _Tracker:
    folder: Path
    on_progress: Callable[[int], None]
    was_used: bool = False
    reached: int = 0


_TRACKER: contextvars.ContextVar[_Tracker | None] = contextvars.ContextVar("tracker", default=None)


@contextlib.contextmanager
def tracked(folder: Path, on_progress: Callable[[int], None]) -> Iterator[None]:
    """Inside, passes report how far they are, and costly features are kept on disk.

    Args:
        folder: For features, which are as private as the records. It is removed once a block that
            used it has ended without an error.
        on_progress: Hears each pass's percentage, from 0 to 100 in fives.
    """
    token = _TRACKER.set(tracker := _Tracker(folder, on_progress))
    try:
        yield
    finally:
        _TRACKER.reset(token)
    if tracker.was_used:
        shutil.rmtree(folder)


def report(done: int, total: int) -> None:
    """Passes on every mark up to this point. Exact percents would hint at a split's size."""
    if tracker := _TRACKER.get():
        for mark in range(tracker.reached + 5 if done else 0, 100 * done // total + 1, 5):
            tracker.on_progress(mark)
            tracker.reached = mark


def kept(model_key: bytes, inputs: ModelInputs, compute: Callable[[], ArrayLike]) -> np.ndarray:
    """Returns a block's features: as an interrupted attempt left them, or else computed and kept.

    A file is named by a hash of the model and of the very inputs, so it fits nothing else.
    """
    if (tracker := _TRACKER.get()) is None:
        return np.asarray(compute())
    digest = hashlib.sha256(model_key)
    for name, values in sorted(inputs.items()) if isinstance(inputs, dict) else [("", inputs)]:
        content = ascii(values.tolist()).encode() if values.dtype == object else values.tobytes()
        digest.update(repr((name, values.shape, values.dtype)).encode() + content)
    tracker.folder.mkdir(mode=0o700, exist_ok=True)
    tracker.was_used, path = True, tracker.folder / f"{digest.hexdigest()}.npy"
    if not path.exists():
        with files.atomic_write(path, files.OWNER_ONLY) as file:
            np.save(file, np.asarray(compute()))
    return np.load(path)

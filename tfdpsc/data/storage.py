"""Arrays on disk, written and read in blocks so that resident memory stays bounded."""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from tfdpsc.errors import InputError

BLOCK_BYTES = 16 << 20
IN_MEMORY_BYTES = 64 << 20
# One touch of a mapped file can bring in up to 2 MB, so scattered reads release pages often.
_SCATTERED_ROWS = 128


def collect(
    blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str, scratch: Path
) -> np.ndarray:
    """Joins blocks of rows into one array, which is memory-mapped in `scratch` if it is large."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        joined, start = np.empty(shape, dtype), 0
        for block in blocks:
            joined[start : start + len(block)] = block
            start += len(block)
        return joined
    scratch.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(scratch).free
    # The splits are a second copy.
    if 2 * size > free:
        raise InputError(
            f"The data needs {2 * size / 1e9:.1f} GB of disk in {scratch}, which has "
            f"{free / 1e9:.1f} GB free. Free some space, or use fewer or smaller records."
        )
    # The file has no name, so the private data goes with the process even after a crash.
    with tempfile.TemporaryFile(dir=scratch) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype=dtype, mode="r", shape=shape)


def rows_per_block(item_shape: tuple[int, ...], itemsize: int) -> int:
    """Returns how many rows make one block."""
    return max(1, BLOCK_BYTES // max(1, math.prod(item_shape) * itemsize))


def blocks_of(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yields consecutive blocks of rows."""
    step = rows_per_block(x.shape[1:], x.itemsize)
    for start in range(0, len(x), step):
        yield np.asarray(x[start : start + step])
        release(x)


def gather(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `x[rows]` in memory."""
    if _mapping_of(x) is None:
        return x[rows]
    taken = np.empty((len(rows), *x.shape[1:]), x.dtype)
    order = np.argsort(rows, kind="stable")
    start, span = 0, 2 * rows_per_block(x.shape[1:], x.itemsize)
    ordered = rows[order]
    while start < len(rows):
        end = max(start + _SCATTERED_ROWS, int(np.searchsorted(ordered, ordered[start] + span)))
        taken[order[start:end]] = x[ordered[start:end]]
        release(x)
        start = end
    return taken


def release(x: np.ndarray) -> None:
    """Takes a mapped array's pages out of resident memory. They stay in the system's cache."""
    mapping = _mapping_of(x)
    if mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_of(x: np.ndarray) -> mmap.mmap | None:
    base: object = x
    while isinstance(base, np.ndarray):
        # Releasing a writable private mapping would discard the caller's changes.
        if base.flags.writeable:
            return None
        base = base.base
    return base if isinstance(base, mmap.mmap) else None


class MappedFile:
    """The arrays that `write_array` put in one file, in order. They are read as they are used."""

    def __init__(self, file: IO[bytes]) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._bytes_read = 0
        self.arrays: list[pa.ChunkedArray] = []
        source = pa.BufferReader(pa.py_buffer(self._mapping))
        while source.tell() < source.size():
            self.arrays.append(pa.ipc.open_stream(source).read_all().column(0))
            self.note_read(0)

    def note_read(self, size: int) -> None:
        """Now and then takes the pages out of resident memory. They stay in the system's cache."""
        # The system maps far more than one page at a touch.
        self._bytes_read += max(size, 1 << 20)
        if self._bytes_read > IN_MEMORY_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._bytes_read = 0


def write_array(file: IO[bytes], array: pa.Array | pa.ChunkedArray) -> None:
    """Appends an array as one stream in Arrow's IPC format."""
    table = pa.table({"cells": array})
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


def spool(
    arrays: Iterable[pa.Array], scratch: Path | None
) -> tuple[list[pa.ChunkedArray], MappedFile | None]:
    """Collects arrays: the first in memory and, given `scratch`, the rest in a mapped file."""
    arrays, kept, size = iter(arrays), [], 0
    for array in arrays:
        kept.append(pa.chunked_array([array]))
        size += array.nbytes
        if scratch is not None and size > 2 * IN_MEMORY_BYTES:
            scratch.mkdir(parents=True, exist_ok=True)
            # The file has no name, so the private data goes with the process even after a crash.
            with tempfile.TemporaryFile(dir=scratch) as file:
                for later in arrays:
                    write_array(file, later)
                file.flush()
                if os.fstat(file.fileno()).st_size:
                    mapped = MappedFile(file)
                    return kept + mapped.arrays, mapped
    return kept, None

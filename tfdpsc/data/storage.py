"""Arrays on disk, written and read in blocks so that resident memory stays bounded."""

import math
import mmap
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from tfdpsc.errors import InputError

BLOCK_BYTES = 16 << 20
IN_MEMORY_BYTES = 64 << 20
# One touch of a mapped file can bring in up to 2 MB, so scattered reads release pages often.
_SCATTERED_ROWS = 128
Content = bytearray | mmap.mmap


class Spool:
    """A file that is written once, and stays in memory only while it is small.

    On disk it has no name, so the private data goes with the process even after a crash.

    Args:
        scratch: The folder for it.
        expected: Its final size, if that is known.
    """

    def __init__(self, scratch: Path, expected: int = 0) -> None:
        self._scratch, self._expected, self._size = scratch, expected, 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, content: bytes | pa.Buffer) -> None:
        """Appends bytes."""
        self._memory.extend(content)
        self._size += len(content)
        if (size := max(self._size, self._expected)) <= IN_MEMORY_BYTES:
            return
        if self._file is None:
            self._scratch.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115
        # The splits will be a second copy.
        needed, free = 2 * size - self._file.tell(), shutil.disk_usage(self._scratch).free
        if needed > free:
            raise InputError(
                f"The data needs {needed / 1e9:.1f} GB of disk in {self._scratch}, which has "
                f"{free / 1e9:.1f} GB free. Free some space, or use fewer or smaller records."
            )
        self._file.write(self._memory)
        self._memory.clear()

    def content(self) -> Content:
        """Ends the writing. Returns all the bytes, which are memory-mapped if they are on disk."""
        return self._memory if self._file is None else mapped(self._file)


def mapped(file: IO[bytes]) -> mmap.mmap:
    """Maps a file into memory for reading, and closes it."""
    with file:
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def collect(
    blocks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str, scratch: Path
) -> np.ndarray:
    """Joins blocks of rows into one array, which is memory-mapped in `scratch` if it is large."""
    spool = Spool(scratch, math.prod(shape) * np.dtype(dtype).itemsize)
    for block in blocks:
        spool.write(np.ascontiguousarray(block, dtype).tobytes())
    return np.ndarray(shape, dtype, spool.content())


def rows_per_block(item_shape: tuple[int, ...], itemsize: int) -> int:
    """Returns how many rows make one block."""
    return max(1, BLOCK_BYTES // max(1, math.prod(item_shape) * itemsize))


def blocks_of(x: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yields consecutive blocks of all rows, or of those with these indices."""
    step = rows_per_block(x.shape[1:], x.itemsize)
    for start in range(0, len(x if rows is None else rows), step):
        block = slice(start, start + step)
        yield np.asarray(x[block]) if rows is None else gather(x, rows[block])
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


def release(x: np.ndarray | Content | None) -> None:
    """Takes mapped pages out of resident memory. They stay in the system's cache."""
    if (mapping := _mapping_of(x)) is not None and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _mapping_of(x: object) -> mmap.mmap | None:
    # Releasing a writable private mapping would discard the caller's changes.
    while isinstance(x, np.ndarray) and not x.flags.writeable:
        x = x.base
    return x if isinstance(x, mmap.mmap) else None


def serialized(columns: Mapping[str, pa.Array]) -> pa.Buffer:
    """Returns equally long columns as one stream in Arrow's IPC format."""
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def tables_in(content: Content) -> Iterator[pa.Table]:
    """Yields what was `serialized` into one file, in order. The cells are read as they are used."""
    source = pa.BufferReader(pa.py_buffer(content))
    while source.tell() < source.size():
        yield pa.ipc.open_stream(source).read_all()
        release(content)

"""Arrow arrays on disk, memory-mapped so that a large table's resident memory stays bounded."""

import mmap
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import pyarrow as pa

from tfdpsc.data import memmap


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
        if self._bytes_read > memmap.IN_MEMORY_BYTES and hasattr(mmap, "MADV_DONTNEED"):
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
        if scratch is not None and size > 2 * memmap.IN_MEMORY_BYTES:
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

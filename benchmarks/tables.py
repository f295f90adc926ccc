"""CPU time and memory to read, split and store a large table, as the pipeline's first step does.

    python -m benchmarks.tables --rows=1000000 --columns=14 --format=parquet

The cells are random floats. The table is written by another process, whose cost is not counted.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl import app, flags
from pyarrow import csv, parquet

from tfdpsc.data import splits
from tfdpsc.data.reading import read
from tfdpsc.data.records import save_records
from tfdpsc.data.source import Source

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "The number of rows.")
_COLUMNS = flags.DEFINE_integer("columns", 14, "The number of input columns.")
_FORMAT = flags.DEFINE_enum("format", "parquet", ["parquet", "csv"], "The file's format.")
_BLOCK_ROWS = 100_000


def _write(path: Path, rows: int, columns: int) -> None:
    generator = np.random.default_rng(0)
    fields = pa.schema({**{f"x{i}": pa.float64() for i in range(columns)}, "y": pa.int64()})
    kind = csv.CSVWriter if path.suffix == ".csv" else parquet.ParquetWriter
    with kind(path, fields) as writer:
        for start in range(0, rows, _BLOCK_ROWS):
            x = generator.normal(size=(columns, min(_BLOCK_ROWS, rows - start)))
            x = x.round(5) if path.suffix == ".csv" else x
            writer.write_table(pa.table([*x, (x[0] > 0).astype(np.int64)], schema=fields))


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        path = folder / f"table.{_FORMAT.value}"
        writer = multiprocessing.Process(target=_write, args=(path, _ROWS.value, _COLUMNS.value))
        writer.start()
        writer.join()
        times = [time.process_time()]
        records = read(Source(str(path), label="y"), scratch=folder).records
        times.append(time.process_time())
        positions = splits.unit_positions(records, bytes(32))
        times.append(time.process_time())
        for part in range(3):
            save_records(records, np.digitize(positions, [0.8, 0.9]) == part, folder / str(part))
        times.append(time.process_time())
    reading, hashing, saving = np.diff(times)
    print(
        f"{_ROWS.value:,} rows of {_COLUMNS.value} columns, {_FORMAT.value}: {reading:.1f} s to "
        f"read, {hashing:.1f} s to hash, {saving:.1f} s to save, and at most "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB resident"
    )


if __name__ == "__main__":
    app.run(main)

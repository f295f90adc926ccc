"""The formats that are read, and the hashes by which the cache knows data in any of them.

A reader is a function of a path and a `ReadRequest` that returns `Splits`. A new format is such a
function, and a line in `_FILE_FORMATS` or `_FOLDER_READERS`.
"""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from tfdpsc import files
from tfdpsc.data.arrays import Splits
from tfdpsc.data.readers import (
    array_files,
    features,
    images,
    parquet,
    sheets,
    text_files,
    typed_tables,
)
from tfdpsc.data.readers.paths import existing, files_under
from tfdpsc.data.source import ReadRequest, Source
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

DIGITS = "digits"
Reader = Callable[[Path, ReadRequest], Splits]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
# A file goes to the first reader whose suffix or first four bytes it has. Any other is text.
_FILE_FORMATS: tuple[tuple[Reader, tuple[str, ...], bytes | None], ...] = (
    (array_files.read_npz, (".npz",), None),
    (array_files.read_npy, (".npy",), None),
    (images.read_images, images.SUFFIXES, None),
    (parquet.read_parquet, parquet.SUFFIXES, b"PAR1"),
    (features.read_json_lines, _JSON_SUFFIXES, None),
    (typed_tables.read_stata, (".dta",), None),
    (typed_tables.read_sas, (".sas7bdat",), None),
    (sheets.read_excel, (".xlsx", ".xlsm"), b"PK\x03\x04"),
)
# Each is tried in turn, and returns no splits if a folder is not of its kind.
_FOLDER_READERS: tuple[Reader, ...] = (
    features.read_tfrecords,
    array_files.read_idx_folder,
    parquet.read_parquet_folder,
    images.read_images,
)

_SAVE_AS_TABLE = "Save it as .xlsx, CSV or Parquet."
_SAVE_AS_ARRAYS = "Save arrays as .npz, and a table as CSV or Parquet."
_UNREAD = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers", ".xml", ".html"), _SAVE_AS_TABLE),
    **dict.fromkeys((".arff", ".sav", ".xpt", ".rds"), _SAVE_AS_TABLE),
    **dict.fromkeys((".rdata", ".rda", ".feather", ".arrow", ".orc", ".avro"), _SAVE_AS_TABLE),
    **dict.fromkeys((".sqlite", ".mdb", ".accdb", ".dbf"), _SAVE_AS_TABLE),
    **dict.fromkeys((".h5", ".hdf5", ".mat", ".pkl", ".pickle", ".pt"), _SAVE_AS_ARRAYS),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z"), "Unpack it first."),
}


def read_splits(name: str, request: ReadRequest) -> Splits:
    """Reads a named data set, a file or a folder."""
    if name == DIGITS:
        return array_files.read_digits()
    if name.startswith(features.TFDS_PREFIX):
        return features.read_tfds(name.removeprefix(features.TFDS_PREFIX), request)
    try:
        path = existing(name)
        readers = _FOLDER_READERS if path.is_dir() else (features.read_tfrecords, _read_file)
        return next(filter(None, (read(path, request) for read in readers)))
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. Check the file, "
            "its permissions and the free disk space."
        ) from error


def _read_file(path: Path, request: ReadRequest) -> Splits:
    name = path.name.lower()
    with path.open("rb") as file:
        mark = file.read(4)
    if suffix := next((s for s in _UNREAD if name.removesuffix(".gz").endswith(s)), None):
        kind = suffix[1:].upper()
        raise InputError(
            f"{path} is in a format that tfdpsc does not read, {kind}. {_UNREAD[suffix]}"
        )
    if array_files.is_idx(name):
        raise InputError(f"{path} is one IDX file. Give the folder that holds it and its labels.")
    for read, suffixes, first_bytes in _FILE_FORMATS:
        if name.endswith(suffixes) or mark == first_bytes:
            return read(path, request)
    return text_files.read_text(path, request)


def content_hash(name: str) -> str:
    """Hashes the content of a file, a folder or a named data set, but not its path."""
    if name == DIGITS:
        return name
    is_tfds = name.startswith(features.TFDS_PREFIX)
    try:
        root = (
            features.prepared_folder(name.removeprefix(features.TFDS_PREFIX))
            if is_tfds
            else existing(name)
        )
        if root.is_file():
            return files.sha256_of(root)
        # Names inside a folder are content too: they give the classes and the splits.
        folders = sorted(p.relative_to(root).as_posix() for p in root.glob("[!.]*/") if p.is_dir())
        digest = hashlib.sha256(json.dumps(folders).encode())
        for path in map(Path, files_under(root)):
            digest.update(os.fsencode(path.relative_to(root)) + b"\0")
            digest.update(files.sha256_of(path).encode() if path.is_file() else b"")
        return digest.hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check it.") from error


def pictures_hash(source: Source) -> str:
    """Hashes the pictures that `source.image_column` names in the source's tables."""
    digest = hashlib.sha256()
    options = vars(dataclasses.replace(source, drop_columns=()))
    request = ReadRequest(**options, test_only=True, is_labelled=False, version=1)
    for name in filter(None, (source.data, source.test_data)):
        try:
            splits = read_splits(name, request)
        except InputError:  # A finished run's table may mix encodings, and keeps its key.
            splits = read_splits(name, dataclasses.replace(request, encoding="latin1"))
        for table in (split for split in splits.values() if isinstance(split, Table)):
            for path in images.listed_files(table, existing(name), request):
                digest.update(files.sha256_of(Path(path)).encode())
    return digest.hexdigest()

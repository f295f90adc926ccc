"""Picks the reader for a name or a path."""

from collections.abc import Mapping
from pathlib import Path

from tfdpsc.data.readers import (
    array_files,
    image_folders,
    images,
    json_lines,
    parquet_files,
    tfds_sets,
    tfrecords,
)
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request, files_under
from tfdpsc.data.tables import text_files, workbooks
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

DIGITS = "digits"

_SAVE_AS_TABLE = "Save it as .xlsx, CSV or Parquet."
_SAVE_AS_ARRAYS = "Save arrays as .npz, and a table as CSV or Parquet."
_UNREAD = {
    **dict.fromkeys((".xls", ".xlsb", ".ods", ".numbers", ".xml", ".html"), _SAVE_AS_TABLE),
    **dict.fromkeys((".arff", ".sav", ".dta", ".sas7bdat", ".xpt", ".rds"), _SAVE_AS_TABLE),
    **dict.fromkeys((".rdata", ".rda", ".feather", ".arrow", ".orc", ".avro"), _SAVE_AS_TABLE),
    **dict.fromkeys((".sqlite", ".mdb", ".accdb", ".dbf"), _SAVE_AS_TABLE),
    **dict.fromkeys((".h5", ".hdf5", ".mat", ".pkl", ".pickle", ".pt"), _SAVE_AS_ARRAYS),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z"), "Unpack it first."),
}


def existing(name: str) -> Path:
    """Returns a path that exists."""
    path = Path(name).expanduser()
    if not (name and (path.is_file() or path.is_dir())):
        raise InputError(f"There is no file or folder {name!r}. Check the path.")
    return path


def read_splits(name: str, request: Request) -> Mapping[str, ArraySplit | RawTable]:
    """Returns the data by split: "train" and "test", or "all" where it has none."""
    if name == DIGITS:
        return array_files.read_digits()
    if name.startswith(tfds_sets.PREFIX):
        return tfds_sets.read_tfds(name.removeprefix(tfds_sets.PREFIX), request)
    try:
        path = existing(name)
        if shards := tfrecords.find_shards(path, request):
            return tfrecords.read_tfrecords(shards, request)
        if path.is_file():
            return _read_file(path, request)
        if array_files.idx_files(path):
            return array_files.read_idx_folder(path, request)
        found = files_under(path)
        parts = [part for part in found if part.lower().endswith(parquet_files.SUFFIXES)]
        if parts and not any(map(images.is_image, found)):
            return parquet_files.read_folder(path, parts, request)
        return image_folders.read_images(path, request)
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. Check the file, "
            "its permissions and the free disk space."
        ) from error


def _read_file(path: Path, request: Request) -> Mapping[str, ArraySplit | RawTable]:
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
    if name.endswith(".npz"):
        return array_files.read_npz(path, request)
    if name.endswith(".npy"):
        return array_files.read_npy(path, request.scratch)
    if images.is_image(name):
        return image_folders.read_images(path, request)
    if mark == b"PAR1" or name.endswith(parquet_files.SUFFIXES):
        return {"all": parquet_files.read_parts(path, [path], request.scratch)}
    if name.endswith(json_lines.SUFFIXES):
        return {"all": json_lines.read_json_lines(path, request)}
    if mark == b"PK\x03\x04" or name.endswith((".xlsx", ".xlsm")):
        wanted = request.columns if request.test_only else [request.label or ""]
        return {"all": workbooks.read_excel(path, request.sheet, wanted, request.scratch)}
    return {
        "all": text_files.read_text(path, request.scratch, request.encoding, request.is_one_text)
    }

"""Readers of numeric files: the embedded digits, IDX folders, .npz and .npy."""

import math
import re
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfdpsc.data import cells, limits, storage
from tfdpsc.data.arrays import ArraySplit, Splits, stored_dtype
from tfdpsc.data.cells import CellArray
from tfdpsc.data.readers.paths import refusing_damage, unzipped
from tfdpsc.data.repeats import names_people
from tfdpsc.data.source import ReadRequest
from tfdpsc.errors import InputError

_IDX_NAME = re.compile(r"(images|labels).*idx\d.*|(images|labels).*ubyte.*", re.I)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FAULTS = (ValueError, KeyError, struct.error, zipfile.BadZipFile)
_X_NAMES = ("x", "images", "image", "data", "features", "inputs")
_Y_NAMES = ("y", "labels", "label", "target", "targets")


def read_digits() -> Splits:
    """Returns scikit-learn's 1,797 digits as float32 images (8, 8, 1), from 0 to 1."""
    from sklearn import datasets

    digits = datasets.load_digits()
    x = (digits.images[..., None] / 16).astype(np.float32)
    return {"all": ArraySplit("digits", x, digits.target, tuple("0123456789"))}


def is_idx(name: str) -> bool:
    """Tells by its name whether a file is an IDX file."""
    return _IDX_NAME.search(name) is not None and not name.lower().endswith((".csv", ".npz"))


def _idx_files(folder: Path) -> list[Path]:
    """Lists a folder's IDX files, unpacked ones first."""
    paths = (p for p in folder.iterdir() if is_idx(p.name) and p.name[0] != ".")
    return sorted((p for p in paths if p.is_file()), key=lambda p: (p.suffix == ".gz", p.name))


def read_idx_folder(folder: Path, request: ReadRequest) -> Splits:
    """Reads files named like train-images-idx3-ubyte and t10k-labels-idx1-ubyte.gz."""
    scratch, test_only = request.scratch, request.test_only
    paths: dict[tuple[str, str], Path] = {}
    for path in _idx_files(folder):
        name = path.name.lower()
        role = ("test" if re.search("t10k|test", name) else "train", "xy"["labels" in name])
        first = paths.setdefault(role, path)
        if first.name.removesuffix(".gz") != path.name.removesuffix(".gz"):
            raise InputError(f"{folder} has both {first.name} and {path.name}. Keep one data set.")
    present = {split for split, _ in paths}
    splits = {}
    for split in request.wanted(present):
        if (split, "x") not in paths or ((split, "y") not in paths and not test_only):
            has, lacks = ("x", "labels") if (split, "x") in paths else ("y", "images")
            raise InputError(f"{paths[split, has]} has no {lacks} file beside it. Add that file.")
        x = _with_channels(_read_idx(paths[split, "x"], scratch, is_input=True))
        y = _read_idx(paths[split, "y"], scratch, is_input=False) if (split, "y") in paths else None
        splits[split] = ArraySplit(str(paths[split, "x"]), x, y)
    return splits


def read_npz(path: Path, request: ReadRequest) -> Splits:
    """Reads x_train, y_train, x_test and y_test, or x and y; and class_names if it is there."""
    scratch, group = request.scratch, request.person
    y_names = _Y_NAMES if request.label is None else (request.label,)
    with refusing_damage(path, *_FAULTS), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

        def find(stems: tuple[str, ...], split: str) -> str | None:
            forms = ("{0}",) if split == "all" else ("{0}_{1}", "{1}_{0}", "{0}{1}", "{1}{0}")
            names = (form.format(stem.lower(), split) for stem in stems for form in forms)
            return next((members[name] for name in names if name in members), None)

        def load(member: str | None) -> Any:
            if member is None:
                return None
            with archive.open(member) as file:
                return _read_npy(file, f"{member[:-4]} in {path}", None)

        present = {s: m for s in ("all", "train", "test") if (m := find(_X_NAMES, s))}
        if not present:
            raise InputError(
                f"{path} holds the arrays {sorted(members)}. Name them x_train and y_train (and "
                "x_test and y_test), or x and y."
            )
        names = load(find(("class_names", "classes", "target_names"), "all"))
        class_names = None if names is None else tuple(cells.texts_of(names.ravel()))
        splits = {}
        for split in request.wanted(present):
            where = f"{present[split][:-4]} in {path}"
            with archive.open(present[split]) as file:
                x = _with_channels(_read_npy(file, where, scratch))
            groups = None if group is None else load(find((group,), split))
            if group is not None and groups is None:
                wanted = group if split == "all" else f"{group}_{split}"
                raise InputError(f"{path} has no array {wanted}. Add it, or fix --group_column.")
            stems = {name.replace(split, "").strip("_") for name in members}
            people = {s: load(find((s,), split)) for s in stems if names_people(s)}
            others = {
                stem: CellArray.of(cells.texts_of(values))
                for stem, values in people.items()
                if np.shape(values) == (len(x),)
            }
            y = load(find(y_names, split))
            splits[split] = ArraySplit(where, x, y, class_names, groups, others=others)
        return splits


def read_npy(path: Path, request: ReadRequest) -> Splits:
    """Reads one array of records without labels."""
    with refusing_damage(path, *_FAULTS), path.open("rb") as file:
        x = _with_channels(_read_npy(file, str(path), request.scratch))
    return {"all": ArraySplit(str(path), x)}


def _with_channels(x: np.ndarray) -> np.ndarray:
    """Gives grey images their channel axis: records of two axes that are uint8 or square."""
    is_grey = x.ndim == 3 and min(x.shape[1:]) >= 8
    return x[..., None] if is_grey and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]) else x


def _read_idx(path: Path, scratch: Path, is_input: bool) -> np.ndarray:
    with refusing_damage(path, *_FAULTS), unzipped(path) as file:
        zero, code, rank = struct.unpack(">HBB", file.read(4))
        if zero != 0 or code not in _IDX_TYPES:
            raise ValueError("it has no IDX header")
        shape = struct.unpack(f">{rank}I", file.read(4 * rank))
        dtype = np.dtype(_IDX_TYPES[code])
        limits.check_array_size(shape, str(path))
        stored = stored_dtype(dtype, str(path)) if is_input else dtype.name
        return storage.collect(_blocks(file, shape, dtype), shape, stored, scratch)


def _read_npy(file: IO[bytes], where: str, scratch: Path | None) -> np.ndarray:
    """Streams records through `scratch`, or with None reads any array as it is."""
    formats = np.lib.format
    is_first = formats.read_magic(file) == (1, 0)
    read_header = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled objects, which are unsafe to load. Save it with "
            ".astype(str) or .astype('float32')."
        )
    limits.check_array_size(shape, where)
    if scratch is None or is_fortran:
        file.seek(0)
        whole = formats.read_array(file)
        return whole if scratch is None else whole.astype(stored_dtype(dtype, where), order="C")
    return storage.collect(_blocks(file, shape, dtype), shape, stored_dtype(dtype, where), scratch)


def _blocks(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    step = storage.rows_per_block(shape[1:], dtype.itemsize)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step):
        rows = min(step, shape[0] - start)
        content = file.read(rows * row_bytes)
        if len(content) < rows * row_bytes:
            ended = start + len(content) // row_bytes
            raise EOFError(f"it ends after {ended:,} of {shape[0]:,} records")
        yield np.frombuffer(content, dtype).reshape(rows, *shape[1:])
    # Reading to the end also makes gzip and zip verify their checksums.
    if file.read(1):
        raise ValueError("it is longer than its header says")

"""Readers of numeric files: the embedded digits, IDX folders, .npz and .npy."""

import collections
import functools
import math
import re
import struct
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tfdpsc.data import cells, limits, storage
from tfdpsc.data.arrays import ArraySplit, stored_dtype
from tfdpsc.data.cells import CellArray
from tfdpsc.data.readers.paths import Splits, entries, refusing_damage, unzipped
from tfdpsc.data.repeats import names_people
from tfdpsc.data.source import ReadRequest
from tfdpsc.errors import InputError

_IDX_NAME = re.compile(r"(images|labels).*idx\d.*|(images|labels).*ubyte.*", re.I)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FAULTS = (ValueError, KeyError, struct.error, zipfile.BadZipFile)
_X_NAMES = ("x", "images", "image", "data", "features", "inputs")
_Y_NAMES = ("y", "labels", "label", "target", "targets")


def read_digits(request: ReadRequest) -> ArraySplit:
    """Returns scikit-learn's 1,797 digits as float32 images (8, 8, 1), from 0 to 1."""
    from sklearn import datasets

    digits = datasets.load_digits()
    x = (digits.images[..., None] / 16).astype(np.float32)
    return ArraySplit("digits", x, digits.target, tuple("0123456789"))


def is_idx(name: str) -> bool:
    """Tells by its name whether a file is an IDX file."""
    return _IDX_NAME.search(name) is not None and not name.lower().endswith((".csv", ".npz"))


def idx_splits(folder: Path, request: ReadRequest) -> Splits:
    """Finds files named like train-images-idx3-ubyte and t10k-labels-idx1-ubyte.gz."""
    splits: dict[str, dict[str, Path]] = collections.defaultdict(dict)
    for entry in (entry for entry in entries(folder) if entry.is_file() and is_idx(entry.name)):
        split = "test" if re.search("t10k|test", entry.name, re.I) else "train"
        splits[split].setdefault(entry.name.removesuffix(".gz"), Path(entry))  # Unpacked first.
    return {split: functools.partial(_read_idx, splits[split].values()) for split in splits}


def _read_idx(paths: Collection[Path], request: ReadRequest) -> ArraySplit:
    def load(path: Path, is_input: bool) -> np.ndarray:
        with refusing_damage(path, *_FAULTS), unzipped(path) as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero != 0 or code not in _IDX_TYPES:
                raise ValueError("it has no IDX header")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            header = (shape, False, np.dtype(_IDX_TYPES[code]))
            return _read_array(file, str(path), request.scratch, is_input, header)

    labels = [path for path in paths if "labels" in path.name.lower()]
    images = [path for path in paths if path not in labels]
    if len(images) != 1 or len(labels) > 1:
        raise InputError(
            f"A split has the IDX files {', '.join(map(str, paths))}. Give it one of images and "
            "one of labels."
        )
    x, y = load(images[0], True), load(labels[0], False) if labels else None
    return ArraySplit(str(images[0]), x, y)


def npz_splits(path: Path) -> Splits:
    """Finds x_train, y_train, x_test and y_test, or x and y; and class_names if it is there."""
    with refusing_damage(path, *_FAULTS), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def find(stems: Iterable[str], split: str) -> str | None:
        forms = ("{0}",) if split == "all" else ("{0}_{1}", "{1}_{0}", "{0}{1}", "{1}{0}")
        names = (form.format(stem.lower(), split) for stem in stems for form in forms)
        return next((members[name] for name in names if name in members), None)

    def read(split: str, request: ReadRequest) -> ArraySplit:
        def load(stems: Iterable[str], part: str = split, is_input: bool = False) -> Any:
            if (member := find(stems, part)) is None:
                return None
            with refusing_damage(path, *_FAULTS), zipfile.ZipFile(path).open(member) as file:
                return _read_array(file, f"{member[:-4]} in {path}", request.scratch, is_input)

        x, y = load(_X_NAMES, is_input=True), load([request.label] if request.label else _Y_NAMES)
        names = load(("class_names", "classes", "target_names"), "all")
        class_names = None if names is None else tuple(cells.texts_of(names.ravel()))
        groups = load([request.person]) if request.person else None
        if request.person and groups is None:
            wanted = request.person if split == "all" else f"{request.person}_{split}"
            raise InputError(f"{path} has no array {wanted}. Add it, or fix --group_column.")
        stems = filter(names_people, {name.replace(split, "").strip("_") for name in members})
        others = {
            stem: CellArray.of(cells.texts_of(values))
            for stem in stems
            if np.shape(values := load([stem])) == (len(x),)
        }
        where = f"{str(find(_X_NAMES, split))[:-4]} in {path}"
        return ArraySplit(where, x, y, class_names, groups, others=others)

    if not (present := [split for split in ("all", "train", "test") if find(_X_NAMES, split)]):
        raise InputError(
            f"{path} holds the arrays {sorted(members)}. Name them x_train and y_train (and "
            "x_test and y_test), or x and y."
        )
    return {split: functools.partial(read, split) for split in present}


def read_npy(path: Path, request: ReadRequest) -> ArraySplit:
    """Reads one array of records without labels."""
    with refusing_damage(path, *_FAULTS), path.open("rb") as file:
        return ArraySplit(str(path), _read_array(file, str(path), request.scratch, is_input=True))


def _read_array(
    file: IO[bytes], where: str, scratch: Path, is_input: bool, header: Any = None
) -> np.ndarray:
    """Streams an .npy file through `scratch`, or the rest of another file whose `header` is given.

    Inputs get their stored type, and a channel axis if they are grey images: records of two axes
    that are uint8 or square.
    """
    if header is None and np.lib.format.read_magic(file) == (1, 0):
        header = np.lib.format.read_array_header_1_0(file)
    shape, is_fortran, dtype = header or np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{where} holds pickled objects, which are unsafe to load. Save it with "
            ".astype(str) or .astype('float32')."
        )
    limits.check_array_size(shape, where)
    stored = stored_dtype(dtype, where) if is_input else dtype.newbyteorder("=").str
    order = shape[::-1] if is_fortran else shape
    x = storage.collect(_blocks(file, order, dtype), order, stored, scratch)
    x = x.T.copy() if is_fortran else x
    is_grey = is_input and x.ndim == 3 and min(x.shape[1:]) >= 8
    return x[..., None] if is_grey and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]) else x


def _blocks(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> Iterator[np.ndarray]:
    step = storage.rows_per_block(shape[1:], dtype.itemsize)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    for start in range(0, shape[0], step):
        size = min(step, shape[0] - start) * row_bytes
        if len(content := file.read(size)) < size:
            ended = start + len(content) // row_bytes
            raise EOFError(f"it ends after {ended:,} of {shape[0]:,} records")
        yield np.frombuffer(content, dtype)
    # Reading to the end also makes gzip and zip verify their checksums.
    if file.read(1):
        raise ValueError("it is longer than its header says")

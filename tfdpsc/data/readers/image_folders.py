"""Reads folders of pictures: one for each class, perhaps under folders for the splits."""

import dataclasses
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tfdpsc.data import cells
from tfdpsc.data.readers import images
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.images import SHAPE_FACT, is_image
from tfdpsc.data.readers.request import SPLIT_NAMES, Request, entries, files_under
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".dcm", ".svg", ".psd", ".cr2", ".nef", ".jp2")


def read_images(path: Path, request: Request) -> dict[str, ArraySplit]:
    """Reads a folder per class, perhaps under train and test; for prediction, any pictures."""
    if path.is_file():
        return {"all": _read_files(path.parent, [str(path)], None, request)}
    path = _unwrapped(path)
    chosen = _split_folders(path, request.test_only)
    if not chosen:
        return {"all": _read_folder(path, request)}
    if request.test_only:
        chosen = {"test": chosen["test"]} if "test" in chosen else chosen
    elif unused := sorted(set(_subfolders(path)) - set(chosen.values())):
        _LOG.warning("%s: only %s are read, not %s.", path, list(chosen.values()), unused)
    splits = {}
    for split, name in chosen.items():
        own = dataclasses.replace(request, test_only=request.test_only or split == "test")
        splits[split] = _read_folder(_unwrapped(path / name), own)
        request = dataclasses.replace(request, shape=splits[split].x.shape[1:])
    return splits


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _has_loose_images(folder: Path) -> bool:
    return any(is_image(entry.name) for entry in entries(folder))


def _rank(name: str, split: str) -> tuple[bool, int] | None:
    """How well a folder's name, like Train or seg_train, fits a split. Lower is better."""
    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())
    words = words[1:] if words[:1] == ["split"] else words
    ranks = (rank for rank, alias in enumerate(SPLIT_NAMES[split]) if alias in words)
    return next(((len(words) > 1, rank) for rank in ranks), None)


def _unwrapped(folder: Path) -> Path:
    """Steps into a lone folder that unpacking left: one of the same name, or one with splits."""
    while len(inside := _subfolders(folder)) == 1 and not _has_loose_images(folder):
        only = folder / inside[0]
        is_same = inside[0].lower() in (folder.resolve().name.lower(), "images", "data")
        if only.is_symlink() or not (is_same or _split_folders(only, False)):
            break
        folder = only
    return folder


def _split_folders(folder: Path, test_only: bool) -> dict[str, str]:
    """Maps "train" and "test" to subfolders; nothing if the subfolders are classes."""
    inside = _subfolders(folder)
    has_classes = {name: bool(_subfolders(_unwrapped(folder / name))) for name in inside}
    chosen: dict[str, str] = {}
    for split in SPLIT_NAMES:
        # "freight_train" is a class of vehicle, unless it holds class folders.
        has_training = "train" in chosen and has_classes[chosen["train"]]
        ranks = {name: rank for name in inside if (rank := _rank(name, split))}
        fitting = [n for n in ranks if not ranks[n][0] or has_classes[n] or has_training]
        # Figures need labels, but predictions are wanted for the test split itself.
        fitting.sort(key=lambda name: (not (test_only or has_classes[name]), ranks[name]))
        if fitting and fitting[0] not in chosen.values():
            chosen[split] = fitting[0]
    is_whole = len(chosen) == min(2, len(inside))
    # "train" alone, among other folders, is a class of vehicle too, if it is laid out like them.
    is_alone = "train" in chosen and [n for n in inside if has_classes[n]] == [chosen["train"]]
    is_alone = is_alone and len(inside) <= 3
    if is_alone and not is_whole and _has_loose_images(folder / chosen["train"]):
        if test_only:
            return {}
        raise InputError(
            f"{folder / chosen['train']} holds both pictures and folders, so it could be a class "
            "or the training split. Move its pictures into its folders, or all out of them."
        )
    return chosen if is_whole or is_alone else {}


def _read_folder(folder: Path, request: Request) -> ArraySplit:
    found = files_under(folder)
    paths = list(filter(is_image, found))
    if unread := [path for path in found if path.lower().endswith(_UNREAD_SUFFIXES)]:
        raise InputError(
            f"{unread[0]} is in a format that tfdpsc does not read ({len(unread):,} such files). "
            "Convert them to PNG or JPEG, or move them away."
        )
    if not paths:
        raise InputError(
            f"{folder} holds no images, and no Parquet, IDX or TFRecord files. For another table "
            "or an .npz file, give the file's own path."
        )
    if request.test_only:
        return _read_files(folder, paths, None, request)
    classes = [entry.name for entry in entries(folder) if entry.is_dir()]
    if len(classes) == 1 and len(_subfolders(folder / classes[0])) > 1:
        raise InputError(
            f"{folder} has only one folder, which would be the only class. If the folders inside "
            f"it are the classes, give {folder / classes[0]}."
        )
    if len(classes) < 2:
        raise InputError(
            f"{folder} has {'only one class folder' if classes else 'no class folders'}. Put the "
            "images of each of two or more classes in a folder named after the class."
        )
    loose = {entry.path for entry in entries(folder) if is_image(entry.name)}
    if loose:
        _LOG.warning("%s: %d images are in no class folder and are left out.", folder, len(loose))
    by_value = all(name.isdecimal() for name in classes)
    names = sorted(map(_class_name, classes), key=lambda name: int(name) if by_value else name)
    split = _read_files(folder, [path for path in paths if path not in loose], names, request)
    # A loose image names no person.
    return dataclasses.replace(split, left_out=len(loose) if request.group is None else 0)


def _class_name(folder_name: str) -> str:
    return cells.text_of(os.fsencode(folder_name))


def _read_files(
    root: Path, paths: list[str], classes: Sequence[str] | None, request: Request
) -> ArraySplit:
    if not paths:
        raise InputError(f"The class folders in {root} hold no images. Move the images into them.")
    parts = [Path(path).relative_to(root).parts for path in paths]
    has_labels = any(len(part) > 1 for part in parts)
    y = [_class_name(part[0]) if len(part) > 1 else "" for part in parts] if has_labels else None
    groups = None
    if request.group is not None:
        if request.group != "folder" or min(map(len, parts)) < 3:
            raise InputError(
                f"To group the images in {root} by person, arrange them all as CLASS/PERSON/IMAGE "
                "and say --group_column=folder."
            )
        groups = np.array([_class_name(part[1]) for part in parts], dtype=object)
    return ArraySplit(
        where=str(root),
        x=images.read(lambda: ((path, None) for path in paths), len(paths), groups, request),
        y=None if y is None else np.array(y, dtype=object),
        class_names=None if classes is None else tuple(classes),
        groups=groups,
        names=np.array([os.fsencode("/".join(p)).decode(errors="replace") for p in parts], object),
        facts=(SHAPE_FACT,),
    )

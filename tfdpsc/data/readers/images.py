"""Decodes pictures into one uint8 array, and reads folders of them."""

import collections
import contextlib
import dataclasses
import io
import itertools
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tfdpsc.data import cells, limits, memmap
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request, chosen_splits, entries, files_under
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# Pillow knows many more, one of which runs an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".dcm", ".svg", ".psd", ".cr2", ".nef", ".jp2")
_DEFAULT_SIDE = 64
_LARGEST_KEPT_SIDE = 96
SHAPE_FACT = "the size and colour mode that most images have"

# A picture's name in messages, and its content; None for the file of that name.
Picture = tuple[str, bytes | None]


def is_image(path: str) -> bool:
    """Tells by its name whether a file is a picture that can be read."""
    return path.lower().endswith(_SUFFIXES)


def common_shape(pictures: Iterable[Picture], count: int, request: Request) -> tuple[int, ...]:
    """Returns the shape to decode to. Only what most pictures share counts, never an odd one."""
    if request.shape is not None:
        if len(request.shape) != 3 or request.shape[2] not in (1, 3):
            raise InputError(
                f"The model takes records of shape {request.shape}, not grey or colour pictures. "
                "Give data of the kind that it was trained on."
            )
        return request.shape
    limits.check_array_size((count,), "The set of images")
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    grey = 0
    for picture in pictures:
        with _opened(picture) as image:
            is_turned = (
                "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            )
            size = image.size if is_turned else image.size[::-1]
            sizes[size] += 1
            grey += image.mode != "P" and Image.getmodebase(image.mode) == "L"
        # Once both majorities are certain, the other pictures need not be opened twice.
        if min(sizes[size], max(grey, sizes.total() - grey)) > count / 2:
            break
    ((size, most),) = sizes.most_common(1)
    if request.image_size or most <= count / 2 or max(size) > _LARGEST_KEPT_SIDE:
        size = (request.image_size or _DEFAULT_SIDE,) * 2
    return (*size, 1 if grey > count / 2 else 3)


def decode_all(
    pictures: Iterable[Picture], count: int, shape: tuple[int, ...], scratch: Path
) -> np.ndarray:
    """Returns uint8 [count, *shape]: upright, on white where transparent, resized bilinearly."""
    limits.check_array_size((count, *shape), "The set of images")
    decoded = (_decode(picture, shape)[None] for picture in pictures)
    return memmap.collect(decoded, (count, *shape), "uint8", scratch)


def read_images(path: Path, request: Request) -> dict[str, ArraySplit]:
    """Reads a folder per class, perhaps under train and test; for prediction, any pictures."""
    if path.is_file():
        return {"all": _read_files(path.parent, [str(path)], None, request)}
    inside = [entry.name for entry in entries(path) if entry.is_dir()]
    chosen = chosen_splits(inside, request.test_only)
    # "train" alone, among other folders, is a class of vehicle.
    if len(chosen_splits(inside, False)) < min(2, len(inside)) or not chosen:
        return {"all": _read_folder(path, request)}
    if not request.test_only and (unused := sorted(set(inside) - set(chosen.values()))):
        _LOG.warning("%s: only %s are read, not %s.", path, list(chosen.values()), unused)
    splits = {}
    for split, name in chosen.items():
        is_test = request.test_only or split == "test"
        splits[split] = _read_folder(path / name, dataclasses.replace(request, test_only=is_test))
        request = dataclasses.replace(request, shape=splits[split].x.shape[1:])
    return splits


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
            f"{folder} holds no images, IDX files or TFRecord files. For a table or an .npz file, "
            "give the file's own path."
        )
    if request.test_only:
        return _read_files(folder, paths, None, request)
    classes = [entry.name for entry in entries(folder) if entry.is_dir()]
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
    shape = common_shape(zip(paths, itertools.repeat(None)), len(paths), request)
    return ArraySplit(
        where=str(root),
        x=decode_all(zip(paths, itertools.repeat(None)), len(paths), shape, request.scratch),
        y=None if y is None else np.array(y, dtype=object),
        class_names=None if classes is None else tuple(classes),
        groups=groups,
        names=np.array([os.fsencode("/".join(p)).decode(errors="replace") for p in parts], object),
        facts=(SHAPE_FACT,),
    )


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, content = picture
    try:
        with warnings.catch_warnings(record=True):
            source = name if content is None else io.BytesIO(content)
            with Image.open(source, formats=_FORMATS) as image:
                if image.width * image.height > limits.MOST_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{name} has more than {limits.MOST_PIXELS:,} pixels, the limit. Make it smaller."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        raise InputError(
            f"{name} cannot be read as an image ({error}). Replace it or remove it."
        ) from error


def _decode(picture: Picture, shape: tuple[int, ...]) -> np.ndarray:
    height, width, channels = shape
    with _opened(picture) as image:
        # JPEG can decode at a fraction of its size, many times faster.
        image.draft(None, (4 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its floating-point pixels have no fixed range")
        if image.mode.startswith("I"):
            image = Image.fromarray(np.clip(np.asarray(image) / 257, 0, 255).round().astype("u1"))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)

"""Decodes pictures into one uint8 array."""

import collections
import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tfdpsc.data import evidence, labels, limits, storage
from tfdpsc.data.readers.request import Request
from tfdpsc.errors import InputError

# Pillow knows many more, one of which runs an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
DEFAULT_SIDE = 64
_LARGEST_KEPT_SIDE = 96
SHAPE_FACT = "the size and colour mode that most images have"

# A picture's name in messages, and its content; None for the file of that name.
Picture = tuple[str, bytes | None]


def is_image(path: str) -> bool:
    """Tells by its name whether a file is a picture that can be read."""
    return path.lower().endswith(_SUFFIXES)


def read(
    pictures: Callable[[], Iterable[Picture]],
    count: int,
    groups: np.ndarray | None,
    request: Request,
) -> np.ndarray:
    """Returns uint8 [count, *shape]: upright, on white where transparent, resized bilinearly."""
    voters, units = pictures(), count
    if groups is not None:
        people = labels.people_of(groups, "the pictures")
        voters, units = evidence.first_of_each(voters, people), len(set(people))
    shape = (count, *_common_shape(voters, units, request))
    limits.check_array_size(shape, "The set of images")
    decoded = (_decode(picture, shape[1:])[None] for picture in pictures())
    return storage.collect(decoded, shape, "uint8", request.scratch)


def _common_shape(pictures: Iterable[Picture], count: int, request: Request) -> tuple[int, ...]:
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
        if evidence.is_most(min(sizes[size], max(grey, sizes.total() - grey)), count):
            break
    ((size, most),) = sizes.most_common(1)
    is_kept = not request.image_size and max(size) <= _LARGEST_KEPT_SIDE
    is_common, is_grey = is_kept and evidence.is_most(most, count), evidence.is_most(grey, count)
    if is_common is None and size != (DEFAULT_SIDE, DEFAULT_SIDE):
        raise InputError(
            f"Barely half of the pictures are {size[1]} × {size[0]}, so a few would decide the "
            "size of all. Give --image_size."
        )
    if is_grey is None:
        raise InputError(
            "Barely half of the pictures are grey, so a few would decide the colours of all. Save "
            "them all in grey, or all in colour."
        )
    size = size if is_common else (request.image_size or DEFAULT_SIDE,) * 2
    return (*size, 1 if is_grey else 3)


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

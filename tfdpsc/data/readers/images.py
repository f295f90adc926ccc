"""Readers of pictures: in a folder for each class, or named by a table's column."""

import base64
import collections
import contextlib
import dataclasses
import io
import itertools
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tfdpsc.data import cells, evidence, labels, limits, storage
from tfdpsc.data.arrays import ArraySplit, Splits
from tfdpsc.data.readers.paths import SPLIT_NAMES, entries, files_under
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables import headers
from tfdpsc.data.tables.table import HEAD_ROWS, Table, listed
from tfdpsc.errors import InputError

# Pillow knows many more, one of which runs an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
# How the content of a JPEG, PNG, GIF, TIFF, WebP or BMP file begins.
MARKS = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", re.S)
EMBEDDED = "data:image;base64,"  # What opens a cell that holds a picture itself.
DEFAULT_SIDE = 64
_FEWEST_SHADES = 32
_LARGEST_KEPT_SIDE = 96
SHAPE_FACT = "the size and colour mode that most images have"

# A picture's name in messages, and its content; None for the file of that name.
Picture = tuple[str, bytes | None]


def is_image(path: str) -> bool:
    """Tells by its name whether a file is a picture that can be read."""
    return path.startswith(EMBEDDED) or path.lower().endswith(SUFFIXES)


def decoded(
    pictures: Callable[[], Iterable[Picture]],
    count: int,
    groups: np.ndarray | None,
    request: ReadRequest,
) -> np.ndarray:
    """Returns uint8 [count, *shape]: upright, on white where transparent, resized bilinearly."""
    voters, units = pictures(), count
    if groups is not None:
        people = labels.people_of(groups, "the pictures")
        voters, units = evidence.first_of_each(voters, people), len(set(people))
    shape = (count, *_common_shape(voters, units, request))
    limits.check_array_size(shape, "The set of images")
    dim: list[str] = []
    pixels = (_decode(one, shape[1:], request.pixel_window, dim)[None] for one in pictures())
    x = storage.collect(pixels, shape, "uint8", request.scratch)
    if len(dim) > count / 4:
        problem = (
            f"{len(dim):,} pictures, such as {dim[0]}, have 16 bits a pixel but use little of that "
            "range, and would lose their detail. For grey ones, train with the values that are to "
            "be black and white, as you know them without the data: --pixel_window=0,4095 for a "
            "12-bit camera, or 864,1264 for soft tissue in CT. Save colour ones with 8 bits."
        )
        if request.is_labelled:
            raise InputError(problem)
        _LOG.warning("%s", problem)
    return x


def _common_shape(pictures: Iterable[Picture], count: int, request: ReadRequest) -> tuple[int, ...]:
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


def _decode(
    picture: Picture, shape: tuple[int, ...], window: tuple[int, ...] | None, dim: list[str]
) -> np.ndarray:
    """Adds to `dim` the name of a 16-bit picture of which, with no window, few shades are left."""
    height, width, channels = shape
    with _opened(picture) as image:
        is_deep = (
            ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"
        )  # Pillow keeps 8 bits of colour.
        # JPEG can decode at a fraction of its size, many times faster.
        image.draft(None, (4 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F" and window is None:
            raise ValueError("its floating-point pixels have no range without --pixel_window")
        if image.mode[0] in "IF":
            (low, high), is_deep = window or (0, 65535), window is None
            shades = (np.nan_to_num(np.asarray(image, float)) - low) * 255 / (high - low)
            image = Image.fromarray(np.floor(np.clip(shades, 0, 255) + 0.5).astype("u1"))
        if is_deep and np.ptp(np.percentile(np.asarray(image), [1, 99])) < _FEWEST_SHADES:
            dim.append(picture[0])
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(shape)


_LOG = logging.getLogger(__name__)
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".dcm", ".svg", ".psd", ".cr2", ".nef", ".jp2")


def read_images(path: Path, request: ReadRequest) -> Splits:
    """Reads a folder per class, perhaps under train and test; for prediction, any pictures."""
    if path.is_file():
        return {"all": _read_files(path.parent, [str(path)], None, request)}
    path = _unwrapped(path)
    chosen = _split_folders(path, request.test_only)
    if not chosen:
        return {"all": _read_folder(path, request)}
    if request.test_only:
        chosen = {split: chosen[split] for split in request.wanted(chosen)}
    elif unused := sorted(set(_subfolders(path)) - set(chosen.values())):
        _LOG.warning("%s: only %s are read, not %s.", path, list(chosen.values()), unused)
    splits = {}
    for split, name in chosen.items():
        part = dataclasses.replace(request, test_only=request.test_only or split == "test")
        splits[split] = _read_folder(_unwrapped(path / name), part)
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


def _read_folder(folder: Path, request: ReadRequest) -> ArraySplit:
    files = files_under(folder)
    paths = list(filter(is_image, files))
    if unread := [path for path in files if path.lower().endswith(_UNREAD_SUFFIXES)]:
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
    return dataclasses.replace(split, left_out=len(loose) if request.person is None else 0)


def _class_name(folder_name: str) -> str:
    return cells.text_of(os.fsencode(folder_name))


def _read_files(
    root: Path, paths: list[str], classes: Sequence[str] | None, request: ReadRequest
) -> ArraySplit:
    if not paths:
        raise InputError(f"The class folders in {root} hold no images. Move the images into them.")
    parts = [Path(path).relative_to(root).parts for path in paths]
    has_labels = any(len(part) > 1 for part in parts)
    y = [_class_name(part[0]) if len(part) > 1 else "" for part in parts] if has_labels else None
    groups = None
    if request.person is not None:
        if request.person != "folder" or min(map(len, parts)) < 3:
            raise InputError(
                f"To group the images in {root} by person, arrange them all as CLASS/PERSON/IMAGE "
                "and say --group_column=folder."
            )
        groups = np.array([_class_name(part[1]) for part in parts], dtype=object)
    return ArraySplit(
        where=str(root),
        x=decoded(lambda: ((path, None) for path in paths), len(paths), groups, request),
        y=None if y is None else np.array(y, dtype=object),
        class_names=None if classes is None else tuple(classes),
        groups=groups,
        names=np.array([os.fsencode("/".join(p)).decode(errors="replace") for p in parts], object),
        facts=(SHAPE_FACT,),
    )


_COLUMN_FACT = "which column names the pictures"
_USUAL_SUFFIXES = ("", ".jpg", ".png", ".jpeg", ".JPG", ".tif", ".bmp", ".webp")
# A labels file has a picture, a label, and perhaps an index and a person.
_MOST_COLUMNS_WITH_BARE_NAMES = 4


class _Finder:
    """Looks for pictures beside a file, and in the folders beside it that are meant for them."""

    def __init__(self, path: Path) -> None:
        stem = path.name.split(".")[0]
        # train_labels.csv and trainLabels.csv go with train or train_images.
        word = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", stem)[0].lower()
        folders = [entry.name for entry in entries(path.parent) if entry.is_dir()]
        meant = [
            n for n in folders if re.fullmatch(rf"(?:{word})?[\W_]?(?:images?|imgs?)?", n.lower())
        ]
        names = dict.fromkeys([stem, *sorted(meant, key=lambda n: word not in n.lower()), "."])
        self.folders = [path.parent / name for name in names if (path.parent / name).is_dir()]

    def find(self, cell: str) -> str | None:
        """Returns the path of the picture that a cell names, with or without its suffix."""
        name = "" if cell.startswith(EMBEDDED) else cell.replace("\\", "/")
        suffixes = _USUAL_SUFFIXES[:1] if is_image(name) else _USUAL_SUFFIXES[1:]
        paths = (str(folder / (name + suffix)) for folder in self.folders for suffix in suffixes)
        return next(filter(os.path.isfile, paths), None) if name else None


def pictures_or_table(raw: Table, path: Path, request: ReadRequest) -> ArraySplit | Table:
    """Returns the pictures if a column is said to name them, or is the only input and does.

    With `request.test_only`, the model is known to take pictures, and any such column serves.
    """
    finder = _Finder(path)
    positions = _picture_columns(raw, _sample(raw, request), finder)
    if not positions and request.image_column is None:
        return raw
    table = _table_of(raw, positions, request)
    dropped = {table.require(column, "Correct --drop_columns.") for column in request.drop_columns}
    if request.image_column is not None:
        name = table.require(request.image_column, "Correct --image_column.")
    elif request.is_protected:
        # Which of several columns has the most names could hang on one row, so their roles decide.
        taken = {"", table.label, table.person, *dropped, *map(table.find, request.columns)}
        names = [table.names[at] for at in positions if table.names[at] not in taken]
        if not names:
            return raw
        if request.is_private and len(names) > 1:
            raise InputError(f"{table.where}: {listed(names)} all name pictures. Keep one of them.")
        name = names[0]
    else:
        name = table.names[positions[0]]
    others = [n for n in table.names if n not in ("", name, table.label, table.person, *dropped)]
    if not request.test_only:
        if request.image_column is None and others:
            _LOG.warning(
                "%s: column %r names pictures, but is read as text. Say --image_column=%s to "
                "train on the pictures alone, or name it in --drop_columns.",
                *(table.where, name, name),
            )
            return raw
        if others:
            _LOG.warning("%s: only the pictures are inputs, not %s.", table.where, listed(others))
    return _read_listed(table, name, finder, request)


def listed_files(raw: Table, path: Path, request: ReadRequest) -> list[str]:
    """Returns the paths of the pictures in `request.image_column` that exist."""
    assert request.image_column is not None
    table = _table_of(raw, [], request)
    names = table.column(table.require(request.image_column, "Correct --image_column."))
    return list(filter(None, map(_Finder(path).find, names)))


def _sample(raw: Table, request: ReadRequest) -> np.ndarray:
    """Returns the first rows or, in training, the first row of each of the first people."""
    rows: Iterable[int] = range(len(raw.numbers))
    if request.person and request.label and not request.test_only:
        table = _table_of(raw, [], request)
        rows = evidence.first_of_each(table.rows, table.column(str(table.person)).keys())
    return np.fromiter(itertools.islice(rows, HEAD_ROWS), np.int64)


def _picture_columns(raw: Table, rows: np.ndarray, finder: _Finder) -> list[int]:
    """Returns the positions of the columns in which most of these rows' cells name a picture.

    Once such a column is read, every cell must name one. So a refusal lies between the readings.
    """
    is_narrow = len(raw.columns) <= _MOST_COLUMNS_WITH_BARE_NAMES

    samples = [set(column[: rows.max(initial=0) + 1][rows]) for column in raw.columns]

    def names_pictures(position: int) -> bool:
        if raw.columns[position].is_typed and not is_narrow:
            return False
        texts = samples[position] - {""}
        count = sum(is_image(c) or bool(is_narrow and finder.find(c)) for c in texts)
        return count > 0 and count >= len(texts) / 2

    # Labels like 0 and 1 can be the bare names of pictures too, but there are fewer of them.
    positions = filter(names_pictures, range(len(raw.columns)))
    return sorted(positions, key=lambda position: -len(samples[position]))


def _table_of(raw: Table, positions: list[int], request: ReadRequest) -> Table:
    if not request.test_only:
        return headers.training_table(raw, request)
    name = request.image_column or "0"
    if request.image_column is None and raw.is_grid:
        top = next(
            row[positions[0]]
            for row in raw.head
            if row[positions[0] : positions[0] + 1] not in ([], [""])
        )
        name = "0" if is_image(top) else top
    table = headers.headed_by(raw, name, request.header)
    return dataclasses.replace(table, label=table.find(request.label or ""), person=request.person)


def _read_listed(table: Table, name: str, finder: _Finder, request: ReadRequest) -> ArraySplit:
    names = table.column(name)

    def pictures() -> Iterator[Picture]:
        for row in range(len(names)):
            if (cell := names[row]).startswith(EMBEDDED):
                yield table.place(row, name), base64.b64decode(cell.removeprefix(EMBEDDED))
            elif path := finder.find(cell):
                yield path, None
            else:
                raise InputError(
                    f"{table.place(row, name)}: there is no picture {cell[:200]!r} in "
                    f"{' or '.join(map(str, finder.folders))}. Give its path from the table's "
                    "folder."
                )

    groups, y = table.people(), None
    if table.label is not None:
        y = labels.unlisted(
            np.asarray(table.as_written(table.label)), request.schema_file.classes or ()
        )
        if not request.test_only:
            labels.check_task(
                y, request.schema_file.classes or table.class_names or (), table.where
            )
    return ArraySplit(
        where=table.where,
        x=decoded(pictures, len(names), groups, request),
        y=y,
        class_names=table.class_names,
        groups=groups,
        names=None if names[0].startswith(EMBEDDED) else np.asarray(names),
        facts=(_COLUMN_FACT, SHAPE_FACT),
        label=table.label,
        table=table,
        others={n: table.column(n) for n in table.names if n not in ("", name, table.label)},
    )

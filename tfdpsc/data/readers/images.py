"""Readers of pictures: in a folder for each class, or named by a table's column."""

import base64
import collections
import contextlib
import dataclasses
import functools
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
from tfdpsc.data.arrays import ArraySplit
from tfdpsc.data.readers.paths import SPLIT_NAMES, Splits, entries, files_under
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables import headers
from tfdpsc.data.tables.table import HEAD_ROWS, Table, listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# Pillow knows many more, one of which runs an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm"),
)
_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".dcm", ".svg", ".psd", ".cr2", ".nef", ".jp2")
_USUAL_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".tif", ".bmp", ".webp")
# How the content of a JPEG, PNG, GIF, TIFF, WebP or BMP file begins.
MARKS = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0{4}", re.S)
EMBEDDED = "data:image;base64,"  # What opens a cell that holds a picture itself.
DEFAULT_SIDE = 64
_FEWEST_SHADES = 32
_LARGEST_KEPT_SIDE = 96
SHAPE_FACT = "the size and colour mode that most images have"
# A labels file has a picture, a label, and perhaps an index and a person.
_MOST_COLUMNS_WITH_BARE_NAMES = 4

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
    size = request.shape
    size = _common_shape(voters, units, request.image_size) if size is None else size
    if size[2:] not in ((1,), (3,)):
        raise InputError(
            f"The model takes records of shape {size}, not grey or colour pictures. Give data of "
            "the kind that it was trained on."
        )
    shape = (count, *size)
    limits.check_array_size(shape, "The set of images")
    dim: list[str] = []
    pixels = (_decode(one, size, request.pixel_window, dim) for one in pictures())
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


def _common_shape(pictures: Iterable[Picture], count: int, side: int | None) -> tuple[int, ...]:
    """Returns the shape to decode to. Only what most pictures share counts, never an odd one."""
    limits.check_array_size((count,), "The set of images")
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    grey = 0
    for picture in pictures:
        with _opened(picture) as image:
            exif = image.getexif() if "exif" in image.info else {}
            size = image.size if exif.get(ExifTags.Base.Orientation, 1) > 4 else image.size[::-1]
            sizes[size] += 1
            grey += image.mode != "P" and Image.getmodebase(image.mode) == "L"
        # Once both majorities are certain, the other pictures need not be opened twice.
        if evidence.is_most(min(sizes[size], max(grey, sizes.total() - grey)), count):
            break
    ((size, most),) = sizes.most_common(1)
    is_kept = not side and max(size) <= _LARGEST_KEPT_SIDE and size != (DEFAULT_SIDE,) * 2
    is_common, is_grey = is_kept and evidence.is_most(most, count), evidence.is_most(grey, count)
    if is_common is None or is_grey is None:
        shared = "grey" if is_grey is None else f"{size[1]} × {size[0]}"
        cure = "Save them all in grey, or all in colour" if is_grey is None else "Give --image_size"
        raise InputError(
            f"Barely half of the pictures are {shared}, so a few would decide for all. {cure}."
        )
    return (*(size if is_common else (side or DEFAULT_SIDE,) * 2), 1 if is_grey else 3)


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    name, content = picture
    source = name if content is None else io.BytesIO(content)
    faults = (OSError, ValueError, SyntaxError, EOFError, TypeError, Image.DecompressionBombError)
    try:
        with warnings.catch_warnings(record=True), Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > limits.MOST_PIXELS:
                raise ValueError(f"it has more than {limits.MOST_PIXELS:,} pixels, the limit")
            yield image
    except faults as error:
        raise InputError(
            f"{name} cannot be read as an image ({error}). Replace it or remove it."
        ) from error


def _decode(
    picture: Picture, shape: tuple[int, ...], window: tuple[int, ...] | None, dim: list[str]
) -> np.ndarray:
    """Adds to `dim` the name of a 16-bit picture of which, with no window, few shades are left."""
    height, width, channels = shape
    with _opened(picture) as image:
        # Pillow keeps 8 bits of colour, so only the tile tells of more.
        is_deep = ";16" in str(getattr(image, "tile", "")) and image.format != "BMP"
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


def read_picture(path: Path, request: ReadRequest) -> ArraySplit:
    """Reads one picture."""
    return _read_files(path.parent, [str(path)], None, request)


def folder_splits(path: Path, request: ReadRequest) -> Splits:
    """Finds a folder per class, perhaps under train and test; for prediction, any pictures."""
    path = _unwrapped(path)
    if not (chosen := _split_folders(path, request.test_only)):
        return {"all": functools.partial(_read_folder, path)}
    if not request.test_only and (unused := sorted(set(_subfolders(path)) - set(chosen.values()))):
        _LOG.warning("%s: only %s are read, not %s.", path, list(chosen.values()), unused)
    return {s: functools.partial(_read_folder, _unwrapped(path / chosen[s])) for s in chosen}


def _subfolders(folder: Path) -> list[str]:
    return [entry.name for entry in entries(folder) if entry.is_dir()]


def _loose_images(folder: Path) -> set[str]:
    return {entry.path for entry in entries(folder) if is_image(entry.name)}


def _rank(name: str, split: str) -> tuple[bool, int] | None:
    """How well a folder's name, like Train or seg_train, fits a split. Lower is better."""
    words = re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower())
    words = words[1:] if words[:1] == ["split"] else words
    ranks = (rank for rank, alias in enumerate(SPLIT_NAMES[split]) if alias in words)
    return next(((len(words) > 1, rank) for rank in ranks), None)


def _unwrapped(folder: Path) -> Path:
    """Steps into a lone folder that unpacking left: one of the same name, or one with splits."""
    while len(inside := _subfolders(folder)) == 1 and not _loose_images(folder):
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
    if is_alone and not is_whole and _loose_images(folder / chosen["train"]):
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
    classes, loose = _subfolders(folder), _loose_images(folder)
    if len(classes) < 2:
        hint = f" If the classes are inside it, give {folder / classes[0]}." if classes else ""
        raise InputError(
            f"{folder} has {'only one class folder' if classes else 'no class folders'}.{hint} Put "
            "the images of each of two or more classes in a folder named after the class."
        )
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
    parts = [Path(path).relative_to(root).parts for path in paths]
    y = np.array([_class_name(part[0]) if len(part) > 1 else "" for part in parts], object)
    groups = None
    if request.person is not None:
        if request.person != "folder" or any(len(part) < 3 for part in parts):
            raise InputError(
                f"To group the images in {root} by person, arrange them all as CLASS/PERSON/IMAGE "
                "and say --group_column=folder."
            )
        groups = np.array([_class_name(part[1]) for part in parts], dtype=object)
    return ArraySplit(
        where=str(root),
        x=decoded(lambda: ((path, None) for path in paths), len(paths), groups, request),
        y=y if any(y) else None,
        class_names=None if classes is None else tuple(classes),
        groups=groups,
        names=np.array([os.fsencode("/".join(p)).decode(errors="replace") for p in parts], object),
        facts=(SHAPE_FACT,),
    )


def _picture_folders(path: Path) -> list[Path]:
    """Returns where to look for a table's pictures: in the folders meant for it, and beside it."""
    stem = path.name.split(".")[0]
    # train_labels.csv and trainLabels.csv go with train or train_images.
    word = re.split(r"[\W_]|(?<=[a-z])(?=[A-Z])", stem)[0].lower()
    pattern = rf"(?:{word})?[\W_]?(?:images?|imgs?)?"
    meant = [name for name in _subfolders(path.parent) if re.fullmatch(pattern, name.lower())]
    names = dict.fromkeys([stem, *sorted(meant, key=lambda name: word not in name.lower()), "."])
    return [path.parent / name for name in names if (path.parent / name).is_dir()]


def _find(folders: Sequence[Path], cell: str) -> str | None:
    """Returns the path of the picture that a cell names, with or without its suffix."""
    name = "" if cell.startswith(EMBEDDED) else cell.replace("\\", "/")
    suffixes = [""] if is_image(name) else _USUAL_SUFFIXES
    paths = (str(folder / (name + suffix)) for folder in folders for suffix in suffixes)
    return next(filter(os.path.isfile, paths), None) if name else None


def pictures_or_table(raw: Table, path: Path, request: ReadRequest) -> ArraySplit | Table:
    """Returns the pictures if a column is said to name them, or is the only input and does.

    With `request.test_only`, the model is known to take pictures, and any such column serves.
    """
    folders = _picture_folders(path)
    positions = [] if request.image_column else _picture_columns(raw, folders, request)
    if not (positions or request.image_column):
        return raw
    table = _table_of(raw, positions, request)
    taken = {"", table.label, table.person}
    taken |= {table.require(column, "Correct --drop_columns.") for column in request.drop_columns}
    names = [table.names[position] for position in positions]
    if request.image_column:
        names = [table.require(request.image_column, "Correct --image_column.")]
    elif request.is_protected:
        # Which of several columns has the most names could hang on one row, so their roles decide.
        names = [name for name in names if name not in {*taken, *map(table.find, request.columns)}]
    if not names:
        return raw
    if request.is_private and len(names) > 1:
        raise InputError(f"{table.where}: {listed(names)} all name pictures. Keep one of them.")
    name = names[0]
    if not request.test_only and (others := [n for n in table.names if n not in {name, *taken}]):
        if not request.image_column:
            _LOG.warning(
                f"{table.where}: column {name!r} names pictures, but is read as text. Say "
                f"--image_column={name} to train on the pictures alone, or drop the column."
            )
            return raw
        _LOG.warning("%s: only the pictures are inputs, not %s.", table.where, listed(others))
    return _read_listed(table, name, folders, request)


def listed_files(raw: Table, path: Path, request: ReadRequest) -> list[str]:
    """Returns the paths of the pictures in `request.image_column` that exist."""
    table, folders = _table_of(raw, [], request), _picture_folders(path)
    names = table.column(table.require(str(request.image_column), "Correct --image_column."))
    return list(filter(None, (_find(folders, name) for name in names)))


def _picture_columns(raw: Table, folders: Sequence[Path], request: ReadRequest) -> list[int]:
    """Returns the positions of the columns in which most of the first units name a picture.

    Once such a column is read, every cell must name one. So a refusal lies between the readings.
    """
    rows = raw.rows[:HEAD_ROWS]
    if request.person and request.label and not request.test_only:
        table = _table_of(raw, [], request)
        firsts = evidence.first_of_each(table.rows, table.column(str(table.person)).keys())
        rows = np.fromiter(itertools.islice(firsts, HEAD_ROWS), np.int64)
    is_narrow, counts = len(raw.columns) <= _MOST_COLUMNS_WITH_BARE_NAMES, {}
    for position, column in enumerate(raw.columns):
        texts = set(column[rows]) - {""} if is_narrow or not column.is_typed else set()
        found = sum(is_image(cell) or bool(is_narrow and _find(folders, cell)) for cell in texts)
        if found and found >= len(texts) / 2:
            counts[position] = len(texts)
    # Labels like 0 and 1 can be the bare names of pictures too, but there are fewer of them.
    return sorted(counts, key=lambda position: -counts[position])


def _table_of(raw: Table, positions: list[int], request: ReadRequest) -> Table:
    if not request.test_only:
        return headers.training_table(raw, request)
    name = request.image_column or "0"
    if positions and raw.is_grid:
        top = next(filter(None, raw.columns[positions[0]]))
        name = name if is_image(top) else top
    table = headers.headed_by(raw, name, request.header)
    return dataclasses.replace(table, label=table.find(request.label or ""), person=request.person)


def _read_listed(table: Table, name: str, folders: list[Path], request: ReadRequest) -> ArraySplit:
    names = table.column(name)

    def pictures() -> Iterator[Picture]:
        for row in range(len(names)):
            if (cell := names[row]).startswith(EMBEDDED):
                yield table.place(row, name), base64.b64decode(cell.removeprefix(EMBEDDED))
            elif path := _find(folders, cell):
                yield path, None
            else:
                raise InputError(
                    f"{table.place(row, name)}: there is no picture {cell[:200]!r} in "
                    f"{' or '.join(map(str, folders))}. Give its path from the table's folder."
                )

    groups, y, classes = table.people(), None, request.classes or ()
    if table.label is not None:
        y = labels.unlisted(np.asarray(table.as_written(table.label)), classes)
        if not request.test_only:
            labels.check_task(y, classes or table.class_names or (), table.where)
    return ArraySplit(
        where=table.where,
        x=decoded(pictures, len(names), groups, request),
        y=y,
        class_names=table.class_names,
        groups=groups,
        names=None if names[0].startswith(EMBEDDED) else np.asarray(names),
        facts=("which column names the pictures", SHAPE_FACT),
        label=table.label,
        table=table,
        others={n: table.column(n) for n in table.names if n not in ("", name, table.label)},
    )

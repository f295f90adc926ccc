"""`read`, the one way in for data, and the hashes by which the cache knows data in files.

It goes in one direction. A reader (`readers/`) gives a `Table` or an `ArraySplit`, and
`tables/datasets.py` or `arrays.py` makes a `Dataset` of that. A new format is a function of a path
and a `ReadRequest`, and a line in `_FILE_FORMATS` or `_FOLDER_FORMATS`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tfdpsc import files
from tfdpsc.data import arrays, labels
from tfdpsc.data.arrays import ArraySplit
from tfdpsc.data.readers import array_files, features, images, memory, spreadsheets, typed_tables
from tfdpsc.data.readers.paths import Splits, existing, files_under
from tfdpsc.data.records import Dataset
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory, ReadRequest, Source
from tfdpsc.data.spelling import VERSION, Spelling
from tfdpsc.data.tables import datasets
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_DIGITS = "digits"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz")
_Reader = Callable[[Path, ReadRequest], ArraySplit | Table]
# A file goes to the first reader whose suffix or first four bytes it has.
_FILE_FORMATS: tuple[tuple[_Reader, tuple[str, ...], bytes | None], ...] = (
    (array_files.read_npy, (".npy",), None),
    (images.read_picture, images.SUFFIXES, None),
    (typed_tables.read_parquet, typed_tables.PARQUET_SUFFIXES, b"PAR1"),
    (features.read_json_lines, _JSON_SUFFIXES, None),
    (typed_tables.read_stata, (".dta",), None),
    (typed_tables.read_sas, (".sas7bdat",), None),
    (spreadsheets.read_excel, (".xlsx", ".xlsm"), b"PK\x03\x04"),
    (spreadsheets.read_text, ("",), None),
)
# Each is tried in turn, and finds no splits if a folder is not of its kind.
_FOLDER_FORMATS = (array_files.idx_splits, typed_tables.parquet_splits, images.folder_splits)
_UNREAD_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".xml", ".html", ".arff", ".sav", ".xpt", ".rds", ".h5"),
    *(".rdata", ".rda", ".feather", ".arrow", ".orc", ".avro", ".sqlite", ".mdb", ".accdb", ".dbf"),
    *(".hdf5", ".mat", ".pkl", ".pickle", ".pt", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".7z"),
)


def read(
    source: Source | InMemory,
    schema: Schema | None = None,
    *,
    labelled: bool = False,
    private: bool = False,
    split: str = "test",
    picture_shape: tuple[int, ...] | None = None,
    scratch: Path | None = None,
    version: int = VERSION,
) -> Dataset:
    """Reads data from files or from memory.

    Args:
        source: The data, and how to read it.
        schema: None for labelled data to train on. Otherwise the data must fit this schema. Every
            row is then kept, in order, and labels are optional.
        labelled: With a schema, whether the labels are needed, and checked as in training.
        private: With a schema, whether the records are protected, so that none of them may change
            how the others are read. Labelled records in memory always are.
        split: With a schema, which split to read of data that has several.
        picture_shape: For training, the (height, width, colours) to give all pictures.
        scratch: The folder in which large data is memory-mapped. By default, the system's.
        version: For training, the `spelling.VERSION` by which to read a table.
    """
    if isinstance(source, InMemory):
        classes = None if source.classes is None else tuple(source.classes)
        request = ReadRequest("x", classes=classes, **source.options)
        private = private or source.y is not None
    else:
        request = ReadRequest(**vars(source), shape=picture_shape)
    request = dataclasses.replace(request, scratch=scratch or request.scratch, version=version)
    if schema is None:
        request = request.declaring(source.schema)
        if isinstance(source, InMemory):
            return dataclasses.replace(_training_from_memory(source, request), request=request)
        return dataclasses.replace(_training_from_files(request), request=request)
    dropped = request.drop_columns if labelled else ()
    request = dataclasses.replace(
        request, is_labelled=labelled, is_private=private, drop_columns=dropped
    ).like(schema)
    if isinstance(source, InMemory):
        return _dataset_like(memory.read_split(source, schema, request.scratch), schema, request)
    return _dataset_like(_read_split(source.data, split, request), schema, request)


def _dataset_like(split: ArraySplit | Table, schema: Schema, request: ReadRequest) -> Dataset:
    if isinstance(split, Table) and schema.columns:
        return datasets.dataset_like(split, schema, request)
    if isinstance(split, ArraySplit) and not schema.columns:
        return arrays.dataset_like(split, schema, request)
    takes = "a table" if schema.columns else f"{schema.kind}s of shape {schema.input_shape}"
    given = "an array" if schema.columns else "a table"
    raise InputError(f"The model takes {takes}, but {split.where} is {given}. Give it that kind.")


def _training_from_files(request: ReadRequest) -> Dataset:
    splits = _splits_of(request.data, request)
    if splits.keys() == {"test"}:
        raise InputError(f"{request.data} has only a test split. Add the training split.")
    train = _read_split(request.data, "train", request, splits)
    _check_options(train, request)
    if isinstance(train, Table):
        dataset = datasets.training_dataset(train, request)
    else:
        dataset = arrays.training_dataset(train, request)
    if request.test_data is None and "test" not in splits:
        return dataset
    # The types that one file declares say nothing of another file's cells.
    known = dataset.stated or dataset.declared
    known = dataclasses.replace(known, spelling=dataset.declared.spelling)
    later = dataclasses.replace(request.like(known), is_private=True)  # The gate counts it.
    name, found = (request.data, splits) if request.test_data is None else (request.test_data, {})
    test = _read_split(name, "test", later, found)
    if isinstance(test, ArraySplit) and isinstance(train, ArraySplit):
        if test.y is None and found:
            _LOG.warning("%s has no labels and is not used.", test.where)
            return dataset
        names = test.class_names or train.label_names(request.classes)
        test = dataclasses.replace(test, class_names=tuple(names) if names else None)
    held_out = _dataset_like(test, known, later).records
    people = [() if one.groups is None else one.groups for one in (dataset.records, held_out)]
    if shared := set(people[0]) & set(people[1]):
        _LOG.warning(
            f"{len(shared)} people are in both the training and the held-out data, so what is "
            "measured on the latter will be optimistic."
        )
    return dataclasses.replace(dataset, test=held_out)


def _check_options(train: ArraySplit | Table, request: ReadRequest) -> None:
    """Refuses options that would do nothing, above all one that promises to protect people."""
    is_used = {"image_size": False, "pixel_window": False}
    if isinstance(train, ArraySplit):
        is_used = {
            "group_column": train.groups is not None or request.is_separate,
            "drop_columns": features.FACT in train.facts or train.table is not None,
            "image_size": train.x.shape[1:3] == (request.image_size,) * 2,
            "pixel_window": images.SHAPE_FACT in train.facts,
            "schema": not request.described,
            "category_columns": False,
            "text_columns": False,
            "image_column": train.table is not None,
        }
    for name in is_used:
        if getattr(request, name) not in (None, (), []) and not is_used[name]:
            raise InputError(f"--{name} does not apply to data like {request.data}. Remove it.")


def _training_from_memory(source: InMemory, request: ReadRequest) -> Dataset:
    """A finished run on such data is found by its records, and so by the version that read them."""
    split = memory.read_split(source, None, request.scratch)
    if isinstance(split, ArraySplit):
        if request.columns or request.drop_columns:
            raise InputError("The schema describes columns, but x is an array. Give a DataFrame.")
        lists = () if source.is_named_arrays else (source.x, source.y)
        return arrays.training_dataset(split, request).doubting(*memory.doubts(*lists))
    as_dataset = datasets.training_dataset if memory.is_table(source.x) else _text_dataset

    def earlier() -> Dataset | None:
        logger = logging.getLogger("tfdpsc.data")
        logger.setLevel(logging.ERROR)  # The warnings have been given.
        try:
            return as_dataset(split, dataclasses.replace(request, version=1))
        except InputError:
            return None
        finally:
            logger.setLevel(logging.NOTSET)

    try:
        return dataclasses.replace(as_dataset(split, request), earlier=earlier)
    except InputError as error:
        if (dataset := earlier()) is None:
            raise
        return dataset.doubting(str(error))


def _text_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table of strings. Integer and one-hot labels mean what they do beside an array."""
    y, classes = table.y, request.classes
    if np.ndim(y) == 0:
        raise InputError("x holds only texts. Give y, with one label for each.")
    one_hot = labels.one_hot_classes(y)
    if one_hot and classes:
        y = labels.label_texts(labels.label_vector(y, "x"), classes, "x")
    dataset = datasets.training_dataset(
        dataclasses.replace(table, y=y, class_names=one_hot),
        dataclasses.replace(request, text_columns=(memory.TEXT_COLUMN,)),
    )
    are_indices = labels.label_vector(y, "x").dtype.kind in "iuf"
    # The spelling is in the cache key here, and a text has no decimal mark.
    declared = dataclasses.replace(
        dataset.declared, indexed_labels=are_indices, spelling=Spelling()
    )
    facts = (*dataset.public_facts, *[arrays.LABEL_TYPE_FACT] * (not declared.classes))
    dataset = dataclasses.replace(dataset, declared=declared, stated=None, public_facts=facts)
    return dataset.doubting(*memory.doubts(table.y))


@contextlib.contextmanager
def _refusing_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or 'the data'}: {error.strerror or error}. Check the "
            "file, its permissions and the free disk space."
        ) from error


@_refusing_unreadable_files()
def _splits_of(name: str, request: ReadRequest) -> Splits:
    """Finds the splits of a named data set, a file or a folder."""
    if name == _DIGITS:
        return {"all": array_files.read_digits}
    if name.startswith(features.TFDS_PREFIX):
        return features.tfds_splits(name, request)
    path = existing(name)
    if splits := features.tfrecord_splits(path, request):
        return splits
    if path.is_dir():
        return next(filter(None, (find(path, request) for find in _FOLDER_FORMATS)))
    name = path.name.lower()
    if (bare := name.removesuffix(".gz")).endswith(_UNREAD_SUFFIXES):
        raise InputError(
            f"{path} is in a format that tfdpsc does not read, {bare.split('.')[-1].upper()}. "
            "Unpack an archive, save a table as .xlsx, CSV or Parquet, and arrays as .npz."
        )
    if array_files.is_idx(name):
        raise InputError(f"{path} is one IDX file. Give the folder that holds it and its labels.")
    if name.endswith(".npz"):
        return array_files.npz_splits(path)
    with path.open("rb") as file:
        mark = file.read(4)
    reader = next(r for r, ends, first in _FILE_FORMATS if name.endswith(ends) or mark == first)
    return {"all": functools.partial(reader, path)}


@_refusing_unreadable_files()
def _read_split(
    name: str, split: str, request: ReadRequest, splits: Splits | None = None
) -> ArraySplit | Table:
    """Reads a split, or else the first. A table gives the pictures that it names, if it may."""
    splits = splits or _splits_of(name, request)
    data = splits.get(split, next(iter(splits.values())))(request)
    may_name_pictures = request.shape or not request.test_only
    if isinstance(data, Table) and may_name_pictures and not name.startswith(features.TFDS_PREFIX):
        return images.pictures_or_table(data, existing(name), request)
    return data


@_refusing_unreadable_files()
def content_hash(name: str) -> str:
    """Hashes the content of a file, a folder or a named data set, but not its path."""
    if name == _DIGITS:
        return name
    root = (features.prepared_folder if name.startswith(features.TFDS_PREFIX) else existing)(name)
    if root.is_file():
        return files.sha256_of(root)
    # Names inside a folder are content too: they give the classes and the splits.
    folders = sorted(p.relative_to(root).as_posix() for p in root.glob("[!.]*/") if p.is_dir())
    digest = hashlib.sha256(json.dumps(folders).encode())
    for path in map(Path, files_under(root)):
        digest.update(os.fsencode(path.relative_to(root)) + b"\0")
        digest.update(files.sha256_of(path).encode() if path.is_file() else b"")
    return digest.hexdigest()


@_refusing_unreadable_files()
def pictures_hash(source: Source) -> str:
    """Hashes the pictures that `source.image_column` names in the source's tables."""
    digest = hashlib.sha256()
    options = vars(dataclasses.replace(source, drop_columns=()))
    request = ReadRequest(**options, test_only=True, is_labelled=False, version=1)
    for name in filter(None, (source.data, source.test_data)):
        try:
            table = _read_split(name, "test", request)
        except InputError:  # A finished run's table may mix encodings, and keeps its key.
            table = _read_split(name, "test", dataclasses.replace(request, encoding="latin1"))
        if isinstance(table, Table):
            for path in images.listed_files(table, existing(name), request):
                digest.update(files.sha256_of(Path(path)).encode())
    return digest.hexdigest()

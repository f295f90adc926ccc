"""`read`, the one way in for data.

It goes in one direction. A reader (`readers/`) gives a `Table` or an `ArraySplit`, and
`tables/datasets.py` or `arrays.py` makes a `Dataset` of that.
"""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from tfdpsc.data import arrays, cells, labels
from tfdpsc.data.arrays import ArraySplit
from tfdpsc.data.readers import features, formats, images, memory
from tfdpsc.data.readers.paths import existing
from tfdpsc.data.records import Dataset
from tfdpsc.data.schema import Schema, check_classes
from tfdpsc.data.schema_file import read_schema_file
from tfdpsc.data.source import InMemory, ReadRequest, Source
from tfdpsc.data.spelling import VERSION, Spelling
from tfdpsc.data.tables import datasets
from tfdpsc.data.tables.table import Table
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)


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
        request, private = ReadRequest("x", **source.options), private or source.y is not None
    else:
        request = ReadRequest(**vars(source), shape=picture_shape)
    request = dataclasses.replace(request, scratch=scratch or request.scratch, version=version)
    if schema is None:
        request = _with_declarations(request, source)
        if isinstance(source, InMemory):
            return _training_from_memory(source, request)
        return _training_from_files(request)
    dropped = request.drop_columns if labelled else ()
    request = dataclasses.replace(
        request, is_labelled=labelled, is_private=private, drop_columns=dropped, split=split
    ).like(schema)
    if isinstance(source, InMemory):
        return _dataset_like(memory.read_split(source, schema, request.scratch), schema, request)
    return _dataset_like(_one_split(source.data, request), schema, request)


def _with_declarations(request: ReadRequest, source: Source | InMemory) -> ReadRequest:
    """Joins what the schema file declares and what the flags do."""
    declared = read_schema_file(source.schema)
    if source.classes is not None:
        declared = dataclasses.replace(declared, classes=tuple(cells.texts_of(source.classes)))
        check_classes(declared.classes or ())
    described = (column.name for column in declared.columns)
    return dataclasses.replace(
        request,
        schema_file=declared,
        label=request.label or declared.label,
        columns=(*described, *request.category_columns, *request.text_columns),
        drop_columns=(*declared.ignored, *request.drop_columns),
    )


def _training_dataset(split: ArraySplit | Table, request: ReadRequest) -> Dataset:
    if isinstance(split, Table):
        dataset = datasets.training_dataset(split, request)
    else:
        dataset = arrays.training_dataset(split, request)
        declared = dataclasses.replace(dataset.declared, pixel_window=request.pixel_window)
        dataset = dataclasses.replace(dataset, declared=declared)
    return dataclasses.replace(dataset, schema_file=request.schema_file)


def _dataset_like(split: ArraySplit | Table, schema: Schema, request: ReadRequest) -> Dataset:
    if isinstance(split, Table) != bool(schema.columns):
        takes = "a table" if schema.columns else f"{schema.kind}s of shape {schema.input_shape}"
        raise InputError(
            f"The model takes {takes}, but {split.where} is "
            f"{'an array' if schema.columns else 'a table'}. Give data of the training data's kind."
        )
    if isinstance(split, Table):
        return datasets.dataset_like(split, schema, request)
    return arrays.dataset_like(split, schema, request)


def _training_from_files(request: ReadRequest) -> Dataset:
    splits = formats.read_splits(request.data, request)
    train, test = splits.get("train", splits.get("all")), splits.get("test")
    if train is None:
        raise InputError(f"{request.data} has only a test split. Add the training split.")
    if isinstance(train, Table):
        train = _pictures_or_table(train, request.data, request)
    if isinstance(train, ArraySplit):
        _check_array_options(train, request)
    dataset = _training_dataset(train, request)
    # The types that one file declares say nothing of another file's cells.
    known = dataclasses.replace(
        dataset.stated or dataset.declared, spelling=dataset.declared.spelling
    )
    later = dataclasses.replace(request.like(known), is_private=True)  # The gate counts it.
    if request.test_data is not None:
        test = _one_split(request.test_data, later)
    elif isinstance(test, ArraySplit) and test.y is None:
        _LOG.warning("%s has no labels and is not used.", test.where)
        test = None
    if test is None:
        return dataset
    if isinstance(test, Table) and isinstance(train, ArraySplit):
        test = _pictures_or_table(test, request.data, later)
    if isinstance(test, ArraySplit) and isinstance(train, ArraySplit):
        names = test.class_names or train.label_names(request.schema_file.classes)
        test = dataclasses.replace(test, class_names=tuple(names) if names else None)
    held_out = _dataset_like(test, known, later)
    _warn_of_shared_people(dataset.records.groups, held_out.records.groups)
    return dataclasses.replace(dataset, test=held_out.records, test_left_out=held_out.left_out)


def _training_from_memory(source: InMemory, request: ReadRequest) -> Dataset:
    """A finished run on such data is found by its records, and so by the version that read them."""
    split = memory.read_split(source, None, request.scratch)
    if isinstance(split, ArraySplit):
        return _memory_dataset(source, split, request)

    def earlier() -> Dataset | None:
        logger = logging.getLogger("tfdpsc.data")
        logger.setLevel(logging.ERROR)  # The warnings have been given.
        try:
            return _memory_dataset(source, split, dataclasses.replace(request, version=1))
        except InputError:
            return None
        finally:
            logger.setLevel(logging.NOTSET)

    try:
        return dataclasses.replace(_memory_dataset(source, split, request), earlier=earlier)
    except InputError as error:
        if (dataset := earlier()) is None:
            raise
        return dataset.doubting(str(error))


def _memory_dataset(source: InMemory, split: ArraySplit | Table, request: ReadRequest) -> Dataset:
    if memory.is_table(source.x):
        return _training_dataset(split, request)
    if isinstance(split, Table):
        return _text_dataset(split, request).doubting(*memory.doubts(source.y))
    if request.columns or request.drop_columns:
        raise InputError("The schema describes columns, but x is an array. Give a DataFrame.")
    return _training_dataset(split, request).doubting(*memory.doubts(source.x, source.y))


def _text_dataset(table: Table, request: ReadRequest) -> Dataset:
    """Reads a table of strings. Integer and one-hot labels mean what they do beside an array."""
    y, classes = table.y, request.schema_file.classes
    if np.ndim(y) == 0:
        raise InputError("x holds only texts. Give y, with one label for each.")
    one_hot = labels.one_hot_classes(y)
    if one_hot and classes:
        y = labels.label_texts(labels.label_vector(y, "x"), classes, "x")
    dataset = _training_dataset(
        dataclasses.replace(table, y=y, class_names=one_hot),
        dataclasses.replace(request, text_columns=(memory.TEXT_COLUMN,)),
    )
    are_indices = labels.label_vector(y, "x").dtype.kind in "iuf"
    # The spelling is in the cache key here, and a text has no decimal mark.
    declared = dataclasses.replace(
        dataset.declared, indexed_labels=are_indices, spelling=Spelling()
    )
    facts = (*dataset.public_facts, *[arrays.LABEL_TYPE_FACT] * (not declared.classes))
    return dataclasses.replace(dataset, declared=declared, stated=None, public_facts=facts)


def _one_split(name: str, request: ReadRequest) -> ArraySplit | Table:
    splits = formats.read_splits(name, request)
    split = splits.get(request.split, next(iter(splits.values())))
    if isinstance(split, Table) and request.shape:
        return _pictures_or_table(split, name, request)
    return split


def _pictures_or_table(table: Table, name: str, request: ReadRequest) -> ArraySplit | Table:
    if name.startswith(features.TFDS_PREFIX):
        return table
    return images.pictures_or_table(table, existing(name), request)


def _check_array_options(train: ArraySplit, request: ReadRequest) -> None:
    """Refuses options that would do nothing, above all one that promises to protect people."""
    has_columns = features.FACT in train.facts or train.table is not None
    unused = {
        "--group_column": request.person is not None and train.groups is None,
        "--drop_columns": request.drop_columns and not has_columns,
        "--image_size": request.image_size and train.x.shape[1:3] != (request.image_size,) * 2,
        "--pixel_window": request.pixel_window and images.SHAPE_FACT not in train.facts,
        "--schema": request.schema_file.columns,
        "--category_columns": request.category_columns,
        "--text_columns": request.text_columns,
        "--image_column": request.image_column is not None and train.table is None,
    }
    for flag, is_unused in unused.items():
        if is_unused:
            raise InputError(f"{flag} does not apply to data like {request.data}. Remove it.")


def _warn_of_shared_people(train: np.ndarray | None, test: np.ndarray | None) -> None:
    if train is not None and test is not None and (shared := set(train) & set(test)):
        _LOG.warning(
            "%d people are in both the training and the held-out data, so what is measured on the "
            "latter will be optimistic.",
            len(shared),
        )

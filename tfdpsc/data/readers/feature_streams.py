"""Turns a stream of named features, from TFRecord or TFDS, into images, an array or a table."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tfdpsc.data import cells, evidence, limits, storage
from tfdpsc.data.readers import images
from tfdpsc.data.readers.arrays import ArraySplit, stored_dtype
from tfdpsc.data.readers.request import Request
from tfdpsc.data.tables import raw_table, typed_tables
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.data.tables.table import listed
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# Each call starts the stream again. A feature is a list of values, or an array with a shape.
Examples = Callable[[], Iterator[Mapping[str, Any]]]

_IMAGE_MARKS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF87a", b"GIF89a")
_LABEL_NAMES = ("label", "image/class/label")
FACT = "the features that most records have"


def common_keys(records: Iterable[Mapping[str, Any]], where: str, request: Request) -> list[str]:
    """Returns the keys that most units have, or that are named. A rare one would expose its row."""
    votes: collections.Counter[str | None] = collections.Counter()  # All units vote for None.
    cast: dict[str, set[str | None]] = collections.defaultdict(set)
    group = cells.name_key(request.group or "")
    for record in records:
        person = group and [v for key, v in record.items() if cells.name_key(key) == group]
        own = cast[_person_key(person[0])] if person else set()
        votes.update({None, *record} - own)
        own.update([None, *record])
    named = {*request.columns, *request.dropped, request.label, request.group}
    wanted = set(map(cells.name_key, filter(None, named)))
    is_kept = {
        key: cells.name_key(key) in wanted or evidence.is_most(votes[key], votes[None])
        for key in sorted(key for key in votes if key is not None)
    }
    if not request.test_only and (unclear := [key for key in is_kept if is_kept[key] is None]):
        raise InputError(
            f"{where}: barely half of the records have {listed(unclear)}, so a few would decide "
            "which columns there are. Describe these in --schema, or name them in --drop_columns."
        )
    if not request.test_only and (rare := [key for key in is_kept if not is_kept[key]]):
        _LOG.warning(
            "%s: these keys are left out, as too many records lack them: %s. Write null for a "
            "missing value, or describe them in --schema.",
            *(where, listed(rare)),
        )
    return [key for key in is_kept if is_kept[key] is not False]


def _person_key(value: Any) -> str:
    is_feature = isinstance(value, list | np.ndarray) and len(value) == 1
    return cells.key_of(cells.text_of(value[0] if is_feature else value))


def _default_label(names: Sequence[str], request: Request) -> str | None:
    """Returns the label that was asked for, or else a feature with the usual name."""
    return request.label or next((name for name in _LABEL_NAMES if name in names), None)


def _read_split(
    examples: Examples, where: str, request: Request, class_names: tuple[str, ...] | None = None
) -> ArraySplit | RawTable:
    """Reads one split. The input is an encoded image, or else a vector, or else all features."""
    count, kinds = _survey(examples, where, request)
    label = _default_label(list(kinds), request)
    inputs = {
        n: kind for n, kind in kinds.items() if n not in (label, request.group, *request.dropped)
    }
    wide = [n for n in inputs if inputs[n] == "image"] or [
        n for n in inputs if inputs[n] == "vector"
    ]
    if not wide or request.columns:
        names = [*kinds, *(name for name in request.columns if name not in kinds)]
        # With known columns, as in prediction, features that are no input may hold anything.
        unread = set(kinds) - {label, request.group, *request.columns}
        unread = unread if request.test_only and request.columns else set()
        table = _table(
            examples,
            count,
            names,
            where,
            {*request.dropped, *unread},
            {label or "": class_names},
            request,
        )
        return dataclasses.replace(table, label=label, class_names=class_names)
    has_scalars = inputs[wide[0]] == "vector" and len(inputs) > 1
    if len(wide) > 1 or has_scalars:
        raise InputError(
            f"{where} has the inputs {list(inputs)}. Keep one image, one vector, or single values "
            "only, and name the others in --drop_columns."
        )
    if label not in kinds and not request.test_only:
        raise InputError(f"{where} has the features {list(kinds)}. Name the label with --label.")
    if request.group is not None and request.group not in kinds:
        raise InputError(f"{where} has the features {list(kinds)}. Correct --group_column.")

    def values_of(name: str | None) -> np.ndarray | None:
        if name is None or name not in kinds:
            return None
        values = [_single(e, name, f"{where}, record {i}") for i, e in enumerate(examples(), 1)]
        if None in values:
            raise InputError(f"{where}, record {values.index(None) + 1} has no {name!r}. Add it.")
        return np.array(values)

    y, groups = values_of(label), values_of(request.group)
    facts = [FACT]
    if inputs[wide[0]] == "image":
        x = images.read(lambda: _pictures(examples, wide[0], where), count, groups, request)
        facts.append(images.SHAPE_FACT)
    else:
        x = _vectors(examples, count, wide[0], where, request)
    if request.test_only and y is not None and y.dtype.kind == "i" and (y < 0).all():
        y = None  # A test split whose labels are withheld.
    return ArraySplit(where, x, y, class_names, groups, facts=tuple(facts))


def _survey(examples: Examples, where: str, request: Request) -> tuple[int, dict[str, str]]:
    """Counts records, and finds each common feature's kind. Another kind is refused later."""
    kinds: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    count = 0

    def rows() -> Iterator[Mapping[str, Any]]:
        nonlocal count
        for count, example in enumerate(examples(), 1):
            limits.check_array_size((count,), where)
            for name, values in example.items():
                is_vector = len(values) > 1 or getattr(values, "ndim", 1) > 1
                first = values[0] if len(values) == 1 else None
                is_image = isinstance(first, bytes) and first.startswith(_IMAGE_MARKS)
                kinds[name]["image" if is_image else "vector" if is_vector else "single"] += 1
            yield example

    common = common_keys(rows(), where, request)
    limits.check_array_size((count,), where)
    return count, {name: kinds[name].most_common(1)[0][0] for name in common}


def _single(example: Mapping[str, Any], name: str, place: str) -> Any:
    values = example.get(name, ())
    if len(values) > 1 or getattr(values, "ndim", 1) > 1:
        raise InputError(f"{place}: {name!r} has several values. Keep one, or drop the feature.")
    value = values[0] if len(values) else None
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise InputError(
            f"{place}: {name!r} holds raw bytes. Store images as PNG or JPEG and arrays as lists "
            "of numbers, or name the feature in --drop_columns."
        ) from error


def _table(
    examples: Examples,
    count: int,
    names: list[str],
    where: str,
    unread: set[str],
    spellings: Mapping[str, tuple[str, ...] | None],
    request: Request,
) -> RawTable:
    limits.check_table_size(count, len(names), where)

    def cell(example: Mapping[str, Any], name: str, number: int) -> str:
        if name in unread:
            return ""
        value = _single(example, name, f"{where}, record {number}")
        if spelled := spellings.get(name):
            return spelled[value] if value >= 0 else ""
        return typed_tables.typed_cell(value)

    rows = ((i, [cell(e, name, i) for name in names]) for i, e in enumerate(examples(), 1))
    table = raw_table.from_rows(rows, where, request.scratch)
    return dataclasses.replace(table, names=tuple(cells.texts_of(names)), facts=(FACT,))


def _pictures(examples: Examples, name: str, where: str) -> Iterator[images.Picture]:
    for number, example in enumerate(examples(), 1):
        yield f"{where}, record {number}", next(iter(example.get(name, ())), b"")


def _vectors(examples: Examples, count: int, name: str, where: str, request: Request) -> np.ndarray:
    stream = (np.asarray(example.get(name, ())) for example in examples())
    first = next(stream)
    limits.check_array_size((count, *first.shape), f"{name!r} in {where}")
    dtype = stored_dtype(first.dtype, f"{name!r} in {where}")

    def rows() -> Iterator[np.ndarray]:
        for number, row in enumerate(itertools.chain([first], stream), 1):
            if row.shape != first.shape or row.dtype.kind not in "biuf":
                raise InputError(
                    f"{where}, record {number}: {name!r} is not numbers of shape {first.shape}, "
                    "as in the first record. Make them equal."
                )
            yield row[None]

    return storage.collect(rows(), (count, *first.shape), dtype, request.scratch)


def read_splits(
    streams: Mapping[str, tuple[str, Examples]],
    request: Request,
    class_names: tuple[str, ...] | None = None,
) -> dict[str, ArraySplit | RawTable]:
    """Reads named streams by split. Later splits get the first one's image shape or columns."""
    splits = {}
    for split, (where, examples) in streams.items():
        found = _read_split(examples, where, request, class_names)
        splits[split] = found
        if isinstance(found, ArraySplit):
            request = dataclasses.replace(request, shape=found.x.shape[1:], test_only=True)
        else:
            request = dataclasses.replace(request, columns=found.names or ())
    return splits

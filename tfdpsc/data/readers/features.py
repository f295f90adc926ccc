"""Readers of records with named features: JSON Lines, TFRecord files and `tfds:NAME`."""

import collections
import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells, evidence, limits, storage
from tfdpsc.data.arrays import ArraySplit, Splits, stored_dtype
from tfdpsc.data.readers import images, text_files
from tfdpsc.data.readers.paths import chosen_splits, entries, parts_by_split, refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import Table, from_rows, listed, typed_cell
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
# Each call starts the stream again. A feature is a list of values, or an array with a shape.
Examples = Callable[[], Iterator[Mapping[str, Any]]]

TFDS_PREFIX = "tfds:"
_TFRECORD_NAME = re.compile(r"tfrecord|\.tfrec\b|\.record\b|-\d{5}-of-\d{5}(\.gz)?$", re.I)
_LABEL_NAMES = ("label", "image/class/label")
_MOST_KEYS = 50 * limits.MOST_COLUMNS  # Rare ones too, which are left out.
FACT = "the features that most records have"


def _common_keys(
    records: Iterable[Mapping[str, Any]], where: str, request: ReadRequest
) -> list[str]:
    """Returns the keys that most units have, or that are named. A rare one would expose its row."""
    votes: collections.Counter[str | None] = collections.Counter()  # All units vote for None.
    cast: dict[str, set[str | None]] = collections.defaultdict(set)
    group = cells.name_key(request.person or "")
    for record in records:
        person = group and [v for key, v in record.items() if cells.name_key(key) == group]
        counted = cast[_person_key(person[0])] if person else set()
        votes.update({None, *record} - counted)
        counted.update([None, *record])
        if len(votes) > _MOST_KEYS:
            limits.check_table_size(votes[None], len(votes) - 1, where)
    named = {*request.columns, *request.drop_columns, request.label, request.person}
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


def _read_split(
    examples: Examples, where: str, request: ReadRequest, class_names: tuple[str, ...] | None = None
) -> ArraySplit | Table:
    """Reads one split. The input is an encoded image, or else a vector, or else all features."""
    count, kinds = _survey(examples, where, request)
    label = request.label or next((name for name in _LABEL_NAMES if name in kinds), None)
    others = (label, request.person, *request.drop_columns)
    inputs = {name: kind for name, kind in kinds.items() if name not in others}
    pictures = [name for name in inputs if inputs[name] == "image"]
    wide = pictures or [name for name in inputs if inputs[name] == "vector"]
    if not wide or request.columns:
        limits.check_table_size(count, len(kinds), where)
        return _table(examples, where, list(kinds), label, class_names, request)
    if len(pictures or inputs) > 1:
        raise InputError(
            f"{where} has the inputs {list(inputs)}. Keep one image, one vector, or single values "
            "only, and name the others in --drop_columns."
        )
    if label not in kinds and not request.test_only:
        raise InputError(f"{where} has the features {list(kinds)}. Name the label with --label.")
    if request.person is not None and request.person not in kinds:
        raise InputError(f"{where} has the features {list(kinds)}. Correct --group_column.")

    def values_of(name: str | None) -> np.ndarray | None:
        if name is None or name not in kinds:
            return None
        values = [_single(e, name, f"{where}, record {i}") for i, e in enumerate(examples(), 1)]
        if None in values:
            raise InputError(f"{where}, record {values.index(None) + 1} has no {name!r}. Add it.")
        return np.array(values)

    y, groups = values_of(label), values_of(request.person)
    facts = [FACT]
    if pictures:
        x = images.decoded(lambda: _pictures(examples, wide[0], where), count, groups, request)
        facts.append(images.SHAPE_FACT)
    else:
        x = _vectors(examples, count, wide[0], where, request)
    if request.test_only and y is not None and y.dtype.kind == "i" and (y < 0).all():
        y = None  # A test split whose labels are withheld.
    return ArraySplit(where, x, y, class_names, groups, facts=tuple(facts))


def _survey(examples: Examples, where: str, request: ReadRequest) -> tuple[int, dict[str, str]]:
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
                is_image = isinstance(first, bytes) and images.MARKS.match(first)
                kinds[name]["image" if is_image else "vector" if is_vector else "single"] += 1
            yield example

    common = _common_keys(rows(), where, request)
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
    where: str,
    features: list[str],
    label: str | None,
    class_names: tuple[str, ...] | None,
    request: ReadRequest,
) -> Table:
    names = [*features, *(name for name in request.columns if name not in features)]
    unread = set(request.drop_columns)
    if request.test_only and request.columns:  # Then features that are no input may hold anything.
        unread |= set(features) - {label, request.person, *request.columns}

    def cell(example: Mapping[str, Any], name: str, number: int) -> str:
        if name in unread:
            return ""
        value = _single(example, name, f"{where}, record {number}")
        if name == label and class_names:
            return class_names[value] if value >= 0 else ""
        return typed_cell(value)

    rows = ((i, [cell(e, name, i) for name in names]) for i, e in enumerate(examples(), 1))
    return dataclasses.replace(
        from_rows(rows, where, request.scratch, names),
        facts=(FACT,),
        label=label if request.is_labelled else None,
        class_names=class_names,
    )


def _pictures(examples: Examples, name: str, where: str) -> Iterator[images.Picture]:
    for number, example in enumerate(examples(), 1):
        yield f"{where}, record {number}", next(iter(example.get(name, ())), b"")


def _vectors(
    examples: Examples, count: int, name: str, where: str, request: ReadRequest
) -> np.ndarray:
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


def _read_streams(
    streams: Mapping[str, tuple[str, Examples]],
    request: ReadRequest,
    class_names: tuple[str, ...] | None = None,
) -> Splits:
    """Reads named streams by split. Later splits get the first one's image shape or columns."""
    splits = {}
    for split, (where, examples) in streams.items():
        splits[split] = data = _read_split(examples, where, request, class_names)
        if isinstance(data, ArraySplit):
            request = dataclasses.replace(request, shape=data.x.shape[1:], test_only=True)
        else:
            request = dataclasses.replace(request, columns=data.names)
    return splits


def read_json_lines(path: Path, request: ReadRequest) -> Splits:
    """Reads JSON Lines: one object a line. The columns are the keys that most of them have."""
    records = (record for _, record in _json_objects(path, request.encoding))
    names = _common_keys(records, str(path), request)
    rows = (
        (number, [typed_cell(record.get(name)) for name in names])
        for number, record in _json_objects(path, request.encoding)
    )
    table = from_rows(rows, str(path), request.scratch, names)
    return {"all": dataclasses.replace(table, facts=("the keys that most records have",))}


def _json_objects(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    with text_files.opened_text(path, encoding or "utf-8") as (lines, count):
        limits.check_array_size((max(count, 1),), str(path))
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise InputError(
                    f"{path}, row {number} is not a whole JSON object. Of JSON, tfdpsc reads only "
                    "JSON Lines: write one object a line, or save the table as CSV or Parquet."
                )
            yield number, record


def _is_tfrecord(path: Path) -> bool:
    """Tells by its name whether a file is a TFRecord file."""
    is_text = path.suffix.lower() in (".json", ".txt", ".csv")
    return bool(_TFRECORD_NAME.search(path.name)) and not is_text


def _shards_by_split(path: Path, request: ReadRequest) -> dict[str, list[Path]]:
    """Returns TFRecord files by split; nothing if `path` has none."""
    if request.is_protected and (pooled := _example_gen_shards(path)):
        return {"all": pooled}
    if path.is_file():
        return {"all": [path]} if _is_tfrecord(path) else {}
    inside = chosen_splits((e.name for e in entries(path) if e.is_dir()), request)
    nested = {split: _shards_in(path / name) for split, name in inside.items()}
    if nested and all(nested.values()):
        return nested
    return parts_by_split({shard: shard.name for shard in _shards_in(path)}, request)


def read_tfrecords(path: Path, request: ReadRequest) -> Splits:
    """Reads `tf.Example`s from one file, a folder of shards, or the splits of TFX's ExampleGen."""
    streams = {
        split: (
            str(paths[0]) + " and its shards" * (len(paths) > 1),
            functools.partial(_tfrecord_examples, paths),
        )
        for split, paths in _shards_by_split(path, request).items()
    }
    return _read_streams(streams, request)


def _example_gen_shards(path: Path) -> list[Path]:
    """Returns the shards of all of TFX ExampleGen's splits, between which one row moves others."""
    folder = (path.parent if path.is_file() else path).resolve()
    if folder.name.startswith("Split-") and (_is_tfrecord(path) or _shards_in(folder)):
        raise InputError(
            f"{path} is one of ExampleGen's splits, and one record can move others between those. "
            f"Give {folder.parent}, which tfdpsc then splits itself."
        )
    return [s for split in sorted(path.glob("Split-*/")) for s in _shards_in(split)]


def _shards_in(folder: Path) -> list[Path]:
    return [Path(e) for e in entries(folder) if e.is_file() and _is_tfrecord(Path(e))]


def _tfrecord_examples(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    with contextlib.suppress(
        tf.errors.OpError, EOFError, OSError, zlib.error
    ):  # Damage is named below.
        names = [str(path.resolve()) for path in paths]
        # To skip records is many times quicker than to parse them.
        for _ in tf.data.TFRecordDataset(names, _compression(paths[0])).skip(limits.MOST_RECORDS):
            limits.check_array_size((limits.MOST_RECORDS + 1,), str(paths[0]))
    for path in paths:
        with refusing_damage(path, tf.errors.OpError, DecodeError, kind="TFRecord of tf.Example"):
            dataset = tf.data.TFRecordDataset(str(path.resolve()), _compression(path))
            for batch in dataset.batch(64).as_numpy_iterator():
                for record in batch:
                    features = tf.train.Example.FromString(record).features.feature
                    yield {name: _values(feature) for name, feature in features.items()}


def _compression(path: Path) -> str:
    with path.open("rb") as file:
        if file.peek(3)[:3] != b"\x1f\x8b\x08":
            return ""
        # TensorFlow takes some cut-off gzip streams for whole ones.
        with gzip.GzipFile(fileobj=file) as stream:
            while stream.read(1 << 24):
                pass
    return "GZIP"


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "float_list":
        return np.array(feature.float_list.value, dtype=np.float32)
    return [] if kind is None else list(getattr(feature, kind).value)


def prepared_folder(name: str) -> Path:
    """Returns a data set's folder under TFDS_DATA_DIR, downloading it only if it is not there."""
    root = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    path, _, version = name.partition(":")
    if not path:
        raise InputError("Name a data set after tfds:, as in tfds:fashion_mnist.")
    local = [p.parent for p in (root / path).glob("*.*.*/dataset_info.json")]
    local = [p for p in local if p.name.replace(".", "").isdecimal() and version in ("", p.name)]
    if local:
        return max(local, key=lambda folder: tuple(map(int, folder.name.split("."))))
    tfds = _tfds()
    try:
        builder = tfds.builder(name, data_dir=str(root), try_gcs=False)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )
    except Exception as error:  # Each data set's own code runs here, and raises what it likes.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise InputError(
            f"tfds:{name} is not in {root} and could not be prepared ({reason}). Check the name "
            "and the network, or set TFDS_DATA_DIR."
        ) from error
    return Path(builder.data_dir)


def read_tfds(name: str, request: ReadRequest) -> Splits:
    """Reads the train and test splits, with the data set's own input, label and class names."""
    folder = prepared_folder(name)
    tfds = _tfds()
    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # Its metadata passes through JSON, protobuf and TFDS's own checks.
        raise InputError(f"{folder} is damaged ({error}). Prepare tfds:{name} again.") from error
    features, keys = builder.info.features, builder.info.supervised_keys
    inputs, label = keys[:2] if keys else (None, None)
    label = request.label or (label if isinstance(label, str) else "label")
    if label not in features:
        raise InputError(f"tfds:{name} has the features {list(features)}. Choose one with --label.")
    wanted = [inputs] if isinstance(inputs, str) else list(inputs or features)
    wanted = [key for key in features if key in (*wanted, label, request.person)]
    encoded = [key for key in wanted if isinstance(features[key], tfds.features.Image)]
    decoders = dict.fromkeys(encoded, tfds.decode.SkipDecoding)
    streams = {
        split: (
            f"tfds:{name} ({alias})",
            functools.partial(_tfds_examples, builder, alias, wanted, decoders),
        )
        for split, alias in chosen_splits(map(str, builder.info.splits), request).items()
    }
    if not streams:
        raise InputError(f"tfds:{name} has no train or test split. Choose another data set.")
    is_class = isinstance(features[label], tfds.features.ClassLabel)
    class_names = tuple(features[label].names) if is_class else None
    return _read_streams(streams, dataclasses.replace(request, label=label), class_names)


def _tfds() -> Any:
    # Left alone, TFDS asks a cloud metadata host and Google's storage even about local data.
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _tfds_examples(
    builder: Any, split: str, wanted: list[str], decoders: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    import tensorflow as tf

    faults = (tf.errors.OpError, NotImplementedError)
    with refusing_damage(Path(builder.data_dir), *faults, kind="TFRecord"):
        dataset = builder.as_dataset(
            split=split,
            decoders={key: decoder() for key, decoder in decoders.items()},
            read_config=_tfds().ReadConfig(try_autocache=False),
        )
        for example in dataset.as_numpy_iterator():
            yield dict(_flat({key: example[key] for key in wanted}))


def _flat(features: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in features.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, np.ndarray) and value.ndim else [value]

"""Readers of records with named features: JSON Lines, TFRecord files and `tfds:NAME`."""

import collections
import contextlib
import dataclasses
import functools
import gzip
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data import cells, evidence, limits, storage
from tfdpsc.data.arrays import ArraySplit, stored_dtype
from tfdpsc.data.readers import images, paths
from tfdpsc.data.readers.paths import Splits, entries, refusing_damage
from tfdpsc.data.source import ReadRequest
from tfdpsc.data.tables.table import CELL_BREAK, Table, from_rows, listed, typed_cell
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_Example = Mapping[str, Any]  # A feature is a list of values, or an array with a shape.

TFDS_PREFIX = "tfds:"
_TFRECORD_NAME = re.compile(r"tfrecord|\.tfrec\b|\.record\b|-\d{5}-of-\d{5}(\.gz)?$", re.I)
_LABEL_NAMES = ("label", "image/class/label")
_MOST_KEYS = 50 * limits.MOST_COLUMNS  # Rare ones too, which are left out.
FACT = "the features that most records have"


def _survey(
    examples: Iterable[_Example], where: str, request: ReadRequest
) -> tuple[int, dict[str, str]]:
    """Counts the records, and returns the usual `_kind` of each feature that is kept.

    Those are the ones that most units have, or that are named. A rare one would expose its row.
    """
    kinds: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    votes: collections.Counter[str | None] = collections.Counter()  # All units vote for None.
    cast: dict[str, set[str | None]] = collections.defaultdict(set)
    count, group = 0, cells.name_key(request.person or "")
    for count, example in enumerate(examples, 1):
        for name, values in example.items():
            kinds[name][_kind(values)] += 1
        person = [example[key] for key in example if group and cells.name_key(key) == group]
        counted = cast[cells.key_of(" ".join(map(cells.text_of, person[0])))] if person else set()
        votes.update({None, *example} - counted)
        counted.update([None, *example])
        if len(kinds) > _MOST_KEYS or count > limits.MOST_RECORDS:
            limits.check_table_size(count, len(kinds), where)
    limits.check_array_size((count,), where)
    named = {*request.columns, *request.drop_columns, request.label, request.person}
    wanted = set(map(cells.name_key, filter(None, named)))
    is_kept = {
        key: cells.name_key(key) in wanted or evidence.is_most(votes[key], votes[None])
        for key in sorted(kinds)
    }
    if not request.test_only and (unclear := [key for key in is_kept if is_kept[key] is None]):
        raise InputError(
            f"{where}: barely half of the records have {listed(unclear)}, so a few would decide "
            "which columns there are. Describe these in --schema, or name them in --drop_columns."
        )
    if not request.test_only and (rare := [key for key in is_kept if not is_kept[key]]):
        _LOG.warning(
            f"{where}: these keys are left out, as too many records lack them: {listed(rare)}. "
            "Write null for a missing value, or describe them in --schema."
        )
    return count, {k: kinds[k].most_common(1)[0][0] for k in is_kept if is_kept[k] is not False}


def _kind(values: Any) -> str:
    if len(values) > 1 or getattr(values, "ndim", 1) > 1:
        return "vector"
    is_image = len(values) and isinstance(values[0], bytes) and images.MARKS.match(values[0])
    return "image" if is_image else "single"


def read_json_lines(path: Path, request: ReadRequest) -> Table:
    """Reads JSON Lines: one object a line. The columns are the keys that most of them have."""
    lines = paths.text_lines(path, request.encoding or "utf-8")

    def objects() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(lines(), 1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if isinstance(record, dict):
                yield number, record
            elif line.strip():
                raise InputError(
                    f"{path}, row {number} is not a whole JSON object. Of JSON, tfdpsc reads only "
                    "JSON Lines: write one object a line, or save the table as CSV or Parquet."
                )

    examples = ({key: [value] for key, value in record.items()} for _, record in objects())
    _, names = _survey(examples, str(path), request)
    rows = ((i, CELL_BREAK.join(typed_cell(r.get(name)) for name in names)) for i, r in objects())
    table = from_rows(rows, str(path), request.scratch, names)
    return dataclasses.replace(table, facts=("the keys that most records have",))


@dataclasses.dataclass(frozen=True)
class _Features:
    """One split of TFRecord files or of a TFDS data set.

    Attributes:
        where: How messages name it.
        examples: Starts the stream again at each call.
        label: The label's name, if the data set gives one.
        class_names: What its numbers stand for, likewise.
    """

    where: str
    examples: Callable[[], Iterator[_Example]]
    label: str | None = None
    class_names: tuple[str, ...] | None = None

    def read(self, request: ReadRequest) -> ArraySplit | Table:
        """The input is an encoded image, or else a vector, or else all the features."""
        request = dataclasses.replace(request, label=request.label or self.label)
        count, kinds = _survey(self.examples(), self.where, request)
        label = request.label or next((name for name in _LABEL_NAMES if name in kinds), None)
        inputs = [n for n in kinds if n not in (label, request.person, *request.drop_columns)]
        pictures = [name for name in inputs if kinds[name] == "image"]
        if request.columns or all(kinds[name] == "single" for name in inputs):
            limits.check_table_size(count, len(kinds), self.where)
            return self._table(list(kinds), label, request)
        lacks_label = label not in kinds and not request.test_only
        if len(pictures or inputs) > 1 or lacks_label or request.person not in (None, *kinds):
            raise InputError(
                f"{self.where} has the features {list(kinds)}. Name the label with --label, and "
                "any person with --group_column. Keep one image, one vector, or single values "
                "only as the input, and name the others in --drop_columns."
            )
        y, groups = (self._column(str(n)) if n in kinds else None for n in (label, request.person))
        if request.test_only and y is not None and y.dtype.kind == "i" and (y < 0).all():
            y = None  # A test split whose labels are withheld.
        if pictures:
            encoded = functools.partial(self._pictures, pictures[0])
            x = images.decoded(encoded, count, groups, request)
        else:
            x = self._vectors(inputs[0], count, request.scratch)
        facts = (FACT, images.SHAPE_FACT) if pictures else (FACT,)
        return ArraySplit(self.where, x, y, self.class_names, groups, facts=facts)

    def _values(self, name: str) -> Iterator[tuple[str, Any]]:
        """Yields each record's place, and its values of one feature."""
        for number, example in enumerate(self.examples(), 1):
            yield f"{self.where}, record {number}", example.get(name, ())

    def _pictures(self, name: str) -> Iterator[images.Picture]:
        return ((place, next(iter(values), b"")) for place, values in self._values(name))

    def _column(self, name: str) -> np.ndarray:
        column = [_single(values, name, place) for place, values in self._values(name)]
        if None in column:
            number = column.index(None) + 1
            raise InputError(f"{self.where}, record {number} has no {name!r}. Add it.")
        return np.array(column)

    def _vectors(self, name: str, count: int, scratch: Path) -> np.ndarray:
        first, where = np.asarray(next(self._values(name))[1]), f"{name!r} in {self.where}"
        limits.check_array_size(shape := (count, *first.shape), where)

        def rows() -> Iterator[np.ndarray]:
            for place, values in self._values(name):
                if (row := np.asarray(values)).shape != first.shape or row.dtype.kind not in "biuf":
                    raise InputError(
                        f"{place}: {name!r} is not numbers of shape {first.shape}, as in the first "
                        "record. Make them equal."
                    )
                yield row

        return storage.collect(rows(), shape, stored_dtype(first.dtype, where), scratch)

    def _table(self, features: list[str], label: str | None, request: ReadRequest) -> Table:
        names, unread = dict.fromkeys([*features, *request.columns]), set(request.drop_columns)
        if request.test_only and request.columns:  # Then the other features may hold anything.
            unread |= set(features) - {label, request.person, *request.columns}

        def cell(example: _Example, name: str, number: int) -> str:
            values = () if name in unread else example.get(name, ())
            value = _single(values, name, f"{self.where}, record {number}")
            if name == label and self.class_names and value is not None:
                value = self.class_names[value] if value >= 0 else ""
            return typed_cell(value)

        numbered = enumerate(self.examples(), 1)
        rows = ((i, CELL_BREAK.join(cell(e, name, i) for name in names)) for i, e in numbered)
        table = from_rows(rows, self.where, request.scratch, names)
        label = label if request.is_labelled else None
        return dataclasses.replace(table, facts=(FACT,), label=label, class_names=self.class_names)


def _single(values: Any, name: str, place: str) -> Any:
    value = values[0] if len(values) else None
    with contextlib.suppress(UnicodeDecodeError):
        if _kind(values) != "vector":
            return value.decode() if isinstance(value, bytes) else value
    raise InputError(
        f"{place}: {name!r} holds several values or raw bytes. Keep one number or text, store an "
        "image as PNG or JPEG, or name the feature in --drop_columns."
    )


def tfrecord_splits(path: Path, request: ReadRequest) -> Splits:
    """Finds `tf.Example`s in one file, a folder of shards, or the splits of TFX's ExampleGen."""
    shards, folder = _shards(path), (path.parent if path.is_file() else path).resolve()
    if request.is_protected and folder.name.startswith("Split-") and _shards(folder):
        raise InputError(
            f"{path} is one of ExampleGen's splits, and one record can move others between those. "
            f"Give {folder.parent}, which tfdpsc then splits itself."
        )
    pooled = [shard for split in sorted(path.glob("Split-*/")) for shard in _shards(split)]
    inside = [] if path.is_file() else [entry.name for entry in entries(path) if entry.is_dir()]
    parts = {split: _shards(path / name) for split, name in paths.chosen_splits(inside).items()}
    if request.is_protected and pooled:
        parts = {"all": pooled}
    elif not (parts and all(parts.values())):
        names = {shard: "" if shard == path else shard.name for shard in shards}
        parts = paths.parts_by_split(names, request.test_only)
    return {
        split: _Features(
            f"{files[0]}{' and its shards' * (len(files) > 1)}",
            functools.partial(_tfrecord_examples, files),
        ).read
        for split, files in parts.items()
    }


def _shards(path: Path) -> list[Path]:
    """Returns a file, or the files in a folder, that are named like TFRecord files."""
    files = [path] if path.is_file() else [Path(e) for e in entries(path) if e.is_file()]
    files = [file for file in files if file.suffix.lower() not in (".json", ".txt", ".csv")]
    return [file for file in files if _TFRECORD_NAME.search(file.name)]


def _tfrecord_examples(files: Sequence[Path]) -> Iterator[_Example]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    for path in files:
        with refusing_damage(path, tf.errors.OpError, DecodeError, kind="TFRecord of tf.Example"):
            with path.open("rb") as file:
                is_gzip = file.peek(3)[:3] == b"\x1f\x8b\x08"
                if is_gzip:  # TensorFlow takes some cut-off gzip streams for whole ones.
                    gzip.GzipFile(fileobj=file).seek(0, os.SEEK_END)
            dataset = tf.data.TFRecordDataset(str(path.resolve()), "GZIP" if is_gzip else "")
            # To skip records is many times quicker than to parse them.
            for _ in dataset.skip(limits.MOST_RECORDS):
                limits.check_array_size((limits.MOST_RECORDS + 1,), str(path))
            for batch in dataset.batch(64).as_numpy_iterator():
                for record in batch:
                    features = tf.train.Example.FromString(record).features.feature
                    yield {name: _values(feature) for name, feature in features.items()}


def _values(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    if kind == "float_list":
        return np.array(feature.float_list.value, dtype=np.float32)
    return [] if kind is None else list(getattr(feature, kind).value)


def prepared_folder(source: str) -> Path:
    """Returns the folder of `tfds:NAME` under TFDS_DATA_DIR, downloading it if it is not there."""
    root = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    name = source.removeprefix(TFDS_PREFIX)
    path, _, version = name.partition(":")
    local = [p.parent for p in (root / path).glob("*.*.*/dataset_info.json")]
    local = [p for p in local if p.name.replace(".", "").isdecimal() and version in ("", p.name)]
    if local:
        return max(local, key=lambda folder: tuple(map(int, folder.name.split("."))))
    tfds = _tfds()
    try:
        builder = tfds.builder(name, data_dir=str(root), try_gcs=False)
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each data set's own code runs here, and raises what it likes.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise InputError(
            f"{source} is not in {root} and could not be prepared ({reason}). Give a name such as "
            "tfds:fashion_mnist, and check the network or set TFDS_DATA_DIR."
        ) from error
    return Path(builder.data_dir)


def tfds_splits(source: str, request: ReadRequest) -> Splits:
    """Finds the train and test splits, with the data set's own input, label and class names."""
    folder, tfds = prepared_folder(source), _tfds()
    # Its metadata passes through JSON, protobuf and TFDS's own checks.
    with refusing_damage(folder, Exception):
        builder = tfds.builder_from_directory(folder)
    features, keys = builder.info.features, builder.info.supervised_keys
    inputs, label = keys[:2] if keys else (None, None)
    label = request.label or (label if isinstance(label, str) else "label")
    if label not in features:
        raise InputError(f"{source} has the features {list(features)}. Choose one with --label.")
    if not (chosen := paths.chosen_splits(map(str, builder.info.splits))):
        raise InputError(f"{source} has no train or test split. Choose another data set.")
    wanted = [inputs] if isinstance(inputs, str) else list(inputs or features)
    wanted = [key for key in features if key in (*wanted, label, request.person)]
    encoded = [key for key in wanted if isinstance(features[key], tfds.features.Image)]

    def examples(split: str) -> Iterator[_Example]:
        import tensorflow as tf

        decoders = {key: tfds.decode.SkipDecoding() for key in encoded}
        config = tfds.ReadConfig(try_autocache=False)
        with refusing_damage(folder, tf.errors.OpError, NotImplementedError, kind="TFRecord"):
            dataset = builder.as_dataset(split=split, decoders=decoders, read_config=config)
            for example in dataset.as_numpy_iterator():
                yield dict(_flat({key: example[key] for key in wanted}))

    is_class = isinstance(features[label], tfds.features.ClassLabel)
    names = tuple(features[label].names) if is_class else None
    return {
        split: _Features(f"{source} ({name})", functools.partial(examples, name), label, names).read
        for split, name in chosen.items()
    }


def _tfds() -> Any:
    # Left alone, TFDS asks a cloud metadata host and Google's storage even about local data.
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _flat(features: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in features.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, np.ndarray) and value.ndim else [value]

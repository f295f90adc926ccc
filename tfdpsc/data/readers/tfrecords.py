"""Reads TFRecord files of `tf.Example`: one file, a folder of shards, or ExampleGen's splits."""

import functools
import gzip
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data.readers import feature_streams
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request, chosen_splits, entries
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

_LOG = logging.getLogger(__name__)
_NAME = re.compile(r"tfrecord|\.tfrec\b|\.record\b|-\d{5}-of-\d{5}(\.gz)?$", re.I)


def is_tfrecord(path: Path) -> bool:
    """Tells by its name whether a file is a TFRecord file."""
    return bool(_NAME.search(path.name)) and path.suffix.lower() not in (".json", ".txt", ".csv")


def find_shards(path: Path, request: Request) -> dict[str, list[Path]]:
    """Returns TFRecord files by split; nothing if `path` has none."""
    test_only = request.test_only
    if request.is_protected and (pooled := _example_gen_shards(path)):
        return {"all": pooled}
    if path.is_file():
        return {"all": [path]} if is_tfrecord(path) else {}
    inside = chosen_splits((e.name for e in entries(path) if e.is_dir()), test_only)
    nested = {split: _shards_in(path / name) for split, name in inside.items()}
    if nested and all(nested.values()):
        return nested
    shards = _shards_in(path)
    words = {shard: re.findall("[a-z]+", shard.name.lower()) for shard in shards}
    named = chosen_splits({word for found in words.values() for word in found}, test_only)
    if not named:
        return {"all": shards} if shards else {}
    unused = [shard.name for shard in shards if set(named.values()).isdisjoint(words[shard])]
    if unused and not test_only:
        _LOG.warning("%s: files like %s belong to neither split and are not read.", path, unused[0])
    return {split: [s for s in shards if word in words[s]] for split, word in named.items()}


def read_tfrecords(
    shards: dict[str, list[Path]], request: Request
) -> dict[str, ArraySplit | RawTable]:
    """Reads what `find_shards` found."""
    streams = {
        split: (
            str(paths[0]) + " and its shards" * (len(paths) > 1),
            functools.partial(_read, paths),
        )
        for split, paths in shards.items()
    }
    return feature_streams.read_splits(streams, request)


def _example_gen_shards(path: Path) -> list[Path]:
    """Returns the shards of all of TFX ExampleGen's splits, between which one row moves others."""
    folder = (path.parent if path.is_file() else path).resolve()
    if folder.name.startswith("Split-") and (is_tfrecord(path) or _shards_in(folder)):
        raise InputError(
            f"{path} is one of ExampleGen's splits, and one record can move others between those. "
            f"Give {folder.parent}, which tfdpsc then splits itself."
        )
    return [s for split in sorted(path.glob("Split-*/")) for s in _shards_in(split)]


def _shards_in(folder: Path) -> list[Path]:
    return [Path(e) for e in entries(folder) if e.is_file() and is_tfrecord(Path(e))]


def _read(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    for path in paths:
        try:
            dataset = tf.data.TFRecordDataset(str(path.resolve()), _compression(path))
            for batch in dataset.batch(64).as_numpy_iterator():
                for record in batch:
                    features = tf.train.Example.FromString(record).features.feature
                    yield {name: _values(feature) for name, feature in features.items()}
        except (tf.errors.OpError, DecodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(
                f"{path} is cut off, damaged or not a TFRecord file of tf.Example. Copy or write "
                "it again."
            ) from error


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

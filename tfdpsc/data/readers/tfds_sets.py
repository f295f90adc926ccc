"""Reads `tfds:NAME`. TensorFlow Datasets is imported only here, and only when asked for."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.data.readers import feature_streams
from tfdpsc.data.readers.arrays import ArraySplit
from tfdpsc.data.readers.request import Request, chosen_splits
from tfdpsc.data.tables.raw_table import RawTable
from tfdpsc.errors import InputError

PREFIX = "tfds:"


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


def read_tfds(name: str, request: Request) -> dict[str, ArraySplit | RawTable]:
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
    wanted = [key for key in features if key in (*wanted, label, request.group)]
    encoded = [key for key in wanted if isinstance(features[key], tfds.features.Image)]
    decoders = dict.fromkeys(encoded, tfds.decode.SkipDecoding)
    streams = {
        split: (f"tfds:{name} ({own})", functools.partial(_read, builder, own, wanted, decoders))
        for split, own in chosen_splits(map(str, builder.info.splits), request.test_only).items()
    }
    if not streams:
        raise InputError(f"tfds:{name} has no train or test split. Choose another data set.")
    is_class = isinstance(features[label], tfds.features.ClassLabel)
    class_names = tuple(features[label].names) if is_class else None
    return feature_streams.read_splits(
        streams, dataclasses.replace(request, label=label), class_names
    )


def _tfds() -> Any:
    # Left alone, TFDS asks a cloud metadata host and Google's storage even about local data.
    os.environ["NO_GCE_CHECK"] = "true"
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _read(
    builder: Any, split: str, wanted: list[str], decoders: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    import tensorflow as tf

    try:
        dataset = builder.as_dataset(
            split=split,
            decoders={key: decoder() for key, decoder in decoders.items()},
            read_config=_tfds().ReadConfig(try_autocache=False),
        )
        for example in dataset.as_numpy_iterator():
            yield dict(_flat({key: example[key] for key in wanted}))
    except (tf.errors.OpError, NotImplementedError) as error:
        raise InputError(
            f"The files in {builder.data_dir} are cut off, damaged or not TFRecord. Prepare the "
            "data set again."
        ) from error


def _flat(features: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in features.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value if isinstance(value, np.ndarray) and value.ndim else [value]

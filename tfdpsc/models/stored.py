"""A saved network's folder, and the model.keras that is shipped from it. Needs no TensorFlow."""

import collections
import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py

from tfdpsc import files
from tfdpsc.errors import refusing

MODEL = "model.keras"
STOCK_MODEL = "stock.keras"  # The same without our own layers, where that can be had.
_RECORD, _VERSION = "network.json", 3
PRIVATE_MARK = "_tfdpsc_private"  # Ends a private model's name, which outlives loading and saving.
_NO_DATE = "1980-01-01@00:00:00"
# What Keras and our rewrites add to a class's name to make up a layer's.
_SUFFIXES = r"(?:_\d+|CLONE|_again|_group_\d+)*"


def read_record(folder: Path) -> dict[str, Any]:
    """Returns what `Network.save` wrote beside the Keras model."""
    record = files.read_json(folder / _RECORD, _VERSION)
    # Before version 3 there was no pixel range, and no head was packed.
    return record | {"wiring": {"pixel_range": None, "packed": False, **record["wiring"]}}


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Writes what `read_record` reads."""
    files.write_json(folder / _RECORD, record, version=_VERSION)


def pixel_range(folder: Path) -> list[float] | None:
    """Returns the range to bring 0 to 255 to for the Keras model, or None if it takes raw data."""
    wiring = read_record(folder)["wiring"]
    return [0, 1] if wiring["divide"] else wiring["pixel_range"]


def shareable_model(folder: Path, name: str | None = None) -> bytes:
    """Returns a saved network's model.keras, in bytes that say nothing of the process behind it.

    Keras stores the time, memory addresses, and names such as `dense_7` that count all the layers
    made before. Any of them can tell how much work the exact data took, or how many trials ran.
    A private model also carries what its weights have cost.

    Args:
        folder: The network's.
        name: The file to take it from. By default, the one without our own layers if there is one.
    """
    path = folder / (name or (STOCK_MODEL if (folder / STOCK_MODEL).exists() else MODEL))
    record = read_record(folder)
    damaged = refusing(f"{path} is missing or damaged.", "Restore it from a backup.")
    with damaged, zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in sorted(archive.namelist())}
    config = json.loads(parts["config.json"])
    names = {} if record["wiring"].get("public_names") else _renumbered(config)
    if spends := record.get("spends"):
        title = config["config"]["name"]
        names[title] = names.get(title, title).removesuffix(PRIVATE_MARK) + PRIVATE_MARK
        parts["spends.json"] = json.dumps(spends).encode()
    parts["config.json"] = json.dumps(_rewritten(config, "", names, {})).encode()
    metadata = {**json.loads(parts["metadata.json"]), "date_saved": _NO_DATE}
    parts["metadata.json"] = json.dumps(metadata).encode()
    parts["model.weights.h5"] = _weights(parts["model.weights.h5"], names)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, part in parts.items():
            archive.writestr(zipfile.ZipInfo(name), part)
    return content.getvalue()


def objects_in(config: Any) -> Iterator[dict[str, Any]]:
    """Yields every serialized object in a Keras config, outermost first."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str):
            yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    if isinstance(config, list | tuple):
        for value in config:
            yield from objects_in(value)


def _renumbered(config: Any) -> dict[str, str]:
    """Maps each automatic name to the one that a new process would give it, in order."""
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for entry in objects_in(config):
        if not (isinstance(entry.get("config"), dict) and (name := entry["config"].get("name"))):
            continue
        snake_case = "_?".join(re.sub(r"[\W_]", "", entry["class_name"]).lower())
        stem = rf"(?:forward_|backward_|_)?{snake_case}|keras_tensor"
        if name not in names and (match := re.fullmatch(f"({stem}){_SUFFIXES}", name)):
            names[name] = f"{match[1]}_{counts[match[1]]}".removesuffix("_0")
            counts[match[1]] += 1
    return names


def _rewritten(value: Any, key: str, names: Mapping[str, str], addresses: dict[int, int]) -> Any:
    if key == "shared_object_id":
        return addresses.setdefault(value, len(addresses) + 1)
    if isinstance(value, dict):
        if str(value.get("class_name")).endswith("DTypePolicy"):
            # Layers share a policy when they are new, and not once they have been loaded.
            value = {k: v for k, v in value.items() if k != "shared_object_id"}
        is_ends = key in ("input_layers", "output_layers")
        return {k: _rewritten(v, key if is_ends else k, names, addresses) for k, v in value.items()}
    if isinstance(value, list):
        return [_rewritten(item, key, names, addresses) for item in value]
    is_name = key in ("name", "keras_history", "input_layers", "output_layers")
    return names.get(value, value) if is_name and isinstance(value, str) else value


def _weights(content: bytes, names: Mapping[str, str]) -> bytes:
    """Copies into a new file, since HDF5 would keep an overwritten name in its free space."""
    copied = io.BytesIO()
    with h5py.File(io.BytesIO(content)) as old, h5py.File(copied, "w") as new:

        def copy(path: str, item: Any) -> None:
            if isinstance(item, h5py.Dataset):
                made = new.create_dataset(path, data=item[()], dtype=item.dtype)
            else:
                made = new.require_group(path)
            for key, value in item.attrs.items():
                made.attrs[key] = names.get(value, value) if key == "name" else value

        old.visititems(copy)
    return copied.getvalue()

"""The places that a user's model comes from: a file, or a Python function."""

import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import keras

from tfdpsc.errors import InputError, refusing
from tfdpsc.models import custom_code, graph, keras_internals
from tfdpsc.models.layers import saved_graph
from tfdpsc.models.settings import ModelChoice, find_module_file
from tfdpsc.models.stored import objects_in


def load(choice: ModelChoice) -> keras.Model:
    """Loads the chosen file, or calls the chosen function."""
    if choice.source() == "file":
        return load_file(Path(str(choice.model)).expanduser(), choice.trust_code)
    model = call(str(choice.model))
    require_keras_model(model, f"What {choice.model} returns")
    return model


def load_file(path: Path, trusted: bool) -> keras.Model:
    """Loads a .keras file, a .h5 file or a SavedModel, told apart by content."""
    if path.name == "saved_model.pb":
        path = path.parent
    with refusing(
        f"Cannot read the model in {path}.", "If it is cut off or damaged, save it again."
    ):
        if (path / "saved_model.pb").is_file():
            return _load_saved_model(path, trusted)
        if path.is_file() and h5py.is_hdf5(path):
            return _load_h5(path, trusted)
        if path.is_file() and zipfile.is_zipfile(path):
            return _load_archive(path, trusted)
    raise InputError(
        f"{path} is not a whole .keras file, a .h5 file or a folder with saved_model.pb. Save "
        "the model again with model.save(), or pass --model=module:function."
    )


def call(reference: str) -> Any:
    """Runs `module:function` or `file.py:function`, which takes no arguments."""
    module, _, name = reference.rpartition(":")
    file = find_module_file(module)
    cure = "It must name a function that takes no arguments and returns a Keras model."
    with refusing(f"--model={reference} failed.", cure):
        loaded = custom_code.import_file(file.stem if module.endswith(".py") else module, file)
        return getattr(loaded, name)()


def require_keras_model(model: Any, what: str) -> None:
    """Refuses anything but a Keras 3 model."""
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InputError(
            f"{what} must be a Keras 3 model, but is a {kind}. Build it with `import keras`, or "
            "save a Keras 2 model to a file and pass that."
        )


def _load_archive(path: Path, trusted: bool) -> keras.Model:
    with zipfile.ZipFile(path) as archive:
        if json.loads(archive.read("metadata.json"))["keras_version"].startswith("2"):
            return _load_keras2(path, json.loads(archive.read("config.json")), trusted)
    return custom_code.load_keras_file(path, trusted)


def _load_h5(path: Path, trusted: bool) -> keras.Model:
    with h5py.File(path, "r") as file:
        text, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "2")
    if text is None:
        raise InputError(
            f"{path} holds weights but no model. Save it with model.save(), or load the weights "
            "in a function and pass --model=module:function."
        )
    config = json.loads(text)
    if not (version.decode() if isinstance(version, bytes) else version).startswith("3"):
        return _load_keras2(path, config, trusted)
    # The format names a bare operation, such as one of `preprocess_input`, as if it were a layer.
    # Only a layer's settings say whether it trains.
    for entry in objects_in(config):
        is_step = "inbound_nodes" in entry and "trainable" not in entry["config"]
        if is_step and (module := graph.module_of_operation(entry["class_name"])):
            entry["module"] = module
    with custom_code.loading(config, path, trusted):
        return keras_internals.load_h5(path, config, trusted)


def _load_keras2(path: Path, config: Any, trusted: bool) -> keras.Model:
    from tfdpsc.models.keras2 import load_keras2  # tf_keras takes a second to import

    return load_keras2(path, config, trusted)


def _load_saved_model(folder: Path, trusted: bool) -> keras.Model:
    if not trusted:
        saved_graph.require_harmless(folder)
    metadata = folder / "keras_metadata.pb"
    if metadata.is_file():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        from tfdpsc.models.keras2 import unconvertible

        nodes = SavedMetadata.FromString(metadata.read_bytes()).nodes
        parts = [json.loads(n.metadata) for n in nodes if n.identifier != "_tf_keras_metric"]
        config = [{key: part.get(key) for key in ("class_name", "config")} for part in parts]
        # The graph holds what custom layers and lambdas do, without their Python code.
        if not unconvertible(config) and not custom_code.code_in(config):
            return _load_keras2(folder, config, trusted)
    return saved_graph.load_saved_graph(folder)

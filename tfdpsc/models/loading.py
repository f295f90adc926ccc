"""The loading of a user's model from a file, a function or a config, and of its Python code.

That code runs only if it is trusted. It is remembered, so that the model can be rebuilt.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import math
import sys
import types
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfdpsc import upgrade
from tfdpsc.errors import InputError, refusing
from tfdpsc.models import graph, keras_internals
from tfdpsc.models.keras_internals import is_library_code, layers_in
from tfdpsc.models.layers import registration, saved_graph
from tfdpsc.models.settings import ModelChoice, find_module_file
from tfdpsc.models.stored import objects_in

_RUNS_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "FlaxLayer", "JaxLayer")
_STOCK_PACKAGES = ("keras", "tf_keras", "builtins")
_ALIASES = {"softmax_v2": keras.activations.softmax}  # tf.nn.softmax as an activation

# Classes and functions of models that this process was handed, by (module, name). Those defined
# in a notebook or inside a function cannot be imported again.
_seen: dict[tuple[str, str], Any] = {}
# A saved lambda loses its module's names. These are the usual ones; `remember` adds the real ones.
_lambda_names: dict[str, Any] = {
    "tf": tf,
    "keras": keras,
    "ops": keras.ops,
    "np": np,
    "math": math,
}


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
        loaded = _import_file(file.stem if module.endswith(".py") else module, file)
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
    return load_keras_file(path, trusted)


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
    with guarded(config, path, trusted):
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
        if not unconvertible(config) and not code_in(config):
            return _load_keras2(folder, config, trusted)
    return saved_graph.load_saved_graph(folder)


def code_in(config: Any) -> list[str]:
    """Names the parts of a config that would run code that is neither Keras' nor ours."""
    names = []
    for entry in objects_in(config):
        kind, inner = entry["class_name"], entry.get("config")
        if kind in _RUNS_CODE or _is_user_function(entry) or _is_custom(entry):
            name = inner.get("name") if isinstance(inner, dict) else inner
            names.append(f"{name} ({kind})" if name else kind)
    return [name for name in dict.fromkeys(names) if name != "__lambda__" or len(names) == 1]


def load_keras_file(
    path: Path, trusted: bool, files: Mapping[str, str] | None = None
) -> keras.Model:
    """Loads a .keras file, after reading its config for code.

    Args:
        path: The file.
        trusted: Whether its code may run.
        files: Where its modules were, for those that cannot be imported by name.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
    except (OSError, zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is missing, cut off or not a .keras file. Save it again with model.save()."
        ) from error
    with guarded(config, path, trusted, files):
        return keras.saving.load_model(path, compile=False, safe_mode=not trusted)


@contextlib.contextmanager
def guarded(
    config: Any, path: Path, trusted: bool, files: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Guards a block that loads the model of `config`, and turns its failures into InputErrors."""
    if not trusted and (code := code_in(config)):
        raise InputError(
            f"Loading {path} would run its author's Python code: {', '.join(code)}. Pass "
            "--trust_code if you trust the author."
        )
    registration.register_layers()
    cure = "Save it again as a .keras file, or build it in Python and pass --model=module:function."
    with refusing(f"Cannot load the model in {path}.", cure), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with _deserializing(config, trusted, files or {}):
            yield


def revived(config: dict[str, Any]) -> keras.Model:
    """Builds a new model from the config of one that `remember` has seen."""
    with _deserializing(config, trusted=True, files={}):
        return keras.saving.deserialize_keras_object(config, safe_mode=False)


@contextlib.contextmanager
def _deserializing(config: Any, trusted: bool, files: Mapping[str, str]) -> Iterator[None]:
    """Inside, Keras can rebuild the config, with the user's code in it only if that is trusted."""
    with (
        keras.saving.custom_object_scope(_ALIASES | (_user_code(config, files) if trusted else {})),
        keras_internals.substituting(_revivable),
        keras_internals.lambda_globals(_lambda_names),
        keras_internals.safe_mode(not trusted),
    ):
        yield


def _user_code(config: Any, files: Mapping[str, str]) -> dict[str, Any]:
    """Finds the user's classes and functions that a config names."""
    objects = {}
    for entry in filter(_is_user_function, objects_in(config)):
        for module in sorted(_function_modules(entry) or files):
            if definition := _find(module, entry["config"], files):
                objects[entry["config"]] = definition
    for entry in filter(_is_custom, objects_in(config)):
        is_function = entry["class_name"] == "function"
        registered = entry["config"] if is_function else entry.get("registered_name")
        name = str(registered).rpartition(">")[2] if is_function else entry["class_name"]
        if definition := _find(_module_of(entry), name, files):
            objects[registered or name] = definition
    return objects


def remember(model: keras.Model) -> None:
    """Notes a live model's own classes and functions, so that its config can be rebuilt."""
    for layer in layers_in(model):
        for value in (layer, *vars(layer).values()):
            if isinstance(value, types.FunctionType):
                for key in [key for key in _seen if key[1] == value.__name__]:
                    del _seen[key]  # a config names a function without its module
                _seen[value.__module__, value.__name__] = value
                if value.__name__ == "<lambda>":
                    used = set(value.__code__.co_names) & set(value.__globals__)
                    _lambda_names.update({name: value.__globals__[name] for name in used})
            elif hasattr(value, "get_config"):
                _seen[type(value).__module__, type(value).__name__] = type(value)


def source_files(model: keras.Model) -> dict[str, str]:
    """Gives the file of each of the user's modules that a model needs."""
    config = config_of(model)
    names = {_module_of(entry) for entry in objects_in(config) if _is_custom(entry)}
    names |= _function_modules(config)
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(names)}
    # Importing a script again would run it again.
    return {name: file for name, file in files.items() if file and name != "__main__"}


def config_of(model: keras.Model) -> dict[str, Any]:
    """Serializes a model's architecture, without how it was compiled."""
    with warnings.catch_warnings(), keras_internals.sharing_objects():
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(model)
    for entry in objects_in(config):
        entry.pop("compile_config", None)
    return config


def _import_file(name: str, file: Path) -> types.ModuleType:
    """Imports a module from a file, with its neighbours importable as they are for a script."""
    loaded = sys.modules.get(name)
    if loaded is not None and Path(getattr(loaded, "__file__", None) or "").resolve() == file:
        return loaded
    root = file.parents[name.count(".") + (file.name == "__init__.py")]
    if str(root) not in sys.path:
        sys.path.append(str(root))
    if "." in name:
        return importlib.import_module(name)
    if loaded is not None:
        name = f"{name}_of_user"  # never displace a module of the same name
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise InputError(f"{file} is not a Python module. Give a .py file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_of(entry: dict[str, Any]) -> str:
    """Keras writes no module for a class of the running script, nor for any in old formats."""
    return str(entry.get("module") or ("__main__" if entry.get("registered_name") else "keras"))


def _is_custom(entry: dict[str, Any]) -> bool:
    module = _module_of(entry)
    if module.split(".")[0] in _STOCK_PACKAGES:
        return False
    ours = registration.LAYER_MODULES.get(entry["class_name"])
    return ours is None or module not in (ours, upgrade.first_layer_module(ours))


def _is_user_function(entry: dict[str, Any]) -> bool:
    """Functions are saved by bare name, and activations are the only ones that Keras needs."""
    name = str(entry.get("config"))
    is_stock = hasattr(keras.activations, name) or name in _ALIASES
    return entry["class_name"] == "function" and not is_stock


def _function_modules(config: Any) -> set[str]:
    names = {entry["config"] for entry in filter(_is_user_function, objects_in(config))}
    return {module for module, name in _seen if name in names}


def _find(module: str, name: str, files: Mapping[str, str]) -> Any:
    if (module, name) in _seen:
        return _seen[module, name]
    if module in sys.modules:
        return getattr(sys.modules[module], name, None)
    try:
        known = module in files and Path(files[module]).is_file()
        file = Path(files[module]) if known else find_module_file(module)
    except InputError:
        return None  # it may be registered all the same; if not, Keras names what is missing
    return getattr(_import_file(module, file), name, None)


def _revivable(kind: Any) -> Any:
    """Gives a stand-in for a layer class that may need one, and anything else as it is."""
    if kind is keras.layers.RandomShear:
        return types.SimpleNamespace(from_config=functools.partial(_mended, kind, _as_shear_takes))
    is_layer = inspect.isclass(kind) and issubclass(kind, keras.Layer)
    if not is_layer or is_library_code(kind) or not is_library_code(kind.from_config):
        return kind
    if kind.call is keras.Sequential.call and not _takes_any_keyword(kind):
        return keras.Sequential  # The config lists the layers that the constructor would add again.
    return types.SimpleNamespace(from_config=functools.partial(_user_layer, kind))


def _user_layer(kind: Any, config: dict[str, Any]) -> keras.Layer:
    """Rebuilds a layer that may have no `**kwargs` in its constructor, or no `build`.

    The Keras examples are written that way, but Keras cannot always load them. It puts `trainable`
    and `dtype` into every config and passes all of it to the constructor. And it marks a layer
    without a `build` as built while its sublayers have no weights yet.
    """
    if _takes_any_keyword(kind) or "input_layers" in config:  # A graph needs no constructor.
        layer = kind.from_config(config)
    else:
        names = inspect.signature(kind.__init__).parameters
        layer = _mended(kind, lambda whole: {k: v for k, v in whole.items() if k in names}, config)
        if not config.get("trainable", True):
            layer.trainable = False
    if kind.build is keras.Layer.build and is_library_code(kind.build_from_config):
        # A model is built by calling it, which builds its sublayers.
        layer.build_from_config = functools.partial(keras.Model.build_from_config, layer)
    return layer


def _mended(kind: Any, mend: Callable[[Any], Any], config: dict[str, Any]) -> keras.Layer:
    """Makes a layer from a mended config. What it saves is mended too, so plain Keras loads it."""
    layer = kind.from_config(mend(config))
    whole = layer.get_config
    # `wraps` keeps the mark by which Keras knows to list the constructor's arguments itself.
    layer.get_config = functools.wraps(whole)(lambda: mend(whole()))
    return layer


def _as_shear_takes(config: dict[str, Any]) -> dict[str, Any]:
    """RandomShear's config gives a factor f as (−f, f), which its constructor refuses."""
    spans = {key: keras.tree.flatten(config[key]) for key in ("x_factor", "y_factor")}
    return config | {key: span[1] for key, span in spans.items() if span[0] < 0}


def _takes_any_keyword(kind: Any) -> bool:
    return inspect.getfullargspec(kind.__init__).varkw is not None

"""Decides when a model's own Python code may run, and finds that code again."""

import contextlib
import dataclasses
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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.errors import InputError, cause_of
from tfdpsc.models import keras_internals
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.layers import registration
from tfdpsc.models.settings import find_module_file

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


def entries(config: Any) -> Iterator[dict[str, Any]]:
    """Yields every serialized object in a config, outermost first."""
    if isinstance(config, dict):
        if isinstance(config.get("class_name"), str):
            yield config
        config = [value for key, value in config.items() if key != "compile_config"]
    if isinstance(config, list | tuple):
        for value in config:
            yield from entries(value)


def code_in(config: Any) -> list[str]:
    """Names the parts of a config that would run code that is neither Keras' nor ours."""
    found = []
    for entry in entries(config):
        kind, inner = entry["class_name"], entry.get("config")
        if kind in _RUNS_CODE or _is_own_function(entry) or _is_custom(entry):
            name = inner.get("name") if isinstance(inner, dict) else inner
            found.append(f"{name} ({kind})" if name else kind)
    return [name for name in dict.fromkeys(found) if name != "__lambda__" or len(found) == 1]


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
    with loading(config, path, trusted, files):
        return keras.saving.load_model(path, compile=False, safe_mode=not trusted)


@contextlib.contextmanager
def loading(
    config: Any, path: Path, trusted: bool, files: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Guards a block that loads the model of `config`, and turns its failures into InputErrors."""
    if not trusted and (found := code_in(config)):
        raise InputError(
            f"Loading {path} would run its author's Python code: {', '.join(found)}. Pass "
            "--trust_code if you trust the author."
        )
    registration.register_layers()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            guard = available(config, files) if trusted else keras_internals.safe_mode(True)
            reviving = keras_internals.substituting(revivable)
            with keras.saving.custom_object_scope(_ALIASES), reviving, guard:
                yield
    except InputError:
        raise
    except Exception as error:  # Keras raises many kinds, and so does the user's code
        raise InputError(
            f"Cannot load the model in {path}. {cause_of(error)} Save it again as a .keras file, "
            "or build it in Python and pass --model=module:function."
        ) from error


@contextlib.contextmanager
def available(config: Any, files: Mapping[str, str] | None = None) -> Iterator[None]:
    """Lets Keras find the trusted classes, functions and lambdas that a config names."""
    objects = dict(_ALIASES)
    for entry in filter(_is_own_function, entries(config)):
        for module in sorted(_function_modules(entry) or files or ()):
            if found := _find(module, entry["config"], files or {}):
                objects[entry["config"]] = found
    for entry in filter(_is_custom, entries(config)):
        is_function = entry["class_name"] == "function"
        registered = entry["config"] if is_function else entry.get("registered_name")
        name = str(registered).rpartition(">")[2] if is_function else entry["class_name"]
        if found := _find(_module_of(entry), name, files or {}):
            objects[registered or name] = found
    with (
        keras.saving.custom_object_scope(objects),
        keras_internals.lambda_globals(_lambda_names),
        keras_internals.safe_mode(False),
    ):
        yield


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
    names = {_module_of(entry) for entry in entries(config) if _is_custom(entry)}
    names |= _function_modules(config)
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(names)}
    # Importing a script again would run it again.
    return {name: file for name, file in files.items() if file and name != "__main__"}


def config_of(model: keras.Model) -> dict[str, Any]:
    """Serializes a model's architecture, without how it was compiled."""
    with warnings.catch_warnings(), keras_internals.sharing_objects():
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(model)
    for entry in entries(config):
        entry.pop("compile_config", None)
    return config


def import_file(name: str, file: Path) -> types.ModuleType:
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
    own = registration.LAYER_MODULES.get(entry["class_name"])
    return own is None or module not in (own, registration.as_first_released(own))


def _is_own_function(entry: dict[str, Any]) -> bool:
    """Functions are saved by bare name, and activations are the only ones that Keras needs."""
    name = str(entry.get("config"))
    is_stock = hasattr(keras.activations, name) or name in _ALIASES
    return entry["class_name"] == "function" and not is_stock


def _function_modules(config: Any) -> set[str]:
    names = {entry["config"] for entry in filter(_is_own_function, entries(config))}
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
    return getattr(import_file(module, file), name, None)


def revivable(found: Any) -> Any:
    """Gives a stand-in for a layer class that may need one, and anything else as it is."""
    if found is keras.layers.RandomShear:
        return _ShearReviver
    is_layer = inspect.isclass(found) and issubclass(found, keras.Layer)
    if not is_layer or _is_stock(found) or not _is_stock(found.from_config):
        return found
    if found.call is keras.Sequential.call and not _takes_any_keyword(found):
        return keras.Sequential  # The config lists the layers that the constructor would add again.
    return _Reviver(found)


@dataclasses.dataclass(frozen=True)
class _Reviver:
    kind: Any

    def from_config(self, config: dict[str, Any]) -> keras.Layer:
        # Keras rebuilds a graph without the constructor.
        if _takes_any_keyword(self.kind) or "input_layers" in config:
            layer = self.kind.from_config(config)
        else:
            layer = self.kind.from_config(self._accepted(config))
            if not config.get("trainable", True):
                layer.trainable = False
            whole = layer.get_config
            # What is saved from here on loads in plain Keras too. `wraps` keeps the mark by which
            # Keras knows that it has to list the constructor's arguments itself.
            layer.get_config = functools.wraps(whole)(lambda: self._accepted(whole()))
        if self.kind.build is keras.Layer.build and _is_stock(self.kind.build_from_config):
            # A model is built by calling it, which builds its sublayers.
            layer.build_from_config = functools.partial(keras.Model.build_from_config, layer)
        return layer

    def _accepted(self, config: dict[str, Any]) -> dict[str, Any]:
        names = inspect.signature(self.kind.__init__).parameters
        return {key: value for key, value in config.items() if key in names}


class _ShearReviver:
    """RandomShear's config gives a factor f as (−f, f), which its constructor refuses."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        layer = keras.layers.RandomShear.from_config(cls._accepted(config))
        whole = layer.get_config
        layer.get_config = lambda: cls._accepted(whole())
        return layer

    @staticmethod
    def _accepted(config: dict[str, Any]) -> dict[str, Any]:
        spans = {key: keras.tree.flatten(config[key]) for key in ("x_factor", "y_factor")}
        return config | {key: span[1] for key, span in spans.items() if span[0] < 0}


def _is_stock(code: Any) -> bool:
    return str(code.__module__).startswith(("keras.", "keras_hub.", "tfdpsc."))


def _takes_any_keyword(kind: Any) -> bool:
    return inspect.getfullargspec(kind.__init__).varkw is not None

"""A user's model: loaded from a file or a function, and copied with or without what it learned.

Its Python code runs only if it is trusted, and is remembered, so that the model can be rebuilt.
"""

import functools
import importlib.util
import inspect
import json
import math
import sys
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf

from tfdpsc import upgrade
from tfdpsc.errors import InputError, refusing, tolerating_errors
from tfdpsc.models import graph, keras_internals, probing
from tfdpsc.models.keras_internals import config_of, direct_variables, is_library_code, layers_in
from tfdpsc.models.layers import registration, saved_graph
from tfdpsc.models.settings import ModelChoice, find_module_file
from tfdpsc.models.stored import objects_in

_RUNS_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "FlaxLayer", "JaxLayer")
_STOCK_PACKAGES = ("keras", "tf_keras", "builtins")
_ALIASES = {"softmax_v2": keras.activations.softmax}  # tf.nn.softmax as an activation
_OTHER_PRECISIONS = ("mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")
VALUE_LOOKUPS = (keras.layers.StringLookup, keras.layers.IntegerLookup)
LOOKUPS = (*VALUE_LOOKUPS, keras.layers.TextVectorization)
# The layers that Keras's `adapt` fills from data.
ADAPTABLE = (keras.layers.Normalization, keras.layers.Discretization, *LOOKUPS)

# Classes and functions of models that this process was handed: those of a notebook or a function
# cannot be imported again. A class goes by (module, name), and a function by its name alone.
_seen: dict[Any, Any] = {}
# A saved lambda loses its module's names. These are the usual ones; `_remember` adds others.
_lambda_names = {"tf": tf, "keras": keras, "ops": keras.ops, "np": np, "math": math}


@keras_internals.fresh_names()
def load(choice: ModelChoice) -> keras.Model:
    """Loads the chosen file, or calls the chosen function."""
    with keras_internals.seeded(choice.seed):
        if choice.source() == "file":
            return load_file(Path(str(choice.model)).expanduser(), choice.trust_code)
        return require_keras_model(call(str(choice.model)), f"What {choice.model} returns")


def call(reference: str) -> Any:
    """Runs `module:function` or `file.py:function`, which takes no arguments."""
    module, _, name = reference.rpartition(":")
    file = find_module_file(module)
    cure = "It must name a function that takes no arguments and returns a Keras model."
    with refusing(f"--model={reference} failed.", cure):
        return getattr(_import_file(file.stem if module.endswith(".py") else module, file), name)()


def require_keras_model(model: Any, what: str = "The model") -> keras.Model:
    """Returns a Keras 3 model, and refuses anything else."""
    if not isinstance(model, keras.Model):
        raise InputError(
            f"{what} must be a Keras 3 model, but is a {type(model)}. Build it with `import "
            "keras`, or save a Keras 2 model to a file and pass that."
        )
    return model


def load_file(path: Path, trusted: bool, files: Mapping[str, str] | None = None) -> keras.Model:
    """Loads a .keras file, a .h5 file or a SavedModel, after reading its config for code.

    Args:
        path: The file or folder. Its content tells the format.
        trusted: Whether its code may run.
        files: Where its modules were, for those that cannot be imported by name.
    """
    path = path.parent if path.name == "saved_model.pb" else path
    cure = (
        "It must be a whole .keras file, .h5 file or SavedModel, and not weights alone. Save it "
        "again with model.save(), or build it in Python and pass --model=module:function."
    )
    with refusing(f"Cannot load the model in {path}.", cure), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (path / "saved_model.pb").is_file():
            if not trusted:
                saved_graph.require_harmless(path)
            config, version = _saved_layers(path), "2"
            if config is None:
                return saved_graph.load_saved_graph(path)
        else:
            config, version = _config_and_version(path)
        if not trusted and (code := code_in(config)):
            raise InputError(
                f"Loading {path} would run its author's Python code: {', '.join(code)}. Pass "
                "--trust_code if you trust the author."
            )
        with _deserializing(config, trusted, files or {}):
            if version < "3":
                from tfdpsc.models import keras2  # tf_keras takes a second to import

                return keras2.load(path, config, trusted)
            if h5py.is_hdf5(path):
                return keras_internals.load_h5(path, config, trusted)
            return keras.saving.load_model(path, compile=False, safe_mode=not trusted)


def _config_and_version(path: Path) -> tuple[Any, str]:
    """Reads a file's config, and the version of Keras that wrote it."""
    if h5py.is_hdf5(path):
        if path.suffix == ".keras" and zipfile.is_zipfile(path):  # Keras 2 would load the latter.
            raise ValueError("It is both HDF5 and a zip archive")
        with h5py.File(path, "r") as file:
            config, version = file.attrs["model_config"], file.attrs.get("keras_version", "2")
    else:
        with zipfile.ZipFile(path) as archive:
            config = archive.read("config.json")
            version = json.loads(archive.read("metadata.json"))["keras_version"]
    return json.loads(config), tf.compat.as_str(version)


def _saved_layers(folder: Path) -> Any:
    """Returns the configs of a SavedModel's Keras 2 layers, if it can be rebuilt from those.

    Otherwise its graph serves, which holds what custom layers and lambdas do without their code.
    """
    if not (metadata := folder / "keras_metadata.pb").is_file():
        return None
    from tfdpsc.models import keras2

    config = keras2.saved_config(metadata)
    return None if keras2.unconvertible(config) or code_in(config) else config


def code_in(config: Any) -> list[str]:
    """Names the parts of a config that would run code that is neither Keras' nor ours."""
    names = []
    for entry in objects_in(config):
        kind, inner = entry["class_name"], entry.get("config")
        if kind in _RUNS_CODE or _is_users(entry):
            name = inner.get("name") if isinstance(inner, dict) else inner
            names.append(f"{name} ({kind})" if name else kind)
    return list(dict.fromkeys(names))


def _revived(config: dict[str, Any]) -> keras.Model:
    """Builds a new model from the config of one that `_remember` has seen."""
    with _deserializing(config, trusted=True, files={}):
        return keras.saving.deserialize_keras_object(config, safe_mode=False)


def _deserializing(config: Any, trusted: bool, files: Mapping[str, str]) -> Any:
    """Inside, Keras can rebuild the config, with the user's code in it only if that is trusted."""
    registration.register_layers()
    objects = _ALIASES | (_user_code(config, files) if trusted else {})
    return keras_internals.deserializing(objects, _lambda_names, _revivable, trusted)


def _remember(model: keras.Model) -> None:
    """Notes a live model's own classes and functions, so that its config can be rebuilt."""
    for layer in layers_in(model):
        for value in (layer, *vars(layer).values()):
            if isinstance(value, types.FunctionType):
                _seen[value.__name__] = value
                if value.__name__ == "<lambda>":
                    used = set(value.__code__.co_names) & set(value.__globals__)
                    _lambda_names.update({name: value.__globals__[name] for name in used})
            elif hasattr(value, "get_config"):
                _seen[type(value).__module__, type(value).__name__] = type(value)


def source_files(model: keras.Model) -> dict[str, str]:
    """Gives the file of each of the user's modules that a model needs."""
    entries = filter(_is_users, objects_in(config_of(model)))
    names = {getattr(_seen.get(str(e["config"])), "__module__", _module_of(e)) for e in entries}
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in sorted(names)}
    # Importing a script again would run it again.
    return {name: file for name, file in files.items() if file and name != "__main__"}


def _user_code(config: Any, files: Mapping[str, str]) -> dict[str, Any]:
    """Finds the user's classes and functions, by the names under which a config has them."""
    objects = {}
    for entry in filter(_is_users, objects_in(config)):
        module, name = _module_of(entry), entry["class_name"]
        if name == "function":  # A config may name one without its module.
            key, name = entry["config"], entry["config"].rpartition(">")[2]
            seen, modules = _seen.get(name), sorted(files) if module == "builtins" else [module]
        else:
            key = entry.get("registered_name") or name
            seen, modules = _seen.get((module, name)), [module]
        found = (getattr(_module(each, files), name, None) for each in modules)
        if definition := seen or next(filter(None, found), None):
            objects[key] = definition
    return objects


def _module(name: str, files: Mapping[str, str]) -> types.ModuleType | None:
    if name in sys.modules:
        return sys.modules[name]
    try:
        is_known = name in files and Path(files[name]).is_file()
        file = Path(files[name]) if is_known else find_module_file(name)
    except InputError:
        return None  # Its classes may be registered all the same. If not, Keras names them.
    return _import_file(name, file)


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
    spec: Any = importlib.util.spec_from_file_location(name, file)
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


def _is_users(entry: dict[str, Any]) -> bool:
    """Whether a serialized class or function is neither Keras's nor ours."""
    module, name = _module_of(entry), str(entry.get("config"))
    if module.split(".")[0] in _STOCK_PACKAGES:
        # Functions are saved by bare name, and activations are the only ones that Keras needs.
        is_activation = hasattr(keras.activations, name) or name in _ALIASES
        return entry["class_name"] == "function" and not is_activation
    ours = registration.LAYER_MODULES.get(entry["class_name"])
    return ours is None or module not in (ours, upgrade.first_layer_module(ours))


def _revivable(kind: Any) -> Any:
    """Gives a stand-in for a layer class that may need one, and anything else as it is."""
    is_users = inspect.isclass(kind) and issubclass(kind, keras.Layer) and not is_library_code(kind)
    if not (kind is keras.layers.RandomShear or (is_users and is_library_code(kind.from_config))):
        return kind
    if kind.call is keras.Sequential.call and not inspect.getfullargspec(kind.__init__).varkw:
        return keras.Sequential  # The config lists the layers that the constructor would add again.
    return types.SimpleNamespace(from_config=functools.partial(_revived_layer, kind))


def _revived_layer(kind: Any, config: dict[str, Any]) -> keras.Layer:
    """Rebuilds a layer that Keras could not, such as those of the Keras examples."""
    layer = kind.from_config(_accepted(kind, config))
    if layer.trainable and not config.get("trainable", True):
        layer.trainable = False
    # What it saves is mended too, so plain Keras loads it. `wraps` keeps the mark by which Keras
    # knows to list the constructor's arguments itself.
    whole = layer.get_config
    layer.get_config = functools.wraps(whole)(lambda: _accepted(kind, whole()))
    has_no_build = kind.build is keras.Layer.build and is_library_code(kind.build_from_config)
    if has_no_build and not is_library_code(kind):
        # Keras would leave its sublayers with no weights. A model is built by calling it.
        layer.build_from_config = functools.partial(keras.Model.build_from_config, layer)
    return layer


def _accepted(kind: Any, config: dict[str, Any]) -> dict[str, Any]:
    """Mends a config for the class's constructor."""
    if kind is keras.layers.RandomShear:  # It writes a factor f as (−f, f), and refuses that.
        spans = {key: keras.tree.flatten(config[key]) for key in ("x_factor", "y_factor")}
        return config | {key: span[1] for key, span in spans.items() if span[0] < 0}
    if inspect.getfullargspec(kind.__init__).varkw or "input_layers" in config:
        return config  # A graph needs no constructor.
    # Keras puts `trainable` and `dtype` into every config.
    names = inspect.signature(kind.__init__).parameters
    return {key: value for key, value in config.items() if key in names}


def copy_model(model: keras.Model, inputs: Any, reset: bool) -> keras.Model:
    """Makes an uncompiled float32 copy, and checks that it predicts the same.

    Args:
        model: Left as it is. It need not be built.
        inputs: Symbolic inputs to build the copy for.
        reset: Whether to draw new weights, forget adapted statistics and unfreeze all layers.
    """
    model = graph.as_stock_graph(model)
    _require_public_state(model, reset)
    _remember(model)
    with refusing(
        f"Cannot rebuild the model {model.name} from its config for rows of this shape.",
        "Check its input shape, and give each class of your own a get_config() that returns all "
        "its constructor's arguments.",
    ):
        config = config_of(model)
        tolerance = 5e-2 if _to_float32(config) else 1e-3
        for entry in objects_in(config) if reset else ():
            if entry["class_name"] == "Normalization":
                entry["config"].update(mean=None, variance=None)
        copy = _revived(config)
        _copy_vocabularies(model, copy)
        if graph.inputs_of(copy) is None:
            copy(probing.probe_rows(inputs, 2))
        # Even an unbuilt model may hold pretrained parts.
        if not reset and (model.built or any(layer.weights for layer in layers_in(model))):
            _copy_state(model, copy)
        if not reset and model.built and _predicts_differently(model, copy, inputs, tolerance):
            raise ValueError("The copy predicts differently")
    for layer in layers_in(copy) if reset else ():
        if not layer.trainable and not isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = True  # frozen random weights would be of no use
    return copy


def with_fresh_layers(model: keras.Model) -> list[tuple[keras.Layer, keras.Layer]]:
    """Pairs each layer with one that is newly built from its config. `copy_model` comes first."""
    model = graph.as_stock_graph(model)
    return list(zip(_layers(model), _layers(_revived(config_of(model))), strict=False))


def trainable_flags(model: keras.Model) -> list[list[bool]]:
    """Says which layers and weights train. A config omits those inside custom layers."""
    return [[bool(x.trainable) for x in group] for group in (_layers(model), model.weights)]


def set_trainable_flags(model: keras.Model, flags: list[list[bool]]) -> None:
    """Restores `trainable_flags`. Parents come first, as they overwrite their children."""
    for group, values in zip((_layers(model), model.weights), flags, strict=True):
        for each, value in zip(group, values, strict=False):
            if each.trainable != value:
                each.trainable = value


def _layers(model: keras.Layer) -> list[keras.Layer]:
    return [x for x in layers_in(model) if not isinstance(x, keras.layers.InputLayer)]


def _copy_state(model: keras.Model, copy: keras.Model) -> None:
    for old, new in zip(_layers(model), _layers(copy), strict=False):
        if new.trainable != old.trainable:
            new.trainable = old.trainable
        if weights := direct_variables(old):  # Other numbers or shapes of them raise.
            for source, target in zip(weights, direct_variables(new), strict=True):
                target.assign(keras.ops.cast(source.value, target.dtype))
                target.trainable = source.trainable
        if isinstance(old, keras.layers.Normalization) and old.built:
            new.finalize_state()


def _copy_vocabularies(model: keras.Model, copy: keras.Model) -> None:
    """What `adapt` found is not in a config. Even a model that is not built may hold it."""
    lookups = (keras_internals.layers_of_type(each, VALUE_LOOKUPS) for each in (model, copy))
    for old, new in zip(*lookups, strict=False):
        if not keras_internals.has_vocabulary_in_config(old):
            weights = old.idf_weights.numpy() if old.output_mode == "tf_idf" else None
            new.set_vocabulary(old.get_vocabulary(), idf_weights=weights)


def _predicts_differently(
    model: keras.Model, copy: keras.Model, inputs: Any, tolerance: float
) -> bool:
    """Whether the copy differs from a model that agrees with itself."""
    rows = probing.probe_rows(inputs, keras.tree.flatten(inputs)[0].shape[0] or 4)
    outputs = (keras.tree.flatten(probing.run(each, rows))[0] for each in (model, copy, model))
    with tolerating_errors():  # The safety check comes next, and reports a failure with its cause.
        expected = next(outputs)
        if not probing.agree(next(outputs), expected, tolerance):
            is_stateful = any(getattr(layer, "stateful", False) for layer in _layers(model))
            return probing.agree(next(outputs), expected) and not is_stateful
    return False


def _to_float32(config: dict[str, Any]) -> bool:
    """Clipping and noise are in float32. Says whether anything was in another precision."""
    changed = False
    for entry in objects_in(config):
        settings = entry.get("config")
        key = "name" if entry["class_name"].endswith("DTypePolicy") else "dtype"
        if isinstance(settings, dict) and settings.get(key) in _OTHER_PRECISIONS:
            settings[key], changed = "float32", True
    return changed


def _require_public_state(model: keras.Model, reset: bool) -> None:
    """Refuses a lookup that is yet to be adapted, and what a reset would leave behind."""
    kept = []
    for layer in _layers(model):
        constants = [v for v in vars(layer).values() if isinstance(v, keras.initializers.Constant)]
        if isinstance(layer, (*LOOKUPS, keras.layers.Discretization)):
            kept.append(f"{layer.name} holds a vocabulary or bins")
        elif any(np.size(constant.value) > 1 for constant in constants):
            kept.append(f"{layer.name} starts from stored values")
        elif type(layer).__name__ in ("TableEncoder", "SavedGraph"):
            kept.append(f"{layer.name} cannot be drawn anew")
    if reset and kept:
        raise InputError(
            "--weights=reset cannot clear all that this model may have learned: "
            f"{'; '.join(kept)}. Remove or replace those layers (Hashing needs no "
            "vocabulary), or pass --weights=public if no private data went into the model."
        )
    for layer in keras_internals.layers_of_type(model, LOOKUPS):
        if not layer.get_vocabulary(include_special_tokens=False):
            raise InputError(
                f"The layer {layer.name} has no vocabulary. A vocabulary is shipped, so give it a "
                "public one, or leave the layer out: the inputs are then encoded privately."
            )

"""The private parts of Keras that we use: layers, seeds, patches, optimizers and saving.

Each private name is reached from here alone, so a new version of Keras is met in one place.
"""

import contextlib
import functools
import io
import json
import random
import secrets
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import h5py
import keras
from keras.src.backend.common import global_state
from keras.src.legacy.saving import legacy_h5_format
from keras.src.random import seed_generator
from keras.src.saving import saving_lib, serialization_lib
from keras.src.utils import python_utils

from tfdpsc.models import graph
from tfdpsc.models.stored import objects_in
from tfdpsc.runtime import replaced


def layers_in(model: keras.Layer) -> list[Any]:
    """Lists the model or layer itself, and then every layer inside it at any depth, once each."""
    return list(model._flatten_layers())


def layers_of_type(model: keras.Layer, kinds: type | tuple[type, ...]) -> list[Any]:
    """Lists those of `layers_in` that are instances of these classes."""
    return [layer for layer in layers_in(model) if isinstance(layer, kinds)]


def operations_in(model: keras.Layer) -> list[Any]:
    """Lists `layers_in`, together with the `keras.ops` operations of its functional models."""
    parts = (x for layer in layers_in(model) for x in (layer, *getattr(layer, "_operations", ())))
    return list(dict.fromkeys(parts))


def direct_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Lists the layer's variables, trained or not, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def seed_generators(model: keras.Layer) -> list[keras.random.SeedGenerator]:
    """Lists the generators from which Dropout and its kin draw, at any depth."""
    return [generator for layer in layers_in(model) for generator in layer._seed_generators]


def is_library_code(code: Any) -> bool:
    """Whether a class or function is from Keras, keras-hub or this package."""
    return str(code.__module__).startswith(("keras.", "keras_hub.", "tfdpsc."))


def takes_training_argument(layer: keras.Layer) -> bool:
    """Whether the layer's `call` is told if it runs in training."""
    return bool(layer._call_has_training_arg)


def has_vocabulary_in_config(lookup: keras.Layer) -> bool:
    """Whether a lookup layer's vocabulary came from its constructor, and so is in its config."""
    return bool(lookup._has_input_vocabulary)


def linear_twin(dense: keras.layers.Dense) -> keras.Layer:
    """Makes a Dense layer on the very same variables, with no activation."""
    twin = keras.layers.Dense(
        dense.units, use_bias=dense.use_bias, name=dense.name, trainable=dense.trainable
    )
    twin._kernel, twin.bias, twin.built = dense._kernel, dense.bias, True
    return twin


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Fixes the initial weights of layers made inside. None draws them afresh.

    Keras seeds each initializer from Python's generator, which is put back afterwards.
    """
    state = random.getstate()
    random.seed(None if seed is None else int(seed))
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Has Keras name the layers made inside as a new process would, and puts its counters back."""
    counters = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counters)


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """Lists the variables from which Dropout and its kin draw."""
    return [generator.state for generator in seed_generators(layer)]


def global_seed_state() -> keras.Variable:
    """Gives the variable from which `keras.random` draws when it is given no seed."""
    return seed_generator.global_seed_generator().state


def refresh_masks(layer: keras.Layer) -> None:
    """Makes dropout masks differ between layers, models and loads, whatever seed was set."""
    for state in seed_states(layer):
        state.assign([secrets.randbits(31), 0])


@contextlib.contextmanager
def patched(
    layers: Iterable[Any], hook: Callable[..., Any], method: str = "call"
) -> Iterator[None]:
    """Inside, each layer's method runs `hook(layer, the method as it was, *args, **kwargs)`.

    Only these objects change, not their classes. Patches nest, and are undone on any exit.
    """
    before = [(layer, vars(layer).get(method)) for layer in layers]
    for layer, _ in before:
        # Not `setattr`: Keras would track the value as part of the layer's state.
        vars(layer)[method] = functools.partial(hook, layer, getattr(layer, method))
    try:
        yield
    finally:
        for layer, earlier in reversed(before):
            vars(layer).pop(method, None)
            if earlier is not None:
                vars(layer)[method] = earlier


def stock_layers(model: keras.Layer, classes: Collection[type], method: str = "call") -> list[Any]:
    """Lists the layers whose method is known: of exactly these classes, and not yet patched."""
    return [x for x in layers_in(model) if type(x) in classes and method not in vars(x)]


def schedule_of(optimizer: Any) -> Any:
    """Gives the schedule or the function itself, of which the config has only a description."""
    return optimizer._learning_rate


def undecayed_in(optimizer: Any) -> tuple[bool, str | None]:
    """Says if weight decay skips certain variables, and gives the pattern of names it skips."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return bool(getattr(optimizer, "_exclude_from_weight_decay", None)), pattern and pattern.pattern


def config_of(model: keras.Model) -> dict[str, Any]:
    """Serializes a model without how it was compiled. A layer that is used twice is one object."""
    with warnings.catch_warnings(), serialization_lib.ObjectSharingScope():
        warnings.simplefilter("ignore")
        config = keras.saving.serialize_keras_object(model)
    for entry in objects_in(config):
        entry.pop("compile_config", None)
    return config


@contextlib.contextmanager
def deserializing(
    objects: dict[str, Any], names: dict[str, Any], swap: Callable[[Any], Any], trusted: bool
) -> Iterator[None]:
    """Steers all of Keras's loaders inside, whatever each one's own defaults are.

    Args:
        objects: Custom classes and functions.
        names: The global names of each lambda.
        swap: Is given each class or function that Keras finds, and gives the one to use.
        trusted: Whether lambdas are allowed.
    """
    find, load = serialization_lib._retrieve_class_or_fn, python_utils.func_load
    with (
        keras.saving.custom_object_scope(objects),
        serialization_lib.SafeModeScope(not trusted),
        replaced(serialization_lib, _retrieve_class_or_fn=lambda *a, **k: swap(find(*a, **k))),
        replaced(python_utils, func_load=lambda *a, **k: load(*a, **{**k, "globs": names})),
    ):
        yield


def load_h5(path: Path, config: dict[str, Any], trusted: bool) -> keras.Model:
    """Loads a Keras 3 model in HDF5, whose config this is."""
    # The format names a bare operation, such as one of `preprocess_input`, as if it were a layer.
    # Only a layer's settings say whether it trains.
    for entry in objects_in(config):
        is_step = "inbound_nodes" in entry and "trainable" not in entry["config"]
        if is_step and (module := graph.module_of_operation(entry["class_name"])):
            entry["module"] = module
    # This loader decodes the `...` of a slice, and then does not know it for a plain value.
    knowing = replaced(serialization_lib, PLAIN_TYPES=(*serialization_lib.PLAIN_TYPES, type(...)))
    with h5py.File(io.BytesIO(path.read_bytes()), "r+") as copy, knowing:
        copy.attrs["model_config"] = json.dumps(config)
        return legacy_h5_format.load_model_from_hdf5(copy, compile=False, safe_mode=not trusted)


def quick_weights() -> contextlib.AbstractContextManager[None]:
    """Inside, saving and loading pass over inputs, which have no weights and may be hundreds."""

    def skipping(visit: Callable[..., None], saveable: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(saveable, keras.layers.InputLayer):
            visit(saveable, *args, **kwargs)

    return replaced(
        saving_lib,
        _save_state=functools.partial(skipping, saving_lib._save_state),
        _load_state=functools.partial(skipping, saving_lib._load_state),
        get_attr_skipset=functools.cache(saving_lib.get_attr_skipset),  # Its own cache never hits.
    )


def save_model(model: keras.Model, file: IO[bytes]) -> None:
    """Writes a .keras archive to an open file."""
    with quick_weights(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about lambdas, which the user has trusted
        saving_lib.save_model(model, file)

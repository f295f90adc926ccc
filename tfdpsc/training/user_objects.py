"""A user's own loss or Keras optimizer: its hash, and what makes the optimizer anew.

The optimizer sees only noised gradients, so it changes no guarantee.
"""

import contextlib
import dis
import functools
import hashlib
import numbers
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from tfdpsc.errors import InputError, refusing
from tfdpsc.models.keras_internals import schedule_of, undecayed_in
from tfdpsc.training.settings import ObjectSetting

_UNSUPPORTED = {
    "use_ema": "the model is its last checkpoint. Use a falling learning rate, which averages too",
    "gradient_accumulation_steps": "a batch of any size fits in memory. Raise batch_size",
}
# Their code is known by its name, so that an upgrade does not make a finished run train again.
_LIBRARIES = ("builtins", "keras", "numpy", "tensorflow")


def as_options(optimizer: Any) -> dict[str, Any]:
    """Returns the training settings that stand for a Keras optimizer, or for its name.

    A constant rate becomes `learning_rate`, so that `schedule` and a search can vary it.
    """
    with contextlib.suppress(ValueError, TypeError):
        optimizer = keras.optimizers.get(optimizer)
    # `compile` wraps an optimizer so under mixed precision. Here the loss is never scaled.
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not isinstance(optimizer, keras.Optimizer):
        raise InputError(
            f"optimizer must be a Keras optimizer, as in keras.optimizers.AdamW(0.01), or the "
            f"name of one, but is {optimizer!r}."
        )
    with refusing("The optimizer cannot be described:", "Give its schedule a get_config method."):
        config = optimizer.get_config()
    skips_variables, undecayed = undecayed_in(optimizer)
    for name, reason in _UNSUPPORTED.items():
        if config.get(name):
            raise InputError(f"The optimizer sets {name}, which is not offered, as {reason}.")
    if skips_variables or "learning_rate" not in config:  # As MultiOptimizer has none.
        raise InputError(
            "The optimizer singles out variables, but a copy of the model is trained. Give one "
            "optimizer for all the weights, freeze the layers that are not to train, and spare "
            "others decay by name: exclude_from_weight_decay(var_names=[...])."
        )
    del config["name"]
    options = {"momentum": config.get("momentum", config.get("beta_1", 0.0))}
    if isinstance(rate := config.pop("learning_rate"), float):
        # Keras holds the rate in float32, and would make 0.1 into 0.10000000149.
        options["learning_rate"], config["learning_rate"] = float(f"{rate:.7g}"), 0.0
    else:
        config["learning_rate"] = schedule_of(optimizer)
    blueprint = types.SimpleNamespace(kind=type(optimizer), config=config, undecayed=undecayed)
    digest = digest_of(vars(blueprint))
    return {**options, "optimizer": ObjectSetting.of(blueprint.kind.__name__, digest, blueprint)}


def digest_of(value: Any) -> str:
    """Returns a hash that follows functions into their defaults, closures and globals."""
    return hashlib.sha256(repr(_described(value, ())).encode()).hexdigest()


def _described(value: Any, parents: tuple[int, ...]) -> Any:
    if value is None or isinstance(value, str | bytes | numbers.Number):
        return str(value)
    if id(value) in parents:
        return "itself"
    inner = functools.partial(_described, parents=(*parents, id(value)))
    match value:
        case types.ModuleType():
            return value.__name__
        case Mapping():
            return sorted((str(key), inner(item)) for key, item in value.items())
        case list() | tuple():
            return [inner(item) for item in value]
        case set() | frozenset():
            return sorted(repr(inner(item)) for item in value)
        case types.CodeType():
            return [value.co_code, inner(value.co_consts), value.co_names]
        case functools.partial():
            return inner([value.func, value.args, value.keywords])
        case types.MethodType():
            return inner([value.__func__, value.__self__])
        case types.FunctionType() | types.BuiltinFunctionType() | type() if _is_stock(value):
            return value.__qualname__
        case types.FunctionType():
            names = _names_in(value.__code__) & value.__globals__.keys()
            used = {name: value.__globals__[name] for name in names}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return inner([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used])
        case type():
            methods = {k: v for k, v in vars(value).items() if k[:2] != "__" or callable(v)}
            return inner([value.__bases__, methods])
    if hasattr(value, "__wrapped__"):  # As `tf.function` and `staticmethod` have.
        return inner(value.__wrapped__)
    if hasattr(value, "__array__"):
        return inner(np.asarray(value).tolist())
    fields = getattr(value, "__dict__", {})
    if _is_stock(type(value)):
        fields = value.get_config() if hasattr(value, "get_config") else {}
    # Keras numbers the names that it makes up.
    return inner([type(value), {key: item for key, item in fields.items() if key != "name"}])


def _is_stock(definition: Any) -> bool:
    """Whether a function or a class is a library's own."""
    return (getattr(definition, "__module__", None) or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    loads = (step for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return {step.argval for step in loads}.union(*nested)

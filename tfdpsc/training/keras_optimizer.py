"""The user's own Keras optimizer. It sees only noised gradients, so it changes no guarantee."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras

from tfdpsc.errors import InputError
from tfdpsc.models.keras_internals import schedule_of, undecayed_in
from tfdpsc.training import content, given

_UNSUPPORTED = {
    "use_ema": "the model is its last checkpoint. Use a falling learning rate, which averages too",
    "gradient_accumulation_steps": "a batch of any size fits in memory. Raise batch_size",
}


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """What makes an unused copy of an optimizer.

    Attributes:
        kind: Its class.
        config: Its constructor's arguments.
        undecayed: A pattern for the names of the variables that weight decay leaves alone.
    """

    kind: type
    config: Mapping[str, Any]
    undecayed: str | None = None


def as_options(optimizer: Any) -> dict[str, Any]:
    """Returns the training settings that stand for a Keras optimizer, or for its name.

    A constant rate becomes `learning_rate`, so that `schedule` and a search can vary it.
    """
    optimizer = _resolved(optimizer)
    try:
        config = optimizer.get_config()
    except NotImplementedError:
        raise InputError(
            "The optimizer's schedule cannot be described. Give its class a get_config method."
        ) from None
    for name, reason in _UNSUPPORTED.items():
        if config.get(name):
            raise InputError(f"The optimizer sets {name}, which is not offered, as {reason}.")
    skips_variables, undecayed = undecayed_in(optimizer)
    if skips_variables:
        raise InputError(
            "The optimizer excludes variables from weight decay, but a copy of the model is "
            "trained. Exclude them by name: exclude_from_weight_decay(var_names=[...])."
        )
    del config["name"]
    options = {"momentum": config.get("momentum", config.get("beta_1", 0.0))}
    if isinstance(rate := config.pop("learning_rate"), float):
        # Keras holds the rate in float32, and would make 0.1 into 0.10000000149.
        options["learning_rate"], config["learning_rate"] = float(f"{rate:.7g}"), 0.0
    else:
        config["learning_rate"] = schedule_of(optimizer)
    blueprint = Blueprint(type(optimizer), config, undecayed)
    digest = content.digest_of(vars(blueprint))
    return {**options, "optimizer": given.Given.of(blueprint.kind.__name__, digest, blueprint)}


def recreate(setting: str, make: Callable[..., Any]) -> Any:
    """Returns `make(the optimizer's class, **its arguments)`, for a `Given` optimizer."""
    blueprint: Blueprint = given.value_of(setting)
    optimizer = make(blueprint.kind, **blueprint.config)
    if blueprint.undecayed:
        optimizer.exclude_from_weight_decay(var_names=[blueprint.undecayed])
    return optimizer


def _resolved(optimizer: Any) -> keras.Optimizer:
    try:
        found = keras.optimizers.get(optimizer)
    except (ValueError, TypeError):
        found = None
    # `compile` wraps an optimizer so under mixed precision. Here the loss is never scaled.
    found = getattr(found, "inner_optimizer", found)
    if not isinstance(found, keras.Optimizer):
        raise InputError(
            f"optimizer must be a Keras optimizer, as in keras.optimizers.AdamW(0.01), or the "
            f"name of one, but is {optimizer!r}."
        )
    return found

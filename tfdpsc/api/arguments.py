"""Turns the arguments of `fit` and its like into a run's settings."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.privacy.plan import Plan
from tfdpsc.selection import losses
from tfdpsc.selection.settings import Target
from tfdpsc.training import user_objects
from tfdpsc.training.settings import FROZEN_FEATURE_FAMILIES, OPTIMIZERS, Given, TrainingSettings

_LOG = logging.getLogger(__name__)
_LOW_RATE_FACTOR = 10
_INSTEAD = {
    "validation_split": "A part of x is private, and to watch it would spend privacy. Give "
    'validation_data that needs no protection, with public="validation".',
    "class_weight": "Use class_weights.",
    "sample_weight": "Use class_weights, as no one record may weigh more than the others.",
    "steps_per_epoch": "Give epochs, or the number of steps in all.",
    "shuffle": "Every batch is drawn at random.",
    "initial_epoch": "The same call with the same output_dir carries on where it stopped.",
    "metrics": "History has val_loss and val_accuracy, and the classifier's `evaluate` has more.",
}


def reading_apart(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options on how to read a file, and the others, which are checked first."""
    names = {field.name for field in dataclasses.fields(Source)} - {"data"}
    reading = {name: value for name, value in options.items() if name in names}
    return reading, {name: value for name, value in options.items() if name not in names}


def prepared(model: Any, options: Mapping[str, Any]) -> tuple[ModelSource, Settings]:
    """Checks `fit`'s arguments."""
    is_named = model is None or isinstance(model, str | os.PathLike)
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    for name in sorted(given.keys() & _INSTEAD):
        raise InputError(f"There is no setting named {name}. {_INSTEAD[name]}")
    if isinstance(weights := given.get("class_weights"), dict):
        given["class_weights"] = [f"{name}:{weight}" for name, weight in weights.items()]
    given |= {k: [given[k]] for k in ("class_weights", "public") if isinstance(given.get(k), str)}
    if is_named and model is not None:
        given["model"] = os.fspath(model)
    _warn_of_compile(model, given)
    settings = Settings.of(
        {"calibration_fraction": 0.0, "test_fraction": 0.0, **given, **_own_choices(given)}
    )
    limits = dataclasses.replace(settings.limits, strict=False)
    if settings.target != Target() or any(vars(limits).values()):
        raise InputError("`fit` only trains. Give the target to the classifier's `calibrate`.")
    if settings.held_out.calibration_data is not None:
        raise InputError("`fit` only trains. Give held-out data to the classifier's `calibrate`.")
    if settings.distribution.distribute == "multi_worker":
        raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
    return ModelSource(settings.model, None if is_named else model), settings


def _own_choices(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that stand for a Keras loss and a Keras optimizer."""
    loss, optimizer = given.get("loss"), given.get("optimizer")
    found: dict[str, Any] = {} if loss is None else {"loss": losses.as_setting(loss)}
    if optimizer is None or optimizer in OPTIMIZERS:
        if callable(given.get("learning_rate")):
            raise InputError(
                "learning_rate must be a number. Give a schedule to an optimizer, as in "
                "optimizer=keras.optimizers.SGD(schedule, momentum=0.9)."
            )
        return found
    found |= user_objects.as_options(optimizer)
    fixed = {"momentum", "learning_rate"} | (
        {"schedule"} if "learning_rate" not in found else set()
    )
    if isinstance(optimizer, str):  # A name leaves the rate open.
        fixed.remove("learning_rate")
        found["learning_rate"] = given.get("learning_rate") or found["learning_rate"]
    for name in sorted(fixed):
        if given.get(name) is not None:
            raise InputError(f"The Keras optimizer has its own {name}. Leave --{name} out.")
    return found


def _warn_of_compile(model: Any, given: Mapping[str, Any]) -> None:
    if not getattr(model, "compiled", False):
        return
    dropped = [n for n in ("loss", "optimizer") if getattr(model, n) and given.get(n) is None]
    if dropped:
        _LOG.warning(
            "The %s that compile() set %s not used, since DP-SGD has defaults of its own. To keep "
            "yours, pass %s.",
            " and the ".join(dropped),
            "are" if len(dropped) > 1 else "is",
            ", ".join(f"{name}=model.{name}" for name in dropped),
        )


def warn_of_low_rate(recipe: TrainingSettings, plan: Plan, family: str) -> None:
    """Keras's usual rates are made for many small steps, and DP-SGD takes few."""
    if not (isinstance(recipe.optimizer, Given) and recipe.learning_rate and plan.noise_multiplier):
        return
    if family in FROZEN_FEATURE_FAMILIES:  # Their rate follows the features, not yet known.
        return
    like = "sgd" if issubclass(recipe.optimizer.value.kind, keras.optimizers.SGD) else "adam"
    usual = TrainingSettings(like, momentum=recipe.momentum).completed(plan, family).learning_rate
    if usual and recipe.learning_rate < usual / _LOW_RATE_FACTOR:
        _LOG.warning(
            "The optimizer's rate of %g may teach the model little in %d steps. For this plan, "
            "--optimizer=%s would take about %.2g.",
            *(recipe.learning_rate, plan.steps, like, usual),
        )


def with_loss_fitted(settings: Settings, model: ModelSource, examples: Examples) -> Settings:
    """Tells the user's loss what the model outputs, which is what Keras would hand it."""
    setting = settings.loss.loss
    if not isinstance(setting, Given) or losses.is_stock(setting.value.loss):
        return settings
    schema = examples.exact_schema()
    network, rows = model.build(schema), schema.synthetic_inputs(8)
    rows = keras.tree.map_structure(tf.constant, rows)
    outputs = np.reshape(probing.run(network.raw_model(), rows), (8, -1))
    logits = probing.run(network.head, probing.run(network.frozen_features, rows))
    forms = [losses.Form(name, outputs.shape[1] == 1) for name in losses.ACTIVATIONS]
    forms = [form for form in forms if not (form.is_lone and "softmax" in form.activation)]
    form = min(forms, key=lambda form: np.abs(np.asarray(form.of(logits)) - outputs).max())
    fitted = setting.holding(dataclasses.replace(setting.value, outputs=form))
    return dataclasses.replace(settings, loss=dataclasses.replace(settings.loss, loss=fitted))

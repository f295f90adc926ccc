"""Turns the arguments of `fit` and its like into a pipeline."""

import logging
import os
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.api.data import data_to_train_on, public_inputs
from tfdpsc.components.inputs import ModelSource, TeacherSource
from tfdpsc.components.pipeline import Pipeline
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.models import probing
from tfdpsc.privacy.settings import SearchSpace, Voting, defaults_of
from tfdpsc.selection import losses
from tfdpsc.selection.settings import Limits, Target, class_entries
from tfdpsc.training import user_objects
from tfdpsc.training.settings import OPTIMIZERS, ObjectSetting, TrainingSettings

_LOG = logging.getLogger(__name__)
_LOW_RATE_FACTOR = 10
# The settings that are lists, for which one item or a dict by class may stand.
_LISTS = {f.name for kind in (Target, TrainingSettings) for f in fields(kind) if f.default == ()}
_NAMES = {field.name for kind in Settings.groups().values() for field in fields(kind)}
_NAMES -= {"model", "public_data"}  # As arguments, these are no plain settings.
_READING = {field.name for field in fields(Source)} - {"data"} | {"groups"}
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


def options_in(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a function's `locals()` hold, by name or in its `options`."""
    named = {name: value for name, value in arguments.items() if name in _NAMES | _READING}
    return {k: v for k, v in (named | arguments.get("options", {})).items() if v is not None}


def pipeline_of(
    model: Any,
    x: Any,
    y: Any,
    options: Mapping[str, Any],
    space: SearchSpace | None = None,
    teacher: tuple[Any, Voting] | None = None,
    public_x: Any = None,
) -> Pipeline:
    """Returns the training that these arguments ask for. Its folder is still to be set."""
    reading = {name: value for name, value in options.items() if name in _READING}
    others = {name: value for name, value in options.items() if name not in _READING}
    # Teachers with no student are the only model that there is.
    source, settings = prepared(None if teacher and public_x is None else model, others)
    data = data_to_train_on(model, x, y, reading)
    teachers = teacher and TeacherSource.of(teacher[0], source, teacher[1])
    queries = None if public_x is None else public_inputs(public_x, data)
    pipeline = Pipeline.standard(
        Path(), data, source, settings, "train", space=space, teacher=teachers, queries=queries
    )
    pipeline.preparations.append(fit_loss)
    return pipeline


def prepared(model: Any, options: Mapping[str, Any]) -> tuple[ModelSource, Settings]:
    """Checks `fit`'s arguments."""
    name = {"model": model} if isinstance(model, str | os.PathLike) else {}
    nothing_held_out = {"calibration_fraction": 0.0, "test_fraction": 0.0}
    settings = Settings.of(nothing_held_out | as_options({**options, **name}))
    limits = replace(settings.limits, strict=False)
    if settings.target != Target() or limits != Limits() or settings.held_out.calibration_data:
        raise InputError("`fit` only trains. Give the target and held-out data to `calibrate`.")
    if settings.distribution.distribute == "multi_worker":
        raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
    compiled = ("loss", "optimizer") if getattr(model, "compiled", False) else ()
    if dropped := [f"{n}=model.{n}" for n in compiled if getattr(model, n) and n not in options]:
        _LOG.warning(
            "What compile() set is not used, since DP-SGD has defaults of its own. To keep yours, "
            "pass %s.",
            ", ".join(dropped),
        )
    return ModelSource(settings.model, None if name else model), settings


def as_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keyword arguments in the form that `Settings.of` takes."""
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in arguments.items()}
    for name, value in options.items():
        if name in _INSTEAD:
            raise InputError(f"There is no setting named {name}. {_INSTEAD[name]}")
        if name in (*_LISTS, "public") and isinstance(value, str | Mapping | int | float):
            options[name] = (value,) if isinstance(value, str) else class_entries(value)
        if name == "loss" and value is not None:
            options[name] = losses.as_setting(value)
    if (optimizer := options.get("optimizer")) is None or optimizer in OPTIMIZERS:
        if callable(options.get("learning_rate")):
            raise InputError(
                "learning_rate must be a number. Give a schedule to an optimizer, as in "
                "optimizer=keras.optimizers.SGD(schedule, momentum=0.9)."
            )
        return options
    recipe = user_objects.as_options(optimizer)
    if isinstance(optimizer, str) and options.get("learning_rate"):  # A name leaves the rate open.
        recipe["learning_rate"] = options.pop("learning_rate")
    for name in ["learning_rate", "momentum"] + ["schedule"] * ("learning_rate" not in recipe):
        if options.get(name) is not None:
            raise InputError(f"The Keras optimizer has its own {name}. Leave --{name} out.")
    return options | recipe


def warn_of_low_rate(run: Run) -> None:
    """Keras's usual rates are made for many small steps, and DP-SGD takes few."""
    recipe, plan, family = run.settings.recipe, run.budget.budget.plan, run.budget["family"]
    if run.is_trained or not (isinstance(recipe.optimizer, ObjectSetting) and recipe.learning_rate):
        return
    # The rate for frozen features follows those features, which are not yet known.
    if not plan.noise_multiplier or defaults_of(family).has_frozen_features:
        return
    like = "sgd" if issubclass(recipe.optimizer.value.kind, keras.optimizers.SGD) else "adam"
    usual = TrainingSettings(like, momentum=recipe.momentum).completed(plan, family).learning_rate
    if usual and recipe.learning_rate < usual / _LOW_RATE_FACTOR:
        _LOG.warning(
            "The optimizer's rate of %g may teach the model little in %d steps. For this plan, "
            "--optimizer=%s would take about %.2g.",
            *(recipe.learning_rate, plan.steps, like, usual),
        )


def fit_loss(run: Run) -> None:
    """Tells the user's loss what the model outputs, which is what Keras would hand it."""
    settings, setting = run.training, run.training.loss.loss
    if not isinstance(setting, ObjectSetting) or losses.is_stock(setting.value.loss):
        return
    schema = run.examples.exact_schema()
    network, rows = run.source.build(schema), schema.synthetic_inputs(8)
    rows = keras.tree.map_structure(tf.constant, rows)
    outputs = np.reshape(probing.run(network.raw_model(), rows), (8, -1))
    logits = probing.run(network.head, probing.run(network.frozen_features, rows))
    forms = [losses.Form(name, outputs.shape[1] == 1) for name in losses.ACTIVATIONS]
    forms = [form for form in forms if not (form.is_lone and "softmax" in form.activation)]
    form = min(forms, key=lambda form: np.abs(np.asarray(form.of(logits)) - outputs).max())
    fitted = setting.holding(replace(setting.value, outputs=form))
    run.training = replace(settings, loss=replace(settings.loss, loss=fitted))

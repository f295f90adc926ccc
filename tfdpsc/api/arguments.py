"""Turns the arguments of `fit` and its like into a pipeline."""

import dataclasses
import logging
import os
from collections.abc import Mapping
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
from tfdpsc.selection.settings import Target, class_entries
from tfdpsc.training import user_objects
from tfdpsc.training.settings import OPTIMIZERS, ObjectSetting, TrainingSettings

_LOG = logging.getLogger(__name__)
_LOW_RATE_FACTOR = 10
_BY_CLASS = (
    "class_weights",
    "target_class_risk",
    "target_precision",
    "error_costs",
    "class_shares",
)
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


def pipeline_of(
    model: Any,
    x: Any,
    y: Any,
    options: Mapping[str, Any],
    folder: Path,
    *,
    space: SearchSpace | None = None,
    teacher: tuple[Any, Voting] | None = None,
    public_x: Any = None,
) -> Pipeline:
    """Returns the training that these arguments ask for. Those that are None are left out."""
    options = {name: value for name, value in options.items() if value is not None}
    classes, schema, groups = (options.pop(name, None) for name in ("classes", "schema", "groups"))
    names = {field.name for field in dataclasses.fields(Source)} - {"data"}
    reading = {name: options.pop(name) for name in names & options.keys()}
    # Teachers with no student are the only model that there is.
    source, settings = prepared(None if teacher and public_x is None else model, options)
    data = data_to_train_on(model, x, y, classes, schema, groups, reading)
    pipeline = Pipeline.standard(
        folder,
        data,
        source,
        settings,
        "train",
        space=space,
        teacher=teacher and TeacherSource.of(teacher[0], source, teacher[1]),
        queries=None if public_x is None else public_inputs(public_x, data),
    )
    pipeline.preparations.append(fit_loss)
    return pipeline


def prepared(model: Any, options: Mapping[str, Any]) -> tuple[ModelSource, Settings]:
    """Checks `fit`'s arguments."""
    is_named = model is None or isinstance(model, str | os.PathLike)
    given = as_options(options)
    if is_named and model is not None:
        given["model"] = os.fspath(model)
    _warn_of_compile(model, given)
    settings = Settings.of({"calibration_fraction": 0.0, "test_fraction": 0.0, **given})
    limits = dataclasses.replace(settings.limits, strict=False)
    if settings.target != Target() or any(vars(limits).values()):
        raise InputError("`fit` only trains. Give the target to the classifier's `calibrate`.")
    if settings.held_out.calibration_data is not None:
        raise InputError("`fit` only trains. Give held-out data to the classifier's `calibrate`.")
    if settings.distribution.distribute == "multi_worker":
        raise InputError("Several workers need the command line. Use `tfdpsc train` on each.")
    return ModelSource(settings.model, None if is_named else model), settings


def as_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns keyword arguments in the form that `Settings.of` takes."""
    given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in arguments.items()}
    for name in sorted(given.keys() & _INSTEAD):
        raise InputError(f"There is no setting named {name}. {_INSTEAD[name]}")
    given |= {k: class_entries(v) for k, v in given.items() if k in _BY_CLASS and _is_by_class(v)}
    given |= {k: [given[k]] for k in (*_BY_CLASS, "public") if isinstance(given.get(k), str)}
    return given | _own_choices(given)


def _is_by_class(value: Any) -> bool:
    return isinstance(value, Mapping | float)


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


def warn_of_low_rate(run: Run) -> None:
    """Keras's usual rates are made for many small steps, and DP-SGD takes few."""
    recipe, plan, family = run.settings.recipe, run.budget.budget.plan, run.budget["family"]
    if run.is_trained:
        return
    if not (
        isinstance(recipe.optimizer, ObjectSetting)
        and recipe.learning_rate
        and plan.noise_multiplier
    ):
        return
    if defaults_of(family).has_frozen_features:  # Their rate follows the features, not yet known.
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
    settings = run.training
    setting = settings.loss.loss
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
    fitted = setting.holding(dataclasses.replace(setting.value, outputs=form))
    run.training = dataclasses.replace(
        settings, loss=dataclasses.replace(settings.loss, loss=fitted)
    )

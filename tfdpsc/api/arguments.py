"""Turns the arguments of `fit` and its like into data, settings and a pipeline.

The data may be whatever `Model.fit` takes, a table, or a path.
"""

import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.components.inputs import (
    MemoryData,
    MemoryInputs,
    MemoryRecords,
    ModelSource,
    RecordFile,
    TeacherSource,
)
from tfdpsc.components.public_data import source_like
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings, fill
from tfdpsc.components.workflow import Training
from tfdpsc.data import arrays, cells, labels
from tfdpsc.data.readers import memory
from tfdpsc.data.reading import read
from tfdpsc.data.records import Dataset, Records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import FRAME_OPTIONS, NO_GROUPS, InMemory, Source
from tfdpsc.errors import InputError
from tfdpsc.models import input_adapters, probing
from tfdpsc.models.tf_internals import stream_of
from tfdpsc.privacy.settings import SearchSpace, Voting, defaults_of
from tfdpsc.selection import losses
from tfdpsc.selection.settings import Limits, Target, class_entries
from tfdpsc.training import user_objects
from tfdpsc.training.settings import OPTIMIZERS, ObjectSetting, TrainingSettings

_LOG = logging.getLogger(__name__)
_LOW_RATE_FACTOR = 10
# The settings that are lists, for which one item or a dict by class may stand.
_LISTS = {f.name for kind in (Target, TrainingSettings) for f in fields(kind) if f.default == ()}
_ONE_ITEM: Any = (str, Mapping, int, float, np.number)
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
) -> Training:
    """Returns the training that these arguments ask for. Its folder is still to be set."""
    reading = {name: value for name, value in options.items() if name in _READING}
    others = {name: value for name, value in options.items() if name not in _READING}
    # Teachers with no student are the only model that there is.
    source, settings = prepared(None if teacher and public_x is None else model, others)
    data = data_to_train_on(model, x, y, reading)
    teachers = teacher and TeacherSource.of(teacher[0], source, teacher[1])
    queries = None if public_x is None else public_inputs(public_x, data)
    pipeline = Training(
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
        if name in (*_LISTS, "public") and isinstance(value, _ONE_ITEM):
            options[name] = class_entries(value)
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


def data_to_train_on(model: Any, x: Any, y: Any, options: Mapping[str, Any]) -> MemoryData | Source:
    """Takes `fit`'s data, with those of its options that are in `_READING`."""
    reading = dict(options)
    classes, schema, groups = (reading.pop(name, None) for name in ("classes", "schema", "groups"))
    if isinstance(x, str | os.PathLike):
        if isinstance(schema, Mapping):
            raise InputError("With a path for x, `schema` is a path too. Save it as a JSON file.")
        texts = None if classes is None else tuple(cells.texts_of(classes))
        return _source(x, y, groups, {**reading, "classes": texts, "schema": schema})
    if unfit := sorted(reading.keys() - (FRAME_OPTIONS if hasattr(x, "columns") else set())):
        raise InputError(
            f"{', '.join(unfit)} says how to read a file, but x is not a path. Remove it. For a "
            "DataFrame, `y` and `groups` name columns, and `schema` gives their types."
        )
    x, y, people, class_names = _in_memory(x, y, groups, None)
    names = class_names if classes is None else classes
    if (inputs := _named_arrays(model, x, y, schema)) is None:
        options = {name: getattr(_source("x", None, None, reading), name) for name in reading}
        x = x[0] if _is_list_of_inputs(x, y) else x
        given = InMemory(x, y, people, names, schema, options=options)
    elif schema is not None:
        raise InputError("`schema` describes a table's columns, but x holds arrays. Remove it.")
    else:
        y, people = (inputs.pop(key) if _is_key(key, inputs) else key for key in (y, people))
        lookups, is_one = input_adapters.looked_up(model), len(inputs) == 1
        x = inputs.popitem()[1] if is_one else inputs
        given = InMemory(x, y, people, names, is_named_arrays=not is_one, lookups=lookups)
    dataset = read(given)
    if classes is None and class_names:  # A dataset's names come from its folders.
        dataset = replace(dataset, request=replace(dataset.request, classes=None))
    return MemoryData(dataset, _is_separate(groups))


def held_out(x: Any, y: Any, schema: Schema, groups: Any) -> MemoryRecords | RecordFile:
    """Takes labelled data for a trained model."""
    if isinstance(x, str | os.PathLike):
        file = _source(x, y, groups, {})
        return RecordFile(file.data, file)
    x, y, people, _ = _in_memory(x, y, groups, schema)
    records = _records(x, y, people, schema)
    if records.labels is None:
        raise InputError("The data has no labels. Give y, or a dataset of (x, y).")
    return MemoryRecords(records, _is_separate(groups))


def labelled_records(x: Any, y: Any, schema: Schema, groups: Any = None) -> Records:
    """Reads the rows that have a label. Of data that has splits, those of the test split."""
    records, _ = held_out(x, y, schema, groups).read(schema, Path(tempfile.gettempdir()))
    if not records.has_label.any():
        raise InputError("The data has no labels to measure against. Give y.")
    return records.take(records.has_label)


def prediction_rows(x: Any, schema: Schema) -> Dataset:
    """Reads inputs for a trained model, in their order. Labels are passed over."""
    # To a model of one text, a lone string is that text: a user's message must open no file.
    if isinstance(x, str) and len(schema.columns) == 1 and schema.has_text:
        if os.path.isfile(x):  # noqa: PTH113 (Path's raises on a long text)
            _LOG.warning("The string is classified as a text. To read that file, give a Path.")
    elif isinstance(x, str | os.PathLike):
        return read(Source(os.fspath(x)), schema)
    if stream := stream_of(x):
        if stream.is_shuffled:
            _LOG.warning(
                "The dataset shuffles, so the predictions come in an order that reading it again "
                "will not give. Make it with shuffle=False, or use `evaluate`."
            )
        x = memory.read_stream(stream, schema, with_labels=False)[0]
    return Dataset(_records(x, None, None, schema), None, schema)


def public_inputs(x: Any, data: MemoryData | Source) -> MemoryInputs | Source:
    """Takes unlabelled inputs like those of `data`, before there is a schema."""
    if isinstance(x, str | os.PathLike):
        return source_like(data, os.fspath(x))
    declared = data.dataset.declared if isinstance(data, MemoryData) else None
    if stream := stream_of(x):
        x = memory.read_stream(stream, declared, with_labels=False)[0]
    if declared and declared.arrays:
        x = arrays.by_name(x, declared.arrays)
    return MemoryInputs(x)


def _is_separate(groups: Any) -> bool:
    return isinstance(groups, str) and groups == NO_GROUPS


def _source(path: Any, y: Any, groups: Any, options: Mapping[str, Any]) -> Source:
    if not all(role is None or isinstance(role, str | int) for role in (y, groups)):
        raise InputError("With a path for x, `y` and `groups` are names of columns in that file.")
    roles = {k: str(v) for k, v in (("label", y), ("group_column", groups)) if v is not None}
    return fill(Source, as_options({**options, **roles, "data": path}))


def _in_memory(
    x: Any, y: Any, groups: Any, schema: Schema | None
) -> tuple[Any, Any, Any, tuple[str, ...] | None]:
    """Reads x if it is a stream. Returns x, y, the groups and any class names."""
    groups = None if _is_separate(groups) else groups
    if (stream := stream_of(x)) is None:
        return x, y, groups, None
    x, found = memory.read_stream(stream, schema, with_labels=y is None)
    if not all(role is None or _is_key(role, x) for role in (y, groups)):
        # Shuffled apart from their records, groups would protect the wrong rows together.
        raise InputError(
            "A dataset may change its order, so `y` and `groups` can only be keys of its inputs. "
            'Let it yield (x, y), with the person in x as in {"image": …, "patient": …}, and pass '
            'groups="patient".'
        )
    if found is None and y is None:
        raise InputError("The dataset has no labels. Let it yield (x, y), or name their key as y.")
    if found is not None and stream.class_names:
        found = labels.label_texts(labels.label_vector(found, "x"), stream.class_names, "x")
    return x, y if found is None else found, groups, stream.class_names


def _named_arrays(model: Any, x: Any, y: Any, schema: Any) -> dict[str, Any] | None:
    """Returns several inputs by name, in the model's order. None for one array or a table."""
    names = input_adapters.input_names(model)
    if _is_list_of_inputs(x, y) and len(x) > 1:
        is_named = names and len(names) == len(x) and not isinstance(model.input, dict)
        keys = names if names and is_named else arrays.positional_names(len(x))
        return dict(zip(keys, x, strict=True))
    if not isinstance(x, Mapping):
        return None
    is_models = names is not None and set(names) <= x.keys()
    if all(map(_is_column, x.values())):
        # A table's encoding costs privacy, and is of no use to an Embedding for each column.
        is_table = schema is not None or isinstance(y, str) or not is_models
        if is_table or not input_adapters.trains_before_joining(model):
            return None
    return {**dict.fromkeys(names if names and is_models else ()), **x}


def _records(x: Any, y: Any, groups: Any, schema: Schema) -> Records:
    if isinstance(x, Mapping) and not schema.columns:
        x = dict(x)
        y, groups = (x.pop(key) if _is_key(key, x) else key for key in (y, groups))
        wide = [values for values in x.values() if not _is_column(values)]
        if len(wide) == 1 and not schema.arrays:
            x = wide[0]
    elif not schema.columns and isinstance(x, list | tuple) and len(x) == 1:
        x = x[0] if np.shape(x[0])[1:] == schema.input_shape else x
    return read(InMemory(x, y, groups), schema).records


def _is_list_of_inputs(x: Any, y: Any) -> bool:
    """Tells a list of inputs from a list of records, of which there would be one for each label."""
    if not isinstance(x, list | tuple) or not hasattr(y, "__len__") or len(x) == len(y):
        return False
    lengths = [tuple(getattr(part, "shape", ()))[:1] for part in x]
    return all(lengths) and (len(y),) in lengths


def _is_column(values: Any) -> bool:
    first = values[:1] if isinstance(values, list | tuple) else values
    return np.ndim(first) <= 1


def _is_key(role: Any, x: Any) -> bool:
    return isinstance(role, str) and isinstance(x, Mapping) and role in x

"""Small data, small models and short ways into the real code."""

import json
import re
import tempfile
from pathlib import Path

import keras
import numpy as np

from tfdpsc.launch.main import main
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.selection.losses import CrossEntropy
from tfdpsc.training import loop
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.settings import TrainingSettings

ROOT = Path(__file__).parents[1]


def blobs(rows=600, seed=0, spread=2.0):
    """Three overlapping classes in six dimensions."""
    generator = np.random.default_rng(seed)
    y = generator.integers(0, 3, rows)
    return (generator.normal(size=(rows, 6)) + spread * np.eye(3, 6)[y]).astype(np.float32), y


def save_blobs(path, rows=600, **more):
    x, y = blobs(rows)
    np.savez(path, **{"x_train": x, "y_train": y, "class_names": ["a", "b", "c"], **more})
    return path


def dense(inputs, outputs, **options):
    layer = keras.layers.Dense(outputs, **{"kernel_initializer": "zeros", **options})
    return keras.Sequential([keras.Input((inputs,)), layer])


def flat_weights(model):
    return np.concatenate([v.numpy().ravel() for v in model.trainable_variables]).astype(float)


def made_up(mechanism, randomness=None):
    return free(mechanism, Reason.SYNTHETIC_ROWS, randomness)


def trajectory(model, units, plan, objective=None, randomness=None, group=None, **recipe):
    """Runs the real loop at rate 1 without momentum. Returns each step's change of the weights."""
    start, flat = [v.numpy() for v in model.trainable_variables], [flat_weights(model)]
    settings = {"optimizer": "sgd", "learning_rate": 1.0, "momentum": 0.0, **recipe}
    with tempfile.TemporaryDirectory() as folder:
        loop.take_steps(
            model,
            units,
            objective or CrossEntropy(model.output_shape[-1]),
            TrainingSettings(num_checkpoints=1, **settings).completed(plan, "linear"),
            made_up(plan, randomness),
            CheckpointManager(Path(folder)),
            lambda step: flat.append(flat_weights(model)),
            group=group,
            copy=lambda: keras.models.clone_model(model),
        )
    for variable, value in zip(model.trainable_variables, start, strict=True):
        variable.assign(value)
    return np.diff(flat, axis=0)


def units_of(x, y, classes=3, **options):
    options.setdefault("class_weights", np.ones(classes))
    return Units(np.asarray(x, np.float32), np.asarray(y, np.int64), **options)


def tfdpsc(command, **flags):
    """Runs a command in this process, and returns its exit status."""
    return main([command, *(f"--{name}={value}" for name, value in flags.items())])


def train_and_evaluate(**flags):
    """Does all that `run` does but the slow export, and returns the first status that is not 0."""
    return tfdpsc("train", **flags) or tfdpsc("evaluate", **flags)


def named_total(message):
    """Returns the total that a refusal names as its cure."""
    return float(re.search(r"total_epsilon=(\d+\.\d+)", str(message))[1])


def read(path):
    return json.loads(Path(path).read_text())


def executions(folder, component):
    return len(list(Path(folder, "pipeline", component, "executions").glob("*.json")))


def all_spends(folder):
    path = Path(folder, "ledger.json")
    return [entry["spend"]["purpose"] for entry in read(path)["entries"]] if path.exists() else []


def spends(folder):
    """Lists a ledger's purposes, less the test release that goes with a model's calibration."""
    purposes = all_spends(folder)
    assert purposes.count("testing") <= max(purposes.count("calibration"), 1)
    return [purpose for purpose in purposes if purpose != "testing"]

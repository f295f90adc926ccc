"""tfdpsc's own loop: Poisson sampling, cryptographic noise, and a checkpoint every 20 steps."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

from benchmarks import timing
from benchmarks.keras_networks import keras_model, training_flops
from benchmarks.networks import Network
from tfdpsc.privacy.charge import Reason, free
from tfdpsc.privacy.events import Plan
from tfdpsc.selection.losses import CrossEntropy
from tfdpsc.training import loop
from tfdpsc.training.batches import Units
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.settings import TrainingSettings

_CHECKPOINTS, _STEPS_APART = 10_000, 20


class _TimeIsUp(Exception):
    pass


def train(
    network: Network, on_step: Callable[[], bool], steps_apart: int = _STEPS_APART
) -> keras.Model:
    """Trains until `on_step` returns true, with a checkpoint every `steps_apart` steps."""
    examples, labels = network.data()
    units = Units(examples.astype(np.float32, copy=False), labels, np.ones(network.classes))
    plan = Plan(
        sampling_prob=network.batch / len(labels),
        steps=_CHECKPOINTS * steps_apart,
        l2_norm_clip=timing.CLIP_NORM,
        noise_multiplier=timing.NOISE_MULTIPLIER,
        expected_batch_size=network.batch,
    )
    recipe = TrainingSettings(
        learning_rate=timing.LEARNING_RATE, momentum=timing.MOMENTUM, num_checkpoints=_CHECKPOINTS
    ).completed(plan, "benchmark")
    model = keras_model(network)

    def stop_in_time(step: int) -> None:
        if on_step():
            raise _TimeIsUp

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(_TimeIsUp):
        objective, checkpoints = CrossEntropy(network.classes), CheckpointManager(Path(folder))
        charge = free(plan, Reason.SYNTHETIC_ROWS)
        loop.take_steps(model, units, objective, recipe, charge, checkpoints, stop_in_time)
    return model


def measure(network: Network, seconds: float) -> timing.Result:
    watch = timing.Stopwatch(seconds, network.batch)
    model = train(network, watch.step_ended)
    result = watch.result(model.count_params(), "defaults")
    return dataclasses.replace(result, flops_per_example=training_flops(model))


if __name__ == "__main__":
    timing.serve(measure)

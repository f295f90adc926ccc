"""The host's time a step with the device's work taken out, which is the ceiling for any GPU.

    python -m benchmarks.host_time

The real loop runs, with chunks sized for a GPU of 16 GB, but its compiled calls do nothing. So the
times hold sampling, gathering and the noise's bits. They leave out launches, uploads and
checkpoints.
"""

import dataclasses
import time
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

from benchmarks.networks import NETWORKS, Network
from benchmarks.trainers import ours
from tfdpsc.models import tf_internals
from tfdpsc.training.clipping import engines

_BATCHES = {"resnet18": 128, "mlp": 512, "cnn": 512}
_STEPS = 50
_DEVICE_SECONDS = 0.05


def _measure(network: Network) -> tuple[float, float, float]:
    """Returns a step's seconds with an instant device, its CPU seconds, and what a slow one waits.

    The slow device is a sleep in the loop's own thread, so only other threads can overlap with it.
    """
    results: dict[int, list[tf.Tensor]] = {}
    laps, processor, since = [], [], time.perf_counter()

    def do_nothing(function: Any, arguments: Any) -> list[tf.Tensor]:
        if id(function) not in results:
            results[id(function)] = [tf.zeros(each.shape) for each in function.outputs]
        return results[id(function)]

    def on_step() -> bool:
        nonlocal since
        laps.append(time.perf_counter() - since)
        processor.append(time.process_time())
        if len(laps) > _STEPS:
            time.sleep(_DEVICE_SECONDS)
        since = time.perf_counter()
        return len(laps) > 2 * _STEPS

    with (
        mock.patch.object(tf_internals, "call_unchecked", do_nothing),
        mock.patch.object(tf_internals, "gpu_memory", return_value=16 << 30),
        mock.patch.object(engines, "fault_of", return_value=None),
    ):
        ours.train(network, on_step, steps_apart=10 * _STEPS)
    instant, slow = np.reshape(laps[1:], (2, _STEPS)).mean(axis=1)
    return instant, (processor[_STEPS] - processor[0]) / _STEPS, slow


def main() -> None:
    print(
        "| Network | Batch | ms a step, instant device | CPU ms a step, all threads "
        f"| ms that a device of {_DEVICE_SECONDS * 1e3:.0f} ms waits |\n|---|---|---|---|---|"
    )
    for name, batch in _BATCHES.items():
        seconds = _measure(dataclasses.replace(NETWORKS[name], batch=batch))
        print(f"| {name} | {batch} |", *(f"{each * 1e3:.1f} |" for each in seconds), flush=True)


if __name__ == "__main__":
    main()

"""The devices and machines of a training. TensorFlow is imported only when they are used."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tfdpsc import runtime
from tfdpsc.errors import InputError, require_choice, require_positive

if TYPE_CHECKING:
    from tfdpsc.training.clipping.chunks import Batch, ClippedSum, Engine, RowSource
_LOG = logging.getLogger(__name__)
_NO_CUDA = (
    "There is an NVIDIA driver, so a CUDA library may be missing: install tfdpsc with its [gpu] "
    "extra. TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=dso_loader=1 shows the search."
)
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class ReplicaGroup:
    """The devices that take part in a training. This is the group of one; see `strategy.py`.

    Every worker calls each method at the same point of the loop.

    Attributes:
        index: This worker's number. The chief is 0.
        size: How many workers there are. Each may have several devices.
        replicas: How many devices they have together.
    """

    index = 0
    size = 1
    replicas = 1

    def engine(
        self, model: Any, copy: Callable[[], Any] | None, make: Callable[[Any], "Engine"]
    ) -> "Engine":
        """Returns `make(model)`. Each further device gets an engine for a `copy()` of the model."""
        return make(model)

    def clipped_sum(self, engine: "Engine", features: "RowSource", batch: "Batch") -> "ClippedSum":
        """Returns the sum over the whole group's batches, with this worker's outputs and norms."""
        return engine.clipped_sum(features, batch)

    def exchange(self, message: bytes) -> list[bytes]:
        """Returns every worker's message, by index."""
        return [message]


@dataclasses.dataclass(frozen=True)
class Distribution:
    """The devices. A change here never trains again.

    Attributes:
        distribute: mirrored, for all local GPUs; or multi_worker, for the cluster in TF_CONFIG.
        join_timeout: How many seconds to wait for the other workers to start.
        device: auto, for a GPU if there is one; cpu; or gpu, which refuses to start without one.
    """

    distribute: str | None = None
    join_timeout: float = 600.0
    device: str = "auto"

    def __post_init__(self) -> None:
        require_choice("distribute", self.distribute or "mirrored", ("mirrored", "multi_worker"))
        require_positive("join_timeout", self.join_timeout)
        require_choice("device", self.device, ("auto", "cpu", "gpu"))

    def select_device(self) -> None:
        """Applies `device` to this process, or refuses it. It starts no device itself."""
        import tensorflow as tf

        runtime.use_full_precision()
        if tf.config.get_visible_devices("GPU") and self.device == "cpu":
            try:
                tf.config.set_visible_devices([], "GPU")
            except RuntimeError:
                raise InputError(
                    "device='cpu' comes too late, as TensorFlow has already started on the GPU. "
                    "Call tf.config.set_visible_devices([], 'GPU') before you build any model."
                ) from None
        if tf.config.get_visible_devices("GPU"):
            _LOG.info("Device: %s", _gpu_name())
            return
        cause, is_hidden = _NO_CUDA, os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not runtime.has_nvidia_driver():
            cause = "This machine has no NVIDIA driver. In Docker, add --gpus=all."
        elif is_hidden or tf.config.list_physical_devices("GPU"):
            cause = "CUDA_VISIBLE_DEVICES or this process's earlier choice of the CPU hides them."
        if self.device == "gpu":
            raise InputError(f"--device=gpu: TensorFlow sees no GPU. {cause} Nothing was spent.")
        if self.device == "auto" and cause == _NO_CUDA:
            _LOG.warning("With no GPU, this runs on the CPU. %s Or give --device=cpu.", cause)

    def group(self) -> ReplicaGroup:
        """Joins the group. For several workers, this must come before any use of TensorFlow."""
        place = _place_in_cluster() if self.distribute == "multi_worker" else None
        self.select_device()
        if self.distribute is None:
            return ReplicaGroup()
        from tfdpsc.training import strategy

        return strategy.joined(self.join_timeout, *place) if place else strategy.mirrored()


def holding(model: Any) -> dict[str, str]:
    """Returns the `type` and the `name` of the device that holds a Keras model's weights."""
    is_gpu = "GPU" in model.trainable_variables[0].value.device
    return {"type": "gpu", "name": _gpu_name()} if is_gpu else {"type": "cpu", "name": "CPU"}


def _gpu_name() -> str:
    import tensorflow as tf

    gpu = tf.config.get_visible_devices("GPU")[0]
    return tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")


def _place_in_cluster() -> tuple[int, int]:
    """Returns this worker's index, with the chief first, and the number of workers."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster = config["cluster"]
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, [])))]
        addresses = [address for job in cluster.values() for address in job]
        has_ports = all(address.split(":")[-1].isdecimal() for address in addresses)
        if len({*addresses}) != len(tasks) or not has_ports:
            raise ValueError
        return tasks.index((config["task"]["type"], config["task"]["index"])), len(tasks)
    except (KeyError, ValueError, TypeError, AttributeError):
        raise InputError(
            "--distribute=multi_worker needs TF_CONFIG to list each worker, and at most one chief, "
            f"at its own HOST:PORT, and to name this task among them, as in {_EXAMPLE}."
        ) from None

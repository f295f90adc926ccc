"""The devices and machines of a training. TensorFlow is imported only when they are used."""

import dataclasses
import faulthandler
import functools
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfdpsc import runtime
from tfdpsc.errors import InputError, require_choice, require_positive
from tfdpsc.privacy.randomness import Randomness

if TYPE_CHECKING:
    from tfdpsc.training.clipping.chunks import Engine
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
        """Returns an engine whose sum is that of the whole group's batches.

        Args:
            model: What the optimizer updates.
            copy: Makes a further one of the same kind, for another device.
            make: Makes one device's engine for its model.
        """
        return make(model)

    def synchronize(self) -> None:
        """Hands the model's weights to this worker's other devices."""

    def noise_source(self, local: Randomness) -> Randomness:
        """Returns the group's one source of noise."""
        return local

    def total(self, value: float) -> float:
        """Adds up one number from each worker."""
        return value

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
        """Applies `device` to this process. It starts no device itself.

        Raises:
            InputError: There is no GPU, or it is too late to do without one.
        """
        import tensorflow as tf

        runtime.use_full_precision()
        gpus = tf.config.get_visible_devices("GPU")
        if gpus and self.device == "cpu":
            try:
                tf.config.set_visible_devices([], "GPU")
            except RuntimeError:
                raise InputError(
                    "device='cpu' comes too late, as TensorFlow has already started on the GPU. "
                    "Call tf.config.set_visible_devices([], 'GPU') before you build any model."
                ) from None
        elif gpus:
            _LOG.info("Device: %s", _gpu_name())
        elif self.device != "cpu":
            self._explain_missing_gpu(is_hidden=bool(tf.config.list_physical_devices("GPU")))

    def _explain_missing_gpu(self, is_hidden: bool) -> None:
        """Refuses `gpu`. Warns for `auto` where a GPU would be expected."""
        is_expected = False
        if not runtime.has_nvidia_driver():
            cause = "This machine has no NVIDIA driver. In Docker, add --gpus=all."
        elif is_hidden or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            cause = "CUDA_VISIBLE_DEVICES or this process's earlier choice of the CPU hides them."
        else:
            is_expected, cause = True, _NO_CUDA
        if self.device == "gpu":
            raise InputError(f"--device=gpu: TensorFlow sees no GPU. {cause} Nothing was spent.")
        if is_expected:
            _LOG.warning(
                "TensorFlow sees no GPU, so this runs on the CPU. %s To use the CPU without this "
                "warning, give --device=cpu.",
                cause,
            )

    def group(self) -> ReplicaGroup:
        """Joins the group. For several workers, this must come before any use of TensorFlow."""
        place = _place_in_cluster() if self.distribute == "multi_worker" else None
        self.select_device()
        if self.distribute is None:
            return ReplicaGroup()
        import tensorflow as tf

        from tfdpsc.training.strategy import StrategyGroup

        if place is not None:
            return StrategyGroup(self._joined(), *place)
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        if len(devices) == 1:
            _LOG.warning(
                "--distribute=mirrored found only one %s, so it gains nothing. Leave it out, or "
                "make more GPUs visible.",
                devices[0].device_type,
            )
        return StrategyGroup(_mirrored(*(device.name for device in devices)))

    def _joined(self) -> Any:
        import tensorflow as tf

        print(
            f"Waiting for the other workers. If they have not all started within "
            f"{self.join_timeout:g} s, this one stops: then check TF_CONFIG and --join_timeout.",
            file=sys.stderr,
            flush=True,
        )
        # The strategy waits for ever, and holds Python's lock. These two work without that lock.
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
        with Path(os.devnull).open("w") as nowhere:
            faulthandler.dump_traceback_later(min(self.join_timeout, 1e6), file=nowhere, exit=True)
            try:
                return tf.distribute.MultiWorkerMirroredStrategy()
            except tf.errors.OpError as error:
                raise ConnectionAbortedError(
                    f"Cannot join the cluster ({type(error).__name__}). Check that this worker's "
                    "port in TF_CONFIG is free, and start all the workers again."
                ) from error
            finally:
                faulthandler.cancel_dump_traceback_later()
                signal.signal(signal.SIGINT, handler)


def holding(model: Any) -> dict[str, str]:
    """Returns the `type` and the `name` of the device that holds a Keras model's weights."""
    is_gpu = "GPU" in model.trainable_variables[0].value.device
    return {"type": "gpu", "name": _gpu_name()} if is_gpu else {"type": "cpu", "name": "CPU"}


def _gpu_name() -> str:
    import tensorflow as tf

    gpu = tf.config.get_visible_devices("GPU")[0]
    return tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")


@functools.cache
def _mirrored(*devices: str) -> Any:
    """One strategy a process: a second would number its all-reduces as the first did, and fail."""
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(list(devices))


def _place_in_cluster() -> tuple[int, int]:
    """Returns this worker's index, with the chief first, and the number of workers."""
    try:
        config = json.loads(os.environ["TF_CONFIG"])
        cluster = config["cluster"]
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(cluster.get(job, [])))]
        addresses = [address for job in cluster.values() for address in job]
        if len({*addresses}) != len(tasks) or not all(
            a.split(":")[-1].isdecimal() for a in addresses
        ):
            raise ValueError
        return tasks.index((config["task"]["type"], config["task"]["index"])), len(tasks)
    except (KeyError, ValueError, TypeError, AttributeError):
        raise InputError(
            "--distribute=multi_worker needs TF_CONFIG to list each worker, and at most one chief, "
            f"at its own HOST:PORT, and to name this task among them, as in {_EXAMPLE}."
        ) from None

"""The device: its choice, the precision that it computes in, and how arrays reach it."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc import runtime
from tfdpsc.errors import InputError
from tfdpsc.models.keras_internals import layers_in

_LOG = logging.getLogger(__name__)
_ALIGNMENT = 64  # TensorFlow borrows a buffer only at a multiple of this many bytes.


def select(device: str) -> None:
    """Has this process compute on `auto`, `cpu` or `gpu`. It starts no device itself.

    Raises:
        InputError: There is no GPU, or it is too late to do without one.
    """
    runtime.use_full_precision()
    gpus = tf.config.get_visible_devices("GPU")
    if gpus and device == "cpu":
        try:
            tf.config.set_visible_devices([], "GPU")
        except RuntimeError:
            raise InputError(
                "device='cpu' comes too late, as TensorFlow has already started on the GPU. Call "
                "tf.config.set_visible_devices([], 'GPU') before you build any model."
            ) from None
    elif gpus:
        _LOG.info("Device: %s", _name_of(gpus[0]))
    elif device == "gpu":
        raise InputError(f"--device=gpu: TensorFlow sees no GPU. {_cause()} Nothing was spent.")
    elif device == "auto" and runtime.has_nvidia_driver() and not _are_gpus_hidden():
        _LOG.warning(
            "TensorFlow sees no GPU, so this runs on the CPU. %s To use the CPU without this "
            "warning, give --device=cpu.",
            _cause(),
        )


def holding(model: keras.Model) -> dict[str, Any]:
    """Returns the `type` and the `name` of the device that holds a model's weights."""
    place = tf.DeviceSpec.from_string(model.trainable_variables[0].value.device)
    is_gpu = place.device_type == "GPU"
    name = _name_of(tf.config.get_visible_devices("GPU")[0]) if is_gpu else "CPU"
    return {"type": place.device_type.lower(), "name": name}


def _name_of(gpu: Any) -> str:
    return tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")


def _are_gpus_hidden() -> bool:
    is_unlisted = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return is_unlisted or bool(tf.config.list_physical_devices("GPU"))


def _cause() -> str:
    if not runtime.has_nvidia_driver():
        return "This machine has no NVIDIA driver. In Docker, add --gpus=all."
    if _are_gpus_hidden():
        return "CUDA_VISIBLE_DEVICES or an earlier choice of the CPU in this process hides them."
    return (
        "There is an NVIDIA driver, so a CUDA library may be missing: install tfdpsc with its "
        "[gpu] extra. TF_CPP_MIN_LOG_LEVEL=0 TF_CPP_VMODULE=dso_loader=1 shows the search."
    )


@contextlib.contextmanager
def computing_in(model: keras.Model, precision: str) -> Iterator[None]:
    """What is traced inside computes hidden layers in this precision.

    Logits, weights, norms, sums and noise stay in float32.
    """
    if precision == "float32":
        yield
        return
    layers = [layer for layer in layers_in(model) if not isinstance(layer, keras.Model)]
    last = max(index for index, layer in enumerate(model.layers) if layer.trainable_weights)
    in_full = {id(inner) for layer in model.layers[last:] for inner in layers_in(layer)}
    first_ids = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
    # Token ids arrive as floats, and 16 bits would round them.
    hidden = [x for x in layers if id(x) not in in_full and (x.weights or not first_ids)]
    policies = [layer.dtype_policy for layer in hidden]
    for layer in hidden:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in zip(hidden, policies, strict=True):
            layer.dtype_policy = policy


def aligned_array(spec: tf.TensorSpec) -> np.ndarray:
    """Returns a new array to fill, and then to give to `to_tensor`."""
    size = math.prod(spec.shape) * spec.dtype.size
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(spec.dtype.as_numpy_dtype).reshape(spec.shape)


def to_tensor(array: np.ndarray) -> tf.Tensor:
    """Takes over an `aligned_array` with no copy. A device may read it later: never write again."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())

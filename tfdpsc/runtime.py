"""The process's settings that TensorFlow reads once, and passing changes to logs and modules."""

import atexit
import contextlib
import ctypes
import gc
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfdpsc.errors import InputError

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_SILENT = "3"


def set_defaults() -> None:
    """Sets what the user has not set. Imports nothing heavy."""
    os.environ.setdefault(_LOG_LEVEL, _SILENT)
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # off by default on AMD, yet faster
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if has_nvidia_driver():
        _load_cusolver()


def collect_garbage_rarely() -> None:
    """Spares a command's process the repeated search of TensorFlow's million lasting objects."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def has_nvidia_driver() -> bool:
    """Whether the driver's library loads, as TensorFlow needs it to. This starts no GPU."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _load_cusolver() -> None:
    """TensorFlow 2.21 does not look where pip puts cuSOLVER, and without it registers no GPU.

    It does find the library once that is loaded, which must be before it first lists its devices.
    """
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        # Without the [gpu] extra it is not there. If no GPU is found, training says so.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(Path(folder, "cusolver/lib/libcusolver.so.11")))


def use_full_precision() -> None:
    """Turns TensorFloat-32 off for the process. It imports TensorFlow.

    By default a GPU rounds the factors of a float32 product to ten bits. Then a clipped gradient
    could exceed its bound, and a threshold would be calibrated on other scores than a CPU serves.
    """
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)


def require_tensorflow_backend() -> None:
    """Refuses another backend of Keras. Call it before anything imports Keras."""
    if hasattr(keras := sys.modules.get("keras"), "backend"):
        backend = keras.backend.backend()  # type: ignore[union-attr]
    else:  # The variable overrules ~/.keras/keras.json, which may be there for other work.
        backend = os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend != "tensorflow":
        raise InputError(
            f"tfdpsc needs Keras on TensorFlow and not on {backend}, so start it with "
            "KERAS_BACKEND=tensorflow."
        )


@contextlib.contextmanager
def replaced(module: Any, **stand_ins: Any) -> Iterator[None]:
    """Inside, whoever looks these names up in the module gets the stand-ins."""
    before = {name: getattr(module, name) for name in stand_ins}
    vars(module).update(stand_ins)
    try:
        yield
    finally:
        vars(module).update(before)


@contextlib.contextmanager
def logger_silenced(name: str) -> Iterator[None]:
    """Inside, a logger of Python's drops all but critical records."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def tensorflow_silenced() -> Iterator[None]:
    """Holds back what native code writes to standard error, which no log level turns off.

    Python's own `sys.stderr` still gets through. What was held back is shown if the block raises.
    `TF_CPP_MIN_LOG_LEVEL=0` shows everything.
    """
    if os.environ.get(_LOG_LEVEL) == "0" or sys.stderr is not sys.__stderr__:
        yield
        return
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    original = sys.stderr
    assert original is not None
    original.flush()
    # Never closed, as loggers made meanwhile keep hold of it.
    sys.stderr = os.fdopen(os.dup(2), "w", 1, encoding=original.encoding, errors="replace")
    with tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            sys.stderr.write(held.read().decode(errors="replace"))
            raise
        finally:
            sys.stderr.flush()
            os.dup2(sys.stderr.fileno(), 2)
            sys.stderr = original

"""An export loaded as a server loads it: in this process, or in one with only the C++ runtime."""

import contextlib
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tfdpsc import runtime
from tfdpsc.errors import InputError, UnmetError

# TensorFlow calls its session loader deprecated, but that is the one that the server uses.
tf.get_logger().addFilter(lambda record: "saved_model.loader_impl" not in record.getMessage())


class LocalSession:
    """A loaded SavedModel whose signatures can be run, from many threads at once.

    Attributes:
        signatures: The SignatureDefs, by name.
    """

    def __init__(self, folder: Path) -> None:
        runtime.use_full_precision()
        with tf.Graph().as_default():
            self._session = tf.compat.v1.Session()
            try:
                meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
            except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
                raise InputError(
                    f"{folder} cannot be loaded as a SavedModel. `tfdpsc verify "
                    f"--model_dir={folder}` shows what is damaged."
                ) from error
        self.signatures: dict[str, Any] = dict(meta_graph.signature_def)

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns all of a signature's outputs. Strings come back as bytes."""
        known = self.signatures[signature]
        return self._session.run(
            {name: known.outputs[name].name for name in sorted(known.outputs)},
            {known.inputs[name].name: values for name, values in inputs.items()},
        )


Tensors = Mapping[str, np.ndarray]
# It has no GPU and no XLA, and oneDNN is off unless the CPU is a recent one of Intel's.
_STOCK_SERVER = {"CUDA_VISIBLE_DEVICES": "-1", "TF_XLA_FLAGS": "", "TF_ENABLE_ONEDNN_OPTS": "0"}


class RuntimeRefusal(RuntimeError):
    """The runtime could not load the export, or could not run a request."""


def read_meta_graph(folder: Path) -> Any:
    """Returns an export's MetaGraphDef, without loading it."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


class IsolatedSession:
    """A SavedModel run by a child process that has only the C++ runtime, as a server has.

    It starts loading at once, so that the caller can do other work meanwhile. Use it in `with`.

    Args:
        folder: A SavedModel.
        signatures: Its SignatureDefs, by name.
        library: A build of TensorFlow's C library. By default the installed TensorFlow's own.
    """

    def __init__(
        self, folder: Path, signatures: Mapping[str, Any], library: Path | None = None
    ) -> None:
        self.signatures, self._is_loaded = signatures, False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        script = Path(__file__).with_name("c_api.py")
        environment = {**os.environ, **_STOCK_SERVER}
        if library:  # Its own OpenSSL must be found before Python loads the system's.
            environment["LD_LIBRARY_PATH"] = str(library.parent)
        self._process = subprocess.Popen(
            [sys.executable, script, library or _installed_library(), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
        )

    def __enter__(self) -> "IsolatedSession":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with self._log, contextlib.suppress(BrokenPipeError), self._process:
            pass  # Leaving the block closes the pipes and reaps the process.

    def wait_until_loaded(self) -> None:
        """Raises `RuntimeRefusal` if the export does not load."""
        if not self._is_loaded:
            self._receive()
            self._is_loaded = True

    def run(self, signature: str, inputs: Tensors) -> dict[str, np.ndarray]:
        """Returns all of a signature's outputs. Strings come back as bytes."""
        self.wait_until_loaded()
        known, pipe = self.signatures[signature], self._process.stdin
        feeds = {known.inputs[name].name: values for name, values in inputs.items()}
        names = list(known.outputs)
        assert pipe is not None
        with contextlib.suppress(BrokenPipeError):  # `_receive` says what happened.
            pickle.dump((feeds, [known.outputs[name].name for name in names]), pipe)
            pipe.flush()
        return dict(zip(names, self._receive(), strict=True))

    def _receive(self) -> list[np.ndarray]:
        assert self._process.stdout is not None
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            # Raised, and not recorded as a verdict: the fault may be the machine's.
            raise UnmetError(
                f"The process that checks the export ended with status {status} "
                f"({last_line or 'no message'}). If memory ran out, free some and run this again."
            ) from None
        if isinstance(answer, str):
            raise MemoryError(answer) if "OOM when allocating" in answer else RuntimeRefusal(answer)
        return answer


def _installed_library() -> Path:
    spec = importlib.util.find_spec("tensorflow")
    assert spec is not None and spec.origin is not None
    home = Path(spec.origin).parent
    # Where the library lies outside the package, the Python extension is linked to it.
    return [*home.glob("libtensorflow_cc.*"), *home.glob("python/_pywrap_tensorflow_internal.*")][0]

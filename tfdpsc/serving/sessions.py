"""An export loaded as a server loads it: in this process, or in one with only the C++ runtime."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from tfdpsc import runtime
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.serving import c_api
from tfdpsc.serving.signatures import Batch

# It has no GPU and no XLA, and oneDNN is off unless the CPU is a recent one of Intel's.
_STOCK_SERVER = {"CUDA_VISIBLE_DEVICES": "-1", "TF_XLA_FLAGS": "", "TF_ENABLE_ONEDNN_OPTS": "0"}
Run = Callable[[str, Batch], Batch]  # From a signature's name and its inputs to all its outputs.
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


class RuntimeRefusal(RuntimeError):
    """The runtime could not load the export, or could not run a request."""


def read_meta_graph(folder: Path) -> Any:
    """Returns an export's MetaGraphDef, without loading it."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


@contextlib.contextmanager
def isolated(folder: Path, library: Path | None = None) -> Iterator[Run]:
    """Loads a SavedModel in a child process that has only the C++ runtime, as a server has.

    Args:
        folder: A SavedModel.
        library: A build of TensorFlow's C library. By default the installed TensorFlow's own.

    Raises:
        RuntimeRefusal: From the loading, and from what is yielded.
        UnmetError: The process died. That is no verdict, since the fault may be the machine's.
    """
    known, (ours, theirs) = read_meta_graph(folder).signature_def, multiprocessing.Pipe()
    # Where the installed library lies outside the package, the Python extension is linked to it.
    home = Path(tf.__file__).parent
    found = [*home.glob("libtensorflow_cc.*"), *home.glob("python/_pywrap_tensorflow_internal.*")]
    command = [sys.executable, "-S", c_api.__file__, str(library or found[0]), str(folder)]
    environment = {**os.environ, **_STOCK_SERVER}
    if library:  # Its own OpenSSL must be found before Python loads the system's.
        environment["LD_LIBRARY_PATH"] = str(library.parent)

    def answer_to(request: Any) -> list[c_api.Tensor]:
        try:
            if request:
                ours.send(request)
            answer = ours.recv()
        except (EOFError, OSError):
            status, _ = process.wait(), log.seek(0)
            last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise UnmetError(
                f"The process that checks the export ended with status {status} "
                f"({last_line or 'no message'}). If memory ran out, free some and run this again."
            ) from None
        if isinstance(answer, str):
            raise MemoryError(answer) if "OOM when allocating" in answer else RuntimeRefusal(answer)
        return answer

    def run(name: str, inputs: Batch) -> Batch:
        if name not in known or set(inputs) != set(known[name].inputs):
            raise RuntimeRefusal(f"it has no signature {name} that takes {sorted(inputs)}")
        feeds = {known[name].inputs[key].name: _sent(values) for key, values in inputs.items()}
        fetches = {key: tensor.name for key, tensor in known[name].outputs.items()}
        tensors = answer_to((feeds, list(fetches.values())))
        return {key: _received(*tensor) for key, tensor in zip(fetches, tensors, strict=True)}

    with ours, theirs, tempfile.TemporaryFile() as log:
        options: Any = {"stdout": log, "stderr": log, "pass_fds": [theirs.fileno()]}
        process = subprocess.Popen([*command, str(theirs.fileno())], env=environment, **options)
        try:
            theirs.close()  # Or the child's end would go unnoticed.
            answer_to(None)
            yield run
        finally:
            process.kill()
            process.wait()


def _sent(values: np.ndarray) -> c_api.Tensor:
    is_text = values.dtype == object
    content = list(map(tf.compat.as_bytes, values.flat)) if is_text else values.tobytes()
    return tf.as_dtype(values.dtype).as_datatype_enum, list(values.shape), content


def _received(code: int, shape: list[int], content: Any) -> np.ndarray:
    read = np.array if code == tf.string else np.frombuffer
    return read(content, tf.as_dtype(code).as_numpy_dtype).reshape(shape)

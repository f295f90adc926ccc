"""TensorFlow Serving's own program: its config files, and how it is started."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfdpsc import files
from tfdpsc.serving import signatures

MODELS_FILE = "models.config"
BATCHING_FILE = "batching.config"
# The server needs an absolute path. This is where its Docker image expects the folder.
_CONTAINER_PATH = f"/models/{signatures.MODEL_NAME}"
_NEWEST = "latest { num_versions: 1 }"

_BATCHING = f"""\
# For --batching_parameters_file. tfdpsc never overwrites this file.
enable_large_batch_splitting {{ value: true }}
max_batch_size {{ value: {signatures.MOST_ROWS} }}
max_execution_batch_size {{ value: {signatures.BATCH_ROWS} }}
batch_timeout_micros {{ value: 1000 }}
max_enqueued_batches {{ value: 256 }}
"""


def models_text(base_path: str, policy: str) -> str:
    """Returns a ModelServerConfig with this `model_version_policy`."""
    return f"""\
model_config_list {{
  config {{
    name: "{signatures.MODEL_NAME}"
    base_path: {json.dumps(base_path, ensure_ascii=False)}
    model_platform: "tensorflow"
    model_version_policy {{ {policy} }}
  }}
}}
"""


def write_missing(base: Path) -> None:
    """Writes both files beside the versions. One that exists may hold a rollback, and is kept."""
    note = (
        "# For --model_config_file. tfdpsc never overwrites this file.\n"
        f"# To roll back, replace `{_NEWEST}` with `specific {{ versions: N }}`.\n"
    )
    texts = {MODELS_FILE: note + models_text(_CONTAINER_PATH, _NEWEST), BATCHING_FILE: _BATCHING}
    for name, text in texts.items():
        if not (base / name).exists():
            with files.atomic_write(base / name) as file:
                file.write(text.encode())


PROGRAM = "tensorflow_model_server"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


@contextlib.contextmanager
def running(base: Path, port: int, version: int | None = None) -> Iterator[subprocess.Popen]:
    """Serves all versions, or one, over REST until the block ends.

    The program listens on every network interface, and has no flag to change that. It insists on
    gRPC too, which gets a socket file in a private folder in place of a second open port.
    """
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        models = Path(scratch, MODELS_FILE)
        policy = "all {}" if version is None else f"specific {{ versions: {version} }}"
        models.write_text(models_text(str(base.resolve()), policy), encoding="utf-8")
        command = [
            PROGRAM,
            f"--rest_api_port={port}",
            "--port=0",
            f"--grpc_socket_path={Path(scratch, 'grpc')}",
            f"--model_config_file={models}",
        ]
        if (batching := base / BATCHING_FILE).exists():
            command += ["--enable_batching", f"--batching_parameters_file={batching}"]
        with _signals_deferred():  # Or one could come between the start and the promise to kill.
            # Commands hold back what is written to descriptor 2, and the server's log is wanted.
            process = stack.enter_context(subprocess.Popen(command, stderr=sys.stderr))
            stack.callback(process.kill)  # It keeps no state, and has no orderly shutdown.
        yield process


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Delivers SIGINT and SIGTERM only when the block ends. A child would inherit a mask."""
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)

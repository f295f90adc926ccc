"""Starts the real `tensorflow_model_server`."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfdpsc.serving.export import server_config

PROGRAM = "tensorflow_model_server"


def is_installed() -> bool:
    return shutil.which(PROGRAM) is not None


@contextlib.contextmanager
def running(base: Path, port: int, version: int | None = None) -> Iterator[subprocess.Popen]:
    """Serves all versions, or one, over REST until the block ends.

    The program listens on every network interface, and has no flag to change that. It insists on
    gRPC too, which gets a socket file in a private folder in place of a second open port.
    """
    with tempfile.TemporaryDirectory() as scratch:
        models = Path(scratch, server_config.MODELS_FILE)
        policy = "all {}" if version is None else f"specific {{ versions: {version} }}"
        models.write_text(server_config.models_text(str(base.resolve()), policy), encoding="utf-8")
        command = [
            PROGRAM,
            f"--rest_api_port={port}",
            "--port=0",
            f"--grpc_socket_path={Path(scratch, 'grpc')}",
            f"--model_config_file={models}",
        ]
        if (batching := base / server_config.BATCHING_FILE).exists():
            command += ["--enable_batching", f"--batching_parameters_file={batching}"]
        # Commands hold back what is written to descriptor 2, and the server's log is wanted.
        with subprocess.Popen(command, stderr=sys.stderr) as process:
            try:
                yield process
            finally:
                process.kill()  # It keeps no state, and has no orderly shutdown to wait for.

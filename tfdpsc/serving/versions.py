"""The folder that TensorFlow Serving reads, with its versions and config files, and that server."""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tfdpsc import files
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import report
from tfdpsc.serving import signatures

PROGRAM = "tensorflow_model_server"
_STAGING = ".staging-"
MODELS_FILE, BATCHING_FILE = "models.config", "batching.config"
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


def list_versions(base: Path) -> list[Path]:
    """Returns the version folders, oldest first."""
    named = (path for path in base.glob("*") if path.name.isascii() and path.name.isdecimal())
    return sorted(filter(Path.is_dir, named), key=lambda path: int(path.name))


def require_versions(base: Path, version: int | None = None) -> list[Path]:
    """Returns all version folders, oldest first, or just this one. Refuses to return none."""
    folders = [path for path in list_versions(base) if version in (None, int(path.name))]
    if not folders:
        raise InputError(
            f"There is no pushed model{'' if version is None else f' {version}'} in {base}. "
            "Check the path, or push one with `tfdpsc export`."
        )
    return folders


def intact_report(folder: Path) -> dict[str, Any]:
    """Returns a version's report, once it and the files that it lists prove undamaged."""
    stored, cure = report.read_report(folder / report.REPORT_PATH), f"delete {folder} and export"
    if stored.get("checksum") != report.checksum(stored):
        raise InputError(f"{folder / report.REPORT_PATH} is damaged. Restore it, or {cure}.")
    files.require_intact(folder, stored["files"], cure)
    return stored


def privacy_of(folder: Path) -> report.Privacy:
    """Returns the guarantee that a version's own report states."""
    return report.Privacy(**intact_report(folder)["privacy"])


def push(export: Path, base: Path) -> Path:
    """Makes `export` the newest version, whole or not at all. Never touches an existing one.

    An export that already is the newest version is not pushed again.

    Raises:
        InputError: The export is damaged.
        UnmetError: It has no privacy, and the version that it would follow has.
    """
    hashes, _ = files.hash_tree(export), intact_report(export)
    base.mkdir(parents=True, exist_ok=True)
    # The system frees the lock when its holder dies. So whatever is staged once we hold it was
    # left by a push that was killed, however recently.
    with filelock.FileLock(base / ".lock"):
        for stale in base.glob(f"{_STAGING}*"):
            shutil.rmtree(stale, ignore_errors=True)
        _write_missing_configs(base)
        existing = list_versions(base)
        if existing and files.hash_tree(existing[-1]) == hashes:
            return existing[-1]
        reported = [version for version in existing if (version / report.REPORT_PATH).exists()]
        if reported and privacy_of(reported[-1]).private and not privacy_of(export).private:
            raise UnmetError(
                f"This model has no privacy, and would be served in place of the private "
                f"{reported[-1]}. Export a baseline to another folder. Nothing was pushed."
            )
        numbers = itertools.count(int(existing[-1].name) + 1 if existing else 1)
        pushed = next(base / str(n) for n in numbers if not (base / str(n)).exists())
        with tempfile.TemporaryDirectory(prefix=_STAGING, dir=base) as scratch:
            staged = Path(scratch, "export")
            for name in hashes:  # `shutil.copytree` would hide a full disk's errno.
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(export / name, staged / name)
            for path in [*staged.rglob("*"), staged]:
                files.sync(path)
            files.require_intact(staged, hashes, "export again")
            staged.rename(pushed)
        files.sync(base)
    return pushed


def _models_text(base_path: str, policy: str) -> str:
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


def _write_missing_configs(base: Path) -> None:
    """Writes both files beside the versions. One that exists may hold a rollback, and is kept."""
    note = (
        "# For --model_config_file. tfdpsc never overwrites this file.\n"
        f"# To roll back, replace `{_NEWEST}` with `specific {{ versions: N }}`.\n"
    )
    texts = {MODELS_FILE: note + _models_text(_CONTAINER_PATH, _NEWEST), BATCHING_FILE: _BATCHING}
    for name, text in texts.items():
        if not (base / name).exists():
            with files.atomic_write(base / name) as file:
                file.write(text.encode())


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
        models.write_text(_models_text(str(base.resolve()), policy), encoding="utf-8")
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

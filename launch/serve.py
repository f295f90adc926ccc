"""Serves a finished run over TensorFlow Serving's REST API, under the model name tfdpsc.

Example:
    tfdpsc serve --output_dir=out --port=8501
"""

import contextlib
import dataclasses
import functools
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from tfdpsc.errors import InputError, refusing, require_choice, require_count
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say
from tfdpsc.serving import signatures, versions

_LOOPBACK = "127.0.0.1"
_EVERYWHERE = "0.0.0.0"


@dataclasses.dataclass(frozen=True)
class Service:
    """The model and the server.

    Attributes:
        output_dir: A finished run.
        port: The REST API's port. 0 takes a free one.
        host: The address to listen on. The preview takes 127.0.0.1 by default.
            tensorflow_model_server can listen only on all addresses, 0.0.0.0.
        server: preview; tensorflow, for tensorflow_model_server; or auto, which takes the latter
            only if it is on PATH and --host is 0.0.0.0.
        version: Serve only this version. By default all are served, and the newest answers a
            request that names none.
        max_request_mb: The preview's largest request, in MiB.
    """

    output_dir: str
    port: int = 8501
    host: str | None = None
    server: str = "auto"
    version: int | None = None
    max_request_mb: int = 16

    def __post_init__(self) -> None:
        require_choice("--server", self.server, ("auto", "preview", "tensorflow"))
        require_count("--max_request_mb", self.max_request_mb, 1024)
        if not 0 <= self.port <= 65535:
            raise InputError(f"--port must be from 0 to 65535, but is {self.port}.")


def _act(service: Service, _: Options) -> None:
    can_run = versions.is_installed() and service.host in (None, _EVERYWHERE)
    if service.server == "tensorflow" and not can_run:
        fault = f"cannot keep to {service.host}" if versions.is_installed() else "is not on PATH"
        raise InputError(f"{versions.PROGRAM} {fault}. Use --server=preview.")

    @functools.cache  # The preview announces versions again as it loads them.
    def announce(folder: Path) -> None:
        say(f"Version {folder.name}: {versions.privacy_of(folder)}")

    is_open = can_run and service.host == _EVERYWHERE
    base = Path(service.output_dir).expanduser() / "serving"
    for folder in versions.require_versions(base, service.version):
        announce(folder)
    # Both signals unwind the stack, which stops a child server too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            if service.server == "tensorflow" or (service.server == "auto" and is_open):
                _model_server(service, base)
            else:
                _preview(service, base, announce)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _model_server(service: Service, base: Path) -> None:
    # Given a port that is taken, the real server would only log that and run on.
    taken = refusing(f"Cannot listen on port {service.port}.", "Give another --port.")
    with taken, socket.create_server((_LOOPBACK, service.port)) as probe:
        port = probe.getsockname()[1]
    say(
        f"Starting {versions.PROGRAM} at {_address(_LOOPBACK, port)}\nIt listens on EVERY "
        "network address, with no authentication. --server=preview keeps to this machine."
    )
    with versions.running(base, port, service.version) as process:
        if status := process.wait():
            raise InputError(
                f"{versions.PROGRAM} stopped with status {status}. Its log above says why; "
                "--server=preview runs without it."
            )


def _preview(service: Service, base: Path, announce: Callable[[Path], None]) -> None:
    from tfdpsc.serving.preview import Preview

    preview = Preview(base, service.version, service.max_request_mb << 20, announce)
    with contextlib.closing(preview.listen(service.host or _LOOPBACK, service.port)) as server:
        # A name such as localhost may stand for several addresses.
        bound = getattr(server, "effective_listen", None)
        host, port = bound[0] if bound else (server.effective_host, server.effective_port)
        say(
            f"Preview server at {_address(host, port)}\nIt is for trying the model, and has no "
            "authentication. Use TensorFlow Serving in production. Ctrl-C stops it."
        )
        server.run()


def _address(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1/models/{signatures.MODEL_NAME}"


COMMAND = Command("serve", __doc__, [Group(Service)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())

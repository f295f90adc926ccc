"""`tfdpsc serve` and `tfdpsc thin`, on one short run without privacy."""

import concurrent.futures
import os
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

from tests.serving.client import MODEL, call
from tests.support import read, save_blobs, tfdpsc
from tfdpsc import files
from tfdpsc.serving.preview import Preview

pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("serve")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    flags = {"epsilon": "inf", "steps": 12, "num_checkpoints": 6, "method": "sctd"}
    data = save_blobs(folder / "blobs.npz")
    assert tfdpsc("run", output_dir=folder / "out", data=data, **flags, push_anyway=True) == 0
    return folder / "out"


@pytest.fixture
def fake_model_server(tmp_path, monkeypatch):
    """Logs its flags and model config, and then runs the given shell command."""

    def install(then):
        path = tmp_path / "tensorflow_model_server"
        path.write_text(
            '#!/bin/sh\necho "$*" >&2\nfor flag; do case $flag in\n'
            '--model_config_file=*) cat "${flag#*=}" >&2;; esac; done\n'
            f"{then}\n"
        )
        path.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


def serve_and_stop(run, until, *flags):
    """Starts the command, and stops it once it has printed `until`. Returns what it printed."""
    command = [sys.executable, "-m", "tfdpsc", "serve", f"--output_dir={run}", "--port=0", *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **options) as process:
        watchdog = threading.Timer(180, process.kill)
        watchdog.start()
        try:
            printed = ""
            while until not in printed:
                line = process.stdout.readline()
                assert line, printed
                printed += line
            process.terminate()
            process.communicate(timeout=60)  # The pipe stays open for as long as a child lives.
            assert process.returncode == 0
            return printed
        finally:
            watchdog.cancel()
            process.kill()


def test_the_preview_keeps_to_loopback_and_says_what_it_is(
    run, fake_model_server, monkeypatch, capfd
):
    """It runs here, which saves importing TensorFlow. The guides' test starts a process."""
    fake_model_server("exit 1")
    listen, asked = Preview.listen, []

    def ask_and_stop(port):
        try:
            return port, call(port, f"{MODEL}:predict", {"instances": [[0, 9, 0, 0, 0, 0]]})[1]
        finally:
            if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:  # Still serving.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    def listening(*arguments):
        server = listen(*arguments)
        asked.append(client.submit(ask_and_stop, int(server.effective_port)))
        return server

    monkeypatch.setattr(Preview, "listen", listening)
    with concurrent.futures.ThreadPoolExecutor(1) as client:
        assert tfdpsc("serve", output_dir=run, port=0) == 0
    (port, answer), printed = asked[0].result(), "".join(capfd.readouterr())
    assert f"Preview server at http://127.0.0.1:{port}/" in printed
    assert "Version 1: NOT PRIVATE" in printed and "WARNING" not in printed
    assert len(answer["predictions"][0]["probabilities"]) == 3


def test_the_real_server_is_started_with_a_warning_and_stopped_with_the_command(
    run, fake_model_server
):
    fake_model_server("echo ready >&2\nexec sleep 180")
    printed = serve_and_stop(run, "ready", "--version=1", "--host=0.0.0.0")
    assert "NOT PRIVATE" in printed and "EVERY network address" in printed
    assert f'base_path: "{run / "serving"}"' in printed and "specific { versions: 1 }" in printed
    assert "--port=0 " in printed and "batching.config" in printed


def test_a_signal_while_the_real_server_starts_stops_it_too(run, fake_model_server, monkeypatch):
    fake_model_server("exec sleep 180")
    started, start = [], subprocess.Popen

    def interrupted(*arguments, **options):
        started.append(start(*arguments, **options))
        signal.raise_signal(signal.SIGTERM)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", interrupted)
    try:
        assert tfdpsc("serve", output_dir=run, port=0, server="tensorflow") == 0
        assert started[0].wait(5) == -signal.SIGKILL
    finally:
        started[0].kill()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"port": 70000}, "--port must be"),
        ({"version": 5}, "no pushed model 5"),
        ({"server": "tensorflow", "host": "127.0.0.1"}, "cannot keep to 127.0.0.1"),
        ({"port": 0, "server": "tensorflow"}, "stopped with status 7"),
    ],
)
def test_serve_refuses(run, fake_model_server, capfd, flags, words):
    fake_model_server("exit 7")
    assert tfdpsc("serve", output_dir=run, **flags) == 2
    assert words in capfd.readouterr().err


@pytest.mark.parametrize("flags", [{"server": "tensorflow"}, {}], ids=["real", "preview"])
def test_a_port_that_is_taken(run, fake_model_server, capfd, flags):
    fake_model_server("exit 7")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert tfdpsc("serve", output_dir=run, port=taken.getsockname()[1], **flags) == 2
    assert "Give another --port" in capfd.readouterr().err


def test_thin_shows_each_choice_and_changes_nothing(run, capsys):
    before = files.hash_tree(run)
    assert tfdpsc("thin", output_dir=run, keep="1,99") == 0
    printed = capsys.readouterr().out
    rows = [line.split() for line in printed.splitlines() if re.match(r"\d", line)]
    assert [row[0] for row in rows] == ["1", "6"]
    reported = read(run / "summary.json")["methods"]
    for row, same_as in zip(rows, ("sr", "sctd"), strict=True):
        assert float(row[3]) == pytest.approx(reported[same_as]["normalized_score"], abs=1e-4)
    assert "owner only" in printed and files.hash_tree(run) == before


def test_thin_refuses_a_method_that_the_run_lacks(run, capsys):
    assert tfdpsc("thin", output_dir=run, method="de_sctd") == 2
    assert "must be sctd or sctd_soft" in capsys.readouterr().err

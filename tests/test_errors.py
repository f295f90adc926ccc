"""An error names its true cause, wherever it was caught."""

import errno
import os
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support import dense, save_blobs, tfdpsc
from tfdpsc import files
from tfdpsc.data.records import Records, load_records, save_records
from tfdpsc.errors import InputError, cause_of
from tfdpsc.models import loading
from tfdpsc.serving import saved_model, validation
from tfdpsc.training.checkpoints import Checkpoint, CheckpointManager

pytestmark = pytest.mark.unchecked


def os_error(code):
    return OSError(code, os.strerror(code))


def exhausted(message):
    return tf.errors.ResourceExhaustedError(None, None, message)


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (MemoryError(), 1, "Memory ran out"),
        (os_error(errno.ENOMEM), 1, "Memory ran out"),
        (exhausted("OOM when allocating tensor"), 1, "Memory ran out"),
        (exhausted(f"x.data; {os.strerror(errno.ENOSPC)}"), 1, "The disk is full"),
        (os_error(errno.ENOSPC), 1, "The disk is full"),
        (os_error(errno.EMFILE), 1, "Too many files"),
        (os_error(errno.EIO), 2, os.strerror(errno.EIO)),
    ],
)
def test_a_command_names_what_ran_out(error, status, said, quick, monkeypatch, capsys):
    monkeypatch.setattr("tfdpsc.components.example_gen.save_records", failing(error))
    assert tfdpsc("run", **quick) == status
    message = capsys.readouterr().err
    assert said in message and "permissions" not in message and message.count("\n") == 1


def test_a_full_disk_is_not_blamed_on_the_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(files, "sha256_of", failing(os_error(errno.ENOSPC)))
    assert tfdpsc("run", data=save_blobs(tmp_path / "a.npz"), output_dir=tmp_path / "out") == 1
    assert capsys.readouterr().err.startswith("tfdpsc: error: The disk is full.")


def test_in_python_a_sound_file_is_not_called_damaged(tmp_path, monkeypatch):
    save_records(Records(np.zeros((2, 3), np.float32)), np.arange(2), tmp_path)
    dense(2, 2).save(tmp_path / "model.keras")
    monkeypatch.setattr(np, "load", failing(os_error(errno.ENOMEM)))
    monkeypatch.setattr(keras.Sequential, "from_config", failing(MemoryError()))
    with pytest.raises(InputError, match=r"^Memory ran out"):
        load_records(tmp_path)
    with pytest.raises(InputError, match=r"^Memory ran out"):
        loading.load_file(tmp_path / "model.keras", False)


def test_a_retry_after_a_shortage_gets_its_own_error():
    with pytest.raises(InputError, match=r"^Bad"):
        try:
            raise MemoryError
        except MemoryError:
            raise InputError("Bad.")  # noqa: B904


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EMFILE, errno.EACCES])
def test_a_resume_does_not_pass_over_a_checkpoint_that_it_could_not_open(
    code, tmp_path, monkeypatch
):
    manager = CheckpointManager(tmp_path)
    manager.save(Checkpoint(1, 1, [np.ones(2)]), {})
    monkeypatch.setattr(np, "load", failing(os_error(code)))
    with pytest.raises(OSError, match=os.strerror(code)):
        manager.latest()


@pytest.mark.slow
def test_a_validator_short_of_memory_gives_no_verdict(tmp_path):
    def enormous(size):
        return {"sum": tf.reduce_sum(tf.ones(size, tf.float32) * tf.random.uniform([]))}

    function = saved_model.traced(enormous, tf.TensorSpec([1], tf.int64, "size"))
    saved_model.save_signatures({"enormous": function}, tmp_path)
    # More than any address space holds.
    with validation.isolated(tmp_path) as run, pytest.raises(MemoryError):
        run("enormous", {"size": np.array([1 << 58])})


def test_an_error_in_a_graph_is_quoted_without_its_stack():
    with pytest.raises(tf.errors.InvalidArgumentError) as caught:
        tf.function(tf.strings.to_number)(tf.constant("many"))
    assert "could not correctly convert string: many" in cause_of(caught.value)


def test_another_backend_is_one_sentence():
    script = (
        "import tfdpsc; from tfdpsc.launch.main import main\n"
        "try: tfdpsc.fit\n"
        "except tfdpsc.InputError as error: print(error)\n"
        "raise SystemExit(main(['run', '--output_dir=unused']))"
    )
    environment = {**os.environ, "KERAS_BACKEND": "jax"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr == f"tfdpsc: error: {done.stdout}"
    assert "KERAS_BACKEND=tensorflow" in done.stdout and done.stdout.count("\n") == 1


def test_an_output_may_be_a_link_or_a_pipe(tmp_path):
    link, pipe, received = tmp_path / "link", tmp_path / "pipe", []
    link.symlink_to(tmp_path / "target")
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: received.append(pipe.read_bytes()), daemon=True)
    reader.start()
    for path in (link, pipe):
        with files.open_output(path) as file:
            file.write(b"rows")
    assert link.is_symlink() and link.read_bytes() == b"rows" and pipe.is_fifo()
    reader.join()
    assert received == [b"rows"]

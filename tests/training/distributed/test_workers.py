"""Two real worker processes on loopback."""

import contextlib
import json
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT, read, save_blobs, spends, tfdpsc
from tfdpsc.components.settings import Settings
from tfdpsc.components.workers import require_agreement
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError
from tfdpsc.training.devices import ReplicaGroup

pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("workers")]


class Pair:
    def __init__(self, processes, logs):
        self._processes, self._logs = processes, logs

    def train(self, tmp_path, flags, other=None, fatal_steps=(None, None), present=(0, 1)):
        """Returns the exit statuses, and what each worker printed."""
        with socket.socket() as one, socket.socket() as two:
            for each in (one, two):
                each.bind(("127.0.0.1", 0))
            cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, two)]}
        for index in present:
            own = {"output_dir": tmp_path / f"out{index}", "distribute": "multi_worker", **flags}
            own |= other if index and other else {}
            arguments = ["train", *(f"--{name}={value}" for name, value in own.items())]
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            line = [arguments, config, str(tmp_path / f"seen{index}.npz"), fatal_steps[index]]
            print(json.dumps(line), file=self._processes[index].stdin, flush=True)
        statuses = [int(self._processes[index].stdout.readline()) for index in present]
        printed = [self._logs[index].read() for index in present]
        assert "Traceback" not in "".join(printed), printed
        return statuses, printed


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, command = (
        tmp_path_factory.mktemp("logs"),
        [sys.executable, "-m", "tests.training.distributed.watched"],
    )
    with contextlib.ExitStack() as stack:
        processes, logs = [], []
        for index in range(2):
            log = stack.enter_context((folder / str(index)).open("a"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
            processes.append(stack.enter_context(process))
            logs.append(stack.enter_context((folder / str(index)).open()))
        yield Pair(processes, logs)


def kernels(folder):
    paths = sorted(folder.glob("pipeline/Trainer/model/1/checkpoints/weights-*.npz"))
    return np.array([np.load(path)["weight_00000"] for path in paths])


def require_equal_replicas(tmp_path):
    chief, other = (dict(np.load(tmp_path / f"seen{index}.npz")) for index in range(2))
    rows = [int(seen.pop("rows")) for seen in (chief, other)]
    np.testing.assert_equal(chief, other)
    return rows


@pytest.mark.slow
def test_without_noise_two_workers_make_the_single_update(pair, tmp_path):
    flags = {"data": save_blobs(tmp_path / "d.npz", 400), "epsilon": "inf", "l2_norm_clip": 0.5}
    flags |= {"calibration_fraction": 0, "test_fraction": 0, "batch_size": 400, "steps": 6}
    flags |= {"seed": 1, "optimizer": "sgd", "method": "sn", "clip_quantile": 0.5}
    assert pair.train(tmp_path, flags)[0] == [0, 0]
    assert tfdpsc("train", **flags, output_dir=tmp_path / "alone") == 0
    np.testing.assert_allclose(kernels(tmp_path / "out0"), kernels(tmp_path / "alone"), atol=1e-5)
    rows = require_equal_replicas(tmp_path)
    assert sum(rows) == 400 and min(rows) > 140
    assert not (tmp_path / "out1").exists()


@pytest.mark.slow
def test_the_noise_is_added_once_even_when_a_worker_draws_nothing(pair, tmp_path):
    x, y = np.zeros((60, 3000), np.float32), np.arange(60) % 2
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, class_names=["a", "b"])
    flags = {"data": tmp_path / "d.npz", "noise_multiplier": 2, "l2_norm_clip": 0.3}
    flags |= {"batch_size": 1, "steps": 8, "learning_rate": 1, "momentum": 0}
    assert pair.train(tmp_path, flags)[0] == [0, 0]
    steps = np.diff(kernels(tmp_path / "out0"), axis=0).reshape(7, -1)
    assert steps.std(axis=1) == pytest.approx([2 * 0.3] * 7, rel=0.05)
    assert np.abs(np.corrcoef(steps) - np.eye(7)).max() < 0.1
    require_equal_replicas(tmp_path)


@pytest.mark.slow
def test_a_killed_worker_stops_the_other_and_both_resume(pair, blobs_file, tmp_path):
    flags = {"data": blobs_file, "steps": 30, "num_checkpoints": 6, "method": "sat"}
    statuses, printed = pair.train(tmp_path, flags, fatal_steps=(None, 18))
    assert statuses == [1, -9] and "Another worker has stopped" in printed[0]
    assert len(kernels(tmp_path / "out0")) == 3
    statuses, printed = pair.train(tmp_path, flags, fatal_steps=(28, 5))  # Step 5 is not redone.
    assert statuses == [-9, 1] and "Another worker has stopped" in printed[1]

    assert pair.train(tmp_path, flags)[0] == [0, 0]
    report = read(tmp_path / "out0/privacy.json")
    assert report["privacy"]["ledger_epsilon"] <= 3 and report["training"]["updates"] == [30]
    assert spends(tmp_path / "out0") == ["training"]
    rows = require_equal_replicas(tmp_path)
    state = np.load(next((tmp_path / "out0").rglob("state-00000030.npz")))
    assert [len(state[f"by_row_sat_targets@{index} of 2"]) for index in range(2)] == rows


def test_workers_that_disagree_stop_before_anything_is_spent(pair, blobs_file, tmp_path):
    other = {"data": save_blobs(tmp_path / "other.npz"), "epsilon": 2}
    statuses, printed = pair.train(tmp_path, {"data": blobs_file}, other)
    assert statuses == [2, 2]
    assert all("disagree on --epsilon, the data" in text for text in printed)
    assert spends(tmp_path / "out0") == []


@pytest.mark.slow
def test_a_worker_that_decodes_other_records_stops_the_training(pair, blobs_file, tmp_path):
    statuses, printed = pair.train(tmp_path, {"data": blobs_file}, fatal_steps=(None, "misread"))
    assert statuses == [1, 2] and "reads other records" in printed[1]
    assert len(kernels(tmp_path / "out0")) == 0


class Deserted(ReplicaGroup):
    """Its other worker has other flags, and by leaving breaks the call numbered `broken`."""

    size = 2

    def __init__(self, broken=None):
        self.calls, self._broken = 0, broken

    def exchange(self, message):
        self.calls += 1
        if self.calls == self._broken:
            raise ConnectionAbortedError
        return [message, json.dumps({**json.loads(message or "{}"), "--epsilon": "9"}).encode()]


def test_the_disagreement_is_told_even_when_the_other_leaves_first():
    data, settings, whole = Source("digits"), Settings.of({}), Deserted()
    with pytest.raises(InputError, match="disagree on --epsilon"):
        require_agreement(whole, data, settings)
    with pytest.raises(InputError, match="disagree on --epsilon"):
        require_agreement(Deserted(broken=whole.calls), data, settings)


def test_the_chiefs_refusal_reaches_the_other(pair, blobs_file, tmp_path):
    statuses, printed = pair.train(tmp_path, {"data": blobs_file, "total_epsilon": 1})
    assert statuses == [3, 3] and all("past its total" in text for text in printed)


@pytest.mark.parametrize("present", [0, 1])
def test_a_missing_worker_is_not_waited_for(pair, blobs_file, tmp_path, present):
    flags = {"data": blobs_file, "join_timeout": 1}
    statuses, printed = pair.train(tmp_path, flags, present=[present])
    assert statuses == [1] and "not all started within 1 s" in printed[0]

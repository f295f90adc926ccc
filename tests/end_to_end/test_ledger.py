import json
import shutil
import subprocess
import sys

import pytest

from tests.support import executions, read, spends, tfdpsc
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.accounting import epsilon_of
from tfdpsc.privacy.events import Gaussian, Part, Spend
from tfdpsc.privacy.ledger import Account, Entry, Ledger, Terms
from tfdpsc.training import loop
from tfdpsc.training.checkpoints import CheckpointManager

pytestmark = pytest.mark.unchecked


def entry(name):
    return Entry(name, Spend("training", Gaussian(4.0), Part(name)))


@pytest.mark.slow
def test_training_again_adds_to_the_folders_total(quick):
    out = quick["output_dir"]
    assert tfdpsc("train", **quick) == 0
    assert tfdpsc("train", **quick, learning_rate=0.5, total_epsilon=5) == 0
    stored = read(out / "privacy.json")
    privacy = stored["privacy"]
    twice = Gaussian(privacy["noise_multiplier"], privacy["sampling_prob"], 2 * privacy["steps"])
    assert privacy["epsilon"] <= 3 < privacy["ledger_epsilon"] == epsilon_of([twice], 1e-5)
    assert len(stored["other_spends"]) == 1
    assert tfdpsc("train", **quick, engine="vectorized") == 0
    assert executions(out, "Trainer") == 2
    assert tfdpsc("train", **quick, delta=1e-6) == 2


@pytest.mark.slow
def test_folders_share_a_budget_and_deleting_refunds_nothing(quick, tmp_path, capsys):
    shared = {**quick, "ledger": tmp_path / "grant.json", "total_epsilon": 3}
    assert tfdpsc("train", **shared, epsilon=2.5) == 0
    shutil.rmtree(quick["output_dir"])
    before = (tmp_path / "grant.json").read_bytes()
    for flags in ({"epsilon": 2.5}, {"epsilon": "inf"}, {"epsilon": 2.5, "dry_run": True}):
        assert tfdpsc("train", **shared, **flags) == 3
    assert tfdpsc("train", **{**shared, "total_epsilon": 30}) == 2
    assert (tmp_path / "grant.json").read_bytes() == before
    assert executions(quick["output_dir"], "Trainer") == 0

    capsys.readouterr()
    assert tfdpsc("budget", ledger=shared["ledger"], json=True) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["spent"], shown["left"]) == pytest.approx((2.5, 0.5), abs=0.01)
    assert shown["next_run"] > 1
    assert tfdpsc("train", **shared, epsilon=shown["next_run"]) == 0
    # The folder goes on charging the shared ledger when the flag is forgotten.
    assert tfdpsc("train", **quick, epsilon=1) == 3
    assert tfdpsc("budget", output_dir=quick["output_dir"], set_total_epsilon=5) == 0
    assert tfdpsc("train", **quick, epsilon=1) == 0


def test_steps_are_in_the_ledger_before_their_checkpoint_is_written(quick, monkeypatch):
    seen, save = [], CheckpointManager.save

    def spy(manager, checkpoint, state):
        (recorded,) = read(quick["output_dir"] / "ledger.json")["entries"]
        seen.append((recorded["steps_released"], checkpoint.step))
        save(manager, checkpoint, state)

    monkeypatch.setattr(CheckpointManager, "save", spy)
    assert tfdpsc("train", **quick) == 0
    assert seen == [(step, step) for step in (4, 8, 12, 16, 20)]


def test_a_failure_before_the_data_is_touched_costs_nothing(quick, monkeypatch):
    def refuse(*_, **__):
        raise InputError("no engine")

    monkeypatch.setattr(loop, "make_engine", refuse)
    assert tfdpsc("run", **quick) == 2
    assert spends(quick["output_dir"]) == []


@pytest.mark.slow
def test_a_restored_backup_cannot_replay_steps(quick, tmp_path, monkeypatch):
    out, save = quick["output_dir"], CheckpointManager.save

    def back_up(manager, checkpoint, state):
        save(manager, checkpoint, state)
        if checkpoint.step == 8:
            shutil.copytree(out, tmp_path / "backup")

    monkeypatch.setattr(CheckpointManager, "save", back_up)
    assert tfdpsc("train", **quick, ledger=tmp_path / "grant.json") == 0
    assert tfdpsc("train", **{**quick, "output_dir": tmp_path / "backup"}) == 0
    training = read(tmp_path / "backup/privacy.json")["training"]
    assert (training["steps_charged"], training["updates"]) == (20, [8])


@pytest.mark.slow
def test_a_deleted_model_is_paid_for_again_and_a_deleted_ledger_is_refilled(quick):
    out = quick["output_dir"]
    assert tfdpsc("train", **quick) == 0
    (out / "ledger.json").unlink()
    assert tfdpsc("train", **quick) == 0
    assert spends(out) == ["training"]
    shutil.rmtree(out / "pipeline/Trainer/model/1")
    assert tfdpsc("train", **quick) == 3
    assert tfdpsc("train", **quick, total_epsilon=5) == 0
    assert spends(out) == ["training"] * 2


def test_a_folder_has_one_user_at_a_time(quick, capsys):
    with Run(quick["output_dir"], Settings()).locked():
        assert tfdpsc("train", **quick) == 2
    assert "Another process" in capsys.readouterr().err


RACE = """
import sys, time, pathlib
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.events import Gaussian, Part, Spend
from tfdpsc.privacy import ledger

folder, name = pathlib.Path(sys.argv[1]), sys.argv[2]
read = ledger.Ledger.read
ledger.Ledger.read = lambda self: (read(self), time.sleep(0.3))[0]
(folder / name).mkdir()
deadline = time.monotonic() + 60
while not all((folder / n).exists() for n in "abc") and time.monotonic() < deadline:
    time.sleep(0.01)
entry = ledger.Entry(name, Spend("training", Gaussian(4.0), Part(name)))
try:
    ledger.Account(folder / name, folder / "grant.json", 1.2).reserve([entry], ledger.Terms(1e-5))
except UnmetError:
    sys.exit(3)
"""


@pytest.mark.slow
def test_racing_processes_cannot_spend_the_same_remainder(tmp_path):
    racers = [subprocess.Popen([sys.executable, "-c", RACE, tmp_path, name]) for name in "abc"]
    assert sorted(racer.wait(120) for racer in racers) == [0, 3, 3]
    assert len(Ledger(tmp_path / "grant.json").read().entries) == 1


def test_two_copies_cannot_release_the_same_steps(tmp_path):
    accounts = [Account(tmp_path / name, tmp_path / "grant.json") for name in "ab"]
    for account in accounts:
        account.reserve([entry("run")], Terms(1e-5))
    meters = [account.begin("run", entry("run").spend.event).meter for account in accounts]
    meters[0].advance(0, 1)
    with pytest.raises(UnmetError, match="Another process"):
        meters[1].advance(0, 1)
    accounts[1].cancel_unstarted()
    assert len(accounts[1].widest().entries) == 1


@pytest.mark.parametrize("content", ["", "{", '{"format_version": 1}', '{"format_version": 99}'])
def test_a_damaged_or_newer_ledger_is_never_taken_as_empty(quick, tmp_path, content):
    (tmp_path / "grant.json").write_text(content)
    assert tfdpsc("train", **quick, ledger=tmp_path / "grant.json") == 2
    assert (tmp_path / "grant.json").read_text() == content

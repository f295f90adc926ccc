"""Progress, as lines and as a bar."""

import sys
import types

import pytest

from tfdpsc.components import progress
from tfdpsc.privacy.budget import split_budget
from tfdpsc.privacy.settings import PrivacySettings


@pytest.fixture
def train(monkeypatch):
    """Reports 40 steps, of a second each."""
    clock = types.SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)

    def train():
        with progress.Progress() as shown:
            shown.committed(split_budget(PrivacySettings(epsilon=float("inf"), steps=40), 1000))
            shown.began("Preparing")
            for step in range(1, 41):
                clock.now += 1
                shown.trained(0, step)
            print("A warning", file=sys.stderr)
            shown.began("Exporting")

    return train


def test_without_a_terminal_there_is_a_line_every_15_seconds(train, capsys):
    train()
    assert capsys.readouterr().err.splitlines() == [
        "Training: step 1/40, NOT PRIVATE",
        "Training: step 16/40, NOT PRIVATE, 24 s left",
        "Training: step 31/40, NOT PRIVATE, 9 s left",
        "A warning",
        "Training: step 40/40, NOT PRIVATE",
    ]


def test_a_terminal_gets_one_bar_that_leaves_only_the_last_line(train, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train()
    sent = capsys.readouterr().err
    assert "| step 20/40, NOT PRIVATE, 20 s left" in sent and "\rExporting" in sent
    screen = [line.rstrip("\r").split("\r")[-1].strip() for line in sent.split("\n")]
    assert screen == ["A warning", "Training: step 40/40, NOT PRIVATE", ""]

"""A later release may add settings and change defaults. No finished run may notice."""

import dataclasses

import pytest

from tests.compatibility import runs
from tests.support import read, train_and_evaluate
from tfdpsc.components import settings
from tfdpsc.components.keys import identity
from tfdpsc.data import source
from tfdpsc.data.source import Source
from tfdpsc.launch.main import main
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import FamilyDefaults

pytestmark = pytest.mark.unchecked


@pytest.mark.parametrize("group", [Source, *settings.Settings.groups().values()])
def test_a_new_field_enters_a_cache_key_only_when_it_is_set(group):
    wider = dataclasses.make_dataclass("Wider", [("new", float, 0.1)], bases=(group,), frozen=True)
    given = {"data": "digits"} if group is Source else {}
    assert identity(wider(**given)) == identity(group(**given)) != identity(wider(**given, new=0.2))


def change_the_defaults(monkeypatch):
    monkeypatch.setattr("tfdpsc.selection.settings.FREE_METHODS", ("sr", "sctd"))
    monkeypatch.setattr(ModelChoice, "family", lambda *_: "mlp")
    monkeypatch.setattr(source, "_WANTED_CALIBRATION_UNITS", 1)
    monkeypatch.setattr(FamilyDefaults, "batch_for", lambda *_: 7)
    monkeypatch.setattr("tfdpsc.privacy.settings._FAMILIES", {})


@pytest.mark.slow
def test_new_defaults_leave_a_released_run_finished(first_release, monkeypatch):
    before = read("arrays/ledger.json")["entries"]
    change_the_defaults(monkeypatch)
    for command in ("train", "evaluate"):
        assert main([command, *runs.arguments("arrays")[1:]]) == 0
    assert read("arrays/ledger.json")["entries"] == before


@pytest.mark.slow
def test_new_defaults_leave_a_run_of_today_finished(quick, monkeypatch):
    assert train_and_evaluate(**quick) == 0
    before = read(quick["output_dir"] / "ledger.json")["entries"]
    change_the_defaults(monkeypatch)
    assert train_and_evaluate(**quick) == 0
    assert read(quick["output_dir"] / "ledger.json")["entries"] == before

import shutil
from pathlib import Path

import pytest

from tfdpsc.errors import InputError
from tfdpsc.models import hub


@pytest.fixture
def tiny_hub(tmp_path, monkeypatch):
    """Serves `hf://tiny/NAME` from a copy of `tiny/`. Gives the function that finds its folder."""
    pytest.importorskip("safetensors", reason="needs the hub extra")

    def folder_of(name, *_):
        family = name.removeprefix("hf://tiny/")
        folder = tmp_path / "hub" / family / ("c0ffee" * 7)[:40]
        if not folder.exists():
            shutil.copytree(Path(__file__).with_name("tiny") / family, folder)
        return folder

    monkeypatch.setattr(hub, "_download", folder_of)
    monkeypatch.setattr(hub, "_looked_up", hub._looked_up.__wrapped__)
    monkeypatch.setattr(hub, "_is_known_absent", lambda *_: True)
    return folder_of


@pytest.fixture
def real_hub():
    """Gives a function that downloads a model, or skips the test."""
    pytest.importorskip("keras_hub", reason="needs the hub extra")

    def download(name):
        try:
            hub.snapshot_of(name).fetch("model.safetensors")
        except InputError as error:
            pytest.skip(f"the hub cannot be reached: {error}")

    return download

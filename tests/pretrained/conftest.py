import fnmatch
import shutil
from pathlib import Path

import pytest

from tests.pretrained.samples import COMMIT
from tfdpsc.errors import InputError
from tfdpsc.models import hub


@pytest.fixture
def tiny_hub(tmp_path, monkeypatch):
    """Serves `hf://tiny/NAME` from a copy of `tiny/`. Gives the function that finds its folder."""
    pytest.importorskip("safetensors", reason="needs the hub extra")

    def source_of(name):
        source = tmp_path / "hub" / name.removeprefix("hf://tiny/")
        if not source.exists():
            shutil.copytree(Path(__file__).with_name("tiny") / source.name, source)
        return source

    def download(name, patterns, revision):
        """Like the hub, it gives only the files that are asked for."""
        source = source_of(name)
        folder = tmp_path / "hub" / "cache" / source.name / COMMIT
        names = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]
        for file in (file for pattern in patterns for file in fnmatch.filter(names, pattern)):
            if not (folder / file).exists():
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source / file, folder / file)
        return folder

    def is_absent(name, file, commit):
        return not (source_of(name) / file).exists()

    monkeypatch.setattr(hub, "_download", download)
    monkeypatch.setattr(hub, "_looked_up", hub._looked_up.__wrapped__)
    monkeypatch.setattr(hub, "_is_known_absent", is_absent)
    return source_of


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

import tarfile
from pathlib import Path

import pytest

ARCHIVES = sorted(Path(__file__).with_name("frozen").glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.split(".")[0])
def release(request, tmp_path, monkeypatch):
    """A copy of what a release wrote, as the working folder."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)
    return tmp_path

import tarfile
from pathlib import Path

import pytest

from tests.compatibility.runs import RUNS

FROZEN = Path(__file__).with_name("frozen")
RELEASES = sorted(path.name.split(".")[0] for path in FROZEN.glob("*.tar.xz"))


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Makes a copy of what a release wrote the working folder."""

    def unpack(release):
        with tarfile.open(FROZEN / f"{release}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="tar")
        monkeypatch.chdir(tmp_path)

    return unpack


@pytest.fixture(params=RELEASES)
def each_release(request, unpack):
    unpack(request.param)


@pytest.fixture
def first_release(unpack):
    unpack("feddd52")


@pytest.fixture
def frozen_run(name, unpack):
    """The run that the test's `name` names, in the working folder, and with every check on."""
    unpack(RUNS[name].release)
    return RUNS[name]

"""Runs exports in a separate build of the C++ runtime, with no Python TensorFlow in the process."""

import os
from pathlib import Path

import pytest

LIBRARY = os.environ.get("TFDPSC_LIBTENSORFLOW")

pytestmark = pytest.mark.skipif(
    not LIBRARY, reason="TFDPSC_LIBTENSORFLOW is not set; .ci/libtensorflow prints its value"
)


@pytest.mark.parametrize("name", ["images", "table", "lookup", "grouped", "mcdo", "de_sctd"])
def test_the_c_library_decides_as_offline(export_of, name, tmp_path, monkeypatch):
    for package in ("tensorflow", "keras", "tfdpsc"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('not in this process')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # Its own OpenSSL must be found before Python loads the system's.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(Path(LIBRARY).parent))
    monkeypatch.setattr("tfdpsc.serving.validation._LIBRARIES", [LIBRARY])
    assert export_of(name).problems() == ""

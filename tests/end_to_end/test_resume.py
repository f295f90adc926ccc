"""One run, killed over and over at every kind of write, must finish within its budget."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests import support
from tests.support import executions, read, spends, tfdpsc

pytestmark = pytest.mark.unchecked

# Each death comes later in the run than the last: how, at which file, at its nth write, when.
DEATHS = [
    ("kill", "Split-calibration/records.json", 1, "before"),
    ("kill", "grant.json", 1, "after"),
    ("kill", "schema.json", 1, "before"),
    ("kill", "schema.json", 1, "after"),
    ("kill", "weights-", 1, "after"),
    ("kill", "weights-", 1, "before"),  # Loses 5 steps.
    ("interrupt", "weights-", 1, "after"),
    ("full disk", "state-", 1, "before"),  # Loses 5 more.
    ("kill", "Trainer/model/1/network/model.keras", 1, "before"),
    ("kill", "model/2/checkpoints/weights-", 3, "after"),
    ("kill", "release.json", 1, "after"),
    ("kill", "summary.json", 1, "before"),
]


@pytest.mark.slow
def test_a_run_survives_many_deaths(tmp_path):
    out, grant = tmp_path / "out", tmp_path / "grant.json"
    x, y = support.blobs(2000)
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y)
    flags = {"data": tmp_path / "d.npz", "output_dir": out, "ledger": grant, "total_epsilon": 3}
    flags |= {"steps": 30, "num_checkpoints": 6, "ensemble_size": 2}
    arguments = ["run", *(f"--{name}={value}" for name, value in flags.items())]
    script = "".join(json.dumps([arguments, *death]) + "\n" for death in DEATHS)
    process = subprocess.run(
        [sys.executable, "-m", "tests.end_to_end.crashing"], cwd=support.ROOT,
        input=script, capture_output=True, text=True, timeout=500, check=True,
    )  # fmt: skip
    expected = [{"kill": "-9", "interrupt": "130", "full disk": "1"}[how] for how, *_ in DEATHS]
    assert process.stdout.split() == expected, process.stderr
    assert "Traceback" not in process.stderr
    release = (out / "pipeline/Calibrator/release/1/release.json").read_bytes()

    assert tfdpsc("run", **flags) == 0
    report = read(out / "privacy.json")
    assert report["privacy"]["epsilon"] == report["privacy"]["ledger_epsilon"] <= 3
    assert (report["training"]["steps_charged"], report["training"]["updates"]) == (30, [20, 30])
    assert sorted(spends(out)) == ["calibration", "schema discovery", "training", "training"]
    assert len(read(grant)["entries"]) == 5
    assert executions(out, "Trainer") == 2
    assert (out / "pipeline/Calibrator/release/1/release.json").read_bytes() == release
    assert read(out / "summary.json")["test"]["accuracy"] > 0.7
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0

"""The first release read "13/03/55" as 2055, so such a frame now has another cache key."""

import numpy as np
import pandas as pd
import pytest

import tfdpsc
from tests.support import read
from tfdpsc.components import example_gen
from tfdpsc.data import reading

pytestmark = pytest.mark.unchecked

X = np.linspace(-1, 1, 600).round(3)


def fit(folder, year, x=X):
    frame = pd.DataFrame({"x": x, "born": f"{year}-03-13", "y": np.where(x > 0, "a", "b")})
    schema = {"columns": {"x": {"type": "number", "range": [-1, 1]}}}
    tfdpsc.fit(
        None, frame, "y", schema=schema, epsilon=8, total_epsilon=20, steps=2, output_dir=folder
    )
    return len(read(folder / "ledger.json")["entries"])


@pytest.mark.slow
def test_a_rerun_does_not_pay_again_but_other_data_trains(tmp_path, monkeypatch):
    with monkeypatch.context() as first_release:
        first_release.setattr(example_gen.split, "__defaults__", (1, None, None))
        paid = fit(tmp_path, 2055)
    assert fit(tmp_path, 2055) == paid
    with pytest.raises(tfdpsc.InputError, match=r"tfdpsc\.load"):
        fit(tmp_path, 1955)
    assert len(read(tmp_path / "ledger.json")["entries"]) == paid
    assert fit(tmp_path, 1955, X / 2) == 2 * paid


@pytest.mark.slow
def test_a_frame_in_a_notation_that_is_new_does_not_pay_again(tmp_path, monkeypatch):
    frame = pd.DataFrame({"x": X, "seen": "07mar2023", "y": np.where(X > 0, "a", "b")})
    options = {"epsilon": 8, "total_epsilon": 20, "steps": 2, "groups": "none"}
    with monkeypatch.context() as earlier:
        earlier.setattr(example_gen, "EDITION", 3)
        earlier.setattr(example_gen.split, "__defaults__", (3, None, None))
        earlier.setitem(reading.read.__kwdefaults__, "version", 1)
        tfdpsc.fit(None, frame, "y", output_dir=tmp_path, **options)
    paid = read(tmp_path / "ledger.json")["entries"]
    tfdpsc.fit(None, frame, "y", output_dir=tmp_path, **options)
    assert read(tmp_path / "ledger.json")["entries"] == paid

"""The scripts in `examples/`, on small data."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support import blobs, read, tfdpsc


def example(name, *arguments):
    script = Path(__file__).parents[2] / "examples" / f"{name}.py"
    runpy.run_path(str(script))["main"](*map(str, arguments))


@pytest.mark.slow
def test_table(tmp_path):
    x, y = blobs(6000, spread=4.0)
    table = pd.DataFrame(x[:, :3], columns=[*"abc"]).assign(outcome=np.array([*"pqr"])[y])
    table.to_csv(tmp_path / "t.csv", index=False)
    example("table", tmp_path / "t.csv", "outcome", tmp_path / "serving")
    assert tfdpsc("verify", model_dir=tmp_path / "serving/1") == 0


@pytest.mark.slow
def test_image_folder(tmp_path, capfd):
    generator = np.random.default_rng(0)
    for index in range(400):
        stripes = np.tile([0, 0, 150, 150], (16, 4)) + generator.integers(0, 100, (16, 16))
        folder = tmp_path / "pictures" / ("across" if index % 2 else "down")
        folder.mkdir(parents=True, exist_ok=True)
        picture = stripes.T if index % 2 else stripes
        Image.fromarray(picture.astype(np.uint8)).save(folder / f"{index}.png")
    example("image_folder", tmp_path / "pictures", tmp_path / "pictures/down", tmp_path / "out")
    assert read(tmp_path / "out/summary.json")["test"]["accuracy"] > 0.9
    assert capfd.readouterr().out.count(".png") == 200


@pytest.mark.slow
def test_own_model(tmp_path):
    example("own_model", tmp_path)
    assert read(tmp_path / "serving/1/assets.extra/privacy.json")["privacy"]["epsilon"] <= 3

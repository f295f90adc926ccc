"""A unit with no label counts in N, and contributes nothing."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.support import blobs, read, tfdpsc, train_and_evaluate
from tfdpsc.components import example_gen
from tfdpsc.components.inputs import MemoryData
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings
from tfdpsc.data import reading
from tfdpsc.data.source import InMemory, Source

pytestmark = pytest.mark.unchecked


def table():
    x, y = blobs(600)
    labels = np.where(np.arange(600) % 10 < 3, "", np.array(["a", "b", "c"])[y])
    return pd.DataFrame({"who": np.arange(600) // 2, "u": x[:, 0], "v": x[:, 1], "y": labels})


def examples_of(source, folder, **options):
    with Run(folder, Settings.of(options)).locked() as run:
        return example_gen.split(run, source, run.settings.fractions).sibling("examples")


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(("group", "units"), [(None, 600), ("who", 300)])
def test_n_counts_every_unit(tmp_path, caplog, form, group, units):
    path = tmp_path / f"data.{form}"
    getattr(table(), f"to_{form}")(path, index=False)
    examples = examples_of(Source(str(path), label="y", group_column=group), tmp_path / "out")
    assert examples["num_units"] == units
    kept = [examples.split(name).labels for name in examples["edges"]]
    assert sorted(np.concatenate(kept)) == sorted(filter(None, table()["y"]))
    assert "costs accuracy" in caplog.text


def test_n_counts_images_in_no_class_folder(tmp_path):
    for name in ("a/1", "a/2", "b/1", "b/2", "loose"):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8)).save(tmp_path / "images" / f"{name}.png")
    for sampling in ("poisson", "fixed"):
        examples = examples_of(
            Source(str(tmp_path / "images"), classes=("a", "b")), tmp_path / "o", sampling=sampling
        )
        assert examples["num_units"] == 5


@pytest.mark.slow
def test_fixed_batches_keep_their_population_and_no_blank_is_scored(tmp_path):
    table().to_csv(tmp_path / "data.csv", index=False)
    flags = {"label": "y", "classes": "a,b,c", "sampling": "fixed", "steps": 3, "method": "sr"}
    flags |= {"calibration_fraction": 0.2, "test_fraction": 0.15, "push_anyway": True}
    assert train_and_evaluate(data=tmp_path / "data.csv", output_dir=tmp_path / "o", **flags) == 0
    assert read(tmp_path / "o/privacy.json")["num_examples"] == 600
    graph = Run.load(tmp_path / "o")
    assert len(graph.examples.split("train")) == 390
    labels = graph.test_scores.read()[0]
    assert len(labels) == graph.examples.split("test").has_label.sum() < 90
    assert labels.min() == 0


def test_a_frame_with_blank_labels_keeps_its_released_cache_key():
    frame = pd.DataFrame({"v": [1, 2, 3, 4], "y": ["a", None, "b", ""]})
    assert MemoryData(reading.read(InMemory(frame, "y"))).fingerprint() == (
        "8a8c486cb85c5d32f5eafd504e40f19fa4e8cf777af38f1be56d2439a914c1de"
    )


def test_unlabelled_units_do_not_turn_a_text_column_into_numbers(tmp_path):
    kinds = np.arange(6000) % 2
    y = np.where(np.arange(6000) % 5 < 3, "", np.array(["a", "b"])[kinds])
    pd.DataFrame({"c": np.array(["p", "q"])[kinds], "y": y}).to_csv(tmp_path / "d.csv", index=False)
    flags = {"label": "y", "steps": 1, "insecure_seed": 0, "output_dir": tmp_path / "o"}
    assert tfdpsc("train", data=tmp_path / "d.csv", **flags) == 0
    schema = read(Run.load(tmp_path / "o").schema.path / "schema.json")
    assert schema["columns"][0]["type"] == "category"

"""Feature extraction reports its progress, carries on, and never takes another block's file."""

import contextlib
import csv

import keras
import numpy as np
import pytest

from tests.pretrained.samples import COMMIT
from tests.support import read, tfdpsc
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.models import hub
from tfdpsc.models.layers.text_encoder import TextEncoder
from tfdpsc.models.network import Network
from tfdpsc.serving.predictions import LocalSession
from tfdpsc.training import extraction, features

pytestmark = pytest.mark.unchecked

SCHEMA = Schema("array", ("a", "b"), (3,))
ROWS = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_and_costly(monkeypatch):
    monkeypatch.setattr(features, "COSTLY_WEIGHTS", 1)
    monkeypatch.setattr(features, "_BLOCK_VALUES", 1)  # 16 rows
    monkeypatch.setattr(features, "_BLOCK_TEXTS", 100)


def scaling(weight=1.0, most=None):
    """ReLU's bound leaves the made-up row as it is, so that only the settings tell of it."""
    inputs = keras.Input((3,), name="inputs")
    dense = keras.layers.Dense(3, use_bias=False, name="dense")
    model = keras.Model(inputs, keras.layers.ReLU(most, name="relu")(dense(inputs)), name="front")
    dense.set_weights([weight * np.eye(3)])
    return model


def extract(folder, model, rows=ROWS, stop_at=None):
    heard = []

    def hear(percent):
        heard.append(percent)
        if percent == stop_at:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), extraction.tracked(folder / "features", hear):
        return features.compute_features(model, Records(rows, None), SCHEMA, folder), heard
    return None, heard


def interrupt_and_mark(folder):
    """Leaves two blocks, overwritten with −1 to show wherever they are used."""
    extract(folder, scaling(), stop_at=50)
    paths = list((folder / "features").iterdir())
    assert len(paths) == 2 and not any(path.stat().st_mode & 0o077 for path in paths)
    for path in paths:
        np.save(path, np.full((16, 3), -1, np.float32))


def test_extraction_carries_on_and_cleans_up(tmp_path):
    interrupt_and_mark(tmp_path)
    with extraction.tracked(tmp_path / "features", print):
        pass  # A step that needs no features leaves them for the one that does.
    found, heard = extract(tmp_path, scaling())
    assert heard == list(range(0, 101, 5)) and list(tmp_path.iterdir()) == []
    assert (found[:32] == -1).all()
    np.testing.assert_array_equal(found[32:], ROWS[32:].clip(0))


def test_progress_is_the_same_for_any_number_of_rows(tmp_path):
    first, *others = (extract(tmp_path, scaling(), ROWS[:count])[1] for count in (64, 63, 5))
    assert others == [first, first]


@pytest.mark.parametrize(
    ("options", "rows"), [({"weight": 2.0}, ROWS), ({"most": 1.0}, ROWS), ({}, np.roll(ROWS, 1, 0))]
)
def test_features_of_another_model_or_other_rows_are_never_used(options, rows, tmp_path):
    interrupt_and_mark(tmp_path)
    model = scaling(**options)
    np.testing.assert_array_equal(extract(tmp_path, model, rows)[0], model(rows))


@pytest.mark.slow
def test_the_last_block_of_an_image_encoder_trains(tiny_hub, tmp_path):
    x = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)
    np.savez(tmp_path / "x.npz", x_train=x, y_train=np.arange(200) % 2, class_names=["a", "b"])
    flags = {"model": "hf://tiny/vit", "unfreeze": 1, "steps": 3, "epsilon": 8}
    assert tfdpsc("train", data=tmp_path / "x.npz", output_dir=tmp_path / "out", **flags) == 0
    folder = tmp_path / "out/pipeline/Trainer/model/1"
    before, after = (Network.load(folder / name).model for name in ("initial", "network"))
    moved = [
        not np.array_equal(before.get_layer(name).weights[0], after.get_layer(name).weights[0])
        for name in ("block_0", "block_1")
    ]
    assert moved == [False, True]


@pytest.mark.slow
def test_an_interrupted_text_run_ends_in_an_export_that_needs_no_hub(
    tiny_hub, tmp_path, monkeypatch, caplog
):
    generator, out = np.random.default_rng(0), tmp_path / "out"
    with (tmp_path / "notes.csv").open("w", newline="") as file:
        rows = [("note", "age", "label")]
        for n in range(1500):
            note = ("my card ", "unaffable café ")[n % 2] * generator.integers(2, 6)
            rows.append((f"{note}{n}", generator.integers(20, 60), "ab"[n % 2]))
        csv.writer(file).writerows(rows)
    flags = {"data": tmp_path / "notes.csv", "label": "label", "text_columns": "note"}
    flags |= {"model": "hf://tiny/distilbert", "output_dir": out, "epsilon": 8, "steps": 100}
    computed, kept = [], extraction.kept

    def counting(key, inputs, compute):
        def once():
            computed.append(inputs["note"][0])
            if len(computed) == 4:
                raise KeyboardInterrupt
            return compute()

        return kept(key, inputs, once)

    monkeypatch.setattr(extraction, "kept", counting)
    with contextlib.suppress(KeyboardInterrupt):
        assert tfdpsc("run", **flags) != 0
    assert len(list((out / "pipeline/features").iterdir())) == 3

    monkeypatch.setattr(hub, "_download", None)
    assert tfdpsc("run", **flags) == 0
    assert "trains again" not in caplog.text
    assert len(set(computed)) == len(computed) - 1 and not (out / "pipeline/features").exists()
    assert read(out / "summary.json")["test"]["accuracy"] > 0.9
    assert f"hf://tiny/distilbert at revision {COMMIT}" in (out / "privacy.json").read_text()
    shipped = keras.saving.load_model(out / "model.keras")
    assert any(isinstance(layer, TextEncoder) for layer in shipped.layers)
    [export] = (path.parent for path in out.glob("serving/**/saved_model.pb"))
    notes = np.array([b"my card my card my card 7", b"\xff", "unaffable café " * 3 + "8"], object)
    answers = LocalSession(export).run(
        "serving_default", {"note": notes, "age": np.full(3, 30, "f")}
    )
    assert answers["probabilities"].argmax(1)[[0, 2]].tolist() == [0, 1]

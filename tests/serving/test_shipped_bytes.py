"""A shareable file is a function of the private releases and of public inputs alone."""

import dataclasses
import shutil
import subprocess
import sys
import time

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfdpsc
from tests import support
from tests.serving.exports import AGE, IMAGES, TABLE, VECTORS
from tests.support import ROOT, blobs
from tfdpsc import files
from tfdpsc.models.build import build_network
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.models.stored import shareable_model

pytestmark = pytest.mark.unchecked

SEEDED = {"seed": 0, "insecure_seed": 0, "steps": 4, "num_checkpoints": 2}


def use_up_counters():
    """Stands for work on the exact data: more traces, more layers and other addresses."""
    kept = [layers.Dense(1), layers.Dropout(0.1), layers.Identity(), keras.Input((1,)) + 1]
    for size in range(1, 12):
        kept.append(tf.function(tf.square).get_concrete_function(tf.zeros(size)))
    return kept


def shareable(folder):
    """The split key's public name is drawn anew for each run, so the reports are left out."""
    hashes = {**files.hash_tree(folder / "serving/1"), **files.hash_tree(folder / "model.keras")}
    return {name: sha for name, sha in hashes.items() if "privacy." not in name}


def dropout_mlp():
    hidden = [layers.Dense(4, "tanh"), layers.Dropout(0.2), layers.Dense(3, "softmax", name="own")]
    return keras.Sequential([keras.Input((6,)), *hidden])


def recurrent():
    inputs = keras.Input((6,))
    x = layers.Bidirectional(layers.LSTM(2))(layers.Reshape((3, 2))(inputs / 2))
    return keras.Model(inputs, keras.Sequential([layers.Dense(3)])(x))


def lookup():
    inputs = {
        "a": keras.Input((1,), name="a"),
        "town": keras.Input((1,), dtype="string", name="town"),
    }
    town = layers.StringLookup(vocabulary=["basel", "bern"], output_mode="one_hot")(inputs["town"])
    x = layers.Concatenate()([inputs["a"], keras.ops.cast(town, "float32")])
    return keras.Model(inputs, layers.Dense(3)(x))


def table(rows=400):
    x, y = blobs(rows)
    return pd.DataFrame({"a": x[:, 0], "town": np.where(x[:, 1] > 0, "basel", "bern"), "y": y})


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (dropout_mlp, "mcdo"),
        pytest.param(recurrent, "sctd", marks=pytest.mark.slow),
        pytest.param(lookup, "sr", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_same_releases_give_the_same_bytes_after_other_work(
    make, method, tmp_path, monkeypatch
):
    data = (table(), "y") if make is lookup else blobs(400)
    for name in ("first", "second"):
        options = {"weights": "public", "calibration_fraction": 0.3, "output_dir": tmp_path / name}
        keras.utils.set_random_seed(0)
        model = make()
        with monkeypatch.context() as patch:  # Dropout's masks are no function of any seed.
            patch.setattr("secrets.randbits", lambda bits: 1)
            classifier = tfdpsc.fit(model, *data, **options, **SEEDED)
        classifier.calibrate(method=method).export(tmp_path / name / "serving", push_anyway=True)
        assert [x.name for x in classifier.model.layers][-1] == model.layers[-1].name
        _kept = use_up_counters()
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
    assert shareable(tmp_path / "first") == shareable(tmp_path / "second")

    shipped = keras.saving.load_model(tmp_path / "second/model.keras")
    assert np.array_equal(support.flat_weights(shipped), support.flat_weights(classifier.model))
    if make is dropout_mlp:
        assert [layer.name for layer in shipped.layers] == ["dense", "dropout", "own"]
        serve = tf.saved_model.load(tmp_path / "second/serving/1").signatures["serving_default"]
        scores = serve(inputs=data[0][:5])["score"].numpy()
        assert scores == pytest.approx(classifier.predict(data[0][:5]).score, rel=1e-4)


@pytest.mark.slow
def test_a_new_process_exports_the_bytes_of_the_one_that_searched(tmp_path):
    """The search has counted its secret trials, and has read the exact cells."""

    frame = table(1500)
    frame.loc[7, "town"] = "Zürich"
    frame.to_csv(tmp_path / "t.csv", index=False)
    flags = {"data": tmp_path / "t.csv", "label": "y", "trials": 2, "steps": 4}
    assert support.tfdpsc("tune", **flags, output_dir=tmp_path / "a") == 0
    again = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for made in ("serving", "pipeline/Exporter"):
        shutil.rmtree(again / made)
    (again / "model.keras").unlink()
    arguments = [f"--{name}={value}" for name, value in {**flags, "output_dir": again}.items()]
    subprocess.run([sys.executable, ROOT / "launch/tune.py", *arguments], check=True)
    for name in ("serving/1", "model.keras", "privacy.json"):
        assert files.hash_tree(again / name) == files.hash_tree(tmp_path / "a" / name)


@pytest.mark.parametrize(
    ("model", "schema"),
    [
        ("mlp", VECTORS),
        ("linear", TABLE),
        ("linear", dataclasses.replace(TABLE, columns=(AGE,))),
        *(pytest.param(name, IMAGES, marks=pytest.mark.slow) for name in ("cnn", "scatter")),
    ],
)
def test_a_new_network_and_a_loaded_one_ship_the_same_bytes(model, schema, tmp_path):
    """In the first release, only a search's first trial trained the new one."""
    build_network(ModelChoice(model), schema).save(tmp_path / "new")
    Network.load(tmp_path / "new").save(tmp_path / "loaded")
    assert shareable_model(tmp_path / "new") == shareable_model(tmp_path / "loaded")

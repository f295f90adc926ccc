"""Models with several inputs, and datasets, from `fit` to the server."""

import threading

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfdpsc
from tests.serving.client import MODEL, call
from tests.support import blobs, executions, save_blobs, spends
from tfdpsc.privacy.verification import verify
from tfdpsc.serving.preview import Preview

pytestmark = pytest.mark.unchecked

CARDS = [2**40, 2**40 + 1]  # float32 cannot tell these apart.
slices = tf.data.Dataset.from_tensor_slices


def visits(rows, seed):
    """The class is the number of signs, and each input holds one sign."""
    generator = np.random.default_rng(seed)
    signs = generator.integers(0, 2, (4, rows))
    x = {
        "scan": (generator.integers(0, 80, (rows, 6, 6, 1)).T + 170 * signs[0]).T.astype(np.uint8),
        "Home town": np.array(["Ely", "Łódź"])[signs[1]],
        "card": np.take(CARDS, signs[2]),
        "ward": 2 * generator.integers(0, 2, rows) + signs[3],
        "age": generator.normal(50, 10, (rows, 1)),
    }
    return x, (signs.sum(axis=0) > 2).astype(int)


def visits_model():
    scan, age = keras.Input((6, 6, 1), name="scan"), keras.Input((1,), name="age")
    town = keras.Input((), dtype="string", name="Home town")
    card = keras.Input((), dtype="int64", name="card")
    ward = keras.Input((), dtype="int32", name="ward")
    branches = [
        layers.GlobalAveragePooling2D()(layers.Conv2D(4, 3, activation="tanh")(scan)),
        layers.Embedding(3, 3)(layers.StringLookup(vocabulary=["Ely", "Łódź"])(town)),
        layers.Embedding(3, 3)(layers.IntegerLookup(vocabulary=CARDS)(card)),
        layers.Embedding(4, 3)(ward),
        layers.Normalization()(age),
    ]
    output = layers.Dense(1, "sigmoid")(layers.Concatenate()(branches))
    return keras.Model([scan, town, card, ward, age], output)


@pytest.mark.slow
def test_a_picture_and_its_metadata_from_a_dataset_to_the_server(tmp_path, with_safety_nets):
    model, (x, y) = visits_model(), visits(300, 2)
    options = {"steps": 80, "learning_rate": 2, "weights": "public", "output_dir": tmp_path / "out"}
    for data in ([slices(visits(3000, 0)).shuffle(3000).batch(64)], visits(3000, 0)):
        classifier = tfdpsc.fit(model, *data, epsilon=8, **options)
    assert executions(tmp_path / "out", "Trainer") == 1
    classifier.calibrate(slices(visits(1000, 1)), target_coverage=1.0, method="sr")

    answers = tfdpsc.load(tmp_path / "out").predict(x)
    assert np.mean(answers.top_class == y) > 0.95  # Any three signs give 0.81.
    assert np.array_equal(classifier.predict(list(x.values())).score, answers.score)

    pushed = classifier.export(tmp_path / "serving")
    verify(pushed)
    rows = [{k.replace(" ", "_"): v[row].tolist() for k, v in x.items()} for row in range(20)]
    rows[0]["ward"], rows[1]["ward"], rows[2]["age"] = 4, 2**32, [float("nan")]
    server = Preview(pushed.parent, None, 1 << 20, lambda folder: None).listen("127.0.0.1", 0)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        port, path = int(server.effective_port), f"{MODEL}:predict"
        served = call(port, path, {"instances": rows})[1]["predictions"]
        status, refusal = call(port, path, {"instances": [{**rows[3], "ward": 0.5}]})
    finally:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(server.close)
        thread.join(10)
    assert [row["accepted"] for row in served] == [False] * 3 + [True] * 17
    chances = [row["probabilities"] for row in served[3:]]
    np.testing.assert_allclose(chances, answers.probabilities[3:20], atol=1e-4)
    assert status == 400 and "integers" in refusal["error"]


@pytest.mark.slow
def test_an_embedding_for_each_column_of_a_dataframe(tmp_path):
    x, _ = visits(4000, 0)
    frame = pd.DataFrame({"home-town": x["Home town"], "ward": x["ward"], "age": x["age"][:, 0]})
    frame["y"] = (frame["home-town"] == "Ely") & (frame["ward"] % 2 == 0)
    inputs = {
        "home-town": keras.Input((1,), dtype="string", name="home-town"),
        "ward": keras.Input((1,), dtype="int64", name="ward"),
        "age": keras.Input((1,), name="age"),
    }
    towns = layers.StringLookup(vocabulary=["Ely", "Łódź"])(inputs["home-town"])
    tables = [layers.Embedding(3, 3)(towns), layers.Embedding(4, 3)(inputs["ward"])]
    branches = [*map(layers.Flatten(), tables), layers.Rescaling(0.01)(inputs["age"])]
    model = keras.Model(inputs, layers.Dense(2)(layers.Concatenate()(branches)))
    options = {"steps": 60, "learning_rate": 2, "weights": "public"}
    classifier = tfdpsc.fit(model, frame[:3000], "y", epsilon=8, **options)
    classifier.calibrate(frame[3000:], "y", target_coverage=1.0, method="sr")
    new = frame[:200].copy()
    new.loc[0, "ward"] = 9
    answers = classifier.predict(new)
    assert answers.accepted.tolist() == [False] + [True] * 199
    assert np.mean(answers.top_class == new["y"]) > 0.95
    assert verify(classifier.export(tmp_path))


def test_an_id_out_of_range_is_refused_before_any_spend(tmp_path):
    x, y = visits(200, 0)
    x["ward"][7] = 4
    with pytest.raises(tfdpsc.InputError, match="1 have an id that its Embedding lacks"):
        tfdpsc.fit(visits_model(), x, y, weights="public", output_dir=tmp_path)
    assert spends(tmp_path) == []


def test_a_vocabulary_from_the_private_arrays_is_refused():
    x = {"name": np.array([f"person {n}" for n in range(60)]), "numbers": blobs(60)[0]}
    name, numbers = keras.Input((), dtype="string", name="name"), keras.Input((6,), name="numbers")
    lookup = layers.StringLookup()
    lookup.adapt(x["name"])
    joined = layers.Concatenate()([layers.Embedding(61, 2)(lookup(name)), numbers])
    model = keras.Model([name, numbers], layers.Dense(3)(joined))
    with pytest.raises(tfdpsc.InputError, match="this data's own vocabulary"):
        tfdpsc.fit(model, x, blobs(60)[1], weights="public")


@pytest.mark.slow
def test_paths_serve_as_data_throughout(tmp_path):
    x, y = blobs(1500, seed=1)
    np.savez(tmp_path / "held_out.npz", x=x, y=y)
    path = save_blobs(tmp_path / "train.npz")
    classifier = tfdpsc.fit("linear", path, steps=20, output_dir=tmp_path / "out")
    classifier.calibrate(tmp_path / "held_out.npz", target_coverage=1.0)
    answers = classifier.predict(str(tmp_path / "held_out.npz"))
    assert classifier.classes == ("a", "b", "c") and np.mean(answers.prediction == y) > 0.7
    assert np.array_equal(classifier.predict(slices(x).batch(32)).score, answers.score)
    assert spends(tmp_path / "out") == ["training", "calibration"]


@pytest.mark.slow
def test_pate_takes_several_inputs_as_datasets():
    def halves(rows, seed):
        x, y = blobs(rows, seed, spread=4)
        return (x[:, :1], x[:, 1:]), y

    inputs = [keras.Input((1,)), keras.Input((5,))]
    model = keras.Model(inputs, layers.Add()([layers.Dense(3)(each) for each in inputs]))
    public = slices(halves(200, 1)).batch(32)
    options = {"classes": [0, 1, 2], "teachers": 60, "epsilon": 8, "steps": 60}
    options |= {"learning_rate": 0.5, "teacher_learning_rate": 0.1}
    student = tfdpsc.fit_pate(model, slices(halves(1800, 0)), None, public, **options)
    student.calibrate(*halves(600, 2))
    assert student.evaluate(*halves(300, 3))["accuracy"] > 0.8

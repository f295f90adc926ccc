"""Each habit that would make ε false is refused before any spend, and its cure works."""

import functools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tfdpsc
from tests import support
from tests.habits import augmented, patients, visits
from tests.support import blobs, read, spends

QUICK = {"steps": 2, "num_checkpoints": 1}


@pytest.fixture
def train(tmp_path, capsys, monkeypatch):
    """Returns the refusal's text, or the report of a run that passed."""
    monkeypatch.chdir(tmp_path)

    def run(**flags):
        status = support.tfdpsc("train", output_dir="out", **QUICK, **flags)
        if status == 0:
            return read("out/privacy.json")
        assert (status, spends("out")) == (2, [])
        return " ".join(capsys.readouterr().err.split())

    return run


def save_pictures(root, x, paths):
    for picture, path in zip(x, paths, strict=True):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(root / path)


def test_people_who_repeat(train):
    visits(people=400, rows=3).to_csv("visits.csv", index=False)
    flags = {"data": "visits.csv", "label": "y", "classes": "cold,flu"}
    assert "'patient' seems to name people" in train(**flags)
    assert "'patient' seems to name people" in train(**flags, drop_columns="patient")
    report = train(**flags, group_column="patient")
    assert (report["unit"], report["num_examples"]) == ("person", 400)


@pytest.mark.slow
def test_the_report_names_what_was_declared(train):
    table = visits(people=400, rows=3)
    table.assign(age=(table["age"] - table["age"].mean()) / table["age"].std()).to_csv("z.csv")
    flags = {"data": "z.csv", "label": "y", "classes": "cold,flu", "drop_columns": "patient"}
    assert "--public=scaling" in train(**flags, group_column="none")
    public = " ".join(train(**flags, group_column="none", public="scaling")["public"])
    assert "a different person's" in public and "scaled" in public


def test_people_beside_pictures_and_arrays(train, tmp_path):
    x, y, _ = augmented(sources=120, copies=1)
    people = np.arange(120) // 4
    np.savez("arrays.npz", x=x, y=y, subject=people)
    assert "'subject' seems to name people" in train(data="arrays.npz")
    paths = [f"{label}/p{people[n]}/{n}.png" for n, label in enumerate(y)]
    save_pictures(tmp_path / "scans", x, paths)
    assert "--group_column=folder" in train(data="scans")
    rows = (f"scans/{path},{y[n]},{people[n]}" for n, path in enumerate(paths))
    (tmp_path / "labels.csv").write_text("\n".join(["file,y,patient_id", *rows]))
    assert "'patient_id' seems" in train(data="labels.csv", label="y", image_column="file")


@pytest.mark.slow
def test_people_in_the_index_of_a_frame():
    table = visits(people=400, rows=3).set_index("patient")
    with pytest.raises(tfdpsc.InputError, match="'patient' seems to name people"):
        tfdpsc.fit(None, table, "y")
    assert tfdpsc.fit(None, table, "y", groups="patient", classes=["cold", "flu"], **QUICK).privacy


@pytest.mark.slow
def test_augmented_pictures(train, tmp_path):
    x, y, sources = augmented(sources=60, copies=3)
    save_pictures(tmp_path / "flat", x, [f"{y[n]}/{n}.png" for n in range(len(x))])
    assert "near copy" in train(data="flat")
    save_pictures(tmp_path / "nested", x, [f"{y[n]}/{sources[n]}/{n}.png" for n in range(len(x))])
    assert train(data="nested", group_column="folder", model="linear")["num_examples"] == 60


@pytest.mark.slow
def test_a_class_folder_of_one_picture(train, tmp_path):
    x, y, _ = augmented(sources=120, copies=1)
    names = ["sarcoma", *np.array(["benign", "melanoma"])[y[1:]]]
    save_pictures(tmp_path / "skin", x, [f"{name}/{n}.png" for n, name in enumerate(names)])
    assert "are in 'sarcoma'" in train(data="skin")
    assert train(data="skin", classes="benign,melanoma,sarcoma", model="linear")["privacy"]


@pytest.mark.slow
def test_a_draft_is_no_declaration_and_holds_no_rare_name(train, tmp_path):
    table = patients(2000)
    table.loc[7, "y"], table.loc[10:14, "ward"] = "scrapie", "Isolation"
    table.to_csv("rare.csv", index=False)
    assert support.tfdpsc("schema", data="rare.csv", label="y", schema="draft.json") == 0
    assert "The schema is a draft" in train(data="rare.csv", schema="draft.json")
    draft = read("draft.json")
    del draft["note"]
    assert "scrapie" not in str(draft) and "isolation" not in str(draft).lower()
    (tmp_path / "draft.json").write_text(json.dumps(draft))
    assert train(data="rare.csv", schema="draft.json")["privacy"]["private"]


def test_a_dataset_that_repeats(tmp_path):
    dataset = tf.data.Dataset.from_tensor_slices(blobs(200)).repeat(3).batch(50)
    with pytest.raises(tfdpsc.InputError, match=r"are copies of.*`epochs`.*class_weights"):
        tfdpsc.fit(None, dataset, output_dir=tmp_path)
    assert spends(tmp_path) == []


def fitted_model():
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, name="baseline")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(*blobs(32))
    return model


@pytest.mark.slow
def test_a_model_that_was_fitted_first(train, tmp_path, blobs_file):
    x, y = blobs(3000)
    for call in (tfdpsc.fit, functools.partial(tfdpsc.fit_teachers, teachers=150)):
        with pytest.raises(tfdpsc.InputError, match=r'baseline has weights.*weights="reset"'):
            call(fitted_model(), x, y, ledger=tmp_path / "ledger.json")
    assert spends(tmp_path) == []
    flags = {"data": blobs_file, "model": f"{__file__}:fitted_model"}
    assert "baseline has weights" in train(**flags)
    assert "the imported model's architecture" in train(**flags, weights="reset")["public"]


@pytest.mark.slow
def test_calibration_data_is_checked_too(tmp_path):
    x, y = blobs(1200)
    classifier = tfdpsc.fit(None, x[:600], y[:600], classes=[0, 1, 2], output_dir=tmp_path, **QUICK)
    twice = np.tile(x[600:], (2, 1)), np.tile(y[600:], 2)
    with pytest.raises(tfdpsc.InputError, match="are copies of"):
        classifier.calibrate(*twice)
    assert spends(tmp_path) == ["training"]
    classifier.calibrate(*twice, groups="none")
    assert "a different person's" in " ".join(read(tmp_path / "privacy.json")["public"])


@pytest.mark.slow
def test_the_same_people_in_another_year_do_not_calibrate(tmp_path):
    first, later = (patients(1500, seed).assign(patient_id=range(1500)) for seed in (0, 1))
    schema = {"classes": ["cold", "flu"], "columns": {"patient_id": {"type": "ignore"}}}
    classifier = tfdpsc.fit(None, first, "y", schema=schema, output_dir=tmp_path, **QUICK)
    with pytest.raises(tfdpsc.InputError, match="1,500 of these records name a person"):
        classifier.calibrate(later, "y")
    assert "calibration" not in spends(tmp_path)
    classifier.calibrate(later.assign(patient_id=range(2000, 3500)), "y")


def test_figures_that_were_computed_from_the_data_are_refused():
    x, y = blobs(600)
    counted = {name: len(y) / 3 / count for name, count in enumerate(np.bincount(y))}
    with pytest.raises(tfdpsc.InputError, match='class_weights="balanced"'):
        tfdpsc.fit(None, x, y, classes=[0, 1, 2], class_weights=counted)
    scaler = keras.layers.Rescaling(1 / x.std(), -x.mean() / x.std(), name="scaler")
    with pytest.raises(tfdpsc.InputError, match="scaler has a computed scale"):
        tfdpsc.fit(keras.Sequential([keras.Input((6,)), scaler, keras.layers.Dense(3)]), x, y)

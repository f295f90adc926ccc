"""Datasets, PyDatasets and paths, as `fit` and `predict` read them."""

import itertools
import mmap

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

from tests.support import blobs
from tfdpsc.api import arguments
from tfdpsc.components.inputs import MemoryInputs
from tfdpsc.data import arrays, findings, storage
from tfdpsc.data.readers import memory
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError

X, Y = blobs(70)
SCHEMA = Schema("array", ("0", "1", "2"), (6,))
slices = tf.data.Dataset.from_tensor_slices


def given(x, y=None, classes=None, groups=None, model=None, **options):
    return arguments.data_to_train_on(
        model, x, y, {"classes": classes, "groups": groups, **options}
    )


def generated(make, *shapes):
    specs = (tf.TensorSpec(shapes[0]), tf.TensorSpec(shapes[1], tf.int64))
    return tf.data.Dataset.from_generator(make, output_signature=specs)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[32 * index :][:32], Y[32 * index :][:32]


class EndlessBatches(Batches):
    num_batches = None


FORMS = {
    "records": lambda: slices((X, Y)),
    "batches": lambda: slices((X, Y)).batch(32).prefetch(1),
    "reshuffled": lambda: slices((X, Y)).shuffle(70).batch(8),
    "fixed batches": lambda: slices((X, Y)).batch(7, drop_remainder=True),
    "batches of one": lambda: slices((X, Y)).batch(1, drop_remainder=True),
    "label column": lambda: slices((X, Y[:, None])),
    "unknown length": lambda: slices((X, Y)).filter(lambda x, y: y >= 0),
    "a part of an endless one": lambda: (
        slices((X, Y)).repeat().filter(lambda x, y: y >= 0).take(70)
    ),
    "sampled": lambda: tf.data.Dataset.sample_from_datasets(
        [slices((X[:9], Y[:9])), slices((X[9:], Y[9:]))]
    ),
    "unknown shapes": lambda: generated(lambda: zip(X, Y, strict=True), None, None),
    "PyDataset": Batches,
    "generator": lambda: ((X[i : i + 9], Y[i : i + 9]) for i in range(0, 70, 9)),
    "dict of one": lambda: slices(({"x": X}, Y)).batch(9),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_stream_is_the_same_data_as_its_arrays(form):
    assert given(FORMS[form]()).fingerprint() == given(X, Y).fingerprint()
    records = arguments.labelled_records(FORMS[form](), None, SCHEMA)
    order = np.argsort(records.x[:, 0])
    assert records.labels[order].tolist() == Y[np.argsort(X[:, 0])].astype(str).tolist()


@pytest.mark.parametrize("size", [None, 6, 32])
@pytest.mark.parametrize("width", [3, 6])
def test_one_hot_labels_are_told_from_batches(size, width):
    hot = np.eye(width)[Y]
    dataset = slices((X, hot))
    found = given(dataset.batch(size) if size else dataset)
    assert found.fingerprint() == given(X, hot).fingerprint()


def test_predictions_keep_their_order_or_say_so(caplog):
    fixed = slices(X).batch(7, drop_remainder=True)
    for dataset in (slices(X), fixed, slices((X, Y, Y)).batch(4), Batches(), [X]):
        assert np.array_equal(arguments.prediction_rows(dataset, SCHEMA).records.x, X)
    assert not caplog.text
    arguments.prediction_rows(slices(X).shuffle(9).batch(4), SCHEMA)
    assert "shuffle=False" in caplog.text


def test_folders_keep_their_class_names(tmp_path):
    for name, shade in (("1", 10), ("10", 20), ("2", 30)):
        (tmp_path / name).mkdir()
        Image.new("L", (8, 8), shade).save(tmp_path / name / "a.png")
        (tmp_path / name / "a.txt").write_text(f"café {shade}")
    for mode in ("int", "categorical"):
        pictures = keras.utils.image_dataset_from_directory(
            tmp_path, "inferred", mode, image_size=(8, 8)
        )
        found = given(pictures.cache().prefetch(1)).dataset
        assert found.declared.classes == ("1", "10", "2") and found.declared.kind == "image"
        shades = dict(zip(found.records.labels, found.records.x[:, 0, 0, 0], strict=True))
        assert shades == {"1": 10, "10": 20, "2": 30}
    assert given(pictures.map(lambda x, y: (x, y[:, ::-1]))).dataset.declared.classes[1] == "1"
    texts = given(keras.utils.text_dataset_from_directory(tmp_path)).dataset.records
    assert dict(zip(texts.labels, texts.column("text"), strict=True))["10"] == "café 20"


def test_a_dataset_of_dicts_may_name_its_labels_and_people():
    people = np.arange(70) // 2
    columns = {"a": X[:, 0], "job": np.array(["cook", "vet"])[Y % 2], "y": Y, "who": people}
    table = given(slices(columns).shuffle(70).batch(8), "y", groups="who")
    assert table.fingerprint() == given(pd.DataFrame(columns), "y", groups="who").fingerprint()
    arrays = given(slices(({"x": X, "who": people}, Y)).shuffle(70), groups="who")
    assert arrays.fingerprint() == given(X, Y, groups=people).fingerprint()
    with pytest.raises(InputError, match="may change its order"):
        given(slices((X, Y)), groups=people)


def test_a_large_stream_goes_to_disk(monkeypatch):
    expected = given(X, Y).fingerprint()
    monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 500)
    x, _ = memory.read_stream(memory.Stream(FORMS["generator"]()), None, with_labels=True)
    assert isinstance(x.base, mmap.mmap) and np.array_equal(x, X)
    assert given(FORMS["batches"]()).fingerprint() == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: slices((X, Y)).repeat().batch(8), "is endless"),
        (
            lambda: slices((X, Y)).repeat().filter(lambda x, y: y > 0).shuffle(9).batch(8),
            "is endless",
        ),
        (lambda: slices((X, Y)).batch(8).repeat().unbatch().map(lambda x, y: (x, y)), "is endless"),
        (
            lambda: generated(lambda: itertools.repeat((X, Y)), (None, 6), (None,)),
            "after 10,010 records, of which 70 differ",
        ),
        (
            lambda: (
                (np.arange(4096.0) + 4096 * n, np.arange(4096) % 2) for n in itertools.count()
            ),
            "not ended",
        ),
        (EndlessBatches, "endless"),
        (lambda: slices((X, Y, Y)), "Sample weights.*class_weights"),
        (lambda: slices(X), "no labels"),
        (lambda: slices((X, Y)).skip(70), "empty"),
        (lambda: slices((X, Y)).map(lambda x, y: (x[: y + 1], y)), "differ in shape"),
        (lambda: slices((tf.ragged.constant([[1], [1, 2]]), [0, 1])).batch(2), "ragged"),
        (lambda: slices((X, {"y": Y})), "are a dict"),
        (lambda: slices((["missing.png"], [0])).map(lambda x, y: (tf.io.read_file(x), y)), "fails"),
    ],
)
def test_mistakes_are_named(make, message, monkeypatch):
    monkeypatch.setattr(memory, "_MOST_RECORDS", 20_000)
    with pytest.raises(InputError, match=message):
        given(make())


@pytest.mark.parametrize("record", [(X[0], 0), ("a text", 0), (np.array(["a", "b"]), 0)])
def test_single_records_that_go_round_in_circles_are_refused_early(record):
    with pytest.raises(InputError, match="after 10,000 records, of which 1 differ"):
        given(itertools.repeat(record))


@pytest.mark.parametrize(
    "make",
    [
        lambda: slices((X, Y)).repeat(2).shuffle(140).batch(8),
        lambda: slices((X, Y)).repeat().take(250),
        lambda: itertools.islice(itertools.cycle(zip(X, Y, strict=True)), 250),
    ],
)
def test_a_stream_that_repeats_and_ends_is_found_to_hold_copies(make):
    assert "are copies of" in next(findings.of_dataset(given(make()).dataset, ()))


def test_a_path_is_read_as_the_commands_read_it(tmp_path):
    path = tmp_path / "a.csv"
    found = given(path, "y", [0, 1], "who", drop_columns=["id"])
    expected = {"label": "y", "classes": ("0", "1"), "group_column": "who", "drop_columns": ("id",)}
    assert found == Source(str(path), **expected)
    with pytest.raises(InputError, match="not a path"):
        given(X, Y, drop_columns=["id"])
    with pytest.raises(InputError, match="names of columns"):
        given(path, Y)


def test_a_record_is_never_read_as_a_batch():
    x, y = np.zeros((30, 2, 50), np.float32), np.eye(2, dtype=np.int64)[Y[:30] % 2]
    assert given(slices((x, y)).map(lambda x, y: (x, y))).dataset.records.x.shape == (30, 2, 50)
    assert given(slices((x, y)).batch(2, True)).dataset.records.x.shape == (30, 2, 50)
    for unclear in (
        generated(lambda: zip(x, y, strict=True), (2, 50), (2,)),
        zip(x, y, strict=True),
    ):
        with pytest.raises(InputError, match="one record with a one-hot label"):
            given(unclear)


def test_one_missing_string_does_not_change_how_another_is_read():
    def packed(last):
        return given({"a": X[:3], "b": ["a", np.nan, last]}, [0, 1, 0]).dataset.records.x[:2]

    np.testing.assert_array_equal(packed("b"), packed(None))


def test_public_texts_are_known_by_their_content():
    def key(first, form):
        return MemoryInputs(form(["".join([first, "b"]), None])).fingerprint()

    for form in (lambda texts: np.array(texts, object), pd.Series):
        kept = [key("a", form), form(["".join(["a", "b"])]), key("a", form)]
        assert kept[0] == kept[2] != key("c", form)


def test_the_type_of_undeclared_labels_is_named_as_public():
    assert arrays.LABEL_TYPE_FACT in given(X, Y).dataset.public_facts

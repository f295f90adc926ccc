import socket

import numpy as np
import pytest
import tensorflow as tf

from tfdpsc.data.readers.features import _tfds
from tfdpsc.data.reading import read
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 1), dtype=np.uint8)


def write(path, rows, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, values in row.items():
                feature = example.features.feature[name]
                if values:
                    kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}
                    getattr(feature, kind[type(values[0])]).value.extend(values)
            writer.write(example.SerializeToString())
    return path


def test_example_gens_splits_are_pooled(files, discover):
    rows = [{"v": [1.234], "c": [b"x"], "y": [1]}, {"v": [], "c": [b"z"], "y": [0]}] * 2
    rows.append({"c": [b"x"], "y": [0], "rare diagnosis": [1]})
    for split, part in (("train", rows), ("eval", rows[:2])):
        write(files.folder / f"gen/Split-{split}/data_tfrecord-00000-of-00001.gz", part, "GZIP")
    dataset = files.read(files.folder / "gen", label="y")
    assert {name: column.tolist() for name, column in dataset.records.x.items()} == {
        "c": ["x", "z", "x", "z", "x", "z", "x"],
        "v": ["1.234", "", "1.234", "", "1.234", "", ""],
    }
    assert "rare diagnosis" not in dataset.declared.file_columns
    assert dataset.test is None
    assert len(files.predict(files.folder / "gen", discover(dataset))) == 2
    held_out = read(
        Source(str(files.folder / "gen")), dataset.declared, labelled=True, private=True
    ).records
    assert len(held_out) == 7
    for part in ("Split-train", "Split-train/data_tfrecord-00000-of-00001.gz"):
        with pytest.raises(InputError, match=r"Give .*gen, which"):
            files.read(files.folder / "gen" / part, label="y")


def test_encoded_images_and_vectors(files):
    rows = [
        {"image": [tf.io.encode_png(pixels).numpy()], "height": [8], "label": [i % 2]}
        for i, pixels in enumerate(PIXELS)
    ]
    train = files.read(write(files.folder / "a.tfrecord", rows)).records
    np.testing.assert_array_equal(train.x, PIXELS)
    assert train.labels[:2].tolist() == ["0", "1"]
    rows = [{"x": [0.5, float(i)], "id": [i], "label": [b"ab"[i : i + 1]]} for i in range(2)]
    path = write(files.folder / "b.tfrecords", rows)
    assert files.read(path, drop_columns=("id",)).records.x.tolist() == [[0.5, 0], [0.5, 1]]
    with pytest.raises(InputError, match="--drop_columns"):
        files.read(path)


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_cut_off_file_is_refused(files, compression):
    rows = [{"v": [i], "label": [i % 2]} for i in range(50)]
    path = write(files.folder / "a.tfrecord", rows, compression)
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(InputError, match="cut off"):
        files.read(path)


@pytest.mark.slow
def test_local_tfds_data_needs_no_connection(files, monkeypatch, discover):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("The tests make no connections.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setenv("TFDS_DATA_DIR", str(files.folder))
    tfds = _tfds()

    class TinyShapes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        pkg_dir_path = files.folder

        def _info(self):
            features = {
                "image": tfds.features.Image(shape=(8, 8, 1)),
                "kind": tfds.features.ClassLabel(names=["round", "flat"]),
            }
            return tfds.core.DatasetInfo(
                builder=self,
                features=tfds.features.FeaturesDict(features),
                supervised_keys=("image", "kind"),
                disable_shuffling=True,
            )

        def _split_generators(self, _):
            return {
                "train": self._generate_examples(range(4)),
                "test": self._generate_examples([5]),
            }

        def _generate_examples(self, rows):
            return ((row, {"image": PIXELS[row], "kind": row % 2}) for row in rows)

    before = Source("tfds:tiny_shapes").fingerprint()
    dataset = files.read("tfds:tiny_shapes")
    np.testing.assert_array_equal(dataset.records.x, PIXELS[:4])
    assert dataset.declared.classes == ("round", "flat")
    assert dataset.test.labels.tolist() == ["flat"]
    np.testing.assert_array_equal(
        files.predict("tfds:tiny_shapes", discover(dataset)).x, PIXELS[5:]
    )
    assert Source("tfds:tiny_shapes").fingerprint() == before
    assert not attempts


def test_a_test_split_is_read_like_the_training_split(files):
    rows = [{"v": [i], "ward": [b"a"], "label": [i % 2]} for i in range(6)]
    write(files.folder / "table/train.tfrecord", rows)
    write(files.folder / "table/test.tfrecord", [{"v": [9], "label": [1], "new": [1, 2]}])
    test = files.read(files.folder / "table").test
    assert ({n: list(c) for n, c in test.x.items()}, *test.labels) == (
        {"v": ["9"], "ward": [""]},
        "1",
    )
    for split, side in (("train", 8), ("test", 4)):
        pictures = [tf.io.encode_png(pixels[:side, :side]).numpy() for pixels in PIXELS]
        rows = [{"image": [content], "label": [i % 2]} for i, content in enumerate(pictures)]
        write(files.folder / f"pictures/{split}.tfrecord", rows)
    assert files.read(files.folder / "pictures").test.x.shape == PIXELS.shape

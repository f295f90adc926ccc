import gzip
import struct
import subprocess
import sys

import numpy as np
import pytest

from tfdpsc.data import storage
from tfdpsc.data.reading import read
from tfdpsc.data.records import load_records, save_records
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory, Source
from tfdpsc.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (12, 8, 8), dtype=np.uint8)
Y = np.arange(12, dtype=np.uint8) % 3


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(files, pack=lambda content: content, suffix=""):
    for split, rows in (("train", slice(9)), ("t10k", slice(9, None))):
        files.write(pack(idx(X[rows])), f"idx/{split}-images-idx3-ubyte{suffix}")
        files.write(pack(idx(Y[rows])), f"idx/{split}-labels-idx1-ubyte{suffix}")
    return files.folder / "idx"


def write_npz(files, **arrays):
    np.savez_compressed(files.folder / "data.npz", **arrays)
    return files.folder / "data.npz"


def test_importing_the_readers_loads_no_heavy_library():
    code = (
        "import sys, tfdpsc.data.draft; "
        "print({'tensorflow', 'tensorflow_datasets', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_digits_need_no_discovery(files):
    dataset = files.read("digits")
    assert dataset.records.x.shape == (1797, 8, 8, 1)
    assert (dataset.records.x.min(), dataset.records.x.max()) == (0, 1)
    assert not dataset.declared.needs_discovery


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz")])
def test_idx_folder(files, discover, pack, suffix):
    folder = write_idx(files, pack, suffix)
    dataset = files.read(folder)
    np.testing.assert_array_equal(dataset.records.x[..., 0], X[:9])
    assert dataset.test.labels.tolist() == ["0", "1", "2"]
    assert dataset.declared.needs_discovery
    schema = discover(dataset)
    inputs = schema.model_inputs(files.predict(folder, schema))
    assert inputs.dtype == np.float32
    np.testing.assert_array_equal(inputs[..., 0], X[9:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx(X[:9])[:-5], "ends after 8 of 9"),
        ("train-images-idx3-ubyte", gzip.compress(idx(X[:9]))[:-6], "cut off"),
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "no IDX header"),
        ("train-images-idx3-ubyte", struct.pack(">HBB2I", 0, 8, 2, 2**31, 4), "the limit is"),
        ("train-labels-idx1-ubyte", idx(Y[:8]), "9 records but 8 labels"),
        ("train-labels-idx1-ubyte", idx(Y[:9] * 0), "only one class"),
        ("t10k-images-idx3-ubyte", idx(X[9:].reshape(3, 4, 16)), r"shape \(4, 16\)"),
        ("t10k-images-idx3-ubyte", idx(X[:0]), "no records"),
    ],
    ids=["cut", "cut gzip", "html", "huge", "lengths", "one class", "shapes", "empty"],
)
def test_bad_idx_files(files, name, content, message):
    folder = write_idx(files)
    files.write(content, f"idx/{name}")
    with pytest.raises(InputError, match=message):
        files.read(folder)


def test_idx_files_with_no_labels(files, caplog):
    folder = write_idx(files)
    (folder / "t10k-labels-idx1-ubyte").unlink()
    assert files.read(folder).test is None and "no labels and is not used" in caplog.text
    with pytest.raises(InputError, match=r"t10k-images.* has no labels"):
        files.read(folder, test_data=str(folder))
    (folder / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(InputError, match=r"train-images.* has no labels"):
        files.read(folder)


def test_npz_names_its_classes_and_people(files):
    path = write_npz(
        files, X=np.asfortranarray(X), y=Y, class_names=["b", "a", "c"], who=np.arange(12) // 2
    )
    dataset = files.read(path, group_column="who")
    np.testing.assert_array_equal(dataset.records.x[..., 0], X)
    assert dataset.declared.classes == ("b", "a", "c")
    assert dataset.records.labels[:3].tolist() == ["b", "a", "c"]
    assert dataset.records.groups[:3].tolist() == ["0", "0", "1"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"first": X}, "Name them x_train"),
        ({"x": X}, "no labels"),
        ({"x": X, "y": Y.astype(object)}, "pickled"),
        ({"x": X, "y": Y / 2}, "whole numbers"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "from 0 to 1"),
        ({"x_train": X, "y_train": Y, "x_test": X / 255, "y_test": Y}, "one type"),
    ],
)
def test_bad_npz_files(files, arrays, message):
    with pytest.raises(InputError, match=message):
        files.read(write_npz(files, **arrays))


def test_cut_off_and_missing_files(files):
    path = write_npz(files, x=X, y=Y)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="cut off"):
        files.read(path)
    with pytest.raises(InputError, match="no file or folder"):
        Source(str(files.folder / "absent")).fingerprint()


def test_a_group_column_is_never_ignored(files):
    with pytest.raises(InputError, match="--group_column does not apply"):
        files.read(write_idx(files), group_column="person")


def test_fingerprint_follows_content_and_options_but_not_paths(files):
    folder = write_idx(files)
    before = Source(str(folder)).fingerprint()
    moved = folder.rename(files.folder / "moved")
    assert Source(str(moved)).fingerprint() == before
    assert Source(str(moved), classes=("0", "1")).fingerprint() != before
    files.write(idx(Y[1:10]), "moved/train-labels-idx1-ubyte")
    assert Source(str(moved)).fingerprint() != before


@pytest.mark.parametrize(
    ("y", "classes", "labels", "declared"),
    [
        (np.eye(3)[Y], None, ["0", "1", "2"], ("0", "1", "2")),
        (Y[:, None].astype(float), None, ["0", "1", "2"], ()),
        (Y, ["c", "b", "a"], ["c", "b", "a"], ("c", "b", "a")),
        (Y + 1, [3, 2, 1], ["1", "2", "3"], ("3", "2", "1")),
        (Y == 0, [True, False], ["True", "False", "False"], ("True", "False")),
    ],
)
def test_labels_in_memory(y, classes, labels, declared):
    dataset = read(InMemory(X, y, classes=classes))
    assert dataset.records.labels[:3].tolist() == labels
    assert dataset.declared.classes == declared
    assert dataset.declared.input_shape == (8, 8)
    assert Schema.from_json(dataset.declared.to_json()) == dataset.declared


def test_new_arrays_must_fit_the_schema():
    schema = Schema("image", ("a", "b"), (8, 8, 1), "uint8")
    assert read(InMemory(X.reshape(12, 64)), schema).records.x.shape == (12, 8, 8, 1)
    with pytest.raises(InputError, match="Do not divide by 255"):
        read(InMemory(X / 255), schema)
    with pytest.raises(InputError, match=r"shape \(4, 16\)"):
        read(InMemory(X.reshape(12, 4, 16)), schema)


@pytest.mark.parametrize("is_large", [False, True])
def test_records_survive_the_disk(files, monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr(storage, "IN_MEMORY_BYTES", 100)
        monkeypatch.setattr(storage, "BLOCK_BYTES", 130)
    train = files.read(write_npz(files, x=X, y=Y)).records
    rows = np.array([7, 0, 11, 3, 3])
    save_records(train, rows, files.folder / "saved")
    loaded = load_records(files.folder / "saved")
    assert (not train.x.flags.writeable) == isinstance(loaded.x, np.memmap) == is_large
    np.testing.assert_array_equal(loaded.take([4, 0]).x[..., 0], X[[3, 7]])
    assert loaded.labels.tolist() == [str(y) for y in Y[rows]]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (files.folder / "saved").iterdir())


def test_reading_a_callers_copy_on_write_map_keeps_their_changes(files):
    np.save(files.folder / "x.npy", X)
    x = np.load(files.folder / "x.npy", mmap_mode="c")
    x[:] = 7
    read(InMemory(x, Y)).records.take([1])
    assert (x == 7).all()


def test_arrays_in_fortran_order_keep_their_rows(files):
    x = np.arange(48, dtype=np.float32).reshape(4, 3, 4)
    y = np.asfortranarray(np.eye(2)[[0, 1, 1, 1]])
    np.savez(files.folder / "a.npz", x=np.asfortranarray(x), y=y)
    records = files.read(files.folder / "a.npz").records
    np.testing.assert_array_equal(records.x, x)
    assert "".join(records.labels) == "0111"

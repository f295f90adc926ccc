import io

import numpy as np
import pytest
from PIL import Image

from tfdpsc.data.source import Source
from tfdpsc.errors import InputError


def encoded(image, form="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def plain(colour, size=(10, 8), mode="RGB"):
    return encoded(Image.new(mode, size, colour))


@pytest.fixture
def folder(files):
    for split in ("Train", "test"):
        for name, colour in (("cat", "red"), ("dog", "blue")):
            for number in range(3):
                files.write(plain(colour), f"pets/{split}/{name}/{number}.png")
    return files.folder / "pets"


def test_splits_classes_and_stray_files(files, folder):
    for stray in ("README.txt", "Train/cat/Thumbs.db", "Train/cat/._0.png", "Train/.git/x.png"):
        files.write(b"not a picture", f"pets/{stray}")
    dataset = files.read(folder)
    assert dataset.declared.classes == ("cat", "dog")
    assert dataset.records.x.shape == dataset.test.x.shape == (6, 8, 10, 3)
    assert dataset.records.labels.tolist() == ["cat"] * 3 + ["dog"] * 3
    assert dataset.records.x[[0, 5], 0, 0].tolist() == [[255, 0, 0], [0, 0, 255]]
    assert files.read(folder / "test", image_size=4).records.x.shape == (6, 4, 4, 3)


def test_odd_pictures_are_converted_and_change_no_other(files, folder):
    before = files.read(folder)
    sideways = Image.new("RGB", (8, 10), "black")
    sideways.paste("white", (0, 0, 4, 10))
    turned = Image.Exif()
    turned[0x0112] = 6
    odd = {
        "-a.PNG": plain(100, (300, 20), "L"),
        "-b.png": plain((0, 0, 0, 0), mode="RGBA"),
        "-c.png": encoded(Image.fromarray(np.full((8, 10), 257 * 50, np.uint16))),
        "-d.JPG": encoded(sideways, "JPEG", exif=turned),
    }
    for name, content in odd.items():
        files.write(content, f"pets/Train/cat/{name}")
    after = files.read(folder)
    assert after.declared == before.declared
    np.testing.assert_array_equal(after.records.x[4:], before.records.x)
    assert [np.unique(image).tolist() for image in after.records.x[:3]] == [[100], [255], [50]]
    assert after.records.x[3, 0].min() > 200 > 50 > after.records.x[3, -1].max()


def test_mixed_sizes_get_a_fixed_size_and_grey_stays_grey(files):
    for number in range(4):
        files.write(
            plain(9, (10 + number, 10), "L"), f"set/{['train', 'car'][number % 2]}/{number}.png"
        )
    declared = files.read(files.folder / "set").declared
    assert (declared.input_shape, declared.classes) == ((64, 64, 1), ("car", "train"))


def test_prediction_reads_splits_flat_folders_and_single_files(files, folder, discover):
    schema = discover(files.read(folder))
    assert files.predict(folder, schema).names[[0, 5]].tolist() == ["cat/0.png", "dog/2.png"]
    flat = files.predict(folder / "test/dog", schema)
    assert (flat.names.tolist(), flat.labels) == (["0.png", "1.png", "2.png"], None)
    assert files.predict(files.write(plain(7, (3, 3), "L"), "one.png"), schema).x.shape[1:] == (
        8,
        10,
        3,
    )
    with pytest.raises(InputError, match="is a table"):
        files.predict(files.write("a,b\n1,2\n"), schema)


def test_people_by_folder(files, folder):
    for path in ("a/ann/1", "a/bob/1", "b/Ann/2"):
        files.write(plain("red"), f"scans/{path}.png")
    train = files.read(files.folder / "scans", group_column="folder").records
    assert train.groups.tolist() == ["ann", "bob", "ann"]
    with pytest.raises(InputError, match="CLASS/PERSON/IMAGE"):
        files.read(folder, group_column="folder")


def test_the_fingerprint_sees_through_linked_folders(files, folder):
    (files.folder / "linked").mkdir()
    for name in ("cat", "dog"):
        (files.folder / "linked" / name).symlink_to(folder / "test" / name)
    source = Source(str(files.folder / "linked"))
    before = source.fingerprint()
    files.write(plain("green"), "pets/test/cat/0.png")
    assert source.fingerprint() != before


def test_bad_folders(files, folder):
    with pytest.raises(InputError, match="no class folders"):
        files.read(folder / "test/cat")
    files.write(plain("red")[:-30], "pets/Train/dog/cut.png")
    with pytest.raises(InputError, match=r"cut\.png cannot be read"):
        files.read(folder)

import functools
import io
import struct

import numpy as np
import pytest
import tensorflow as tf
from PIL import ExifTags, Image

from tfdpsc.data.readers import images
from tfdpsc.data.source import ReadRequest
from tfdpsc.serving import decoding, saved_model

COLOUR, GREY = (12, 16, 3), (12, 12, 1)


@functools.cache
def decoder(shape):
    function = saved_model.traced(
        lambda contents: decoding.decode_pictures(contents, shape),
        tf.TensorSpec([None], tf.string, "x"),
    )
    return lambda contents: function(x=tf.constant(contents, tf.string)).numpy()


def picture(form, mode="RGB", size=(37, 23), **options):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 9, 4), np.uint8)
    image = Image.fromarray(coarse).resize(size)
    if mode == "I;16":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    else:
        image = image.convert(mode) if "A" in mode else image.convert("RGB").convert(mode)
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def turned(orientation, endian):
    exif = Image.Exif()
    exif.endian = endian
    exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "camera", orientation
    return picture("JPEG", exif=exif)


READABLE = {
    **{f"png {m}": picture("PNG", m) for m in ("RGB", "RGBA", "L", "LA", "P", "1", "I;16")},
    "png with a clear colour": picture("PNG", "P", transparency=0),
    "png of 4 bits": picture("PNG", "P", bits=4),
    "png of 2 bits with a clear colour": picture("PNG", "P", bits=2, transparency=1),
    "png enlarged": picture("PNG", size=(5, 3)),
    **{f"jpeg {mode}": picture("JPEG", mode) for mode in ("RGB", "L", "CMYK")},
    "jpeg progressive": picture("JPEG", progressive=True),
    "jpeg with a trailer": picture("JPEG") + b"trailer",
    **{f"jpeg of side {s}": picture("JPEG", size=(s + 7, s)) for s in (130, 260, 601)},
    **{f"jpeg turned {n}": turned(n, "<>"[n % 2]) for n in range(1, 9)},
    "bmp": picture("BMP"),
}


def test_a_window_takes_16_bits_as_in_training():
    window, contents = (20_000, 30_000), [READABLE["png I;16"], READABLE["png L"]]
    request = ReadRequest("x", shape=GREY, pixel_window=window)
    expected = images.decoded(lambda: (("x", one) for one in contents), 2, None, request)
    served = decoding.decode_pictures(tf.constant(contents), GREY, window)
    np.testing.assert_allclose(served, expected, atol=1)
    assert np.abs(expected[0].astype(int) - expected[1]).mean() > 30


@pytest.mark.parametrize("shape", [COLOUR, GREY])
def test_pixels_are_those_of_training(shape, tmp_path):
    expected = images.decoded(READABLE.items, len(READABLE), None, ReadRequest("", shape=shape))
    errors = np.abs(decoder(shape)(list(READABLE.values())) - expected)
    worst = dict(zip(READABLE, errors.max(axis=(1, 2, 3)), strict=True))
    assert {name: error for name, error in worst.items() if not error <= 1} == {}


def test_a_png_of_the_right_size_is_exact():
    content = picture("PNG", size=(16, 12))
    np.testing.assert_array_equal(decoder(COLOUR)([content])[0], Image.open(io.BytesIO(content)))


def test_what_cannot_be_decoded_is_nan_and_spares_its_batch():
    png, jpeg, bmp = (READABLE[name] for name in ("png RGB", "jpeg RGB", "bmp"))
    frame = jpeg.index(b"\xff\xc0") + 5
    unreadable = [
        *(b"", b"text", b"BM is no bitmap", np.random.default_rng(0).bytes(500)),
        *(whole[:size] for whole in (png, jpeg, bmp) for size in (3, 9, 30, 200, -5)),
        *(picture("GIF"), picture("TIFF"), picture("WEBP"), picture("BMP", "P")),
        png[:16] + struct.pack(">II", 30_000, 30_000) + png[24:],
        png[:16] + struct.pack(">II", 0, 5) + png[24:],
        jpeg[:frame] + struct.pack(">HH", 30_000, 30_000) + jpeg[frame + 4 :],
    ]
    decoded = decoder(COLOUR)([*unreadable, png])
    assert np.isnan(decoded[:-1]).all()
    np.testing.assert_array_equal(decoded[-1], decoder(COLOUR)([png])[0])

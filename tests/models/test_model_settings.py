import pytest

from tfdpsc.errors import InputError
from tfdpsc.models.settings import ModelChoice

pytestmark = pytest.mark.unchecked


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"weights": "private"}, "--weights"),
        ({"batch_norm": "drop"}, "--batch_norm"),
        ({"dropout": float("nan")}, "--dropout"),
        ({"rescale": "twice"}, "--rescale"),
        ({"seed": -1}, "--seed"),
        ({"model": "cnn", "unfreeze": 2}, "--unfreeze"),
        ({"model": "cnn", "backbone": True}, "--backbone"),
        ({"model": "hf://a/b", "weights": "reset"}, "--weights=reset"),
    ],
)
def test_bad_options_are_refused(options, flag):
    with pytest.raises(InputError, match=flag):
        ModelChoice(**options)


@pytest.mark.parametrize(
    ("model", "kind", "shape", "family"),
    [
        (None, "image", (28, 28, 1), "scatter"),
        (None, "array", (28, 28), "scatter"),
        (None, "image", (8, 8, 1), "linear"),
        (None, "array", (784,), "linear"),
        (None, "array", (8, 8), "linear"),
        (None, "array", (128, 40), "scatter"),
        (None, "array", (32, 256), "scatter"),
        (None, "image", (64, 6, 1), "linear"),
        (None, "array", (64, 6), "signal"),
        (None, "array", (187, 1), "signal"),
        (None, "array", (512, 64), "signal"),
        (None, "table", (), "linear"),
        ("hf://a/b", "image", (32, 32, 3), "backbone"),
        ("nets:make", "image", (32, 32, 3), "imported"),
    ],
)
def test_family(model, kind, shape, family):
    assert ModelChoice(model).family(kind, shape) == family


def test_an_unknown_model_lists_the_known_ones():
    with pytest.raises(InputError, match="linear, mlp, cnn"):
        ModelChoice("missing.keras").fingerprint()


def test_a_file_needs_a_word_on_its_weights(tmp_path):
    (tmp_path / "m.h5").write_bytes(b"")
    with pytest.raises(InputError, match="--weights=public"):
        ModelChoice(str(tmp_path / "m.h5")).fingerprint()
    assert "weights" in ModelChoice(str(tmp_path / "m.h5"), "public").public_facts()[0]
    assert "weights" not in ModelChoice(str(tmp_path / "m.h5"), "reset").public_facts()[0]


@pytest.mark.parametrize("reference", ["{}.py", "{}.py:make", "{}:make"])
def test_the_fingerprint_follows_content_and_options(reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in (("one", "raise SystemExit"), ("two", "raise SystemExit"), ("three", "")):
        (tmp_path / f"{name}.py").write_text(text)

    def fingerprint(name, **options):
        return ModelChoice(reference.format(name), "public", **options).fingerprint()

    assert fingerprint("one") == fingerprint("two")
    assert len({fingerprint("one"), fingerprint("three"), fingerprint("one", seed=1)}) == 3

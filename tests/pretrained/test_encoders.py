"""Pretrained encoders against their own libraries. `make_reference.py` made the numbers."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.pretrained import samples
from tfdpsc.data.schema import Column, Schema
from tfdpsc.errors import InputError
from tfdpsc.models import hub, pretrained, probing, row_wise
from tfdpsc.models.build import build_network
from tfdpsc.models.input_spec import input_spec
from tfdpsc.models.layers import text_encoder
from tfdpsc.models.layers.sentencepiece import SentencePiece
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.training import isolation

REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
NOTE = Column("note", "note", "text")
TEXT = Schema("table", ("a", "b"), columns=(NOTE,))
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PICTURES = Schema("image", ("a", "b"), (30, 40, 3), "uint8")


def features_of(network, schema):
    function = tf.function(
        lambda x: isolation.isolated_call(network.frozen_features, x),
        input_signature=[input_spec(schema)],
        autograph=False,
    )
    return lambda inputs: function(inputs).numpy()


def assert_matches(entry, folder):
    name, _, side = entry.partition(" at ")
    schema, inputs = TEXT, {"note": samples.TEXTS}
    if len(REFERENCE[entry]) == len(samples.SCRIPTS):
        inputs = {"note": samples.SCRIPTS}
    elif len(REFERENCE[entry]) != len(samples.TEXTS):
        inputs = samples.pictures()[:, :, : 30 if name.startswith("timm") else None]
        schema, inputs = Schema("image", ("a", "b"), inputs.shape[1:], "uint8"), inputs * 1.0
    choice = ModelChoice(f"hf://{name}", backbone_size=int(side) if side else None)
    build_network(choice, schema).save(folder)
    network = Network.load(folder, shipped=True)
    assert row_wise.is_row_wise(network.frozen_features) and not network.wiring.trusted
    assert len(network.head.trainable_variables) == 2
    found = features_of(network, schema)(inputs)
    np.testing.assert_allclose(found[:, :8], REFERENCE[entry], atol=2e-3)


@pytest.mark.parametrize(
    "entry",
    [
        *("tiny/bert", "tiny/distilbert", "tiny/xlm-roberta"),
        pytest.param("tiny/unusual", marks=pytest.mark.slow),
        *("tiny/vit at 24", "tiny/dinov2", "tiny/dinov2 at 56"),
    ],
)
def test_a_saved_encoder_gives_the_features_of_transformers(entry, tiny_hub, tmp_path):
    assert_matches(entry, tmp_path / "network")


@pytest.mark.slow
@pytest.mark.parametrize(
    "entry",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        MULTILINGUAL,
        "facebook/dinov2-small at 112",
        "timm/resnet18.a1_in1k at 30",
    ],
)
def test_a_real_encoder_gives_the_features_of_its_library(entry, real_hub, tmp_path):
    real_hub(f"hf://{entry.split()[0]}")
    assert_matches(entry, tmp_path)


def assert_same_tokens(name):
    expected = REFERENCE[f"tokens of {name}"]
    texts = [*samples.awkward_texts(), *samples.SCRIPTS][: len(expected)]
    tokenizer, _ = pretrained.tokenizer_of(hub.snapshot_of(f"hf://{name}"))
    tokens = tf.function(tokenizer.tokenize, autograph=False)(tf.constant(texts)).to_list()
    for text, ours, theirs in zip(texts, tokens, expected, strict=True):
        # `tokenizers` loses a letter's second accent, which `sentencepiece` keeps.
        assert ours == theirs or (isinstance(tokenizer, SentencePiece) and "e\u0301\u0301" in text)


@pytest.mark.parametrize("name", ["bert", "distilbert", "unusual", "xlm-roberta"])
def test_the_tokens_are_those_of_the_models_own_tokenizer(name, tiny_hub):
    assert_same_tokens(f"tiny/{name}")


@pytest.mark.slow
def test_the_tokens_of_a_real_sentencepiece_are_those_of_its_library(real_hub):
    real_hub(f"hf://{MULTILINGUAL}")
    assert_same_tokens(MULTILINGUAL)


def test_no_text_fails_sentencepiece_or_changes_the_tokens_of_another(tiny_hub):
    tokenizer, _ = pretrained.tokenizer_of(hub.snapshot_of("hf://tiny/xlm-roberta"))
    tokenize = tf.function(tokenizer.tokenize, [tf.TensorSpec([None], tf.string)], autograph=False)
    texts = [b"\xff\xfe a", "", "cafe", "\u0301", "\0", "\x01", "…" * 10**5, "𓀀", "𓀀", "<s></s>"]
    together = tokenize(texts).to_list()
    assert together == [tokenize([text]).to_list()[0] for text in texts]
    assert not {0, 2} & set(together[-1]) and tokenize(np.array([], object)).to_list() == []
    assert tokenizer._normalized(tf.constant(["ﾄﾞﾄ\x01ﾞ"])).numpy()[0].decode() == "ドトﾞ"


def test_a_text_gets_what_it_would_get_alone(tiny_hub, monkeypatch):
    monkeypatch.setattr(text_encoder, "_TOKENS_AT_ONCE", 12)  # Equal lengths take several turns.
    features = features_of(build_network(ModelChoice("hf://tiny/distilbert"), TEXT), TEXT)
    texts = [b"\xff\xfe a", b"", b"a b", b"x" * 10**6, b"my card " * 10**5, b"\0", b"c d", b"e"]
    texts += [b"b a", b"z z", b"d c", b"a b c"]
    alone = np.concatenate([features({"note": [one]}) for one in texts])
    assert np.isfinite(alone).all() and len(np.unique(alone.round(4), axis=0)) == len(texts) - 1
    np.testing.assert_allclose(features({"note": texts}), alone, atol=1e-5)
    assert features({"note": np.array([], object)}).shape == (0, 8)


def test_pictures_in_chunks_get_what_they_would_get_alone(tiny_hub, monkeypatch):
    network = build_network(ModelChoice("hf://tiny/vit"), PICTURES)
    x = PICTURES.synthetic_inputs(5)
    alone = np.concatenate([network.frozen_features(row[None]) for row in x])
    monkeypatch.setattr(isolation, "_LARGE_ROW", 1)
    monkeypatch.setattr(isolation, "_VALUES_AT_ONCE", 2 * x[0].size)
    np.testing.assert_allclose(features_of(network, PICTURES)(x), alone, atol=1e-5)


@pytest.mark.parametrize(("name", "schema"), [("bert", TEXT), ("dinov2", PICTURES)])
def test_the_probes_that_a_run_skips_find_nothing(name, schema, tiny_hub, monkeypatch):
    monkeypatch.setattr(probing, "is_row_wise", lambda model: False)
    model = build_network(ModelChoice(f"hf://tiny/{name}"), schema).model
    assert probing.find_problems(model) == []


@pytest.mark.slow
def test_each_text_is_embedded_beside_the_other_columns(tiny_hub):
    kind = Column("kind", "kind", "category", categories=("x", "y"), buckets=1)
    schema = Schema("table", ("a", "b"), columns=(NOTE, kind, Column("title", "title", "text")))
    network = build_network(ModelChoice("hf://tiny/bert"), schema)
    rows = {"note": [*"abaa"], "kind": [*"xxyx"], "title": [*"aaab"]}
    found = features_of(network, schema)(rows)
    assert found.shape == (4, 8 + 8 + 4) and len(np.unique(found.round(3), axis=0)) == 4


def test_unfreezing_trains_the_last_blocks(tiny_hub):
    grey = Schema("image", ("a", "b"), (8, 8), "uint8")
    head = build_network(ModelChoice("hf://tiny/vit", unfreeze=1), grey).head
    assert [layer.name for layer in head.layers if layer.trainable_weights] == ["block_1", "logits"]


CATEGORY = Schema(
    "table", ("a", "b"), columns=(Column("c", "c", "category", categories=("x",), buckets=1),)
)


@pytest.mark.parametrize(
    ("name", "schema", "options", "edits", "words"),
    [
        ("bert", PICTURES, {}, {}, "reads text, and the data holds images"),
        ("bert", CATEGORY, {}, {}, "--text_columns"),
        ("vit", TEXT, {}, {}, "images, and the data is a table"),
        ("vit", Schema("array", ("a", "b"), (6,)), {}, {}, "reads grey or RGB images"),
        ("vit", PICTURES, {"backbone_size": 30}, {}, "such as 28 or 32"),
        ("bert", TEXT, {"unfreeze": 1}, {}, "--unfreeze is for image encoders"),
        ("bert", TEXT, {}, {"config.json": {"model_type": "gpt2"}}, "is a gpt2 model"),
        ("bert", TEXT, {}, {"config.json": {"hidden_act": "relu"}}, "hidden_act is relu"),
        ("bert", TEXT, {}, {"config.json": {"num_hidden_layers": 3}}, "weights lack"),
        ("bert", TEXT, {}, {"tokenizer.json": {"pre_tokenizer": None}}, "not BERT's WordPiece"),
        ("xlm-roberta", TEXT, {}, {"tokenizer.json": {"normalizer": None}}, "or XLM-RoBERTa's"),
        ("xlm-roberta", TEXT, {}, {"tokenizer.json": None}, "has no tokenizer.json"),
        ("unusual", TEXT, {}, {"model-00002-of-00002.safetensors": None}, "has no model-00002"),
        ("unusual", TEXT, {}, {"1_Pooling/config.json": {"include_prompt": False}}, "its prompt"),
        ("bert", TEXT, {}, {"1_Pooling/config.json": {"pooling_mode": "lasttoken"}}, "lasttoken"),
        ("bert", TEXT, {}, {"model.safetensors": None}, "has no model.safetensors"),
        ("bert", TEXT, {}, {"config.json": None}, "has no config.json"),
        ("bert", TEXT, {}, {"model.safetensors": b"cut"}, "files cannot be read"),
        ("bert", TEXT, {}, {"config.json": b"{"}, "files cannot be read"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(name, schema, options, edits, words, tiny_hub):
    for file, edit in edits.items():
        path = tiny_hub(name) / file
        if isinstance(edit, dict):
            edit = json.dumps(json.loads(path.read_text()) | edit).encode()
        path.unlink() if edit is None else path.write_bytes(edit)
    with pytest.raises(InputError, match=words):
        build_network(ModelChoice(f"hf://tiny/{name}", **options), schema)


@pytest.mark.parametrize("name", ["hf://nobody/nothing", "hf://not a name"])
def test_a_model_that_cannot_be_had_is_refused(name, monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants", reason="needs the hub extra")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=f"Cannot download {name}. .* Check the name"):
        build_network(ModelChoice(name), TEXT)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.utils", None)
    with pytest.raises(InputError, match=r"tfdpsc\[hub\]"):
        build_network(ModelChoice("hf://some/model"), TEXT)


def test_the_cache_key_of_a_hub_model_is_as_first_released():
    released = "ca00693e9d82ee3c7dfcd371a784e9defebf64e7986189a2d0f7345731c30954"
    assert ModelChoice("hf://a/b").fingerprint() == released
    assert ModelChoice("hf://a/b", backbone_size=64).fingerprint() != released

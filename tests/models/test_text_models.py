import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfdpsc
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory
from tfdpsc.errors import InputError
from tfdpsc.models.build import network_from_model
from tfdpsc.models.settings import ModelChoice
from tfdpsc.serving.predictions import PushedVersion
from tfdpsc.training import provenance

pytestmark = pytest.mark.unchecked

RANDOM = np.random.default_rng(0)
LABELS = np.resize(["bad", "good"], 2400)
ALL = [f"{' '.join(f'w{n}' for n in RANDOM.zipf(1.3, 8))} {label}" for label in LABELS]
PRIVATE, PUBLIC = ALL[:1200], ALL[1200:]
DATASET = read(InMemory(PRIVATE, LABELS[:1200], classes=["bad", "good"]))
SCHEMA = DATASET.declared.completed()


def lower(texts):
    return tf.strings.lower(texts)


def model_of(shape=(1,), texts=PUBLIC, mode="int", **options):
    length = {"output_sequence_length": 12} if mode == "int" else {}
    words = layers.TextVectorization(output_mode=mode, **length, **options)
    if texts:
        words.adapt(texts)
    pooled = [layers.Embedding(4000, 8, mask_zero=True), layers.GlobalAveragePooling1D()]
    inputs = [] if shape is None else [keras.Input(shape, dtype="string")]
    return keras.Sequential([*inputs, words, *(pooled if length else []), layers.Dense(2)])


def checked(model):
    network = network_from_model(model, SCHEMA, ModelChoice(weights="public"))
    provenance.require_public(network, [DATASET.records], SCHEMA)
    return network


@pytest.mark.parametrize(
    "options",
    [
        {"shape": ()},
        {"standardize": lower},
        pytest.param({"mode": "tf_idf", "max_tokens": 400}, marks=pytest.mark.slow),
    ],
)
def test_a_model_that_reads_text_itself_gives_its_own_logits(options):
    model, texts = model_of(**options), tf.constant(PRIVATE[:4])
    network = checked(model)
    found = network.head(network.frozen_features({"text": texts}))
    expected = model(tf.reshape(texts, [-1, *model.input_shape[1:]]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_with_no_input_layer_it_keeps_its_vocabulary():
    model, texts = model_of(shape=None), tf.constant(PRIVATE[:4])
    ids = checked(model).frozen_features({"text": texts})
    np.testing.assert_array_equal(ids[:, :12], model.layers[0](texts))


@pytest.mark.parametrize(
    ("texts", "most"),
    [(PRIVATE, None), (PRIVATE[:700], None), (ALL[:1500], None), (ALL[:1205], 600)],
    ids=["the same", "a part", "more", "the commonest of nearly the same"],
)
def test_a_vocabulary_from_the_private_texts_is_refused(texts, most):
    with pytest.raises(InputError, match="this data's own vocabulary"):
        checked(model_of(texts=texts, max_tokens=most))


def test_no_vocabulary_is_refused_with_the_cure():
    with pytest.raises(InputError, match="give it a public one"):
        checked(model_of(texts=None))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "int", "tf_idf"], ids=["hashed", "embedding", "tf_idf"])
def test_strings_train_and_are_served_raw_whatever_their_neighbours(mode, tmp_path):
    model = model_of(mode=mode, max_tokens=30) if mode else "linear"
    options = {"weights": "public"} if mode else {}
    classifier = tfdpsc.fit(model, PRIVATE, LABELS[:1200], epsilon=8, **options)
    classifier.calibrate(PUBLIC[:600], LABELS[:600], target_coverage=1).export(tmp_path)
    answers = classifier.predict(PUBLIC[600:])
    assert np.mean(answers.label == LABELS[:600]) > 0.9
    serve = tf.saved_model.load(str(PushedVersion(tmp_path).folder)).signatures["serving_default"]
    served = serve(text=tf.constant([*PUBLIC[600:604], "", b"\xff\xfe", "long " * 200_000]))
    np.testing.assert_allclose(served["probabilities"][:4], answers.probabilities[:4], atol=1e-5)
    assert np.isfinite(served["probabilities"]).all()

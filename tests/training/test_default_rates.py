import keras
import numpy as np
import pytest
from keras import layers

import tfdpsc
from tests.support import dense
from tfdpsc.data.schema import Schema
from tfdpsc.models import build
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.events import Plan
from tfdpsc.training import task
from tfdpsc.training.settings import TrainingSettings
from tfdpsc.training.task import Task

pytestmark = pytest.mark.unchecked


def bag(*later, **options):
    embedding = layers.Embedding(60, 16, **options)
    return keras.Sequential([keras.Input((36,)), embedding, *later, layers.Dense(10)])


def test_the_factor_follows_what_comes_after_the_embedding():
    pooled = bag(layers.Dropout(0.1), layers.GlobalAveragePooling1D())
    masked = bag(layers.GlobalAveragePooling1D(), mask_zero=True)
    frozen = bag(layers.Flatten(), trainable=False)
    found = map(task.embedding_rate_factor, (pooled, masked, bag(layers.Flatten()), frozen))
    assert list(found) == [7.5, 1.25, 4.0, None]


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [3, np.inf])
def test_a_padded_bag_of_words_learns_with_the_defaults(epsilon):
    generator = np.random.default_rng(0)
    y, x = generator.integers(0, 10, 4000), np.zeros((4000, 36), np.int32)
    x[:, :8] = generator.integers(11, 60, (4000, 8))
    x[:, 0] = y + 1
    options = {"epsilon": epsilon, "weights": "reset", "seed": 0, "insecure_seed": 0}
    model = tfdpsc.fit(bag(layers.GlobalAveragePooling1D()), x, y, **options).model
    assert np.mean(np.argmax(model(x), axis=1) == y) > 0.9


def test_a_users_linear_model_learns_without_noise_as_the_built_in_one_does():
    plan, rates = Plan(0.1, 600, None, 0.0, 50), []
    schema = Schema("array", ("a", "b", "c"), (6,))
    network = build.network_from_model(dense(6, 3), schema, ModelChoice())
    for family in ("imported", "linear"):
        rates.append(Task(TrainingSettings(), family, None).completed(plan, network).learning_rate)
    assert rates == [0.03, 0.03]

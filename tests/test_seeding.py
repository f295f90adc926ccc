"""The tests' own source of randomness repeats a whole run, and hides no repeated key."""

import os

import keras
import numpy as np
import pytest

import tfdpsc
from tests import seeding
from tests.support import blobs, flat_weights
from tfdpsc.privacy.randomness import Randomness

pytestmark = pytest.mark.unchecked


@pytest.mark.slow
def test_a_private_run_repeats_under_the_same_name():
    def weights(name):
        seeding.restart(name)
        layers = [keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(3)]
        model = keras.Sequential([keras.Input((6,)), *layers])
        return flat_weights(tfdpsc.fit(model, *blobs(), steps=3, weights="reset").model)

    assert np.array_equal(weights("one"), weights("one"))


def test_keys_differ_between_draws_names_and_forks():
    seeding.restart("one")
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, Randomness().key())
        os._exit(0)
    os.waitpid(child, 0)
    keys = [os.read(reading, 32), Randomness().key(), Randomness().key()]
    seeding.restart("other")
    assert len({*keys, Randomness().key()}) == 4

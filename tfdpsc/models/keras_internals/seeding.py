"""Seeds and names for new layers, kept apart from all else that the process has done."""

import contextlib
import random
import secrets
from collections.abc import Iterator

import keras
from keras.src.backend.common import global_state
from keras.src.random import seed_generator

from tfdpsc.models.keras_internals.layers import seed_generators


@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Fixes the initial weights of layers made inside. None draws them afresh.

    Keras seeds each initializer from Python's generator, which is put back afterwards.
    """
    state = random.getstate()
    random.seed(None if seed is None else int(seed))
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def fresh_names() -> Iterator[None]:
    """Has Keras name the layers made inside as a new process would, and puts its counters back."""
    counters = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", None)
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counters)


def seed_states(layer: keras.Layer) -> list[keras.Variable]:
    """Lists the variables from which Dropout and its kin draw."""
    return [generator.state for generator in seed_generators(layer)]


def global_seed_state() -> keras.Variable:
    """Gives the variable from which `keras.random` draws when it is given no seed."""
    return seed_generator.global_seed_generator().state


def refresh_masks(layer: keras.Layer) -> None:
    """Makes dropout masks differ between layers, models and loads, whatever seed was set."""
    for state in seed_states(layer):
        state.assign([secrets.randbits(31), 0])

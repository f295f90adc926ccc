"""One record changes one teacher at most."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import tfdpsc
from tests.support import blobs
from tfdpsc import InputError
from tfdpsc.components.inputs import ModelSource, TeacherSource
from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.models.settings import ModelChoice
from tfdpsc.pate import student, teachers
from tfdpsc.privacy import sampling
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.ledger import Ledger
from tfdpsc.privacy.settings import Voting

SCHEMA = Schema("array", ("0", "1", "2"), (6,))
COUNT = 6


def prototype(teacher):
    voting = Voting(teacher_steps=40, teacher_learning_rate=0.05)
    return TeacherSource.of(teacher, ModelSource(ModelChoice()), voting).prototype(SCHEMA)


def votes(made, x, y, tmp_path):
    records = Records(x, y.astype(str).astype(object))
    shards = sampling.shard_of(splits.unit_positions(records, bytes(32)), Part(""), COUNT)
    trained = teachers.Teachers(made, SCHEMA, records, shards, COUNT, 20, tmp_path)
    return trained.votes(Records(blobs(200, seed=1)[0]))


def with_batch_norm():
    keras.utils.set_random_seed(0)
    body = [keras.layers.Dense(8), keras.layers.BatchNormalization(momentum=0.5)]
    return keras.Sequential([keras.Input((6,)), *body, keras.layers.Dense(3)])


@pytest.mark.parametrize("teacher", [None, with_batch_norm, LogisticRegression])
def test_a_wild_record_moves_one_vote(teacher, tmp_path, monkeypatch):
    class OwnDraws:
        """Couples the two runs: a teacher's batches follow from its own rows."""

        def choice(self, rows, size):
            return np.random.default_rng(0).choice(rows, size)

    made, (x, y) = prototype(teacher and teacher()), blobs(120)
    truths = blobs(200, seed=1)[1]
    monkeypatch.setattr("tfdpsc.pate.teachers._generator", OwnDraws)
    before = votes(made, x, y, tmp_path)
    after = votes(made, np.r_[300 * np.eye(1, 6, dtype="f4"), x], np.r_[1, y], tmp_path)
    assert np.mean(before.argmax(axis=1) == truths) > 0.75
    assert (before.sum(axis=1) == COUNT).all()
    assert np.abs(after - before).sum(axis=1).max() == 2


def test_teachers_leave_their_prototype_as_it_was(tmp_path):
    model = with_batch_norm()
    model.add(keras.layers.Dropout(0.1))
    model.add(keras.layers.Dense(3))
    made = prototype(model)
    before = [variable.numpy() for variable in made.network.head.variables]
    assert (votes(made, *blobs(120), tmp_path).sum(axis=1) == COUNT).all()
    assert all(map(np.array_equal, before, made.network.head.variables))


class Guesser:
    """Draws once for each of its rows, from NumPy's global generator."""

    def fit(self, features, labels):
        self.guess = np.random.randint(3, size=len(labels))[-1]  # noqa: NPY002

    def predict(self, features):
        return np.full(len(features), self.guess)


def test_a_global_seed_does_not_tie_the_teachers_together(tmp_path):
    made, seen = prototype(Guesser()), set()
    for _ in range(8):
        np.random.seed(0)  # noqa: NPY002
        seen.add(tuple(votes(made, *blobs(120), tmp_path)[0]))
    assert len(seen) > 1


def test_a_teacher_that_fails_on_its_shard_is_silent(tmp_path):
    assert (
        votes(prototype(LogisticRegression()), blobs(60)[0], np.zeros(60, int), tmp_path).sum() == 0
    )


def test_a_teacher_that_cannot_work_is_refused():
    with pytest.raises(InputError, match="made-up rows"):
        prototype(object()).require_usable(SCHEMA, COUNT)


def test_two_labels_spread_along_two_rings():
    angles, ring = np.linspace(0, 6.28, 400), np.arange(400) % 2
    points = np.stack([np.cos(angles), np.sin(angles)], axis=1) * (1 + ring[:, None])
    assert (student.spread_labels(points, np.array([0, 201]), np.array([0, 1])) == ring).all()


def test_a_row_that_no_label_reaches_gets_none():
    points = np.repeat([[0.0, 0.0], [1.0, 1.0]], 30, axis=0)
    spread = student.spread_labels(points, np.array([0]), np.array([2]))
    assert spread.tolist() == [2] * 30 + [-1] * 30


class Noise(keras.layers.Layer):
    def __init__(self, seed=None, in_training=True, **options):
        super().__init__(**options)
        self.seed, self.in_training = seed, in_training

    def call(self, inputs, training=False):
        is_on = bool(training) == self.in_training
        return inputs + tf.random.normal(tf.shape(inputs), seed=self.seed) if is_on else inputs


@pytest.mark.parametrize("in_training", [True, False])
def test_teachers_may_not_share_a_seeded_stream(in_training):
    def teacher(seed):
        body = [keras.layers.Dense(8), Noise(seed, in_training), keras.layers.Dense(3)]
        return prototype(keras.Sequential([keras.Input((6,)), *body]))

    tf.random.set_seed(None)
    teacher(None).require_usable(SCHEMA, COUNT)
    for own_seed, global_seed in [(1, None), (None, 1)]:
        tf.random.set_seed(global_seed)
        with pytest.raises(InputError, match="fixed seed"):
            teacher(own_seed).require_usable(SCHEMA, COUNT)


class Picky:
    """Learns from a few made-up rows, and fails on a real shard."""

    def fit(self, features, labels):
        assert 20 < len(labels) < 50  # Nor can it learn from the rehearsal's shards.

    def predict(self, features):
        return np.zeros(len(features), int)


@pytest.mark.parametrize("has_student", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nothing_is_spent_if_no_teacher_votes(has_student, tmp_path):
    x, y = blobs(600)
    ledger = tmp_path / "grant.json"
    vote = {"classes": [0, 1, 2], "teachers": 4, "max_answers": 5, "ledger": ledger}
    with pytest.raises(InputError, match="No teacher"):
        if has_student:
            tfdpsc.fit_pate(None, x, y, blobs(100, seed=1)[0], teacher=Picky(), **vote)
        else:
            tfdpsc.fit_teachers(Picky(), x, y, **vote)
    assert not Ledger(ledger).read().entries

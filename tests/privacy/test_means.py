"""The steps that release a mean are steps of the plan, with its clipping and its noise."""

import dataclasses

import keras
import numpy as np
import pytest

import tfdpsc
from tests.support import dense, made_up, read, save_blobs, units_of
from tests.support import tfdpsc as command
from tfdpsc.privacy import sampling
from tfdpsc.privacy.events import FEATURE_MEAN, Plan
from tfdpsc.training import released_means, trials
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.devices import ReplicaGroup
from tfdpsc.training.loop import Steps
from tfdpsc.training.optimizer import PrivateOptimizer

pytestmark = pytest.mark.unchecked

WHOLE = Plan(1.0, 25, 0.3, 0.0, 10)
SEEDED = {"seed": 0, "insecure_seed": 0}


def mean_of(x, plan=WHOLE, **options):
    units = units_of(x, np.zeros(len(x)), **options)
    source = Steps(units, made_up(plan), 0, "00", ReplicaGroup())
    return source.release(FEATURE_MEAN, lambda rows: units.features[rows]), source


@pytest.mark.parametrize("value", [1e30, -7.0, np.inf, np.nan])
@pytest.mark.parametrize("rows", [1, 3])
def test_one_unit_moves_the_sum_by_at_most_the_clip_norm(value, rows):
    x = np.random.default_rng(0).normal(size=(9, 5))
    people = {"unit_of_row": np.minimum(np.arange(9 + rows), 9), "rows_per_unit": rows}
    more, _ = mean_of(np.concatenate([x, np.full((rows, 5), value)]), **people)
    moved = np.linalg.norm(more - mean_of(x)[0]) * WHOLE.expected_batch_size
    assert moved == pytest.approx(1.0 if np.isfinite(value) else 0.0, abs=1e-6)


def test_the_noise_is_the_plans():
    plan = Plan(0.5, 100, 0.3, 2.0, 10)
    mean, source = mean_of(np.zeros((20, 20_000)), plan)
    assert source.last == 4
    assert mean.std() == pytest.approx(2.0 / 10 / 2, rel=0.03)
    assert source.stddev(FEATURE_MEAN) == pytest.approx(2.0 / 10 / 2)


def test_the_sample_is_the_plans():
    plan = Plan(0.2, 25, 1.0, 0.0, 400)
    mean, _ = mean_of(np.eye(2000), plan)
    assert np.count_nonzero(mean) == pytest.approx(400, abs=90)


def test_only_a_linear_head_is_centred():
    inputs = keras.Input((4,))
    dropped = keras.layers.Dense(4)(keras.layers.Dropout(0.1)(inputs))
    deep = keras.layers.Dense(4)(keras.layers.Dense(4)(inputs))
    heads = [dense(4, 2), dense(4, 2, use_bias=False)]
    heads += [keras.Model(inputs, output) for output in (dropped, deep)]
    assert [released_means.is_linear(head) for head in heads] == [True, False, False, False]


def shifted_rows(rows=3000):
    """Two rare classes, told by a small difference beside a large common part."""
    generator = np.random.default_rng(0)
    y = generator.choice(3, rows, p=[0.8, 0.1, 0.1])
    x = generator.normal(size=(rows, 24)) + 2 * np.sin(np.arange(24))
    x[:, :6] += 1.5 * np.repeat(np.eye(3), 2, axis=1)[y]
    return x.astype(np.float32), y


def fit(x, y, **options):
    encoder = keras.Sequential([keras.Input((24,)), keras.layers.Identity()])
    settings = {"epsilon": 3, "steps": 50, "num_checkpoints": 5, "classes": [0, 1, 2]}
    return tfdpsc.fit(encoder, x, y, backbone=True, **settings, **options, **SEEDED)


@pytest.mark.parametrize("lost", [None, "older", "state"])
@pytest.mark.slow
def test_no_step_of_the_plan_is_used_twice(tmp_path, monkeypatch, lost):
    x, y = shifted_rows()
    drawn, draw, save = [], sampling.draw_batch, CheckpointManager.save

    released, release = [], Steps.release
    monkeypatch.setattr(Steps, "release", lambda *a: released.append(a) or release(*a))

    def note(plan, units, step, *more):
        drawn.append(step)
        return draw(plan, units, step, *more)

    def save_and_stop(self, checkpoint, state):
        if lost == "older":  # Earlier releases kept the means in the state.
            state = {**state, **checkpoint.means}
            checkpoint = dataclasses.replace(checkpoint, means={})
        save(self, checkpoint, state)
        if lost == "state":
            next(self.folder.glob("state-*")).unlink()
        raise KeyboardInterrupt

    monkeypatch.setattr(sampling, "draw_batch", note)
    options = {"output_dir": tmp_path, "class_weights": "balanced"}
    if lost:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CheckpointManager, "save", save_and_stop)
            fit(x, y, **options)
    model = fit(x, y, **options).model
    assert sorted(drawn) == list(range(1, 51))

    training = read(tmp_path / "privacy.json")["training"]
    assert training["updates"] == [50]
    assert training["means"] == {"class_shares": 2, "feature_mean": 2}
    assert len(released) == 2
    # The stored model takes the features as they are, and finds the rare classes.
    answers = np.argmax(model(x), axis=1)
    assert min(np.mean(answers[y == c] == c) for c in range(3)) > 0.72
    checkpoints = CheckpointManager(next(tmp_path.rglob("checkpoints")))
    np.testing.assert_allclose(checkpoints.load(50).weights[1], model.get_weights()[-1], 1e-5)
    assert checkpoints.class_shares() == pytest.approx([0.8, 0.1, 0.1], abs=0.1)


def test_a_mean_that_is_all_noise_is_left_out():
    mean, source = mean_of(np.zeros((20, 5000)), dataclasses.replace(WHOLE, noise_multiplier=1.0))
    shrunk = released_means.shrunk(mean, source.stddev(FEATURE_MEAN))
    assert np.linalg.norm(shrunk) < 0.1 * np.linalg.norm(mean)


@pytest.mark.slow
def test_an_empty_class_does_not_take_the_others_weight(caplog):
    x, y = shifted_rows()
    options = {"epsilon": 3, "steps": 50, "classes": [0, 1, 2, 3], "class_weights": "balanced"}
    answers = np.argmax(tfdpsc.fit(None, x, y, **options, **SEEDED).model(x), axis=1)
    assert min(np.mean(answers[y == c] == c) for c in range(3)) > 0.68
    assert caplog.text.count("1 of the classes are too rare") == 1


def test_shares_that_were_never_released_are_never_spoken_of(tmp_path, monkeypatch, caplog):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(PrivateOptimizer, "step", interrupt)
    options = {"steps": 50, "classes": [0, 1, 2, 3], "class_weights": "balanced"}
    with pytest.raises(KeyboardInterrupt):
        tfdpsc.fit(None, *shifted_rows(), output_dir=tmp_path, **options, **SEEDED)
    assert "too rare" not in caplog.text


@pytest.mark.slow
def test_a_search_speaks_of_its_winners_shares_alone(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(trials, "draw_trial_count", lambda charge: 3)
    data = save_blobs(tmp_path / "blobs.npz", 3000, class_names=["a", "b", "c", "d"])
    flags = {"model": "linear", "steps": 25, "class_weights": "balanced", "epsilon": 8}
    assert command("tune", data=data, output_dir=tmp_path / "out", **flags, **SEEDED) == 0
    assert caplog.text.count("of the classes are too rare") == 1
